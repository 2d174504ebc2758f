"""The store on a real S3 server: listings, outages, races and refusals."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.ledger.store import STEPS, Log
from dp_sweeps.store import s3
from dp_sweeps.store.files import names_in, names_under, remove_folder
from dp_sweeps.store.outages import waiting_out_outages
from dp_sweeps.training import checkpoints
from tests.command import cli, cli_error
from tests.privacy.runs import DELTA, gaussian, ledger
from tests.s3 import allowed_only, bucket, minio  # noqa: F401
from tests.sweep.conftest import data, text  # noqa: F401

# ruff: noqa: F811

RESERVE = """
from dp_sweeps.api import InputError
from dp_sweeps.ledger.store import Log
from tests.privacy.runs import DELTA, gaussian, ledger
create = Log.create
def together(*entry):  # by now, each has read the ledger and found room in it
    Log.create = create
    print(flush=True), input()
    return create(*entry)
Log.create = together
try:
    ledger(sys.argv[1]).reserve(f"run-{os.getpid()}", gaussian(1), DELTA)
    print("admitted")
except InputError as error:
    print(error)
"""
FETCH = """
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.store.s3 import S3Path
download = S3Path.download_into
S3Path.download_into = lambda path, file: (print(path.name), download(path, file))
dataset = Dataset.open(sys.argv[1])
print(flush=True), input()
print(dataset.train.gather([0]).tolist())
"""


def at_once(processes, code, address):
    """Each one's lines of output. They all go on from their `input()` at the same moment."""
    command = [sys.executable, "-c", f"import os, sys\n{code}", str(address)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    racers = [subprocess.Popen(command, **pipes) for _ in range(processes)]
    assert [racer.stdout.readline() for racer in racers] == ["\n"] * processes
    for racer in racers:
        racer.stdin.write("\n")
    return [racer.communicate(timeout=300)[0].splitlines() for racer in racers]


@pytest.fixture
def outage(minio):
    """Kills the server, and starts it again once the client's own retries have run out."""

    class Restart(logging.Handler):
        def emit(self, record):
            if minio.process.poll() is not None:
                self.waits.append(record.getMessage())
                minio.start()

    (restart := Restart()).waits = []
    (log := logging.getLogger("dp_sweeps.store.outages")).addHandler(restart)
    yield lambda: (minio.kill(), restart.waits)[1]
    log.removeHandler(restart)
    if minio.process.poll() is not None:
        minio.start()


def test_listings_of_more_than_a_page(bucket):
    log = Log(bucket / "log", STEPS)
    paths = [log.path(number) for number in range(1, 1011)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: path.write_bytes(b"{}"), paths))
    (bucket / "log-of-another").write_bytes(b"")
    assert names_in(log.folder) == names_under(log.folder) == [path.name for path in paths]
    assert s3.objects_at(f"{bucket}/log/*.json") == paths
    assert log.length() == 1010
    remove_folder(log.folder)
    assert names_under(bucket) == ["log-of-another"]


def test_of_four_processes_racing_for_the_last_of_a_budget_one_gets_it(bucket):
    ledger(bucket).set_budget(8, DELTA)  # room for two
    ledger(bucket).reserve("first", gaussian(1), DELTA)
    outcomes = [lines[0] for lines in at_once(4, RESERVE, bucket)]
    assert outcomes.count("admitted") == 1
    assert sum("past a lifetime budget" in outcome for outcome in outcomes) == 3
    assert len(ledger(bucket).summary().runs) == 2


def test_each_number_of_a_log_goes_to_one_of_eight_writers(bucket):
    log, together = Log(bucket / "log", STEPS), threading.Barrier(8)

    def write(number, writer):
        together.wait()
        return log.create(number, {"writer": writer})

    with ThreadPoolExecutor(8) as pool:
        for number in range(1, 21):
            won = list(pool.map(write, [number] * 8, range(8)))
            assert won.count(True) == 1
            assert log.read(number) == {"writer": won.index(True)}


def test_a_write_whose_answer_was_lost_counts_as_the_writers_own(bucket, monkeypatch):
    (bucket / "first").swap(None, b"")
    request = s3.request
    monkeypatch.setattr(s3, "request", lambda *given: [request(*given) for _ in range(2)][1])
    assert (bucket / "entry").swap(None, b"same")
    assert (bucket / "entry").swap(None, b"same") is None


