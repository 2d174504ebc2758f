"""From files of text to a dataset folder."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data.cells import InputFile
from dp_sweeps.data.dataset import (
    SHARD_FILE,
    SKETCH_FILE,
    TOKENIZER_FOLDER,
    Manifest,
    check_replaceable,
    described,
    replacing_folder,
)
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.readers import Reading, Record, likely_user_columns, read_records
from dp_sweeps.data.sketch import Sketcher
from dp_sweeps.data.split import Layout
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.preparation.index import (
    HELD_OUT_EVERY,
    Owners,
    append,
    grouping_by_owner,
    hashed_as_version_1,
    write_splits,
)
from dp_sweeps.preparation.options import Options
from dp_sweeps.preparation.vocabulary import Origin, origin_of, train_wordpiece, with_vocabulary
from dp_sweeps.spec.errors import InputError, flag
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
_TEMPLATE_MARKS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "[/INST]", "<|assistant|>")
_SEARCHED_FOR_MARKS = 100  # records of each batch
# A mapper encodes batches, and gives the results in the same order.
Mapper = Callable[[Encoder, Iterator[list[Any]]], Generator[Encoded, None, None]]


class ShardWriter:
    def __init__(self, folder: Path, encoder: Encoder, owners: Owners, sensitive: bool) -> None:
        self._folder = folder
        self._encoder = encoder
        self._tokenizer = tokenizer = encoder.tokenizer
        self._owners = owners
        self._sensitive = sensitive
        template = tokenizer.chat_template or ""
        self._template_marks = [
            *_TEMPLATE_MARKS,
            *(each for each in tokenizer.special_tokens if each in template),
        ]
        self._counts = np.zeros(tokenizer.vocab_size, np.int64)  # of the ids that a model learns
        self.sketcher = Sketcher(sensitive)
        self.digest = hashlib.sha256()
        self.shards: list[int] = []  # the number of tokens in each
        self.records = self.empty = self.tokens = 0
        self.looks_templated = False

    def write(
        self,
        records: Iterable[Record],
        mapper: Mapper,
        max_tokens: int | None,
        progress: Callable[[int], None],
    ) -> None:
        """Write all the records, or those up to the one that reaches `max_tokens`."""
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
        unknown = self._tokenizer.unknown
        return 0.0 if unknown is None else float(self._counts[unknown] / self._counts.sum())

    def unigram_loss(self) -> float:
        """The entropy of the token frequencies, in nats: the least loss of a model that ignores context."""
        counts = np.delete(self._counts, self._tokenizer.special.all)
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
            self.looks_templated = any(mark in sample for mark in self._template_marks)
        targets = np.array([record.target for record in batch])
        tokens, lengths, _ = self._encoder.fitted(encoded, targets)
        self._add_owners(batch, lengths, targets)
        if not len(tokens):
            return
        if not self.shards or self.shards[-1] >= SHARD_TOKENS:
            self.shards.append(0)
        append(self._folder / SHARD_FILE.format(len(self.shards) - 1), tokens)
        self.shards[-1] += len(tokens)
        self.tokens += len(tokens)
        self._counts += np.bincount(self._encoder.learned_ids(tokens), minlength=len(self._counts))
        self.digest.update(tokens.tobytes())

    def _add_owners(self, batch: list[Record], lengths: NDArray, targets: NDArray) -> None:
        # A marked record counts as one with text even if its encoder dropped all of it.
        kept = np.array([bool(record.text) for record in batch]) if self._encoder.marked else lengths > 0
        self.records += int(kept.sum())
        self.empty += int((~kept).sum())
        if self._sensitive:  # An owner counts even without text, so that N says nothing about the text.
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
    inputs: Sequence[StrPath],
    out: Location,
    options: Options,
    mapper: Mapper,
    progress: Callable[[int], None],
) -> tuple[Manifest, list[str], list[str]]:
    """Write the dataset at `out`. Returns its manifest, doubts about who wrote what, and other warnings."""
    warnings: list[str] = []
    files = find_files(inputs, options.format, warnings)
    check_replaceable(out)
    reading = options.reading(warnings)
    task = options.task
    # A wrong column is reported before any download.
    first = next((record for record in _records(files, options) if record.text), None)
    if first is None:
        raise InputError("The input holds no text.")
    _require_a_unit(files[0], options)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else _trained(files, options)
    origin = origin_of(options)
    encoder = task.encoder(tokenizer, options.seq_len, options.labels or task.outputs, first.content)
    with waiting_out_outages(), replacing_folder(out, private=not options.public) as folder:
        with grouping_by_owner(folder, bool(options.user_column)) as owners:
            shards = ShardWriter(folder, encoder, owners, sensitive=not options.public)
            shards.write(_records(files, options, reading), mapper, options.max_tokens, progress)
            _refuse_useless(shards, encoder, options)
            layout = encoder.layout(task.name, options.pack)
            splits = write_splits(folder, owners, layout, encoder.width, hold_out=options.public)
            doubts = [*reading.doubts, *_doubts_about_one_id(owners.largest_share(), shards.records, options)]
        _refuse_doubts(doubts, options)
        sketch = with_vocabulary(shards.sketcher.sketch(), origin, options)
        tokenizer.save(folder / TOKENIZER_FOLDER)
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
            declared=_declared(origin, options),
        )
        manifest.write(folder)
        sketch.write(folder / SKETCH_FILE)
        warnings += _advice(manifest, options, encoder, shards, splits.by_individual)
        if described(out).get("fingerprint", manifest.fingerprint) != manifest.fingerprint:
            warnings.append(f"Replaced a different dataset at {out}.")
    return manifest, doubts, warnings


def _records(files: list[InputFile], options: Options, reading: Reading | None = None) -> Iterator[Record]:
    """Without a `reading` to hold them, the warnings and doubts are discarded."""
    return read_records(files, reading or options.reading([]), options.task.read, options.labels)


def _trained(files: list[InputFile], options: Options) -> TextTokenizer:
    def texts() -> Iterator[str]:
        size = 0
        for text, *_ in _records(files, options):
            if text:
                yield text
            size += len(text)
            if options.max_tokens and size >= _CHARS_PER_TOKEN * options.max_tokens:
                return

    with waiting_out_outages():
        return train_wordpiece(texts(), options.vocab_size or _BERT_VOCAB_SIZE)


def _require_a_unit(file: InputFile, options: Options) -> None:
    if options.public or options.user_column or options.one_record_each:
        return
    likely = " or ".join(map(repr, likely_user_columns(file.path, file.format)[:5]))
    raise InputError(
        f"Say who is protected. Give {flag('user_column')}, so that all of a person's records count as one"
        f"{f' (the file has {likely})' if likely else ''}. Or, if no person has more than one record, "
        f"declare that with {flag('one_record_each', True)}. Someone with ten records would then get several "
        "times the stated ε."
    )


def _doubts_about_one_id(largest_share: float, records: int, options: Options) -> Iterator[str]:
    if largest_share > 0.5 and records >= _ENOUGH_RECORDS:
        effect = "" if options.public else "They count as one person's, and so hardly affect the model. "
        yield (
            f"One id owns most of the records: {largest_share:.0%}. {effect}Check that {flag('user_column')} "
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


def _declared(origin: Origin, options: Options) -> Declarations:
    """The operator's declarations, whether or not anything in the text called for one."""
    if options.public:
        return Declarations()
    return Declarations(
        one_record_each=options.one_record_each,
        accept_doubts=options.accept_doubts,
        public_tokenizer=origin.unknown,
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
    if not hashed_as_version_1(layout):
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
            "The text looks like chats that a template has already been applied to. Its special tokens stay "
            f"plain text, and every turn bears loss. Give the messages with {flag('messages_column')} "
            f"instead, under the same {flag('name')}, so that the ledger knows them."
        )
    if options.pack and not options.user_column:
        yield (
            f"{flag('pack')} joins only one individual's records, so without {flag('user_column')} it joins "
            "none."
        )
    if options.public and manifest.eval is None:
        yield "One sequence is too little to split, so there is no evaluation split."
    elif options.public and not split_by_individual:
        few = f"fewer than {HELD_OUT_EVERY}" if manifest.individuals < HELD_OUT_EVERY else "so few small"
        yield (
            f"With {few} individuals, the evaluation split is every "
            f"{HELD_OUT_EVERY}th sequence, so its authors may also be in the training split."
        )
    if options.vocab_size and manifest.vocab_size < options.vocab_size:
        yield f"The text has words for only {manifest.vocab_size:,} of {options.vocab_size:,} tokens."
    if shards.unknown_share > 0.05:
        yield (
            f"{shards.unknown_share:.0%} of the tokens are unknown to the tokenizer. Does it suit this "
            "language?"
        )
