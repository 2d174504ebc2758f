"""What a prepared dataset says about itself, and the layout of its folder."""

from pathlib import Path

import numpy as np

from dp_sweeps.spec.declarations import Declarations
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.settings import Count, Settings, Whole, as_input_error
from dp_sweeps.spec.shape import DataForm, Kind, ModelSpec
from dp_sweeps.store.files import Format, Location

DATASET = Format("dataset", 3)
MANIFEST_FILE = "manifest.json"
LEDGER_FILE = "ledger-address.json"  # of a sensitive dataset, once it has been used
SKETCH_FILE = "sketch.json"  # No hash covers it, since it depends on the machine and can be made again.
TOKENIZER_FOLDER = "tokenizer"
TOKENIZER_FILES = ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")
TRAINED_PREFIX = "wordpiece-"  # of the name of a tokenizer that `prepare` trained
UNFINISHED = "unfinished"  # a key of what stands in for the manifest on S3 while files are uploaded
SHARD_FILE = "tokens-{:05d}.bin"  # token ids without [CLS], [SEP] or padding, in the input's order
INDEX_FILE = "{}-index.bin"  # an INDEX_ROW for each piece of a record in a split, ordered by individual
PACKS_FILE = "{}-packs.bin"  # if packed: each sequence's first row of the index, then the number of rows
FIRSTS_FILE = "{}-firsts.bin"  # each individual's first sequence, then the number of sequences
INDEX_ROW_V1 = np.dtype([("start", "<i8"), ("length", "<i4"), ("individual", "<u4")])
INDEX_ROW = np.dtype([*INDEX_ROW_V1.descr, ("label", "<u4"), ("ends", "?")])  # `ends` a record, or was cut
FIRSTS_ROW = np.dtype("<i8")


class Special(Settings):
    """The ids of the tokens that are not text. `cls` starts a sequence, and `sep` ends it.

    A decoder's tokenizer has no `mask`, and may use one token for the other three.
    """

    pad: Whole
    cls: Whole
    sep: Whole
    mask: Whole | None
    all: tuple[Whole, ...]  # these four, the unknown token, and any others


class Framing(Settings):
    """The ids around a record's own. They follow from the tokenizer, the options and the file's form."""

    start: tuple[Whole, ...]  # before a plain text or a plain prompt
    end: tuple[Whole, ...]  # any of these ends a record or a reply; the first is the usual one
    templated: bool = False  # whether prompts go through the chat template
    label_prompts: tuple[tuple[Whole, ...], ...] = ()  # for each label, the ids between `start` and the text
    added_before: tuple[Whole, ...] = ()  # what `tokenizer(text)` adds, and so what a classifier is shown
    added_after: tuple[Whole, ...] = ()


class SplitSize(Settings):
    sequences: Count
    individuals: Count


class Manifest(Settings):
    """Of a sensitive dataset's hashes and counts, only `train.individuals` may be logged or published."""

    name: str  # with `text_hash`, what the ledger knows it by
    public: bool
    fingerprint: str  # of all that training reads: tokenizer, length, tokens and their owners
    text_hash: str  # of the raw text alone, whatever its order, tokenizer, length or unit
    unit: str  # what one individual is: "column:NAME", "record", or "record:" and paragraph, file or chat
    tokenizer: str
    tokenizer_fingerprint: str
    vocab_size: Count
    special: Special
    seq_len: Count
    unigram_loss: float | None
    records: Count
    individuals: Count  # in both splits
    shards: tuple[Count, ...]  # the number of tokens in each
    train: SplitSize
    eval: SplitSize | None
    sha256: dict[str, str]  # of each other file, by its name in the folder
    kind: Kind = "text"
    labels: tuple[str, ...] = ()  # as the operator spelled them
    packed: bool = False
    framing: Framing | None = None  # None in version 1
    loss_tokens: Whole | None = None  # how many labels a decoder has in both splits; None in version 1
    declared: Declarations = Declarations()
    # Whether it is neither a model's own nor one that `prepare` learned. Before version 3, its name tells.
    unknown_tokenizer: bool | None = None

    @property
    def form(self) -> DataForm:
        return DataForm(kind=self.kind, labels=len(self.labels), packed=self.packed)

    @property
    def ends(self) -> bool:
        """Whether it marks where its records end, which version 1 does not."""
        return self.framing is not None

    def check_suits(self, shape: ModelSpec) -> None:
        if self.kind == "chat" and not shape.causal:
            raise InputError(
                f"{shape.name} is a masked language model, and {self.name} holds chats or completions, which "
                "only a decoder learns. Set `variant: decoder`, or start from a decoder's weights."
            )
        if self.special.mask is None and not (shape.causal or shape.labels):
            raise InputError(
                f"{shape.name} is a masked language model, and this data's tokenizer, {self.tokenizer}, has "
                "no mask token. Set `variant: decoder`, or prepare the text with an encoder's tokenizer, "
                "such as google-bert/bert-base-uncased."
            )
        if self.kind != "text" and not (shape.causal or shape.labels):
            remedy = "a decoder" if self.kind == "chat" else "pretrained weights to classify, or a decoder"
            raise InputError(
                f"{shape.name} is a masked language model, and the data is {self.form}. Use {remedy}."
            )
        if self.kind != "text" and shape.seq_len < self.seq_len:
            raise InputError(
                f"Only plain text can be cut shorter. Prepare it again with --seq-len {shape.seq_len}."
            )

    def check_scores(self, shape: ModelSpec) -> None:
        """Refuse to measure the loss of a model that was shaped for other data."""
        if shape.labels and shape.labels != self.labels:
            raise InputError(
                f"The dataset {self.name} does not have the classifier's labels. Prepare it with the same "
                "--labels, in the same order."
            )
        if shape.ends and not self.ends:
            raise InputError(
                f"The dataset {self.name} is of version 1, which does not mark where records end, and this "
                "decoder's loss includes their ends. Prepare it again."
            )

    def write(self, folder: Path) -> None:
        DATASET.write(folder / MANIFEST_FILE, self.model_dump())


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise InputError(f"There is no prepared dataset at {folder}. Make one with `dp-sweeps prepare`.")
    if UNFINISHED in (body := DATASET.read(path)):
        raise InputError(
            f"The dataset at {folder} is not whole: its upload is going on, or was cut off. "
            "If `dp-sweeps prepare` is no longer running, repeat it."
        )
    with as_input_error(f"{path} is damaged"):
        return Manifest.model_validate(body)


def is_dataset(folder: Location) -> bool:
    """Whether `prepare` wrote this folder, in any version of the format."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"dp-sweeps/{DATASET.name}"'.encode() in file.read(100)


def token_dtype(vocab_size: int, kind: Kind = "text") -> np.dtype:
    """A chat stores each token that bears loss as its complement, ~id, which is negative."""
    if kind == "chat":
        return np.dtype("<i4")
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def separators(kind: Kind) -> int:
    """How many tokens lie between two records of a packed sequence. A chat holds its own."""
    return 0 if kind == "chat" else 1
