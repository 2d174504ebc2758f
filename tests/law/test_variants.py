"""One law over the ranks, freezings and full fine-tuning of one model, and what each of them costs."""

import numpy as np
import pandas as pd
import pytest

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.law import diagnostics
from dp_sweeps.law.fitting import all_warnings, fit_law
from dp_sweeps.law.table import curves_from, read_curves
from dp_sweeps.law.tidy import tidy
from dp_sweeps.planning.analyses import BudgetGrid
from dp_sweeps.planning.plan import parse_plan
from dp_sweeps.planning.validation import rival
from dp_sweeps.report import sections
from dp_sweeps.report.page import write_page
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.spec.shape import ResolvedWeights, WeightsRef
from dp_sweeps.spec.sweep import Adaptive
from dp_sweeps.sweep.driver import provenance_of
from dp_sweeps.sweep.replay import ReplayGrid
from dp_sweeps.sweep.search import choices
from tests.law import variants
from tests.law.variants import BASE, BATCH_SIZE, LABELS, SEQ_LEN, SEQUENCES, SHAPES, TRUTH, true_loss

BUDGET = {"epsilon": 8, "delta": 1e-6, "individuals": 20_000}
TOKEN_FLOPS = {"full": 6 * BASE, "lower": 5 * BASE, "upper": 5 * BASE, "lora": 4 * BASE + 6 * 10**6}
EXAMPLE_FLOPS = {name: flops * SEQ_LEN * SEQUENCES for name, flops in TOKEN_FLOPS.items()}
POINT = {"steps": 100, "noise_batch_ratio": 2**-6}


@pytest.fixture(scope="module")
def curves(tmp_path_factory):
    return read_curves(variants.write(tmp_path_factory.mktemp("variants") / "curves.parquet"))


@pytest.fixture(scope="module")
def law(curves):
    return fit_law(curves)


def sweep_of(models, **more):
    return read_sweep("demo", {"models": models, "sequences_per_step": SEQUENCES, **more})


def test_each_variant_has_its_own_loss_and_rate(law):
    assert law.models == {"lower": BASE, "upper": BASE, "full": BASE, "lora": BASE + 10**6}
    predicted = api.predict(law, model=list(TRUTH), **POINT)
    assert predicted["loss"] == pytest.approx([true_loss(name, 100, 2**-6) for name in TRUTH], rel=0.01)
    assert np.log2(predicted["learning_rate"]) == pytest.approx([t[1] for t in TRUTH.values()], abs=0.05)
    assert (predicted["params"], predicted["extrapolated"]) == ([BASE] * 3 + [BASE + 10**6], [])
    assert all_warnings(law) == []
    for table in (diagnostics.curves(law), diagnostics.noise_response(law), diagnostics.held_out(law)):
        assert dict(zip(table["model"], table["params"], strict=True)) == law.models


def test_a_count_names_a_variant_only_where_it_fits_no_other(law):
    assert api.predict(law, params=BASE + 10**6, **POINT)["model"] == "lora"
    for params in (BASE, "7.01e9"):
        with pytest.raises(api.InputError, match=r"could mean .*'full'.*Name one with `model`"):
            api.predict(law, params=params, **POINT)
    with pytest.raises(api.InputError, match="could mean"):
        law.loss(BASE, 100, 0)
    with pytest.raises(api.InputError, match="Did you mean 'lora'"):
        api.predict(law, model="lorra", **POINT)
    with pytest.raises(api.InputError, match="Give one of"):
        api.predict(law, **POINT)


def test_a_plan_chooses_among_them_at_their_own_costs(law):
    made = api.plan(law, **BUDGET, flops=1e17)
    plan = parse_plan(made, "plan")
    assert (plan.shape, plan.recipe.sequences_per_step) == (SHAPES["lower"], SEQUENCES)
    assert plan.loss == pytest.approx(true_loss("lower", plan.steps, plan.noise_batch_ratio), rel=0.03)
    assert plan.flops == plan.batch_size * plan.steps * EXAMPLE_FLOPS["lower"]
    assert plan.gpu_hours == pytest.approx(plan.batch_size * plan.steps / TRUTH["lower"][2] / 3600)
    assert plan.tokens_per_param == plan.batch_size * plan.steps * SEQUENCES * SEQ_LEN / BASE
    spent = {row.model: row.batch_size * row.steps * EXAMPLE_FLOPS[row.model] for row in plan.alternatives}
    assert spent.keys() == TRUTH.keys()
    assert all(0.98e17 < flops <= 1e17 for flops in spent.values())
    assert f"draws about {plan.passes * SEQUENCES:.3g} sequences from each" in " ".join(plan.warnings)
    larger = rival(law, plan, "larger")
    assert larger.recipe.shape.name == "lora"
    assert 0.98 < larger.recipe.flops(larger.mechanism.batch_size, larger.mechanism.steps) / plan.flops <= 1


def test_the_analyses_agree_with_the_law(law):
    (row,) = api.analysis("best_loss", law, epsilons=8, individuals=20_000, flops=1e17).itertuples()
    assert row.low < row.loss < row.high < 1.1 * row.loss
    for row in api.analysis("baselines", law, epsilons=8, individuals=20_000, flops=1e17).itertuples():
        assert row.batch_size == 1e17 // (row.steps * EXAMPLE_FLOPS[row.baseline])


