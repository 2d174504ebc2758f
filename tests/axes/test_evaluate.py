"""`evaluate`, on small exported models with random weights."""

import csv
import json
import math
import random
import shutil

import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from dp_sweeps import api
from dp_sweeps.checks.evaluate import read_sample
from dp_sweeps.commands.evaluate import EvaluateCommand
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.inputs import find_files
from dp_sweeps.data.readers import Reading
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tasks import TASKS
from dp_sweeps.tracking.client import connect
from tests import tiny
from tests.command import cli_error
from tests.s3 import bucket, minio  # noqa: F401

WORDS = {"code": ["class", "function", "method", "object"], "prose": ["the", "and", "is", "of"]}


@pytest.fixture(scope="module")
def exported(data, tmp_path_factory):
    dataset, folders = Dataset.open(data), {}
    for variant in ("rotary", "decoder"):
        folders[variant] = tmp_path_factory.mktemp(variant)
        model = tiny.model(tiny.shape(variant, vocab_size=dataset.manifest.vocab_size))
        model.hugging_face(dataset.manifest.special).save_pretrained(folders[variant])
        shutil.copytree(dataset.tokenizer_path, folders[variant], dirs_exist_ok=True)
    return folders


@pytest.fixture(scope="module")
def table():
    """Sorted by label, as such files are. `coin` has nothing to do with the text."""
    draws = random.Random(0)
    rows = [(" ".join(draws.choices(WORDS[kind], k=14)), kind) for kind in ["code"] * 40 + ["prose"] * 60]
    return pd.DataFrame(rows, columns=["text", "label"]).assign(coin=draws.choices([True, False], k=100))


@pytest.fixture(autouse=True)
def _own_workspace(tmp_path_factory, monkeypatch):
    """A figure of sensitive text is entered in the workspace's ledger."""
    monkeypatch.setenv("DP_SWEEPS_WORKSPACE", str(tmp_path_factory.mktemp("workspace")))


@pytest.fixture
def file(table, tmp_path):
    table.to_csv(tmp_path / "labelled.csv", index=False)
    return tmp_path / "labelled.csv"


def test_a_decoders_loss_is_hugging_faces_own(exported, tmp_path):
    lines = ["the class", "a function is an object", "if"]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    model = AutoModelForCausalLM.from_pretrained(exported["decoder"])
    tokenizer, total, count = AutoTokenizer.from_pretrained(exported["decoder"]), 0, 0
    for line in lines:
        ids = torch.tensor([[model.config.bos_token_id, *tokenizer.encode(line, add_special_tokens=False)]])
        total += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    result = api.evaluate(exported["decoder"], tmp_path / "lines.txt", allow_sensitive=True)
    assert (result["objective"], result["tokens"], result["accuracy"]) == ("causal", count, None)
    assert result["loss"] == pytest.approx(total / count, rel=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(total / count), rel=1e-4)
    assert result["bits_per_byte"] == pytest.approx(total / math.log(2) / len("".join(lines)), rel=1e-4)


@pytest.mark.parametrize("variant", ["rotary", "decoder"])
def test_a_probe_finds_what_is_in_the_text_and_nothing_else(exported, file, variant):
    found = api.evaluate(exported[variant], file, allow_sensitive=True)
    assert (found["examples"], found["classes"], found["majority_accuracy"]) == (100, 2, 0.6)
    assert found["accuracy_low"] > 0.9
    chance = api.evaluate(exported[variant], file, allow_sensitive=True, label_column="coin", seq_len=6)
    assert chance["accuracy_low"] < 0.55
    assert chance["tokens"] == found["tokens"]


