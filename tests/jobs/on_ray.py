"""Each job from a sweep on Ray to a private run of two workers.

Every worker imports transformers, so the quick tests leave this file out. `scripts/test-pretrained` runs it.
"""

import json
import os
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForSequenceClassification, pipeline

from dp_sweeps import api, cluster
from dp_sweeps.data.dataset import Dataset
from tests.data_prep.samples import class_rows, next_token_rows
from tests.jobs.conftest import write_records
from tests.jobs.test_head import ASKED
from tests.jobs.test_training import CHATS, LABELS

pytestmark = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="two workers need two cores")


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with cluster.connected():
        yield


@pytest.mark.parametrize(
    ("kind", "columns", "auto"),
    [("bert", LABELS, AutoModelForSequenceClassification), ("llama", CHATS, AutoPeftModelForCausalLM)],
    ids=["classifier", "chat"],
)
def test_sweep_fit_plan_and_train(weights, records, mlflow_uri, tmp_path, monkeypatch, kind, columns, auto):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    home, options = tmp_path / "ws", {"tokenizer": weights(kind), "seq_len": 18, "user_column": "person"}
    few = write_records(tmp_path / "few.jsonl", 160, unlike=records)
    public = api.prepare(few, tmp_path / "public", public=True, **options, **columns)
    spec = {
        "data": public["path"],
        "model": {"pretrained": weights(kind), "lora": 4},
        "sequences_per_step": 2,
        "noise_batch_ratios": [0, 2**-6, 2**-4],
        "learning_rates": [0.03],
        "batch_size": 32,
        "steps": 24,
        "log_every": 4,
        "execution": {"device": "cpu"},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(spec))
    assert api.sweep(tmp_path / "job.yaml", workspace=home)["finished"] == 3
    law = api.fit("job", tmp_path / "law.json", workspace=home)
    plan = api.plan(law, epsilon=8, delta=1e-4, individuals=300, flops=1e9, out=tmp_path / "plan.json")

    data = api.prepare(records, tmp_path / "sensitive", public=False, **options, **columns)
    result = api.train(plan, data, workers=2, workspace=home)
    assert result["predicted_loss"] == pytest.approx(plan["loss"])
    assert api.account(statement=result["statement"])["epsilon"] <= 8

    monkeypatch.chdir(Path(weights(kind)).parent)  # An adapter names only the folder of its base.
    model, held_out = auto.from_pretrained(result["model"]), Dataset.open(public["path"]).eval
    rows = partial(class_rows if columns is LABELS else next_token_rows, held_out)
    ids, labels = torch.from_numpy(rows(range(len(held_out)), 18)).long().unbind(1)
    logits = model(input_ids=ids, attention_mask=ids != 0).logits
    given = (logits, labels.amax(1)) if columns is LABELS else (logits.mT, labels)
    assert torch.nn.functional.cross_entropy(*given).item() == pytest.approx(result["eval_loss"], rel=1e-4)


def test_a_head_on_two_workers(weights, mlflow_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    file = write_records(tmp_path / "tickets.jsonl", 2000)
    result = api.auto(file, **ASKED, models=weights("bert"), workers=2, workspace=tmp_path / "ws", yes=True)
    assert api.account(statement=result["model"])["epsilon"] <= 8

    records = [json.loads(line) for line in file.read_text().splitlines()[:500]]
    answers = pipeline("text-classification", result["model"])([each["text"] for each in records])
    accuracy = fmean(answer["label"] == each["label"] for answer, each in zip(answers, records, strict=True))
    assert min(accuracy, result["score"]["low"]) > 0.85 > 0.55 > result["score"]["baseline"]
