"""In Python a message names arguments, and on the command line it names flags."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dp_sweeps
from dp_sweeps import api
from dp_sweeps.api.boundary import entry_point
from dp_sweeps.cli.main import app

V1 = Path(__file__).parents[1] / "stored" / "v1"
LAW, PUBLIC, MESSAGES = V1 / "law.json", V1 / "public", V1 / "messages"
BUDGET = {"epsilon": 8, "delta": 1e-4, "individuals": 30, "flops": 2e7}
POINT = {"params": 1, "steps": 1, "noise_batch_ratio": 0}
MISTAKES = {
    "account": (lambda: api.account(individuals=9, delta=1e-5), "Missing `batch_size`, `steps`."),
    "analysis": (lambda: api.analysis("best_loss", "models:/a@b"), "Pass the `workspace` that"),
    "auto": (lambda: api.auto("table.csv", epsilon=1, models="1x16"), "give one of `flops`, for"),
    "demo": (lambda: api.demo("table.csv"), "with `text_column`"),
    "evaluate": (lambda: api.evaluate("model", "table.csv"), "`public=True` or `public=False`"),
    "generate": (lambda: api.generate("model", 1, "table.csv"), "`out` must be a file"),
    "ledger": (lambda: api.ledger("secret", epsilon=1), "both `epsilon` and `delta`"),
    "load_law": (lambda: api.load_law("models:/a@b"), "Pass the `workspace` that"),
    "plan": (lambda: api.plan(LAW, epsilon=1, delta=1e-5), "give `individuals` and `flops` (or `gpu_hours`)"),
    "predict": (lambda: api.predict("models:/a@b", **POINT), "Pass the `workspace` that"),
    "prepare": (lambda: api.prepare("table.csv", "table.csv", public=True), "`out` must be a folder"),
    "replay": (lambda: api.replay("curves.csv"), "give `budget`, `compute_fraction` or `target_error`"),
    "report": (lambda: api.report("models:/a@b", "page.html"), "Pass the `workspace` that"),
    "sweep": (lambda: api.sweep("demo", {"adaptive.delta": 1e-6}), 'give `overrides["adaptive.budget"]`,'),
    "train": (lambda: api.train(V1 / "plan.json", MESSAGES, {"delta": 0.5}), '`overrides={"delta": "..."}`'),
    "validate": (lambda: api.validate("plan.json", PUBLIC, seeds=0), "`seeds` must lie between"),
}
NAME_NO_FLAG = {"audit", "bench", "fit", "pipeline", "status"}  # in any error of theirs


def said(message, text=""):
    @entry_point
    def fails(data):
        raise api.InputError(message)

    with pytest.raises(api.InputError) as error:
        fails(text)
    return str(error.value)


@pytest.mark.parametrize(
    "name", sorted(set(api.__all__) - NAME_NO_FLAG - {"InputError", "RunError", "Law", "results"})
)
def test_each_function_names_its_arguments(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("table.csv").write_text("id,words\n1,one two\n2,three\n")
    api.prepare("table.csv", "secret", public=False, user_column="id", text_column="words", tokenizer=PUBLIC)
    call, expected = MISTAKES[name]
    with pytest.raises(api.InputError) as error:
        call()
    assert expected in str(error.value)
    assert not re.search(r"\s--", str(error.value))


def test_every_function_passes_the_boundary():
    functions = [each for name in api.__all__ if inspect.isfunction(each := getattr(api, name))]
    assert {each.__code__ for each in functions} == {entry_point(len).__code__}


def test_every_flag_in_a_message_has_a_name_in_python():
    """The files left out write commands for a shell, and text that is stored."""
    commands = {
        "cli",
        "kubeflow",
        "ui.py",
        "reports.py",
        "analyses_law.py",
        "card.py",
        "flags.py",
        "publish.py",
    }
    left, seen = set(), 0
    for file in Path(dp_sweeps.__file__).parent.rglob("*.py"):
        if not commands & {file.name, file.parent.name}:
            for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    text = re.sub(r"`(?!--)[^`]*`|`--working-dir`|`--(json|set)`", "", node.value)
                    flags = re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)
                    left |= {(file.name, flag) for flag in flags if "--" in said(f"{flag} x=1")}
                    seen += len(flags)
    assert seen > 80
    assert left == set()


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Plan again with --seq-len 64.", "Plan again with `seq_len=64`."),
        ("It is --flops 1.24e+07, or --epsilon 0.5.", "It is `flops=1.24e+07`, or `epsilon=0.5`."),
        ("Used 5 (--max-examples).", "Used 5 (`max_examples`)."),
        ("Give `--record file` and no --user-column.", 'Give `record="file"` and no `user_column`.'),
        ("It is for --sensitive text.", "It is for `public=False` text."),
        ("As in: --set model=A --set a.b=2", 'As in: `overrides={"model": "A", "a.b": "2"}`'),
        ("--set steps is not valid YAML", '`overrides["steps"]` is not valid YAML'),
        ("The plan's --tokenizer 2024/models isn't it.", "The plan's `tokenizer` 2024/models isn't it."),
    ],
)
def test_a_flag_takes_its_value_along(message, reworded):
    assert said(message) == said(reworded) == reworded


@pytest.mark.parametrize(
    "message",
    [
        "Make one with `dp-sweeps plan --out`.",
        "There is no /data/--out, /data/a--out or /data/old --out/x, and no /data/old --out.txt.",
        "It has no column 'the --name of it'.",
        "Ray says: try --num-cpus 2.",
    ],
)
def test_commands_paths_and_other_peoples_words_are_kept(message):
    assert said(message) == message


def test_a_path_that_reads_like_a_flag_is_kept(tmp_path):
    (taken := tmp_path / "notes --out here").write_text("no plan")
    with pytest.raises(api.InputError) as error:
        api.plan(LAW, **BUDGET, out=taken)
    assert str(error.value) == f"{taken} exists and is not a plan. Choose another `out`."


def test_the_command_line_still_names_flags_and_python_does_not_after_it(tmp_path):
    flags = ["plan", str(LAW), *(f"--{name}={value}" for name, value in BUDGET.items())]
    assert "give --flops (or --gpu-hours)" in CliRunner().invoke(app, flags[:-1]).stderr
    assert "--sequences-per-individual" in CliRunner().invoke(app, flags).stdout
    warnings = " ".join(api.plan(LAW, **BUDGET)["warnings"])
    assert "`sequences_per_individual`" in warnings
    assert "--" not in warnings
