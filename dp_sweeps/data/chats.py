"""Conversations: reading them as people export them, and rendering them with a chat template.

Each `TypeError` here says what a row has, and quotes none of it.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from dp_sweeps.data.cells import as_string, with_plain_newlines

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant", "ai": "assistant",
}  # fmt: skip
_NOT_TEXT = ("tool_calls", "function_call", "reasoning_content", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")
_FORM = '[{"role": "user", "content": "…"}, …]'
_OPEN, _CLOSE, _OPEN_REPLY, _CLOSE_REPLY, _SPELLED = map(chr, range(0xD800, 0xD805))
_MARK = re.compile(f"([{_OPEN}-{_SPELLED}])")
_AROUND = re.compile(f"[{_OPEN}-{_CLOSE_REPLY}]")
Span = tuple[int, int]  # of characters
# Some templates write the date. They get a fixed one, since a dataset must not change from day to day.
_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_TODAY = datetime(2025, 1, 1)


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant"
    content: str
    learned: bool  # whether it bears loss


class Chat(NamedTuple):
    messages: tuple[Message, ...]
    templated: bool  # False for a plain prompt and its completion
    place: str  # its file and line, for errors

    @property
    def text(self) -> str:
        return with_plain_newlines("\n".join(message.content for message in self.messages)).strip()

    @property
    def has_reply(self) -> bool:
        return any(message.learned and message.content.strip() for message in self.messages)


def from_messages(cell: Any, place: str) -> Chat:
    """Every reply of the assistant bears loss."""
    listed = _listed(cell)
    if listed is None and not _is_blank(cell):
        raise TypeError(f"no list of messages. Write them as JSON: {_FORM}")
    return Chat(tuple(_message(each, learned=True) for each in listed or ()), True, place)


def from_pair(prompt: Any, completion: Any, place: str) -> Chat:
    """Two strings or two lists of messages. Only the completion bears loss."""
    asked = _listed(prompt)
    answered = _listed(completion)
    stored_as_lists = isinstance(prompt, list) or isinstance(completion, list)
    written_as_lists = _are_messages(asked) and (_are_messages(answered) or _is_blank(completion))
    if not (stored_as_lists or written_as_lists):
        question, answer = (with_plain_newlines(as_string(cell, "text")) for cell in (prompt, completion))
        return Chat((Message("user", question, False), Message("assistant", answer, True)), False, place)
    if (asked is None and not _is_blank(prompt)) or (answered is None and not _is_blank(completion)):
        raise TypeError("a string and a list as its prompt and completion. Give two strings, or two lists")
    messages = [_message(each, learned=False) for each in asked or ()]
    messages += [_message(each, learned=True) for each in answered or ()]
    return Chat(tuple(messages), True, place)


def _listed(cell: Any) -> list[Any] | None:
    """The list that a cell holds, itself or as JSON."""
    if isinstance(cell, str | bytes) and cell.lstrip()[:1] in ("[", b"["):
        try:
            cell = json.loads(cell, strict=False)
        except (ValueError, RecursionError):
            return None
    return cell if isinstance(cell, list) else None


def _is_blank(cell: Any) -> bool:
    return not isinstance(cell, dict | list) and not as_string(cell, "messages").strip()


def _are_messages(listed: list[Any] | None) -> bool:
    return bool(listed) and all(
        isinstance(each, dict) and {"role", "from"} & _fields(each).keys() for each in listed or ()
    )


def _fields(stored: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in stored.items()}


def _message(stored: Any, learned: bool) -> Message:
    fields = _fields(stored) if isinstance(stored, dict) else {}
    if any(fields.get(key) for key in _NOT_TEXT):
        raise TypeError(
            "a message with tool calls or a field of reasoning. Only its `content` can be learned"
        )
    # Parquet gives every message each field that any has, so a null may stand beside the real one.
    role_key, content_key = ("role", "content") if fields.get("role") is not None else ("from", "value")
    if role_key not in fields or content_key not in fields:
        raise TypeError(f"a message without `role` and `content`, or `from` and `value`. Write {_FORM}")
    role = _ROLES.get(str(fields[role_key]).strip().lower())
    if role is None:
        raise TypeError(f"a message whose role is none of these: {', '.join(_ROLES)}")
    content = fields[content_key]
    text = "".join(map(_part, content)) if isinstance(content, list) else _part(content)
    return Message(role, text, learned and role == "assistant")


def _part(part: Any) -> str:
    if isinstance(part, dict):
        if part.get("type", "text") not in _TEXT_PARTS or "text" not in part:
            raise TypeError("a message with a part that is not text")
        part = part["text"]
    return as_string(part, "message's text")


_PROBE = [Message("user", "A", False), Message("assistant", "B", True)] * 2


class TemplateError(ValueError):
    """Says why a conversation cannot be rendered, and quotes none of it."""


class Reply(NamedTuple):
    span: Span  # with the token that ends the turn
    end: str | None  # that token, if the template writes one


class Rendered(NamedTuple):
    text: str
    replies: list[Reply]
    contents: list[Span]  # what the messages themselves hold


class Template:
    """A chat template, rendered so that it is known which characters are whose, and which bear loss.

    Each message is rendered between marks, which are then taken out. That needs no `{% generation %}` tags,
    and holds for a template that rewrites earlier turns. The marks are lone surrogates, which no valid text
    has.
    """

    def __init__(self, source: str, variables: Mapping[str, str], special_tokens: Iterable[str]) -> None:
        """`variables` are those that the template may read, such as `eos_token`."""
        self._source = _DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), source)
        self._variables = dict(variables)
        any_token = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True)))
        self.special = re.compile(any_token)
        self._turn_end = re.compile(rf"\s*({any_token})")
        asked, answered = (
            self._filled(map(_marked, _PROBE[:turns]), prompt=turns == 1).partition(_CLOSE)[2]
            for turns in (1, 2)
        )
        # What lies between a user's words and the first thing that the model writes itself.
        self._cue = os.path.commonprefix([asked, answered])  # noqa: RUF071  (these are no paths)
        self.ends = [reply.end for reply in reversed(self.render(_PROBE).replies) if reply.end]

    def render(self, messages: Sequence[Message]) -> Rendered:
        """The text that `apply_chat_template` gives, and where in it the messages are."""
        messages = [each._replace(content=self.special.sub(_broken, each.content)) for each in messages]
        marked = self._filled(map(_marked, messages))
        if _AROUND.sub("", marked) != self._filled(messages):
            raise TemplateError("it rewrites a message so that its text cannot be found")
        parts = _MARK.split(marked)
        text = "".join(parts[::2])
        rendered = Rendered(text, [], [])
        place = closed = 0
        opened = None
        for before, mark in zip(parts[::2], parts[1::2], strict=False):
            place += len(before)
            if mark == _SPELLED:
                rendered.contents.append((place - 1, place))
            elif mark in (_OPEN, _OPEN_REPLY):
                opened = place
            else:
                if opened is not None:
                    rendered.contents.append((opened, place))
                if mark == _CLOSE_REPLY:
                    rendered.replies.append(self._reply(text, closed, opened, place))
                closed = place
                opened = None
        if len(rendered.replies) != sum(message.learned for message in messages):
            raise TemplateError("it does not write each of the assistant's messages once")
        return rendered

    def _reply(self, text: str, after: int, opened: int | None, closed: int) -> Reply:
        """A template that drops the start of a reply, such as its reasoning, drops the opening mark too."""
        cue = text.find(self._cue, after, closed) if opened is None else text.rfind(self._cue, after, opened)
        start = cue + len(self._cue) if cue >= 0 else opened
        if start is None:
            raise TemplateError("the start of a reply cannot be found in what it writes")
        end = self._turn_end.match(text, closed)
        return Reply((start, end.end()), end[1]) if end else Reply((start, closed), None)

    def _filled(self, messages: Iterable[Message], prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        chat = [{"role": message.role, "content": message.content} for message in messages]
        try:
            texts, _ = render_jinja_template(
                [chat], chat_template=self._source, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:  # a template is a program, and may fail in any way
            is_its_own_wording = str(error) and str(error) in self._source
            raise TemplateError(str(error) if is_its_own_wording else type(error).__name__) from None
        return str(texts[0])


def _broken(token: re.Match[str]) -> str:
    return token[0][0] + _SPELLED + token[0][1:]


def _marked(message: Message) -> Message:
    """The marks go inside any whitespace at the ends, so that a template can still trim it."""
    core = message.content.strip()
    if not core and not message.learned:
        return message
    left, right = (_OPEN_REPLY, _CLOSE_REPLY) if message.learned else (_OPEN, _CLOSE)
    return message._replace(content=message.content.replace(core, left + core + right, 1))
