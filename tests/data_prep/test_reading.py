import bz2
import gzip
import json
import zipfile
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dp_sweeps.api import InputError
from dp_sweeps.data.cells import normal_id
from dp_sweeps.store.text import MAX_RECORD_CHARS
from tests.command import SHARED
from tests.data_prep.samples import by_individual, write

CSV = 'author,text\nann,"w1\nw2"\nbob,w3\nann,w4\n'
AUTHORS, TEXTS = ["ann", "bob", "ann"], ["w1\nw2", "w3", "w4"]
EXPECTED = [["w1 w2", "w4"], ["w3"]]


def jsonl(make):
    return "".join(json.dumps(make(author, text)) + "\n" for author, text in zip(AUTHORS, TEXTS, strict=True))


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def arrow(new=pa.ipc.new_stream, **columns):
    sink, table = pa.BufferOutputStream(), pa.table(columns)
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


OBJECTS = [{"author": author, "text": text} for author, text in zip(AUTHORS, TEXTS, strict=True)]
SAME = {
    "array.json": json.dumps(OBJECTS),
    "indented.json": "\ufeff\n" + json.dumps(OBJECTS, indent=2),
    "stream.arrow": arrow(author=AUTHORS, text=TEXTS),
    "file.arrow": arrow(pa.ipc.new_file, author=AUTHORS, text=TEXTS),
    "excel.CSV": "\ufeff" + CSV.replace(",", ";").replace("\n", "\r\n"),
    "titled.csv": "Messages of May\n\n" + CSV.replace("author,text", " Author , TEXT") + ",\n\n",
    "joined.csv": CSV.replace("bob", "\ufeffauthor,text\nbob"),
    "mac.csv": CSV.replace("\n", "\r"),
    "quoted-cr.csv": CSV.replace("w1\n", "w1\r"),
    "excel.txt": CSV.replace(",", "\t"),
    "tabs.tsv": CSV.replace(",", "\t"),
    "a.csv.GZ": gzip.compress(CSV.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "a.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "a.jsonl": jsonl(lambda a, t: {"Text": t.replace("\n", "\r\n"), "author": a}) + '\n{"event": "left"}\n',
    "a.json.gz": gzip.compress(jsonl(lambda a, t: {"text": t, "author": len(a) + ord(a[0])}).encode()),
    "a.parquet": parquet(author=pa.array(AUTHORS).dictionary_encode(), text=TEXTS),
    "bytes.parquet": parquet(Author=[b"\xff", b"\xfe", b"\xff"], text=[text.encode() for text in TEXTS]),
    "floats.parquet": parquet(author=[7.0, 8.0, 7.0, None], text=[*TEXTS, None]),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_records_give_the_same_dataset_in_any_format(prepare, tmp_path, name):
    clean, plain = prepare(write(tmp_path / "clean.csv", CSV), user_column="author")
    result, dataset = prepare(write(tmp_path / name, SAME[name]), user_column="author")
    assert by_individual(dataset) == EXPECTED
    assert result["fingerprint"] == clean["fingerprint"]
    assert dataset.manifest.model_dump(exclude={"name"}) == plain.manifest.model_dump(exclude={"name"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(lambda a, t: {"Post": {"body": t, "by": {"ID": a}}})),
        ("b.jsonl", jsonl(lambda a, t: {"post.body": t, "post.by.id": a})),
        (
            "a.parquet",
            parquet(post=[{"body": t, "by": {"id": a}} for a, t in zip(AUTHORS, TEXTS, strict=True)]),
        ),
        ("b.parquet", parquet(**{"post.body": TEXTS, "post.by.id": AUTHORS})),
    ],
    ids=["jsonl", "dotted jsonl", "parquet", "dotted parquet"],
)
def test_nested_fields(prepare, tmp_path, name, content):
    _, dataset = prepare(write(tmp_path / name, content), text_column="post.body", user_column="post.by.id")
    assert by_individual(dataset) == EXPECTED


@pytest.mark.parametrize(
    ("record", "expected"),
    [("line", ["w1", "w2", "w3"]), ("Paragraph", ["w1 w2", "w3"]), ("file", ["w1 w2 w3"])],
)
def test_records_of_plain_text(prepare, tmp_path, record, expected):
    result, dataset = prepare(write(tmp_path / "a.txt", "\n w1\r\nw2\n \n\nw3"), record=record)
    assert by_individual(dataset) == [[text] for text in expected]
    assert not any("skipped" in warning for warning in result["warnings"])


def test_folders_and_globs_are_read_by_name_and_each_file_once(prepare, tmp_path):
    files = {"b/2.txt": "w2", "b/c/3.txt": "w3", "a[1].txt": "w1", ".hidden.txt": "w9", "README.md": "w9"}
    for name, text in files.items():
        write(tmp_path / name, text)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    result, dataset = prepare([tmp_path, tmp_path / "a[1].txt"])
    assert by_individual(dataset) == [["w1"], ["w2"], ["w3"]]
    assert "README.md" in result["warnings"][0]
    assert "read once: a[1].txt" in result["warnings"][1]
    (tmp_path / "b" / "loop").unlink()
    assert by_individual(prepare(f"{tmp_path}/b/**/*.txt")[1]) == [["w2"], ["w3"]]
    assert by_individual(prepare(tmp_path / "README.md", format="text")[1]) == [["w9"]]


def test_an_array_on_one_line_may_be_longer_than_a_record(prepare, tmp_path):
    padded = [each | {"other": "x" * (MAX_RECORD_CHARS // 2)} for each in OBJECTS]
    _, dataset = prepare(write(tmp_path / "a.json", json.dumps(padded)), user_column="author")
    assert by_individual(dataset) == EXPECTED


def test_a_folder_that_datasets_saved_is_read_without_its_bookkeeping(prepare, tmp_path):
    write(tmp_path / "dataset_dict.json", '{"splits": ["a", "b"]}')
    for split, rows in (("a", slice(2)), ("b", slice(2, 3))):
        for name in ("data-00000-of-00001.arrow", "data-00001-of-00002.arrow", "cache-0f1e.arrow"):
            write(tmp_path / split / name, arrow(author=AUTHORS[rows], text=TEXTS[rows]))
        state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_split": None}
        write(tmp_path / split / "state.json", json.dumps(state, indent=2))
        write(tmp_path / split / "dataset_info.json", "{\n}")
    result, dataset = prepare(tmp_path, user_column="author")
    assert by_individual(dataset) == EXPECTED
    assert result["warnings"] == [f"Read every split of {tmp_path}: a, b. For one, give its folder."]
    assert by_individual(prepare(tmp_path / "b")[1]) == [["w4"]]
    (tmp_path / "b/data-00000-of-00001.arrow").unlink()
    with pytest.raises(InputError, match="is missing"):
        prepare(tmp_path)


LONG = "x" * (MAX_RECORD_CHARS + 2)
BAD = [
    ("a.csv", "author,text\nann,SECRET\n ,SECRET\n", "line 3, has text but no id"),
    ("a.csv", "text,author\nSECRET\n", "line 2, has text but no id"),
    ("a.csv", "SECRET,SECRET\nSECRET,SECRET\n", "no column 'text'"),
    ("a.csv", "SECRET,text\nSECRET,SECRET\n", "no column 'author'.*`user_column`"),
    ("a.csv", "author,text\nann,SECRET, SECRET\n", "line 2, has 3 cells"),
    ("a.csv", 'author,text\nann,"SECRET\nbob,SECRET\n', "line 2, has a quote out of place"),
    ("a.csv", "author,text,Text\nann,SECRET,SECRET\n", "more than one column"),
    ("a.csv", "author,text\nann,SECRET é\n".encode("latin-1"), "not UTF-8"),
    ("a.csv", "author,text\nann,SECRET\n".encode("utf-16"), "not UTF-8"),
    ("a.csv", "author,text\n", "holds no text"),
    ("a.tsv", 'author\ttext\nann\t"SECRET\nbob\tSECRET"\n', "line 2, has quotes around both tabs"),
    ("a.csv.gz", gzip.compress(b"author,text\nann,SECRET\n")[:-12], "Cannot read"),
    ("a.jsonl", '{"text": "SECRET", "author": null}', "line 1, has text but no id"),
    ("a.jsonl", '{"text": "SECRET", "author": NaN}', "line 1, has text but no id"),
    ("a.jsonl", '{"text": "SECRET"}', "line 1, has text but no id"),
    ("a.jsonl", '\n{"text": "SECRET', "line 2, is not valid JSON"),
    ("a.jsonl", "[" * 100_000, "line 1, is not valid JSON"),
    ("a.jsonl", '{"SECRET": "SECRET"}', "no column 'text'"),
    ("a.jsonl", '{"text": ["SECRET"], "author": 1}', "a list where the text should be"),
    ("a.jsonl", '{"text": "SECRET", "author": {"SECRET": 1}}', "a dict where the user id should be"),
    ("a.jsonl", '{"text": "SECRET \\ud83d", "author": 1}', "not valid Unicode"),
    ("a.jsonl", f'{{"text": "SECRET{LONG}"}}', "line 1, is longer than the limit"),
    ("a.parquet", parquet(text=["SECRET"] * 3, author=["a", "b", None]), "row 3, has text but no id"),
    ("a.parquet", parquet(text=["SECRET" + LONG], author=["a"]), "row 1, is longer than the limit"),
    ("a.parquet", parquet(text=["SECRET"], authors=["a"]), "Did you mean 'authors'"),
    ("a.parquet", "SECRET" * 10, "as Parquet"),
    (
        "a.json",
        '[{"text": "SECRET", "author": 1},\n{"text": "SECRET"}]',
        "item 2, has text but no id",
    ),
    ("a.json", '[{"text": "SECRET", "author": 1},\n', "cut short"),
    ("a.json", '[{"text": "SECRET", "author": 1}]\n[{"text": "SECRET"}]', "one array of objects"),
    ("a.json", '[{"text": "SECRET', "line 1, is not valid JSON"),
    ("a.json", '[\n"SECRET"]', "item 1, is not one JSON object"),
    ("a.arrow", "SECRET" * 10, "or Arrow"),
    ("a.txt", "SECRET", "plain text, so it has no column"),
    ("a.docx", "SECRET", "no file with a known ending"),
    ("a.xlsx", "SECRET", "as a workbook"),
    ("a.csv", "author,text,day\nann,SECRET\rSECRET,1\n", "line 2, has a carriage return"),
    ("a.tsv", "author\ttext\r\nann\tSECRET\rSECRET\r\n", "line 2, has a carriage return"),
]


@pytest.mark.parametrize(
    ("name", "content", "cause"), BAD, ids=[f"{name}: {cause}" for name, _, cause in BAD]
)
def test_bad_input_is_named_and_never_repeated(prepare, tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause) as caught:
        prepare(write(tmp_path / name, content), user_column="author")
    assert "secret" not in str(caught.value).lower()


def test_a_public_file_lists_its_columns(prepare, tmp_path):
    with pytest.raises(InputError, match=r"Did you mean 'texts'\? It has: id, texts"):
        prepare(write(tmp_path / "a.csv", "id;texts\n1;w1\n"), public=True)


def test_a_cell_that_says_text_is_not_taken_for_the_header(prepare, tmp_path):
    with pytest.raises(InputError, match="which line"):
        prepare(write(tmp_path / "a.csv", "type,body\ntext,w1\ntext,w2\n"))


def test_a_record_of_many_lines_has_the_same_limit(prepare, tmp_path):
    with pytest.raises(InputError, match=r"paragraph that starts at .*line 3, is longer"):
        prepare(write(tmp_path / "a.txt", "w1\n\n" + ("x" * 999 + "\n") * 4001), record="paragraph")


@pytest.mark.parametrize(
    ("typed", "cause"), [("/no/such/*.txt", "no file or folder"), ("", "empty"), ([], "at least one")]
)
def test_missing_input(prepare, typed, cause):
    with pytest.raises(InputError, match=cause):
        prepare(typed)


@pytest.mark.skipif(not (SHARED / "corpus/wild").is_dir(), reason="needs the real files in ../shared/corpus")
def test_files_as_people_keep_them(prepare):
    wild = SHARED / "corpus/wild"
    result, _ = prepare(wild / "inaugCorpus.csv", text_column="texts", user_column="President")
    assert (result["records"], result["individuals"]) == (5, 3)
    articles = wild / "wikitext2-valid-head.txt"
    result, _ = prepare(articles, public=True, tokenizer=None, vocab_size=500)
    assert result["records"] == sum(1 for line in articles.read_bytes().splitlines() if line.strip())


@pytest.mark.parametrize(
    "spellings",
    [
        ("\u0131\u015f\u0131k", "I\u015eIK"),
        ("AL\u0130", "ali"),
        ("bob", "bob\ufe0f"),
        ("Stra\xdfe", "STRASSE"),
    ],
)
def test_ids_that_differ_by_case_in_any_language_are_one_person(spellings):
    assert len({normal_id(spelling) for spelling in spellings}) == 1


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_asked_for_and_used(prepare, tmp_path, name, encoding):
    content = {"a.csv": "text\nw1\nw2 é\n", "a.jsonl": '\n{"text": "w1"}\n{"text": "é"}', "a.txt": "\nw1\né"}
    expected = prepare(write(tmp_path / name, content[name]))[1].manifest.text_hash
    path = write(tmp_path / name, content[name].encode(encoding))
    with pytest.raises(
        InputError, match=f"line {3 if encoding == 'cp1252' else 1}, is not UTF-8.*`encoding="
    ):
        prepare(path)
    assert prepare(path, encoding=encoding)[1].manifest.text_hash == expected
    with pytest.raises(InputError, match="`encoding` is none that Python knows"):
        prepare(path, encoding="base64")


def test_no_option_is_ignored(prepare, tmp_path):
    table = write(tmp_path / "a.txt", "author\ttext\nann\tw1\n")
    assert by_individual(prepare(table, text_column="text")[1]) == [["w1"]]
    with pytest.raises(InputError, match="plain text, so it has no column 'body'"):
        prepare(table, text_column="body")
    assert "no column 'body'" in prepare(table, text_column="body", public=True)[0]["warnings"][0]
    result, _ = prepare(write(tmp_path / "a.parquet", parquet(text=["w1"])), encoding="cp1252", record="file")
    assert [warning.split()[0] for warning in result["warnings"]] == ["`encoding`", "`record`"]


def workbook(path, *sheets):
    """The least that makes an .xlsx file."""

    def cell(value):
        return (
            f'<c t="inlineStr"><is><t>{value}</t></is></c>'
            if isinstance(value, str)
            else f"<c><v>{value}</v></c>"
        )

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    numbers = range(1, len(sheets) + 1)
    listed = "".join(f'<sheet name="SECRET{n}" sheetId="{n}" r:id="r{n}"/>' for n in numbers)
    links = "".join(
        f'<Relationship Id="r{n}" Type="{kind}/worksheet" Target="worksheets/{n}.xml"/>' for n in numbers
    )
    main = f'<Relationship Id="r" Type="{kind}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        file.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{listed}</sheets></workbook>')
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for number, rows in enumerate(sheets, 1):
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            file.writestr(
                f"xl/worksheets/{number}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            )
    return path


def test_each_sheet_that_has_the_columns_is_read(prepare, tmp_path):
    first = [["May"], [], ["Author", "Text"], [7, "w1\nw2"], [], ["bob", "w3"]]
    path = workbook(tmp_path / "a.xlsx", first, [["Notes"]], [["text", "author"], ["w4", "007"]])
    write(tmp_path / "~$a.xlsx", "the lock of an open workbook")
    result, dataset = prepare(tmp_path, user_column="author")
    assert by_individual(dataset) == EXPECTED
    assert result["warnings"] == [
        f"{path}, sheet 1, row 3, is the header. Skipped what is above.",
        f"Skipped sheet 2 of {path}, which lacks the columns.",
    ]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["author", "text"], [], [12345678901234567, "SECRET"]], "sheet 1, row 3, has an id .* rounded"),
        ([["author", "text"], ["", "SECRET"]], "row 2, has text but no id"),
        ([["author", "text"], [1, "SECRET"], ["text", "author"]], "row 3, is a second header"),
        ([["SECRET", "text"]], "no column 'author'"),
        ([], "holds no text"),
    ],
)
def test_a_bad_workbook_is_named_and_never_repeated(prepare, tmp_path, rows, cause):
    with pytest.raises(InputError, match=cause) as caught:
        prepare(workbook(tmp_path / "a.xlsx", rows), user_column="author")
    assert "secret" not in str(caught.value).lower()


