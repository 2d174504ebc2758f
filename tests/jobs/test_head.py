"""The shortest command on labelled text: a head on a frozen encoder, and its private score."""

import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast, pipeline

from dp_sweeps import api
from dp_sweeps.api import results
from dp_sweeps.checks.scoring import Scorer
from dp_sweeps.commands.auto import adapter, stages
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.learners.head_trainer import HeadTrainer, head_inputs
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.training.placement import Placement
from tests.api.shapes import check
from tests.fine_tuning import starts
from tests.jobs.conftest import TOPICS, write_records

ASKED = {"user_column": "person", "label_column": "label", "labels": list(TOPICS), "epsilon": 8, "seq_len": 8}


class Killed(BaseException):
    pass


@pytest.fixture
def auto(weights, tmp_path, mlflow_uri, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    file = write_records(Path(f"{tmp_path.name}.jsonl"), 2000)

    def auto(model=None, **options):
        return api.auto(file, **ASKED | {"yes": True} | options, models=model or weights("bert"))

    auto.file = file
    return auto


@pytest.fixture
def trainers(monkeypatch):
    """Each trainer that reads the text, with the members that it was asked for in each call."""
    seen = []

    def rows_of(trainer, dataset, key, real=HeadTrainer.rows_of):
        trainer.asked, trainer.rows = [], real(trainer, dataset, key)
        seen.append(trainer)
        return lambda step, members: trainer.asked.append((step, members)) or trainer.rows(step, members)

    monkeypatch.setattr(HeadTrainer, "rows_of", rows_of)
    return seen


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "mpnet", "first token"])
def test_the_pipeline_gives_the_trainers_predictions(auto, weights, trainers, kind):
    model = weights("untied-bert" if kind == "first token" else kind)
    if kind == "first token":
        Path(model, "1_Pooling").mkdir(exist_ok=True)
        Path(model, "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    result = check(auto(model), results.AutoResult)
    assert api.account(statement=result["model"])["score"] == result["score"]
    learner = PrivateRun.read(Workspace.at(None), result["run"]).learner
    assert learner.encoders[0].pooling == ("first" if kind == "first token" else "mean")

    (trainer,) = trainers
    texts = [json.loads(line)["text"] for line in auto.file.read_text().splitlines()[:40:10]]
    features = torch.as_tensor(trainer.rows(1, np.arange(0, 16, 4)))[
        :, 0, :-1
    ]  # These people have one record.
    averaged = trainer.state["average"].view(3, -1)
    expected = (head_inputs(features, trainer.state["centre"]) @ averaged.T).softmax(1)
    answers = pipeline("text-classification", result["model"], top_k=None)(texts, batch_size=4)
    got = [
        [{each["label"]: each["score"] for each in answer}[label] for label in TOPICS] for answer in answers
    ]
    assert np.array(got) == pytest.approx(expected.numpy(), abs=2e-3)


def test_the_score_comes_from_people_who_are_never_trained_on_and_a_kill_changes_nothing(
    auto, trainers, monkeypatch
):
    def killed_once(trainer, job, step, update=None, real=HeadTrainer.step):
        if update == 30 and len(trainers) == 1:
            raise Killed
        real(trainer, job, step, update)

    monkeypatch.setattr(HeadTrainer, "step", killed_once)
    with pytest.raises(Killed):
        auto()
    result = auto(yes=False)
    asked = [call for trainer in trainers for call in trainer.asked]
    trained = {person for step, members in asked if step for person in members.tolist()}
    scored = {person for step, members in asked if not step for person in members.tolist()}
    assert (len(trained), len(scored), trained & scored) == (1900, 100, set())

    (run,) = api.ledger(f"workspace/auto/{auto.file.stem}/sensitive")["runs"]
    assert (run["recorded"], result["updates"], result["epsilon"]) == (40, 40, pytest.approx(8, abs=0.01))
    score = result["score"]
    assert score["low"] > 0.85 > 0.55 > score["baseline"]
    assert auto(yes=False)["score"] == score
    assert f"{score['value']:.1%}" in Path(result["model"], "README.md").read_text()
    client = MlflowClient()
    version = client.get_model_version_by_alias(*result["model_uri"].removeprefix("models:/").split("@"))
    assert client.get_run(version.run_id).data.metrics["score_value"] == pytest.approx(score["value"])


def test_a_model_that_learned_nothing_is_called_so_and_takes_no_alias(auto):
    draws = random.Random(0)
    records = ({"person": n, "text": "my card", "label": draws.choice(list(TOPICS))} for n in range(30_000))
    auto.file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    result = auto()
    assert "@" not in result["model_uri"]
    assert any("no better than the commonest class" in warning for warning in result["warnings"])


def test_all_of_a_persons_records_are_clipped_as_one_gradient(auto):
    result = auto()
    learner = PrivateRun.read(Workspace.at(None), result["run"]).learner
    dataset = Dataset.open(f"workspace/auto/{auto.file.stem}/sensitive")
    trainer = HeadTrainer(learner, dataset.manifest, Placement.of(Execution(device="cpu")))
    trainer.reset(0)
    rows = trainer.rows_of(dataset, Key.seeded(0))
    members = np.arange(12)
    expected = 0
    for person in members:
        own = torch.as_tensor(rows(1, np.array([person])))[0]
        own = own[own[:, -1] >= 0]
        assert len(own) == person % 4 + 1
        weights = trainer.state["values"].view(3, -1).clone().requires_grad_()
        logits = head_inputs(own[:, :-1], trainer.state["centre"]) @ weights.T
        torch.nn.functional.cross_entropy(logits, own[:, -1].long(), reduction="sum").backward()
        expected += weights.grad / weights.grad.norm().clamp(min=0.35)
    trainer.accumulate(members, lambda some: rows(1, some), 0, 0.35)
    assert trainer.total.numpy() == pytest.approx(expected.flatten().numpy(), rel=1e-3, abs=1e-4)

    trainer._query = trainer._means
    trainer.accumulate(np.array([3]), lambda some: 1e6 * rows(1, some).clip(0), 0, 0.35)
    assert 0.999 < trainer.total.norm() <= 1


def test_a_model_that_cannot_take_a_head_is_refused_before_anything_is_spent(auto, weights):
    with pytest.raises(api.InputError, match="BERT, RoBERTa"):
        auto(weights("llama"))
    assert not Path("workspace/private").exists()


def test_little_compute_gives_a_head_alone_and_an_adapter_can_go_on_from_it(auto):
    first = auto(flops=1e8)
    assert first["score"]["metric"] == "accuracy"
    second = auto(first["model"], lora=2, flops=3e8, again=True)
    before, after = (load_file(Path(each["model"], "model.safetensors")) for each in (first, second))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.rsplit(".layer.")[-1][0] for name in changed} == {"0", "1"}
    assert second["headline"]["epsilon"] > 8


