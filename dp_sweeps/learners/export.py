"""A trained transformer as a Hugging Face folder: its weights, its tokenizer and its model card."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import Manifest
from dp_sweeps.learners.learner import Export, PublicPoint, WrongExport
from dp_sweeps.models.flat import FlatModel
from dp_sweeps.privacy.statement import (
    TEXT_FILE,
    Statement,
    code_span,
    protected,
)
from dp_sweeps.privacy.verification import ADAPTER_FILE, WEIGHTS_FILE
from dp_sweeps.spec.declarations import Declarations
from dp_sweeps.spec.numbers import show_count
from dp_sweeps.spec.run import Recipe
from dp_sweeps.spec.shape import show_frozen
from dp_sweeps.tasks import head_of
from dp_sweeps.tasks.objectives import mean_losses, predictions
from dp_sweeps.training.engines import model_of
from dp_sweeps.training.made_up import single_predictions

_TOLERANCE: Any = {"atol": 2e-3, "rtol": 1e-3}  # in nats. Merging an adapter rounds its weights.
_FAMILIES = {
    "bert": "BERT",
    "rotary": "pre-norm encoder with rotary positions. It loads as `EsmForMaskedLM`, whose architecture it "
    "shares, and has nothing to do with proteins",
    "decoder": "pre-norm decoder with rotary positions. It loads as `GPTNeoXForCausalLM`",
}
_DIVERGED = "**This run diverged, so its model is of no use.** Its guarantee holds all the same.\n\n"


class TransformerExport(Export):
    def __init__(self, recipe: Recipe, dataset: Dataset, merge: bool) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._merge = merge
        self._model = model_of(recipe.shape).initialise(0)
        self.state = {recipe.optimizer.result_name: self._model.values}

    def save(self, folder: Path, check: bool) -> str:
        manifest = self._dataset.manifest
        transformers_logging.disable_progress_bar()
        weights = _save_weights(self._model, manifest, folder, self._merge)
        for file in filter(Path.is_file, self._dataset.tokenizer_path.iterdir()):
            shutil.copyfile(file, folder / file.name)
        if check:
            _check_loads_as_trained(self._model, manifest, folder, weights == ADAPTER_FILE)
        return weights

    def card(self, statement: Statement, last: PublicPoint) -> str:
        return _card(self._recipe, statement, last, self._dataset.manifest, ADAPTER_FILE in statement.files)


def _save_weights(model: FlatModel, manifest: Manifest, folder: Path, merge: bool) -> str:
    """Returns the name of the file that holds the trained weights."""
    start = model.shape.pretrained
    head = head_of(model.shape)
    stock = model.hugging_face(manifest.special)
    is_adapter = bool(start and start.lora)
    if is_adapter and (merge or not head.exports_adapter):
        from dp_sweeps.models.adapters import merged

        stock = merged(stock)
        is_adapter = False
    head.finish_export(stock, model.shape, manifest, folder)
    if not (start and is_adapter):
        stock.save_pretrained(folder, max_shard_size="1TB")
        return WEIGHTS_FILE
    stock.peft_config["default"].base_model_name_or_path = start.public_name
    stock.save_pretrained(folder, save_embedding_layers=False)
    return ADAPTER_FILE


@torch.no_grad()
def _check_loads_as_trained(model: FlatModel, manifest: Manifest, folder: Path, is_adapter: bool) -> None:
    """Run the card's own code on the folder, and compare the two models' losses on made-up tokens."""
    shape = model.shape
    start = shape.pretrained
    head = head_of(shape)
    names: dict[str, Any] = {"folder": str(folder)}
    batch = single_predictions(shape, manifest.special)
    try:
        exec(head.loading_code(shape, is_adapter, start.address if start else ""), names)
        loaded = names["model"]
        given = {"input_ids": batch.ids_BS, "attention_mask": batch.attend_BS.long()}
        logits = loaded(**{name: part.to(loaded.device) for name, part in given.items()}).logits.cpu()
    except Exception as error:  # Each library has its own errors.
        reason = str(error).strip().partition("\n")[0][:300]
        raise WrongExport(f"The export does not load as its card says: {reason}") from error
    exported = mean_losses(predictions(logits, batch.where_BK), batch.labels_BK, head)
    trained = model(batch)
    if not torch.allclose(exported, trained, **_TOLERANCE):
        raise WrongExport(
            "The export is not the model that was trained: on made-up tokens, their losses differ by up to "
            f"{(exported - trained).abs().max():.3g}."
        )


def _card(recipe: Recipe, statement: Statement, last: PublicPoint, manifest: Manifest, adapter: bool) -> str:
    shape = recipe.shape
    start = shape.pretrained
    mechanism = statement.mechanism
    head = head_of(shape)
    loading = head.loading_code(shape, adapter, start.public_name if start else "")
    base = f"base_model: {json.dumps(start.address)}\n" if start and start.revision else ""
    origin = (
        f"fine-tuned from {code_span(start.address if start.revision else start.name)}"
        if start
        else "trained from scratch"
    )
    caveat = "The guarantee does not cover what the starting weights were trained on.\n" if start else ""
    declared = "".join(
        f"{sentence}\n" for sentence in Declarations(**statement.fields_of(Declarations)).sentences
    )
    size = f"{show_count(shape.params)} parameters"
    if start and start.lora:
        model = f"A `{start.architecture}` of {size}; trained: {show_count(shape.trained_params)}, by LoRA"
    elif start:
        model = (
            f"A `{start.architecture}` of {size}; frozen: {', '.join(show_frozen(start.frozen)) or 'none'}"
        )
    else:
        model = f"{shape.name}, {size}: a {_FAMILIES[shape.variant]}"
    warmup = recipe.schedule.warmup_steps
    peak = f"at its peak, after {warmup:,} steps" if warmup > 1 else "at the start"
    optimizer = f"DP-{recipe.optimizer.title}"
    loss = "not measured" if last.eval_loss is None else f"{last.eval_loss:.3f} {head.loss_unit}"
    return f"""\
---
library_name: {"peft" if adapter else "transformers"}
pipeline_tag: {head.pipeline}
{base}tags: [differential-privacy]
---

# {statement.run}

{_DIVERGED if last.diverged else ""}\
A {shape.task}, {origin} with differential privacy at
**{statement.headline.figures}** for each of {mechanism.individuals:,} {protected(statement.unit)}.
{statement.headline.basis}
{declared}\
{caveat}\
The privacy statement, `{TEXT_FILE}` beside this card, says what that covers and what it leaves out.
To recompute it and check these files, run `dp-sweeps account --statement` on this folder.

```python
{loading}{head.usage_code(manifest, adapter)}```

| | |
|---|---|
| Model | {model} |
| This run alone | ε = {statement.epsilon:g}, δ = {statement.delta:g} |
| Longest input in training | {shape.positions} tokens |
| Training | {last.updates:,} steps of {optimizer}, in batches of {mechanism.batch_size:,} |
| Learning rate | {recipe.learning_rate:g} {peak} |
| Loss on public text | {loss} |

It has not been evaluated on any task, nor on the text that it was trained on.
"""
