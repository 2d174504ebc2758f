"""A workspace finds a sweep's finished runs by their ids, so no release may change one."""

import json
from pathlib import Path

import pytest

from dp_sweeps.spec.run import RunSpec
from dp_sweeps.store.workspace import Workspace

STORED = Path(__file__).parent
REFERENCE = json.loads((STORED / "v1" / "reference" / "curves.json").read_text())
# Each optional field, off its default, in a run that fine-tunes a Llama. The ids are those of 64b83fe.
CHANGED = {
    "bands": (4, "a4cfad13eb5f42df"),
    "evaluated_as": (64, "5b7f1aaa5bb21aff"),
    "recipe.optimizer": ("adamw", "97627f7ef10270c4"),
    "recipe.sequences_per_step": (2, "01d57cf12e637e09"),
    "recipe.shape.ends": (True, "9d78fd306e212c3a"),
    "recipe.shape.labels": (["no", "yes"], "11f1d67f9bd39100"),
    "recipe.shape.pretrained.lora": ({"rank": 4}, "927f1b0da7a142a9"),
    "recipe.shape.pretrained.pad_token": (0, "c8951d655190c9b0"),
    "recipe.shape.pretrained.task": ("generate", "3c52734c923072b8"),
}


@pytest.mark.parametrize(("version", "run_id"), [("v1", "7c9a9dc771c9119d"), ("v2", "57ea317af73db6c2")])
def test_a_stored_run_keeps_its_id_when_it_is_written_again(version, run_id, tmp_path):
    record = Workspace(STORED / version / "workspace").read_run(run_id)
    Workspace(tmp_path).write_run(record)
    assert Workspace(tmp_path).read_run(run_id) == record
    assert record.spec.id == run_id


@pytest.mark.parametrize("path", CHANGED)
def test_an_optional_field_gives_the_id_that_it_always_gave(path):
    value, run_id = CHANGED[path]
    section = spec = json.loads(json.dumps(REFERENCE["pretrained-llama"]["spec"]))
    *parents, field = path.split(".")
    for parent in parents:
        section = section[parent]
    section[field] = value
    assert RunSpec.model_validate(spec).id == run_id
