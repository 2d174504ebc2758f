"""Generate synthetic records with a private model, and write them beside the model's privacy statement.

The records depend on the sensitive data only through the model's weights, so they cost no further ε.
"""

import heapq
import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dp_sweeps.data.cells import Example, InputFile, Row, as_label, class_numbers
from dp_sweeps.data.chats import Chat, Message, from_pair
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.readers import NoColumn, Reading, read_rows
from dp_sweeps.data.sketch import Sketcher
from dp_sweeps.data.split import ModelFraming, framing_of
from dp_sweeps.data.tokenizer import load_tokenizer
from dp_sweeps.generation import GenerateOptions
from dp_sweeps.generation.decoding import Decoder
from dp_sweeps.ledger.overlap import refuse_as_public
from dp_sweeps.models.pretrained import Fetched, classes_of, is_causal, load_export, longest_input
from dp_sweeps.privacy.statement import JSON_FILE, TEXT_FILE, Statement
from dp_sweeps.privacy.statement_text import write_statement
from dp_sweeps.privacy.verification import compare_files, listing, read_statement, verify_statement
from dp_sweeps.spec import InputError, RunError, flag, parse_number, suggestion
from dp_sweeps.spec.numbers import Number
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import Location, StrPath, replacing
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tasks import task_of
from dp_sweeps.tasks.chat import ChatEncoder
from dp_sweeps.training.placement import Placement

_DEFAULT_MAX_TOKENS = 128  # for a model that does not say how long its training sequences were
_NO_PROMPT = Chat((Message("user", "", learned=False),), False, "The empty prompt")
_USUAL_COLUMNS = ("prompt", "messages", "text")
_ANY_REPLY = Message("assistant", "A", learned=True)
_UNCUT = 2**31


class _Prompt(NamedTuple):
    chat: Chat  # the turns before the reply; a plain prompt is one turn of the user's
    ids: list[int]  # for a chat, the model's whole input; for plain text, only the text's own tokens


