"""One function for each figure of the report, and the look that they share."""

import math
import re
from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from dp_sweeps.law.law import Law
from dp_sweeps.law.numerics import spread_over
from dp_sweeps.spec import show_count, show_power

_PANEL_WIDTH, _PANEL_HEIGHT = 2.7, 2.4  # in inches
LOSS = "loss (nats)"
MUTED = "#6b7280"
DISTINCT = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's palette
_BETWEEN_POWERS = ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1, 3), (1,))
_CHINESE_FONTS = re.compile("CJK|Droid Sans Fallback|WenQuanYi|Arial Unicode")  # matplotlib ships none.
_FALLBACK_FONTS = sorted(filter(_CHINESE_FONTS.search, font_manager.get_font_names()))
# matplotlib reads these while drawing, so a figure is both made and saved under them.
SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # a model's name may hold $
    "svg.fonttype": "none",  # the reader's browser sets the text, in any script
    "svg.hashsalt": "dp-sweeps",
    "font.family": ["sans-serif", *_FALLBACK_FONTS],
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e5e7eb",
    "axes.axisbelow": True,
    "legend.frameon": False,
}
_MOST_MODELS = 9
_MOST_LINES = 10  # in a panel
_MOST_TICKS = 4
_MOST_DOTS = 8  # Lines through this many points are drawn without them.
_LABELS = {
    "params": "parameters",
    "flops": "FLOPs",
    "epsilon": "ε",
    "bands": "bands of noise",
    "seq_len": "tokens",
    "noise_batch_ratio": "noise-batch ratio",
    "membership_advantage": "attacker's advantage",
    "loss": f"best {LOSS}",
    "smoothed": LOSS,
    "rank": "rank of the adapter",
    "tokens_per_param": "tokens per parameter",
    "learning_rate": "best learning rate",
    "saving": "factor of compute saved",
}
_TITLES = {"epsilon": "ε = {}", "individuals": "{} individuals", "noise_batch_ratio": "noise-batch ratio {}"}
_GAINS = (2, 2.5, 3, 3.5, 4)
Style = dict[str, Any]  # keywords of matplotlib's `plot`


def panels(count: int, most_across: int = 3, **shared: Any) -> tuple[Figure, list[Axes]]:
    down = math.ceil(count / most_across)
    across = math.ceil(count / down)
    figure = Figure(figsize=(across * _PANEL_WIDTH, down * _PANEL_HEIGHT), layout="constrained")
    for unused in figure.subplots(down, across, squeeze=False, **shared).flat[count:]:
        unused.remove()
    for panel in figure.axes:
        panel.tick_params(labelleft=True, labelbottom=True)
    return figure, figure.axes


def styled(values: Iterable[Any], column: str) -> dict[Any, Style]:
    """The look of a line for each of some ordered values of a column, from dark and thick to light and thin.

    Each line is thinner than those under it, so that lines which coincide all stay visible.
    """
    values = spread_over(list(dict.fromkeys(values)), _MOST_LINES)
    colours = colormaps["viridis"](np.linspace(0.05, 0.8, len(values)))
    widths = np.linspace(min(0.3 + 0.9 * len(values), 4.5), 1.1, len(values))
    return {
        value: {
            "color": colour,
            "linewidth": width,
            "markersize": 1.5 * width + 2,
            "label": shown(column, value),
        }
        for value, colour, width in zip(values, colours, widths, strict=True)
    }


def show_scientific(value: float) -> str:
    """2e14, as it would be typed."""
    digits, power = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(power)}"


def label_of(column: str) -> str:
    return _LABELS.get(column, column.replace("_", " "))


def shown(column: str, value: Any) -> str:
    """A value of that column, written as it is everywhere in the figures."""
    if isinstance(value, str):
        return value
    if column in ("learning_rate", "noise_batch_ratio"):
        return show_power(value)
    if column in ("batch_size", "seq_len") and 1000 <= value < 10_000:
        return f"{value:,.0f}"
    return show_scientific(value) if column == "flops" else show_count(value)


