"""The example tasks of the development page, each added to a copy of the package as one file and one line."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

from tests.jobs.conftest import TOPICS, write_records

ROOT = Path(__file__).parents[2]
SCORES = {"Card": -1.5, "Payment": 0.25, "Praise": 2.0}
TAGS = {"my": "other"} | {word: topic for topic, words in TOPICS.items() for word in words}
PROGRAM = """
import json, random, sys, types
import yaml
from dp_sweeps import api, tasks

assert "scored" in tasks.TASKS and not {"torch", "transformers", "pyarrow"} & sys.modules.keys()
from dp_sweeps.private_run import worker

draws = random.Random(0)
worker.secrets = types.SimpleNamespace(token_bytes=draws.randbytes, randbits=draws.getrandbits)
results = {}
for name, (model, columns, labels) in json.loads(sys.argv[1]).items():
    options = {"tokenizer": model["pretrained"], "seq_len": 8, **columns, **labels}
    data = api.prepare("sensitive.csv", name, public=False, name="people", user_column="person", **options)
    public = api.prepare("public.csv", f"public-{name}", public=True, **options)
    spec = {"epsilon": 30, "delta": 1e-4, "batch_size": 60, "steps": 30, "log_every": 30}
    spec |= {"model": model, "learning_rate": 0.02, "execution": {"device": "cpu"}}
    with open("spec.yaml", "w") as file:
        yaml.safe_dump(spec, file)
    trained = api.train("spec.yaml", data, out=f"model-{name}", eval_data=public, again=True)
    on_file = api.evaluate(trained, "public.csv", public=True, **columns)
    results[name] = {"trained": trained, "on_file": on_file, "on_dataset": api.evaluate(trained, public)}
with open("results.json", "w") as file:
    json.dump(results, file)
"""


def as_table(path):
    table = pd.read_json(path, lines=True)
    tags = [" ".join(TAGS[word] for word in text.split()) for text in table["text"]]
    return table[["person", "text"]].assign(score=table["label"].map(SCORES), tags=tags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, weights, records):
    """Where both tasks were prepared, trained and evaluated."""
    folder = tmp_path_factory.mktemp("new-tasks")
    shutil.copytree(ROOT / "dp_sweeps", folder / "dp_sweeps")
    the_list = folder / "dp_sweeps/tasks/__init__.py"
    for name in ("scored", "tagged"):
        shutil.copy(ROOT / f"tests/jobs/example_tasks/{name}.py", folder / "dp_sweeps/tasks")
        if f'"{name}",' not in the_list.read_text():
            the_list.write_text(the_list.read_text().replace('"labelled",', f'"labelled",\n    "{name}",'))
    as_table(records).to_csv(folder / "sensitive.csv", index=False)
    as_table(write_records(folder / "few.jsonl", 24, unlike=records)).to_csv(
        folder / "public.csv", index=False
    )
    jobs = {
        "scored": ({"pretrained": weights("llama"), "lora": 4}, {"score_column": "score"}, {}),
        "tagged": ({"pretrained": weights("bert")}, {"tags_column": "tags"}, {"labels": ["other", *TOPICS]}),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DP_SWEEPS_WORKSPACE", str(folder / "workspace"))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        subprocess.run([sys.executable, "-c", PROGRAM, json.dumps(jobs)], cwd=folder, check=True)
    return folder


def outputs_of(auto, model_folder, texts):
    """Hugging Face's own outputs for each text."""
    model = auto.from_pretrained(model_folder)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    with torch.no_grad():
        return [model(torch.tensor([tokenizer.encode(text)])).logits[0] for text in texts]


def test_a_regression_learns_and_is_scored_as_hugging_face_runs_it(folder):
    results = json.loads((folder / "results.json").read_text())["scored"]
    table = pd.read_csv(folder / "public.csv")
    outputs = outputs_of(AutoModelForSequenceClassification, folder / "model-scored", table["text"])
    error = (table["score"] - [float(output) for output in outputs]).abs().mean()
    assert results["on_file"]["mean_absolute_error"] == pytest.approx(error, rel=1e-3)
    assert error < 0.5 * (table["score"] - table["score"].median()).abs().mean()
    assert results["on_dataset"]["objective"] == "text regressor"
    assert "A text regressor, fine-tuned from" in (folder / "model-scored/README.md").read_text()


def test_a_tagger_learns_and_is_scored_as_hugging_face_runs_it(folder):
    results = json.loads((folder / "results.json").read_text())["tagged"]
    table = pd.read_csv(folder / "public.csv")
    outputs = outputs_of(AutoModelForTokenClassification, folder / "model-tagged", table["text"])
    predicted = [["other", *TOPICS][number] for number in torch.cat(outputs).argmax(1)]
    right = pd.Series(" ".join(table["tags"]).split()) == predicted
    assert (results["on_file"]["examples"], results["on_file"]["accuracy"]) == (len(right), right.mean())
    assert min(results["on_file"]["accuracy"], results["on_dataset"]["accuracy"]) > 0.9
