import json
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dp_sweeps.api import InputError
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.preparation import index
from dp_sweeps.preparation import prepare as preparing
from tests.data_prep.samples import WORDS, by_individual, next_token_rows, spelled, write, write_jsonl

RECORDS = st.lists(
    st.tuples(st.sampled_from("abcde"), st.lists(st.sampled_from(WORDS), min_size=1, max_size=30)),
    min_size=1,
    max_size=20,
)


@given(records=RECORDS, seq_len=st.integers(3, 12), pack=st.booleans())
def test_each_individual_owns_exactly_their_own_words(prepare, tmp_path_factory, records, seq_len, pack):
    path = write_jsonl(tmp_path_factory.mktemp("in") / "a.jsonl", [(a, " ".join(w)) for a, w in records])
    result, dataset = prepare(path, user_column="author", seq_len=seq_len, pack=pack)
    expected = {}
    for author, words in records:
        expected.setdefault(author, []).extend(words)
    assert [" ".join(texts).split() for texts in by_individual(dataset)] == list(expected.values())
    pieces = sum(math.ceil(len(words) / (seq_len - 2)) for _, words in records)
    assert result["sequences"] <= pieces if pack else result["sequences"] == pieces
    labels = next_token_rows(dataset.train, range(result["sequences"]), seq_len)[:, 1]
    assert (labels == dataset.manifest.special.sep).sum() == len(records)
    assert (labels >= 0).sum() == result["loss_tokens"]
    assert result["tokens"] == sum(len(words) for _, words in records)
    assert (result["records"], result["individuals"]) == (len(records), len(expected))

    with pytest.MonkeyPatch.context() as patch:  # the sizes of shards and batches change nothing
        patch.setattr(preparing, "SHARD_TOKENS", 10)
        patch.setattr(preparing, "BATCH_CHARS", 20)
        patch.setattr(index, "_RECORDS_AT_ONCE", 3)
        patch.setattr(index, "_SEQUENCES_AT_ONCE", 4)
        again, sharded = prepare(path, user_column="author", seq_len=seq_len, pack=pack)
    order = np.random.default_rng(0).permutation(len(dataset.train))
    assert again["fingerprint"] == result["fingerprint"]
    assert np.array_equal(sharded.train.gather(order), dataset.train.gather(order))
    assert len(sharded.manifest.shards) > 1 or result["tokens"] - len(records[-1][1]) < 20


def test_a_row_is_cls_text_sep_then_padding(prepare, tmp_path):
    _, dataset = prepare(write(tmp_path / "a.txt", "w1\nw2 w3 w4\n"), seq_len=5)
    special, batch = dataset.manifest.special, dataset.train.gather([1, 0, 0])
    assert (batch.dtype, batch.shape) == (np.int32, (3, 5))
    assert batch[1].tolist() == [special.cls, batch[1, 1], special.sep, special.pad, special.pad]
    assert (batch[0, 0], batch[0, 4]) == (special.cls, special.sep)
    assert not np.isin([batch[1, 1], *batch[0, 1:4]], special.all).any()


def test_a_long_record_is_cut_evenly(prepare, tmp_path):
    _, dataset = prepare(write(tmp_path / "a.txt", "w1 w2 w3 w4 w5 w6"), seq_len=7)
    assert by_individual(dataset) == [["w1 w2 w3", "w4 w5 w6"]]


def test_the_end_token_is_a_label_only_where_a_record_ends(prepare, tmp_path):
    _, dataset = prepare(write(tmp_path / "a.txt", "w1 w2 w3 w4 w5 w6\nw7"), seq_len=5)
    assert spelled(dataset, next_token_rows(dataset.train, [0, 1, 2], 5)) == [
        ["[CLS] w1 w2 w3 [PAD]", "w1 w2 w3 - -"],
        ["[CLS] w4 w5 w6 [SEP]", "w4 w5 w6 [SEP] -"],
        ["[CLS] w7 [SEP] [PAD] [PAD]", "w7 [SEP] - - -"],
    ]
    windows = next_token_rows(dataset.train, [1, 1, 0], 4, np.array([0, 1, 1], np.uint64))
    assert [labels for _, labels in spelled(dataset, windows)] == ["w4 w5 - -", "w5 w6 [SEP] -", "w2 w3 - -"]
    assert next_token_rows(dataset.train, [], 5).shape == (0, 2, 5)


