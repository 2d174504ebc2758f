"""From files of text to a dataset folder."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from dp_sweeps.data.chat_encoder import ChatEncoder
from dp_sweeps.data.dataset import check_replaceable, described, replacing_folder
from dp_sweeps.data.inputs import InputFile, find_files
from dp_sweeps.data.manifest import (
    SKETCH_FILE,
    TOKENIZER_FOLDER,
    TRAINED_PREFIX,
    Framing,
    Manifest,
)
from dp_sweeps.data.options import Options
from dp_sweeps.data.readers import likely_user_columns
from dp_sweeps.data.records import read_records
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.preparation.index import HELD_OUT_EVERY, Held, Owners, SplitWriter, sequences, write_splits
from dp_sweeps.preparation.shards import Losses, Mapper, ShardWriter
from dp_sweeps.preparation.vocabulary import Origin, origin_of, train_wordpiece, with_vocabulary
from dp_sweeps.spec.declarations import Declarations
from dp_sweeps.spec.errors import InputError, RunError
from dp_sweeps.store.files import Location, StrPath, names_under, sha256_of
from dp_sweeps.store.outages import waiting_out_outages
from dp_sweeps.store.state import in_a_job
from dp_sweeps.store.text import column_key

_BERT_VOCAB_SIZE = 30_522
_MOST_UNKNOWN = 0.5  # as a share of the tokens
_CHARS_PER_TOKEN = 5  # generous, for guessing how much text `max_tokens` will take
_ENOUGH_RECORDS = 10  # to say who owns most of them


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
    # A wrong column is reported before any download.
    first = next((r for r in read_records(files, options.reading([]), options.labels) if r.text), None)
    if first is None:
        raise InputError("The input holds no text.")
    _require_a_unit(files[0], options)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else _trained(files, options)
    origin = origin_of(options)
    chats = ChatEncoder(tokenizer, options.seq_len, first.chat.templated) if first.chat else None
    framing = _framing(tokenizer, chats, options)
    with waiting_out_outages(), replacing_folder(out, private=not options.public) as folder:
        try:
            with closing(Owners(folder / "owners.sqlite", bool(options.user_column))) as owners:
                shards = ShardWriter(
                    folder, tokenizer, owners, options.kind, framing, options.seq_len, not options.public
                )
                records = read_records(files, reading, options.labels)
                shards.write(records, chats or tokenizer, mapper, options.max_tokens, progress)
                _refuse_empty(shards, options)
                owners.finish()
                held, unit = owners.held_out() if options.public else None, _unit(files, options)
                manifest = _finish(folder, options, unit, tokenizer, framing, shards, owners, held)
                doubts = [
                    *reading.doubts,
                    *doubts_about_individuals(manifest, options, owners.largest_share()),
                ]
                _refuse_doubts(doubts, options)
                warnings += list(advice(manifest, options, tokenizer, shards, bool(held)))
        except sqlite3.OperationalError as error:
            raise RunError(
                f"Cannot group the records: {error}. Is there room in {folder.parent} and $TMPDIR?"
            ) from None
        sketch = with_vocabulary(shards.sketcher.sketch(), origin, options)
        tokenizer.save(folder / TOKENIZER_FOLDER)
        hashes = {name: sha256_of(folder / name) for name in sorted(names_under(folder))}
        manifest = manifest.model_copy(
            update={
                "sha256": hashes,
                "unknown_tokenizer": origin.unknown,
                "declared": _declared(origin, options),
            }
        )
        manifest.write(folder)
        sketch.write(folder / SKETCH_FILE)
        if described(out).get("fingerprint", manifest.fingerprint) != manifest.fingerprint:
            warnings.append(f"Replaced a different dataset at {out}.")
    return manifest, doubts, warnings


def _trained(files: list[InputFile], options: Options) -> TextTokenizer:
    def texts() -> Iterator[str]:
        size = 0
        for text, *_ in read_records(files, options.reading([])):
            if text:
                yield text
            size += len(text)
            if options.max_tokens and size >= _CHARS_PER_TOKEN * options.max_tokens:
                return

    with waiting_out_outages():
        return train_wordpiece(texts(), options.vocab_size or _BERT_VOCAB_SIZE)


def _framing(tokenizer: TextTokenizer, chats: ChatEncoder | None, options: Options) -> Framing:
    before, after = tokenizer.added_around()
    if options.labels and options.seq_len <= len(before) + len(after):
        raise InputError(
            f"--seq-len leaves no room beside the {len(before + after)} tokens that {tokenizer.name} adds."
        )
    # The colon parts a label from the text where a tokenizer drops newlines.
    prompts = [_ids(tokenizer, f"{label}:\n") for label in options.labels]
    if len(set(prompts)) < len(prompts):  # the tokenizer cannot tell some of the names apart
        prompts = [_ids(tokenizer, f"{number} {label}:\n") for number, label in enumerate(options.labels)]
    return Framing(
        start=(tokenizer.special.cls,),
        end=chats.ends if chats else (tokenizer.special.sep,),
        templated=bool(chats and chats.templated),
        label_prompts=tuple(prompts),
        added_before=before,
        added_after=after,
    )


def _ids(tokenizer: TextTokenizer, text: str) -> tuple[int, ...]:
    return tuple(tokenizer.encode([text])[0].tolist())


def _require_a_unit(file: InputFile, options: Options) -> None:
    if options.public or options.user_column or options.one_record_each:
        return
    likely = " or ".join(map(repr, likely_user_columns(file.path, file.format)[:5]))
    raise InputError(
        "Say who is protected. Give --user-column, so that all of a person's records count as one"
        f"{f' (the file has {likely})' if likely else ''}. Or, if no person has more than one record, "
        "declare that with --one-record-each. Someone with ten records would then get several times the "
        "stated ε."
    )


def _refuse_doubts(doubts: list[str], options: Options) -> None:
    if doubts and not (options.public or options.accept_doubts):
        # Others than the operator may read a job's log, and a doubt names lines and counts.
        reasons = ["To see why, prepare the text outside a Ray job."] if in_a_job() else doubts
        raise InputError(
            "It is in doubt who wrote which text, and the guarantee rests on that.\n"
            + "".join(f"  {reason}\n" for reason in reasons)
            + "Correct the file. Or, if it is right, give --accept-doubts, which the statement records."
        )


def _declared(origin: Origin, options: Options) -> Declarations:
    """As the operator made them, whether or not anything in the text called for one."""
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
    if options.kind == "chat":  # The ledger must not take a whole chat for one of its messages.
        return "record:chat"
    several_lines = options.record != "line" and any(file.format == "text" for file in files)
    return f"record:{options.record}" if several_lines else "record"


def _refuse_empty(shards: ShardWriter, options: Options) -> None:
    if not shards.tokens:
        if shards.losses.emptied:
            raise InputError(f"No chat's first reply fits in {options.seq_len:,} tokens. Raise --seq-len.")
        raise InputError(f"The input holds no {'reply to learn from' if shards.records else 'text'}.")
    if not options.public and shards.unknown_share > _MOST_UNKNOWN:
        raise InputError(
            "Most of the text is unknown to the tokenizer, so no model could learn from it. Choose a "
            "--tokenizer for this language."
        )


def _finish(
    folder: Path,
    options: Options,
    unit: str,
    tokenizer: TextTokenizer,
    framing: Framing,
    shards: ShardWriter,
    owners: Owners,
    held: Held | None,
) -> Manifest:
    train, held_out = (SplitWriter(folder, name, options.kind, options.pack) for name in ("train", "eval"))
    pieces = sequences(owners, options.seq_len, options.kind, options.pack)
    individuals = write_splits(pieces, held, train, held_out if options.public else None)
    train_size = train.finish()
    assert train_size
    hashes = [part.digest.hexdigest() for part in (shards, train, held_out)]
    content = f"{tokenizer.fingerprint} {options.seq_len} {' '.join(hashes)}"
    if options.kind != "text" or options.pack:
        content += json.dumps([options.kind, options.pack, options.labels, framing.model_dump()])
    return Manifest(
        name=options.name.strip(),
        public=options.public,
        fingerprint=hashlib.sha256(content.encode()).hexdigest()[:32],
        text_hash=shards.sketcher.text_hash,
        unit=unit,
        tokenizer=tokenizer.name,
        tokenizer_fingerprint=tokenizer.fingerprint,
        vocab_size=tokenizer.vocab_size,
        special=tokenizer.special,
        seq_len=options.seq_len,
        unigram_loss=shards.unigram_loss() if options.public else None,
        records=shards.records,
        individuals=individuals,
        shards=tuple(shards.shards),
        train=train_size,
        eval=held_out.finish(),
        sha256={},
        kind=options.kind,
        labels=options.labels,
        packed=options.pack,
        framing=framing,
        loss_tokens=shards.loss_tokens,
    )


def doubts_about_individuals(manifest: Manifest, options: Options, largest_share: float) -> Iterator[str]:
    """`largest_share` is that of the records which one individual owns."""
    if largest_share > 0.5 and manifest.records >= _ENOUGH_RECORDS:
        effect = "" if options.public else "They count as one person's, and so hardly affect the model. "
        yield (
            f"One id owns most of the records: {largest_share:.0%}. {effect}Check that --user-column names "
            "the author, and that this id is not a bot's or a placeholder."
        )


def advice(
    manifest: Manifest,
    options: Options,
    tokenizer: TextTokenizer,
    shards: ShardWriter,
    split_by_individual: bool,
) -> Iterator[str]:
    yield from _lost(shards.losses, manifest)
    # An encoder's own tokenizer serves no model that generates.
    may_generate = tokenizer.special.mask is None or tokenizer.name.startswith(TRAINED_PREFIX)
    if may_generate and shards.losses.endless > shards.losses.cut:
        yield (
            f"A model that generates text is shown each record after its label's name, so for it "
            f"{shards.losses.endless:,} records are cut. A classifier is not affected."
        )
    if shards.looks_templated:
        yield (
            "The text looks like chats that a template has already been applied to. Its special tokens stay "
            "plain text, and every turn bears loss. Give the messages with --messages-column instead, "
            "under the same --name, so that the ledger knows them."
        )
    if options.pack and not options.user_column:
        yield "--pack joins only one individual's records, so without --user-column it joins none."
    if options.public and manifest.eval is None:
        yield "One sequence is too little to split, so there is no evaluation split."
    elif options.public and not split_by_individual:
        few = f"fewer than {HELD_OUT_EVERY}" if manifest.individuals < HELD_OUT_EVERY else "so few small"
        yield (
            f"With {few} individuals, the evaluation split is every "
            f"{HELD_OUT_EVERY}th sequence, so its authors may also be in the training split."
        )
    if options.vocab_size and tokenizer.vocab_size < options.vocab_size:
        yield f"The text has words for only {tokenizer.vocab_size:,} of {options.vocab_size:,} tokens."
    if shards.unknown_share > 0.05:
        yield (
            f"{shards.unknown_share:.0%} of the tokens are unknown to the tokenizer. Does it suit this "
            "language?"
        )
    mean = shards.tokens / sum(split.sequences for split in (manifest.train, manifest.eval) if split)
    if options.public and manifest.kind == "text" and mean + 2 < options.seq_len / 3:
        yield (
            f"Sequences average {mean:.0f} tokens of {options.seq_len}, so most compute would go to padding. "
            "Lower --seq-len, give --pack or, for plain text, give `--record paragraph` or `--record file`."
        )


def _lost(losses: Losses, manifest: Manifest) -> Iterator[str]:
    if losses.empty:
        owners = "" if manifest.public else " Their owners, where known, still count as individuals."
        yield f"Records skipped for having no text: {losses.empty:,}.{owners}"
    if losses.unanswered:
        yield f"Records with no reply to learn from: {losses.unanswered:,}. Their owners still count."
    too_long = f"{losses.cut:,} of {manifest.records:,} records are too long for {manifest.seq_len:,} tokens"
    if losses.cut and manifest.kind == "chat":
        share = losses.tokens / (losses.tokens + sum(manifest.shards))
        emptied = f" Nothing is left of {losses.emptied:,}, whose owners still count as individuals."
        yield (
            f"{too_long}. Dropped {losses.turns:,} whole turns from their ends: {losses.tokens:,} tokens, "
            f"{share:.1%} of all.{emptied if losses.emptied else ''} Raise --seq-len to keep more."
        )
    elif losses.cut:
        yield f"{too_long}, and were cut: {losses.tokens:,} tokens dropped. Raise --seq-len to keep more."
