"""What the command line adds to the API: its help, and the refusal of repeated options."""

import re
import shlex
from importlib.metadata import version

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from dp_sweeps.cli.main import app

COMMANDS = get_command(app).commands
ACCOUNT = "account --individuals 1000 --batch-size 1000 --steps 1 --delta 1e-5 --noise-multiplier 2"


def typed(line):
    return CliRunner().invoke(app, shlex.split(line))


def test_help_groups_the_commands_and_gives_each_description_whole():
    text = " ".join(typed("--help").stdout.split())
    for name, command in COMMANDS.items():
        assert f"{name} {command.help}" in text
    assert "Start here: demo " in text
    assert "Check a guarantee: account " in text
    assert re.search(r"The private run's budget.*:\n +--epsilon", typed("sweep --help").stdout)


def test_version():
    assert typed("--version").stdout == f"dp-sweeps {version('dp-sweeps')}\n"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{ACCOUNT} --steps=4", "--steps"),
        (f"{ACCOUNT} --steps 1", "--steps"),
        ("prepare a.csv --public --out b --text-column c --text-column d", "--text-column"),
        ("prepare a.csv --sensitive --out b --user-column c --user-column d", "--user-column"),
        ("ledger a --epsilon 1 --delta 1e-6 --epsilon 8", "--epsilon"),
        ("auto a.csv --epsilon 1 --flops 1e8 --epsilon 80 --yes", "--epsilon"),
        ("sweep demo --dry-run --set steps=80 --set steps=400", "steps"),
        ("train a.yaml --data b --set epsilon=1 --set epsilon=80", "epsilon"),
        ("train a.yaml --data b --set batch_size=1 --set Batch-Size=80", "batch_size"),
    ],
)
def test_a_repeated_option_is_refused_by_name_before_any_work(line, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = typed(line)
    assert (done.exit_code, done.stdout) == (2, "")
    assert re.search(rf"{named} is (given 2 times|set twice)", done.stderr)
    assert not list(tmp_path.iterdir())


def test_a_repeat_that_cannot_conflict_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert typed(f"{ACCOUNT} --json --json").stdout == typed(f"{ACCOUNT} --json").stdout
    done = typed("sweep demo --dry-run --set steps=400 --set steps=400 --set name=twice")
    assert done.exit_code == 0, done.stderr
