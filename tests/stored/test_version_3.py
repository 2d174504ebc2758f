"""Made-up notes, a run on them that was killed after step 4 of 8, and the state folder of its machine.

One statement is of the second run in another ledger, and one of a head with a score. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest

from dp_sweeps import api
from dp_sweeps.planning.plan import read_plan
from tests.private.conftest import mlflow_uri  # noqa: F401

V3 = Path(__file__).with_name("v3")
PUBLIC = V3.with_name("v1") / "public"


@pytest.fixture
def moved(tmp_path, monkeypatch, mlflow_uri):  # noqa: F811
    monkeypatch.chdir(folder := shutil.copytree(V3, tmp_path / "moved"))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)


def test_each_new_version_has_a_sample():
    stamps = (json.loads(file.read_bytes()) for file in V3.rglob("*.json"))
    versions = {stamp.get("format", "").removeprefix("dp-sweeps/"): stamp.get("version") for stamp in stamps}
    wanted = dict.fromkeys(("dataset", "privacy-statement", "private-run", "ledger-entry", "plan"), 3)
    assert versions.items() >= (wanted | {"sketch": 2, "indexed-text": 1}).items()


def test_a_statement_with_an_odometer_and_declarations_still_recomputes():
    checked = api.account(statement=V3 / "privacy-statement.json")
    figures = [checked["epsilon"], checked["composed_epsilon"], checked["headline"]["epsilon"]]
    assert figures == pytest.approx([2.9984, 3.4409, 4.827], rel=1e-4)
    assert (checked["one_record_each"], checked["accept_doubts"], checked["other_people"]) == (
        True,
        True,
        False,
    )


def test_the_run_resumes_with_its_declaration_under_the_order_that_it_fixed(moved):
    before = api.ledger("notes")
    result = api.train("spec.yaml", "notes")
    after = api.ledger("notes")
    assert (result["run"], result["updates"]) == ("private-196f18b66357", 8)
    assert [run["recorded"] for run in (*before["runs"], *after["runs"])] == [4, 8]
    assert after["budgets"] == before["budgets"]
    assert (after["budgets"][0]["epsilon"], after["budgets"][0]["order"]) == (8, 3)
    checked = api.account(statement=result["model"])
    assert (checked["other_people"], checked["held_out"], checked["score"]["metric"]) == (True, 2, "loss")


def test_a_statement_with_a_score_still_recomputes():
    checked = api.account(statement=V3 / "scored/privacy-statement.json")
    assert (checked["epsilon"], checked["held_out"]) == (4, 301)
    assert checked["score"]["value"] == pytest.approx(0.897, abs=1e-3)


def test_a_plan_opens():
    plan = read_plan(V3 / "plan.json")
    assert (plan.model, plan.batch_size, plan.steps, plan.bands) == ("1x32", 493, 464, 16)


@pytest.mark.parametrize("workspace", ["workspace", "elsewhere"], ids=["ledger", "index"])
@pytest.mark.parametrize("shared", ["text", "ids"])
def test_the_sketches_still_recognise_their_text_and_ids(moved, workspace, shared):
    if workspace == "workspace":
        shutil.rmtree("state/dp-sweeps/texts")
    rows = [line.split(",") for line in Path("notes.csv").read_text().splitlines()[1:-1]]
    lines = (f"other-{who},{text}" if shared == "text" else f"{who},hello {who}" for who, text in rows)
    Path("new.csv").write_text("\n".join(["author,text", *lines]))
    api.prepare("new.csv", "new", public=False, user_column="author", tokenizer=PUBLIC, seq_len=8)
    with pytest.raises(api.InputError, match=f"shares {shared} with 'notes'"):
        api.train("spec.yaml", "new", workspace=workspace)