def test_workers_of_one_node_fetch_each_file_once_between_them(bucket, text, data):
    api.prepare(text, bucket / "data", public=True, seq_len=12, tokenizer=data)
    outputs = at_once(3, FETCH, bucket / "data")
    assert [lines[-1] for lines in outputs] == [str(Dataset.open(data).train.gather([0]).tolist())] * 3
    fetched = sorted(name for lines in outputs for name in lines[:-1])
    assert fetched == ["tokens-00000.bin", "train-firsts.bin", "train-index.bin"]


def test_two_checkpoints_are_kept_and_a_cut_one_is_passed_over(bucket):
    state = {"values": torch.zeros(3_000_000)}  # large enough to go in several parts
    for step in (10, 20, 30):
        checkpoints.save(bucket / "run", step, {"values": state["values"] + step}, {"step": step})
    assert names_under(bucket) == ["run/000000000020.safetensors", "run/000000000030.safetensors"]
    assert checkpoints.restore(bucket / "run", state) == {"step": 30}
    newest = bucket / "run/000000000030.safetensors"
    newest.write_bytes(newest.read_bytes()[:-9])
    assert checkpoints.restore(bucket / "run", state) == {"step": 20}
    assert (state["values"] == 20).all()


def test_long_work_waits_for_an_outage_to_end(bucket, text, data, outage):
    api.prepare(text, bucket / "data", public=True, seq_len=12, tokenizer=data)
    dataset = Dataset.open(bucket / "data")
    waits = outage()
    with waiting_out_outages():
        assert len(dataset.train) == len(Dataset.open(data).train)
        outage()
        checkpoints.save(bucket / "run", 1, {"values": torch.ones(3_000_000)}, {"step": 1})
    assert len(waits) == 2
    assert checkpoints.restore(bucket / "run", {}) == {"step": 1}


def test_prepare_reads_on_after_an_outage(bucket, text, data, outage, tmp_path):
    pq.write_table(pa.table({"text": ["the end"]}), tmp_path / "b.parquet")
    (tmp_path / "a.txt").write_bytes(text.read_bytes() * 12)
    for name in ("a.txt", "b.parquet"):
        (bucket / "in" / name).upload(tmp_path / name)
    options, waits = {"public": True, "seq_len": 12, "tokenizer": data}, []
    cut = api.prepare(
        bucket / "in", bucket / "out", **options, progress=lambda _: waits or waits.append(outage())
    )
    assert len(waits[0]) == 1
    assert cut["fingerprint"] == api.prepare(tmp_path / "?.*", tmp_path / "out", **options)["fingerprint"]


def test_an_outage_that_outlasts_the_patience_is_an_error_of_its_own(bucket, minio, monkeypatch):
    monkeypatch.setenv("DP_SWEEPS_PATIENCE", "0.1")
    minio.kill()
    try:
        with waiting_out_outages(), pytest.raises(ConnectionError, match=minio.address):
            (bucket / "a").is_file()
        done = cli("prepare", bucket / "in", "--public", "--out", bucket / "out")
        assert (done.returncode, "Could not connect" in done.stderr) == (1, True)
    finally:
        minio.start()


def test_a_wrong_bucket_is_named(bucket, text):
    for command in (
        ["prepare", text, "--public", "--out", "s3://absent/data"],
        ["status", "--workspace", "s3://absent/workspace"],
        ["ledger", "s3://absent/data"],
        ["predict", "s3://absent/law.json", "--params", "1M", "--steps", 9, "--noise-batch-ratio", 0],
    ):
        assert "The bucket of s3://absent/" in cli_error(*command)


def test_wrong_or_missing_credentials_are_named(bucket, text, monkeypatch, tmp_path):
    command = ["prepare", text, "--public", "--out", bucket / "data"]
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    assert "Check the AWS credentials" in (message := cli_error(*command))
    assert "not-the-secret" not in message
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY"), monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "Unable to locate credentials" in cli_error(*command)


def test_read_only_credentials_are_refused_before_the_work(bucket, text, data, monkeypatch):
    allowed_only(monkeypatch, "s3:GetObject", "s3:ListBucket")
    with pytest.raises(PermissionError, match="AccessDenied"):
        api.prepare(text, bucket / "data", public=True, tokenizer=data, progress=pytest.fail)


def test_a_read_only_dataset_keeps_its_budget_in_another_workspace(bucket, data, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a secret")
    api.prepare(tmp_path / "a.txt", bucket / "data", public=False, one_record_each=True, tokenizer=data)
    allowed_only(monkeypatch, "s3:GetObject", "s3:ListBucket")
    budgets = api.ledger(bucket / "data", epsilon=1, delta=1e-9, workspace=tmp_path / "first")["budgets"]
    assert len(budgets) == 1
    assert api.ledger(bucket / "data", workspace=tmp_path / "second")["budgets"] == budgets
