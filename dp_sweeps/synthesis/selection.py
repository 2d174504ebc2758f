"""Which candidates are kept. It sees only candidates and releases, so it costs no privacy.

In arrays' names, N counts candidates, C labels, and K the cells that a candidate may fill.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LIKELIEST = 3  # labels that a candidate may be given, besides the one that it was written for
_REPEATED = 1000  # This is taken from the merits of a text's later copies.


class Offers(NamedTuple):
    cells_NK: NDArray  # The first is the one that the candidate was written for.
    merits_NK: NDArray


def by_labels(log_chances_NC: NDArray, cells_N: NDArray, groups: int) -> Offers:
    """A candidate keeps the values of the kept columns, and the judge may give it another label."""
    labels_NK = np.column_stack([cells_N // groups, np.argsort(-log_chances_NC, 1)[:, :_LIKELIEST]])
    merits_NK = np.take_along_axis(log_chances_NC, labels_NK, 1)
    return Offers(labels_NK * groups + cells_N[:, None] % groups, merits_NK)


def by_weights(weights_N: NDArray, cells_N: NDArray) -> Offers:
    """The highest of these merits are a weighted draw without replacement (the Gumbel-top-k trick)."""
    merits_N = np.log(weights_N + 1e-9) + np.random.default_rng().gumbel(size=len(weights_N))
    return Offers(cells_N[:, None], merits_N[:, None])


def chosen(texts: list[str], offers: Offers, quotas: NDArray) -> list[tuple[int, int]]:
    """The kept candidates' numbers, each with its cell, in a random order. The best offers are taken first.

    Where a cell has too few offers, the best of the other candidates make up the count.
    """
    firsts = {text.casefold(): number for number, text in reversed(list(enumerate(texts)))}
    is_repeated_N = np.array([firsts[text.casefold()] != number for number, text in enumerate(texts)])
    order = np.argsort(_REPEATED * is_repeated_N[:, None] - offers.merits_NK, axis=None)
    numbers = (order // offers.cells_NK.shape[1]).tolist()
    ranked = list(zip(numbers, offers.cells_NK.ravel()[order].tolist(), strict=True))
    left = quotas.tolist()
    kept: dict[int, int] = {}
    for number, cell in ranked:
        if left[cell] and number not in kept:
            left[cell] -= 1
            kept[number] = cell
    count = quotas.sum()
    for number, cell in ranked:
        if len(kept) < count and quotas[cell]:
            kept.setdefault(number, cell)
    return [(number, kept[number]) for number in np.random.default_rng().permutation(list(kept)).tolist()]
