"""The runs that test a plan against a smaller model, a larger one and the paper's recipe, and the verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, Literal, Self

import numpy as np

from dp_sweeps.data.dataset import Manifest
from dp_sweeps.law.law import Law
from dp_sweeps.law.numerics import Curve, local_line
from dp_sweeps.law.tidy import LEAST_LOSS
from dp_sweeps.planning.advice import AXES, overuse
from dp_sweeps.planning.candidates import Choice, Model, candidate_models, choices_of, width_step
from dp_sweeps.planning.plan import Plan
from dp_sweeps.planning.search import CertifiedSetting, PlanBudget, Setting, SettingRanker
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import Recipe, RunSpec
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.store.workspace import RunRecord

Role = Literal["smaller", "planned", "larger", "paper"]
_FACTOR = 2.0  # a rival's size, against the plan's
_LEAST_FACTOR = 1.25  # a closer size would differ from the plan by less than one seed does from another
_FIRST_SEED = 1000  # sweeps count from 0, and a test of the law must not share their weights and batches


@dataclass(frozen=True)
class Contender(CertifiedSetting):
    """The plan itself, or one of its rivals."""

    role: Role
    recipe: Recipe


@dataclass(frozen=True)
class Validation:
    plan: Plan
    law: Law
    data: Manifest
    settings: tuple[Contender, ...]  # smallest first, and then the paper's recipe

    @classmethod
    def of(cls, plan: Plan, law: Law, data: Manifest) -> Self:
        """Refuses, before anything is trained, whatever would make the comparison meaningless."""
        law = law.by_length().get(plan.seq_len, law)
        _check_alike(plan, law, data)
        guarantee = certify(plan.mechanism, plan.delta)  # The plan's file may have been edited.
        own = _model(law, plan.recipe.shape), _choice_of(plan), plan.batch_size, plan.steps
        planned = Contender(*own, plan.mechanism, guarantee, "planned", plan.recipe)
        rivals = rival(law, plan, "smaller"), planned, rival(law, plan, "larger"), paper_rival(law, plan)
        settings = tuple(filter(None, rivals))
        members, called = plan.batch_members(data.train.sequences, data.train.individuals)
        for setting in settings:
            if setting.batch_size > members:
                raise InputError(
                    f"The {setting.role} model's batch of {setting.batch_size:,} cannot be drawn "
                    f"from the data's {members:,} {called}. Prepare more text."
                )
        return cls(plan, law, data, settings)

    def runs(self, setting: Contender, seeds: int) -> list[RunSpec]:
        evaluated_as = (self.law.provenance and self.law.provenance.evaluated_as) or self.law.batch_size
        return [
            RunSpec(
                fingerprint=self.data.fingerprint,
                recipe=setting.recipe,
                batch_size=setting.batch_size,
                steps=setting.steps,
                noise_batch_ratio=setting.mechanism.noise_batch_ratio,
                bands=setting.mechanism.bands,
                seed=_FIRST_SEED + seed,
                log_every=_row_spacing(self.law),
                evaluated_as=evaluated_as if self.law.measure == "eval_loss" else None,
            )
            for seed in range(seeds)
        ]

    def verdict(self, records: Sequence[Sequence[RunRecord]]) -> dict[str, Any]:
        """`records` holds each setting's runs. A setting with a run that diverged has no realised loss."""
        rows = [self._row(setting, runs) for setting, runs in zip(self.settings, records, strict=True)]
        own = next(row for row in rows if row["role"] == "planned")
        ended = [row for row in rows if row["realised_loss"] is not None]
        winner = min(ended, key=lambda row: row["realised_loss"], default=None)
        best_rival = min((row["realised_loss"] for row in ended if row is not own), default=None)
        return {
            "epsilon": self.plan.budget.epsilon,
            "delta": self.plan.delta,
            "individuals": self.plan.individuals,
            **{key: own[key] for key in ("flops", "predicted_loss", "realised_loss", "relative_error")},
            "planned_won": winner is own if len(rows) > 1 else None,
            "winner": winner and winner["model"],
            "margin": own["realised_loss"] and best_rival and best_rival / own["realised_loss"] - 1,
            "rows": rows,
            "warnings": self._warnings(rows, own),
        }

    def _row(self, setting: Contender, records: Sequence[RunRecord]) -> dict[str, Any]:
        mechanism = setting.mechanism
        expected = setting.predicted(self.law)
        predicted, low, high = expected["loss"], expected["low"], expected["high"]
        losses = [realised_loss(run, self.law.measure) for run in records if run.status == "finished"]
        realised = fmean(losses) if len(losses) == len(records) else None
        return {
            "role": setting.role,
            **setting.summary,
            **mechanism.model_dump(include={"sampling", "noise_multiplier", "bands"}),
            "optimizer": setting.recipe.optimizer.label,
            "noise_batch_ratio": mechanism.noise_batch_ratio,
            "learning_rate": setting.recipe.learning_rate,
            "epsilon": setting.guarantee.epsilon,
            "flops": setting.recipe.flops(mechanism.batch_size, mechanism.steps),
            "predicted_loss": predicted,
            "low": low,
            "high": high,
            "extrapolated": expected["extrapolated"],
            "realised_loss": realised,
            "losses": losses,
            "relative_error": realised and predicted / realised - 1,
            "within_interval": realised is not None and low <= realised <= high,
            "runs": [record.spec.id for record in records],
        }

    def _warnings(self, rows: Sequence[dict[str, Any]], own: dict[str, Any]) -> list[str]:
        warnings = [
            f"There is no {role} model that the plan's compute can train."
            for role in ("smaller", "larger")
            if role not in (row["role"] for row in rows)
        ]
        for row in rows:
            if row["extrapolated"]:
                warnings.append(
                    f"The {row['role']} model, {row['model']}, is extrapolated: the law did not measure its "
                    f"{' or '.join(AXES[name] for name in row['extrapolated'])}."
                )
        if self.plan.loss and abs(own["predicted_loss"] / self.plan.loss - 1) > 1e-4:
            warnings.append(
                f"The plan expected a loss of {self.plan.loss:.3f}, and this law expects "
                f"{own['predicted_loss']:.3f}. The law or the plan has changed; the table has the law's."
            )
        if self.law.provenance and self.law.provenance.fingerprint != self.data.fingerprint:
            warnings.append("The law was measured on other text, which may shift every loss up or down.")
        drawn = max(row["batch_size"] * row["steps"] for row in rows) * self.plan.sequences_per_step
        return warnings + overuse(drawn / self.data.train.sequences)


