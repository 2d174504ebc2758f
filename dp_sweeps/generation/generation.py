"""Generate synthetic records with a private model, and write them beside the model's privacy statement.

The records depend on the sensitive data only through the model's weights, so they cost no further ε.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from dp_sweeps.data.cells import Example, InputFile, Row, as_label, class_numbers
from dp_sweeps.data.chats import Chat, completed, from_pair
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.readers import NoColumn, Reading, read_rows
from dp_sweeps.data.sketch import Sketcher
from dp_sweeps.generation import GenerateOptions
from dp_sweeps.generation.journal import journal_for
from dp_sweeps.generation.output import check_out, publish
from dp_sweeps.generation.writer import NO_PROMPT, Writer, in_turn
from dp_sweeps.ledger.overlap import refuse_as_public
from dp_sweeps.models.pretrained import Fetched
from dp_sweeps.privacy.statement import JSON_FILE, Statement
from dp_sweeps.privacy.verification import compare_files, listing, verify_statement
from dp_sweeps.spec import InputError, flag, parse_number, suggestion
from dp_sweeps.spec.numbers import Number
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import Location, StrPath
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.training.placement import Placement

_USUAL_COLUMNS = ("prompt", "messages", "text")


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
    chats = [NO_PROMPT]
    if prompt_files is not None:
        chats = _public_prompts(prompt_files, out, options, workspace, warnings)
    elif options.prompt_column or options.format or options.encoding:
        raise InputError(f"The options that say how to read prompts need {flag('prompts')}.", "prompts")
    with model as fetched:
        statement, notices = statement_of(Path(fetched.address), fetched.name)
        statement = statement.changed(public_prompts=prompt_files is not None)
        check_out(out, [statement.run])
        writer = Writer(fetched, options, Placement.of(execution))
        shares = _shares_of(options.label_shares, writer.framing.labels)
        prompts = writer.prompts(chats)
    for label in shares:  # This refuses a prompt that is too long.
        writer.input_for(label, max(prompts, key=lambda prompt: len(prompt.ids)))
    turns = islice(in_turn(shares), options.count)
    requests = ((label, prompts[before % len(prompts)]) for label, before in turns)
    settings = options.model_dump(include={"count", "temperature", "top_p", "max_tokens", "seed"})
    asked = [statement.weights_sha256, str(out), settings, shares, [prompt.ids for prompt in prompts]]
    labels: Counter[str | None] = Counter()
    cut_short = 0
    with journal_for(asked, options.seed) as journal:
        progress(journal.count)
        for _ in writer.filling(journal, requests):
            progress(journal.count)
        for batch in journal.batches():
            labels.update(record.get("label") for record in batch)
            cut_short += sum(record["cut_short"] for record in batch)
        files = publish(journal.batches(), out, statement)
    if cut_short:
        cause = f"Raise {flag('max_tokens')} if the model has room, or leave out those marked `cut_short`."
        if not writer.framing.seq_len:
            cause = "This model never learned to stop. Prepare its text again, and train anew."
        warnings.append(f"{cut_short:,} of {options.count:,} records were cut short. {cause}")
    if writer.prompted and prompt_files is None:
        warnings.append(f"These are replies to an empty prompt. For others, give public {flag('prompts')}.")
    return {
        **files,
        "count": labels.total(),
        "cut_short": cut_short,
        "labels": {label: labels[label] for label in writer.framing.labels},
        "seed": journal.seed,
        "model": fetched.name,
        "public_prompts": statement.public_prompts,
        **statement.reported,
        "warnings": warnings + notices,
    }


def statement_of(folder: Path, shown_as: str) -> tuple[Statement, list[str]]:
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


def _public_prompts(
    given: Sequence[StrPath], out: Location, options: GenerateOptions, home: Workspace, warnings: list[str]
) -> list[Chat]:
    """Read the prompts, and refuse them unless they are declared public and share no sensitive text."""
    remedy = f"{flag('prompts')} takes a file, not the prompt itself. Put one on each line of a .txt file."
    files = find_files(given, options.format, warnings, remedy, options.encoding)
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
    sketcher.add([chat.text for chat in chats])
    remedy = "The records would repeat those people's own words. Write other prompts."
    refuse_as_public(sketcher.sketch(), home, "The file of prompts", remedy)
    return chats


def _prompts_in(file: InputFile, column: str | None, warnings: list[str]) -> list[Chat]:
    """A prompt is a string or a list of messages. Replies at the end of a list are dropped."""

    def prompt_in(row: Row) -> Example:
        (cell,) = row.cells
        chat = completed(from_pair(cell.strip() if file.format == "text" else cell, None, row.place), row)
        while chat.messages and chat.messages[-1].role == "assistant":
            chat = chat._replace(messages=chat.messages[:-1])
        return Example(chat.text, content=chat)

    def read(name: str) -> list[Chat]:
        columns = {"text_column": None} if file.format == "text" and not column else {"prompt_column": name}
        rows = read_rows(file, Reading(True, columns, warnings=warnings), prompt_in)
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
