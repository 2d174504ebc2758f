"""List the settings that a budget pays for, and rank them by estimated loss."""

import math
import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import astuple, dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dp_sweeps.law.law import Law
from dp_sweeps.law.numerics import Floats, Indices, Mask
from dp_sweeps.planning.candidates import DEFAULT_MEMORY, Choice, Model, candidate_models, choices_of
from dp_sweeps.planning.request import RESOURCES, Resource
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.accountant import Guarantee, beyond_pld
from dp_sweeps.privacy.calibration import PoissonTable, Table, calibrate, event_multiplier
from dp_sweeps.privacy.mechanism import Mechanism, scheme_type
from dp_sweeps.spec import InputError, flag, show_power
from dp_sweeps.spec.run import OptimizerSpec, Sampling

NEAR_OPTIMAL = 1.01  # the paper's band: within 1% of the least loss
_HEADROOM = 0.99  # The estimate is a little low, and the certified noise must stay in the measured range.
AMOUNTS = ("epsilon", "delta", "individuals", "flops")
_MOST_CERTIFIED = 4
_table = lru_cache(maxsize=64)(PoissonTable)


@dataclass(frozen=True)
class PlanBudget:
    epsilon: float
    delta: float
    individuals: int
    compute: float  # in `SettingRanker.unit`; infinite for no limit

    @property
    def amounts(self) -> dict[str, Any]:
        """A budget in FLOPs, under the names of `plan`'s options."""
        return dict(zip(AMOUNTS, astuple(self), strict=True))

    @property
    def unlimited(self) -> "PlanBudget":
        return replace(self, compute=math.inf)

    def estimated_multiplier(
        self,
        batch_size: ArrayLike,
        steps: ArrayLike,
        sampling: Sampling,
        bands: int,
        table: Table | None = None,
    ) -> Floats:
        """It is infinite where the bands leave a group smaller than the batch."""
        individuals, batch_size, steps = np.broadcast_arrays(self.individuals, batch_size, steps)
        with np.errstate(divide="ignore"):
            rate, count = scheme_type(sampling).releases(individuals, batch_size, steps, bands)
        multiplier = event_multiplier(np.minimum(rate, 1), count, self.epsilon, self.delta, table)
        return np.where(np.asarray(rate) <= 1, multiplier, np.inf)

    def calibrated(
        self, batch_size: int, steps: int, sampling: Sampling, bands: int = 1
    ) -> tuple[Mechanism, Guarantee]:
        """The mechanism with the least noise that is certified within this budget, and its guarantee."""
        sizes = {"individuals": self.individuals, "batch_size": batch_size, "steps": steps}
        noiseless = Mechanism.with_defaults(self.delta, **sizes, sampling=sampling, bands=bands)
        return calibrate(noiseless, self.epsilon, self.delta)


@dataclass(frozen=True)
class Setting:
    """One way to spend a budget."""

    model: Model
    choice: Choice
    batch_size: int
    steps: int

    @property
    def summary(self) -> dict[str, Any]:
        """Its sizes, under the names that plans and tables give them."""
        model = {"model": self.model.name, "params": self.model.params}
        return model | {"batch_size": self.batch_size, "steps": self.steps}

    def own_law(self, law: Law) -> Law:
        layers = self.model.shape.layers if self.model.shape else None
        return law.given(self.batch_size, self.choice.bands, self.choice.optimizer, layers)

    def certified(self, budget: PlanBudget) -> "CertifiedSetting":
        calibrated = budget.calibrated(self.batch_size, self.steps, self.choice.sampling, self.choice.bands)
        return CertifiedSetting(self.model, self.choice, self.batch_size, self.steps, *calibrated)


@dataclass(frozen=True)
class CertifiedSetting(Setting):
    """A setting whose noise comes from the accountant, and not from an estimate."""

    mechanism: Mechanism
    guarantee: Guarantee

    def predicted(self, law: Law) -> dict[str, Any]:
        """What the law expects of this run, under the names that a `Plan` gives those figures."""
        size = self.model.name if law.per_model else self.model.size
        expected = self.own_law(law).predict(size, self.steps, self.mechanism.noise_batch_ratio)
        return {
            **{name: float(expected[name]) for name in ("loss", "low", "high")},
            "learning_rate": float(f"{float(expected['learning_rate']):.3g}"),
            "extrapolated": [name for name, beyond in expected["extrapolated"].items() if beyond],
        }


