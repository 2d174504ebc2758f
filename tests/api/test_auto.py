"""`auto` without Ray. tests/cluster/test_pipeline.py takes it through a sweep, as a Ray job on S3."""

import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.api import results
from dp_sweeps.api.auto_job import Job
from dp_sweeps.cli.main import app
from tests.api.shapes import check
from tests.command import cli_error
from tests.private.conftest import AUTHORS, messages_csv, mlflow_uri  # noqa: F401
from tests.sweep.conftest import data, text  # noqa: F401

# ruff: noqa: F811


class Killed(BaseException):
    pass


def set_pace(monkeypatch, seconds):
    """A dry run then reports this time for each example, in place of the clock's."""

    def measure(recipe, mechanism, dataset, execution):
        place = {"device": "cpu", "workers": 1, "microbatch": 1, "memory_bytes": 1, "device_memory_bytes": 2}
        return place | {"seconds_per_step": seconds * mechanism.batch_size}

    monkeypatch.setattr("dp_sweeps.private.preflight.measure", measure)


@pytest.fixture
def asked(messages_csv, data, tmp_path, mlflow_uri, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    set_pace(monkeypatch, 0.01)
    shutil.copy(messages_csv, "messages.csv")
    return {"epsilon": 1, "models": "1x16", "tokenizer": data, "user_column": "author", "seq_len": 12}


def spent():
    return api.ledger("workspace/auto/messages/sensitive")["runs"]


def test_it_asks_first_and_a_rerun_resumes_the_plan_that_was_timed(asked, monkeypatch):
    asked, designs, updates = asked | {"hours": 4 / 3600}, [], []

    def kill_while_training(update):
        updates.append(update)
        if update["stage"] == "train" and "update" in update:
            raise Killed

    def confirm(design):
        assert spent() == []
        designs.append(check(design, results.AutoDesign))
        return True

    monkeypatch.setattr("dp_sweeps.private.driver.every", lambda *_: pytest.MonkeyPatch.context())
    with pytest.raises(Killed):
        api.auto("messages.csv", **asked, confirm=confirm, progress=kill_while_training)
    (design,), (run,) = designs, spent()
    assert (design["individuals"], design["delta"], design["sweep"]) == (AUTHORS, 1e-5, None)
    assert 2.8 <= design["seconds"] <= 4.2
    assert design["train"]["ledger"]["total"]["epsilon"] == pytest.approx(1, abs=0.01)

    set_pace(monkeypatch, 0.03)  # A new timing would choose another plan.
    result = check(api.auto(Path("messages.csv").absolute(), **asked), results.AutoResult)
    assert [each["run"] for each in spent()] == [run["run"]] == [result["run"]]
    assert api.account(statement=result)["epsilon"] == result["epsilon"] <= 1
    assert json.loads(Path(result["plan"]).read_text())["steps"] == result["steps"] == design["plan"]["steps"]
    assert result["law"] is None

    counts = api.prepare("messages.csv", "counted", public=False, **_preparation(asked))
    told = json.dumps([result, updates], ensure_ascii=False) + Path(result["plan"]).read_text()
    page = Path(result["report"]).read_text()
    assert f"ε = {result['epsilon']}, δ = {result['delta']}" in page
    assert f"{result['steps']:,} steps at batch size {result['batch_size']:,}" in page
    assert "<strong>The plan" not in page  # among the sections that were left out
    assert counts["warnings"]
    for secret in (counts["fingerprint"], *counts["warnings"], f"{counts['tokens']:,}"):
        assert secret not in told + page
    assert not {"records", "tokens", "sequences"} & {
        key for each in updates for key in each.get("result", ())
    }

    with pytest.raises(api.InputError, match=r"differs in: epsilon\. .*`again=True` trains another"):
        api.auto("messages.csv", **asked | {"epsilon": 2}, yes=True)
    with Path("messages.csv").open("a") as file:
        file.write("user-1;one more message\r\n")
    with pytest.raises(api.InputError, match="differs in: sensitive text"):
        api.auto("messages.csv", **asked, yes=True)
    assert len(spent()) == 1
    assert kept() == counts["fingerprint"]
    assert not Path("workspace/auto/messages/changed").exists()

    further = api.auto("messages.csv", **asked, yes=True, again=True)
    assert further["composed_epsilon"] > further["epsilon"]
    assert kept() != counts["fingerprint"]


def kept():
    return json.loads(Path("workspace/auto/messages/sensitive/manifest.json").read_text())["fingerprint"]


def test_it_asks_before_a_laws_plan_although_the_rules_plan_is_trained(asked, data):
    asked = asked | {"flops": 1e8, "seq_len": None, "sweep_overrides": {"cost": 100}}
    api.auto("messages.csv", **asked, yes=True)
    designs = []
    with pytest.raises(api.InputError, match="no privacy was spent"):
        api.auto("messages.csv", **asked, public_text=data, again=True, confirm=designs.append)
    assert len(designs[0]["train"]["ledger"]["runs"]) == 2


def test_doubts_about_individuals_reach_the_operator_and_no_result(asked, caplog):
    shutil.copy("messages.csv", "twice.csv")
    design = api.auto(["messages.csv", "twice.csv"], **asked | {"user_column": None}, flops=1e8, dry_run=True)
    assert "as if a file were given twice" in caplog.text
    assert "given twice" not in json.dumps(design)


def _preparation(asked):
    return {key: asked[key] for key in ("tokenizer", "user_column", "seq_len")}


def test_with_no_terminal_it_shows_the_design_and_needs_yes(asked):
    flags = ["--epsilon=1", "--flops=1e8", "--model=1x16", f"--tokenizer={asked['tokenizer']}"]
    done = CliRunner().invoke(app, ["auto", "messages.csv", "--user-column=author", *flags], input="y\n")
    assert done.exit_code == 2
    assert f"ε = 1, δ = 1e-05, for each of {AUTHORS} individuals" in done.stdout
    assert "no privacy was spent. To go ahead unasked, give --yes" in done.stderr
    assert spent() == []


def test_with_stdin_closed_it_needs_yes(asked):
    flags = ["--epsilon=1", "--flops=1e8", "--model=1x16", f"--tokenizer={asked['tokenizer']}"]
    said = cli_error("auto", "messages.csv", "--user-column=author", *flags, preexec_fn=lambda: os.close(0))
    assert "no privacy was spent" in said
    assert spent() == []


def test_the_sweep_is_designed_from_public_text_and_n(asked, text):
    unchosen = {"tokenizer": None, "seq_len": None, "models": (), "vocab_size": 200}
    design = api.auto("messages.csv", **asked | unchosen, flops=3e8, public_text=text, dry_run=True)
    swept = check(design, results.AutoDesign)["sweep"]
    assert design["provisional"]
    assert design["plan"]["model"] == swept["models"][1]["model"]
    assert design["seconds"] == swept["seconds"] + design["train"]["seconds"]
    assert spent() == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hours": 1}, "give one of `flops`"),
        ({"models": ["1x16", "1x24"]}, "Give one `model`, or `public_text`"),
        ({"tokenizer": None}, "would reveal its words"),
        ({"public_text": "messages.csv"}, "learned from this very text"),
        ({"flops": None, "hours": 1e-6}, r"The shortest that was timed needs `hours=0\.000"),
        ({"overrides": {"epsilon": 9}}, "cannot set epsilon"),
        ({"name": "../up"}, "cannot be the `name`"),
    ],
)
def test_a_mistake_is_refused_before_any_work(asked, change, message):
    with pytest.raises(api.InputError, match=message):
        api.auto("messages.csv", **asked | {"flops": 1e8, "yes": True} | change)


def test_a_prepared_dataset_keeps_its_kind_and_its_individuals(asked, data):
    ready = api.prepare("messages.csv", "ready", public=False, **_preparation(asked))
    budget = {"epsilon": 1, "flops": 1e8, "models": "1x16"}
    with pytest.raises(api.InputError, match="was prepared as sensitive, and is given as the public"):
        api.auto(ready, **budget, public_text=ready)
    with pytest.raises(api.InputError, match="prepared already, with its own individuals"):
        api.auto(ready, **budget, user_column="text")
    with Path("messages.csv").open("a") as file:
        file.write("user-1;one more message\r\n")
    copy = api.prepare("messages.csv", "copy", public=True, **_preparation(asked))
    with pytest.raises(api.InputError, match="The public text is the sensitive text"):
        api.auto(ready, **budget, public_text=copy)


def test_a_record_of_version_1_opens():
    job = Job.read(Path(__file__).parents[1] / "stored" / "v2" / "auto")
    assert (job.flops, job.results["plan"]["loss"]) == (job.results["plan"]["budget"]["flops"], None)
