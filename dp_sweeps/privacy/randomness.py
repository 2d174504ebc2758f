"""Where a run's randomness comes from: one key, and an independent stream for each purpose and step."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Self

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
