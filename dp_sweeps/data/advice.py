"""What `prepare` tells the operator about the dataset that it made. None of it may be published."""

from collections.abc import Iterator

from dp_sweeps.data.index import HELD_OUT_EVERY
from dp_sweeps.data.manifest import TRAINED_PREFIX, Manifest
from dp_sweeps.data.options import Options
from dp_sweeps.data.shards import Losses, ShardWriter
from dp_sweeps.data.tokenizer import TextTokenizer

_ENOUGH_RECORDS = 10  # to say who owns most of them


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
