"""From a plan file to a run: recalibration, and what is predicted."""

import json
import shutil

import numpy as np
import pytest

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.planning.plan import parse_plan
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.bands import optimised
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.private_run.resolve import resolve_training
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.store.curves import Provenance, write_curves
from dp_sweeps.store.workspace import CurvePoint, RunRecord
from tests.privacy.runs import banded
from tests.tiny import runs_at

BUDGET = {"epsilon": 4, "delta": 1e-5, "flops": 5e8}


@pytest.fixture(scope="module")
def law(spec, data, tmp_path_factory):
    """Fitted to curves drawn from a formula, for shapes that the test data can train."""
    folder, manifest = tmp_path_factory.mktemp("law"), Dataset.open(data).manifest
    settings = read_sweep(str(spec), {"models": "1x8, 1x16, 1x24"})
    shapes, records = settings.shapes(manifest.vocab_size, manifest.seq_len), []
    where = {"status": "finished", "engine": "one-pass", "device": "cpu", "devices": 1, "workers": 1}
    filler = {"eval_loss": None, "clip_rate": 1, "learning_rate": 1, "examples_per_s": 100}
    for shape in shapes:
        for ratio in (0, 2**-8, 2**-5, 2**-2):
            (run,) = runs_at(settings, manifest.fingerprint, shape, ratio, 1, 2**-6)
            losses = {t: 2 + 3 * shape.params**-0.2 + 2 * t**-0.3 + np.sqrt(ratio) for t in range(2, 41, 2)}
            points = tuple(CurvePoint(step=step, loss=loss, **filler) for step, loss in losses.items())
            records.append(RunRecord(spec=run, points=points, **where))
    provenance = Provenance(
        sweep="known",
        shapes={shape.name: shape for shape in shapes},
        schedule=settings.schedule_for(settings.steps),
        mask_rate=settings.mask_rate,
        train_sequences=1000,
        data=data,
        **manifest.model_dump(include={"tokenizer", "fingerprint", "unigram_loss", "text_hash"}),
    )
    write_curves(folder / "curves.parquet", records, provenance)
    return api.fit(folder / "curves.parquet", folder / "law.json", form="semi-parametric")["law"]


@pytest.fixture(scope="module")
def planned(law, tmp_path_factory):
    return api.plan(law, individuals=211, **BUDGET, out=tmp_path_factory.mktemp("plan") / "plan.json")


def edited(planned, tmp_path, **changes):
    with open(planned["plan"]) as file:
        (tmp_path / "edited.json").write_text(json.dumps(json.load(file) | changes))
    return tmp_path / "edited.json"


def test_a_plan_runs_as_planned_beside_its_prediction(train, planned):
    shown = []
    result = train(plan=planned["plan"], register="as-planned", progress=shown.append)
    same = ("epsilon", "noise_multiplier", "batch_size", "steps", "sampling")
    assert [result[key] for key in same] == [planned[key] for key in same]
    assert result["predicted_loss"] == pytest.approx(planned["loss"])
    assert result["eval_loss"] == shown[-1]["points"][-1]["eval_loss"] > 0  # on the sweep's data, unasked
    assert shown[-1]["points"][-2]["predicted_loss"] > result["predicted_loss"]
    assert result["warnings"] == []


def test_a_sweep_on_the_same_text_is_entered_although_the_law_is_out_of_reach(
    train, planned, data, messages, tmp_path
):
    text_hash = Dataset.open(data).manifest.text_hash
    assert planned["swept"] == {"sweep": "known", "text_hash": text_hash, "data": str(data)}
    same = planned["swept"] | {"text_hash": Dataset.open(messages["path"]).manifest.text_hash}
    train(plan=edited(planned, tmp_path, law=str(tmp_path / "elsewhere.json"), swept=same))
    assert api.ledger(messages["path"])["total"]["epsilon"] is None


