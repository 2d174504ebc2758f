"""Everyday slips that would split a person, merge several, or give one person's text to another."""

import base64
import gzip
import random
from contextlib import nullcontext
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pytest

from dp_sweeps.api import InputError
from dp_sweeps.data import doubts as checks
from dp_sweeps.data.cells import as_user, person_of
from dp_sweeps.data.split import NO_LABEL
from tests.data_prep.samples import (
    WORDS,
    by_individual,
    class_rows,
    lines,
    next_token_rows,
    write,
    write_jsonl,
    write_rows,
)
from tests.data_prep.test_reading import parquet

ONE = UUID("0e3d4c5b-6a79-4f88-97a6-b5c4d3e2f100")
LOW = UUID(int=15)  # Its bytes are valid UTF-8.
LONG = [10**18 + random.Random(seed).getrandbits(55) for seed in range(5)]


def table(ids):
    return "author,text\n" + "".join(f"{user},w{number}\n" for number, user in enumerate(ids))


def warned(result, about):
    return [warning for warning in result["warnings"] if about in warning]


def doubts(prepare, inputs, **options):
    """What is in doubt about sensitive text. It is checked that any doubt stops `prepare` until accepted."""
    found = prepare(inputs, accept_doubts=True, **options)[0]["doubts"]
    with pytest.raises(InputError, match="accept_doubts") if found else nullcontext():
        prepare(inputs, **options)
    return "\n".join(found)


SPELLINGS = [
    [7, 7.0, "7", "7.0", "7,00", " +7", Decimal("7.000"), "7.000000000000000000e+00", '="7"', "'7", b"7"],
    [-7, "-7.0", "-7."],
    [42, "042", "00042", '="0042"', "042.0"],
    [12_300_000, "1.23E7", "+12300000.0", "1,23,00,000"],
    [12_345_678, "1.2345678E7"],
    [100_000, "1e+05", "100,000", "100 000", "100\u202f000", "100'000", "100,000.00"],
    [1_234_567, "1.234.567", "1.234.567,00", "1.234567E+06"],
    [LONG[0], str(LONG[0]), Decimal(LONG[0])],
    [ONE, ONE.bytes, ONE.hex, ONE.urn, f"{{{ONE}}}".upper(), f"0x{ONE.hex}", f"\\x{ONE.hex}", str(ONE.bytes)],
    [LOW, repr(LOW), LOW.bytes, str(LOW).encode(), base64.b64encode(LOW.bytes).decode()],
    ["sixteen-letters!", b"sixteen-letters!"],
    ["1e5"], ["12e45678"], ["7.5"], ["7.50"], ["a007"], ["a7"], ["b'ob"],
]  # fmt: skip


