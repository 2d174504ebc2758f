"""The report of real curves: its files, and the page in headless Chromium."""

import base64
import html
import io
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from matplotlib import rc_context

from dp_sweeps import api
from dp_sweeps.planning.analyses import ANALYSES
from dp_sweeps.report import figures
from dp_sweeps.report.figures import panels
from dp_sweeps.report.sections import Section, csv_bytes, export, render
from tests.browser import fresh_tab
from tests.command import DATA, cli_json
from tests.law import known, real

# A model's name is the user's text, and so is the law's path.
NAME = '=1+$x^$ 小型 </script><img src=x onerror="document.title=1">'
LAW = "it's a law.json"
LAPTOP, PHONE = (1366, 650), (390, 720)
SLIDERS = ("epsilon", "individuals", "flops")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def written(folder):
    table = real.decoder().replace({"decoder-1x24": NAME})
    ablation = table.query("params == 81760 and noise_batch_ratio > 0.003").eval(
        "batch_size = 8\nloss = loss + 0.1"
    )
    known.law_of(pd.concat([table, ablation])).save(folder / LAW)
    return api.report(folder / LAW, folder / "report.html", export=folder / "tables")


@pytest.fixture(scope="module")
def tab(folder):
    with fresh_tab(folder / "profile") as tab:
        yield tab


@pytest.fixture
def page(tab, written, folder):
    """The page, alone in an empty folder, on a laptop."""
    (folder / "alone").mkdir(exist_ok=True)
    tab.become(*LAPTOP)
    tab.open(Path(shutil.copy(written["report"], folder / "alone")).as_uri())
    return tab


def each(page, selector, expression):
    return page.value(f"[...document.querySelectorAll({selector!r})].map((it) => {expression})")


def move(page, slider, place):
    each(page, f"#{slider}", f"(it.value = {place}, it.dispatchEvent(new Event('input', {{bubbles: true}})))")


def shown_plan(page):
    program, *command = shlex.split(page.text("#explorer pre"))
    assert program == "dp-sweeps"
    return {name: page.text(f"#plan-{name} .value") for name in ("model", "loss", "guarantee")} | {
        "command": command,
        "options": dict(zip(command[2::2], command[3::2], strict=True)),
        "status": page.text("#status"),
        "warnings": each(page, ".warning", "it.textContent"),
    }


