"""What `prepare` will not assume about sensitive text, and what the statement records once it is declared."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.api import InputError
from dp_sweeps.cli.main import app
from dp_sweeps.data.dataset import Dataset
from tests.data_prep.samples import lines, write, write_jsonl, write_rows
from tests.data_prep.test_reading import parquet

TEXTS = lines(0, 123, 16)
SPEC = """{
    model: 1x8, epsilon: 1, delta: 1e-5, sampling: deterministic, batch_size: 5, steps: 1, learning_rate: 0.01
}"""
DECLARATIONS = ("one_record_each", "accept_doubts", "public_tokenizer")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def messages():
    """41 people have three records each."""
    return write_jsonl(Path("a.jsonl"), ((f"user{number % 41}", text) for number, text in enumerate(TEXTS)))


@pytest.fixture
def bare_tokenizer(vocabulary):
    return shutil.copytree(Path(vocabulary, "tokenizer"), Path("bare").absolute())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Export\nCustomer ID,day,text\nZanzibar,1,w1\n"),
        ("a.jsonl", '{"customer_id": "Zanzibar", "day": 1, "text": "w1"}'),
        ("a.parquet", parquet(customer_id=["Zanzibar"], day=[1], text=["w1"])),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_rows_are_not_taken_for_people_and_likely_columns_are_named(vocabulary, name, content):
    with pytest.raises(InputError, match=r"user_column.*'customer_id'.*one_record_each") as refusal:
        api.prepare(write(Path(name), content), "out", public=False, tokenizer=vocabulary)
    assert "zanzibar" not in str(refusal.value).lower()
    assert "'day'" not in str(refusal.value)
    assert not Path("out").exists()


def test_auto_does_not_take_rows_for_people(messages, vocabulary):
    with pytest.raises(InputError, match="one_record_each"):
        api.auto(messages, epsilon=1, flops=1e8, models="1x8", tokenizer=vocabulary, yes=True)


def test_leading_zeros_in_one_export_do_not_double_n(prepare):
    write(Path("a.csv"), "author,text\n" + "".join(f"{n:05},{TEXTS[n]}\n" for n in range(50)))
    write_jsonl(Path("b.jsonl"), ((n, TEXTS[50 + n]) for n in range(50)))
    result, _ = prepare(["a.csv", "b.jsonl"], user_column="author")
    assert (result["records"], result["individuals"], result["doubts"]) == (100, 50, [])


def test_a_doubt_leaves_the_earlier_dataset_and_only_warns_of_public_text(messages, vocabulary):
    options = {"user_column": "author", "tokenizer": vocabulary}
    earlier = api.prepare(messages, "out", public=False, **options)
    doubtful = write_jsonl(Path("b.jsonl"), [("ann", "w1"), ("NULL", "w2")])
    with pytest.raises(InputError, match=r"(?s)line 2.*accept_doubts"):
        api.prepare(doubtful, "out", public=False, **options)
    assert Dataset.open("out").manifest.fingerprint == earlier["fingerprint"]
    assert "line 2" in api.prepare(doubtful, "public", public=True, **options)["warnings"][0]


def test_a_tokenizer_that_saw_some_of_the_text_is_refused_whatever_is_declared(prepare, messages):
    seen = write(Path("seen.txt"), "\n".join([*TEXTS[:18], *lines(1, 500, 16)]))
    learned = api.prepare(seen, "learned", public=True)
    for declared in ({}, {"public_tokenizer": True, "accept_doubts": True}):
        with pytest.raises(InputError, match="learned from"):
            prepare(messages, user_column="author", tokenizer=learned, **declared)
    unseen = api.prepare(write(seen, "\n".join(lines(1, 500, 16))), "unseen", public=True)
    assert prepare(messages, user_column="author", tokenizer=unseen)[0]["individuals"] == 41


def test_a_vocabulary_of_sensitive_text_is_refused_for_other_data_and_through_other_datasets(
    prepare, messages
):
    learned = api.prepare(write(Path("seen.txt"), "\n".join(TEXTS)), "learned", public=True)
    other = write(Path("other.txt"), "\n".join(lines(1, 500, 16)))
    passed_on = api.prepare(other, "passed-on", public=True, tokenizer=f"{learned['path']}/tokenizer")
    with pytest.raises(InputError, match="learned from"):
        prepare(messages, user_column="author", tokenizer=passed_on)
    prepare(messages, user_column="author")
    with pytest.raises(InputError, match="learned from"):
        prepare(other, one_record_each=True, tokenizer=learned)


def test_a_tokenizer_of_unknown_origin_needs_a_declaration_however_it_arrives(
    prepare, messages, bare_tokenizer
):
    passed_on, _ = prepare(write(Path("a.txt"), "w1\nw2"), public=True, tokenizer=bare_tokenizer)
    for tokenizer in (bare_tokenizer, passed_on):
        with pytest.raises(InputError, match="public_tokenizer"):
            prepare(messages, user_column="author", tokenizer=tokenizer)
        prepare(messages, user_column="author", tokenizer=tokenizer, public_tokenizer=True)
    write(bare_tokenizer / "config.json", "{}")  # It is now a model's own.
    prepare(messages, user_column="author", tokenizer=bare_tokenizer)


@pytest.mark.parametrize("declared", [False, True])
def test_the_statement_and_the_card_record_the_declarations(
    prepare, messages, bare_tokenizer, monkeypatch, declared
):
    # A new MLflow store takes many seconds.
    monkeypatch.setattr("dp_sweeps.private_run.publish.register_model", lambda *_: (None, []))
    monkeypatch.setattr("dp_sweeps.private_run.driver.log_progress", lambda *_: None)
    with_all = dict.fromkeys(DECLARATIONS, True) | {"tokenizer": bare_tokenizer}
    data, _ = prepare(messages, **with_all if declared else {"user_column": "author"})
    trained = api.train(write(Path("spec.yaml"), SPEC), data)
    statement = json.loads(Path(trained["statement"]).read_text())
    assert [statement[name] for name in DECLARATIONS] == [declared] * 3
    assert api.account(statement=trained["model"])["epsilon"] <= 1
    for page in (trained["statement_text"], Path(trained["model"], "README.md")):
        assert ("declared" in Path(page).read_text()) == declared


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_jobs_log_is_the_same_for_any_text_of_n_people(messages, vocabulary, monkeypatch, form):
    def log(*flags):
        command = ["prepare", "a.jsonl", "--sensitive", "--user-column=author", "--seq-len=8", "--out=out"]
        done = CliRunner().invoke(app, [*command, f"--tokenizer={vocabulary}", *form, *flags])
        return done.exit_code, done.stdout, done.stderr

    assert "123" in log()[1].replace(str(Path.cwd()), "")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    first = log()
    assert first[0] == 0
    assert "41" in first[1].replace(str(Path.cwd()), "")

    # These have an empty record, unknown words, and a doubtful id that owns most records.
    others = [{"author": f"other{number}", "text": "w1 w2 é" * number} for number in range(40)]
    write_rows(messages, others + [{"author": "NULL", "text": "w3"}] * 77)
    assert log("--accept-doubts") == first
    code, *refusal = log()
    assert code == 2
    assert not any(map(str.isdigit, "".join(refusal)))
