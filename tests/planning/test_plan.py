"""Is the plan the best one, and is what it says true?"""

import math
from pathlib import Path

import dp_accounting
import numpy as np
import pytest

from dp_sweeps import api
from dp_sweeps.planning.candidates import candidate_models
from dp_sweeps.planning.plan import read_plan
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.calibration import poisson_multiplier
from dp_sweeps.spec.shape import shape_named
from tests.planning.brute_force import constant_compute, least_loss
from tests.planning.known_law import SCHEDULE, best_rate, true_loss

BUDGET = {"epsilon": 4, "delta": 1e-8, "individuals": 10**6, "flops": 1e19}


@pytest.fixture(scope="module")
def plan(known_file, tmp_path_factory):
    return api.plan(known_file, **BUDGET, out=tmp_path_factory.mktemp("plan") / "plan.json")


@pytest.mark.slow
def test_a_reviewer_recomputes_the_guarantee_from_the_stated_figures(plan):
    assert plan["sampling"] == "poisson"
    gaussian = dp_accounting.GaussianDpEvent(plan["noise_multiplier"])
    step = dp_accounting.PoissonSampledDpEvent(plan["batch_size"] / 10**6, gaussian)
    accountant = dp_accounting.pld.PLDAccountant(dp_accounting.NeighboringRelation.REPLACE_SPECIAL)
    accountant.compose(step, plan["steps"])
    assert 3.98 < accountant.get_epsilon(1e-8) <= plan["epsilon"] <= 4
    assert accountant.get_delta(0.0) <= plan["membership_advantage"] < accountant.get_delta(0.0) + 0.002


def test_the_figures_agree_with_each_other_and_with_the_truth(plan):
    tokens = plan["batch_size"] * plan["steps"] * 512
    assert 0.99e19 < plan["flops"] == 6 * plan["params"] * tokens <= 1e19
    assert plan["noise_batch_ratio"] == plan["noise_multiplier"] / plan["batch_size"]
    assert plan["tokens_per_param"] == tokens / plan["params"]
    assert plan["passes"] == tokens / 512 / 10**6
    assert plan["settings_ranked"] > 10_000
    truth = true_loss(plan["params"], plan["steps"], plan["noise_batch_ratio"])
    assert plan["loss"] == pytest.approx(truth, rel=0.005)
    assert plan["low"] < plan["loss"] < plan["high"]
    assert plan["learning_rate"] == pytest.approx(best_rate(plan["params"]), rel=0.15)


def test_the_file_alone_is_enough_to_train(plan):
    stored = read_plan(Path(plan["plan"]))
    flag, argument = "--sequences-per-individual", "`sequences_per_individual`"  # The file names flags.
    warnings = [warning.replace(flag, argument) for warning in stored.warnings]
    assert stored.as_json() | {"plan": plan["plan"], "warnings": warnings} == plan
    assert certify(stored.mechanism, stored.delta).epsilon == plan["epsilon"]
    assert stored.recipe.shape == shape_named(plan["model"])
    assert stored.recipe.shape.params == plan["params"]
    assert (stored.recipe.schedule, stored.recipe.clip_norm, stored.recipe.mask_rate) == (SCHEDULE, 1, 0.15)
    assert stored.tokenizer == "bert-base-uncased"


def test_a_law_without_metadata_plans_a_measured_model_and_warns(measured, measured_file, tmp_path):
    plan = api.plan(measured_file, **BUDGET | {"flops": 1e13}, out=tmp_path / "plan.json")
    assert measured.models[plan["model"]] == plan["params"]
    assert any("did not record their shape" in warning for warning in plan["warnings"])
    with pytest.raises(api.InputError, match="no shape, schedule"):
        _ = read_plan(tmp_path / "plan.json").recipe


