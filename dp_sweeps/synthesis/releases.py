"""A finished run's side releases: the only way in which synthetic data reads the sensitive text.

The run's mechanism has paid for each of them once. The ledger numbers them after the run's steps, and records
each before its result is stored. A repeated command reads that result, and never draws the noise again.
"""

import io
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.tokenizer import load_tokenizer
from dp_sweeps.ledger.pointer import TextLedger
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import held_out_people
from dp_sweeps.private_run.publish import log_steps, logged_steps
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.spec.run import SideRelease
from dp_sweeps.store.files import Location, write_bytes
from dp_sweeps.store.outages import waiting_out_outages
from dp_sweeps.store.workspace import Workspace

Arrays = dict[str, NDArray]
_MOST_PEOPLE = 50_000  # of those who were trained on. With more, the noise hardly matters.
_MOST_RECORDS = 100_000
_MOST_RECORDS_EACH = 16
_READ_AT_ONCE = 1024  # records


@dataclass(frozen=True)
class People:
    """Some individuals, and their records. In arrays' names, P counts people, K their places and R records.

    Who is here, and how many places each has, do not depend on the data. So those counts are public.
    """

    present_PK: NDArray[np.bool_]  # whether the place holds a record with text
    held_out_P: NDArray[np.bool_]
    texts: list[str]  # of the records that are present, in order
    cells_R: NDArray[np.int64]

    @classmethod
    def of(cls, dataset: Dataset, run: PrivateRun) -> "People":
        dataset.verify()
        split = dataset.train
        generator = _secret().generator("people", 0)
        held_out = held_out_people(split.individuals, run.held_out, Key(bytes.fromhex(run.groups_key)))
        drawn = generator.choice(split.individuals, min(split.individuals, _MOST_PEOPLE), replace=False)
        people = np.union1d(drawn, held_out)
        places = min(max(_MOST_RECORDS // len(people), 1), _MOST_RECORDS_EACH)
        places = places if dataset.manifest.unit.startswith("column:") else 1
        chosen_PK = split.sequences_of(people, generator.integers(2**62, size=len(people)), places)
        present_PK = (chosen_PK >= 0) & (split.lengths(chosen_PK) > 0)
        decode = load_tokenizer(str(dataset.path)).decode
        texts: list[str] = []
        cells: list[int] = []
        chosen_R = chosen_PK[present_PK]
        for part in np.split(chosen_R, range(_READ_AT_ONCE, len(chosen_R), _READ_AT_ONCE)):
            ids_BW, lengths_B, cells_B, _ = split.stored(part, split.seq_len)
            texts += [decode(ids[:length].tolist()) for ids, length in zip(ids_BW, lengths_B, strict=True)]
            cells += cells_B.tolist()
        return cls(present_PK, np.isin(people, held_out), texts, np.array(cells))

    @property
    def held_out_R(self) -> NDArray[np.bool_]:
        return self.held_out_P[self.present_PK.nonzero()[0]]

    def noisy_sum(self, values_RD: Any, noise_multiplier: float) -> NDArray:
        """Each person's mean over their records is clipped to norm 1. The sum gets Gaussian noise."""
        owners_R = self.present_PK.nonzero()[0]
        shares_R = 1 / self.present_PK.sum(1)[owners_R]
        size = len(self.present_PK), len(owners_R)
        owning_PR = sparse.csr_array((shares_R, (owners_R, np.arange(len(owners_R)))), size)
        means_PD = owning_PR @ sparse.csr_array(values_RD)
        means_PD.data = np.nan_to_num(means_PD.data, posinf=0, neginf=0)
        norms_P = np.sqrt(means_PD.power(2).sum(1)) * (1 + 1e-12)
        total_D = (1 / np.maximum(norms_P, 1)) @ means_PD
        noise_D = _secret().generator("side release", 0).normal(0, noise_multiplier, len(total_D))
        return (total_D + noise_D).round(3)  # The last bits of a noisy float can reveal the exact value.


def one_hot(places_R: NDArray, size: int) -> sparse.csr_array:
    count = len(places_R)
    return sparse.csr_array((np.ones(count), (np.arange(count), places_R)), (count, size))


def as_shares(noisy_D: NDArray, total: float) -> NDArray:
    """The nearest counts that add up to `total` and are not negative, as shares. Most empty bins become 0."""
    falling_D = np.sort(noisy_D)[::-1]
    cut = ((falling_D.cumsum() - total) / np.arange(1, len(noisy_D) + 1)).max()
    return np.maximum(noisy_D - cut, 0) / total


def _secret() -> Key:
    return Key(secrets.token_bytes(32))


@dataclass(frozen=True)
class Releases:
    run: PrivateRun
    dataset: Dataset
    ledger: TextLedger
    workspace: Workspace
    is_published: bool  # whether the run's evidence lies beside the file, whatever the ledger says

    @property
    def folder(self) -> Location:
        return self.workspace.private(self.run.name)

    @cached_property
    def _people(self) -> People:
        if not self.run.is_on(self.dataset.manifest):
            raise InputError(f"{self.dataset.path} is no longer the dataset that {self.run.name} trained on.")
        return People.of(self.dataset, self.run)

    def _numbered(self, kind: str) -> tuple[int, SideRelease]:
        numbered = enumerate(self.run.mechanism.side_releases, self.run.mechanism.steps + 1)
        return next((number, each) for number, each in numbered if each.name.startswith(kind))

    def refuse_if_released(self, kind: str, missing: Location) -> None:
        """The ledger may have been put back from a backup, so its pointers and MLflow are asked too."""
        name = self.run.name
        released = [self.ledger.recorded(name), self.ledger.witnessed(name)]
        with suppress(RunError):  # MLflow is only a mirror, and may be down.
            released.append(logged_steps(self.workspace, self.run))
        if self.is_published or max(released) >= self._numbered(kind)[0]:
            raise InputError(
                f"{name} has released its {kind}, and {missing} is missing. Releasing that again would pass "
                f"its ε. Restore the newest copy of the workspace. Or pay for a new run, with another count "
                f"as {flag('synthetic')}, another {flag('out')} and {flag('again', True)}."
            )

    def once(self, kind: str, release: Callable[[People, float], Arrays]) -> Arrays:
        """What `release` gives at its noise multiplier, now or at an earlier start."""
        number, reserved = self._numbered(kind)
        file = self.folder / f"release-{number}.npz"
        if not file.is_file():
            recorded = self.ledger.recorded(self.run.name)
            self.refuse_if_released(kind, file)
            arrays: dict[str, Any] = release(self._people, reserved.noise_multiplier)
            content = io.BytesIO()
            np.savez(content, **arrays)
            with waiting_out_outages():
                self.ledger.record(self.run.name, after=recorded, upto=number)
                write_bytes(file, content.getvalue())
            with suppress(RunError):
                log_steps(self.workspace, self.run, number)
        return dict(np.load(io.BytesIO(file.read_bytes())))
