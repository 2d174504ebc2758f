"""Read a privacy statement, and verify it: recompute its figures, and check its model's files.

This is the only module that knows the older versions of a statement. It checks a file by the rules of the
version that wrote it, and returns a statement of the present version.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.mechanism import ColumnNormError
from dp_sweeps.privacy.statement import JSON_FILE, STATEMENT, TEXT_FILE, Statement, contradictions, rederive
from dp_sweeps.privacy.statement_text import markdown
from dp_sweeps.privacy.summary import Headline, summarise
from dp_sweeps.spec import InputError, RunError, as_input_error
from dp_sweeps.store.files import Location, checksum, local_copy, names_in, names_under, sha256_of

WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|npz|pkl)")
# Files that decide which weights a library loads from a folder.
_LOADED = re.compile(rf"(?!\.git/|\.cache/)({_WEIGHTS.pattern}|.*\.index\.json|adapter_config\.json)")
_MOST_NAMED = 8
_MAX_BYTES = 10**7
_PRESENT_FIGURES = 3  # Later versions only add noisy counts and side releases, and reword the text.
# The fields that each older version lacks or words differently. Its checksum still protects their wording.
_SINCE_VERSION_3 = ("notices", "not_covered", "headline.basis", "ledger.notices", "ledger.odometer")
_SINCE_VERSION_2 = ("headline", "composed_epsilon", "replace_one_epsilon", "true_positive_rates")
_NOT_COMPARED = {1: _SINCE_VERSION_2 + _SINCE_VERSION_3, 2: _SINCE_VERSION_3}
_FIGURE = re.compile(r"[εδ] = (\d+(?:\.\d+)?(?:e[+-]?\d+)?)")


class Verified(NamedTuple):
    statement: Statement  # recomputed, in the present version
    stated_headline: Headline  # In version 2 this can be lower than the recomputed headline.
    warnings: list[str]


def verify_statement(path: Location) -> Verified:
    """Recompute a statement. A `RunError` names each figure that differs, or an edit to its Markdown text."""
    stated, version, intact = _read(path)
    recomputed = _recompute(stated, path)
    expected, warnings = _as_version_2(recomputed) if version == 2 else (recomputed, [])
    problems = contradictions(stated)
    for name, was, now in _differences(stated.model_dump(mode="json"), expected.model_dump(mode="json")):
        difference = f"{name}: stated as {was!r}, recomputed as {now!r}"
        if name == "accountant":
            warnings.append(f"The statement was made with {was!r}, and checked with {now!r}.")
        elif intact and _is_round_off(name, was, now):
            warnings.append(f"{difference}. Machines can round the last digit differently; use the larger.")
        elif not name.startswith(_NOT_COMPARED.get(version, ())):
            problems.append(difference)
    if not intact:
        problems.append("checksum: the file was edited after it was written")
    if problems:
        raise RunError(
            f"{path} does not hold. These figures, or the mechanism, delta or ledger that they come from, "
            "were changed:\n  " + "\n  ".join(problems + warnings)
        )
    text = path.with_suffix(".md")
    if text.is_file() and not _is_text_of(text.read_text("utf-8-sig", "replace"), stated, version):
        raise RunError(f"{text} was edited: it is not the text of {path.name}. Restore it, or remove it.")
    return Verified(recomputed, recomputed.headline if version == 1 else stated.headline, warnings)


def read_statement(path: Location) -> Statement:
    """Read a statement without verifying it. One of an older version is upgraded by recomputing it."""
    stated, version, _ = _read(path)
    return stated if version >= _PRESENT_FIGURES else _recompute(stated, path)


def _as_version_2(statement: Statement) -> tuple[Statement, list[str]]:
    """What version 2 should have stated, with a warning if its headline claimed too much.

    Without a lifetime budget, its headline assumed that all the runs were fixed in advance.
    """
    ledger = statement.ledger
    if not ledger.sweeps and any(budget.holds for budget in ledger.budgets):
        return statement, []
    headline = Headline(epsilon=statement.composed_epsilon, delta=statement.delta, basis="")
    warning = (
        "This statement's headline holds only if its runs were all fixed in advance. However they "
        f"were chosen, {statement.headline.figures} holds. Quote that."
    )
    return statement.changed(headline=headline), [warning] if ledger.odometer else []


def _read(path: Location) -> tuple[Statement, int, bool]:
    """The statement as the file has it, its version, and whether its checksum matches."""
    if path.suffix == ".md":
        raise InputError(f"{path} is the statement's text. Give its JSON: {path.with_suffix('.json')}.")
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is not a privacy statement: it is over {_MAX_BYTES:,} bytes.")
    body = STATEMENT.read(path)
    version = json.loads(path.read_bytes())["version"]
    intact = body.pop("checksum", None) == checksum(body)
    if version == 2 and "headline" not in body:  # The first files of version 2 only added bands to version 1.
        version = 1
    if version == 1:  # It has no headline, and its text opens with the run's own guarantee.
        body["headline"] = {"epsilon": body.get("epsilon"), "delta": body.get("delta"), "basis": ""}
    with as_input_error(str(path)):
        return _parse(body, path), version, intact


def _parse(body: dict[str, Any], path: Location) -> Statement:
    """Coefficients with a norm above 1 are a `RunError`: they make a statement false, not just malformed."""
    try:
        return Statement.model_validate(body)
    except ValidationError as error:
        for problem in error.errors():
            if isinstance(cause := problem.get("ctx", {}).get("error"), ColumnNormError):
                name = ".".join(map(str, problem["loc"]))
                raise RunError(f"{path} does not hold. In {name}, {cause}") from None
        raise


def _recompute(stated: Statement, path: Location) -> Statement:
    old = stated.ledger
    runs = [(run, run.recorded) for run in old.runs]
    for mechanism in (stated.mechanism, *(run.mechanism for run in old.runs)):
        limits.check_within("noise_multiplier", mechanism.noise_multiplier, limits.NOISE_MULTIPLIER)
    with as_input_error(str(path)):
        ledger = summarise(old.unit, runs, old.counts, old.sweeps, old.budgets, old.total.delta, {})
        return rederive(stated, ledger)


def _is_text_of(text: str, stated: Statement, version: int) -> bool:
    """Whether `text` is the statement's Markdown.

    Older versions are worded differently. Their text must open with the headline, and hold no ε or δ that is
    not the statement's.
    """
    if version == STATEMENT.version:
        return text.replace("\r\n", "\n") == markdown(stated)
    found = [float(figure) for figure in _FIGURE.findall(text)]
    own = [float(figure) for figure in _FIGURE.findall(markdown(stated))]
    return found[:2] == own[:2] and set(found) <= set(own)


def _differences(was: Any, now: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, list) and isinstance(now, list):
        was, now = dict(enumerate(was)), dict(enumerate(now))
    if isinstance(was, dict) and isinstance(now, dict):
        for key in now | was:
            yield from _differences(was.get(key), now.get(key), f"{name}.{key}".removeprefix("."))
    elif was != now:
        yield name, was, now


def _is_round_off(name: str, was: Any, now: Any) -> bool:
    """Whether two values of ε differ by one in their last digit, as they can between machines."""
    if not (name.endswith("epsilon") and isinstance(was, float) and isinstance(now, float)):
        return False
    return limits.round_up(math.nextafter(min(was, now), math.inf)) == max(was, now)


def hashes_of(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file in a model's folder, except the statement's own two files."""
    return {name: sha256_of(folder / name) for name in _names(folder)}