@dataclass(frozen=True)
class Ranking:
    """Each array has an entry for each setting whose noise the law has measured."""

    ranker: "SettingRanker"
    model: Indices  # its place in the ranker's `models`
    batch_size: Floats
    steps: Floats
    ratio: Floats  # the estimated noise-batch ratio
    choice: Indices  # its place in the ranker's `choices`
    loss: Floats

    @property
    def params(self) -> Floats:
        return self.ranker.params[self.model]

    def best(self, among: Mask | None = None) -> int:
        """The place of the least loss. Of equal losses, the cheapest."""
        loss = self.loss if among is None else np.where(among, self.loss, np.inf)
        tied = np.flatnonzero(loss == loss.min())
        flops = self.ranker.flops[self.model] * self.batch_size * self.steps
        return int(tied[np.argmin(flops[tied])])

    def setting(self, place: int) -> Setting:
        model = self.ranker.models[self.model[place]]
        choice = self.ranker.choices[self.choice[place]]
        return Setting(model, choice, int(self.batch_size[place]), int(self.steps[place]))

    def winner(self, budget: PlanBudget) -> tuple[Setting, float]:
        """The setting to train, and its noise-batch ratio. `plan` and the report both choose by this alone.

        The estimate follows the tight accountant. Where that does not apply, more noise is needed than
        estimated, so the samplings, and other step counts that may then be better, are compared certified.
        """
        place = self.best()
        best = self.setting(place)
        sizes = {"individuals": budget.individuals, "batch_size": best.batch_size, "steps": best.steps}
        if not beyond_pld((Mechanism.with_defaults(budget.delta, **sizes),), budget.epsilon, budget.delta):
            return best, float(self.ratio[place])
        untried = np.ones(self.loss.size, bool)
        losses: dict[CertifiedSetting, float] = {}
        while len(losses) < _MOST_CERTIFIED and untried.any():
            best = self.setting(self.best(untried))
            alike = [choice for choice in self.ranker.choices if choice.recipe == best.choice.recipe]
            certified = (replace(best, choice=choice).certified(budget) for choice in alike)
            quietest = min(certified, key=lambda setting: setting.mechanism.noise_multiplier)
            losses[quietest] = quietest.predicted(self.ranker.law)["loss"]
            untried &= np.abs(np.log(self.steps / best.steps)) > math.log(1.5)
            untried &= self.loss * 1.001 < losses[quietest]
        winner = min(losses, key=losses.__getitem__)
        return winner, winner.mechanism.noise_batch_ratio

    @property
    def near_optimal(self) -> Mask:
        return self.loss <= NEAR_OPTIMAL * self.loss.min()

    def near_optimal_ranges(self) -> dict[str, tuple[int, int]]:
        columns = {name: getattr(self, name)[self.near_optimal] for name in ("params", "batch_size", "steps")}
        return {name: (int(column.min()), int(column.max())) for name, column in columns.items()}


