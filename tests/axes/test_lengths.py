"""A law for each sequence length: fitted, chosen from, reported and trained."""

import numpy as np
import pandas as pd
import pytest

from dp_sweeps import api
from dp_sweeps.api import load_law
from dp_sweeps.commands.plan import PlanCommand
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.law.fitting import fit_laws
from dp_sweeps.law.table import curves_from
from dp_sweeps.planning.validation import realised_loss
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.private_run.resolve import resolve_training
from dp_sweeps.report import sections
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.store.curves import Provenance, write_curves
from dp_sweeps.store.workspace import CurvePoint, RunRecord, Workspace
from dp_sweeps.training.trainer import individuals_tokens
from tests.data_prep.samples import owners_of
from tests.tiny import runs_at

LENGTHS = (4, 8, 12)
PRIVACY = {"epsilon": 4, "delta": 1e-5, "individuals": 211}


def truth(params, steps, ratio, length):
    return 2 + 3 * params**-0.2 + 2 * steps**-0.3 + 2 * np.sqrt(ratio) + 1 / length


@pytest.fixture(scope="module")
def fitted(spec, data, tmp_path_factory):
    """The held-out loss falls with length. The training loss says the opposite, and must not be believed."""
    folder, manifest = tmp_path_factory.mktemp("lengths"), Dataset.open(data).manifest
    settings = read_sweep(str(spec), {"models": "1x8, 1x16", "seq_lens": LENGTHS, "variant": "bert"})
    shapes, records = settings.shapes(manifest.vocab_size, manifest.seq_len), []
    where = {"status": "finished", "engine": "one-pass", "device": "cpu", "devices": 1, "workers": 1}
    for shape in shapes:
        filler = {"loss": shape.seq_len, "clip_rate": 1, "learning_rate": 1, "examples_per_s": 100}
        for ratio in (0, 2**-6, 2**-4, 2**-2):
            (run,) = runs_at(settings, manifest.fingerprint, shape, ratio, 1, 2**-6)
            losses = {step: truth(shape.params, step, ratio, shape.seq_len) for step in range(5, 41, 5)}
            points = tuple(CurvePoint(step=step, eval_loss=loss, **filler) for step, loss in losses.items())
            records.append(RunRecord(spec=run, points=points, **where))
    provenance = Provenance(
        sweep="lengths",
        shapes={shape.name: shape for shape in shapes},
        schedule=settings.schedule_for(settings.steps),
        mask_rate=settings.mask_rate,
        train_sequences=1000,
        data=data,
        **manifest.model_dump(include={"tokenizer", "fingerprint", "unigram_loss"}),
    )
    write_curves(folder / "curves.parquet", records, provenance)
    return api.fit(folder / "curves.parquet", folder / "law.json", form="semi-parametric")


def test_each_length_predicts_its_own_held_out_loss(fitted):
    assert [length["seq_len"] for length in fitted["lengths"]] == list(LENGTHS)
    for length in LENGTHS:
        law = load_law(fitted["law"], seq_len=length)
        params = law.models["1x16"]
        assert (law.provenance.shapes["1x16"].params, law.lengths) == (params, list(LENGTHS))
        point = {"params": params, "steps": 40, "noise_batch_ratio": 2**-4}
        predicted = api.predict(fitted["law"], **point, seq_len=length)
        assert predicted["loss"] == pytest.approx(truth(*point.values(), length), rel=0.005)
    assert "also takes `seq_len=4` or `seq_len=8`" in " ".join(
        api.predict(fitted["law"], **point)["warnings"]
    )
    with pytest.raises(api.InputError, match="says nothing of 6"):
        api.predict(fitted["law"], **point, seq_len=6)


def test_little_compute_buys_short_sequences_and_much_buys_long_ones(fitted):
    poor, rich = (api.plan(fitted["law"], **PRIVACY, flops=flops) for flops in (3e7, 1e11))
    assert poor["seq_len"] == poor["shape"]["seq_len"] < rich["seq_len"] == 12
    assert poor["flops"] == 6 * poor["params"] * poor["batch_size"] * poor["seq_len"] * poor["steps"] <= 3e7
    fixed = api.plan(fitted["law"], **PRIVACY, flops=3e7, seq_len=12)
    assert poor["loss"] < fixed["loss"] == poor["lengths"][-1]["loss"]
    assert "the longest that was measured" in " ".join(rich["warnings"])
    assert "close call: the interval at" in " ".join(poor["warnings"])


def test_a_target_loss_takes_the_cheapest_length_that_reaches_it(fitted):
    floor = api.plan(fitted["law"], **PRIVACY, flops=1e11, seq_len=4)["loss"]
    plan = api.plan(fitted["law"], **PRIVACY, target_loss=floor - 0.02)
    assert [row["seq_len"] for row in plan["lengths"]] == [8, 12]
    assert plan["budget"]["flops"] == min(row["needs"] for row in plan["lengths"])
    assert "At 4 tokens: No compute reaches" in plan["warnings"][-1]
    with pytest.raises(api.InputError, match=r"(?s)At 4 tokens: No plan fits.*At 12 tokens"):
        api.plan(fitted["law"], **PRIVACY, flops=1e3)