class _Writer:
    """A loaded model, which writes records in the format that it was trained on."""

    def __init__(self, fetched: Fetched, options: GenerateOptions, device: torch.device) -> None:
        model, missing = load_export(fetched.address, fetched.base)
        if classes_of(model.config) or not is_causal(model.config):
            kind = "classifier" if classes_of(model.config) else "masked language model"
            raise InputError(
                f"{fetched.name} is a {kind}, which writes no text. Train with `variant: decoder`, or from a "
                "decoder's weights, with `task: generate` beside `pretrained` if the text has labels."
            )
        if missing:
            raise InputError(f"The model {fetched.name} lacks some of its weights, such as {missing[0]}.")
        self._tokenizer = load_tokenizer(fetched.address)
        special = self._tokenizer.special
        framing = framing_of(Path(fetched.address)) or ModelFraming(start=(special.cls,), end=(special.sep,))
        text = sorted(set(range(self._tokenizer.vocab_size)) - {*special.all, *framing.end})
        self._decoder = Decoder(model.to(device), text, framing.end, options.temperature, options.top_p)
        self._longest = longest_input(model) or _UNCUT
        self._most = options.max_tokens or framing.seq_len or _DEFAULT_MAX_TOKENS
        self.framing = framing
        self.prompted = task_of(framing).prompted

    def prompts(self, chats: list[Chat]) -> list[_Prompt]:
        """A chat gets the tokens that would precede a reply in training."""
        listed = next((chat for chat in chats if chat.templated), None)
        if listed and not self.framing.templated:
            raise InputError(f"{listed.place} has a list of messages, and this model takes only text.")
        if self.prompted:
            answered = [chat._replace(messages=(*chat.messages, _ANY_REPLY)) for chat in chats]
            tokens, lengths, _ = ChatEncoder(self._tokenizer, _UNCUT, self.framing.templated).encode(answered)
            rows = [row[: (row < 0).argmax()] for row in np.split(tokens, np.cumsum(lengths)[:-1])]
        else:
            tokens, lengths = self._tokenizer.encode([chat.text for chat in chats])
            rows = np.split(tokens, np.cumsum(lengths)[:-1])
        return [_Prompt(chat, row.tolist()) for chat, row in zip(chats, rows, strict=True)]

    def input_for(self, label: int, prompt: _Prompt) -> list[int]:
        start = () if self.prompted else self.framing.start
        ids = [*start, *(self.framing.label_prompts[label] if self.framing.labels else ()), *prompt.ids]
        if len(ids) > self._longest:
            raise InputError(
                f"{prompt.chat.place} comes to {len(ids):,} tokens, and the model takes at most "
                f"{self._longest:,}. Shorten it."
            )
        return ids

    def records(self, batch: dict[int, tuple[int, _Prompt]], seed: int) -> Iterator[dict[str, Any]]:
        """`batch` has each record's label and prompt, by the record's number, which seeds its draws."""
        inputs = [self.input_for(label, prompt) for label, prompt in batch.values()]
        # The last token is never fed back, so it needs no position.
        limits = [min(self._most, self._longest + 1 - len(ids)) for ids in inputs]
        draws = [np.random.default_rng([seed, number]) for number in batch]
        try:
            made = self._decoder.continuations(inputs, limits, draws)
        except torch.OutOfMemoryError:
            raise RunError(f"The GPU ran out of memory. Lower {flag('batch_size')}.") from None
        for (label, prompt), (ids, ended) in zip(batch.values(), made, strict=True):
            yield self._record(label, prompt, ids) | {"cut_short": not ended}

    def _record(self, label: int, prompt: _Prompt, ids: list[int]) -> dict[str, Any]:
        chat = prompt.chat
        decode = self._tokenizer.decode
        labelled = {"label": self.framing.labels[label]} if self.framing.labels else {}
        if chat is _NO_PROMPT:
            return {"text": decode(ids).strip(), **labelled}
        if self.framing.templated:
            turns = [{"role": message.role, "content": message.content} for message in chat.messages]
            return {"messages": [*turns, {"role": "assistant", "content": decode(ids).strip()}]}
        if self.prompted:
            return {"prompt": chat.messages[-1].content, "completion": decode(ids)}
        # A token may decode differently at the start of a text, so decode it together with its prompt.
        rest = decode(prompt.ids + ids)[len(decode(prompt.ids)) :]
        return {"text": chat.text + rest, **labelled, "prompt": chat.text, "completion": rest}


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
    chats = [_NO_PROMPT]
    if prompt_files is not None:
        chats = _public_prompts(prompt_files, out, options, workspace, warnings)
    elif options.prompt_column or options.format:
        raise InputError(f"{flag('prompt_column')} and {flag('format')} need {flag('prompts')}.", "prompts")
    device = Placement.of(execution).device
    seed = secrets.randbits(32) if options.seed is None else options.seed
    json_path = out.with_suffix(f".{JSON_FILE}")  # It is named after `out`, since a folder may hold many.
    labels: Counter[str | None] = Counter()
    cut_short = 0
    with model as fetched:
        statement, notices = _statement_of(Path(fetched.address), fetched.name)
        statement = statement.changed(public_prompts=prompt_files is not None)
        _check_replaceable(out, json_path, statement)
        with replacing(out) as scratch, scratch.open("w", encoding="utf-8") as file:
            writer = _Writer(fetched, options, device)
            shares = _shares_of(options.label_shares, writer.framing.labels)
            prompts = writer.prompts(chats)
            for label in shares:  # This refuses a prompt that is too long.
                writer.input_for(label, max(prompts, key=lambda prompt: len(prompt.ids)))
            turns = islice(_in_turn(shares), options.count)
            requests = enumerate((label, prompts[before % len(prompts)]) for label, before in turns)
            progress(0)
            while batch := dict(islice(requests, options.batch_size)):
                for record in writer.records(batch, seed):
                    print(json.dumps(record, ensure_ascii=False), file=file)
                    labels[record.get("label")] += 1
                    cut_short += record["cut_short"]
                progress(labels.total())
            _check_replaceable(out, json_path, statement)  # again, since sampling may have taken hours
            write_statement(statement, json_path)  # first, so that the records are never without it
    if cut_short:
        cause = f"Raise {flag('max_tokens')} if the model has room, or leave out those marked `cut_short`."
        if not writer.framing.seq_len:
            cause = "This model never learned to stop. Prepare its text again, and train anew."
        warnings.append(f"{cut_short:,} of {options.count:,} records were cut short. {cause}")
    if writer.prompted and prompt_files is None:
        warnings.append(f"These are replies to an empty prompt. For others, give public {flag('prompts')}.")
    return {
        "path": str(out),
        "count": labels.total(),
        "cut_short": cut_short,
        "labels": {label: labels[label] for label in writer.framing.labels},
        "seed": seed,
        "model": fetched.name,
        "public_prompts": statement.public_prompts,
        "statement": str(json_path),
        "statement_text": str(out.with_suffix(f".{TEXT_FILE}")),
        **statement.reported,
        "warnings": warnings + notices,
    }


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