def test_adaptive_sweeps_and_replays_keep_them_apart_at_their_own_costs(curves):
    spec = sweep_of("1x8", batch_size=BATCH_SIZE)
    _, policy = choices(spec, Adaptive(compute_fraction=0.5), "", list(SHAPES.values()))
    for candidates in (policy.candidates, ReplayGrid(curves).candidates):
        _, first = np.unique(candidates.params, return_index=True)
        costs = [BATCH_SIZE * EXAMPLE_FLOPS[name] for name in ("lower", "upper", "full", "lora")]
        assert candidates.step_flops[first].tolist() == costs


@pytest.mark.parametrize("adapters", ["{rank: [4, 16]}", "{r: [4, 16]}", "[4, 16]"])
def test_a_list_of_ranks_gives_a_model_for_each(adapters, tmp_path):
    rest = "data: d\nnoise_batch_ratios: 0\nlearning_rates: 1e-3\nbatch_size: 4\nsteps: 10"
    (tmp_path / "s.yaml").write_text(f"{rest}\nmodels:\n- {{pretrained: [a, b], lora: {adapters}}}")
    models = read_sweep(str(tmp_path / "s.yaml"), {}).models
    assert models == [WeightsRef(pretrained=name, lora={"rank": rank}) for name in "ab" for rank in (4, 16)]


def test_frozen_parts_enter_a_default_name_only_where_it_would_clash():
    def find(ref):
        shape = variants.tuned(ref.name or ref.pretrained, frozen=ref.frozen(2))
        return ResolvedWeights(**dict(ref), shape=shape)

    models = [{"pretrained": "a"}, {"pretrained": ["a", "b"], "freeze": "blocks, embeddings"}]
    shapes = sweep_of(models).with_weights(find).shapes(200, SEQ_LEN)
    assert [shape.name for shape in shapes] == ["a", "a freeze=embeddings,blocks.0-1", "b"]


def classifier_curves(loss):
    """`loss` holds each noise-batch ratio's rows."""
    rows = [(ratio, 10 * step, each) for ratio in loss for step, each in enumerate(loss[ratio], 2)]
    fixed = {"model": "full", "params": BASE, "seq_len": SEQ_LEN, "batch_size": 32, "learning_rate": 1e-3}
    table = pd.DataFrame(rows, columns=["noise_batch_ratio", "step", "loss"]).assign(**fixed)
    return curves_from(table, "made", "made", variants.provenance({"full": SHAPES["full"]}))


def test_a_classifiers_loss_near_zero_is_neither_a_spike_nor_divergence():
    falling = np.exp(-np.arange(40) / 6) * np.random.default_rng(0).lognormal(0, 0.1, 40)
    settled = np.concatenate([falling[:30], [0.02, 0.03, 0.01, 0.04, 0.05, 0.03, 0.02, 0, 0, 0]])
    tidied = tidy(classifier_curves({0: settled, 0.1: np.concatenate([falling[:30], np.linspace(1, 3, 10)])}))
    assert [(len(run.steps), run.diverged) for run in tidied.runs] == [(40, False), (30, True)]
    assert [found.kind for found in tidied.findings] == ["diverged"]


def test_a_classifier_is_flat_at_the_entropy_of_its_labels():
    law = fit_law(classifier_curves({0: [1.09] * 5}))
    assert law.flat
    assert "knows only label frequencies" in law.warnings[0]
    assert not any("word" in warning for warning in all_warnings(law))


def test_a_sweep_of_classifiers_records_its_labels_and_their_entropy(tmp_path):
    rows = [f"question number {n} about it,{LABELS[n % 4 == 0]}" for n in range(2000)]
    (tmp_path / "questions.csv").write_text("\n".join(["text,intent", *rows]))
    options = {"public": True, "seq_len": SEQ_LEN, "vocab_size": 200, "label_column": "intent"}
    prepared = api.prepare(tmp_path / "questions.csv", tmp_path / "data", labels=",".join(LABELS), **options)
    made = provenance_of(sweep_of("1x8"), [SHAPES["full"]], Dataset.open(prepared["path"]))
    assert (str(made.measured_on), made.unigram_loss) == ("text with 3 labels", None)
    assert made.plateau == pytest.approx(-0.25 * np.log(0.25) - 0.75 * np.log(0.75), abs=0.01)


def test_the_report_says_what_the_loss_is_of(law, tmp_path):
    write_page(tmp_path / "page.html", [], law, BudgetGrid(law), [])
    page = " ".join((tmp_path / "page.html").read_text(encoding="utf-8").split())
    assert "batches of 32 examples of 2 sequences of 16 tokens" in page
    assert "text with 3 labels" in page
    assert "in nats per example" in page


def test_the_report_shows_the_adapters_rank(tmp_path, monkeypatch):
    monkeypatch.setitem(TRUTH, "lora", (0.105, -8, 15))  # It is cheaper, so it wins where compute is short.
    law = fit_law(read_curves(variants.write(tmp_path / "curves.parquet")))
    grid = BudgetGrid(law, epsilons=[8], individuals=[20_000], flops=[1e16, 1e19])
    explorer, allocation = (sections._analysis(name, law, grid) for name in ("explorer", "allocation"))
    rank = SHAPES["lora"].pretrained.lora.rank
    assert set(allocation.table.query("model == 'lora'")["rank"]) == {rank}
    assert b">rank of the adapter</text>" in allocation.images.svg
    write_page(tmp_path / "page.html", [explorer, allocation], law, grid, [])
    assert f"by an adapter of rank {rank}" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_registered_model_takes_names(law):
    from dp_sweeps.tracking.registry_model import LawModel

    model = LawModel()
    model.law = law
    losses = model.predict(None, {"model": ["upper", "lower"], **POINT})["loss"].tolist()
    assert losses == pytest.approx([true_loss(name, 100, 2**-6) for name in ("upper", "lower")], rel=0.01)
