"""What a statement claims beyond its run's own ε: the headline, other measures, and the model's files."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, stats

from dp_sweeps import api
from dp_sweeps.commands.account import AccountCommand
from dp_sweeps.privacy.accountant import certify, replace_one_epsilon, true_positive_rates
from dp_sweeps.privacy.statement_text import markdown
from dp_sweeps.privacy.verification import hashes_of
from tests.privacy.runs import DELTA, banded, gaussian, ledger, mechanism, truncated
from tests.privacy.test_statement import STORED, edited, statement, written

RELEASED = next((Path(__file__).parents[1] / "stored/v1/registered").rglob("privacy-statement.json"))


def swapped(run, delta=DELTA):
    return replace_one_epsilon(run, certify(run, delta))


def test_the_headline_covers_every_run_and_gives_way_to_a_budget(tmp_path, capsys):
    book = ledger(tmp_path)
    first = statement(book, gaussian(1), "first")
    assert first.headline.epsilon == first.composed_epsilon == first.epsilon
    second = statement(book, gaussian(1), "second")
    both = certify(gaussian(0.5**0.5), DELTA).epsilon
    assert (second.epsilon, second.composed_epsilon) == (first.epsilon, both)
    adaptive = second.ledger.odometer.epsilon
    assert second.headline.epsilon == adaptive > both
    opening = markdown(second).split("\n\n")[1]
    assert f"**ε = {adaptive}, δ = 1e-06**" in opening
    assert "chosen after seeing another" in markdown(second).split("\n\n")[2]
    path = written(second, tmp_path)
    AccountCommand.show(api.account(statement=path))
    assert f"Guarantee          ε = {adaptive}" in capsys.readouterr().out
    for name in ("composed_epsilon", "headline.epsilon", "ledger.odometer.epsilon", "replace_one_epsilon"):
        with pytest.raises(api.RunError, match=f"  {name}: stated"):
            api.account(statement=edited(tmp_path, name, first.epsilon, source=path))

    book.set_budget(20, 1e-8)
    third = statement(book, gaussian(1), "third")
    assert (third.headline.epsilon, third.headline.delta, third.ledger.total.delta) == (20, 1e-8, 1e-8)
    assert third.composed_epsilon == certify(gaussian(3**-0.5), DELTA).epsilon


def test_after_a_sweep_the_headline_is_infinite(tmp_path):
    ledger(tmp_path).note_sweep("grid")
    made = statement(ledger(tmp_path), gaussian(3))
    assert (made.composed_epsilon, made.headline.epsilon) == (None, None)
    assert "no guarantee of differential privacy (ε = ∞" in markdown(made)


def test_a_statement_of_version_1_is_given_the_new_figures():
    checked = api.account(statement=STORED)
    assert checked["replace_one_epsilon"] > checked["epsilon"] < checked["composed_epsilon"]
    assert checked["headline"]["epsilon"] == checked["ledger"]["budgets"][0]["epsilon"]
    assert api.account(statement=RELEASED)["warnings"] == []


def test_one_sampled_step_has_the_replace_one_epsilon_and_the_attack_of_its_densities():
    rate, multiplier = 0.2, 0.8
    run = mechanism(batch_size=2000, steps=1, noise_multiplier=multiplier)
    x, width = np.linspace(-12, 12, 240_001, retstep=True)
    absent, plus, minus = (stats.norm.pdf(x, mean, multiplier) for mean in (0, 1, -1))
    one, other = ((1 - rate) * absent + rate * present for present in (plus, minus))
    exact = optimize.brentq(lambda e: np.maximum(one - math.exp(e) * other, 0).sum() * width - DELTA, 0, 20)
    assert exact <= swapped(run) <= 1.005 * exact
    for bound in true_positive_rates(run, certify(run, DELTA)):
        false = bound.false_positive_rate
        best = (1 - rate) * false + rate * stats.norm.sf(stats.norm.isf(false) - 1 / multiplier)
        assert best <= bound.true_positive_rate <= 1.015 * best


def test_each_scheme_has_its_replace_one_epsilon():
    assert swapped(gaussian(4)) == certify(gaussian(2), DELTA).epsilon
    quiet = mechanism(batch_size=1000, noise_multiplier=4.4)
    assert certify(quiet, DELTA).epsilon == pytest.approx(1, abs=0.05)
    assert swapped(quiet) == pytest.approx(2, abs=0.1)
    assert swapped(banded(batch_size=250, steps=400, noise_multiplier=4.4)) == swapped(quiet)
    assert swapped(truncated(1030, batch_size=1000, noise_multiplier=4.4)) > 1.2 * swapped(quiet)


def test_a_renyi_bound_gives_no_replace_one_epsilon_and_looser_attack_rates():
    sizes = {"individuals": 10_000, "batch_size": 200, "steps": 100, "noise_multiplier": 1.5}
    loose, tight = (api.account(**sizes, delta=delta) for delta in (1e-20, DELTA))
    assert (loose["method"], loose["replace_one_epsilon"]) == ("renyi", None)
    for above, below in zip(loose["true_positive_rates"], tight["true_positive_rates"], strict=True):
        assert below["true_positive_rate"] < above["true_positive_rate"] < 2 * below["true_positive_rate"]


def test_a_gaussian_release_has_its_exact_attack_rates():
    rates = true_positive_rates(gaussian(1), certify(gaussian(1), DELTA))
    assert [tuple(dict(rate).values()) for rate in rates] == [(0.001, 0.0183), (0.01, 0.0924)]


def test_a_changed_file_fails_and_an_absent_or_extra_one_that_holds_no_weights_warns(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name in ("README.md", "config.json", "model.safetensors"):
        (folder / name).write_text(name)
    files = hashes_of(folder)
    made = statement(ledger(tmp_path), gaussian(3), files=files, weights_sha256=files["model.safetensors"])
    path = written(made, folder)
    assert api.account(statement=folder)["warnings"] == []
    for name in files:
        (folder / name).write_text("other")
        with pytest.raises(api.RunError, match=f"extra: '{name}'"):
            api.account(statement=path)
        (folder / name).write_text(name)
    (folder / "config.json").rename(folder / "notes.txt")
    absent, extra = api.account(statement=path)["warnings"]
    assert ("'config.json'" in absent, "'notes.txt'" in extra) == (True, True)

    (tmp_path / "README.md").write_text("Another project's")
    assert "model is absent" in api.account(statement=shutil.copy(path, tmp_path))["warnings"][0]
    assert api.account(statement=shutil.copy(path, tmp_path / f"text.{path.name}"))["warnings"] == []
    with pytest.raises(api.InputError, match="not the name of a file"):
        api.account(statement=edited(folder, "files", files | {"../README.md": "0"}, source=path))


def test_changed_weights_fail_a_statement_of_version_1_too(tmp_path):
    alone = shutil.copy(RELEASED, tmp_path)
    assert api.account(statement=alone)["epsilon"] == json.loads(RELEASED.read_text())["epsilon"]
    (tmp_path / "model.safetensors").write_text("other")
    with pytest.raises(api.RunError, match=r"extra: 'model\.safetensors'"):
        api.account(statement=tmp_path)
