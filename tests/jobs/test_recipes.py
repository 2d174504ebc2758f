"""The recipes in the docs, run as they are written.

Two things differ. A folder that bears each hub name holds a tiny model, and each run is cut short.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.cli.main import app
from dp_sweeps.data.dataset import Dataset
from tests.fine_tuning.starts import saved
from tests.jobs.conftest import write_records
from tests.sweep.conftest import data, text  # noqa: F401

# ruff: noqa: F811

ROOT = Path(__file__).parents[2]
TOPICS = {"Card": "card", "Payment": "loan", "Praise": "transfer"}


def rank_of(adapter, base):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).active_peft_config.r


def section_of(page, heading):
    return (ROOT / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]


def run_python(text):
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], {})


def run_commands(text):
    printed = ""
    for command in re.findall(r"(?m)^dp-sweeps (.*)", text.replace("\\\n", "")):
        done = CliRunner().invoke(app, shlex.split(command, comments=True), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        printed += done.output
    return printed


@pytest.fixture
def follow(weights, records, mlflow_uri, tmp_path, monkeypatch):
    """Follow the section under a heading. Returns the section, and what its commands printed."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.chdir(tmp_path)
    table = pd.read_json(records, lines=True).rename(columns={"person": "user_id"})
    table[["user_id", "messages"]].to_json("chats.jsonl", orient="records", lines=True)
    questions = table.assign(topic=table["label"].map(TOPICS))
    questions[["user_id", "text", "topic"]].to_csv("questions.csv", index=False)

    def follow(page, heading, kind):
        section = section_of(page, heading)
        (hub_name,) = set(re.findall(r"pretrained: ([\w./-]+)", section))
        shutil.copytree(weights(kind), hub_name)
        ((name, spec),) = re.findall(r"```yaml\n# (\S+)\n(.*?)```", section, re.S)
        Path(name).write_text(re.sub(r"(?m)^steps: \d+", "steps: 2", spec))
        return section, run_commands(section)

    return follow


def test_the_trial_on_plain_text(data, mlflow_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.chdir(tmp_path)
    section = section_of("docs/chat-model.md", "Try it on plain text")
    vocab_size = Dataset.open(data).manifest.vocab_size
    base = saved("gpt2", Path("distilbert/distilgpt2"), vocab_size, data, max_position_embeddings=256)
    run_python(section)
    run_commands(section.replace("--flops 5e12", "--flops 1e8"))
    assert len(Path("samples.jsonl").read_text().splitlines()) == 5
    assert rank_of("model", base) == 8


def test_the_chat_recipe_and_serving_its_model(follow, weights, capsys):
    _, printed = follow("docs/chat-model.md", "Choose the settings yourself", "llama")
    assert printed.count("No loss will be shown") == 1
    assert rank_of("adapter", weights("llama")) == 16
    assert "after 0 steps" not in Path("adapter", "README.md").read_text()

    base = json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    shutil.copytree(weights("llama"), base, dirs_exist_ok=True)  # in place of the hub
    run_python(section_of("docs/serving.md", "A chat model"))
    assert "assistant" in capsys.readouterr().out


def test_the_classifier_recipe_and_serving_its_model(follow, capsys):
    follow("docs/reference/fine-tuning.md", "Classifiers", "bert")
    run_python(section_of("docs/serving.md", "Serve a model"))
    assert re.search(r"'label': '(\w+)'", capsys.readouterr().out)[1] in TOPICS.values()


def test_retraining_each_month(weights, mlflow_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.delenv("DP_SWEEPS_WORKSPACE", raising=False)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(weights("bert"), "sentence-transformers/all-MiniLM-L6-v2")
    Path("topics.txt").write_text("\n".join(TOPICS))
    for month, people in (("january", 400), ("february", 410), ("march", 420)):
        table = pd.read_json(write_records(tmp_path / "month.jsonl", people), lines=True)
        table = table.rename(columns={"person": "customer", "label": "topic"})
        table[["customer", "text", "topic"]].to_csv(f"{month}.csv", index=False)
    section = section_of("docs/retraining.md", "Retrain each month")
    section = section.replace("--again", "--again --yes").replace("--epsilon 8", "--epsilon 8 --yes")
    run_commands(section)
    run_commands(section.partition("Then train each month")[2].replace("february", "march"))
    ledger = api.ledger("workspace/auto/tickets/sensitive")
    assert [run["mechanism"]["individuals"] for run in ledger["runs"]] == [410, 420]
    assert [budget["epsilon"] for budget in ledger["budgets"]] == [8]


def test_the_synthetic_text_recipe(follow):
    section, _ = follow("docs/reference/fine-tuning.md", "Generating text", "gpt2")
    made = [json.loads(line) for line in Path("synthetic.jsonl").read_text().splitlines()]
    assert f"--count {len(made)} " in section
    assert {record["label"] for record in made} == set(TOPICS.values())
    assert Path("synthetic.privacy-statement.json").is_file()

    for prompt in ("Hello", "Where is my card? " * 20):
        command = ["generate", "generator", "--count", "1", "--out", "more.jsonl", "--prompts", prompt]
        assert "--prompts takes a file" in CliRunner().invoke(app, command).output
