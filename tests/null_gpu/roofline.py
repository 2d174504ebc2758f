"""Estimate a private step's share of non-private speed on an H100. Nothing is timed.

Each kernel that a step launches on the null GPU is priced by its bytes or its FLOPs, whichever take longer.
"""

import argparse
import json
import math
import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dp_sweeps.clipping import sliced_logits
from dp_sweeps.spec.shape import shape_named
from tests.null_gpu import card

RATES = {
    "bf16_flops": 650e12, "float32_flops": 45e12, "attention_flops": 300e12, "bytes": 2.7e12, "kernels": 5e5
}  # fmt: skip
BATCH_SIZE = 1024
LLAMA_1B = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
MODELS = {
    "BertTiny": partial(shape_named, "BertTiny"),
    "BertSmall": partial(shape_named, "BertSmall", seq_len=128),
    "BertBase": partial(shape_named, "BertBase"),
    "DecoderTiny": partial(shape_named, "DecoderTiny"),
    "Llama-1B": partial(card.llama, 512, **LLAMA_1B),
    "Llama-1B-LoRA": partial(card.llama, 512, lora=16, **LLAMA_1B),
}
# Autograd widens a matrix's gradient from bf16, or adds up a tied table's two, and then adds it to the sum.
# Adding into the sum directly, as the Clipper does, would save these bytes for each weight. So the
# non-private step is not charged for them.
AVOIDABLE_BYTES = {"matrix": 6 + 12, "table": 12 + 12}


def size_of(*nested):
    """In bytes on the device. A dimension that is broadcast counts once."""
    return sum(
        x.element_size() * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors_in(nested)
    )


def tensors_in(nested):
    return [x for x in tree_leaves(nested) if isinstance(x, torch.Tensor) and x.is_cuda]


class Prices(TorchDispatchMode):
    """Seconds by kernel: torch's own and Inductor's."""

    def __init__(self):
        super().__init__()
        self.seconds = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        before, kwargs = card.counts().launches, kwargs or {}
        result = function(*args, **kwargs)
        if launches := card.counts().launches - before:
            inputs = tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))
            self.add(*work_of(function.__name__.partition(".")[0], inputs, tensors_in(result)), launches)
        return result

    def compiled(self, kernel, arguments):
        named = dict(zip(kernel.fn.arg_names, arguments, strict=False))
        name, largest = kernel.inductor_meta["kernel_name"], max(tensors_in(arguments), key=size_of)
        moved = size_of(arguments, [x for key, x in named.items() if key.startswith("in_out")])
        if "gather" in name or "index_add" in name:  # It touches only part of its table.
            moved = min(moved, 3 * (moved - size_of(largest)))
        self.add(f"{name} {list(largest.shape)}", moved, 0, 1)

    def add(self, name, moved, computing, launches):
        self.seconds[name] += max(moved / RATES["bytes"], computing) + launches / RATES["kernels"]


def work_of(name, inputs, outputs):
    """An operation's label, the bytes that it moves, and the seconds that it computes."""
    moved, shape = size_of(inputs, outputs), list(max(inputs + outputs, key=size_of).shape)
    if name in ("mm", "bmm", "addmm", "addmm_"):
        x, y = inputs[-2:]
        bf16, label = x.dtype == torch.bfloat16, f"{name} {list(x.shape)} x {y.shape[-1]}"
        if bf16 and any(max(each.stride()[-2:]) * each.element_size() % 16 for each in (x, y, *outputs)):
            label += " misaligned"
        moved -= size_of(y) if x.data_ptr() == y.data_ptr() else 0
        return label, moved, 2 * x.numel() * y.shape[-1] / RATES["bf16_flops" if bf16 else "float32_flops"]
    if "attention" in name:
        queries, products = (inputs[1], 10) if "backward" in name else (inputs[0], 4)
        visible = 0.5 if "flash" in name else 1  # Only decoders go without a mask, as flash attention must.
        return name, moved, visible * products * queries.numel() * queries.shape[2] / RATES["attention_flops"]
    if name in ("gather", "embedding", "index"):
        moved = 3 * size_of(outputs)
    elif name in ("scatter_add_", "index_add_"):
        moved = 3 * size_of(inputs[-1])
    elif name.startswith(("zeros_like", "new_", "zero_", "fill_", "normal_")):
        moved = size_of(outputs)
    elif name == "copy_":
        moved = size_of(inputs)
    return f"{name} {shape}", moved, 0


@contextmanager
def priced():
    prices, run = Prices(), CachingAutotuner.run

    def run_and_price(kernel, *arguments, **options):
        prices.compiled(kernel, arguments)
        return run(kernel, *arguments, **options)

    with mock.patch.object(CachingAutotuner, "run", run_and_price), prices:
        yield prices.seconds


def estimate(shape, engine, batch_size=BATCH_SIZE):
    """A step's seconds by kernel, its microbatch, and the memory reserved with its graph captured."""
    private = engine == "one-pass"
    job = card.job(shape, [batch_size, 0], noise_multiplier=int(private))
    trainer = card.trainer(job, engine)
    trainer.step(job, 1)
    reserved = torch.cuda.memory_reserved()
    with priced() as step:
        trainer.step(job, 2)  # With no members, it is the noise and the optimizer alone.
    rows, trainer._graph = trainer._graph[1], None
    torch.cuda.empty_cache()
    with priced() as microbatch:
        trainer._add(rows)
    if not private:
        for weight in trainer.model.trained.values():
            if weight.dim() == 2:
                each = AVOIDABLE_BYTES["table" if len(weight) == shape.vocab_size else "matrix"]
                microbatch["avoidable"] -= each * weight.numel() / RATES["bytes"]
    step.update({name: each * math.ceil(batch_size / len(rows)) for name, each in microbatch.items()})
    return step, len(rows), reserved


def row_for(model, listed):
    shape = MODELS[model]()
    private, microbatch, reserved = estimate(shape, "one-pass")
    with mock.patch.dict(sliced_logits.MULTIPLES, positions=1):  # That padding serves only the norms.
        plain, plain_microbatch, plain_reserved = estimate(shape, "non-private")
    for engine, seconds in (("one-pass", private), ("non-private", plain)):
        for name, each in seconds.most_common(listed):
            print(f"{model} {engine} {1e3 * each:9.2f} ms  {name}", file=sys.stderr)
    return {
        "model": model,
        "seq_len": shape.seq_len,
        "share": plain.total() / private.total(),
        "examples_per_s": BATCH_SIZE / private.total(),
        "misaligned_share": sum(each for name, each in private.items() if "misaligned" in name)
        / private.total(),
        "microbatch": microbatch,
        "non_private_microbatch": plain_microbatch,
        "reserved_bytes": reserved,
        "non_private_reserved_bytes": plain_reserved,
        "memory_ratio": reserved / plain_reserved,
    }


def main():
    parser = argparse.ArgumentParser("scripts/bench-roofline", description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="by default, all")
    parser.add_argument("--kernels", type=int, default=0, help="list so many of the costliest, on stderr")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    rows = [row_for(model, given.kernels) for model in given.model or MODELS]
    if given.json:
        print(json.dumps({"estimate": True, "per_second": RATES, "batch_size": BATCH_SIZE, "results": rows}))
        return
    print("Estimates for an H100, not measurements.")
    for row in rows:
        print(
            f"{row['model']:14}{row['examples_per_s']:9,.0f} examples/s, {row['share']:.2f} of non-private. "
            f"{row['reserved_bytes'] / 1e9:4.1f} GB reserved, {row['memory_ratio']:.2f} times non-private."
        )


if __name__ == "__main__":
    main()
