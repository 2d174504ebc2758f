"""A job of `auto` that was killed after its noisy counts, a statement with counts, and a family's law.

Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest

from dp_sweeps import api
from tests.private.conftest import mlflow_uri  # noqa: F401

V4 = Path(__file__).with_name("v4")
ASKED = {"user_column": "author", "epsilon": 8, "flops": 1e8, "models": "1x8"}


def test_each_new_version_has_a_sample():
    stamps = (json.loads(file.read_bytes()) for file in V4.rglob("*.json"))
    versions = {stamp["format"].removeprefix("dp-sweeps/"): stamp["version"] for stamp in stamps}
    assert versions.items() >= {"privacy-statement": 4, "ledger-entry": 4, "auto": 2, "law": 3}.items()


def test_a_statement_with_counts_still_recomputes():
    checked = api.account(statement=V4 / "privacy-statement.json")
    assert (checked["epsilon"], checked["headline"]["epsilon"], checked["counts"][0]["epsilon"]) == (
        8,
        8,
        0.08,
    )


@pytest.mark.parametrize("has_its_ledger", [True, False])
def test_the_job_goes_on_from_its_counts(has_its_ledger, tmp_path, monkeypatch, mlflow_uri):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(V4, tmp_path / "moved"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.setattr("dp_sweeps.commands.auto.design.Calls.report", lambda *_: {"warnings": []})
    if not has_its_ledger:
        shutil.rmtree("workspace/ledger")
    result = api.auto("notes.csv", **ASKED, tokenizer=V4.with_name("v1") / "public", yes=True)
    stored = json.loads((V4 / "privacy-statement.json").read_bytes())
    assert api.account(statement=result)["counts"] == stored["counts"]
    assert (result["epsilon"], result["steps"]) == (8, stored["mechanism"]["steps"])


def test_a_familys_law_and_its_curves_open(tmp_path):
    point = {"params": 160e6, "steps": 100, "noise_batch_ratio": 2**-8}
    refitted = api.fit(V4 / "curves.parquet", tmp_path / "law.json", eval_loss=True)
    loss = api.predict(V4 / "law.json", **point)["loss"]
    assert api.predict(refitted, **point)["loss"] == pytest.approx(loss, rel=0.02)
