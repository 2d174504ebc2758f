"""The report as one HTML page that needs nothing else: figures, tables, style and script are all inside."""

import shlex
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from dp_sweeps.law.diagnostics import summary
from dp_sweeps.law.fitting import rate_warnings
from dp_sweeps.law.law import Law
from dp_sweeps.law.tidy import FindingList
from dp_sweeps.planning.advice import advise_on_law
from dp_sweeps.planning.analyses import BudgetGrid
from dp_sweeps.planning.candidates import describe_model
from dp_sweeps.planning.plan import Plan
from dp_sweeps.planning.planner import make_plan
from dp_sweeps.privacy.mechanism import scheme_type
from dp_sweeps.report.figures import show_scientific
from dp_sweeps.report.sections import Section, csv_bytes
from dp_sweeps.spec import show_count, show_power
from dp_sweeps.spec.numbers import show_as_power
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.store.files import Location, write_bytes

Row = Mapping[Any, Any]  # of the `explorer` analysis
ANSWERS = {"model": "Train", "loss": "Expected loss", "guarantee": "Guarantee"}
DETAILS = {
    "params": "Parameters",
    "batch_size": "Batch size",
    "steps": "Steps",
    "bands": "Bands",
    "learning_rate": "Learning rate",
    "noise_batch_ratio": "Noise-batch ratio",
    "tokens_per_param": "Tokens per parameter",
    "passes": "Passes over the data",
}
_SLIDERS = {
    "epsilon": ("Privacy, ε", "{:g}".format),
    "individuals": ("Individuals, N", show_count),
    "flops": ("Compute, FLOPs", show_scientific),
}
_IMPOSSIBLE = {
    "status": "no plan",
    "fields": dict.fromkeys(ANSWERS | DETAILS, ("–", "")),
    "warnings": [
        "No setting that the law measured fits this budget. Raise ε, N or compute; the command names the "
        "nearest budget that does."
    ],
}


@dataclass(frozen=True)
class Explorer:
    first: dict[str, Any]  # the plan that the page opens on
    sliders: list[dict[str, Any]]
    plans: dict[str, dict[str, Any]]  # by the sliders' positions
    warnings: list[str]  # that hold at every budget

    @classmethod
    def of(cls, table: pd.DataFrame, scope: BudgetGrid, plan: Plan | None) -> "Explorer":
        """It opens on the possible budget nearest the user's own, or the middle. `plan` is that budget's."""
        law = scope.law
        rows = table.to_dict("records")
        values = {name: sorted(set(table[name])) for name in _SLIDERS}
        places = pd.DataFrame({name: table[name].map(each.index) for name, each in values.items()})
        own = dict(scope.aim)
        wanted = [
            each.index(own[name]) if own[name] in each else (len(each) - 1) / 2
            for name, each in values.items()
        ]
        start = int((places - wanted).abs().sum(axis=1)[table["possible"] | bool(plan)].idxmin())
        plan = plan or make_plan(law, scope.request(rows[start]))
        general = list(advise_on_law(plan, law))
        plans = [_estimated(row, scope) if row["possible"] else _IMPOSSIBLE for row in rows]
        plans[start] = _certified(plan, law, [each for each in plan.warnings if each not in general])
        if any(rows[start][name] != getattr(plan, name) for name in ("batch_size", "sampling")):
            # The data's ledger called for this plan, and the command knows of no ledger.
            rows[start]["arguments"] += f" --min-batch-size {plan.batch_size} --sampling {plan.sampling}"
        plans = [each | {"arguments": row["arguments"]} for each, row in zip(plans, rows, strict=True)]
        sliders = [
            {
                "name": name,
                "label": label,
                "start": int(places[name][start]),
                "values": [*map(show, values[name])],
            }
            for name, (label, show) in _SLIDERS.items()
        ]
        keys = [",".join(map(str, place)) for place in places.to_numpy()]
        return cls(plans[start], sliders, dict(zip(keys, plans, strict=True)), general)


def loss_unit(law: Law) -> str:
    made = law.provenance
    if made is None:
        return "nats per token"
    if made.classifies:
        return "nats per example"
    if not all(shape.causal for shape in made.shapes.values()):
        return "nats per masked token"
    return "nats per token of a reply" if made.measured_on.kind == "chat" else "nats per token"


def _estimated(row: Row, scope: BudgetGrid) -> dict[str, Any]:
    shape = next(model.shape for model in scope.ranker.models if model.name == row["model"])
    fields = _fields(row, shape, scope.law, f"ε ≤ {row['epsilon']:g}, δ = {row['delta']:g}")
    return {"status": "noise estimated", "fields": fields, "warnings": row["warnings"].splitlines()}


