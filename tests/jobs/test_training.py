"""Chats and classifiers, from `prepare` to an export that stock libraries load."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.store.files import sha256_of
from tests.data_prep.samples import next_token_rows
from tests.jobs.conftest import TOPICS

CHATS, LABELS = {"messages_column": "messages"}, {"label_column": "label", "labels": list(TOPICS)}


def run_the_cards_code(folder):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.S)
    exec(code, {"folder": folder})


@pytest.mark.parametrize("merge", [False, True], ids=["adapter", "merged"])
def test_a_chat_model_learns_to_answer_and_stop_and_its_export_has_the_reported_loss(
    job, weights, merge, tmp_path, monkeypatch
):
    lora = {"rank": 4, "dropout": 0.1, "modules_to_save": ["norm"]}
    result = job("llama", CHATS, {"lora": lora}, merge, sequences_per_step=2)
    folder = result["model"]
    model = AutoModelForCausalLM.from_pretrained(folder if merge else weights("llama"))
    model = model if merge else PeftModel.from_pretrained(model, folder)
    (saved,) = Path(folder).glob("*.safetensors")
    assert json.loads(Path(result["statement"]).read_text())["weights_sha256"] == sha256_of(saved)
    assert not any(weights("llama").encode() in file.read_bytes() for file in Path(folder).iterdir())
    assert merge or all("lora" in name or "norm" in name for name in load_file(saved))

    held_out = Dataset.open(tmp_path / "public").eval
    ids, labels = torch.from_numpy(next_token_rows(held_out, range(len(held_out)), 18)).long().unbind(1)
    loss = torch.nn.functional.cross_entropy(model(input_ids=ids).logits.mT, labels)
    assert loss.item() == pytest.approx(result["eval_loss"], rel=1e-4)

    tokenizer, question = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "my card"}]
    given = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**given, max_new_tokens=8, do_sample=False)[0, given["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == "sorry is <end>"
    monkeypatch.chdir(Path(weights("llama")).parent)  # The card names only the base's folder.
    run_the_cards_code(folder)


def test_a_decoders_saved_tokenizer_starts_a_prompt_as_training_did(job, weights, tmp_path):
    folder = job("llama", {}, {}, steps=1)["model"]
    trained_on = next_token_rows(Dataset.open(tmp_path / "public").train, [0], 18)[0, 0, :2].tolist()
    assert AutoTokenizer.from_pretrained(weights("llama")).encode("my") == trained_on[1:]
    assert AutoTokenizer.from_pretrained(folder).encode("my") == trained_on
    served = pipeline("text-generation", folder)("my", max_new_tokens=1, return_tensors=True)
    assert served[0]["generated_token_ids"][:2] == trained_on
    assert api.evaluate(folder, tmp_path / "public", workspace=tmp_path / "ws")["loss"]
    run_the_cards_code(folder)


@pytest.mark.parametrize(("kind", "model"), [("bert", {"lora": 2}), ("gpt2", {"freeze": "embeddings"})])
def test_a_classifier_learns_and_a_pipeline_loads_it(job, kind, model):
    import mlflow

    result = job(kind, LABELS, model)
    texts = ["my card lost", "my fee", "my thanks thanks"]
    assert [each["label"] for each in pipeline("text-classification", result["model"])(texts)] == list(TOPICS)
    assert mlflow.pyfunc.load_model(result["model_uri"]).predict(texts) == list(TOPICS)
    assert result["eval_loss"] < 0.5
    run_the_cards_code(result["model"])


@pytest.mark.parametrize(
    ("columns", "model", "settings", "cause"),
    [
        (CHATS, {"lora": {"rank": 2, "target_modules": ["q_porj"]}}, {}, "Cannot add the adapter"),
        (CHATS, {"lora": 2, "freeze": "head"}, {}, "leave out `freeze`"),
        (CHATS, {}, {"seq_len": 12}, "Only plain text"),
        (LABELS, {"freeze": "head"}, {}, "Cannot freeze the head"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_any_budget_is_spent(
    job, tmp_path, columns, model, settings, cause
):
    with pytest.raises(api.InputError, match=cause):
        job("llama", columns, model, **settings)
    assert not (tmp_path / "ws" / "private").exists()


def test_two_spellings_of_an_adapter_are_one_run(job):
    first = job("llama", CHATS, {"lora": {"rank": 2, "target_modules": ["v_proj", "q_proj"]}}, steps=1)
    lora = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]}
    again = job("llama", CHATS, {"lora": lora}, merge=True, steps=1)
    assert again["run"] == first["run"] == api.account(statement=first["model"])["run"]
    assert "merge_and_unload" in " ".join(again["warnings"])
