"""Generate synthetic records with a private model, and write them beside the model's privacy statement.

The records depend on the sensitive data only through the model's weights, so they cost no further ε.
"""

import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

import numpy as np
import torch

from dp_sweeps.data.chats import Chat, Message
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.split import ModelFraming, framing_of
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.generation import GenerateOptions
from dp_sweeps.generation.decoding import Decoder
from dp_sweeps.generation.prompts import (
    Prompt,
    encoded,
    in_turn,
    read_prompts,
    shares_of,
)
from dp_sweeps.ledger.overlap import refuse_as_public
from dp_sweeps.models.pretrained import Fetched, classes_of, is_causal, load_export, longest_input
from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE, Statement
from dp_sweeps.privacy.verification import compare_files, listing, read_statement, verify_statement
from dp_sweeps.spec.errors import InputError, RunError, flag
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import Location, StrPath, replacing
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tasks import task_of
from dp_sweeps.training.placement import Placement

_DEFAULT_MAX_TOKENS = 128  # for a model that does not say how long its training sequences were
_NO_PROMPT = Chat((Message("user", "", learned=False),), False, "The empty prompt")


class _Request(NamedTuple):
    label: str | None
    prompt: Prompt
    ids: list[int]  # the model's whole input


@dataclass(frozen=True)
class _Writer:
    """A loaded model, which writes records in the format that it was trained on."""

    decoder: Decoder
    tokenizer: TextTokenizer
    framing: ModelFraming
    longest: int | None  # the most tokens that the model takes as input

    @classmethod
    def load(cls, fetched: Fetched, options: GenerateOptions, device: torch.device) -> Self:
        folder = Path(fetched.address)
        name = fetched.name
        model, missing = load_export(fetched.address, fetched.base)
        if classes_of(model.config):
            raise InputError(
                f"{name} is a classifier, which writes no text. To generate for each label, train a decoder "
                "with `task: generate` beside `pretrained`."
            )
        if not is_causal(model.config):
            raise InputError(
                f"{name} is a masked language model, which writes no text. Train with `variant: decoder`, or "
                "from a decoder's weights."
            )
        if missing:
            raise InputError(f"The model {name} lacks some of its weights, such as {missing[0]}.")
        tokenizer = load_tokenizer(str(folder))
        special = tokenizer.special
        framing = framing_of(folder) or ModelFraming(start=(special.cls,), end=(special.sep,))
        text = sorted(set(range(tokenizer.vocab_size)) - {*special.all, *framing.end})
        decoder = Decoder(model.to(device).eval(), text, framing.end, options.temperature, options.top_p)
        return cls(decoder, tokenizer, framing, longest_input(model))

    def request(self, label: int, prompt: Prompt) -> _Request:
        framing = self.framing
        if task_of(framing).prompted:
            return _Request(None, prompt, prompt.ids)
        if not framing.labels:
            return _Request(None, prompt, [*framing.start, *prompt.ids])
        ids = [*framing.start, *framing.label_prompts[label], *prompt.ids]
        return _Request(framing.labels[label], prompt, ids)

    def room(self, request: _Request, most: int) -> int:
        """How many tokens may be generated. The last one is never fed back, so it needs no position."""
        if self.longest and len(request.ids) > self.longest:
            raise InputError(
                f"{request.prompt.chat.place} comes to {len(request.ids):,} tokens, and the model takes at "
                f"most {self.longest:,}. Shorten it."
            )
        return min(most, self.longest + 1 - len(request.ids)) if self.longest else most

    def record(self, request: _Request, ids: list[int]) -> dict[str, Any]:
        prompt = request.prompt
        decode = self.tokenizer.decode
        labelled = {} if request.label is None else {"label": request.label}
        if prompt.chat is _NO_PROMPT:
            return {"text": decode(ids).strip(), **labelled}
        if self.framing.templated:
            turns = [{"role": message.role, "content": message.content} for message in prompt.chat.messages]
            return {"messages": [*turns, {"role": "assistant", "content": decode(ids).strip()}]}
        if task_of(self.framing).prompted:
            return {"prompt": prompt.text, "completion": decode(ids)}
        # A token may decode differently at the start of a text, so decode it together with its prompt.
        start = prompt.text.strip()
        rest = decode(prompt.ids + ids)[len(decode(prompt.ids)) :]
        return {"text": start + rest, **labelled, "prompt": start, "completion": rest}


