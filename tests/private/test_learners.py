"""A second learner gets the private run's ledger, statement, direct checks, rehearsal and resuming."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from dp_sweeps import api, learners
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.learners.learner import WrongExport
from dp_sweeps.tracking.registry import ALIAS
from tests.private.token_shares import SharesExport, SharesLearner, SharesTrainer

SPEC = """\
learner: token-shares
epsilon: 8
delta: 1e-5
steps: 60
log_every: 20
learning_rate: 0.005
execution: {device: cpu}
"""


class Killed(BaseException):
    pass


@pytest.fixture
def shares(train, tmp_path, monkeypatch):
    monkeypatch.setattr(learners, "LEARNERS", [*learners.LEARNERS, SharesLearner])
    spec = tmp_path / "shares.yaml"
    spec.write_text(SPEC)
    return lambda overrides=None, **options: train(overrides, spec, **options)


@pytest.fixture
def charged(messages, tmp_path):
    """The steps that the ledger has recorded for each run."""

    def charged():
        runs = api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"]
        return {run["run"]: run["recorded"] for run in runs}

    return charged


def test_it_trains_on_full_batches_resumes_and_pays_once(shares, charged, train, messages, data, monkeypatch):
    steps = []

    def killed_once(trainer, job, step, update=None, real=SharesTrainer.step):
        if update:  # The preflight's steps have none.
            steps.append(step)
            if len(steps) == 30:
                raise Killed
        real(trainer, job, step, update)

    monkeypatch.setattr(SharesTrainer, "step", killed_once)
    assert shares(dry_run=True)["steps_left"] == 60
    assert charged() == {}
    with pytest.raises(Killed):
        shares()
    assert list(charged().values()) == [20]
    result = shares(eval_data=data, register="shares")
    assert steps == [*range(1, 31), *range(21, 61)]
    assert shares()["run"] == result["run"]
    assert charged() == {result["run"]: 60}

    assert result["batch_size"] == result["individuals"] == 211
    assert api.account(statement=result)["epsilon"] == result["epsilon"] <= 8
    assert json.loads(Path(result["statement"]).read_text())["trained"]["model"] == "token shares"
    assert result["model_uri"] == f"models:/shares@{ALIAS}"
    split = Dataset.open(messages["path"]).train
    counts = np.bincount(split.gather(np.arange(len(split))).flatten())
    learned = load_file(Path(result["model"], "model.safetensors"))["values"][: len(counts)]
    assert np.corrcoef(learned, counts)[0, 1] > 0.6
    assert 0 < result["eval_loss"] < 0.5

    with pytest.raises(api.InputError, match="already spent privacy"):
        train()  # A transformer on the same data is another run in the same ledger.


def test_one_that_does_not_clip_is_refused_for_free(shares, charged, monkeypatch):
    def unclipped(trainer, members, rows, seed, clip_norm):
        trainer.total.copy_(trainer.gradients(rows(members)).sum(0) / clip_norm)

    monkeypatch.setattr(SharesTrainer, "accumulate", unclipped)
    with pytest.raises(api.RunError, match="moved the clipped sum"):
        shares()
    assert charged() == {}


def test_one_that_cannot_be_exported_is_refused_for_free(shares, charged, monkeypatch):
    def wrong(export, folder, check):
        raise WrongExport("It does not load.")

    monkeypatch.setattr(SharesExport, "save", wrong)
    with pytest.raises(api.InputError, match="rehearsal"):
        shares()
    assert charged() == {}


@pytest.mark.parametrize(
    ("overrides", "cause"), [({"learner": "other"}, "no learner 'other'"), ({"model": "1x16"}, "key 'model'")]
)
def test_a_spec_is_checked_against_its_own_learner(shares, overrides, cause):
    with pytest.raises(api.InputError, match=cause):
        shares(overrides)
