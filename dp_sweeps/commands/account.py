"""`account`: between a noise multiplier and ε, and the check of a privacy statement."""

from typing import TYPE_CHECKING, Annotated, cast

from pydantic import PlainValidator

from dp_sweeps.commands.command import Command, MechanismKeys, Row, say, show_rows
from dp_sweeps.commands.ledger import headline_of, ledger_rows
from dp_sweeps.commands.prepare import show_unit
from dp_sweeps.options import BANDS_HELP, DELTA_HELP, INDIVIDUALS_HELP, Form, option, path_or_result
from dp_sweeps.spec import AnyCase, Count, InputError, NonNegative, Real, RunError, as_input_error, flag
from dp_sweeps.spec.numbers import show_count
from dp_sweeps.spec.run import Bands, Declarations, Sampling
from dp_sweeps.store.files import Location, locate

if TYPE_CHECKING:
    from dp_sweeps.privacy.mechanism import Mechanism

StatementPath = Annotated[
    str, PlainValidator(path_or_result(train="statement")), Form("StrPath | TrainResult", "FILE")
]


class CertifiedKeys(MechanismKeys):
    membership_advantage: float
    method: str
    discretization: float | None
    adjacency: str
    accountant: str
    noise_batch_ratio: float
    passes: float


class AccountResult(CertifiedKeys, total=False):
    replace_one_epsilon: float | None
    true_positive_rates: list[Row]
    # These further keys come with a `statement`.
    statement: str
    headline: Row
    composed_epsilon: float | None
    clip_norm: float | None
    trained: Row | None
    counts: list[Row]
    held_out: int
    score: Row | None
    generator: str | None
    files: dict[str, str]
    other_people: bool
    one_record_each: bool
    accept_doubts: bool
    public_tokenizer: bool
    public_prompts: bool
    run: str
    dataset: str
    unit: str
    sampling_rate: float
    most_steps_joined: int
    truncation_chance: float
    steps_charged: int
    updates: int
    software: dict[str, str]
    released: list[str]
    weights_sha256: str
    starting_weights: Row | None
    not_covered: list[str]
    ledger: Row


class AccountCommand(Command):
    """Turn a noise multiplier into ε, or ε into a noise multiplier, or check a privacy statement.

    The returned ε is an upper bound, for exactly the returned batch size, steps and noise multiplier. For a
    statement, a `RunError` names each figure that does not hold, or each file of its model that was changed.
    """

    individuals: Count | None = option(INDIVIDUALS_HELP, None)
    batch_size: Count | None = option("Expected examples in one optimizer step, B.", None)
    steps: Count | None = option("Optimizer steps, T.", None)
    delta: Real | None = option(DELTA_HELP, None)
    epsilon: Real | None = option("Find the least noise that gives this ε.", None)
    noise_multiplier: NonNegative | None = option("Find the ε that this noise gives.", None)
    sampling: Annotated[Sampling, AnyCase] | None = option("How batches are drawn. Default: poisson.", None)
    max_batch_size: Count | None = option(
        "The cap of truncated-poisson. Default: one that costs almost nothing.", None
    )
    bands: Bands | None = option(f"{BANDS_HELP} Default: 1.", None)
    statement: StatementPath | None = option(
        "Recompute a privacy statement, or check a model's folder. It takes no other option.", None
    )

    def run(self) -> AccountResult:
        if self.statement is None:
            return self._calculated()
        if self.model_fields_set != {"statement"}:
            raise InputError(
                f"{flag('statement')} takes every figure from its file. Give no other option with it."
            )
        return _checked(locate(self.statement))

    def _calculated(self) -> AccountResult:
        from dp_sweeps.privacy.accountant import (
            certify,
            guarantee_warnings,
            replace_one_epsilon,
            true_positive_rates,
        )
        from dp_sweeps.privacy.calibration import calibrate
        from dp_sweeps.privacy.mechanism import Mechanism, truncation_warnings

        needed = ("individuals", "batch_size", "steps", "delta")
        missing = [flag(name) for name in needed if getattr(self, name) is None]
        if missing or self.delta is None:
            raise InputError(
                f"Missing {', '.join(missing)}. To check a privacy statement, give {flag('statement')} "
                "instead."
            )
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise InputError(
                f"Give exactly one of {flag('epsilon')} and {flag('noise_multiplier')}; the other is the "
                "answer."
            )
        with as_input_error("Cannot account"):
            mechanism = Mechanism.with_defaults(self.delta, **{"noise_multiplier": 0} | self.given(Mechanism))
        if self.epsilon is not None:
            mechanism, guarantee = calibrate(mechanism, self.epsilon, self.delta)
        elif mechanism.noise_multiplier == 0:
            raise InputError("A noise multiplier of 0 gives no privacy: ε is infinite.", "noise_multiplier")
        else:
            guarantee = certify(mechanism, self.delta)
        warnings = guarantee_warnings(guarantee, mechanism.individuals) + truncation_warnings(
            mechanism, self.delta
        )
        figures = {
            "replace_one_epsilon": replace_one_epsilon(mechanism, guarantee),
            "true_positive_rates": [rate.model_dump() for rate in true_positive_rates(mechanism, guarantee)],
        }
        return _result(guarantee.model_dump() | figures, mechanism, warnings)

    @staticmethod
    def show(result: AccountResult) -> None:
        rows = privacy_rows(result, "This run alone" if "statement" in result else "Guarantee")
        swapped = "no bound here" if (epsilon := result["replace_one_epsilon"]) is None else f"ε = {epsilon}"
        rows.insert(1, ("Replace-one", f"{swapped}, if one individual's text is replaced by another's"))
        rows = [*training_rows(result), *rows]
        for rate in result["true_positive_rates"]:
            wrong, right = (f"{100 * rate[f'{kind}_positive_rate']:g}%" for kind in ("false", "true"))
            rows.append(
                ("", f"One who wrongly flags {wrong} of outsiders can identify at most {right} of insiders.")
            )
        if cap := result["max_batch_size"]:
            rows.insert(1, ("Largest batch", f"{cap:,}"))
        for each in result.get("side_releases", ()):
            rows.append(("Side release", f"{each['name']}, with noise multiplier {each['noise_multiplier']}"))
        if "statement" not in result:
            show_rows(rows)
            return
        say(f"Every figure in {result['statement']} recomputes.", style="bold")
        show_rows([("Guarantee", "{}. {}".format(*headline_of(result)))])
        unit = show_unit(result["unit"])
        show_rows([("Run", f"{result['run']!r} on {result['dataset']!r} (individuals: {unit})"), *rows])
        updates = f"{result['updates']:,}, of {result['steps_charged']:,} steps charged"
        show_rows([("Updates", updates), *ledger_rows(result["ledger"])])
        declared = Declarations.model_validate({name: result.get(name) for name in Declarations.model_fields})
        show_rows(("Declared", sentence) for sentence in declared.sentences)
        say("This checks the arithmetic. It cannot show that the training was as described.")


