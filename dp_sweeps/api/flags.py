"""Rewording a message for Python. Messages are written for the command line, so they name flags."""

import json
import re
from collections.abc import Collection, Mapping

_SWITCHES = {
    "again": "again=True",
    "allow_sensitive": "allow_sensitive=True",
    "other_people": "other_people=True",
    "public": "public=True",
    "sensitive": "public=False",
    "yes": "yes=True",
    "one_record_each": "one_record_each=True",
    "accept_doubts": "accept_doubts=True",
    "public_tokenizer": "public_tokenizer=True",
}
_QUOTED = r"`(?!--)[^`]*`|(?<!\w)'[^']*'(?!\w)"  # a shell command, or the repr of a user's text
_SETS = r"(?P<sets>--set [\w.-]+(?:=\S+)?(?: --set [\w.-]+=\S+)*)"
_FLAG = (
    r"(?P<tick>`)?--(?P<flag>[a-z]+(?:-[a-z]+)*)(?![\w/-]|\.\w)"
    r"(?: (?P<number>\d+(?:\.\d+)?(?:e[+-]?\d+)?)(?![\w/-])| (?:FILE|FLOPS|NAME)\b)?"
    r"(?(tick)(?: (?P<word>\w+))?`)"
)


def reworded(message: str, arguments: Mapping[str, str], verbatim: Collection[str]) -> str:
    """`--seq-len 64` becomes `seq_len=64`, and `--set a=1` becomes `overrides={"a": "1"}`.

    `arguments` maps a flag, with underscores, to its name in Python. Other flags stay as they are, and so
    do quoted text, shell commands and each string in `verbatim`.
    """

    def in_python(found: re.Match[str]) -> str:
        if found["sets"]:
            pairs = [setting.partition("=") for setting in found["sets"].split()[1::2]]
            if not pairs[0][1]:
                return f'`overrides["{pairs[0][0]}"]`'
            return f"`overrides={json.dumps({key: value for key, _, value in pairs})}`"
        flag = (found["flag"] or "").replace("-", "_")
        if not (name := _SWITCHES.get(flag) or arguments.get(flag)):
            return found[0]
        value = f'"{found["word"]}"' if found["word"] else found["number"]
        return f"`{name}={value}`" if value else f"`{name}`"

    kept = [*map(re.escape, sorted(verbatim, key=len, reverse=True)), _QUOTED]
    return re.sub(rf"{'|'.join(kept)}|(?<![^\s(])(?:{_SETS}|{_FLAG})", in_python, message)
