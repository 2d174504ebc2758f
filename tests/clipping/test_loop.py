"""`PrivateLoop`, and the loop in the docs."""

import copy
import gc
import io
import random
import re
import weakref
from pathlib import Path
from types import SimpleNamespace

import dp_accounting
import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

from dp_sweeps import Clipper, PrivateLoop
from dp_sweeps.api import InputError
from dp_sweeps.training import loop as private_loop
from dp_sweeps.training import noise
from tests.clipping import reference

BUDGET = {"individuals": 40, "batch_size": 10, "steps": 6, "epsilon": 2, "delta": 1e-5}
IDS = reference.tokens(40)
RANDOM = np.random.default_rng(0)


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
    each = reference.each_gradient(model, reference.language_losses, IDS)
    reference.language_losses(model, IDS[:2]).sum().backward()  # A stale gradient must not get in.
    loop, losses_of = loop_for(model, 0.1, microbatch=3)
    for batch in loop:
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
    for other in (torch.arange(10), [1, 2], next(iter(loop_for(model)[0]))):
        with pytest.raises(InputError, match="just drawn"):
            loop.backward(other, losses_of)
    loop.backward(batch, losses_of)
    with pytest.raises(InputError, match="once"):
        loop.backward(batch, losses_of)
    with pytest.raises(InputError, match="cannot be read"):
        next(batches).zero_()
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


@pytest.mark.parametrize("delta", [0.5, 1 / 40])
def test_a_delta_that_is_not_below_one_over_n_is_refused(delta):
    model = reference.model_of("llama")
    with pytest.raises(InputError, match="not below 1/N"):
        loop_for(model, delta=delta)
    loop_for(model, delta=0.024)


def test_it_refuses_to_release_noise_alone():
    model = reference.model_of("llama")
    loop, losses_of = loop_for(model, batch_size=40)
    with pytest.raises(InputError, match=r"leave `\.grad` alone"):
        loop.backward(next(iter(loop)), lambda part: model.zero_grad() or losses_of(part))


