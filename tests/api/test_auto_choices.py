"""What `auto` decides by itself: the model, the compute, the length, and whether to refuse."""

import json
import math
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.api import results
from dp_sweeps.cli.main import app
from dp_sweeps.commands.auto import choices, counting
from dp_sweeps.commands.auto.design import Calls
from dp_sweeps.commands.auto.setup import Setup
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.ledger.ledger import Past
from dp_sweeps.ledger.pointer import ledger_of
from dp_sweeps.privacy.calibration import calibrate
from dp_sweeps.privacy.counts import Counts
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.summary import Reservation, summarise
from dp_sweeps.store.workspace import Workspace
from tests.api.shapes import check
from tests.api.test_auto import Killed, set_pace
from tests.jobs.conftest import WORDS, weights  # noqa: F401
from tests.private.conftest import mlflow_uri  # noqa: F401

# ruff: noqa: F811

ASKED = {"epsilon": 8, "user_column": "person"}
MECHANISM = "individuals", "batch_size", "steps", "noise_multiplier", "bands", "sampling"
PAIRS = {"prompt_column": "prompt", "completion_column": "text"}


def write(people, records=1, words=5):
    draws = np.random.default_rng(0)
    with Path("notes.jsonl").open("w") as file:
        for person in range(people * records):
            text = " ".join(draws.choice(WORDS, words if person % 2 else 5))
            print(json.dumps({"person": f"p{person // records}", "prompt": "my", "text": text}), file=file)
    return "notes.jsonl"


