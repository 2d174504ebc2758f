"""Any Hugging Face encoder or decoder on held-out text: its loss, classes, and features for a probe."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dp_sweeps.data.examples import SEQ_LEN
from dp_sweeps.data.manifest import Special
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.models.exported import Fetched, classes_of
from dp_sweeps.models.pretrained import is_causal, load_export, longest_input
from dp_sweeps.spec.errors import InputError, RunError
from dp_sweeps.tasks.objectives import IGNORED, GivenTokens, Masker, NextToken, Objective, in_windows

_LOGITS_AT_ONCE = 50_000_000
_TOKENS_AT_ONCE = 8192


@dataclass(frozen=True)
class Loss:
    mean: float  # for each predicted token, in nats
    standard_error: float | None
    tokens: int


@dataclass(frozen=True)
class Scorer:
    model: Any
    tokenizer: TextTokenizer
    causal: bool
    predicts: bool  # whether its weights include a language-model head
    classes: tuple[str, ...]  # of a classifier

    @classmethod
    def load(cls, fetched: Fetched, device: torch.device) -> Self:
        """From a folder or the hub. No code that comes with a model is run."""
        address, shown_as = fetched.address, fetched.name
        model, missing = load_export(address, fetched.base)
        if lacking := [key for key in missing if key.startswith(f"{model.base_model_prefix}.")]:
            raise InputError(f"The model {shown_as} lacks some of its weights, such as {min(lacking)}.")
        tokenizer = load_tokenizer(address)
        if tokenizer.vocab_size > len(model.get_input_embeddings().weight):
            raise InputError(f"The tokenizer of {shown_as} has more tokens than its model.")
        classes = () if missing else classes_of(model.config)
        predicts = not (missing or classes)
        return cls(model.to(device).eval(), tokenizer, is_causal(model.config), predicts, classes)

    @property
    def longest(self) -> int:
        return longest_input(self.model) or SEQ_LEN

    def untrained(self) -> Self:
        """The same architecture, with the random weights that Hugging Face starts it from."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            fresh = type(self.model)(self.model.config)
        return replace(self, model=fresh.to(self.model.device).eval())

    @torch.no_grad()
    def loss(self, tokens_BL: NDArray, numbers_B: NDArray, seq_len: int, mask_rate: float) -> Loss:
        """A sequence's number decides its mask, as in the `eval_loss` of a sweep or a private run.

        Sequences may also come with their labels, as from `Split.next_token_rows`.
        """
        special, vocab_size, cpu = self.tokenizer.special, self.tokenizer.vocab_size, torch.device("cpu")
        objective: Objective
        if tokens_BL.ndim == 3:
            objective = GivenTokens(special)
        else:
            objective = NextToken(special) if self.causal else Masker(special, vocab_size, mask_rate, cpu)
        batch = in_windows(objective, torch.from_numpy(tokens_BL), torch.from_numpy(numbers_B), seq_len)
        labels_RS = torch.full_like(batch.ids_BS, IGNORED).scatter(1, batch.where_BK, batch.labels_BK)
        sums_R, labels_R = torch.zeros(len(labels_RS), dtype=torch.float64), (labels_RS != IGNORED).sum(1)
        most_tokens = min(_TOKENS_AT_ONCE, _LOGITS_AT_ONCE // vocab_size)
        for rows_B, inputs in self._batches(batch.ids_BS, batch.attend_BS, most_tokens):
            logits_BSV = self.model(**inputs).logits
            labels_BS = labels_RS[rows_B, : logits_BSV.shape[1]].to(logits_BSV.device)
            losses = F.cross_entropy(logits_BSV.flatten(0, 1), labels_BS.flatten(), reduction="none")
            sums_R[rows_B] = losses.view_as(labels_BS).double().sum(1).cpu()
        if not (mean := sums_R.sum() / labels_R.sum()).isfinite():
            raise RunError("The model's loss is not finite. Did its training diverge?")
        # Tokens of one window are not independent, so windows are the units.
        error = (sums_R - mean * labels_R).square().sum().sqrt() / labels_R.sum()
        return Loss(float(mean), float(error) if len(sums_R) > 1 else None, int(labels_R.sum()))

    @torch.no_grad()
    def classify(self, rows: list[list[int]]) -> NDArray[np.int64]:
        """Each row's likeliest class. A decoder finds a row's end by its padding token, if it has one."""
        pad = self.model.config.get_text_config().pad_token_id
        ids_RS = pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=pad or 0)
        attend_RS = torch.arange(ids_RS.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]
        classes_R = torch.empty(len(rows), dtype=torch.int64)
        for rows_B, inputs in self._batches(ids_RS, attend_RS, 1 if pad is None else _TOKENS_AT_ONCE):
            if not (logits_BC := self.model(**inputs).logits).isfinite().all():
                raise RunError("The model's output is not finite. Did its training diverge?")
            classes_R[rows_B] = logits_BC.argmax(1).cpu()
        return classes_R.numpy()

    @torch.no_grad()
    def features(self, tokens_RS: NDArray, text_R: NDArray, texts: int) -> NDArray[np.float64]:
        """For each text, the mean of the last layer over its tokens. `text_R` gives each sequence's text."""
        ids_RS, owner_R = torch.from_numpy(tokens_RS).long(), torch.from_numpy(text_R)
        text_RS, attend_RS = _text_and_frame(ids_RS, self.tokenizer.special)
        counts_T = torch.zeros(texts, dtype=torch.int64).index_add(0, owner_R, text_RS.sum(1))
        rows, sums = [], []
        for rows_B, inputs in self._batches(ids_RS, attend_RS, _TOKENS_AT_ONCE):
            hidden_BSD = self.model.base_model(**inputs).last_hidden_state.cpu().double()
            rows.append(rows_B)
            sums.append((hidden_BSD * text_RS[rows_B, : hidden_BSD.shape[1], None]).sum(1))
        sums_TD = (
            sums[0].new_zeros(texts, sums[0].shape[1]).index_add(0, owner_R[torch.cat(rows)], torch.cat(sums))
        )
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
            inputs = {
                "input_ids": ids_RS[rows_B, :length],
                "attention_mask": attend_RS[rows_B, :length].long(),
            }
            yield rows_B, {name: part.to(self.model.device) for name, part in inputs.items()}
            done += len(rows_B)


def _text_and_frame(ids_RS: Tensor, special: Special) -> tuple[Tensor, Tensor]:
    """Where the text is; and that with its first and last token, which in a decoder may also be padding."""
    text_RS = NextToken(special).is_text(ids_RS)
    return text_RS, torch.arange(ids_RS.shape[1]) < text_RS.sum(1, keepdim=True) + 2