def test_each_persons_spellings_are_one_id_and_no_one_elses():
    people = [{person_of(as_user(each)) for each in spellings} for spellings in SPELLINGS]
    assert [ids for ids in people if len(ids) > 1] == []
    assert len(set.union(*people)) == len(SPELLINGS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", table(["ann", "1.23457E+18"]), "line 3, has an id that a spreadsheet .* has rounded"),
        ("a.csv", table(['"1,23457E+11"']), "rounded"),
        ("a.csv", table(["1.23E+08"]), "rounded"),
        ("a.csv", table(["1.0359433577962067E18"]), "rounded"),
        ("a.csv", table(["1.23457e+06"]), "rounded"),
        ("a.csv", table([float(LONG[0])]), "rounded"),
        ("a.csv", table([f"{LONG[0]:.1f}"]), "rounded"),
        ("a.csv", table(["12.000"]), "may be 7 or 7000"),
        ("a.jsonl", '{"author": 1.5e17, "text": "w1"}', "line 1, .* rounded"),
        ("a.parquet", parquet(author=[7.0, float(LONG[0])], text=["w1"] * 2), "row 2, .* rounded"),
        ("b.parquet", parquet(author=pa.array([2e7], pa.float32()), text=["w1"]), "row 1, .* rounded"),
    ],
    ids=range(11),
)
def test_an_id_that_has_lost_digits_is_refused(prepare, tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        prepare(write(tmp_path / name, content), user_column="author")
    assert "23457" not in str(refusal.value)


@pytest.mark.parametrize(
    "rounded",
    [lambda n: n // 10**4 * 10**4, lambda n: int(float(n)), lambda n: int(Decimal(repr(float(n))))],
    ids=["spreadsheet", "cast", "JavaScript"],
)
def test_long_ids_that_were_rounded_and_written_in_full(prepare, tmp_path, rounded):
    exact, spoiled = (
        write(tmp_path / "a.csv", table(LONG)),
        write(tmp_path / "b.csv", table(map(rounded, LONG))),
    )
    assert not prepare(exact, user_column="author")[0]["warnings"]
    assert "has rounded" in doubts(prepare, spoiled, user_column="author")
    with pytest.raises(
        InputError, match=r"a\.csv, line 2, .* all its digits, and .*b\.csv, line 2, .* rounded"
    ):
        prepare([exact, spoiled], user_column="author")
    joined = write(tmp_path / "c.csv", table(LONG) + table(map(rounded, LONG)))
    assert "line 8, has an id that a spreadsheet" in doubts(prepare, joined, user_column="author")


@pytest.mark.parametrize(
    ("ids", "about"),
    [
        (["ann", "007", "7"], None),
        (["ann", "NULL"], "line 3, has an id such as NULL"),
        (["#DIV/0!"], "line 2, has an id such as NULL"),
        (["ann", "what I said to my doctor last week was"], "line 3, has an id that reads like a text"),
        (["bot"] * 9 + ["ann"], "One id owns most of the records: 90%"),
        (["007", "123", "4567", "Ann Marie van der Lee"], None),
        (range(10**15, 10**15 + 50, 4), None),
    ],
)
def test_doubtful_ids_are_named(prepare, tmp_path, ids, about):
    found = doubts(prepare, write(tmp_path / "a.csv", table(ids)), user_column="author")
    assert [about in doubt for doubt in found.splitlines()] == ([True] if about else [])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("author,text\nann,w1", "text,author\nw2,bob"),
        ("author,text\nann,w1", '\ufeff"Text", "Author"\nw2,bob'),
        ("author,text\nann,w1", "body,user\nw2,bob"),
        ("author,text\nann,w1", "msg,sender\nw2,bob"),
        ("author,text\nann,w1", "text;author\nw2;bob"),
        ("author,text\nann,w1", "id,author,text\n2,bob,w2"),
        ("id,author,text\n1,ann,w1", "author,id,text\nbob,2,w2"),
        ("id,author,text\n1,ann,w1", "author,text\nbob,w2"),
        ("a,b,author,text\n1,2,ann,w1", "author,text,day,room\nbob,w2,3,4"),
    ],
)
def test_joined_exports_with_other_columns_are_refused(prepare, tmp_path, first, second):
    with pytest.raises(InputError, match=r"line 3, .* a file of its own"):
        prepare(write(tmp_path / "a.csv", f"{first}\n{second}\n"), user_column="author")


def test_cells_that_spell_a_columns_name_are_no_header(prepare, tmp_path):
    content = "user,role,type,text\nann,user,text,w1\nbob,user,text,text\nuser,user,text,w2\n"
    assert prepare(write(tmp_path / "a.csv", content), user_column="user")[0]["individuals"] == 3


