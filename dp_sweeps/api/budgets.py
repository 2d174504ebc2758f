"""What a budget buys: `account`, `plan`, and the analyses behind the report."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from dp_sweeps.api.boundary import Data, checked, entry_point, path_of
from dp_sweeps.api.laws import AnyLaw, load_law
from dp_sweeps.api.results import AccountResult, BenchResult, PlanResult, Row, TrainResult
from dp_sweeps.api.shapes import AnyModel, named_model, shape_of
from dp_sweeps.spec.errors import InputError, RunError
from dp_sweeps.spec.numbers import Number, Numbers, parse_count, parse_number
from dp_sweeps.spec.settings import as_input_error
from dp_sweeps.store.files import StrPath, job_tempdir_warnings, locate
from dp_sweeps.store.workspace import Workspace

if TYPE_CHECKING:
    from pandas import DataFrame

    from dp_sweeps.privacy.mechanism import Mechanism


@entry_point
def account(
    *,
    individuals: Number | None = None,
    batch_size: Number | None = None,
    steps: Number | None = None,
    delta: Number | None = None,
    epsilon: Number | None = None,
    noise_multiplier: Number | None = None,
    sampling: str | None = None,
    max_batch_size: Number | None = None,
    bands: Number | None = None,
    statement: StrPath | TrainResult | None = None,
) -> AccountResult:
    """The ε of a noise multiplier, or the least noise multiplier for an ε. Give one of the two.

    The returned ε is an upper bound, for exactly the returned batch size, steps and noise multiplier.
    `sampling` is "poisson" (the default), "deterministic", "truncated-poisson", whose `max_batch_size`
    defaults to one that costs almost nothing, or "cyclic-poisson", whose noise is correlated in `bands`.

    Or give only `statement`, a privacy statement's JSON file or the result of `train`, to recompute it. A
    `RunError` names each figure that does not hold, or each file of the model beside it that was changed.
    """
    from dp_sweeps.privacy.accountant import (
        certify,
        guarantee_warnings,
        replace_one_epsilon,
        true_positive_rates,
    )
    from dp_sweeps.privacy.calibration import calibrate
    from dp_sweeps.privacy.mechanism import Mechanism, truncation_warnings

    sizes = {"individuals": individuals, "batch_size": batch_size, "steps": steps}
    if statement is not None:
        others = (*sizes.values(), delta, epsilon, noise_multiplier, sampling, max_batch_size, bands)
        if any(other is not None for other in others):
            raise InputError("--statement takes every figure from its file. Give no other option with it.")
        return _check_statement(statement["statement"] if isinstance(statement, Mapping) else statement)
    if delta is None or None in sizes.values():
        missing = [name for name, value in (sizes | {"delta": delta}).items() if value is None]
        flags = ", ".join("--" + name.replace("_", "-") for name in missing)
        raise InputError(f"Missing {flags}. To check a privacy statement, give --statement FILE instead.")
    if (epsilon is None) == (noise_multiplier is None):
        raise InputError("Give exactly one of --epsilon and --noise-multiplier; the other is the answer.")
    delta = parse_number(delta)
    with as_input_error("Cannot account"):
        given = {"sampling": sampling, "max_batch_size": max_batch_size, "bands": bands}
        sampler = {name: value for name, value in given.items() if value is not None}
        mechanism = Mechanism.with_defaults(delta, **sizes, **sampler, noise_multiplier=noise_multiplier or 0)
    if epsilon is not None:
        mechanism, guarantee = calibrate(mechanism, parse_number(epsilon), delta)
    elif mechanism.noise_multiplier == 0:
        raise InputError("A noise multiplier of 0 gives no privacy: ε is infinite.")
    else:
        guarantee = certify(mechanism, delta)
    warnings = guarantee_warnings(guarantee, mechanism.individuals) + truncation_warnings(mechanism, delta)
    figures = {
        "replace_one_epsilon": replace_one_epsilon(mechanism, guarantee),
        "true_positive_rates": [rate.model_dump() for rate in true_positive_rates(mechanism, guarantee)],
    }
    return _account(guarantee.model_dump() | figures, mechanism, warnings)


def _check_statement(file: StrPath) -> AccountResult:
    from dp_sweeps.privacy.statement import JSON_FILE
    from dp_sweeps.privacy.verification import compare_files, has_weights, listing, verify_statement

    given = locate(file)
    is_folder = not given.is_file() and (given / JSON_FILE).is_file()
    path = given / JSON_FILE if is_folder else given
    statement, headline, warnings = verify_statement(path)
    is_of_records = path.name.endswith(
        f".{JSON_FILE}"
    )  # Generated text's statement lies away from its model.
    if is_folder or (has_weights(path.parent) and not is_of_records):
        compared = compare_files(statement, path.parent)
        if wrong := list(dict.fromkeys(compared.weights_at_fault + compared.changed)):
            raise RunError(
                f"The figures in {path} recompute, but the folder is not the model that it was made for. "
                f"These files are changed, absent or extra: {listing(wrong)}. Restore it as `dp-sweeps "
                "train` exported it."
            )
        warnings += compared.warnings(path.parent)
    elif not is_of_records:
        warnings.append(f"The model is absent from {path.parent}, so its files were not checked.")
    figures = statement.model_dump(mode="json", exclude={"mechanism", "notices"})
    figures |= {"statement": str(path), "headline": headline.model_dump()}
    return _account(figures, statement.mechanism, [*statement.notices, *warnings])


def _account(figures: Row, mechanism: "Mechanism", warnings: list[str]) -> AccountResult:
    derived = {"noise_batch_ratio": mechanism.noise_batch_ratio, "passes": mechanism.passes}
    return cast(AccountResult, figures | mechanism.reported | derived | {"warnings": warnings})


@entry_point
def plan(
    law: AnyLaw | None = None,
    *,
    delta: Number,
    epsilon: Number | None = None,
    individuals: Number | None = None,
    flops: Number | None = None,
    gpu_hours: Number | None = None,
    target_loss: Number | None = None,
    price: Number | None = None,
    device: str | None = None,
    throughput: StrPath | BenchResult | None = None,
    max_params: Number | None = None,
    max_steps: Number | None = None,
    min_batch_size: Number = 1,
    sampling: str | None = None,
    bands: Number | None = None,
    optimizer: str | Mapping[str, Any] | None = None,
    memory: Number | None = None,
    seq_len: Number | None = None,
    sequences_per_individual: Number = 1,
    model: AnyModel | None = None,
    lora: Number | None = None,
    freeze: str | Sequence[str] | None = None,
    data: Data | None = None,
    variant: str | None = None,
    vocab_size: Number | None = None,
    labels: StrPath | Sequence[str | int] | None = None,
    out: StrPath | None = None,
    workspace: StrPath | None = None,
) -> PlanResult:
    """The model, batch size and steps with the least predicted loss, and their certified ε.

    Give `epsilon`, `individuals`, and `flops` or `gpu_hours`. With `target_loss`, leave one of the three
    out to find the least of it that is enough. `throughput` is the result of `bench`, or a file of it.
    Where the law has several sequence lengths, the best is chosen too, unless `seq_len` fixes it.
    So are `sampling`, `bands` and `optimizer`, among those that the law measured. `memory`, one device's in
    GB, limits the bands. `device` is one that was measured, or a common card's name.

    In place of a law, `model` gives a plan from rules of thumb, which predicts no loss. It is a size, a
    Hugging Face name or folder, or a spec's `{"pretrained": …}`; `lora` is an adapter's rank. The prepared
    dataset `data` gives the length, vocabulary, labels and, if it is sensitive, the individuals. With or
    without a law, the plan is then made to suit that dataset's ledger.
    """
    from dp_sweeps.planning.plan import check_plan_path, write_plan
    from dp_sweeps.planning.planner import best_plan, suited
    from dp_sweeps.planning.request import Request
    from dp_sweeps.planning.rules import plan_by_rule
    from dp_sweeps.planning.speed import read_bench

    if law is None and model is None:
        raise InputError("Give a law, such as starter; or --model, for a plan from rules of thumb.")
    of_model = (model, lora, freeze, variant, vocab_size, labels)
    if law is not None and any(each is not None for each in of_model):
        raise InputError(
            "A law chooses among its own models. Leave out either the law, or --model, --lora, --freeze, "
            "--variant, --vocab-size and --labels."
        )
    dataset, history = None, []
    if data is not None:
        from dp_sweeps.data.dataset import Dataset
        from dp_sweeps.ledger.pointer import ledger_of

        dataset = Dataset.open(path_of(data))
        if not dataset.manifest.public:
            individuals = dataset.manifest.train.individuals if individuals is None else individuals
            history = ledger_of(Workspace.at(workspace), dataset.path).history()
    request = checked(Request, "Cannot plan", locals())
    path = None if out is None else check_plan_path(locate(out))
    bench = None
    if throughput is not None:
        bench = read_bench(throughput if isinstance(throughput, Mapping) else locate(throughput))
    if model is not None:
        from dp_sweeps.data.cells import read_labels

        said: list[str] = []
        shape = shape_of(
            named_model(model, lora, freeze),
            dataset,
            said,
            variant=variant,
            seq_len=request.seq_len,
            vocab_size=None if vocab_size is None else parse_count(vocab_size),
            labels=() if labels is None else read_labels(labels),
        )
        tokenizer = dataset.manifest.tokenizer if dataset else None
        made = suited(lambda asked: plan_by_rule(shape, tokenizer, asked, bench), request, history)
        made = made.model_copy(update={"warnings": made.warnings + said})
    elif law is not None:
        fitted = load_law(law, workspace)
        made = suited(lambda asked: best_plan(fitted, asked, bench), request, history)
        made = made.model_copy(update={"law": fitted.address})
    if path:
        write_plan(path, made)
    warnings = [*made.warnings, *job_tempdir_warnings(path)]
    return cast(PlanResult, made.as_json() | {"plan": path and str(path), "warnings": warnings})


@entry_point
def analysis(
    name: str,
    law: AnyLaw | None = None,
    *,
    epsilons: Numbers = None,
    delta: Number | None = None,
    individuals: Numbers = None,
    flops: Numbers = None,
    seq_len: Number | None = None,
    workspace: StrPath | None = None,
) -> "DataFrame":
    """One of the report's analyses as a table, over the given budgets or ones that suit the law.

    `doubling` and `membership` need no law. The others are `allocation`, `best_loss`, `saturation`,
    `tokens_per_param`, `baselines`, `noiseless`, `batch_sizes`, `batch_effect`, `lengths` and `explorer`.
    """
    from dp_sweeps.planning.analyses import analysis_named
    from dp_sweeps.planning.budget_grid import BudgetGrid

    compute = analysis_named(name)
    fitted = None if law is None else load_law(law, workspace, seq_len)
    return compute(BudgetGrid(fitted, epsilons=epsilons, delta=delta, individuals=individuals, flops=flops))
