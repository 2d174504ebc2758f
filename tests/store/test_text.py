import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dp_sweeps.spec import InputError
from dp_sweeps.store.text import MAX_RECORD_CHARS, read_lines, read_table

CELL = st.text(st.sampled_from('ab é,;|\t"\n')).map(lambda text: f"x{text}")


def saved(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def table(path):
    return read_table(path, lambda cells: "step" in cells)


@given(rows=st.lists(st.lists(CELL, min_size=2, max_size=2)), separator=st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_saves_is_read_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["Step", "Eval Loss"], *rows])
    read = table(saved(tmp_path_factory.mktemp("tables"), text.getvalue().encode("utf-8-sig")))
    assert (read.columns, read.separator) == (["step", "eval_loss"], separator)
    assert [cells for _, cells in read.rows] == rows


def test_titles_and_blank_rows_are_skipped_and_lines_are_counted(tmp_path):
    read = table(saved(tmp_path, 'My runs\n\nstep;note\n1;"a\nb"\n;\n\n2\n3;c;;\n'))
    assert (read.header_line, read.titles) == (3, [["my_runs"]])
    assert list(read.rows) == [(4, ["1", "a\nb"]), (8, ["2", ""]), (9, ["3", "c"])]


def test_a_lone_column_takes_its_separator_from_the_name(tmp_path):
    assert list(table(saved(tmp_path, "step\n1,5\n", "a.tsv")).rows) == [(2, ["1,5"])]


def test_no_header(tmp_path):
    assert table(saved(tmp_path, "")) is None
    assert table(saved(tmp_path, "\n a,b\n1,2\n")) is None


def test_joined_gzip_files_are_read_to_the_end(tmp_path):
    path = saved(tmp_path, gzip.compress(b"a\r\n") + gzip.compress(b"b\rc"), "a.txt.gz")
    assert list(read_lines(path)) == ["a\r\n", "b\r", "c"]


BAD = {
    "line 2, has 3 cells": "step,a\n1,2,3\n",
    "line 2, has a quote out of place": 'step,a\n1,"2"3\n',
    "line 2, has an unclosed quote": 'step,a\n1,"' + ("x" * 999 + "\n") * 4001,
    "line 2, is longer than the limit": "step\n" + "x" * (MAX_RECORD_CHARS + 2),
    "line 5002, is not UTF-8": b"step\n" + b"1234\n" * 5000 + b"\xe9\n",
    "line 2, has a carriage return outside quotes": "step,a\n1,x\ry\n",
    "line 1, holds a NUL byte": "step\n".encode("utf-16-le"),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_tables_name_their_cause(tmp_path, cause):
    with pytest.raises(InputError, match=cause):
        list(table(saved(tmp_path, BAD[cause])).rows)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        table(tmp_path / "absent.csv")