def log_scale(panel: Axes, which: str, column: str) -> None:
    """A logarithmic axis for that column, with a few plain labels. Call it after plotting."""
    base = 2 if column in ("epsilon", "learning_rate") else 10
    most = _MOST_TICKS if (which, column) == ("x", "flops") else 5
    getattr(panel, f"set_{which}scale")("log")
    panel.autoscale_view()
    low, high = getattr(panel, f"get_{which}lim")()
    powers = float(base) ** np.arange(math.floor(math.log(low, base)), math.log(high, base) + 1)
    for between in _BETWEEN_POWERS if base == 10 else [(1,)]:  # the finest that is not crowded
        ticks = [tick for tick in np.outer(powers, between).flat if low <= tick <= high]
        if len(ticks) <= most:
            break
    ticks = ticks[:: math.ceil(len(ticks) / most)] if ticks else [np.sqrt(low * high)]
    axis = getattr(panel, f"{which}axis")
    axis.set_ticks(ticks, [shown(column, tick) for tick in ticks])
    axis.set_minor_locator(NullLocator())
    axis.set_label_text(label_of(column))


def with_legend(figure: Figure, title: str | None = None) -> Figure:
    """One legend for all panels, with each label once."""
    lines = [line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]]
    handles = {line.get_label(): line for line in lines}.values()
    figure.legend(handles=handles, title=title, loc="upper left", bbox_to_anchor=(1, 1), alignment="left")
    return figure


def _lines(panel: Axes, rows: pd.DataFrame, by: str, x: str, y: str, styles: dict[Any, Style]) -> None:
    """A line for each value of the column `by`. If the table has a range of `y`, that is shaded."""
    low, high = ("low", "high") if y == "loss" else (f"{y}_low", f"{y}_high")
    marker = "o" if rows.groupby(by)[x].nunique().median() < _MOST_DOTS else ""
    for value, style in styles.items():
        line = rows[rows[by] == value].sort_values(x)
        if low in line:
            panel.fill_between(line[x], line[low], line[high], color=style["color"], alpha=0.15, linewidth=0)
        panel.plot(line[x], line[y], marker="o" if len(line) == 1 else marker, **style)
    panel.set_ylabel(label_of(y))


def _faceted(table: pd.DataFrame, facets: list[str], by: str, x: str, y: str, most: int = 3) -> Figure:
    """`y` against a logarithmic `x`, in a panel for each of up to `most` values of the columns `facets`."""
    groups = spread_over(list(table.groupby(facets)), most)
    figure, axes = panels(len(groups), sharex=True, sharey=len(facets) == 1)
    for panel, (values, rows) in zip(axes, groups, strict=True):
        _lines(panel, rows, by, x, y, styled(sorted(table[by]), by))
        if "best" in rows:
            panel.plot(x, y, "k*", data=rows[rows["best"]], markersize=5, label="_")
        parts = zip(facets, values, strict=True)
        panel.set_title(", ".join(_TITLES.get(name, "{}").format(shown(name, at)) for name, at in parts))
    for panel in axes:
        log_scale(panel, "x", x)
    return with_legend(figure, label_of(by))


def curves(table: pd.DataFrame, law: Law) -> Figure:
    table = table[table["best"] & (table["batch_size"] == law.batch_size)]
    names = spread_over(list(law.models), _MOST_MODELS)
    styles = styled(law.coverage.ratios, "noise_batch_ratio")
    sweep = law.provenance
    figure, axes = panels(len(names), sharey=True)
    for panel, name in zip(axes, names, strict=True):
        own = table[table["model"] == name]
        for level, style in styles.items():
            rows = own[own["noise_batch_ratio"] == level].sort_values("steps")
            panel.plot(rows["steps"], rows["law"], **style, alpha=0.6)
            panel.plot(rows["steps"], rows["loss"], ".", color=style["color"], markersize=3, zorder=3)
        if sweep and sweep.plateau:
            panel.axhline(sweep.plateau, color=MUTED, linestyle=":", label=f"{sweep.frequencies} alone")
        panel.set(title=f"{name} ({show_count(law.models[name])} parameters)", ylabel=LOSS)
        log_scale(panel, "x", "steps")
    return with_legend(figure, "noise-batch ratio")


def noise_response(table: pd.DataFrame, law: Law) -> Figure:
    figure, panel, table = _against_noise(table, law, "loss")
    for name, style in styled(law.models, "model").items():
        rows = table[table["model"] == name]
        panel.plot(rows["place"], rows["measured"], "o", color=style["color"], markersize=style["markersize"])
    panel.set_ylabel(f"{LOSS} after {law.steps_range[1]:,} steps")
    return with_legend(figure, "model")


