"""The `account` and `plan` commands."""

from typing import Annotated

import typer

from dp_sweeps import api
from dp_sweeps.api.results import AccountResult, PlanResult
from dp_sweeps.cli.common import console, run, show_rows, show_table
from dp_sweeps.cli.datasets import show_unit
from dp_sweeps.cli.ledgers import headline_of, ledger_rows
from dp_sweeps.cli.options import (
    BANDS_HELP,
    EPSILON_HELP,
    LAW_HELP,
    MODEL_HELP,
    AsJson,
    FreezeOption,
    LoraOption,
    VariantOption,
    WorkspaceOption,
    count_option,
    number_option,
    text_option,
)
from dp_sweeps.spec.declarations import Declarations
from dp_sweeps.spec.numbers import show_count, show_duration, show_power
from dp_sweeps.spec.run import OptimizerSpec
from dp_sweeps.spec.shape import show_frozen

_DELTA = "δ, the chance that is allowed for ε to fail. Keep it well below 1/individuals."
_INDIVIDUALS = "People in the sensitive data, N: not examples or tokens."
_BUDGETS = {"compute": "compute", "epsilon": "ε", "individuals": "individuals"}


def account(
    individuals: Annotated[int | None, count_option(_INDIVIDUALS)] = None,
    batch_size: Annotated[int | None, count_option("Expected examples in one optimizer step, B.")] = None,
    steps: Annotated[int | None, count_option("Optimizer steps, T.")] = None,
    delta: Annotated[float | None, number_option(_DELTA)] = None,
    epsilon: Annotated[float | None, number_option("Find the least noise that gives this ε.")] = None,
    noise_multiplier: Annotated[float | None, number_option("Find the ε that this noise gives.")] = None,
    sampling: Annotated[
        str | None,
        text_option("NAME", "poisson (default), deterministic, truncated-poisson or cyclic-poisson."),
    ] = None,
    max_batch_size: Annotated[
        int | None, count_option("The cap of truncated-poisson. Default: one that costs almost nothing.")
    ] = None,
    bands: Annotated[int | None, count_option(f"{BANDS_HELP} Default: 1.")] = None,
    statement: Annotated[
        str | None, text_option("FILE", "Recompute a privacy statement. Takes no other option.")
    ] = None,
    as_json: AsJson = False,
) -> AccountResult:
    """Turn a noise multiplier into ε, or ε into a noise multiplier, or check a privacy statement."""
    return run(api.account, show_account, **locals())


def plan(
    delta: Annotated[float, number_option(_DELTA)],
    law: Annotated[str | None, typer.Argument(metavar="[LAW]", help=LAW_HELP)] = None,
    epsilon: Annotated[float | None, number_option(EPSILON_HELP)] = None,
    individuals: Annotated[int | None, count_option(_INDIVIDUALS)] = None,
    flops: Annotated[
        float | None, number_option("The compute budget: 6 × params × tokens, or 4 × if frozen.")
    ] = None,
    gpu_hours: Annotated[float | None, number_option("The compute budget, in hours of --device.")] = None,
    target_loss: Annotated[
        float | None, number_option("Find the least ε, individuals or compute (leave it out) for this loss.")
    ] = None,
    price: Annotated[float | None, number_option("The price of one GPU-hour, in any currency.")] = None,
    device: Annotated[str | None, text_option("NAME", "A measured device, or a card such as H100.")] = None,
    throughput: Annotated[
        str | None, text_option("FILE", "Speeds from `bench --json`. Default: the sweep's.")
    ] = None,
    max_params: Annotated[int | None, count_option("Cap the model's size, for cheap inference.")] = None,
    max_steps: Annotated[int | None, count_option("Default: the most measured. More extrapolates.")] = None,
    min_batch_size: Annotated[int, count_option("Leave out smaller batches.")] = 1,
    sampling: Annotated[
        str | None, text_option("NAME", "poisson, deterministic or cyclic-poisson. Default: the best.")
    ] = None,
    bands: Annotated[int | None, count_option(f"{BANDS_HELP} Default: the best.")] = None,
    optimizer: Annotated[
        str | None, text_option("NAME", "adam (the paper's) or adamw. Default: the best.")
    ] = None,
    memory: Annotated[
        float | None, number_option("A device's, in GB. It limits the bands. Default: the card's, or 80.")
    ] = None,
    seq_len: Annotated[int | None, count_option("Default: the law's best; with --model, 512.")] = None,
    sequences_per_individual: Annotated[
        float, number_option("How much text an individual has, to warn of its reuse.")
    ] = 1,
    model: Annotated[str | None, text_option("NAME", f"Plan with no law. {MODEL_HELP}")] = None,
    lora: LoraOption = None,
    freeze: FreezeOption = None,
    data: Annotated[
        str | None, text_option("DIR", "The dataset, for its N and ledger; with --model, also its form.")
    ] = None,
    variant: VariantOption = None,
    vocab_size: Annotated[int | None, count_option("With --model and no --data. Default: 30522.")] = None,
    labels: Annotated[
        str | None, text_option("A,B,…|FILE", "With --model and no --data: plan a classifier.")
    ] = None,
    out: Annotated[str | None, text_option("FILE", "Save the plan as JSON.")] = None,
    workspace: WorkspaceOption = None,
    as_json: AsJson = False,
) -> PlanResult:
    """Choose the model, batch size, steps and recipe for a privacy, data and compute budget."""
    return run(api.plan, show_plan, **locals())


