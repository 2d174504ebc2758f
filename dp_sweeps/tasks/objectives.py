"""Rows of ids become batches of inputs and labels, on the device that holds them."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dp_sweeps.clipping.per_example import at_least_fp32
from dp_sweeps.data.split import NO_LABEL, Special
from dp_sweeps.spec import InputError
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks import head_of
from dp_sweeps.tasks.base import LABELS_PER_WORD, MULTI_LABEL, Head
from dp_sweeps.tasks.encoding import CONTEXT
from dp_sweeps.tasks.text import CAUSAL

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed 64-bit integers.
_GOLDEN, _MIX_1, _MIX_2 = (c - 2**64 for c in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Batch(NamedTuple):
    """B examples of S tokens, each with K slots for positions to predict."""

    ids_BS: Tensor
    attend_BS: Tensor  # False on padding
    where_BK: Tensor
    labels_BK: Tensor  # NO_LABEL in unused slots


class Objective(ABC):
    """What a model is shown of each sequence, and what it must predict."""

    def __init__(self, special: Special) -> None:
        self.special = special

    @abstractmethod
    def __call__(self, tokens_BS: Tensor, seeds_B: Tensor) -> Batch: ...

    def blank(self, seq_len: int) -> Tensor:
        """A sequence without text. It has no labels, so its gradient is zero."""
        return torch.tensor([self.special.cls, self.special.sep] + [self.special.pad] * (seq_len - 2))

    def lengths(self, tokens: NDArray) -> NDArray[np.int64]:
        """The width that each sequence needs, which is 0 for a blank one."""
        return (self.is_text(tokens) * np.arange(2, tokens.shape[-1] + 2)).max(-1)

    def is_text(self, tokens_BS: Any) -> Any:
        special = self.special
        return (tokens_BS != special.pad) & (tokens_BS != special.cls) & (tokens_BS != special.sep)


class NextToken(Objective):
    """Each token of the text from those before it, for a decoder that did not learn where records end.

    The end token is no label, so the last two places predict nothing, and are left out.
    """

    def __call__(self, tokens_BS: Tensor, seeds_B: Tensor) -> Batch:
        ids_BK = tokens_BS[:, :-2].long().contiguous()
        next_BK = tokens_BS[:, 1:-1].long()
        where_BK = torch.arange(ids_BK.shape[1], device=ids_BK.device).expand_as(ids_BK)
        text_BK = self.is_text(next_BK)
        return Batch(ids_BK, text_BK | (where_BK == 0), where_BK, torch.where(text_BK, next_BK, NO_LABEL))


class Masker(Objective):
    """BERT's masking: of the chosen tokens, 80% become [MASK], 10% a random token, and 10% stay.

    An example's mask is a function of its tokens and its seed alone. So it is the same in any
    microbatch, on any worker and on any device, and no example affects another's.
    """

    def __init__(self, special: Special, vocab_size: int, rate: float, device: torch.device) -> None:
        if special.mask is None:
            raise InputError("A masked language model needs a mask token, and the data's tokenizer has none.")
        super().__init__(special)
        self._mask = special.mask
        self._rate = rate
        self._ordinary = torch.tensor(sorted(set(range(vocab_size)) - set(special.all)), device=device)

    def __call__(self, tokens_BS: Tensor, seeds_B: Tensor) -> Batch:
        tokens_BS = tokens_BS.long()
        length = tokens_BS.shape[1]
        positions_S = torch.arange(length, device=tokens_BS.device)
        attend_BS = tokens_BS != self.special.pad
        text_BS = self.is_text(tokens_BS)
        bits_BS = _mix(_mix(seeds_B)[:, None] + (positions_S + 1) * _GOLDEN)

        # The lowest scores are chosen. The position in their last bits breaks ties alike everywhere.
        scores_BS = torch.where(text_BS, bits_BS & 0xFFFFFF, 1 << 24) * length + positions_S
        slots = max(1, int(self._rate * (length - 2) + 0.5))
        where_BK = scores_BS.topk(slots, largest=False).indices
        wanted_B1 = (text_BS.sum(1, keepdim=True).double() * self._rate + 0.5).floor().clamp(min=1)
        used_BK = (positions_S[:slots] < wanted_B1) & text_BS.gather(1, where_BK)

        original_BK = tokens_BS.gather(1, where_BK)
        bits_BK = bits_BS.gather(1, where_BK)
        tenth_BK = ((bits_BK >> 24) & 0xFFFF) % 10
        random_BK = self._ordinary[((bits_BK >> 40) & 0xFFFFFF) % len(self._ordinary)]
        shown_BK = torch.where(tenth_BK < 8, self._mask, random_BK)
        shown_BK = torch.where(used_BK & (tenth_BK < 9), shown_BK, original_BK)
        labels_BK = torch.where(used_BK, original_BK, NO_LABEL)
        return Batch(tokens_BS.scatter(1, where_BK, shown_BK), attend_BS, where_BK, labels_BK)


def _mix(x: Tensor) -> Tensor:
    # torch shifts the sign in, so the masks make each shift a logical one.
    x = (x ^ ((x >> 30) & (2**34 - 1))) * _MIX_1
    x = (x ^ ((x >> 27) & (2**37 - 1))) * _MIX_2
    return x ^ ((x >> 31) & (2**33 - 1))


class GivenTokens(Objective):
    """A sequence is two rows: the ids, and at each position its label. What follows the last is padding.

    With `select`, only as many positions are predicted as the batch needs, so the batch's shape varies.
    """

    def __init__(self, special: Special, select: bool = False) -> None:
        super().__init__(special)
        self._select = select

    def __call__(self, tokens_B2S: Tensor, seeds_B: Tensor) -> Batch:
        ids_BS, labels_BS = (row.long().contiguous() for row in tokens_B2S.unbind(1))
        labelled_BS = labels_BS != NO_LABEL
        places_S = torch.arange(ids_BS.shape[1], device=ids_BS.device)
        attend_BS = places_S <= (places_S * labelled_BS).amax(1, keepdim=True)
        if not self._select:
            return Batch(ids_BS, attend_BS, places_S.expand_as(ids_BS), labels_BS)
        slots = max([1, *labelled_BS.sum(1).tolist()])
        where_BK = labelled_BS.argsort(dim=1, descending=True, stable=True)[:, :slots]
        return Batch(ids_BS, attend_BS, where_BK, labels_BS.gather(1, where_BK))

    def blank(self, seq_len: int) -> Tensor:
        return torch.tensor([[self.special.pad], [NO_LABEL]]).repeat(1, seq_len)

    def lengths(self, tokens: NDArray) -> NDArray[np.int64]:
        return ((tokens[..., 1, :] != NO_LABEL) * np.arange(1, tokens.shape[-1] + 1)).max(-1)

    def windows(self, tokens_B2L: Tensor, seq_len: int) -> Tensor:
        """Windows that lie end to end, and so hold each label once."""
        padded = F.pad(tokens_B2L, (0, -tokens_B2L.shape[2] % seq_len), value=NO_LABEL)
        windows_R2S = padded.unflatten(2, (-1, seq_len)).transpose(1, 2).flatten(0, 1).clone()
        windows_R2S[:, 0].masked_fill_(windows_R2S[:, 0] == NO_LABEL, self.special.pad)
        return windows_R2S[(windows_R2S[:, 1] != NO_LABEL).any(1)]


class OwnTargets(GivenTokens):
    """For a task's own head: a target or `CONTEXT` at each token, or else one target at the last position."""

    def __init__(self, head: Head, special: Special, outputs: int) -> None:
        super().__init__(special)
        self._head = head
        self._outputs = outputs

    def __call__(self, tokens_B2S: Tensor, seeds_B: Tensor) -> Batch:
        batch = super().__call__(tokens_B2S, seeds_B)
        if self._head.problem_type == MULTI_LABEL:
            return self._with_each_label(batch)
        if self._head.architecture == "TokenClassification":
            return batch._replace(labels_BK=batch.labels_BK.where(batch.labels_BK != CONTEXT, NO_LABEL))
        where_B1 = (batch.labels_BK != NO_LABEL).long().argmax(1, keepdim=True)
        return batch._replace(where_BK=where_B1, labels_BK=batch.labels_BK.gather(1, where_B1))

    def _with_each_label(self, batch: Batch) -> Batch:
        """Unpack the words of bits at the start of the targets. They may reach past a short text's end."""
        classes_C = torch.arange(self._outputs, device=batch.ids_BS.device)
        words_BC = F.pad(batch.labels_BK, (0, self._outputs)).clamp(min=0)[:, classes_C // LABELS_PER_WORD]
        labels_BC = (words_BC >> classes_C % LABELS_PER_WORD) & 1
        has_text_B1 = (batch.labels_BK != NO_LABEL).any(1, keepdim=True)
        attend_BS = (batch.ids_BS != self.special.pad) | (batch.where_BK == 0)
        return Batch(batch.ids_BS, attend_BS, batch.where_BK[:, :1], labels_BC.where(has_text_B1, NO_LABEL))


def objective_for(
    shape: ModelSpec, special: Special, mask_rate: float, device: torch.device, fixed_shape: bool = False
) -> Objective:
    if shape.labels:
        return OwnTargets(head_of(shape), special, len(shape.labels))
    if not shape.causal:
        return Masker(special, shape.vocab_size, mask_rate, device)
    if not shape.ends:
        return NextToken(special)
    return GivenTokens(special, select=shape.runs_their_code and not fixed_shape)


def at_positions(x_BSD: Tensor, where_BK: Tensor) -> Tensor:
    return x_BSD.gather(1, where_BK[..., None].expand(-1, -1, x_BSD.shape[2]))


def predictions(logits: Tensor, where_BK: Tensor) -> Tensor:
    """[B, K, outputs], from a Hugging Face model that has logits for each sequence or for each token."""
    return logits[:, None] if logits.dim() == 2 else at_positions(logits, where_BK)


def targets_for(head: Head, labels: Tensor) -> Tensor:
    """Rows hold integers, so a number travels as the bits of a float32."""
    return labels.int().view(torch.float32) if head.problem_type == "regression" else labels


def mean_losses(outputs_BKC: Tensor, labels_BK: Tensor, head: Head = CAUSAL) -> Tensor:
    """Each example's mean loss over its own labels, or zero if it has none."""
    used_BK = labels_BK != NO_LABEL
    if head.problem_type == MULTI_LABEL:  # The K labels all belong to one prediction.
        return head.losses(at_least_fp32(outputs_BKC[:, 0]), labels_BK.clamp(min=0)).where(used_BK[:, 0], 0)
    targets_N = targets_for(head, labels_BK.where(used_BK, 0)).flatten()
    losses_BK = head.losses(at_least_fp32(outputs_BKC).flatten(0, 1), targets_N).view_as(labels_BK)
    return losses_BK.where(used_BK, 0).sum(1) / used_BK.sum(1).clamp(min=1)


def in_windows(objective: Objective, tokens_BL: Tensor, seeds_B: Tensor, seq_len: int) -> Batch:
    """Rows of at most `seq_len` tokens that hold each label of `objective(tokens_BL, seeds_B)` once.

    Labels are chosen at the full length L, so they do not depend on `seq_len`. Windows lie end to end. The
    last one is moved back until it is full, and what it repeats is only context.
    """
    if tokens_BL.shape[-1] <= seq_len or not len(tokens_BL):
        return objective(tokens_BL[..., :seq_len], seeds_B)
    if isinstance(objective, GivenTokens):
        return objective(objective.windows(tokens_BL, seq_len), seeds_B)
    special = objective.special
    width = seq_len - 2
    device = tokens_BL.device
    lengths_B = (objective.is_text(tokens_BL) * torch.arange(tokens_BL.shape[1], device=device)).amax(1)
    windows_B = (lengths_B + width - 1) // width
    row_R = torch.repeat_interleave(windows_B)
    scored_R = (torch.arange(len(row_R), device=device) - (windows_B.cumsum(0) - windows_B)[row_R]) * width
    start_R = scored_R.minimum((lengths_B[row_R] - width).clamp(min=0))
    places_RS = start_R[:, None] + torch.arange(seq_len, device=device)
    new_RS = places_RS > scored_R[:, None]
    new_RS[:, -1] = False

    def cut(ids_BL: Tensor) -> Tensor:
        ids_RS = ids_BL[row_R[:, None], places_RS]
        ids_RS[:, 0] = special.cls
        ids_RS[lengths_B[row_R] > width, -1] = special.sep
        return ids_RS

    if isinstance(objective, NextToken):
        batch = objective(cut(tokens_BL), seeds_B[row_R])
        return batch._replace(labels_BK=batch.labels_BK.where(new_RS[:, 1:-1], NO_LABEL))
    whole = objective(tokens_BL, seeds_B)
    labels_BL = torch.full_like(whole.ids_BS, NO_LABEL).scatter(1, whole.where_BK, whole.labels_BK)
    labels_RS = labels_BL[row_R[:, None], places_RS].where(new_RS, NO_LABEL)
    labels_R = (labels_RS != NO_LABEL).sum(1)
    where_RK = labels_RS.topk(int(labels_R.max()) if len(row_R) else 1).indices  # NO_LABEL is below any id.
    attend_RS = whole.attend_BS[row_R[:, None], places_RS]
    batch = Batch(cut(whole.ids_BS), attend_RS, where_RK, labels_RS.gather(1, where_RK))
    return Batch(*(part[labels_R > 0] for part in batch))