class Comparison(NamedTuple):
    """The names of the files in which a folder differs from its statement."""

    changed: list[str]
    absent: list[str]
    extra: list[str]

    @property
    def weights_at_fault(self) -> list[str]:
        """The differences that could make the folder load other weights than the statement's."""
        unchecked = [name for name in (*self.absent, *self.extra) if _LOADED.fullmatch(name.lower())]
        return [name for name in self.changed if _WEIGHTS.fullmatch(name.lower())] + unchecked

    def warnings(self, folder: Location) -> list[str]:
        warnings = []
        if self.absent:
            warnings.append(f"Absent from {folder}, and so not checked: {listing(self.absent)}.")
        if self.extra:
            warnings.append(
                f"The statement does not cover these extra files in {folder}: {listing(self.extra)}."
            )
        return warnings


def has_weights(folder: Location) -> bool:
    return any(_WEIGHTS.fullmatch(name.lower()) for name in names_in(folder))


def compare_files(statement: Statement, folder: Location) -> Comparison:
    names = _names(folder)
    listed = statement.files
    if not listed:  # A statement of version 1 has only the hash of the weights.
        listed = {WEIGHTS_FILE: statement.weights_sha256}
        names = [name for name in names if _LOADED.fullmatch(name.lower())]
    return Comparison(
        changed=[name for name in listed if name in names and _hash(folder / name) != listed[name]],
        absent=[name for name in listed if name not in names],
        extra=[name for name in names if name not in listed],
    )


def _names(folder: Location) -> list[str]:
    names = set(names_under(folder)) - {JSON_FILE, TEXT_FILE}
    return sorted(names, key=lambda name: (name.startswith("."), name))


def _hash(file: Location) -> str:
    with local_copy(file) as copy:
        return sha256_of(copy)


def listing(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + rest
