"""What a prepared dataset says about itself, and the layout of its folder."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from dp_sweeps.spec.errors import InputError, flag
from dp_sweeps.spec.run import Declarations
from dp_sweeps.spec.settings import Count, Settings, Whole, as_input_error
from dp_sweeps.spec.shape import DataForm, ModelSpec
from dp_sweeps.store.files import Format, Location

DATASET = Format("dataset", 3)
MANIFEST_FILE = "manifest.json"
LEDGER_FILE = "ledger-address.json"  # of a sensitive dataset, once it has been used
SKETCH_FILE = "sketch.json"  # No hash covers it, since it depends on the machine and can be made again.
FRAMING_FILE = "framing.json"  # in an exported decoder's folder
TOKENIZER_FOLDER = "tokenizer"
TOKENIZER_FILES = ("tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json")
TRAINED_PREFIX = "wordpiece-"  # of the name of a tokenizer that `prepare` trained
UNFINISHED = "unfinished"  # a key of what stands in for the manifest on S3 while files are uploaded
SHARD_FILE = "tokens-{:05d}.bin"  # token ids without [CLS], [SEP] or padding, in the input's order
INDEX_FILE = "{}-index.bin"  # an INDEX_ROW for each piece of a record in a split, ordered by individual
PACKS_FILE = "{}-packs.bin"  # if packed: each sequence's first row of the index, then the number of rows
FIRSTS_FILE = "{}-firsts.bin"  # each individual's first sequence, then the number of sequences
INDEX_ROW_V1 = np.dtype([("start", "<i8"), ("length", "<i4"), ("individual", "<u4")])
# `label` holds the record's target, and `ends` says whether this is the record's last piece.
INDEX_ROW = np.dtype([*INDEX_ROW_V1.descr, ("label", "<u4"), ("ends", "?")])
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


class ModelFraming(Framing):
    """What an exported decoder says about the records that it was trained on."""

    kind: str = "text"
    seq_len: Count | None = None  # in training
    labels: tuple[str, ...] = ()


class SplitSize(Settings):
    sequences: Count
    individuals: Count


class Layout(Settings):
    """How records are stored. This is all that a `Split` needs in order to read them."""

    kind: str = "text"  # the name of the task
    special: Special
    seq_len: Count
    framing: Framing
    labels: tuple[str, ...] = ()  # as the operator spelled them
    packed: bool = False
    marked: bool = False  # whether the task stores signed values that hold targets too, and not bare ids
    ends: bool = True  # whether the index says where records end. Version 1 did not record that.

    @property
    def form(self) -> DataForm:
        return DataForm(kind=self.kind, labels=len(self.labels), packed=self.packed)

    @property
    def separators(self) -> int:
        """How many tokens lie between two records of a packed sequence. A marked record holds its own."""
        return 0 if self.marked else 1


class Manifest(Layout):
    """Of a sensitive dataset's hashes and counts, only `train.individuals` may be logged or published."""

    name: str  # The ledger knows the dataset by this and by `text_hash`.
    public: bool
    fingerprint: str  # of all that training reads: tokenizer, length, tokens and their owners
    text_hash: str  # of the raw text alone, whatever its order, tokenizer, length or unit
    unit: str  # what one individual is: "column:NAME", "record", or "record:" and paragraph, file or chat
    tokenizer: str
    tokenizer_fingerprint: str
    unknown_tokenizer: bool  # whether it is neither a model's own nor one that `prepare` learned
    vocab_size: Count
    unigram_loss: float | None
    records: Count
    individuals: Count  # in both splits
    shards: tuple[Count, ...]  # the number of tokens in each
    train: SplitSize
    eval: SplitSize | None
    sha256: dict[str, str]  # of each other file, by its name in the folder
    loss_tokens: Whole | None = None  # how many labels a decoder has in both splits, if they were counted
    declared: Declarations = Declarations()

    def check_scores(self, shape: ModelSpec) -> None:
        """Refuse to measure the loss of a model that was shaped for other data."""
        if shape.labels and shape.labels != self.labels:
            raise InputError(
                f"The dataset {self.name} does not have the classifier's labels. Prepare it with the same "
                f"{flag('labels')}, in the same order."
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
    body = DATASET.read(path)
    if UNFINISHED in body:
        raise InputError(
            f"The dataset at {folder} is not whole: its upload is going on, or was cut off. "
            "If `dp-sweeps prepare` is no longer running, repeat it."
        )
    with as_input_error(f"{path} is damaged"):
        return Manifest.model_validate(_upgraded(body))


def _upgraded(body: dict[str, Any]) -> dict[str, Any]:
    """Fill in what earlier versions of the format did not record."""
    added: dict[str, Any] = {}
    if not body.get("framing"):  # Version 1 held only plain text.
        special = Special.model_validate(body.get("special"))
        added |= {"framing": Framing(start=(special.cls,), end=(special.sep,)), "ends": False}
    if "marked" not in body:
        added["marked"] = body.get("kind") == "chat"
    if body.get("unknown_tokenizer") is None:  # Before version 3, only the tokenizer's name tells.
        name = str(body.get("tokenizer"))
        is_from_a_folder = re.fullmatch(r"[^/]*-[\da-f]{12}", name) is not None
        added["unknown_tokenizer"] = is_from_a_folder and not name.startswith(TRAINED_PREFIX)
    return body | added


def is_dataset(folder: Location) -> bool:
    """Whether `prepare` wrote this folder, in any version of the format."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"dp-sweeps/{DATASET.name}"'.encode() in file.read(100)


def framing_of(folder: Path) -> ModelFraming | None:
    """`None` for a model from elsewhere, or one that was trained on a version 1 dataset."""
    path = folder / FRAMING_FILE
    if not path.is_file():
        return None
    with as_input_error(f"{path} is damaged"):
        return ModelFraming.model_validate_json(path.read_bytes())


def token_dtype(vocab_size: int, marked: bool = False) -> np.dtype:
    if marked:
        return np.dtype("<i4")
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")
