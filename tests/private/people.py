"""Made-up people, and what the tests of their ledgers share."""

import random
import string
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from dp_sweeps import api
from dp_sweeps.ledger.ledger import Ledger

TOKENIZER = Path(__file__).parents[1] / "stored/v1/public"
SPEC = """\
model: 1x8
variant: bert
epsilon: 2
delta: 1e-5
batch_size: 10
steps: 4
log_every: 2
learning_rate: 2^-7
sampling: deterministic
execution: {device: cpu}
"""


@pytest.fixture
def here(tmp_path, monkeypatch, mlflow_uri):
    """A current folder with `spec.yaml` in it."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path


def notes(topic, count=40):
    """Notes on two topics have no passage in common."""
    draw = random.Random(topic)
    return [
        " ".join("".join(draw.choices(string.ascii_lowercase, k=6)) for _ in range(10)) for _ in range(count)
    ]


def prepared(name, ids=None, texts=None):
    """The dataset `name`, from `name`.csv. By default its people and their notes are in no other."""
    rows = (f"{ids or name}-{number},{text}\n" for number, text in enumerate(texts or notes(name)))
    Path(f"{name}.csv").write_text("author,text\n" + "".join(rows))
    return api.prepare(
        f"{name}.csv", name, public=False, user_column="author", tokenizer=TOKENIZER, seq_len=8
    )


def train(data, overrides=None, **options):
    return api.train("spec.yaml", data, overrides, **options)


def runs(data, **options):
    """Each run in the dataset's ledger, and its released steps."""
    return {each["run"]: each["recorded"] for each in api.ledger(data, **options)["runs"]}


@contextmanager
def killed():
    """The run in the block ends after its first checkpoint."""

    def dying(book, run, *, after, upto, record=Ledger.record):
        if after:
            raise KeyboardInterrupt
        record(book, run, after=after, upto=upto)

    with mock.patch.object(Ledger, "record", dying), pytest.raises(KeyboardInterrupt):
        yield
