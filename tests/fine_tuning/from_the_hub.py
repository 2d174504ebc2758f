"""Real pretrained models, by name. `scripts/test-pretrained` runs this file; the quick tests leave it out."""

import json
import pydoc_data.topics
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.tasks.objectives import objective_for
from dp_sweeps.training.engines import model_of
from tests import tiny
from tests.command import cli_error, cli_json
from tests.fine_tuning import starts
from tests.spec.test_files import HUB_SPECS

GPT2, BERT, DISTILBERT = (
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LENGTH = 16
SPEC = """\
data: {data}
model: {{pretrained: {names}, freeze: [embeddings, blocks.0-3]}}
noise_batch_ratios: [0, 2^-1]
learning_rates: 2^-14
batch_size: 4
steps: 6
log_every: 2
execution: {{device: cpu}}
"""


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "topics.txt"
    text.write_text("\n".join(pydoc_data.topics.topics.values())[:30_000], encoding="utf-8")
    options = {"public": True, "seq_len": LENGTH}
    return cache(
        lambda name: api.prepare(text, tmp_path_factory.mktemp("data") / "d", tokenizer=name, **options)[
            "path"
        ]
    )


@pytest.mark.parametrize("name", HUB_SPECS)
def test_a_shipped_spec_of_a_pretrained_model_has_a_dry_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "banking77":
        with pytest.raises(api.InputError, match="prepare labelled data first"):
            api.sweep(name, dry_run=True)
        Path("a.csv").write_text("text,label\n" + "".join(f"card {n},{'ab'[n % 2]}\n" for n in range(400)))
        options = {"label_column": "label", "labels": "a,b", "tokenizer": MINILM, "seq_len": LENGTH}
        api.prepare("a.csv", "data/public", public=True, **options)
    before = set(tmp_path.rglob("*"))
    result = api.sweep(name, dry_run=True)
    assert result["runs"] == sum(model["runs"] for model in result["models"]) > 0
    assert set(tmp_path.rglob("*")) == before


def test_gpt2s_tokenizer_gives_hugging_faces_ids(tmp_path):
    line = "Don't  split “naïve” <|endoftext|> 東京"
    (tmp_path / "one.jsonl").write_text(json.dumps({"text": line}))
    prepared = api.prepare(
        tmp_path / "one.jsonl",
        tmp_path / "data",
        public=False,
        one_record_each=True,
        tokenizer=GPT2,
        seq_len=32,
    )
    (row,) = Dataset.open(prepared["path"]).train.gather([0])
    wanted = AutoTokenizer.from_pretrained(GPT2)(line, split_special_tokens=True)["input_ids"]
    assert row[row != 50256].tolist() == wanted


@pytest.mark.parametrize("name", [GPT2, BERT, DISTILBERT])
def test_logits_and_norms_are_hugging_faces(public, name):
    shape, dataset = starts.shape_of(name, LENGTH), Dataset.open(public(name))
    assert shape.runs_their_code == (name == DISTILBERT)
    objective = objective_for(shape, dataset.manifest.special, 0.3, torch.device("cpu"))
    batch = objective(torch.from_numpy(dataset.train.gather(np.arange(3))), torch.arange(3))
    model, theirs = model_of(shape), starts.theirs(name, shape.causal)
    assert shape.params == theirs.num_parameters()
    wanted_norms = torch.stack([starts.norm(gradient) for gradient in starts.each_gradient(theirs, batch)])
    # Hugging Face's own float32 pass through DistilBERT is 1.5e-5 from its float64 one on some CPUs.
    if not shape.runs_their_code:
        ours = tiny.logits(model, batch).detach().double()
        logits = theirs(batch.ids_BS, attention_mask=batch.attend_BS).logits.detach()
        wanted = logits.gather(1, batch.where_BK[..., None].expand_as(ours))
        assert tiny.error(ours[batch.labels_BK >= 0], wanted[batch.labels_BK >= 0]) < 1e-5
        torch.testing.assert_close(tiny.clipped_sum(model, batch)[1], wanted_norms, rtol=1e-5, atol=0)
    for index in range(3):
        clipped, _ = tiny.clipped_sum(model, tiny.rows(batch, [index]))
        assert 1 - 1e-5 < clipped.norm() <= 1
    _, norms = tiny.clipped_sum(model, batch, dtype=torch.float64)
    torch.testing.assert_close(norms, wanted_norms, rtol=1e-9, atol=0)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-14m", "EleutherAI/pythia-31m"])
def test_pythias_gradient_in_float32_is_close_to_that_in_float64(public, name):
    shape, dataset = starts.shape_of(name, LENGTH), Dataset.open(public(name))
    objective = objective_for(shape, dataset.manifest.special, 0.3, torch.device("cpu"))
    batch = objective(torch.from_numpy(dataset.train.gather(np.arange(3))), torch.arange(3))
    rounded, exact = (
        tiny.clipped_sum(model_of(shape), batch, dtype=each)[0] for each in (None, torch.float64)
    )
    assert (rounded - exact).norm() < 0.02 * exact.norm()


def test_auto_with_no_model_designs_an_adapter_of_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    rows = (json.dumps({"who": f"person-{n}", "messages": chat}) for n in range(1000))
    Path("chats.jsonl").write_text("\n".join(rows))
    design = api.auto(
        "chats.jsonl", messages_column="messages", user_column="who", epsilon=8, hours=1, dry_run=True
    )
    assert design["model"].startswith("HuggingFaceTB/SmolLM2-135M-Instruct lora=")


def test_another_models_tokenizer_is_refused(public, tmp_path):
    (tmp_path / "tune.yaml").write_text(SPEC.format(data=public(BERT), names=GPT2))
    assert "not the tokenizer of" in " ".join(
        cli_error("sweep", "tune.yaml", "--dry-run", cwd=tmp_path).split()
    )


@pytest.mark.parametrize("names", [[GPT2], [BERT, DISTILBERT]], ids=["gpt2", "berts"])
def test_sweep_fit_plan_and_train(public, messages_csv, names, tmp_path):
    def run(*arguments):
        return cli_json(*arguments, cwd=tmp_path)

    (tmp_path / "tune.yaml").write_text(SPEC.format(data=public(names[0]), names=names))
    swept = run("sweep", "tune.yaml")
    assert all(cell["loss"] < np.log(30_000) - 3 for cell in swept["cells"])  # far from a blind guess
    assert sorted(run("fit", "tune", "--out", "law.json")["models"]) == sorted(names)
    budget = "--epsilon", 8, "--delta", 1e-5, "--individuals", 211, "--flops", 3e11
    plan = run("plan", "law.json", *budget, "--out", "plan.json")
    assert {other["model"] for other in plan["alternatives"]} <= set(names)

    options = {"public": False, "user_column": "author", "seq_len": LENGTH, "tokenizer": plan["model"]}
    api.prepare(messages_csv, tmp_path / "messages", **options)
    trained = run("train", "plan.json", "--data", "messages", "--set", "log_every=6")
    before, after = (
        starts.theirs(at, names == [GPT2], torch.float32) for at in (plan["model"], trained["model"])
    )
    moved = [name for name, p in after.named_parameters() if not p.equal(before.get_parameter(name))]
    assert any(".4." in name for name in moved)
    assert not any(part in name for name in moved for part in (".3.", "embeddings", "wte"))
    assert run("account", "--statement", trained["statement"])["epsilon"] <= 8
    assert json.loads(Path(trained["statement"]).read_text())["starting_weights"]["name"] == plan["model"]
