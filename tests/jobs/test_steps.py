"""Several sequences of one individual, buckets of widths, and adapters, at the level of one step."""

import numpy as np
import pytest
import torch

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.models import pretrained
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.spec.run import Execution
from dp_sweeps.tasks.objectives import objective_for
from dp_sweeps.training.placement import Placement
from dp_sweeps.training.steps import TrainingJob
from dp_sweeps.training.trainer import Trainer, buckets, individuals_tokens
from tests import tiny
from tests.fine_tuning import starts


@pytest.fixture(scope="module")
def dataset(records, weights, tmp_path_factory):
    """Sequences of 3 to 40 tokens, of which a person owns one to four."""
    folder, lines = tmp_path_factory.mktemp("data"), ["person,text"]
    lines += [f"{n},{'my fee ' * ((7 * n + 5 * k) % 19 + 1)}" for n in range(12) for k in range(n % 4 + 1)]
    (folder / "a.csv").write_text("\n".join(lines))
    options = {"public": False, "user_column": "person", "seq_len": 40, "tokenizer": weights("llama")}
    return Dataset.open(api.prepare(folder / "a.csv", folder / "data", **options)["path"])


@pytest.mark.parametrize("execution", [{}, {"microbatch": 1}, {"microbatch": 5, "compile": True}], ids=str)
def test_an_individuals_sequences_are_averaged_and_clipped_as_one(dataset, execution, monkeypatch):
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend="eager", **options)
    )
    shape, special = (
        tiny.shape("decoder", layers=1, vocab_size=18, seq_len=40, ends=True),
        dataset.manifest.special,
    )
    recipe, key = tiny.job(shape, 0.01).recipe.model_copy(update={"sequences_per_step": 3}), Key.seeded(0)
    mechanism = Mechanism(
        individuals=12, batch_size=12, steps=1, noise_multiplier=0, sampling="deterministic"
    )
    job = TrainingJob(recipe, mechanism, key, individuals_tokens(recipe, dataset, key))
    trainer = Trainer(recipe, special, 12, Placement.of(Execution(device="cpu", **execution)))
    trainer.reset(0)

    means = []
    for person in range(12):
        rows = job.tokens(1, np.array([person]))[: min(3, person % 4 + 1)]
        assert len(np.unique(rows, axis=0)) == len(rows)
        batch = objective_for(shape, special, 1, torch.device("cpu"))(torch.from_numpy(rows), None)
        means.append(tiny.each_gradient(trainer.model, batch).mean(0))
    assert tiny.error(trainer.gradient(job, 1), tiny.clipped(torch.stack(means), 0.01).mean(0)) < 1e-5


@pytest.mark.parametrize("variant", ["bert", "decoder"])
def test_short_examples_run_narrow_and_give_the_same_gradient(variant):
    job = tiny.job(tiny.shape(variant, seq_len=64))
    trainer, widths = tiny.trainer(job), set()
    trainer.model.register_forward_pre_hook(lambda _, given: widths.add(given[0].ids_BS.shape[1]))
    assert tiny.error(trainer.gradient(job, 1), tiny.mean_gradient(trainer, job, 1)) < 1e-5
    assert len(widths) == 7


def test_a_bucket_holds_all_of_an_individuals_text_and_depends_on_no_one_else():
    lengths = np.random.default_rng(0).integers(0, 201, (300, 5)) * (
        np.arange(5) <= np.arange(300)[:, None] % 6 - 1
    )
    seen = []
    for who, rows, width in buckets(lengths, 200):
        seen += who.tolist()
        assert lengths[who].max() <= width <= 200
        assert not lengths[who, rows:].any()
        assert [bucket[1:] for bucket in buckets(lengths[who[:1]], 200)] == [(rows, width)]
    assert sorted(seen) == list(range(300))


def test_frozen_weights_are_read_once_held_in_bf16_and_in_no_state(weights, monkeypatch):
    shape = starts.shape_of(weights("llama"), lora={"rank": 2})
    monkeypatch.delattr(pretrained, "load")
    job = tiny.job(shape)
    exact, rounded = (tiny.trainer(job, precision=precision) for precision in ("float32", "bf16"))
    matrices = [p for p in rounded.model.parameters() if p.dim() == 2]
    assert {(p.requires_grad, p.dtype) for p in matrices} == {(True, torch.float32), (False, torch.bfloat16)}
    # Rank × (inputs + outputs) for the query, key, value, output, gate, up and down layers of two blocks.
    assert shape.trained_params == 2 * 2 * (32 + 24 + 24 + 32 + 3 * 40)
    assert {len(tensor) for tensor in rounded.state.values()} == {shape.trained_params}
    assert tiny.error(rounded.gradient(job, 1), exact.gradient(job, 1)) < 0.05


def test_an_adapters_dropout_depends_on_the_step_and_not_on_the_batch(weights):
    job = tiny.job(starts.shape_of(weights("llama"), lora={"rank": 2, "lora_dropout": 0.5}))
    whole, parts = (tiny.trainer(job, microbatch=size).gradient(job, 1) for size in (13, 2))
    without = tiny.job(starts.shape_of(weights("llama"), lora={"rank": 2}))
    assert (
        tiny.error(parts, whole) < 1e-5 < 0.1 < tiny.error(tiny.trainer(without).gradient(without, 1), whole)
    )
