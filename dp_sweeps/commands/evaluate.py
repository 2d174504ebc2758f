"""`evaluate`: a language model's held-out loss and linear probe, or a classifier's accuracy."""

import time
from typing import Any, cast

from dp_sweeps.checks import EvaluateOptions
from dp_sweeps.commands.command import InWorkspace, Warned
from dp_sweeps.commands.terminal import console, say, show_rows
from dp_sweeps.options import DataPaths, Device, ModelPath, argument, option
from dp_sweeps.spec.errors import RunError
from dp_sweeps.spec.numbers import show_count
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import locate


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


class EvaluateCommand(EvaluateOptions, InWorkspace):
    """Measure a language model's held-out loss and linear probe, or a classifier's accuracy.

    The loss on chats is that of the assistant's tokens. For files of text, `public` must be given. A result
    on sensitive text needs `allow_sensitive`, and makes the total in that text's ledger infinite.
    """

    positional = ("model", "data")

    model: ModelPath = argument("MODEL", "A folder, s3:// address, models:/NAME@ALIAS or Hugging Face name.")
    data: DataPaths = option("A prepared dataset; or a file, folder or glob. Repeat it for several.")
    device: Device = option("Where to run the model.", "auto")

    def run(self) -> EvaluateResult:
        from dp_sweeps.checks.evaluate import measure
        from dp_sweeps.commands.fetching import fetched
        from dp_sweeps.data.dataset import is_dataset
        from dp_sweeps.tracking.mirror import log_evaluation

        options = self
        if self.allow_sensitive and self.public is None and not is_dataset(locate(self.data[0])):
            options = self.changed(public=False)
        started = time.time()
        model = fetched(self.model, self.home, hub=True)
        result: dict[str, Any] = dict.fromkeys(EvaluateResult.__annotations__)
        result |= measure(model, self.data, options, Execution(device=self.device), self.home)
        if result["public"]:
            try:
                result["mlflow_run"] = log_evaluation(self.home, result, started)
            except RunError as error:
                result["warnings"].append(str(error))
        return cast(EvaluateResult, result)

    def run_in_terminal(self) -> EvaluateResult:
        with console(stderr=True).status("Evaluating"):
            return self.run()

    @staticmethod
    def show(result: EvaluateResult) -> None:
        rows = {"Model": f"{result['objective']}, {show_count(result['params'])} parameters"}
        if result["loss"] is not None:
            error = "" if result["loss_error"] is None else f" ± {result['loss_error']:.3f}"
            kind = "token" if result["perplexity"] else "masked token"
            rows["Loss"] = f"{result['loss']:.3f}{error} nats for each {kind}"
            rows["Loss"] += f" (perplexity {result['perplexity']:,.1f})" if result["perplexity"] else ""
            rows["Measured on"] = f"{result['tokens']:,} tokens, in windows of up to {result['seq_len']:,}"
        if result["accuracy"] is not None:
            is_probe = result["macro_f1"] is None
            rows["Probe accuracy" if is_probe else "Accuracy"] = (
                f"{result['accuracy']:.1%} (90% interval {result['accuracy_low']:.1%} to "
                f"{result['accuracy_high']:.1%}); {result['examples']:,} texts, {result['classes']:,} classes"
            )
            commonest = f"{result['majority_accuracy']:.1%} for the commonest class"
            if is_probe:
                rows["Baselines"] = f"{result['untrained_accuracy']:.1%} with untrained weights, {commonest}"
            else:
                rows |= {"Macro-F1": f"{result['macro_f1']:.3f}", "Baseline": commonest}
        for name, value in result.items():  # A task may report metrics of its own.
            if name not in EvaluateResult.__annotations__:
                rows[name.replace("_", " ").capitalize()] = f"{value:.4g}"
        if result["mlflow_run"]:
            rows["MLflow"] = f"run {result['mlflow_run']} of the experiment evaluations"
        say(f"{result['model']} on {result['data']}", style="bold")
        show_rows(rows.items(), 16)