def show_plan(result: PlanResult) -> None:
    budget = result["budget"]
    amounts = {
        "epsilon": f"ε = {budget['epsilon']:g}",
        "individuals": f"{budget['individuals']:,} individuals",
        "flops": f"{budget['flops'] or 0:g} FLOPs",
        "gpu_hours": f"{budget['gpu_hours'] or 0:g} h on {result['device']}",
    }
    if solved_for := budget["solved_for"]:
        console().print(f"A loss of {budget['target_loss']:g} needs {amounts[solved_for]}.\n", style="bold")
    compute = amounts["flops" if budget["flops"] else "gpu_hours"]
    console().print(f"Plan for {amounts['epsilon']}, {amounts['individuals']} and {compute}", style="bold")
    loss = "none: there is no law"
    if result["loss"] is not None:
        loss = f"{result['loss']:.3f} (90% interval {result['low']:.3f} to {result['high']:.3f})"
    length = f"{result['seq_len']:,} tokens"
    if (sequences := result.get("sequences_per_step", 1)) > 1:
        length += f", {sequences:,} sequences from each sampled individual"
    show_rows([("Model", _model(result)), ("Sequence length", length)])
    show_rows(_training_rows(result))
    optimizer = OptimizerSpec.model_validate(result["optimizer"]).title
    show_rows([("Optimizer", optimizer), ("Learning rate", _learning_rate(result)), ("Predicted loss", loss)])
    if result["paper_recipe"]:
        show_rows([("Expected gain", _gain(result))])
    show_rows([("Compute", _compute(result)), *_privacy_rows(result)])
    if result["lengths"]:
        _show_lengths(result)
    if rules := result.get("rules"):
        console().print("\nRules of thumb", style="bold")
        console().print("".join(f"  {rule}\n" for rule in rules))
    else:
        _show_alternatives(result)
    if result["plan"]:
        console().print(f"Saved to {result['plan']}")


def _model(result: PlanResult) -> str:
    text = f"{result['model']}, {show_count(result['params'])} parameters"
    if (shape := result["shape"]) and (start := shape["pretrained"]):
        trained = show_count(result["params"] - start.get("frozen_params", 0))
        if lora := start.get("lora"):
            text += f" (pretrained; {trained} trained, with an adapter of rank {lora['rank']})"
        else:
            text += f" (pretrained; frozen: {', '.join(show_frozen(start['frozen'])) or 'nothing'})"
    elif shape:
        text += (
            f" ({shape['variant']}; layers {shape['layers']}, heads {shape['heads']}, width {shape['width']})"
        )
    return text


def _learning_rate(result: PlanResult) -> str:
    text = show_power(result["learning_rate"])
    if schedule := result["schedule"]:
        text += f" after {schedule['warmup_steps']:,} warm-up steps, "
        text += f"falling 10× per {schedule['decay_steps']:,} steps"
    return text


def _gain(result: PlanResult) -> str:
    paper, budget = result["paper_recipe"] or {}, result["budget"]
    text = f"{result['gain']:.1%} on the paper's recipe ({paper['loss']:.3f}), which would "
    if paper["matching_compute"] is None:
        return text + "not catch up at any compute"
    return (
        text
        + f"need {paper['matching_compute'] / (budget['flops'] or budget['gpu_hours']):.2g} times the compute"
    )


def _compute(result: PlanResult) -> str:
    text = f"{result['flops']:.3g} FLOPs, {show_count(result['tokens_per_param'])} tokens per parameter"
    if (hours := result["gpu_hours"]) is not None:
        time = f"{show_count(hours)} hours" if hours >= 1 else show_duration(3600 * hours)
        text += f"; {time} on one {'CPU core' if result['device'] == 'cpu' else result['device']}"
        if share := result.get("assumed_share"):
            text += f", at an assumed {share:.0%} of its peak"
        else:
            text += ", if its batches run no faster than those timed"
    return text if result["cost"] is None else f"{text}, costing {result['cost']:,.2f}"


