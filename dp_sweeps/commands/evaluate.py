"""`evaluate`: a language model's held-out loss and linear probe, or a classifier's accuracy."""

import time
from typing import Any, cast

from dp_sweeps.checks import EvaluateOptions
from dp_sweeps.commands.command import InWorkspace, Row, Warned, console, say, show_rows
from dp_sweeps.commands.prepare import PrepareCommand, name_of
from dp_sweeps.options import DataPaths, Device, ModelPath, argument, option
from dp_sweeps.preparation.options import Columns, Owners
from dp_sweeps.spec import InputError, RunError, flag, show_count
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import locate

_WITH_EPSILON = ("delta", "name", "again")


class EvaluateResult(Warned):
    model: str
    objective: str
    params: int
    data: str
    public: bool
    seq_len: int
    mask_rate: float | None
    loss: float | None
    loss_error: float | None
    perplexity: float | None
    bits_per_byte: float | None  # of a decoder. Unlike the loss, it compares between tokenizers.
    sequences: int | None
    tokens: int | None
    accuracy: float | None
    accuracy_low: float | None
    accuracy_high: float | None
    macro_f1: float | None
    majority_accuracy: float | None
    untrained_accuracy: float | None
    examples: int | None
    classes: int | None
    mlflow_run: str | None
    score: Row | None  # With an ε, this and the rest take the place of all the exact figures.
    run: str | None  # its name in the ledger
    unit: str | None
    mechanism: Row | None
    declared: list[str] | None  # what rests on the operator's word
    epsilon: float | None
    delta: float | None
    headline: Row | None  # all that the text has spent


