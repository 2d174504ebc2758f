"""A decoder's vocabulary projection, a slice at a time."""

import pytest
import torch

from dp_sweeps.api import bench
from dp_sweeps.clipping import sliced_logits
from dp_sweeps.clipping.clipper import Clipper
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.tasks.objectives import mean_losses
from tests import tiny

ghosts = pytest.mark.parametrize("ghost", [True, False], ids=["ghost", "direct"])


@pytest.fixture
def sliced(monkeypatch):
    """Slices of two examples."""
    monkeypatch.setitem(sliced_logits.MOST_LOGITS, "cpu", 2 * 4 * 23)


def spread_batch(shape):
    """Tokens and labels from all of the vocabulary, and an example without labels."""
    batch = tiny.batch(shape)
    batch.ids_BS.mul_(5).remainder_(shape.vocab_size)
    batch.labels_BK.copy_(torch.where(batch.labels_BK < 0, NO_LABEL, batch.labels_BK * 5 % shape.vocab_size))
    batch.labels_BK[1] = NO_LABEL
    assert set((batch.labels_BK[batch.labels_BK >= 0] // 8).tolist()) == {0, 1, 2}
    return batch


@ghosts
@pytest.mark.parametrize("tied", [True, False])
def test_slices_change_nothing(sliced, tied, ghost):
    model = tiny.model(tiny.shape("decoder", tied=tied), torch.float64)
    batch = spread_batch(model.shape)
    each = tiny.each_gradient(tiny.model(model.shape, torch.float64), batch)
    total, norms = tiny.clipped_sum(model, batch, ghost=lambda *_: ghost)
    torch.testing.assert_close(norms, each.norm(dim=1), rtol=1e-10, atol=0)
    assert tiny.error(total, tiny.clipped(each, 1).sum(0)) < 1e-10
    assert tiny.error(tiny.clipped_sum(model, batch, engine="non-private")[0], each.sum(0)) < 1e-10
    torch.testing.assert_close(model(batch), mean_losses(tiny.logits(model, batch), batch.labels_BK))


@pytest.mark.parametrize("most", [1, 2**20])
def test_several_rows_are_one_example(monkeypatch, most):
    monkeypatch.setitem(sliced_logits.MOST_LOGITS, "cpu", most)
    model = tiny.model(tiny.shape("decoder"), torch.float64)
    batch = tiny.batch(model.shape, examples=6)
    each = tiny.each_gradient(model, batch).view(3, 2, -1).mean(1)
    Clipper(model).backward(model(batch).view(3, 2).mean(1), rows_per_example=2)
    total = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert tiny.error(total, tiny.clipped(each, 1).sum(0)) < 1e-10


@ghosts
def test_in_bf16_no_sliced_contribution_exceeds_one(sliced, ghost):
    model = tiny.model(tiny.shape("decoder"))
    batch = spread_batch(model.shape)
    for index in (0, 2, 3, 4):
        one = batch._replace(labels_BK=batch.labels_BK.where(torch.arange(5)[:, None] == index, NO_LABEL))
        total, _ = tiny.clipped_sum(model, one, 1e-3, bf16=True, ghost=lambda *_: ghost)
        assert 0.98 < total.norm() <= 1


def test_memory_does_not_follow_the_logits(monkeypatch):
    monkeypatch.setitem(sliced_logits.MOST_LOGITS, "cpu", 2**16)
    sizes = {"seq_len": 66, "vocab_size": 4000, "batch_size": 8, "microbatch": 8}
    (row,) = bench(["1x8"], variant="decoder", engines=["one-pass"], steps=1, device="cpu", **sizes)[
        "results"
    ]
    one_set_of_logits = 4 * 8 * 64 * 4000
    assert row["peak_bytes"] < one_set_of_logits / 3
