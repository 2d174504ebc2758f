import itertools

import pytest

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from tests.data_prep.samples import WORDS


@pytest.fixture(scope="session")
def vocabulary(tmp_path_factory):
    """A public dataset whose tokenizer has one token for each of `WORDS`."""
    folder = tmp_path_factory.mktemp("vocabulary")
    (folder / "words.txt").write_text("\n".join(WORDS))
    return api.prepare(folder / "words.txt", folder / "dataset", public=True)["path"]


@pytest.fixture(scope="session")
def prepare(tmp_path_factory, vocabulary):
    """Prepares inputs, by default as sensitive text, in a new folder. Returns the result and the dataset.

    Without a user column, each record is declared to be one person's.
    """
    folder, numbers = tmp_path_factory.mktemp("datasets"), itertools.count()

    def run(inputs, **options):
        options = {"public": False, "tokenizer": vocabulary, "seq_len": 16, **options}
        options.setdefault("one_record_each", not options.get("user_column"))
        result = api.prepare(inputs, folder / str(next(numbers)), **options)
        return result, Dataset.open(result["path"])

    return run
