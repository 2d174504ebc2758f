"""Text with any number of labels, from a file to a model and its figures."""

import json
import random
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from transformers import pipeline

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.tasks import task_of
from dp_sweeps.tasks.objectives import OwnTargets

LABELS = ["card", "fee", "thanks"]
COLUMNS = {"label_column": "tags", "multi_label": True}


@pytest.fixture(autouse=True)
def _here(tmp_path, mlflow_uri, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)


def written(name, count, filler):
    """A text's labels are the words in it."""
    draws = random.Random(name)
    tags = [draws.sample(LABELS, draws.randint(0, 2)) for _ in range(count)]
    rows = ({"who": n, "text": " ".join([filler, *each]), "tags": each} for n, each in enumerate(tags))
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def test_lists_and_bars_in_any_format_give_each_text_its_labels(weights):
    labels = [f"tag {number}" for number in range(100)]
    tags = [["tag 0", "tag 29", "tag 30", "tag 99"], [], ["tag 61"], ["tag 1"]]
    table = pd.DataFrame({"who": list("abcd"), "text": ["my", "my card", "my " * 20, ""], "tags": tags})
    table.to_json("lists.jsonl", orient="records", lines=True)
    table.to_parquet("lists.parquet")
    table.to_csv("lists.csv")
    table.assign(tags=[" | ".join(each).upper() for each in tags]).to_csv("bars.csv", sep=";")
    options = {"public": False, "user_column": "who", "tokenizer": weights("bert"), "seq_len": 6, **COLUMNS}
    files = ("lists.jsonl", "lists.parquet", "lists.csv", "bars.csv")
    assert len({api.prepare(file, "data", labels=labels, **options)["fingerprint"] for file in files}) == 1

    dataset = Dataset.open("data")
    task = task_of(dataset.manifest)
    rows = torch.from_numpy(task.rows(dataset.train, np.arange(4), 6))
    batch = OwnTargets(task.head, dataset.manifest.special, 100)(rows, torch.zeros(4))
    assert [[labels[n] for n in np.flatnonzero(row)] for row in batch.labels_BK[:3]] == tags[:3]
    assert (batch.labels_BK[3] == NO_LABEL).all()
    assert batch.attend_BS.sum(1).tolist() == [1, 2, 6, 1]
    with pytest.raises(api.InputError, match="line 2, has a label that is not among") as refusal:
        api.prepare("bars.csv", "data", labels=labels[:99], **options)
    assert "99" not in str(refusal.value)


def test_a_head_gives_every_label_of_a_text(weights):
    asked = {"user_column": "who", "labels": LABELS, "epsilon": 8, "seq_len": 8, "yes": True, **COLUMNS}
    result = api.auto(written("tagged.jsonl", 4000, "my"), models=weights("bert"), **asked)
    assert result["score"]["metric"] == "f1"
    assert result["score"]["low"] > 0.8 > 0.5 > result["score"]["baseline"]
    (answer,) = pipeline("text-classification", result["model"], top_k=None)(["my thanks card"])
    assert {each["label"] for each in answer if each["score"] > 0.5} == {"card", "thanks"}
    registered = mlflow.pyfunc.load_model(result["model_uri"])
    assert registered.predict(["my thanks card", "my"]) == ["card|thanks", ""]
    Path("one.csv").write_text("text,tags\nmy card thanks,card|fee\n")
    figures = api.evaluate(result["model"], "one.csv", public=True, **COLUMNS)
    assert (figures["f1"], figures["micro_f1"], figures["macro_f1"]) == pytest.approx((0.5, 0.5, 1 / 3))


def test_fine_tuning_has_the_weighted_cross_entropy_of_each_label(weights):
    options = {"tokenizer": weights("bert"), "seq_len": 8, "labels": LABELS, **COLUMNS}
    data = api.prepare(written("a.jsonl", 300, "my"), "data", public=False, user_column="who", **options)
    Path("b.csv").write_text("text,tags\nsorry is fee,fee|thanks\n")
    public = api.prepare("b.csv", "public", public=True, **options)
    spec = {"model": {"pretrained": weights("bert"), "lora": 2}, "epsilon": 8, "delta": 1e-4}
    Path("spec.yaml").write_text(json.dumps(spec | {"batch_size": 50, "steps": 4, "learning_rate": 0.05}))
    result = api.train("spec.yaml", data, eval_data=public)
    (answer,) = pipeline("text-classification", result["model"], top_k=None)(["sorry is fee"])
    chances = [1 - each["score"] if each["label"] == "card" else each["score"] ** 3 for each in answer]
    assert result["eval_loss"] == pytest.approx(-np.log(chances).sum(), rel=1e-3)
