"""Trainers on the null GPU, where no value is real. Import it only under `scripts/null-gpu`."""

import ctypes
import gc
import os
from typing import NamedTuple
from unittest import mock

import torch
from torch._inductor import config
from transformers import LlamaConfig, LlamaForCausalLM

from dp_sweeps.models import pretrained
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec.run import Execution, Recipe, Schedule
from dp_sweeps.spec.shape import WeightsRef
from dp_sweeps.training import engines
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import scripted, throwaway_job
from dp_sweeps.training.trainer import Trainer, made_up_rows
from tests.tiny import SPECIAL

_driver = ctypes.CDLL(os.environ["LD_PRELOAD"])
_driver.null_count.restype = ctypes.c_long
torch.cuda._raw_device_count_nvml = lambda: 1
config.triton.autotune_pointwise = False  # Its timings would be made up.


class Counts(NamedTuple):
    launches: int  # outside graphs
    nodes: int  # of the last graph captured
    syncs: int
    violations: int  # of the rules of capture and launch
    replays: int


def counts():
    return Counts(*map(_driver.null_count, range(5)))


def llama(seq_len, lora=None, **sizes):
    """The shape of a Llama whose weights are never written, and so take no memory."""
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **sizes))
    model.to_empty(device="cpu").tie_weights()
    with mock.patch.multiple(
        pretrained, load_partly=lambda *_: (model.eval(), []), content_hash=lambda *_: ""
    ):
        shape = pretrained.describe(WeightsRef(pretrained=os.getcwd(), lora=lora), None)
    return shape.at_length(seq_len).for_data(ends=True)


def job(shape, sizes, noise_multiplier=1, clip_norm=1, learning_rate=2**-9, **scheme):
    """Under a secret key, with batches of these sizes in turn."""
    schedule = Schedule(warmup_steps=10, decay_steps=1000)
    recipe = Recipe(
        shape=shape, learning_rate=learning_rate, schedule=schedule, clip_norm=clip_norm, mask_rate=0.15
    )
    run = {"individuals": 10**6, "batch_size": sizes[0], "steps": 100, "sampling": "poisson"}
    mechanism = Mechanism(noise_multiplier=noise_multiplier, **run | scheme)
    return scripted(throwaway_job(recipe, mechanism), made_up_rows(8, shape, SPECIAL), sizes)


def trainer(for_job, engine="one-pass", tallies=False, **execution):
    """On an empty card. Hugging Face's code goes without its check against autograd, which needs values."""
    gc.collect()
    torch.cuda.empty_cache()
    placement = Placement.of(Execution(device="cuda", **execution).model_copy(update={"engine": engine}))
    mechanism = for_job.mechanism
    with mock.patch.object(engines, "_checked", lambda *given: engines._engine(*given, trusted=False)):
        return Trainer(for_job.recipe, SPECIAL, mechanism.batch_size, placement, tallies, mechanism.bands)
