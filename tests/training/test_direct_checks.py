"""The direct checks pass the trainer as it is, and each catches the faults that are planted for it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from dp_sweeps.clipping import summing
from dp_sweeps.models.transformer import Embedding
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.training import direct_checks, noise
from dp_sweeps.training.direct_checks import check_directly
from dp_sweeps.training.steps import scripted
from dp_sweeps.training.trainer import Trainer, made_up_rows
from tests import tiny

BANDED = {"sampling": "cyclic-poisson", "bands": 3, "coefficients": (0.8, 0.5, 0.3)}


def job_of(variant="rotary", rows=1, mechanism=(), **shape):
    settings = {"noise_multiplier": 0.7} | dict(mechanism)
    job = tiny.job(tiny.shape(variant, **{"width": 64} | shape), key=Key(bytes(32)), **settings)
    return replace(job, recipe=job.recipe.model_copy(update={"sequences_per_step": rows}))


precisions = pytest.mark.parametrize("precision", ["float32", "bf16"])


def faults_of(job, **execution):
    return " ".join(check_directly(tiny.trainer(job, **execution), job).faults)


@pytest.mark.parametrize(
    ("job", "precision"),
    [
        (job_of("bert", width=128), "float32"),
        (job_of("decoder", ends=True, rows=3, mechanism=BANDED), "float32"),
        (job_of("decoder", width=4, layers=1, mechanism={"noise_multiplier": 0.01}), "float32"),
        (job_of(mechanism={"sampling": "poisson"}), "bf16"),
        (job_of("bert", rows=2), "bf16"),
        (job_of("decoder", ends=True, rows=3, mechanism=BANDED), "bf16"),
    ],
)
def test_the_trainer_passes_and_is_left_as_it_was(job, precision):
    trainer, twin = (tiny.trainer(job, precision=precision) for _ in range(2))
    jobs = [scripted(job, made_up_rows(5, job.recipe.shape, tiny.SPECIAL), [4]) for _ in range(2)]
    for step in (1, 2):
        for each, own in zip((trainer, twin), jobs, strict=True):
            each.step(own, step)
        if step == 1:
            found = check_directly(trainer, replace(job, key=Key(b"throwaway")))
    assert found.faults == []
    assert found.sensitivity <= 1
    assert (found.noise_scale, found.sensitivity) == pytest.approx((1, 1), abs=0.02)
    assert all(torch.equal(trainer.state[name], twin.state[name]) for name in twin.state)


def two_percent_less(add, total, multiplier, normals, step):
    add(total, 0.98 * multiplier, normals, step)


def none_on_the_last_bias(add, total, multiplier, normals, step):
    add(total[:-23], multiplier, normals, step)


def the_same_at_every_step(add, total, multiplier, normals, step):
    add(total, multiplier, normals, 1)


def one_stream_for_two_threads(add, total, multiplier, normals, step):
    for part in total.chunk(2):
        add(part, multiplier, normals, step)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (two_percent_less, "The noise is 0.9"),
        (none_on_the_last_bias, "The noise on head.vocabulary.bias is 0.000"),
        (the_same_at_every_step, "different steps"),
        (one_stream_for_two_threads, "Different weights"),
    ],
)
@pytest.mark.parametrize("mechanism", [{}, BANDED])
def test_a_fault_in_the_noise_is_caught(monkeypatch, fault, message, mechanism):
    monkeypatch.setattr(noise, "add_noise", lambda *given, add=noise.add_noise: fault(add, *given))
    assert message in faults_of(job_of(mechanism=mechanism))


def test_noise_of_the_right_size_with_other_bands_is_caught(monkeypatch):
    start = noise._History.__init__

    def swapped(history, stated, *rest):
        start(history, replace(stated, coefficients=(0.8, 0.46, 0.3)), *rest)

    monkeypatch.setattr(noise._History, "__init__", swapped)
    assert "different steps" in faults_of(job_of(mechanism=BANDED))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            lambda scale, squares, clip: (1.01 * scale(squares, clip)[0], None),
            "moved the clipped sum by 1.01",
        ),
        (lambda scale, squares, clip: scale(squares[1:], clip), "moved the clipped sum"),
        (lambda scale, squares, clip: (0 * scale(squares, clip)[0], None), "add nothing"),
    ],
    ids=["1% too long", "the embedding left out of the norm", "every example dropped"],
)
def test_a_fault_in_the_clipping_is_caught(monkeypatch, fault, message):
    scale = summing.clipping_scale
    monkeypatch.setattr(summing, "clipping_scale", lambda *given: fault(scale, *given))
    assert message in faults_of(job_of())


@precisions
@pytest.mark.parametrize("sensitivity", [1.02, 1.2])
@pytest.mark.parametrize("smallest_batch", [1, 2], ids=["always", "only beside others"])
def test_a_sensitivity_above_one_is_refused(monkeypatch, precision, sensitivity, smallest_batch):
    def too_long(*given, scale=summing.clipping_scale):
        scale_B, norms_B = scale(*given)
        return scale_B * (sensitivity if len(scale_B) >= smallest_batch else 1), norms_B

    monkeypatch.setattr(summing, "clipping_scale", too_long)
    job = job_of()
    found = check_directly(tiny.trainer(job, precision=precision), job)
    assert found.faults
    assert found.sensitivity > 0.99 * sensitivity  # bf16's margin shortens every gradient a little.


@pytest.mark.parametrize(("precision", "sensitivity"), [("float32", 1.0005), ("bf16", 1.005)])
def test_an_excess_of_the_size_of_rounding_is_refused(monkeypatch, precision, sensitivity):
    def without_margin(squares, clip, scale=summing.clipping_scale):
        return sensitivity * scale([(square, None) for square, _ in squares], clip)[0], None

    monkeypatch.setattr(summing, "clipping_scale", without_margin)
    assert "moved the clipped sum" in faults_of(job_of(), precision=precision)


def test_kernels_that_follow_the_batchs_size_are_caught_on_a_cpu_in_either_precision(monkeypatch):
    def rounding_by_size(self, *given, forward=Embedding.forward):
        x_BSD = forward(self, *given)
        error_SD = torch.randn(x_BSD.shape[1:], generator=torch.Generator().manual_seed(len(x_BSD)))
        return x_BSD * (1 + 0.2 * error_SD)

    monkeypatch.setattr(Embedding, "forward", rounding_by_size)
    assert "moved the clipped sum" in faults_of(job_of(), precision="bf16")
    assert "moved the clipped sum" in faults_of(job_of(), precision="float32")


def test_clipping_each_sequence_of_an_individual_apart_is_caught(monkeypatch):
    add = Trainer._add
    monkeypatch.setattr(Trainer, "_add", lambda self, rows: add(self, rows.flatten(0, 1)[:, None]))
    assert "moved the clipped sum by 2" in faults_of(job_of("decoder", rows=2))


@precisions
def test_an_individual_who_changes_the_gradients_of_others_is_caught(monkeypatch, precision):
    def mixing(self, *given, forward=Embedding.forward):
        x_BSD = forward(self, *given)
        return x_BSD + 3 * (x_BSD - x_BSD.mean(0)).detach()

    monkeypatch.setattr(Embedding, "forward", mixing)
    assert "moved the clipped sum" in faults_of(job_of(), precision=precision)


@pytest.mark.parametrize("count", [1, 2, 16, 1000, 2**19, 10**9])
def test_the_chi_square_test_is_within_its_share_of_false_alarms(count):
    """The exact quantiles at that share lie inside what it accepts, and ten times their spread does not."""
    tail = direct_checks.FALSE_ALARM / 4 / 2
    assert not any(
        direct_checks._is_unlikely(x(tail, count), count, 1) for x in (stats.chi2.ppf, stats.chi2.isf)
    )
    assert direct_checks._is_unlikely(1.01 * count + 70 * math.sqrt(count), count, 1)


def test_at_a_rate_that_can_be_counted_false_alarms_stay_under_their_bound(monkeypatch):
    monkeypatch.setattr(direct_checks, "FALSE_ALARM", 0.2)
    draws, refused = np.random.default_rng(0), 0
    for _ in range(2000):
        noise_TW = draws.standard_normal((4, 256))
        squares = {str(index): (part @ part, 64) for index, part in enumerate(np.split(noise_TW[0], 4))}
        refused += any(direct_checks.noise_faults(noise_TW, squares))
    assert 0 < refused < 0.2 * 2000
