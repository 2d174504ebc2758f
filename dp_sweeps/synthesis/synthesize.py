"""From a trained generator to a synthetic file: count, write candidates, judge, choose, and give evidence."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.generation import GenerateOptions
from dp_sweeps.generation.generation import statement_of
from dp_sweeps.generation.journal import Journal, journal_for
from dp_sweeps.generation.output import EVIDENCE_FILE, beside, publish
from dp_sweeps.generation.writer import NO_PROMPT, Writer, in_turn
from dp_sweeps.models.pretrained import Fetched
from dp_sweeps.privacy.statement import TEXT_FILE
from dp_sweeps.privacy.statement_text import markdown
from dp_sweeps.spec import RunError
from dp_sweeps.store.files import Location, create_if_absent
from dp_sweeps.synthesis import selection
from dp_sweeps.synthesis.budget import CANDIDATES, COUNTS, EVIDENCE
from dp_sweeps.synthesis.evidence import MOST_COMPARED, evidence
from dp_sweeps.synthesis.judge import Judge
from dp_sweeps.synthesis.releases import Arrays, People, Releases, as_shares, one_hot
from dp_sweeps.synthesis.table import Table

_TOP_P = 0.95
_MOST_TRIES = 10  # for each record that is asked for, if most of what the generator writes is unusable


class Candidate(NamedTuple):
    text: str
    cell: int
    ended: bool


def synthesize(
    table: Table,
    model: AbstractContextManager[Fetched],
    judge: Judge,
    releases: Releases,
    out: Location,
    seconds: float,
    progress: Callable[[int], None],
) -> dict[str, Any]:
    """Candidates are written for about `seconds`. The kept ones are stored: the evidence is of those."""
    shares = _shares(table, releases)
    stored = releases.folder / "records.json"
    with model as fetched:
        statement, warnings = statement_of(Path(fetched.address), fetched.name)
        if not stored.is_file():
            releases.refuse_if_released(EVIDENCE, stored)
            writer = Writer(fetched, GenerateOptions(count=table.count, top_p=_TOP_P), judge.placement)
            with journal_for([statement.weights_sha256, shares.tolist()], None) as journal:
                _fill(journal, writer, table, shares, monotonic() + seconds, progress)
                best = _best(list(_usable(journal, table)), table, shares, judge, releases)
                create_if_absent(stored, json.dumps(best).encode())
    kept = [Candidate(*each) for each in json.loads(stored.read_bytes())]
    if len(kept) < table.count:
        warnings.append(f"The generator wrote only {len(kept):,} usable records. Give it more compute.")
    texts, cells, _ = zip(*kept, strict=True)
    figures = evidence(table, list(texts), np.array(cells), shares, releases)
    about = {"file": out.name, "count": len(kept), "statement_file": beside(out, TEXT_FILE).name}
    about |= {"is_labelled": bool(table.labels), "most_compared": MOST_COMPARED}
    about["seq_len"] = releases.dataset.manifest.seq_len
    page = markdown(statement, "synthesis/evidence.md.jinja", e=figures, **about)
    records = [record for each in kept if (record := table.record(*each))]
    return publish([records], out, statement, page) | {
        "count": len(kept),
        "evidence": figures | {"path": str(beside(out, EVIDENCE_FILE))},
        "warnings": warnings,
    }


def _shares(table: Table, releases: Releases) -> NDArray:
    """Each cell's share of the real text, in which each person counts once."""

    def release(people: People, noise_multiplier: float) -> Arrays:
        counts = people.noisy_sum(one_hot(people.cells_R, len(table.cells)), noise_multiplier)
        return {"shares": as_shares(counts, len(people.held_out_P))}

    return releases.once(COUNTS, release)["shares"] if len(table.cells) > 1 else np.ones(1)


def _cells_in_turn(shares: NDArray, count: int) -> list[int]:
    turns = in_turn({cell: share for cell, share in enumerate(shares.tolist()) if share})
    return [cell for cell, _ in islice(turns, count)]


def _fill(
    journal: Journal,
    writer: Writer,
    table: Table,
    shares: NDArray,
    deadline: float,
    progress: Callable[[int], None],
) -> None:
    (prompt,) = writer.prompts([NO_PROMPT])
    requests = ((cell, prompt) for cell in _cells_in_turn(shares, _MOST_TRIES * table.count))
    batches = writer.filling(journal, requests)
    usable = sum(1 for _ in _usable(journal, table))
    fewest, most = (math.ceil(factor * table.count) for factor in CANDIDATES)
    while usable < (most if monotonic() < deadline else fewest) and (batch := next(batches, None)):
        usable += sum(bool(table.record(each["text"], 0, not each["cut_short"])) for each in batch)
        progress(journal.count)


def _usable(journal: Journal, table: Table) -> Iterator[Candidate]:
    numbers = {table.name_of(cell): number for number, cell in enumerate(table.cells)}
    for batch in journal.batches():
        candidates = (
            Candidate(each["text"], numbers[each["label"]], not each["cut_short"]) for each in batch
        )
        yield from (each for each in candidates if table.record(*each))


def _best(
    candidates: list[Candidate], table: Table, shares: NDArray, judge: Judge, releases: Releases
) -> list[Candidate]:
    if not candidates:
        raise RunError("The generator wrote no usable record. It needs more compute, or a longer length.")
    texts = [each.text for each in candidates]
    cells_N = np.array([each.cell for each in candidates])
    if table.labels:
        offers = selection.by_labels(judge.log_chances(texts, releases), cells_N, table.groups)
    else:
        offers = selection.by_weights(judge.weights(texts, releases), cells_N)
    quotas = np.bincount(_cells_in_turn(shares, table.count), minlength=len(shares))
    kept = selection.chosen(texts, offers, quotas)
    return [candidates[number]._replace(cell=cell) for number, cell in kept]