def test_every_analysis_is_in_the_page_and_exported(written, folder):
    of_the_fit = {"curves", "noise_response", "held_out", "learning_rates"}
    assert set(written["sections"]) == {*ANALYSES, *of_the_fit} - {"lengths"}
    for name in written["sections"]:
        assert len(pd.read_csv(folder / "tables" / f"{name}.csv")) > 1
        assert name == "explorer" or (folder / "tables" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    exported, computed = pd.read_csv(folder / "tables/best_loss.csv"), api.analysis("best_loss", folder / LAW)
    pd.testing.assert_frame_equal(exported, computed, check_dtype=False)


def test_the_raw_curves_are_the_measured_rows(written, folder):
    shown = pd.read_csv(folder / "tables/curves.csv").query("batch_size == 32")
    assert sorted(shown["loss"]) == pytest.approx(sorted(real.decoder().query("step > 50")["loss"]), abs=1e-4)


def test_the_page_loads_offline_without_errors(page, written):
    addresses = each(page, "[src], [href]", "(it.getAttribute('src') || it.getAttribute('href')).slice(0, 5)")
    assert all(address.startswith(("data:", "#")) for address in addresses)
    assert len(each(page, "figure", "0")) == len(written["sections"]) - 1
    assert min(each(page, "img", "it.naturalWidth")) > 300
    assert page.errors == []


@pytest.mark.parametrize("screen", [LAPTOP, PHONE])
def test_the_first_screen_answers_and_all_text_is_legible(page, screen):
    page.become(*screen)
    width, height = screen
    assert page.value("document.documentElement.scrollWidth") <= width
    bottoms = each(page, "#answer dd, input, nav a:first-child", "it.getBoundingClientRect().bottom")
    assert len(bottoms) == 10
    assert 0 < min(bottoms) <= max(bottoms) <= height
    assert all(each(page, "nav a", "document.querySelector(it.hash) !== null"))
    for source, shown in each(page, "img", "[atob(it.src.split(',')[1]), it.width]"):
        scale = shown / float(re.search(r'viewBox="0 0 ([\d.]+)', source)[1])
        assert scale * min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", source))) >= 11


def test_it_follows_a_dark_theme(page):
    looks = "[getComputedStyle(it).backgroundColor, getComputedStyle(it).color]"
    for theme, is_dark in (("light", False), ("dark", True)):
        page.become(*LAPTOP, theme)
        paper, ink = (int(re.search(r"\d+", colour)[0]) for colour in each(page, "body", looks)[0])
        assert (paper < 64, ink > 192) == (is_dark, is_dark)
        assert set(each(page, "img", "getComputedStyle(it).filter.includes('invert')")) == {is_dark}


def test_every_axis_has_a_label(written, folder):
    law = api.load_law(folder / LAW)
    for name in set(written["sections"]) - {"explorer"}:
        table = pd.read_csv(folder / "tables" / f"{name}.csv")
        with rc_context(figures.SETTINGS):
            figure = getattr(figures, name)(table) if name in ANALYSES else getattr(figures, name)(table, law)
        assert all(panel.get_xlabel() and panel.get_ylabel() for panel in figure.axes), name


def test_the_download_links_hold_the_exported_files(page, written, folder):
    downloads = dict(each(page, "a[download]:not([hidden])", "[it.download, it.href]"))
    assert downloads.keys() == {Path(file).name for file in written["exported"]}
    for name, address in downloads.items():
        assert base64.b64decode(address.partition(",")[2]) == (folder / "tables" / name).read_bytes()


def test_it_opens_on_the_plan_that_its_command_gives(page):
    shown = shown_plan(page)
    exact = cli_json(*shown["command"])
    assert (shown["status"], shown["model"], shown["loss"]) == (
        "exact",
        exact["model"],
        f"{exact['loss']:.3f}",
    )
    assert shown["guarantee"] == f"ε = {exact['epsilon']}, δ = {exact['delta']}"
    options = {name[2:]: value for name, value in shown["options"].items()}
    assert set(api.plan(shown["command"][1], **options)["warnings"]) <= set(shown["warnings"])
    assert "nats per token" in page.text("#plan-loss")


def test_each_slider_changes_the_plan_and_its_command(page):
    start = shown_plan(page)
    for slider in SLIDERS:
        move(page, slider, 0)
        lowered = shown_plan(page)
        assert dict(lowered["options"].items() - start["options"].items()).keys() == {f"--{slider}"}
        assert lowered["status"] == "no plan" or float(lowered["loss"]) > float(start["loss"])
        assert lowered["status"] != "exact"
        each(page, "#back", "it.click()")
        assert shown_plan(page) == start
    move(page, "flops", 99)
    assert "Compute has saturated" in page.text("#warnings")
    for slider in SLIDERS:
        move(page, slider, 0)
    assert "No setting" in page.text("#warnings")


def test_after_back_the_sliders_and_the_plan_agree(page):
    move(page, "epsilon", 99)
    address = page.value("location.href")
    page.open("about:blank")
    page.back()
    page.wait_for(f"location.href === {address!r} && document.readyState === 'complete'")
    page.value("setTimeout(() => (window.settled = true), 300)")
    page.wait_for("window.settled")
    (place,) = each(page, "#epsilon", "it.valueAsNumber")
    assert float(shown_plan(page)["options"]["--epsilon"]) == 2 ** (place - 1)


def test_a_reload_keeps_the_budget(page):
    move(page, "epsilon", 99)
    moved = shown_plan(page)
    address = page.value("location.href")
    page.open("about:blank")
    page.open(address)
    page.wait_for("document.getElementById('back') !== null")
    assert shown_plan(page) == moved


def test_one_warning_of_the_law_and_one_of_the_plan_are_unfolded(page):
    move(page, "flops", 99)
    assert len(each(page, "#warnings .warning", "0")) > 1
    assert each(page, "#warnings .warning", "it.checkVisibility()").count(True) == 1
    assert each(page, "#caveats .warning", "it.checkVisibility()").count(True) == 1
    assert max(each(page, "#caveats", "it.offsetTop")) < min(each(page, "#answer", "it.offsetTop"))


def test_a_models_name_stays_text_in_the_page(page):
    assert shown_plan(page)["model"] == NAME
    (source,) = each(page, "#learning_rates img", "it.src")
    assert html.escape(NAME, quote=False) in base64.b64decode(source.partition(",")[2]).decode()
    assert page.value("document.title") == "Scaling law: known"


def titled(name, title):
    def draw():
        figure, [panel] = panels(1)
        panel.set_title(title)
        return figure

    return Section(name, pd.DataFrame({"model": [title]}), render(draw))


def test_chinese_names_are_drawn():
    if not (shutil.which("fc-list") and subprocess.check_output(["fc-list", ":lang=zh"])):
        pytest.skip("No font for Chinese is installed.")
    small, large = titled("curves", "小型"), titled("curves", "大型")
    assert small.images.png != large.images.png  # Their boxes would be alike.
    assert ">小型</text>" in small.images.svg.decode()


def test_an_export_removes_the_earlier_one_and_none_of_the_users_files(tmp_path):
    export([titled(name, "old") for name in ("lengths", "doubling", "noiseless")], tmp_path)
    for name in ("curves.csv", "noiseless.csv", "notes.txt"):
        (tmp_path / name).write_text("the user's own")
    export([titled("doubling", "new")], tmp_path)
    left = {"doubling.csv", "doubling.png", "curves.csv", "noiseless.csv", "notes.txt"}
    assert {file.name for file in tmp_path.glob("[!.]*")} == left


def test_a_users_file_that_an_export_replaces_is_kept(tmp_path):
    sections = [titled("curves", "new")]
    for own in ("first", "second"):
        (tmp_path / "curves.csv").write_text(own)
        (warning,) = export(sections, tmp_path).warnings
        assert (tmp_path / warning.split()[-1].removesuffix(".")).read_text() == own
    assert (tmp_path / "curves.csv").read_bytes() == csv_bytes(sections[0].table)
    assert export([titled("curves", "newer")], tmp_path).warnings == []
    assert sorted(file.read_text() for file in tmp_path.glob("*.kept-*")) == ["first", "second"]


def test_a_models_name_stays_text_in_a_spreadsheet():
    table = pd.DataFrame({"model": [NAME, "@a", "plain", None], "slope": -1.5})
    read = pd.read_csv(io.BytesIO(csv_bytes(table))).fillna("")
    assert read.to_dict("list") == {"model": [f"'{NAME}", "'@a", "plain", ""], "slope": [-1.5] * 4}


def test_without_a_law_the_accounting_is_still_there(tmp_path):
    budgets = "--epsilon", "2", "--individuals", "1k", "--delta", "1e-6"
    result = cli_json("report", "--out", "page.html", "--export", ".", *budgets, cwd=tmp_path)
    assert result["sections"] == ["doubling", "membership"]
    assert "needs a law" in result["left_out"]["allocation"] in (tmp_path / "page.html").read_text()
    budget = pd.read_csv(tmp_path / "membership.csv")[["epsilon", "individuals", "delta"]]
    assert budget.drop_duplicates().to_numpy().tolist() == [[2, 1000, 1e-6]]


def test_flat_curves_get_no_advice(tmp_path):
    known.law_of(pd.read_csv(DATA / "encoder-cpu.csv").query("step <= 250")).save(tmp_path / "law.json")
    result = api.report(tmp_path / "law.json", tmp_path / "page.html", epsilons=[2], individuals=[1000])
    assert "flat" in result["left_out"]["explorer"]
    assert "The curves are flat" in (tmp_path / "page.html").read_text()


def test_the_report_cannot_replace_its_law(folder):
    with pytest.raises(api.InputError, match=r"ends in \.html"):
        api.report(folder / LAW, folder / LAW)