class LikeDatasets(list):
    """The methods of a `datasets.Dataset` by which it gives Arrow's tables."""

    def with_format(self, _):
        return SimpleNamespace(iter=lambda size: [pa.Table.from_pylist(self)])


FRAME = pd.DataFrame(OBJECTS)
IN_MEMORY = {
    "frame": lambda: FRAME,
    "indexed": lambda: FRAME.set_index("author"),
    "nullable": lambda: pd.DataFrame({"author": [7, 8, 7, None], "text": [*TEXTS, None]}).convert_dtypes(),
    "series": lambda: FRAME.set_index("author").text.rename("body"),
    "dataset": lambda: LikeDatasets(OBJECTS),
    "list": lambda: OBJECTS,
    "generator": lambda: (each for each in OBJECTS),
    "tuples": FRAME.itertuples,
    "numpy": lambda: map(namedtuple("Post", "author text"), np.array([7, 8, 7]), np.array(TEXTS)),
    "objects": lambda: [SimpleNamespace(**each) for each in OBJECTS],
}


@pytest.mark.parametrize("kind", IN_MEMORY)
def test_records_in_memory_give_the_dataset_that_a_file_does(prepare, tmp_path, kind):
    clean, _ = prepare(write(tmp_path / "a.csv", CSV), user_column="author")
    result, _ = prepare(IN_MEMORY[kind](), user_column="author")
    assert (result["fingerprint"], result["unit"]) == (clean["fingerprint"], clean["unit"])


