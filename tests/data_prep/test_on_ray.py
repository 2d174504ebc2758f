"""`prepare` with a real Ray cluster to tokenise on. The batches are tiny, so that a little text is large."""

import itertools
import os
import pickle
from pathlib import Path

import pytest

from dp_sweeps import cluster
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.preparation import prepare as preparing
from tests.data_prep.samples import write_jsonl

BATCHES = 50


@pytest.fixture(scope="module")
def ray():
    with cluster.connected():
        import ray

        yield ray


@pytest.fixture
def here(monkeypatch):
    """The batches that this process tokenised."""
    batches, encode = [], TextTokenizer.encode
    monkeypatch.setattr(TextTokenizer, "encode", lambda *given: (batches.append(given[1]), encode(*given))[1])
    return batches


@pytest.fixture
def spread(ray, prepare, tmp_path, monkeypatch, here):
    """Prepares with the cluster, and checks the result against one without it."""
    monkeypatch.setattr(preparing, "_BATCH_RECORDS", 4)
    rows = [(f"Quincy-{n % 7}", f"w{n} [MASK] Zanzibar w{n % 3}") for n in range(4 * BATCHES)]
    text = write_jsonl(tmp_path / "a.jsonl", rows)

    def spread(local_batches=2, **options):
        alone = prepare(text, user_column="author", **options)[1].manifest
        here.clear()
        monkeypatch.setattr(cluster, "LOCAL_BATCHES", local_batches)
        with monkeypatch.context() as patch:
            patch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
            _, dataset = prepare(text, user_column="author", **options)
        assert dataset.manifest.model_copy(update={"name": alone.name}) == alone

    return spread


def logged(ray, *words):
    logs = Path(ray._private.worker.global_worker.node.get_logs_dir_path())
    files = [file for file in logs.rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if any(word in file.read_bytes().lower() for word in words)]


def test_workers_give_the_same_dataset_and_log_no_text(spread, here, ray):
    spread()
    assert len(here) == 2
    assert not logged(ray, b"zanzibar", b"quincy")


def test_a_small_input_stays_here(spread, here):
    spread(local_batches=BATCHES)
    assert len(here) == BATCHES


def test_max_tokens_stops_at_the_same_record(spread, here):
    spread(public=True, max_tokens=100)
    assert len(here) == 2


def test_a_cluster_that_can_have_no_cpu_is_not_waited_for(spread, here, monkeypatch):
    monkeypatch.setattr(cluster, "nodes", lambda: [{"memory": 1e9}])
    spread()
    assert len(here) == BATCHES


def test_the_driver_encodes_what_a_worker_loses(ray, monkeypatch):
    monkeypatch.setattr(cluster, "LOCAL_BATCHES", 0)
    driver = os.getpid()

    class Crashing:
        def encode(self, texts):
            if os.getpid() != driver:
                os._exit(1)
            return tuple(texts)

    assert list(cluster.encode_on_cluster(Crashing(), iter([["a"], ["b"]]))) == [("a",), ("b",)]


def test_reading_stays_a_fixed_way_ahead_and_an_error_stays_out_of_ray(ray, vocabulary, monkeypatch):
    monkeypatch.setattr(cluster, "LOCAL_BATCHES", 0)

    class Quoting:
        def encode(self, texts):
            raise ValueError(texts)

    read = itertools.count()
    endless = (["w1"] for _ in read)
    encoded = cluster.encode_on_cluster(load_tokenizer(vocabulary), endless)
    assert len(list(itertools.islice(encoded, 10))) == 10
    assert next(read) < 10 + 40
    with pytest.raises(ValueError, match="Timbuktu"):
        list(cluster.encode_on_cluster(Quoting(), iter([["Timbuktu"]])))
    assert not logged(ray, b"timbuktu")


def test_a_pickled_tokenizer_keeps_special_tokens_as_text(vocabulary):
    tokenizer = load_tokenizer(vocabulary)
    copy = pickle.loads(pickle.dumps(tokenizer))
    assert copy.encode(["[SEP]"])[0].tolist() == tokenizer.encode(["[SEP]"])[0].tolist()
    assert len(copy.encode(["[SEP]"])[0]) > 1
