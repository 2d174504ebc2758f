"""Text and datasets at s3:// addresses, on a real server."""

import gzip
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dp_sweeps import api
from dp_sweeps.api import InputError
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.store.files import cache_folder, names_under
from dp_sweeps.store.s3 import S3Path
from tests.data_prep.samples import by_individual, write
from tests.s3 import bucket, copies_held, data_in_cache, minio  # noqa: F401
from tests.sweep.conftest import data, text  # noqa: F401

# ruff: noqa: F811

PAUSED_READER = """
import sys
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.store.s3 import S3Path
download = S3Path.download_into
def pause_at_the_tokens(path, file):
    download(path, file)
    if path.name.startswith("tokens"):
        print(flush=True)
        input()
S3Path.download_into = pause_at_the_tokens
Dataset.open(sys.argv[1]).train
"""


@pytest.fixture
def local(bucket, tmp_path):
    """A folder, and the same files under `in` in the bucket."""
    (tmp_path / "in/2026").mkdir(parents=True)
    folder = tmp_path / "in"
    (folder / "a b.csv.gz").write_bytes(
        gzip.compress(b'\xef\xbb\xbfauthor;text\r\n007;"two\r\nlines"\r\n7;more\r\n')
    )
    (folder / "2026/b.jsonl").write_text(
        '{"author": "Ann", "text": "a class"}\n{"author": "007", "text": "it"}\n'
    )
    pq.write_table(pa.table({"author": ["x"], "text": ["the value"]}), folder / "2026/c.parquet")
    (folder / ".hidden.csv").write_text("author,text\nnobody,nothing\n")
    for path in filter(Path.is_file, folder.rglob("*")):
        (bucket / f"in/{path.relative_to(folder)}").upload(path)
    return folder


@pytest.fixture
def prepare(local, data, tmp_path):
    def prepare(source, out=tmp_path / "out", **options):
        return api.prepare(
            source, out, **{"public": False, "user_column": "author", "tokenizer": data} | options
        )

    return prepare


@pytest.fixture
def downloads(monkeypatch):
    names = []

    def noting(download):
        return lambda path, file: (names.append(path.name), download(path, file))

    for method in ("download", "download_into"):
        monkeypatch.setattr(S3Path, method, noting(getattr(S3Path, method)))
    return names


def contents(folder):
    return {name: (folder / name).read_bytes() for name in names_under(folder)}


@pytest.mark.parametrize(
    ("part", "records"), [("", 5), ("a b.csv.gz", 2), ("*/*.parquet", 1), ("**/*.jsonl", 2)]
)
def test_objects_give_the_dataset_that_files_do(prepare, bucket, local, part, records):
    result = prepare(f"{bucket}/in/{part}")
    assert result["records"] == records
    assert result["fingerprint"] == prepare(f"{local}/{part}")["fingerprint"]


def test_an_address_with_nothing_at_it_is_named(prepare, bucket):
    for address in [f"{bucket}/in/absent.csv", f"{bucket}/in/*.tsv", "s3://absent/a.csv", "s3://"]:
        with pytest.raises(InputError) as refusal:
            prepare(address)
        assert address in str(refusal.value)


def test_a_dataset_on_s3_has_the_files_of_one_on_a_disk(prepare, bucket, tmp_path):
    prepare(bucket / "in")
    for _ in range(2):  # the second time, it lies inside its own input
        assert prepare(bucket / "in", f"{bucket}/in/out/")["path"] == f"{bucket}/in/out"
        assert contents(bucket / "in/out") == contents(tmp_path / "out")
    assert not names_under(cache_folder())
    with pytest.raises(InputError, match="prepared dataset already"):
        prepare(bucket / "in/out")


def test_a_file_is_fetched_when_it_is_needed_and_once(prepare, bucket, local, tmp_path, downloads):
    prepare(local), prepare(local, bucket / "out")
    dataset = Dataset.open(bucket / "out")
    assert (dataset.manifest.train.individuals, downloads) == (3, [])
    assert (dataset.tokenizer_path / "tokenizer.json").is_file()
    assert downloads == ["tokenizer.json", "tokenizer_config.json"]
    dataset.verify()
    for _ in range(2):
        assert by_individual(Dataset.open(bucket / "out")) == by_individual(Dataset.open(tmp_path / "out"))
    assert sorted(downloads[2:]) == ["tokens-00000.bin", "train-firsts.bin", "train-index.bin"]
    assert cache_folder().stat().st_mode & 0o077 == 0


