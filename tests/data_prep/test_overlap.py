"""Next month's export is known for the same data, by the ledger and by the guard on the vocabulary."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from dp_sweeps import api
from dp_sweeps.api import InputError
from dp_sweeps.data import sketch
from dp_sweeps.data.sketch import Sketch, Sketcher
from dp_sweeps.ledger.pointer import SKETCH_KEY, ledger_of
from dp_sweeps.store.workspace import Workspace, state_folder
from tests.data_prep.samples import lines, write, write_jsonl
from tests.privacy.runs import DELTA, mechanism

OLD, OTHER = lines(0, 200), lines(1, 200)
NEW = [*OLD, "one more row"]
SPEC = """{
    model: 1x8, epsilon: 0.05, delta: 1e-6, sampling: deterministic, batch_size: 5, steps: 1, learning_rate:
    0.01
}"""
RUN = mechanism(individuals=200, batch_size=5)
LONG, OTHER_LONG = lines(2, 200, 16), lines(3, 200, 16)  # about as long as a sentence
STOCK = [
    "Thanks!",
    "OK",
    "Sent from my iPhone",
    "Please let me know if you have any further questions at all.",
]
SIGNED = "\nThis message is confidential, and is meant for its recipient alone."


def sample(texts):
    sketcher = Sketcher()
    for start in range(0, len(texts), 300):
        sketcher.add(texts[start : start + 300])
    return sketcher.sketch()


@pytest.fixture
def made(tmp_path, vocabulary, monkeypatch):
    """Prepares a dataset in a folder of its name. Each text has its own author."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DP_SWEEPS_CACHE", str(tmp_path / "cache"))

    def made(name, texts, ids=None, authors=None, **options):
        authors = authors or [f"{ids or name}{number}" for number in range(len(texts))]
        file = write_jsonl(tmp_path / "a.jsonl", zip(authors, texts, strict=True))
        options = {"public": False, "tokenizer": vocabulary, "user_column": "author", "seq_len": 8} | options
        return Path(api.prepare(file, name, **options)["path"])

    return made


@pytest.fixture
def stop(tmp_path, monkeypatch):
    """Why `train` would not start on a dataset, or `None`. The dry run checks all, but times no step."""
    spec = write(tmp_path / "spec.yaml", SPEC)
    monkeypatch.setattr("dp_sweeps.private_run.driver._measure", lambda *_, **__: {})

    def stop(dataset, **options):
        try:
            api.train(spec, dataset, dry_run=True, **options)
        except InputError as refusal:
            return str(refusal)
        return None

    return stop


def book(dataset, workspace="workspace"):
    return ledger_of(Workspace.at(workspace), dataset)


@pytest.mark.parametrize(
    ("one", "other", "overlap"),
    [
        (OLD, NEW[::-1], True),
        (OLD, OLD[140:] + OTHER, True),
        (OLD[:5], OLD + OTHER, True),
        ([f"é{text}" for text in OLD], [f"“E{text.upper().replace(' ', ',  ')}”!" for text in OLD], True),
        ([text.replace(" ", "\n", 2) for text in OLD], OLD, True),
        (["\n".join(OLD[start : start + 10]) for start in range(0, 200, 10)], OLD, True),
        (LONG, LONG[:10] + OTHER_LONG, True),
        (OLD, OLD[:2] + OTHER, False),
        ([text + SIGNED for text in OLD], [text + SIGNED for text in OTHER], False),
        (
            OLD + ["Thanks", "OK", "See you tomorrow"] * 999,
            [*OTHER, "thanks!", "ok", "See you tomorrow"],
            False,
        ),
        (["yes", "no", "maybe"], ["yes", "no", "maybe", "soon"], False),
        (["…"], OLD, False),
    ],
)
def test_what_overlaps(one, other, overlap):
    assert sample(one).shares_text(sample(other)) == sample(other).shares_text(sample(one)) == overlap


