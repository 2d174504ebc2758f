"""A dataset's folder: its manifest, opening it without reading its tokens, and replacing it safely."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from mmap import mmap
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data.split import Framing, Layout, Special, Split
from dp_sweeps.spec import Count, InputError, Settings, Whole, flag
from dp_sweeps.spec.run import Declarations
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.store import files
from dp_sweeps.store.files import Format, Location, StrPath, locate, names_under
from dp_sweeps.store.s3 import S3Path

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
# `label` holds the record's target, and `ends` says whether this is the record's last piece.
INDEX_ROW = np.dtype([*INDEX_ROW_V1.descr, ("label", "<u4"), ("ends", "?")])
FIRSTS_ROW = np.dtype("<i8")
_OURS = re.compile(
    r"(manifest|ledger-address|sketch)\.json|tokens-\d+\.bin|(train|eval)-(index|packs|firsts)\.bin"
    r"|tokenizer/tokenizer(_config)?\.json|(.*/)?\.DS_Store"
)


class SplitSize(Settings):
    sequences: Count
    individuals: Count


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
    return Manifest.checked(_upgraded(body), f"{path} is damaged")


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


def token_dtype(vocab_size: int, marked: bool = False) -> np.dtype:
    if marked:
        return np.dtype("<i4")
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


@dataclass(frozen=True)
class Dataset:
    """A prepared dataset. From S3 only its manifest is read, until a split or the tokenizer is needed."""

    path: Location
    manifest: Manifest
    _copies: dict[str, Path | mmap] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def open(cls, path: StrPath) -> "Dataset":
        folder = locate(path)
        dataset = cls(folder, read_manifest(folder))
        if isinstance(folder, Path):  # On a local disk, a cut or missing file can be found at once.
            _ = dataset.train, dataset.eval, dataset.tokenizer_path
        return dataset

    @cached_property
    def train(self) -> Split:
        return self._split("train", self.manifest.train)

    @cached_property
    def eval(self) -> Split | None:
        return self._split("eval", self.manifest.eval) if self.manifest.eval else None

    @cached_property
    def tokenizer_path(self) -> Path:
        """A folder on this machine, for `AutoTokenizer.from_pretrained`."""
        others = [name for name in self.manifest.sha256 if name.startswith(f"{TOKENIZER_FOLDER}/")]
        copies = [self._local(name) for name in dict.fromkeys([*TOKENIZER_FILES, *others])]
        return cast(Path, copies[0]).parent

    def verify(self) -> None:
        """Read every file, and refuse one that differs from what `prepare` wrote."""
        for name, sha256 in self.manifest.sha256.items():
            copy = self._local(name)  # A copy without a name is checked as it is fetched.
            if isinstance(copy, Path) and files.sha256_of(copy) != sha256:
                raise self._damaged(f"{name} does not have the hash that its manifest gives")

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the files itself, instead of being sent every token."""
        return Dataset.open, (self.path,)

    @cached_property
    def _shards(self) -> list[NDArray]:
        """All shards are fetched at once, since fetching them on demand would tell S3 who was sampled."""
        dtype = token_dtype(self.manifest.vocab_size, self.manifest.marked)
        return [self._mapped(SHARD_FILE.format(i), dtype, n) for i, n in enumerate(self.manifest.shards)]

    def _split(self, name: str, size: SplitSize) -> Split:
        packs = None
        if self.manifest.packed:
            packs = self._mapped(PACKS_FILE.format(name), FIRSTS_ROW, size.sequences + 1)
        pieces = size.sequences if packs is None else int(packs[-1])
        index = self._index(INDEX_FILE.format(name), pieces)
        firsts = self._mapped(FIRSTS_FILE.format(name), FIRSTS_ROW, size.individuals + 1)
        return Split(index, packs, firsts, self.manifest, self._shards)

    def _index(self, name: str, pieces: int) -> NDArray:
        if self.manifest.ends:
            return self._mapped(name, INDEX_ROW, pieces)
        # Version 1 stored neither targets nor ends, so its index is converted in memory.
        index = np.zeros(pieces, INDEX_ROW)
        index[list(INDEX_ROW_V1.names or ())] = self._mapped(name, INDEX_ROW_V1, pieces)
        return index

    def _mapped(self, name: str, dtype: np.dtype, count: int) -> NDArray:
        copy = self._local(name)
        if (copy.stat().st_size if isinstance(copy, Path) else len(copy)) != count * dtype.itemsize:
            raise self._damaged(f"{name} has the wrong size")
        return np.frombuffer(np.memmap(copy, mode="r") if isinstance(copy, Path) else copy, dtype)

    def _local(self, name: str) -> Path | mmap:
        """A sensitive file from S3 gets a copy without a name, which lasts as long as this or its splits."""
        source = self.path / name
        if name in self._copies:
            return self._copies[name]
        if isinstance(source, Path):
            if not source.is_file():
                raise self._damaged(f"{name} is missing")
            return source
        sha256 = self.manifest.sha256.get(name, "")
        kept = {each: value for each, value in self.manifest.sha256.items() if self._is_public(each)}
        content = hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:32]
        copy: Path | mmap | None
        try:
            if self._is_public(name):
                copy = files.fetch_once(source, sha256, files.cache_folder() / "public" / content / name)
            else:
                copy = files.fetch_unnamed(source, sha256)
        except FileNotFoundError:
            raise self._damaged(f"{name} is missing") from None
        if copy is None:
            raise self._damaged(f"{name} does not have the hash that its manifest gives")
        return self._copies.setdefault(name, copy)

    def _is_public(self, name: str) -> bool:
        """The tokenizer always is, since every model publishes it."""
        return self.manifest.public or name.startswith(f"{TOKENIZER_FOLDER}/")

    def _damaged(self, how: str) -> InputError:
        cached = f", or delete its copy in {files.cache_folder()}" if isinstance(self.path, S3Path) else ""
        return InputError(f"The dataset at {self.path} is damaged: {how}. Prepare it again{cached}.")


