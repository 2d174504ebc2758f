"""One run of a sweep, without Ray."""

import pytest

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.spec import InputError
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.workspace import Assignment, CurvePoint, Workspace
from dp_sweeps.training.public_run import execute, hopeless
from dp_sweeps.training.trainer import Trainer
from tests.tiny import runs_at


@pytest.fixture
def assign(spec, data, tmp_path):
    def assign(learning_rate=2**-6, rival=(), overrides=None, **execution):
        settings, manifest = read_sweep(str(spec), overrides or {}), Dataset.open(data).manifest
        shape = settings.shapes(manifest.vocab_size, manifest.seq_len)[0]
        (run,) = runs_at(settings, manifest.fingerprint, shape, 2**-8, 1, learning_rate)
        execution = Execution(device="cpu", **execution)
        return Assignment(spec=run, data=data, workspace=tmp_path, execution=execution, rival=rival)

    return assign


def losses(record):
    return [(point.step, point.loss, point.eval_loss, point.clip_rate) for point in record.points]


@pytest.mark.parametrize(
    ("damaged", "first_step", "recipe"), [(False, 21, {"bands": 4, "optimizer": "adamw"}), (True, 16, {})]
)
def test_an_interrupted_run_resumes_to_the_same_curve(
    assign, tmp_path, monkeypatch, damaged, first_step, recipe
):
    assignment, real_step, steps = assign(overrides=recipe, checkpoint_seconds=0), Trainer.step, []
    undisturbed = execute(assignment)

    def step(trainer, job, number):
        steps.append(number)
        if len(steps) == 23:
            raise KeyboardInterrupt
        return real_step(trainer, job, number)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(KeyboardInterrupt):
        execute(assignment)
    folder = Workspace(tmp_path).checkpoints(assignment.spec.id)
    older, newest = sorted(folder.iterdir())
    if damaged:
        newest.write_bytes(newest.read_bytes()[:-100])
    assert losses(execute(assignment)) == losses(undisturbed)
    assert steps[23:] == list(range(first_step, 41))
    assert not older.exists()


def test_a_reused_trainer_carries_nothing_over(assign):
    first = execute(assign())
    assert losses(execute(assign(overrides={"seeds": 1}))) != losses(first)
    assert losses(execute(assign())) == losses(first)
    assert first.loss < first.points[0].loss - 0.3


def test_averaging_changes_what_is_evaluated_and_bands_change_what_is_trained(assign):
    plain, averaged, banded = (
        execute(assign(overrides=changes))
        for changes in ({}, {"optimizer": {"name": "adam", "average": 0.5}}, {"bands": 4})
    )
    assert len({record.spec.id for record in (plain, averaged, banded)}) == 3
    assert banded.points[-1].loss != plain.points[-1].loss == averaged.points[-1].loss
    last = averaged.points[-1]
    assert last.eval_loss + last.averaging_gain == pytest.approx(plain.points[-1].eval_loss, rel=1e-6)
    assert averaged.loss == last.loss - last.averaging_gain != last.loss


def test_both_engines_and_any_microbatch_give_one_curve(assign):
    untied = {"tied": False}
    ours, theirs = (
        execute(assign(overrides=untied, microbatch=5)),
        execute(assign(overrides=untied, engine="opacus")),
    )
    assert [point.loss for point in ours.points] == pytest.approx(
        [point.loss for point in theirs.points], rel=1e-4
    )


def test_a_run_that_blows_up_is_recorded_as_diverged(assign, tmp_path):
    record = execute(assign(learning_rate=1e30))
    assert (record.status, record.step, record.loss) == ("diverged", 5, None)
    assert Workspace(tmp_path).read_run(record.spec.id) == record


def test_a_run_far_behind_its_rival_is_pruned_at_half_way(assign):
    record = execute(assign(learning_rate=2**-20, rival=execute(assign()).points))
    assert (record.status, record.step) == ("pruned", 20)


def test_a_run_that_is_catching_up_is_not_pruned():
    def curve(loss, count):
        filler = {"eval_loss": None, "clip_rate": 1, "learning_rate": 1, "examples_per_s": 1}
        return [CurvePoint(step=step, loss=loss(step), **filler) for step in range(count)]

    rival = curve(lambda step: 5, 40)
    assert hopeless(curve(lambda step: 5.5, 20), rival)
    assert not hopeless(curve(lambda step: 6 - step / 40, 20), rival)


def test_data_that_changed_under_a_run_is_refused(assign):
    assignment = assign()
    stale = assignment.spec.model_copy(update={"fingerprint": "other"})
    with pytest.raises(InputError, match="no longer"):
        execute(assignment.model_copy(update={"spec": stale}))


def test_a_paused_run_continues_to_the_same_curve_and_repeats_no_step(assign, tmp_path):
    first, second, again = (execute(assign().model_copy(update={"until": step})) for step in (10, 25, 10))
    assert [(record.status, record.step) for record in (first, second)] == [("paused", 10), ("paused", 25)]
    assert again == second == Workspace(tmp_path).read_run(first.spec.id)
    whole = execute(assign().model_copy(update={"until": 40}))
    assert whole.status == "finished"
    assert whole.points[:5] == second.points  # a step that was done again would have another speed
    assert losses(whole) == losses(execute(assign()))
