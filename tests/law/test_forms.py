"""Each form against curves whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dp_sweeps.law.forms import FORMS, Parametric, SemiParametric
from dp_sweeps.law.numerics import Curve
from dp_sweeps.law.tidy import tidy
from tests.law import known, real

STEPS = np.arange(100.0, 12_801, 100)


def run(loss, params=1e6, ratio=0.0, rate=0.01):
    return Curve(params, ratio, rate, "0", STEPS, np.broadcast_to(np.asarray(loss, dtype=float), STEPS.shape))


@pytest.fixture(scope="module")
def paper_runs():
    return tidy(known.curves_of(known.drawn(rows=128))).runs


@pytest.fixture(scope="module")
def real_forms():
    runs = tidy(known.curves_of(real.decoder())).runs
    return [form.fit(runs) for form in FORMS.values()]


@pytest.mark.parametrize("form", FORMS)
def test_recovers_a_known_law_between_the_grid_points(paper_runs, form):
    point = (
        np.array([7e6, 6e7, 5e8])[:, None, None],
        np.array([3e3, 2e4, 1.1e5])[:, None],
        2.0 ** np.array([-19.5, -12.5, -7.5]),
    )
    error = abs(FORMS[form].fit(paper_runs).loss(*point) / known.true_loss(*point) - 1)
    assert error.mean() < 0.005
    assert error.max() < 0.02


def test_parametric_form_finds_the_exponents_and_the_sigmoid(paper_runs):
    form = Parametric.fit(paper_runs)
    assert (form.alpha, form.alpha2, form.gamma) == pytest.approx((0.47, -0.07, 0.95), abs=0.02)
    assert (form.centre, form.width) == pytest.approx((-8, 1.6), abs=0.05)
    assert form.beta == pytest.approx(0.12, abs=0.04)


def test_semi_parametric_form_extends_a_power_law_in_steps():
    form = SemiParametric.fit([run(2 + 30 / STEPS**0.4)])
    assert form.loss(1e6, [25_600, 128_000], 0) == pytest.approx(
        2 + 30 / np.array([25_600, 128_000]) ** 0.4, rel=0.003
    )


def test_semi_parametric_form_interpolates_log_loss_in_log_size_and_log_noise():
    form = SemiParametric.fit([run(4, 1e6, 1e-4), run(2, 4e6, 1e-4), run(8, 1e6, 1e-2), run(4, 4e6, 1e-2)])
    assert form.loss([2e6, 1e6, 2e6], 5000, [1e-4, 1e-3, 1e-3]) == pytest.approx(
        [8**0.5, 32**0.5, 4], rel=1e-5
    )


def test_semi_parametric_form_pools_inverted_noise_levels_then_takes_the_best_rate():
    runs = [
        run(3.2, ratio=1e-4),
        run(3.0, ratio=1e-3),
        run(3.15, ratio=1e-4, rate=0.02),
        run(3.5, ratio=1e-3, rate=0.02),
    ]
    assert SemiParametric.fit(runs).loss(1e6, 5000, [1e-4, 1e-3]) == pytest.approx(3.1, rel=1e-5)


@pytest.mark.parametrize(("step", "share_kept"), [(3000, 0.02), (12_800, 0.4)])
def test_one_lucky_row_does_not_set_the_end_of_the_curve(step, share_kept):
    loss = np.where(step == STEPS, 2.7, 3.0)
    assert SemiParametric.fit([run(loss)]).loss(1e6, 12_800, 0) == pytest.approx(3, abs=0.3 * share_kept)


@given(st.floats(2, 10), st.floats(0, 8), st.floats(-9, 1), st.floats(0, 2))
def test_loss_never_rises_with_steps_or_falls_with_noise(real_forms, params, steps, ratio, more):
    params, steps, ratio, more = 10.0 ** np.array([params, steps, ratio, more])
    for form in real_forms:
        loss = form.loss(params, steps, ratio)
        assert 0 < form.loss(params, steps * more, ratio) <= loss * (1 + 1e-12)
        assert (
            form.loss(params, steps, 0) * (1 - 1e-12)
            <= loss
            <= form.loss(params, steps, ratio * more) * (1 + 1e-12)
        )
