"""Any Hugging Face encoder or decoder on held-out text: its loss, its predictions, and a linear probe."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from dp_sweeps.data.cells import Example, Row, class_numbers
from dp_sweeps.data.readers import stored_target
from dp_sweeps.data.split import NO_LABEL, Rows, Split
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.models.pretrained import Fetched, classes_of, is_causal, load_export, longest_input
from dp_sweeps.preparation.index import split_in_memory
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.tasks import head_in, objectives, text
from dp_sweeps.tasks.base import Head, Task
from dp_sweeps.tasks.encoding import Encoder
from dp_sweeps.tasks.labelled import accuracy_of

SEQ_LEN = 512  # whatever the model's length, so that models with one tokenizer are scored on the same tokens
_FOLDS = 5
_PENALTIES = np.logspace(-1, 6, 15)
_LOGITS_AT_ONCE = 50_000_000
_TOKENS_AT_ONCE = 8192


class Sampled(NamedTuple):
    row: Row
    example: Example


@dataclass(frozen=True)
class Scorer:
    model: Any
    tokenizer: TextTokenizer
    causal: bool
    predicts: bool  # whether its weights include a language-model head
    head: Head | None  # a task's own, if its weights include one

    @classmethod
    def load(cls, fetched: Fetched, device: torch.device) -> Self:
        """From a folder or the hub. No code that comes with a model is run."""
        model, missing = load_export(fetched.address, fetched.base)
        if lacking := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
            raise InputError(f"The model {fetched.name} lacks some of its weights, such as {min(lacking)}.")
        tokenizer = load_tokenizer(fetched.address)
        if tokenizer.vocab_size > len(model.get_input_embeddings().weight):
            raise InputError(f"The tokenizer of {fetched.name} has more tokens than its model.")
        head = None if missing else head_in(model.config)
        predicts = not (missing or head)
        return cls(model.to(device).eval(), tokenizer, is_causal(model.config), predicts, head)

    @property
    def classes(self) -> tuple[str, ...]:
        return classes_of(self.model.config)

    def length(self, asked: int | None, of_data: int) -> int:
        longest = longest_input(self.model) or SEQ_LEN
        if asked and asked > longest:
            raise InputError(
                f"The model takes at most {longest:,} tokens. Lower {flag('seq_len')}.", "seq_len"
            )
        return asked or min(longest, of_data)

    def untrained(self) -> Self:
        """The same architecture, with the random weights that Hugging Face starts it from."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            fresh = type(self.model)(self.model.config)
        return replace(self, model=fresh.to(self.model.device).eval())

    @torch.no_grad()
    def loss_sums(
        self, tokens_BL: NDArray, numbers_B: NDArray, seq_len: int, mask_rate: float
    ) -> tuple[Tensor, Tensor]:
        """Each window's summed loss, and its label at each position.

        A sequence's number decides its mask, as in the `eval_loss` of a sweep or a private run. Sequences may
        also come with their labels, as from `Task.next_token_rows`.
        """
        special = self.tokenizer.special
        objective: objectives.Objective
        if tokens_BL.ndim == 3:
            objective = objectives.GivenTokens(special)
        elif self.causal:
            objective = objectives.NextToken(special)
        else:
            objective = objectives.Masker(special, self.tokenizer.vocab_size, mask_rate, torch.device("cpu"))
        batch = objectives.in_windows(objective, torch.tensor(tokens_BL), torch.tensor(numbers_B), seq_len)
        labels_RS = torch.full_like(batch.ids_BS, NO_LABEL).scatter(1, batch.where_BK, batch.labels_BK)
        sums_R = torch.zeros(len(labels_RS), dtype=torch.float64)
        most_tokens = min(_TOKENS_AT_ONCE, _LOGITS_AT_ONCE // self.tokenizer.vocab_size)
        for rows_B, inputs in self._batches(batch.ids_BS, batch.attend_BS, most_tokens):
            logits_BSV = self.model(**inputs).logits
            labels_BS = labels_RS[rows_B, : logits_BSV.shape[1]].to(logits_BSV.device)
            losses = F.cross_entropy(logits_BSV.flatten(0, 1), labels_BS.flatten(), reduction="none")
            sums_R[rows_B] = losses.view_as(labels_BS).double().sum(1).cpu()
        return sums_R, labels_RS

    def loss(self, tokens_BL: NDArray, numbers_B: NDArray, seq_len: int, mask_rate: float) -> dict[str, Any]:
        sums_R, labels_RS = self.loss_sums(tokens_BL, numbers_B, seq_len, mask_rate)
        labels_R = (labels_RS != NO_LABEL).sum(1)
        mean = sums_R.sum() / labels_R.sum()
        if not mean.isfinite():
            raise RunError("The model's loss is not finite. Did its training diverge?")
        # Tokens of one window are not independent, so windows are the units.
        error = (sums_R - mean * labels_R).square().sum().sqrt() / labels_R.sum()
        size = sum(len(self.tokenizer.decode(row[row != NO_LABEL].tolist()).encode()) for row in labels_RS)
        return {
            "loss": float(mean),
            "loss_error": float(error) if len(sums_R) > 1 else None,
            "perplexity": math.exp(min(float(mean), 700)) if self.causal else None,
            "bits_per_byte": float(sums_R.sum()) / math.log(2) / size if self.causal and size else None,
            "sequences": len(tokens_BL),
            "tokens": int(labels_R.sum()),
        }

    @torch.no_grad()
    def predict(self, head: Head, rows: Rows) -> tuple[NDArray, NDArray]:
        """The model's outputs for each target in the rows of a task's own head, and those targets."""
        objective = objectives.OwnTargets(head, self.tokenizer.special, len(self.classes))
        whole = objective(torch.from_numpy(rows), torch.zeros(len(rows)))
        has_targets_R = (whole.labels_BK != NO_LABEL).any(1)
        batch = objectives.Batch(*(part[has_targets_R] for part in whole))
        # A decoder finds a row's end by its padding token. If it has none, it gets one row at a time.
        pad = self.model.config.get_text_config().pad_token_id
        ids_RS = batch.ids_BS.where(batch.attend_BS, pad or 0)
        outputs = []
        labels = []
        for rows_B, inputs in self._batches(ids_RS, batch.attend_BS, 1 if pad is None else _TOKENS_AT_ONCE):
            logits = self.model(**inputs).logits.cpu()
            labels_BK = batch.labels_BK[rows_B]
            if logits.dim() == 2:
                outputs.append(logits)
                labels.append(labels_BK.squeeze(1))
            else:
                outputs.append(logits[labels_BK[:, : logits.shape[1]] != NO_LABEL])
                labels.append(labels_BK[labels_BK != NO_LABEL])
        return torch.cat(outputs).numpy(), objectives.targets_for(head, torch.cat(labels)).numpy()

    @torch.no_grad()
    def features(self, split: Split) -> NDArray[np.float64]:
        """For each individual, the mean of the last layer over the tokens of their text."""
        ids_RS = torch.from_numpy(split.gather(np.arange(len(split)))).long()
        owner_R = torch.from_numpy(split.owners())
        text_RS = objectives.NextToken(self.tokenizer.special).is_text(ids_RS)
        # A decoder's start and end tokens may equal its padding, so they are found by counting.
        attend_RS = torch.arange(ids_RS.shape[1]) < text_RS.sum(1, keepdim=True) + 2
        counts_T = torch.zeros(split.individuals, dtype=torch.int64).index_add(0, owner_R, text_RS.sum(1))
        rows = []
        sums = []
        for rows_B, inputs in self._batches(ids_RS, attend_RS, _TOKENS_AT_ONCE):
            hidden_BSD = self.model.base_model(**inputs).last_hidden_state.cpu().double()
            rows.append(rows_B)
            sums.append((hidden_BSD * text_RS[rows_B, : hidden_BSD.shape[1], None]).sum(1))
        sums_RD = torch.cat(sums)
        sums_TD = sums_RD.new_zeros(split.individuals, sums_RD.shape[1])
        sums_TD.index_add_(0, owner_R[torch.cat(rows)], sums_RD)
        if not sums_TD.isfinite().all():
            raise RunError("The model's features are not finite. Did its training diverge?")
        return (sums_TD / counts_T.clamp(min=1)[:, None]).numpy()

    def _batches(self, ids_RS: Tensor, attend_RS: Tensor, most_tokens: int) -> Iterator[tuple[Tensor, dict]]:
        """Rows of like length together, longest first, without the padding that all of them have."""
        lengths_R, order_R = attend_RS.sum(1).sort(descending=True, stable=True)
        done = 0
        while done < len(order_R):
            length = int(lengths_R[done])
            rows_B = order_R[done : done + max(1, most_tokens // length)]
            ids_BS, attend_BS = (part[rows_B, :length].to(self.model.device) for part in (ids_RS, attend_RS))
            yield rows_B, {"input_ids": ids_BS, "attention_mask": attend_BS.long()}
            done += len(rows_B)


def _usable_for_probe(chosen: Sequence[Sampled], warnings: list[str]) -> list[Sampled]:
    """The records that a probe can be tested on. No message here names a label, which may be sensitive."""
    labelled = [each for each in chosen if each.example.target]
    first: dict[str, Sampled] = {}
    for each in labelled:  # A text on both sides of a fold would be remembered, and not predicted.
        first.setdefault(" ".join(each.example.text.casefold().split()), each)
    sizes = Counter(each.example.target for each in first.values())
    kept = [each for each in first.values() if sizes[each.example.target] >= _FOLDS]
    if len({each.example.target for each in kept}) < 2 or 2 * len(kept) < len(first):
        raise InputError(
            f"A probe needs two classes or more, and most texts in classes of at least {_FOLDS}. "
            f"Distinct texts with a label: {len(first):,}. Distinct labels: {len(sizes):,}."
        )
    left_out = {
        "having no label": len(chosen) - len(labelled),
        "repeating an earlier text": len(labelled) - len(first),
        f"a class of fewer than {_FOLDS}": len(first) - len(kept),
    }
    warnings += [f"Left out of the probe for {why}: {count:,}." for why, count in left_out.items() if count]
    return kept


def probe(scorer: Scorer, sample: Sequence[Sampled], seq_len: int, warnings: list[str]) -> dict[str, Any]:
    """How well a linear model on frozen features predicts the labels, by cross-validation.

    Both baselines are tested on the same folds.
    """
    chosen = _usable_for_probe(sample, warnings)
    names = [each.example.target for each in chosen]
    # Classes are numbered as they appear, so that their names decide no fold and no tie.
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    labels = np.array([numbers[name] for name in names])
    encoder = text.TextEncoder(scorer.tokenizer, seq_len)
    split = split_of(texts_of(chosen), text.TASK, encoder, most_tokens=SEQ_LEN - 2)
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)

    def correct(classifier: Any, features: np.ndarray) -> int:
        return int((cross_val_predict(classifier, features, labels, cv=folds) == labels).sum())

    linear = make_pipeline(StandardScaler(), RidgeClassifierCV(_PENALTIES))
    return {
        **accuracy_of(correct(linear, scorer.features(split)), len(labels)),
        "majority_accuracy": correct(DummyClassifier(), labels[:, None]) / len(labels),
        "untrained_accuracy": correct(linear, scorer.untrained().features(split)) / len(labels),
        "classes": len(numbers),
    }


def texts_of(chosen: Sequence[Sampled]) -> list[Sampled]:
    """The records as plain text, without their targets."""
    return [Sampled(row, Example(example.text)) for row, example in chosen]


def split_of(
    chosen: Sequence[Sampled], task: Task, encoder: Encoder, most_tokens: int | None = None
) -> Split:
    """The records as a split in which each is one individual. `most_tokens` first cuts each one short."""
    classes = class_numbers(encoder.labels)
    targets = np.array([stored_target(example, row, classes) for row, example in chosen])
    encoded = encoder.fitted(encoder.encode([example.to_encode for _, example in chosen]), targets)
    if not len(encoded.tokens):
        raise InputError(encoder.why_empty())
    if most_tokens:
        encoded = encoded.truncated(most_tokens)
    return split_in_memory(encoded, targets, encoder.layout(task.name), encoder.width)