def test_packing_fills_a_sequence_from_one_persons_records(prepare, tmp_path):
    rows = [("a", "w1"), ("b", "w2"), ("a", "w3 w4"), ("a", "w5"), ("c", "w6 w7 w8 w9 w10"), ("c", "w11")]
    _, dataset = prepare(write_jsonl(tmp_path / "a.jsonl", rows), user_column="author", seq_len=6, pack=True)
    assert spelled(dataset, next_token_rows(dataset.train, range(6), 6)) == [
        ["[CLS] w1 [SEP] w3 w4 [SEP]", "w1 [SEP] w3 w4 [SEP] -"],
        ["[CLS] w5 [SEP] [PAD] [PAD] [PAD]", "w5 [SEP] - - - -"],
        ["[CLS] w2 [SEP] [PAD] [PAD] [PAD]", "w2 [SEP] - - - -"],
        ["[CLS] w6 w7 [PAD] [PAD] [PAD]", "w6 w7 - - - -"],
        ["[CLS] w8 w9 w10 [SEP] [PAD]", "w8 w9 w10 [SEP] - -"],
        ["[CLS] w11 [SEP] [PAD] [PAD] [PAD]", "w11 [SEP] - - - -"],
    ]
    windows = dataset.train.windows([0, 0], 5, np.array([0, 1], np.uint64))
    assert spelled(dataset, [windows]) == [["[CLS] w1 [SEP] w3 [SEP]", "[CLS] [SEP] w3 w4 [SEP]"]]
    _, public = prepare(tmp_path / "a.jsonl", user_column="author", seq_len=6, pack=True, public=True)
    assert (by_individual(public)[0], by_individual(public, "eval")) == (["w1 w3 w4"], [["w5"]])


def test_a_draw_picks_among_the_individuals_own_sequences(prepare, tmp_path):
    rows = [("a", "w0"), ("b", "w1"), ("a", "w2"), ("c", "w3"), ("a", "w4"), ("b", "w5")]
    _, dataset = prepare(write_jsonl(tmp_path / "a.jsonl", rows), user_column="author")
    train = dataset.train
    assert by_individual(dataset) == [["w0", "w2", "w4"], ["w1", "w5"], ["w3"]]
    chosen = train.sequences_of([0, 0, 0, 0, 1, 1, 2], [0, 1, 2, 3, 0, 7, 9], 1)
    assert chosen[:, 0].tolist() == [0, 1, 2, 0, 3, 4, 5]
    huge = [2**64 - 1, 2**64 - 2, 2**64 - 3]
    chosen = train.sequences_of([0, 0, 0], np.array(huge, np.uint64), 1)
    assert chosen.tolist() == [[draw % 3] for draw in huge]
    assert train.sequences_of([0, 1, 2], [2, 1, 5], 3).tolist() == [[2, 0, 1], [4, 3, -1], [5, -1, -1]]
    assert train.gather(train.sequences_of([], [], 1)[:, 0]).shape == (0, 16)
    for absent in (-1, 3):
        with pytest.raises(IndexError):
            train.sequences_of([absent], [0], 1)


def test_public_text_holds_out_every_fiftieth_individual_whole(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [(word, word) for word in WORDS * 2])
    result, dataset = prepare(path, public=True, user_column="author")
    assert by_individual(dataset, "eval") == [[word, word] for word in WORDS[1::50]]
    assert by_individual(dataset) == [[word, word] for word in WORDS if word not in WORDS[1::50]]
    assert (result["individuals"], result["sequences"], result["eval_sequences"]) == (200, 400, 8)


