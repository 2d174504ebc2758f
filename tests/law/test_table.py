"""Curves files as people save them."""

import pandas as pd
import pytest

from dp_sweeps.law import table as reader
from dp_sweeps.law.table import read_curves
from dp_sweeps.spec import InputError
from dp_sweeps.store.curves import REQUIRED_COLUMNS
from tests.law import known, real

CLEAN = real.decoder().query("step % 500 == 0 and learning_rate == 2.0 ** -7").reset_index(drop=True)
TEXT = CLEAN.to_csv(index=False)
HEADER, FIRST, *_ = TEXT.splitlines()


def grouped(mark):
    return CLEAN.assign(
        **{key: [f"{n:,}".replace(",", mark) for n in CLEAN[key]] for key in ("params", "step")}
    )


def read(tmp_path, text, name="curves.csv"):
    (tmp_path / name).write_bytes(text.encode())
    return read_curves(tmp_path / name)


def assert_is_clean(curves):
    got = curves.table[list(REQUIRED_COLUMNS)].astype({"model": str, "seed": str}).reset_index(drop=True)
    pd.testing.assert_frame_equal(got, CLEAN.astype({"seed": str}), check_dtype=False, rtol=1e-12, atol=0)


SAVED = {
    "plain": TEXT,
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "thousands": grouped(",").to_csv(index=False),
    "european thousands": grouped(".").to_csv(index=False, sep=";", decimal=","),
    "spaced thousands": grouped("\u202f").to_csv(index=False, sep=";", decimal=","),
    "title and blank rows": f"Loss curves,,\n\n{TEXT}\n,,,,,,,,\n",
    "a title with a quote": f'"Run 1, so far\n{TEXT}',
    "trailing commas": TEXT.replace("\n", ",\n").replace(f"{HEADER},", HEADER),
    "headings": TEXT.replace(HEADER, HEADER.replace("_", " ").title()),
    "an index and notes": CLEAN.assign(notes="fine, so far").iloc[:, ::-1].to_csv(),
    "two files joined": CLEAN[:9].to_csv(index=False) + CLEAN[9:].to_csv(index=False),
    "rounded": TEXT.replace("6.103515625e-05", "6.10E-05").replace("0.0078125", "0.00781"),
    "powers": TEXT.replace("0.0078125", "2^-7"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_however_it_was_saved(tmp_path, text):
    assert_is_clean(read(tmp_path, text))


def test_parquet(tmp_path):
    CLEAN.to_parquet(tmp_path / "curves.parquet")
    assert_is_clean(read_curves(tmp_path / "curves.parquet"))


def test_the_papers_layout_brings_its_own_settings(tmp_path):
    curves = read(tmp_path, known.in_paper_layout(known.small()).to_csv(sep=";", decimal=","), "results.csv")
    columns = ["params", "seq_len", "batch_size", "learning_rate", "noise_batch_ratio", "step", "loss"]
    assert (curves.table[columns].to_numpy() == known.small()[columns].to_numpy()).all()
    assert curves.warmup_steps == 1000


@pytest.mark.parametrize("cell", ["", "NaN", "#N/A", "#NUM!", "NA"])
def test_a_missing_loss_is_not_an_error(tmp_path, cell):
    loss = read(tmp_path, TEXT.replace(FIRST, f"{FIRST.rpartition(',')[0]},{cell}")).table["loss"]
    assert loss.isna().tolist() == [True] + [False] * (len(CLEAN) - 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header line"),
        (HEADER, "no rows"),
        (CLEAN.drop(columns="params").to_csv(), "no column named params"),
        (TEXT.replace(",500,", ",soon,", 1), "line 2, step: 'soon' is not a finite number"),
        (TEXT.replace(",500,", ",,", 1), "line 2: step is missing"),
        (TEXT.replace(",33904,", ",33.904,", 1), "line 2: params is 33.904. It must be a whole number"),
        (TEXT.replace(",0.0,", ",-0.5,", 1), "line 2: noise_batch_ratio is -0.5"),
        (TEXT.replace(FIRST, f"{FIRST},5"), "line 2, has 10 cells"),
        (TEXT.replace(FIRST, f'"{FIRST}'), "line 2, has a quote out of place"),
        (TEXT.replace("seed", "Loss"), "two columns named loss"),
        ("Model,Learning Rate,Iterations,Noise Batch Ratio,Cross Entropy\nBertTinny,1,1,0,5", "'BertTiny'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(("name", "message"), [("a.parquet", "not a readable Parquet"), ("a.xlsx", "as CSV")])
def test_other_kinds_of_file(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TEXT, name)


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROWS", 100)
    with pytest.raises(InputError, match="limit of 100 rows"):
        read(tmp_path, TEXT)
