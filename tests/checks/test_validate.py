"""`validate`, on a law fitted to a real sweep of toy models."""

import json
import shutil
from itertools import product

import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.cli.main import app
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.law.fitting import fit_law
from dp_sweeps.law.law import Law
from dp_sweeps.law.table import read_curves
from dp_sweeps.planning.plan import read_plan, write_plan
from dp_sweeps.planning.validation import realised_loss, rival
from dp_sweeps.spec.run import Execution, Recipe, RunSpec, Schedule
from dp_sweeps.spec.shape import shape_named
from dp_sweeps.store.curves import Provenance, write_curves
from dp_sweeps.store.workspace import Assignment, Workspace
from dp_sweeps.training import public_run as sweep_run
from dp_sweeps.training.steps import BaseTrainer

BUDGET = {"epsilon": 8, "delta": 1e-7, "individuals": 10**6}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("validate")


@pytest.fixture(scope="module")
def swept(data, home):
    manifest, schedule = Dataset.open(data).manifest, Schedule(warmup_steps=5, decay_steps=100)
    shapes = [shape_named(name, "rotary", 200, 12) for name in ("1x8", "1x16", "1x24")]
    records = []
    for shape, ratio in product(shapes, (0, 2**-6, 2**-4)):
        recipe = Recipe(shape=shape, learning_rate=2**-6, schedule=schedule, clip_norm=1, mask_rate=0.2)
        sizes = {"batch_size": 32, "steps": 40, "log_every": 5, "seed": 0}
        spec = RunSpec(fingerprint=manifest.fingerprint, recipe=recipe, noise_batch_ratio=ratio, **sizes)
        assignment = Assignment(spec=spec, data=data, workspace=home, execution=Execution(device="cpu"))
        records.append(sweep_run.execute(assignment))
    provenance = Provenance(
        sweep="toy",
        shapes={shape.name: shape for shape in shapes},
        schedule=schedule,
        mask_rate=0.2,
        train_sequences=manifest.train.sequences,
        **manifest.model_dump(include={"tokenizer", "fingerprint", "unigram_loss"}),
    )
    write_curves(home / "curves.parquet", records, provenance)
    fit_law(read_curves(home / "curves.parquet"), "kriged").save(home / "law.json")
    return records


@pytest.fixture(scope="module")
def plan(swept, home):
    return api.plan(home / "law.json", **BUDGET, flops=1.5e9, max_params=7000, out=home / "plan.json")["plan"]


@pytest.fixture(scope="module")
def result(plan, data, home):
    return api.validate(plan, data, seeds=2, device="cpu", workspace=home)


def edited(home, folder, **changes):
    write_plan(folder / "plan.json", read_plan(home / "plan.json").model_copy(update=changes))
    return folder / "plan.json"


def test_the_plan_is_trained_as_it_was_planned(result, home):
    planned, (verdict,) = read_plan(home / "plan.json"), result["plans"]
    row = verdict["rows"][1]
    assert (row["predicted_loss"], row["low"], row["high"]) == (planned.loss, planned.low, planned.high)
    for run in row["runs"]:
        record = Workspace(home).read_run(run)
        assert (record.spec.recipe, record.spec.batch_size) == (planned.recipe, planned.batch_size)
        assert record.spec.noise_batch_ratio * planned.batch_size == pytest.approx(planned.noise_multiplier)
        assert (record.step, record.spec.log_every) == (planned.steps, 5)
    assert len(set(row["losses"])) == 2
    assert verdict["relative_error"] == pytest.approx(planned.loss / (sum(row["losses"]) / 2) - 1)
    assert row["within_interval"]
    assert planned.low < verdict["realised_loss"] < planned.high


def test_rivals_have_equal_compute_and_their_own_certified_noise(result, home):
    smaller, planned, larger = result["plans"][0]["rows"]
    assert [row["role"] for row in (smaller, planned, larger)] == ["smaller", "planned", "larger"]
    assert 1.25 * smaller["params"] <= planned["params"] <= larger["params"] / 1.25
    for row in (smaller, larger):
        assert 0.97 * planned["flops"] < row["flops"] <= planned["flops"]
        mechanism = {key: row[key] for key in ("batch_size", "steps", "sampling", "noise_multiplier")}
        assert 7.9 < api.account(individuals=10**6, delta=1e-7, **mechanism)["epsilon"] == row["epsilon"] <= 8
        point = {key: row[key] for key in ("params", "steps", "noise_batch_ratio")}
        predicted = api.predict(home / "law.json", **point)
        assert row["learning_rate"] == pytest.approx(predicted["learning_rate"], rel=0.01)
        assert row["predicted_loss"] == pytest.approx(predicted["loss"])


