"""Chats, and prompts with their completions. A decoder learns only the replies."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dp_sweeps.data.cells import Example, Row
from dp_sweeps.data.chats import Chat, Message, completed, from_messages, from_pair
from dp_sweeps.data.dataset import Manifest
from dp_sweeps.data.split import NO_LABEL, Draws, Rows, Split
from dp_sweeps.data.template import Reply, Template, TemplateError
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.base import Task
from dp_sweeps.tasks.encoding import Encoded, Encoder


class Chats(Task):
    name = "chat"
    title = "chats or completions"
    columns = {
        "messages_column": "A column of chats: lists of messages with a role and content.",
        "prompt_column": "A column of prompts, which bear no loss: strings or messages.",
        "completion_column": "The column of their completions.",
    }
    packs = True
    prompted = True
    usual_seq_len = 512
    record_unit = "record:chat"  # The ledger must not take a whole chat for one of its messages.

    def reads(self, given: Collection[str]) -> list[str]:
        return ["messages_column"] if "messages_column" in given else ["prompt_column", "completion_column"]

    def read(self, row: Row) -> Example:
        if len(row.cells) == 1:
            chat = from_messages(row.cells[0], row.place)
        else:
            chat = from_pair(row.cells[0], row.cells[1], row.place)
        chat = completed(chat, row)
        return Example(chat.text, content=chat)

    def encoder(self, tokenizer: TextTokenizer, seq_len: int, labels: tuple[str, ...], first: Any) -> Encoder:
        return ChatEncoder(tokenizer, seq_len, first.templated, first.place)

    def next_token_rows(
        self, split: Split, indices: ArrayLike, seq_len: int, draws: Draws | None = None
    ) -> Rows:
        marked_BS = split.stored(indices, seq_len).ids_BW
        ids_BS = np.where(marked_BS < 0, ~marked_BS, marked_BS)
        next_BS = np.full_like(ids_BS, NO_LABEL)
        next_BS[:, :-1] = np.where(marked_BS < 0, ids_BS, NO_LABEL)[:, 1:]
        return np.stack([ids_BS, next_BS], 1)

    def scored_rows(self, split: Split, indices: NDArray, causal: bool, trained_on: str | None) -> Rows:
        if not causal:
            raise InputError(f"Only a decoder has a loss on {self.title}, and this is a masked model.")
        return self.next_token_rows(split, indices, split.seq_len)

    def remedy_for(self, shape: ModelSpec) -> str | None:
        if shape.causal:
            return None
        return "Only a decoder learns those. Set `variant: decoder`, or start from a decoder's weights."


class _Encoded(NamedTuple):
    ids: NDArray  # A token that bears loss is stored as its complement, ~id, which is negative.
    reply_ends: NDArray  # how many tokens there are up to the end of each reply


class ChatEncoder(Encoder):
    """Marks the tokens that bear loss, and drops whole turns from a chat's end until it fits."""

    marked = True

    def __init__(self, tokenizer: TextTokenizer, seq_len: int, templated: bool, place: str = "") -> None:
        """With the `place` of the input's first chat, every chat must have the same form as that one."""
        super().__init__(tokenizer, seq_len)
        self.width = seq_len
        self._first_place = place
        self._unanswered = 0
        if not templated:
            return
        source = tokenizer.settings.get("chat_template")
        if not source:
            raise InputError(
                f"The tokenizer {tokenizer.name} has no chat template, which lists of messages need. Give "
                f"{flag('tokenizer')} an instruction-tuned model, or give prompts and completions as plain "
                "strings."
            )
        self._aliased, aliases, self._own_ids = tokenizer.with_aliases()
        try:
            self._template = Template(source, tokenizer.named_tokens, aliases)
        except TemplateError as error:
            raise InputError(f"The template of {tokenizer.name} fails on a simple chat: {error}") from None
        self._spelled_ends += self._template.ends
        ends = dict.fromkeys([*map(tokenizer.id_of, self._template.ends), tokenizer.special.sep])
        self.framing = self.framing.changed(end=tuple(ends), templated=True)

    def encode(self, contents: list[Chat]) -> Encoded:
        for chat in contents:
            if self._first_place and chat.templated != self.framing.templated and chat.text:
                raise InputError(
                    f"{chat.place} and {self._first_place} differ: one has plain strings, and one has lists "
                    "of messages. Give every prompt and completion in one of the two forms."
                )
        wholes = self._encode_all(contents)
        kept = list(map(self._shortened, contents, wholes))
        lengths = np.array([len(ids) for ids in kept], np.int64)
        return Encoded(np.concatenate(kept), lengths, np.array([len(each.ids) for each in wholes]) - lengths)

    def fitted(self, encoded: Encoded, targets: NDArray) -> Encoded:
        assert encoded.dropped is not None
        self.cut += int(np.count_nonzero(encoded.dropped))
        self.dropped += int(encoded.dropped.sum())
        self.loss_tokens += int((encoded.tokens < 0).sum())
        self._unanswered += int((encoded.lengths == 0).sum())
        return encoded

    def learned_ids(self, tokens: NDArray) -> NDArray:
        return ~tokens[tokens < 0]

    def why_empty(self) -> str:
        return f"The input holds no reply to learn from, or no chat's first reply fits in {flag('seq_len')}."

    def advice(self, manifest: Manifest) -> Iterator[str]:
        yield from super().advice(manifest)
        if self._unanswered:
            yield f"Records with no reply, or none that fits: {self._unanswered:,}. Their owners still count."

    def _shortened(self, chat: Chat, encoded: _Encoded) -> NDArray:
        """The ids of the most turns from the start that fit and end with a reply.

        The shorter chat is rendered anew, since a template may write the last turn otherwise than the rest.
        """
        turns = len(chat.messages)
        while len(encoded.ids) > self.seq_len:
            stops = [number for number, message in enumerate(chat.messages, 1) if message.learned]
            reach = zip(stops, encoded.reply_ends, strict=False)
            turns = max((stop for stop, end in reach if end <= self.seq_len and stop < turns), default=0)
            (encoded,) = self._encode_all([chat._replace(messages=chat.messages[:turns])])
        return encoded.ids

    def _encode_all(self, chats: list[Chat]) -> list[_Encoded]:
        """A chat with no reply has nothing to learn from, and gets no ids."""
        chats = [chat._replace(messages=tuple(map(self._unended, chat.messages))) for chat in chats]
        answered = [chat for chat in chats if chat.has_reply]
        encode = self._through_template if self.framing.templated else self._plain
        done = iter(encode(answered) if answered else ())
        nothing = _Encoded(np.zeros(0, np.int32), np.zeros(0))
        return [next(done) if chat.has_reply else nothing for chat in chats]

    def _unended(self, turn: Message) -> Message:
        return turn._replace(content=self.without_end(turn.content)) if turn.role == "assistant" else turn

    def _plain(self, chats: list[Chat]) -> list[_Encoded]:
        """The prompt is tokenised alone, as it will be when the model is asked to complete it."""
        tokens, lengths = self.tokenizer.encode([each.content for chat in chats for each in chat.messages])
        texts = np.split(tokens.astype(np.int32), np.cumsum(lengths)[:-1])
        start, end = self.tokenizer.special.cls, self.tokenizer.special.sep
        joined = (
            np.concatenate([[start], prompt, ~completion, [~end]], dtype=np.int32)
            for prompt, completion in zip(texts[::2], texts[1::2], strict=True)
        )
        return [_Encoded(ids, np.array([len(ids)])) for ids in joined]

    def _through_template(self, chats: list[Chat]) -> list[_Encoded]:
        rendered = [self._rendered(chat) for chat in chats]
        encodings = self._aliased.encode_with_offsets([text for text, _ in rendered])
        return [self._marked(replies, *each) for (_, replies), each in zip(rendered, encodings, strict=True)]

    def _rendered(self, chat: Chat) -> tuple[str, list[Reply]]:
        try:
            return self._template.render(chat.messages, chat.tools)
        except TemplateError as error:
            raise InputError(
                f"{chat.place} has a chat that the template of {self.tokenizer.name} cannot take: {error}"
            ) from None

    def _marked(self, replies: list[Reply], ids: NDArray, offsets: NDArray) -> _Encoded:
        """A token bears loss if it holds any character of a reply, and is not the first of all."""
        ids = self._own_ids[ids]
        firsts = np.searchsorted(offsets[:, 1], [reply.start for reply in replies], side="right")
        reply_ends = np.searchsorted(offsets[:, 0], [reply.stop for reply in replies])
        learned = np.zeros(len(ids), bool)
        for first, after in zip(firsts, reply_ends, strict=True):
            learned[max(first, 1) : after] = True
        ids = np.where(learned, ~ids, ids)
        if replies[-1].end is None:  # Without an end token, a model cannot learn to stop.
            ids = np.append(ids[: reply_ends[-1]], np.int32(~self.tokenizer.special.sep))
        return _Encoded(ids, reply_ends)


TASK = Chats()