def test_strings_are_texts_unless_they_are_in_a_list_or_name_files(prepare, tmp_path):
    for texts in (pd.Series(["w1", "w2"]), iter(["w1", "w2"]), np.array(["w1", "w2"])):
        assert by_individual(prepare(texts)[1]) == [["w1"], ["w2"]]
    path = write(tmp_path / "a.txt", "w3")
    for paths in (tmp_path.glob("*.txt"), iter([str(path)]), {path}):
        assert by_individual(prepare(paths)[1]) == [["w3"]]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["SECRET", "my SECRET"], "no file or folder at input 1"),
        (["my SECRET at https://a.b/c", None], "no id"),
        ("my SECRET " * 1000, "no file or folder at input 1"),
        ({"text": ["SECRET"]}, "a list where the text should be"),
        ([{"SECRET": "SECRET"}], "no column 'text'"),
        ([{"text": "SECRET", "author": 1}, {"text": "SECRET"}], "row 2, has text but no id"),
        (pd.DataFrame({"text": ["SECRET"], "author": np.float32([2e7])}), "rounded"),
        (pd.DataFrame([["SECRET"] * 3], columns=["text", "author", "author"]), "more than one column"),
    ],
    ids=range(8),
)
def test_bad_records_in_memory_are_never_repeated(prepare, given, cause):
    with pytest.raises(InputError, match=cause) as caught:
        prepare(given, user_column="author")
    assert "secret" not in str(caught.value).lower()
