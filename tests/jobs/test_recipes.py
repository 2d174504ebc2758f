"""The recipes in the README and the docs, run as they are written.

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
from transformers import AutoModelForCausalLM, pipeline
from typer.testing import CliRunner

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
    others = pd.read_json(write_records(tmp_path / "others.jsonl", 12, unlike=records), lines=True)
    for name, rows in (("questions.csv", table), ("public-questions.csv", others)):
        rows.assign(topic=rows["label"].map(TOPICS)).filter(["user_id", "text", "topic"]).to_csv(
            name, index=False
        )

    def follow(page, heading, kind):
        section = (ROOT / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
        (hub_name,) = set(re.findall(r"pretrained: ([\w./-]+)", section))
        shutil.copytree(weights(kind), hub_name)
        ((name, spec),) = re.findall(r"(?:```yaml\n# |cat > )(\S+).*?\n(.*?)\n(?:```|END)\n", section, re.S)
        Path(name).write_text(re.sub(r"(?m)^steps: \d+", "steps: 2", spec))
        return section, run_commands(section)

    return follow


def test_the_tutorial(data, mlflow_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text()
    vocab_size = Dataset.open(data).manifest.vocab_size
    base = saved("gpt2", Path("distilbert/distilgpt2"), vocab_size, data, max_position_embeddings=256)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    printed = run_commands(page.replace("--flops 5e12", "--flops 1e8"))
    shown = re.findall(r"(?m)^  (\w.{17}) \S", "".join(re.findall(r"```text\n(.*?)```", page, re.S)))
    assert len(shown) > 5
    assert [label for label in shown if label not in printed] == []
    assert len(Path("samples.jsonl").read_text().splitlines()) == 5
    assert rank_of("model", base) == 8


def test_the_chat_recipe(follow, weights):
    _, printed = follow("README.md", "From a chat file to a private adapter", "llama")
    assert printed.count("No loss will be shown") == 1
    assert rank_of("adapter", weights("llama")) == 16
    assert "after 0 steps" not in Path("adapter", "README.md").read_text()


def test_the_classifier_recipe(follow):
    section, printed = follow("docs/reference/fine-tuning.md", "Classifiers", "bert")
    assert "accuracy" in printed.lower()
    (loading,) = re.findall(r"`(pipeline\(.*?)`", section)
    assert eval(loading, {"pipeline": pipeline})("my card lost")[0]["label"] in TOPICS.values()


def test_the_synthetic_text_recipe(follow):
    section, _ = follow("docs/reference/fine-tuning.md", "Synthetic text", "gpt2")
    made = [json.loads(line) for line in Path("synthetic.jsonl").read_text().splitlines()]
    assert f"--count {len(made)} " in section
    assert {record["label"] for record in made} == set(TOPICS.values())
    assert Path("synthetic.privacy-statement.json").is_file()

    for prompt in ("Hello", "Where is my card? " * 20):
        command = ["generate", "generator", "--count", "1", "--out", "more.jsonl", "--prompts", prompt]
        assert "--prompts takes a file" in CliRunner().invoke(app, command).output
