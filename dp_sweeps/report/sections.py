"""The report's sections: each analysis's table, figure and caption, and their export as files."""

import hashlib
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import NamedTuple

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from dp_sweeps.law import diagnostics
from dp_sweeps.law.law import Law
from dp_sweeps.planning.analyses import ANALYSES, BudgetGrid, Unavailable
from dp_sweeps.report import figures
from dp_sweeps.store.files import Format, Location, names_in, write_bytes

_TITLE_WIDTH = 34  # characters


class Images(NamedTuple):
    svg: bytes
    png: bytes


def render(draw: Callable[[], Figure]) -> Images:
    with rc_context(figures.SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # Only the PNG shows a box for it.
        figure = draw()
        for panel in figure.axes:
            panel.title.set_text(textwrap.fill(panel.get_title(), _TITLE_WIDTH, max_lines=2, placeholder="…"))
        svg, png = BytesIO(), BytesIO()
        unstamped = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg, format="svg", bbox_inches="tight", transparent=True, metadata=unstamped)
        figure.savefig(png, format="png", bbox_inches="tight", dpi=150, metadata={"Software": None})
    return Images(svg.getvalue(), png.getvalue())


TEXTS = {
    "explorer": (
        "The plan",
        "The plan that the page opens on is certified. The others are precomputed with estimated noise, so "
        "they are approximate and certify no ε. This command gives the exact, certified plan:",
    ),
    "curves": (
        "Raw and smoothed curves",
        "Dots are rows as they were measured, at each setting's best final learning rate. Lines are the law, "
        "which takes the best rate at every step, and so may lie below the early dots.",
    ),
    "noise_response": (
        "Loss against noise",
        "Lines are the law, shading its 90% intervals, and dots the measured runs. Where lines cross, a "
        "smaller model overtakes a larger one.",
    ),
    "held_out": (
        "Backtest",
        "Each form was fitted again without one model size, one noise level or the late steps, and compared "
        "with the raw rows that it had not seen. The intervals come from these errors.",
    ),
    "learning_rates": (
        "Best learning rate",
        "The vertex of a parabola in log rate, at the last step. A hollow dot lies at the edge of the rates "
        "tried, where a rate outside them might do better.",
    ),
    "batch_sizes": (
        "Batch size at equal noise",
        "The paper assumes that loss depends on the batch size only through the noise-batch ratio. Where "
        "these curves part, it does not.",
    ),
    "batch_effect": (
        "How much the batch size explains",
        "Each setting's loss at its best learning rate, over the last quarter of its steps. Flat lines that "
        "lie far apart are what the paper assumes.",
    ),
    "lengths": (
        "Sequence length",
        "The lowest predicted loss at each length, with its 90% interval. A dot marks the length that is "
        "best for that budget.",
    ),
    "best_loss": (
        "Best loss for a budget",
        "The lowest predicted loss within the measured range, with its 90% interval. A line goes flat where "
        "more compute no longer helps.",
    ),
    "allocation": (
        "How to spend compute",
        "The best setting for each budget. The shading holds every setting within 1% of the best loss. "
        "Sizes and steps stay within what was measured, so a flat line may be the edge of the sweep.",
    ),
    "saturation": (
        "Where compute saturates",
        "The least compute that comes within 1% of the best loss at any compute. Past it, only a larger ε, "
        "more individuals or a wider sweep can help.",
    ),
    "tokens_per_param": (
        "Tokens per parameter",
        "Tokens seen by the best plan, for each parameter of its model. The dotted line is 20, the usual "
        "rule without privacy.",
    ),
    "baselines": (
        "Against fixed settings",
        "Fixed settings that spend the same compute as the optimum, and how many times less compute the "
        "optimum needs to match each of them.",
    ),
    "noiseless": (
        "Without noise",
        "The best model size and token count with clipping but no noise, at the sweep's batch size. Hollow "
        "dots are held back by the measured sizes or steps.",
    ),
    "doubling": (
        "What doubling a budget buys",
        "Each arrow shows how far the noise-batch ratio falls when the budget on either axis doubles, over "
        "16,000 steps. It points along the budget that pays more, and shrinks where both have saturated.",
    ),
    "membership": (
        "Equal ε, unequal risk",
        "The best membership attack's true-positive rate minus its false-positive rate, over 16,000 steps of "
        "Poisson sampling. Every point on a line has the same (ε, δ).",
    ),
}
_OF_THE_FIT = ("curves", "noise_response", "held_out", "learning_rates")
WITHOUT_A_LAW = ("doubling", "membership")


