"""`{pretrained: …}` in a spec: its spellings, what names a run, and what is refused before anything runs."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertTokenizer

from dp_sweeps import api
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.models import pretrained
from dp_sweeps.models.transformer import Transformer
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.spec.shape import WeightsRef
from dp_sweeps.training.weights import resolve_weights
from tests.fine_tuning import starts
from tests.tiny import runs_at

REST = "noise_batch_ratios: 0\nlearning_rates: 1e-3\nbatch_size: 4\nsteps: 10\n"


@pytest.fixture
def write(data, tmp_path):
    def write(models):
        (tmp_path / "tune.yaml").write_text(f"data: {data}\n{REST}{models}\n")
        return str(tmp_path / "tune.yaml")

    return write


@pytest.fixture(scope="module")
def bert(data, tmp_path_factory):
    return starts.saved("bert", tmp_path_factory.mktemp("start") / "bert", 200, data)


@pytest.mark.parametrize(
    "typed",
    [
        "model: {pretrained: [a, b], freeze: [embeddings, blocks.0-1]}",
        "Models:\n- Pretrained: a\n  Freeze: Embedding, Blocks.0-1\n"
        "- {pretrained: b, freeze: 'embeddings,blocks.0-1'}",
    ],
)
def test_spellings(write, typed):
    wanted = [WeightsRef(pretrained=name, freeze=("embeddings", "blocks.0-1")) for name in "ab"]
    assert read_sweep(write(typed), {}).models == wanted


def test_one_model_and_set(write):
    spec = read_sweep(write("model: {pretrained: a}"), {"model.freeze": "layers 1-2, head"})
    assert spec.models[0].frozen(4) == ("blocks.1", "blocks.2", "head")


def test_aliases_cannot_multiply_a_spec(write):
    many = lambda name: f"[{', '.join([name] * 2000)}]"  # noqa: E731
    with pytest.raises(api.InputError, match="repeats its parts"):
        read_sweep(write(f"a: &a {many('x')}\nb: &b {many('*a')}\nmodels: {many('*b')}"), {})


def test_a_run_is_named_by_the_weights_and_not_by_where_they_lie(write, data, bert, tmp_path):
    def name(folder, more=""):
        spec = read_sweep(write(f"model: {{pretrained: {folder}{more}}}"), {})
        spec = spec.with_weights(lambda start: resolve_weights(start, Dataset.open(data), []))
        return runs_at(spec, "abc", spec.shapes(200, 12)[0], 0, 1, 1e-3)[0].id

    assert name(bert) == name(shutil.copytree(bert, tmp_path / "moved" / "bert"))
    other = starts.saved("bert", tmp_path / "bert", 200, data, initializer_range=0.1)
    assert len({name(bert), name(bert, ", freeze: head"), name(other)}) == 3


def test_weights_that_were_replaced_are_not_trained(tmp_path, monkeypatch):
    shape = starts.shape_of(starts.saved("bert", tmp_path))
    starts.saved("bert", tmp_path, initializer_range=0.1)
    monkeypatch.setattr(pretrained, "_last_read", {})  # as on a worker, which reads them itself
    with pytest.raises(api.InputError, match="no longer holds the weights"):
        Transformer(shape)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("model: {pretrained: BERT, freeze: blocks.2}", "has blocks 0 to 1"),
        ("model: {pretrained: BERT, freeze: attention}", "no part of a model"),
        ("model: {pretrained: BERT, freeze: [embeddings, blocks, head]}", "nothing to train"),
        ("model: {pretraind: BERT}", "Did you mean 'pretrained'"),
        ("model: {pretrained: ./nowhere}", "is neither"),
        ("model: {pretrained: BERT/..}", "has no config.json"),
        ("models: [BERT]", "To fine-tune, write"),
        ("models: [{pretrained: BERT}, {pretrained: BERT, freeze: head, name: bert}]", "are called bert"),
        ("models: [{pretrained: BERT}, DecoderTiny]", "mixes decoders and masked models"),
        ("model: {pretrained: BERT}\nexecution: {engine: opacus}", "runs on the one-pass engine"),
    ],
)
def test_a_mistake_is_named(write, bert, models, message):
    with pytest.raises(api.InputError, match=message):
        api.sweep(write(models.replace("BERT", bert)), dry_run=True)


@pytest.mark.parametrize(
    ("kind", "places", "longest"), [("bert", 11, 11), ("gpt2", 9, 11), ("roberta", 12, 11)]
)
def test_sequences_longer_than_the_model_are_refused(write, data, tmp_path, kind, places, longest):
    folder = starts.saved(kind, tmp_path / kind, 200, data, max_position_embeddings=places)
    with pytest.raises(api.InputError, match=f"`seq_len={longest}` or less"):
        api.sweep(write(f"model: {{pretrained: {folder}}}"), dry_run=True)


def test_what_is_no_language_model_is_refused(bert, tmp_path):
    AutoModel.from_pretrained(bert).save_pretrained(tmp_path / "headless")
    for model_type in ("t5", "vit"):
        AutoConfig.for_model(model_type).save_pretrained(tmp_path / model_type)
    Path(shutil.copytree(bert, tmp_path / "cut"), "model.safetensors").write_bytes(b"half a download")
    causes = {
        "headless": "language-model head",
        "t5": "encoder-decoder",
        "vit": "neither",
        "cut": "Cannot load",
    }
    for name, cause in causes.items():
        with pytest.raises(api.InputError, match=cause):
            starts.shape_of(str(tmp_path / name))


def test_the_datas_tokenizer_must_be_the_models(write, data, bert, tmp_path):
    folder = Path(shutil.copytree(bert, tmp_path / "bert"))
    spec = write(f"model: {{pretrained: {folder}}}")
    AutoTokenizer.from_pretrained(bert).save_pretrained(folder)
    assert api.sweep(spec, dry_run=True)["warnings"] == []

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    with pytest.raises(api.InputError, match=f"not the tokenizer of bert.*tokenizer.*{folder}"):
        api.sweep(spec, dry_run=True)

    for file in [*folder.glob("tokenizer*"), *folder.glob("vocab*")]:
        file.unlink()
    assert "only its size was compared" in api.sweep(spec, dry_run=True)["warnings"][0]
    starts.saved("bert", folder, 300)
    with pytest.raises(api.InputError, match="holds no tokenizer, and has 300 tokens"):
        api.sweep(spec, dry_run=True)
