"""The manual's links, commands and generated parts. `tests/jobs/test_recipes.py` runs its examples."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from dp_sweeps.cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


@each_page
def test_every_link_leads_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `An` end\n```sh\n# code\n```\n[a](#an-end) [b](page.md#code) [c](gone.md)\n")
    assert broken_links(page) == ["page.md#code", "gone.md"]


@each_page
def test_every_command_in_an_example_parses(page):
    commands = typer.main.get_command(app).commands
    blocks = FENCED.findall(page.read_text(encoding="utf-8"))
    shell = "".join(code for language, code in blocks if language in ("sh", "console"))
    for line in re.findall(r"(?m)^(?:\$ )?(?:dp-sweeps|job) (.*)", shell.replace("\\\n", "")):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)  # It raises on an unknown flag, or a missing one.


def test_the_tables_of_options_are_current():
    script = runpy.run_path(str(ROOT / "scripts/write-options.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run scripts/write-options.py."


def test_the_readmes_figure_can_be_read_from_its_table():
    accuracies = runpy.run_path(str(ROOT / "scripts/draw-accuracy.py"))["measured"]()
    assert len(accuracies.ours) > 1
    assert accuracies.ours.keys() == accuracies.opacus.keys()
    assert accuracies.ours != accuracies.opacus
