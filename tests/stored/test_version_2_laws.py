"""Curves, a law and a plan as version 2 wrote them, from `tests/law/variants.py`. Never regenerate them."""

from pathlib import Path

import pytest

from dp_sweeps import api
from dp_sweeps.law.table import read_curves
from dp_sweeps.planning.plan import read_plan
from dp_sweeps.store.curves import example_flops
from dp_sweeps.store.workspace import Workspace

V2 = Path(__file__).with_name("v2")


def test_a_run_with_bands_and_averaged_weights_keeps_its_id():
    (folder,) = (V2 / "workspace" / "runs").iterdir()
    record = Workspace(V2 / "workspace").read_run(folder.name)
    assert (record.spec.id, record.spec.bands, record.spec.recipe.optimizer.label) == (
        folder.name,
        8,
        "adamw",
    )
    assert record.loss == record.points[-1].loss - record.points[-1].averaging_gain


def test_curves():
    curves = read_curves(V2 / "curves.parquet")
    assert curves.table["params"].nunique() == 4
    assert (str(curves.provenance.measured_on), curves.provenance.classifies) == ("text with 3 labels", True)


def test_a_law_still_predicts_and_charges_what_its_plan_recorded():
    plan, law = read_plan(V2 / "plan.json"), api.load_law(V2 / "law.json")
    point = {"model": plan.model, "steps": plan.steps, "noise_batch_ratio": plan.noise_batch_ratio}
    assert api.predict(law, **point)["loss"] == pytest.approx(plan.loss, rel=1e-9)
    flops = example_flops(law.provenance, plan.model, plan.params, law.seq_len)
    assert flops * plan.batch_size * plan.steps == plan.flops
