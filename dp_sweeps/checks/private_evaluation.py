"""`evaluate` with an ε: a noisy score of any model on sensitive text, for which the text's ledger pays.

It is one step of the Gaussian mechanism. Each sampled individual gives the figure of one of their sequences.
The model may come from anywhere, so it sees one person at a time. In a batch, one person's length could
change what it gives for another.
"""

import math
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.checks import EvaluateOptions
from dp_sweeps.checks.evaluate import check_tokenizer, head_for, order_of
from dp_sweeps.checks.scoring import Scorer
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.split import NO_LABEL, Split
from dp_sweeps.ledger.joining import is_of, past_of, statement_of_weights
from dp_sweeps.ledger.overlap import refuse_overlap
from dp_sweeps.ledger.pointer import ledger_of
from dp_sweeps.models.pretrained import Fetched, on_disk
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import Accuracy, Loss, Measure, People, private_score
from dp_sweeps.privacy.statement import Statement
from dp_sweeps.privacy.summary import Headline, Reservation
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import Declarations
from dp_sweeps.store.workspace import Workspace, machine_lock
from dp_sweeps.tasks import task_of
from dp_sweeps.tasks.labelled import Classifier

Sequences = Callable[[People], NDArray]  # the number of one sequence for each of some people
_FLATTERED = "The model was trained on this ledger's data. If it saw this very text, the score flatters it."


def measure_privately(
    scorer: Scorer, fetched: Fetched, dataset: Dataset, length: int, options: EvaluateOptions, home: Workspace
) -> dict[str, Any]:
    assert options.epsilon
    split = dataset.train
    if dataset.manifest.public:
        raise InputError(f"{dataset.path} was prepared as public, so leave out {flag('epsilon')}.")
    if not (dataset.manifest.unit.startswith("column:") or dataset.manifest.declared.one_record_each):
        raise InputError(f"{dataset.path} does not say who is protected. Give the files of text.")
    check_tokenizer(dataset, scorer)
    delta = options.delta or limits.usual_delta(split.individuals)
    if delta >= 1 / split.individuals:
        raise InputError(f"δ = {delta:g} is not below 1/N, so it would allow publishing someone's text.")
    sizes = {"individuals": split.individuals, "batch_size": min(split.individuals, options.max_examples)}
    mechanism, guarantee = calibrate(Mechanism.with_defaults(delta, **sizes, steps=1), options.epsilon, delta)
    run = Reservation(run=f"score-{secrets.token_hex(6)}", mechanism=mechanism, delta=delta)
    key = Key(secrets.token_bytes(32))

    def sequences(people: People) -> NDArray:
        return split.sequences_of(people, key.draws("sequences", 1, people), 1)[:, 0]

    statement = statement_of_weights(fetched.address)
    if scorer.head:
        measure: Measure = _accuracy(scorer, split, sequences, length)
    else:
        models = [scorer, _untuned(scorer, fetched, statement)]
        measure = _loss(models, split, sequences, length, options.mask_rate)
    ledger = ledger_of(home, dataset.path)
    past = past_of(filter(None, [statement]), ledger)
    earlier = [*ledger.runs(), *past.runs]
    if earlier and not options.again:
        raise InputError(
            f"This data has already spent privacy, on {earlier[-1]}. A score adds to the total ε. To pay for "
            f"one, give {flag('again', True)}."
        )
    ledger.preview(past, run)
    # A model that fails should cost nothing, so the ledger is charged last. Nothing is shown until then.
    score = private_score(measure, np.arange(split.individuals), mechanism, key)
    with machine_lock():
        refuse_overlap(ledger, dataset.path, options.other_people)
        ledger.enter(past)
        ledger.reserve(run.run, mechanism, delta, after=earlier)
    ledger.record(run.run, after=0, upto=1)
    summary = ledger.summary()
    return {
        "score": score.model_dump(),
        "run": run.run,
        "unit": summary.unit,
        "mechanism": mechanism.model_dump(mode="json"),
        "declared": (dataset.manifest.declared | Declarations(other_people=options.other_people)).sentences,
        "epsilon": guarantee.epsilon,
        "delta": delta,
        "headline": Headline.of(summary).model_dump(),
        "warnings": [*summary.notices, *([_FLATTERED] if statement and is_of(statement, ledger) else [])],
    } | ({"objective": scorer.head.reported_as} if scorer.head else {})


def _accuracy(scorer: Scorer, split: Split, sequences: Sequences, length: int) -> Accuracy:
    assert scorer.head
    task = task_of(split.layout)
    head = head_for(task, scorer.head)
    if not isinstance(head, Classifier):
        raise InputError(f"A {head.reported_as} has no private score. Evaluate it on public text.")
    order = order_of(split.layout.labels, scorer.classes)

    def measured(people: People) -> tuple[NDArray, NDArray]:
        figures_BC = np.zeros((len(people), len(order) + 2))
        for place, own in enumerate(task.rows(split, sequences(people), length)):
            if (own[1] != NO_LABEL).any():
                outputs_1C, targets = scorer.predict(head, own[None])
                figures_BC[place] = head.figures(outputs_1C[:, order], targets)
        return figures_BC[:, 0], figures_BC[:, 1:]

    return Accuracy(measured, head.scored_by)


def _loss(models: list[Scorer], split: Split, sequences: Sequences, length: int, mask_rate: float) -> Loss:
    if not models[0].predicts:
        raise InputError("The model has no language-model head, so it has no loss.")

    def measured(people: People) -> NDArray:
        rows = task_of(split.layout).scored_rows(split, sequences(people), models[0].causal, None)
        sums_B3 = np.zeros((len(people), 3))
        for place in range(len(people)):
            seed = np.array([secrets.randbits(63)])  # A person's number may depend on other people's records.
            for column, model in enumerate(models):
                losses_R, labels_RS = model.loss_sums(rows[[place]], seed, length, mask_rate)
                sums_B3[place, [column, 2]] = float(losses_R.sum()), float((labels_RS != NO_LABEL).sum())
        return sums_B3

    return Loss(measured, most=1 + math.log(models[0].tokenizer.vocab_size))


def _untuned(scorer: Scorer, fetched: Fetched, statement: Statement | None) -> Scorer:
    """A private model's starting weights, if they are on the hub or under an adapter. Else random weights."""
    start = statement.starting_weights if statement else None
    address = (fetched.base and fetched.base.folder) or (start.name if start and start.revision else None)
    if not address:
        return scorer.untrained()
    with on_disk(address) as folder:
        return Scorer.load(Fetched(folder, address), scorer.model.device)
