"""A dataset keeps to one ledger, whichever workspace and machine a command has."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import pytest

from dp_sweeps import api
from dp_sweeps.ledger.pointer import ledger_of
from dp_sweeps.private_run.admit import _check_reach
from dp_sweeps.store.files import Format
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import Workspace
from tests.privacy.runs import DELTA, ledger, mechanism
from tests.privacy.test_ledger_command import data  # noqa: F401

RUN = mechanism(individuals=100, batch_size=5)


@pytest.fixture
def dataset(data, tmp_path):  # noqa: F811
    return shutil.copytree(data / "long", tmp_path / "messages")


def opened(dataset, workspace):
    return ledger_of(Workspace(dataset.parent / workspace), dataset)


def test_another_ledger_of_the_same_data_is_not_taken_for_one_out_of_reach(dataset, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
        opened(shutil.copytree(dataset, tmp_path / "earlier"), "cluster").reserve("old", RUN, DELTA)
    opened(dataset, "laptop").set_budget(1, DELTA)
    (tmp_path / "laptop").rename(tmp_path / "unseen")
    with pytest.raises(api.InputError, match="another machine"):
        opened(dataset, "cluster")
    assert api.ledger(dataset, workspace=tmp_path / "unseen")["budgets"][0]["epsilon"] == 1


def test_two_first_commands_cannot_begin_two_ledgers(dataset):
    slow, quick = opened(dataset, "one"), opened(dataset, "other")
    quick.set_budget(0.1, DELTA)
    with pytest.raises(api.InputError, match="has just tied"):
        slow.reserve("run", RUN, DELTA)
    assert slow.history() == []
    with pytest.raises(api.InputError, match="lifetime budget"):
        opened(dataset, "one").reserve("run", RUN, DELTA)


def test_an_entry_made_while_the_pointers_are_written_is_seen(dataset, monkeypatch):
    slow, quick = opened(dataset, "one"), opened(dataset, "one")
    update = slow.update_pointers
    monkeypatch.setattr(slow, "update_pointers", lambda: (quick.set_budget(0.1, DELTA), update()))
    with pytest.raises(api.InputError, match="lifetime budget"):
        slow.reserve("run", RUN, DELTA)


def test_an_old_copy_of_the_ledger_is_refused(dataset, tmp_path):
    opened(dataset, "one").reserve("first", RUN, DELTA)
    shutil.copytree(tmp_path / "one", tmp_path / "backup")
    opened(dataset, "one").reserve("second", RUN, DELTA)
    shutil.rmtree(tmp_path / "one")
    with pytest.raises(api.InputError, match="has lost entries"):
        opened(dataset, "backup")
    ledger(tmp_path / "backup", "other people", "other text").reserve("third", RUN, DELTA)
    with pytest.raises(api.InputError, match="has lost entries"):
        opened(dataset, "backup")


def test_a_dataset_on_a_disk_without_hard_links_is_tied_too(dataset, monkeypatch):
    def link(source, target, real=os.link):
        if target.parent == dataset:
            raise OSError(errno.EPERM, "Operation not permitted")
        real(source, target)

    monkeypatch.setattr(os, "link", link)
    opened(dataset, "one").reserve("first", RUN, DELTA)
    assert (dataset / "ledger-address.json").is_file()
    assert len(opened(dataset, "other").history()) == 1


def test_a_slow_command_does_not_leave_an_earlier_pointer(dataset, monkeypatch):
    slow, quick = opened(dataset, "one"), opened(dataset, "one")
    write = Format.write

    def overtaken(stored, file, *body):
        if file == dataset / "ledger-address.json":
            monkeypatch.setattr(Format, "write", write)
            quick.reserve("second", RUN, DELTA)
        write(stored, file, *body)

    monkeypatch.setattr(Format, "write", overtaken)
    slow.reserve("first", RUN, DELTA)
    assert slow.runs() == ["first", "second"]
    assert json.loads((dataset / "ledger-address.json").read_text())["entries"] == 2


def test_no_budget_is_set_in_a_jobs_temporary_folder(dataset):
    with pytest.raises(api.InputError, match="cannot be kept"):
        opened(dataset, "runtime_resources/working_dir_files/job/workspace").set_budget(1, DELTA)


def test_a_cluster_on_s3_is_refused_a_ledger_on_one_disk(dataset, monkeypatch):
    on_s3 = Workspace(S3Path.at("s3://bucket/workspace"))
    job = SimpleNamespace(ledger=opened(dataset, "laptop"), workspace=on_s3)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    _check_reach(job)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with pytest.raises(api.InputError, match="workers may not see"):
        _check_reach(job)
