"""An adapter trained on from a private model: its statement, record and ledger. Never regenerate them."""

import shutil
from pathlib import Path

import pytest

from dp_sweeps import api
from dp_sweeps.ledger.pointer import ledger_of
from dp_sweeps.private_run.record import PrivateRun
from dp_sweeps.store.workspace import Workspace

STORED = Path(__file__).parent
CONTINUED, RUN = STORED / "v2" / "continued", "private-dae6850ab59b"


def test_a_statement_with_a_headline_and_files_still_recomputes():
    checked = api.account(statement=CONTINUED / "privacy-statement.json")
    figures = [checked[name] for name in ("epsilon", "composed_epsilon", "replace_one_epsilon")]
    assert figures == pytest.approx([7.9958, 10.733, 9.3408], rel=1e-4)
    assert (checked["trained"]["lora"]["rank"], len(checked["files"])) == (2, 5)
    assert checked["headline"]["epsilon"] == checked["composed_epsilon"]  # as it was stated
    adaptive = checked["ledger"]["odometer"]["epsilon"]
    assert adaptive > checked["composed_epsilon"]
    assert f"ε = {adaptive:g}" in " ".join(checked["warnings"])


def test_a_pointer_with_released_steps_and_a_run_with_its_generator_open(tmp_path):
    workspace = Workspace(shutil.copytree(CONTINUED / "workspace", tmp_path / "workspace"))
    dataset = shutil.copytree(STORED / "v1" / "messages", tmp_path / "messages")
    shutil.copy(CONTINUED / "ledger-address.json", dataset)
    book = ledger_of(workspace, dataset)
    assert (book.witnessed(RUN), book.summary().total.epsilon) == (8, pytest.approx(10.733, rel=1e-4))
    assert PrivateRun.read(workspace, RUN).generator == "cryptographic"
