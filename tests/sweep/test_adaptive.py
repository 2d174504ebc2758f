"""An adaptive sweep's bookkeeping, with real training and without Ray."""

import pytest

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.store.workspace import Assignment, Workspace
from dp_sweeps.sweep.search import AdaptiveSearch, choices
from dp_sweeps.training.public_run import execute
from tests.command import cli_json

GRID = {"learning_rates": "2^-7, 2^-6", "adaptive.compute_fraction": 0.6}


@pytest.fixture
def searching(spec, data, tmp_path):
    """A function that opens the sweep anew, and one that carries out its next order."""
    settings, manifest = read_sweep(str(spec), GRID), Dataset.open(data).manifest
    shapes = settings.shapes(manifest.vocab_size, manifest.seq_len)

    def opened():
        runs, policy = choices(settings, settings.adaptive, manifest.fingerprint, shapes)
        return AdaptiveSearch(settings, runs, policy, Workspace(tmp_path))

    def train(search):
        run, _ = search.start()
        place = {"data": data, "workspace": tmp_path, "execution": settings.execution}
        return execute(Assignment(spec=run, until=search.running[run], **place))

    return opened, train


def test_a_run_that_a_kill_left_running_is_taken_up_first(searching, tmp_path):
    opened, train = searching
    record = train(opened())
    Workspace(tmp_path).write_run(record.model_copy(update={"status": "running"}))
    search = opened()
    assert search.policy.spent == pytest.approx(record.flops)
    assert train(search) == record
    assert record.spec not in [run for run, _ in iter(search.start, None)]


def test_a_failed_run_is_reported_and_its_budget_goes_to_others(searching):
    opened, train = searching
    search = opened()
    failed, _ = search.start()
    search.end(failed, "out of memory")
    while not search.finished:
        search.end(train(search).spec)
    assert search.failures == {failed.label: "out of memory"}
    assert failed not in {record.spec for record in search.records()}
    assert 0.8 < sum(record.flops for record in search.records()) / search.policy.budget <= 1


def test_a_dry_run_gives_the_budget_and_a_flag_replaces_the_specs(tmp_path):
    shipped = api.sweep("adaptive", dry_run=True, workspace=tmp_path)
    assert shipped["flops"] == shipped["budget"] == pytest.approx(shipped["grid_flops"] / 4)
    assert shipped["grid_flops"] == api.sweep("adaptive", {"adaptive": None}, dry_run=True)["flops"]
    assert cli_json("sweep", "adaptive", "--dry-run", "--budget", "1e14", cwd=tmp_path)["flops"] == 1e14


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"batch_sizes": "8, 16"}, "`batch_sizes` must hold one value"),
        ({"adaptive.compute_fraction": 1e-6}, "pays for no run"),
        ({"adaptive.epsilon": 1, "adaptive.individuals": 20, "adaptive.flops": 1e9}, "grid ends at"),
    ],
)
def test_a_sweep_that_cannot_adapt_is_refused_before_it_starts(spec, tmp_path, overrides, message):
    with pytest.raises(api.InputError, match=message):
        api.sweep(spec, GRID | overrides, workspace=tmp_path / "workspace")
    assert not (tmp_path / "workspace").exists()