@pytest.fixture
def any_compute(monkeypatch):
    monkeypatch.setattr(adapter, "_LEAST_EXAMPLES", 1)
    monkeypatch.setattr(adapter, "_SEARCH_STEPS", 3)


@pytest.fixture
def any_size(any_compute, monkeypatch):
    monkeypatch.setattr(adapter, "_LEAST_ROOM", 1)


def test_with_compute_an_adapter_follows_the_head_within_epsilon_and_kills_cost_nothing(auto, any_size):
    def killed_at(stage):
        def progress(update):
            if update == {"stage": stage}:
                raise Killed

        return progress

    design = check(auto(flops=3e8, dry_run=True), results.AutoDesign)
    assert (design["head"]["epsilon"], len(design["train"]["ledger"]["runs"])) == (pytest.approx(4, 0.01), 2)
    for stage in ("plan", "train"):
        with pytest.raises(Killed):
            auto(flops=3e8, progress=killed_at(stage))
    result = auto(flops=3e8, out="model")
    assert auto(flops=3e8, out="model", yes=False)["run"] == result["run"]

    head, last = api.ledger(f"workspace/auto/{auto.file.stem}/sensitive")["runs"]
    assert (head["recorded"], last["run"]) == (40, result["run"])
    assert head["epsilon"] < api.account(statement="model")["headline"]["epsilon"] <= 8
    assert result["score"]["metric"] == "accuracy"
    assert result["score"]["value"] > 0.8


@pytest.mark.parametrize(("epsilon", "has_adapter"), [(8, False), (10, True)])
def test_an_adapter_needs_many_people_for_each_label(auto, epsilon, has_adapter, any_compute):
    design = auto(epsilon=epsilon, flops=3e8, dry_run=True)
    assert len(design["train"]["ledger"]["runs"]) == 1 + has_adapter


def test_once_the_head_is_paid_for_no_error_leads_to_another(auto, any_size, monkeypatch):
    with mock.patch.object(stages, "plan_of_adapter", side_effect=Killed), pytest.raises(Killed):
        auto(flops=3e8)
    monkeypatch.setattr(adapter, "_LEAST_ROOM", 1e9)
    monkeypatch.setattr(adapter, "with_plan", mock.Mock(side_effect=api.InputError("No memory.")))
    with pytest.raises(api.InputError, match="No memory"):
        auto(flops=3e8, again=True)


