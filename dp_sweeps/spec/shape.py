"""Model shapes, and their parameter counts without torch."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import TypeAdapter, model_validator

from dp_sweeps.spec.errors import InputError, suggestion
from dp_sweeps.spec.pretrained import WeightsInfo, WeightsRef
from dp_sweeps.spec.settings import AnyCase, Count, Settings, as_input_error

Variant = Annotated[Literal["bert", "rotary", "decoder"], AnyCase]
# Only pretrained weights have these. The last two run as Hugging Face's own code.
PretrainedVariant = Literal["gpt2", "other-masked", "other-causal"]
_VARIANT: TypeAdapter[str] = TypeAdapter(Variant)

BERT_VOCAB_SIZE = 30522
BERT_SEQ_LEN = 512
# Layers, heads and width, from arXiv 2501.18914.
PAPER_SIZES = {
    "BertTiny": (2, 2, 128),
    "BertMini": (4, 4, 256),
    "BertSmall": (4, 4, 512),
    "BertMedium": (8, 8, 512),
    "BertBase": (12, 12, 768),
    "BertLarge": (24, 16, 1024),
    "BertMega": (24, 24, 1536),
}
DECODER_SIZES = {name.replace("Bert", "Decoder"): size for name, size in PAPER_SIZES.items()}


class ModelSpec(Settings):
    """All that decides which parameters a model has, and where they start.

    The feed-forward layer is 4 × `width` wide, unless `pretrained` says otherwise.
    """

    variant: Variant | PretrainedVariant
    layers: Count
    heads: Count
    width: Count
    vocab_size: Count
    seq_len: Count
    tied: bool = True
    pretrained: WeightsInfo | None = None
    labels: tuple[str, ...] = ()  # a classifier's classes
    # Whether a decoder is shown all of `seq_len` and learns where records end. On version 1 data it is not.
    ends: bool = False

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.variant in get_args(PretrainedVariant) and not self.pretrained:
            raise InputError(f"the variant {self.variant} is only for pretrained weights.")
        if self.width % self.heads and not self.runs_their_code:
            raise InputError(f"{self.heads} heads do not divide a width of {self.width}.")
        if self.rotary and self.width // self.heads % 2:
            raise InputError(f"rotary positions need an even head width, not {self.width // self.heads}.")
        return self

    def at_length(self, seq_len: int) -> "ModelSpec":
        longest = self.pretrained and self.pretrained.longest
        if longest and seq_len > (longest := longest + self.seq_len - self.positions):
            raise InputError(
                f"{self.name} takes sequences of at most {longest:,} tokens, and these have {seq_len:,}. "
                f"Prepare the text with --seq-len {longest} or less."
            )
        return self.model_copy(update={"seq_len": seq_len})

    def for_data(self, ends: bool) -> "ModelSpec":
        """For a dataset that does, or does not, mark where its records end."""
        return self.model_copy(update={"ends": ends and self.causal}).at_length(self.seq_len)

    @property
    def positions(self) -> int:
        """The most tokens that it is shown at once."""
        return self.seq_len - 2 if self.causal and not (self.ends or self.labels) else self.seq_len

    @property
    def rotary(self) -> bool:
        return self.variant in ("rotary", "decoder")

    @property
    def causal(self) -> bool:
        """Whether it predicts each next token, and not masked ones."""
        return self.variant in ("decoder", "gpt2", "other-causal")

    @property
    def task(self) -> str:
        return "text classifier" if self.labels else f"{'causal' if self.causal else 'masked'} language model"

    @property
    def runs_their_code(self) -> bool:
        """Whether it runs as Hugging Face's own code, and not as our transformer."""
        return self.variant.startswith("other-")

    @property
    def compiles(self) -> bool:
        """Whether it is our transformer, or a Llama whose adapter, if any, is plain and in the blocks."""
        if not (self.runs_their_code and (start := self.pretrained)):
            return True
        return start.architecture == "LlamaForCausalLM" and (start.lora is None or start.lora.plain)

    @property
    def params(self) -> int:
        if self.pretrained:
            return self.pretrained.params
        d, vocab = self.width, self.vocab_size
        embeddings = vocab * d + (self.seq_len * d if self.variant == "bert" else 0)
        outer_norm = 2 * d  # after the embeddings in `bert`, after the last block in the others
        block = 12 * d * d + 13 * d
        head = (0 if self.causal else d * d + 3 * d + vocab) + (0 if self.tied else vocab * d)
        return embeddings + outer_norm + self.layers * block + head

    @property
    def trained_params(self) -> int:
        """The parameters that get a gradient, noise and optimizer state."""
        return self.params - (self.pretrained.frozen_params if self.pretrained else 0)

    @property
    def rank(self) -> int:
        """Its adapter's, or 0 if it has none."""
        return self.pretrained.lora.rank if self.pretrained and self.pretrained.lora else 0

    @property
    def name(self) -> str:
        """The name that `shape_named` turns back into these layers, heads and width."""
        if self.pretrained:
            return self.pretrained.name
        for name, size in (DECODER_SIZES if self.causal else PAPER_SIZES).items():
            if size == (self.layers, self.heads, self.width):
                return name
        heads = "" if self.heads == default_heads(self.width) else f"h{self.heads}"
        return f"{self.layers}x{self.width}{heads}"


