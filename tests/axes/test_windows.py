"""A model shorter than its data: what it trains on, and what it is scored on."""

import numpy as np
import pytest
import torch

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.spec import InputError
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.sweep.search import GridSearch
from dp_sweeps.tasks.objectives import Masker, NextToken, in_windows
from tests import tiny
from tests.tiny import SPECIAL

LENGTH = 24
OBJECTIVES = {"masked": Masker(SPECIAL, 2000, 0.3, torch.device("cpu")), "causal": NextToken(SPECIAL)}


def numbered():
    """A sequence of each length. No token occurs twice, so a label says where it came from."""
    tokens = torch.zeros(LENGTH - 1, LENGTH, dtype=torch.int64)
    for count, row in enumerate(tokens):
        row[: count + 2] = torch.tensor([SPECIAL.cls, *range(50 * count, 51 * count), SPECIAL.sep])
    return tokens, torch.arange(len(tokens))


def labels(batch):
    return sorted(batch.labels_BK[batch.labels_BK != NO_LABEL].tolist())


@pytest.mark.parametrize("kind", OBJECTIVES)
@pytest.mark.parametrize("seq_len", [3, 4, 9, 13, 23])
def test_every_length_is_scored_on_the_same_tokens_once(kind, seq_len):
    whole, short = OBJECTIVES[kind](*numbered()), in_windows(OBJECTIVES[kind], *numbered(), seq_len)
    assert labels(short) == labels(whole) != []
    assert short.ids_BS.shape[1] <= seq_len
    assert (short.ids_BS[:, 0] == SPECIAL.cls).all()


def test_a_decoders_label_follows_its_context():
    batch = in_windows(OBJECTIVES["causal"], *numbered(), 9)
    scored = batch.labels_BK[:, 1:] != NO_LABEL
    assert (batch.ids_BS[:, 1:][scored] + 1 == batch.labels_BK[:, 1:][scored]).all()
    assert batch.attend_BS[-1].all()  # 22 tokens in windows of 7: the last, with one label, is still full


def test_a_masked_label_is_hidden_as_it_was_at_full_length():
    def shown(batch):
        pairs = torch.stack([batch.labels_BK, batch.ids_BS.gather(1, batch.where_BK)], -1)
        return sorted(pairs[batch.labels_BK != NO_LABEL].tolist())

    short = in_windows(OBJECTIVES["masked"], *numbered(), 9)
    assert shown(short) == shown(OBJECTIVES["masked"](*numbered()))
    assert (short.attend_BS == (short.ids_BS != SPECIAL.pad)).all()
    assert ((short.ids_BS == SPECIAL.sep).sum(1) == 1).all()


@pytest.mark.parametrize("variant", ["rotary", "decoder"])
def test_short_sequences_score_alike_however_they_are_padded(variant):
    job = tiny.job(tiny.shape(variant))
    trainer, members = tiny.trainer(job, microbatch=4), np.arange(13)
    padded = np.pad(job.tokens(0, members), ((0, 0), (0, 9)), constant_values=SPECIAL.pad)
    as_long = trainer.evaluate(lambda rows: job.tokens(0, rows), members)
    assert trainer.evaluate(padded.__getitem__, members) == pytest.approx(as_long, rel=1e-5)


def test_a_training_window_stays_within_its_own_sequence(data):
    dataset, indices = Dataset.open(data), np.arange(300)
    special, whole = dataset.manifest.special, dataset.train.gather(indices)
    assert (dataset.train.windows(indices, 12, indices.astype(np.uint64)) == whole).all()
    seen = [set() for _ in indices]
    for draw in range(10):
        short = dataset.train.windows(indices, 6, np.full(300, draw, np.uint64))
        for row, found in zip(short.tolist(), seen, strict=True):
            assert row[0] == special.cls
            found.add(tuple(row[1 : row.index(special.sep)]))
    for row, found in zip(whole.tolist(), seen, strict=True):
        own = row[1 : row.index(special.sep)]
        assert found == {tuple(own[start : start + 4]) for start in range(max(1, len(own) - 3))}


def test_a_spec_lists_lengths_and_batch_sizes(spec, tmp_path):
    overrides = {"seq_len": "[6, 12]", "batch_sizes": "8, 32"}
    dry = api.sweep(spec, overrides, dry_run=True, workspace=tmp_path)
    settings = read_sweep(str(spec), overrides)
    search = GridSearch(settings, "abc", settings.shapes(200, 12), Workspace(tmp_path))
    runs = [run for run, _ in iter(search.start, None)]
    assert dry["runs"] == len({run.id for run in runs}) == len(set(map(settings.label, runs))) == 2 * 2 * 2
    assert dry["flops"] == sum(run.flops for run in runs)
    assert {(run.recipe.shape.seq_len, run.batch_size) for run in runs} == {
        (6, 8),
        (6, 32),
        (12, 8),
        (12, 32),
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seq_lens": "[8, 16]"}, "Prepare the text with `seq_len=16`"),
        ({"seq_len": "2"}, "greater than or equal to 3"),
        ({"batch_sizes": "[1,024, 64]"}, "Write 1024, not 1,024"),
        ({"batch_sizes": "[8, 1M]"}, "cannot be drawn"),
    ],
)
def test_sizes_that_cannot_run_are_refused(spec, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        api.sweep(spec, overrides, dry_run=True, workspace=tmp_path)