def _show_lengths(result: PlanResult) -> None:
    solved_for = result["budget"]["solved_for"]
    console().print("\nBest plan for each length", style="bold")
    rows = []
    for row in result["lengths"]:
        sizes = [f"{row['batch_size']:,}", f"{row['steps']:,}", f"{row['loss']:.3f}"]
        needs = [f"{row['needs']:g}"] if solved_for else []
        rows.append([f"{row['seq_len']:,}", row["model"], *sizes, *needs])
    show_table(["tokens", "model", "batch", "steps", "loss", *([solved_for] if solved_for else [])], rows)


def _show_alternatives(result: PlanResult) -> None:
    ranges = result["near_optimal"]
    near = {name: " to ".join(dict.fromkeys(map(show_count, ends))) for name, ends in ranges.items()}
    console().print(f"\nBest setting for each size, of {result['settings_ranked']:,} ranked", style="bold")
    notes = {result["smallest_near_optimal"]: "smallest within 1%", result["model"]: "the plan"}
    rows = [row for row in result["alternatives"] if row["measured"] or row["model"] in notes]
    width = max(len(row["model"]) for row in [*rows, {"model": "model"}])
    console().print(f"  {'model':<{width}}{'params':>9}{'batch':>13}{'steps':>11}{'loss':>8}")
    for row in rows:
        sizes = (
            f"{show_count(row['params']):>9}{row['batch_size']:>13,}{row['steps']:>11,}{row['loss']:>8.3f}"
        )
        console().print(f"  {row['model']:<{width}}{sizes}  {notes.get(row['model'], '')}".rstrip())
    doubled = ", ".join(
        f"{loss:.3f} with twice the {_BUDGETS[name]}" for name, loss in result["loss_if_doubled"].items()
    )
    best = _BUDGETS[result["worth_doubling"]] if result["worth_doubling"] else "nothing"
    within = f"{near['params']} parameters, batch {near['batch_size']}, {near['steps']} steps"
    console().print()
    show_rows([("Within 1% of best", within), ("Worth doubling", f"{best} (a loss of {doubled})")])


def show_account(result: AccountResult) -> None:
    rows = _privacy_rows(result, "This run alone" if "statement" in result else "Guarantee")
    swapped = "no bound here" if (epsilon := result["replace_one_epsilon"]) is None else f"ε = {epsilon}"
    rates = ", ".join(
        f"{100 * rate['true_positive_rate']:g}% at {100 * rate['false_positive_rate']:g}%"
        for rate in result["true_positive_rates"]
    )
    rows.insert(1, ("Replace-one", f"{swapped}, if one individual's text is replaced by another's"))
    rows = [*_training_rows(result), *rows, ("True positives", f"at most {rates} false positives")]
    if cap := result["max_batch_size"]:
        rows.insert(1, ("Largest batch", f"{cap:,}"))
    if "statement" not in result:
        show_rows(rows)
        return
    console().print(f"Every figure in {result['statement']} recomputes.", style="bold")
    show_rows([("Guarantee", "{}. {}".format(*headline_of(result)))])
    unit = show_unit(result["unit"])
    show_rows([("Run", f"{result['run']!r} on {result['dataset']!r} (individuals: {unit})"), *rows])
    updates = f"{result['updates']:,}, of {result['steps_charged']:,} steps charged"
    show_rows([("Updates", updates), *ledger_rows(result["ledger"])])
    declared = Declarations.model_validate({name: result.get(name) for name in Declarations.model_fields})
    show_rows(("Declared", sentence) for sentence in declared.sentences)
    console().print("This checks the arithmetic. It cannot show that the training was as described.")


def _training_rows(result: AccountResult | PlanResult) -> list[tuple[str, str]]:
    from dp_sweeps.privacy.mechanism import scheme_type

    noise = f"{result['noise_multiplier']} (noise-batch ratio {result['noise_batch_ratio']:.3g})"
    if (bands := result.get("bands", 1)) > 1:
        noise += f", correlated in {bands} bands"
    return [
        ("Batch size", f"{result['batch_size']:,}, by {scheme_type(result['sampling']).title}"),
        ("Steps", f"{result['steps']:,} ({show_count(result['passes'])} passes over the individuals)"),
        ("Noise multiplier", noise),
    ]


def _privacy_rows(result: AccountResult | PlanResult, label: str = "Guarantee") -> list[tuple[str, str]]:
    """ε, δ and the noise multiplier are printed in full: they were rounded before they were certified."""
    guarantee = f"ε = {result['epsilon']}, δ = {result['delta']}"
    advantage = f"true-positive rate at most false-positive rate + {result['membership_advantage']}"
    return [
        (label, f"{guarantee}, for each of {result['individuals']:,} individuals"),
        ("Certified by", f"{result['accountant']}, for training with or without any one individual's text"),
        ("Membership attack", advantage),
    ]
