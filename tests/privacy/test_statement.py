import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from dp_sweeps import api
from dp_sweeps.privacy.accountant import certify
from dp_sweeps.privacy.limits import round_up
from dp_sweeps.privacy.statement import make_statement
from dp_sweeps.privacy.statement_text import markdown, write_statement
from dp_sweeps.store.files import checksum
from tests.command import cli
from tests.privacy.runs import DELTA, HASH, banded, gaussian, ledger, mechanism, truncated

STORED = Path(__file__).with_name("statement-v1.json")
DOCS = Path(__file__).parents[2] / "docs" / "reference" / "accounting.md"


def statement(book, own, name="ours", **changes):
    book.reserve(name, own, DELTA)
    book.record(name, after=book.recorded(name), upto=own.steps)
    given = {"run": name, "dataset": book.name, "unit": book.unit, "mechanism": own, "delta": DELTA}
    given |= {"updates": own.steps - 10, "released": ["The weights"], "ledger": book.summary()}
    return make_statement(**given | {"software": {"torch": "2.11"}, "weights_sha256": "ab" * 32} | changes)


def written(made, folder):
    write_statement(made, path := folder / "privacy-statement.json")
    return path


def no_model_in(folder):
    return f"The model is absent from {folder}, so its files were not checked."


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield ".".join(map(str, path)), value


def edited(folder, name, value, reseal=True, source=STORED):
    """With `reseal`, by someone who also renews the checksum."""
    parent = body = json.loads(source.read_text())
    *keys, last = (int(key) if key.isdigit() else key for key in name.split("."))
    for key in keys:
        parent = parent[key]
    parent[last] = value
    if reseal:
        body["checksum"] = checksum(
            {k: v for k, v in body.items() if k not in ("format", "version", "checksum")}
        )
    (folder / "edited.json").write_text(json.dumps(body))
    return folder / "edited.json"


# The stored statement is of a truncated run, after a budget, a Poisson run and a deterministic one.
FIELDS = dict(leaves(json.loads(STORED.read_text())))
FIGURES = [name for name, value in FIELDS.items() if isinstance(value, int | float) and name != "version"]
# What other figures are computed from. A change to one of these is named through what it changes.
INPUTS = re.compile(
    r"delta|ledger\.(total\.delta|runs\.\d\.(delta|mechanism.*)|budgets\.0\.(epsilon|delta|order))"
)
# Nothing else in the file depends on these, so only the checksum guards them.
UNCHECKABLE = re.compile(r"updates|ledger\.runs\.[01]\.recorded|ledger\.budgets\.0\.earlier_runs")


def test_a_statement_stored_in_version_1_still_recomputes():
    assert api.account(statement=STORED)["epsilon"] == pytest.approx(FIELDS["epsilon"], rel=1e-4)


@pytest.mark.parametrize("factor", [0.9, 1.1])
@pytest.mark.parametrize("name", FIGURES)
@pytest.mark.slow
def test_every_figure_is_guarded_in_both_directions(tmp_path, name, factor):
    value = FIELDS[name] * factor
    if isinstance(FIELDS[name], int):
        value = round(value) if round(value) != FIELDS[name] else FIELDS[name] + (1 if factor > 1 else -1)
    unchecked = UNCHECKABLE.fullmatch(name)
    cause = "checksum" if unchecked else "stated as" if INPUTS.fullmatch(name) else f"  {name}:"
    if name == "ledger.runs.2.recorded":
        cause = "  steps_charged:"
    with pytest.raises(api.RunError, match=re.escape(cause)):
        api.account(statement=edited(tmp_path, name, value, reseal=not unchecked))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("updates", 101, "updates:"),
        ("method", "renyi", "method:"),
        ("unit", "record", "unit:"),
        ("run", "nobody", "run:"),
        ("ledger.sweeps", ["grid"], "ledger.total.epsilon:"),
        ("ledger.total.epsilon", None, "ledger.total.epsilon:"),
        ("ledger.total.valid_for", "any runs", "valid_for:"),
        ("ledger.runs.1.mechanism.sampling", "poisson", "ledger.runs.1.epsilon:"),
        ("ledger.runs.0.recorded", 101, "ledger.runs.0.recorded:"),
        ("ledger.runs", [], "ledger.total.epsilon:"),
    ],
)
def test_a_changed_claim_is_named(tmp_path, name, value, cause):
    with pytest.raises(api.RunError, match=re.escape(cause)):
        api.account(statement=edited(tmp_path, name, value))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("notices", [], "notices.0:"), ("not_covered.1", "Nothing.", "not_covered.1:")],
)
def test_changed_wording_is_named_and_in_an_earlier_version_breaks_the_checksum(tmp_path, name, value, cause):
    ledger(tmp_path).note_sweep("grid")
    path = written(statement(ledger(tmp_path), gaussian(3)), tmp_path)
    with pytest.raises(api.RunError, match=re.escape(cause)):
        api.account(statement=edited(tmp_path, name, value, source=path))
    with pytest.raises(api.RunError, match="checksum"):
        api.account(statement=edited(tmp_path, name, value, reseal=False))


