import stat

import pytest

from dp_sweeps import api
from dp_sweeps.api import InputError
from tests.data_prep.samples import WORDS, by_individual, write, write_jsonl


@pytest.mark.parametrize(
    ("ids", "individuals"),
    [
        (["ann", "Ann", " ANN\t", "ann\u00a0", "\ufeffann", "a\u200bnn", "\uff41\uff4e\uff4e"], 1),
        (["Zo\u00eb", "ZOE\u0308"], 1),
        (["Straße", "STRASSE"], 1),
        (["ann lee", "ann  lee"], 1),
        ([7, "7", 7.0], 1),
        (["007", "7", "00007"], 1),
        (["0", "000", "10", "100"], 3),
        (["a07", "a7"], 2),
        ([2**63, 2**63 + 1], 2),
    ],
)
def test_which_ids_are_one_person(prepare, tmp_path, ids, individuals):
    path = write_jsonl(tmp_path / "a.jsonl", [(user, "w1") for user in ids])
    result, dataset = prepare(path, user_column="author")
    assert result["individuals"] == dataset.train.individuals == individuals


def test_accepted_ids_that_look_like_no_value_stay_apart(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [(user, "w1") for user in ("NA", "null", "nan", "None", 0)])
    assert prepare(path, user_column="author", accept_doubts=True)[0]["individuals"] == 5


def test_a_person_is_one_individual_across_files(prepare, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [("ann", "w1"), ("bob", "w2")])
    write(tmp_path / "b.csv", "text,author\nw3,Bob\nw4,ann\n")
    assert by_individual(prepare(tmp_path, user_column="author")[1]) == [["w1", "w4"], ["w2", "w3"]]


def test_nothing_is_held_out_learned_or_stored_beyond_the_tokens(prepare, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [(f"person-{word}", "confidential") for word in WORDS])
    result, dataset = prepare(path, user_column="author")
    assert (dataset.eval, dataset.manifest.unigram_loss, dataset.manifest.public) == (None, None, False)
    assert (dataset.train.individuals, dataset.manifest.unit) == (200, "column:author")
    assert "unigram_loss" not in result
    stored = {file.name: file.read_bytes() for file in dataset.path.rglob("*") if file.is_file()}
    assert set(stored) == {
        "manifest.json", "tokens-00000.bin", "train-index.bin", "train-firsts.bin",
        "tokenizer.json", "tokenizer_config.json", "sketch.json",
    }  # fmt: skip
    assert not any(b"person" in content or b"confidential" in content for content in stored.values())
    assert stat.S_IMODE(dataset.path.stat().st_mode) == 0o700


def test_ids_do_not_reach_the_disk_while_it_runs(tmp_path, vocabulary):
    path = write_jsonl(tmp_path / "a.jsonl", [(f"person-{n}", "w1") for n in range(100_000)])
    seen = []

    def look(tokens):
        seen.extend(file.read_bytes() for file in (tmp_path / "out").rglob("*.sqlite"))

    out = tmp_path / "out" / "dataset"
    api.prepare(path, out, public=False, user_column="author", tokenizer=vocabulary, progress=look)
    assert len(seen[-1]) > 100_000  # the table has left memory
    assert not any(b"person" in content for content in seen)


def test_without_a_user_column_the_unit_is_spelled_out(prepare, tmp_path):
    result, dataset = prepare(write(tmp_path / "a.txt", "w1\nw1\n"), one_record_each=True)
    assert (result["individuals"], result["unit"]) == (2, "record")
    assert dataset.manifest.declared.one_record_each


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer": None}, "Sensitive text needs `tokenizer`"),
        ({"max_tokens": 10}, "`max_tokens` is for public text"),
        ({"public": "no"}, "public"),
        ({"vocab_size": 200}, "not both"),
        ({"seq_len": 2}, "seq_len"),
        ({"user_column": "author", "one_record_each": True}, "not both"),
        ({"user_column": ""}, "user_column"),
        ({"user_column": "Text"}, "same column"),
        ({"record": "page"}, "'line', 'paragraph' or 'file'"),
    ],
)
def test_refused_options(prepare, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        prepare(write(tmp_path / "a.txt", "w1"), **options)
