"""Probes at other batch sizes, bands and optimizers, drawn from a law of another form than the fitted one."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from dp_sweeps import api
from dp_sweeps.privacy.bands import best_error_factor
from dp_sweeps.spec import InputError
from dp_sweeps.spec.run import OptimizerSpec
from tests.law import known

SIZES, ADAMW = (1e5, 3e5, 1e6), OptimizerSpec(name="adamw")


def true_loss(params, steps, ratio, batch_size, bands, optimizer):
    noise = (ratio * best_error_factor(bands, steps)) ** 2 * params + 0.5 / batch_size
    return (2 + 20 / params**0.25 + 4 / steps**0.3 + 1.5 * noise**0.3) * (0.97 if optimizer == "adamw" else 1)


def true_rate(steps, ratio, bands):
    return 2.0**-7 / (best_error_factor(bands, steps) if ratio else 1)


def drawn(settings):
    steps, tables = np.arange(100, 2001, 100), []
    for (params, ratio, batch_size, bands, optimizer), rate in product(settings, 2.0 ** np.arange(-8, -3)):
        mistuned = 0.02 * np.log(rate / true_rate(steps, ratio, bands)) ** 2
        loss = true_loss(params, steps, ratio, batch_size, bands, optimizer) * np.exp(mistuned)
        run = {"params": params, "noise_batch_ratio": ratio, "batch_size": batch_size, "bands": bands}
        tables.append(
            pd.DataFrame(run | {"optimizer": optimizer, "learning_rate": rate, "step": steps, "loss": loss})
        )
    return pd.concat(tables, ignore_index=True).assign(model="m", seq_len=16)


def law_with(*probes):
    main = [(size, ratio, 64, 1, "adam") for size in SIZES for ratio in (0, 2**-12, 2**-10, 2**-8)]
    return known.law_of(drawn([*main, *probes]), "kriged")


@pytest.fixture(scope="module")
def law():
    return law_with(
        *[(size, ratio, 1024, 1, "adam") for size, ratio in product(SIZES[::2], (0, 2**-11))],
        *[(size, 2**-7, 64, 16, "adam") for size in SIZES[::2]],
        *[(size, 2**-10, 64, 1, "adamw") for size in SIZES[::2]],
    )


@pytest.mark.parametrize(("ratio", "batch_size", "bands"), [(0, 256, 1), (2**-10, 512, 8), (2**-8, 256, 4)])
def test_a_few_probes_give_the_loss_and_rate_of_settings_that_never_ran(law, ratio, batch_size, bands):
    found = api.predict(
        law, params=3e5, steps=1500, noise_batch_ratio=ratio, batch_size=batch_size, bands=bands
    )
    truth = true_loss(3e5, 1500, ratio, batch_size, bands, "adam")
    assert abs(law.loss(3e5, 1500, ratio) / truth - 1) > 0.02
    assert found["loss"] == pytest.approx(truth, rel=0.01)
    assert found["low"] < truth < found["high"]
    assert found["learning_rate"] == pytest.approx(true_rate(1500, ratio, bands), rel=0.25)
    assert found["extrapolated"] == []


def test_it_knows_each_optimizer_only_with_the_bands_that_it_ran_with(law):
    point = 3e5, 1500, 2**-9
    assert law.given(optimizer=ADAMW).loss(*point) == pytest.approx(0.97 * law.loss(*point), rel=0.005)
    with pytest.raises(InputError, match="measured adamw with 1 band"):
        law.given(bands=4, optimizer=ADAMW)
    with pytest.raises(InputError, match="measured adam with 1 to 16 bands"):
        law.given(bands=32)
    assert law.given(4096).extrapolated(*point)["batch_size"]


def test_probes_under_heavy_noise_leave_a_wide_interval_under_none():
    law = law_with(*[(size, 2**-8, 1024, 1, "adam") for size in SIZES]).given(1024)
    low, high = law.interval(3e5, 1500, 0)
    assert low < true_loss(3e5, 1500, 0, 1024, 1, "adam") < high


def test_a_law_of_one_batch_size_says_that_it_cannot_tell():
    point = {"model": "1x24", "steps": 617, "noise_batch_ratio": 0}
    found = api.predict("starter-v1", **point, batch_size=530)
    assert found["extrapolated"] == ["batch_size"]
    assert "measured at batches of 32 alone" in found["warnings"][-1]
    with pytest.raises(InputError, match="measured adam with 1 band"):
        api.predict("starter-v1", **point, bands=16)
