"""What release d64726f left: a run that was killed after step 4 of 8, and registered models.

That release wrote these files and gave the figures below. Only the paths were replaced. Never regenerate
them.
"""

import shutil
from pathlib import Path

import pytest

from dp_sweeps import api
from tests.private.conftest import mlflow_uri  # noqa: F401
from tests.private.test_resuming import seen  # noqa: F401

# ruff: noqa: F811

V2 = Path(__file__).with_name("v2")
KILLED = "private-0d3eb060d4e9"
GROUP_OF_ODD_STEPS = {0, 2, 3, 5, 6, 7, 9, 11, 13, 15, 16, 17, 18, 19, 20, 23, 27, 28, 31, 32}


@pytest.fixture
def interrupted(tmp_path, monkeypatch, mlflow_uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.chdir(shutil.copytree(V2 / "interrupted", tmp_path / "moved"))


def test_the_run_resumes_with_its_old_groups_and_without_paying_twice(interrupted, seen):
    before = api.ledger("notes")
    result = api.train("spec.yaml", "notes")
    after = api.ledger("notes")
    assert (result["run"], result["updates"]) == (KILLED, 8)
    assert [[run["recorded"] for run in each["runs"]] for each in (before, after)] == [[2, 4], [2, 8]]
    assert (after["total"], after["budgets"]) == (before["total"], before["budgets"])
    assert (after["budgets"][0]["order"], result["headline"]["epsilon"]) == (3, 8)

    assert [step["step"] for step in seen] == [5, 6, 7, 8]
    odd, even = ({member for step in seen[start::2] for member in step["members"]} for start in (0, 1))
    assert odd | even
    assert odd <= GROUP_OF_ODD_STEPS
    assert not even & GROUP_OF_ODD_STEPS
    checked = api.account(statement=result["model"])
    assert (checked["generator"], checked["one_record_each"]) == ("standard", False)


def test_a_new_run_on_its_dataset_needs_the_declaration(interrupted):
    with pytest.raises(api.InputError, match="one_record_each"):
        api.train("spec.yaml", "notes", {"steps": 4}, again=True)
    assert len(api.ledger("notes")["runs"]) == 2
    result = api.train("spec.yaml", "notes", {"steps": 4}, again=True, one_record_each=True)
    checked = api.account(statement=result["model"])
    assert (checked["generator"], checked["one_record_each"]) == ("cryptographic", True)
    assert len(checked["ledger"]["runs"]) == 3


def loaded(name, tmp_path):
    import mlflow

    return mlflow.pyfunc.load_model(str(shutil.copytree(V2 / "registered" / name, tmp_path / name)))


def test_a_registered_law_predicts_through_mlflow(tmp_path):
    point = {"model": "lora", "steps": 100, "noise_batch_ratio": 0.01}
    (row,) = loaded("law", tmp_path).predict(point).to_dict("records")
    released = [0.40045277195170786, 0.39864064669778326, 0.4022731346946169]
    assert [row["loss"], row["low"], row["high"]] == pytest.approx(released, rel=1e-9)


def test_a_registered_private_model_predicts_through_mlflow_and_its_statement_holds(tmp_path):
    assert loaded("private-model", tmp_path).predict(["the cat"]) == [
        "the cat ; ' ' ' ' ' ' ' ' ' ' ' ' ' ' '"
    ]
    checked = api.account(statement=V2 / "registered/private-model/artifacts/model")
    assert (checked["epsilon"], checked["headline"]["epsilon"]) == (2, 8)
