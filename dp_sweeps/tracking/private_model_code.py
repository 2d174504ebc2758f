"""The code of a registered private model. MLflow stores this file beside its Hugging Face folder."""

import json
from pathlib import Path
from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

_NEW_TOKENS = 16


class LanguageModel(PythonModel):
    """Takes texts. A masked model fills their mask tokens, and a classifier gives their labels. A causal
    model continues them or, if it was trained on chats, answers them, greedily."""

    def load_context(self, context: Any) -> None:
        import transformers

        folder = Path(context.artifacts["folder"])
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        framing = folder / "framing.json"
        self.framing = json.loads(framing.read_bytes()) if framing.is_file() else None
        if (folder / "adapter_config.json").is_file():
            import peft

            adapter = peft.PeftConfig.from_pretrained(folder)
            causal = adapter.task_type == "CAUSAL_LM"
            auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
            address = context.artifacts.get("base", adapter.base_model_name_or_path)
            base = auto.from_pretrained(address, revision=adapter.revision, dtype="float32")
            self.model = peft.PeftModel.from_pretrained(base, folder)
        else:
            (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
            self.model = getattr(transformers, architecture).from_pretrained(folder)

    def predict(self, context: Any, model_input: list[str], params: Any = None) -> list[str]:
        if self.model.can_generate():
            return [self._continued(text) for text in model_input]
        if type(self.model).__name__.endswith("ForSequenceClassification"):
            from transformers import pipeline

            classify = pipeline("text-classification", self.model, tokenizer=self.tokenizer, truncation=True)
            if self.model.config.problem_type != "multi_label_classification":
                return [answer["label"] for answer in classify(model_input)]
            answers: Any = classify(model_input, top_k=None)
            return ["|".join(sorted(each["label"] for each in row if each["score"] > 0.5)) for row in answers]
        given = self.tokenizer(model_input, padding=True, return_tensors="pt")
        ids = given["input_ids"]
        logits = self.model(ids, attention_mask=given["attention_mask"]).logits
        logits[..., self.tokenizer.all_special_ids] = float("-inf")  # Decoding would leave these out.
        filled = logits.argmax(-1).where(ids == self.tokenizer.mask_token_id, ids)
        return self.tokenizer.batch_decode(filled, skip_special_tokens=True)

    def _continued(self, text: str) -> str:
        tokenizer, framing = self.tokenizer, self.framing or {}
        start = tokenizer.bos_token_id if tokenizer.cls_token_id is None else tokenizer.cls_token_id
        ids, skipped = [*framing.get("start", [start]), *tokenizer.encode(text, add_special_tokens=False)], 0
        if framing.get("templated"):
            ids = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True
            )["input_ids"]
            skipped = len(ids)
        given = tokenizer.pad({"input_ids": [ids]}, return_tensors="pt")
        ends = {"eos_token_id": framing["end"]} if framing else {}
        more = self.model.generate(**given, **ends, max_new_tokens=_NEW_TOKENS, do_sample=False)
        return tokenizer.decode(more[0, skipped:], skip_special_tokens=True)


set_model(LanguageModel())
