"""One function for each figure of the report, and the look that they share."""

import math
import re
from collections.abc import Iterator, Sequence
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
_MOST_TICKS = 4
_LABELS = {
    "params": "parameters",
    "flops": "FLOPs",
    "epsilon": "ε",
    "bands": "bands of noise",
    "rank": "rank of the adapter",
    "tokens_per_param": "tokens per parameter",
    "learning_rate": "best learning rate",
    "saving": "factor of compute saved",
}
_GAINS = (2, 2.5, 3, 3.5, 4)


def panels(count: int, most_across: int = 3, **shared: Any) -> tuple[Figure, list[Axes]]:
    down = math.ceil(count / most_across)
    across = math.ceil(count / down)
    figure = Figure(figsize=(across * _PANEL_WIDTH, down * _PANEL_HEIGHT), layout="constrained")
    for unused in figure.subplots(down, across, squeeze=False, **shared).flat[count:]:
        unused.remove()
    for panel in figure.axes:
        panel.tick_params(labelleft=True, labelbottom=True)
    return figure, figure.axes


def coloured(values: Sequence[Any]) -> dict[Any, Any]:
    """A colour for each of some ordered values, from dark to light."""
    return dict(zip(values, colormaps["viridis"](np.linspace(0.05, 0.8, len(values))), strict=True))


def show_scientific(value: float) -> str:
    """2e14, as it would be typed."""
    digits, power = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(power)}"


def label_of(column: str) -> str:
    return _LABELS.get(column, column.replace("_", " "))


def log_scale(panel: Axes, which: str, column: str) -> None:
    """A logarithmic axis for that column, with a few plain labels. Call it after plotting."""
    show = {"flops": show_scientific, "learning_rate": show_power}.get(column, show_count)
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
    axis.set_ticks(ticks, [show(tick) for tick in ticks])
    axis.set_minor_locator(NullLocator())
    axis.set_label_text(label_of(column))


def with_legend(figure: Figure, title: str | None = None) -> Figure:
    """One legend for all panels, with each label once."""
    lines = [line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]]
    handles = {line.get_label(): line for line in lines}.values()
    figure.legend(handles=handles, title=title, loc="upper left", bbox_to_anchor=(1, 1), alignment="left")
    return figure


def curves(table: pd.DataFrame, law: Law) -> Figure:
    table = table[table["best"] & (table["batch_size"] == law.batch_size)]
    names = _models(law)
    levels = spread_over(list(law.coverage.ratios), 10)
    sweep = law.provenance
    figure, axes = panels(len(names), sharey=True)
    for panel, name in zip(axes, names, strict=True):
        own = table[table["model"] == name]
        for level, colour in coloured(levels).items():
            rows = own[own["noise_batch_ratio"] == level].sort_values("steps")
            panel.plot(rows["steps"], rows["loss"], ".", color=colour, markersize=3, alpha=0.55)
            panel.plot(rows["steps"], rows["law"], color=colour, linewidth=1.2, label=show_power(level))
        if sweep and sweep.plateau:
            panel.axhline(sweep.plateau, color=MUTED, linestyle=":", label=f"{sweep.frequencies} alone")
        panel.set(title=f"{name} ({show_count(law.models[name])} parameters)", ylabel=LOSS)
        log_scale(panel, "x", "steps")
    return with_legend(figure, "noise-batch ratio")


def noise_response(table: pd.DataFrame, law: Law) -> Figure:
    figure, [panel] = panels(1)
    for name, colour in coloured(_models(law)).items():
        rows = table[table["model"] == name]
        place = _ratio_axis(panel, law, rows["noise_batch_ratio"])
        panel.fill_between(place, rows["low"], rows["high"], color=colour, alpha=0.15, linewidth=0)
        panel.plot(place, rows["loss"], color=colour, label=f"{name} ({show_count(law.models[name])})")
        panel.plot(place, rows["measured"], "o", color=colour, markersize=4)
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
    figure, [panel] = panels(1)
    for name, colour in coloured(_models(law)).items():
        rows = table[table["model"] == name]
        place = _ratio_axis(panel, law, rows["noise_batch_ratio"])
        rate, edge = rows["learning_rate"], rows["at_edge"]
        panel.plot(place, rate, "o-", color=colour, markersize=5, label=name)
        panel.plot(place[edge], rate[edge], "o", color=colour, markerfacecolor="white", markersize=5)
    for end in law.rates.tested:
        panel.axhline(end, color=MUTED, linestyle=":", label="range tried")
    log_scale(panel, "y", "learning_rate")
    return with_legend(figure, "model")