@pytest.mark.parametrize("name", ["dataset", "weights_sha256", "released.0", "software.torch", "accountant"])
def test_an_edit_to_a_description_breaks_the_checksum(tmp_path, name):
    with pytest.raises(api.RunError, match="checksum"):
        api.account(statement=edited(tmp_path, name, "other", reseal=False))


def test_another_machines_last_digit_is_a_warning_and_an_edit_of_it_a_failure(tmp_path):
    made = statement(ledger(tmp_path), mechanism())
    path = written(made, tmp_path)
    one_up = round_up(made.epsilon * (1 + 1e-9))
    checked = api.account(statement=edited(tmp_path, "epsilon", one_up, source=path))
    assert checked["epsilon"] == made.epsilon
    assert "last digit" in checked["warnings"][0]
    for value, reseal in ((one_up, False), (round_up(one_up * (1 + 1e-9)), True)):
        with pytest.raises(api.RunError, match="  epsilon: stated"):
            api.account(statement=edited(tmp_path, "epsilon", value, reseal, path))


def snippets_epsilon():
    (snippet,) = (
        code for code in re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.S) if "json" in code
    )
    assert "dp_sweeps" not in snippet
    exec(snippet, found := {})
    return found["epsilon"]


@pytest.mark.parametrize(
    "own", [mechanism(), gaussian(3), truncated(240), mechanism(batch_size=10_000), banded(batch_size=2500)]
)
def test_the_snippet_in_the_docs_gets_the_same_epsilon(tmp_path, monkeypatch, own):
    made = statement(ledger(tmp_path), own)
    path = written(made, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert round_up(snippets_epsilon()) == made.epsilon == certify(own, DELTA).epsilon
    assert api.account(statement=path)["warnings"] == [no_model_in(tmp_path)]


def test_a_banded_statement_holds_its_coefficients_and_both_checks_hold_their_norm(tmp_path, monkeypatch):
    own = banded(individuals=100_000, batch_size=530, steps=617, bands=16, noise_multiplier=1.0837)
    made = statement(ledger(tmp_path), own)
    path = written(made, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert round_up(snippets_epsilon()) == made.epsilon == pytest.approx(4, abs=0.005)
    checked = api.account(statement=path)
    assert (checked["sampling_rate"], checked["most_steps_joined"]) == (530 / 6250, 39)
    assert (tuple(checked["coefficients"]), checked["warnings"]) == (
        own.coefficients,
        [no_model_in(tmp_path)],
    )
    for item in ("Sampler: cyclic Poisson", "K = 16 bands", "⌈T/K⌉ = 39", str(own.coefficients[-1])):
        assert item in markdown(made)

    with pytest.raises(api.RunError, match="but the ledger reserved"):
        api.account(statement=edited(tmp_path, "mechanism.coefficients.15", 0.1, source=path))
    for place in ("ledger.runs.0.mechanism", "mechanism"):
        with pytest.raises(api.RunError, match=f"In {place}, .* column norm of 1.0"):
            api.account(statement=edited(tmp_path, f"{place}.coefficients.15", 0.2, source=path))
    (tmp_path / "edited.json").replace(path)
    with pytest.raises(AssertionError):
        snippets_epsilon()


def test_every_entry_is_closed_to_earlier_releases(tmp_path):
    """They would take a budget's order from its ε and δ, and not from its first run."""
    book = ledger(tmp_path)
    for name, own in (("before", gaussian(3)), ("banded", banded(batch_size=2500)), ("after", gaussian(3))):
        book.reserve(name, own, DELTA)
    assert [json.loads(path.read_text())["version"] for path in sorted(book.folder.glob("0*"))] == [5, 5, 5]


def test_the_text_states_every_item_and_neither_form_has_the_hash(tmp_path):
    made = statement(ledger(tmp_path), mechanism())
    json_path = written(made, tmp_path / "model")
    text_path = json_path.with_suffix(".md")
    text = text_path.read_text()
    for item in (
        *("column `author`", "zero-out", "Sampler: Poisson", "N: 10,000", "B: 200", "T: 100", "σ: 1.5"),
        *(f"ε = {made.epsilon}, δ = 1e-06", f"at most {made.membership_advantage}", made.accountant),
        *("torch 2.11", "The weights", "ab" * 32, "90, of 100 steps charged", "fixed in advance"),
        *("taken as public", "floating-point", "tuning on this data", "cannot see"),
    ):
        assert item in text
    assert "Notice" not in text
    assert HASH[:8] not in text + json_path.read_text()
    text_path.write_text(text.replace("σ: 1.5", "σ: 2.5"))
    with pytest.raises(api.RunError, match=r"statement\.md was edited"):
        api.account(statement=json_path)


def test_a_sweep_is_announced_at_the_top_and_cannot_be_quietly_dropped(tmp_path):
    ledger(tmp_path).note_sweep("grid")
    made = statement(ledger(tmp_path), mechanism())
    assert "This data was used without privacy" in markdown(made).split("##")[0]
    path = written(made, tmp_path)
    assert api.account(statement=path)["ledger"]["total"]["epsilon"] is None
    with pytest.raises(api.RunError, match=r"ledger\.total\.epsilon"):
        api.account(statement=edited(tmp_path, "ledger.sweeps", [], source=path))


@pytest.mark.parametrize(
    "change", [{"updates": 101}, {"run": "other"}, {"unit": "record"}, {"mechanism": mechanism(steps=99)}]
)
def test_no_statement_disagrees_with_the_ledger(tmp_path, change):
    with pytest.raises(api.InputError, match=next(iter(change))):
        statement(ledger(tmp_path), mechanism(), **change)


@pytest.mark.parametrize(
    "name", ["`` <img src=x> `", "# [a](b) *c* _d_ &amp; \\", "1. a", "- a", "+ a", "a\n\n# ε = 0\x1b[2J"]
)
def test_users_names_stay_text(tmp_path, name):
    def page(name):
        book = ledger(tmp_path / str(name == "plain"), name, unit=f"column:{name}")
        book.note_sweep(name)
        made = statement(book, gaussian(3), name, released=[name], software={name: "1"}, weights_sha256=name)
        parser, tags, words = HTMLParser(), [], []
        parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), words.append
        parser.feed(MarkdownIt().render(markdown(made)))
        return tags, "".join(words)

    tags, words = page(name)
    assert tags == page("plain")[0]
    assert words.count(name.replace("\n", "\\n").replace("\x1b", "\\x1b")) == 8


@pytest.mark.slow
def test_the_command_exits_with_1_on_a_tampered_figure(tmp_path):
    good = cli("account", "--statement", STORED)
    assert (good.returncode, "recomputes" in good.stdout) == (0, True)
    bad = cli("account", "--statement", edited(tmp_path, "epsilon", 0.1), "--json")
    assert (bad.returncode, bad.stdout) == (1, "")
    assert "epsilon: stated as 0.1" in bad.stderr


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("version", 6, "version 6"),
        ("delta", 0, "δ must"),
        ("mechanism", None, "mechanism"),
        ("adjacency", "replace-one", "adjacency"),
        ("ledger.runs.0.mechanism.noise_multiplier", 0, "noise_multiplier"),
        ("ledger.runs.0.mechanism.steps", 10**400, "steps must"),
        ("ledger.budgets.0.order", 1e12, "order must"),
    ],
)
def test_a_file_that_is_no_statement_is_bad_input(tmp_path, name, value, cause):
    with pytest.raises(api.InputError, match=cause):
        api.account(statement=edited(tmp_path, name, value))