@pytest.fixture(autouse=True)
def family(weights, tmp_path, mlflow_uri, monkeypatch):
    """Two tiny models stand for the default family. The noise of the counts is seeded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.setattr(choices, "_FAMILY", {weights("llama"): 1e3, weights("gpt-neox"): 1e9})
    monkeypatch.setattr(Calls, "report", lambda *_: {"warnings": []})
    monkeypatch.setattr(
        "dp_sweeps.privacy.counts.secrets", SimpleNamespace(token_bytes=random.Random(0).randbytes)
    )
    set_pace(monkeypatch, 0.01)


def ledger():
    return api.ledger("workspace/auto/notes/sensitive")


def planned(file, **asked):
    """The results of the stages before training."""
    found = {}

    def progress(update):
        if update["stage"] == "train":
            raise Killed
        found[update["stage"]] = update.get("result")

    with pytest.raises(Killed):
        api.auto(file, **ASKED | asked, yes=True, progress=progress)
    return found


def test_the_shortest_command_names_a_pretrained_model_and_proposes_the_compute(weights):
    done = CliRunner().invoke(app, ["auto", write(2000), "--user-column=person", "--epsilon=8", "--dry-run"])
    shown = " ".join(done.stdout.split())
    assert shown.index("downloaded if need be") < shown.index("The design")
    for part in ("causal language model", "an adapter of rank", "passes over the data", "Quicker --flops"):
        assert part in shown
    assert "Timing a step" in done.stderr
    assert (ledger()["runs"], ledger()["counts"]) == ([], [])

    design = check(api.auto("notes.jsonl", **ASKED, dry_run=True), results.AutoDesign)
    assert design["model"].startswith("llama lora=")
    assert (design["counts_epsilon"], design["train"]["headline"]["epsilon"]) == (0.08, 8)
    quicker = api.auto("notes.jsonl", **ASKED, flops=design["quicker"]["flops"], dry_run=True)
    assert quicker["seconds"] == pytest.approx(design["quicker"]["seconds"], rel=0.1)
    assert quicker["quicker"] is None


def test_a_size_is_said_to_be_from_scratch(weights):
    flags = ["--user-column=person", "--epsilon=8", "--model=1x16", f"--tokenizer={weights('llama')}"]
    done = CliRunner().invoke(app, ["auto", write(300), *flags, "--dry-run"])
    assert "from scratch" in " ".join(done.stdout.split())


def test_a_larger_default_needs_the_people_the_compute_and_the_memory():
    small, large = choices._FAMILY

    def chosen(signal=1e5, flops=1e30, memory=1e30):
        return choices.default_model(False, choices.affordable_params(signal, flops, 128, memory))

    assert [chosen(), chosen(signal=100), chosen(flops=1e15), chosen(memory=1e9)] == [large, *[small] * 3]


def test_counts_choose_the_length_and_every_epsilon_covers_them():
    result = api.auto(write(1000), **ASKED, flops=2e8, merge=True, yes=True)
    assert json.loads(Path(result["plan"]).read_text())["seq_len"] == 8
    assert Path(result["model"], "model.safetensors").is_file()
    checked = api.account(statement=result)
    (counts,) = checked["counts"]
    (run,) = ledger()["runs"]
    assert (counts["epsilon"], run["epsilon"]) == (0.08, pytest.approx(7.92, abs=0.01))
    assert run["epsilon"] <= 7.92
    assert result["epsilon"] == checked["epsilon"] == result["headline"]["epsilon"] == 8
    alone = api.account(**{key: result[key] for key in MECHANISM}, delta=result["delta"])
    assert checked["membership_advantage"] > alone["membership_advantage"]
    assert (
        checked["true_positive_rates"][0]["true_positive_rate"]
        > alone["true_positive_rates"][0]["true_positive_rate"]
    )
    assert "discrete Laplace noise of scale 25." in Path(result["statement_text"]).read_text()
    assert api.auto("notes.jsonl", **ASKED, flops=2e8, merge=True)["run"] == result["run"]
    assert len(ledger()["counts"]) == 1


@pytest.mark.parametrize(("words", "length", "share"), [(150, 192, None), (600, 8, 50)])
def test_the_length_holds_the_long_records_or_their_loss_is_reported(words, length, share):
    stages = planned(write(2000, words=words), **PAIRS, flops=1e10, lora=2)
    assert length <= stages["plan"]["seq_len"] <= 2 * length
    said = re.findall(r"about (\d+)% of the records are longer", " ".join(stages["counts"]["warnings"]))
    assert list(map(int, said)) == ([pytest.approx(share, abs=15)] if share else [])


def test_spare_compute_takes_several_records_of_each_person():
    stages = planned(write(1000, records=4), **PAIRS)
    assert (stages["plan"]["sequences_per_step"], stages["counts"]["pack"]) == (4, False)


def test_plain_records_are_packed():
    stages = planned(write(1000, records=4))
    assert (stages["plan"]["seq_len"], stages["counts"]["pack"]) == (32, True)


def test_counts_that_a_kill_lost_come_out_of_the_runs_share(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Setup, "_suited", lambda *_: (_ for _ in ()).throw(Killed))
        with pytest.raises(Killed):
            api.auto(write(1000), **ASKED, flops=2e8, yes=True)
    assert ledger()["total"]["epsilon"] == 0.08
    with pytest.raises(api.InputError, match=r"Noisy counts came earlier, and have cost ε = 0\.08"):
        api.auto("notes.jsonl", **ASKED, flops=2e8)
    assert planned("notes.jsonl", flops=2e8)["plan"]["budget"]["epsilon"] == 7.84
    assert planned("notes.jsonl", flops=2e8)["plan"]["budget"]["epsilon"] == 7.84


@pytest.mark.parametrize(("budget", "fits"), [(8, True), (7.95, False)])
def test_a_lifetime_budget_must_hold_the_counts_and_the_run_before_either(budget, fits):
    api.auto(write(1000), **ASKED, flops=2e8, dry_run=True)
    api.ledger("workspace/auto/notes/sensitive", epsilon=budget, delta=1e-5, yes=True)
    if fits:
        planned("notes.jsonl", flops=2e8)
    else:
        with pytest.raises(api.InputError, match="past a lifetime budget"):
            api.auto("notes.jsonl", **ASKED, flops=2e8, yes=True)
    assert (len(ledger()["counts"]), len(ledger()["budgets"])) == (fits, 1)


def test_too_few_people_are_not_counted():
    design = api.auto(write(100), **ASKED, dry_run=True)
    assert (design["counts_epsilon"], design["plan"]["budget"]["epsilon"]) == (None, 8)


@pytest.mark.parametrize(
    ("people", "asked", "cause"),
    [(100, {"epsilon": 0.2}, "the noise would drown"), (3000, {"flops": 1e8}, "too few to learn from")],
)
def test_a_hopeless_plan_is_refused_with_a_remedy_that_works(people, asked, cause):
    with pytest.raises(api.InputError, match=cause) as refusal:
        api.auto(write(people), **ASKED | asked, yes=True)
    assert (ledger()["runs"], ledger()["counts"]) == ([], [])
    name, value = re.search(r"`(\w+)=([\d.e+]+)`", str(refusal.value)).groups()
    assert api.auto("notes.jsonl", **ASKED | {name: float(value)}, dry_run=True)["plan"]


def test_hours_time_the_model_once():
    updates = []
    design = api.auto(write(3000), **ASKED, hours=0.01, dry_run=True, progress=updates.append)
    assert 25 <= design["seconds"] <= 38
    assert sum(update["stage"] == "design" and "update" in update for update in updates) == 1


def test_hours_are_filled_again_at_the_real_length():
    design = planned(write(3000), hours=0.01)["design"]
    assert design["seq_len"] <= 12
    assert 25 <= design["seconds"] <= 38


def test_the_noise_is_discrete_laplace_at_the_stated_epsilon():
    counts = Counts(name="c", epsilon=1, within=9, histograms=("one", "other"))
    noise = counts.noisy(np.full(1_000_000, 7)) - 7
    shares = np.array([(noise == value).mean() for value in range(-3, 4)])
    assert abs(np.diff(np.log(shares))) == pytest.approx(0.5, abs=0.04)
    assert shares[3] == pytest.approx(math.tanh(0.25), abs=0.005)


def test_bins_of_mere_noise_seldom_decide_the_length():
    draws = np.random.default_rng(0)
    edges = [*counting._LENGTH_BINS, counting.LONGEST]
    exact = np.zeros(len(edges) + 1)
    exact[3:6] = 300, 500, 200

    def length():
        noisy = {counting.LENGTHS: (exact + draws.laplace(0, 25, len(exact))).round().tolist()}
        return counting.read({"noise_scale": 25, "edges": edges, "noisy": noisy}, 1000).length

    assert np.isin([length() for _ in range(500)], [48, 64]).mean() > 0.95


def test_a_person_moves_each_histogram_by_at_most_one(weights, monkeypatch):
    monkeypatch.setattr(Counts, "noisy", lambda _, exact: exact)
    rows = [json.loads(line) for line in Path(write(50, records=4)).read_text().splitlines()]
    found = []
    for name, blanked in (("whole", None), ("zeroed", "p7")):
        lines = (json.dumps(row | ({"text": ""} if row["person"] == blanked else {})) for row in rows)
        Path("notes.jsonl").write_text("\n".join(lines))
        options = {"user_column": "person", "tokenizer": weights("llama"), "name": "notes"}
        dataset = Dataset.open(api.prepare("notes.jsonl", name, public=False, **options)["path"])
        counts = Counts(name=name, epsilon=1, within=9, histograms=(counting.LENGTHS, counting.RECORDS))
        book = ledger_of(Workspace.at(None), dataset.path)
        found.append(counting.release(counts, Past(), dataset, book, False)["noisy"])
    assert [abs(np.subtract(found[0][name], found[1][name])).sum() for name in counts.histograms] == [1, 1]


def test_counts_stay_with_their_run_when_another_comes_between():
    counts = [Counts(name="c", epsilon=0.08, within=8, histograms=("lengths",))]
    whole = Mechanism(individuals=1000, batch_size=1000, steps=1, noise_multiplier=1)
    runs = [
        (Reservation(run=name, mechanism=calibrate(whole, epsilon, 1e-5)[0], delta=1e-5), 1)
        for name, epsilon in (("score", 1), ("theirs", 7.92), ("later", 7.92))
    ]
    summary = summarise("record", runs, counts, (), (), 1e-5, {})
    assert (summary.counts_for("theirs"), summary.counts_for("later")) == (counts, [])
    without = summarise("record", runs, (), (), (), 1e-5, {})
    assert summary.odometer.epsilon == pytest.approx(without.odometer.epsilon + 0.08, abs=0.002)
