"""`prepare`: from files of text to a dataset."""

import re
from collections.abc import Callable
from typing import NotRequired, cast

from dp_sweeps.commands.command import Command, Warned, console, say, show_rows
from dp_sweeps.options import AnyPath, argument, callback, option
from dp_sweeps.preparation.options import Inputs, Options
from dp_sweeps.spec import InputError, flag, show_count
from dp_sweeps.store.files import locate, refuse_job_tempdir
from dp_sweeps.store.workspace import Workspace, in_a_job

_FOR_THE_OPERATOR = ("records", "sequences", "tokens", "loss_tokens", "fingerprint")
_WITHHELD = (
    "A job's log shows no count of sensitive text but N, and no warning about it. Prepare it elsewhere for "
    "those."
)


class PrepareResult(Warned):
    path: str
    name: str
    public: bool
    records: int
    individuals: int
    unit: str
    sequences: int
    eval_sequences: int
    tokens: int
    loss_tokens: int
    seq_len: int
    tokenizer: str
    vocab_size: int
    fingerprint: str
    unigram_loss: NotRequired[float | None]  # of public text
    doubts: list[str]  # those of the warnings that are about which text is whose


class PrepareCommand(Options, Command):
    """Turn text, chats or labelled text into a dataset of token sequences.

    An individual is a value of `user_column`, or else one record. Sensitive text needs `user_column` or
    `one_record_each`. With `RAY_ADDRESS` set, that cluster tokenises a large corpus into the same dataset.

    `inputs` may also be a DataFrame, a Series, a `datasets.Dataset` or any iterable of records.

    The counts include the evaluation split. Those of sensitive text are for the operator alone: of the
    whole result, only `individuals` and the settings may be logged or published.
    """

    positional = ("inputs", "out")

    inputs: Inputs = argument(
        "INPUT...", "Files, folders or globs: .txt, .jsonl, .json, .csv, .tsv, .xlsx, .parquet, .arrow."
    )
    out: AnyPath = option("The dataset's folder.", metavar="DIR")
    progress: Callable[[int], None] = callback("Called with the number of tokens written so far.")

    def run(self, adapt: Callable[[Options], Options] | None = None) -> PrepareResult:
        from dp_sweeps.cluster import encode_on_cluster, joins
        from dp_sweeps.data.dataset import Dataset
        from dp_sweeps.data.sketch import sketch_of
        from dp_sweeps.ledger.overlap import refuse_as_public
        from dp_sweeps.ledger.pointer import remember
        from dp_sweeps.preparation.prepare import encode_here, prepare_dataset
        from dp_sweeps.preparation.vocabulary import origin_of

        path = refuse_job_tempdir(locate(self.out).resolve(), "The dataset")
        options = Options.checked({"name": path.name} | self.given(Options), "prepare")
        options = adapt(options) if adapt else options.for_inputs(self.inputs)
        if not options.public and (learned_from := origin_of(options).learned_from):
            what = f"The text that the vocabulary in {options.tokenizer} was learned from"
            refuse_as_public(learned_from, Workspace.at(None), what, "Use another tokenizer.")
        mapper = encode_on_cluster if joins() else encode_here
        manifest, doubts, warnings = prepare_dataset(self.inputs, path, options, mapper, self.progress)
        eval_sequences = manifest.eval.sequences if manifest.eval else 0
        stated = {"name", "public", "records", "individuals", "unit", "seq_len", "tokenizer", "vocab_size"}
        result = manifest.model_dump(include={*stated, "fingerprint"}) | {
            "path": str(path),
            "sequences": manifest.train.sequences + eval_sequences,
            "eval_sequences": eval_sequences,
            "tokens": sum(manifest.shards),
            "loss_tokens": manifest.loss_tokens or 0,
            "doubts": doubts,
            "warnings": doubts + warnings,
        }
        if manifest.public:
            result["unigram_loss"] = manifest.unigram_loss
        else:
            remember(manifest.name, sketch_of(Dataset(path, manifest)))
            if in_a_job():  # Others than the operator may read a job's log.
                result |= dict.fromkeys(_FOR_THE_OPERATOR) | {
                    "doubts": [],
                    "warnings": [_WITHHELD],
                }
        return cast(PrepareResult, result)

    def run_in_terminal(self) -> PrepareResult:
        with console(stderr=True).status("Reading the text") as status:
            return self.changed(
                progress=lambda count: status.update(f"{show_count(count)} tokens written")
            ).run()

    @staticmethod
    def show(result: PrepareResult) -> None:
        if result["records"] is None:
            say(f"Prepared the text of {result['individuals']:,} individuals in {result['path']}")
            return
        held_out = (
            f", {result['eval_sequences']:,} of them for evaluation" if result["eval_sequences"] else ""
        )
        learned = result["loss_tokens"]
        rows = {
            "Records": f"{result['records']:,}",
            "Individuals": f"{result['individuals']:,} ({show_unit(result['unit'])})",
            "Sequences": f"{result['sequences']:,} of up to {result['seq_len']:,} tokens{held_out}",
            "Tokens": f"{result['tokens']:,}"
            + (f", of which {learned:,} bear loss" if 0 < learned < result["tokens"] else ""),
            "Tokenizer": f"{result['tokenizer']} (vocabulary of {result['vocab_size']:,})",
        }
        if result["public"]:
            rows["Unigram loss"] = (
                f"{result['unigram_loss']:.3f} (a model that uses context should get below it)"
            )
        rows["Fingerprint"] = result["fingerprint"]
        say(
            f"Prepared {'public' if result['public'] else 'sensitive'} text in {result['path']}", style="bold"
        )
        show_rows(rows.items(), 14)
        if not result["public"]:
            say("Keep the fingerprint and the counts to yourself: only the number of individuals is public.")


def name_of(first_input: str, given: str | None) -> str:
    """The ledger's name for text that another command prepares. It is also a folder's name."""
    if given is None:
        stem = locate(first_input).name.partition(".")[0]
        return re.sub(r"[^\w-]+", "-", stem, flags=re.ASCII).strip("-")[:80] or "sensitive"
    if not re.fullmatch(r"\w[\w.-]{0,79}", given):
        allowed = "Use up to 80 letters, digits, '-', '_' and '.'."
        raise InputError(f"{given!r} cannot be the {flag('name')}. {allowed}", "name")
    return given


def show_unit(unit: str) -> str:
    kind, _, detail = unit.partition(":")
    return f"values of {detail!r}" if kind == "column" else f"one for each {detail or kind}"
