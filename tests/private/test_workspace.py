"""Workspaces that are restored, moved or copied, and the places that a model is exported to."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import randomgen

from dp_sweeps import api
from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.privacy import summary
from dp_sweeps.privacy.accountant import certify_together
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.private_run import exporting
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.client import ensure_created
from dp_sweeps.tracking.registry import fetched_model
from tests.privacy.runs import DELTA, gaussian, ledger

QUICK = {"sampling": "deterministic", "steps": 6, "log_every": 2, "variant": "bert"}


def restore(backup, place):
    shutil.rmtree(place)
    shutil.copytree(backup, place)


def test_each_witness_of_a_rollback_stops_the_run(train, messages, tmp_path, monkeypatch):
    home, out, record = tmp_path / "workspace", tmp_path / "model", Ledger.record
    pointer = Path(messages["path"], "ledger-address.json")
    state = Path(os.environ["XDG_STATE_HOME"])

    def backing_up(book, run, *, after, upto):
        if after == 2:
            shutil.copytree(home, tmp_path / "backup")
            shutil.copy(pointer, tmp_path)
            shutil.copytree(state, tmp_path / "state")
        record(book, run, after=after, upto=upto)

    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "record", backing_up)
        first = train(QUICK, out=out)
    with pytest.raises(api.InputError, match="holds a later model"):
        train(QUICK, out=out, workspace=shutil.copytree(tmp_path / "backup", tmp_path / "copy"))
    restore(tmp_path / "backup", home)

    def refused(witness, **options):
        with pytest.raises(api.InputError, match=f"By {witness}.* released 6 steps.* has only 2"):
            train(QUICK, **options)

    shutil.copytree(state, tmp_path / "newest state")
    restore(tmp_path / "state", state)
    refused("the pointers")  # the one in the dataset's folder
    restore(tmp_path / "newest state", state)
    shutil.copy(tmp_path / pointer.name, pointer)
    refused("the pointers")  # the one in the machine's index
    restore(tmp_path / "state", state)
    refused("the statement in", out=out)
    refused("MLflow")
    shutil.rmtree(home / "private" / first["run"])
    second = train(QUICK, again=True)
    assert second["composed_epsilon"] > 1.3 * second["epsilon"]

    for left in ("private", "models"):  # The ledger alone is restored, from before the second run.
        shutil.copytree(home, tmp_path / left)
        restore(tmp_path / "backup/ledger", tmp_path / left / "ledger")
        shutil.rmtree(tmp_path / left / ({"private", "models"} - {left}).pop())
        pointer.unlink(missing_ok=True)
        shutil.rmtree(state)
        foreseen = train(QUICK | {"epsilon": 1}, dry_run=True, workspace=tmp_path / left)
        assert [each["run"] for each in foreseen["ledger"]["runs"]][:2] == [first["run"], second["run"]]
    with pytest.raises(api.InputError, match="restored from a backup"):
        train(QUICK, out=out, workspace=tmp_path / "empty")


def test_training_on_from_a_private_model_composes_with_it_in_any_workspace(
    train, messages, tmp_path, monkeypatch
):
    first, keys, chacha = train(QUICK), [], randomgen.ChaCha
    monkeypatch.setattr(randomgen, "ChaCha", lambda **given: keys.append(given["key"]) or chacha(**given))
    monkeypatch.setattr("dp_sweeps.private_run.worker._rehearse", lambda *_: None)  # It has a key of its own.
    Path(messages["path"], "ledger-address.json").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    further = QUICK | {"model": {"pretrained": first["model"]}}
    second = train(further, workspace=tmp_path / "other", again=True)
    statement = json.loads(Path(second["statement"]).read_text())
    both = certify_together((Mechanism(**statement["mechanism"]),) * 2, 1e-5).epsilon
    assert (second["epsilon"], second["composed_epsilon"]) == (first["epsilon"], both)
    assert (headline := second["headline"]["epsilon"]) > both
    assert f"**ε = {headline}, δ = 1e-05**" in Path(second["model"], "README.md").read_text()
    assert (statement["generator"], statement["clip_norm"]) == ("cryptographic", 1)
    assert len(set(keys)) >= QUICK["steps"]
    assert statement["trained"]["model"] == "BertForMaskedLM"
    listed = {*statement["files"], "privacy-statement.json", "privacy-statement.md"}
    assert listed == set(os.listdir(second["model"]))
    assert api.account(statement=second["model"])["headline"] == second["headline"]


def test_a_workspace_heals_its_database_and_works_where_it_is_copied_or_moved(train, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    (home := tmp_path / "workspace").mkdir()
    with closing(sqlite3.connect(home / "mlflow.db")) as half_made:
        half_made.execute("CREATE TABLE experiments (experiment_id INTEGER)")
    first = train(QUICK)
    for place, bring in ((tmp_path / "a copy", shutil.copytree), (tmp_path / "moved", shutil.move)):
        bring(home, place)
        result = train(QUICK, workspace=place)
        assert (result["model"], result["model_uri"]) == (
            str(place / "models" / first["run"]),
            first["model_uri"],
        )
        assert "--again" not in (said := " ".join(result["warnings"]))
        assert "`again" not in said
    with fetched_model(Workspace(place), first["model_uri"]) as (folder, _):
        assert api.account(statement=folder)["warnings"] == []
    assert not home.exists()
    ensure_created(place / "mlflow.db", pytest.fail)
    assert Workspace(place).relocated(first["statement"]) == result["statement"]

    shutil.move(result["model"], tmp_path / "published")
    with pytest.raises(api.InputError, match="If it was moved"):
        train(QUICK, workspace=place)
    assert train(QUICK, workspace=place, out=tmp_path / "published")["run"] == first["run"]


@pytest.mark.parametrize("kind", ["link", "dangling link", "current folder"])
def test_a_model_goes_into_a_link_or_the_current_folder_with_the_umasks_mode(kind, tmp_path, monkeypatch):
    real, out = tmp_path / "real", tmp_path / "link"
    out.symlink_to(real)
    if kind != "dangling link":
        real.mkdir()
    if kind == "current folder":
        monkeypatch.chdir(out := real)
    with pytest.raises(api.InputError, match="would hold the workspace"):
        exporting.check_out(out, "ours", Workspace(real / "workspace"))
    before = os.umask(0o027)
    try:
        for weights in ("adapter_model.safetensors", "model.safetensors"):
            exporting.check_out(out, "ours", Workspace(tmp_path / "workspace"))
            with exporting.building(out, "ours") as built:
                (built / weights).touch(0o600)
                (built / "privacy-statement.json").write_text('{"run": "ours", "dataset": 0, "run": "other"}')
    finally:
        os.umask(before)
    seen = os.listdir("." if kind == "current folder" else out)
    assert sorted(seen) == ["model.safetensors", "privacy-statement.json"]
    assert (real / weights).stat().st_mode & 0o777 == 0o640
    with pytest.raises(api.InputError, match="not empty"):
        exporting.check_out(out, "other", Workspace(tmp_path / "workspace"))


def test_a_ledger_computes_each_figure_once_and_trusts_no_damaged_one(tmp_path, monkeypatch):
    book, computed, certified = ledger(tmp_path), [], summary._certified
    monkeypatch.setattr(
        summary, "_certified", lambda delta, runs: computed.append(len(runs)) or certified(delta, runs)
    )
    book.set_budget(8, DELTA)
    for multiplier in (3, 4, 5):
        book.reserve(str(multiplier), gaussian(multiplier), DELTA)
        shown = book.summary()
    assert computed == [1, 1, 2, 1, 3]
    code = "import sys; from tests.privacy.runs import ledger"
    code += "; print(ledger(sys.argv[1]).summary().total.epsilon)"
    code += "; import dp_sweeps.commands.ledger, dp_sweeps.ledger.pointer; assert 'scipy' not in sys.modules"
    root = Path(__file__).parents[2]
    assert (
        float(subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=root))
        == shown.total.epsilon
    )
    file = book.folder / "figures.json"
    file.write_text(file.read_text().replace(str(shown.total.epsilon), "0.1"))
    assert book.summary() == shown