def test_public_results_are_logged(exported, file, tmp_path, mlflow_uri, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    result = api.evaluate(exported["rotary"], file, public=True, workspace=tmp_path)
    logged = connect(Workspace(tmp_path)).get_run(result["mlflow_run"]).data
    for key in ("loss", "accuracy", "majority_accuracy", "untrained_accuracy"):
        assert logged.metrics[key] == result[key]
    assert (logged.params["model"], result["warnings"]) == (str(exported["rotary"]), [])
    EvaluateCommand.show(result)
    assert "60.0% for the commonest class" in capsys.readouterr().out


def test_sensitive_results_are_only_returned(exported, file, data, messages, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    home = tmp_path / "workspace"
    for source, public in ((file, False), (file, None), (messages["path"], None), (data, False)):
        result = api.evaluate(
            exported["rotary"], source, public=public, allow_sensitive=True, max_examples=50, workspace=home
        )
        assert (result["public"], result["mlflow_run"]) == (False, None)
        assert "no privacy guarantee" in result["warnings"][0]
    assert not (tmp_path / "mlflow.db").exists()
    assert [path.name for path in home.iterdir()] == ["ledger"]
    with pytest.raises(api.InputError, match="prepared as sensitive"):
        api.evaluate(exported["rotary"], messages["path"], public=True)
    assert "--public" in cli_error("evaluate", exported["rotary"], "--data", file)


def test_an_exact_figure_needs_a_flag_and_ends_the_guarantee(exported, messages, messages_csv):
    for source in (messages, messages_csv):
        with pytest.raises(api.InputError, match="allow_sensitive"):
            api.evaluate(exported["rotary"], source, public=False)
    with pytest.raises(api.InputError, match="allow_sensitive"):
        api.evaluate(exported["rotary"], messages)
    with pytest.raises(api.InputError, match="no model"):
        api.evaluate(messages_csv.parent / "absent", messages, allow_sensitive=True)
    assert api.ledger(messages)["sweeps"] == []

    api.evaluate(exported["rotary"], messages, allow_sensitive=True, max_examples=8)
    ledger = api.ledger(messages, delta=1e-5)
    assert (ledger["sweeps"], ledger["total"]["epsilon"]) == (["evaluate"], None)


@pytest.fixture(params=["whole", "part"])
def training_file(request, messages_csv, tmp_path):
    """The file that `messages` was prepared from, or a tenth of its rows."""
    rows = pd.read_csv(messages_csv, sep=";", skiprows=2, keep_default_na=False)
    rows[:: 1 if request.param == "whole" else 10].to_csv(tmp_path / "copy.csv", index=False)
    return tmp_path / "copy.csv"


def test_a_figure_of_the_training_file_enters_its_ledger(exported, messages, training_file, train, tmp_path):
    train({"steps": 1})
    elsewhere = tmp_path / "elsewhere"
    api.evaluate(exported["rotary"], training_file, allow_sensitive=True, max_examples=8, workspace=elsewhere)
    ledger = api.ledger(messages)
    assert (ledger["sweeps"], ledger["total"]["epsilon"]) == (["evaluate"], None)


def test_no_exact_figure_is_given_under_a_lifetime_budget(exported, messages, training_file, tmp_path):
    before = api.ledger(messages, epsilon=4, delta=1e-5)
    for source in (messages, training_file):
        with pytest.raises(api.InputError, match="lifetime budget"):
            api.evaluate(exported["rotary"], source, allow_sensitive=True, workspace=tmp_path / "elsewhere")
    assert api.ledger(messages) == before


def test_sensitive_text_cannot_be_declared_public(exported, messages, training_file, data, tmp_path):
    copy = api.prepare(training_file, tmp_path / "copy", public=True, tokenizer=data, seq_len=12)
    for source in (training_file, copy):
        with pytest.raises(api.InputError, match="sensitive data 'messages'"):
            api.evaluate(exported["rotary"], source, public=True, workspace=tmp_path / "elsewhere")
    assert not (tmp_path / "elsewhere").exists()


def test_a_model_and_its_data_may_lie_on_s3(exported, file, bucket):  # noqa: F811
    for path in exported["decoder"].iterdir():
        (bucket / "model" / path.name).upload(path)
    (bucket / file.name).upload(file)
    here = api.evaluate(exported["decoder"], file, allow_sensitive=True)
    there = api.evaluate(str(bucket / "model"), str(bucket / file.name), allow_sensitive=True)
    assert there == here | {"model": str(bucket / "model"), "data": str(bucket / file.name)}


def test_every_format_and_spelling_gives_the_same_examples(table, file, tmp_path):
    def read(path, most=100):
        reading = Reading(False, {"text_column": None, "label_column": "coin"})
        sample = read_sample(find_files([path], None, []), reading, TASKS["labelled"], most)
        return [example for _, example in sample.chosen]

    table.to_parquet(tmp_path / "a.parquet")
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as saved:
        rows = [[f" {str(coin).upper()} ", text] for text, _, coin in table.to_numpy()]
        csv.writer(saved, delimiter=";").writerows([["Export"], [], ["Coin", "TEXT"], *rows, ["", ""]])
    assert (
        read(file) == read(tmp_path / "a.parquet") == read(tmp_path / "a.jsonl") == read(tmp_path / "a.csv")
    )
    assert 0 < sum(example.text in set(table["text"][:40]) for example in read(file, 20)) < 20


def test_a_number_is_one_label_however_it_is_written(tmp_path):
    (tmp_path / "a.csv").write_text(
        "text;label\na;1\nb;1.0\nc;1,00\nd;1.00E+00\ne;#N/A\nf;NaN\ng;1.10\nh;None"
    )
    reading = Reading(False, {"text_column": None, "label_column": "label"})
    sample = read_sample(find_files([tmp_path / "a.csv"], None, []), reading, TASKS["labelled"], 9)
    assert [example.target for _, example in sample.chosen] == ["1", "1", "1", "1", "", "", "1.10", "none"]


def test_rows_that_would_flatter_a_probe_are_left_out(exported, table, tmp_path):
    extra = pd.DataFrame({"text": ["if", "else"], "label": ["rare", None]})
    pd.concat([table, table[:7], extra]).to_csv(tmp_path / "untidy.csv", index=False)
    result = api.evaluate(exported["rotary"], tmp_path / "untidy.csv", allow_sensitive=True)
    assert (result["examples"], result["sequences"]) == (100, 109)
    assert [warning.rpartition(" ")[2] for warning in result["warnings"][1:]] == ["1.", "7.", "1."]


def test_a_model_without_its_head_gets_no_loss(exported, file, data, tmp_path):
    shutil.copytree(exported["rotary"], tmp_path / "body")
    AutoModel.from_pretrained(exported["rotary"]).save_pretrained(tmp_path / "body")
    result = api.evaluate(tmp_path / "body", file, allow_sensitive=True)
    assert (result["loss"], result["classes"]) == (None, 2)
    with pytest.raises(api.InputError, match="no language-model head"):
        api.evaluate(tmp_path / "body", data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "stars"}, "no column 'stars'. Name the right one with `label_column`"),
        ({"text_column": "body"}, "no column 'body'. Name the right one with `text_column`"),
        ({"label_column": "text"}, "Distinct labels: 100"),
        ({"seq_len": 13}, "at most 12 tokens"),
        ({"max_examples": "1M"}, "max_examples"),
    ],
)
def test_a_mistake_is_named_without_the_files_contents(exported, file, options, message):
    with pytest.raises(api.InputError, match=message) as refusal:
        api.evaluate(exported["rotary"], file, allow_sensitive=True, **options)
    assert "prose" not in str(refusal.value)


def test_what_is_not_a_model_for_this_data_is_refused(exported, data, text, tmp_path):
    other = api.prepare(text, tmp_path / "other", public=True, vocab_size=150, max_tokens=2000)["path"]
    with pytest.raises(api.InputError, match="not the model's"):
        api.evaluate(exported["rotary"], other)
    with pytest.raises(api.InputError, match="There is no model at"):
        api.evaluate(tmp_path / "absent", data)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    with pytest.raises(api.InputError, match="it is an encoder-decoder"):
        api.evaluate(tmp_path, data)