class SettingRanker:
    """All that limits a plan apart from its budget: the law, the models, their costs and the steps.

    `memory`, in bytes, limits only the bands: a model that does not fit it may still have one.
    """

    def __init__(
        self,
        law: Law,
        models: Sequence[Model] | None = None,
        *,
        hours: Floats | None = None,
        max_steps: int | None = None,
        min_batch_size: int = 1,
        choices: Sequence[Choice] | None = None,
        memory: float = DEFAULT_MEMORY,
        settings: int = 12_000,
    ) -> None:
        self.law = law
        self.min_batch_size = min_batch_size
        self.choices = list(choices or choices_of(law))
        self.models = list(models or candidate_models(law))
        self.params = np.array([model.size for model in self.models], dtype=float)
        self.flops = np.array([model.example_flops for model in self.models])
        self.cost = self.flops if hours is None else hours  # of one example, for each model
        self.unit = "flops" if hours is None else "gpu_hours"
        self.steps_range = math.ceil(law.steps_range[0]), max_steps or math.floor(law.steps_range[1])
        count = max(math.ceil(settings / len(self.models) / len(self._recipes)), 64)
        steps = np.unique(np.geomspace(*self.steps_range, count).round())
        self._model = np.repeat(np.arange(len(self.models)), len(steps))
        self._steps = np.tile(steps, len(self.models))
        self.layers = np.array([model.layers for model in self.models])
        self._fits = {
            choice: np.array([model.fits(choice, memory) for model in self.models]) for choice in self.choices
        }
        # At each of these steps, a factor gives the main grid's equivalent of a choice's noise-batch ratio.
        self._knots = np.geomspace(*self.steps_range, 64)
        self._ratio_factors = {
            choice: law.given(bands=choice.bands, optimizer=choice.optimizer).equivalent_ratio(
                self.params[0], self._knots, 1
            )
            for choice in self.choices
        }

    @property
    def _recipes(self) -> list[tuple[OptimizerSpec, int]]:
        return list(dict.fromkeys(choice.recipe for choice in self.choices))

    def option_of(self, resource: Resource) -> str:
        """The option of `plan` that gives this resource."""
        return self.unit if resource == "compute" else resource

    def among(self, choices: Sequence[Choice]) -> "SettingRanker":
        """The same ranker, for some of its choices."""
        other = copy(self)
        other.choices = list(choices)
        return other

    def rank(self, budget: PlanBudget) -> Ranking:
        return self.rank_settings(budget, *self._settings(budget))

    def rank_settings(self, budget: PlanBudget, model: Indices, batch_size: Floats, steps: Floats) -> Ranking:
        """Each setting appears once for each optimizer and bands, with the sampling of least noise.

        With several bands, a batch is cut down to one of their groups.
        """
        least_rate = next(rate for rate in (1e-5, 1e-8, 1e-13) if rate * budget.individuals <= 1)
        most_bands = max(high for _, high in self.law.recipes.values())
        counts_range = math.ceil(self.steps_range[0] / most_bands), self.steps_range[1]

        def table(rates: Floats, counts: Floats) -> Floats:
            return _table(budget.epsilon, budget.delta, least_rate, counts_range)(rates, counts)

        @cache  # Optimizers share their estimates.
        def estimated(sampling: Sampling, bands: int) -> Floats:
            batch = np.maximum(np.minimum(batch_size, budget.individuals // bands), 1)
            multiplier = budget.estimated_multiplier(batch, steps, sampling, bands, table)
            return np.maximum(multiplier, limits.NOISE_MULTIPLIER[0])

        noisiest = _HEADROOM * self.law.noise_batch_ratio_range[1]
        columns = []
        for optimizer, bands in self._recipes:
            own = [each for each in self.choices if each.recipe == (optimizer, bands)]
            by_sampling = np.array([estimated(each.sampling, bands) for each in own])
            choice = np.array([self.choices.index(each) for each in own])[by_sampling.argmin(axis=0)]
            batch = np.minimum(batch_size, budget.individuals // bands)
            ratio = by_sampling.min(axis=0) / np.maximum(batch, 1)
            equivalent_ratio = ratio * np.interp(steps, self._knots, self._ratio_factors[own[0]])
            known = self._fits[own[0]][model] & (equivalent_ratio <= noisiest)
            known &= batch >= np.minimum(batch_size, self.min_batch_size)
            loss = np.empty(0)
            if known.any():
                law = self.law.given(batch[known], bands, optimizer, self.layers[model[known]])
                loss = law.loss(self.params[model[known]], steps[known], ratio[known])
            columns.append((*(column[known] for column in (model, batch, steps, ratio, choice)), loss))
        return Ranking(self, *map(np.concatenate, zip(*columns, strict=True)))

    def least_loss(self, budget: PlanBudget) -> float:
        """Infinite where the budget allows no setting."""
        return float(self.rank(budget).loss.min(initial=np.inf))

    def _settings(self, budget: PlanBudget) -> tuple[Indices, Floats, Floats]:
        """Whole B and T for each model. A larger batch never adds noise, so B is the most affordable."""
        individuals = budget.individuals
        examples = np.floor(budget.compute / self.cost)[self._model]
        batch_size = np.minimum(np.floor(examples / self._steps), individuals)
        affordable = batch_size >= self.min_batch_size
        model, examples, batch_size, steps = (
            column[affordable] for column in (self._model, examples, batch_size, self._steps)
        )
        # Rounding a small batch down leaves compute over, which may pay for more steps.
        longer = np.minimum(np.floor(examples / batch_size), self.steps_range[1])
        spare = (longer > steps) & (batch_size < np.minimum(1000, individuals))
        # With fixed batches, a pass that is only begun costs as much privacy as a whole one. So a smaller
        # batch with which the run ends at the end of a pass may be better.
        passes = np.floor(steps / (individuals // batch_size))
        smaller = individuals // np.ceil(steps / np.maximum(passes, 1))
        by_the_pass = [not scheme_type(choice.sampling).amplifies for choice in self.choices]
        ends = (smaller < batch_size) & (smaller >= self.min_batch_size) & any(by_the_pass)
        ends &= (passes <= 30) | all(by_the_pass)
        return (
            np.concatenate([model, model[spare], model[ends]]),
            np.concatenate([batch_size, batch_size[spare], smaller[ends]]),
            np.concatenate([steps, longer[spare], steps[ends]]),
        )


ANY_LOSS = sys.float_info.max
_MAX_EPSILON = 500.0  # a larger one is no answer worth giving
_PRECISION = 1.005


def with_amount(budget: PlanBudget, resource: Resource, amount: float) -> PlanBudget:
    change: dict[str, Any] = {resource: math.ceil(amount) if resource == "individuals" else amount}
    return replace(budget, **change)


def span(ranker: SettingRanker, budget: PlanBudget, resource: Resource) -> tuple[float, float]:
    """The least and the most of a resource that are worth trying."""
    if resource == "compute":
        most = ranker.cost.max() * ranker.steps_range[1] * budget.individuals
        return float(ranker.cost.min() * ranker.steps_range[0]), float(2 * most)
    return (limits.EPSILON[0], _MAX_EPSILON) if resource == "epsilon" else limits.INDIVIDUALS


def least(ranker: SettingRanker, budget: PlanBudget, resource: Resource, loss: float) -> float | None:
    """The least amount, to three digits, at which the estimated loss is `loss` or lower. None if none."""

    def is_enough(amount: float) -> bool:
        return ranker.least_loss(with_amount(budget, resource, amount)) <= loss

    low, high = span(ranker, budget, resource)
    if not is_enough(high):
        return None
    while high > low * _PRECISION:
        middle = math.sqrt(low * high)
        rounded = limits.round_up(middle, 3)  # so that the answer is an amount that was tried
        if rounded < high and is_enough(rounded):
            high = rounded
        else:
            low = middle
    return high


@lru_cache(maxsize=64)
def saturating_compute(ranker: SettingRanker, unlimited: PlanBudget) -> float | None:
    """The least compute that comes within 1% of the loss at any compute."""
    floor = ranker.least_loss(unlimited)
    return least(ranker, unlimited, "compute", NEAR_OPTIMAL * floor) if math.isfinite(floor) else None


def impossible(ranker: SettingRanker, budget: PlanBudget) -> InputError:
    """Why the budget allows no setting, and the least changes that would."""
    fewest = ranker.steps_range[0]
    if ranker.min_batch_size > budget.individuals:
        reason = (
            f"a batch of {ranker.min_batch_size:,} cannot be drawn from {budget.individuals:,} individuals"
        )
    elif budget.compute < ranker.cost.min() * fewest * ranker.min_batch_size:
        reason = (
            f"the compute does not pay for {fewest:,} steps, the fewest that the law measured, "
            f"of {ranker.models[int(ranker.cost.argmin())].name} with a batch of {ranker.min_batch_size:,}"
        )
    else:
        reason = (
            "every setting that it pays for needs a noise-batch ratio above "
            f"{show_power(ranker.law.noise_batch_ratio_range[1])}, the most that the law measured"
        )
    ways = []
    for resource in RESOURCES:
        if amount := least(ranker, budget, resource, ANY_LOSS):
            enough = with_amount(budget, resource, float(amount))
            ways.append(flag(ranker.option_of(resource), getattr(enough, resource)))
    if ways:
        nearest = f"The nearest possible budget changes one thing: {', or '.join(ways)}."
    elif individuals := least(ranker, budget.unlimited, "individuals", ANY_LOSS):
        enough = with_amount(budget, "individuals", max(individuals, budget.individuals))
        compute = least(ranker, enough, "compute", ANY_LOSS)  # There is one, since no limit is enough.
        both = f"{flag(ranker.unit, compute)} {flag('individuals', enough.individuals)}"
        nearest = f"No one change is enough. The nearest possible budget at this ε: {both}."
    else:
        nearest = "No budget is enough for this law."
    return InputError(f"No plan fits this budget: {reason}. {nearest}{_next_sweep(ranker, budget)}")


def _next_sweep(ranker: SettingRanker, budget: PlanBudget) -> str:
    """The command that measures a law for this budget, where the budget is whole and can be met."""
    cheapest = int(ranker.cost.argmin())
    flops = budget.compute / ranker.cost[cheapest] * ranker.models[cheapest].example_flops
    if not math.isfinite(flops) or ranker.min_batch_size > budget.individuals:
        return ""
    return (
        " Or measure a law for this budget, from a spec that names only `data` and `models`: "
        f"`dp-sweeps sweep SPEC --epsilon {budget.epsilon:g} --delta {budget.delta:g} "
        f"--individuals {budget.individuals} --flops {flops:.3g}`."
    )


def unreachable(ranker: SettingRanker, budget: PlanBudget, resource: Resource, loss: float) -> InputError:
    """The error for a `loss` that no amount of `resource` reaches. It names the least possible loss."""
    most = with_amount(budget, resource, span(ranker, budget, resource)[1])
    floor = ranker.least_loss(most)
    if not math.isfinite(floor):
        return impossible(ranker, most)
    what = {"compute": "No compute", "epsilon": f"No ε up to {_MAX_EPSILON:g}", "individuals": "No N"}
    return InputError(
        f"{what[resource]} reaches a loss of {loss:g} with the rest of this budget, inside what the law "
        f"measured. The nearest possible is {flag('target_loss', limits.round_up(floor * 1.002, 4))}."
    )
