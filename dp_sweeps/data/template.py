"""Rendering a chat with its model's template, and finding in that text the replies that bear loss."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from typing import Any, NamedTuple

from dp_sweeps.data.chats import Message

# These are lone surrogates, which no valid text has.
_MARK = re.compile("\ud800([0-9]+) ([a-z0-9]+)\ud801")  # with a message's number, and a place in it
_BREAK = "\ud802"
# Some templates write the date. They get a fixed one, since a dataset must not change from day to day.
_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_TODAY = datetime(2025, 1, 1)
_ASKED = Message("user", "A", False)
_ANSWERED = Message("assistant", "B", True)
_THOUGHT = Message("assistant", "<think>\nC\n</think>\n\nB", True)
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_CALLED = Message("assistant", "", True, {"tool_calls": [_CALL]})
_RETURNED = Message("tool", "C", False, {"name": "f", "tool_call_id": "123456789"})


class TemplateError(ValueError):
    """Says why a conversation cannot be rendered, and quotes none of it."""


class Reply(NamedTuple):
    start: int
    stop: int  # after the token that ends the turn
    end: str | None  # that token's alias, if the template writes one


class Template:
    """A chat template, rendered so that it is known which characters bear loss.

    Each message is rendered with marks, which are then taken out. That needs no `{% generation %}` tags, and
    holds for a template that rewrites earlier turns. The special tokens that the template writes are replaced
    by their aliases, and those that a message spells are not.
    """

    def __init__(self, source: str, variables: Mapping[str, str], aliases: Mapping[str, str]) -> None:
        """`variables` are those that the template may read, such as `eos_token`."""
        self._source = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        self._variables = variables
        self._aliases = aliases
        any_token = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
        self._special = re.compile(f"(?:{any_token})(?!{_BREAK})")
        self._alias = re.compile(rf"\s*({'|'.join(aliases.values())})")
        # A reasoning model's last turn may begin otherwise than its earlier ones.
        self._cues = [self._cue([_ASKED], [_ANSWERED]), self._cue([_ASKED], [_THOUGHT, _ASKED, _ANSWERED])]
        _, replies = self.render([_ASKED, _ANSWERED] * 2)
        self._call_ends = [reply.end for reply in reversed(replies) if reply.end]
        self.ends = [token for end in self._call_ends for token in aliases if aliases[token] == end]
        with suppress(TemplateError, IndexError):  # Many templates know no tools.
            after_call = self._filled([_marked(_ASKED, 0), _marked(_CALLED, 1)]).rpartition("\ud801")[2]
            self._call_ends += self._alias.findall(after_call)[-1:]
            cue = self._cue([_ASKED, _CALLED, _RETURNED], [_ANSWERED])  # Its start may hold the call's id.
            self._cues.append(cue[cue.rindex(self._alias.findall(cue)[-1]) :])

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> tuple[str, list[Reply]]:
        """The text that `apply_chat_template` gives, and where in it the replies are."""
        plain = [message.as_dict() for message in messages]
        text = self._filled(plain, tools)
        if tools and text == self._filled(plain):
            raise TemplateError("it does not write the tools. Use a model that was trained to call them.")
        marked = self._filled([_marked(message, number) for number, message in enumerate(messages)], tools)
        if _MARK.sub("", marked) != text:
            raise TemplateError("it rewrites a message so that its text cannot be found.")
        places: dict[int, dict[str, int]] = defaultdict(dict)  # in `text`, by message and by mark
        skipped = 0
        for mark in _MARK.finditer(marked):
            places[int(mark[1])].setdefault(mark[2], mark.start() - skipped)
            skipped += len(mark[0])
        replies = []
        after = 0
        for number, message in enumerate(messages):
            own = places[number]
            calls = [f"call{call}" for call in range(len(message.fields.get("tool_calls", ())))]
            if not own.keys() >= {*calls, *(["close"] if _has_marked_content(message) else [])}:
                raise TemplateError(
                    f"it leaves out some or all of message {number + 1}, which is the {message.role}'s. Move "
                    "that into a message that it writes, or use another model."
                )
            if message.learned:
                if calls:
                    limit = min(places[number + 1].values(), default=len(text))
                    stop = self._end_of_calls(text, own[calls[-1]], limit)
                else:
                    end = self._alias.match(text, own["close"])
                    stop = (end.end(), end[1]) if end else (own["close"], None)
                replies.append(Reply(self._start(text, after, own, message), *stop))
            after = max(own.values(), default=after)
        return text, replies

    def _start(self, text: str, after: int, own: Mapping[str, int], message: Message) -> int:
        """A template that drops the start of a reply, such as its reasoning, drops the opening mark too."""
        find = text.find if own.keys() == {"close"} or "thinking" in message.fields else text.rfind
        for cue in self._cues[:1] if "open" in own and not message.fields else self._cues:
            if (place := find(cue, after, min(own.values()))) >= 0:
                return place + len(cue)
        if "open" not in own:
            raise TemplateError("the start of a reply cannot be found in what it writes.")
        return min(own.values())

    def _end_of_calls(self, text: str, last_call: int, limit: int) -> tuple[int, str | None]:
        """A call may hold special tokens of its own, so one that ends a turn is preferred to the first."""
        tokens = self._alias.finditer(text, last_call, limit)
        end = min(tokens, key=lambda token: token[1] not in self._call_ends, default=None)
        return (end.end(), end[1]) if end else (limit, None)

    def _cue(self, asked: list[Message], answered: list[Message]) -> str:
        """What lies between the last words that are `asked` and the first thing that the model writes."""
        chat = [_marked(message, number) for number, message in enumerate(asked + answered)]
        texts = (self._filled(chat[: len(asked)], prompt=True), self._filled(chat))
        rests = [text.partition(_mark(len(asked) - 1, "close"))[2] for text in texts]
        return os.path.commonprefix(rests)  # noqa: RUF071  (these are no paths)

    def _filled(self, chat: list[dict[str, Any]], tools: Sequence[Any] = (), prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        chat, tools = self._broken([chat, list(tools)])
        try:
            texts, _ = render_jinja_template(
                [chat],
                tools or None,
                chat_template=self._source,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            is_its_own_wording = str(error) and str(error) in self._source
            raise TemplateError(str(error) if is_its_own_wording else type(error).__name__) from None
        return self._special.sub(lambda token: self._aliases[token[0]], texts[0]).replace(_BREAK, "")

    def _broken(self, value: Any) -> Any:
        """With each special token that it spells broken up, so that the token gets no alias."""
        if isinstance(value, str):
            return self._special.sub(lambda token: _BREAK.join(token[0]) + _BREAK, value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(each) for key, each in value.items()}
        return list(map(self._broken, value)) if isinstance(value, list | tuple) else value


def _mark(number: int, place: str) -> str:
    return f"\ud800{number} {place}\ud801"


def _has_marked_content(message: Message) -> bool:
    return bool(message.content.strip()) or (message.learned and "tool_calls" not in message.fields)


def _marked(message: Message, number: int) -> dict[str, Any]:
    """The marks go inside any whitespace at the ends, so that a template can still trim it."""
    marked = message.as_dict()
    if _has_marked_content(message):
        core = message.content.strip()
        inside = _mark(number, "open") + core + _mark(number, "close")
        marked["content"] = message.content.replace(core, inside, 1)
    if calls := marked.get("tool_calls"):
        marked["tool_calls"] = deepcopy(calls)
        for place, call in enumerate(marked["tool_calls"]):
            call["function"]["name"] += _mark(number, f"call{place}")
    return marked
