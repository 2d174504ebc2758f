"""No folder, name, workspace or parent model starts the same people's count again."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from huggingface_hub import constants as hub

from dp_sweeps import api
from dp_sweeps.store.workspace import state_folder
from tests.private.people import TOKENIZER, here, killed, notes, prepared, runs, train  # noqa: F401

pytestmark = pytest.mark.usefixtures("here")


def on_another_machine(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("another machine").absolute()))


def refused(data, overrides=None, cause="--join", **options):
    before = runs(data, workspace=options.get("workspace"))
    with pytest.raises(api.InputError, match=cause):
        train(data, overrides, again=True, **options)
    assert runs(data, workspace=options.get("workspace")) == before


def test_the_same_file_in_another_folder_has_the_same_ledger_and_budget(tmp_path, monkeypatch):
    api.ledger(prepared("inbox"), epsilon=2, delta=1e-5)
    first = train("inbox")
    (other := tmp_path / "other").mkdir()
    shutil.copy("spec.yaml", other)
    monkeypatch.chdir(other)
    prepared("renamed", "inbox", notes("inbox")[::-1])
    assert runs("renamed") == {first["run"]: 4}
    refused("renamed", cause="lifetime budget", other_people=True)
    asked = {"epsilon": 2, "delta": 1e-5, "flops": 1e8, "models": "1x8", "tokenizer": TOKENIZER, "yes": True}
    with pytest.raises(api.InputError, match="lifetime budget"):
        api.auto(tmp_path / "inbox.csv", user_column="author", **asked)
    assert runs("renamed") == {first["run"]: 4}
    assert not (other / "workspace/ledger").exists()


@pytest.mark.parametrize("workspace", ["workspace", "another workspace"])
@pytest.mark.parametrize("shared", ["ids", "text"])
def test_shared_ids_or_a_little_shared_text_stop_a_run(shared, workspace):
    api.ledger(prepared("old"), epsilon=1, delta=1e-5)
    if shared == "ids":
        prepared("new", ids="old")
    else:
        prepared("new", texts=notes("old")[:4] + notes("new"))
    refused("new", workspace=workspace)
    assert train("new", workspace=workspace, other_people=True, dry_run=True)["ledger"]["budgets"] == []
    api.ledger("new", join="old", workspace=workspace)
    refused("new", cause="lifetime budget", workspace=workspace, other_people=True)


def test_phrases_that_anyone_would_write_are_no_evidence():
    phrases = [
        "Thanks!",
        "Thank you very much for your message. We will get back to you as soon as we can.",
    ] * 10
    api.ledger(prepared("old", texts=notes("old") + phrases), epsilon=1, delta=1e-5)
    assert train(prepared("new", texts=notes("new") + phrases), dry_run=True)["status"] == "new"


def test_a_dataset_without_a_sketch_stops_others_until_it_has_one():
    api.ledger(prepared("old"), epsilon=1, delta=1e-5)
    shutil.rmtree("workspace/ledger/sketches")
    shutil.rmtree(state_folder() / "texts")
    refused(prepared("new"))
    assert train("new", other_people=True, dry_run=True)["status"] == "new"
    api.ledger("old")
    assert train("new", dry_run=True)["status"] == "new"


def test_ids_from_two_machines_cannot_be_compared_and_so_stop_a_run(monkeypatch):
    api.ledger(prepared("old"), epsilon=1, delta=1e-5)
    on_another_machine(monkeypatch)
    refused(prepared("new"), cause="another machine")
    assert train("new", other_people=True, dry_run=True)["status"] == "new"


def on_the_hub(model, monkeypatch):
    """Put the model in a cache such as the hub's client keeps, and let that client use nothing else."""
    cache, commit = Path("hub").absolute(), "c0ffee" + "0" * 34
    shutil.copytree(model, cache / "models--lab--parent/snapshots" / commit)
    (refs := cache / "models--lab--parent/refs").mkdir()
    (refs / "main").write_text(commit)
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    return "lab/parent"


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_a_parent_from_another_machine_stops_a_run_and_brings_its_budget(place, monkeypatch):
    api.ledger(prepared("old"), epsilon=4, delta=1e-5, workspace="theirs")
    first = train("old", workspace="theirs", out="parent")
    on_another_machine(monkeypatch)
    parent = on_the_hub("parent", monkeypatch) if place == "hub" else "parent"
    further = {"model": {"pretrained": parent}}
    refused(prepared("new"), further)
    assert len(train("new", further, other_people=True, dry_run=True)["ledger"]["runs"]) == 1

    # A dataset with the name of the parent's needs no join.
    shutil.rmtree("old")
    refused(prepared("old"), further | {"epsilon": 3.9}, cause="lifetime budget", workspace="same name")
    second = train("old", further, workspace="same name", again=True)
    assert (second["headline"]["epsilon"], list(runs("old"))) == (4, [first["run"], second["run"]])
    refused("old", cause="lifetime budget", overrides={"epsilon": 3})

    joined = api.ledger("new", join=parent)
    assert first["run"] in runs("new")
    assert [budget["epsilon"] for budget in joined["budgets"]] == [4]
    refused("new", further | {"epsilon": 3.9}, cause="lifetime budget")