@pytest.mark.parametrize(
    ("content", "doubtful"),
    [
        ('author,text\nann,"I start\nbob,my secret\ncarol,it is 5"\ndave,fine', True),
        ('author,text\nann,"I start\nbob, my secret\ncarol,it is 5"\ndave,fine', True),
        ('text;author\n"I start;ann\n\nit is 5";carol', True),
        ('day, author, text\n1, ann, "I start\n2, carol, it is 5"', True),
        ('author,text\nann,"Dear Bob,\nthanks, and so long\nyours, Ann"', False),
        ('author,text\nann,"It costs\n1,000 in all\nbye"', False),
    ],
)
def test_quotes_around_other_peoples_rows(prepare, tmp_path, content, doubtful):
    found = doubts(prepare, write(tmp_path / "a.csv", content), user_column="author")
    assert ("line 2, has quotes around lines that look like rows" in found) == doubtful


@pytest.mark.parametrize("most_sampled", [50, 10_000])
def test_a_file_that_is_given_twice(prepare, tmp_path, monkeypatch, most_sampled):
    monkeypatch.setattr(checks, "_MOST_SAMPLED", most_sampled)
    texts = lines(0, 200)
    plain = write(tmp_path / "a.csv", "\n".join(["text", *texts, ""]))
    twins = [
        write(tmp_path / "a.csv.gz", gzip.compress(plain.read_bytes())),
        write(tmp_path / "a.parquet", parquet(text=texts[::-1])),
        write(tmp_path / "later.txt", "\n".join(texts[100:] + lines(1, 50))),
    ]
    for twin in twins:
        assert f"{twin} repeats many of the records of {plain}" in doubts(prepare, [plain, twin])
    assert "given twice" in doubts(prepare, write(tmp_path / "cat.csv", plain.read_text() * 2))
    other = write(tmp_path / "other.txt", "\n".join(lines(1, 200) + texts[:5] + ["w1 w2"] * 900))
    assert not warned(prepare([plain, other])[0], "given twice")


@pytest.mark.parametrize("user_column", ["who", None])
@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"pack": True},
        {"label_column": "label", "labels": "x,y"},
        {"prompt_column": "text", "completion_column": "reply"},
    ],
    ids=["text", "packed", "labelled", "completions"],
)
def test_a_blanked_record_keeps_n_and_teaches_nothing(prepare, tmp_path, user_column, columns):
    rows = [{"who": who, "text": "w1", "label": "y", "reply": "w2"} for who in ("ann", "bob", "carol")]
    for blank in (1, 2):
        rows[blank] |= {"text": " " if blank == 1 else None, "reply": ""}
        result, dataset = prepare(write_rows(tmp_path / "a.jsonl", rows), user_column=user_column, **columns)
        assert result["individuals"] == dataset.train.individuals == 3
        for read in [next_token_rows, *([class_rows] if "labels" in columns else [])]:
            labels = read(dataset.train, range(3), 16)[:, 1]
            assert (labels != NO_LABEL).any(1).tolist() == [True, False, blank == 1]


def test_a_blank_record_adds_no_sequence_to_someone_who_has_text(prepare, tmp_path):
    _, dataset = prepare(
        write(tmp_path / "a.csv", "author,text\n-,\nann,\nbob,\nann,w1\n"), user_column="author"
    )
    assert by_individual(dataset) == [["w1"], [""]]


@pytest.mark.parametrize("before_bot", [0, 1, 51])
def test_the_evaluation_split_is_near_its_share_whoever_owns_most(prepare, tmp_path, before_bot):
    people = [(word, "w1") for word in WORDS]
    rows = people[:before_bot] + [("bot", "w2")] * 1800 + people[before_bot:]
    result, dataset = prepare(write_jsonl(tmp_path / "a.jsonl", rows), user_column="author", public=True)
    assert by_individual(dataset, "eval") == [["w1"]] * 40
    assert warned(result, "One id owns most")


def test_individuals_who_are_all_too_large_or_too_small_are_split_by_sequence(prepare, tmp_path):
    rows = [(word, "w1") for word in np.repeat(WORDS[:50], [500] * 10 + [1] * 40)]
    result, _ = prepare(write_jsonl(tmp_path / "a.jsonl", rows), user_column="author", public=True)
    assert result["eval_sequences"] == 101
    assert warned(result, "every 50th sequence")
