"""A trained transformer as a Hugging Face folder: its weights, its tokenizer and its model card."""

import shutil
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, processors
from torch import Tensor
from transformers.utils import logging as transformers_logging

from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.split import Special
from dp_sweeps.learners.learner import Export, PublicPoint, WrongExport
from dp_sweeps.models.pretrained import on_disk
from dp_sweeps.privacy.statement import PRIVATE_MARK, Statement
from dp_sweeps.privacy.statement_text import markdown
from dp_sweeps.privacy.verification import ADAPTER_FILE, WEIGHTS_FILE
from dp_sweeps.spec import show_count
from dp_sweeps.spec.run import Recipe
from dp_sweeps.spec.shape import ModelSpec, show_frozen
from dp_sweeps.tasks import head_of
from dp_sweeps.tasks.objectives import Batch, mean_losses, predictions
from dp_sweeps.tasks.text import CAUSAL
from dp_sweeps.training.engines import model_of
from dp_sweeps.training.trainer import made_up_tokens

_TOLERANCE: Any = {"atol": 2e-3, "rtol": 1e-3}  # in nats. Merging an adapter rounds its weights.
_PREDICTIONS = 32
_FAMILIES = {
    "bert": "BERT",
    "rotary": "pre-norm encoder with rotary positions. It loads as `EsmForMaskedLM`, whose architecture it "
    "shares, and has nothing to do with proteins",
    "decoder": "pre-norm decoder with rotary positions. It loads as `GPTNeoXForCausalLM`",
}


class TransformerExport(Export):
    def __init__(self, recipe: Recipe, dataset: Dataset, merge: bool) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._merge = merge
        self._model = model_of(recipe.shape).initialise(0)
        self.state = {recipe.optimizer.result_name: self._model.values}

    def save(self, folder: Path, check: bool) -> str:
        shape = self._recipe.shape
        start = shape.pretrained
        manifest = self._dataset.manifest
        head = head_of(shape)
        transformers_logging.disable_progress_bar()
        stock = self._model.hugging_face(manifest.special)
        is_adapter = bool(shape.rank) and head.exports_adapter and not self._merge
        if shape.rank and not is_adapter:
            from dp_sweeps.models.adapters import merged

            stock = merged(stock)
        head.finish_export(stock, shape, manifest, folder)
        if start and is_adapter:
            stock.peft_config["default"].base_model_name_or_path = start.public_name
            stock.save_pretrained(folder, save_embedding_layers=False)
        else:
            save_whole(stock, folder)
        for file in filter(Path.is_file, self._dataset.tokenizer_path.iterdir()):
            shutil.copyfile(file, folder / file.name)
        if head is CAUSAL and not manifest.framing.templated:
            _start_texts_with(manifest.special.cls, str(folder / "tokenizer.json"))
        if check:
            batch = single_predictions(shape, manifest.special)
            with torch.no_grad():
                logits = logits_as_card_says(shape, folder, is_adapter, batch.ids_BS, batch.attend_BS)
                exported = mean_losses(predictions(logits, batch.where_BK), batch.labels_BK, head)
                check_same(exported, self._model(batch))
        return ADAPTER_FILE if is_adapter else WEIGHTS_FILE

    def card(self, statement: Statement, last: PublicPoint) -> str:
        recipe = self._recipe
        shape = recipe.shape
        start = shape.pretrained
        size = f"{show_count(shape.params)} parameters"
        if start and start.lora:
            trained = show_count(shape.trained_params)
            model = f"A `{start.architecture}` of {size}; trained: {trained}, by LoRA"
        elif start:
            frozen = ", ".join(show_frozen(start.frozen)) or "none"
            model = f"A `{start.architecture}` of {size}; frozen: {frozen}"
        else:
            model = f"{shape.name}, {size}: a {_FAMILIES[shape.variant]}"
        warmup = recipe.schedule.warmup_steps
        peak = f"at its peak, after {warmup:,} steps" if warmup > 1 else "at the start"
        batches = f"in batches of {statement.mechanism.batch_size:,}"
        facts = {
            "Model": model,
            "Training": f"{last.updates:,} steps of DP-{recipe.optimizer.title}, {batches}",
            "Learning rate": f"{recipe.learning_rate:g} {peak}",
        }
        return model_card(shape, statement, last, self._dataset.manifest, facts)


def save_whole(model: Any, folder: Path) -> None:
    model.config.update({PRIVATE_MARK: True})
    model.save_pretrained(folder, max_shard_size="1TB")


def _start_texts_with(start: int, file: str) -> None:
    """Make a saved tokenizer frame a prompt as a decoder's training did: after `start`, and with no end."""
    backend = Tokenizer.from_file(file)
    backend.post_processor = processors.TemplateProcessing(
        single="start $A",
        pair="start $A $B",
        special_tokens=[{"id": "start", "ids": [start], "tokens": [backend.id_to_token(start)]}],
    )
    backend.save(file, pretty=False)


def single_predictions(shape: ModelSpec, special: Special) -> Batch:
    """Short made-up rows with one label each, so that an example's loss is one log-probability."""
    ids_BS = torch.from_numpy(made_up_tokens((_PREDICTIONS, min(shape.positions, 8)), shape, special))
    where_B1 = torch.arange(_PREDICTIONS)[:, None] % ids_BS.shape[1]
    labels_B1 = ids_BS[:, :1].flip(0) % (len(shape.labels) or shape.vocab_size)
    return Batch(ids_BS, torch.ones_like(ids_BS, dtype=torch.bool), where_B1, labels_B1)


def logits_as_card_says(
    shape: ModelSpec, folder: Path, is_adapter: bool, ids_BS: Tensor, attend_BS: Tensor
) -> Tensor:
    names: dict[str, Any] = {"folder": str(folder)}
    try:
        with on_disk(shape.pretrained.address if shape.pretrained and is_adapter else "") as base:
            exec(head_of(shape).loading_code(shape, is_adapter, base), names)
        loaded = names["model"]
        given = {"input_ids": ids_BS, "attention_mask": attend_BS.long()}
        return loaded(**{name: part.to(loaded.device) for name, part in given.items()}).logits.cpu()
    except Exception as error:  # Each library has its own errors.
        reason = str(error).strip().partition("\n")[0][:300]
        raise WrongExport(f"The export does not load as its card says: {reason}") from error


def check_same(exported: Tensor, trained: Tensor) -> None:
    if not torch.allclose(exported, trained, **_TOLERANCE):
        raise WrongExport(
            "The export is not the model that was trained: on made-up tokens, their losses differ by up to "
            f"{(exported - trained).abs().max():.3g}."
        )


def model_card(
    shape: ModelSpec, statement: Statement, last: PublicPoint, manifest: Manifest, facts: dict[str, str]
) -> str:
    """The README of a Hugging Face folder. `facts` are rows for its table."""
    model = {"shape": shape, "head": head_of(shape), "adapter": ADAPTER_FILE in statement.files}
    return markdown(statement, "learners/card.md.jinja", last=last, manifest=manifest, facts=facts, **model)