def test_a_parent_whose_statement_is_out_of_reach_stops_a_run(monkeypatch):
    train(prepared("old"), out="parent")
    Path("parent/privacy-statement.json").unlink()
    for parent in ("parent", on_the_hub("parent", monkeypatch)):
        refused(prepared("new"), {"model": {"pretrained": parent}}, cause="out of reach")


def test_no_declaration_lets_the_training_text_be_measured_or_swept_exactly():
    data = prepared("old")
    options = {"public": True, "tokenizer": data, "seq_len": 8}
    Path("most.txt").write_text("\n".join(notes("old")[3:]))
    most = api.prepare("most.txt", "most", **options)
    refused(data, cause="shares text", eval_data=most, other_people=True)
    copy = api.prepare("old.csv", "copy", **options)
    with pytest.raises(api.InputError, match="not public"):
        api.sweep("demo", overrides={"data": copy["path"], "batch_size": 8}, other_people=True)


def test_an_exact_figure_of_people_who_are_in_another_ledger_needs_a_join_or_a_declaration():
    model = train(prepared("old"))["model"]
    with pytest.raises(api.InputError, match="shares ids"):
        api.evaluate(model, prepared("new", ids="old"), allow_sensitive=True)
    assert api.evaluate(model, "new", allow_sensitive=True, other_people=True)["loss"] > 0


def test_a_small_score_that_comes_first_adds_little_to_the_total():
    model = train(prepared("old"))["model"]
    api.evaluate(model, prepared("new"), epsilon=0.1)
    assert train("new", {"epsilon": 4}, again=True, dry_run=True)["headline"]["epsilon"] < 5


def test_a_join_by_model_alone_enters_its_runs_and_budget(monkeypatch):
    api.ledger(prepared("old"), epsilon=4, delta=1e-5, workspace="theirs")
    first = train("old", workspace="theirs", out="parent")
    on_another_machine(monkeypatch)
    joined = api.ledger(prepared("new"), join="parent")
    assert runs("new") == {first["run"]: 4}
    assert joined["budgets"] == api.account(statement="parent")["ledger"]["budgets"]
    assert train("new", {"model": {"pretrained": "parent"}}, dry_run=True)["headline"]["epsilon"] == 4


@pytest.mark.parametrize(
    ("join", "workspace", "unfinished"),
    [
        ("name", "theirs", "new"),
        ("name", "ours", "new"),
        ("folder", "ours", "old"),
        ("model", "ours", "new"),
    ],
)
def test_a_join_counts_the_runs_of_both_and_an_unfinished_one_resumes(join, workspace, unfinished):
    homes = {"old": "theirs", "new": workspace}
    for name, home in homes.items():
        prepared(name, ids="same")
        options = {"workspace": home, "out": f"{name}-model", "other_people": True}
        with killed() if name == unfinished else nullcontext():
            train(name, **options)
    apart = runs("old") | runs("new")
    assert sorted(apart.values()) == [2, 4]

    other = {"name": "OLD ", "folder": Path("old").absolute(), "model": "old-model"}[join]
    for _ in range(2):
        api.ledger("new", join=other, workspace=workspace)
        assert runs("old") == runs("new") == apart
    assert api.ledger("old")["path"] == api.ledger("new")["path"]

    result = train(unfinished, workspace=homes[unfinished])
    assert (apart[result["run"]], result["updates"]) == (2, 4)
    assert runs("old") == runs("new") == dict.fromkeys(apart, 4)
    assert result["headline"]["epsilon"] > 1.4 * result["epsilon"]
    for name, home in homes.items():  # A further run needs no declaration, and counts both.
        assert len(train(name, again=True, dry_run=True, workspace=home)["ledger"]["runs"]) == 3


@pytest.mark.parametrize("workspace", ["theirs", "ours"])
def test_a_join_that_would_pass_a_budget_is_refused_and_forgets_nothing(workspace):
    api.ledger(prepared("old"), epsilon=1, delta=1e-5, workspace="theirs")
    with killed():
        train(prepared("new", ids="old"), workspace=workspace, other_people=True)
    before = api.ledger("new")
    with pytest.raises(api.InputError, match="lifetime budget"):
        api.ledger("new", join="old", workspace=workspace)
    assert api.ledger("new") == before
    assert runs("old") == {}
