#!/usr/bin/env python
"""What the generator of samples and noise costs a private step on a CPU, beside another checkout's.

Each checkout has a process of its own, and they take turns. The settings are those of the README.
"""

import argparse
import multiprocessing
import os
import secrets
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import median


def serve(checkout, setting, connection):
    """Answer each request, "step" or "noise", with the CPU time and the wall time of one."""
    sys.path.insert(0, checkout)
    from dp_sweeps.data.split import Special
    from dp_sweeps.privacy.mechanism import Mechanism
    from dp_sweeps.privacy.randomness import Key
    from dp_sweeps.spec.run import Execution, Recipe, Schedule
    from dp_sweeps.spec.shape import WeightsRef, shape_named
    from dp_sweeps.training.placement import Placement
    from dp_sweeps.training.trainer import Trainer
    from dp_sweeps.training.weights import resolve_weights

    try:
        from dp_sweeps.training.steps import TrainingJob, scripted
    except ImportError:  # The other checkout may be of an earlier release.
        TrainingJob = import_module("dp_sweeps.training.trainer").Job
        scripted = import_module("dp_sweeps.training.made_up").scripted

    if setting == "plan":
        shape = shape_named("1x32", "decoder", 1024, 16)
        sizes = {"batch_size": 493, "steps": 464, "sampling": "cyclic-poisson", "bands": 16}
    else:
        start = WeightsRef(pretrained="HuggingFaceTB/SmolLM2-135M-Instruct", lora=16)
        shape = resolve_weights(start, None, [], check=False).shape.at_length(256)
        sizes = {"batch_size": 32, "steps": 16, "sampling": "poisson"}
    shape, special = shape.for_data(ends=True), Special(pad=0, cls=2, sep=3, mask=4, all=(0, 1, 2, 3, 4))
    mechanism = Mechanism.with_defaults(1e-6, individuals=100_000, **sizes)
    mechanism = mechanism.model_copy(update={"noise_multiplier": 1.0})
    schedule = Schedule.for_run_of(mechanism.steps)
    recipe = Recipe(shape=shape, learning_rate=1e-3, schedule=schedule, clip_norm=1, mask_rate=0.15)
    placement = Placement.of(Execution(device="cpu"))
    trainer = Trainer(recipe, special, mechanism.scheme.large_batch_size, placement, bands=mechanism.bands)
    rows = trainer.made_up_rows(64)
    job = TrainingJob(
        recipe, mechanism, Key(secrets.token_bytes(32)), lambda _, members: rows[members % len(rows)]
    )
    if setting == "adapter":  # A few Poisson batches would differ in size by more than the effect.
        job = scripted(job, rows, [mechanism.batch_size])
    trainer.reset(0)
    total, noisy_mean = trainer.total, replace(job).noisy_mean
    work = {
        "step": lambda step: trainer.step(job, step),
        "noise": lambda step: noisy_mean.release(total, len(total), step, trainer.workers),
    }
    connection.send(len(total))
    for what, step in iter(connection.recv, None):
        cpu, wall = time.process_time(), time.perf_counter()
        work[what](step)
        connection.send((time.process_time() - cpu, time.perf_counter() - wall))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=["plan", "adapter"])
    parser.add_argument("other", help="the folder of the checkout to compare with")
    parser.add_argument("--steps", type=int, help="by default, 400 for the plan and 2 for the adapter")
    parser.add_argument("--threads", default="1")
    given = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = given.threads
    context, connections = multiprocessing.get_context("spawn"), []
    for checkout in (str(Path(__file__).resolve().parents[1]), given.other):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(checkout, given.setting, theirs), daemon=True).start()
        theirs.close()
        connections.append(ours)
        print(f"{checkout}: {ours.recv():,} trained weights")

    steps = given.steps or (400 if given.setting == "plan" else 2)
    for what, count in (("noise", 50), ("step", steps)):
        times = [], []
        for step in range(1, count + 1):
            for index in (step % 2, 1 - step % 2):
                connections[index].send((what, step))
                times[index].append(connections[index].recv())
                time.sleep(0.02)  # Idle OpenMP threads spin for a while, and would slow the other process.
        for column, clock in enumerate(("CPU", "wall")):
            this, other = (1e3 * median(each[column] for each in own) for own in times)
            print(f"{what:6}{clock:5}{this:10.2f} ms, against {other:10.2f} ms: {this / other - 1:+.1%}")
    for connection in connections:
        connection.send(None)


if __name__ == "__main__":
    main()
