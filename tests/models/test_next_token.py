"""What a decoder is shown, and what it must predict."""

import pytest
import torch

from dp_sweeps.data.split import NO_LABEL, Special
from dp_sweeps.spec.run import Recipe
from dp_sweeps.tasks.objectives import NextToken
from tests import tiny

ONE_FOR_ALL = Special(pad=1, cls=1, sep=1, mask=None, all=(1,))


@pytest.mark.parametrize("special", [tiny.SPECIAL, ONE_FOR_ALL], ids=["bert's", "gpt-2's"])
def test_the_labels_are_the_text_and_nothing_else(special):
    start, end, pad, objective = special.cls, special.sep, special.pad, NextToken(special)
    tokens = [[start, 7, 8, 9, end], [start, 7, end, pad, pad], objective.blank(5).tolist()]
    batch = objective(torch.tensor(tokens), torch.zeros(3))
    assert batch.ids_BS.tolist() == [row[:3] for row in tokens]
    assert batch.labels_BK.tolist() == [[7, 8, 9], [7, NO_LABEL, NO_LABEL], [NO_LABEL] * 3]


def test_no_position_sees_its_own_label():
    model = tiny.model(tiny.shape("decoder"))
    tokens = torch.from_numpy(tiny.sequences(model.shape, 1)).repeat(2, 1)
    tokens[:, 1:-1], tokens[1, 5] = 7, 8
    logits = tiny.logits(model, NextToken(tiny.SPECIAL)(tokens, None))
    assert ((logits[0] - logits[1]).abs().amax(1) > 1e-4).tolist() == [False] * 5 + [True] * 5


def test_a_wide_tied_decoder_starts_near_a_blind_guess():
    job = tiny.job(tiny.shape("decoder", width=256, vocab_size=500))
    trainer = tiny.trainer(job)
    assert 6.2 < trainer.evaluate(lambda members: job.tokens(0, members), job.sampler.members(1)) < 7.2


def test_the_mask_rate_is_no_part_of_a_decoders_recipe():
    recipe = tiny.job(tiny.shape("decoder")).recipe
    assert Recipe.model_validate(recipe.model_dump() | {"mask_rate": 0.5}) == recipe


def test_a_whole_step_releases_the_clipped_mean():
    job = tiny.job(tiny.shape("decoder"))
    trainer = tiny.trainer(job, microbatch=4)
    assert tiny.error(trainer.gradient(job, 1), tiny.mean_gradient(trainer, job, 1)) < 1e-5
