"""The stages that `auto` adds for synthetic data: a judge before any privacy is spent, and the file last."""

import math
from typing import cast

from dp_sweeps.commands.auto import AutoResult
from dp_sweeps.commands.auto.design import Calls
from dp_sweeps.commands.fetching import fetched
from dp_sweeps.generation.output import EVIDENCE_FILE, beside, file_of_records, run_of
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.spec.run import Execution
from dp_sweeps.synthesis.budget import SAMPLING_SHARE
from dp_sweeps.synthesis.judge import Judge
from dp_sweeps.synthesis.releases import Releases
from dp_sweeps.synthesis.synthesize import synthesize


def judge_for(calls: Calls) -> Judge:
    """It runs in this process, which may lack the GPU that the generator's workers have."""
    table = calls.question.synthetic
    assert table
    calls.asked.progress({"stage": "prepare", "update": {"encoder": table.judge}})
    execution = Execution(device="cpu" if calls.execution.device == "cpu" else "auto")
    return Judge(table, calls.sensitive, execution)


def synthesized(calls: Calls, judge: Judge, trained: AutoResult) -> AutoResult:
    asked, table = calls.asked, calls.question.synthetic
    assert table
    asked.progress({"stage": "synthetic"})
    run = PrivateRun.read(asked.home, trained["run"])
    out = file_of_records(asked.out)
    is_published = run_of(out) == run.name and beside(out, EVIDENCE_FILE).is_file()
    result = synthesize(
        table,
        fetched(trained["model"], asked.home, hub=False),
        judge,
        Releases(run, calls.sensitive, calls.ledger, asked.home, is_published),
        out,
        3600 * SAMPLING_SHARE * (asked.hours or math.inf),
        lambda count: asked.progress({"stage": "synthetic", "update": count}),
    )
    asked.progress({"stage": "synthetic", "result": result})
    return cast(AutoResult, trained | result | {"warnings": trained["warnings"] + result["warnings"]})