def test_a_law_of_much_the_same_text_or_of_lost_text_waits_for_a_declaration(planned, text, tmp_path):
    (tmp_path / "newer.txt").write_text(text.read_text() + "\nOne more line.")
    swept = api.load_law(planned["law"])
    tokenizer = shutil.copytree(Dataset.open(swept.provenance.data).tokenizer_path, tmp_path / "tokenizer")
    declared = {"one_record_each": True, "public_tokenizer": True, "accept_doubts": True}
    newer = api.prepare(
        tmp_path / "newer.txt", tmp_path / "newer", public=False, seq_len=12, tokenizer=tokenizer, **declared
    )
    asked = {"dry_run": True, "workspace": tmp_path / "workspace"}
    with pytest.raises(api.InputError, match=r"measured without privacy.* shares text with this data"):
        api.train(planned, newer, **asked)
    assert api.train(planned, newer, **asked, other_people=True)["status"] == "new"
    for place in (tmp_path / "absent", newer["path"]):
        moved = swept.model_copy(
            update={"provenance": swept.provenance.model_copy(update={"data": str(place)})}
        )
        moved.save(tmp_path / "law.json")
        plan = edited(planned, tmp_path, law=str(tmp_path / "law.json"))
        with pytest.raises(api.InputError, match="cannot be compared"):
            api.train(plan, newer, **asked)
    assert api.train(plan, newer, **asked, other_people=True)["status"] == "new"


def test_another_n_is_recalibrated_and_predicted_anew(train, law, tmp_path):
    planned = api.plan(law, individuals=300, **BUDGET, out=tmp_path / "plan.json")
    result = train(plan=planned["plan"])
    assert "The data has 211 individuals, and the plan was for 300" in result["warnings"][0]
    assert result["noise_multiplier"] > planned["noise_multiplier"]
    assert 3.99 < result["epsilon"] <= 4
    ratio = result["noise_multiplier"] / result["batch_size"]
    wanted = api.predict(law, params=planned["params"], steps=planned["steps"], noise_batch_ratio=ratio)
    assert result["predicted_loss"] == pytest.approx(wanted["loss"])


def test_a_plan_whose_noise_was_lowered_is_not_believed(train, planned, tmp_path):
    result = train(plan=edited(planned, tmp_path, noise_multiplier=planned["noise_multiplier"] / 2))
    assert "too little for its own ε" in result["warnings"][0]
    assert result["epsilon"] <= 4


def test_another_optimizer_gets_no_prediction(train, planned):
    result = train({"learning_rate": 1e-4}, plan=planned["plan"])
    assert result["predicted_loss"] is None
    assert "no loss is predicted" in result["warnings"][0]


def test_what_a_plan_lacks_is_asked_for(train, planned, tmp_path):
    bare = edited(planned, tmp_path, shape=None, schedule=None, law=None)
    with pytest.raises(api.InputError, match=r'variant or schedule.*overrides=.*"schedule\.warmup_steps"'):
        train(plan=bare)
    assert train({"variant": "rotary", "schedule": planned["schedule"]}, plan=bare)["epsilon"] <= 4


def test_a_plan_for_other_text_or_a_law_in_its_place_is_refused(train, planned, law, tmp_path):
    with pytest.raises(api.InputError, match="`seq_len=64`"):
        train(plan=edited(planned, tmp_path, seq_len=64))
    with pytest.raises(api.InputError, match="not a dp-sweeps plan"):
        train(plan=law)


def test_a_banded_plan_gets_coefficients_for_the_run_that_is_made(planned, messages):
    manifest, plan = Dataset.open(messages["path"]).manifest, parse_plan(planned, "The plan")
    sizes = {"individuals": 211, "batch_size": 20, "steps": 30}
    own, _ = calibrate(banded(**sizes), 4, 1e-5)
    plan = plan.model_copy(update=dict(own) | {"coefficients": (0.5,) * 4})

    def resolved(plan=plan, **overrides):
        return resolve_training(plan, overrides, manifest, None)

    assert (resolved().mechanism, resolved().warnings) == (own, [])
    for other, bands, steps in (
        (resolved(steps="12"), 4, 12),
        (resolved(bands="2"), 2, 30),
        (resolved(bands="1", sampling="poisson"), 1, 30),
        (resolved(plan.model_copy(update={"individuals": 400})), 4, 30),
    ):
        assert other.mechanism.coefficients == optimised(bands, steps)
        assert 3.99 < certify(other.mechanism, 1e-5).epsilon <= 4
        assert "recalibrated" in other.warnings[0]
    for overrides, said in (({"sampling": "poisson"}, "or bands to 1"), ({"bands": "11"}, "at most 10")):
        with pytest.raises(api.InputError, match=said):
            resolved(**overrides)