def held_out(table: pd.DataFrame, law: Law) -> Figure:
    kinds = dict(iter(table.groupby("held_out", sort=False)))
    figure, axes = panels(len(kinds), sharey=True)
    forms = sorted(law.backtest, key=lambda form: form == law.form.name)  # the chosen one on top
    for panel, (kind, rows) in zip(axes, kinds.items(), strict=True):
        for form, colour in zip(forms, (DISTINCT[4], DISTINCT[3], DISTINCT[0]), strict=True):
            error = rows[form] / rows["measured"] - 1
            label = f"{form} (chosen)" if form == law.form.name else form
            panel.plot(rows["measured"], error, ".", color=colour, markersize=3, alpha=0.8, label=label)
        panel.axhline(0, color=MUTED, linewidth=0.8)
        panel.set(title=f"Held out: {kind}", xlabel=f"measured {LOSS}", ylabel="error of the prediction")
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(figure, "form")


def learning_rates(table: pd.DataFrame, law: Law) -> Figure:
    figure, panel, table = _against_noise(table, law, "learning_rate")
    panel.plot("place", "learning_rate", "wo", data=table[table["at_edge"]], markersize=2.5, label="_")
    for end in law.rates.tested:
        panel.axhline(end, color=MUTED, linestyle=":", label="range tried")
    log_scale(panel, "y", "learning_rate")
    return with_legend(figure, "model")


def _against_noise(table: pd.DataFrame, law: Law, y: str) -> tuple[Figure, Axes, pd.DataFrame]:
    """A line for each model. The table gains each row's `place` on the x axis, with 0 on the far left."""
    noisy = law.coverage.ratios[law.coverage.ratios > 0]
    zero = noisy[0] / 4 if noisy.size else 1.0
    table = table.assign(place=np.log2(np.maximum(table["noise_batch_ratio"], zero)))
    figure, [panel] = panels(1)
    _lines(panel, table, "model", "place", y, styled(law.models, "model"))
    places = np.log2(np.maximum(law.coverage.ratios, zero))
    ticks = [0]
    for index, place in enumerate(places):
        if place - places[ticks[-1]] > np.ptp(places) / _MOST_TICKS:  # Nearer labels would overlap.
            ticks.append(index)
    panel.set_xticks(places[ticks], [show_power(ratio) for ratio in law.coverage.ratios[ticks]])
    panel.set_xlabel("noise-batch ratio")
    return figure, panel, table


def batch_sizes(table: pd.DataFrame) -> Figure:
    return _faceted(table, ["model", "noise_batch_ratio"], "batch_size", "steps", "smoothed", most=6)


def batch_effect(table: pd.DataFrame) -> Figure:
    models = spread_over(list(table.groupby(["params", "model"])), 3)
    styles = styled(sorted(table["noise_batch_ratio"]), "noise_batch_ratio")
    figure, axes = panels(2 * len(models), 2)
    for ((_, name), rows), losses, excesses in zip(models, axes[::2], axes[1::2], strict=True):
        sizes = spread_over(sorted(set(rows["batch_size"])), _MOST_TICKS)
        for panel, column in ((losses, "loss"), (excesses, "excess")):
            _lines(panel, rows, "noise_batch_ratio", "batch_size", column, styles)
            log_scale(panel, "x", "batch_size")
            panel.set_xticks(sizes, [f"{size:,}" for size in sizes])
        losses.set(title=name, ylabel=LOSS)
        excesses.set(title=f"{name}, against the largest batch", ylabel="excess loss")
        excesses.axhline(0, color=MUTED, linewidth=0.8)
        excesses.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(figure, "noise-batch ratio")


def lengths(table: pd.DataFrame) -> Figure:
    return _faceted(table, ["epsilon", "individuals"], "seq_len", "flops", "loss", most=6)


def allocation(table: pd.DataFrame) -> Figure:
    populations = spread_over(list(table.groupby("individuals")), 3)
    choices = [name for name in ("rank", "bands") if table[name].nunique() > 1]
    drawn = list(product(["params", "batch_size", "steps", *choices], populations))
    styles = styled(sorted(table["epsilon"]), "epsilon")
    figure, axes = panels(len(drawn), len(populations) if len(populations) > 1 else 3, sharex=True)
    for panel, (name, (individuals, rows)) in zip(axes, drawn, strict=True):
        if name in choices:
            levels = sorted(set(table[name]))
            _lines(
                panel, rows.assign(**{name: rows[name].map(levels.index)}), "epsilon", "flops", name, styles
            )
            panel.set_yticks(range(len(levels)), [str(level or "none") for level in levels])
            panel.set_ylim(-0.3, len(levels) - 0.7)
        else:
            _lines(panel, rows, "epsilon", "flops", name, styles)
            log_scale(panel, "y", name)
        panel.set_title(f"{label_of(name).capitalize()}, {show_count(individuals)} individuals")
    for panel in axes:
        log_scale(panel, "x", "flops")
    return with_legend(figure, "ε")