@dataclass(frozen=True)
class Section:
    name: str
    table: pd.DataFrame | None = None
    images: Images | None = None
    missing: str | None = None  # why there is no table

    @property
    def title(self) -> str:
        return TEXTS[self.name][0]

    @property
    def caption(self) -> str:
        return TEXTS[self.name][1]


def fit_sections(law: Law) -> list[Section]:
    """The sections that compare the law with its own curves."""
    sections = []
    for name in _OF_THE_FIT:
        table = getattr(diagnostics, name)(law)
        if table.empty:
            sections.append(Section(name, missing="There are too few runs for this."))
        else:
            sections.append(Section(name, table, render(partial(getattr(figures, name), table, law))))
    return sections


def all_sections(law: Law | None, scope: BudgetGrid) -> list[Section]:
    """Every section, in the order of the page."""
    made = {section.name: section for section in fit_sections(law)} if law else {}
    made |= {name: _analysis(name, law, scope) for name in ANALYSES}
    return [made[name] for name in TEXTS if name in made]


def _analysis(name: str, law: Law | None, scope: BudgetGrid) -> Section:
    if law and law.flat and name not in WITHOUT_A_LAW:
        return Section(name, missing="The curves are flat, so the law cannot rank settings.")
    try:
        table = ANALYSES[name](scope)
    except Unavailable as reason:
        return Section(name, missing=str(reason))
    images = None if name == "explorer" else render(partial(getattr(figures, name), table))
    return Section(name, table, images)


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = {
        name: table[name].str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
        for name in table
        if pd.api.types.infer_dtype(table[name]) == "string"
    }
    return table.assign(**texts).to_csv(index=False, float_format="%.10g", lineterminator="\n").encode()


_EXPORT = Format("export", 1)
_RECORD = ".dp-sweeps-export.json"  # It holds each exported file's hash, to tell it from a user's file.


class Exported(NamedTuple):
    tables: list[Location]
    figures: list[Location]
    warnings: list[str]


def export(sections: Sequence[Section], folder: Location) -> Exported:
    """Write the files, and remove those that an earlier export wrote and this one does not."""
    tables = {f"{each.name}.csv": csv_bytes(each.table) for each in sections if each.table is not None}
    figures = {f"{each.name}.png": each.images.png for each in sections if each.images}
    files = tables | figures
    warnings = _make_room(folder, files)
    for name, content in files.items():
        write_bytes(folder / name, content)
    _EXPORT.write(folder / _RECORD, {name: _hash(content) for name, content in files.items()})
    return Exported([folder / name for name in tables], [folder / name for name in figures], warnings)


def _make_room(folder: Location, files: dict[str, bytes]) -> list[str]:
    """Remove what an earlier export left, and copy aside any other file that `files` will replace."""
    present = names_in(folder)
    written = _EXPORT.read(folder / _RECORD) if _RECORD in present else {}
    possible = {f"{name}.{suffix}" for name in TEXTS for suffix in ("csv", "png")}
    warnings = []
    for name in sorted(possible.intersection(present)):
        content = (folder / name).read_bytes()
        ours = written.get(name) == _hash(content) or files.get(name) == content
        if ours and name not in files:
            (folder / name).unlink(missing_ok=True)
        elif not ours and name in files:
            copy = write_bytes(folder / name.replace(".", f".kept-{_hash(content)[:8]}."), content)
            warnings.append(f"The export replaces {folder / name}. What it held is now in {copy.name}.")
    return warnings


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
