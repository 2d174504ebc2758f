#!/usr/bin/env python
"""Fit a shipped law to its sweep's curves in tests/data, and say in it what they were measured on."""

import argparse
from dataclasses import replace
from pathlib import Path

from dp_sweeps.law.fitting import fit_laws
from dp_sweeps.law.law import Law
from dp_sweeps.law.table import read_curves
from dp_sweeps.spec import show_count, show_power
from dp_sweeps.tracking.registry import SHIPPED

CURVES = Path(__file__).parents[1] / "tests" / "data"


def reach(law: Law) -> str:
    return (
        f"up to {law.steps_range[1]:,} steps, and noise-batch ratios up to "
        f"{show_power(law.noise_batch_ratio_range[1])} (correlated over {law.bands} steps). It missed "
        f"held-out runs by {law.backtest[law.form.name]['all'].mean_error:.1%} on average."
    )


def starter(law: Law) -> str:
    smallest, largest = map(show_count, law.params_range)
    words = next(iter(law.provenance.shapes.values())).vocab_size
    return (
        "This is the law shipped for trying the tool. It was measured on CPUs, on 8M tokens of English "
        f"Wikipedia and of the ELTeC novels: decoders of {smallest} to {largest} parameters, {law.seq_len} "
        f"tokens from a vocabulary of {words:,}, {reach(law)} For a real run, sweep on your own kind of text."
    )


def banking77(law: Law) -> str:
    return (
        "This law was measured on BANKING77 (Casanueva et al., 2020; PolyAI, CC BY 4.0), questions to a bank "
        f"in 77 classes: the pooler and a new head of all-MiniLM-L6-v2, at {law.seq_len} tokens, "
        f"{reach(law)} Its settings may suit a like task, and its losses hold for this one alone."
    )


def pythia(law: Law) -> str:
    return (
        "This law was measured on the E2E challenge (Novikova et al., 2017; CC BY-SA 4.0), descriptions of "
        f"restaurants: the Pythia models of 14m to 70m parameters, at {law.seq_len} tokens, {reach(law)} Its "
        "settings may suit a like task, and its losses hold for this one alone."
    )


def main() -> None:
    caveats = {caveat.__name__: caveat for caveat in (starter, banking77, pythia)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=caveats)
    parser.add_argument("--out", type=Path, help="in place of the shipped file")
    given = parser.parse_args()
    curves = read_curves(CURVES / f"{given.name}.parquet")
    curves = replace(curves, provenance=curves.provenance.model_copy(update={"data": None}))
    law = fit_laws(curves, of_eval_loss=given.name == "pythia")
    caveat = caveats[given.name](law)
    law.model_copy(update={"warnings": (caveat, *law.warnings)}).save(given.out or SHIPPED[given.name])
    print(caveat)


if __name__ == "__main__":
    main()
