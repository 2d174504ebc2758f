import pytest

from dp_sweeps import api
from dp_sweeps.api import InputError
from dp_sweeps.data.dataset import Dataset
from tests.command import cli, cli_error, cli_json
from tests.data_prep.samples import by_individual, write


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_same_command_again_gives_the_same_files(tmp_path):
    write(tmp_path / "a.txt", "one line\nand another\n")
    first = api.prepare(tmp_path, tmp_path / "out", public=True)  # inside its own input
    before = contents(tmp_path)
    assert api.prepare(tmp_path, tmp_path / "out", public=True) == first
    assert contents(tmp_path) == before


def test_replacing_a_different_dataset_is_reported(tmp_path):
    api.prepare(write(tmp_path / "a.txt", "one\ntwo\n"), tmp_path / "out", public=True)
    result = api.prepare(write(tmp_path / "a.txt", "three"), tmp_path / "out", public=True)
    assert "Replaced a different dataset" in result["warnings"][-1]
    assert by_individual(Dataset.open(tmp_path / "out")) == [["three"]]
    assert not list(tmp_path.glob("out/eval-*"))


def test_bad_input_or_an_interruption_changes_nothing(tmp_path, vocabulary):
    def interrupt(tokens):
        raise KeyboardInterrupt

    good = write(tmp_path / "good.jsonl", '{"text": "w1"}\n')
    bad = write(tmp_path / "bad.jsonl", '{"text": "w2"}\n' * 20_000 + "{")
    api.prepare(good, tmp_path / "out", public=True)
    before = contents(tmp_path)
    sensitive = {"public": False, "one_record_each": True, "tokenizer": vocabulary}
    with pytest.raises(InputError, match="line 20001"):
        api.prepare(bad, tmp_path / "out", **sensitive)
    with pytest.raises(KeyboardInterrupt):
        api.prepare(good, tmp_path / "out", **sensitive, progress=interrupt)
    assert contents(tmp_path) == before


def test_only_a_dataset_or_an_empty_folder_is_replaced(tmp_path, monkeypatch):
    text = write(tmp_path / "a.txt", "one")
    (tmp_path / "annotated").mkdir()
    api.prepare(text, tmp_path / "annotated", public=True)
    write(tmp_path / "annotated" / "tokenizer" / "notes.md", "mine")
    write(tmp_path / "foreign" / "manifest.json", "{}")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    for out, cause in [
        ("../annotated", "notes.md"),
        ("../foreign", "manifest"),
        (text, "a file"),
        (".", "inside"),
    ]:
        with pytest.raises(InputError, match=cause):
            api.prepare(text, out, public=True)
    assert contents(tmp_path) == before


def test_the_command(tmp_path, vocabulary):
    table = write(tmp_path / "a.csv", "who,body\nann,one two\nbob,three\nAnn,one\n")
    columns = ["--text-column", "body", "--user-column", "who"]
    public = cli_json(
        "prepare", table, "--out", tmp_path / "public", "--public", "--seq-len", "2^3", *columns
    )
    counts = [public[key] for key in ("records", "individuals", "sequences", "tokens", "seq_len")]
    assert counts == [3, 2, 3, 4, 8]
    assert public["fingerprint"] == Dataset.open(tmp_path / "public").manifest.fingerprint
    arguments = ["prepare", table, "--out", tmp_path / "secret", "--tokenizer", vocabulary, *columns]
    assert "2 (values of 'who')" in cli(*arguments, "--sensitive").stdout
    assert "one of --public and --sensitive" in cli_error(*arguments)
    assert "--public or --sensitive is given 2" in cli_error(*arguments, "--public", "--sensitive")
