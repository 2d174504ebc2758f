import pytest
import torch

from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.tasks.objectives import Masker
from tests import tiny

SHAPE = tiny.shape(vocab_size=1000, seq_len=42)
MASKER = Masker(tiny.SPECIAL, 1000, 0.15, torch.device("cpu"))
TOKENS = torch.from_numpy(tiny.sequences(SHAPE, 4000)).long()


def test_the_share_of_text_that_is_predicted_and_how_it_is_shown():
    ids, attend, where, labels = MASKER(TOKENS, torch.arange(4000))
    used, text = labels != NO_LABEL, (TOKENS >= 5).sum(1)
    assert torch.equal(used.sum(1), (text.double() * 0.15 + 0.5).floor().clamp(min=1).long())
    assert torch.equal(labels[used], TOKENS.gather(1, where)[used])
    assert labels[used].min() >= 5
    assert torch.equal(attend, tiny.SPECIAL.pad != TOKENS)

    shown = ids.gather(1, where)[used]
    assert (shown == tiny.SPECIAL.mask).double().mean() == pytest.approx(0.8, abs=0.012)
    assert (shown == labels[used]).double().mean() == pytest.approx(0.1, abs=0.01)
    assert shown[shown != tiny.SPECIAL.mask].min() >= 5
    assert (ids != TOKENS).sum() == (shown != labels[used]).sum()


def test_every_position_is_as_likely():
    full = torch.full((4000, 42), 7)
    counts = MASKER(full, torch.arange(4000)).where_BK.flatten().bincount()
    assert ((counts - counts.double().mean()).abs() < 4 * counts.double().mean().sqrt()).all()


def test_a_mask_depends_on_its_own_example_alone():
    seeds = torch.arange(4000) ^ (2**63 - 12345)
    for whole, alone in zip(MASKER(TOKENS, seeds), MASKER(TOKENS[17:18], seeds[17:18]), strict=True):
        assert torch.equal(whole[17:18], alone)


def test_a_blank_sequence_has_no_labels():
    assert (MASKER(MASKER.blank(42)[None], torch.tensor([3])).labels_BK == NO_LABEL).all()
