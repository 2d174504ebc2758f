"""Draw docs/accuracy.png, the README's figure, from the table under "Classifiers" in docs/figures.md."""

import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


class Accuracies(NamedTuple):
    """BANKING77's test accuracy in percent. The first two are by ε."""

    ours: dict[float, float]
    opacus: dict[float, float]
    no_privacy: float


def measured() -> Accuracies:
    section = (DOCS / "figures.md").read_text(encoding="utf-8").partition("# Classifiers\n")[2]
    lines = takewhile(lambda line: line.startswith("|"), section[section.index("\n|") + 1 :].splitlines())
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)

    def row(words: str) -> dict[str, float]:
        """The first row whose name has these words. A cell begins with the accuracy."""
        cells = next(cells for cells in rows if words in cells[0])
        return {
            name: float(cell.split()[0]) for name, cell in zip(header[1:], cells[1:], strict=True) if cell
        }

    def by_epsilon(cells: dict[str, float]) -> dict[float, float]:
        return {float(found[1]): cells[name] for name in cells if (found := re.fullmatch(r"ε = (\S+)", name))}

    ours = row("BANKING77")
    (no_privacy,) = (value for name, value in ours.items() if "no privacy" in name.lower())
    return Accuracies(by_epsilon(ours), by_epsilon(row("Opacus")), no_privacy)


def draw(accuracies: Accuracies) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(accuracies.no_privacy, color="0.4", ls="--", label=f"No privacy ({accuracies.no_privacy})")
    lines = [
        ("dp-sweeps", accuracies.ours, "#0072B2", "o", 6),
        ("Opacus", accuracies.opacus, "#D55E00", "s", -14),
    ]
    for name, points, color, marker, offset in lines:
        axes.plot(list(points), list(points.values()), color=color, marker=marker, label=name)
        for point in points.items():
            axes.annotate(point[1], point, (0, offset), textcoords="offset points", ha="center", color=color)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(list(accuracies.ours), [f"{epsilon:g}" for epsilon in accuracies.ours])
    axes.margins(0.07, 0.14)
    axes.set_title("BANKING77: a classifier on the same frozen encoder")
    axes.set_xlabel("Privacy budget ε (lower is more private)")
    axes.set_ylabel("Test accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    draw(measured()).savefig(DOCS / "accuracy.png", dpi=120)
