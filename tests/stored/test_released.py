"""What release a5a25b7 left with its users: registered models, killed private runs, and calling code.

That release wrote these files, and only the paths in them were replaced since. Never regenerate them.
"""

import inspect
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import typer

from dp_sweeps import api
from dp_sweeps.cli.main import app

V1 = Path(__file__).with_name("v1")
SURFACE = json.loads((V1 / "surface.json").read_text(encoding="utf-8"))
KILLED = {"bert": "private-8890f3e673d6", "gpt2": "private-a56a4ffc8ab3", "llama": "private-e1c396575b39"}


def loaded(name, tmp_path):
    import mlflow

    return mlflow.pyfunc.load_model(str(shutil.copytree(V1 / "registered" / name, tmp_path / name)))


def test_a_registered_laws_own_code_predicts_through_mlflow(tmp_path):
    law, point = loaded("law", tmp_path), {"params": 1000, "steps": 30, "noise_batch_ratio": 0.01}
    (row,) = law.predict(point | {"seq_len": "8"}).to_dict("records")
    released = [3.6622801886910894, 2.2653331737718236, 5.920672656794015]
    assert [row["loss"], row["low"], row["high"]] == pytest.approx(released, rel=1e-9)
    assert (row["learning_rate_at_edge"], row["extrapolated"]) == (True, "")
    with pytest.raises(api.InputError, match="Missing: steps"):
        law.predict({"params": 1000, "noise_batch_ratio": 0.01})


def test_a_registered_private_model_predicts_through_mlflow_and_its_statement_holds(tmp_path):
    filled = loaded("private-model", tmp_path).predict(["the [MASK] of [MASK]", "a [MASK] is"])
    assert filled == ["the 8 of 8", "a 8 is"]
    (statement,) = (V1 / "registered").rglob("privacy-statement.json")
    assert 2.99 < api.account(statement=statement)["epsilon"] <= 3


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Three runs on one dataset, each with its own sampler, and each killed in step 4 of 6."""
    folder = shutil.copytree(V1 / "interrupted", tmp_path_factory.mktemp("killed") / "moved")
    for weights in shutil.copytree(V1 / "reference/weights", folder / "weights").iterdir():
        shutil.copytree(folder / "messages/tokenizer", weights, dirs_exist_ok=True)
    return folder


@pytest.mark.parametrize("model", KILLED)
def test_a_killed_private_run_resumes_without_paying_twice(model, killed, monkeypatch):
    monkeypatch.chdir(killed)
    before, shown = api.ledger("messages"), []
    result = api.train(f"{model}.yaml", "messages", progress=shown.append)
    after = api.ledger("messages")
    assert (result["run"], result["updates"], shown[0]["resumed"]) == (KILLED[model], 6, True)
    assert [run["run"] for run in after["runs"]] == list(KILLED.values())
    assert after["total"] == before["total"]
    place = list(KILLED).index(model)
    assert (before["runs"][place]["recorded"], after["runs"][place]["recorded"]) == (2, 6)


def test_the_released_names_remain():
    assert set(SURFACE["names"]) <= set(api.__all__)
    assert all(hasattr(api, name) for name in api.__all__)


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_a_released_call_is_still_accepted(name):
    """In the stored list, `*` marks a keyword-only argument."""
    released = [argument.partition("=")[0] for argument in SURFACE["functions"][name]]
    keywords = {argument[1:]: None for argument in released if argument.startswith("*")}
    positional = [argument for argument in released if not argument.startswith("*")]
    bound = inspect.signature(getattr(api, name)).bind(*positional, **keywords)
    assert [bound.arguments[argument] for argument in positional] == positional


@pytest.mark.parametrize("law", [None, V1 / "law.json"])
def test_the_analyses_default_to_the_released_delta(law, tmp_path):
    budget = {"epsilons": 2, "individuals": 1000, "flops": 1e9}
    api.report(law, tmp_path / "report.html", export=tmp_path, **budget)
    assert {*pd.read_csv(tmp_path / "membership.csv")["delta"]} == {1e-8}
    assert {*api.analysis("doubling", law, **budget)["delta"]} == {1e-8}


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_a_released_command_keeps_its_flags(name):
    options = typer.main.get_command(app).commands[name].params
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert set(SURFACE["commands"][name]) <= flags
