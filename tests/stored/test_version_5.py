"""A finished job of synthetic data: its workspace, its side releases and its file. Never regenerate them."""

import json
import shutil
from pathlib import Path

from dp_sweeps import api
from tests.private.conftest import mlflow_uri  # noqa: F401

V5 = Path(__file__).with_name("v5")
ASKED = {"user_column": "author", "label_column": "kind", "labels": "a,b", "epsilon": 8, "flops": 4e8}
ASKED |= {"models": "1x8", "seq_len": 12, "judge": "encoder", "synthetic": 8}


def test_each_new_version_has_a_sample():
    stamps = (json.loads(file.read_bytes()) for file in V5.rglob("*.json"))
    versions = {stamp["format"]: stamp["version"] for stamp in stamps if "format" in stamp}
    wanted = {"privacy-statement": 5, "ledger-entry": 5, "private-run": 4, "auto": 3}
    assert {name: versions[f"dp-sweeps/{name}"] for name in wanted} == wanted


def test_a_statement_with_side_releases_still_recomputes():
    checked = api.account(statement=V5 / "shared.csv.privacy-statement.json")
    assert (len(checked["side_releases"]), checked["warnings"]) == (3, [])
    assert 7.99 < checked["headline"]["epsilon"] <= 8


def test_the_job_gives_its_records_and_evidence_again_at_no_cost(tmp_path, monkeypatch, mlflow_uri):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(V5, tmp_path / "moved"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    result = api.auto("notes.csv", **ASKED, tokenizer=V5.with_name("v1") / "public", out="again.csv")
    assert Path("again.csv").read_text() == Path("shared.csv").read_text()
    assert f"{result['evidence']['similarity']['value']:.1%}" in Path("shared.csv.evidence.md").read_text()
    assert len(api.ledger("workspace/auto/notes/sensitive")["runs"]) == 1
