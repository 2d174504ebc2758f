"""`demo`: `auto` at toy size, on text that needs no download."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from unittest.mock import patch

from dp_sweeps.commands.auto import AutoCommand, AutoProgress, AutoResult
from dp_sweeps.commands.auto.output import narrating
from dp_sweeps.commands.command import InWorkspace, Row, Warned, say
from dp_sweeps.commands.plan import PlanResult
from dp_sweeps.commands.train import TrainResult
from dp_sweeps.options import AnyPaths, Name, argument, callback, option
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.workspace import STATE_VARIABLE

_BUDGET: dict[str, Any] = {"epsilon": 8.0, "delta": 1e-6, "flops": 5e11, "sequences_per_individual": 4}
_FROM_SCRATCH: dict[str, Any] = {"variant": "decoder", "seq_len": 16}  # A pretrained model needs a download.
_NOTE = (
    "This law is a demonstration. It comes from toy models trained for seconds on 16-token sequences, "
    "so do not plan a real run with it."
)
# The first shares a GPU, if there is one. Compiling would take longer than these runs do.
_SWEEP = {"execution.gpus_per_worker": 0.25, "execution.compile": False, "name": "demo", "note": _NOTE}


class DemoResult(Warned):
    law: str
    model_uri: str | None
    report: str
    curves: str
    cells: list[Row]
    unigram_loss: float | None
    plan: PlanResult
    train: TrainResult
    statement: str
    mlflow_ui: str
    mlflow_page: str | None


class DemoCommand(InWorkspace):
    """Go from text to a law, a plan and a private model, at toy size, in a few minutes.

    About the first 12 MB of the text are used. A third of it is set aside, to stand in for sensitive text.
    """

    positional = ("data",)
    narrates = True

    data: AnyPaths = option(
        "Public text. Default: the standard library's and torch's docstrings.", (), metavar="FILE..."
    )
    more: AnyPaths = argument(
        "", "", (), only="terminal"
    )  # A shell turns `--data *.txt` into many arguments.
    text_column: Name | None = option("The text's column. Default: text.", None)
    progress: Callable[[AutoProgress], None] = callback("As for `auto`.")

    def run(self) -> DemoResult:
        from dp_sweeps.data.stand_in import set_aside, write_corpus
        from dp_sweeps.tracking.client import ui_command

        results = {}

        def watch(update: AutoProgress) -> None:
            if "result" in update:
                results[update["stage"]] = update["result"]
            self.progress(update)

        with TemporaryDirectory(prefix="dp-sweeps-") as scratch:
            corpus, public, messages = (
                Path(scratch, f"{name}.jsonl") for name in ("docstrings", "public", "messages")
            )
            inputs = [*self.data, *self.more]
            if not inputs:
                write_corpus(corpus)
            warnings = set_aside(inputs or [corpus], self.text_column, public, messages)
            # These messages are public, and their ids are serial. Keep them apart from real datasets.
            state = scratch if isinstance(self.home.root, S3Path) else str(self.home.root / "demo-state")
            with patch.dict(os.environ, {STATE_VARIABLE: state}):
                trained = self._auto(messages, public, watch)
        swept = results["sweep"]
        return {
            "law": results["fit"]["law"],
            "model_uri": results["fit"]["model_uri"],
            "report": str(trained["report"]),
            "curves": swept["curves"],
            "cells": swept["cells"],
            "unigram_loss": swept["unigram_loss"],
            "plan": results["plan"],
            "train": results["train"],
            "statement": trained["statement"],
            "mlflow_ui": ui_command(self.home, str(Path(sys.executable).with_name("mlflow"))),
            "mlflow_page": swept.get("mlflow_page"),
            "warnings": list(dict.fromkeys(warnings + trained["warnings"])),
        }

    def _auto(self, messages: Path, public: Path, progress: Callable[[AutoProgress], None]) -> AutoResult:
        from dp_sweeps import cluster

        with cluster.connected():
            cpus, gpus = (sum(node.get(kind, 0) for node in cluster.nodes()) for kind in ("CPU", "GPU"))
            device = "cuda" if gpus >= 2 else "cpu"
            auto = AutoCommand.of(
                sensitive=messages,
                public_text=public,
                user_column="author",
                name="demo-messages",
                register="demo-model",
                **_BUDGET,
                **_FROM_SCRATCH,
                sweep_overrides=_SWEEP,
                overrides={"execution.device": device, "execution.compile": False, "log_every": 80},
                workers=min(2, cpus),
                yes=True,
                again=True,
                workspace=self.home.root,
                progress=progress,
            )
            return cast(AutoResult, auto.run())

    def run_in_terminal(self) -> DemoResult:
        with narrating() as watch:
            return self.changed(progress=watch).run()

    @staticmethod
    def show(result: DemoResult) -> None:
        say(
            "\nDone. A law this small is a demonstration: sweep real model sizes before you plan a real run.",
            style="bold",
        )
        say(f"The report, for a browser: {result['report']}")
        if result["mlflow_page"]:
            say("To see the sweep's runs in MLflow, start its server, unless you have your own:")
            say(f"  {result['mlflow_ui']}")
            say(f"Then open {result['mlflow_page']}")
