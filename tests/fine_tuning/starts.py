"""Tiny Hugging Face models with random weights, and a reference that uses none of our model code."""

import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.spec.shape import WeightsRef
from dp_sweeps.training.weights import resolve_weights

_USUAL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 20}
_FEED = {"intermediate_size": 24}
# For each: its model type, whether it is causal, and its settings.
KINDS = {
    "bert": ("bert", False, _FEED),
    "untied-bert": ("bert", False, _FEED | {"tie_word_embeddings": False, "hidden_act": "gelu_new"}),
    "gpt2": ("gpt2", True, {}),
    "untied-gpt2": (
        "gpt2",
        True,
        {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "gelu"},
    ),
    "relu-bert": ("bert", False, _FEED | {"hidden_act": "relu"}),
    "scaled-gpt2": ("gpt2", True, {"scale_attn_by_inverse_layer_idx": True}),
    "distilbert": ("distilbert", False, {"hidden_dim": 24}),
    "roberta": ("roberta", False, _FEED),
    "llama": ("llama", True, _FEED | {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "gpt-neox": ("gpt_neox", True, _FEED),
    "mixtral": ("mixtral", True, _FEED | {"num_key_value_heads": 1, "num_local_experts": 3}),
    "mpnet": ("mpnet", False, _FEED),
}


def saved(kind, folder, vocab_size=23, tokenizer=None, **changes):
    """Its weights are off their starting values, so that no gain is 1 and no bias is 0."""
    model_type, causal, settings = KINDS[kind]
    tokens = {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = AutoConfig.for_model(model_type, **_USUAL | tokens | settings | changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = (AutoModelForCausalLM if causal else AutoModelForMaskedLM).from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if tokenizer:
        shutil.copytree(Path(tokenizer, "tokenizer"), folder, dirs_exist_ok=True)
    return str(folder)


def shape_of(address, seq_len=12, **start):
    return resolve_weights(WeightsRef(pretrained=address, **start), None, []).shape.at_length(seq_len)


def theirs(address, causal, dtype=torch.float64):
    auto = AutoModelForCausalLM if causal else AutoModelForMaskedLM
    model = auto.from_pretrained(address, dtype=dtype, experts_implementation="eager")
    for layer in model.modules():
        if isinstance(layer, torch.nn.Embedding):
            layer.padding_idx = None  # The padding token's row is trained like any other.
    return model


def each_gradient(model, batch, trained=lambda name: True):
    """For each example alone and without its padding, the gradient of each parameter by name."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if trained(name)}
    for ids, attend, where, labels in zip(*batch, strict=True):
        logits = model(input_ids=ids[attend][None]).logits[0]
        loss = F.cross_entropy(logits[where[labels != NO_LABEL]], labels[labels != NO_LABEL])
        yield torch.autograd.grad(loss, parameters, materialize_grads=True)


def norm(gradient):
    return torch.stack([part.norm() for part in gradient.values()]).norm()
