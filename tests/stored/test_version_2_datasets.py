"""Datasets as version 2 wrote them, from the made-up records beside them. Never regenerate them."""

from pathlib import Path

import pytest

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from tests.data_prep.samples import class_rows, next_token_rows, spelled

V2 = Path(__file__).with_name("v2") / "datasets"


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("text", ["a b [SEP]", "k [SEP]", "c d e f", "g h i j [SEP]"]),
        ("packed", ["a b [SEP] k [SEP]", "c d e f", "g h i j [SEP]"]),
        ("chats", ["- b [SEP] - - m [SEP]", ""]),
        ("labelled", ["- - a b [SEP]", "- - k [SEP]", "- - c d e f g h"]),
    ],
)
def test_what_a_decoder_learns(name, labels):
    dataset = Dataset.open(V2 / name)
    rows = spelled(dataset, next_token_rows(dataset.train, range(len(dataset.train)), 8))
    assert [learned.rstrip(" -") for _, learned in rows] == labels
    assert dataset.train.individuals == 2


def test_what_a_classifier_learns():
    dataset = Dataset.open(V2 / "labelled")
    assert class_rows(dataset.train, [0], 5).tolist() == [[[2, 5, 6, 3, 0], [-100, -100, -100, 1, -100]]]
    assert dataset.manifest.labels == ("x", "y")


def test_plain_text_has_the_fingerprint_that_version_1_gave_it(tmp_path):
    options = {"public": False, "user_column": "who", "tokenizer": V2 / "text", "seq_len": 8}
    result = api.prepare(V2 / "records.jsonl", tmp_path / "again", **options, public_tokenizer=True)
    assert result["fingerprint"] == "652887239a16f655ed72c15be42974aa"


def test_version_1_marks_no_ends():
    dataset = Dataset.open(V2.parents[1] / "v1" / "public")
    manifest = dataset.manifest
    assert (manifest.ends, manifest.kind, manifest.packed) == (False, "text", False)
    assert (manifest.framing.start, manifest.framing.end) == ((2,), (3,))
    assert not dataset.train.stored(range(len(dataset.train)), manifest.seq_len).ends_B.any()
