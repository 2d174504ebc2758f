"""One private run with canaries, and an attacker who watches each of its noisy gradients.

A canary is an individual whose whole text is one token that nobody else uses. Its gradient lies almost wholly
in that token's embedding, so thousands of canaries hardly disturb each other. They are ordinary sequences:
nothing is added to a gradient, and the trainer cannot tell them from the rest.
"""

from collections import deque
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import optimize, special, stats
from torch import Tensor

from dp_sweeps.checks import AuditOptions
from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.split import Special
from dp_sweeps.learners.learner import Learner
from dp_sweeps.learners.transformer import TransformerLearner
from dp_sweeps.models import FlatModel
from dp_sweeps.models.transformer import TOKENS
from dp_sweeps.privacy.limits import round_down
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec import RunError, as_input_error
from dp_sweeps.spec.run import Execution, Schedule
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.objectives import Batch
from dp_sweeps.training.direct_checks import Findings, check_directly
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import TrainingJob, throwaway_job
from dp_sweeps.training.trainer import Trainer

SEQ_LEN = 16
_OTHERS = 1000  # individuals with real text
_STEPS = 50
_GROUPS = 10  # a batch is a tenth of all individuals
_CLIP_NORM = 0.1
_LEARNING_RATE = 2**-10  # low enough that the canaries' embeddings stay near zero
_SCHEDULE = Schedule(warmup_steps=5, decay_steps=1000)


def uncalibrated_mechanism(audit: AuditOptions) -> Mechanism:
    """With many bands, a step takes half of its group, and each group has two steps."""
    individuals = audit.canaries + _OTHERS
    with as_input_error("Cannot audit"):
        return Mechanism.with_defaults(
            audit.delta,
            individuals=individuals,
            batch_size=individuals // max(_GROUPS, 2 * audit.bands),
            steps=max(_STEPS, 2 * audit.bands),
            sampling=audit.sampling,
            bands=audit.bands,
        )


def own_recipe(audit: AuditOptions, manifest: Manifest) -> TransformerLearner:
    vocab_size = manifest.vocab_size + audit.canaries
    shape = ModelSpec(variant="rotary", layers=1, heads=2, width=64, vocab_size=vocab_size, seq_len=SEQ_LEN)
    return TransformerLearner(
        shape=shape, learning_rate=_LEARNING_RATE, schedule=_SCHEDULE, clip_norm=_CLIP_NORM, mask_rate=0.15
    )


def direct_findings(
    learner: Learner, mechanism: Mechanism, manifest: Manifest, execution: Execution
) -> Findings:
    placement = Placement.of(execution.changed(engine="one-pass"))
    trainer = learner.trainer(manifest, mechanism, placement)
    trainer.reset(0)
    return check_directly(trainer, throwaway_job(learner, mechanism))


