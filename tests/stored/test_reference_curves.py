"""A run's id stands for one curve. These curves and checkpoints come from a5a25b7. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dp_sweeps.spec.run import Execution, RunSpec
from dp_sweeps.store.workspace import Assignment, Workspace
from dp_sweeps.training.public_run import execute

REFERENCE = Path(__file__).with_name("v1") / "reference"
RUNS = json.loads((REFERENCE / "curves.json").read_text())


@pytest.mark.parametrize("resumed", [False, True], ids=["from-the-start", "from-its-checkpoint"])
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_runs_id_gives_the_same_curve(name, resumed, tmp_path, monkeypatch):
    monkeypatch.chdir(REFERENCE)  # The pretrained weights have relative addresses.
    spec = RunSpec.model_validate(RUNS[name]["spec"])
    assert spec.id == RUNS[name]["id"]
    if resumed:
        folder = Workspace(tmp_path).checkpoints(spec.id)
        folder.mkdir(parents=True)
        shutil.copy(f"{name}.safetensors", folder / "000000000006.safetensors")
    data, execution = REFERENCE.with_name("public"), Execution(device="cpu")
    record = execute(Assignment(spec=spec, data=data, workspace=tmp_path, execution=execution))
    curve = [[point.loss, point.eval_loss, point.clip_rate] for point in record.points]
    np.testing.assert_allclose(curve, RUNS[name]["curve"], rtol=2e-5)
