"""What is published is the model that was paid for, can be checked, and says nothing of this machine."""

import copy
import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dp_sweeps import api
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.client import connect
from tests.privacy.test_ledger_command import invoke
from tests.private.people import here, prepared, runs, train  # noqa: F401

pytestmark = pytest.mark.usefixtures("here")

WORDS = ["red", "blue", "green", "name", "city", "year"]
END_OF_TURN = "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TUNING = {"epsilon": 8, "delta": 1e-4, "batch_size": 32, "steps": 4, "learning_rate": 3e-2}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """A random Llama with tied embeddings, whose end token is not its template's end of turn."""
    folder = tmp_path_factory.mktemp("bases") / "tied"
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    learner = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", END_OF_TURN],
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(["yes", *WORDS]), "user", "assistant", "what", "who"], learner)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    tokens = {"vocab_size": 384, "bos_token_id": None, "eos_token_id": 0, "tie_word_embeddings": True}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **tokens)).save_pretrained(folder)
    return folder


def chats(name, question, base, **options):
    draw = random.Random(name)
    with open(f"{name}.jsonl", "w") as file:
        for number in range(100):
            turns = {"user": f"{question} {number}", "assistant": f"yes {draw.choice(WORDS)}"}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"u": number, "messages": messages}), file=file)
    columns = {"messages_column": "messages", "user_column": "u"}
    return api.prepare(f"{name}.jsonl", name, tokenizer=base, seq_len=32, **columns, **options)


def tune(base, lora=None, **options):
    spec = TUNING | {"model": {"pretrained": str(base)} | ({"lora": {"rank": 8, **lora}} if lora else {})}
    Path("tune.yaml").write_text(yaml.safe_dump(spec | {"execution": {"device": "cpu"}}))
    return api.train("tune.yaml", chats("chats", "what", base, public=False), **options)


@pytest.mark.parametrize("merge", [True, False])
def test_an_adapter_on_a_tied_head_scores_what_training_scored(tied, merge):
    public = chats("public", "who", tied, public=True)
    result = tune(tied, {"target_modules": ["q_proj", "v_proj", "lm_head"]}, eval_data=public, merge=merge)
    assert api.evaluate(result, public, device="cpu")["loss"] == pytest.approx(result["eval_loss"], rel=1e-4)


def test_misspelt_modules_are_named_and_nothing_is_spent(tied):
    with pytest.raises(api.InputError, match=r"'v_prj'.*'lmhead'"):
        tune(tied, {"target_modules": ["q_proj", "v_prj"], "modules_to_save": ["lmhead"]})
    assert runs("chats") == {}


def test_the_cards_code_stops_at_the_end_of_turn(tied, capsys):
    tune(tied, {"modules_to_save": ["embed_tokens", "lm_head"]}, out="adapter")
    Path("tied").symlink_to(tied)
    (code,) = re.findall(r"```python\n(.*?)```", Path("adapter/README.md").read_text(), re.S)
    loading, chatting = code.split("\n\nmessages")
    exec(loading, names := {"folder": "adapter"})
    ending = 1000 * (torch.arange(384) == names["tokenizer"].convert_tokens_to_ids(END_OF_TURN))
    names["model"].get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + ending)
    exec("messages" + chatting, names)
    assert capsys.readouterr().out.endswith(f"assistant\n{END_OF_TURN}\n")


def test_a_base_with_a_temperature_and_no_sampling_is_exported(tied):
    base = shutil.copytree(tied, Path("base").absolute())
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 0}))
    result = tune(base)
    assert transformers.AutoModelForCausalLM.from_pretrained(result["model"]).can_generate()
    assert api.account(statement=result["model"])["updates"] == 4


def test_an_adapter_and_its_registered_model_hold_no_path_and_no_time(tied, tmp_path):
    import mlflow

    base = shutil.copytree(tied, tmp_path / "secret-project" / "tied")
    result = tune(base, {"target_modules": ["q_proj"]}, register="no-paths")
    client = connect(Workspace(tmp_path))
    logged = client.get_model_version_by_alias("no-paths", "current").run_id
    Path("downloaded").mkdir()
    registered = Path(client.download_artifacts(logged, "model", "downloaded"))
    paths = ("secret-project", str(tmp_path.parent), str(Path(api.__file__).parents[1]))
    for file in filter(Path.is_file, [*Path(result["model"]).rglob("*"), *registered.rglob("*")]):
        assert not [path for path in paths if path.encode() in file.read_bytes()], file
    assert set(re.findall(r"\d\d:\d\d:[\d.]+", (registered / "MLmodel").read_text())) <= {"00:00:00.000000"}
    shutil.rmtree(base)
    assert len(mlflow.pyfunc.load_model(str(registered)).predict(["what 1"])) == 1


def saves_other_weights(patch):
    def save(model, *arguments, real=transformers.PreTrainedModel.save_pretrained, **options):
        model = copy.deepcopy(model)
        for parameter in model.parameters():
            parameter.data = parameter.data + torch.randn_like(parameter)
        real(model, *arguments, **options)

    patch.setattr(transformers.PreTrainedModel, "save_pretrained", save)


def test_an_export_that_differs_in_the_rehearsal_spends_nothing(monkeypatch):
    saves_other_weights(monkeypatch)
    with pytest.raises(api.InputError, match="not the model that was trained"):
        train(prepared("people"))
    assert runs("people") == {}


def test_a_real_export_that_differs_keeps_the_checkpoints_and_publishes_nothing(tmp_path, monkeypatch):
    prepared("mismatched")
    with monkeypatch.context() as patch, pytest.raises(api.RunError, match="not the model that was trained"):
        train("mismatched", out="model", progress=lambda _: saves_other_weights(patch))  # after the rehearsal
    (run,) = runs("mismatched")
    assert list(Path("workspace/private", run).rglob("*4.safetensors"))
    assert [name for name in os.listdir("model") if not name.startswith(".")] == []
    assert not connect(Workspace(tmp_path)).search_registered_models("name = 'mismatched'")

    result = train("mismatched", out="model")
    assert (result["run"], result["updates"], runs("mismatched")) == (run, 4, {run: 4})
    assert result["model_uri"] == "models:/mismatched@current"
    assert not list(Path("workspace/private").rglob("*.safetensors"))


def test_a_folder_fails_for_other_weights_or_an_edited_text_and_its_json_alone_verifies():
    result = train(prepared("people"), out="model")
    text = Path(result["statement_text"]).read_text()
    changes = {
        "swapped": lambda folder: (folder / "model.safetensors").write_text("other weights"),
        "absent": lambda folder: (folder / "model.safetensors").unlink(),
        "renamed": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
        "extra": lambda folder: (folder / "adapter_model.safetensors").write_text("other weights"),
        "edited": lambda folder: (folder / "privacy-statement.md").write_text(
            text.replace(f"ε = {result['epsilon']:g}", "ε = 0.5", 1)
        ),
    }
    assert invoke("account", "--statement", "model").exit_code == 0
    for name, change in changes.items():
        change(shutil.copytree("model", Path(name)))
        assert invoke("account", "--statement", name).exit_code == 1, name
        if name != "absent":
            assert invoke("account", "--statement", f"{name}/privacy-statement.json").exit_code == 1, name
    Path("alone").mkdir()
    assert invoke("account", "--statement", shutil.copy(result["statement"], "alone")).exit_code == 0