def run_with_canaries(
    audit: AuditOptions, mechanism: Mechanism, dataset: Dataset, key: Key
) -> dict[str, Any]:
    """Train, guess which canaries were included, and bound ε. The keys are those of `AuditResult`."""
    manifest = dataset.manifest
    special = manifest.special
    recipe = own_recipe(audit, manifest)
    included = key.generator("canaries", 0).random(audit.canaries) < 0.5
    others = dataset.train.windows(np.arange(_OTHERS) * len(dataset.train) // _OTHERS, SEQ_LEN, None)
    tokens = np.concatenate([canary_sequences(included, manifest.vocab_size, special), others])
    job = TrainingJob(recipe, mechanism, key, lambda _, members: tokens[members])

    placement = Placement.of(Execution(device=audit.device))
    trainer = Trainer(recipe, special, mechanism.batch_size, placement)
    trainer.reset(0)
    # A guarantee holds from any starting point. From this one, a canary's label sends little back through
    # the layers that all canaries share.
    trainer.model.trained[TOKENS].data[manifest.vocab_size :] = 0
    attacker = _Attacker(trainer.model, special, audit.canaries, mechanism.coefficients)
    for step in range(1, mechanism.steps + 1):
        released = trainer.gradient(job, step)  # The attacker sees it before the weights move.
        attacker.see(released * mechanism.batch_size, np.isin(np.arange(audit.canaries), _group(job, step)))
        trainer.optimizer.step(released, recipe.learning_rate_at(step), step)
    if not np.isfinite(attacker.scores).all():
        raise RunError("The audit's run released a gradient that is not finite, so nothing can be scored.")
    guesses = guesses_for(audit.canaries)
    correct = correct_guesses(attacker.scores, included)
    bound = partial(
        epsilon_lower_bound, audit.canaries, guesses, delta=audit.delta, confidence=audit.confidence
    )
    return {
        "epsilon_lower_bound": bound(correct),
        "epsilon_ceiling": bound(guesses),
        "included": int(included.sum()),
        "guesses": guesses,
        "correct": correct,
        "canary_norm_over_clip": attacker.least_norm / _CLIP_NORM,  # at the step where it was least
        "device": placement.device_name,
    }


def canary_sequences(included: NDArray[np.bool_], first_token: int, special: Special) -> NDArray[np.int32]:
    """An excluded canary keeps its place among the individuals, but has no text and so adds zero."""
    tokens = np.full((len(included), SEQ_LEN), special.pad, np.int32)
    tokens[:, 0], tokens[:, 1] = special.cls, special.sep
    tokens[included, 1], tokens[included, 2] = first_token + np.flatnonzero(included), special.sep
    return tokens


class _Attacker:
    """Knows the weights and the released gradients; not the coins, the masks, the noise or a sample."""

    def __init__(
        self, model: FlatModel, special: Special, canaries: int, coefficients: tuple[float, ...]
    ) -> None:
        self.scores = np.zeros(canaries)
        self.least_norm = np.inf
        self._model = model
        self._first = model.shape.vocab_size - canaries
        self._coefficients = coefficients
        # The last releases and who could join each, newest first.
        self._recent: deque[tuple[Tensor, NDArray[np.bool_]]] = deque(maxlen=len(coefficients))
        masked = [[special.cls, special.mask, special.sep]], [[True] * 3], [[1]], [[self._first]]
        self._probe = Batch(*(torch.tensor(part, device=model.values.device) for part in masked))

    def see(self, noisy_sum: Tensor, candidates: NDArray[np.bool_]) -> None:
        """Add to each candidate's score how far its embedding's gradient points the way that its own would.

        Once masked, all canaries are the same input, so one plain backward pass gives that way for all.
        Multiplying the releases by C makes their noise independent, and spreads each step over K of them.
        """
        model = self._model
        own = torch.autograd.grad(model(self._probe).sum(), list(model.trained.values()))
        self.least_norm = min(self.least_norm, float(torch.nn.utils.get_total_norm(own)))
        way_D = F.normalize(dict(zip(model.trained, own, strict=True))[TOKENS][self._first], dim=0)
        self._recent.appendleft((model.named(noisy_sum)[TOKENS][self._first :], candidates))
        bands = list(zip(self._coefficients, self._recent, strict=False))
        rows_CD = reduce(torch.add, (coefficient * rows.double() for coefficient, (rows, _) in bands))
        weights_C = sum(coefficient * could_join for coefficient, (_, could_join) in bands)
        rows_CD = rows_CD - rows_CD.median(0).values  # each example pushes all but its labels alike
        along_C = rows_CD @ way_D.double()
        # A row that is also long in other directions was hit by something else, and counts for less.
        variance_C = rows_CD.square().sum(1) - along_C.square()
        usual = variance_C.median().clamp(min=1)
        self.scores += weights_C * (along_C * usual / variance_C.clamp(min=usual)).cpu().numpy()


def _group(job: TrainingJob, step: int) -> NDArray[np.int64]:
    """Who can join a step. Groups are accounted as if everyone knew them, and a Poisson sample as secret."""
    run = job.mechanism
    if not run.scheme.amplifies:
        return job.sampler.members(step)
    if run.bands == 1:
        return np.arange(run.individuals)
    whole_groups = run.changed(batch_size=run.individuals // run.bands)
    return replace(job, mechanism=whole_groups).sampler.members(step)


_CANARIES_PER_PAIR = 20  # Guessing a tenth of the canaries is about best for detecting a small fault.
_MOST_EPSILON = 50.0  # This ε allows an attack that is never wrong, so no guesses can refute it.


def guesses_for(canaries: int) -> int:
    return 2 * (canaries // _CANARIES_PER_PAIR)


def correct_guesses(scores: NDArray[np.float64], included: NDArray[np.bool_]) -> int:
    """Guess "in" for the highest scores and "out" for as many of the lowest, and abstain between."""
    ranked = included[np.argsort(scores, kind="stable")]
    each = guesses_for(len(scores)) // 2
    return int((~ranked[:each]).sum() + ranked[len(ranked) - each :].sum())


def p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """An upper bound on the chance of `correct` or more right guesses, if the run is (ε, δ)-private.

    This is Corollary 5.4 of Steinke, Nasr and Jagielski (arXiv 2305.08846). Each canary must be included by a
    fair and independent coin flip. The guesses may depend on the coins only through what the run released,
    and their number must be fixed beforehand.
    """
    shortfalls = np.arange(correct + 1)
    tails = stats.binom.sf(correct - shortfalls - 1, guesses, special.expit(epsilon))
    steepest = np.max((tails[1:] - tails[0]) / shortfalls[1:], initial=0)
    return float(min(tails[0] + 2 * canaries * delta * steepest, 1))


def epsilon_lower_bound(canaries: int, guesses: int, correct: int, delta: float, confidence: float) -> float:
    """The largest ε that these guesses refute, rounded down; 0 if they refute none."""

    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, correct, epsilon, delta) - (1 - confidence)

    return round_down(optimize.brentq(excess, 0, _MOST_EPSILON)) if excess(0) < 0 else 0.0