def _checked(given: Location) -> AccountResult:
    from dp_sweeps.privacy.statement import JSON_FILE
    from dp_sweeps.privacy.verification import compare_files, has_weights, listing, verify_statement

    is_folder = not given.is_file() and (given / JSON_FILE).is_file()
    path = given / JSON_FILE if is_folder else given
    statement, headline, warnings = verify_statement(path)
    # The statement of generated text lies away from its model.
    is_of_records = path.name.endswith(f".{JSON_FILE}")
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
    return _result(figures, statement.mechanism, [*statement.notices, *warnings])


def _result(figures: Row, mechanism: "Mechanism", warnings: list[str]) -> AccountResult:
    derived = {"noise_batch_ratio": mechanism.noise_batch_ratio, "passes": mechanism.passes}
    return cast(AccountResult, figures | mechanism.reported | derived | {"warnings": warnings})


def training_rows(result: CertifiedKeys) -> list[tuple[str, str]]:
    from dp_sweeps.privacy.mechanism import scheme_type

    noise = f"{result['noise_multiplier']} (noise-batch ratio {result['noise_batch_ratio']:.3g})"
    if result["bands"] > 1:
        noise += f", correlated over {result['bands']} steps so that it partly cancels"
    return [
        ("Batch size", f"{result['batch_size']:,}, by {scheme_type(result['sampling']).title}"),
        ("Steps", f"{result['steps']:,} ({show_count(result['passes'])} passes over the individuals)"),
        ("Noise multiplier", noise),
    ]


def privacy_rows(result: CertifiedKeys, label: str = "Guarantee") -> list[tuple[str, str]]:
    """ε, δ and the noise multiplier are printed in full: they were rounded before they were certified."""
    guarantee = f"ε = {result['epsilon']}, δ = {result['delta']}"
    attack = (
        "An attacker can flag the people in the data more often than outsiders by at most "
        f"{100 * result['membership_advantage']:g} percentage points."
    )
    return [
        (label, f"{guarantee}, for each of {result['individuals']:,} individuals (people, or records)"),
        (
            "Upper bound from",
            f"{result['accountant']}, for training with or without any one individual's text",
        ),
        ("Attacks", attack),
    ]
