"""Curves drawn from a known law, so that a fit can be compared with the truth."""

import numpy as np
import pandas as pd
from scipy.special import expit

from dp_sweeps.law.fitting import fit_law
from dp_sweeps.law.table import curves_from
from dp_sweeps.spec.run import Recipe, RunSpec, Schedule
from dp_sweeps.spec.shape import PAPER_SIZES, shape_named
from dp_sweeps.store.curves import Provenance, write_curves
from dp_sweeps.store.workspace import CurvePoint, RunRecord

PAPER_MODELS = {name: shape_named(name).params for name in PAPER_SIZES}
PAPER_RATIOS = (0.0, *2.0 ** np.arange(-23, -5))
PAPER_RATES = (2.0**-9, 2.0**-8, 2.0**-7)


def true_loss(params, steps, ratio):
    """The paper's parametric form and exponents, with scales that give losses from about 1.5 to 9."""
    s = expit((np.log(np.maximum(ratio, 1e-300)) + 8) / 1.6)
    return 0.4 + 1500 / params**0.47 + 9 / (1024 * steps) ** 0.12 + 1.4 * s**0.95 * params**0.07


def true_rate(params):
    return 2.0**-8 * (params / 4e7) ** -0.15


def drawn(models=PAPER_MODELS, ratios=PAPER_RATIOS, rates=PAPER_RATES, rows=1280, jitter=0.003, detuning=0.0):
    """Runs of 128,000 steps. `detuning` is the cost, in log loss, of a rate that is e times the best."""
    axes = [list(models), list(ratios), list(rates), np.arange(1, rows + 1) * 128_000 // rows]
    names = ["model", "noise_batch_ratio", "learning_rate", "step"]
    table = pd.MultiIndex.from_product(axes, names=names).to_frame(index=False)
    table = table.assign(params=table["model"].map(models), seq_len=512, batch_size=1024, seed=0)
    off = detuning * np.log(table["learning_rate"] / true_rate(table["params"])) ** 2
    error = np.random.default_rng(0).normal(0, jitter, len(table))
    loss = true_loss(table["params"], table["step"], table["noise_batch_ratio"]) * np.exp(off + error)
    return table.assign(loss=loss.round(5))


def small(**changes):
    """Three sizes, four noise levels, two rates and 20 rows: quick to fit."""
    models = {name: PAPER_MODELS[name] for name in ("BertTiny", "BertMini", "BertSmall")}
    grid = {
        "models": models,
        "ratios": (0.0, 2.0**-16, 2.0**-13, 2.0**-10),
        "rates": PAPER_RATES[1:],
        "rows": 20,
    }
    return drawn(**grid | changes)


def in_paper_layout(table):
    columns = {
        "model": "Model",
        "learning_rate": "Learning Rate",
        "step": "Iterations",
        "noise_batch_ratio": "Noise Batch Ratio",
        "loss": "Cross Entropy",
    }
    return table[list(columns)].rename(columns=columns)


def curves_of(table, provenance=None):
    return curves_from(table.rename_axis("row"), "the table", "known", provenance)


def law_of(table, form=None, provenance=None):
    return fit_law(curves_of(table, provenance), form)


def write_sweep(workspace):
    """`small`, as the sweep named "known" would have left it."""
    schedule = Schedule(warmup_steps=7000, decay_steps=128_000)
    shapes, records = {name: shape_named(name) for name in small()["model"].unique()}, []
    for (name, ratio, rate), rows in small().groupby(["model", "noise_batch_ratio", "learning_rate"]):
        recipe = Recipe(
            shape=shapes[name], learning_rate=rate, schedule=schedule, clip_norm=1, mask_rate=0.15
        )
        sizes = {"batch_size": 1024, "steps": 128_000, "log_every": 6400}
        spec = RunSpec(fingerprint="f", recipe=recipe, noise_batch_ratio=ratio, seed=0, **sizes)
        rest = {"eval_loss": None, "clip_rate": 1, "learning_rate": rate, "examples_per_s": 100}
        points = [CurvePoint(step=row.step, loss=row.loss, **rest) for row in rows.itertuples()]
        place = {"engine": "one-pass", "device": "cpu", "devices": 1, "workers": 1}
        records.append(RunRecord(spec=spec, status="finished", points=points, **place))
    data = {"tokenizer": "t", "fingerprint": "f", "unigram_loss": 7.5, "train_sequences": 10**9}
    provenance = Provenance(
        sweep="known", shapes=shapes, schedule=schedule, mask_rate=0.15, note="Drawn.", **data
    )
    write_curves(workspace.curves("known"), records, provenance)
    return provenance
