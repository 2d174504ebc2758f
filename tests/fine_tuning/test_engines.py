"""Pretrained models on each engine, against Hugging Face's own code and one backward pass per example."""

import re
from functools import cache

import pytest
import torch

from dp_sweeps.clipping import rules
from dp_sweeps.spec import InputError
from dp_sweeps.tasks.objectives import Batch
from dp_sweeps.training.engines import model_of
from tests import tiny
from tests.fine_tuning import starts

OURS = ["bert", "untied-bert", "gpt2", "untied-gpt2"]
OTHERS = ["relu-bert", "scaled-gpt2", "distilbert", "roberta", "llama", "gpt-neox", "mixtral", "mpnet"]
EMBEDDINGS = r"embeddings\.|wte|wpe|embed_tokens|embed_in"
BLOCK = r"\.(?:layers?|h)\.{}\."
# Each way to freeze, and the names of Hugging Face's parameters that it must leave trained.
FREEZES = {
    "embeddings, blocks.0": lambda name: not re.search(f"{EMBEDDINGS}|{BLOCK.format(0)}", name),
    "blocks.1, head": lambda name: re.search(f"{EMBEDDINGS}|{BLOCK.format(0)}", name),
    "embeddings, blocks": lambda name: not re.search(f"{EMBEDDINGS}|{BLOCK.format('[01]')}", name),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda kind: starts.saved(kind, tmp_path_factory.mktemp(kind)))


def batch_for(shape, examples=5):
    return tiny.batch(shape.model_copy(update={"seq_len": shape.seq_len - 2 * shape.causal}), examples)


def check_exact(address, trained=lambda name: True, examples=5, ghost=None, engine="one-pass", **start):
    """The norms, and the clipped sum for each of Hugging Face's parameters, as the export would apply it."""
    shape = starts.shape_of(address, **start)
    batch, before = batch_for(shape, examples), starts.theirs(address, shape.causal)
    each = list(starts.each_gradient(before, batch, trained))
    norms = torch.stack([starts.norm(gradient) for gradient in each])
    model = model_of(shape)
    options = {"ghost": lambda *_: ghost} if ghost is not None else {}
    total, got = tiny.clipped_sum(model, batch, 0.1, engine, **options)
    torch.testing.assert_close(got, norms, rtol=1e-5, atol=0)
    model.values += 1000 * total.float()
    for name, after in model.hugging_face(tiny.SPECIAL).named_parameters():
        moved = (after - before.get_parameter(name)).detach() / 1000
        if trained(name):
            wanted = sum(gradient[name] / max(norm, 0.1) for gradient, norm in zip(each, norms, strict=True))
            assert (moved - wanted).norm() <= 1e-5 * wanted.norm() + 1e-6, name
        else:
            assert not moved.any(), name
    return shape


@pytest.mark.parametrize("kind", OURS)
def test_our_transformer_gives_hugging_faces_logits(folder, kind):
    shape = starts.shape_of(folder(kind))
    model, (ids, attend, _, _) = model_of(shape), batch_for(shape)
    everywhere = torch.arange(ids.shape[1]).expand_as(ids)
    ours = tiny.logits(model, Batch(ids, attend, everywhere, ids))
    theirs = starts.theirs(folder(kind), shape.causal, torch.float32)
    torch.testing.assert_close(
        ours[attend], theirs(ids, attention_mask=attend).logits[attend], rtol=0, atol=2e-5
    )
    assert shape.params == theirs.num_parameters()


@pytest.mark.parametrize("ghost", [True, False], ids=["ghost", "direct"])
@pytest.mark.parametrize("kind", OURS)
def test_one_pass_clipping_is_exact(folder, kind, ghost):
    assert not check_exact(folder(kind), ghost=ghost).runs_their_code


@pytest.mark.parametrize("kind", OTHERS)
def test_clipping_their_code_is_exact(folder, kind):
    assert check_exact(folder(kind)).runs_their_code


