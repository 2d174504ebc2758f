"""`train` as a user meets it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from dp_sweeps import api
from dp_sweeps.commands.train import TrainCommand
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.split import Split
from dp_sweeps.spec.run import TrainSpec
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tasks.objectives import Masker
from dp_sweeps.tracking.client import connect
from tests.api.shapes import check
from tests.command import cli_json


@pytest.mark.parametrize(("variant", "optimizer"), [("bert", "adam"), ("rotary", "adamw")])
def test_the_export_is_the_model_that_was_trained(train, data, variant, optimizer):
    result = train({"variant": variant, "optimizer": optimizer}, eval_data=data)
    model, tokenizer = (
        auto.from_pretrained(result["model"]) for auto in (AutoModelForMaskedLM, AutoTokenizer)
    )
    public = Dataset.open(data)
    assert tokenizer.mask_token_id == public.manifest.special.mask
    assert (
        model(**tokenizer(["a [MASK]", "the [MASK] of it"], padding=True, return_tensors="pt"))
        .logits.isfinite()
        .all()
    )

    # The trainer's last figure, worked out again from the exported weights.
    everyone = torch.arange(len(public.eval))
    masker = Masker(public.manifest.special, public.manifest.vocab_size, 0.15, torch.device("cpu"))
    ids, attend, where, labels = masker(torch.from_numpy(public.eval.gather(everyone)), everyone)
    logits = model(ids, attention_mask=attend).logits[everyone[:, None], where]
    assert torch.nn.functional.cross_entropy(logits.mT, labels).item() == pytest.approx(
        result["eval_loss"], rel=1e-5
    )
    assert f"ε = {result['epsilon']:g}" in Path(result["model"], "README.md").read_text()
    assert 3.99 < api.account(statement=result["statement"])["epsilon"] == result["epsilon"] <= 4


def test_only_what_the_guarantee_covers_is_published(train, data, messages, tmp_path):
    shown = []
    result = train(eval_data=data, register="mine", progress=shown.append)
    client = connect(Workspace(tmp_path))
    run = client.get_run(client.get_model_version_by_alias("mine", "current").run_id)
    assert run.data.metrics.keys() == {"public_eval_loss"}
    history = client.get_metric_history(run.info.run_id, "public_eval_loss")
    assert [metric.step for metric in history] == [10, 20, 30]
    assert {metric.timestamp for metric in history} == {run.info.start_time} == {run.info.end_time}
    assert not [key for key in run.data.params if "seed" in key]

    files = [path for path in Path(result["model"]).iterdir() if path.suffix != ".safetensors"]
    published = json.dumps([result, shown, run.data.params, run.data.tags])
    published += "".join(path.read_text() for path in files if path.name != "tokenizer.json")
    manifest = Dataset.open(messages["path"]).manifest
    for private in (manifest.fingerprint, manifest.text_hash, "user-", "clip_rate", "examples_per_s"):
        assert private not in published
    statement = json.loads(Path(result["statement"]).read_text())
    assert not {messages[count] for count in ("records", "sequences", "tokens")} & set(
        numbers_in([result, statement])
    )

    import mlflow

    registered = mlflow.pyfunc.load_model(result["model_uri"])
    served = registered.unwrap_python_model()
    unknown_first = 100 * (torch.arange(len(served.tokenizer)) == served.tokenizer.unk_token_id)
    served.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + unknown_first)
    (filled,) = registered.predict(["the [MASK] of it"])
    assert re.fullmatch(r"the ?\S+ of it", filled)


def test_a_model_has_its_datasets_name_and_takes_anothers_alias_only_when_told(
    train, messages_csv, data, tmp_path
):
    options = {"public": False, "user_column": "author", "seq_len": 12, "tokenizer": data}
    api.prepare(messages_csv, tmp_path / "messages", name="Our inbox", **options)
    client = connect(Workspace(tmp_path))

    def holder():
        version = client.get_model_version_by_alias("Our-inbox", "current")
        return version.run_id and client.get_run(version.run_id).info.run_name

    first = train({"steps": 2})
    assert (first["model_uri"], holder()) == ("models:/Our-inbox@current", first["run"])
    second = train({"steps": 2}, again=True)
    assert holder() == second["run"]
    assert not [each for each in second["warnings"] if "models:/" in each]

    unrelated = client.create_model_version("Our-inbox", str(tmp_path / "another model"))
    client.set_registered_model_alias("Our-inbox", "current", unrelated.version)
    assert train({"steps": 2})["model_uri"] == "models:/Our-inbox/2"
    assert not holder()
    told = train({"steps": 2}, register="Our-inbox")
    assert holder() == second["run"]
    assert "no longer models:/Our-inbox/3" in " ".join(told["warnings"])


def numbers_in(value):
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(inner)
    elif isinstance(value, int):
        yield value


def test_repeating_a_finished_run_spends_nothing(train, messages, tmp_path):
    first, second = train(), train()
    assert second["run"] == first["run"]
    assert "already trained" in " ".join(second["warnings"])
    assert len(api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"]) == 1
    third = train(again=True)
    assert len(json.loads(Path(third["statement"]).read_text())["ledger"]["runs"]) == 2


def test_a_budget_refuses_the_run_that_would_pass_it(train, spec, messages, tmp_path):
    home = tmp_path / "workspace"
    api.ledger(messages["path"], epsilon=5, delta=1e-5, workspace=home)
    before = files_in(tmp_path)
    foreseen = check(train({"epsilon": 3.5}, dry_run=True), api.results.TrainDryRun)
    assert files_in(tmp_path) == before
    assert (foreseen["status"], foreseen["seconds"]) == ("new", 30 * foreseen["seconds_per_step"])
    assert 0 < foreseen["memory_bytes"] < foreseen["device_memory_bytes"]
    trained, book = train({"epsilon": 3.5}), api.ledger(messages["path"], workspace=home)
    assert all(foreseen[key] == trained[key] for key in ("epsilon", "noise_multiplier"))
    assert all(foreseen["ledger"][key] == book[key] for key in ("total", "budgets"))
    finished = check(train({"epsilon": 3.5}, dry_run=True), api.results.TrainDryRun)
    assert (finished["status"], finished["seconds"], len(finished["ledger"]["runs"])) == ("finished", 0, 1)

    with pytest.raises(api.InputError, match="lifetime budget") as refusal:
        train({"epsilon": 3.5}, again=True)
    largest = float(re.search(r"still fits is ([\d.]+),", str(refusal.value))[1])
    with pytest.raises(api.InputError, match=f"still fits is {largest:g},"):
        train({"epsilon": 1.02 * largest}, dry_run=True)
    with pytest.raises(api.InputError, match="without privacy"):
        api.sweep(spec, {"data": messages["path"]}, allow_sensitive=True, workspace=home)
    assert len(list(home.glob("private/*"))) == 1
    assert not (home / "runs").exists()
    assert train({"epsilon": largest}, again=True)["epsilon"] == pytest.approx(largest, rel=0.002)


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"delta": 0.01}, {}, "not below 1/N"),
        ({"batch_size": 500}, {}, "cannot be drawn from 211"),
        ({"clip_norm": 1e-30}, {}, "clip_norm"),
        ({"epsilom": 1}, {}, "Did you mean 'epsilon'"),
        ({"execution.engine": "opacus"}, {}, "one-pass"),
        ({}, {"register": "a b"}, "Cannot register"),
        ({}, {"out": Path(__file__).parent}, "not empty"),
        ({}, {"out": Path(__file__) / "model"}, "Cannot write"),
        ({}, {"plan": "absent.json"}, "no plan"),
        ({}, {"workers": 10_000}, "cannot fit"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(train, tmp_path, overrides, options, message):
    with pytest.raises(api.InputError, match=message):
        train(overrides, **options)
    assert not list(tmp_path.glob("workspace/ledger/*"))


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [
        ("optimizers.Adam._update", failing(torch.OutOfMemoryError()), "does not fit in this device"),
        ("trainer.Trainer._add", failing(MemoryError()), "even one example at a time"),
        ("placement.Placement.memory_bytes", 10_000, "1x16 and its optimizer take"),
        ("noise.add_noise", lambda *_: None, "failed its direct checks .* 0.000 times the stated size"),
    ],
)
def test_a_trainer_that_cannot_work_spends_nothing(
    train, messages, tmp_path, monkeypatch, target, fault, message
):
    monkeypatch.setattr(f"dp_sweeps.training.{target}", fault)
    with pytest.raises((api.InputError, api.RunError), match=f"{message}.* No privacy budget was spent"):
        train()
    assert api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"] == []
    assert not list(tmp_path.glob("workspace/private/*"))


def test_a_dataset_damaged_at_its_own_size_spends_nothing(train, messages, tmp_path):
    for name in (
        "tokens-00000.bin",
        "train-index.bin",
        "train-firsts.bin",
        "tokenizer/tokenizer_config.json",
    ):
        whole = (file := Path(messages["path"], name)).read_bytes()
        file.write_bytes(whole[:9] + bytes([whole[9] ^ 1]) + whole[10:])
        with pytest.raises(api.InputError, match=f"is damaged: {name} does not have the hash"):
            train()
        file.write_bytes(whole)
    assert api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"] == []


def test_a_dry_run_reads_no_row_of_the_text(train, monkeypatch, capsys):
    monkeypatch.setattr(Split, "stored", failing(AssertionError()))
    foreseen = train({"variant": "decoder", "sampling": "cyclic-poisson", "bands": 2}, dry_run=True)
    TrainCommand.show(foreseen)
    shown = capsys.readouterr().out
    assert f"{foreseen['noise_multiplier']:g}, correlated over 2 steps" in shown
    assert f"ε = {foreseen['ledger']['total']['epsilon']}" in shown


def test_a_run_that_diverged_gets_its_statement_and_no_alias(train, data, messages, tmp_path):
    good = train(register="kept")
    # One is told by its public loss alone, one by its weights' size, and one by weights that are not finite.
    for rate, public, step in ((1.5, data, 30), (100, None, 30), (1e38, None, 10)):
        for again in (True, False):
            with pytest.raises(api.RunError, match=f"had diverged at step {step}") as failure:
                train({"learning_rate": rate}, eval_data=public, register="kept", again=again)
        statement = Path(re.search(r"statement is (\S+)\. ", str(failure.value))[1])
        assert api.account(statement=statement)["epsilon"] == good["epsilon"]
        assert "This run diverged" in statement.with_name("README.md").read_text()
    assert len(api.ledger(messages["path"], workspace=tmp_path / "workspace")["runs"]) == 4
    client = connect(Workspace(tmp_path))
    assert (
        client.get_run(client.get_model_version_by_alias("kept", "current").run_id).info.run_name
        == good["run"]
    )


def test_public_and_sensitive_data_cannot_change_places(train, train_spec, data, messages):
    with pytest.raises(api.InputError, match="public text only"):
        train(eval_data=messages["path"])
    with pytest.raises(api.InputError, match="prepared as public"):
        api.train(train_spec, data)


def test_a_budget_follows_its_dataset_to_any_workspace(train, messages, messages_csv, data, tmp_path):
    api.ledger(messages["path"], epsilon=1, delta=1e-5, workspace=tmp_path / "first")
    api.prepare(
        messages_csv, messages["path"], public=False, user_column="author", tokenizer=data, seq_len=10
    )
    with pytest.raises(api.InputError, match="lifetime budget"):
        train()
    assert "charged there" in train({"epsilon": 0.5})["warnings"][0]
    assert (tmp_path / "first/ledger").stat().st_mode & 0o077 == 0

    (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(api.InputError, match="is gone"):
        train()
    assert len(api.ledger(messages["path"], workspace=tmp_path / "moved")["runs"]) == 1


def test_the_sensitive_text_cannot_pose_as_its_own_public_text(train, messages_csv, data, tmp_path):
    own = api.prepare(messages_csv, tmp_path / "own", public=True, vocab_size=200)["path"]
    for tokenizer in (own, f"{own}/tokenizer"):
        with pytest.raises(api.InputError, match="learned from"):
            api.prepare(
                messages_csv, tmp_path / "out", public=False, user_column="author", tokenizer=tokenizer
            )
    copy = api.prepare(messages_csv, tmp_path / "copy", public=True, tokenizer=data, seq_len=12)["path"]
    part = api.prepare(messages_csv, tmp_path / "part", public=True, tokenizer=data, max_tokens=3000)
    for posing in (copy, part):
        with pytest.raises(api.InputError, match="shares text with the data to train on"):
            train(eval_data=posing)


def test_overlapping_text_trains_only_as_other_people(train, messages, messages_csv, data, tmp_path):
    (tmp_path / "old.csv").write_bytes(messages_csv.read_bytes() + b"user-1;one more row\r\n")
    old = api.prepare(
        tmp_path / "old.csv", tmp_path / "old", public=False, user_column="author", tokenizer=data
    )
    api.ledger(old, epsilon=1, delta=1e-5, workspace=tmp_path / "workspace")
    with pytest.raises(api.InputError, match=r"with 'old', .* --join old`.* `other_people=True`"):
        train({"steps": 2})
    assert not list(tmp_path.glob("workspace/private/*"))
    result = train({"steps": 2}, other_people=True)
    statement, text = (Path(result[key]).read_text() for key in ("statement", "statement_text"))
    assert json.loads(statement)["other_people"] is True
    assert "The operator declared" in text
    assert not re.search(r"\bold\b|shares|overlap", statement + text)
    assert not api.account(statement=result["statement"])["warnings"]


def test_the_same_lines_as_paragraphs_are_another_unit(messages_csv, data, tmp_path):
    def prepared(record):
        options = {"format": "text", "tokenizer": data, "record": record, "one_record_each": True}
        return api.prepare(messages_csv, tmp_path / record, public=False, **options)["path"]

    api.ledger(prepared("line"), epsilon=1, delta=1e-9, workspace=tmp_path)
    with pytest.raises(api.InputError, match="unit 'record:paragraph'"):
        api.ledger(prepared("paragraph"), workspace=tmp_path)


def test_a_sweep_on_sensitive_data_marks_every_later_statement(train, spec, messages, tmp_path):
    overrides = {"data": messages["path"], "steps": 5, "noise_batch_ratios": 0}
    swept = api.sweep(spec, overrides, allow_sensitive=True, workspace=tmp_path / "workspace")
    assert "without privacy" in swept["warnings"][-1]
    assert "without privacy" in api.status(workspace=tmp_path / "workspace")["sweeps"][0]["note"]
    result = train()
    assert "sweep" in " ".join(result["warnings"])
    assert json.loads(Path(result["statement"]).read_text())["ledger"]["total"]["epsilon"] is None


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="two workers need two cores")
@pytest.mark.long
def test_a_run_killed_outright_is_finished_by_two_workers(train, train_spec, messages, data, tmp_path):
    home = tmp_path / "workspace"
    arguments = ["train", train_spec, "--data", messages["path"], "--eval-data", data, "--workspace", home]
    arguments += ["--set=steps=400", "--set=log_every=20"]
    with subprocess.Popen([sys.executable, "-m", "dp_sweeps", *arguments]) as first:
        try:
            while len(list(home.glob("private/*/checkpoints/0*"))) < 2:
                assert first.poll() is None
                time.sleep(0.01)
        finally:
            first.send_signal(signal.SIGKILL)
    (before,) = api.ledger(messages["path"], workspace=home)["runs"]
    assert 40 <= before["recorded"] < 400

    result = cli_json(*arguments, "--workers", 2)
    (after,) = api.ledger(messages["path"], workspace=home)["runs"]
    assert (after["run"], after["recorded"]) == (before["run"], 400)
    assert result["updates"] in (380, 400)
    assert api.account(statement=result["statement"])["epsilon"] <= 4


def test_text_of_version_1_that_is_prepared_again_is_not_paid_for_again(train, messages, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            TrainSpec, "recipe", lambda spec, *sizes, real=TrainSpec.recipe: real(spec, *sizes[:2], False)
        )
        first = train({"variant": "decoder", "steps": 2})
    assert not Path(first["model"], "framing.json").exists()
    assert train({"variant": "decoder", "steps": 2})["run"] == first["run"]
