"""In Python a message names arguments, and on the command line it names flags."""

import ast
import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dp_sweeps
from dp_sweeps import api
from dp_sweeps.cli.main import app

V1 = Path(__file__).parents[1] / "stored" / "v1"
LAW, PUBLIC, MESSAGES = V1 / "law.json", V1 / "public", V1 / "messages"
BUDGET = {"epsilon": 8, "delta": 1e-4, "individuals": 30, "flops": 2e7}
POINT = {"params": 1, "steps": 1, "noise_batch_ratio": 0}
MISTAKES = {
    "account": (lambda: api.account(individuals=9, delta=1e-5), "Missing `batch_size`, `steps`."),
    "analysis": (lambda: api.analysis("best_loss", "models:/a@b"), "Pass the `workspace` that"),
    "auto": (
        lambda: api.auto("table.csv", epsilon=1, models="1x16", flops=1, hours=1),
        "give one of `flops`, for",
    ),
    "demo": (lambda: api.demo("table.csv"), "with `text_column`"),
    "evaluate": (lambda: api.evaluate("model", "table.csv"), "`public=True` or `public=False`"),
    "generate": (lambda: api.generate("model", 1, "table.txt"), "`out` must be a file"),
    "ledger": (lambda: api.ledger("secret", epsilon=1), "both `epsilon` and `delta`"),
    "load_law": (lambda: api.load_law("models:/a@b"), "Pass the `workspace` that"),
    "plan": (lambda: api.plan(LAW, epsilon=1, delta=1e-5), "give `individuals` and `flops` (or `gpu_hours`)"),
    "predict": (lambda: api.predict("models:/a@b", **POINT), "Pass the `workspace` that"),
    "prepare": (lambda: api.prepare("table.csv", "table.csv", public=True), "`out` must be a folder"),
    "replay": (lambda: api.replay("curves.csv"), "give `budget` in FLOPs"),
    "report": (lambda: api.report("models:/a@b", "page.html"), "Pass the `workspace` that"),
    "sweep": (lambda: api.sweep("demo", {"adaptive.delta": 1e-6}), "give `budget` in FLOPs"),
    "train": (lambda: api.train(V1 / "plan.json", MESSAGES, {"delta": 0.5}), '`overrides={"delta": ...}`'),
    "validate": (lambda: api.validate("plan.json", PUBLIC, seeds=0), "`seeds`: "),
}
NAME_NO_FLAG = {"audit", "bench", "fit", "pipeline", "status"}  # in any error of theirs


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


def test_an_error_carries_its_field():
    for call, field in [
        (lambda: api.plan(LAW, **BUDGET | {"flops": "much"}), "flops"),
        (lambda: api.generate("model", 1, "table.txt"), "out"),
        (lambda: api.fit("curves.csv", register=5), "register"),
    ]:
        with pytest.raises(api.InputError) as error:
            call()
        assert error.value.field == field


def test_no_module_below_the_command_line_writes_a_flag_by_hand():
    """It would reach Python's users as it is. The modules left out write commands for a shell."""
    shell = {
        "cli",
        "kubeflow",
        "report",
        "tracking",
        "export.py",
        "errors.py",
        "sweep.py",
    }
    left, seen = set(), 0
    for file in Path(dp_sweeps.__file__).parent.rglob("*.py"):
        tree = ast.parse(file.read_text(encoding="utf-8"))
        inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.keyword)}
        inner |= {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant | ast.JoinedStr) and node not in inner:
                text = "".join(str(part.value) for part in getattr(node, "values", [node]))
                flags = re.findall(r"(?<![\w-])--[a-z][a-z-]*", re.sub(r"`[^`]*`|^dp-sweeps .*", "", text))
                seen += len(flags)
                if not shell & {file.name, file.parent.name}:
                    left |= {(file.name, flag) for flag in flags}
    assert seen > 10
    assert left == set()


def test_the_stub_that_editors_read_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write-stub.py"))
    assert script["STUB"].read_text(encoding="utf-8") == script["stub"](), "Run scripts/write-stub.py."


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