@pytest.mark.parametrize("examples", [1, 12], ids=["one", "as-many-as-positions"])
def test_in_their_code_positions_are_not_shared(folder, examples):
    check_exact(folder("distilbert"), examples=examples)


@pytest.mark.parametrize("freeze", FREEZES)
@pytest.mark.parametrize("kind", [*OURS[:3], "roberta", "llama"])
def test_frozen_layers_are_out_of_the_norm_and_the_sum(folder, kind, freeze):
    check_exact(folder(kind), FREEZES[freeze], freeze=freeze, ghost=None if kind != "gpt2" else False)


@pytest.mark.parametrize(("kind", "precision"), [("bert", "float32"), ("gpt2", "bf16"), ("llama", "bf16")])
def test_noisy_steps_leave_frozen_layers_as_they_were(folder, kind, precision):
    freeze = "embeddings, blocks.0"
    job = tiny.job(shape := starts.shape_of(folder(kind), freeze=freeze), noise_multiplier=1)
    trainer, members = tiny.trainer(job, precision=precision, microbatch=5), job.sampler.members(1)
    first = trainer.evaluate(lambda members: job.tokens(0, members), members)
    plain = tiny.trainer(tiny.job(starts.shape_of(folder(kind))))
    assert first == pytest.approx(plain.evaluate(lambda m: job.tokens(0, m), members), rel=0.01)
    for step in (1, 2):
        trainer.step(job, step)
    before = starts.theirs(folder(kind), shape.causal, torch.float32)
    for name, after in trainer.model.hugging_face(tiny.SPECIAL).named_parameters():
        assert torch.equal(after, before.get_parameter(name)) == (not FREEZES[freeze](name)), name
    trainer.reset(1)
    assert trainer.evaluate(lambda members: job.tokens(0, members), members) == first


def test_in_their_code_microbatches_and_blank_examples_change_nothing(folder):
    job = tiny.job(starts.shape_of(folder("distilbert")))
    job.tokens(0, slice(None))[job.sampler.members(1)[0]] = [2, 3] + [0] * 10
    whole, parts = (tiny.trainer(job, microbatch=size).gradient(job, 1).double() for size in (13, 4))
    assert tiny.error(parts, whole) < 1e-5


@pytest.mark.parametrize("kind", ["distilbert", "llama", "gpt-neox"])
def test_opacus_is_exact_in_both_modes(folder, kind):
    assert check_exact(folder(kind), engine="opacus").tied == (kind != "gpt-neox")


@pytest.mark.parametrize("kind", ["gpt-neox", "mixtral"])
def test_an_example_that_is_not_finite_adds_zero_to_a_step(folder, kind):
    """Mixtral's experts take the fallback, where only microbatches of one keep a NaN from the others."""
    job = tiny.job(starts.shape_of(folder(kind)))
    tokens, trainer, member = job.tokens(0, slice(None)), tiny.trainer(job), job.sampler.members(1)[0]
    tokens[tokens == 20], tokens[member] = 21, [2, 3] + [0] * 10
    others = trainer.gradient(job, 1).double()
    trainer.model.model.get_input_embeddings().weight.data[20], tokens[member, 1:4] = torch.nan, [20, 7, 3]
    assert tiny.error(trainer.gradient(job, 1), others) < 1e-5
    assert trainer.microbatch == (1 if kind == "mixtral" else 13)


def test_what_opacus_gets_wrong_is_refused(folder):
    """MPNet's examples share one table of relative positions."""
    with pytest.raises(InputError, match="opacus engine cannot clip"):
        check_exact(folder("mpnet"), engine="opacus")


def test_the_check_catches_a_rule_that_gives_the_right_size_and_the_wrong_value(folder, monkeypatch):
    real = rules._norm_gain
    monkeypatch.setattr(rules, "_norm_gain", lambda *given: rules.Dense(real(*given).each_B.flip(1)))
    with pytest.raises(InputError, match=r"LayerNorm\.weight is not what autograd gives"):
        starts.shape_of(folder("distilbert"))


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match="see the tokens after it"):
        starts.shape_of(starts.saved("llama", tmp_path, is_causal=False))