def generate_records(
    model: AbstractContextManager[Fetched],
    prompt_files: Sequence[StrPath] | None,
    out: Location,
    options: GenerateOptions,
    execution: Execution,
    workspace: Workspace,
    progress: Callable[[int], None],
) -> dict[str, Any]:
    """Write the records to `out`. All input is checked before the first token is sampled."""
    warnings: list[str] = []
    chats = _chats(prompt_files, out, options, workspace, warnings)
    device = Placement.of(execution).device
    seed = secrets.randbits(32) if options.seed is None else options.seed
    with model as fetched:
        statement, notices = _statement_of(Path(fetched.address), fetched.name)
        statement = statement.model_copy(update={"public_prompts": prompt_files is not None})
        with _writing(out, statement) as file:
            writer = _Writer.load(fetched, options, device)
            shares = shares_of(options.label_shares, writer.framing.labels)
            prompts = encoded(chats, writer.framing, writer.tokenizer)
            most = options.max_tokens or writer.framing.seq_len or _DEFAULT_MAX_TOKENS
            for label in shares:
                writer.room(writer.request(label, max(prompts, key=lambda prompt: len(prompt.ids))), most)
            turns = islice(in_turn(shares), options.count)
            requests = (writer.request(label, prompts[before % len(prompts)]) for label, before in turns)
            labels: Counter[str | None] = Counter()
            cut_short = 0
            progress(0)
            for batch in _batches(writer, requests, most, seed, options.batch_size):
                file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in batch)
                labels.update(record.get("label") for record in batch)
                cut_short += sum(record["cut_short"] for record in batch)
                progress(labels.total())
    warnings += _advice(writer.framing, options, chats, labels, len(shares), cut_short)
    json_path, text_path = _statement_paths(out)
    return {
        "path": str(out),
        "count": labels.total(),
        "cut_short": cut_short,
        "labels": {label: labels[label] for label in writer.framing.labels},
        "seed": seed,
        "model": fetched.name,
        "public_prompts": statement.public_prompts,
        "statement": str(json_path),
        "statement_text": str(text_path),
        **statement.reported,
        "warnings": warnings + notices,
    }


def _chats(
    given: Sequence[StrPath] | None,
    out: Location,
    options: GenerateOptions,
    workspace: Workspace,
    warnings: list[str],
) -> list[Chat]:
    if given is None:
        if options.prompt_column or options.format:
            raise InputError(
                f"{flag('prompt_column')} and {flag('format')} describe a file of prompts. "
                f"Give it as {flag('prompts')}.",
                field="prompts",
            )
        return [_NO_PROMPT]
    remedy = f"{flag('prompts')} takes a file, not the prompt itself. Put one on each line of a .txt file."
    files = find_files(given, options.format, warnings, remedy)
    if any(file.path.resolve() == out.resolve() for file in files):
        raise InputError(f"{out} holds the prompts. Choose another {flag('out')}.", field="out")
    if not options.public:
        raise InputError(
            "The records repeat their prompts, and no guarantee covers those. If no prompt comes from the "
            f"people in the sensitive data, declare that with {flag('public', True)}, which the statement "
            "records.",
            field="public",
        )
    chats, sketch = read_prompts(files, options.prompt_column, warnings)
    remedy = "The records would repeat those people's own words. Write other prompts."
    refuse_as_public(sketch, workspace, "The file of prompts", remedy)
    return chats


