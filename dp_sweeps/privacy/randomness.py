"""A run's random choices: the key that they all come from, and the samplers that draw each batch.

No sampler builds a list of all N individuals. A mechanism's `Scheme` chooses which sampler runs.
"""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Key:
    """The source of an independent random stream for each purpose and step.

    Streams are derived by keyed BLAKE2b, so any worker can draw any step, and there is no state to save.
    """

    secret: bytes = field(repr=False)
    repeatable: bool = False
    # A stored run that began with the older shuffle must keep it. New groups would make it exceed its ε.
    legacy_shuffle: bool = False

    @classmethod
    def seeded(cls, seed: int) -> Self:
        """A repeatable key for public experiments. Anyone can guess it, so it gives no privacy."""
        return cls(hashlib.blake2b(str(seed).encode()).digest(), repeatable=True)

    def bits(self, purpose: str, step: int, count: int) -> int:
        digest = hashlib.blake2b(f"{purpose}/{step}".encode(), key=self.secret).digest()
        return int.from_bytes(digest) >> (512 - count)

    def generator(self, purpose: str, step: int) -> np.random.Generator:
        """A cryptographic generator (ChaCha20), or a faster one if the key is no secret."""
        if self.repeatable:
            return np.random.Generator(np.random.PCG64DXSM(self.bits(purpose, step, 256)))
        from randomgen import ChaCha

        return np.random.Generator(ChaCha(key=self.bits(purpose, step, 256), rounds=20))

    def shuffle_table(self, turn: int, width: int) -> NDArray[np.uint32]:
        """The table for one round of `_Shuffle`: a random function on numbers of `width` bits.

        A restart needs the same table, which SHAKE256 gives on every machine and with every version of numpy.
        """
        if self.repeatable or self.legacy_shuffle:
            return (self.draws("groups", turn, np.arange(2**width)) >> (64 - width)).astype(np.uint32)
        stream = hashlib.shake_256(self.bits("groups", turn, 256).to_bytes(32))
        return np.frombuffer(stream.digest(4 * 2**width), "<u4") >> (32 - width)

    def draws(self, purpose: str, step: int, numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
        """Hash each number to 64 random-looking bits, independently of the other numbers in the array.

        The hash is not cryptographic. Use it only for choices that ε does not depend on, such as which window
        of a long text to train on.
        """
        mixed: NDArray[Any] = (numbers.astype(np.uint64) + self.bits(purpose, step, 64)) * 0xBF58476D1CE4E5B9
        mixed = (mixed ^ (mixed >> 29)) * 0x94D049BB133111EB
        return mixed ^ (mixed >> 32)


_ROUNDS = 24  # The shuffle needs many, because a small N leaves each half only a few bits.
_PLACES_AT_ONCE = 16_384


class Sampler(Protocol):
    def members(self, step: int) -> NDArray[np.int64]:
        """The distinct individuals in a step. Steps count from 1, and all workers get the same answer."""


@dataclass(frozen=True)
class PoissonSampler:
    """Each individual joins each step independently, with probability `rate`."""

    individuals: int
    rate: float
    key: Key
    cap: int | None = None

    def members(self, step: int) -> NDArray[np.int64]:
        """Draw a binomial size, and then a uniform subset of that size. This equals N independent coin flips.

        Cutting that subset at random to `cap` is the same as drawing a smaller uniform subset.
        """
        generator = self.key.generator("sampling", step)
        size = generator.binomial(self.individuals, self.rate)
        return generator.choice(self.individuals, min(size, self.cap or size), replace=False, shuffle=False)


class GroupSampler:
    """Shuffles the individuals once, and then cycles through fixed groups of `size`."""

    def __init__(self, individuals: int, size: int, key: Key) -> None:
        self._individuals = individuals
        self._size = size
        self._shuffle = _Shuffle(individuals, key)
        self._cached: tuple[int, NDArray[np.int64]] | None = None

    def members(self, step: int) -> NDArray[np.int64]:
        """Look up several groups at once, since each lookup in the shuffle has a fixed cost."""
        size = self._size
        groups = self._individuals // size
        group = (step - 1) % groups
        at_once = max(1, _PLACES_AT_ONCE // size)
        first = group - group % at_once
        if self._cached is None or self._cached[0] != first:
            places = np.arange(first * size, min(first + at_once, groups) * size)
            self._cached = first, self._shuffle.at(places).reshape(-1, size)
        return self._cached[1][group - first]


class CyclicSampler:
    """Cycles through fixed groups, and takes a Poisson sample of each step's group."""

    def __init__(self, individuals: int, groups: int, rate: float, key: Key, groups_key: Key) -> None:
        self._groups = groups
        self._shuffle = _Shuffle(individuals, groups_key)
        self._within = PoissonSampler(individuals // groups, rate, key)
        self._cached: dict[int, NDArray[np.int64]] = {}

    def members(self, step: int) -> NDArray[np.int64]:
        """Draw several steps at once, since each lookup in the shuffle has a fixed cost."""
        if step not in self._cached:
            size = self._within.individuals
            steps = range(step, step + math.ceil(_PLACES_AT_ONCE / (64 + size * self._within.rate)))
            places = [(each - 1) % self._groups * size + self._within.members(each) for each in steps]
            members = self._shuffle.at(np.concatenate(places))
            ends = np.cumsum([len(each) for each in places])
            self._cached = dict(zip(steps, np.split(members, ends[:-1]), strict=True))
        return self._cached[step]


class _Shuffle:
    """A random permutation of 0 … N−1 that takes only O(√N) memory.

    It is a Feistel network, whose rounds each look up half of a number's bits in a table. A result of N or
    more goes through the network again.
    """

    def __init__(self, individuals: int, key: Key) -> None:
        self._individuals = individuals
        self._half = (max(individuals - 1, 2).bit_length() + 1) // 2
        self._tables = [key.shuffle_table(turn, self._half) for turn in range(_ROUNDS)]

    def at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        numbers = places.astype(np.int64)
        half = self._half
        outside = np.ones(len(numbers), dtype=bool)
        while outside.any():
            left, right = numbers[outside] >> half, numbers[outside] & (2**half - 1)
            for table in self._tables:
                left, right = right, left ^ table[right]
            numbers[outside] = left << half | right
            outside = numbers >= self._individuals
        return numbers
