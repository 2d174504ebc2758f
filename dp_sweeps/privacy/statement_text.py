"""A privacy statement as Markdown, from `statement.md.jinja`, in which users' text stays text."""

import math
import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dp_sweeps.privacy import limits
from dp_sweeps.privacy.counts import counts_epsilon
from dp_sweeps.privacy.score import summed_noise
from dp_sweeps.privacy.statement import STATEMENT, Statement
from dp_sweeps.store.files import Location, checksum, write_bytes


def write_statement(statement: Statement, json_path: Location) -> None:
    """Write the JSON, and the text beside it."""
    body = statement.model_dump(mode="json")
    write_bytes(json_path.with_suffix(".md"), markdown(statement).encode())
    STATEMENT.write(json_path, body | {"checksum": checksum(body)})


def markdown(statement: Statement, template: str = "privacy/statement.md.jinja", **values: Any) -> str:
    """Fill a template of this package, which knows the statement as `s`."""
    return _templates().get_template(template).render(s=statement, **values)


@cache
def _templates() -> Environment:
    layout: dict[str, Any] = dict.fromkeys(["trim_blocks", "lstrip_blocks", "keep_trailing_newline"], True)
    templates = Environment(loader=PackageLoader("dp_sweeps", ""), undefined=StrictUndefined, **layout)
    templates.globals |= {"norm": math.hypot, "summed_noise": summed_noise, "counts_epsilon": counts_epsilon}
    templates.globals["identified"] = _identified
    templates.filters |= {"code": code_span, "prose": _prose, "protected": protected}
    templates.filters |= {"whole": "{:,}".format, "short": "{:g}".format}
    templates.filters["percent"] = lambda share: f"{100 * share:g}%"
    return templates


def _identified(statement: Statement) -> float:
    """The highest true-positive rate at 1% false positives. The run's own bound leaves out any other run."""
    headline = statement.headline
    is_alone = len(statement.ledger.runs) == 1 and statement.counts == statement.ledger.counts
    if is_alone and statement.true_positive_rates:
        return statement.true_positive_rates[-1].true_positive_rate
    return min(limits.round_up(0.01 * math.exp(min(headline.epsilon or 0, 5)) + headline.delta, 3), 1)


def protected(unit: str) -> str:
    """The word for what N counts. Without a user column, records are not known to be different people."""
    return "individuals" if unit.startswith("column:") else "records"


def code_span(text: str) -> str:
    """Quote `text` as Markdown code, with a fence that nothing in it can close."""
    text = _one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    pad = " " if "`" in text or not text else ""
    return f"{fence}{pad}{text}{pad}{fence}"


def _prose(text: str) -> str:
    """Escape anything in `text` that Markdown would read as a link, a tag, emphasis or a new block."""
    text = re.sub(r"[\\`*\[\]<>&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text).strip())
    return re.sub(r"^(\d+(?=[.)])|(?=[#+-]))", r"\1\\", text)


def _one_line(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