def _batches(
    writer: _Writer, requests: Iterator[_Request], most: int, seed: int, size: int
) -> Iterator[list[dict[str, Any]]]:
    """Each record's random numbers depend only on the seed and its position, and not on the batch size."""
    numbered = enumerate(requests)
    while batch := dict(islice(numbered, size)):
        try:
            made = writer.decoder.continuations(
                [request.ids for request in batch.values()],
                [writer.room(request, most) for request in batch.values()],
                [np.random.default_rng([seed, number]) for number in batch],
            )
        except torch.OutOfMemoryError:
            raise RunError(
                f"The GPU ran out of memory. Lower {flag('batch_size')} or {flag('max_tokens')}."
            ) from None
        pairs = zip(batch.values(), made, strict=True)
        yield [writer.record(request, ids) | {"cut_short": not ended} for request, (ids, ended) in pairs]


def _advice(
    framing: ModelFraming,
    options: GenerateOptions,
    chats: list[Chat],
    labels: Counter,
    asked: int,
    cut_short: int,
) -> Iterator[str]:
    if cut_short:
        cause = (
            f"Raise {flag('max_tokens')} if the model has room, or leave out those marked `cut_short`."
            if framing.seq_len
            else "This model never learned to stop. Prepare its text again and train anew for one that does."
        )
        yield f"{cut_short:,} of {options.count:,} records were cut short before their end token. {cause}"
    if task_of(framing).prompted and chats[0] is _NO_PROMPT:
        yield (
            "This model learned only to reply, so these are replies to an empty prompt. For others, write "
            f"prompts that come from no one in the data, and give them as {flag('prompts')} with "
            f"{flag('public', True)}."
        )
    used = max(labels.values())
    remedy = f"Raise {flag('count')} for the others."
    if used < len(chats):
        yield f"Only the first {used:,} of {len(chats):,} prompts were used. {remedy}"
    if len(labels) < asked:
        yield f"Only {len(labels):,} of {asked:,} labels have a record. {remedy}"
    if options.temperature == 0 and used > len(chats):
        yield f"With {flag('temperature', 0)}, records with the same prompt and label are the same."


def _statement_of(folder: Path, shown_as: str) -> tuple[Statement, list[str]]:
    """Verify a model's statement against its weights. Return the recomputed statement and any warnings."""
    if not (folder / JSON_FILE).is_file():
        raise InputError(
            f"{shown_as} has no {JSON_FILE}, so no guarantee would cover its text. "
            "Give a model that `dp-sweeps train` exported."
        )
    statement, _, warnings = verify_statement(folder / JSON_FILE)
    compared = compare_files(statement, folder)
    if wrong := compared.weights_at_fault:
        raise InputError(
            f"The statement in {shown_as} is for other weights: {wrong[0]} is missing, changed or extra. "
            "Give the folder as `dp-sweeps train` exported it."
        )
    if compared.changed:  # The guarantee depends only on the weights, so this is no error.
        warnings.append(
            f"These files of {shown_as} were changed after its export: {listing(compared.changed)}."
        )
    return statement, [*statement.notices, *warnings, *compared.warnings(folder)]


def _statement_paths(out: Location) -> tuple[Location, Location]:
    """The statement's JSON and Markdown files. They are named after `out`, since a folder may hold many."""
    return out.with_suffix(f".{JSON_FILE}"), out.with_suffix(f".{TEXT_FILE}")


@contextmanager
def _writing(out: Location, statement: Statement) -> Iterator[TextIO]:
    """Open a file that becomes `out` if the block succeeds. Only this model's own records are overwritten."""
    json_path, _ = _statement_paths(out)

    def check() -> None:
        taken = out.is_dir() or (out.is_file() and out.stat().st_size > 0)
        if taken and not (json_path.is_file() and read_statement(json_path).run == statement.run):
            raise InputError(
                f"{out} exists, and this model did not generate it. Choose another {flag('out')}.",
                field="out",
            )

    check()
    if isinstance(out, S3Path):
        out.parent.check_writable()
    with replacing(out) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield file
        check()  # Sampling may have taken hours.
        # The statement goes first, so that the records are never there without it.
        statement.write(json_path)