def batch_sizes(table: pd.DataFrame) -> Figure:
    settings = spread_over(list(table.groupby(["model", "noise_batch_ratio"])), 6)
    colours = coloured(sorted(set(table["batch_size"])))
    figure, axes = panels(len(settings))
    for panel, ((name, ratio), rows) in zip(axes, settings, strict=True):
        for size, run in rows.sort_values("steps").groupby("batch_size"):
            panel.plot(run["steps"], run["smoothed"], color=colours[size], label=f"{size:,}")
        panel.set(title=f"{name}, noise-batch ratio {show_power(ratio)}", ylabel=LOSS)
        log_scale(panel, "x", "steps")
    return with_legend(figure, "batch size")


def batch_effect(table: pd.DataFrame) -> Figure:
    models = spread_over(list(table.groupby(["params", "model"])), 3)
    levels = _some(table["noise_batch_ratio"], 8)
    figure, axes = panels(2 * len(models), 2)
    for ((_, name), rows), losses, excesses in zip(models, axes[::2], axes[1::2], strict=True):
        for level, colour in coloured(levels).items():
            line = rows[rows["noise_batch_ratio"] == level]
            style = {"color": colour, "markersize": 4, "label": show_power(level)}
            losses.plot(line["batch_size"], line["loss"], "o-", **style)
            excesses.plot(line["batch_size"], line["excess"], "o-", **style)
        losses.set(title=name, ylabel=LOSS)
        excesses.set(title=f"{name}, against the largest batch", ylabel="excess loss")
        excesses.axhline(0, color=MUTED, linewidth=0.8)
        excesses.yaxis.set_major_formatter(PercentFormatter(1))
        for panel in (losses, excesses):
            log_scale(panel, "x", "batch_size")
            sizes = _some(rows["batch_size"], _MOST_TICKS)
            panel.set_xticks(sizes, [f"{size:,}" for size in sizes])
    return with_legend(figure, "noise-batch ratio")


def _some(column: pd.Series, most: int) -> list[Any]:
    return spread_over(sorted(set(column)), most)


def _models(law: Law) -> list[str]:
    return spread_over(list(law.models), _MOST_MODELS)


def _ratio_axis(panel: Axes, law: Law, ratios: pd.Series) -> np.ndarray:
    """Label the x axis with the measured levels, and place `ratios` on it, with 0 to the left of them all."""
    noisy = law.coverage.ratios[law.coverage.ratios > 0]
    zero = noisy[0] / 4 if noisy.size else 1.0
    places = np.log2(np.maximum(law.coverage.ratios, zero))
    ticks = [0]
    for index, place in enumerate(places):
        if place - places[ticks[-1]] > np.ptp(places) / _MOST_TICKS:  # Nearer labels would overlap.
            ticks.append(index)
    panel.set_xticks(places[ticks], [show_power(ratio) for ratio in law.coverage.ratios[ticks]])
    panel.set_xlabel("noise-batch ratio")
    return np.log2(np.maximum(ratios.to_numpy(), zero))


def lengths(table: pd.DataFrame) -> Figure:
    budgets = spread_over(list(table.groupby(["epsilon", "individuals"])), 6)
    colours = coloured(sorted(set(table["seq_len"])))
    figure, axes = panels(len(budgets), sharex=True)
    for panel, ((epsilon, individuals), rows) in zip(axes, budgets, strict=True):
        for length, line in rows.groupby("seq_len"):
            best, colour = line[line["best"]], colours[length]
            _band(panel, line, "low", "high", colour)
            panel.plot(line["flops"], line["loss"], color=colour, label=f"{length:,}")
            panel.plot(best["flops"], best["loss"], "o", color=colour, markersize=4)
        panel.set(title=f"ε = {epsilon:g}, {show_count(individuals)} individuals", ylabel=f"best {LOSS}")
    for panel in axes:
        log_scale(panel, "x", "flops")
    return with_legend(figure, "tokens")


def allocation(table: pd.DataFrame) -> Figure:
    populations = spread_over(list(table.groupby("individuals")), 3)
    choices = [name for name in ("rank", "bands") if table[name].nunique() > 1]
    shown = list(product(["params", "batch_size", "steps", *choices], populations))
    figure, axes = panels(len(shown), len(populations) if len(populations) > 1 else 3, sharex=True)
    for panel, (name, (individuals, rows)) in zip(axes, shown, strict=True):
        levels = sorted(set(table[name]))
        for line, style in _by_epsilon(rows, table):
            if name in choices:
                panel.plot(line["flops"], np.searchsorted(levels, line[name]), **style)
            else:
                _band(panel, line, f"{name}_low", f"{name}_high", style["color"])
                panel.plot(line["flops"], line[name], **style)
        if name in choices:
            panel.set_yticks(range(len(levels)), [str(level or "none") for level in levels])
            panel.set(ylabel=label_of(name), ylim=(-0.3, len(levels) - 0.7))
        else:
            log_scale(panel, "y", name)
        panel.set_title(f"{label_of(name).capitalize()}, {show_count(individuals)} individuals")
    for panel in axes:
        log_scale(panel, "x", "flops")
    return with_legend(figure, "ε")


