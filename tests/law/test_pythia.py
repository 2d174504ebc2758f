"""The shipped law of a pretrained family."""

import numpy as np
import pytest

from dp_sweeps import api
from dp_sweeps.law.fitting import fit_laws
from dp_sweeps.law.table import read_curves
from tests.command import DATA

FAMILY = [f"EleutherAI/pythia-{size} lora=8" for size in ("14m", "31m", "70m")]
POINT = {"steps": 100, "noise_batch_ratio": 2**-7}


def test_it_is_what_fit_makes_of_its_curves_and_the_sizes_share_a_form():
    law = fit_laws(read_curves(DATA / "pythia.parquet"), of_eval_loss=True)
    forms = dict(zip(law.models, map(id, law.form.forms), strict=True))
    assert len({forms.pop(name) for name in FAMILY}) == 1
    assert len(set(forms.values())) == len(forms) == 3  # Another rank, or no adapter, is no size of it.
    names = list(law.models)
    np.testing.assert_allclose(
        law.loss(names, 100, 2**-7), api.load_law("pythia").loss(names, 100, 2**-7), 1e-3
    )
    assert law.backtest[law.form.name]["largest size"].points
    assert law.evidence.findings == api.load_law("pythia").evidence.findings
    thin = [found for found in law.evidence.findings if found.kind == "scattered"]
    assert {found.detail for found in thin} == {"1 rate", "2 rates"}
    assert f"{FAMILY[0]} noise=2^-8" not in [found.subject for found in thin]  # Its third rate was pruned.


def test_it_predicts_other_sizes_with_wider_intervals():
    measured = api.predict("pythia", model=FAMILY[-1], **POINT)
    larger = api.predict("pythia", params=160e6, **POINT)
    assert "params" in larger["extrapolated"]
    assert larger["high"] / larger["low"] > measured["high"] / measured["low"]
    with pytest.raises(api.InputError, match="could mean"):
        api.predict("pythia", params=14.08e6, **POINT)


def test_the_report_names_the_model_that_the_plan_takes(tmp_path):
    budget = {"delta": 1e-6, "individuals": 20_000, "flops": 1e14}
    plan = api.plan("pythia", epsilon=4, **budget)
    api.report("pythia", tmp_path / "report.html", epsilons=4, **budget)
    winners = (tmp_path / "report.html").read_text().partition("Which model wins")[2].partition("</table>")[0]
    assert f"<td>{plan['model']}</td>" in winners