def check_replaceable(out: Location) -> None:
    """`out` must be absent, empty, or a dataset and nothing else."""
    if not out.exists():
        return
    if out.is_file() or not out.is_dir():
        raise InputError(f"{flag('out')} must be a folder, and {out} is a file.", field="out")
    if isinstance(out, Path) and (out.is_mount() or out == Path.cwd()):
        raise InputError(
            f"{out} cannot be replaced as a whole. Give {flag('out')} a folder inside it.", "out"
        )
    ours = is_dataset(out)
    for name in names_under(out):
        if not (ours and _OURS.fullmatch(name)):
            raise InputError(f"{out} holds {name}, which is no part of a dataset. Choose an empty folder.")


def described(folder: Location) -> dict[str, Any]:
    """What the manifest says, even that of an unfinished upload. Nothing, if it cannot be read."""
    with suppress(InputError):
        return DATASET.read(folder / MANIFEST_FILE)
    return {}


@contextmanager
def replacing_folder(out: Location, private: bool) -> Iterator[Path]:
    """A folder whose dataset replaces `out` if the block succeeds. Only its owner may enter a private one."""
    if isinstance(out, S3Path):
        out.check_writable()
    with files.staging_folder(out, 0o700 if private else 0o777) as built:
        yield built
        check_replaceable(out)  # again, since the work may have taken hours
        obsolete = []
        if isinstance(out, S3Path):
            obsolete = _begin_upload(built, out)
        elif (out / LEDGER_FILE).is_file() and _keeps_ledger(out, built):
            shutil.copy(out / LEDGER_FILE, built)
        files.publish_folder(built, out, MANIFEST_FILE, obsolete)


def _keeps_ledger(out: Location, built: Path) -> bool:
    """Whether the ledger's pointer stays: it goes only if both the name and the text are known to differ."""
    earlier = described(out)
    new = described(built)
    return (
        not {"name", "text_hash"} <= earlier.keys()
        or earlier["name"].casefold() == new["name"].casefold()
        or earlier["text_hash"] == new["text_hash"]
    )


def _begin_upload(built: Path, out: S3Path) -> list[str]:
    """S3 cannot rename a folder, so mark the dataset there as unfinished. Returns the files to delete."""
    (built / LEDGER_FILE).unlink(missing_ok=True)  # Only the pointer at `out` counts.
    kept = {*names_under(built), *([LEDGER_FILE] if _keeps_ledger(out, built) else [])}
    earlier = described(out)
    if earlier.get("sha256") != described(built)["sha256"]:  # else a reader meanwhile is not disturbed
        whose: dict[str, Any] = {key: earlier[key] for key in ("name", "text_hash") if key in earlier}
        DATASET.write(out / MANIFEST_FILE, {UNFINISHED: True, **whose})
    return [name for name in names_under(out) if name not in kept and _OURS.fullmatch(name)]
