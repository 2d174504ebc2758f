"""Where a run's randomness comes from: one key, and an independent stream for each purpose and step."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Key:
    """Streams are derived by keyed BLAKE2b, so a step can be redone, or done by any worker, with no state."""

    secret: bytes = field(repr=False)
    repeatable: bool = False
    # A run that began with the non-cryptographic shuffle must keep it. With other groups it would pass its ε.
    legacy_shuffle: bool = False

    @classmethod
    def seeded(cls, seed: int) -> Self:
        """A repeatable key. It hides nothing, so noise or Poisson samples from it give no privacy."""
        return cls(hashlib.blake2b(str(seed).encode()).digest(), repeatable=True)

    def bits(self, purpose: str, step: int, count: int) -> int:
        digest = hashlib.blake2b(f"{purpose}/{step}".encode(), key=self.secret).digest()
        return int.from_bytes(digest) >> (512 - count)

    def generator(self, purpose: str, step: int) -> np.random.Generator:
        """ChaCha20, whose output tells nothing of its key. A repeatable key has no secret to protect."""
        if self.repeatable:
            return np.random.Generator(np.random.PCG64DXSM(self.bits(purpose, step, 256)))
        from randomgen import ChaCha

        return np.random.Generator(ChaCha(key=self.bits(purpose, step, 256), rounds=20))

    def shuffle_table(self, turn: int, width: int) -> NDArray[np.uint32]:
        """One round of the groups' shuffle: a random function on numbers of `width` bits.

        SHAKE256 gives the same table on every machine and with every version of numpy, as a restart needs.
        """
        if self.repeatable or self.legacy_shuffle:
            return (self.draws("groups", turn, np.arange(2**width)) >> (64 - width)).astype(np.uint32)
        stream = hashlib.shake_256(self.bits("groups", turn, 256).to_bytes(32))
        return np.frombuffer(stream.digest(4 * 2**width), "<u4") >> (32 - width)

    def draws(self, purpose: str, step: int, numbers: NDArray[np.integer]) -> NDArray[np.uint64]:
        """64 well-mixed bits for each number, whatever other numbers are asked for with it.

        They are not cryptographic. Use them only where ε holds for any choice, as for a text's window.
        """
        mixed: NDArray[Any] = (numbers.astype(np.uint64) + self.bits(purpose, step, 64)) * 0xBF58476D1CE4E5B9
        mixed = (mixed ^ (mixed >> 29)) * 0x94D049BB133111EB
        return mixed ^ (mixed >> 32)


_ROUNDS = 24  # many, since a small N leaves each half only a few bits
_PLACES_AT_ONCE = 16_384


class Sampler(Protocol):
    def members(self, step: int) -> NDArray[np.int64]:
        """The distinct individuals in a step, counted from 1. Every worker gets the same answer."""


@dataclass(frozen=True)
class PoissonSampler:
    individuals: int
    rate: float
    key: Key
    cap: int | None = None

    def members(self, step: int) -> NDArray[np.int64]:
        """A binomial size, then a uniform subset of that size: the law of N independent coin flips.

        Truncation keeps a uniform subset of that sample, which is a smaller uniform subset of everyone.
        """
        generator = self.key.generator("sampling", step)
        size = generator.binomial(self.individuals, self.rate)
        return generator.choice(self.individuals, min(size, self.cap or size), replace=False, shuffle=False)


class GroupSampler:
    def __init__(self, individuals: int, size: int, key: Key) -> None:
        self._individuals, self._size = individuals, size
        self._shuffle = _Shuffle(individuals, key)
        self._cached: tuple[int, NDArray[np.int64]] | None = None

    def members(self, step: int) -> NDArray[np.int64]:
        """Consecutive places in one fixed shuffle of all individuals, worked out for a few groups at once."""
        size, groups = self._size, self._individuals // self._size
        group = (step - 1) % groups
        at_once = max(1, _PLACES_AT_ONCE // size)
        first = group - group % at_once
        if self._cached is None or self._cached[0] != first:
            places = np.arange(first * size, min(first + at_once, groups) * size)
            self._cached = first, self._shuffle.at(places).reshape(-1, size)
        return self._cached[1][group - first]


class CyclicSampler:
    def __init__(self, individuals: int, groups: int, rate: float, key: Key, groups_key: Key) -> None:
        self._groups = groups
        self._shuffle = _Shuffle(individuals, groups_key)
        self._within = PoissonSampler(individuals // groups, rate, key)
        self._cached: dict[int, NDArray[np.int64]] = {}

    def members(self, step: int) -> NDArray[np.int64]:
        """A Poisson sample of one group's places in a fixed shuffle, worked out for a few steps at once."""
        if step not in self._cached:
            size = self._within.individuals
            steps = range(step, step + math.ceil(_PLACES_AT_ONCE / (64 + size * self._within.rate)))
            places = [(each - 1) % self._groups * size + self._within.members(each) for each in steps]
            members = self._shuffle.at(np.concatenate(places))
            ends = np.cumsum([len(each) for each in places])
            self._cached = dict(zip(steps, np.split(members, ends[:-1]), strict=True))
        return self._cached[step]


class _Shuffle:
    """A keyed permutation of 0 … N−1: a Feistel network, applied again to whatever lands beyond N.

    Each round looks half of a number's bits up in a table, so the tables take O(√N) memory.
    """

    def __init__(self, individuals: int, key: Key) -> None:
        self._individuals = individuals
        self._half = (max(individuals - 1, 2).bit_length() + 1) // 2
        self._tables = [key.shuffle_table(turn, self._half) for turn in range(_ROUNDS)]

    def at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        numbers, half = places.astype(np.int64), self._half
        outside = np.ones(len(numbers), dtype=bool)
        while outside.any():
            left, right = numbers[outside] >> half, numbers[outside] & (2**half - 1)
            for table in self._tables:
                left, right = right, left ^ table[right]
            numbers[outside] = left << half | right
            outside = numbers >= self._individuals
        return numbers
