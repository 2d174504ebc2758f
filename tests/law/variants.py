"""Made-up curves of four ways to tune one classifier, with no weights behind them."""

import numpy as np

from dp_sweeps.spec.run import Recipe, RunSpec, Schedule
from dp_sweeps.spec.shape import DataForm, Lora, ModelSpec, WeightsInfo
from dp_sweeps.store.curves import Provenance, write_curves
from dp_sweeps.store.workspace import CurvePoint, RunRecord

BASE, SEQ_LEN, SEQUENCES, BATCH_SIZE = 7 * 10**9, 16, 2, 32
LABELS = ("card", "loan", "other")
SETTINGS = {"schedule": Schedule(warmup_steps=10, decay_steps=200), "sequences_per_step": SEQUENCES}


def tuned(name, params=BASE, **how):
    known = {"address": "lab/base", "revision": "abc", "sha256": "0", "architecture": "LlamaModel"}
    weights = WeightsInfo(
        name=name, params=params, table_rows=200, longest=64, **known, **{"frozen": ()} | how
    )
    sizes = {"layers": 2, "heads": 2, "width": 8, "vocab_size": 200, "seq_len": SEQ_LEN}
    return ModelSpec(variant="other-causal", **sizes, pretrained=weights, labels=LABELS, ends=True)


SHAPES = {
    shape.name: shape
    for shape in (
        tuned("full"),
        tuned("lower", frozen=("blocks.0",), frozen_params=BASE // 2),
        tuned("upper", frozen=("blocks.1",), frozen_params=BASE // 2),
        tuned("lora", BASE + 10**6, lora=Lora(rank=4), frozen_params=BASE),
    )
}
# Each model's least loss, best rate as a power of 2, and examples a second.
TRUTH = {"full": (0.3, -10, 10), "lower": (0.1, -8, 20), "upper": (0.5, -10, 12), "lora": (0.2, -8, 15)}


def true_loss(model, steps, ratio):
    return TRUTH[model][0] + np.sqrt(ratio) + steps**-0.5


def provenance(shapes=SHAPES):
    known = {"tokenizer": "lab/base", "fingerprint": "0", "unigram_loss": None, "train_sequences": 10**6}
    known |= {"measured_on": DataForm(kind="labelled", labels=3), "label_entropy": np.log(3)}
    return Provenance(sweep="variants", shapes=shapes, **SETTINGS, **known)


def write(path):
    records = []
    for name, shape in SHAPES.items():
        _, best, speed = TRUTH[name]
        filler = {"eval_loss": None, "clip_rate": 1, "learning_rate": 1, "examples_per_s": speed}
        for ratio, power in ((r, p) for r in (0, 2**-8, 2**-6, 2**-4) for p in (best - 1, best, best + 1)):
            recipe = Recipe(shape=shape, learning_rate=2.0**power, clip_norm=1, mask_rate=1, **SETTINGS)
            sizes = {"batch_size": BATCH_SIZE, "steps": 200, "log_every": 20}
            run = RunSpec(fingerprint="0", recipe=recipe, noise_batch_ratio=ratio, seed=0, **sizes)
            points = tuple(
                CurvePoint(
                    step=step, loss=true_loss(name, step, ratio) + 0.02 * (power - best) ** 2, **filler
                )
                for step in range(20, 201, 20)
            )
            where = {"engine": "one-pass", "device": "Test GPU", "devices": 1, "workers": 1}
            records.append(RunRecord(spec=run, points=points, status="finished", **where))
    write_curves(path, records, provenance())
    return path