def test_it_chooses_among_encoders_with_other_tokenizers_in_one_run(auto, weights, tmp_path, monkeypatch):
    blind = starts.saved("roberta", tmp_path / "blind", hidden_size=24, max_position_embeddings=64)
    backend = Tokenizer(WordLevel({"<pad>": 0, "<unk>": 1, "<end>": 2, "my": 3}, "<unk>"))
    backend.pre_tokenizer = WhitespaceSplit()
    roles = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "<end>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(blind)

    def killed_once(trainer, job, step, update=None, real=HeadTrainer.step, steps=[]):  # noqa: B006
        steps.append(update)
        if update == 7 and steps.count(7) == 1:
            raise Killed
        real(trainer, job, step, update)

    monkeypatch.setattr(HeadTrainer, "step", killed_once)
    models = [blind, weights("bert"), blind]
    with pytest.raises(Killed):
        auto(models, overrides={"log_every": 3})
    result = auto(models, overrides={"log_every": 3})
    assert (result["starting_weights"], result["steps"]) == ("bert", 52)
    assert result["headline"]["epsilon"] == result["epsilon"] <= 8
    assert api.account(statement=result["model"])["starting_weights"]["name"] == "bert"
    answers = pipeline("text-classification", result["model"])(["my card lost", "my late fee", "my thanks"])
    assert [answer["label"] for answer in answers] == list(TOPICS)


def test_a_private_evaluation_is_near_the_truth_and_is_charged(auto):
    model = auto()["model"]
    file = Path("june.jsonl")
    records = [
        ("my lost card is late", "Card"),
        ("my late fee is my pay", "Payment"),
        ("thanks is my", "Card"),
    ]
    rows = ({"who": f"june{n}", "text": records[n % 3][0], "label": records[n % 3][1]} for n in range(3000))
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    answers = pipeline("text-classification", model)([text for text, _ in records])
    truth = np.mean([answer["label"] == label for answer, (_, label) in zip(answers, records, strict=True)])

    asked = {"label_column": "label", "user_column": "who", "other_people": True}
    with mock.patch.object(Scorer, "predict", autospec=True, side_effect=Scorer.predict) as predict:
        result = check(
            api.evaluate(model, file, epsilon=1, max_examples=1500, **asked), results.EvaluateResult
        )
    assert {len(call.args[2]) for call in predict.call_args_list} == {1}
    assert (result["score"]["value"], result["score"]["baseline"]) == pytest.approx((truth, 2 / 3), abs=0.1)
    assert (result["accuracy"], result["examples"], result["mlflow_run"]) == (None, None, None)
    (run,) = api.ledger("workspace/evaluated/june", epsilon=1.1, delta=1e-5)["runs"]
    assert (run["recorded"], run["epsilon"]) == (1, result["epsilon"])
    for again, cause in ((False, "already spent"), (True, "lifetime budget")):
        with pytest.raises(api.InputError, match=cause):
            api.evaluate(model, file, epsilon=1, again=again, **asked)
    with pytest.raises(api.InputError, match="Say who is protected"):
        api.evaluate(model, file, epsilon=1, label_column="label")


def test_a_model_that_fails_on_one_persons_word_does_not_give_them_away(auto, weights):
    model = AutoModelForSequenceClassification.from_pretrained(
        weights("bert"), id2label=dict(enumerate(TOPICS))
    )
    tokenizer = PreTrainedTokenizerFast.from_pretrained(weights("bert"))
    model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("sorry")] = float("nan")
    for part in (model, tokenizer):
        part.save_pretrained("broken")
    with auto.file.open("a") as file:
        print(json.dumps({"person": 9999, "text": "my sorry", "label": next(iter(TOPICS))}), file=file)
    result = api.evaluate("./broken", auto.file, epsilon=1, user_column="person", label_column="label")
    assert 0 < result["score"]["value"] < 1


def test_a_language_model_gets_a_private_loss_and_sees_one_person_at_a_time(auto, weights):
    few = write_records(Path("few.jsonl"), 200)
    few.write_text(few.read_text() + '{"person": "silent", "text": ""}\n')
    with pytest.raises(api.InputError, match="mask token"):
        api.evaluate(weights("bert"), few, user_column="person", epsilon=50)
    assert api.ledger("workspace/evaluated/few")["runs"] == []
    seen = []

    def loss_sums(scorer, rows, seeds, *settings, real=Scorer.loss_sums):
        seen.append(tuple(seeds))
        return real(scorer, rows, seeds, *settings)

    with mock.patch.object(Scorer, "loss_sums", loss_sums):
        score = api.evaluate(weights("llama"), few, user_column="person", epsilon=50)["score"]
    assert len(set(seen)) == 201
    assert all(len(seeds) == 1 and seeds[0] > 201 for seeds in seen)
    exact = api.evaluate(weights("llama"), few, allow_sensitive=True)["loss"]
    assert (score["metric"], score["value"]) == ("loss", pytest.approx(exact, abs=0.15))
