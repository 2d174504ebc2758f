"""Which runs are made and where they fit, without training any."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dp_sweeps.cluster import place
from dp_sweeps.spec import InputError
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.workspace import CurvePoint, RunRecord, Workspace
from dp_sweeps.sweep.search import GridSearch, next_half_octave

SEARCH = {"learning_rates": {"low": "2^-12", "high": "2^-4", "trials": 9}, "seeds": [0, 1]}


@given(st.integers(-30, -10), st.integers(0, 20), st.integers(0, 20), st.integers(1, 5))
def test_the_bracket_finds_the_valley_even_below_divergence(low, width, offset, cliff):
    allowed, tried = range(low, low + width + 1), {}
    best = allowed[offset % len(allowed)]
    while (half_octave := next_half_octave(allowed, tried)) is not None:
        assert half_octave in allowed
        assert half_octave not in tried
        tried[half_octave] = math.inf if half_octave >= best + cliff else abs(half_octave - best - 0.1)
    assert min(tried, key=tried.get) == best
    assert len(tried) <= 5 + width // 4


def search_of(spec, tmp_path, overrides):
    settings = read_sweep(str(spec), overrides)
    return GridSearch(settings, "abc", settings.shapes(200, 12), Workspace(tmp_path))


def pretend(search, tmp_path, most=math.inf):
    """End runs at 8 examples a second. The best rate is 2^-6 without noise, and 2^-10 with it."""
    made = []
    while len(made) < most and (started := search.start()):
        run, rival = started
        loss = 4 + abs(math.log2(run.recipe.learning_rate) + (10 if run.noise_batch_ratio else 6))
        point = CurvePoint(
            step=run.steps, loss=loss, eval_loss=None, clip_rate=1, learning_rate=1, examples_per_s=8
        )
        status = "pruned" if rival and loss > rival[-1].loss else "finished"
        where = {"engine": "one-pass", "device": "cpu", "devices": 1, "workers": 1}
        Workspace(tmp_path).write_run(RunRecord(spec=run, status=status, points=(point,), **where))
        search.end(run)
        made.append(run)
    return made


def test_each_cell_finds_its_own_rate_and_a_restart_repeats_nothing(spec, tmp_path):
    before = pretend(search_of(spec, tmp_path, SEARCH), tmp_path, most=5)
    search = search_of(spec, tmp_path, SEARCH)
    after = pretend(search, tmp_path)
    assert search.finished
    assert len(search.reused) == 5
    assert len(set(before + after)) == len(before + after) < 2 * 9 * 2
    best = {
        (run.spec.noise_batch_ratio, run.spec.recipe.learning_rate)
        for run in search.records()
        if run.loss == 4
    }
    assert best == {(0, 2**-6), (2**-8, 2**-10)}
    assert "pruned" in {record.status for record in search.records()}
    assert search.progress().fraction == 1
    assert search_of(spec, tmp_path, SEARCH).finished


def test_probes_add_only_their_own_cells_under_the_main_schedule(spec, tmp_path):
    probes = [
        {"batch_size": "16", "bands": "1, 4", "noise_batch_ratios": "2^-8", "steps": 20},
        {"models": "1X16", "optimizer": "adamw", "learning_rates": SEARCH["learning_rates"]},
    ]
    search = search_of(spec, tmp_path, {"models": "1x16, 1x24", "probes": probes})
    runs = pretend(search, tmp_path)
    cells = {
        (r.recipe.shape.name, r.noise_batch_ratio, r.bands, r.steps, r.recipe.optimizer.name) for r in runs
    }
    main = {(model, ratio, 1, 40, "adam") for model in ("1x16", "1x24") for ratio in (0, 2**-8)}
    banded = {(model, 2**-8, 4, 20, "adam") for model in ("1x16", "1x24")}
    assert cells == main | banded | {("1x16", ratio, 1, 40, "adamw") for ratio in (0, 2**-8)}
    assert len({(run.recipe.schedule, run.log_every) for run in runs}) == 1
    assert len({search.spec.label(run) for run in runs}) == len(runs)
    assert search.progress().fraction == 1


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"probes": [{"models": "1x61"}]}, "none of the sweep's models"),
        ({"probes": [{"steps": 41}]}, "more steps than the main grid"),
        ({"probes": [{"band": 4}]}, "Did you mean"),
    ],
)
def test_probes_that_make_no_sense_are_refused(spec, tmp_path, overrides, cause):
    with pytest.raises(InputError, match=cause):
        search_of(spec, tmp_path, overrides)


def test_a_search_stops_at_its_number_of_trials(spec, tmp_path):
    overrides = SEARCH | {"learning_rates.trials": 2, "seeds": 0}
    assert len(pretend(search_of(spec, tmp_path, overrides), tmp_path)) == 2 * 2


def test_a_grid_runs_in_full_what_a_search_pruned(spec, tmp_path):
    search = search_of(spec, tmp_path, SEARCH)
    pretend(search, tmp_path)
    pruned = next(record.spec for record in search.records() if record.status == "pruned")
    point = {"learning_rates": pruned.recipe.learning_rate, "noise_batch_ratios": pruned.noise_batch_ratio}
    assert search_of(spec, tmp_path, point | {"seeds": pruned.seed}).start() == (pruned, ())


def test_the_time_left_follows_the_measured_speed(spec, tmp_path):
    search = search_of(spec, tmp_path, {"seeds": [0, 1, 2]})
    assert search.progress().seconds_left is None
    pretend(search, tmp_path, most=2)
    search.start()
    search.start()
    progress = search.progress()
    assert (progress.runs, len(progress.ended)) == (6, 2)
    assert progress.seconds_left == pytest.approx(4 * 40 * 16 / 8 / 2)


def test_the_time_left_counts_the_larger_batches_still_to_come(spec, tmp_path):
    search = search_of(spec, tmp_path, {"batch_sizes": [8, 64]})
    assert [run.batch_size for run in pretend(search, tmp_path, most=2)] == [8, 8]
    assert search.progress().seconds_left == pytest.approx(2 * 40 * 64 / 8)


@pytest.mark.parametrize(
    ("execution", "nodes", "device", "runs"),
    [
        ({}, [{"CPU": 2}], "cpu", 2),
        ({"workers": 2}, [{"CPU": 2}], "cpu", 1),
        ({"max_concurrent_runs": 3}, [{"CPU": 8}], "cpu", 3),
        ({"gpus_per_worker": 0.25}, [{"CPU": 16, "GPU": 1}], "cuda", 4),
        ({"gpus_per_worker": 0.4}, [{"CPU": 16, "GPU": 2}], "cuda", 4),
        ({"workers": 4}, [{"CPU": 0}, *[{"CPU": 8, "GPU": 2}] * 5], "cuda", 2),
        ({"device": "cpu"}, [{"CPU": 8, "GPU": 1}], "cpu", 8),
    ],
)
def test_what_fits_a_cluster(execution, nodes, device, runs):
    placed = place(Execution(**execution), nodes)
    assert (placed.device, placed.max_concurrent_runs) == (device, runs)


@pytest.mark.parametrize("execution", [{"workers": 5}, {"cpus_per_worker": 3}, {"device": "cuda"}])
def test_what_does_not_fit(execution):
    with pytest.raises(InputError, match="cannot fit"):
        place(Execution(**execution), [{"CPU": 2}, {"CPU": 2}])
