"""`auto` without Ray. tests/cluster/test_pipeline.py takes it through a sweep, as a Ray job on S3."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.api import results
from dp_sweeps.cli.main import app
from dp_sweeps.commands.auto.design import Calls
from dp_sweeps.commands.auto.job import Job
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.spec.run import Schedule
from dp_sweeps.spec.shape import shape_named
from dp_sweeps.store.curves import CURVES, Provenance
from tests.api.shapes import check
from tests.command import cli_error
from tests.private.conftest import AUTHORS, messages_csv, mlflow_uri  # noqa: F401
from tests.sweep.conftest import data, text  # noqa: F401

# ruff: noqa: F811


class Killed(BaseException):
    pass


def set_pace(monkeypatch, seconds):
    """A dry run then reports this time for each example, in place of the clock's."""

    def measure(recipe, mechanism, dataset, execution, rehearse):
        place = {"device": "cpu", "workers": 1, "microbatch": 1, "memory_bytes": 1, "device_memory_bytes": 2}
        return place | {"seconds_per_step": seconds * mechanism.batch_size, "seconds_per_empty_step": 0}

    monkeypatch.setattr("dp_sweeps.private_run.worker.measure", measure)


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
        if update["stage"] == "train" and update.get("update", {}).get("points"):
            raise Killed

    def confirm(design):
        assert spent() == []
        designs.append(check(design, results.AutoDesign))
        return True

    monkeypatch.setattr("dp_sweeps.private_run.driver.every", lambda *_: pytest.MonkeyPatch.context())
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


@pytest.fixture
def with_law(asked, data, monkeypatch):
    """Arguments for `auto` with public text. The sweep trains nothing, and leaves curves with a known loss.

    `gain` is how far below the loss of word frequencies its runs get, and `harm` is what noise takes from
    that.
    """
    manifest = Dataset.open(data).manifest
    shapes = {
        name: shape_named(name, variant="rotary", vocab_size=manifest.vocab_size, seq_len=12)
        for name in ("1x8", "1x16")
    }

    def with_law(gain, harm=0.0):
        def sweep(calls, flops, dry_run=False, **_):
            result = dry_sweep(calls, flops, dry_run=True)
            if not dry_run:
                write_known_curves(Path(result["curves"]), data, shapes, gain, harm)
            return result

        monkeypatch.setattr(Calls, "sweep", sweep)
        return asked | {"public_text": data, "models": list(shapes), "variant": "rotary", "tokenizer": None}

    dry_sweep = Calls.sweep
    monkeypatch.setattr("dp_sweeps.sweep.design.sweep_seconds", lambda *_: 1.0)
    # Reports and the registry take many seconds, and have tests of their own.
    monkeypatch.setattr(Calls, "fit", lambda calls, swept, law: api.fit(swept, law))
    monkeypatch.setattr("dp_sweeps.report.sections.export", lambda *_: ([], [], []))
    monkeypatch.setattr(Calls, "report", lambda *_: {"warnings": []})
    return with_law


def write_known_curves(path, data, shapes, gain, harm):
    manifest = Dataset.open(data).manifest
    axes = {"model": list(shapes), "noise_batch_ratio": [0, 2**-8, 2**-5, 2**-2], "step": range(2, 201, 2)}
    table = pd.MultiIndex.from_product(axes.values(), names=list(axes)).to_frame(index=False)
    table["params"] = [shapes[name].params for name in table["model"]]
    learned = gain * (1 - table["step"] ** -0.3) - harm * table["noise_batch_ratio"] ** 0.2
    table = table.assign(
        loss=manifest.unigram_loss - learned, seq_len=12, batch_size=16, seed=0, learning_rate=0.01
    )
    provenance = Provenance(
        sweep="known",
        shapes=shapes,
        schedule=Schedule(warmup_steps=2, decay_steps=200),
        tokenizer=manifest.tokenizer,
        fingerprint=manifest.fingerprint,
        unigram_loss=manifest.unigram_loss,
        train_sequences=manifest.train.sequences,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"dp_sweeps": CURVES.dumps(provenance.model_dump())}
    pq.write_table(pa.Table.from_pandas(table).replace_schema_metadata(metadata), path)


def slowing_after_the_sweep(monkeypatch, times):
    """A `progress` that makes the law's plan slower than its stand-in, and ends `auto` before it trains."""

    def progress(update):
        if update["stage"] == "sweep":
            set_pace(monkeypatch, 0.01 * times)
        if update["stage"] == "train":
            raise Killed

    return progress


def planned_seconds(pace):
    plan = json.loads(Path("workspace/auto/messages/plan.json").read_text())
    return pace * plan["steps"] * plan["batch_size"]


@pytest.mark.parametrize(("gain", "harm"), [(0, 0), (1, 5)], ids=["nothing learns", "noise undoes it"])
def test_it_stops_before_it_trains_a_useless_plan(with_law, gain, harm):
    asked = with_law(gain, harm) | {"flops": 1e9, "yes": True}
    for _ in range(2):  # Repeating the command does not get past the check.
        with pytest.raises(api.InputError, match="word frequencies"):
            api.auto("messages.csv", **asked)
    assert spent() == []
    assert not Path("workspace/private").exists()


def test_hours_bound_the_laws_plan(with_law, monkeypatch):
    designs, slower = [], slowing_after_the_sweep(monkeypatch, times=5)
    with pytest.raises(Killed):
        api.auto(
            "messages.csv",
            **with_law(gain=2),
            hours=20 / 3600,
            confirm=lambda design: not designs.append(design),
            progress=slower,
        )
    (agreed,) = designs
    assert agreed["seconds"] > 10
    assert 5 < planned_seconds(0.05) <= 20


@pytest.mark.parametrize("times", [1, 20])
def test_it_asks_again_only_if_the_laws_plan_is_much_slower(with_law, monkeypatch, times):
    designs, slower = [], slowing_after_the_sweep(monkeypatch, times)

    def agree_once(design):
        designs.append(design)
        return len(designs) == 1

    with pytest.raises(Killed if times == 1 else api.InputError):
        api.auto("messages.csv", **with_law(gain=2), flops=3e8, confirm=agree_once, progress=slower)
    assert [design["provisional"] for design in designs] == ([True] if times == 1 else [True, False])
    assert times == 1 or designs[1]["seconds"] == pytest.approx(planned_seconds(0.01 * times))
    assert spent() == []


def test_doubts_about_individuals_reach_the_operator_and_no_result(asked):
    shutil.copy("messages.csv", "twice.csv")
    asked = asked | {"user_column": None, "one_record_each": True, "flops": 1e8}
    with pytest.raises(api.InputError, match="as if a file were given twice"):
        api.auto(["messages.csv", "twice.csv"], **asked, yes=True)
    design = api.auto(["messages.csv", "twice.csv"], **asked, accept_doubts=True, dry_run=True)
    assert "given twice" not in json.dumps(design)
    assert spent() == []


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
        ({"models": ["1x16", "1x24"]}, "`models`, or `public_text`"),
        ({"tokenizer": None}, "would reveal its words"),
        ({"public_text": "messages.csv"}, "shares text with the sensitive text"),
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
    with pytest.raises(api.InputError, match="The public text shares text with the sensitive"):
        api.auto(ready, **budget, public_text=copy)


def test_a_record_of_version_1_opens():
    job = Job.read(Path(__file__).parents[1] / "stored" / "v2" / "auto")
    assert (job.flops, job.results["plan"]["loss"]) == (job.results["plan"]["budget"]["flops"], None)
