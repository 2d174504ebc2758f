import hashlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import GroupSampler, Key

SECRET = Key(bytes(32))


def batches(individuals, batch_size, steps, sampling="poisson", key=SECRET):
    mechanism = Mechanism(
        individuals=individuals, batch_size=batch_size, steps=steps, noise_multiplier=1, sampling=sampling
    )
    sampler = mechanism.scheme.sampler(key, key)
    return [sampler.members(step) for step in range(1, steps + 1)]


def test_poisson_sampling_is_independent_coin_flips():
    joined = np.zeros((3000, 1000))
    for row, members in zip(joined, batches(1000, 100, 3000), strict=True):
        np.add.at(row, members, 1)
    assert joined.max() == 1
    assert joined.sum(1).mean() == pytest.approx(100, abs=0.6)
    assert joined.sum(1).var() == pytest.approx(90, rel=0.08)  # a shuffle would give 0
    assert joined.sum(0).var() == pytest.approx(270, rel=0.15)  # and so it would here
    assert (joined[1:] * joined[:-1]).mean() == pytest.approx(0.01, rel=0.03)


def test_a_tiny_rate_is_not_rounded_and_costs_only_the_batch():
    tracemalloc.start()
    sizes = [len(members) for members in batches(10**9, 1024, 400, key=Key.seeded(0))]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.mean(sizes) == pytest.approx(1024, abs=5)  # three standard errors
    assert peak < 400 * 1024 * 8 * 2


@given(st.integers(1, 3000), st.integers(1, 3000), st.builds(Key, st.binary(max_size=32), st.booleans()))
def test_deterministic_batches_are_fixed_disjoint_groups(individuals, batch_size, key):
    batch_size = 1 + batch_size % individuals
    groups = individuals // batch_size
    steps = np.array(batches(individuals, batch_size, 2 * groups + 1, "deterministic", key))
    assert len(np.unique(steps[:groups])) == groups * batch_size
    assert 0 <= steps.min() <= steps.max() < individuals
    assert np.array_equal(steps[groups:], steps[: groups + 1])


def test_groups_stay_disjoint_across_the_samplers_chunks_and_follow_the_key():
    first, other = (np.array(batches(50_021, 1000, 50, "deterministic", key)) for key in (SECRET, Key(b"1")))
    assert len(np.unique(first)) == 50_000
    assert abs(np.corrcoef(first.ravel(), np.arange(50_000))[0, 1]) < 0.02
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("individuals", "legacy", "seeded"),
    [
        (1000, [56, 170, 611, 94], [465, 854, 847, 745]),
        (10**9, [367198538, 675075018, 56795035, 549437445], [933797550, 271188707, 409709253, 823589294]),
    ],
)
def test_runs_and_sweeps_that_began_with_the_legacy_shuffle_keep_their_groups(individuals, legacy, seeded):
    keys = Key(bytes(range(32)), legacy_shuffle=True), Key.seeded(0)
    assert [GroupSampler(individuals, 4, key).members(1).tolist() for key in keys] == [legacy, seeded]


def test_a_secret_keys_shuffle_is_a_feistel_network_on_shake256():
    """Stored runs rest on this permutation. It is written out here without numpy, and must never change."""
    secret = bytes(range(32))

    def shuffled(number):
        left, right = divmod(number, 32)
        for turn in range(24):
            seed = hashlib.blake2b(f"groups/{turn}".encode(), key=secret).digest()[:32]
            word = hashlib.shake_256(seed).digest(4 * right + 4)[-4:]
            left, right = right, left ^ (int.from_bytes(word, "little") >> 27)
        return number if (number := 32 * left + right) < 700 else shuffled(number)

    assert GroupSampler(700, 700, Key(secret)).members(1).tolist() == list(map(shuffled, range(700)))


def test_the_shuffle_holds_no_list_of_all_individuals():
    tracemalloc.start()
    batches(10**9, 1024, 20, "deterministic")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_a_key_does_not_show_its_secret():
    assert "hidden" not in repr(Key(b"hidden"))
