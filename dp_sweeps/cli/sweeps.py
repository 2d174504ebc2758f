"""The `sweep` command."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from dp_sweeps import api
from dp_sweeps.api.results import Row, SweepResult
from dp_sweeps.cli import adaptive
from dp_sweeps.cli.common import console, narrate, run, show_rows, show_table
from dp_sweeps.cli.options import (
    AsJson,
    SetOption,
    WorkspaceOption,
    count_option,
    number_option,
    overrides_of,
)
from dp_sweeps.cli.progress import watching
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import show_count, show_duration, show_power
from dp_sweeps.spec.run import OptimizerSpec
from dp_sweeps.spec.sweep import Adaptive, Aim


def _aimed(option: Any) -> Any:
    option.rich_help_panel = "The private run's budget, which fills in what a spec leaves out"
    return option


AimedEpsilon = Annotated[float | None, _aimed(number_option("Its ε."))]
AimedDelta = Annotated[float | None, _aimed(number_option("Its δ. Default: 1e-8."))]
AimedIndividuals = Annotated[int | None, _aimed(count_option("Its number of individuals."))]
AimedFlops = Annotated[float | None, _aimed(number_option("Its compute."))]


def sweep(
    spec: Annotated[
        str | None,
        typer.Argument(
            metavar="SPEC",
            help="A YAML file, or a shipped spec: demo, one-gpu, multi-gpu, paper, paper-check, "
            "batch-ablation, lengths, adaptive, starter, starter-v1, banking77, chats. With a budget, "
            "--set data=DIR is enough.",
        ),
    ] = None,
    overrides: SetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the runs and their cost.")] = False,
    allow_sensitive: Annotated[
        bool,
        typer.Option("--allow-sensitive", help="Sweep on sensitive text, giving up its privacy for good."),
    ] = False,
    other_people: Annotated[
        bool, typer.Option("--other-people", help="Declare that no one here is in a sensitive dataset.")
    ] = False,
    budget: adaptive.Budget = None,
    compute_fraction: adaptive.Fraction = None,
    target_error: adaptive.Target = None,
    epsilon: AimedEpsilon = None,
    delta: AimedDelta = None,
    individuals: AimedIndividuals = None,
    flops: AimedFlops = None,
    replay: adaptive.Replay = None,
    seeds: adaptive.Seeds = None,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> Any:
    """Train a grid of models and noise levels on public text. Repeat it to resume."""
    flags = {
        key: value for key, value in locals().items() if key in Adaptive.model_fields and value is not None
    }

    def call() -> Any:
        if replay is not None:
            if spec or overrides or dry_run:
                raise InputError("--replay trains nothing, so it takes no SPEC, --set or --dry-run.")
            times = 10 if seeds is None else seeds
            return api.replay(replay, **flags, seeds=times, workspace=workspace, progress=adaptive.show_seed)
        aim = {key: flags.pop(key) for key in Aim.model_fields if key in flags}
        if spec is None and not aim.keys() - {"delta"}:
            raise InputError(
                "Give a SPEC, such as `demo` or a YAML file; or --set data=DIR with --epsilon, --individuals "
                "and --flops; or --replay CURVES."
            )
        if seeds is not None:
            raise InputError("--seeds belongs to --replay. For a sweep's seeds, write --set seeds=0,1.")
        # Either form of the budget replaces both in the spec.
        ends = dict.fromkeys(("budget", "compute_fraction"))
        given = ends | flags if flags.keys() & ends else flags
        settings = overrides_of(overrides) | {f"adaptive.{key}": value for key, value in given.items()}
        start = partial(
            api.sweep,
            spec,
            settings,
            **aim,
            allow_sensitive=allow_sensitive,
            other_people=other_people,
            workspace=workspace,
        )
        if aim and not dry_run:  # What the budget chose, and what it finds missing, come before the wait.
            planned = start(dry_run=True)
            for line in (_heading(planned), *(f"Warning: {text}" for text in planned["warnings"])):
                narrate(line)
        with watching() as watch:
            return start(dry_run=dry_run, progress=watch)

    show = _show_dry_run if dry_run else show_sweep
    return run(call, show if replay is None else adaptive.show_replay, as_json)


def show_sweep(result: SweepResult) -> None:
    statuses = "finished", "diverged", "pruned", "paused"
    counts = [f"{result.get(status)} {status}" for status in statuses if result.get(status)]
    reused = f" ({result['reused']} from earlier)" if result["reused"] else ""
    where = ", ".join(result["devices"])
    out = console()
    out.print(
        f"Sweep {result['name']}: {', '.join(counts)}{reused}, {result['flops']:.2g} FLOPs on {where}",
        style="bold",
    )
    (adaptive.show_adaptive if "budget" in result else _show_losses)(result)
    out.print(f"Curves: {result['curves']}")


def _show_losses(result: SweepResult) -> None:
    plateaus = {"unigram loss": result["unigram_loss"], "label entropy": result["label_entropy"]}
    to_beat = "".join(f" ({name}: {loss:.3f})" for name, loss in plateaus.items() if loss)
    console().print(f"Final loss at the best learning rate{to_beat}:")
    axes, rows = _varied(result["cells"]), defaultdict[tuple, Row](dict)
    for cell in result["cells"]:
        rows[cell["noise_batch_ratio"], *map(cell.get, axes)][cell["model"]] = cell["loss"]
    models = list(dict.fromkeys(cell["model"] for cell in result["cells"]))
    show_table(
        ["noise-batch ratio", *axes.values(), *models],
        [
            [show_power(ratio), *(size if isinstance(size, str) else f"{size:,}" for size in sizes)]
            + ["-" if losses.get(model) is None else f"{losses[model]:.3f}" for model in models]
            for (ratio, *sizes), losses in sorted(rows.items())
        ],
    )


def _varied(rows: list[Row]) -> dict[str, str]:
    """A heading for each setting of which the rows have several."""
    headings = {"seq_len": "length", "batch_size": "batch", "bands": "bands", "optimizer": "optimizer"}
    return {key: text for key, text in headings.items() if len({row.get(key) for row in rows}) > 1}


def _heading(result: SweepResult) -> str:
    most = "at most " if result["search"] or "budget" in result else ""
    seconds = result.get("seconds")
    time = f", about {show_duration(seconds)} on this machine" if seconds else ""
    return f"Sweep {result['name']}: {most}{result['runs']:,} runs, {result['flops']:.3g} FLOPs{time}"


def design_lines(design: Row) -> list[tuple[str, str]]:
    def listed(values: list[float], show: Callable[[float], str] = "{:,}".format) -> str:
        return ", ".join(map(show, values))

    if isinstance(rates := design["learning_rates"], list):
        tried = listed(rates, show_power)
    else:
        tried = f"{rates['trials']} tries, from {show_power(rates['low'])} to {show_power(rates['high'])}"
    lines = [
        ("Noise-batch ratios", listed(design["noise_batch_ratios"], show_power)),
        ("Runs", f"{design['steps']:,} steps at a batch size of {listed(design['batch_sizes'])}"),
        ("Recipe", f"{OptimizerSpec(**design['optimizer']).label}, with {listed(design['bands'])} band(s)"),
        ("Learning rates", tried),
    ]
    sizes = sorted({size for probe in design["probes"] for size in probe.get("batch_sizes", ())})
    return lines + ([("Probes", f"at a batch size of {listed(sizes)}")] if sizes else [])


def _show_dry_run(result: SweepResult) -> None:
    console().print(_heading(result), style="bold")
    if "design" in result:
        show_rows(design_lines(result["design"]), width=20)
    if "budget" in result:
        if pauses := ", ".join(map("{:,}".format, result["pauses"])):
            console().print(f"Runs are chosen as it goes, and may be paused at steps {pauses}.")
        console().print(f"That is {result['flops'] / result['grid_flops']:.1%} of the whole grid:")
    axes = _varied(result["models"])
    rows = []
    for model in result["models"]:
        sizes = [*(f"{model[key]:,}" for key in axes), show_count(model["params"])]
        rows.append([model["model"], *sizes, f"{model['runs']:,}", f"{model['flops']:.3g}"])
    show_table(["model", *axes.values(), "parameters", "runs", "FLOPs"], rows)
