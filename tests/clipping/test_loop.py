"""`PrivateLoop`, and the loop in the docs."""

import random
import re
from pathlib import Path
from types import SimpleNamespace

import dp_accounting
import pytest
import torch
from torch import nn

from dp_sweeps import Clipper, PrivateLoop
from dp_sweeps.api import InputError
from dp_sweeps.private import loop as private_loop
from dp_sweeps.training import noise
from tests.clipping import reference

BUDGET = {"individuals": 40, "batch_size": 10, "steps": 6, "epsilon": 2, "delta": 1e-5}
IDS = reference.tokens(40)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr(private_loop, "secrets", SimpleNamespace(token_bytes=random.Random(0).randbytes))


def loop_for(model, clip_norm=1.0, **changes):
    loop = PrivateLoop(Clipper(model, clip_norm), **BUDGET | changes)
    return loop, lambda members: reference.language_losses(model, IDS[members])


def test_the_loop_in_the_docs_learns_and_keeps_its_budget(capsys):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text()
    model, ids = reference.model_of("llama"), reference.tokens(400).repeat(25, 1)
    before = reference.language_losses(model, ids[:400]).mean()
    code = re.findall(r"```python\n(.*?)```", page, re.S)[-1].replace("steps=200", "steps=20")
    exec(code, names := {"model": model, "ids": ids, "mask": (ids > 0).long()})
    assert reference.language_losses(model, ids[:400]).mean() < before
    assert 3.99 < names["loop"].epsilon <= 4
    assert str(names["loop"].epsilon) in capsys.readouterr().out


def test_attention_never_goes_to_cudnn():
    loop, losses_of = loop_for(reference.model_of("gpt2"))
    allowed, cudnn_allowed = set(), torch.backends.cuda.cudnn_sdp_enabled
    loop.backward(next(iter(loop)), lambda members: allowed.add(cudnn_allowed()) or losses_of(members))
    assert allowed == {False}
    assert cudnn_allowed()


@pytest.mark.parametrize("family", ["gpt2", "deberta-v2"])
def test_a_step_is_the_clipped_sum_and_one_noise_draw_over_the_expected_size(family, monkeypatch):
    model, draws, sizes = reference.model_of(family), [], set()
    monkeypatch.setattr(
        noise, "add_noise", lambda total, multiplier, normals, step: draws.append((multiplier, step))
    )
    loop, losses_of = loop_for(model, 0.1, microbatch=3)
    each = reference.each_gradient(model, reference.language_losses, IDS)
    for batch in loop:
        reference.language_losses(model, IDS[:2]).sum().backward()  # A stale gradient must not get in.
        loop.backward(batch, losses_of)
        wanted = reference.clipped_sum({name: part[batch] for name, part in each.items()}, 0.1)
        reference.assert_close(reference.gradients_of(model), {n: part / 10 for n, part in wanted.items()})
        sizes.add(len(batch))
    assert len(sizes) > 1
    assert draws == [(loop.mechanism.noise_multiplier, step) for step in range(1, 7)]


def test_an_empty_batch_is_a_step_and_no_two_steps_or_loops_share_noise():
    model, released = nn.Linear(300, 300).bfloat16(), []
    for _ in range(2):
        loop = PrivateLoop(Clipper(model), **BUDGET | {"batch_size": 1, "steps": 40})
        for batch in loop:
            loop.backward(batch, lambda part: model(torch.ones(len(part), 300).bfloat16()).sum(1))
            released += [] if len(batch) else [model.weight.grad.flatten()]
    assert released[0].dtype == torch.bfloat16
    released = torch.stack(released).float()
    assert released.std(1).tolist() == pytest.approx(
        [loop.mechanism.noise_multiplier] * len(released), rel=0.02
    )
    assert (torch.corrcoef(released) - torch.eye(len(released))).abs().max() < 0.025


