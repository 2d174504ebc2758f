"""The report's sections: each analysis's table and figure, and their export as files."""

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
from matplotlib.layout_engine import ConstrainedLayoutEngine

from dp_sweeps.law import diagnostics
from dp_sweeps.law.law import Law
from dp_sweeps.planning.analyses import ANALYSES, BudgetGrid, Unavailable
from dp_sweeps.report import figures
from dp_sweeps.store.files import Format, Location, names_in, write_bytes

_TITLE_WIDTH = 34  # characters
_MARGIN = 0.1  # inches
_OF_THE_FIT = ("curves", "noise_response", "held_out", "learning_rates")
_WITHOUT_A_LAW = ("doubling", "membership")


class Images(NamedTuple):
    svg: bytes
    png: bytes


def render(draw: Callable[[], Figure]) -> Images:
    with rc_context(figures.SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # Only the PNG shows a box for it.
        figure = draw()
        for panel in figure.axes:
            panel.title.set_text(textwrap.fill(panel.get_title(), _TITLE_WIDTH, max_lines=2, placeholder="…"))
        # Laid out once, since `savefig` would do it again for each format.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        box = figure.get_tightbbox().padded(_MARGIN)
        svg, png = BytesIO(), BytesIO()
        unstamped = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg, format="svg", bbox_inches=box, transparent=True, metadata=unstamped)
        figure.savefig(png, format="png", bbox_inches=box, dpi=150, metadata={"Software": None})
    return Images(svg.getvalue(), png.getvalue())


@dataclass(frozen=True)
class Section:
    name: str
    table: pd.DataFrame | None = None
    images: Images | None = None
    missing: str | None = None  # why there is no table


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
    of_the_fit = fit_sections(law) if law else []
    return of_the_fit + [_analysis(name, law, scope) for name in ANALYSES]


def _analysis(name: str, law: Law | None, scope: BudgetGrid) -> Section:
    if law and law.flat and name not in _WITHOUT_A_LAW:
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
    possible = {f"{name}.{suffix}" for name in (*_OF_THE_FIT, *ANALYSES) for suffix in ("csv", "png")}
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
