"""`bench`: what clipping costs on this machine."""

import os
from collections.abc import Callable
from typing import Annotated, Any, TypedDict

from pydantic import Field

from dp_sweeps.commands.command import Command, Row, narrate, say, show_table
from dp_sweeps.options import AnyPaths, Device, Form, Switch, argument, callback, option, several
from dp_sweeps.spec import Count, InputError, suggestion
from dp_sweeps.spec.run import Bands, Execution
from dp_sweeps.spec.shape import PAPER_SIZES, ModelSpec, Variant, WeightsRef, shape_named

ENGINES = ("one-pass", "opacus", "non-private")


def _engine(typed: Any) -> str:
    name = str(typed).lower()
    if name not in ENGINES:
        raise InputError(f"Unknown engine {name!r}.{suggestion(name, ENGINES)} Known: {', '.join(ENGINES)}.")
    return name


Engines = Annotated[tuple[str, ...], several(_engine), Form("Sequence[str]", "NAME", True)]


class BenchResult(TypedDict):
    device: str
    threads: int
    torch: str
    precision: str
    compiled: bool
    variant: str
    vocab_size: int
    batch_size: int
    bands: int
    ceiling_flops_per_s: float | None
    results: list[Row]


class BenchCommand(Command):
    """Time private training against Opacus and against ordinary training.

    It times whole optimizer steps: data, gradient, noise and Adam. With several `bands`, a row's
    `history_share` is the part of its step that the correlated noise costs.
    """

    positional = ("models",)

    models: AnyPaths = argument(
        "MODEL",
        "BertTiny, 2x96, OWNER/NAME on the hub, or a model's folder. Default: DecoderTiny, and up to "
        "BertMini, or to BertLarge on a GPU.",
        (),
    )
    engines: Engines = option("one-pass, opacus or non-private. Default: all three.", (), flag="--engine")
    variant: Variant = option("The architecture of a size such as 2x96.", "bert")
    seq_len: Annotated[Count, Field(ge=3)] = option("Tokens in an example.", 512)
    vocab_size: Annotated[Count, Field(ge=6)] = option("Size of the vocabulary.", 30522)
    batch_size: Count | None = option(
        "Examples in a step. Default: 32 (our decoders: 4); 1,024 on a GPU.", None
    )
    microbatch: Count | None = option("Examples at a time. Default: each engine's best.", None)
    steps: Count | None = option("Timed steps, of which the median counts. Default: 3 to 9.", None)
    bands: Bands = option("Time correlated noise in this many bands.", 1)
    device: Device = option("Where to run the model.", "auto")
    precision: str | None = option(
        "The precision. Default: bf16 where it is faster.", None, metavar="float32|bf16"
    )
    compile: Switch | None = option(
        "Compile the step. Default: only on a GPU.", None, flag="--compile/--no-compile"
    )
    progress: Callable[[str], None] = callback("Called with each model's name before it is timed.")

    def run(self) -> BenchResult:
        # Memory on a CPU is measured by torch's profiler, which would otherwise talk about itself on stderr.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        import torch

        from dp_sweeps.checks.bench import compare, matmul_ceiling, useful_flops
        from dp_sweeps.training.placement import Placement

        execution = Execution.checked(self.given(Execution), "bench")
        placement = Placement.of(execution)
        cuda = placement.device.type == "cuda"
        names = self.models or [*list(PAPER_SIZES)[: 6 if cuda else 2], "DecoderTiny"]
        shapes = list(dict.fromkeys(map(self._shape, names)))
        engines = list(dict.fromkeys(self.engines or ENGINES))
        ceiling = matmul_ceiling(placement) if cuda else None
        results: list[Row] = []
        for shape in shapes:
            self.progress(shape.name)
            on_a_cpu = 4 if shape.causal and not shape.pretrained else 32
            examples = self.batch_size or (1024 if cuda else on_a_cpu)
            for row in compare(shape, engines, execution, examples, self.steps, self.bands):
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
            "bands": self.bands,
            "ceiling_flops_per_s": ceiling,
            "results": results,
        }

    def _shape(self, name: str) -> ModelSpec:
        from dp_sweeps.training.weights import resolve_weights

        if "/" in name or os.path.isdir(name):
            return resolve_weights(WeightsRef(pretrained=name), None, []).shape.at_length(self.seq_len)
        return shape_named(name, self.variant, self.vocab_size, self.seq_len)

    def run_in_terminal(self) -> BenchResult:
        return self.changed(progress=lambda model: narrate(f"Timing {model} ...", style="dim")).run()

    @staticmethod
    def show(result: BenchResult) -> None:
        where = result["device"] if result["ceiling_flops_per_s"] else f"{result['threads']} CPU thread(s)"
        say(
            f"Whole steps on examples of {result['results'][0]['seq_len']} tokens on {where}: "
            f"{result['precision']}, {'compiled' if result['compiled'] else 'not compiled'}, "
            f"torch {result['torch']}",
            style="bold",
        )
        table = [_cells(row, result) for row in result["results"]]
        show_table(list(table[0]), [list(cells.values()) for cells in table])


def _cells(row: Row, result: BenchResult) -> dict[str, str]:
    """One line of the table, by the heading of each column."""
    rates = {
        each["engine"]: each["examples_per_s"] for each in result["results"] if each["model"] == row["model"]
    }

    def against(engine: str) -> str:
        return f"{row['examples_per_s'] / rates[engine]:.2f}×" if engine in rates else "-"

    cells = {
        "model": row["model"],
        "engine": row["engine"],
        "batch/micro": f"{row['batch_size']}/{row['microbatch']}",
        "examples/s": f"{row['examples_per_s']:,.1f}",
        "vs non-private": against("non-private"),
        "vs Opacus": against("opacus"),
        "peak MB": f"{row['peak_bytes'] / 1e6:,.0f}",
    }
    if result["bands"] > 1:
        share = row["history_share"]
        cells[f"history of {result['bands']} bands"] = f"{share:.1%} of a step" if share else "-"
    if ceiling := result["ceiling_flops_per_s"]:
        cells[f"of {ceiling / 1e12:.0f} TFLOP/s"] = f"{row['share_of_ceiling']:.0%}"
    return cells
