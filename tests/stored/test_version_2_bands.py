"""A ledger, a killed private run and a statement with correlated noise. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

from dp_sweeps import api
from dp_sweeps.privacy.randomness import CyclicSampler, Key

STORED = Path(__file__).parent
BANDED = STORED / "v2" / "banded"
COEFFICIENTS = [0.8543114, 0.4312139, 0.2901802]


def test_a_banded_statement_still_recomputes():
    checked = api.account(statement=BANDED / "privacy-statement.json")
    assert (checked["epsilon"], checked["coefficients"]) == (pytest.approx(2.9982, rel=1e-4), COEFFICIENTS)
    assert checked["headline"]["epsilon"] == checked["ledger"]["budgets"][0]["epsilon"]


def test_a_stored_key_still_gives_the_same_groups():
    sampler = CyclicSampler(20, 4, 1.0, Key(bytes(32)), Key(bytes(range(32)), legacy_shuffle=True))
    groups = [sorted(sampler.members(step)) for step in (1, 2, 5)]
    assert groups == [[6, 7, 9, 12, 15], [2, 4, 5, 14, 18], [6, 7, 9, 12, 15]]


def test_a_killed_banded_run_resumes_under_its_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(BANDED, tmp_path / "banded"))
    shutil.copytree(
        STORED / "v1" / "messages", "messages", ignore=shutil.ignore_patterns("ledger-address.json")
    )
    before = api.ledger("messages")
    result = api.train("spec.yaml", "messages")
    after = api.ledger("messages")
    assert (result["run"], result["updates"], result["coefficients"]) == (
        "private-2361a8077962",
        8,
        COEFFICIENTS,
    )
    assert [run["recorded"] for run in (*before["runs"], *after["runs"])] == [4, 8]
    assert after["budgets"] == before["budgets"] != []
