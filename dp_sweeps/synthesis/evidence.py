"""The evidence that goes with a synthetic file. All that it says of the real text comes from noisy releases.

In arrays' names, R counts real records. Its models read words, and share no features with the judge.
"""

import math
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline

from dp_sweeps.privacy.score import Z_90
from dp_sweeps.synthesis.budget import EVIDENCE
from dp_sweeps.synthesis.releases import Arrays, People, Releases, as_shares, one_hot
from dp_sweeps.synthesis.table import Table

MOST_COMPARED = 20_000  # synthetic records
_NEAR_COPY = 0.8  # the cosine between two records' counts of words and of pairs of words
_WEIGHT = 0.5  # of each figure between 0 and 1. A person gives four of those, or two and their lengths.
_LENGTHS_WEIGHT = math.sqrt(0.5)
_LENGTH_QUANTILES = (0.2, 0.4, 0.6, 0.8)
_COMPARED_AT_ONCE = 500
_WORDS = HashingVectorizer(ngram_range=(1, 2), token_pattern=r"\w+", alternate_sign=False, n_features=2**18)


def evidence(
    table: Table, texts: list[str], cells: NDArray, shares: NDArray, releases: Releases
) -> dict[str, Any]:
    """`cells` are those of the synthetic `texts`, and `shares` their noisy shares in the real text."""
    columns = _columns(table, np.bincount(cells, minlength=len(shares)) / len(cells), shares)
    texts = texts[:MOST_COMPARED]
    edges = np.unique(np.quantile(_lengths(texts), _LENGTH_QUANTILES, method="lower"))

    def release(people: People, noise_multiplier: float) -> Arrays:
        is_held_R1 = people.held_out_R[:, None]
        usefulness_R2 = np.zeros((len(people.texts), 2))
        places = np.flatnonzero(is_held_R1)
        held_out = [people.texts[place] for place in places]
        if held_out and table.labels:
            labels = cells[:MOST_COMPARED] // table.groups
            usefulness_R2[places] = _right_labels(
                texts, labels, held_out, people.cells_R[places] // table.groups
            )
        elif held_out:
            usefulness_R2[places] = _right_words(texts, held_out)
        closeness_R2 = _closeness(texts, people.texts)
        lengths_RL = one_hot(np.searchsorted(edges, _lengths(people.texts)), len(edges) + 1).toarray()
        figures_R6 = np.hstack([usefulness_R2, closeness_R2 * is_held_R1, closeness_R2 * ~is_held_R1])
        values_RD = np.hstack([_WEIGHT * figures_R6, _LENGTHS_WEIGHT * lengths_RL * ~is_held_R1])
        return {
            "sums": people.noisy_sum(values_RD, noise_multiplier),
            "people": np.array([people.held_out_P.sum(), (~people.held_out_P).sum()]),
            "noise": np.array(noise_multiplier),
        }

    released = releases.once(EVIDENCE, release)
    held_out, trained = released["people"].tolist()
    names = ("accuracy", "baseline", "held_out_similarity", "held_out_copies", "similarity", "copies")
    figures = {
        name: _mean(total / _WEIGHT, people, float(released["noise"]) / _WEIGHT)
        for name, total, people in zip(names, released["sums"], [held_out] * 4 + [trained] * 2, strict=False)
    }
    real = as_shares(released["sums"][len(names) :] / _LENGTHS_WEIGHT, trained)
    own = np.bincount(np.searchsorted(edges, _lengths(texts)), minlength=len(real)) / len(texts)
    spans = [f"{low + 1} to {high}" if high > low + 1 else str(high) for low, high in pairwise([0, *edges])]
    return figures | {
        "held_out": held_out,
        "is_closer": any(_exceeds(figures[name], figures[f"held_out_{name}"]) for name in names[-2:]),
        "columns": columns,
        "lengths": _side_by_side([*spans, f"over {edges[-1]}"], real, own),
    }


def _lengths(texts: list[str]) -> list[int]:
    return [len(text.split()) for text in texts]


def _right_labels(texts: list[str], labels: NDArray, real: list[str], wanted: NDArray) -> NDArray:
    """For each real text: whether a classifier of the synthetic ones is right, and their commonest label."""
    classifier = SGDClassifier(random_state=0) if len(set(labels)) > 1 else DummyClassifier()
    model = make_pipeline(_WORDS, TfidfTransformer(), classifier).fit(texts, labels)
    return np.column_stack([model.predict(real) == wanted, np.bincount(labels).argmax() == wanted])


def _right_words(texts: list[str], real: list[str]) -> NDArray:
    """For each real text: the share of words that are guessed from the one before, and as the commonest."""
    after: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for text in texts:
        for before, word in pairwise(["", *text.casefold().split()]):
            after[before][word] += 1
    guesses = {before: words.most_common(1)[0][0] for before, words in after.items()}
    commonest = Counter(word for text in texts for word in text.casefold().split()).most_common(1)[0][0]
    shares_R2 = np.zeros((len(real), 2))
    for place, text in enumerate(real):
        words = text.casefold().split()
        for before, word in pairwise(["", *words]):
            shares_R2[place] += np.array([guesses.get(before, commonest) == word, commonest == word]) / len(
                words
            )
    return shares_R2


def _closeness(texts: list[str], real: list[str]) -> NDArray:
    """For each real text: its similarity to the nearest synthetic one, and whether that is a near copy."""
    synthetic = _WORDS.transform(texts).T.tocsr()
    parts = (real[first : first + _COMPARED_AT_ONCE] for first in range(0, len(real), _COMPARED_AT_ONCE))
    nearest_R = np.concatenate([(_WORDS.transform(part) @ synthetic).toarray().max(1) for part in parts])
    return np.column_stack([nearest_R, nearest_R >= _NEAR_COPY])


def _mean(total: float, people: int, noise: float) -> dict[str, float]:
    """With a 90% interval, for the noise and the widest spread that values in [0, 1] of that mean have."""
    value = float(np.clip(total / people, 0, 1))
    reach = Z_90 * math.hypot(noise / people, math.sqrt(value * (1 - value) / people))
    return {"value": value, "low": max(value - reach, 0), "high": min(value + reach, 1), "reach": reach}


def _exceeds(one: dict[str, float], other: dict[str, float]) -> bool:
    return one["value"] - other["value"] > math.hypot(one["reach"], other["reach"])


def _columns(table: Table, own: NDArray, real: NDArray) -> dict[str, list[dict[str, Any]]]:
    """The shares of each column's values, the commonest first."""
    columns = {}
    for place, (column, values) in enumerate(table.values.items()):
        numbers = [values.index(cell[place]) for cell in table.cells]
        rows = _side_by_side(list(values), np.bincount(numbers, real), np.bincount(numbers, own))
        columns[column] = sorted(rows, key=lambda row: -row["real"])
    return columns


def _side_by_side(values: list[str], real: NDArray, own: NDArray) -> list[dict[str, Any]]:
    rows = zip(values, real.tolist(), own.tolist(), strict=True)
    return [dict(zip(("value", "real", "synthetic"), row, strict=True)) for row in rows]
