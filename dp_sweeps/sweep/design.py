"""Complete a sweep's spec, and estimate its time. Given a budget, choose the settings that it leaves out.

They are laid around the plan that the rules of thumb make for that budget. Loss depends mostly on the
noise-batch ratio, so a run at a small batch stands for the private run at its large one. The grid's batch is
whatever the sweep's share of compute pays for, and probes measure what a larger batch changes.
"""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dp_sweeps import cluster
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.split import Special
from dp_sweeps.planning.candidates import Model
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.rules import learning_rate, setting_by_rule
from dp_sweeps.planning.search import PlanBudget, Setting
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.calibration import Floats
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec import InputError, Positive, Settings, as_input_error, setting, show_power
from dp_sweeps.spec.run import OptimizerSpec, RunSpec, Schedule
from dp_sweeps.spec.shape import BERT_SEQ_LEN, BERT_VOCAB_SIZE, ModelSpec, shape_named
from dp_sweeps.spec.sweep import MAX_POINTS, PLURALS, Aim, Probe, RateSearch, SweepSpec
from dp_sweeps.store.files import locate

# These stand in for what a budget will choose, so that the rest of a spec is checked first.
_TO_BE_CHOSEN = {
    "models": ["1x16"],
    "noise_batch_ratios": [0],
    "learning_rates": [1],
    "batch_sizes": [1],
    "steps": MAX_POINTS,
}


class _Cost(Settings):
    cost: Positive | None  # of the sweep, as a multiple of the private run's


class ResolvedSweep(NamedTuple):
    spec: SweepSpec
    dataset: Dataset | None  # A dry run may have none.
    shapes: list[ModelSpec]
    aim: Aim | None
    warnings: list[str]


def resolve(
    settings: Mapping[str, Any], amounts: Mapping[str, Any], source: str, dry_run: bool
) -> ResolvedSweep:
    """`amounts` holds ε, δ, the individuals and the FLOPs of the private run, or `None` for each."""
    settings = dict(settings)
    given = {PLURALS.get(key, key) for key in settings}
    amounts = {key: value for key, value in amounts.items() if value is not None}
    with as_input_error(source):
        if isinstance(settings.get("adaptive"), dict):
            amounts = settings["adaptive"] | amounts
            settings["adaptive"] = amounts
        aim = Aim(**{key: amounts[key] for key in Aim.model_fields if amounts.get(key) is not None})
        budget = None
        if aim.epsilon and aim.individuals and aim.flops:
            limits.check_budget(aim.epsilon, aim.delta, aim.individuals)
            budget = PlanBudget(aim.epsilon, aim.delta, aim.individuals, aim.flops)
            cost = _Cost(cost=settings.pop("cost", None)).cost
            name = f"epsilon{aim.epsilon:g}-n{aim.individuals}-{aim.flops:.3g}".replace("+", "")
            settings = {"name": name} | _TO_BE_CHOSEN | settings
        spec = SweepSpec.model_validate(settings)

    warnings: list[str] = []
    if dry_run and not locate(spec.data).exists():
        dataset, vocab_size, seq_len = None, BERT_VOCAB_SIZE, max(spec.seq_lens or [BERT_SEQ_LEN])
        warnings.append(
            f"There is no dataset at {spec.data}, so this assumes BERT's vocabulary and {seq_len} tokens."
        )
    else:
        dataset = Dataset.open(spec.data)
        vocab_size, seq_len = dataset.manifest.vocab_size, dataset.manifest.seq_len

    if budget and "models" not in given:
        sizes = _sizes_for(budget.compute, spec.variant, vocab_size, seq_len)
        spec = spec.changed(models=sizes)
    if not all(isinstance(model, str) for model in spec.models):
        from dp_sweeps.training.weights import resolve_weights  # Only fine-tuning needs torch this early.

        spec = spec.with_weights(lambda weights: resolve_weights(weights, dataset, warnings))
    shapes = spec.shapes(vocab_size, seq_len, bool(dataset and dataset.manifest.ends))
    if budget:
        if not _TO_BE_CHOSEN.keys() - {"models"} <= given:
            train = dataset.manifest.train if dataset else None
            most_batch = spec.batch_members(train.sequences, train.individuals)[0] if train else float("inf")
            spec = designed(spec, given, shapes, budget, cost, most_batch)
        # An adaptive sweep's aim only says where to look hardest.
        warnings += _gaps(spec, shapes, budget, needs_a_plan=not (dry_run or spec.adaptive))
    return ResolvedSweep(spec, dataset, shapes, aim if budget else None, warnings)


