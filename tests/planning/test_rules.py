"""A plan with no law, and hours on a card that nobody measured."""

import random

import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.api.results import PlanResult
from dp_sweeps.cli.main import app
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.planning.candidates import Model
from dp_sweeps.planning.plan import parse_plan
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.rules import setting_by_rule
from dp_sweeps.planning.search import PlanBudget
from dp_sweeps.planning.speed import card_named, is_called
from dp_sweeps.private_run.resolve import resolve_training
from dp_sweeps.spec.shape import shape_named
from dp_sweeps.training.weights import resolve_weights
from tests.api.shapes import check
from tests.fine_tuning.starts import saved
from tests.sweep.conftest import data, text  # noqa: F401

BUDGET = {"epsilon": 4, "delta": 1e-6, "individuals": 100_000}
TOY = {"model": "1x24", "seq_len": 16, "vocab_size": 1024}
SMALL = {"epsilon": 2, "delta": 1e-4, "flops": 2e8, "sampling": "deterministic"}  # quick to certify


@pytest.fixture(scope="module")
def labelled(data, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("labelled")
    rows = (f"the value of {number},{'ab'[number % 2]}" for number in range(300))
    (file := folder / "rows.csv").write_text("\n".join(["text,topic", *rows]))
    options = {"label_column": "topic", "labels": "a,b", "seq_len": 12, "tokenizer": data}
    return api.prepare(file, folder / "data", public=False, one_record_each=True, **options)


@pytest.fixture(scope="module")
def weights(labelled, tmp_path_factory):
    return saved("bert", tmp_path_factory.mktemp("bert"), labelled["vocab_size"], labelled["path"])


def as_trained(plan, prepared):
    dataset = Dataset.open(prepared["path"])
    return resolve_training(
        parse_plan(plan, "plan"), {}, dataset.manifest, lambda ref, said: resolve_weights(ref, dataset, said)
    )


def test_the_rules_come_near_the_shipped_laws_own_plan_and_predict_nothing():
    best = api.plan("starter", **BUDGET, flops=1e12)
    plan = check(api.plan(**TOY | {"model": best["model"]}, **BUDGET, flops=1e12), PlanResult)
    assert (plan["loss"], plan["low"], plan["high"], plan["law"]) == (None,) * 4
    assert "predicts no loss" in plan["warnings"][0]
    assert 0.99e12 < plan["flops"] <= 1e12
    setting = {key: plan[key] for key in ("steps", "batch_size", "bands")}
    scored = api.predict(
        "starter", model=plan["model"], noise_batch_ratio=plan["noise_batch_ratio"], **setting
    )
    assert scored["loss"] < 1.01 * best["loss"]
    assert 0.5 < plan["learning_rate"] / scored["learning_rate"] < 2
    sampler = {key: plan[key] for key in ("individuals", "delta", "sampling", "noise_multiplier")}
    assert api.account(**setting, **sampler)["epsilon"] == pytest.approx(plan["epsilon"], rel=1e-3)
    assert 3.9 < plan["epsilon"] <= 4


def test_any_budget_gives_a_setting_within_all_its_limits():
    draw, shape = random.Random(0), shape_named("BertTiny")
    model = Model.without_law(shape, 1.0)
    for _ in range(60):
        individuals, examples = round(10 ** draw.uniform(1.5, 9)), 10 ** draw.uniform(2, 12)
        budget = {"epsilon": 10 ** draw.uniform(-1, 2), "delta": 1e-10, "individuals": individuals}
        limits = {"max_steps": draw.choice([None, 5, 300]), "min_batch_size": draw.choice([1, 7])}
        request = Request(**budget, **limits, flops=examples, bands=draw.choice([None, 4]), memory=0.25)
        setting, saturated = setting_by_rule(model, PlanBudget(**budget, compute=examples), 1, request)
        size, steps, choice = setting.batch_size, setting.steps, setting.choice
        assert request.min_batch_size <= size <= individuals // choice.bands
        assert 1 <= steps <= (request.max_steps or steps)
        assert (0 if saturated else 0.7 * examples) <= size * steps <= examples
        assert choice.bands == 4 if request.bands else model.fits(choice, 0.25e9)


def test_train_takes_the_plan_of_each_form_as_it_is(labelled, weights):
    forms = {
        "scratch": {"model": "1x16"},
        "whole": {"model": weights},
        "adapter": {"model": weights, "lora": 2},
        "head": {"model": f"{{pretrained: {weights}}}", "freeze": "embeddings,blocks"},
    }
    plans = {name: api.plan(**form, data=labelled, **SMALL) for name, form in forms.items()}
    for plan in plans.values():
        run = as_trained(plan, labelled)
        assert run.warnings == []
        assert run.mechanism == run.plan.mechanism
        assert dict(run.learner) == dict(run.plan.recipe)
        assert run.learner.flops(plan["batch_size"], plan["steps"]) == plan["flops"] <= SMALL["flops"]
    assert plans["head"]["shape"]["labels"] == ["a", "b"]
    assert plans["adapter"]["learning_rate"] < plans["head"]["learning_rate"]
    assert len({plan["rules"][0] for plan in plans.values()}) == 4


def test_a_plan_made_before_the_data_is_trained_or_says_how_to_plan_again(labelled, weights):
    before = SMALL | {"individuals": 300, "seq_len": 12}
    run = as_trained(api.plan(model=weights, labels="a,b", **before), labelled)
    assert run.learner.shape.labels == ("a", "b")
    with pytest.raises(api.InputError, match=r"for a language model, .* would train a classifier"):
        as_trained(api.plan(model=weights, **before), labelled)
    with pytest.raises(api.InputError, match=r"vocabulary of 77, .* Plan again with it as `data`"):
        as_trained(api.plan(model="1x16", vocab_size=77, **before), labelled)


def test_hours_come_from_a_cards_peak_unless_it_was_measured():
    hours = BUDGET | {"gpu_hours": 1e-6, "device": "h100", "sampling": "deterministic"}
    for plan in (api.plan(**TOY, **hours), api.plan("starter-v1", **hours)):
        assert (plan["device"], plan["assumed_share"]) == ("H100", 0.3)
        assert plan["flops"] == pytest.approx(plan["gpu_hours"] * 3600 * 0.3 * 989e12)
        assert 0.9e-6 < plan["gpu_hours"] <= 1e-6
    row = {"model": "1x24", "params": 31_848, "seq_len": 16, "engine": "one-pass", "examples_per_s": 1e6}
    keys = dict.fromkeys(api.results.BenchResult.__required_keys__)
    bench = keys | {"device": "NVIDIA H100 80GB HBM3", "results": [row]}
    timed = api.plan(**TOY, **hours, throughput=bench)
    assert timed["assumed_share"] is None
    assert 3500 < timed["batch_size"] * timed["steps"] <= 3600
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (TOY | hours).items()]
    printed = CliRunner().invoke(app, ["plan", *flags]).stdout
    assert "on one H100, at an assumed 30% of its peak" in printed
    assert "none: there is no law" in printed


def test_a_card_is_known_as_people_and_drivers_name_it():
    typed = ["NVIDIA A100-SXM4-80GB", "a100", "rtx4090", "H100-pcie", "Tesla T4", "A100 80 GB", "l4"]
    names = ["A100 80GB", "A100", "RTX 4090", "H100 PCIe", "T4", "A100 80GB", "L4"]
    assert [card_named(each).name for each in typed] == names
    assert card_named("A1000") is None
    assert not is_called("NVIDIA L40S", "L4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": None}, "Give a law, such as starter; or `model`"),
        ({"law": "starter"}, "Leave out either the law, or `model`"),
        ({"flops": 1}, "The nearest possible is `flops=3.07e"),
        ({"flops": None, "target_loss": 5}, "need a law"),
        ({"flops": None, "gpu_hours": 1, "device": "H1000"}, "Did you mean .?H100"),
        ({"lora": 8}, "need pretrained weights"),
        ({"labels": "a,b"}, "cannot be trained from scratch"),
        ({"bands": 4, "sampling": "poisson"}, "need cyclic-poisson"),
    ],
)
def test_a_question_that_the_rules_cannot_answer_is_refused(arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.plan(**TOY | BUDGET | {"flops": 1e12} | arguments)
