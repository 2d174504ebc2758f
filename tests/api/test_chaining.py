"""Each result as the input of the next call, with no path in between."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dp_sweeps import api
from dp_sweeps.api import results
from tests.api.shapes import check

V1 = Path(__file__).parents[1] / "stored" / "v1"
BUDGET = {"epsilon": 8, "delta": 1e-4, "individuals": 30, "flops": "20M"}
POINT = {"params": 1000, "steps": 30, "noise_batch_ratio": 0.01}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder


def prepared(home, name, lines, **options):
    (home / f"{name}.txt").write_text("".join(f"the {name} note {number}\n" for number in range(lines)))
    return check(api.prepare(home / f"{name}.txt", name, seq_len=8, **options), results.PrepareResult)


@pytest.fixture(scope="module")
def public(home):
    return prepared(home, "public", 200, public=True, tokenizer=V1 / "public")


@pytest.fixture(scope="module")
def sensitive(home, public):
    return prepared(home, "sensitive", 30, public=False, one_record_each=True, tokenizer=public)


@pytest.fixture(scope="module")
def swept(public):
    """A dry run, with stored curves where the sweep would have left its own."""
    result = check(api.sweep("demo", {"data": public, "name": "grid"}, dry_run=True), results.SweepResult)
    shutil.copytree(V1 / "workspace/sweeps/grid", Path(result["curves"]).parent)
    shutil.copy(V1 / "curves.parquet", result["curves"])
    return result


@pytest.fixture(scope="module")
def fitted(swept):
    return check(api.fit(swept), results.FitResult)


@pytest.fixture(scope="module")
def planned(fitted):
    return check(api.plan(fitted, **BUDGET), results.PlanResult)


@pytest.fixture(scope="module")
def trained(planned, sensitive, public):
    shown = []
    result = api.train(
        planned, sensitive, {"execution.device": "cpu"}, eval_data=public, progress=shown.append
    )
    assert check(shown[-1], results.TrainProgress)["points"][-1]["eval_loss"] == result["eval_loss"]
    return check(result, results.TrainResult)


def test_a_sweep_takes_a_prepared_dataset_and_gives_its_status(swept):
    assert not any("There is no dataset" in warning for warning in swept["warnings"])
    assert {model["seq_len"] for model in swept["models"]} == {8}
    assert [each["name"] for each in check(api.status(swept), results.StatusResult)["sweeps"]] == ["grid"]


def test_a_law_is_the_same_as_a_path_a_result_or_loaded(fitted, planned, home):
    assert Path(fitted["law"]).parent == home / "workspace/laws"
    law = api.load_law(fitted)
    assert isinstance(law, api.Law)
    assert api.plan(law, **BUDGET) == api.plan(fitted["law"], **BUDGET) == planned
    assert planned["law"] == fitted["law"]
    assert api.predict(law, **POINT) == api.predict(fitted, **POINT) == api.predict(fitted["law"], **POINT)
    law.save("copy.json")
    assert Path("copy.json").read_bytes() == Path(fitted["law"]).read_bytes()


def test_a_plan_that_was_never_saved_is_trained_as_planned(planned, trained, sensitive):
    assert planned["plan"] is None
    same = ("epsilon", "noise_multiplier", "batch_size", "steps", "sampling")
    assert [trained[key] for key in same] == [planned[key] for key in same]
    assert trained["predicted_loss"] == pytest.approx(planned["loss"])
    assert check(api.account(statement=trained), results.AccountResult)["epsilon"] == planned["epsilon"]
    assert [run["run"] for run in check(api.ledger(sensitive), results.LedgerResult)["runs"]] == [
        trained["run"]
    ]


def test_a_plan_with_its_noise_lowered_is_recalibrated_to_the_same_run(planned, trained, sensitive):
    again = api.train(planned | {"noise_multiplier": planned["noise_multiplier"] / 2}, sensitive)
    assert "too little for its own ε" in again["warnings"][0]
    assert (again["run"], again["noise_multiplier"]) == (trained["run"], trained["noise_multiplier"])
    assert "`again=True` makes another" in " ".join(again["warnings"])


def test_a_trained_model_is_evaluated_and_lends_its_tokenizer_and_weights(trained, public, home):
    evaluated = check(api.evaluate(trained, public, max_examples=8), results.EvaluateResult)
    assert (evaluated["model"], evaluated["data"]) == (trained["model"], public["path"])
    assert prepared(home, "more", 50, public=True, tokenizer=trained)["vocab_size"] == public["vocab_size"]
    further = api.sweep("demo", {"data": public, "models": [{"pretrained": trained}]}, dry_run=True)
    assert [model["model"] for model in further["models"]] == [trained["run"]]


def test_a_plan_is_validated_after_a_trip_through_json(planned):
    lines = []
    result = api.validate(json.loads(json.dumps(planned)), V1 / "public", device="cpu", progress=lines.append)
    (verdict,) = check(result, results.ValidateResult)["plans"]
    assert (verdict["plan"], verdict["predicted_loss"]) == ("plan 1", pytest.approx(planned["loss"]))
    assert len(lines) == result["runs"] > 0


def test_a_plan_takes_its_speed_from_a_bench(fitted, home):
    sizes = {"seq_len": 8, "vocab_size": 128, "batch_size": 4, "microbatch": 4, "steps": 1}
    timed = check(api.bench(["1x4"], engines=["one-pass"], device="cpu", **sizes), results.BenchResult)
    (home / "bench.json").write_text(json.dumps(timed))
    hours = [api.plan(fitted, **BUDGET, throughput=each)["gpu_hours"] for each in (timed, "bench.json", None)]
    assert hours[0] == hours[1] != hours[2]


def test_a_result_of_the_wrong_kind_is_refused_by_name(public, swept, fitted, planned):
    for call, field, remedy in [
        (lambda: api.train(fitted, public), "plan", "result of `plan`"),
        (lambda: api.train(planned, planned), "data", "result of `prepare`"),
        (lambda: api.train({"steps": 5}, public), "plan", "result of `plan`"),
        (lambda: api.train(api.load_law(fitted), public), "plan", "result of `plan`"),
        (lambda: api.validate([planned, swept], public), "plans", "result of `plan`"),
        (lambda: api.sweep("demo", {"data": fitted}), "overrides", "result of `prepare`"),
        (lambda: api.fit(public), "source", "result of `sweep`"),
        (lambda: api.plan(swept, **BUDGET), "law", "result of `fit`"),
        (lambda: api.plan(fitted, **BUDGET, out=planned), "out", "give a path"),
        (lambda: api.account(statement=planned), "statement", "result of `train`"),
        (lambda: api.evaluate(public, public), "model", "result of `train`"),
    ]:
        with pytest.raises(api.InputError, match=f"`{field}`: .*{remedy}") as error:
            call()
        assert error.value.field == field


def test_arrays_broadcast_to_what_each_point_gives():
    law, params, steps = api.load_law(V1 / "law.json"), [[1000], ["1M"]], np.array([10, 20, 30])
    grid = check(
        api.predict(law, params=params, steps=steps, noise_batch_ratio="2^-7"), results.PredictResult
    )
    assert (grid["params"], grid["extrapolated"]) == ([[1000] * 3, [10**6] * 3], ["params"])
    for row, column in np.ndindex(2, 3):
        one = api.predict(law, params=params[row][0], steps=steps[column], noise_batch_ratio=2**-7)
        assert (type(one["params"]), type(one["loss"])) == (int, float)
        for key in ("steps", "loss", "low", "high", "learning_rate", "learning_rate_at_edge"):
            assert grid[key][row][column] == pytest.approx(one[key], rel=1e-12)
    assert len(api.predict(law, **POINT | {"params": np.geomspace(900, 1100, 4)})["loss"]) == 4
    assert api.predict(law, **POINT | {"params": []})["loss"] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": [1, 2], "steps": [1, 2, 3]}, r"do not broadcast together: params \(2,\), steps \(3,\)"),
        ({"params": [[1, 2], [3]]}, "is not a finite number"),
        ({"params": [1000, None]}, "None is not a finite number"),
        ({"steps": [10, float("nan")]}, "steps must be a finite number"),
        ({"steps": 1.5}, "not a whole number"),
    ],
)
def test_a_bad_array_is_named(change, message):
    with pytest.raises(api.InputError, match=message):
        api.predict(V1 / "law.json", **POINT | change)
