"""A loaded model, which writes records in the format that it was trained on."""

import heapq
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dp_sweeps.data.chats import Chat, Message
from dp_sweeps.data.split import ModelFraming, framing_of
from dp_sweeps.data.tokenizer import load_tokenizer
from dp_sweeps.generation import GenerateOptions
from dp_sweeps.generation.decoding import Decoder
from dp_sweeps.generation.journal import Batch, Journal
from dp_sweeps.models.pretrained import Fetched, classes_of, is_causal, load_export, longest_input
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.tasks import task_of
from dp_sweeps.tasks.chat import ChatEncoder
from dp_sweeps.training.placement import Placement

_DEFAULT_MAX_TOKENS = 128  # for a model that does not say how long its training sequences were
NO_PROMPT = Chat((Message("user", "", learned=False),), False, "The empty prompt")
_ANY_REPLIES = Message("assistant", "A", learned=True), Message("assistant", "7", learned=True)
_TOKENS_AT_ONCE = 32_768
_MOST_AT_ONCE = 512  # records
_UNCUT = 2**31


class Prompt(NamedTuple):
    chat: Chat  # the turns before the reply; a plain prompt is one turn of the user's
    ids: list[int]  # for a chat, the model's whole input; for plain text, only the text's own tokens


class Writer:
    def __init__(self, fetched: Fetched, options: GenerateOptions, placement: Placement) -> None:
        model, missing = load_export(fetched.address, fetched.base)
        if classes_of(model.config) or not is_causal(model.config):
            kind = "classifier" if classes_of(model.config) else "masked language model"
            raise InputError(
                f"{fetched.name} is a {kind}, which writes no text. Train with `variant: decoder`, or from a "
                "decoder's weights, with `task: generate` beside `pretrained` if the text has labels."
            )
        if missing:
            raise InputError(f"The model {fetched.name} lacks some of its weights, such as {missing[0]}.")
        self._tokenizer = load_tokenizer(fetched.address)
        special = self._tokenizer.special
        framing = framing_of(Path(fetched.address)) or ModelFraming(start=(special.cls,), end=(special.sep,))
        text = sorted(set(range(self._tokenizer.vocab_size)) - {*special.all, *framing.end})
        if model.config.model_type == "llama" and placement.rounds(model.config.hidden_size):
            for weight in model.parameters():  # Its buffers, which give the positions, stay exact.
                weight.data = weight.data.bfloat16()
        if head := model.get_output_embeddings():
            # Given a slice of the last positions, torch would copy this layer's weights for every row.
            head.register_forward_pre_hook(lambda _, given: given[0].contiguous())
        self._decoder = Decoder(
            model.to(placement.device), text, framing.end, options.temperature, options.top_p
        )
        self._longest = longest_input(model) or _UNCUT
        self._most = options.max_tokens or framing.seq_len or _DEFAULT_MAX_TOKENS
        self._batch_size = options.batch_size or min(max(_TOKENS_AT_ONCE // self._most, 1), _MOST_AT_ONCE)
        self.framing = framing
        self.prompted = task_of(framing).prompted

    def prompts(self, chats: list[Chat]) -> list[Prompt]:
        """A chat gets all that would precede a reply's own words in training, such as an empty thought."""
        listed = next((chat for chat in chats if chat.templated), None)
        if listed and not self.framing.templated:
            raise InputError(f"{listed.place} has a list of messages, and this model takes only text.")
        if self.prompted:
            replies = (self._answered(chats, reply) for reply in _ANY_REPLIES)
            rows = [list(os.path.commonprefix(both)) for both in zip(*replies, strict=True)]  # noqa: RUF071
        else:
            rows = _split(*self._tokenizer.encode([chat.text for chat in chats]))
        return list(map(Prompt, chats, rows))

    def _answered(self, chats: list[Chat], reply: Message) -> list[list[int]]:
        answered = [chat._replace(messages=(*chat.messages, reply)) for chat in chats]
        tokens, lengths, _ = ChatEncoder(self._tokenizer, _UNCUT, self.framing.templated).encode(answered)
        return _split(np.where(tokens < 0, ~tokens, tokens), lengths)

    def input_for(self, label: int, prompt: Prompt) -> list[int]:
        start = () if self.prompted else self.framing.start
        ids = [*start, *(self.framing.label_prompts[label] if self.framing.labels else ()), *prompt.ids]
        if len(ids) > self._longest:
            raise InputError(
                f"{prompt.chat.place} comes to {len(ids):,} tokens, and the model takes at most "
                f"{self._longest:,}. Shorten it."
            )
        return ids

    def filling(self, journal: Journal, requests: Iterable[tuple[int, Prompt]]) -> Iterator[Batch]:
        """Write a record for each label and prompt that the journal lacks, and yield each new batch."""
        lacking = islice(enumerate(requests), journal.count, None)
        while batch := dict(islice(lacking, self._batch_size)):
            records = list(self._records(batch, journal.seed))
            journal.add(records)
            yield records

    def _records(self, batch: dict[int, tuple[int, Prompt]], seed: int) -> Iterator[dict[str, Any]]:
        """`batch` has each record's label and prompt, by the record's number, which seeds its draws."""
        inputs = [self.input_for(label, prompt) for label, prompt in batch.values()]
        # The last token is never fed back, so it needs no position.
        limits = [min(self._most, self._longest + 1 - len(ids)) for ids in inputs]
        draws = [np.random.default_rng([seed, number]) for number in batch]
        try:
            made = self._decoder.continuations(inputs, limits, draws)
        except torch.OutOfMemoryError:
            raise RunError(f"The GPU ran out of memory. Lower {flag('batch_size')}.") from None
        for (label, prompt), (ids, ended) in zip(batch.values(), made, strict=True):
            yield self._record(label, prompt, ids) | {"cut_short": not ended}

    def _record(self, label: int, prompt: Prompt, ids: list[int]) -> dict[str, Any]:
        chat = prompt.chat
        decode = self._tokenizer.decode
        labelled = {"label": self.framing.labels[label]} if self.framing.labels else {}
        if chat is NO_PROMPT:
            return {"text": decode(ids).strip(), **labelled}
        if self.framing.templated:
            turns = [message.as_dict() for message in chat.messages]
            return {"messages": [*turns, {"role": "assistant", "content": decode(ids).strip()}]}
        if self.prompted:
            return {"prompt": chat.messages[-1].content, "completion": decode(ids)}
        # A token may decode differently at the start of a text, so decode it together with its prompt.
        rest = decode(prompt.ids + ids)[len(decode(prompt.ids)) :]
        return {"text": chat.text + rest, **labelled, "prompt": chat.text, "completion": rest}


def _split(tokens: NDArray, lengths: NDArray) -> list[list[int]]:
    return [row.tolist() for row in np.split(tokens, np.cumsum(lengths)[:-1])]


def in_turn(shares: Mapping[int, float]) -> Iterator[tuple[int, int]]:
    """Yield labels without end, each with the number of times that it has already been yielded.

    The order is that of Sainte-Laguë's method, so the shares are close to right wherever the caller stops.
    """
    turns = sorted((1 / share, label, 0) for label, share in shares.items())
    while True:
        _, label, before = turns[0]
        yield label, before
        heapq.heapreplace(turns, ((2 * before + 3) / shares[label], label, before + 1))
