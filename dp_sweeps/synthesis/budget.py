"""How a synthetic table divides its privacy and its time. All of it is fixed before any text is read."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.calibration import gaussian_multiplier
from dp_sweeps.synthesis.table import Table

COUNTS, JUDGE, EVIDENCE = "counts", "judge", "evidence"  # Each is the first word of its release's name.
CANDIDATES = 1.25, 4  # the fewest and the most, for each record that is kept
SAMPLING_SHARE = 0.35  # of a budget in hours
_SAMPLING_COST = 0.25  # the time to write a record, over the time to train on one


def side_releases(table: Table, epsilon: float, delta: float) -> list[dict[str, Any]]:
    """Shares of the Gaussian noise's precision add up. The generator's noise is calibrated to the rest.

    The names are part of the run's mechanism, so another encoder or count of records is another run.
    """
    encoder = Path(table.judge).name if Path(table.judge).is_dir() else table.judge
    shares = {f"{COUNTS} of the labels and kept columns": 0.03} if len(table.cells) > 1 else {}
    shares[f"{JUDGE} on the encoder {encoder}"] = 0.3 if table.labels else 0.1
    shares[f"{EVIDENCE} about {table.count:,} records"] = 0.08
    whole = max(gaussian_multiplier(epsilon, delta), limits.NOISE_MULTIPLIER[0])
    return [
        {"name": name, "noise_multiplier": limits.round_up(whole / math.sqrt(share), 3)}
        for name, share in shares.items()
    ]


def sampling_seconds(table: Table, run: Mapping[str, Any], in_hours: bool) -> float:
    """The time for the candidates, from the generator's dry run. A budget in hours gives them a share."""
    if in_hours:
        return run["seconds"] * SAMPLING_SHARE / (1 - SAMPLING_SHARE)
    each = run["seconds"] / max(run["steps_left"] * run["batch_size"], 1)
    return _SAMPLING_COST * each * CANDIDATES[1] * table.count