@pytest.mark.parametrize(("size", "shared"), [(8000, 400), (8000, 0), (2000, 100), (2000, 2000), (2000, 0)])
def test_a_sample_finds_the_shared_part(monkeypatch, size, shared):
    monkeypatch.setattr(sketch, "TEXT_SAMPLES", 1024)
    large = lines(0, 8000, 16)
    one, other = sample(large), sample(large[:shared] + lines(1, size - shared, 16))
    assert len(one.text.values) == len(other.text.values) == 1024
    assert one.shares_text(other) == one.keyed(b"k").shares_text(other.keyed(b"k")) == bool(shared)


def test_a_stored_sketch_still_knows_its_text():
    stored = Path(__file__).parents[1] / "stored/v2/sketches"
    key = bytes.fromhex(SKETCH_KEY.read(stored / "key.json")["key"])
    texts = [f"Line {number} of a naïve sample,\nand its end" for number in range(5)]
    assert Sketch.read(stored / "sketch.json").text == sample(texts).text.keyed(key)


def test_a_vocabulary_from_much_of_the_text_is_refused_however_it_arrives(made):
    learned = made("learned", OLD, public=True, tokenizer=None)
    passed_on = made("passed-on", OTHER, tokenizer=learned)
    for tokenizer in (learned, learned / "tokenizer", passed_on):
        with pytest.raises(InputError, match="some of this very text"):
            made("new", NEW, tokenizer=tokenizer)
    (learned / "sketch.json").unlink()  # as in version 1
    with pytest.raises(InputError, match="some of this very text"):
        made("new", NEW, tokenizer=learned)


@pytest.mark.parametrize("by_name", [True, False])
def test_a_run_on_overlapping_text_waits_for_the_join_and_then_meets_the_budget(made, stop, by_name):
    old, new = made("may/old", OLD), made("new", NEW)
    book(old).set_budget(0.1, DELTA)
    if by_name:
        shutil.rmtree(old)
    assert "--join old" in stop(new)
    assert "--join old" in api.ledger(new)["warnings"][0]
    assert stop(new, other_people=True) is None
    joined = api.ledger(new, join="OLD") if by_name else api.ledger(new, join=old, workspace="elsewhere")
    assert (joined["budgets"][0]["epsilon"], joined["warnings"]) == (0.1, [])
    assert stop(new) is None
    with pytest.raises(InputError, match="lifetime budget"):
        book(made("new", OTHER)).reserve("run", RUN, DELTA)


