"""`demo`: `auto` at toy size, on text that needs no download."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast
from unittest.mock import patch

from dp_sweeps.api.automatic import auto
from dp_sweeps.api.boundary import entry_point, listed
from dp_sweeps.api.results import AutoProgress, AutoResult, DemoResult
from dp_sweeps.store.files import StrPath
from dp_sweeps.store.s3 import S3Path
from dp_sweeps.store.state import STATE_VARIABLE

_BUDGET: dict[str, Any] = {"epsilon": 8.0, "delta": 1e-6, "flops": 5e11, "sequences_per_individual": 4}
_NOTE = (
    "This law is a demonstration. It comes from toy models trained for seconds on 16-token sequences, "
    "so do not plan a real run with it."
)
# The first shares a GPU, if there is one. Compiling would take longer than these runs do.
_SWEEP = {"execution.gpus_per_worker": 0.25, "execution.compile": False, "name": "demo", "note": _NOTE}


@entry_point
def demo(
    data: StrPath | Sequence[StrPath] = (),
    *,
    text_column: str | None = None,
    workspace: StrPath | None = None,
    progress: Callable[[AutoProgress], None] = lambda update: None,
) -> DemoResult:
    """Prepare, sweep, fit, register and plan, then train that plan privately on two workers, in minutes.

    `data` is public text, of which about the first 12 MB are used. The default is the docstrings of the
    standard library and torch. A third of it is set aside at the start, to stand in for sensitive text.
    `progress` is `auto`'s.
    """
    from dp_sweeps import cluster
    from dp_sweeps.data.stand_in import set_aside, write_corpus
    from dp_sweeps.store.workspace import Workspace
    from dp_sweeps.tracking.client import ui_command

    home, results = Workspace.at(workspace), {}

    def watch(update: AutoProgress) -> None:
        if "result" in update:
            results[update["stage"]] = update["result"]
        progress(update)

    with TemporaryDirectory(prefix="dp-sweeps-") as texts:
        corpus, public, messages = (
            Path(texts, f"{name}.jsonl") for name in ("docstrings", "public", "messages")
        )
        if not (inputs := listed(data)):
            write_corpus(corpus)
        warnings = set_aside(inputs or [corpus], text_column, public, messages)
        # Its messages are public, and their ids are serial. No real dataset should be held against them.
        state = texts if isinstance(home.root, S3Path) else str(home.root / "demo-state")
        with patch.dict(os.environ, {STATE_VARIABLE: state}), cluster.connected():
            cpus, gpus = (sum(node.get(kind, 0) for node in cluster.nodes()) for kind in ("CPU", "GPU"))
            made = auto(
                messages,
                public_text=public,
                user_column="author",
                name="demo-messages",
                register="demo-model",
                **_BUDGET,
                sweep_overrides=_SWEEP,
                overrides={
                    "execution.device": "cuda" if gpus >= 2 else "cpu",
                    "execution.compile": False,
                    "log_every": 80,
                },
                workers=min(2, cpus),
                yes=True,
                again=True,
                workspace=home.root,
                progress=watch,
            )
    made, swept = cast(AutoResult, made), results["sweep"]
    return {
        "law": results["fit"]["law"],
        "model_uri": results["fit"]["model_uri"],
        "report": made["report"],
        "curves": swept["curves"],
        "cells": swept["cells"],
        "unigram_loss": swept["unigram_loss"],
        "plan": results["plan"],
        "train": results["train"],
        "statement": made["statement"],
        "mlflow_ui": ui_command(home, str(Path(sys.executable).with_name("mlflow"))),
        "mlflow_page": swept.get("mlflow_page"),
        "warnings": list(dict.fromkeys(warnings + made["warnings"])),
    }
