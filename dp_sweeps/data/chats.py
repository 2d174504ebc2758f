"""Conversations and instructions, as people export them.

Each `TypeError` here says what a row has, and quotes none of it.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dp_sweeps.data.cells import Row, as_label, as_string, with_plain_newlines

_ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant", "ai": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "ipython": "tool",
    "function_call": "assistant",
}  # fmt: skip
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss", "train", "training")  # With 0 or false in one of these, a reply bears no loss.
_YES_OR_NO = ("", "0", "1", "false", "true")
_UNUSED = ("name", "refusal", "audio", "loss_scale", "train_detail")
_TEXT_PARTS = ("text", "input_text", "output_text")
_FORM = '[{"role": "user", "content": "…"}, …]'
_WRITTEN_CHAT = re.compile(
    r"""\s*(\[[\s"']*\{|\{(?=\W*role))(?=.*\b(role|from)\\?["'])(?=.*\b(content|value)\\?["'])""", re.I | re.S
)
# The columns that known formats have beside a chat or a prompt.
BESIDE = {
    "system", "system_prompt", "history", "instruction", "input", "context", "reasoning",
    "tools", "functions", "documents", "images", "chat_template_kwargs",
}  # fmt: skip


class Message(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"
    content: str
    learned: bool  # whether it bears loss
    fields: Mapping[str, Any] = {}  # what else a template reads, such as `tool_calls`
    unused: tuple[str, ...] = ()  # the keys of known formats that it had, and that have no effect

    @property
    def text(self) -> str:
        calls = [_as_json(call["function"]["arguments"]) for call in self.fields.get("tool_calls", ())]
        thoughts = [self.fields["thinking"]] if "thinking" in self.fields else []
        return "\n".join([*thoughts, self.content, *calls])

    def as_dict(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **self.fields}


class Chat(NamedTuple):
    messages: tuple[Message, ...]
    templated: bool  # False for a plain prompt and its completion
    place: str  # its file and line, for errors
    tools: tuple[Any, ...] = ()  # the schemas of those that the assistant may call

    @property
    def text(self) -> str:
        return with_plain_newlines("\n".join(message.text for message in self.messages)).strip()

    @property
    def has_reply(self) -> bool:
        return any(message.learned and message.text.strip() for message in self.messages)


def from_messages(cell: Any, place: str) -> Chat:
    """Every reply of the assistant bears loss, unless its weight is 0."""
    return Chat(tuple(_message(each, learned=True) for each in _listed(cell, "messages")), True, place)


def from_pair(prompt: Any, completion: Any, place: str) -> Chat:
    """Two strings or two lists of messages. Only the completion bears loss."""
    scalars = [as_string(cell, "text") for cell in (prompt, completion) if not isinstance(cell, list | dict)]
    strings = [text for text in scalars if not _WRITTEN_CHAT.match(text)]
    if len(strings) == 2:
        question, answer = map(with_plain_newlines, strings)
        return Chat((Message("user", question, False), Message("assistant", answer, True)), False, place)
    if not all(map(_is_blank, strings)):
        raise TypeError("a string and a list as its prompt and completion. Give two strings, or two lists")
    messages = [_message(each, learned=False) for each in _listed(prompt, "messages")]
    return Chat((*messages, *from_messages(completion, place).messages), True, place)


def completed(chat: Chat, row: Row) -> Chat:
    """Add what the row's other columns hold for this chat. A warning names all that is added or left out."""
    filled = {key: cell for key, cell in row.beside.items() if chat.text and not _is_blank(cell)}
    left = dict(filled)

    def texts(*keys: str) -> list[str]:
        found = [key for key in keys if key in left and not isinstance(left[key], list | dict)]
        return [with_plain_newlines(as_string(left.pop(key), key)) for key in found]

    def items(*keys: str) -> list[Any]:
        found = [key for key in keys if isinstance(_parsed(left.get(key)), list)]
        return [item for key in found for item in _parsed(left.pop(key))]

    if chat.templated:
        systems = [text for text in texts("system", "system_prompt") if text != chat.messages[0].content]
        messages = (*(Message("system", text, False) for text in systems), *chat.messages)
        chat = chat._replace(messages=messages, tools=tuple(map(_tool, items("tools", "functions"))))
    elif row.column in ("instruction", "question"):  # as in Alpaca, Dolly and OpenOrca
        asked, answered = chat.messages
        history = [_part(turn) for pair in items("history") for turn in _listed(pair, "turns")]
        parts = [*texts("system", "system_prompt"), *history, asked.content, *texts("input", "context")]
        chat = chat._replace(messages=(asked._replace(content="\n\n".join(filter(None, parts))), answered))
    for key in filled:
        row.warn(f"The column {key!r} is {'left out' if key in left else 'part of each prompt'}.")
    for message in chat.messages:
        for key in message.unused:
            row.warn(f"Some messages have a value of {key!r} that has no effect.")
        if "thinking" in message.fields:
            row.warn("A message's reasoning is learned only in the turns where the chat template writes it.")
    return chat


def _is_blank(cell: Any) -> bool:
    return cell in (None, [], {}) or cell != cell or not str(cell).strip()  # Only NaN differs from itself.


def _parsed(cell: Any) -> Any:
    """A table's cell may hold a list or an object as JSON, or as Python or numpy prints one."""
    text = cell.decode() if isinstance(cell, bytes) else cell
    if not isinstance(text, str):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(re.sub(r"(?<=[}'])\n (?=[{'])", ", ", text.strip()))
    return cell


def _listed(cell: Any, what: str) -> list[Any]:
    listed = _parsed(cell)
    if isinstance(listed, dict):
        return [listed]
    if isinstance(listed, list | tuple):
        return list(listed)
    if not _is_blank(cell):
        raise TypeError(f"no list of {what}. Write them as JSON{f': {_FORM}' if what == 'messages' else ''}")
    return []


def _as_json(value: Any) -> str:
    return as_string(json.dumps(value, ensure_ascii=False), "text")


def _object(stored: Any) -> dict[str, Any]:
    """It is empty for anything but an object."""
    parsed = _parsed(stored)
    return {str(key).strip().lower(): parsed[key] for key in parsed} if isinstance(parsed, dict) else {}


def _message(stored: Any, learned: bool) -> Message:
    given = _object(stored)
    # An export may give every message each field that any has, so a null may stand beside the real one.
    role_key, content_key = ("role", "content") if given.get("role") is not None else ("from", "value")
    named = str(given.get(role_key)).strip().lower()
    if named == "function_call":  # In ShareGPT's format, a call is a message of its own.
        given["tool_calls"] = given.pop(content_key, None)
    fields: dict[str, Any] = {}
    if calls := _listed(given.get("tool_calls") or given.get("function_call"), "tool calls"):
        fields["tool_calls"] = list(map(_call, calls))
    if role_key not in given or not (content_key in given or calls or len(given) == 1):
        raise TypeError(f"a message without `role` and `content`, or `from` and `value`. Write {_FORM}")
    role = _ROLES.get(named)
    if role is None:
        raise TypeError(f"a message whose role is none of these: {', '.join(_ROLES)}")
    if thoughts := next(filter(None, map(given.get, _REASONING)), None):  # Templates differ in its name.
        fields |= dict.fromkeys(_REASONING, as_string(thoughts, "reasoning"))
    content = given.get(content_key)
    if role == "tool":
        fields |= {key: as_string(given.pop(key), key) for key in ("name", "tool_call_id") if given.get(key)}
        content = _as_json(content) if isinstance(content, dict) else content
    text = "".join(map(_part, content)) if isinstance(content, list) else _part(content)
    weights = {key: as_label(given.get(key)) for key in _WEIGHTS}
    unused = [*filter(given.get, _UNUSED), *(key for key in weights if weights[key] not in _YES_OR_NO)]
    learned = learned and role == "assistant" and not {"0", "false"} & set(weights.values())
    return Message(role, text, learned, fields, tuple(unused))


def _part(part: Any) -> str:
    if isinstance(part, dict):
        if part.get("type", "text") not in _TEXT_PARTS or "text" not in part:
            raise TypeError("a message with a part that is not text")
        part = part["text"]
    return as_string(part, "message's text")


def _call(stored: Any) -> dict[str, Any]:
    """In the form that templates take: OpenAI's, but with the arguments as an object."""
    call = _object(stored)
    function = _object(call.get("function")) or call
    arguments = _parsed(next(filter(None, map(function.get, ("arguments", "args", "parameters"))), {}))
    if not (function.get("name") and isinstance(arguments, dict)):
        raise TypeError("a tool call without a `name`, or whose `arguments` are not a JSON object")
    function = {"name": as_string(function["name"], "tool's name"), "arguments": arguments}
    with_id = {"id": as_string(call["id"], "call's id")} if call.get("id") else {}
    return {**with_id, "type": "function", "function": function}


def _tool(stored: Any) -> dict[str, Any]:
    tool = json.loads(_as_json(_parsed(stored)))  # This refuses text that is not valid Unicode.
    if not isinstance(tool, dict):
        raise TypeError("a tool that is not a JSON object")
    return tool if "function" in tool else {"type": "function", "function": tool}
