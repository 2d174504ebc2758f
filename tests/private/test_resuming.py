"""What a private run releases, watched at the release itself, across kills and restores."""

import json
import secrets
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import linalg

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.ledger.store import LedgerStore
from dp_sweeps.privacy.bands import optimised
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.private_run.record import PrivateAssignment, PrivateRun
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.training import checkpoints
from dp_sweeps.training import noise as release
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.trainer import Trainer
from tests.data_prep.samples import owners_of
from tests.privacy.runs import matrix
from tests.training import worker

BANDED = {"sampling": "cyclic-poisson", "bands": 4}


class Killed(BaseException):
    pass


@pytest.fixture
def seen(monkeypatch):
    """For each step that was computed: its number, members, sequences and noise. `seen.die_at` kills one."""

    class Seen(list):
        die_at = None

    steps, accumulate, add_noise = Seen(), Trainer.accumulate, release.add_noise

    def watched_accumulate(self, members, tokens, *rest):
        steps.append({"members": members.tolist(), "tokens": tokens(members)})
        accumulate(self, members, tokens, *rest)

    def watched_noise(total, multiplier, normals, step):
        before = total.clone()
        add_noise(total, multiplier, normals, step)
        steps[-1] |= {"step": step, "noise": (total - before).numpy(), "secret": normals.key.secret}
        if step == steps.die_at:
            steps.die_at = None
            raise Killed

    worker.without_preflight(monkeypatch)
    monkeypatch.setattr(Trainer, "accumulate", watched_accumulate)
    monkeypatch.setattr(release, "add_noise", watched_noise)
    return steps


def uncorrelated(steps):
    noise = np.array([step["noise"] for step in steps])
    return np.abs(np.corrcoef(noise) - np.eye(len(noise))).max() < 6.5 / noise.shape[1] ** 0.5


def test_the_run_is_the_mechanism_that_is_stated(train, seen, messages, tmp_path):
    result = train()
    assert [step["step"] for step in seen] == list(range(1, 31))
    assert np.std([step["noise"] for step in seen]) == pytest.approx(result["noise_multiplier"], rel=0.015)
    assert len({len(step["members"]) for step in seen}) > 4
    assert result["individuals"] == messages["individuals"] == 211

    # The author of a third of the text joins like anyone else, with one of their own sequences.
    split = Dataset.open(messages["path"]).train
    owners = owners_of(split)
    assert Counter(owners).most_common(1)[0][1] > len(split) / 4
    for step in seen:
        assert len(set(step["members"])) == len(step["members"]) == len(step["tokens"])
        for member, tokens in zip(step["members"], step["tokens"], strict=True):
            assert (split.gather(np.flatnonzero(owners == member)) == tokens).all(1).any()

    (secret,) = {step["secret"] for step in seen}
    assert len(secret) >= 16
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        spellings = (
            secret,
            secret.hex().encode(),
            str(list(secret))[1:-1].encode(),
            np.array(list(secret)).tobytes(),
        )
        assert not any(spelling in path.read_bytes() for spelling in spellings)


def test_two_runs_share_no_randomness(train, seen):
    assert train()["run"] != train(again=True)["run"]
    assert uncorrelated(seen)
    assert [step["members"] for step in seen[:30]] != [step["members"] for step in seen[30:]]


def test_steps_that_were_never_released_are_redone_with_fresh_randomness(train, seen):
    seen.die_at = 16
    with pytest.raises(Killed):
        train()
    result = train()
    assert [step["step"] for step in seen] == [*range(1, 17), *range(11, 31)]
    assert result["updates"] == 30
    assert uncorrelated(seen)
    assert [step["members"] for step in seen[10:16]] != [step["members"] for step in seen[16:22]]