_LADDER = (
    "1x16", "1x24", "1x32", "1x48", "1x64", "2x64", "2x96", "2x128", "4x192", "4x256", "4x384", "4x512",
    "8x512", "12x768", "24x1024", "24x1536",
)  # fmt: skip
_ROWS = 20  # of each curve
_LONGER = 1.5  # A sweep's runs are this many times as long as the rule of thumb's.
_LEAST_BATCH = 8
_PROBE_SHARE = 0.5  # of the sweep's compute
# The noise levels, how many fewer rates than a full search's, and whether there is a probe. A sweep takes the
# first of these that pays for `_LEAST_BATCH`.
_EFFORTS = ((3, 0, True), (2, 0, True), (2, 0, False), (2, 2, False))


def _sizes_for(flops: float, variant: str, vocab_size: int, seq_len: int) -> list[str]:
    """Three neighbouring sizes around the likely best one.

    That follows a power law from the `starter` law's best size at 1e12 FLOPs to the paper's at 1e19.
    """
    aim = 4.5e4 * (flops / 1e12) ** 0.37
    params = np.array([shape_named(name, variant, vocab_size, seq_len).params for name in _LADDER])
    middle = int(np.clip(abs(np.log(params / aim)).argmin(), 1, len(_LADDER) - 2))
    return list(_LADDER[middle - 1 : middle + 2])


