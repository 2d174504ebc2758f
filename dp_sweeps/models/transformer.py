"""Our own transformer, masked or causal: from scratch, or with the weights of a BERT or a GPT-2.

No layer mixes examples or drops out. A checkpoint lists the parameters in the order in which they are made
here, so that order must not change. In tensor names: B examples, S tokens, K predicted positions, D width,
H heads, E head width, V vocabulary.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dp_sweeps.clipping.per_example import Jit, at_least_fp32
from dp_sweeps.data.split import Special
from dp_sweeps.models import FlatModel
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.objectives import Batch, at_positions

TOKENS = "embedding.tokens.weight"
NORM_EPSILON = 1e-5
ROTARY_BASE = 10_000.0


class Transformer(FlatModel):
    rope_2SE: Tensor | None

    def __init__(
        self, shape: ModelSpec, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(shape)
        self.embedding = Embedding(shape)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = Head(shape, self.embedding.tokens)
        self.register_buffer("rope_2SE", rope_table(shape) if shape.rotary else None, persistent=False)
        if start := shape.pretrained:
            from dp_sweeps.models.hugging_face import paired_weights
            from dp_sweeps.models.pretrained import reload

            frozen = tuple(f"{part.replace('embeddings', 'embedding')}." for part in start.frozen)
            for name, parameter in self.named_parameters():
                parameter.requires_grad_(not name.startswith(frozen))
            for ours, theirs in paired_weights(dict(self.named_parameters()), reload(shape)):
                ours.copy_(theirs)
        self.flatten(device, dtype)

    def forward(self, batch: Batch) -> Tensor:
        x_BKD = self.jit(Head.features)(self.head, self.encode(batch), batch.where_BK)
        return self.losses(x_BKD, self.head.vocabulary, batch.labels_BK)

    def encode(self, batch: Batch) -> Tensor:
        x_BSD = self.embedding(batch.ids_BS, self.jit)
        rope_2SE = None if self.rope_2SE is None else self.rope_2SE[:, : x_BSD.shape[1]]
        for block in self.blocks:
            x_BSD = self.jit(Block.forward)(block, x_BSD, batch.attend_BS, rope_2SE)
        return x_BSD

    def initialise(self, seed: int) -> Self:
        """Draw the weights in place, on the CPU, so that every worker and device starts alike."""
        if self.shape.pretrained:
            return super().initialise(seed)
        generator = torch.Generator().manual_seed(seed)
        weights = self.named(self.values.zero_())
        for name, weight in weights.items():
            if weight.dim() == 2:
                deviation = weight.shape[1] ** -0.5 if self.shape.rotary else 0.02
                weight.copy_(torch.randn(weight.shape, generator=generator) * deviation)
            elif name.endswith("weight"):
                weight.fill_(1)
            elif name.endswith("qkv.bias") and self.shape.variant == "rotary":
                weight.copy_(_neighbourly_bias(self.shape))
        if self.shape.variant == "decoder":
            # With gains of 1, a tied table starts out predicting each token to repeat, more surely the wider
            # the model is. Alternating signs cancel that.
            weights["head.final_norm.weight"][1::2] = -1
        return self

    def hugging_face(self, special: Special) -> Any:
        from dp_sweeps.models.hugging_face import to_hugging_face

        return to_hugging_face(self.shape, dict(self.named_parameters()), special)


def _neighbourly_bias(shape: ModelSpec) -> Tensor:
    """Query and key biases under which head h starts out attending to the token 1, 1, 2, 2, … places away.

    A masked position knows nothing but its neighbours. With uniform attention at the start, small models
    take an erratic number of steps to find them, and stay at the unigram loss until then.
    """
    heads = torch.arange(shape.heads)
    offsets_H = (heads // 2 + 1) * (1 - heads % 2 * 2)
    frequencies = rotary_frequencies(shape)
    angles = offsets_H[:, None] * frequencies
    length_E = 4.0 * (frequencies > 0.05).repeat(2)  # The slower pairs cannot tell neighbours apart.
    query_HE = torch.cat([angles.cos(), angles.sin()], 1) * length_E
    key_HE = torch.cat([torch.ones_like(angles), torch.zeros_like(angles)], 1) * length_E
    return torch.stack([query_HE, key_HE, torch.zeros_like(key_HE)]).flatten()


class Embedding(nn.Module):
    """Of pretrained tables of types and positions, it holds the rows that the data reaches."""

    def __init__(self, shape: ModelSpec) -> None:
        super().__init__()
        start = shape.pretrained
        bert = shape.variant == "bert"
        self.tokens = nn.Embedding(start.table_rows if start else shape.vocab_size, shape.width)
        self.types = nn.Embedding(1, shape.width) if bert and start else None
        self.positions = None if shape.rotary else nn.Embedding(shape.positions, shape.width)
        self.norm = _norm(shape) if bert else nn.Identity()

    def forward(self, ids_BS: Tensor, jit: Jit) -> Tensor:
        x_BSD = self.tokens(ids_BS)
        if self.positions is None:
            return x_BSD * x_BSD.shape[-1] ** 0.5
        if self.types is not None:
            x_BSD = x_BSD + self.types(torch.zeros_like(ids_BS[:, :1]))
        places_BS = torch.arange(ids_BS.shape[1], device=ids_BS.device).repeat(len(ids_BS), 1)
        return jit(Embedding._placed)(self, x_BSD, self.positions(places_BS))

    def _placed(self, x_BSD: Tensor, positions_BSD: Tensor) -> Tensor:
        return self.norm(x_BSD + positions_BSD)


class Block(nn.Module):
    def __init__(self, shape: ModelSpec) -> None:
        super().__init__()
        width = shape.width
        feed = (shape.pretrained and shape.pretrained.feed_width) or 4 * shape.width
        self.heads = shape.heads
        self.causal = shape.causal
        self.pre_norm = shape.variant != "bert"
        self.attention_norm = _norm(shape)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feed_norm = _norm(shape)
        self.up = nn.Linear(width, feed)
        self.gelu = _gelu(shape)
        self.down = nn.Linear(feed, width)

    def forward(self, x_BSD: Tensor, attend_BS: Tensor, rope_2SE: Tensor | None) -> Tensor:
        if self.pre_norm:
            x_BSD = x_BSD + self._attention(self.attention_norm(x_BSD), attend_BS, rope_2SE)
            return x_BSD + self.down(self.gelu(self.up(self.feed_norm(x_BSD))))
        x_BSD = self.attention_norm(x_BSD + self._attention(x_BSD, attend_BS, rope_2SE))
        return self.feed_norm(x_BSD + self.down(self.gelu(self.up(x_BSD))))

    def _attention(self, x_BSD: Tensor, attend_BS: Tensor, rope_2SE: Tensor | None) -> Tensor:
        parts = self.qkv(x_BSD).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q_BHSE, k_BHSE, v_BHSE = (part.transpose(1, 2) for part in parts)
        if rope_2SE is not None:
            q_BHSE, k_BHSE = _rotated(q_BHSE, rope_2SE), _rotated(k_BHSE, rope_2SE)
        # Padding comes last, so no causal position that counts can see it.
        mask = None if self.causal else attend_BS[:, None, None, :]
        mixed_BHSE = F.scaled_dot_product_attention(q_BHSE, k_BHSE, v_BHSE, mask, is_causal=self.causal)
        return self.attention_out(mixed_BHSE.transpose(1, 2).flatten(2))


class Head(nn.Module):
    def __init__(self, shape: ModelSpec, tokens: nn.Embedding) -> None:
        super().__init__()
        self.final_norm = nn.Identity() if shape.variant == "bert" else _norm(shape)
        self.dense = None if shape.causal else nn.Linear(shape.width, shape.width)
        self.gelu = _gelu(shape)
        self.norm = nn.Identity() if shape.causal else _norm(shape)
        # The vocabulary's bias comes last: its odd length would misalign every matrix after it.
        self.vocabulary = nn.Linear(shape.width, tokens.num_embeddings, bias=not shape.causal)
        if shape.tied:
            self.vocabulary.weight = tokens.weight

    def features(self, x_BSD: Tensor, where_BK: Tensor) -> Tensor:
        """The vocabulary projection's input. Only the predicted positions go through it."""
        x_BKD = self.final_norm(at_positions(x_BSD, where_BK))
        return x_BKD if self.dense is None else self.norm(at_least_fp32(self.gelu(self.dense(x_BKD))))


def rotary_frequencies(shape: ModelSpec) -> Tensor:
    """Radians per position for each pair (i, i + E/2) of a head's coordinates."""
    head_width = shape.width // shape.heads
    return ROTARY_BASE ** -(torch.arange(0, head_width, 2, dtype=torch.float64) / head_width)


def rope_table(shape: ModelSpec) -> Tensor:
    """Each position's cosines, and its sines signed for swapped halves."""
    angles = torch.arange(shape.seq_len)[:, None] * rotary_frequencies(shape)
    return torch.stack([angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)])


def _rotated(x_BHSE: Tensor, rope_2SE: Tensor) -> Tensor:
    swapped_BHSE = x_BHSE.roll(x_BHSE.shape[-1] // 2, -1)
    return torch.addcmul(x_BHSE * rope_2SE[0], swapped_BHSE, rope_2SE[1]).to(x_BHSE.dtype)


def _norm(shape: ModelSpec) -> nn.Module:
    return nn.LayerNorm(shape.width, (shape.pretrained and shape.pretrained.norm_epsilon) or NORM_EPSILON)


def _gelu(shape: ModelSpec) -> nn.Module:
    return nn.GELU("tanh" if shape.pretrained and shape.pretrained.tanh_gelu else "none")
