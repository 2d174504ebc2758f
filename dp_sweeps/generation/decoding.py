"""Sample a causal model's continuations of a batch of prompts.

In tensor names, B is the batch, S the sequence and V the vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from dp_sweeps.spec import RunError

_BLOCK = 256  # tokens


class Continuation(NamedTuple):
    ids: list[int]  # without the end token
    ended: bool


@dataclass(frozen=True)
class Decoder:
    """Nucleus sampling that drops each row from the batch as soon as it has ended.

    Hugging Face's `generate` computes every row until the longest ends, which is about three times as slow
    on outputs of uneven length.
    """

    model: Any
    text: Sequence[int]  # the tokens that a text may hold
    end: Sequence[int]
    temperature: float
    top_p: float

    @torch.inference_mode()
    def continuations(
        self, prompts: Sequence[Sequence[int]], limits: Sequence[int], draws: Sequence[np.random.Generator]
    ) -> list[Continuation]:
        """Continue each prompt by at most its limit of tokens. An end token counts, and never comes first.

        Each row has its own random stream, so only rounding makes it depend on the rest of its batch.
        """
        device = self.model.device
        made = [Continuation([], False) for _ in prompts]
        # Prompts often repeat, so each is read once. `sources_B` says which row each record goes on from.
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        sources_B = torch.tensor([places[tuple(prompt)] for prompt in prompts], device=device)
        rows = [torch.tensor(prompt, device=device) for prompt in places]
        ids_BS = pad_sequence(rows, batch_first=True, padding_value=self.end[0], padding_side="left")
        attend_BS = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
        text_A = torch.tensor(self.text, device=device)
        active = list(range(len(prompts)))
        cache = None
        # Earlier versions of transformers 5 have only the second name.
        cache_name = "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"
        for length in range(1, max(limits) + 1):
            unseen = slice(None) if cache is None else slice(-1, None)
            output = self.model(
                input_ids=ids_BS[:, unseen],
                attention_mask=attend_BS,
                position_ids=(attend_BS.cumsum(1) - 1).clamp(min=0)[:, unseen],
                use_cache=True,
                logits_to_keep=1,
                **{cache_name: cache},
            )
            cache = output.get(cache_name)  # A model that has none reads its whole input again.
            logits_BV = output.logits[sources_B, -1].float()
            if spare := -logits_BV.shape[1] % _BLOCK:
                logits_BV = pad(logits_BV, (0, spare))
            barred_V = torch.full_like(logits_BV[0], -torch.inf).index_fill_(0, text_A, 0)
            barred_V[list(self.end)] = -torch.inf if length == 1 else 0
            next_B = self._choose(logits_BV.add_(barred_V), [draws[row] for row in active])
            going = []
            for place, (row, token) in enumerate(zip(active, next_B.tolist(), strict=True)):
                if token in self.end:
                    made[row] = made[row]._replace(ended=True)
                    continue
                made[row].ids.append(token)
                if length < limits[row]:
                    going.append(place)
            if not going:
                break
            going_B = sources_B[going]
            ids_BS = torch.cat([ids_BS[going_B], next_B[going, None]], 1)
            attend_BS = pad(attend_BS[going_B], (0, 1), value=1)
            if cache is not None and (length == 1 or len(going) < len(active)):
                cache.reorder_cache(going_B)
            sources_B = torch.arange(len(going), device=device)
            active = [active[place] for place in going]
        return made

    def _choose(self, logits_BV: Tensor, draws: Sequence[np.random.Generator]) -> Tensor:
        """Draw one token for each row, within the top `top_p` of the mass.

        A draw from outside that nucleus is repeated, which is far quicker than sorting the vocabulary.
        """
        highest_B1 = logits_BV.amax(1, keepdim=True)
        if not highest_B1.isfinite().all():
            raise RunError("The model's output is not finite. Did its training diverge?")
        if self.temperature == 0:
            return logits_BV.argmax(1)
        weights_BV = logits_BV.sub_(highest_B1).div_(self.temperature).exp_()
        chosen_B = torch.empty(len(draws), dtype=torch.long, device=logits_BV.device)
        rows_B = torch.arange(len(draws), device=logits_BV.device)
        while len(rows_B):
            drawn_B1, total_B = _drawn(weights_BV, [draws[row].random(2) for row in rows_B.tolist()])
            chosen_B[rows_B] = drawn_B1[:, 0]
            if self.top_p == 1:
                break
            likelier_B = weights_BV.where(weights_BV > weights_BV.gather(1, drawn_B1), 0).sum(1)
            outside_B = likelier_B >= self.top_p * total_B
            rows_B = rows_B[outside_B]
            weights_BV = weights_BV[outside_B]
        return chosen_B


def _drawn(weights_BV: Tensor, uniforms: list[NDArray]) -> tuple[Tensor, Tensor]:
    """A token for each row, and the row's total weight. It draws a block of tokens, and then one of those."""

    def place_in(weights_BK: Tensor, uniforms_B: Tensor) -> Tensor:
        below_BK = weights_BK.double().cumsum(1)
        return torch.searchsorted(below_BK, uniforms_B[:, None] * below_BK[:, -1:], right=True)

    first_B, second_B = torch.from_numpy(np.array(uniforms)).to(weights_BV.device).T
    blocks_BKW = weights_BV.unflatten(1, (-1, _BLOCK))
    sums_BK = blocks_BKW.sum(2)
    block_B1 = place_in(sums_BK, first_B)
    within_B1 = place_in(blocks_BKW.take_along_dim(block_B1[..., None], 1)[:, 0], second_B)
    return _BLOCK * block_B1 + within_B1, sums_BK.sum(1)
