"""The engines on our own transformer, against one float64 backward pass per example, before Adam."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dp_sweeps.clipping import clipper
from dp_sweeps.clipping.per_example import Dense, Outer, Runner, cheaper_as_ghost
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.tasks.objectives import Batch
from tests import tiny

RULES = {
    "ghost": lambda *_: True,
    "direct": lambda *_: False,
    "mixed": lambda outputs, inputs, _: outputs > inputs,
}
rules = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
variants = pytest.mark.parametrize("variant", ["bert", "rotary", "decoder"])


@rules
@variants
@pytest.mark.parametrize("tied", [True, False])
def test_every_parameters_norm_matches(rule, variant, tied, monkeypatch):
    model = tiny.model(tiny.shape(variant, tied=tied))
    batch = tiny.batch(model.shape)
    seen, add_clipped = [], clipper.add_clipped
    monkeypatch.setattr(
        clipper, "add_clipped", lambda each, *rest: seen.append(each) or add_clipped(each, *rest)
    )
    tiny.clipped_sum(model, batch, ghost=rule)
    each = [model.named(gradient) for gradient in tiny.each_gradient(model, batch)]
    for name, got in zip(model.trained, seen[-1].values(), strict=True):
        wanted = torch.stack([gradient[name].norm() for gradient in each])
        torch.testing.assert_close(
            got.squares(Runner())[0].sqrt().double(), wanted, rtol=1e-5, atol=0, msg=name
        )


@given(
    variant=st.sampled_from(["bert", "rotary", "decoder"]),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(2, 40), st.integers(4, 20)),
    tied=st.booleans(),
    rule=st.sampled_from([*RULES.values(), cheaper_as_ghost]),
    examples=st.integers(1, 6),
    clip_norm=st.sampled_from([0.1, 3.0, 100.0]),
)
def test_sums_are_exact_on_generated_shapes(variant, sizes, tied, rule, examples, clip_norm):
    layers, heads, vocab_size, seq_len = sizes
    sizes = {
        "layers": layers,
        "heads": heads,
        "width": 4 * heads,
        "vocab_size": vocab_size,
        "seq_len": seq_len,
    }
    model = tiny.model(tiny.shape(variant, tied=tied, **sizes), torch.float64)
    batch = tiny.batch(model.shape, examples)
    total, norms = tiny.clipped_sum(model, batch, clip_norm, ghost=rule)
    each = tiny.each_gradient(model, batch)
    torch.testing.assert_close(norms, each.norm(dim=1), rtol=1e-10, atol=0)
    assert tiny.error(total, tiny.clipped(each, clip_norm).sum(0)) < 1e-10


@variants
@pytest.mark.parametrize("engine", ["one-pass", "opacus"])
@pytest.mark.parametrize("examples", [1, 4, 12], ids=["one", "four", "as-many-as-positions"])
def test_positions_are_not_shared_between_examples(variant, engine, examples):
    model = tiny.model(tiny.shape(variant, tied=engine == "one-pass"))
    batch = tiny.batch(model.shape, examples)
    total, norms = tiny.clipped_sum(model, batch, engine=engine)
    each = tiny.each_gradient(model, batch)
    torch.testing.assert_close(norms, each.norm(dim=1), rtol=1e-5, atol=0)
    assert tiny.error(total, tiny.clipped(each, 1).sum(0)) < 1e-5


@variants
def test_opacus_takes_tied_weights_in_its_hooks_mode(variant):
    model = tiny.model(tiny.shape(variant))
    batch = tiny.batch(model.shape)
    total, _ = tiny.clipped_sum(model, batch, engine="opacus")
    assert tiny.error(total, tiny.clipped(tiny.each_gradient(model, batch), 1).sum(0)) < 1e-5


@variants
@pytest.mark.parametrize("tied", [True, False])
def test_the_yardstick_computes_the_unclipped_sum(variant, tied):
    model = tiny.model(tiny.shape(variant, tied=tied))
    batch = tiny.batch(model.shape)
    assert (
        tiny.error(
            tiny.clipped_sum(model, batch, engine="non-private")[0], tiny.each_gradient(model, batch).sum(0)
        )
        < 1e-5
    )


@rules
def test_examples_with_no_one_and_seven_labels(rule):
    model = tiny.model(tiny.shape())
    batch = tiny.batch(model.shape, examples=3, slots=7)
    batch.labels_BK[:] = torch.where(torch.arange(7) < torch.tensor([[0], [1], [7]]), 5, NO_LABEL)
    total, norms = tiny.clipped_sum(model, batch, ghost=rule)
    assert total.isfinite().all()
    assert norms[0] == 0
    assert not tiny.clipped_sum(model, tiny.rows(batch, [0]), ghost=rule)[0].any()
    for others in ([0, 1], [0, 2]):
        moved = (total - tiny.clipped_sum(model, tiny.rows(batch, others), ghost=rule)[0]).norm()
        assert 0.9999 < moved <= 1


@rules
@variants
def test_padding_changes_nothing(rule, variant):
    model = tiny.model(tiny.shape(variant, seq_len=32))
    short = tiny.batch(tiny.shape(seq_len=8), examples=1)
    padded = Batch(*(torch.nn.functional.pad(part, (0, 24)) for part in short[:2]), *short[2:])
    (total, norm), (padded_total, padded_norm) = (
        tiny.clipped_sum(model, batch, ghost=rule) for batch in (short, padded)
    )
    torch.testing.assert_close(padded_norm, norm, rtol=1e-5, atol=0)
    assert tiny.error(padded_total, total) < 1e-5


@rules
@variants
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_example_that_is_not_finite_adds_zero(rule, variant, poison):
    model = tiny.model(tiny.shape(variant, tied=False))
    batch = tiny.batch(model.shape)
    model.embedding.tokens.weight.data[20] = poison
    batch.ids_BS[2, 0] = 20
    total, norms = tiny.clipped_sum(model, batch, ghost=rule)
    others = tiny.each_gradient(model, tiny.rows(batch, [0, 1, 3, 4]))
    assert norms.isfinite().tolist() == [True, True, False, True, True]
    assert tiny.error(total, tiny.clipped(others, 1).sum(0)) < 1e-5


@rules
@variants
def test_in_bf16_no_contribution_exceeds_one(rule, variant):
    model = tiny.model(tiny.shape(variant))
    batch = tiny.batch(model.shape, examples=24)
    batch.ids_BS[:4] = 6  # one token throughout: the rows of a layer's gradient then cancel most
    wanted = tiny.clipped(tiny.each_gradient(model, batch), 1e-3)
    for index in range(24):
        total, norms = tiny.clipped_sum(model, tiny.rows(batch, [index]), 1e-3, bf16=True, ghost=rule)
        assert norms > 1
        assert 0.98 < total.norm() <= 1
        assert tiny.error(total, wanted[index]) < 0.1


def test_the_slack_covers_rounding_that_is_aimed_at_it():
    """Two rows cancel but for one last bit, and the scale rounds them apart."""
    a = torch.tensor([[[1.0078125], [1.0]]], dtype=torch.bfloat16)
    g = torch.tensor([[[1.0], [-1.0]]], dtype=torch.bfloat16)
    square, (slack, _) = Outer(g, a).squares(Runner())
    norm, lengths = square.sqrt(), []
    for scale in torch.linspace(1, 2, 200)[:, None]:
        Outer(g, a).add_to(weight := torch.zeros(1, 1), scale, Runner())
        lengths.append(weight[0].abs() / scale)
    assert 1.5 * norm < max(lengths) <= norm + slack.sqrt()


def test_in_float32_the_margin_covers_rows_that_nearly_cancel():
    generator = torch.Generator().manual_seed(0)
    a, g = torch.randn(2, 300, 1, 256, generator=generator)
    a = a + 1e-4 * torch.randn(300, 2, 256, generator=generator)
    g = torch.cat([g, -g], 1)
    square, (scaling, cancelling) = Outer(g, a).squares(Runner())
    computed, true = square.clamp(min=0), (g.double().mT @ a.double()).norm(dim=(1, 2))
    assert (computed.sqrt() < 0.5 * true).any()
    assert ((computed + cancelling).sqrt() + scaling.sqrt() >= true).all()


@pytest.mark.parametrize("rows", [64, 77])
def test_ghost_norms_of_long_examples_are_exact(rows):
    a, g = torch.randn(2, 3, rows, 9, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.testing.assert_close(Outer(g, a).squares(Runner())[0], (g.mT @ a).square().sum((1, 2)))


def test_a_long_gradients_norm_is_not_rounded_down():
    each = torch.rand(1, 2048, 2048, generator=torch.Generator().manual_seed(0))
    assert Dense(each).squares(Runner())[0].item() == pytest.approx(
        each.double().square().sum().item(), rel=1e-6
    )
