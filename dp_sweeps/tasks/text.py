"""Plain text, and the two language-model heads: one predicts masked tokens, and one each next token."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data.cells import plain_text
from dp_sweeps.data.dataset import Manifest
from dp_sweeps.data.split import FRAMING_FILE, NO_LABEL, Draws, Layout, Rows, Split, Stored, framed
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.base import Head, Task
from dp_sweeps.tasks.encoding import Encoder

_FROM_START = """
import torch

ids = [{start}*tokenizer.encode("Some text", add_special_tokens=False)]  # as each text began in training
output = model.generate(torch.tensor([ids]), max_new_tokens=32{stop})
print(tokenizer.decode(output[0], skip_special_tokens=True))
"""
_CHATTING = """
messages = [{{"role": "user", "content": "Hello"}}]
given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**given, max_new_tokens=64{stop})[0]))
"""


class LanguageHead(Head):
    """A head over the vocabulary. The models compute its cross-entropy themselves, to save memory."""

    exports_adapter = True

    def loading_code(self, shape: ModelSpec, adapter: bool, base: str) -> str:
        auto = f"AutoModelFor{self.architecture}"
        if not adapter:
            code = f"from transformers import {auto}, AutoTokenizer\n\n"
            code += f"model = {auto}.from_pretrained(folder)\n"
        elif shape.pretrained and shape.pretrained.revision:
            peft_class = "AutoPeftModelForCausalLM" if shape.causal else "AutoPeftModel"
            code = f"from peft import {peft_class}\nfrom transformers import AutoTokenizer\n\n"
            code += f'model = {peft_class}.from_pretrained(folder, dtype="float32")\n'
        else:
            code = f"from peft import PeftModel\nfrom transformers import {auto}, AutoTokenizer\n\n"
            code += f"base = {json.dumps(base, ensure_ascii=False)}  # the folder of the starting weights\n"
            code += (
                f'model = PeftModel.from_pretrained({auto}.from_pretrained(base, dtype="float32"), folder)\n'
            )
        return code + "tokenizer = AutoTokenizer.from_pretrained(folder)\n"


class MaskedTokens(LanguageHead):
    name = "masked language model"
    architecture = "MaskedLM"
    pipeline = "fill-mask"
    loss_unit = "nats for each masked token"

    def usage_code(self, manifest: Manifest, adapter: bool) -> str:
        return ""


class NextTokens(LanguageHead):
    name = "causal language model"
    architecture = "CausalLM"
    pipeline = "text-generation"
    loss_unit = "nats for each token"

    def finish_export(self, model: Any, shape: ModelSpec, manifest: Manifest, folder: Path) -> None:
        from transformers import GenerationConfig

        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # Such settings, as a `temperature` without sampling, load but cannot be saved.
            model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        if shape.ends:
            model.generation_config.eos_token_id = list(manifest.framing.end)
            about = {"kind": manifest.kind, "seq_len": shape.seq_len, "labels": manifest.labels}
            content = json.dumps(about | manifest.framing.model_dump())
            (folder / FRAMING_FILE).write_text(content + "\n", encoding="utf-8")

    def usage_code(self, manifest: Manifest, adapter: bool) -> str:
        framing = manifest.framing
        # An adapter generates with its base's settings, whose end token may not be the one that it learned.
        stop = f", eos_token_id={list(framing.end)}" if adapter else ""
        if framing.templated:
            return _CHATTING.format(stop=stop)
        start = framing.start + (framing.label_prompts[0] if framing.label_prompts else ())
        return _FROM_START.format(start="".join(f"{token}, " for token in start), stop=stop)


class TextEncoder(Encoder):
    def advice(self, manifest: Manifest) -> Iterator[str]:
        sequences = manifest.train.sequences + (manifest.eval.sequences if manifest.eval else 0)
        mean = sum(manifest.shards) / sequences
        if manifest.public and mean + 2 < self.seq_len / 3:
            yield (
                f"Sequences average {mean:.0f} tokens of {self.seq_len}, so most compute would go to "
                f"padding. Lower {flag('seq_len')}, give {flag('pack', True)} or, for plain text, give "
                f"{flag('record', 'paragraph')} or {flag('record', 'file')}."
            )


class Text(Task):
    name = "text"
    title = "plain text"
    columns = {}  # It is the task when no other task's column is given.
    packs = True
    usual_seq_len = None
    encoder_class = TextEncoder
    read = staticmethod(plain_text)

    def next_token_rows(
        self, split: Split, indices: ArrayLike, seq_len: int, draws: Draws | None = None
    ) -> Rows:
        texts = split.stored(indices, seq_len - 2, draws)
        return rows_after_prompt(texts, split.layout.framing.start, split.layout, seq_len)

    def scored_rows(self, split: Split, indices: NDArray, causal: bool, trained_on: str | None) -> Rows:
        """The end token is scored only for a model that was trained to predict it, or between records."""
        if causal and split.layout.ends and (trained_on or split.layout.packed):
            return self.next_token_rows(split, indices, split.seq_len)
        return split.gather(indices)

    def check_suits(self, shape: ModelSpec, manifest: Manifest) -> None:
        if manifest.special.mask is None and not shape.causal:
            raise InputError(
                f"{shape.name} is a masked language model, and this data's tokenizer, {manifest.tokenizer}, "
                "has no mask token. Set `variant: decoder`, or prepare the text with an encoder's tokenizer, "
                "such as google-bert/bert-base-uncased."
            )


def rows_after_prompt(texts: Stored, prompt: tuple[int, ...], layout: Layout, seq_len: int) -> Rows:
    """A decoder's rows, in which each text follows `prompt`, and the prompt bears no loss.

    The end token is a label only where a record truly ends, and not where it or a window was cut.
    """
    pad = layout.special.pad
    ids_BS = framed(texts.ids_BW, texts.lengths_B, prompt, layout.framing.end[:1], pad)
    places_S = np.arange(1, seq_len + 1)  # of the token that each position predicts
    after_B1 = (len(prompt) + texts.lengths_B + texts.ends_B)[:, None]
    learned_BS = (places_S >= len(prompt)) & (places_S < after_B1)
    shown_BS = np.where(places_S <= after_B1, ids_BS[:, :seq_len], pad)
    next_BS = np.where(learned_BS, np.roll(ids_BS, -1, 1)[:, :seq_len], NO_LABEL)
    return np.stack([shown_BS, next_BS], 1)


MASKED = MaskedTokens()
CAUSAL = NextTokens()
TASK = Text()