def test_epsilon_is_dp_accountings_for_the_steps_taken():
    loop, losses_of = loop_for(reference.model_of("llama"))
    assert (loop.epsilon, len(loop)) == (0, 6)
    for batch in loop:
        loop.backward(batch, losses_of)
        if loop.steps_taken == 3:
            break
    step = dp_accounting.PoissonSampledDpEvent(
        0.25, dp_accounting.GaussianDpEvent(loop.mechanism.noise_multiplier)
    )
    theirs = dp_accounting.pld.PLDAccountant().compose(step, 3).get_epsilon(1e-5)
    assert loop.epsilon == pytest.approx(theirs, rel=2e-3)
    for batch in loop:
        loop.backward(batch, losses_of)
    with pytest.warns(UserWarning, match="taken all its steps"):
        assert list(loop) == []
    assert (loop.steps_taken, len(loop)) == (6, 0)
    assert 1.99 < loop.epsilon <= 2


def test_it_refuses_batches_that_it_did_not_draw():
    model = reference.model_of("llama")
    loop, losses_of = loop_for(model, batch_size=30)
    batch = next(batches := iter(loop))
    for other in (torch.arange(10), batch[:3], batch.clone(), batch.tolist()):
        with pytest.raises(InputError, match="just drawn"):
            loop.backward(other, losses_of)
    loop.backward(batch, losses_of)
    with pytest.raises(InputError, match="once"):
        loop.backward(batch, losses_of)
    with pytest.raises(InputError, match="unchanged"):
        loop.backward(next(batches).zero_(), losses_of)
    with pytest.raises(InputError, match="skipped"):
        next(batches)


def test_it_refuses_ddp_and_other_processes(tmp_path, monkeypatch):
    model = reference.model_of("llama")
    loop, losses_of = loop_for(model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'meeting'}", rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match=r"DistributedDataParallel\) combines gradients"):
            loop_for(nn.parallel.DistributedDataParallel(model))
    finally:
        torch.distributed.destroy_process_group()
    two = SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2)
    monkeypatch.setattr(noise, "dist", two)
    with pytest.raises(InputError, match="one device"):
        loop.backward(next(iter(loop)), losses_of)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda losses, part: losses / (IDS[part] > 0).sum(), "depends on the other examples"),
        (lambda losses, part: losses / len(part), "depends on the other examples"),
        (lambda losses, part: losses / (IDS[part] > 0).sum(1).max(), "depends on the other examples"),
        (lambda losses, part: losses.mean(), "one loss for each individual"),
    ],
)
def test_a_loss_that_depends_on_the_batch_is_refused_and_leaves_no_gradient(spoil, cause):
    model = reference.model_of("gpt2").train()
    loop, losses_of = loop_for(model, batch_size=40, microbatch=3)
    with pytest.raises(ValueError, match=cause):
        loop.backward(next(iter(loop)), lambda part: spoil(losses_of(part), part))
    assert all(parameter.grad is None for parameter in model.parameters())
    assert loop.epsilon == 0


@pytest.mark.parametrize("bf16", [False, True])
def test_random_masks_and_padding_to_the_longest_are_no_mixing(bf16):
    model = reference.model_of("bert").train()

    def losses_of(part):
        ids = IDS[part][:, : (IDS[part] > 0).sum(1).max()]
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return reference.language_losses(
                model, ids.where((torch.rand(ids.shape) > 0.3 * (not bf16)) | (ids == 0), 1)
            )

    loop = PrivateLoop(Clipper(model), **BUDGET | {"steps": 2, "batch_size": 20, "microbatch": 3})
    for batch in loop:
        loop.backward(batch, losses_of)
    assert loop.steps_taken == 2


def test_it_warns_of_a_large_delta_and_refuses_to_release_noise_alone():
    model = reference.model_of("llama")
    with pytest.warns(UserWarning, match="not below 1/N"):
        loop, losses_of = loop_for(model, delta=0.1, batch_size=40)
    with pytest.raises(InputError, match=r"leave `\.grad` alone"):
        loop.backward(next(iter(loop)), lambda part: model.zero_grad() or losses_of(part))
