"""The backtest is honest, and the intervals drawn from it hold on runs that the fit never saw."""

import numpy as np
import pandas as pd
import pytest

from dp_sweeps.law.backtest import backtest
from dp_sweeps.law.forms import FORMS
from dp_sweeps.law.tidy import tidy
from tests.law import known, real


def predicted(kept, truth):
    law = known.law_of(kept).given(layers=truth["layers"].to_numpy())
    point = truth["params"], truth["steps"], truth["noise_batch_ratio"]
    loss, (low, high) = law.loss(*point), law.interval(*point)
    return pd.DataFrame({"error": abs(loss / truth["loss"] - 1), "inside": truth["loss"].between(low, high)})


def test_real_runs_at_unseen_noise_and_twice_the_largest_size():
    trials = real.trials()
    unseen = pd.concat(
        predicted(*split) for split in trials["a noise level"][1::3] + trials["the largest size"]
    )
    assert unseen["error"].mean() <= 0.005
    assert unseen["error"].max() <= 0.015
    assert unseen["inside"].mean() >= 0.75


def test_new_shapes_are_predicted_from_their_depth_and_size():
    unseen = predicted(*real.trials()["second sweep: six shapes"][0])
    assert unseen["error"].mean() <= 0.005
    assert unseen["error"].max() <= 0.015
    assert unseen["inside"].mean() >= 0.9


def test_intervals_on_real_curves_span_at_most_four_percent_up_to_twice_the_largest_size(decoder_law):
    point = (
        np.geomspace(33_904, 2 * 334_240, 40)[:, None, None],
        np.array([[100], [2000]]),
        [0, 2**-13, 2**-7],
    )
    (low, high), loss = decoder_law.interval(*point), decoder_law.loss(*point)
    assert ((low < loss) & (loss < high)).all()
    assert ((high - low) / loss).max() <= 0.04


@pytest.mark.parametrize(
    ("held_out", "rows", "column", "value"),
    [
        ("model sizes", "model == 'BertMini'", "params", known.PAPER_MODELS["BertMini"]),
        ("noise levels", "noise_batch_ratio == 2.0 ** -13", "noise_batch_ratio", 2.0**-13),
        ("late steps", "step > 64000", "held_out", "late steps"),
    ],
)
def test_held_out_rows_have_no_influence_on_their_predictions(held_out, rows, column, value):
    table = known.small()
    changed = table.assign(loss=table["loss"].mask(table.eval(rows), table["loss"] * 0.95))
    before, after = (backtest(tidy(known.curves_of(t)).runs) for t in (table, changed))
    fold = (before["held_out"] == held_out) & (before[column] == value)
    assert fold.any()
    pd.testing.assert_frame_equal(before.loc[fold, list(FORMS)], after.loc[fold, list(FORMS)])
    assert (after["measured"] / before["measured"])[fold].min() == pytest.approx(0.95)


def test_the_form_with_the_least_held_out_error_is_chosen(decoder_law):
    drawn = known.law_of(known.drawn(ratios=known.PAPER_RATIOS[::3], rates=[2**-8], rows=20, jitter=0))
    assert (drawn.form.name, decoder_law.form.name) == ("parametric", "kriged")
    for law in (drawn, decoder_law):
        assert set(law.backtest[law.form.name]) == {"all", "model sizes", "noise levels", "late steps"}
        errors = {form: scores["all"].mean_error for form, scores in law.backtest.items()}
        assert errors[law.form.name] == min(errors.values())


@pytest.mark.parametrize(
    ("name", "near", "far"),
    [
        ("params", (6e5, 1000, 2**-10), (6e6, 1000, 2**-10)),
        ("params", (2e4, 1000, 2**-10), (2e3, 1000, 2**-10)),
        ("steps", (81_760, 3000, 2**-10), (81_760, 30_000, 2**-10)),
        ("steps", (81_760, 50, 2**-10), (81_760, 5, 2**-10)),
        ("noise_batch_ratio", (81_760, 1000, 2**-5), (81_760, 1000, 2**-2)),
    ],
)
def test_extrapolation_is_named_and_widens_the_interval(decoder_law, name, near, far):
    inside = (81_760, 1000, 2**-9)
    assert not any(decoder_law.extrapolated(*inside).values())
    assert [key for key, outside in decoder_law.extrapolated(*near).items() if outside] == [name]
    widths = [high / low for low, high in (decoder_law.interval(*point) for point in (inside, near, far))]
    assert widths[0] < widths[1] < widths[2]


def test_the_corners_of_the_measured_range_are_not_extrapolated(decoder_law):
    law = decoder_law
    corners = np.meshgrid(law.params_range, law.steps_range, law.noise_batch_ratio_range)
    assert not np.any(list(law.extrapolated(*corners).values()))


def test_erratic_curves_get_wide_intervals_and_say_so(encoder_law):
    low, high = encoder_law.interval(48_192, 2000, 2**-14)
    assert high / low > 1.08
    assert "rough" in encoder_law.warnings[0]


def test_noise_that_only_a_smaller_model_ran_at_is_extrapolated(encoder_law):
    assert encoder_law.extrapolated([48_192, 547_712], 2000, 2**-11)["noise_batch_ratio"].tolist() == [
        False,
        True,
    ]
