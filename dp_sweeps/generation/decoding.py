"""Sample a causal model's continuations of a batch of prompts.

In tensor names, B is the batch, S the sequence and A the tokens that are allowed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dp_sweeps.spec import RunError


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
        rows = [torch.tensor(prompt, device=device) for prompt in prompts]
        ids_BS = pad_sequence(rows, batch_first=True, padding_value=self.end[0], padding_side="left")
        attend_BS = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
        allowed_A = torch.tensor([*self.text, *self.end], device=device)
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
            logits_BA = output.logits[:, -1, allowed_A[: len(self.text)] if length == 1 else allowed_A]
            next_B = allowed_A[self._choose(logits_BA, [draws[row].random() for row in active])]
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
            going_B = torch.tensor(going, device=device)
            ids_BS = torch.cat([ids_BS, next_B[:, None]], 1)[going_B]
            attend_BS = torch.cat([attend_BS, attend_BS[:, -1:]], 1)[going_B]
            if cache is not None and len(going) < len(active):
                cache.reorder_cache(going_B)
            active = [active[place] for place in going]
        return made

    def _choose(self, logits_BA: Tensor, uniforms: list[float]) -> Tensor:
        """Draw one token for each row by inverse-transform sampling, within the top `top_p` of the mass."""
        if not logits_BA.amax(1).isfinite().all():
            raise RunError("The model's output is not finite. Did its training diverge?")
        if self.temperature == 0:
            return logits_BA.argmax(1)
        order_BA = None
        if self.top_p < 1:
            logits_BA, order_BA = logits_BA.sort(descending=True, stable=True)
        below_BA = (logits_BA.double() / self.temperature).softmax(1).cumsum(1)
        nucleus_B1 = below_BA.gather(1, torch.searchsorted(below_BA, self.top_p * below_BA[:, -1:]))
        drawn_B1 = below_BA.new_tensor(uniforms)[:, None] * nucleus_B1
        place_B1 = torch.searchsorted(below_BA, drawn_B1, right=True)
        return (place_B1 if order_BA is None else order_BA.gather(1, place_B1))[:, 0]
