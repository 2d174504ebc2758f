"""Starting weights in a bucket, where nodes that share no disk and reach no hub can read them."""

import shutil
from pathlib import Path

import mlflow
import pytest

from dp_sweeps import api
from dp_sweeps.models import pretrained
from tests.fine_tuning import starts


def uploaded(folder, place):
    for file in Path(folder).iterdir():
        (place / file.name).upload(file)
    return str(place)


def test_an_adapter_is_trained_evaluated_and_served_from_a_base_on_s3(
    train, data, bucket, tmp_path, monkeypatch
):
    folder = starts.saved("bert", tmp_path / "base", 200, data)
    sha256 = starts.shape_of(folder).pretrained.sha256
    base = uploaded(folder, bucket / "base")
    shutil.rmtree(folder)
    shape = starts.shape_of(base)
    monkeypatch.setattr(pretrained, "_last_read", {})  # as on a worker, which reads them itself
    assert pretrained.reload(shape)
    assert shape.pretrained.sha256 == sha256

    result = train({"model": {"pretrained": base, "lora": 2}, "steps": 2})
    assert not any(bucket.bucket.encode() in file.read_bytes() for file in Path(result["model"]).iterdir())
    assert api.evaluate(result, data, workspace=tmp_path / "workspace")["loss"]
    assert mlflow.pyfunc.load_model(result["model_uri"])
    with pytest.raises(api.InputError, match="is neither"):
        starts.shape_of(str(bucket / "absent"))


def test_private_weights_on_s3_bring_their_past(train, bucket, tmp_path):
    first = train({"steps": 2})
    second = train(
        {"model": {"pretrained": uploaded(first["model"], bucket / "first")}, "steps": 2}, again=True
    )
    assert api.account(statement=second["statement"])["starting_weights"]["name"] == "first"
    (bucket / "first/privacy-statement.json").unlink(missing_ok=True)
    with pytest.raises(api.InputError, match="was trained privately"):
        train({"model": {"pretrained": str(bucket / "first")}, "steps": 3}, again=True)
