#!/usr/bin/env python
"""Time a cold `plan`, beside dp-accounting's own calibration, and check it against brute force.

The law is fitted to a paper-sized grid drawn from the known law of the tests.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import dp_accounting
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from dp_sweeps.law.law import Law
from dp_sweeps.planning.candidates import candidate_models
from dp_sweeps.privacy.accountant import ADJACENCY, dp_event
from dp_sweeps.privacy.mechanism import Mechanism
from tests.planning.brute_force import constant_compute, least_loss
from tests.planning.known_law import paper_law

DELTA = 1e-8
# ε, individuals and FLOPs. The last three have small sampling rates, which are the slowest to certify.
BUDGETS = [
    (1, 10**5, 1e16),
    (4, 10**7, 1e19),
    (16, 10**8, 1e22),
    (1, 10**9, 1e21),
    (4, 10**9, 1e22),
    (16, 10**9, 1e23),
]


def cold_plan(law: Path, epsilon: float, individuals: int, flops: float) -> tuple[float, dict[str, Any]]:
    budget = {"epsilon": epsilon, "delta": DELTA, "individuals": individuals, "flops": flops}
    command = [sys.executable, "-m", "dp_sweeps", "plan", str(law), "--json"]
    command += [f"--{name}={amount}" for name, amount in budget.items()]
    start = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    return time.perf_counter() - start, json.loads(printed)


def stock_calibration(plan: dict[str, Any]) -> str:
    """dp-accounting alone, on the one setting that won, given a bracket around the answer."""
    mechanism = Mechanism.model_validate({name: plan[name] for name in Mechanism.model_fields})
    start = time.perf_counter()
    found = dp_accounting.calibrate_dp_mechanism(
        lambda: dp_accounting.pld.PLDAccountant(ADJACENCY),
        lambda multiplier: dp_event(mechanism.model_copy(update={"noise_multiplier": multiplier})),
        plan["budget"]["epsilon"],
        DELTA,
        dp_accounting.ExplicitBracketInterval(
            0.8 * plan["noise_multiplier"], 1.25 * plan["noise_multiplier"]
        ),
        tol=1e-3 * plan["noise_multiplier"],
    )
    seconds = time.perf_counter() - start
    surplus = plan["noise_multiplier"] / found - 1
    return f"dp-accounting calibrates one in {seconds:.1f} s (our noise multiplier {surplus:+.2%})"


def brute_force(law: Law, plan: dict[str, Any], steps: int) -> str:
    sizes = [model.params for model in candidate_models(law)]
    budget, counts = plan["budget"], np.geomspace(*law.steps_range, steps).round()
    settings = constant_compute(sizes, counts, law.seq_len, budget["flops"], budget["individuals"])
    best = least_loss(law, settings, budget["epsilon"], DELTA, budget["individuals"], 1.002 * plan["loss"])
    return f"loss {plan['loss'] / best - 1:+.3%} against the best of {len(settings)} accounted exactly"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--brute-force",
        type=int,
        metavar="K",
        help="account exactly for K step counts of each size (minutes)",
    )
    steps = parser.parse_args().brute_force
    law = paper_law()
    with tempfile.TemporaryDirectory() as folder:
        law.save(path := Path(folder) / "law.json")
        for epsilon, individuals, flops in BUDGETS:
            seconds, plan = cold_plan(path, epsilon, individuals, flops)
            peer = brute_force(law, plan, steps) if steps else stock_calibration(plan)
            budget = f"ε={epsilon:<3} N={individuals:.0e} C={flops:.0e}"
            print(f"{budget}  {plan['settings_ranked']:,} settings in {seconds:.1f} s; {peer}", flush=True)


if __name__ == "__main__":
    main()
