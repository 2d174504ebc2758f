"""The noisy counts of `auto`, and the length, packing and sequences for each step that follow from them.

They are the only thing that `auto` learns from the sensitive text before it trains, and the ledger pays for
them. All that comes after `release` sees only the noisy histograms.
"""

import secrets
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_propagation

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.ledger.ledger import Ledger, Past
from dp_sweeps.ledger.overlap import refuse_overlap
from dp_sweeps.ledger.pointer import TextLedger
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.counts import Counts, counts_epsilon
from dp_sweeps.spec import InputError, flag
from dp_sweeps.store.workspace import machine_lock

LENGTHS, RECORDS = "lengths of records", "records for each person"
LONGEST = 2048
_SHARE = 0.01  # of ε
_LEAST_ROOM = 10  # N over the noise's scale. With less, no bin would stand out.
# The longest length in each bin.
_LENGTH_BINS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536)
_RECORD_BINS = (1, 2, 4, 8, 16)  # the fewest in each
_WHOLE = 0.97  # the share of the records that the chosen length should hold
# In units of the noise's scale: a bin above the first is real, and so are its neighbours above the second.
_SURELY_REAL, _LIKELY_REAL = 6, 1.5


class Found(NamedTuple):
    """What the noisy counts show."""

    length: int | None  # in tokens. None if no bin stands out from the noise.
    share_longer: float
    fill: float  # the mean record's share of that length
    records: int  # of the median individual


def split_budget(
    epsilon: float, histograms: tuple[str, ...], individuals: int, ledger: Ledger
) -> tuple[Counts | None, float]:
    """The counts to release, if they would show anything, and the ε that is left for the run.

    An earlier start may have released counts and no run. Those come out of the run's share too.
    """
    spent = counts_epsilon(ledger.counts_for(None))
    counts = None
    own = limits.round_down(_SHARE * epsilon, 2)
    if histograms and individuals * own / len(histograms) >= _LEAST_ROOM:
        name = f"counts-{secrets.token_hex(6)}"
        counts = Counts(name=name, epsilon=own, within=epsilon, histograms=histograms)
        spent += own
    if not spent:
        return None, epsilon
    if (left := limits.round_down(round(limits.round_down(epsilon) - spent, 12))) <= 0:
        raise InputError(f"Earlier noisy counts of this data have used all of ε. Raise {flag('epsilon')}.")
    return counts, left


def release(counts: Counts, past: Past, dataset: Dataset, ledger: TextLedger, other_people: bool) -> Any:
    """Charge the ledger, and count. `dataset` is unpacked, and as long as the run's sequences may be."""
    with machine_lock():
        refuse_overlap(ledger, dataset.path, other_people)
        ledger.enter(past)
        ledger.enter(Past(counts=[counts]))
    split = dataset.train
    people = np.arange(split.individuals)
    # Each person is counted by one of their sequences. The bound on ε holds whichever that is.
    chosen = split.sequences_of(people, np.random.default_rng().integers(2**62, size=len(people)), 1)[:, 0]
    lengths = split.lengths(chosen)
    has_text = lengths > 0  # A person without text keeps one empty sequence, and must be in no bin.
    owned = split.counts(people)
    prompts = np.array([len(each) for each in split.layout.framing.label_prompts] or [0])
    lengths = lengths + 2 + prompts.take(split.stored(chosen, 1).targets_B, mode="clip")  # with the framing
    edges = [*(edge for edge in _LENGTH_BINS if edge < split.seq_len), split.seq_len]
    tops = [*edges[:-1], split.seq_len - 1]  # One more bin is for the records that fill a whole sequence.
    places = {
        LENGTHS: (np.searchsorted(tops, lengths[has_text]), len(edges) + 1),
        RECORDS: (np.searchsorted(_RECORD_BINS, owned[has_text], "right") - 1, len(_RECORD_BINS)),
    }
    noisy = {
        name: counts.noisy(np.bincount(bins, minlength=size)).tolist()
        for name, (bins, size) in places.items()
        if name in counts.histograms
    }
    return {"entry": counts.model_dump(), "noise_scale": counts.noise_scale, "edges": edges, "noisy": noisy}


def read(released: dict[str, Any], individuals: int) -> Found:
    scale, edges = released["noise_scale"], released["edges"]
    records = _real(released["noisy"].get(RECORDS, [0]), scale)
    median = _RECORD_BINS[_quantile(records, 0.5)]
    lengths = _real(released["noisy"][LENGTHS], scale)
    if not lengths.any():
        return Found(None, 0.0, 1.0, median)
    place = min(_quantile(lengths, _WHOLE), len(edges) - 1)
    length = edges[place]
    mean = np.average(np.minimum([*edges, length], length), weights=lengths)
    # A chat whose first reply does not fit is left out whole, and so is in no bin.
    missing = individuals - lengths[: place + 1].sum()
    share_longer = missing / individuals if missing > _SURELY_REAL * scale else 0
    return Found(length, float(share_longer), float(mean / length), median)


def _real(noisy: list[int], scale: float) -> NDArray[np.int64]:
    """A histogram with zeros in the bins that seem to hold nothing but noise."""
    values = np.array(noisy)
    return values * binary_propagation(values > _SURELY_REAL * scale, mask=values > _LIKELY_REAL * scale)


def _quantile(histogram: NDArray[np.int64], share: float) -> int:
    return int(np.searchsorted(histogram.cumsum(), share * histogram.sum()))