@pytest.mark.parametrize(
    ("law", "epsilon", "individuals", "flops"),
    [
        ("known", 4, 10**6, 1e19),
        ("known", 16, 10**5, 1e17),
        ("measured", 1, 10**5, 1e13),
        ("measured", 8, 10**4, 1e15),
        ("measured", 100, 10**6, 1e12),
    ],
)
@pytest.mark.slow
def test_brute_force_with_exact_accounting_gains_under_0_2_percent(request, law, epsilon, individuals, flops):
    budget = {"epsilon": epsilon, "delta": 1e-8, "individuals": individuals}
    plan = api.plan(request.getfixturevalue(f"{law}_file"), **budget, flops=flops)
    law = request.getfixturevalue(law)
    everywhere = law.models.values(), np.geomspace(*law.steps_range, 6)
    sizes = [model.params for model in candidate_models(law) if 1 / 1.6 < model.params / plan["params"] < 1.6]
    nearby = sizes, np.clip(plan["steps"] * np.array([0.6, 0.8, 0.95, 1.05, 1.25, 1.6]), *law.steps_range)
    settings = [
        setting
        for sizes, steps in (everywhere, nearby)
        for setting in constant_compute(sizes, steps.round(), law.seq_len, flops, individuals)
    ]
    # It looks up to 1% above the plan, and must find something there to show that it can find anything.
    best = least_loss(law, settings, **budget, below=1.01 * plan["loss"])
    assert plan["loss"] / 1.002 <= best < 1.01 * plan["loss"]


@pytest.mark.parametrize(("epsilon", "individuals", "flops"), [(1, 10**7, 1e18), (16, 10**8, 1e21)])
def test_the_plan_is_near_the_true_optimum_and_its_range_holds_it(known_file, epsilon, individuals, flops):
    plan = api.plan(known_file, epsilon=epsilon, delta=1e-9, individuals=individuals, flops=flops)
    params, steps = np.meshgrid(np.geomspace(4.42e6, 7.3e8, 40), np.geomspace(1100, 128_000, 40))
    batch_size = np.minimum(flops / (6 * params * 512 * steps), individuals)
    ratio = poisson_multiplier(batch_size / individuals, steps, epsilon, 1e-9) / batch_size
    truth = true_loss(params, steps, ratio)
    assert true_loss(plan["params"], plan["steps"], plan["noise_batch_ratio"]) < 1.003 * truth.min()
    for name, values in {"params": params, "steps": steps, "batch_size": batch_size}.items():
        low, high = plan["near_optimal"][name]
        band = values[truth <= 1.01 * truth.min()]
        assert low <= values.flat[truth.argmin()] <= high
        assert [low, high] == pytest.approx([band.min(), band.max()], rel=0.35)


def test_the_sampling_with_less_noise_is_chosen(measured_file):
    chosen = set()
    for epsilon in (2, 100):
        budget = {"epsilon": epsilon, "delta": 1e-8, "individuals": 10**6}
        plan = api.plan(measured_file, **budget, flops=1e12)
        sizes = {"batch_size": plan["batch_size"], "steps": plan["steps"]}
        noise_multipliers = {
            sampling: api.account(**budget, **sizes, sampling=sampling)["noise_multiplier"]
            for sampling in ("poisson", "deterministic")
        }
        assert (
            plan["noise_multiplier"] == noise_multipliers[plan["sampling"]] == min(noise_multipliers.values())
        )
        chosen.add(plan["sampling"])
    assert chosen == {"poisson", "deterministic"}


def test_deterministic_batches_end_on_a_whole_pass(measured_file):
    budget = {"epsilon": 8, "delta": 1e-8, "individuals": 10**6, "flops": 1e13}
    plan = api.plan(measured_file, **budget, sampling="Deterministic")
    passes = plan["steps"] / (10**6 // plan["batch_size"])
    assert plan["sampling"] == "deterministic"
    assert math.ceil(passes) - passes < 0.01


def test_limits_on_size_steps_and_batch_are_kept(known_file, plan):
    assert plan["params"] > 8e6
    assert plan["steps"] > 2000
    assert plan["batch_size"] < 400_000
    capped = api.plan(known_file, **BUDGET, max_params="8M", max_steps=2000, min_batch_size=400_000)
    assert (capped["params"] <= 8e6, capped["steps"] <= 2000, capped["batch_size"] >= 400_000) == (True,) * 3
    assert capped["loss"] > plan["loss"]


def test_doubling_a_budget_gives_the_loss_that_was_promised(known_file, plan):
    losses = {
        name: api.plan(known_file, **BUDGET | {key: 2 * BUDGET[key]})["loss"]
        for name, key in {"compute": "flops", "epsilon": "epsilon", "individuals": "individuals"}.items()
    }
    assert plan["loss_if_doubled"] == pytest.approx(losses, rel=0.001)
    assert plan["worth_doubling"] == min(losses, key=losses.get)


def test_sizes_between_the_measured_ones_can_be_built_from_their_names(known):
    models = candidate_models(known)
    assert len(models) > 2 * len(known.models)
    assert (models[0].params, models[-1].params) == known.params_range
    assert all(shape_named(model.name) == model.shape for model in models)