class ResolvedWeights(WeightsRef):
    """Weights that have been read."""

    shape: ModelSpec


def default_heads(width: int) -> int:
    """Heads about 64 wide, and two at least, where the width divides into even parts."""
    return next((n for n in range(max(2, width // 64), 1, -1) if width % (2 * n) == 0), 1)


def shape_named(
    name: str | WeightsRef,
    variant: str = "bert",
    vocab_size: int = BERT_VOCAB_SIZE,
    seq_len: int = BERT_SEQ_LEN,
    tied: bool = True,
) -> ModelSpec:
    """A size on a ladder (`BertTiny`), or layers x width with optional heads (`2x96`, `2x96h4`).

    A name on the decoders' ladder (`DecoderTiny`) settles the variant too. `ResolvedWeights` settle
    all but the length.
    """
    if isinstance(name, WeightsRef):
        assert isinstance(name, ResolvedWeights)
        return name.shape.at_length(seq_len)
    typed = re.sub(r"[\s_-]", "", name).lower()
    ladders = PAPER_SIZES | DECODER_SIZES
    named = {known.lower(): size for known, size in ladders.items()}
    if size := named.get(typed) or named.get(f"bert{typed}"):
        layers, heads, width = size
        variant = "decoder" if typed.startswith("decoder") else variant
    elif custom := re.fullmatch(r"(\d+)[x×](\d+)(?:h(\d+))?", typed):
        layers, width = int(custom[1]), int(custom[2])
        heads = int(custom[3]) if custom[3] else default_heads(width)
    else:
        raise InputError(
            f"Unknown model {name!r}.{suggestion(name, ladders)} Name one of {', '.join(PAPER_SIZES)}, "
            "DecoderTiny to DecoderMega, or layers x width, such as 2x96. To fine-tune, write "
            "{pretrained: NAME_OR_FOLDER}."
        )
    with as_input_error("variant"):
        variant = _VARIANT.validate_python(variant)
    with as_input_error(f"Model {name}"):
        sizes = {"layers": layers, "heads": heads, "width": width, "vocab_size": vocab_size}
        return ModelSpec.model_validate({"variant": variant, **sizes, "seq_len": seq_len, "tied": tied})


def training_flops(params: int, sequences: int, seq_len: int, steps: int, frozen_params: int = 0) -> float:
    """The paper's measure of compute, 6·M·B·S·T, less 2 FLOPs a token for each frozen weight."""
    return (6.0 * params - 2.0 * frozen_params) * sequences * seq_len * steps
