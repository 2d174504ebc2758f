import json
import shutil

import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.cli.main import app
from dp_sweeps.data.dataset import read_manifest
from tests.command import cli
from tests.privacy.runs import DELTA, ledger, mechanism

POINTER = shutil.ignore_patterns("ledger-address.json")


def invoke(*arguments, **options):
    """The command line, in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Public text, and one file of messages prepared three ways."""
    root = tmp_path_factory.mktemp("data")
    (root / "public.txt").write_text("".join(f"a public note about item {n}\n" for n in range(400)))
    rows = "".join(f"user{n % 100},a secret note about item {n}\n" for n in range(300))
    (root / "messages.csv").write_text("author,text\n" + rows)
    api.prepare(root / "public.txt", root / "public", public=True, seq_len=16, vocab_size=128)
    for out, seq_len, column in (("long", 16, "author"), ("short", 8, "author"), ("rows", 16, None)):
        options = {"tokenizer": root / "public", "seq_len": seq_len, "user_column": column}
        api.prepare(root / "messages.csv", root / out, public=False, one_record_each=not column, **options)
    return root


def test_a_budget_and_its_runs_outlive_preparing_again(data, tmp_path):
    empty = api.ledger(data / "long", workspace=tmp_path)
    assert (empty["runs"], empty["budgets"], list(tmp_path.iterdir())) == ([], [], [])
    api.ledger(data / "long", epsilon=8, delta="1e-6", workspace=tmp_path)
    text_hash = read_manifest(data / "long").text_hash
    book = ledger(tmp_path, "inbox", text_hash)
    book.reserve("first", mechanism(individuals=100, batch_size=5), DELTA)
    book.record("first", after=0, upto=40)

    shown = api.ledger(data / "short", workspace=tmp_path)
    assert "inbox" in shown["other_names"]
    assert 0 < shown["budgets"][0]["spent"] < shown["budgets"][0]["capacity"]
    text = cli("ledger", data / "short", "--workspace", tmp_path).stdout
    for item in ("40 of 100", "ε = 8.0, δ = 1e-06", f"ε = {shown['total']['epsilon']}", "cannot see"):
        assert item in text
    assert text_hash not in text + json.dumps(shown, allow_nan=False)
    with pytest.raises(api.InputError, match="unit"):
        api.ledger(data / "rows", workspace=tmp_path)


def test_a_budget_is_set_only_once_it_is_confirmed(data, tmp_path, monkeypatch):
    dataset = shutil.copytree(data / "long", tmp_path / "messages", ignore=POINTER)
    home = tmp_path / "workspace"
    command = ["ledger", dataset, "--epsilon", 8, "--delta", "1e-6", "--workspace", home]
    assert invoke(*command, input="y\n").exit_code == 2  # There is no terminal to ask at.
    monkeypatch.setattr("dp_sweeps.commands.command.has_terminal", lambda: True)
    for answer in ("n\n", "\n"):
        assert invoke(*command, input=answer).exit_code == 2
    with pytest.raises(api.InputError):
        api.ledger(dataset, epsilon=8, delta=1e-6, workspace=home, confirm=lambda question: False)
    assert not home.exists()

    assert invoke(*command, input="y\n").exit_code == 0
    shown = api.ledger(dataset, epsilon=8, delta=1e-6, confirm=pytest.fail)  # Repeating it changes nothing.
    assert [budget["epsilon"] for budget in shown["budgets"]] == [8]


def test_yes_sets_a_budget_without_a_terminal(data, tmp_path):
    dataset = shutil.copytree(data / "long", tmp_path / "messages", ignore=POINTER)
    done = invoke("ledger", dataset, "--epsilon", 8, "--delta", "1e-6", "--workspace", tmp_path, "--yes")
    assert (done.exit_code, api.ledger(dataset)["budgets"][0]["epsilon"]) == (0, 8)


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [
        ("public", {}, "prepared as public"),
        ("missing", {}, "no prepared dataset"),
        ("long", {"epsilon": 8}, "both `epsilon` and `delta`"),
        ("long", {"order": 8, "delta": DELTA}, "both `epsilon` and `delta`"),
        ("long", {"epsilon": 8, "delta": 0.01}, "1/N"),
        ("long", {"delta": 0}, "δ must"),
    ],
)
def test_bad_input_sets_nothing(data, tmp_path, folder, options, cause):
    with pytest.raises(api.InputError, match=cause):
        api.ledger(data / folder, **options, workspace=tmp_path)
    assert not list(tmp_path.iterdir())