def _check_replaceable(out: Location, json_path: Location, statement: Statement) -> None:
    """Only this model's own records are overwritten."""
    taken = out.is_dir() or (out.is_file() and out.stat().st_size > 0)
    if taken and not (json_path.is_file() and read_statement(json_path).run == statement.run):
        raise InputError(f"{out} exists, and this model did not generate it. Change {flag('out')}.", "out")
    if isinstance(out, S3Path):
        out.parent.check_writable()


def _public_prompts(
    given: Sequence[StrPath], out: Location, options: GenerateOptions, home: Workspace, warnings: list[str]
) -> list[Chat]:
    """Read the prompts, and refuse them unless they are declared public and share no sensitive text."""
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
    chats = [chat for file in files for chat in _prompts_in(file, options.prompt_column, warnings)]
    if not chats:
        raise InputError(f"{flag('prompts')} holds no prompt.", field="prompts")
    sketcher = Sketcher()
    sketcher.add(["\n".join(message.content for message in chat.messages) for chat in chats])
    remedy = "The records would repeat those people's own words. Write other prompts."
    refuse_as_public(sketcher.sketch(), home, "The file of prompts", remedy)
    return chats


def _prompts_in(file: InputFile, column: str | None, warnings: list[str]) -> list[Chat]:
    """A prompt is a string or a list of messages. Replies at the end of a list are dropped."""

    def prompt_in(row: Row) -> Example:
        (cell,) = row.cells
        chat = from_pair(cell.strip() if file.format == "text" else cell, None, row.place)
        while chat.messages and chat.messages[-1].role == "assistant":
            chat = chat._replace(messages=chat.messages[:-1])
        return Example(chat.text, content=chat)

    def read(name: str) -> list[Chat]:
        option = "text_column" if file.format == "text" and not column else "prompt_column"
        rows = read_rows(file, Reading(True, {option: name}, warnings=warnings), prompt_in)
        return [example.content for _, example, _ in rows if example.text]

    for name in () if column else _USUAL_COLUMNS:
        with suppress(NoColumn):
            return read(name)
    return read(column or _USUAL_COLUMNS[0])


def _shares_of(given: str | Mapping[str, Number] | None, labels: Sequence[str]) -> dict[int, float]:
    """The shares above 0, by label index. They are equal by default, since the data's own are secret."""
    if given is None:
        return dict.fromkeys(range(len(labels) or 1), 1.0)
    if not labels:
        raise _bad_shares("is for a model that was trained on labelled text. This one was not.")
    numbers = class_numbers(labels)
    shares: dict[int, float] = {}
    for label, share in given.items() if isinstance(given, Mapping) else _pairs(given):
        number = numbers.get(as_label(label))
        if number is None:
            hint = suggestion(str(label), labels) or f" It has: {', '.join(labels[:20])}."
            raise _bad_shares(f"names {label!r}, which is not a label of this model.{hint}")
        if number in shares:
            raise _bad_shares(f"names {label!r} twice.")
        shares[number] = parse_number(share)
    if min(shares.values(), default=0) < 0 or not any(shares.values()):
        raise _bad_shares("needs a share above 0, and none below.")
    return {number: share for number, share in sorted(shares.items()) if share}


def _bad_shares(problem: str) -> InputError:
    return InputError(f"{flag('label_shares')} {problem}", field="label_shares")


def _pairs(typed: str) -> list[tuple[str, str]]:
    parts = [part.rpartition("=") for part in typed.split(",") if part.strip()]
    if bare := [share for _, equals, share in parts if not equals]:
        raise _bad_shares(f"takes LABEL=SHARE with commas between, not {bare[0]!r}.")
    return [(label.strip(), share) for label, _, share in parts]


def _in_turn(shares: Mapping[int, float]) -> Iterator[tuple[int, int]]:
    """Yield labels without end, each with the number of times that it has already been yielded.

    The order is that of Sainte-Laguë's method, so the shares are close to right wherever the caller stops.
    """
    turns = sorted((1 / share, label, 0) for label, share in shares.items())
    while True:
        _, label, before = turns[0]
        yield label, before
        heapq.heapreplace(turns, ((2 * before + 3) / shares[label], label, before + 1))