def best_loss(table: pd.DataFrame) -> Figure:
    return _faceted(table, ["individuals"], "epsilon", "flops", "loss", most=6)


def saturation(table: pd.DataFrame) -> Figure:
    figure, [compute, loss] = panels(2)
    for panel, column in ((compute, "flops"), (loss, "loss")):
        _lines(panel, table, "epsilon", "individuals", column, styled(sorted(table["epsilon"]), "epsilon"))
        log_scale(panel, "x", "individuals")
    log_scale(compute, "y", "flops")
    loss.set_ylabel(f"{LOSS} at saturation")
    return with_legend(figure, "ε")


def tokens_per_param(table: pd.DataFrame) -> Figure:
    figure = _faceted(table, ["individuals"], "epsilon", "flops", "tokens_per_param")
    for panel in figure.axes:
        panel.axhline(20, color=MUTED, linestyle=":")
        log_scale(panel, "y", "tokens_per_param")
    return figure


def baselines(table: pd.DataFrame) -> Figure:
    table = table.assign(name=table["baseline"] + table["steps"].map(", {:,} steps".format))
    figure, [loss, saving] = panels(2)
    for panel, column in ((loss, "loss"), (saving, "saving")):
        _lines(panel, table, "name", "epsilon", column, styled(table["name"], "name"))
        log_scale(panel, "x", "epsilon")
    loss.plot(table.groupby("epsilon")["optimal_loss"].min(), ".--", color=DISTINCT[1], label="the optimum")
    first = table.iloc[0]
    loss.set_ylabel(LOSS)
    loss.set_title(f"{show_scientific(first['flops'])} FLOPs, {show_count(first['individuals'])} individuals")
    saving.set_title("At equal loss")
    log_scale(saving, "y", "saving")
    return with_legend(figure)


def noiseless(table: pd.DataFrame) -> Figure:
    figure, axes = panels(3)
    style: dict[str, Any] = {"color": DISTINCT[0], "marker": "o", "markersize": 4}
    held_back = table[table["at_edge"]]
    axes[0].fill_between("flops", "params_low", "params_high", data=table, alpha=0.15, linewidth=0)
    for panel, name in zip(axes, ("params", "tokens", "tokens_per_param"), strict=True):
        panel.plot(table["flops"], table[name], **style)
        panel.plot(held_back["flops"], held_back[name], linestyle="", markerfacecolor="white", **style)
        log_scale(panel, "x", "flops")
        log_scale(panel, "y", name)
    return figure


def doubling(table: pd.DataFrame) -> Figure:
    """Three slices through (ε, N, B). An arrow's parts are the gains from doubling along each axis."""
    figure, axes = panels(3)
    slices = (
        ("batch_size", "epsilon", "individuals"),
        ("batch_size", "individuals", "epsilon"),
        ("individuals", "epsilon", "batch_size"),
    )
    gains = table["gain_together"]
    colours = ScalarMappable(Normalize(min(2, gains.min()), 1.1 * max(4, gains.max())), "plasma")
    for panel, (across, up, fixed) in zip(axes, slices, strict=True):
        values = sorted(set(table[fixed]))
        rows = table[table[fixed] == values[len(values) // 2]]
        panel.quiver(
            *(np.log2(rows[name]) for name in (across, up)),
            *(np.log2(rows[f"gain_{name}"]) for name in (across, up)),
            color=colours.to_rgba(rows["gain_together"].to_numpy()),
            scale=9,
            width=0.009,
        )
        for axis, name in ((panel.xaxis, across), (panel.yaxis, up)):
            ticks = sorted(set(rows[name]))
            ticks = ticks[:: 1 + len(ticks) // 4] if name == across else spread_over(ticks, 8)
            axis.set_ticks(np.log2(ticks), [show_count(tick) for tick in ticks])
            axis.set_label_text(label_of(name))
        panel.margins(0.14)
        panel.set_title(f"{label_of(fixed)} = {show_count(rows[fixed].iloc[0])}")
    for gain, colour in zip(_GAINS, colours.to_rgba(np.array(_GAINS)), strict=True):
        axes[0].plot([], [], color=colour, label=f"{gain:g}×")
    return with_legend(figure, "doubling all three")


def membership(table: pd.DataFrame) -> Figure:
    figure = _faceted(table, ["individuals"], "epsilon", "batch_size", "membership_advantage")
    figure.axes[0].set_ylim(0, 1.02)
    return figure