def test_a_sensitive_copy_goes_with_its_last_user(prepare, bucket, local):
    prepare(local, bucket / "out")
    dataset = Dataset.open(bucket / "out")
    dataset.verify()
    split, rows = dataset.train, dataset.train.gather([0, 1])
    del dataset
    assert (split.gather([0, 1]) == rows).all()
    assert copies_held()
    assert not data_in_cache()
    del split
    assert not copies_held()


def test_a_public_copy_stays(prepare, bucket, local, downloads):
    prepare(local, bucket / "out", public=True)
    first = by_individual(Dataset.open(bucket / "out"))
    assert data_in_cache()
    downloads.clear()
    assert by_individual(Dataset.open(bucket / "out")) == first
    assert not downloads


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_process_stopped_as_it_fetches_leaves_nothing_and_disturbs_no_other(prepare, bucket, local, stop):
    prepare(local, bucket / "out")
    command = [sys.executable, "-c", PAUSED_READER, str(bucket / "out")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        assert copies_held(reader.pid)
        own = Dataset.open(bucket / "out")
        expected = by_individual(own)
        reader.send_signal(stop)
    assert not data_in_cache()
    assert by_individual(own) == expected


def test_a_corrupt_or_missing_shard_is_refused_until_it_is_prepared_again(prepare, bucket, local):
    prepare(local, out := bucket / "out")
    shard = out / "tokens-00000.bin"
    shard.write_bytes(shard.read_bytes()[::-1])
    for _ in range(2):
        with pytest.raises(InputError, match=r"tokens-00000\.bin does not have the hash"):
            Dataset.open(out).train.gather([0])
    shard.unlink(missing_ok=True)
    with pytest.raises(InputError, match=r"tokens-00000\.bin is missing"):
        Dataset.open(out).train.gather([0])
    prepare(local, out)
    assert len(by_individual(Dataset.open(out))) == 3


def test_a_replaced_dataset_leaves_nothing_on_s3_or_in_the_cache_to_be_read(bucket, tmp_path):
    api.prepare(write(tmp_path / "a.txt", "one\ntwo\n"), out := bucket / "out", public=True)
    assert by_individual(Dataset.open(out)) == [["one"]]
    result = api.prepare(write(tmp_path / "a.txt", "three"), out, public=True)
    assert "Replaced a different dataset" in result["warnings"][-1]
    assert by_individual(Dataset.open(out)) == [["three"]]
    assert not [name for name in names_under(out) if name.startswith("eval")]


def test_only_a_dataset_or_an_empty_prefix_is_replaced(prepare, bucket, local):
    prepare(local, bucket / "out")
    (bucket / "out/notes.md").write_bytes(b"mine")
    before = contents(bucket)
    for out, cause in [("out", "notes.md"), ("in", "no part of a dataset"), ("out/notes.md", "a file")]:
        with pytest.raises(InputError, match=cause):
            prepare(local, bucket / out)
    assert contents(bucket) == before


@pytest.mark.parametrize("uploaded", [0, 3, 5])
def test_a_cut_upload_does_not_open_and_repeating_it_keeps_the_ledger(
    prepare, bucket, local, monkeypatch, uploaded
):
    prepare(local / "2026", out := bucket / "out")
    api.ledger(out, epsilon=3, delta=1e-6, workspace=bucket / "first")
    allowed, upload = iter(range(uploaded)), S3Path.upload

    def cut(path, file):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        upload(path, file)

    with monkeypatch.context() as patch:
        patch.setattr(S3Path, "upload", cut)
        with pytest.raises(KeyboardInterrupt):
            prepare(local, out)
    with pytest.raises(InputError, match="is not whole"):
        Dataset.open(out)
    prepare(local, out)
    assert len(by_individual(Dataset.open(out))) == 3
    ledger = api.ledger(out, workspace=bucket / "second")
    assert (ledger["path"], ledger["budgets"][0]["epsilon"]) == (f"{bucket}/first/ledger", 3)


def test_other_people_at_the_same_address_get_their_own_ledger(prepare, bucket, local):
    prepare(local / "2026", out := bucket / "out")
    api.ledger(out, epsilon=3, delta=1e-6, workspace=bucket / "first")
    prepare(local / "a b.csv.gz", out, name="others")
    assert not api.ledger(out, workspace=bucket / "second")["budgets"]


def test_a_tokenizer_on_s3(prepare, bucket, local):
    public = prepare(local / "2026", bucket / "public", public=True, tokenizer=None)
    for address in (f"{bucket}/public", f"{bucket}/public/tokenizer"):
        assert prepare(local, tokenizer=address)["vocab_size"] == public["vocab_size"]
        with pytest.raises(InputError, match="some of this very text"):
            prepare(local / "2026", tokenizer=address)
    with pytest.raises(InputError, match="is neither"):
        prepare(local, tokenizer=f"{bucket}/absent")