def test_the_report_compares_lengths_as_the_planner_does(fitted, tmp_path, capsys, monkeypatch):
    budgets = {"epsilons": [4], "delta": 1e-5, "individuals": [211], "flops": [3e7, 1e11]}
    table = api.analysis("lengths", fitted["law"], **budgets)
    PlanCommand.show(api.plan(fitted["law"], **PRIVACY, flops=3e7))
    printed = capsys.readouterr().out
    poor, rich = table.query("best")["seq_len"]
    assert f"Sequence length    {poor} tokens" in printed
    assert "Best plan for each length" in printed
    assert rich == 12
    monkeypatch.setattr(sections, "_OF_THE_FIT", ())  # the other sections have their own tests
    monkeypatch.setattr(
        sections, "ANALYSES", {key: sections.ANALYSES[key] for key in ("lengths", "explorer")}
    )
    written = api.report(fitted["law"], tmp_path / "page.html", seq_len=8, **budgets)
    assert "lengths" in written["sections"]
    assert "--flops 3e+07 --seq-len 8" in (tmp_path / "page.html").read_text()


def test_a_registered_law_answers_each_row_at_its_own_length(fitted):
    from dp_sweeps.tracking.registry_model import LawModel

    model = LawModel()
    model.law = load_law(fitted["law"])
    rows = pd.DataFrame({"params": 5000, "steps": 40, "noise_batch_ratio": 0, "seq_len": [12, 4, 12, 8]})
    wanted = [float(model.law.at(length).loss(5000, 40, 0)) for length in rows["seq_len"]]
    assert model.predict(None, rows.set_axis([7, 7, 3, 1]))["loss"].tolist() == wanted


def test_curves_without_held_out_loss_are_compared_with_a_warning(fitted):
    table = pd.read_parquet(fitted["law"].replace("law.json", "curves.parquet")).query("model == '1x8'")
    table = table.assign(loss=table["eval_loss"].where(table["seq_len"] > 4)).drop(columns="eval_loss")
    law = fit_laws(curves_from(table, "bare", "bare"), "semi-parametric")
    assert (law.measure, law.lengths) == ("loss", [8, 12])
    assert "only by an eval_loss on the same tokens" in law.at(8).warnings[-2]
    assert "no law for 4 tokens" in law.warnings[-1]


def test_validation_scores_a_plan_as_its_law_was_scored(fitted, data, tmp_path):
    planned = api.plan(fitted["law"], **PRIVACY, flops=1e7, seq_len=4, out=tmp_path / "plan.json")
    [verdict] = api.validate(planned["plan"], data, workspace=tmp_path)["plans"]
    assert verdict["predicted_loss"] == pytest.approx(planned["loss"])
    for row in verdict["rows"]:
        record = Workspace(tmp_path).read_run(row["runs"][0])
        assert (record.spec.recipe.shape.seq_len, record.spec.evaluated_as) == (4, 16)
        assert row["realised_loss"] == realised_loss(record, "eval_loss") != realised_loss(record)


def test_a_training_spec_may_name_a_shorter_length(train_spec, messages, fitted, tmp_path):
    def length(path, **overrides):
        return resolve_training(
            path, overrides, Dataset.open(messages["path"]).manifest, None
        ).learner.shape.seq_len

    assert (length(train_spec), length(train_spec, seq_len=6)) == (12, 6)
    with pytest.raises(api.InputError, match="Prepare it again with `seq_len=13`"):
        length(train_spec, seq_len=13)
    api.plan(fitted["law"], **PRIVACY, flops=3e7, seq_len=8, out=tmp_path / "plan.json")
    with pytest.raises(api.InputError, match="Plan again with `seq_len=4`"):
        length(tmp_path / "plan.json", seq_len=4)


def test_a_private_run_takes_the_plans_length_from_longer_data(fitted, train, messages, tmp_path):
    planned = api.plan(fitted["law"], **PRIVACY, flops=3e7, seq_len=8, out=tmp_path / "plan.json")
    result = train(plan=planned["plan"], register="shorter")
    assert (result["epsilon"], result["warnings"]) == (planned["epsilon"], [])
    assert result["predicted_loss"] == pytest.approx(planned["loss"])

    # Each sampled individual gives one window, of their own text.
    run, dataset = (
        PrivateRun.read(Workspace(tmp_path / "workspace"), result["run"]),
        Dataset.open(messages["path"]),
    )
    windows = individuals_tokens(run.learner, dataset, Key.seeded(0))(1, np.arange(211))
    every = np.arange(len(dataset.train))
    assert windows.shape == (211, 8)
    texts = np.array([f" {' '.join(map(str, row))} " for row in dataset.train.gather(every)])
    for individual, row in enumerate(windows.tolist()):
        stretch = " ".join(map(str, row[1 : row.index(dataset.manifest.special.sep)]))
        assert any(f" {stretch} " in own for own in texts[owners_of(dataset.train) == individual])

    # The exported model, under Hugging Face's own code, has the loss that the run measured in windows.
    public = load_law(fitted["law"]).provenance.data
    evaluated = api.evaluate(result["model_uri"], public, max_examples=1024, workspace=tmp_path / "workspace")
    assert (evaluated["seq_len"], evaluated["model"][:-1]) == (8, "models:/shorter/")
    assert evaluated["loss"] == pytest.approx(result["eval_loss"], rel=1e-5)
