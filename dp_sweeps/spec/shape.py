"""Model shapes and their parameter counts, without torch: our own sizes, and pretrained weights."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from dp_sweeps.spec import AnyCase, Count, InputError, Positive, Real, Settings, Whole, flag, suggestion

Text = Annotated[str, Field(pattern=r"\S", max_length=1000)]
_BLOCKS = re.compile(r"(?:blocks?|layers?)(?:[ .]?(\d{1,4})(?: ?[-–] ?(\d{1,4}))?)?")
CLASSIFIER = "text classifier"


def _parts(given: Any) -> tuple[str, ...]:
    """The parts to freeze, from a list or from text with commas."""
    if not isinstance(given, list | tuple):
        given = [] if given is None else str(given).split(",")
    parts = [re.sub("^embedding$", "embeddings", str(part).strip().lower()) for part in given]
    for part in parts:
        if part not in ("embeddings", "head") and not _BLOCKS.fullmatch(part):
            raise InputError(
                f"{part!r} is no part of a model. Name embeddings, head, blocks, or some blocks counted "
                "from 0, such as blocks.2 or blocks.0-3."
            )
    return tuple(parts)


class Lora(Settings):
    """A low-rank adapter, in PEFT's terms. The weights under it are frozen."""

    rank: Annotated[Count, Field(le=1024)]
    alpha: Positive | None = None  # An update is scaled by alpha / rank. By default it is twice the rank.
    dropout: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    target_modules: tuple[Text, ...] | Text = "all-linear"
    modules_to_save: tuple[Text, ...] = ()  # trained whole
    use_rslora: bool = False
    use_dora: bool = False

    @model_validator(mode="before")
    @classmethod
    def _pefts_spellings(cls, given: Any) -> Any:
        theirs = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout"}
        if isinstance(given, dict):
            return {theirs.get(key, key): value for key, value in given.items()}
        return {"rank": given} if isinstance(given, int | str) else given

    @model_validator(mode="after")
    def _one_spelling(self) -> Self:
        """Two spellings of one adapter must be one run, or a repeated command would spend its ε again."""
        targets = self.target_modules
        vars(self).update(
            alpha=float(self.alpha or 2 * self.rank),
            target_modules=targets if isinstance(targets, str) else tuple(sorted(set(targets))),
            modules_to_save=tuple(sorted(set(self.modules_to_save))),
        )
        return self

    @property
    def plain(self) -> bool:
        """Whether it is two matrices beside some of a Llama's projections, and nothing more."""
        targets = self.target_modules
        projections = targets == "all-linear" or all(name.endswith("_proj") for name in targets)
        return projections and not (self.dropout or self.modules_to_save or self.use_dora)


class WeightsRef(Settings):
    """A spec's `{pretrained: NAME_OR_FOLDER}`."""

    pretrained: Text
    revision: Text | None = None  # on the hub
    freeze: Annotated[tuple[str, ...], BeforeValidator(_parts)] = ()
    name: Text | None = None  # in curves and plans
    lora: Lora | None = None
    task: Annotated[Literal["classify", "generate"], AnyCase] = "classify"  # on labelled text

    def frozen(self, layers: int) -> tuple[str, ...]:
        """The parts in `freeze`, in the model's order, with each block named on its own."""
        blocks: set[int] = set()
        for match in filter(None, map(_BLOCKS.fullmatch, self.freeze)):
            first = int(match[1] or 0)
            last = int(match[2] or match[1] or layers - 1)
            if not first <= last < layers:
                raise InputError(f"Cannot freeze {match[0]}: {self.pretrained} has blocks 0 to {layers - 1}.")
            blocks.update(range(first, last + 1))
        parts = ["embeddings", *(f"blocks.{index}" for index in sorted(blocks)), "head"]
        return tuple(part for part in parts if part in self.freeze or part.startswith("blocks."))


# A spec's model: the name of a size to train from scratch, or weights to start from.
NameOrWeights = Annotated[
    Annotated[str, Tag("<name>")] | Annotated[WeightsRef, Tag("<start>")],
    Discriminator(lambda given: "<start>" if isinstance(given, dict | WeightsRef) else "<name>"),
]


