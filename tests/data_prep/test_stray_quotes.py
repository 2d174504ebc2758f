"""A stray quote that swallows other people's rows stops `prepare`. A valid file of long messages does not."""

import csv
import io
import random
from uuid import UUID

import pandas as pd
import pytest

from dp_sweeps import api
from dp_sweeps.api import InputError
from tests.command import SHARED
from tests.data_prep.samples import lines, write

PEOPLE = 100
IDS = {
    "numeric": [str(number) for number in range(51, 51 + PEOPLE)],
    "named": [first + last for first in ("Ann", "Bob", "Eve", "Joe") for last in "abcdefghijklmnopqrstuvwxy"],
    "UUID": [str(UUID(int=random.Random(seed).getrandbits(128))) for seed in range(PEOPLE)],
}
MESSAGES = {
    "letter": "Hello,\n{}, and more\nHowever, it failed.\nRegards,\nAnn",
    "commas": "{}\nWell, it broke, again\nSorry, it is late\nYes, please",
    "sign-off": "{}\nThanks,John",
    "amounts": "I paid 1,000\nand then 2,500\nand later 12,000\n{}",
    "column of amounts": "{}\n1,000\n2,500\n12,000 in all",
    "list": "{}\n- eggs, milk, tea\n- nails, glue\n1. first, call\n2. then, write",
    "pasted table": "{}\napples, 3\npears, 4\nplums, 5\nfigs, 6",
}
EVERY_LAYOUT = pytest.mark.parametrize(
    ("ids", "id_first"), [(ids, id_first) for ids in IDS for id_first in (True, False)]
)


def rows_of(ids, texts, id_first):
    rows = [("author", "text"), *zip(IDS[ids], texts, strict=True)]
    return [row if id_first else row[::-1] for row in rows]


def valid(rows):
    csv.writer(out := io.StringIO()).writerows(rows)
    return out.getvalue()


def with_stray_quotes(rows, first, count, id_first):
    """One text begins with a quote, a later one ends with one, and neither is escaped."""
    written = [valid([row]) for row in rows]
    for number, form in ((first, '"{}'), (first + count - 1, '{}"')):
        text = rows[number][id_first]
        written[number] = written[number].replace(text, form.format(text))
    return "".join(written)


@EVERY_LAYOUT
@pytest.mark.parametrize("every", [1, 10, PEOPLE])
def test_valid_messages_of_several_lines_raise_no_doubt(prepare, tmp_path, ids, id_first, every):
    """`every` says how often a message has several lines. Each kind of message fills a file of its own."""
    for kind, message in MESSAGES.items():
        if (kind, ids, id_first, every) == ("sign-off", "named", True, PEOPLE):
            continue  # Once in a file, `Thanks,John` cannot be told from a row by someone named Thanks.
        texts = [text if n % every else message.format(text) for n, text in enumerate(lines(0, PEOPLE))]
        write(tmp_path / f"{kind}.csv", valid(rows_of(ids, texts, id_first)))
    result, _ = prepare(tmp_path, user_column="author")
    assert (result["individuals"], result["doubts"]) == (PEOPLE, [])


def test_a_title_above_the_header_raises_no_doubt(prepare, tmp_path):
    rows = [["Support messages, May 2026"], [], *rows_of("named", lines(0, PEOPLE), id_first=True)]
    result, _ = prepare(write(tmp_path / "a.csv", valid(rows)), user_column="author")
    assert (result["individuals"], result["doubts"]) == (PEOPLE, [])


@EVERY_LAYOUT
@pytest.mark.parametrize("swallowed", [2, 50])
def test_a_stray_quote_is_refused_with_its_line(prepare, tmp_path, ids, id_first, swallowed):
    rows = rows_of(ids, lines(0, PEOPLE), id_first)
    for first in range(1, 50, 3):
        file = write(tmp_path / "a.csv", with_stray_quotes(rows, first, swallowed, id_first))
        with pytest.raises(InputError, match=f"line {first + 1}, has quotes around"):
            prepare(file, user_column="author")
    result, _ = prepare(file, user_column="author", accept_doubts=True)
    assert result["individuals"] == PEOPLE - swallowed + 1


@pytest.mark.parametrize("id_first", [True, False])
@pytest.mark.parametrize(("ids", "swallowed"), [("numeric", 50), ("named", 50), ("UUID", 50), ("UUID", 2)])
def test_a_stray_quote_is_found_among_messages_of_several_lines(prepare, tmp_path, ids, id_first, swallowed):
    texts = lines(0, PEOPLE)
    texts[60:] = [
        message.format(text) for text, message in zip(texts[60:], [*MESSAGES.values()] * 9, strict=False)
    ]
    file = write(tmp_path / "a.csv", with_stray_quotes(rows_of(ids, texts, id_first), 5, swallowed, id_first))
    with pytest.raises(InputError, match="line 6, has quotes around"):
        prepare(file, user_column="author")


@pytest.mark.skipif(not (SHARED / "corpus").is_dir(), reason="needs the real files in ../shared/corpus")
@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("banking77/train.csv", {"one_record_each": True}),
        ("banking77/train.csv", {"user_column": "category"}),
        ("wild/hamlet.csv", {"text_column": "dialogue", "user_column": "character"}),
        ("wild/inaugCorpus.csv", {"text_column": "texts", "user_column": "President"}),
        ("prose/part-00.parquet", {"user_column": "source"}),
    ],
)
def test_real_files_raise_no_doubt(tmp_path, name, columns):
    files = [SHARED / "corpus" / name]
    if name.startswith("prose"):
        part = pd.read_parquet(files[0], columns=["source", "text"])[::20]
        part.to_parquet(tmp_path / "part.parquet")
        part.to_csv(tmp_path / "part.csv", index=False)
        files = sorted(tmp_path.glob("part.*"))
    english = api.prepare(
        SHARED / "corpus/wild/wikitext2-valid-head.txt",
        tmp_path / "english",
        public=True,
        vocab_size=300,
        max_tokens=5000,
    )
    for file in files:
        assert api.prepare(file, tmp_path / "out", public=False, tokenizer=english, **columns)["doubts"] == []
