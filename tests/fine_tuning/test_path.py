"""Sweep, fit, plan and train, over pretrained models and over decoders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from dp_sweeps import api
from dp_sweeps.api import load_law
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.planning.candidates import candidate_models
from dp_sweeps.planning.validation import rival_shape
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.store.curves import Provenance, write_curves
from dp_sweeps.store.workspace import Assignment, CurvePoint, RunRecord
from dp_sweeps.training import checkpoints
from dp_sweeps.training.public_run import execute
from dp_sweeps.training.weights import resolve_weights
from tests.data_prep.samples import next_token_rows
from tests.fine_tuning import starts
from tests.tiny import runs_at

BUDGET = {"epsilon": 4, "delta": 1e-5, "individuals": 211, "flops": 5e8}


@pytest.fixture(scope="module")
def folders(data, tmp_path_factory):
    """Two of nearly one size, one of them for Opacus, and a far larger one."""
    home = tmp_path_factory.mktemp("starts")
    return [
        starts.saved("llama", home / "small", 200, data),
        starts.saved("gpt2", home / "good", 200, data, n_inner=20),
        starts.saved("gpt2", home / "large", 200, data, hidden_size=48),
    ]


def law_of(spec, data, folder, models, offsets):
    """Fitted to a formula in which each model has its own level and its own best rate."""
    dataset, records = Dataset.open(data), []
    settings = read_sweep(str(spec), models).with_weights(lambda start: resolve_weights(start, dataset, []))
    shapes = settings.shapes(200, 12, ends=True)
    where = {"status": "finished", "engine": "one-pass", "device": "cpu", "devices": 1, "workers": 1}
    filler = {"eval_loss": None, "clip_rate": 1, "learning_rate": 1, "examples_per_s": 100}
    for shape, (level, best) in zip(shapes, offsets, strict=True):
        for ratio, power in ((r, p) for r in (0, 2**-8, 2**-5, 2**-2) for p in (-12, -10, -8, -6)):
            (run,) = runs_at(settings, "abc", shape, ratio, 1, 2.0**power)
            floor = level + np.sqrt(ratio) + 0.01 * (power - best) ** 2
            points = tuple(CurvePoint(step=t, loss=floor + t**-0.3, **filler) for t in range(2, 41, 2))
            records.append(RunRecord(spec=run, points=points, **where))
    known = dataset.manifest.model_dump(include={"tokenizer", "fingerprint", "unigram_loss"})
    known |= {
        "schedule": settings.schedule_for(settings.steps),
        "mask_rate": 0.15,
        "train_sequences": 1000,
        "data": data,
    }
    provenance = Provenance(sweep="known", shapes={shape.name: shape for shape in shapes}, **known)
    write_curves(folder / "curves.parquet", records, provenance)
    return api.fit(folder / "curves.parquet", folder / "law.json")


@pytest.fixture(scope="module")
def fitted(spec, data, folders, tmp_path_factory):
    models = {"model": {"pretrained": folders, "freeze": "blocks.0"}}
    return law_of(spec, data, tmp_path_factory.mktemp("law"), models, [(3, -10), (2, -8), (2.8, -10)])


def public_loss(folder, data, most=1024):
    """The export's loss on the held-out text that a run measured, by Hugging Face's code alone."""
    dataset, (model, loading) = (
        Dataset.open(data),
        AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True),
    )
    assert not any(loading.values())
    count = min(len(dataset.eval), most)
    rows = next_token_rows(dataset.eval, np.arange(count) * len(dataset.eval) // count, 12)
    ids, labels = torch.from_numpy(rows).long().unbind(1)
    return torch.nn.functional.cross_entropy(model(ids).logits.mT, labels, ignore_index=NO_LABEL).item()


def test_a_sweep_starts_each_run_from_the_pretrained_weights(spec, data, folders, tmp_path):
    dataset = Dataset.open(data)
    given = {"model": {"pretrained": folders[:2], "freeze": "blocks.1"}, "steps": 10}
    settings = read_sweep(str(spec), given).with_weights(lambda start: resolve_weights(start, dataset, []))
    where = {"data": data, "workspace": tmp_path, "execution": settings.execution}
    for folder, shape in zip(folders, settings.shapes(200, 12, ends=True), strict=False):
        runs = [
            runs_at(settings, dataset.manifest.fingerprint, shape, 0, 1, rate)[0] for rate in (2**-6, 1e-9)
        ]
        moving, still = (execute(Assignment(spec=run, **where)).points[-1].eval_loss for run in runs)
        assert still == pytest.approx(public_loss(folder, data, most=64), rel=1e-5)
        assert moving < still - 0.1


def test_each_model_has_a_law_of_its_own(fitted):
    law = load_law(fitted["law"])
    assert list(law.models) == ["small", "good", "large"]
    assert law.models["good"] < 1.1 * law.models["small"]
    for name, level, best in (("small", 3, -10), ("good", 2, -8), ("large", 2.8, -10)):
        predicted = api.predict(fitted["law"], params=law.models[name], steps=30, noise_batch_ratio=2**-5)
        assert predicted["loss"] == pytest.approx(level + 2**-2.5 + 30**-0.3, rel=0.005)
        assert predicted["learning_rate"] == pytest.approx(2.0**best, rel=0.05)
    assert "model sizes" not in fitted["backtest"]["forms"][fitted["form"]]
    assert not any("smaller one" in warning for warning in fitted["warnings"])


def test_no_size_in_between_is_invented(fitted):
    law = load_law(fitted["law"])
    assert [model.name for model in candidate_models(law)] == list(law.models)
    with pytest.raises(api.InputError, match=r"only for its pretrained models: small"):
        api.predict(fitted["law"], params=2 * law.models["good"], steps=30, noise_batch_ratio=0)
    shapes = law.provenance.shapes
    assert [rival_shape(law, shapes["good"], factor) for factor in (0.5, 2)] == [
        shapes["small"],
        shapes["large"],
    ]
    assert rival_shape(law, shapes["large"], 2) is None


def test_a_plan_is_trained_from_its_weights_and_says_so(fitted, train, data, folders, tmp_path):
    import mlflow

    plan = api.plan(fitted["law"], **BUDGET, out=tmp_path / "plan.json")
    assert (plan["model"], len(plan["alternatives"])) == ("good", 3)
    result = train(plan=plan["plan"], register="tuned")
    assert result["predicted_loss"] == pytest.approx(plan["loss"])
    assert public_loss(result["model"], data) == pytest.approx(result["eval_loss"], rel=1e-5)
    before, after = (starts.theirs(folder, True).state_dict() for folder in (folders[1], result["model"]))
    assert {name for name in before if before[name].equal(after[name])} == {n for n in before if ".h.0." in n}

    assert "Whatever the starting weights were trained on" in Path(result["statement_text"]).read_text()
    assert "does not cover what the starting weights" in Path(result["model"], "README.md").read_text()
    assert not any(folders[1].encode() in file.read_bytes() for file in Path(result["model"]).iterdir())
    assert api.account(statement=result["statement"])["epsilon"] == result["epsilon"]
    (continued,) = mlflow.pyfunc.load_model(result["model_uri"]).predict(["the list"])
    assert continued.startswith("the list")
    assert len(continued) > len("the list")

    statement = json.loads(Path(result["statement"]).read_text())
    Path(result["statement"]).write_text(
        json.dumps(statement | {"not_covered": statement["not_covered"][1:]})
    )
    with pytest.raises(api.RunError, match="not_covered"):
        api.account(statement=result["statement"])


def test_a_plan_follows_its_weights_and_no_others(fitted, train, data, folders, tmp_path):
    plan = api.plan(fitted["law"], **BUDGET, out=tmp_path / "plan.json")
    moved = shutil.copytree(folders[1], tmp_path / "moved")
    result = train({"model.pretrained": str(moved)}, plan=plan["plan"])
    assert result["predicted_loss"] == pytest.approx(plan["loss"])
    starts.saved("gpt2", moved, 200, data, n_inner=20, initializer_range=0.1)
    Path(plan["plan"]).write_text(Path(plan["plan"]).read_text().replace(folders[1], str(moved)))
    with pytest.raises(api.InputError, match="no longer holds the weights"):
        train(plan=plan["plan"])


def test_another_architecture_is_trained_from_a_spec(train, data, tmp_path):
    folder = starts.saved("roberta", tmp_path / "roberta", 200, data)
    result = train({"model": {"pretrained": folder}, "steps": 4})
    model, loading = AutoModelForMaskedLM.from_pretrained(result["model"], output_loading_info=True)
    assert not any(loading.values())
    assert (
        model(**AutoTokenizer.from_pretrained(result["model"])("a [MASK]", return_tensors="pt"))
        .logits.isfinite()
        .all()
    )
    before = starts.theirs(folder, False, torch.float32)
    assert all(
        0 < (p - before.get_parameter(name)).abs().max() < 0.05 for name, p in model.named_parameters()
    )


def test_a_decoder_between_measured_sizes_is_counted_trained_and_exported(spec, data, train, tmp_path):
    models = {"models": "1x8, 1x48", "variant": "decoder"}
    law = law_of(spec, data, tmp_path, models, [(3.5, -8), (2, -8)])["law"]
    plan = api.plan(law, **BUDGET, max_params=15_000, out=tmp_path / "plan.json")
    assert plan["model"] not in ("1x8", "1x48")
    result = train(plan=plan["plan"])
    assert result["predicted_loss"] == pytest.approx(plan["loss"])
    assert public_loss(result["model"], data) == pytest.approx(result["eval_loss"], rel=1e-5)
    assert AutoModelForCausalLM.from_pretrained(result["model"]).num_parameters() == plan["params"]


def test_a_killed_run_resumes_after_its_weights_have_moved(train, data, tmp_path, monkeypatch):
    folder = starts.saved("bert", tmp_path / "old" / "bert", 200, data)
    real = checkpoints.save

    def save_and_stop(*given):
        real(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patched.setattr(checkpoints, "save", save_and_stop)
        train({"model": {"pretrained": folder, "freeze": "embeddings"}})
    moved = shutil.move(folder, tmp_path / "bert")
    result = train({"model": {"pretrained": str(moved), "freeze": "embeddings"}})
    assert result["updates"] == 30
    assert len(json.loads(Path(result["statement"]).read_text())["ledger"]["runs"]) == 1
