"""Small models and batches, and the reference for every engine: one float64 backward pass per example."""

from unittest import mock

import numpy as np
import torch

from dp_sweeps.clipping import per_example
from dp_sweeps.data.split import NO_LABEL, Special
from dp_sweeps.models.transformer import Transformer
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec.run import Execution, Recipe, Schedule
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.spec.sweep import Cell
from dp_sweeps.tasks.objectives import Batch, objective_for
from dp_sweeps.training.engines import engine_for
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import TrainingJob
from dp_sweeps.training.trainer import Trainer

SPECIAL = Special(pad=0, cls=2, sep=3, mask=4, all=(0, 1, 2, 3, 4))
MASK_RATE = 0.3


def shape(variant="bert", **changes):
    sizes = {"layers": 2, "heads": 2, "width": 16, "vocab_size": 23, "seq_len": 12}
    return ModelSpec(variant=variant, **sizes | changes)


def model(of, dtype=torch.float32, device="cpu"):
    """Weights off their starting values, so that no gain is 1 and no bias is 0."""
    encoder = Transformer(of, device, dtype).initialise(0)
    encoder.values += 0.2 * torch.randn(of.params, generator=torch.Generator().manual_seed(1)).to(device)
    return encoder


def batch(of, examples=5, slots=4, seed=0):
    """Ragged examples over few tokens: tokens repeat, labels are also inputs, and some slots are unused."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(slots, of.seq_len + 1, examples)
    attend = np.arange(of.seq_len) < lengths[:, None]
    ids = rng.integers(1, min(9, of.vocab_size), (examples, of.seq_len)) * attend
    where = np.stack([rng.permutation(length)[:slots] for length in lengths])
    labels = np.take_along_axis(ids, rng.integers(0, lengths[:, None], (examples, slots)), 1)
    labels[np.arange(slots) >= rng.integers(1, slots + 1, (examples, 1))] = NO_LABEL
    return Batch(*map(torch.from_numpy, (ids, attend, where, labels)))


def rows(of_batch, index):
    return Batch(*(part[index] for part in of_batch))


def logits(model, of_batch):
    return model.head.vocabulary(model.head.features(model.encode(of_batch), of_batch.where_BK))


def each_gradient(model, of_batch):
    """[examples, params], by plain autograd in float64 on the CPU."""
    twin, gradients = Transformer(model.shape, dtype=torch.float64), []
    twin.values.copy_(model.values)
    twin.fused_loss = False
    for index in range(len(of_batch.ids_BS)):
        loss = twin(Batch(*(part[index : index + 1].cpu() for part in of_batch))).sum()
        gradients.append(
            torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(twin.parameters()))])
        )
    return torch.stack(gradients)


def clipped(gradients, clip_norm):
    return gradients / gradients.norm(dim=1, keepdim=True).clamp(min=clip_norm)


def clipped_sum(
    model,
    of_batch,
    clip_norm=1.0,
    engine="one-pass",
    bf16=False,
    ghost=per_example.cheaper_as_ghost,
    dtype=None,
):
    """An engine's sum and norms for a copy of the model, as float64 on the CPU."""
    values = model.values.to(dtype=dtype)
    twin, total = type(model)(model.shape, values.device, values.dtype), torch.zeros_like(values)
    engine = engine_for(engine, twin, total)
    twin.values.copy_(values)
    total.zero_()
    engine.clip_norm = clip_norm
    with mock.patch.object(per_example, "cheaper_as_ghost", ghost):
        with torch.autocast(total.device.type, torch.bfloat16, enabled=bf16):
            losses = twin(Batch(*(part.to(total.device) for part in of_batch)))
        norms = engine.backward(losses, 1, return_norms=True)
    return total.cpu().double(), None if norms is None else norms.cpu().double()


def error(got, wanted):
    return float((got.cpu() - wanted).norm() / wanted.norm())


def sequences(of, count):
    rng = np.random.default_rng(7)
    tokens = rng.integers(5, of.vocab_size, (count, of.seq_len), dtype=np.int32)
    ends = rng.integers(3, of.seq_len, (count, 1))
    tokens[np.arange(of.seq_len) == ends], tokens[np.arange(of.seq_len) > ends] = SPECIAL.sep, SPECIAL.pad
    tokens[:, 0] = SPECIAL.cls
    return tokens


def job(of, clip_norm=1.0, key=None, **mechanism):
    defaults = {
        "individuals": 40,
        "batch_size": 13,
        "steps": 5,
        "noise_multiplier": 0,
        "sampling": "deterministic",
    }
    mechanism = Mechanism(**defaults | mechanism)
    schedule = Schedule(warmup_steps=2, decay_steps=50)
    recipe = Recipe(
        shape=of, learning_rate=2**-7, schedule=schedule, clip_norm=clip_norm, mask_rate=MASK_RATE
    )
    tokens = sequences(of, mechanism.individuals)
    return TrainingJob(recipe, mechanism, key or Key.seeded(0), lambda _, members: tokens[members])


def trainer(for_job, tallies=False, **execution):
    placement = Placement.of(Execution(device="cpu").model_copy(update=execution))
    made = Trainer(for_job.recipe, SPECIAL, for_job.mechanism.batch_size, placement, tallies)
    made.reset(0)
    return made


def batch_of(for_job, step):
    members = for_job.sampler.members(step)
    objective = objective_for(for_job.recipe.shape, SPECIAL, MASK_RATE, torch.device("cpu"))
    seeds = members ^ for_job.key.bits("masks", step, 63)
    return objective(torch.from_numpy(for_job.tokens(step, members)), torch.from_numpy(seeds))


def mean_gradient(of_trainer, for_job, step):
    """What a step should release, before its noise."""
    each = each_gradient(of_trainer.model, batch_of(for_job, step))
    return clipped(each, for_job.recipe.clip_norm).sum(0) / for_job.mechanism.batch_size


def runs_at(spec, fingerprint, shape, ratio, clip_norm, rate):
    """The runs of a sweep's spec at one point, which need not lie on its grid."""
    return Cell(spec, shape, ratio, clip_norm, spec.batch_size, spec.bands[0]).runs_at(fingerprint, rate)
