"""`bench`: what clipping costs on this machine."""

import os
from collections.abc import Callable, Sequence

from dp_sweeps.api.boundary import entry_point
from dp_sweeps.api.results import BenchResult, Row
from dp_sweeps.spec.errors import InputError, suggestion
from dp_sweeps.spec.run import MAX_BANDS

ENGINES = ("one-pass", "opacus", "non-private")


@entry_point
def bench(
    models: Sequence[str] | None = None,
    *,
    engines: Sequence[str] | None = None,
    variant: str = "bert",
    seq_len: int = 512,
    vocab_size: int = 30522,
    batch_size: int | None = None,
    microbatch: int | None = None,
    steps: int | None = None,
    bands: int = 1,
    device: str = "auto",
    precision: str | None = None,
    compile: bool | None = None,
    progress: Callable[[str], None] = lambda model: None,
) -> BenchResult:
    """Time whole optimizer steps (data, gradient, noise, Adam) of each engine on each model.

    A model is a size, or pretrained weights: a folder, or a name on the hub with its owner (`owner/name`).
    On a CPU the defaults are BertTiny and BertMini at 32 examples a step, and DecoderTiny at 4, in float32.
    On a GPU they are BertTiny to BertLarge and DecoderTiny, at 1,024 in bf16, compiled. Each engine finds its
    own best microbatch unless one is given. A rate is the median of `steps` steps: by default 3 to 9, as time
    allows. `progress` is called with each model's name before it is timed.

    With several `bands`, the private engines add correlated noise, and a row's `history_share` is the part of
    its step that this costs.
    """
    # Memory on a CPU is measured by torch's profiler, which would otherwise talk about itself on stderr.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch

    from dp_sweeps.checks.bench import compare, matmul_ceiling, useful_flops
    from dp_sweeps.spec.run import Execution
    from dp_sweeps.spec.settings import as_input_error
    from dp_sweeps.spec.shape import PAPER_SIZES, WeightsRef, shape_named
    from dp_sweeps.training.placement import Placement
    from dp_sweeps.training.weights import resolve_weights

    with as_input_error("bench"):
        given = {"device": device, "precision": precision, "compile": compile, "microbatch": microbatch}
        execution = Execution.model_validate(given)
    placement = Placement.of(execution)
    cuda = placement.device.type == "cuda"
    if any(count is not None and count < 1 for count in (batch_size, steps)) or seq_len < 3 or vocab_size < 6:
        raise InputError("bench needs at least 1 step, 1 example in a batch, 3 tokens and a vocabulary of 6.")
    if not 1 <= bands <= MAX_BANDS:
        raise InputError(f"bench takes between 1 and {MAX_BANDS} bands, not {bands}.")
    chosen = list(dict.fromkeys(engine.lower() for engine in engines or ENGINES))
    for engine in set(chosen) - set(ENGINES):
        raise InputError(
            f"Unknown engine {engine!r}.{suggestion(engine, ENGINES)} Known: {', '.join(ENGINES)}."
        )
    names = models or [*list(PAPER_SIZES)[: 6 if cuda else 2], "DecoderTiny"]
    shapes = []
    for name in names:
        if "/" in name or os.path.isdir(name):
            shapes.append(resolve_weights(WeightsRef(pretrained=name), None, []).shape.at_length(seq_len))
        else:
            shapes.append(shape_named(name, variant, vocab_size, seq_len))

    ceiling = matmul_ceiling(placement) if cuda else None
    results: list[Row] = []
    for shape in dict.fromkeys(shapes):
        progress(shape.name)
        examples = batch_size or (1024 if cuda else 4 if shape.causal and not shape.pretrained else 32)
        for row in compare(shape, chosen, execution, examples, steps, bands):
            share = row["examples_per_s"] * useful_flops(shape) / ceiling if ceiling else None
            results.append(row | {"share_of_ceiling": share})
    return {
        "device": placement.device_name,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "precision": "bf16" if placement.bf16 else "float32",
        "compiled": placement.suiting(shapes[0]).compiled,
        "variant": shapes[0].variant,
        "vocab_size": shapes[0].vocab_size,
        "batch_size": results[0]["batch_size"],
        "bands": bands,
        "ceiling_flops_per_s": ceiling,
        "results": results,
    }
