"""The audit has teeth: at ε = 1 it passes the trainer as it is, and fails it with a fault put in."""

import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.checks import audit
from dp_sweeps.cli.main import app
from dp_sweeps.clipping import summing
from dp_sweeps.commands import audit as checks
from dp_sweeps.training import noise as release
from tests import tiny


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(checks, "secrets", SimpleNamespace(token_bytes=random.Random(0).randbytes))


def scale_the_noise(monkeypatch, factor):
    add_noise = release.add_noise
    monkeypatch.setattr(
        release, "add_noise", lambda total, multiplier, *rest: add_noise(total, multiplier * factor, *rest)
    )


def command(data, *options):
    arguments = ["audit", "--data", data, "--canaries", "1k", "--device", "cpu", *options]
    return CliRunner().invoke(app, arguments)


def test_the_correct_trainer_stays_under_the_claim(data, seeded):
    done = command(data, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["passed"], result["warnings"]) == (0, True, [])
    assert (result["epsilon"], result["confidence"], result["canaries"]) == (1, 0.95, 1000)
    assert result["epsilon_lower_bound"] < 0.99 < result["certified_epsilon"] <= 1 < result["epsilon_ceiling"]
    assert result["canary_norm_over_clip"] > 50
    assert (result["noise_scale"], result["sensitivity"]) == pytest.approx((1, 1), abs=0.005)
    assert 450 < result["included"] < 550


def test_without_clipping_it_fails_and_exits_1(data, seeded, monkeypatch):
    monkeypatch.setattr(summing, "clipping_scale", lambda squares, _: (torch.ones_like(squares[0][0]), None))
    done = command(data, "--json")
    result = json.loads(done.stdout)
    assert (done.exit_code, result["passed"]) == (1, False)
    assert result["epsilon_lower_bound"] > result["epsilon"] == 1


@pytest.mark.parametrize("sampling", ["poisson", "deterministic", "truncated-poisson"])
def test_with_a_tenth_of_the_noise_it_fails(data, seeded, monkeypatch, sampling):
    scale_the_noise(monkeypatch, 0.1)
    result = api.audit(data, canaries=1000, sampling=sampling, device="cpu")
    assert not result["passed"]
    assert result["epsilon_lower_bound"] > 2 * result["epsilon"] == 2


@pytest.mark.parametrize(("factor", "passed"), [(1, True), (0.1, False)])
def test_correlated_noise_passes_and_a_tenth_of_it_fails(data, seeded, monkeypatch, factor, passed):
    scale_the_noise(monkeypatch, factor)
    result = json.loads(command(data, "--sampling", "cyclic-poisson", "--bands", "4", "--json").stdout)
    assert (result["passed"], result["bands"]) == (passed, 4)
    assert passed or result["epsilon_lower_bound"] > 2


def test_a_plans_own_model_is_checked_directly_and_a_fault_too_small_for_the_attack_fails(
    data, sensitive, seeded, monkeypatch, tmp_path
):
    sizes = {"epsilon": 4, "delta": 1e-6, "batch_size": 2, "steps": 5, "sampling": "deterministic"}
    (spec := tmp_path / "spec.yaml").write_text(json.dumps(sizes | {"model": "2x8", "learning_rate": 0.01}))
    checked, real = [], audit.check_directly
    monkeypatch.setattr(audit, "check_directly", lambda *given: checked.append(given[1]) or real(*given))
    monkeypatch.setattr(checks, "_audit_data", lambda _, opened=checks._audit_data: opened(data))
    scale_the_noise(monkeypatch, 0.98)
    done = command(str(sensitive), "--plan", str(spec), "--sampling", "deterministic")
    assert [(job.recipe.shape.name, job.mechanism.batch_size) for job in checked] == [("2x8", 2)]
    assert done.exit_code == 1
    assert re.match(r"FAILED the direct checks. The noise is 0.9[78]\d times the stated", done.stdout)


def test_a_claim_beyond_the_audits_reach_is_inconclusive(data, seeded):
    done = command(data, "--epsilon", "8", "--sampling", "deterministic")
    assert done.stdout.startswith("Inconclusive")
    assert "could not have failed" in done.stdout


def test_an_excluded_canary_adds_zero_and_an_included_one_is_clipped():
    shape = tiny.shape("rotary", seq_len=audit.SEQ_LEN)
    sums = []
    for included in ([False, False, False], [False, True, False]):
        tokens = audit.canary_sequences(np.array(included), 20, tiny.SPECIAL)
        plain = tiny.job(shape, clip_norm=0.1, individuals=3, batch_size=3)
        job = audit.TrainingJob(
            plain.recipe, plain.mechanism, plain.key, lambda _, members, t=tokens: t[members]
        )
        sums.append(3 * float(tiny.trainer(job).gradient(job, 1).norm()))
    assert sums == [0, pytest.approx(1, abs=1e-3)]


def test_each_audit_draws_its_own_secret(data, monkeypatch):
    secrets = []

    def stop(asked, mechanism, dataset, key):
        secrets.append(key.secret)
        raise KeyboardInterrupt

    monkeypatch.setattr(audit, "run_with_canaries", stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            api.audit(data, sampling="deterministic")
    assert secrets[0] != secrets[1]
    assert len(secrets[0]) >= 16


def test_sensitive_data_is_refused(sensitive):
    with pytest.raises(api.InputError, match="prepared as sensitive"):
        api.audit(sensitive, sampling="deterministic")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"canaries": 999}, "canaries"),
        ({"canaries": "1M"}, "canaries"),
        ({"confidence": 95}, "confidence"),
        ({"epsilon": 0}, "epsilon"),
        ({"delta": 1}, "δ"),
        ({"sampling": "shuffle"}, "sampling"),
        ({"bands": 4}, "Set sampling to cyclic-poisson"),
        ({"device": "tpu"}, "device"),
        ({"plan": "absent.json"}, "no plan"),
    ],
)
def test_bad_options_are_named(data, option, cause):
    with pytest.raises(api.InputError, match=cause):
        api.audit(data, **option)
