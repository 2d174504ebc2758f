"""`auto --synthetic`, from a table to a file with its statement and its evidence."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.api import results
from dp_sweeps.cli.main import app
from dp_sweeps.spec import InputError
from tests.api.shapes import check
from tests.api.test_auto import Killed
from tests.jobs.conftest import TOPICS
from tests.privacy.test_statement import snippets_epsilon
from tests.synthesis.conftest import CHANNELS, SECRET, write_tickets

TABLE = {"label_column": "topic", "labels": list(TOPICS), "keep": {"channel": list(CHANNELS)}}


def test_a_table_comes_back_with_its_columns_its_shares_and_one_statement(asked):
    asked |= TABLE | {"user_column": "customer", "synthetic": 1000, "out": "shared.csv"}

    def kill(update):
        if update["stage"] == "synthetic" and update.get("update"):
            raise Killed

    with pytest.raises(Killed):
        api.auto(write_tickets(3000), **asked, progress=kill)
    seen = []
    result = check(api.auto("tickets.csv", **asked, progress=seen.append), results.AutoResult)
    written = [each["update"] for each in seen if each["stage"] == "synthetic" and "update" in each]
    assert written[0] == 2 * (written[1] - written[0])  # It went on after the first batch.

    table = pd.read_csv("shared.csv")
    assert (list(table), len(table), result["count"]) == (["text", "topic", "channel"], 1000, 1000)
    assert (table.topic == "Praise").mean() == pytest.approx(0.02, abs=0.01)
    assert (table.channel == "phone").mean() == pytest.approx(0.25, abs=0.04)
    assert (table.text.str.split().str[0] == table.channel.map(CHANNELS)).mean() > 0.9
    assert any("left out" in each and "address" in each and "customer" in each for each in result["warnings"])

    evidence = result["evidence"]
    assert evidence["accuracy"]["value"] > 0.75 > evidence["baseline"]["value"]
    page = Path(evidence["path"]).read_text()
    assert f"{evidence['accuracy']['value']:.1%}" in page
    assert "Mill Lane" not in page

    statement = json.loads(Path(shutil.copy(result["statement"], "privacy-statement.json")).read_text())
    assert 7.9 < snippets_epsilon() <= api.account(statement=result["statement"])["headline"]["epsilon"] <= 8
    for release in statement["mechanism"]["side_releases"]:
        assert f"{release['noise_multiplier']}" in Path(result["statement_text"]).read_text()

    # Another format costs nothing, and holds the same records with the same evidence.
    again = api.auto("tickets.csv", **asked | {"out": "shared.parquet"})
    assert pd.read_parquet("shared.parquet").equals(table)
    assert again["evidence"] | {"path": ""} == evidence | {"path": ""}
    assert len(api.ledger("workspace/auto/tickets/sensitive")["runs"]) == 1


def test_nothing_is_released_twice_and_another_count_is_another_run(asked, monkeypatch):
    asked |= {"user_column": "customer", "synthetic": 20, "out": "shared.csv", "flops": 5e9}

    def back_up(update):
        if update == {"stage": "synthetic"}:
            shutil.copytree("workspace", "backup")

    def refused(**changes):
        with pytest.raises(InputError, match="Releasing that again would pass its ε"):
            api.auto("tickets.csv", **asked | changes)

    folder = Path("workspace/private", api.auto(write_tickets(600), **asked, progress=back_up)["run"])
    for file in (folder / "records.json", max(folder.glob("release-*"))):
        file.rename("aside")
        refused(out="other.csv")
        Path("aside").rename(file)
    with pytest.raises(InputError, match="differs in: synthetic"):
        api.auto("tickets.csv", **asked | {"synthetic": 30})
    more = api.auto("tickets.csv", **asked | {"synthetic": 30, "out": "more.csv"}, again=True)
    assert (more["count"], more["headline"]["epsilon"] > 8) == (30, True)

    # The backup is restored on another machine. Only MLflow, or else the file's evidence, knows better.
    shutil.rmtree("workspace")
    Path("backup").rename("workspace")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("elsewhere").resolve()))
    refused(out="other.csv")
    monkeypatch.setattr("dp_sweeps.synthesis.releases.logged_steps", lambda *_: 0)
    refused()


@pytest.mark.parametrize("is_private", [True, False])
def test_a_secret_that_one_person_repeats_comes_out_only_without_privacy(asked, is_private):
    """Without privacy, each record counts as a person, and the noise is negligible."""
    without = {"epsilon": 1e5, "one_record_each": True, "accept_doubts": True}
    asked |= {"user_column": "customer"} if is_private else without
    result = api.auto(write_tickets(600, planted=100), **asked, synthetic=1000, out="shared.jsonl")
    unchosen = api.generate(result["model"], 3000, "unchosen.jsonl")
    written = "".join(Path(each["path"]).read_text() for each in (result, unchosen))
    assert (SECRET in written) != is_private


def test_text_without_labels_is_chosen_by_a_histogram(asked):
    flags = [
        f"--{name.replace('_', '-')}={asked[name]}" for name in ("tokenizer", "seq_len", "judge", "flops")
    ]
    flags += ["--model=1x32", "--public-tokenizer", "--epsilon=8", "--user-column=customer", "--yes"]
    flags += ["--keep", "Channel=web,phone", "--synthetic=300", "--out=shared.jsonl"]
    done = CliRunner().invoke(app, ["auto", write_tickets(3000), *flags])
    assert "Wrote 300 records" in done.stdout, done.output
    table = pd.read_json("shared.jsonl", lines=True)
    assert list(table) == ["text", "Channel"]
    assert table.text.str.contains("card|lost|stolen").mean() == pytest.approx(0.48, abs=0.2)
    assert "guesses each word" in Path("shared.evidence.md").read_text()


def test_chats_come_back_whole(asked):
    tickets = pd.read_csv(write_tickets(3000))
    turns = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "thanks"}]
        for text in tickets.text
    ]
    tickets.assign(chat=turns)[["customer", "chat"]].to_json("chats.jsonl", orient="records", lines=True)
    options = {"messages_column": "chat", "user_column": "customer", "seq_len": 20}
    result = api.auto("chats.jsonl", **asked | options, synthetic=50, out="shared.jsonl")
    chats = pd.read_json(result["path"], lines=True).chat
    assert len(chats) == 50
    assert sum([turn["role"] for turn in chat] == ["user", "assistant"] for chat in chats) > 40
    assert sum(chat[-1]["content"] == "thanks" for chat in chats) > 40


def test_a_chat_with_a_tool_is_refused(asked):
    turns = [{"role": role, "content": "my card"} for role in ("user", "tool", "assistant")]
    options = {"messages_column": "chat", "one_record_each": True, "synthetic": 5, "out": "a.jsonl"}
    with pytest.raises(InputError, match="which a synthetic chat cannot hold"):
        api.auto([{"chat": turns}], **asked | options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": None}, "ends in .jsonl, .csv or .parquet"),
        ({"out": "mine.csv"}, "exists, and this model did not generate it"),
        ({"out": "tickets.csv"}, "exists, and this model did not generate it"),
        ({"keep": {"channel": ["web", "mail"]}}, r"line \d+, has no value in 'channel' that"),
        ({"keep": {"region": ["a", "b"]}}, "has no column 'region'"),
        ({"keep": {"Customer": ["a", "b"]}}, "in use already"),
        ({"keep": ["channel"]}, "with all its values"),
        ({"keep": {"channel": list(range(4000))}}, "over 10,000 combinations"),
        ({"synthetic": None}, "need .*synthetic"),
        ({"judge": "./nowhere"}, "nowhere"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_spent(asked, changes, message):
    shutil.copy(write_tickets(400), "mine.csv")
    asked |= TABLE | {"user_column": "customer", "synthetic": 10, "out": "shared.csv"} | changes
    with pytest.raises(InputError, match=message):
        api.auto("tickets.csv", **asked)
    assert not list(Path("workspace").glob("private/*"))
