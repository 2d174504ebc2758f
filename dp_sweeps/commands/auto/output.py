"""What `auto` and `demo` print as their stages go by."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dp_sweeps.commands.command import Row, narrate, say, show_rows, show_warnings
from dp_sweeps.commands.fit import FitCommand
from dp_sweeps.commands.plan import PlanCommand
from dp_sweeps.commands.prepare import PrepareCommand, show_unit
from dp_sweeps.commands.sweep import SweepCommand
from dp_sweeps.commands.sweep_output import watching
from dp_sweeps.commands.train import TrainCommand, show_future_ledger, watcher
from dp_sweeps.spec import flag, show_count, show_duration, show_power

if TYPE_CHECKING:
    from dp_sweeps.commands.auto import AutoDesign, AutoProgress


def _show_design(design: "AutoDesign") -> None:
    plan, run = design["plan"], design["train"]
    budget = f"ε = {design['epsilon']:g}, δ = {design['delta']:g}"
    rows = [
        ("Privacy", f"{budget}, for each of {design['individuals']:,} individuals"),
        ("Individuals", show_unit(design["unit"])),
        ("Task", design["task"]),
        ("Model", f"{design['model']}, of {show_count(design['params'])} parameters"),
        ("Trained", _trained(design)),
        ("Sequences", f"up to {design['seq_len']:,} tokens, from the tokenizer {design['tokenizer']}"),
    ]
    if epsilon := design["counts_epsilon"]:
        counted = f"Noisy counts come first, take ε = {epsilon:g} of that, and choose the real length."
        rows.append(("", f"{counted} With shorter records, the same number of passes takes less time."))
    else:
        rows.append(("", "A longer record is cut, unless it is plain text without labels, which is split."))
    if swept := design["sweep"]:
        cost = f"{swept['flops']:.2g} FLOPs, about {show_duration(swept['seconds'] or 0)}"
        models = ", ".join(row["model"] for row in swept["models"])
        rows += [
            ("Sweep", f"at most {swept['runs']:,} runs of {models}: {cost}"),
            ("", _grid(swept["design"])),
        ]
    if head := design["head"]:
        cost = "It adds one pass over the text to the time" if head["status"] == "new" else "It is paid for"
        rows.append(("First run", f"a head at ε = {head['epsilon']:g}, where the adapter starts. {cost}."))
    setting = (
        f"batch {run['batch_size']:,}, {run['steps']:,} steps, {design['passes']:.3g} passes over the data"
    )
    if plan:
        source = "by rules of thumb" if plan["loss"] is None else "by the law"
        setting += f", {source}"
        if design["provisional"]:
            setting += "; the law may differ" if swept else "; it may differ"
    rows.append(("Private run", setting))
    paid = run["status"] == "unfinished" and not design["provisional"]
    resumed = ", to be resumed at no new cost in ε" if paid else ""
    if run["status"] == "finished":
        rows.append(("", "It is finished, and nothing more is spent."))
    elif plan:
        where = f"{run['workers']} × {run['device']}, with {(run['memory_bytes'] or 0) / 1e9:,.1f} GB each"
        rows += [
            ("", f"{plan['flops']:.2g} FLOPs, about {show_duration(run['seconds'])} on {where}{resumed}"),
            (
                "Time in all",
                f"about {show_duration(design['seconds'])}, timed on made-up rows of full length",
            ),
        ]
    else:
        where = f"{run['workers']} × {run['device']}"
        rows.append(("Time", f"one pass of each encoder over the text, on {where}{resumed}"))
    if quicker := design["quicker"]:
        choice = f"{flag('flops', quicker['flops'])}, in about {show_duration(quicker['seconds'])}"
        rows += [
            ("Compute", "More than this would gain little."),
            ("Quicker", f"{choice}, for a poorer model"),
        ]
    if wanted := design["synthetic"]:
        rows += [
            (
                "Synthetic",
                f"{wanted['count']:,} records, chosen from more by a private judge on {wanted['judge']}",
            ),
            ("", "ε covers the generator, the judge, the counts of the labels, and a page of evidence."),
        ]
        if wanted["seconds"]:
            rows.append(
                ("", f"Writing them takes about {show_duration(wanted['seconds'])} of the time in all.")
            )
    rows.append(("Score", "on a few percent of the individuals, who are held out of training"))
    show_rows(rows)
    show_future_ledger(run)


def _trained(design: "AutoDesign") -> str:
    count = show_count(design["trained_params"])
    if not design["plan"]:
        return f"a new head of {count} parameters, on the frozen encoder"
    start = (design["plan"]["shape"] or {}).get("pretrained")
    if not start:
        return "all of it, from scratch: it starts from random weights, and knows no language"
    if start["lora"]:
        return (
            f"an adapter of rank {start['lora']['rank']}, with {count} parameters, on the pretrained weights"
        )
    return f"{count} of the pretrained weights"


def _show_counts(counts: Row) -> None:
    sequences = f"up to {counts['seq_len']:,} tokens" + (
        ", packed with a person's records" if counts["pack"] else ""
    )
    show_rows(
        [
            (
                "Spent",
                f"ε = {counts['entry']['epsilon']:g}, on noisy counts of {' and of '.join(counts['noisy'])}",
            ),
            ("Sequences", sequences),
            ("", f"{counts['sequences_per_step']:,} from each person in a step"),
        ]
    )


def _show_synthetic(result: Row) -> None:
    evidence = result["evidence"]
    accuracy = "{value:.1%} (90% interval {low:.1%} to {high:.1%})".format(**evidence["accuracy"])
    closer = "It seems" if evidence["is_closer"] else "It does not seem"
    say(f"Wrote {result['count']:,} records to {result['path']}", style="bold")
    rows = [
        ("Usefulness", f"A model trained on them has an accuracy of {accuracy} on held-out people."),
        ("", f"The commonest answer has {evidence['baseline']['value']:.1%}."),
        ("Closeness", f"{closer} closer to the people whom it learned from than to held-out people."),
        ("Evidence", evidence["path"]),
    ]
    show_rows(rows, 13)


def _show_download(update: Row) -> None:
    say(f"Using {update.get('encoder') or update['model']}, downloaded if need be.")


def _grid(spec: Row) -> str:
    ratios = ", ".join(map(show_power, spec["noise_batch_ratios"]))
    batches = ", ".join(f"{size:,}" for size in spec["batch_sizes"])
    return f"{spec['steps']:,} steps at batch {batches}; noise-batch ratios {ratios}"


_STAGES: dict[str, tuple[str, Callable[[Any], None]]] = {
    "prepare": ("Turning text into tokens", PrepareCommand.show),
    "design": ("The design and its cost", _show_design),
    "counts": ("Counting the sensitive text, with noise", _show_counts),
    "sweep": ("Sweeping on the public text, with Ray Tune", SweepCommand.show),
    "fit": ("Fitting the law and registering it in MLflow", FitCommand.show),
    "head": ("Training a head privately on the sensitive text", TrainCommand.show),
    "plan": ("Planning the private run", PlanCommand.show),
    "report": ("Writing the report", lambda result: say(f"Report: {result['report']}")),
    "train": ("Training privately on the sensitive text", TrainCommand.show),
    "synthetic": ("Writing candidates, and choosing the best with a private judge", _show_synthetic),
}


@contextmanager
def narrating() -> Iterator[Callable[["AutoProgress"], None]]:
    """A function that prints the progress of `auto`."""

    def watch(progress: "AutoProgress") -> None:
        title, show = _STAGES[progress["stage"]]
        if "update" in progress:
            watchers[progress["stage"]](progress["update"])
        elif "result" in progress:
            show(progress["result"])
            show_warnings(progress["result"]["warnings"])
        else:
            say(f"\n{title}", style="bold cyan")

    with watching() as watch_sweep:
        watchers: dict[str, Callable[[Any], None]] = {
            "prepare": _show_download,
            "design": lambda update: narrate(f"Timing a step of {update['model']} on made-up rows…"),
            "sweep": watch_sweep,
            "head": watcher(),
            "train": watcher(),
            "synthetic": lambda count: narrate(f"  {count:,} candidates"),
        }
        yield watch
