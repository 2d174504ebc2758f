"""Tables that compare a law with its own curves, and show how much of the loss the batch size explains."""

from typing import Any

import numpy as np
import pandas as pd

from dp_sweeps.law.law import Law

_RUN = ["params", "batch_size", "noise_batch_ratio", "learning_rate", "seed"]
_SETTING = ["params", "model", "noise_batch_ratio"]


def curves(law: Law) -> pd.DataFrame:
    """Raw rows, the smoothed curve and the law. `best` marks each setting's best learning rate."""
    rows = dict.fromkeys(["steps", "loss", "smoothed"], float)
    table = pd.DataFrame(map(dict, law.evidence.curves)).explode(list(rows), ignore_index=True).astype(rows)
    table.insert(0, "model", _names(law, table["params"]))
    swept = law.given(table["batch_size"].to_numpy(), law.bands)
    table["law"] = swept.loss(table["params"], table["steps"], table["noise_batch_ratio"])
    ends = table.groupby(_RUN)["smoothed"].transform("min")
    of_rate = ends.groupby([table[key] for key in _RUN[:4]]).transform("mean")
    table["best"] = of_rate == of_rate.groupby([table[key] for key in _RUN[:3]]).transform("min")
    return table.astype({"params": int})


def noise_response(law: Law) -> pd.DataFrame:
    """Loss against the noise-batch ratio at the last step: the law, its interval, and what was measured."""
    law = law.given(bands=law.bands)
    measured = law.coverage.ratios
    last = law.steps_range[1]
    noisy = measured[measured > 0]
    ratios = np.union1d(measured, np.geomspace(noisy[0] / 2, noisy[-1] * 2, 60) if noisy.size else [])
    table = _at_last_step(law, ratios)
    point = table["model"].map(law.sizes), last, table["noise_batch_ratio"]
    table["loss"] = law.loss(*point)
    table["low"], table["high"] = law.interval(*point)
    rows = curves(law).query("best and steps == @last and batch_size == @law.batch_size")
    ends = rows.groupby(_SETTING)["smoothed"].mean().rename("measured")
    return table.join(ends, on=_SETTING)


def held_out(law: Law) -> pd.DataFrame:
    """The backtest: each held-out measurement, and each form's prediction of it."""
    table = pd.DataFrame(law.evidence.held_out)
    if law.per_model:
        return table.assign(model=_names(law, table["params"]), params=table["params"].astype(int))
    return table


def learning_rates(law: Law) -> pd.DataFrame:
    """The best learning rate at the last step, for each measured model and noise level."""
    law = law.given(bands=law.bands)
    table = _at_last_step(law, law.coverage.ratios)
    point = table["model"].map(law.sizes), table["steps"], table["noise_batch_ratio"]
    return table.assign(learning_rate=law.learning_rate(*point), at_edge=law.learning_rate_at_edge(*point))


def batch_sizes(law: Law) -> pd.DataFrame:
    """The best curves of settings that ran at several batch sizes."""
    table = curves(law).query("best")
    several = table.groupby(_SETTING)["batch_size"].transform("nunique") > 1
    return table[several].drop(columns=["law", "best"]).reset_index(drop=True)


def losses_by_batch_size(law: Law) -> pd.DataFrame:
    """A row for each batch size of each setting that ran at several, at its best learning rate.

    A small batch's rows are noisy, so `loss` is a mean over the last quarter of the steps that all reached.
    `excess` is the share by which it exceeds the largest batch's. `seed_spread` is the seeds' relative range.
    """
    rows = []
    for (params, model, ratio), curves in batch_sizes(law).groupby(_SETTING):
        spans = curves.groupby(["batch_size", "seed"])["steps"]
        first, last = spans.min().max(), spans.max().min()
        if first > last:
            continue
        steps = np.linspace(max(first, 0.75 * last), last, 8)
        for batch_size, runs in curves.groupby("batch_size"):
            rate = runs["learning_rate"].iloc[0]  # If two rates tie for best, take the first.
            by_seed = runs[runs["learning_rate"] == rate].groupby("seed")
            seeds = [np.interp(steps, run["steps"], run["smoothed"]).mean() for _, run in by_seed]
            spread = max(seeds) / min(seeds) - 1 if len(seeds) > 1 else np.nan
            rows.append((model, params, ratio, int(last), batch_size, rate, np.mean(seeds), spread))
    columns = ["model", "params", "noise_batch_ratio", "steps", "batch_size", "learning_rate", "loss"]
    table = pd.DataFrame(rows, columns=[*columns, "seed_spread"])
    at_largest = table.groupby(_SETTING)["loss"].transform("last")
    table.insert(len(columns), "excess", table["loss"] / at_largest - 1)
    return table


def summary(table: pd.DataFrame) -> dict[str, Any] | None:
    """The analysis of variance of log loss in `losses_by_batch_size`, within each model and step count.

    `explained` is the share of variance that the batch size explains once the noise-batch ratio is known. It
    needs two ratios or more. A setting's spread is the share by which its highest loss exceeds its lowest.
    """
    if table.empty:
        return None
    log_loss = np.log(table["loss"])

    def variance_within(keys: list[str]) -> float:
        means = log_loss.groupby([table[key] for key in keys]).transform("mean")
        return ((log_loss - means) ** 2).sum()

    total = variance_within(["model", "steps"])
    compared = table.groupby(["model", "steps"])["noise_batch_ratio"].nunique().max() > 1 and total > 0
    spreads = table.groupby(_SETTING)["loss"].agg(lambda losses: losses.max() / losses.min() - 1)
    return {
        "batch_sizes": sorted(set(table["batch_size"].tolist())),
        "settings": len(spreads),
        "explained": float(variance_within(_SETTING) / total) if compared else None,
        "mean_spread": float(spreads.mean()),
        "worst_spread": float(spreads.max()),
        "seed_spread": float(table["seed_spread"].mean()) if table["seed_spread"].notna().any() else None,
    }


def _names(law: Law, sizes: pd.Series) -> pd.Series:
    """Each size's model name. A model that ran only in probes has none, and is called by its size."""
    return sizes.map({size: name for name, size in law.sizes.items()}).fillna(sizes.astype(int).astype(str))


def _at_last_step(law: Law, ratios: np.ndarray) -> pd.DataFrame:
    rows = [(*model, ratio, law.steps_range[1]) for model in law.models.items() for ratio in ratios]
    return pd.DataFrame(rows, columns=["model", "params", "noise_batch_ratio", "steps"])
