"""The commands with every file on a real S3 server, and nothing on this machine but the cache."""

import json
from types import SimpleNamespace

import pytest

from dp_sweeps import api
from dp_sweeps.api import InputError
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.private_run.resolve import public_text
from dp_sweeps.store.files import local_copy, locate, names_under, sha256_of
from dp_sweeps.store.s3 import S3Path
from tests.private.conftest import SPEC, messages_csv, mlflow_uri  # noqa: F401
from tests.private.test_from_plan import BUDGET, law  # noqa: F401
from tests.s3 import allowed_only, bucket, copies_held, data_in_cache, minio  # noqa: F401
from tests.sweep.conftest import data, spec, text  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def train(bucket, text, data, messages_csv, mlflow_uri, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("DP_SWEEPS_WORKSPACE", f"{bucket}/workspace")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri.replace("mlflow.db", f"{bucket.name}.db"))
    api.prepare(text, bucket / "public", public=True, seq_len=12, tokenizer=data)
    options = {"user_column": "author", "seq_len": 12, "tokenizer": f"{bucket}/public"}
    api.prepare(messages_csv, bucket / "messages", public=False, **options)
    (bucket / "train.yaml").write_bytes(SPEC.encode())
    yield lambda plan=f"{bucket}/train.yaml", **options: api.train(plan, f"{bucket}/messages", **options)
    assert not list((tmp_path / "here").iterdir())


def test_from_curves_to_a_verified_model(train, bucket, law, monkeypatch):
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    (curves := bucket / "curves.parquet").upload(locate(law).with_name("curves.parquet"))
    fitted = api.fit(str(curves), f"{bucket}/law.json", form="semi-parametric", register="known")
    assert fitted["law"] == f"{bucket}/law.json"
    plan = api.plan(fitted["model_uri"], individuals=211, **BUDGET, out=f"{bucket}/plan.json")
    assert plan["loss"] == api.plan(fitted["law"], individuals=211, **BUDGET)["loss"]
    budgets = {"epsilons": [1, 4], "delta": 1e-5, "individuals": [211], "flops": [5e8]}
    api.report(fitted["law"], f"{bucket}/report.html", export=f"{bucket}/tables", **budgets)
    assert b"</html>" in (bucket / "report.html").read_bytes()
    assert {name[-4:] for name in names_under(bucket / "tables") if name[0] != "."} == {".csv", ".png"}

    result = train(plan["plan"], eval_data=f"{bucket}/public")
    assert result["model"] == f"{bucket}/workspace/models/{result['run']}"
    assert result["eval_loss"] > 0
    assert result["model_uri"] == "models:/messages@current"
    assert api.account(statement=result["statement"])["epsilon"] == result["epsilon"] == plan["epsilon"]
    with local_copy(locate(result["model"])) as folder:
        assert len(AutoTokenizer.from_pretrained(folder)) == 200
        assert AutoModelForMaskedLM.from_pretrained(folder).config.vocab_size == 200
    stored = names_under(bucket / "workspace")
    assert [name for name in stored if name.startswith("mlflow-artifacts") and "model.safetensors" in name]
    assert not [name for name in stored if "checkpoints" in name or ".probe" in name]
    assert api.ledger(f"{bucket}/messages")["runs"][0]["recorded"] == plan["steps"]


def test_an_export_that_is_cut_off_is_finished_at_no_cost(train, bucket, monkeypatch):
    out, upload = bucket / "model", S3Path.upload

    def cut_at(name):
        def cut(path, file):
            if path == out / name:
                raise KeyboardInterrupt
            upload(path, file)

        with monkeypatch.context() as patch:
            patch.setattr(S3Path, "upload", cut)
            with pytest.raises(KeyboardInterrupt):
                train(out=out)
        assert not [name for name in names_under(out) if name.endswith("statement.json")]

    cut_at("model.safetensors")
    cut_at("privacy-statement.json")
    assert "model.safetensors" in names_under(out)
    with pytest.raises(InputError, match="is not empty"):
        train(out=out, overrides={"steps": 20})
    result = train(out=out)
    with local_copy(out / "model.safetensors") as weights:
        assert json.loads(locate(result["statement"]).read_bytes())["weights_sha256"] == sha256_of(weights)
    assert ".uploading" not in names_under(out)
    assert (result["updates"], len(api.ledger(bucket / "messages")["runs"])) == (30, 1)


def test_a_place_that_cannot_take_the_model_is_refused_before_anything_is_spent(
    train, bucket, tmp_path, monkeypatch
):
    on_disk = {"workspace": tmp_path / "workspace"}
    for out, cause in [(bucket / "public", "not empty"), (bucket / "train.yaml", "not empty")]:
        with pytest.raises(InputError, match=cause):
            train(out=out, **on_disk)
    with pytest.raises(OSError, match="The bucket of s3://absent/model"):
        train(out="s3://absent/model", **on_disk)
    allowed_only(monkeypatch, "s3:GetObject", "s3:ListBucket")
    with pytest.raises(PermissionError, match=f"{bucket}/model"):
        train(out=bucket / "model", **on_disk)
    assert not api.ledger(bucket / "messages", **on_disk)["runs"]


def test_a_law_whose_text_is_out_of_reach_costs_only_the_shown_loss(bucket, data):
    swept = SimpleNamespace(provenance=SimpleNamespace(data="s3://someone-elses/data"))
    warnings = []
    assert public_text(None, swept, Dataset.open(data), None, None, warnings) is None
    assert "No loss will be shown. The bucket of" in warnings[0]


def test_auto_keeps_its_datasets_and_its_record_in_the_workspace(train, bucket, messages_csv):
    (file := bucket / "messages.csv").upload(messages_csv)
    asked = {"epsilon": 2, "flops": 1e8, "models": "1x16", "tokenizer": f"{bucket}/public", "yes": True}
    first, second = (api.auto(str(file), user_column="author", **asked) for _ in range(2))
    folder = bucket / "workspace/auto/messages"
    assert (first["run"], first["report"]) == (second["run"], f"{folder}/report.html")
    assert {"auto.json", "plan.json", "report.html", "sensitive/manifest.json"} <= set(names_under(folder))
    assert len(api.ledger(f"{folder}/sensitive")["runs"]) == 1
    assert not data_in_cache()
    assert not copies_held()


def test_a_dry_run_of_a_spec_and_data_on_s3_fetches_nothing(train, bucket, spec, monkeypatch):
    (bucket / "grid.yaml").upload(spec)
    monkeypatch.setattr(S3Path, "download", None)
    monkeypatch.setattr(S3Path, "download_into", None)
    result = api.sweep(f"{bucket}/grid.yaml", {"data": f"{bucket}/public"}, dry_run=True)
    assert result["models"] == api.sweep(spec, dry_run=True)["models"]
    absent = api.sweep(f"{bucket}/grid.yaml", {"data": f"{bucket}/absent"}, dry_run=True)
    assert "There is no dataset" in absent["warnings"][0]
    with pytest.raises(InputError, match="no sweep spec at s3://"):
        api.sweep(f"{bucket}/absent.yaml", dry_run=True)
