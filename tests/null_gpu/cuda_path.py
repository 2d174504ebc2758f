"""The CUDA path on the null GPU, through `scripts/test-null-gpu`. It shows what runs, and checks no value."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec import RunError
from dp_sweeps.spec.shape import shape_named
from dp_sweeps.training.noise import Normals
from tests.null_gpu import card, roofline

# These sizes give direct and ghost layers. cuDNN's attention is faulty at this length.
ours = partial(shape_named, "2x128", vocab_size=1001, seq_len=64)
llama = partial(
    card.llama, 64, vocab_size=1001, hidden_size=128, intermediate_size=512, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=1,
)  # fmt: skip
BANDED = {"sampling": "cyclic-poisson", "bands": 3, "coefficients": (0.8, 0.5, 0.3)}
# Each group is one process, whose cases share compiled kernels.
masked, causal = pytest.mark.xdist_group("masked"), pytest.mark.xdist_group("causal")


@pytest.fixture
def waits(monkeypatch):
    waited, wait = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waited.append(event) or wait(event))
    return waited


def compiled_graphs():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("shape", "scheme"),
    [
        pytest.param(partial(ours, "bert"), {}, id="bert", marks=masked),
        pytest.param(partial(ours, "rotary"), {}, id="rotary", marks=masked),
        pytest.param(partial(ours, "rotary"), BANDED, id="correlated-noise", marks=masked),
        pytest.param(partial(ours, "decoder"), {}, id="decoder", marks=causal),
        pytest.param(llama, {}, id="llama", marks=causal),
        pytest.param(partial(llama, lora=8), {}, id="llama-lora", marks=causal),
    ],
)
def test_steps_are_replayed_without_waiting_or_compiling_again(shape, scheme, waits):
    sizes, shape = [8, 20, 0, 3], shape()
    trainer = card.trainer(first := card.job(shape, sizes, **scheme), tallies=not scheme, microbatch=8)
    assert (trainer.placement.bf16, trainer.placement.compiled) == (True, True)
    trainer.reset(0)
    trainer.step(first, 1)
    graph, graphs = trainer._graph, compiled_graphs()
    assert graphs > 0
    assert card.counts().nodes > 100

    def run(job, start):
        before = card.counts()
        waits.clear()
        for step in range(start, 5):
            trainer.step(job, step)
        after = card.counts()
        # From its second step on, a run waits for the previous step's noise to be copied, and for no more.
        assert after.syncs - before.syncs == len(waits) == 3
        assert after.replays - before.replays == sum(-(-size // 8) for size in sizes[start - 1 :])
        assert after.launches - before.launches < 150

    run(first, 2)
    # The next run has other settings and, in a reused Ray actor, another thread.
    trainer.reset(1)
    with ThreadPoolExecutor(1) as thread:
        second = card.job(shape, sizes, noise_multiplier=2, clip_norm=0.1, learning_rate=2**-5, **scheme)
        thread.submit(run, second, 1).result()
    assert (trainer._graph, compiled_graphs()) == (graph, graphs)
    assert card.counts().violations == 0


@masked
def test_a_seeded_keys_noise_is_drawn_on_the_device_and_a_secret_keys_in_pinned_memory():
    like, before = torch.zeros(1000, device="cuda"), card.counts()
    seeded, secret = Normals(Key.seeded(0)), Normals(Key(bytes(32)))
    for step in (1, 2):
        seeded.begin(step, like)
        assert seeded._draw is None
        assert seeded.take(step, like).is_cuda
    assert card.counts().syncs == before.syncs
    secret.begin(1, like)
    assert secret._draw.values.is_pinned()
    # The stand-in does carry out small copies.
    assert torch.equal(secret.take(1, like).cpu(), Normals(secret.key).take(1, like.cpu()))


@masked
def test_evaluation_compiles_once_and_attention_is_not_cudnns():
    trainer = card.trainer(job := card.job(ours("rotary"), [8]), microbatch=8)
    trainer.step(job, 1)
    trainer.evaluate(partial(job.tokens, 0), np.arange(8))
    graphs = compiled_graphs()
    with roofline.priced() as kernels:
        trainer.evaluate(partial(job.tokens, 0), np.arange(11))
    assert compiled_graphs() == graphs
    assert "_scaled_dot_product_efficient_attention" in kernels


@masked
def test_no_product_with_the_vocabulary_is_misaligned():
    kernels, _, _ = roofline.estimate(ours("rotary"), "one-pass", batch_size=8)
    products = [name for name in kernels if re.match(r"(b|add)?mm .*\b100\d\b", name)]
    assert len(products) >= 3
    assert not [name for name in products if "misaligned" in name]


@pytest.fixture
def room():
    """Leave the card so many bytes, as if another process held the rest."""
    total = torch.cuda.get_device_properties(0).total_memory
    yield lambda spare: torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + spare) / total
    )
    torch.cuda.set_per_process_memory_fraction(1.0)


@causal
def test_on_a_small_card_the_microbatch_halves_until_it_fits(room):
    trainer = card.trainer(job := card.job(ours("decoder"), [2048]))
    assert trainer.microbatch == 2048
    room(1.3e9)
    before = card.counts()
    trainer.step(job, 1)
    assert trainer.microbatch < 2048
    assert card.counts().replays - before.replays == 2048 // trainer.microbatch
    assert card.counts().violations == 0


@masked
def test_a_card_too_small_for_one_example_is_named(room):
    trainer = card.trainer(job := card.job(shape_named("2x128", "decoder"), [2]), compile=False)
    room(50e6)
    with pytest.raises(RunError, match="even one example at a time"):
        trainer.step(job, 1)