@pytest.mark.parametrize("loss", ["deleted", "truncated", "killed before saving"])
def test_released_steps_that_are_lost_are_charged_again(train, seen, messages, tmp_path, monkeypatch, loss):
    with monkeypatch.context() as patch:
        if loss == "killed before saving":
            save = checkpoints.save

            def dying(folder, step, *rest):
                if step == 20:
                    raise Killed
                save(folder, step, *rest)

            patch.setattr(checkpoints, "save", dying)
        else:
            seen.die_at = 21
        with pytest.raises(Killed):
            train()
    newest = max(tmp_path.rglob("*.safetensors"))
    if loss == "deleted":
        newest.unlink()
    elif loss == "truncated":
        newest.write_bytes(newest.read_bytes()[:1000])
    seen.clear()

    result = train()
    assert [step["step"] for step in seen] == list(range(21, 31))
    assert (result["updates"], result["steps"]) == (20, 30)
    assert any("10 steps early" in warning for warning in result["warnings"])
    checked = api.account(statement=result["statement"])
    assert (checked["steps_charged"], checked["updates"]) == (30, 20)
    assert checked["epsilon"] == result["epsilon"] <= 4
    assert len(api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"]) == 1


def test_nothing_is_written_before_the_ledger_has_its_steps(train, tmp_path, monkeypatch):
    def refusing(*_, **__):
        raise Killed

    monkeypatch.setattr(LedgerStore, "record", refusing)
    with pytest.raises(Killed):
        train()
    assert not list(tmp_path.rglob("*.safetensors"))
    assert '"points": []' in next(tmp_path.rglob("run.json")).read_text()


def test_resuming_continues_from_the_saved_weights_and_moments(train, seen, tmp_path, monkeypatch):
    states, step = {}, Trainer.step

    def watched(trainer, job, number, update):
        states.setdefault(number, []).append(torch.cat(list(trainer.state.values())))
        return step(trainer, job, number, update)

    monkeypatch.setattr(Trainer, "step", watched)
    seen.die_at = 12
    with pytest.raises(Killed):
        train()
    train()
    assert torch.equal(*states[11])
    assert not torch.equal(*states[12])


def test_deterministic_groups_survive_a_restore_and_no_one_joins_too_often(train, seen, tmp_path):
    overrides = {"sampling": "deterministic", "log_every": 7}
    seen.die_at = 15
    with pytest.raises(Killed):
        train(overrides)
    max(tmp_path.rglob("*.safetensors")).unlink()
    seen.pop()  # step 15 was never released
    result = train(overrides)
    groups = [step["members"] for step in seen]
    assert groups == groups[:10] * 3
    assert len({member for group in groups for member in group}) == 200
    assert result["updates"] == 23


def test_deterministic_groups_do_not_follow_from_anything_published(train, seen, tmp_path, monkeypatch):
    token_hex = secrets.token_hex
    monkeypatch.setattr(secrets, "token_hex", lambda size: "same" if size < 16 else token_hex(size))
    first = train({"sampling": "deterministic", "steps": 2})
    key = json.loads(next(tmp_path.rglob("run.json")).read_text())["groups_key"]
    assert not any(key.encode() in path.read_bytes() for path in Path(first["model"]).iterdir())
    shutil.rmtree(tmp_path / "workspace")
    (tmp_path / "messages/ledger-address.json").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert train({"sampling": "deterministic", "steps": 2}, register="other")["run"] == first["run"]
    assert seen[0]["members"] != seen[2]["members"]


def test_a_banded_run_restarts_with_its_groups_and_coefficients_and_no_history(
    train, seen, tmp_path, monkeypatch
):
    noises, released = [], release.NoisyMean.release

    def watched(self, buffer, params, *rest):
        before = buffer[:params].clone()
        released(self, buffer, params, *rest)
        noises.append((20 * buffer[:params] - before).numpy())

    monkeypatch.setattr(release.NoisyMean, "release", watched)
    seen.die_at = 11
    with pytest.raises(Killed):
        train(BANDED)
    seen.pop()  # step 11 was never released
    (checkpoint,) = tmp_path.rglob("*.safetensors")
    assert checkpoint.stat().st_size < 3.5 * noises[0].nbytes  # the weights and two moments
    (record,) = tmp_path.rglob("run.json")
    whole = record.read_text()
    record.write_text(whole.replace(json.loads(whole)["groups_key"], "00" * 32))
    with pytest.raises(api.InputError, match="not the one that its steps so far used"):
        train(BANDED)
    record.write_text(whole)
    # Another machine's optimiser ends elsewhere.
    monkeypatch.setattr(
        "dp_sweeps.privacy.mechanism.optimised", lambda *sizes: tuple(0.9 * c for c in optimised(*sizes))
    )
    result = train(BANDED)
    assert ([step["step"] for step in seen], result["updates"]) == (list(range(1, 31)), 30)
    assert tuple(result["coefficients"]) == optimised(4, 30)
    assert api.account(statement=result["statement"])["coefficients"] == result["coefficients"]

    groups = [{member for step in seen[group::4] for member in step["members"]} for group in range(4)]
    assert max(map(len, groups)) <= 211 // 4
    assert sum(map(len, groups)) == len(set().union(*groups)) > 180
    blocks = linalg.block_diag(*(matrix(result["coefficients"], steps) for steps in (10, 20)))
    draws = np.array([step["noise"] for step in seen])
    assert np.abs(blocks @ noises - result["coefficients"][0] * draws).max() < 1e-4
    assert np.std(blocks @ noises) == pytest.approx(result["noise_multiplier"], rel=0.015)
    assert uncorrelated(seen)


def test_a_history_that_cannot_fit_is_refused_before_anything_is_reserved(
    train, messages, tmp_path, monkeypatch
):
    monkeypatch.setattr(Placement, "memory_bytes", 10_000)
    with pytest.raises(api.InputError, match="With 4 bands, the noise's history and the model take"):
        train(BANDED)
    assert api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"] == []


def test_a_ledger_that_is_behind_the_checkpoints_stops_the_run(train, seen, tmp_path):
    seen.die_at = 21
    with pytest.raises(Killed):
        train()
    max(tmp_path.glob("workspace/ledger/steps/*/*.json")).unlink()  # as after restoring a backup
    with pytest.raises(api.InputError, match=r"has released 20 steps, and the ledger .* has only 10"):
        train()
    assert len(seen) == 21


def on_two_workers(observer, messages, tmp_path):
    """Go on with the workspace's one run."""
    run = next(tmp_path.glob("workspace/private/*")).name
    places = {"data": messages["path"], "eval_data": None, "workspace": tmp_path / "workspace"}
    places["charged_in"] = places["workspace"]
    assignment = PrivateAssignment(
        run=run, **places, earlier_runs=(), log_every=10, execution={"device": "cpu"}
    )
    return run, *worker.spawn("gloo", 2, tmp_path, observer, assignment.model_dump_json())


def test_nothing_is_reserved_when_a_second_worker_fails_its_preflight(train, messages, tmp_path, monkeypatch):
    monkeypatch.setattr("dp_sweeps.private_run.worker.preflight", Mock(side_effect=Killed))
    with pytest.raises(Killed):
        train()
    _, first, second = on_two_workers("observe_failure", messages, tmp_path)
    assert "does not fit in this device's memory" in second
    assert "gloo" in first
    assert api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"] == []


def test_two_workers_divide_one_secret_sample(train, seen, messages, tmp_path):
    seen.die_at = 11
    with pytest.raises(Killed):
        train(BANDED)
    run, first, second = on_two_workers("observe_private", messages, tmp_path)
    assert first["secrets"] == second["secrets"] != {seen[0]["secret"]}
    record = PrivateRun.read(Workspace(tmp_path / "workspace"), run)
    sampler = record.mechanism.scheme.sampler(Key(*first["secrets"]), Key(bytes.fromhex(record.groups_key)))
    shares = [one + other for one, other in zip(first["members"], second["members"], strict=True)]
    assert shares == [sampler.members(step).tolist() for step in range(11, 31)]
    assert torch.equal(first["values"], second["values"])


def test_a_truncated_batch_never_passes_its_cap(train, seen):
    result = train({"sampling": "truncated-poisson", "max_batch_size": 21})
    sizes = [len(step["members"]) for step in seen]
    assert min(sizes) < max(sizes) == 21
    assert (
        result["noise_multiplier"] > train({"sampling": "truncated-poisson"}, again=True)["noise_multiplier"]
    )


def test_a_run_without_any_checkpoint_left_exports_nothing(train, tmp_path, monkeypatch):
    def losing(job, out):
        shutil.rmtree(job.workspace.private(job.run.name) / "checkpoints")
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr("dp_sweeps.private_run.exporting.export", losing)
        with pytest.raises(Killed):
            train()
    with pytest.raises(api.RunError, match="none of its checkpoints"):
        train()
    assert not (tmp_path / "workspace/models").exists()
    assert train(again=True)["updates"] == 30