def test_tiny_public_text_holds_out_a_sequence_or_nothing(prepare, tmp_path):
    result, dataset = prepare(write(tmp_path / "a.txt", "w1 w2 w3"), public=True, seq_len=3)
    assert (by_individual(dataset), by_individual(dataset, "eval")) == ([["w1", "w3"]], [["w2"]])
    assert result["individuals"] == 1
    result, dataset = prepare(write(tmp_path / "b.txt", "w1"), public=True, seq_len=3)
    assert dataset.eval is None
    assert "no evaluation split" in result["warnings"][0]


def test_unigram_loss_is_the_entropy_of_the_text_tokens(prepare, tmp_path):
    result, _ = prepare(write(tmp_path / "a.txt", "w1 w1 ☃\nw2 w3"), public=True)
    assert result["unigram_loss"] == pytest.approx(1.5 * math.log(2))
    assert any("20% of the tokens are unknown" in warning for warning in result["warnings"])


def test_max_tokens_stops_at_the_record_that_reaches_it(prepare, tmp_path):
    result, _ = prepare(write(tmp_path / "a.txt", "w1 w2 w3\n" * 100), public=True, max_tokens=10)
    assert (result["records"], result["tokens"]) == (4, 12)


def test_the_fingerprint_follows_all_that_training_reads(prepare, tmp_path):
    def fingerprint(rows, **options):
        path = write_jsonl(tmp_path / "a.jsonl", rows)
        return prepare(path, user_column="author", **options)[0]["fingerprint"]

    rows = [("a", "w1 w2"), ("b", "w3")]
    assert fingerprint(rows) == fingerprint([("x", "w1 w2"), ("y", "w3")])
    different = [
        fingerprint(rows),
        fingerprint(rows, seq_len=17),
        fingerprint(rows, pack=True),
        fingerprint(rows, public=True),
        fingerprint(rows, public=True, tokenizer=None),
        fingerprint([("a", "w1 w2"), ("b", "w4")]),
        fingerprint([("a", "w1 w2"), ("a", "w3")]),
        fingerprint([("a", "w1"), ("b", "w2 w3")]),
    ]
    assert len(set(different)) == len(different)


def test_the_text_hash_follows_the_raw_text_alone(prepare, tmp_path):
    def text_hash(text, **options):
        return prepare(write(tmp_path / "a.txt", text), **options)[1].manifest.text_hash

    plain = text_hash("one\ntwo\n")
    assert plain == text_hash("two\none", seq_len=8, record="file", public=True, tokenizer=None)
    assert plain not in (text_hash("one\nTwo\n"), text_hash("one\ntwo\ntwo\ntwo\n"))


@pytest.mark.parametrize("name", ["tokens-00000.bin", "train-index.bin", "train-firsts.bin", "manifest.json"])
def test_a_cut_or_missing_file_is_named(prepare, tmp_path, name):
    _, dataset = prepare(write(tmp_path / "a.txt", "w1 w2\nw3\n"))
    file = dataset.path / name
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(InputError, match=name):
        Dataset.open(dataset.path)
    file.unlink()
    with pytest.raises(InputError, match=f"{name} is missing|no prepared dataset"):
        Dataset.open(dataset.path)


def test_a_newer_format_is_refused(prepare, tmp_path):
    file = prepare(write(tmp_path / "a.txt", "w1"))[1].path / "manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "version": 4}))
    with pytest.raises(InputError, match="version 4"):
        Dataset.open(file.parent)


def test_a_dataset_is_pickled_as_its_path(vocabulary):
    dataset = Dataset.open(vocabulary)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 500
    assert by_individual(pickle.loads(pickled)) == by_individual(dataset)


def test_opening_a_dataset_imports_nothing_heavy(vocabulary):
    code = (
        "import sys; from dp_sweeps.data.dataset import Dataset; Dataset.open(sys.argv[1]).train.gather([0]);"
        "print({'torch', 'transformers', 'tokenizers', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, vocabulary], text=True) == "set()\n"