class WeightsInfo(Settings):
    """What was found in pretrained weights. Two copies of the same weights are equal, wherever they lie."""

    name: str
    address: str  # a name on the hub, or a folder
    revision: str | None  # the hub's commit
    sha256: str  # of the configuration and the weights
    architecture: str  # Hugging Face's class
    params: Count  # frozen ones included
    frozen: tuple[str, ...]
    frozen_params: Whole = 0  # Files of version 1 lack it.
    table_rows: Count  # of the embedding, which may be padded past the tokenizer's vocabulary
    longest: Count | None  # the most positions that it has
    # For the architectures that run on our own transformer.
    feed_width: Count | None = None
    norm_epsilon: Positive | None = None
    tanh_gelu: bool = False
    lora: Lora | None = None
    towers: tuple[str, ...] = ()  # modules for images or sound, on which an adapter would learn only noise
    task: Literal["classify", "generate"] = "classify"
    pad_token: Whole | None = None  # a classifier's
    spread: float | None = Field(default=None, exclude=True)  # a typical matrix's standard deviation

    @property
    def start(self) -> WeightsRef:
        return WeightsRef(
            pretrained=self.address, revision=self.revision, freeze=self.frozen, name=self.name,
            lora=self.lora, task=self.task,
        )  # fmt: skip

    @property
    def public_name(self) -> str:
        """Its name on the hub, or its folder's name. A path may hold a user's or a project's name."""
        return self.address if self.revision else PurePath(self.address).name

    def check_is(self, sha256: str | None) -> None:
        if sha256 != self.sha256:
            raise InputError(f"{self.address} no longer holds the weights that {self.name} stands for.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightsInfo) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple:
        return self.name, self.sha256, self.frozen, self.lora, self.task


def show_frozen(frozen: Sequence[str]) -> list[str]:
    """The frozen parts, with neighbouring blocks joined into ranges such as blocks.0-3."""
    numbers = [int(part.removeprefix("blocks.")) for part in frozen if part.startswith("blocks.")]
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    blocks = [f"blocks.{a}" if a == b else f"blocks.{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return ["embeddings"] * ("embeddings" in frozen) + blocks + ["head"] * ("head" in frozen)


Variant = Annotated[Literal["bert", "rotary", "decoder"], AnyCase]
# Only pretrained weights have these. The last two run as Hugging Face's own code.
PretrainedVariant = Literal["gpt2", "other-masked", "other-causal"]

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
    labels: tuple[str, ...] = ()  # the outputs of a task's own head, such as a classifier's classes
    head: str | None = None  # the name of that head, unless it is the text classifier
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
        if longest:
            longest += self.seq_len - self.positions  # The model is not shown these tokens.
        if longest and seq_len > longest:
            raise InputError(
                f"{self.name} takes sequences of at most {longest:,} tokens, and these have {seq_len:,}. "
                f"Prepare the text with {flag('seq_len', longest)} or less."
            )
        return self.changed(seq_len=seq_len)

    def for_data(self, ends: bool) -> "ModelSpec":
        """This shape for a dataset. `ends` says whether the dataset marks where its records end."""
        return self.changed(ends=ends and self.causal).at_length(self.seq_len)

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
        """The name of its head."""
        if self.labels:
            return self.head or CLASSIFIER
        return f"{'causal' if self.causal else 'masked'} language model"

    @property
    def runs_their_code(self) -> bool:
        """Whether it runs as Hugging Face's own code, and not as our transformer."""
        return self.variant.startswith("other-")

    @property
    def compiles(self) -> bool:
        """Whether it is our transformer, or a Llama whose adapter, if any, is plain and in the blocks."""
        start = self.pretrained
        if not (start and self.runs_their_code):
            return True
        return start.architecture == "LlamaForCausalLM" and (start.lora is None or start.lora.plain)

    @property
    def params(self) -> int:
        if self.pretrained:
            return self.pretrained.params
        d = self.width
        vocab = self.vocab_size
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
        """The adapter's rank, or 0 without an adapter."""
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

    def named_apart(self, others: list[WeightsInfo | None]) -> Self:
        """A default name gains the frozen parts only if it would clash, since it is part of a run's id."""
        own = self.shape.pretrained
        if self.name or not (own and own.frozen):
            return self
        if not any(other and other.name == own.name and other.frozen != own.frozen for other in others):
            return self
        renamed = own.changed(name=f"{own.name} freeze={','.join(show_frozen(own.frozen))}")
        return self.changed(shape=self.shape.changed(pretrained=renamed))


def default_heads(width: int) -> int:
    """As many heads as are about 64 wide, and at least two, provided that each has an even width."""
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
        layers, width = map(int, custom.group(1, 2))
        heads = int(custom[3]) if custom[3] else default_heads(width)
    else:
        raise InputError(
            f"Unknown model {name!r}.{suggestion(name, ladders)} Name one of {', '.join(PAPER_SIZES)}, "
            "DecoderTiny to DecoderMega, or layers x width, such as 2x96. To fine-tune, write "
            "{pretrained: NAME_OR_FOLDER}."
        )
    sizes = {"layers": layers, "heads": heads, "width": width, "vocab_size": vocab_size}
    return ModelSpec.checked({"variant": variant, **sizes, "seq_len": seq_len, "tied": tied}, f"Model {name}")


def training_flops(params: int, tokens: int, frozen_params: int) -> float:
    """The paper's measure of compute, 6 FLOPs for each weight and token, less 2 for each frozen weight."""
    return (6.0 * params - 2.0 * frozen_params) * tokens


class DataForm(Settings):
    """The form of a dataset's examples. Losses that were measured on different forms cannot be compared."""

    kind: str = "text"  # the name of the task
    labels: Whole = 0  # the number of classes
    packed: bool = False

    def __str__(self) -> str:
        wordings = {"text": "plain text", "chat": "chats", "labelled": f"text with {self.labels:,} labels"}
        called = wordings.get(self.kind, f"{self.kind} text")
        return f"packed {called}" if self.packed else called

    @property
    def loss_slack(self) -> float:
        """The nats to add to two losses before their ratio is judged.

        A class or a short reply has few predictions, so its mean loss is noisy and can come near 0. The
        ratio of two such losses would often look like a spike or like divergence.
        """
        return 0.0 if self.kind == "text" else 2.0
