"""Checkpoints that Hugging Face and PEFT treat specially: quantized ones, experts, and a vision tower."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration
from transformers.quantizers import quantizer_finegrained_fp8

from dp_sweeps.learners.transformer import TransformerLearner
from dp_sweeps.models import pretrained
from dp_sweeps.models.adapters import merged
from dp_sweeps.training.engines import model_of
from tests import tiny
from tests.fine_tuning import starts


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm"]}),
        ("mixtral", {}),
    ],
)
def test_a_merge_leaves_the_starting_weights_of_later_work_alone(tmp_path, kind, lora):
    shape = starts.shape_of(starts.saved(kind, tmp_path), lora={"rank": 2, **lora})
    before = {name: weight.clone() for name, weight in pretrained.reload(shape).state_dict().items()}
    model = model_of(shape).initialise(0)
    model.values += 0.1
    tuned = merged(model.hugging_face(tiny.SPECIAL)).state_dict()
    assert any(not torch.equal(tuned[name], weight) for name, weight in before.items())
    torch.testing.assert_close(pretrained.reload(shape).state_dict(), before, rtol=0, atol=0)


def test_an_fp8_checkpoint_is_the_same_float32_model_beside_an_h100(tmp_path, monkeypatch):
    starts.saved("llama", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 8 for size in weights[name].shape], 0.5)
        weights[name] = (2 * weights[name]).to(torch.float8_e4m3fn)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shape = starts.shape_of(str(tmp_path), lora={"rank": 2})

    h100 = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda: (9, 0))
    monkeypatch.setattr(quantizer_finegrained_fp8, "torch", SimpleNamespace(**vars(torch) | {"cuda": h100}))
    monkeypatch.setattr(pretrained, "_last_read", {})  # as on a worker, which reads them itself
    model = pretrained.reload(shape)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(model.get_parameter(name), weights[name].float() / 2)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert not hasattr(model.config, "quantization_config")


def gemma_with_vision(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 23, "num_key_value_heads": 1, "head_dim": 8}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("targets", "layers"), [("all-linear", 7), (["q_proj", "v_proj"], 2)])
def test_an_adapter_is_only_on_layers_that_text_reaches(tmp_path, targets, layers):
    shape = starts.shape_of(gemma_with_vision(tmp_path), lora={"rank": 2, "target_modules": targets})
    model = model_of(shape)
    assert all(".language_model." in name for name in model.trained)
    assert len(model.trained) == 2 * 2 * layers  # two matrices for each, in two blocks
    assert len(model.values) == shape.trained_params


def test_a_run_that_began_with_adapters_on_a_tower_keeps_them(tmp_path, monkeypatch):
    def learner():
        return TransformerLearner(**dict(tiny.job(starts.shape_of(folder, lora=2)).recipe))

    folder = gemma_with_vision(tmp_path)
    today = learner()
    monkeypatch.setattr(pretrained, "_towers", lambda model: ())
    earlier = learner()
    resumed = today.as_in(earlier, SimpleNamespace(ends=True))
    assert resumed == earlier
    assert len(model_of(resumed.shape).values) == resumed.shape.trained_params > today.shape.trained_params
