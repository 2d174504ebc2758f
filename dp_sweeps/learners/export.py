"""A trained transformer as a Hugging Face folder: its weights, its tokenizer and its model card."""

import copy
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.utils import logging as transformers_logging

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.manifest import Manifest
from dp_sweeps.learners.learner import Export, PublicPoint, WrongExport
from dp_sweeps.models.exported import FRAMING_FILE
from dp_sweeps.models.flat import FlatModel, at_positions, mean_losses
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
from dp_sweeps.spec.shape import ModelSpec, show_frozen
from dp_sweeps.training.engines import model_of
from dp_sweeps.training.made_up import single_predictions

_TOLERANCE: Any = {"atol": 2e-3, "rtol": 1e-3}  # in nats. Merging an adapter rounds its weights.
_FAMILIES = {
    "bert": "BERT",
    "rotary": "pre-norm encoder with rotary positions. It loads as `EsmForMaskedLM`, whose architecture it "
    "shares, and has nothing to do with proteins",
    "decoder": "pre-norm decoder with rotary positions. It loads as `GPTNeoXForCausalLM`",
}
# For each task: the hub's tag for it, and what its loss is a mean over.
_TASKS = {
    "causal language model": ("text-generation", "token"),
    "masked language model": ("fill-mask", "masked token"),
    "text classifier": ("text-classification", "text"),
}
_DIVERGED = "**This run diverged, so its model is of no use.** Its guarantee holds all the same.\n\n"
_FROM_START = """
ids = [{start}*tokenizer.encode("Some text", add_special_tokens=False)]  # as each text began in training
output = model.generate(torch.tensor([ids]), max_new_tokens=32{stop})
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""
_CHATTING = """
messages = [{{"role": "user", "content": "Hello"}}]
given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**given, max_new_tokens=64{stop})[0]))
"""
_CLASSIFIER = """\
from transformers import pipeline

classify = pipeline("text-classification", folder)
model = classify.model
"""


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
    shape, start = model.shape, model.shape.pretrained
    stock = model.hugging_face(manifest.special)
    is_adapter = bool(start and start.lora)
    if is_adapter and (merge or shape.labels):  # An adapter's folder cannot tell `pipeline` its labels.
        from dp_sweeps.models.adapters import merged

        stock = merged(stock)
        is_adapter = False
    if shape.causal and not shape.labels:
        generation = _valid_generation_config(stock.generation_config)
        if shape.ends and (framing := manifest.framing):
            about = {"kind": manifest.kind, "seq_len": shape.seq_len, "labels": manifest.labels}
            (folder / FRAMING_FILE).write_text(
                json.dumps(about | framing.model_dump()) + "\n", encoding="utf-8"
            )
            generation.eos_token_id = list(framing.end)
        stock.generation_config = generation
    if not (start and is_adapter):
        stock.save_pretrained(folder, max_shard_size="1TB")
        return WEIGHTS_FILE
    stock.peft_config["default"].base_model_name_or_path = start.public_name
    stock.save_pretrained(folder, save_embedding_layers=False)
    return ADAPTER_FILE


def _valid_generation_config(given: GenerationConfig) -> GenerationConfig:
    """Without the settings that transformers refuses to save, such as `temperature` without sampling."""
    settings = given.to_diff_dict()
    valid = GenerationConfig()
    for name in sorted(
        settings, key=lambda name: name not in ("do_sample", "num_beams")
    ):  # Others need these.
        trial = copy.copy(valid)
        setattr(trial, name, settings[name])
        with suppress(ValueError):
            trial.validate(strict=True)
            valid = trial
    return valid


@torch.no_grad()
def _check_loads_as_trained(model: FlatModel, manifest: Manifest, folder: Path, is_adapter: bool) -> None:
    """Run the card's own code on the folder, and compare the two models' losses on made-up tokens."""
    shape, start = model.shape, model.shape.pretrained
    names: dict[str, Any] = {"folder": str(folder)}
    batch = single_predictions(shape, manifest.special)
    try:
        exec(loading_code(shape, is_adapter, start.address if start else ""), names)
        loaded = names["model"]
        given = {"input_ids": batch.ids_BS, "attention_mask": batch.attend_BS.long()}
        logits = loaded(**{name: part.to(loaded.device) for name, part in given.items()}).logits.cpu()
    except Exception as error:  # Each library has its own errors.
        reason = str(error).strip().partition("\n")[0][:300]
        raise WrongExport(f"The export does not load as its card says: {reason}") from error
    logits = logits[:, None] if shape.labels else at_positions(logits, batch.where_BK)
    exported, trained = mean_losses(logits, batch.labels_BK), model(batch)
    if not torch.allclose(exported, trained, **_TOLERANCE):
        raise WrongExport(
            "The export is not the model that was trained: on made-up tokens, their losses differ by up to "
            f"{(exported - trained).abs().max():.3g}."
        )


def loading_code(shape: ModelSpec, adapter: bool, base: str) -> str:
    """The card's code that turns `folder` into `model`. `base` is where an adapter's starting weights are."""
    if shape.labels:
        return _CLASSIFIER
    auto = "AutoModelForCausalLM" if shape.causal else "AutoModelForMaskedLM"
    if not adapter:
        code = f"from transformers import {auto}, AutoTokenizer\n\nmodel = {auto}.from_pretrained(folder)\n"
    elif shape.pretrained and shape.pretrained.revision:
        peft = "AutoPeftModelForCausalLM" if shape.causal else "AutoPeftModel"
        code = f"from peft import {peft}\nfrom transformers import AutoTokenizer\n\n"
        code += f'model = {peft}.from_pretrained(folder, dtype="float32")\n'
    else:
        code = f"from peft import PeftModel\nfrom transformers import {auto}, AutoTokenizer\n\n"
        code += f"base = {json.dumps(base, ensure_ascii=False)}  # the folder of the starting weights\n"
        code += f'model = PeftModel.from_pretrained({auto}.from_pretrained(base, dtype="float32"), folder)\n'
    return code + "tokenizer = AutoTokenizer.from_pretrained(folder)\n"


def _usage(shape: ModelSpec, manifest: Manifest, adapter: bool) -> str:
    code = loading_code(shape, adapter, shape.pretrained.public_name if shape.pretrained else "")
    if shape.labels:
        return code + 'print(classify("Some text"))\n'
    if not shape.causal:
        return code
    framing = manifest.framing
    # An adapter generates with its base's settings, whose end token may not be the one that it learned.
    stop = f", eos_token_id={list(framing.end)}" if framing and adapter else ""
    if framing and framing.templated:
        return code + _CHATTING.format(stop=stop)
    start = (*framing.start, *(framing.label_prompts or [()])[0]) if framing else (manifest.special.cls,)
    return (
        "import torch\n"
        + code
        + _FROM_START.format(start="".join(f"{token}, " for token in start), stop=stop)
    )


def _card(recipe: Recipe, statement: Statement, last: PublicPoint, manifest: Manifest, adapter: bool) -> str:
    shape = recipe.shape
    start = shape.pretrained
    mechanism = statement.mechanism
    tag, unit = _TASKS[shape.task]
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
    loss = "not measured" if last.eval_loss is None else f"{last.eval_loss:.3f} nats for each {unit}"
    return f"""\
---
library_name: {"peft" if adapter else "transformers"}
pipeline_tag: {tag}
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
{_usage(shape, manifest, adapter)}```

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