READS = {
    "index": lambda batch: IDS[batch],
    "index in a tuple": lambda batch: IDS[batch, 1:],
    "index of an array": lambda batch: IDS.numpy()[batch],
    "len": len,
    "shape": lambda batch: batch.shape,
    "numel": lambda batch: batch.numel(),
    "loop": lambda batch: [*batch],
    "tolist": lambda batch: batch.tolist(),
    "numpy": lambda batch: batch.numpy(),
    "asarray": np.asarray,
    "data": lambda batch: batch.data,
    "constructor": torch.Tensor,
    "cat": lambda batch: torch.cat([batch, batch]),
    "to": lambda batch: batch.to("cpu"),
    "copy": copy.deepcopy,
    "print": str,
    "format": "{}".format,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_batch_cannot_be_read_before_or_during_its_step_and_then_is_a_tensor(read):
    model, parts = nn.Embedding(40, 1), []
    loop = PrivateLoop(Clipper(model), **BUDGET)
    batch = next(iter(loop))
    with pytest.raises(InputError, match="cannot be read"):
        read(batch)
    with pytest.raises(InputError, match="cannot be read"):
        loop.backward(batch, lambda part: read(batch))
    assert (model.weight.grad, loop.epsilon) == (None, 0)
    loop.backward(batch, lambda part: parts.append(part) or model(part)[:, 0])
    assert type(batch) is torch.Tensor
    assert batch.tolist() == sorted(set(torch.cat(parts).tolist()), key=batch.tolist().index)
    assert batch.dtype == torch.int64


@pytest.mark.parametrize("hiding", [[], [0], [0, 0]], ids=["empty", "one individual", "alike"])
def test_mixing_is_checked_in_the_first_step_that_can_show_it(hiding):
    model = reference.model_of("gpt2")
    loop, _ = loop_for(model)
    loop._sampler = SimpleNamespace(members=lambda step: np.array([1, 2, 3] if step == 3 else hiding, int))

    def losses_of(part):
        tokens_B = (IDS[part] > 0).sum(1)
        return reference.language_losses(model, IDS[part]) / tokens_B.float().mean()

    for _ in range(2):
        loop.backward(next(iter(loop)), losses_of)
    with pytest.raises(ValueError, match="depends on the other examples"):
        loop.backward(next(iter(loop)), losses_of)


@pytest.mark.parametrize("draw", [torch.rand, lambda size: torch.tensor(RANDOM.random(size))])
def test_losses_too_random_to_check_are_computed_for_one_individual_at_a_time(draw):
    model, sizes = reference.model_of("bert"), set()
    loop, _ = loop_for(model, batch_size=20)

    def losses_of(part):
        if torch.is_grad_enabled():
            sizes.add(len(part))
        masked = IDS[part].where(draw(IDS[part].shape) > 0.3, 1)
        return reference.language_losses(model, masked) / len(part)

    loop.backward(next(iter(loop)), losses_of)
    assert sizes == {1}


def test_dropout_does_not_cost_the_microbatch():
    model, sizes = reference.model_of("gpt2").train(), set()
    loop, losses_of = loop_for(model, batch_size=40)
    loop.backward(
        next(iter(loop)), lambda part: sizes.add(torch.is_grad_enabled() and len(part)) or losses_of(part)
    )
    assert sizes == {False, 8}


def own_losses(model):
    return reference.language_losses(model, IDS[:4])


def by_autograd(model, clipper):
    parameters = list(model.parameters())
    for parameter, g in zip(
        parameters, torch.autograd.grad(own_losses(model).sum(), parameters), strict=True
    ):
        parameter.grad = g


OTHER_WAYS = {
    "backward": lambda model, clipper: own_losses(model).sum().backward(),
    "a part of the model": lambda model, clipper: model.model.norm(torch.ones(16)).sum().backward(),
    "a penalty": lambda model, clipper: model.lm_head.weight.square().sum().backward(),
    "after a cast": lambda model, clipper: own_losses(model.double()).sum().backward(),
    "autograd.grad": by_autograd,
    "its Clipper": lambda model, clipper: clipper.backward(own_losses(model)),
    "another Clipper": lambda model, clipper: Clipper(model).backward(own_losses(model)),
}


@pytest.mark.parametrize("other_way", OTHER_WAYS.values(), ids=OTHER_WAYS)
def test_no_other_gradient_gets_in_while_the_clipper_is_attached(other_way):
    model = reference.model_of("llama")
    with Clipper(model) as clipper:
        PrivateLoop(clipper, **BUDGET)
        with pytest.raises(ValueError, match="without privacy"):
            other_way(model, clipper)
        assert all(parameter.grad is None for parameter in model.parameters())
        loop = PrivateLoop(clipper, **BUDGET | {"steps": 1})
        batch = next(iter(loop))
        with pytest.raises(ValueError, match="without privacy"):
            loop.backward(batch, torch.enable_grad()(lambda part: other_way(model, clipper)))
        loop.backward(batch, lambda part: reference.language_losses(model, IDS[part]))
        with pytest.raises(ValueError, match="without privacy"):
            other_way(model, clipper)
    model.zero_grad()
    other_way(model, Clipper(model))
    assert any(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("adapter", [False, True], ids=["whole", "adapter added later"])
def test_hugging_faces_trainer_changes_no_weight_until_the_clipper_is_removed(adapter, tmp_path):
    pytest.importorskip("accelerate")
    model = reference.model_of("llama")
    loop, _ = loop_for(model)
    if adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=2, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
    with pytest.raises(ValueError, match="without privacy"):
        transformers.Trainer(model, settings, train_dataset=rows).train()
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)
    loop.clipper.remove()
    transformers.Trainer(model, settings, train_dataset=rows).train()
    assert not torch.equal(nn.utils.parameters_to_vector(model.parameters()), before)


def test_a_parameter_that_is_unfrozen_later_trains_only_through_the_loop():
    model = reference.model_of("llama")
    late = model.model.norm.weight.requires_grad_(False)
    loop, losses_of = loop_for(model)
    optimizer = torch.optim.SGD([late.requires_grad_()], lr=1)
    late.sum().backward()
    with pytest.raises(ValueError, match="without privacy"):
        optimizer.step()
    loop.backward(next(iter(loop)), losses_of)
    optimizer.step()


def test_a_newer_loop_takes_a_model_over_and_its_clipper_frees_it():
    model = reference.model_of("llama")
    for _ in range(2):
        loop, losses_of = loop_for(model)
        loop.backward(next(iter(loop)), losses_of)
    loop.clipper.remove()
    own_losses(model).sum().backward()
    with pytest.raises(ValueError, match="was removed"):
        loop.backward(next(iter(loop)), losses_of)


def test_a_guarded_model_can_be_saved_copied_and_freed():
    model = nn.Linear(2, 2)
    PrivateLoop(Clipper(model), **BUDGET)
    torch.save(model, io.BytesIO())
    twin = copy.deepcopy(model)
    twin(torch.ones(1, 2)).sum().backward()
    torch.optim.SGD(twin.parameters()).step()
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None
