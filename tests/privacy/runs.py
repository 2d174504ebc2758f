import numpy as np

from dp_sweeps.ledger.ledger import Ledger
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.store.workspace import Workspace

HASH = "5eed" * 8
DELTA = 1e-6


def mechanism(**changes):
    usual = {"individuals": 10_000, "batch_size": 200, "steps": 100, "noise_multiplier": 1.5}
    return Mechanism(**usual | changes)


def gaussian(noise_multiplier):
    """One Gaussian release, whose Rényi divergence is order / (2 × noise_multiplier²)."""
    return mechanism(sampling="deterministic", steps=50, noise_multiplier=noise_multiplier)


def truncated(max_batch_size, **changes):
    return mechanism(sampling="truncated-poisson", max_batch_size=max_batch_size, **changes)


def banded(**changes):
    usual = mechanism().model_dump() | {"sampling": "cyclic-poisson", "bands": 4}
    return Mechanism.with_defaults(DELTA, **usual | changes)


def matrix(coefficients, steps):
    """C, in full."""
    return sum(value * np.eye(steps, k=-band) for band, value in enumerate(coefficients))


def ledger(workspace, name="messages", text_hash=HASH, unit="column:author"):
    return Ledger(Workspace.at(workspace), name, text_hash, unit)
