"""A whole step through the trainer: microbatches, clip norm, divisor, noise and Adam."""

import threading
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import randomgen
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from dp_sweeps.clipping.clipper import Clipper
from dp_sweeps.privacy.randomness import Key, PoissonSampler
from dp_sweeps.spec import RunError
from dp_sweeps.spec.run import Schedule
from dp_sweeps.training import noise as release
from dp_sweeps.training.public_run import next_point
from tests import tiny

SHAPE = tiny.shape("rotary")
WIDE = tiny.shape(width=64)  # 100,000 coordinates, for statistics


@pytest.mark.parametrize("microbatch", [1, 4, 13])
def test_microbatches_give_the_same_sum_with_one_noise_draw(microbatch, monkeypatch):
    draws = []
    monkeypatch.setattr(release, "add_noise", lambda *arguments: draws.append(arguments[-1]))
    job = tiny.job(SHAPE, noise_multiplier=1)
    trainer = tiny.trainer(job, microbatch=microbatch)
    assert tiny.error(trainer.gradient(job, 2), tiny.mean_gradient(trainer, job, 2)) < 1e-5
    assert draws == [2]


@pytest.mark.parametrize("engine", ["one-pass", "opacus"])
@pytest.mark.parametrize("clip_norm", [0.1, 10])
def test_the_clip_norm_scales_gradients_and_not_the_noise(clip_norm, engine):
    shape = WIDE.model_copy(update={"tied": False})
    quiet, noisy = (tiny.job(shape, clip_norm, noise_multiplier=multiplier) for multiplier in (0, 13 * 2**-7))
    trainer = tiny.trainer(quiet, engine=engine)
    gradient = trainer.gradient(quiet, 1).clone()
    assert tiny.error(gradient, tiny.mean_gradient(trainer, quiet, 1)) < 1e-5
    assert (trainer.gradient(noisy, 1) - gradient).std() == pytest.approx(2**-7, rel=0.01)


def test_the_divisor_is_the_expected_batch_size():
    job = tiny.job(SHAPE, sampling="poisson")
    trainer = tiny.trainer(job, microbatch=4)
    sizes = {len(job.sampler.members(step)): step for step in range(1, 20)}
    assert min(sizes) < 13 < max(sizes)
    for step in sizes[min(sizes)], sizes[max(sizes)]:
        assert tiny.error(trainer.gradient(job, step), tiny.mean_gradient(trainer, job, step)) < 1e-5


