"""Chats become token ids, with those that bear loss marked, and with whole turns dropped until they fit."""

import hashlib
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dp_sweeps.data.chats import Chat, Message, Rendered, Span, Template, TemplateError
from dp_sweeps.data.manifest import token_dtype
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec.errors import InputError


class _Encoded(NamedTuple):
    ids: NDArray  # a token that bears loss is stored as ~id
    reply_ends: NDArray  # how many tokens there are up to the end of each reply


class ChatEncoder:
    def __init__(self, tokenizer: TextTokenizer, seq_len: int, templated: bool) -> None:
        self._tokenizer, self._seq_len, self.templated = tokenizer, seq_len, templated
        self._dtype = token_dtype(tokenizer.vocab_size, "chat")
        content = f"{tokenizer.fingerprint} {seq_len} {templated} {tokenizer.settings}"
        self.fingerprint = hashlib.sha256(content.encode()).hexdigest()[:32]
        self.ends: tuple[int, ...] = (tokenizer.special.sep,)
        if not templated:
            return
        if not tokenizer.chat_template:
            raise InputError(
                f"The tokenizer {tokenizer.name} has no chat template, which lists of messages need. Give "
                "--tokenizer an instruction-tuned model, or give prompts and completions as plain strings."
            )
        self._backend = tokenizer.trusting_backend()
        ids = tokenizer.special_tokens
        try:
            self._template = Template(tokenizer.chat_template, tokenizer.named_tokens, ids)
        except TemplateError as error:
            raise InputError(
                f"The chat template of {tokenizer.name} fails on a simple chat: {error}"
            ) from None
        self.ends = tuple(dict.fromkeys([*(ids[token] for token in self._template.ends), *self.ends]))

    def encode(self, chats: list[Chat]) -> tuple[NDArray, NDArray[np.int64], NDArray[np.int64]]:
        """The ids of all the chats end to end, how many each has, and each one's dropped (turns, tokens)."""
        kept, dropped = [], np.zeros((len(chats), 2), np.int64)
        for number, (chat, whole) in enumerate(zip(chats, self._encode_all(chats), strict=True)):
            turns, ids = self._fitted(chat, whole)
            kept.append(ids)
            dropped[number] = len(chat.messages) - turns, max(len(whole.ids) - len(ids), 0)
        return np.concatenate(kept), np.array([len(ids) for ids in kept], np.int64), dropped

    def _fitted(self, chat: Chat, encoded: _Encoded) -> tuple[int, NDArray]:
        """All the turns, or else the most from the start that fit and end with a reply: how many, and ids.

        The shorter chat is rendered anew, since a template may write the last turn otherwise than the rest.
        """
        turns = len(chat.messages)
        while len(encoded.ids) > self._seq_len:
            stops = [number for number, message in enumerate(chat.messages, 1) if message.learned]
            reach = zip(stops, encoded.reply_ends, strict=False)
            turns = max((stop for stop, end in reach if end <= self._seq_len and stop < turns), default=0)
            (encoded,) = self._encode_all([chat._replace(messages=chat.messages[:turns])])
        return (turns if len(encoded.ids) else 0), encoded.ids

    def _encode_all(self, chats: list[Chat]) -> list[_Encoded]:
        """A chat with no reply has nothing to learn from, and gets no ids."""
        answered = [chat for chat in chats if _has_reply(chat.messages)]
        done = iter((self._through_template if self.templated else self._plain)(answered) if answered else ())
        nothing = _Encoded(np.zeros(0, self._dtype), np.zeros(0))
        return [next(done) if _has_reply(chat.messages) else nothing for chat in chats]

    def _plain(self, chats: list[Chat]) -> list[_Encoded]:
        """The prompt is tokenised alone, as it will be when the model is asked to complete it."""
        tokens, lengths = self._tokenizer.encode([each.content for chat in chats for each in chat.messages])
        texts = np.split(tokens.astype(self._dtype), np.cumsum(lengths)[:-1])
        start, end = self._tokenizer.special.cls, self._tokenizer.special.sep
        joined = (
            np.concatenate([[start], prompt, ~completion, [~end]], dtype=self._dtype)
            for prompt, completion in zip(texts[::2], texts[1::2], strict=True)
        )
        return [_Encoded(ids, np.array([len(ids)])) for ids in joined]

    def _through_template(self, chats: list[Chat]) -> list[_Encoded]:
        rendered = [self._rendered(chat) for chat in chats]
        encodings = self._backend.encode_batch([each.text for each in rendered], add_special_tokens=False)
        return [
            self._marked(
                each, *self._without_spelled(each, np.array(encoding.ids), np.array(encoding.offsets))
            )
            for each, encoding in zip(rendered, encodings, strict=True)
        ]

    def _rendered(self, chat: Chat) -> Rendered:
        try:
            return self._template.render(chat.messages)
        except TemplateError as error:
            raise InputError(
                f"{chat.place} has a chat that the template of {self._tokenizer.name} cannot take: {error}"
            ) from None

    def _without_spelled(self, rendered: Rendered, ids: NDArray, offsets: NDArray) -> tuple[NDArray, NDArray]:
        """Where a message spells a special token, all between the template's nearest two is read as text."""
        special = np.isin(ids, self._tokenizer.special.all)
        theirs = _overlapping(offsets, rendered.contents)
        for place in np.flatnonzero(ids == self._tokenizer.unknown):  # any rare character gives this one
            special[place] = bool(self._template.special.search(rendered.text, *offsets[place]))
        if not (spelled := special & theirs).any():
            return ids, offsets
        parts = []
        for before, after in pairwise([-1, *np.flatnonzero(special & ~theirs), len(ids)]):
            stretch = slice(before + 1, after)
            if spelled[stretch].any():
                start, end = offsets[before + 1, 0], offsets[after - 1, 1]
                own_ids, own_offsets = self._tokenizer.encode_with_offsets(rendered.text[start:end])
                parts.append((own_ids, own_offsets + start))
            else:
                parts.append((ids[stretch], offsets[stretch]))
            parts.append((ids[after : after + 1], offsets[after : after + 1]))
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def _marked(self, rendered: Rendered, ids: NDArray, offsets: NDArray) -> _Encoded:
        learned = _overlapping(offsets, [reply.span for reply in rendered.replies])
        learned[0] = False  # nothing comes before it
        reply_ends = np.searchsorted(offsets[:, 0], [reply.span[1] for reply in rendered.replies])
        ids = np.where(learned, ~ids, ids).astype(self._dtype)
        last = rendered.replies[-1]
        if last.end is None:  # the template writes no end token, without which a model cannot learn to stop
            ids = np.append(ids[: reply_ends[-1]], self._dtype.type(~self._tokenizer.special.sep))
        return _Encoded(ids, reply_ends)


def _has_reply(messages: tuple[Message, ...]) -> bool:
    return any(message.learned and message.content.strip() for message in messages)


def _overlapping(offsets: NDArray, spans: list[Span]) -> NDArray[np.bool_]:
    """Whether each token holds a character of any of the spans."""
    found = np.zeros(len(offsets), bool)
    firsts = np.searchsorted(offsets[:, 1], [start for start, _ in spans], side="right")
    lasts = np.searchsorted(offsets[:, 0], [end for _, end in spans])
    for first, last in zip(firsts, lasts, strict=True):
        found[first:last] = True
    return found
