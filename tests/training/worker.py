"""Real worker processes: python -m tests.training.worker BACKEND RANK SIZE FOLDER [OBSERVER ASSIGNMENT]"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import distributed as dist

from dp_sweeps.privacy.mechanism import BandedNoise
from dp_sweeps.private_run import worker as private_worker
from dp_sweeps.private_run.record import PrivateAssignment
from dp_sweeps.private_run.worker import execute_private
from dp_sweeps.training import noise
from dp_sweeps.training.optimizers import Optimizer
from dp_sweeps.training.trainer import Trainer
from tests import tiny

SHAPE = tiny.shape("rotary", width=64)
QUIET = tiny.job(SHAPE)
NOISY = tiny.job(SHAPE, noise_multiplier=13 * 2**-6)
BANDED = replace(QUIET, noise=BandedNoise(1.0, (0.8, 0.5, 0.3)))
SPARSE = tiny.job(SHAPE, individuals=50, batch_size=1, steps=50, noise_multiplier=1, sampling="poisson")


def banded_noise(trainer, step):
    noisy = trainer.gradient(BANDED, step).cpu().clone()
    return noisy - trainer.gradient(QUIET, step).cpu()


def observe(**execution):
    trainer = tiny.trainer(QUIET, microbatch=3, precision="float32", **execution)
    seen = {
        name: trainer.gradient(job, 1).cpu().clone() for name, job in (("quiet", QUIET), ("noisy", NOISY))
    }
    seen["eval_loss"] = trainer.evaluate(lambda members: QUIET.tokens(0, members), QUIET.sampler.members(1))

    seen["banded"] = torch.stack([banded_noise(trainer, step) for step in range(1, 7)])

    for name, size in (("whole", SHAPE.params), ("in parts", SHAPE.params // 3)):
        with mock.patch.object(noise, "_PART", size):
            trainer.step(NOISY, 1)
        seen[name] = trainer.state["mean"].cpu().clone(), trainer.model.values.cpu().clone()
        trainer.reset(0)

    reductions, all_reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor, **options: reductions.append(1) or all_reduce(tensor, **options)
    seen["moved"] = 0
    for step in range(1, 51):
        before = trainer.model.values.clone()
        trainer.step(SPARSE, step)
        seen["moved"] += bool((trainer.model.values != before).double().mean() > 0.99)
    dist.all_reduce = all_reduce
    return seen | {"values": trainer.model.values.cpu(), "reductions": len(reductions)}


def without_preflight(patch):
    """For a test that watches the run's own steps."""
    patch.setattr(private_worker, "_rehearse", lambda *_: None)


def observe_private(assignment):
    seen, step, rehearse = {"members": [], "secrets": set()}, Trainer.step, private_worker._rehearse

    jobs = []

    def watched(trainer, job, *rest):
        def tokens(number, members):
            seen["members"][-1] += members.tolist()
            return job.tokens(number, members)

        if not jobs:  # One job serves every step, since it holds the noise's history.
            jobs.append(replace(job, tokens=tokens))
        seen["members"].append([])
        seen["secrets"].add(job.key.secret)
        seen["values"] = trainer.model.values
        return step(trainer, jobs[0], *rest)

    def then_watch(*arguments):
        rehearse(*arguments)
        Trainer.step = watched

    private_worker._rehearse = then_watch
    execute_private(PrivateAssignment.model_validate_json(assignment))
    return seen


def observe_failure(assignment):
    """Each worker's error, when the second runs out of memory after the steps of its preflight."""
    if dist.get_rank() == 1:
        Optimizer.averaged = mock.Mock(side_effect=MemoryError)
    try:
        execute_private(PrivateAssignment.model_validate_json(assignment))
    except Exception as error:
        return str(error)


def spawn(backend, size, folder, *observer):
    """What each of `size` processes observed."""
    command = [sys.executable, "-m", "tests.training.worker", backend]
    root = Path(__file__).parents[2]
    workers = [
        subprocess.Popen([*command, str(rank), str(size), folder, *observer], cwd=root)
        for rank in range(size)
    ]
    try:
        assert [process.wait(timeout=500) for process in workers] == [0] * size
    finally:
        for process in workers:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(size)]


if __name__ == "__main__":
    backend, rank, size, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{folder / 'meeting'}", rank=rank, world_size=size)
    seen = (
        globals()[sys.argv[5]](sys.argv[6])
        if sys.argv[5:]
        else observe(device="cuda" if backend == "nccl" else "cpu")
    )
    torch.save(seen, folder / f"{rank}.pt")
    dist.destroy_process_group()