def rival(law: Law, plan: Plan, role: Role) -> Contender | None:
    """`None` where no such model exists, or the plan's compute does not pay for training it."""
    shape = rival_shape(law, plan.recipe.shape, _FACTOR if role == "larger" else 1 / _FACTOR)
    if shape is None:
        return None
    model = _model(law, shape)
    setting = _best_setting(law, plan, [model], choices_of(law, plan.optimizer))
    if setting is None:  # Each needs more noise than the law measured, so keep the plan's steps and sampling.
        affordable = int(_budget(plan).compute / (model.example_flops * plan.steps))
        batch_size = min(affordable, plan.individuals // plan.bands)
        setting = Setting(model, _choice_of(plan), batch_size, plan.steps)
    return _contender(law, plan, role, setting) if setting.batch_size else None


def paper_rival(law: Law, plan: Plan) -> Contender | None:
    """The best of the paper's recipe at any size, unless the plan follows it or the law lacks it."""
    choices = [choice for choice in choices_of(law) if choice.is_the_papers]
    models = [model for model in candidate_models(law) if model.shape]
    if _choice_of(plan).is_the_papers or not choices or not models:
        return None
    setting = _best_setting(law, plan, models, choices)
    return _contender(law, plan, "paper", setting) if setting else None


def rival_shape(law: Law, shape: ModelSpec, factor: float) -> ModelSpec | None:
    """Nearest to `factor` times the size: a model that the planner could have chosen, or else a new width."""
    unit = width_step(shape.heads, shape.width)
    widths = [shape.changed(width=width) for width in range(unit, 3 * shape.width, unit)]
    chosen_from = [model.shape for model in candidate_models(law) if model.shape]
    # Among pretrained models, any other is a rival, and there is no new width to be had.
    fixed = any(other.pretrained for other in (shape, *chosen_from))
    least = 1 if fixed else _LEAST_FACTOR
    size = law.size_of(shape.name, shape.params)
    for shapes in (chosen_from, [] if fixed else widths):
        ratios = {other: law.size_of(other.name, other.params) / size for other in shapes}
        apart = {other: ratio if factor > 1 else 1 / ratio for other, ratio in ratios.items() if ratio != 1}
        far_enough = [other for other in apart if apart[other] >= least]
        if far_enough:
            return min(far_enough, key=lambda other: abs(math.log(ratios[other] / factor)))
    return None


def _model(law: Law, shape: ModelSpec) -> Model:
    return Model.of(law, shape.name, shape.params, shape)


def _choice_of(plan: Plan) -> Choice:
    return Choice(plan.optimizer, plan.sampling, plan.bands)


def _budget(plan: Plan) -> PlanBudget:
    flops = plan.recipe.flops(plan.batch_size, plan.steps)
    return PlanBudget(plan.budget.epsilon, plan.delta, plan.individuals, flops)


def _best_setting(law: Law, plan: Plan, models: list[Model], choices: list[Choice]) -> Setting | None:
    """What the planner ranks best within the plan's budget, if the law knows any such setting."""
    ranker = SettingRanker(law, models, choices=choices, max_steps=max(plan.steps, law.steps_range[1]))
    ranking = ranker.rank(_budget(plan))
    return ranking.setting(ranking.best()) if ranking.loss.size else None


def _contender(law: Law, plan: Plan, role: Role, setting: Setting) -> Contender:
    """The setting with certified noise and the law's learning rate, and otherwise trained as the plan is."""
    certified = setting.certified(_budget(plan))
    changes = {
        "shape": setting.model.shape,
        "optimizer": setting.choice.optimizer,
        "learning_rate": certified.predicted(law)["learning_rate"],
    }
    return Contender(**vars(certified), role=role, recipe=plan.recipe.changed(**changes))


def realised_loss(record: RunRecord, measure: str = "loss") -> float:
    """The loss at the last step, smoothed as a law's curves are, without the warm-up's rows."""
    spec = record.spec
    points = [p for p in record.points if p.step > spec.recipe.schedule.warmup_steps] or record.points[-1:]
    column = "model_loss" if measure == "loss" else measure
    steps, loss = np.array([(point.step, getattr(point, column)) for point in points], dtype=float).T
    loss = np.maximum(loss, LEAST_LOSS)
    run = Curve(spec.recipe.shape.params, spec.noise_batch_ratio, spec.recipe.learning_rate, "", steps, loss)
    return float(local_line(run, steps[-1:])[0])


def _row_spacing(law: Law) -> int:
    """The sweep's steps between rows. A row is a mean since the last, so other spacings lag differently."""
    gaps = [np.diff(curve.steps).min() for curve in law.evidence.curves if len(curve.steps) > 1]
    return max(1, round(median(gaps))) if gaps else law.steps_range[0]


def _check_alike(plan: Plan, law: Law, data: Manifest) -> None:
    sweep = law.provenance
    tokenizer = sweep.tokenizer if sweep else plan.tokenizer
    shape = plan.recipe.shape
    if plan.seq_len != law.seq_len or plan.tokenizer != tokenizer:
        raise InputError("The plan was made from a law with another tokenizer or sequence length.")
    if sweep and sweep.measured_on != data.form:
        raise InputError(f"The law was measured on {sweep.measured_on}, and the data is {data.form}.")
    data.check_scores(shape)
    if law.measure == "eval_loss" and data.eval is None:
        raise InputError("The law predicts held-out loss, and the data has no evaluation split.")
    # A window that is cut from a longer sequence holds more text than a sequence prepared at that length.
    # So longer data is accepted only if the law was measured on such windows too.
    windowed = law.has_several_lengths or (sweep and sweep.fingerprint == data.fingerprint)
    if data.seq_len < law.seq_len or (data.seq_len > law.seq_len and not windowed):
        raise InputError(
            f"The data's sequences have {data.seq_len} tokens, and the law's have {law.seq_len}. "
            f"Prepare the text again with {flag('seq_len', law.seq_len)}."
        )
    if tokenizer not in (None, data.tokenizer) or data.vocab_size != shape.vocab_size:
        raise InputError(
            f"The data's tokenizer is {data.tokenizer}, and the law's is {tokenizer}, so their losses cannot "
            f"be compared. Prepare the text again with {flag('tokenizer')} set to the sweep's dataset folder."
        )