def _ratios(run: Setting, budget: PlanBudget, steps: ArrayLike, bands: int) -> Floats:
    """The noise-batch ratio at each number of steps, with the largest batch that the compute pays for."""
    counts = np.maximum(np.asarray(steps).round(), 1)
    batch_size = np.clip(budget.compute / run.model.example_flops // counts, 1, budget.individuals // bands)
    return budget.estimated_multiplier(batch_size, counts, "cyclic-poisson", bands) / batch_size


def designed(
    spec: SweepSpec,
    given: Collection[str],
    shapes: list[ModelSpec],
    budget: PlanBudget,
    cost: float | None,
    most_batch: float,
) -> SweepSpec:
    """`spec` with each setting that is not among the `given` ones chosen for the `budget`.

    It costs at most `cost` times the private run, unless its batch size is given.
    """

    def filled(base: SweepSpec, **settings: Any) -> SweepSpec:
        return base.model_copy(update={key: value for key, value in settings.items() if key not in given})

    # Rates that were written by hand are meant for the optimizer, bands and schedule that the spec then has.
    if "learning_rates" in given:
        given = {*given, "optimizer", "bands"}
    if "steps" in given:
        given = {*given, "log_every", "schedule"}
    spec = filled(spec, optimizer=OptimizerSpec(name="adamw"))
    runs = _affordable_runs(spec, shapes, budget, min(spec.bands) if "bands" in given else None)
    middle = runs[len(runs) // 2]
    log_every = math.ceil(max(_LONGER * middle.steps, runs[0].steps) / _ROWS)
    schedule = Schedule(warmup_steps=log_every, decay_steps=round(_LONGER * _ROWS * log_every))
    spec = filled(spec, steps=_ROWS * log_every, log_every=log_every, schedule=schedule)
    spec = filled(spec, bands=[middle.choice.bands])
    levels = _levels(spec, budget, runs, middle)
    spent = max(run.model.example_flops * run.batch_size * run.steps for run in runs)
    # The usual cost is 4 times the private run's up to 5e11 FLOPs, and falls to a quarter at 1e18.
    usual_cost = 4 * max(budget.compute / 5e11, 1) ** -(math.log(16) / math.log(1e18 / 5e11))
    allowed = (cost or usual_cost) * spent
    largest = int(min(middle.batch_size, most_batch))
    for level_count, fewer_rates, may_probe in _EFFORTS:
        own = filled(spec, noise_batch_ratios=sorted({*levels[:level_count]}), batch_sizes=[1], probes=[])
        own = filled(own, learning_rates=_rates(own, runs, levels[-1], fewer_rates))
        probes = may_probe and not ({"probes", "batch_sizes"} & {*given} or spec.adaptive)
        share = 1 - _PROBE_SHARE if probes else 1
        batch_size = min(math.floor(share * allowed / _flops(own, shapes)), largest)
        if "batch_sizes" in given or batch_size >= min(_LEAST_BATCH, largest):
            break
    if "batch_sizes" not in given and batch_size < 1:
        least = limits.round_up(_flops(own, shapes) / spent, 2)
        raise InputError(
            f"A sweep of these models costs at least {least:g} times the private run. "
            f"Give fewer models, or allow that with {setting('cost', float(least))}."
        )
    own = filled(own, batch_sizes=[batch_size])
    if probes:  # The middle model, at the largest batch that the rest of the compute pays for.
        cell = {"noise_batch_ratios": levels[-1:], "batch_sizes": [1]}
        probed = [each for each in shapes if each.name == middle.model.name]
        left = allowed - _flops(own, shapes)
        larger = min(math.floor(left / _flops(own.changed(**cell), probed)), largest)
        if larger >= 2 * own.batch_size:
            probe = Probe(models=[middle.model.name], noise_batch_ratios=levels[-1:], batch_sizes=[larger])
            own = filled(own, probes=[probe])
    return own


def _affordable_runs(
    spec: SweepSpec, shapes: list[ModelSpec], budget: PlanBudget, bands: int | None
) -> list[Setting]:
    """Each model's private run by the rules of thumb, from the cheapest model up.

    A budget that does not pay even for that one is refused.
    """
    request = Request(**budget.amounts, bands=bands)
    shapes = sorted(shapes, key=spec.example_flops)
    models = (Model.without_law(shape, spec.example_flops(shape)) for shape in shapes)
    planned = (setting_by_rule(model, budget, model.example_flops, request)[0] for model in models)
    runs = [next(planned)]
    with suppress(InputError):
        runs.extend(planned)
    return runs


def _levels(spec: SweepSpec, budget: PlanBudget, runs: list[Setting], middle: Setting) -> list[float]:
    """Three noise-batch ratios: the least of any plan, the most of any good plan, and the rule's own."""
    bands = min(spec.bands)
    first = spec.schedule_for(spec.steps).warmup_steps + 1
    least = min(_ratios(run, budget, np.geomspace(first, spec.steps, 8), bands).min() for run in runs)
    most = max(_ratios(run, budget, [min(_LONGER * run.steps, spec.steps)], bands)[0] for run in runs)
    own = _ratios(middle, budget, [min(middle.steps, spec.steps)], bands)[0]
    low, high = math.floor(2 * math.log2(least / 1.1)), math.ceil(2 * math.log2(most * 1.1))
    between = min(max(math.floor(2 * math.log2(own)), low + 1), high - 1)
    return [2 ** (power / 2) for power in (low, high, between)]


def _rates(spec: SweepSpec, runs: list[Setting], ratio: float, fewer_rates: int) -> RateSearch:
    """A search that starts from the rule's rate. It tries one more for pretrained weights."""
    bands = min(spec.bands)
    guesses = []
    for run in runs:
        assert run.model.shape
        mechanism = Mechanism.model_construct(
            batch_size=_LEAST_BATCH, steps=run.steps, noise_multiplier=ratio * _LEAST_BATCH, bands=bands
        )
        guesses.append(learning_rate(run.model.shape, spec.optimizer, mechanism))
    low, high = (round(2 * math.log2(rate)) / 2 for rate in (min(guesses), max(guesses)))
    pretrained = any(run.model.shape and run.model.shape.pretrained for run in runs)
    trials = 3 + pretrained + int((high - low) / 2) - fewer_rates
    return RateSearch(low=2 ** (low - 3), high=2 ** (high + 3), trials=trials)


def _flops(spec: SweepSpec, shapes: list[ModelSpec]) -> float:
    return sum(cell.most_flops for cell in spec.cells(shapes))


def _gaps(spec: SweepSpec, shapes: list[ModelSpec], budget: PlanBudget, needs_a_plan: bool) -> Iterator[str]:
    """Where the spec's main grid misses what the budget's plan will need."""
    bands = min(spec.bands)
    runs = _affordable_runs(spec, shapes, budget, bands)
    # Half of the rule's steps is about as few as a good plan has, and needs the least noise.
    needs = [_ratios(run, budget, np.array([0.5, 1]) * min(run.steps, spec.steps), bands) for run in runs]
    least, most = float(np.min(needs)), float(np.max(needs))
    lowest, highest = min(spec.noise_batch_ratios), max(spec.noise_batch_ratios)
    remedy = "Add that to `noise_batch_ratios`, or leave the key out, and the budget fills it in."
    if highest < most:
        gap = (
            f"The spec's noise-batch ratios stop at {show_power(highest)}, and this budget needs up to "
            f"{show_power(2 ** math.ceil(math.log2(most)))}. {remedy}"
        )
        if needs_a_plan and highest < least:
            raise InputError(gap)
        yield gap
    if lowest > least:
        yield (
            f"The spec's noise-batch ratios start at {show_power(lowest)}, and this budget needs down to "
            f"{show_power(2 ** math.floor(math.log2(least)))}. {remedy}"
        )
    wanted = min(run.steps for run in runs)
    if spec.steps < wanted:
        yield (
            f"The spec's runs end at step {spec.steps:,}, and this budget is likely best spent on {wanted:,} "
            "or more. Raise `steps`, or leave the key out, and the budget fills it in."
        )


_PATIENCE_SECONDS = 10  # After this, larger models are taken to be slower in proportion to their FLOPs.
_TIMED_SECONDS = 0.3  # for each model


def sweep_seconds(spec: SweepSpec, shapes: list[ModelSpec], special: Special) -> float | None:
    """For the whole grid, with no run pruned or reused. `None` where it would not run on this machine."""
    import torch

    from dp_sweeps.training.placement import Placement
    from dp_sweeps.training.steps import throwaway_job
    from dp_sweeps.training.trainer import Trainer

    here = {"CPU": float(os.cpu_count() or 1), "GPU": float(torch.cuda.device_count())}
    try:
        execution = cluster.place(spec.execution, [here])
    except InputError:
        return None
    if cluster.joins():
        return None
    # Compiling would take longer than a dry run should, so a GPU's estimate is on the slow side.
    placement = Placement.of(execution.changed(compile=False, cuda_graphs=False))

    def seconds_per_flop(run: RunSpec) -> float:
        """From a few steps on one microbatch of made-up rows."""
        trainer = Trainer(run.recipe, special, run.batch_size, placement, tallies=True)
        trainer.reset(0)
        size = trainer.microbatch
        mechanism = Mechanism(individuals=size, batch_size=size, steps=1, noise_multiplier=1)
        seconds = trainer.step_seconds(throwaway_job(run.recipe, mechanism), size, _TIMED_SECONDS)
        return seconds / run.recipe.flops(size, 1)

    threads = torch.get_num_threads()
    deadline = perf_counter() + _PATIENCE_SECONDS
    paces: dict[tuple[ModelSpec, int], float] = {}
    seconds = 0.0
    torch.set_num_threads(execution.cpus_per_worker)
    try:
        for cell in sorted(spec.cells(shapes), key=lambda cell: spec.example_flops(cell.shape)):
            run = cell.runs_at("", 1e-6)[0]
            work = (cell.shape, cell.batch_size)
            fits = placement.state_bytes(run.recipe, 1) < placement.memory_bytes / 4
            if work not in paces and fits and perf_counter() < deadline:
                paces[work] = latest = seconds_per_flop(run)
            if not paces:
                return None
            seconds += paces.get(work, latest) * cell.most_flops
    finally:
        torch.set_num_threads(threads)
    return seconds / execution.workers / (execution.max_concurrent_runs or 1)
