"""A plan, a sweep and public text, each against data of another form than its own. Nothing is trained."""

from dataclasses import replace
from pathlib import Path

import pytest

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.learners.transformer import TransformerLearner
from dp_sweeps.planning.plan import read_plan
from dp_sweeps.planning.validation import Validation
from dp_sweeps.private_run import resolve
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.resolve import resolve_training
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.spec.shape import ResolvedWeights
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.sweep.driver import check_data
from tests.law.variants import LABELS, SEQ_LEN, SHAPES

STORED = Path(__file__).parents[1] / "stored"
PUBLIC = Dataset.open(STORED / "v1/public")
ENDS = {"ends": True}
LABELLED = {"kind": "labelled", "labels": LABELS, "vocab_size": 200, "seq_len": SEQ_LEN, **ENDS}


def resolved(plan, **form):
    """The run that `train` would make on data of this form, its warnings, and its last prediction."""
    train = PUBLIC.manifest.train.model_copy(update={"individuals": plan.individuals})
    manifest = PUBLIC.manifest.model_copy(update={"train": train, "tokenizer": plan.tokenizer} | form)

    def find(ref, _):
        return ResolvedWeights(
            **dict(ref), shape=SHAPES[ref.name].model_copy(update={"labels": manifest.labels})
        )

    request = resolve_training(plan, {}, manifest, find)
    return request, resolve.prediction(None, request, manifest, request.warnings)(plan.steps)


@pytest.fixture(scope="module")
def classifier():
    return read_plan(STORED / "v2/plan.json")


@pytest.fixture(scope="module")
def decoder():
    plan = read_plan(STORED / "v1/plan.json")
    shape = plan.shape.model_copy(update={"variant": "decoder"})
    return plan.model_copy(update={"shape": shape, "params": shape.params})


def test_on_data_like_its_own_a_plan_trains_its_variant_and_predicts(classifier, decoder):
    for plan, form in ((classifier, LABELLED), (decoder, {})):
        request, predicted = resolved(plan, **form)
        assert (dict(request.learner), request.warnings, predicted) == (dict(plan.recipe), [], plan.loss)


@pytest.mark.parametrize(
    ("planned", "form", "reason"),
    [
        ("decoder", ENDS, "The law's dataset is of version 1"),
        ("decoder", ENDS | {"kind": "chat"}, "measured on plain text, and this data is chats"),
        ("decoder", ENDS | {"packed": True}, "this data is packed plain text"),
        (
            "classifier",
            LABELLED | {"labels": LABELS[:2]},
            "with 3 labels, and this data is text with 2 labels",
        ),
        ("classifier", LABELLED | {"labels": ("a", "b", "c")}, "other labels"),
    ],
)
def test_another_measure_is_named_and_not_predicted(planned, form, reason, request):
    run, predicted = resolved(request.getfixturevalue(planned), **form)
    (warning,) = run.warnings
    assert (reason in warning, predicted) == (True, None)


def test_a_classifiers_plan_is_refused_on_unlabelled_text(classifier):
    with pytest.raises(api.InputError, match=r"for a classifier, .* plain text, it would train a language"):
        resolved(classifier, **LABELLED | {"kind": "text", "labels": ()})


def test_a_loss_is_measured_only_on_data_of_its_own_form(classifier, decoder, messages, tmp_path):
    dataset = Dataset.open(messages["path"])

    def public_text(shape, **form):
        manifest = PUBLIC.manifest.model_copy(
            update={"text_hash": dataset.manifest.text_hash, **ENDS, **form}
        )
        learner = TransformerLearner(**dict(decoder.recipe) | {"shape": shape})
        run = PrivateRun.new(manifest, learner=learner, mechanism=decoder.mechanism, delta=decoder.delta)
        sensitive = replace(dataset, manifest=manifest)
        return resolve.public_text(PUBLIC.path, None, sensitive, run, Workspace(tmp_path), [])

    assert public_text(decoder.shape) == PUBLIC.path
    with pytest.raises(api.InputError, match="is of version 1"):
        public_text(decoder.shape.for_data(ends=True))
    with pytest.raises(api.InputError, match="is plain text, and the data to train on is chats"):
        public_text(decoder.shape, kind="chat")
    law = api.load_law(STORED / "v2/law.json")
    with pytest.raises(api.InputError, match="measured on text with 3 labels, and the data is plain text"):
        Validation.of(classifier, law, PUBLIC.manifest)
    with pytest.raises(api.InputError, match="does not have the classifier's labels"):
        Validation.of(classifier, law, PUBLIC.manifest.model_copy(update=LABELLED | {"labels": LABELS[::-1]}))


def test_a_sweep_of_several_sequences_draws_its_batch_from_the_individuals():
    train = PUBLIC.manifest.train.model_copy(update={"sequences": 1000, "individuals": 10})
    dataset = replace(PUBLIC, manifest=PUBLIC.manifest.model_copy(update={"train": train}))

    def check(batch_size, sequences):
        given = {"models": "1x8", "steps": 200, "batch_size": batch_size, "sequences_per_step": sequences}
        return check_data(read_sweep("demo", given), dataset, allow_sensitive=False)

    assert check(11, 1) == []
    assert "makes 8 passes" in check(10, 4)[0]
    with pytest.raises(api.InputError, match="from the 10 training individuals"):
        check(11, 4)