class EvaluateCommand(EvaluateOptions, Owners, InWorkspace):
    """Measure a language model's held-out loss and linear probe, or a classifier's accuracy.

    The loss on chats is that of the assistant's tokens. For files of text, `public` must be given. Sensitive
    text needs `epsilon`, which its ledger is charged. Or it needs `allow_sensitive`, which gives exact
    figures and makes that ledger's total infinite.
    """

    positional = ("model", "data")

    model: ModelPath = argument("MODEL", "A folder, s3:// address, models:/NAME@ALIAS or Hugging Face name.")
    data: DataPaths = option("A prepared dataset; or a file, folder or glob. Repeat it for several.")
    name: str | None = option("With an ε: the files' name in the ledger. Default: the first one's.", None)
    device: Device = option("Where to run the model.", "auto")

    def run(self) -> EvaluateResult:
        from dp_sweeps.checks.evaluate import measure
        from dp_sweeps.commands.fetching import fetched
        from dp_sweeps.tracking.mirror import log_evaluation

        result: dict[str, Any] = dict.fromkeys(EvaluateResult.__annotations__)
        if self.epsilon:
            return cast(EvaluateResult, result | self._private_score())
        if unused := [name for name in (*Owners.model_fields, *_WITH_EPSILON) if getattr(self, name)]:
            raise InputError(f"{flag(unused[0])} is for a private score, so it needs {flag('epsilon')}.")
        started = time.time()
        model = fetched(self.model, self.home, hub=True)
        result |= measure(model, self.data, self, Execution(device=self.device), self.home)
        if result["public"]:
            try:
                result["mlflow_run"] = log_evaluation(self.home, result, started)
            except RunError as error:
                result["warnings"].append(str(error))
        return cast(EvaluateResult, result)

    def _private_score(self) -> dict[str, Any]:
        from dp_sweeps.checks.evaluate import described
        from dp_sweeps.checks.private_evaluation import measure_privately
        from dp_sweeps.checks.scoring import SEQ_LEN, Scorer
        from dp_sweeps.commands.fetching import fetched
        from dp_sweeps.data.dataset import Dataset, is_dataset
        from dp_sweeps.training.placement import Placement

        if self.public or self.allow_sensitive:
            exact = flag("public" if self.public else "allow_sensitive", True)
            raise InputError(f"{exact} gives exact figures, and {flag('epsilon')} private ones. Give one.")
        reading = self.given(Columns) | self.given(Owners)
        with fetched(self.model, self.home, hub=True) as model:
            scorer = Scorer.load(model, Placement.of(Execution(device=self.device)).device)
            folder = locate(self.data[0])
            if len(self.data) > 1 or not is_dataset(folder):
                folder = self.home.root / "evaluated" / name_of(self.data[0], self.name)
                labels = (scorer.classes or None) if self.task.takes_labels else None
                settings = {"tokenizer": model.address, "seq_len": scorer.length(self.seq_len, SEQ_LEN)}
                PrepareCommand.of(
                    inputs=self.data, out=folder, public=False, labels=labels, **settings, **reading
                ).run()
            elif any(reading.values()) or self.name:
                raise InputError(f"{folder} is prepared already, with its own columns, individuals and name.")
            dataset = Dataset.open(folder)
            length = scorer.length(self.seq_len, dataset.manifest.seq_len)
            about = described(scorer, model, self.data, length, self) | {"public": False}
            return about | measure_privately(scorer, model, dataset, length, self, self.home)

    def run_in_terminal(self) -> EvaluateResult:
        with console(stderr=True).status("Evaluating"):
            return self.run()

    @staticmethod
    def show(result: EvaluateResult) -> None:
        rows = {"Model": f"{result['objective']}, {show_count(result['params'])} parameters"}
        if result["score"]:
            rows |= _score_rows(result)
        if result["loss"] is not None:
            error = "" if result["loss_error"] is None else f" ± {result['loss_error']:.3f}"
            kind = "token" if result["perplexity"] else "masked token"
            rows["Loss"] = f"{result['loss']:.3f}{error} nats for each {kind}"
            rows["Loss"] += f" (perplexity {result['perplexity']:,.1f})" if result["perplexity"] else ""
            if result["bits_per_byte"]:
                rows["Bits per byte"] = f"{result['bits_per_byte']:.3f}, which compares between tokenizers"
            rows["Measured on"] = f"{result['tokens']:,} tokens, in windows of up to {result['seq_len']:,}"
        if result["accuracy"] is not None:
            is_probe = result["macro_f1"] is None
            rows["With a linear head" if is_probe else "Accuracy"] = (
                f"{result['accuracy']:.1%} (90% interval {result['accuracy_low']:.1%} to "
                f"{result['accuracy_high']:.1%}); {result['examples']:,} texts, {result['classes']:,} classes"
            )
            commonest = f"{result['majority_accuracy']:.1%} for the commonest class"
            if is_probe:
                rows["Baselines"] = f"{result['untrained_accuracy']:.1%} with untrained weights, {commonest}"
            else:
                rows |= {"Macro-F1": f"{result['macro_f1']:.3f}", "Baseline": commonest}
        elif result["macro_f1"] is not None:
            rows["Macro-F1"] = f"{result['macro_f1']:.3f}"
        for name, value in result.items():  # A task may report metrics of its own.
            if name not in EvaluateResult.__annotations__:
                rows[name.replace("_", " ").capitalize().replace(" f1", "-F1")] = f"{value:.4g}"
        if result["mlflow_run"]:
            rows["MLflow"] = f"run {result['mlflow_run']} of the experiment evaluations"
        say(f"{result['model']} on {result['data']}", style="bold")
        show_rows(rows.items(), 16)


def _score_rows(result: Any) -> dict[str, str]:
    from dp_sweeps.privacy.score import Score
    from dp_sweeps.privacy.statement_text import protected
    from dp_sweeps.privacy.summary import Headline

    people = f"{result['mechanism']['individuals']:,} {protected(result['unit'])}"
    cost = f"ε = {result['epsilon']:g}, δ = {result['delta']:g}, for each of {people}"
    return {
        "Score": Score.model_validate(result["score"]).sentence.replace("held-out", "these"),
        "Guarantee": " ".join([f"{cost}.", *result["declared"]]),
        "Their total": Headline.model_validate(result["headline"]).figures,
    }
