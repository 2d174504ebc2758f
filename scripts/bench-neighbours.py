#!/usr/bin/env python
"""How much of the best neighbouring setting's gain the plan with no law gets, on a public dataset.

    scripts/bench-neighbours.py data/public --model HuggingFaceTB/SmolLM2-135M --epsilon 4 --examples 3000

The dataset's records stand for the individuals. Each neighbour changes one thing at the same ε and compute:
the rate, the steps (and so the batch), the bands or the rank. Its other settings follow the rules. A gain is
the fall in held-out loss from the untuned model. All runs share one seed, and finished ones are reused.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from dp_sweeps import api
from dp_sweeps.commands.auto.choices import DEFAULT_RANK
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.planning import rules
from dp_sweeps.planning.plan import parse_plan
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec.run import Execution, RunSpec
from dp_sweeps.store.files import locate
from dp_sweeps.store.workspace import Assignment, Workspace
from dp_sweeps.training.public_run import execute

DELTA = 1e-6
NEIGHBOURS: dict[str, dict[str, float]] = {
    "the plan": {},
    "half the rate": {"rate": 0.5},
    "twice the rate": {"rate": 2},
    "half the steps": {"steps": 0.5},
    "twice the steps": {"steps": 2},
    "a quarter of the bands": {"bands": 0.25},
    "twice the bands": {"bands": 2},
    "a quarter of the rank": {"rank": 0.25},
    "four times the rank": {"rank": 4},
    "all the weights": {"rank": 0},
    "untuned": {"rate": 1e-9, "untuned": 1},
}


def run_of(given: argparse.Namespace, change: dict[str, float]) -> RunSpec:
    manifest = Dataset.open(given.data).manifest
    asked = {"model": given.model, "data": given.data, "epsilon": given.epsilon, "delta": DELTA}
    asked["individuals"] = individuals = given.individuals or manifest.train.individuals
    usual = api.plan(**asked, lora=given.rank, flops=1e16)
    flops = given.examples * usual["flops"] / (usual["batch_size"] * usual["steps"])
    rank = round(given.rank * change.get("rank", 1)) or None
    plan = parse_plan(api.plan(**asked, lora=rank, flops=flops), "the plan")
    steps = 1 if change.get("untuned") else round(plan.steps * change.get("steps", 1))
    batch_size = 1 if change.get("untuned") else round(plan.steps * plan.batch_size / steps)
    bands = min(max(round(plan.bands * change.get("bands", 1)), 1), steps, individuals // batch_size)
    sizes: dict[str, Any] = {"individuals": individuals, "batch_size": batch_size, "steps": steps}
    sizes |= {"bands": bands, "sampling": "cyclic-poisson" if bands > 1 else "poisson"}
    mechanism, _ = calibrate(Mechanism.with_defaults(DELTA, **sizes), given.epsilon, DELTA)
    own, planned = (
        rules.learning_rate(plan.recipe.shape, plan.optimizer, each) for each in (mechanism, plan)
    )
    rate = change.get("rate", 1) * plan.learning_rate * own / planned
    schedule = rules.schedule_for(plan.recipe.shape, steps)
    return RunSpec(
        fingerprint=manifest.fingerprint,
        recipe=plan.recipe.model_copy(update={"learning_rate": rate, "schedule": schedule}),
        noise_batch_ratio=mechanism.noise_batch_ratio,
        seed=0,
        log_every=steps,
        evaluated_as=10_000,
        **{name: sizes[name] for name in ("batch_size", "steps", "bands")},
    )


def loss_of(given: argparse.Namespace, name: str) -> float:
    run = run_of(given, NEIGHBOURS[name])
    home = Workspace(locate(given.workspace))
    record = home.read_run(run.id)
    if not record or record.status == "running":
        execution = Execution(cpus_per_worker=1)
        record = execute(Assignment(spec=run, data=given.data, workspace=home.root, execution=execution))
    loss = record.points[-1].eval_loss or float("inf")
    print(f"{name}: {run.label}, {run.steps} steps of {run.batch_size}: {loss:.4f}", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="a dataset prepared as public, with the model's tokenizer")
    parser.add_argument("--model", required=True)
    parser.add_argument("--epsilon", type=float, default=4)
    parser.add_argument("--examples", type=float, required=True, help="that the plan's compute pays for")
    parser.add_argument("--individuals", type=int, help="default: the dataset's records")
    parser.add_argument("--rank", type=int, default=DEFAULT_RANK)
    parser.add_argument("--skip", nargs="*", choices=NEIGHBOURS, default=[])
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--workspace", default="workspace")
    given = parser.parse_args()
    names = [name for name in NEIGHBOURS if name not in given.skip]
    with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn")) as pool:
        losses = dict(zip(names, pool.map(partial(loss_of, given), names), strict=True))
    best = min(losses, key=losses.__getitem__)
    share = (losses["untuned"] - losses["the plan"]) / (losses["untuned"] - losses[best])
    print(f"The plan has {share:.1%} of the gain of the best, which is {best}.")


if __name__ == "__main__":
    main()
