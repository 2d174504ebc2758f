"""Compilation, bf16 and CUDA graphs, against the float64 loop."""

import shutil
from functools import partial

import pytest
import torch

from dp_sweeps.clipping import per_example
from tests import tiny
from tests.fine_tuning import starts

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
compiler = pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
variants = pytest.mark.parametrize("variant", ["bert", "rotary", "decoder"])


def mixed(outputs, inputs, rows):
    return outputs > inputs


@pytest.mark.parametrize(
    ("device", "variant"),
    [
        pytest.param("cpu", "rotary", marks=[compiler, pytest.mark.long]),
        pytest.param("cuda", "rotary", marks=gpu),
        pytest.param("cuda", "bert", marks=gpu),
        pytest.param("cuda", "decoder", marks=gpu),
    ],
)
def test_the_compiled_engine_is_exact(device, variant, monkeypatch):
    monkeypatch.setattr(per_example, "cheaper_as_ghost", mixed)
    job = tiny.job(tiny.shape(variant, tied=variant != "rotary"))
    trainer = tiny.trainer(job, device=device, compile=True, precision="float32", microbatch=5)
    trainer.model.values.copy_(tiny.model(job.recipe.shape).values)
    assert tiny.error(trainer.gradient(job, 1), tiny.mean_gradient(trainer, job, 1)) < 1e-5
    if not job.recipe.shape.tied:
        check_that_a_nan_adds_zero(trainer, job, trainer.model.embedding.tokens.weight)


def check_that_a_nan_adds_zero(trainer, job, table):
    """Those who are shown token 20 get no finite gradient."""
    batch = tiny.batch_of(job, 1)
    spared = ~(batch.ids_BS == 20).any(1)
    assert 0 < spared.sum() < len(spared)
    wanted = tiny.clipped(tiny.each_gradient(trainer.model, tiny.rows(batch, spared)), 1).sum(0) / len(spared)
    table.data[20] = torch.nan
    assert tiny.error(trainer.gradient(job, 1), wanted) < 1e-5


@pytest.mark.parametrize(("lora", "ghost"), [(None, True), (2, False)])
def test_a_traced_llama_gives_the_eager_gradient(lora, ghost, tmp_path, monkeypatch):
    monkeypatch.setattr(per_example, "cheaper_as_ghost", lambda *_: ghost)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    job = tiny.job(starts.shape_of(starts.saved("llama", tmp_path), lora=lora))
    eager, traced = (tiny.trainer(job, compile=each, microbatch=5) for each in (False, True))
    traced.model.values.copy_(eager.model.values.add_(0.1 * torch.randn_like(eager.model.values)))
    assert traced.placement.compiled
    assert tiny.error(traced.gradient(job, 1), eager.gradient(job, 1)) < 1e-5


def test_traced_in_bf16_with_a_padded_vocabulary_an_example_adds_at_most_one(monkeypatch):
    monkeypatch.setattr(per_example, "cheaper_as_ghost", lambda *_: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    job = tiny.job(tiny.shape("bert", tied=True))
    trainer = tiny.trainer(job, compile=True, precision="bf16", microbatch=5)
    trainer.model.values.copy_(tiny.model(job.recipe.shape).values)
    members = job.sampler.members(1)[:5]

    def total(some):
        trainer.accumulate(some, partial(job.tokens, 1), 7, 1e-4)
        return trainer.total.double().clone()

    def spoil_the_first(layer, inputs, output):
        added = torch.zeros_like(output)
        added[0, 1] = torch.nan
        return output + added

    others = total(members[1:])
    assert 0.9 < (total(members) - others).norm() <= 1
    with trainer.model.embedding.tokens.register_forward_hook(spoil_the_first):
        assert (total(members) - others).norm() < 1e-5


@variants
@pytest.mark.parametrize("engine", ["one-pass", "non-private"])
def test_a_block_is_traced_once_for_any_depth_step_and_clip_norm(variant, engine, monkeypatch):
    traced, real = [], torch.compile

    def counting(function, **options):
        return real(
            function, backend=lambda graph, _: traced.append(function.__qualname__) or graph, **options
        )

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", counting)
    job = tiny.job(tiny.shape(variant, layers=3))
    trainer = tiny.trainer(job, engine=engine, microbatch=5, compile=True, precision="bf16")
    if engine == "one-pass":
        assert tiny.error(trainer.gradient(job, 1), tiny.mean_gradient(trainer, job, 1)) < 0.05
    trainer.step(job, 1)
    assert traced.count("Block.forward") == 1
    traced.clear()
    trainer.reset(1)
    trainer.step(tiny.job(job.recipe.shape, clip_norm=3, noise_multiplier=1, sampling="poisson"), 2)
    assert not traced


@variants
def test_bf16_steps_use_the_current_weights(variant):
    job = tiny.job(tiny.shape(variant))
    trainer = tiny.trainer(job, precision="bf16")
    for step in range(1, 4):
        assert tiny.error(trainer.gradient(job, step), tiny.mean_gradient(trainer, job, step)) < 0.05
        trainer.step(job, step)


@gpu
@variants
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bf16", 0.05)])
def test_replayed_poisson_steps_on_a_gpu(variant, compiled, precision, tolerance):
    shape = tiny.shape(variant, width=32, seq_len=16)
    trainer = tiny.trainer(
        tiny.job(shape), device="cuda", microbatch=4, compile=compiled, precision=precision
    )
    for step, clip_norm in enumerate([1, 0.1, 10], 1):
        job = tiny.job(shape, clip_norm, sampling="poisson")
        assert tiny.error(trainer.gradient(job, step), tiny.mean_gradient(trainer, job, step)) < tolerance
        trainer.step(job, step)


@gpu
@variants
@pytest.mark.parametrize("compiled", [False, True])
def test_no_bf16_contribution_exceeds_one_on_a_gpu(variant, compiled, monkeypatch):
    monkeypatch.setattr(per_example, "cheaper_as_ghost", mixed)
    job = tiny.job(tiny.shape(variant, width=32, seq_len=16), 1e-3, batch_size=1)
    job.tokens(0, slice(10))[:, 1:-1] = 6
    trainer = tiny.trainer(job, device="cuda", precision="bf16", compile=compiled)
    trainer.model.values.copy_(tiny.model(job.recipe.shape).values)
    for step in range(1, 41):
        assert 0.98 < trainer.gradient(job, step).double().norm() <= 1


@gpu
def test_the_noise_on_a_gpu_has_its_size():
    quiet, noisy = (tiny.job(tiny.shape(width=64), noise_multiplier=m) for m in (0, 13))
    trainer = tiny.trainer(quiet, device="cuda", compile=False)
    draws = torch.stack(
        [trainer.gradient(noisy, step).clone() - trainer.gradient(quiet, step) for step in (1, 2)]
    )
    assert draws.std(1).tolist() == pytest.approx([1, 1], rel=0.01)
    assert torch.corrcoef(draws)[0, 1].abs() < 0.013
