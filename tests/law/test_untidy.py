"""Real curves are untidy. What can be fitted is, and the rest is listed."""

import numpy as np
import pandas as pd
import pytest

from dp_sweeps.law import diagnostics
from dp_sweeps.law.fitting import all_warnings
from dp_sweeps.law.law import Law
from dp_sweeps.law.tidy import tidy
from dp_sweeps.spec import InputError
from tests.command import DATA
from tests.law import known, real

RUN = "model == 'decoder-1x48' and noise_batch_ratio == 2.0 ** -11 and learning_rate == 2.0 ** -6"


def kinds(findings):
    return {finding.kind for finding in findings}


def with_loss(table, rows, loss):
    return table.assign(loss=table["loss"].mask(table.eval(rows), loss))


def the_run(table):
    tidied = tidy(known.curves_of(table))
    [run] = [r for r in tidied.runs if (r.params, r.ratio, r.learning_rate) == (81_760, 2**-11, 2**-6)]
    return run, kinds(tidied.findings)


@pytest.mark.parametrize(
    ("rows", "loss", "kind", "steps_left"),
    [
        ("step == 1000", np.nan, "no loss", 38),
        ("step == 1000", 0.0, "no loss", 38),
        ("step == 1000", 40.0, "spikes", 38),
        ("step == 2000", 40.0, "spikes", 38),
        ("step > 1000", np.nan, "diverged", 19),
        ("step > 1000", np.inf, "diverged", 19),
        ("step > 1000", 7.5, "diverged", 19),
    ],
)
def test_bad_rows_are_dropped_and_listed(rows, loss, kind, steps_left):
    run, found = the_run(with_loss(real.decoder(), f"{RUN} and {rows}", loss))
    assert found == {kind}
    assert (len(run.steps), run.diverged) == (steps_left, kind == "diverged")
    assert run.loss.max() < 6


def test_clean_curves_lose_only_their_warm_up():
    tidied = tidy(known.curves_of(real.decoder()))
    assert not tidied.findings
    assert {len(run.steps) for run in tidied.runs} == {39}


def test_order_and_repeats_change_nothing():
    table = real.decoder()
    run, found = the_run(
        pd.concat([table, table.query(f"{RUN} and step > 500")]).sample(frac=1, random_state=0)
    )
    assert found == {"repeated steps"}
    assert run.loss.tolist() == the_run(table)[0].loss.tolist()


def test_all_of_it_at_once_still_gives_nearly_the_same_law(decoder_law):
    table = with_loss(real.decoder(), f"{RUN} and step > 700", np.nan)
    table = table.query("not (model == 'decoder-2x64' and noise_batch_ratio == 2.0 ** -10)")
    table = table.query("not (model == 'decoder-1x24' and noise_batch_ratio == 2.0 ** -12 and step > 900)")
    table = table.query("not (model == 'decoder-2x96' and noise_batch_ratio == 0 and learning_rate > 0.02)")
    second_seed = table.query("learning_rate > 0.02").eval("seed = 1\nloss = loss * 1.03")
    law = known.law_of(pd.concat([table.sample(frac=0.9, random_state=0), second_seed]))
    assert kinds(law.evidence.findings) >= {
        "diverged",
        "holes",
        "ended early",
        "fewer rates",
        "seeds disagree",
    }
    point = np.array([*law.models.values()])[:, None, None], np.array([[500], [2000]]), law.coverage.ratios
    assert law.loss(*point) == pytest.approx(decoder_law.loss(*point), rel=0.01)
    assert law.extrapolated(33_904, 2000, [2**-12, 2**-10])["steps"].tolist() == [True, False]


def test_seeds_are_averaged_and_their_scatter_widens_the_interval():
    table = known.small(jitter=0)
    law = known.law_of(
        pd.concat([table.eval("loss = loss * 0.97"), table.eval("seed = 1\nloss = loss * 1.03")])
    )
    point = known.PAPER_MODELS["BertMini"], 64_000, 2**-13
    truth, (low, high) = known.true_loss(*point), law.interval(*point)
    assert law.loss(*point) == pytest.approx(truth, rel=0.005)
    assert low < truth * 0.975
    assert high > truth * 1.025


def test_an_interrupted_sweep_lists_what_smoothing_hides(encoder_law):
    findings = encoder_law.evidence.findings
    assert kinds(findings) == {"plateau", "holes", "fewer rates", "noise helped", "size hurt"}
    assert sum(finding.kind == "holes" for finding in findings) == 9
    assert "encoder-2x128 noise=0 lr=2^-7" in [f.subject for f in findings if f.kind == "plateau"]
    assert not encoder_law.flat


@pytest.mark.parametrize("loss", ["loss", "6 + 2000 * noise_batch_ratio"], ids=["real", "at several heights"])
def test_flat_curves_get_a_warning_and_no_confidence(loss):
    law = known.law_of(pd.read_csv(DATA / "encoder-cpu.csv").query("step <= 250").eval(f"loss = {loss}"))
    low, high = law.interval(48_192, 250, 2**-13)
    assert law.flat
    assert law.warnings[0].startswith("The curves are flat")
    assert high / low > 1.2


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("model == 'BertTiny'", "1 model size"),
        ("noise_batch_ratio == 0", "0 noise levels"),
        ("noise_batch_ratio == 2.0 ** -13", "1 noise level"),
        ("learning_rate == 2.0 ** -8", "one learning rate"),
        ("model == 'BertTiny' and noise_batch_ratio == 0 and step == 128000", "too few runs"),
        ("step == 128000", "one step"),
    ],
)
def test_a_thin_sweep_is_fitted_with_a_warning(rows, warning, tmp_path):
    table = known.small().query(rows)
    known.law_of(table).save(tmp_path / "law.json")
    law, last = Law.load(tmp_path / "law.json"), table.iloc[-1]
    assert any(warning in text for text in law.warnings)
    assert law.loss(last["params"], last["step"], last["noise_batch_ratio"]) == pytest.approx(
        last["loss"], rel=0.02
    )


def test_a_direction_that_could_not_be_tested_is_not_trusted():
    law = known.law_of(known.small().query("model == 'BertTiny'"))
    low, high = law.interval(2 * known.PAPER_MODELS["BertTiny"], 64_000, 2**-13)
    assert high / low > 1.2


def test_other_clip_norms_are_left_out_and_other_batch_sizes_are_probes():
    table = known.small().assign(clip_norm=1.0)
    worse = table.eval("clip_norm = 10.0\nloss = loss * 1.2")
    ablation = table.query("model == 'BertTiny'").eval("batch_size = 128\nloss = loss * 0.8")
    law = known.law_of(pd.concat([table, worse, ablation]))
    point = known.PAPER_MODELS["BertTiny"], 64_000, 2**-13
    assert (law.batch_size, law.clip_norm) == (1024, 1)
    assert law.loss(*point) == pytest.approx(known.true_loss(*point), rel=0.01)
    assert any("clip_norm 10" in text for text in all_warnings(law))
    assert law.given(128).loss(*point) == pytest.approx(0.8 * known.true_loss(*point), rel=0.02)
    assert set(diagnostics.batch_sizes(law)["batch_size"]) == {128, 1024}


def test_curves_without_a_usable_loss_are_refused():
    with pytest.raises(InputError, match="nothing to fit"):
        tidy(known.curves_of(known.small().assign(loss=np.nan)))