def _certified(plan: Plan, law: Law | None, warnings: list[str]) -> dict[str, Any]:
    row = plan.as_json() | {"optimizer": plan.optimizer.label}
    for name, (low, high) in plan.near_optimal.items():
        row |= {f"{name}_low": low, f"{name}_high": high}
    if law:
        point = law.size_of(plan.model, plan.params), plan.steps, plan.noise_batch_ratio
        row["interval_reason"] = law.of_run(plan, plan.optimizer, plan.shape).interval_reason(*point)
    fields = _fields(row, plan.shape, law, f"ε = {plan.epsilon}, δ = {plan.delta}")
    return {"status": "exact", "fields": fields, "warnings": warnings}


def _fields(row: Row, shape: ModelSpec | None, law: Law | None, guarantee: str) -> dict[str, tuple[str, str]]:
    """Each field's value, and a remark on it."""

    def near(name: str) -> str:
        low, high = (show_count(row.get(f"{name}_{end}", 0)) for end in ("low", "high"))
        return "" if low == high else f"{low} to {high} are within 1%"

    batch_size, steps, bands = (f"{row[name]:,.0f}" for name in ("batch_size", "steps", "bands"))
    correlated = row["bands"] > 1
    run = f"{steps} steps at batch size {batch_size}"
    if correlated:
        run += f", with noise that is correlated over {bands} steps (“bands”)"
    protected = f"{row['individuals']:,} individuals, the people who wrote the text"
    return {
        "model": (row["model"], f"{describe_model(shape, row['params'])}; {run}."),
        "loss": _loss(row, law),
        "guarantee": (guarantee, f"Differential privacy for each of {protected}. A lower ε is more private."),
        "params": (show_count(row["params"]), near("params")),
        "batch_size": (batch_size, near("batch_size")),
        "steps": (steps, near("steps")),
        "bands": (bands, "of correlated noise" if correlated else "independent noise"),
        "learning_rate": (show_as_power(row["learning_rate"]), f"with {row['optimizer']}"),
        "noise_batch_ratio": (show_as_power(row["noise_batch_ratio"]), scheme_type(row["sampling"]).title),
        "tokens_per_param": (show_count(row["tokens_per_param"]), ""),
        "passes": (show_count(row["passes"]), ""),
    }


def _loss(row: Row, law: Law | None) -> tuple[str, str]:
    if law is None:
        return "unknown", "This plan is from rules of thumb. A sweep would tell."
    remark = f"In {loss_unit(law)}."
    if (made := law.provenance) and made.plateau:
        remark += f" {made.frequencies.capitalize()} alone give {made.plateau:.2f}."
    interval = f"The 90% interval is {row['low']:.3f} to {row['high']:.3f}. {row['interval_reason']}"
    return f"{row['loss']:.3f}", f"{remark} {interval}"


def write_page(
    path: Location,
    sections: Sequence[Section],
    law: Law | None,
    scope: BudgetGrid,
    law_arguments: Sequence[str],
    plan: Plan | None = None,
) -> None:
    """`law_arguments` name the law in the page's commands. `plan` is the one made for `scope.aim`, if any."""
    templates = Environment(
        loader=PackageLoader("dp_sweeps.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "base64": lambda content: b64encode(content).decode(),
        "csv": csv_bytes,
        "batch_summary": summary,
        "loss_unit": loss_unit,
        "short": show_count,
        "power": show_power,
        "scientific": show_scientific,
        "whole": "{:,.0f}".format,
        "percent": "{:.2%}".format,
    }
    missing = [each for each in sections if each.missing and not (plan and each.name == "explorer")]
    shown = {section.name: section for section in sections if not section.missing}
    grid = shown.pop("explorer", None)
    explorer = Explorer.of(grid.table, scope, plan) if grid else None
    if plan and not grid:
        explorer = Explorer(_certified(plan, law, plan.warnings), sliders=[], plans={}, warnings=[])
    warnings = explorer.warnings if explorer else law.warnings if law else []
    page = templates.get_template("page.html").render(
        law=law,
        delta=scope.delta,
        sections=shown.values(),
        missing=missing,
        warnings=[*warnings, *(rate_warnings(law) if law else ())],
        findings=FindingList(law.evidence.findings).by_kind() if law else {},
        grid=grid,
        explorer=explorer,
        command=shlex.join(["dp-sweeps", "plan", *law_arguments]),
        answers=ANSWERS,
        details=DETAILS,
        version=version("dp-sweeps"),
    )
    write_bytes(path, page.encode())
