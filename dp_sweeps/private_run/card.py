"""The model card of a private run's export."""

import json

from dp_sweeps.data.manifest import Manifest
from dp_sweeps.privacy.statement import TEXT_FILE, Statement, code_span, protected
from dp_sweeps.private_run.record import PrivateRun, PublicPoint
from dp_sweeps.spec.numbers import show_count
from dp_sweeps.spec.shape import ModelSpec, show_frozen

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


def card(run: PrivateRun, statement: Statement, last: PublicPoint, manifest: Manifest, adapter: bool) -> str:
    recipe, shape, mechanism, start = run.recipe, run.recipe.shape, run.mechanism, run.recipe.shape.pretrained
    tag, unit = _TASKS[shape.task]
    base = f"base_model: {json.dumps(start.address)}\n" if start and start.revision else ""
    origin = (
        f"fine-tuned from {code_span(start.address if start.revision else start.name)}"
        if start
        else "trained from scratch"
    )
    caveat = "The guarantee does not cover what the starting weights were trained on.\n" if start else ""
    declared = "".join(f"{sentence}\n" for sentence in run.declared.sentences)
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

# {run.name}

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