def test_a_run_that_is_paid_for_resumes_whatever_came_since(made, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    old, new, spec = made("old", OLD), made("new", NEW), write(Path("spec.yaml"), SPEC)
    # A new MLflow store takes many seconds.
    monkeypatch.setattr("dp_sweeps.private_run.publish.register_model", lambda *_: (None, []))
    monkeypatch.setattr("dp_sweeps.private_run.driver.log_progress", lambda *_: None)
    monkeypatch.setattr("dp_sweeps.private_run.admit.logged_steps", lambda *_: 0)
    with monkeypatch.context() as patch:
        patch.setattr("dp_sweeps.private_run.exporting.export", interrupt)
        with pytest.raises(KeyboardInterrupt):
            api.train(spec, old)
    book(new).reserve("second", RUN, DELTA)
    first = api.train(spec, old)["run"]
    assert [run["run"] for run in api.ledger(new, join="old")["runs"]] == [first, "second"]
    assert api.ledger(old)["total"] == api.ledger(new)["total"]


def test_a_join_that_cannot_hold_changes_nothing(made):
    old, new, rows = (
        made("old", OLD),
        made("new", NEW),
        made("rows", NEW[1:], user_column=None, one_record_each=True),
    )
    book(old).set_budget(0.1, DELTA)
    book(made("new", OTHER)).reserve("spent on earlier text", RUN, DELTA)
    for dataset, other, cause in [
        (made("new", NEW), "old", "pass a lifetime budget"),
        (rows, "old", "unit"),
        (rows, old, "unit"),
        (new, "olde", "is none of these. Did you mean 'old'"),
    ]:
        with pytest.raises(InputError, match=cause):
            api.ledger(dataset, join=other)
    assert len(book(old).history()) == 1


def with_stock_phrases(texts):
    """Half the messages are stock phrases, and the others are signed."""
    return [text + SIGNED for text in texts[:100]] + STOCK * 25


def authors(prefix, *shared):
    return [*shared, *(f"{prefix}{number}@example.com" for number in range(200 - len(shared)))]


@pytest.mark.parametrize(
    ("old", "new", "shared_ids", "stops"),
    [
        (LONG, LONG[:10] + OTHER_LONG[10:], [], True),
        (with_stock_phrases(LONG), with_stock_phrases(LONG[:10] + OTHER_LONG), [], True),
        (with_stock_phrases(LONG), with_stock_phrases(OTHER_LONG), [], False),
        (LONG, OTHER_LONG, ["ann@example.com"], True),
        (LONG, OTHER_LONG, ["0e3d4c5b-6a79-4f88-97a6-b5c4d3e2f100"], True),
        (LONG, OTHER_LONG, ["user1", "user2", "user3"], True),
        (LONG, OTHER_LONG, ["admin", "guest"], False),
    ],
    ids=["5% of text", "5% among stock phrases", "stock phrases", "e-mail", "UUID", "3 ids", "2 common ids"],
)
def test_evidence_of_shared_people_stops_a_run(made, stop, old, new, shared_ids, stops):
    api.ledger(made("old", old, authors=authors("a", *shared_ids)), epsilon=1, delta=DELTA)
    new = made("new", new, authors=authors("b", *map(str.upper, shared_ids)))
    if not stops:
        assert stop(new) is None
        return
    assert "--join old" in stop(new)
    assert stop(new, other_people=True) is None


def test_the_very_same_text_has_one_ledger_whatever_is_declared(made, stop):
    api.ledger(made("old", OLD), epsilon=0.03, delta=DELTA)
    assert "lifetime budget" in stop(made("renamed", OLD[::-1]), other_people=True, workspace="elsewhere")


def test_a_sketch_is_of_no_use_without_its_key(made, tmp_path, monkeypatch):
    one = made("one", OLD, ids="user")
    book(one, "a").set_budget(1, DELTA)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    other = made("other", OLD, ids="user")
    book(other, "b").set_budget(1, DELTA)
    files = [
        one / "sketch.json",
        *(file for file in tmp_path.glob("?/ledger/sketches/*") if file.stem != "key"),
    ]
    texts = np.concatenate([Sketch.read(file).text.values for file in files])
    ids = np.concatenate([Sketch.read(folder / "sketch.json").ids.values for folder in (one, other)])
    assert (len(set(texts)), len(set(ids))) == (600, 400)


@pytest.mark.parametrize("sorted_by_author", [False, True])
def test_a_ledger_without_sketches_is_guarded_from_its_datasets_tokens(
    made, stop, tmp_path, sorted_by_author
):
    texts = [text for words in (2, 9, 30, 4) for text in lines(words, 10, words)]
    texts = [texts[number * 11 % 40] for number in range(40)]
    new = made("new", [*texts, "one more row"])
    write_jsonl(
        tmp_path / "old.jsonl", ((n // 4 if sorted_by_author else n % 10, t) for n, t in enumerate(texts))
    )
    old = Path(
        api.prepare("old.jsonl", "old", public=False, user_column="author", tokenizer=new, seq_len=8)["path"]
    )
    book(old).reserve("first", RUN, DELTA)
    total = api.ledger(old)["total"]
    (old / "sketch.json").unlink()
    shutil.rmtree("workspace/ledger/sketches")
    assert "--join old" in stop(new)
    shutil.rmtree(state_folder() / "texts")
    (tmp_path / "archive").mkdir()
    old = old.rename(tmp_path / "archive/old")
    assert "cannot be compared with 'old'" in stop(new)
    assert api.ledger(old)["total"] == total
    assert "shares text with 'old'" in stop(new)