def test_padding_to_a_fixed_shape_drops_and_adds_no_one(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    job = tiny.job(SHAPE)
    trainer, sizes, add = tiny.trainer(job, microbatch=5, compile=True), [], Clipper.backward
    monkeypatch.setattr(
        Clipper, "backward", lambda *given, **k: sizes.append(len(given[1])) or add(*given, **k)
    )
    assert tiny.error(trainer.gradient(job, 1), tiny.mean_gradient(trainer, job, 1)) < 1e-5
    assert sizes == [5, 5, 5]


def drawn(key, step, size=200_000):
    release.add_noise(total := torch.zeros(size), 3.0, release.Normals(key), step)
    return total.numpy()


def test_noise_is_fresh_for_each_stream_step_and_key(monkeypatch):
    monkeypatch.setattr(release, "_STREAM", 100_000)
    first = drawn(Key(b"a" * 32), 1) / 3
    # The last pair of keys differs only beyond the 32 bits that torch's CPU generator would use.
    others = [drawn(Key(b"a" * 32), 2), drawn(Key(b"b" + b"a" * 31), 1), drawn(Key(b"a" * 31 + b"b"), 1)]
    halves = np.concatenate([first, *others]).reshape(8, -1)
    assert np.abs(np.corrcoef(halves) - np.eye(8)).max() < 0.013  # four standard errors
    assert first.std() == pytest.approx(1, abs=0.01)
    assert (np.abs(first) > 3).mean() == pytest.approx(0.0027, rel=0.15)


def test_a_seeded_keys_noise_is_one_stream_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    wanted = 3.0 * Key.seeded(0).generator("noise", 3).standard_normal(600_000, np.float32)
    assert np.array_equal(drawn(Key.seeded(0), 3, 600_000), wanted)


def test_a_secret_keys_noise_is_drawn_while_the_step_is_computed(monkeypatch):
    computing, drawing = threading.Event(), threading.Event()
    generator, backward = Key.generator, Clipper.backward

    def meet(mine, other):
        mine.set()
        assert other.wait(20)

    monkeypatch.setattr(Key, "generator", lambda *given: meet(drawing, computing) or generator(*given))
    monkeypatch.setattr(
        Clipper, "backward", lambda *given, **k: meet(computing, drawing) or backward(*given, **k)
    )
    job = tiny.job(SHAPE, key=Key(bytes(32)), noise_multiplier=1)
    tiny.trainer(job).gradient(job, 1)


def test_a_draw_that_a_failed_step_left_behind_reaches_no_other_step(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    key, like = Key(bytes(32)), torch.zeros(600_000)
    normals = release.Normals(key)
    normals.begin(1, like)
    second = normals.take(2, like)
    normals.begin(3, like)
    normals.begin(4, like)
    fourth = normals.take(4, like)
    assert np.array_equal(3 * second, drawn(key, 2, len(like)))
    assert np.array_equal(3 * fourth, drawn(key, 4, len(like)))


def test_a_draw_that_fails_on_its_thread_fails_the_step(monkeypatch):
    monkeypatch.setattr(Key, "generator", Mock(side_effect=ImportError))
    job = tiny.job(SHAPE, key=Key(bytes(32)), noise_multiplier=1)
    trainer = tiny.trainer(job)
    before = trainer.model.values.clone()
    with pytest.raises(ImportError):
        trainer.step(job, 1)
    assert torch.equal(trainer.model.values, before)


@pytest.mark.parametrize("bands", [{}, {"bands": 3, "coefficients": (0.8, 0.5, 0.3)}])
def test_empty_batches_and_retries_leave_each_steps_noise_as_it_is(bands, monkeypatch):
    sampling = "cyclic-poisson" if bands else "poisson"
    settings = {"key": Key(bytes(32)), "batch_size": 2, "steps": 20, "sampling": sampling, **bands}
    job, quiet = (tiny.job(SHAPE, noise_multiplier=multiplier, **settings) for multiplier in (1, 0))
    trainer, plain, add = tiny.trainer(job), release.NoisyMean(job.mechanism, job.key), Clipper.backward

    def cramped(engine, losses, rows, **options):
        if len(losses) > 1:
            raise torch.OutOfMemoryError
        return add(engine, losses, rows, **options)

    monkeypatch.setattr(Clipper, "backward", cramped)
    for step in range(1, 21):
        plain.release(wanted := torch.zeros(SHAPE.params), SHAPE.params, step, trainer.workers)
        noise = trainer.gradient(job, step).clone() - trainer.gradient(quiet, step)
        torch.testing.assert_close(noise, wanted, rtol=0, atol=1e-6)
    assert trainer.microbatch == 1
    assert min(len(job.sampler.members(step)) for step in range(1, 21)) == 0


def test_running_out_of_memory_lowers_the_microbatch_and_keeps_the_result(monkeypatch):
    room, add = 4, Clipper.backward

    def cramped(engine, losses, rows, **options):
        result = add(engine, losses, rows, **options)  # the sum is already touched when the error comes
        if len(losses) > room:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(Clipper, "backward", cramped)
    job = tiny.job(SHAPE)
    trainer = tiny.trainer(job, microbatch=job.mechanism.batch_size)  # Short rows then get no larger one.
    assert tiny.error(trainer.gradient(job, 1), tiny.mean_gradient(trainer, job, 1)) < 1e-5
    assert trainer.microbatch == 4
    room = 0
    with pytest.raises(RunError, match="does not fit"):
        trainer.gradient(job, 1)


def test_steps_are_torchs_adam_on_the_papers_schedule():
    job = tiny.job(SHAPE, noise_multiplier=0.1)
    trainer = tiny.trainer(job)
    values = trainer.model.values.clone()
    adam = torch.optim.Adam([values])
    for step, factor in enumerate([0.5, 1, 0.1 ** (1 / 50), 0.1 ** (2 / 50)], 1):
        values.grad = trainer.gradient(job, step).clone()
        adam.param_groups[0]["lr"] = 2**-7 * factor
        adam.step()
        trainer.step(job, step)
        torch.testing.assert_close(trainer.model.values, values, rtol=0, atol=1e-6)
    assert Schedule(warmup_steps=1000, decay_steps=128_000).factor(129_000) == pytest.approx(0.1)


def test_a_point_is_the_mean_loss_for_each_label_since_the_last():
    job = tiny.job(SHAPE, clip_norm=9)
    frozen = replace(job, recipe=job.recipe.model_copy(update={"learning_rate": 0.0}))
    trainer = tiny.trainer(job, tallies=True)
    points = [next_point(trainer, frozen, done, log_every=3) for done in (0, 3)]
    assert [point.step for point in points] == [3, 5]

    batches = [tiny.batch_of(job, step) for step in (4, 5)]
    logits = torch.cat([tiny.logits(trainer.model, batch) for batch in batches])
    labels = torch.cat([batch.labels_BK for batch in batches])
    norms = torch.cat([tiny.each_gradient(trainer.model, batch).norm(dim=1) for batch in batches])
    assert points[1].loss == pytest.approx(
        torch.nn.functional.cross_entropy(logits.mT, labels).item(), rel=1e-5
    )
    assert 0 < points[1].clip_rate == pytest.approx((norms > 9).double().mean().item())
    assert points[1].clip_rate < 1


def test_without_tallies_nothing_but_the_gradient_is_computed_or_summed_across_workers(monkeypatch):
    job = tiny.job(SHAPE)
    trainer, returned, summed, backward = tiny.trainer(job), [], [], Clipper.backward
    monkeypatch.setattr(Clipper, "backward", lambda *given, **k: returned.append(backward(*given, **k)))
    monkeypatch.setattr(trainer.workers, "sum_in_parts", lambda values: summed.append(len(values)) or [])
    assert trainer.step(job, 1) is None
    assert (set(returned), summed) == ({None}, [SHAPE.params])


@pytest.mark.parametrize("purpose", ["noise-0", "sampling"])
def test_a_secret_keys_generator_is_chacha20_under_all_256_bits(purpose):
    key = Key(bytes(32))
    cipher = Cipher(algorithms.ChaCha20(key.bits(purpose, 1, 256).to_bytes(32, "little"), bytes(16)), None)
    assert key.generator(purpose, 1).bytes(256) == cipher.encryptor().update(bytes(256))


def test_a_secret_keys_samples_and_noise_come_from_chacha20_alone(monkeypatch):
    monkeypatch.setattr(randomgen, "ChaCha", lambda chacha=randomgen.ChaCha, **_: chacha(key=0, rounds=20))
    one, other = Key(b"a" * 32), Key(b"b" * 32)
    assert np.array_equal(drawn(one, 1), drawn(other, 2))
    assert np.array_equal(*(PoissonSampler(1000, 0.1, key).members(1) for key in (one, other)))