def best_loss(table: pd.DataFrame) -> Figure:
    figure = _by_population(table, "flops", "loss", most=6)
    for panel in figure.axes:
        panel.set_ylabel(f"best {LOSS}")
    return figure


def saturation(table: pd.DataFrame) -> Figure:
    figure, [compute, loss] = panels(2)
    for line, style in _by_epsilon(table, table):
        compute.plot(line["individuals"], line["flops"], **style)
        loss.plot(line["individuals"], line["loss"], **style)
    for panel in (compute, loss):
        log_scale(panel, "x", "individuals")
    log_scale(compute, "y", "flops")
    loss.set_ylabel(f"{LOSS} at saturation")
    return with_legend(figure, "ε")


def tokens_per_param(table: pd.DataFrame) -> Figure:
    figure = _by_population(table, "flops", "tokens_per_param")
    for panel in figure.axes:
        panel.axhline(20, color=MUTED, linestyle=":")
        log_scale(panel, "y", "tokens_per_param")
    return figure


def baselines(table: pd.DataFrame) -> Figure:
    figure, [loss, saving] = panels(2)
    for (name, rows), colour in zip(table.groupby("baseline", sort=False), DISTINCT, strict=False):
        label = f"{name}, {rows['steps'].iloc[0]:,} steps"
        loss.plot(rows["epsilon"], rows["loss"], "o-", color=colour, markersize=4, label=label)
        saving.plot(rows["epsilon"], rows["saving"], "o-", color=colour, markersize=4)
    optimum = table.groupby("epsilon")["optimal_loss"].min()
    loss.plot(optimum.index, optimum, "k.--", label="the optimum")
    first = table.iloc[0]
    loss.set_ylabel(LOSS)
    loss.set_title(f"{show_scientific(first['flops'])} FLOPs, {show_count(first['individuals'])} individuals")
    saving.set_title("At equal loss")
    for panel in (loss, saving):
        log_scale(panel, "x", "epsilon")
    log_scale(saving, "y", "saving")
    return with_legend(figure)


def noiseless(table: pd.DataFrame) -> Figure:
    figure, axes = panels(3)
    style: dict[str, Any] = {"color": DISTINCT[0], "marker": "o", "markersize": 4}
    held_back = table[table["at_edge"]]
    _band(axes[0], table, "params_low", "params_high", style["color"])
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
    shown = table["gain_together"]
    colours = ScalarMappable(Normalize(min(2, shown.min()), 1.1 * max(4, shown.max())), "plasma")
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
    figure = _by_population(table, "batch_size", "membership_advantage")
    for panel in figure.axes:
        panel.set(ylabel="membership advantage", ylim=(0, 1.02))
    return figure


def _by_population(table: pd.DataFrame, across: str, up: str, most: int = 3) -> Figure:
    """A panel for each number of individuals, with a line for each ε."""
    populations = spread_over(list(table.groupby("individuals")), most)
    figure, axes = panels(len(populations), sharex=True, sharey=True)
    for panel, (individuals, rows) in zip(axes, populations, strict=True):
        for line, style in _by_epsilon(rows, table):
            if "low" in line:
                _band(panel, line, "low", "high", style["color"])
            panel.plot(line[across], line[up], **style)
        panel.set_title(f"{show_count(individuals)} individuals")
    for panel in axes:
        log_scale(panel, "x", across)
    return with_legend(figure, "ε")


def _by_epsilon(rows: pd.DataFrame, whole: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """Each ε's rows and line style. An ε keeps its colour in every panel."""
    epsilons = _some(whole["epsilon"], 8)
    for epsilon, colour in coloured(epsilons).items():
        style = {"color": colour, "label": f"{epsilon:g}", "marker": "o", "markersize": 2.5, "linewidth": 1.3}
        yield rows[rows["epsilon"] == epsilon], style


def _band(panel: Axes, line: pd.DataFrame, low: str, high: str, colour: Any) -> None:
    panel.fill_between(line["flops"], line[low], line[high], color=colour, alpha=0.15, linewidth=0)
