"""Choosing bands and the optimizer, with the shipped laws."""

import math

import pytest

from dp_sweeps import api
from dp_sweeps.planning.candidates import choices_of
from dp_sweeps.planning.plan import parse_plan
from dp_sweeps.planning.search import PlanBudget, SettingRanker
from dp_sweeps.planning.validation import paper_rival

BUDGET = {"epsilon": 4, "delta": 1e-6, "individuals": 100_000, "flops": 1e12}


@pytest.fixture(scope="module")
def law():
    return api.load_law("starter")


@pytest.fixture(scope="module")
def plan(law):
    return api.plan(law, **BUDGET)


def test_a_plan_with_bands_is_certified_and_predicted_as_it_will_run(law, plan):
    assert (plan["sampling"], plan["optimizer"]["name"]) == ("cyclic-poisson", "adamw")
    assert len(plan["coefficients"]) == plan["bands"] > 1
    run = {key: plan[key] for key in ("individuals", "batch_size", "steps", "sampling", "bands", "delta")}
    assert api.account(**run, noise_multiplier=plan["noise_multiplier"])["epsilon"] == plan["epsilon"] <= 4
    point = {
        key: plan[key] for key in ("model", "steps", "noise_batch_ratio", "batch_size", "bands", "optimizer")
    }
    found = api.predict(law, **point)
    assert found["loss"] == pytest.approx(plan["loss"], rel=1e-9)
    assert found["learning_rate"] == pytest.approx(plan["learning_rate"], rel=0.01)


def test_its_gain_is_over_the_plan_that_follows_the_paper_which_is_also_a_rival(law, plan):
    paper = api.plan(law, **BUDGET, optimizer="adam", bands=1)
    assert (paper["sampling"], paper["gain"], paper["paper_recipe"]) == ("poisson", 0, None)
    assert plan["gain"] == pytest.approx(1 - plan["loss"] / paper["loss"], abs=0.002)
    assert plan["loss"] < paper["loss"]
    assert plan["learning_rate"] > 3 * paper["learning_rate"]
    rival = paper_rival(law, parse_plan(plan, "The plan"))
    assert (rival.recipe.optimizer.label, rival.mechanism.bands) == ("adam", 1)
    assert rival.predicted(law)["loss"] == pytest.approx(paper["loss"], rel=0.002)


def best_bands(ranker, *budget):
    ranking = ranker.rank(PlanBudget(*budget))
    return ranker.choices[ranking.choice[ranking.best()]].bands


def test_no_fixed_choice_beats_the_ranked_one_and_many_passes_take_fewer_bands(law):
    ranker = SettingRanker(law, settings=1000)
    for budget in [(4, 1e-6, 100_000, 1e12), (1, 1e-6, 20_000, 1e13)]:
        each = [ranker.among([choice]).least_loss(PlanBudget(*budget)) for choice in choices_of(law)]
        assert ranker.least_loss(PlanBudget(*budget)) <= min(each) * 1.001
    assert best_bands(ranker, 4, 1e-6, 5000, 1e14) < best_bands(ranker, 4, 1e-6, 500_000, 1e12)


def test_one_band_is_chosen_where_it_predicts_the_lower_loss(law):
    """In this law, bands do a third less good than `starter` measured."""
    constants = law.effects.constants.copy()
    constants[0] += math.log(2 / 3)
    weaker = law.model_copy(update={"effects": law.effects.model_copy(update={"constants": constants})})
    ranker = SettingRanker(weaker, settings=1000)
    assert best_bands(ranker, 4, 1e-6, 5000, 1e14) == 1 < best_bands(ranker, 4, 1e-6, 500_000, 1e12)


def test_the_history_must_fit_in_memory(law, plan):
    assert plan["memory_bytes"] == plan["params"] * (26 + 4 * (plan["bands"] - 1))
    smallest = law.params_range[0]
    ranker = SettingRanker(law, memory=smallest * (26 + 4 * 3) / 0.6 + 1, settings=1000)
    assert 1 <= best_bands(ranker, 4, 1e-6, 100_000, 1e12) <= 4 < plan["bands"]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("starter", {"bands": 4, "sampling": "poisson"}, "4 bands need cyclic-poisson"),
        ("starter", {"bands": 4, "optimizer": "adam"}, "measured adam with 1 band"),
        ("starter-v1", {"optimizer": "adamw"}, "measured with adam, not adamw"),
    ],
)
def test_what_the_law_did_not_measure_is_refused(name, change, cause):
    with pytest.raises(api.InputError, match=cause):
        api.plan(name, **BUDGET | change)


def test_a_version_1_law_gives_the_plan_that_its_release_gave():
    plan = api.plan("starter-v1", **BUDGET)
    keys = "model", "batch_size", "steps", "sampling", "noise_multiplier", "learning_rate", "bands"
    assert [plan[key] for key in keys] == ["1x24", 530, 617, "poisson", 0.63585, 0.0217, 1]
    assert (plan["loss"], plan["low"]) == pytest.approx((5.271931939851303, 5.2223952827057945), rel=1e-9)
