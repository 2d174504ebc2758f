"""From files of text to a dataset folder."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data import dataset
from dp_sweeps.data.cells import InputFile
from dp_sweeps.data.dataset import SHARD_FILE, SKETCH_FILE, TOKENIZER_FOLDER, Manifest
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.readers import Reading, Record, read_records
from dp_sweeps.data.sketch import Sketcher
from dp_sweeps.data.split import Layout
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.preparation import index
from dp_sweeps.preparation.options import Options
from dp_sweeps.preparation.vocabulary import origin_of, train_wordpiece, with_vocabulary
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import Declarations
from dp_sweeps.store.files import Location, StrPath, names_under, sha256_of
from dp_sweeps.store.outages import waiting_out_outages
from dp_sweeps.store.text import column_key
from dp_sweeps.store.workspace import in_a_job
from dp_sweeps.tasks.encoding import Encoded, Encoder

_BERT_VOCAB_SIZE = 30_522
_MOST_UNKNOWN = 0.5  # as a share of the tokens
_CHARS_PER_TOKEN = 5  # generous, for guessing how much text `max_tokens` will take
_ENOUGH_RECORDS = 10  # to say who owns most of them
SHARD_TOKENS = 2**29  # a shard ends with the batch that passes this, so no record spans two
BATCH_CHARS = 500_000
_BATCH_RECORDS = 5000
_BATCHES_IN_FLIGHT = 2
_USER_NAME = re.compile(
    r"([a-z]{1,20}[_.]?)?(id|author|user|customer|client|patient|person|sender|speaker|member|account|owner"
    r"|employee|student|agent|name|e_?mail|from|source)([_.]?(id|name|number|no))?|u"
)
_CHAT = re.compile(r"<\|(im_start|start_header_id|assistant)\|>|<start_of_turn>|\[/INST]|\[\{.role.:")
_SEARCHED_FOR_MARKS = 100  # records of each batch
Progress = Callable[[int], None]
# A mapper encodes batches, and gives the results in the same order.
Mapper = Callable[[Encoder, Iterator[list[Any]]], Generator[Encoded, None, None]]


class ShardWriter:
    def __init__(self, folder: Path, encoder: Encoder, owners: index.Owners, options: Options) -> None:
        self._folder = folder
        self._encoder = encoder
        self._owners = owners
        self._options = options
        self._counts = np.zeros(encoder.tokenizer.vocab_size, np.int64)  # of the ids that a model learns
        self.sketcher = Sketcher(sensitive=not options.public)
        self.digest = hashlib.sha256()
        self.shards: list[int] = []  # the number of tokens in each
        self.records = self.empty = self.tokens = 0
        self.looks_templated = False

    def write(self, records: Iterable[Record], mapper: Mapper, progress: Progress) -> None:
        """Write all the records, or those up to the one that reaches `max_tokens`."""
        max_tokens = self._options.max_tokens
        waiting: deque[list[Record]] = deque()

        def contents() -> Iterator[list[Any]]:
            for batch in _batches(records):
                waiting.append(batch)
                yield [record.content for record in batch]

        with closing(mapper(self._encoder, contents())) as batches:
            for encoded in batches:
                self._add(waiting.popleft(), encoded, max_tokens)
                progress(self.tokens)
                if max_tokens and self.tokens >= max_tokens:
                    return

    @property
    def unknown_share(self) -> float:
        unknown = self._encoder.tokenizer.unknown
        return 0.0 if unknown is None else float(self._counts[unknown] / self._counts.sum())

    def unigram_loss(self) -> float:
        """The entropy of the token frequencies, in nats: the least loss of a model that ignores context."""
        counts = np.delete(self._counts, self._encoder.tokenizer.special.all)
        shares = counts[counts > 0] / counts.sum()
        return float(shares @ np.log(1 / shares))

    def _add(self, batch: list[Record], encoded: Encoded, max_tokens: int | None) -> None:
        if max_tokens:
            tokens_before = self.tokens + np.cumsum(encoded.lengths) - encoded.lengths
            batch = batch[: np.count_nonzero(tokens_before < max_tokens)]
            encoded = encoded.first(len(batch))
        self.sketcher.add([record.text for record in batch], [record.user for record in batch])
        if not (self._encoder.marked or self.looks_templated):
            sample = "".join(record.text for record in batch[:_SEARCHED_FOR_MARKS])
            self.looks_templated = bool(_CHAT.search(sample))
        targets = np.array([record.target for record in batch])
        tokens, lengths, _ = self._encoder.fitted(encoded, targets)
        self._add_owners(batch, lengths, targets)
        if not len(tokens):
            return
        if not self.shards or self.shards[-1] >= SHARD_TOKENS:
            self.shards.append(0)
        index.append(self._folder / SHARD_FILE.format(len(self.shards) - 1), tokens)
        self.shards[-1] += len(tokens)
        self.tokens += len(tokens)
        self._counts += np.bincount(self._encoder.learned_ids(tokens), minlength=len(self._counts))
        self.digest.update(tokens.tobytes())

    def _add_owners(self, batch: list[Record], lengths: NDArray, targets: NDArray) -> None:
        # A marked record counts as one with text even if its encoder dropped all of it.
        kept = np.array([bool(record.text) for record in batch]) if self._encoder.marked else lengths > 0
        self.records += int(kept.sum())
        self.empty += int((~kept).sum())
        if not self._options.public:  # An owner counts even without text, so N says nothing about the text.
            kept = np.array([bool(record.user) or not self._owners.by_user for record in batch])
        starts = self.tokens + np.cumsum(lengths) - lengths
        users = [batch[number].user for number in np.flatnonzero(kept).tolist()]
        self._owners.add(users, starts[kept].tolist(), lengths[kept].tolist(), targets[kept].tolist())


def encode_here(encoder: Encoder, batches: Iterator[list[Any]]) -> Generator[Encoded, None, None]:
    """Encode batches in order, in threads. The tokenizer releases the GIL, so reading and writing go on."""
    waiting: deque[Future[Encoded]] = deque()
    with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
        for texts in batches:
            waiting.append(pool.submit(encoder.encode, texts))
            if len(waiting) > _BATCHES_IN_FLIGHT:
                yield waiting.popleft().result()
        for encoding in waiting:
            yield encoding.result()


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        if size >= BATCH_CHARS or len(batch) == _BATCH_RECORDS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def prepare_dataset(
    inputs: Sequence[StrPath], out: Location, options: Options, mapper: Mapper, progress: Progress
) -> tuple[Manifest, list[str], list[str]]:
    """Write the dataset at `out`. Returns its manifest, doubts about who wrote what, and other warnings."""
    warnings: list[str] = []
    files = find_files(inputs, options.format, warnings, encoding=options.encoding)
    if options.record != "line" and any(file.format != "text" for file in files):
        warnings.append(f"{flag('record')} applies only to plain text. Each row of a table is a record.")
    dataset.check_replaceable(out)
    reading = Reading(options.public, options.columns_to_read, options.user_column, options.record, warnings)
    task = options.task

    def preview() -> Iterator[Record]:
        """The records, without the warnings and doubts that the last pass over them will give."""
        return read_records(files, replace(reading, warnings=[], doubts=[]), task.read, options.labels)

    # A wrong column is reported before any download.
    first = next((record for record in preview() if record.text), None)
    if first is None:
        raise InputError("The input holds no text.")
    if not (options.public or options.user_column or options.one_record_each):
        # Only names that suggest an author are shown, since what looks like a header may be a record.
        likely = " or ".join(map(repr, sorted(filter(_USER_NAME.fullmatch, reading.present))[:5]))
        hint = f" (the file has {likely})" if likely else ""
        raise InputError(
            f"Say who is protected. Give {flag('user_column')}, so that all of a person's records count as "
            f"one{hint}. Or, if no one has several records, declare that with "
            f"{flag('one_record_each', True)}. Someone with ten records would then get several times the "
            "stated ε."
        )
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else _trained(preview(), options)
    origin = origin_of(options)
    encoder = task.encoder(tokenizer, options.seq_len, options.labels or task.outputs, first.content)
    with waiting_out_outages(), dataset.replacing_folder(out, private=not options.public) as folder:
        with index.grouping_by_owner(folder, bool(options.user_column)) as owners:
            shards = ShardWriter(folder, encoder, owners, options)
            shards.write(read_records(files, reading, task.read, options.labels), mapper, progress)
            _refuse_useless(shards, encoder, options)
            layout = encoder.layout(task.name, options.pack)
            splits = index.write_splits(folder, owners, layout, encoder.width, hold_out=options.public)
            doubts = [*reading.doubts, *_doubts_about_one_id(owners.largest_share(), shards.records)]
        _refuse_doubts(doubts, options)
        sketch = with_vocabulary(shards.sketcher.sketch(), origin, options)
        tokenizer.save(folder / TOKENIZER_FOLDER)
        declared = Declarations(
            one_record_each=options.one_record_each,
            accept_doubts=options.accept_doubts,
            public_tokenizer=origin.unknown,
        )
        manifest = Manifest(
            **dict(layout),
            name=options.name.strip(),
            public=options.public,
            fingerprint=_fingerprint(layout, tokenizer, (shards.digest.hexdigest(), *splits.hashes)),
            text_hash=sketch.text_hash,
            unit=_unit(files, options),
            tokenizer=tokenizer.name,
            tokenizer_fingerprint=tokenizer.fingerprint,
            unknown_tokenizer=origin.unknown,
            vocab_size=tokenizer.vocab_size,
            unigram_loss=shards.unigram_loss() if options.public else None,
            records=shards.records,
            individuals=splits.individuals,
            shards=tuple(shards.shards),
            train=splits.train,
            eval=splits.eval,
            sha256={name: sha256_of(folder / name) for name in sorted(names_under(folder))},
            loss_tokens=encoder.loss_tokens,
            declared=Declarations() if options.public else declared,
        )
        dataset.DATASET.write(folder / dataset.MANIFEST_FILE, manifest.model_dump())
        sketch.write(folder / SKETCH_FILE)
        warnings += _advice(manifest, options, encoder, shards, splits.by_individual)
        if dataset.described(out).get("fingerprint", manifest.fingerprint) != manifest.fingerprint:
            warnings.append(f"Replaced a different dataset at {out}.")
    return manifest, doubts, warnings


def _trained(records: Iterator[Record], options: Options) -> TextTokenizer:
    def texts() -> Iterator[str]:
        size = 0
        for text, *_ in records:
            if text:
                yield text
            size += len(text)
            if options.max_tokens and size >= _CHARS_PER_TOKEN * options.max_tokens:
                return

    with waiting_out_outages():
        return train_wordpiece(texts(), options.vocab_size or _BERT_VOCAB_SIZE)


def _doubts_about_one_id(largest_share: float, records: int) -> Iterator[str]:
    if largest_share > 0.5 and records >= _ENOUGH_RECORDS:
        yield (
            f"One id owns most of the records: {largest_share:.0%}. Check that {flag('user_column')} "
            "names the author, and that this id is not a bot's or a placeholder."
        )


def _refuse_doubts(doubts: list[str], options: Options) -> None:
    if doubts and not (options.public or options.accept_doubts):
        # Others than the operator may read a job's log, and a doubt names lines and counts.
        reasons = ["To see why, prepare the text outside a Ray job."] if in_a_job() else doubts
        raise InputError(
            "It is in doubt who wrote which text, and the guarantee rests on that.\n"
            + "".join(f"  {reason}\n" for reason in reasons)
            + f"Correct the file. Or, if it is right, give {flag('accept_doubts', True)}, which the "
            "statement records."
        )


def _unit(files: list[InputFile], options: Options) -> str:
    if options.user_column:
        return f"column:{column_key(options.user_column)}"
    if options.task.record_unit:
        return options.task.record_unit
    several_lines = options.record != "line" and any(file.format == "text" for file in files)
    return f"record:{options.record}" if several_lines else "record"


def _refuse_useless(shards: ShardWriter, encoder: Encoder, options: Options) -> None:
    if not shards.tokens:
        raise InputError(encoder.why_empty())
    if not options.public and shards.unknown_share > _MOST_UNKNOWN:
        raise InputError(
            "Most of the text is unknown to the tokenizer, so no model could learn from it. Choose a "
            f"{flag('tokenizer')} for this language.",
            field="tokenizer",
        )


def _fingerprint(layout: Layout, tokenizer: TextTokenizer, hashes: Sequence[str]) -> str:
    content = f"{tokenizer.fingerprint} {layout.seq_len} {' '.join(hashes)}"
    if not index.hashed_as_version_1(layout):
        content += json.dumps([layout.kind, layout.packed, layout.labels, layout.framing.model_dump()])
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _advice(
    manifest: Manifest, options: Options, encoder: Encoder, shards: ShardWriter, split_by_individual: bool
) -> Iterator[str]:
    """What the operator should know about the dataset. None of it may be published."""
    if shards.empty:
        owners = "" if manifest.public else " Their owners, where known, still count as individuals."
        yield f"Records skipped for having no text: {shards.empty:,}.{owners}"
    yield from encoder.advice(manifest)
    if shards.looks_templated:
        yield (
            "The text looks like chats, as lists or with a template applied. Their special tokens stay "
            f"plain text, and every turn bears loss. Give the messages with {flag('messages_column')} "
            f"instead, under the same {flag('name')}, so that the ledger knows them."
        )
    if options.pack and not options.user_column:
        yield f"{flag('pack')} joined nothing, since it needs {flag('user_column')}."
    if options.public and manifest.eval is None:
        yield "One sequence is too little to split, so there is no evaluation split."
    elif options.public and not split_by_individual:
        yield (
            f"Too few individuals can be held out, so the evaluation split is every {index.HELD_OUT_EVERY}th "
            "sequence. Its authors may also be in the training split."
        )
    if shards.unknown_share > 0.05:
        yield f"{shards.unknown_share:.0%} of the tokens are unknown. Does the tokenizer suit this language?"