def test_a_sweeps_own_run_is_measured_as_the_law_measured_it(swept, home):
    curves = {(c.params, c.noise_batch_ratio): c for c in Law.load(home / "law.json").evidence.curves}
    for record in swept:
        curve = curves[record.spec.recipe.shape.params, record.spec.noise_batch_ratio]
        assert realised_loss(record) == pytest.approx(curve.smoothed[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("role", "change", "said"),
    [
        (1, 0.5, "The planned setting won by"),
        (0, 0.5, "The planned setting lost to 1x8 by"),
        (1, None, "The planned setting diverged."),
    ],
)
def test_the_verdict_follows_the_stored_runs(result, plan, data, home, tmp_path, role, change, said):
    shutil.copytree(home / "runs", tmp_path / "runs")
    workspace = Workspace(tmp_path)
    record = workspace.read_run(result["plans"][0]["rows"][role]["runs"][0])
    points = tuple(p.model_copy(update={"loss": change and p.loss * change}) for p in record.points)
    status = "finished" if change else "diverged"
    workspace.write_run(record.model_copy(update={"points": points, "status": status}))
    done = CliRunner().invoke(app, ["validate", plan, "--data", data, "--workspace", str(tmp_path)])
    assert said in done.stdout
    assert "3 runs (3 from earlier)" in done.stdout


def test_a_second_call_trains_nothing(result, plan, data, home, monkeypatch):
    monkeypatch.delattr(BaseTrainer, "step")
    options = ["--data", data, "--workspace", str(home), "--seeds", "2", "--json"]
    again = json.loads(CliRunner().invoke(app, ["validate", plan, plan, *options]).stdout)
    assert (result["reused"], again["reused"], again["runs"]) == (0, 6, 6)
    assert again["plans"] == 2 * result["plans"]


def test_at_the_edge_of_the_measured_sizes_the_rival_is_extrapolated(plan, data, home, tmp_path):
    law = Law.load(home / "law.json")
    largest = law.provenance.shapes["1x24"]
    path = edited(home, tmp_path, shape=largest, params=largest.params, model="1x24", batch_size=32)
    found = api.validate(path, data, device="cpu", workspace=tmp_path)
    larger = found["plans"][0]["rows"][-1]
    assert larger["params"] > law.params_range[1]
    assert "params" in larger["extrapolated"]
    assert any(f"larger model, {larger['model']}, is extrapolated" in line for line in found["warnings"])
    assert any("The law or the plan has changed" in line for line in found["warnings"])


def test_a_rival_that_the_compute_cannot_train_is_left_out(plan, home):
    least = read_plan(home / "plan.json").model_copy(update={"batch_size": 1})
    assert rival(Law.load(home / "law.json"), least, "larger") is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"seq_len": 16, "vocab_size": 200}, "`seq_len=12`"),
        ({"seq_len": 12, "vocab_size": 200, "max_tokens": 5000}, "tokenizer"),
    ],
)
def test_data_unlike_the_laws_is_refused(plan, text, tmp_path, options, cause):
    other = tmp_path / "other.txt"
    other.write_text(text.read_text(encoding="utf-8")[::-1][:30_000], encoding="utf-8")
    api.prepare(other, tmp_path / "data", public=True, **options)
    with pytest.raises(api.InputError, match=cause):
        api.validate(plan, tmp_path / "data", workspace=tmp_path)


def test_sensitive_data_is_refused(plan, sensitive, tmp_path):
    with pytest.raises(api.InputError, match="prepared as sensitive"):
        api.validate(plan, sensitive, workspace=tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"law": None}, "Give `law`"),
        ({"law": "moved.json"}, "moved.json.*give `law`"),
        ({"schedule": None}, "no schedule"),
        ({"batch_size": 500_000}, "cannot be drawn"),
    ],
)
def test_a_bad_plan_is_refused_before_any_is_trained(plan, data, home, tmp_path, changes, cause):
    with pytest.raises(api.InputError, match=cause):
        api.validate([plan, edited(home, tmp_path, **changes)], data, workspace=tmp_path)
    assert not (tmp_path / "runs").exists()


def test_another_law_can_be_named(result, data, home, tmp_path):
    path = edited(home, tmp_path, law="moved.json")
    found = api.validate(path, data, law=home / "law.json", seeds=2, workspace=home)
    assert found["plans"][0]["rows"] == result["plans"][0]["rows"]
