"""MLflow's pages in a fresh browser: on the workspace's own store, and on the server with S3 artifacts."""

import base64
import json
import os
import pydoc_data.topics
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
import requests

from dp_sweeps import api
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.client import ui_command
from dp_sweeps.tracking.mirror import Mirror
from tests.browser import fresh_tab
from tests.private.conftest import SPEC
from tests.stored.test_version_1 import V1

pytestmark = pytest.mark.deployed
SHOWN = "[...document.querySelectorAll({!r})].filter((it) => it.offsetParent)"


@contextmanager
def own_server(workspace):
    """The command that the demo prints. The tests' network has its port free."""
    lean = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_WORKERS": "1"}
    with subprocess.Popen(
        ui_command(workspace), shell=True, env=os.environ | lean, process_group=0
    ) as server:
        try:
            while server.poll() is None:
                with suppress(requests.ConnectionError):
                    requests.get("http://127.0.0.1:5000/health", timeout=120)
                    break
                time.sleep(0.5)
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def log_a_sweep(workspace):
    """Three runs whose labels differ only at their ends. Returns the address of their page."""
    record = Workspace(V1 / "workspace").read_run("7c9a9dc771c9119d")
    changes = [
        {"noise_batch_ratio": 2.0**power, "seed": seed} for power, seed in [(-10, 1), (-10, 2), (-12, 1)]
    ]
    mirror = Mirror(workspace, read_sweep("demo", {"name": "browsed"}))
    mirror.update(
        [record.model_copy(update={"spec": record.spec.model_copy(update=each)}) for each in changes]
    )
    assert mirror.warnings == []
    return mirror.page


def register_a_model(workspace, folder):
    (folder / "notes.txt").write_text(pydoc_data.topics.topics["types"])
    (folder / "train.yaml").write_text(SPEC)
    (folder / "public.txt").write_text(pydoc_data.topics.topics["specialnames"])
    public = api.prepare(folder / "public.txt", folder / "public", public=True, seq_len=8, vocab_size=200)
    notes = api.prepare(
        folder / "notes.txt",
        folder / "notes",
        public=False,
        one_record_each=True,
        seq_len=8,
        tokenizer=public,
    )
    return api.train(folder / "train.yaml", notes, {"steps": 2}, register="browsed", workspace=workspace.root)


@pytest.fixture(params=["workspace", "server"])
def browsing(request, network, tmp_path, monkeypatch):
    """A fresh tab, the address of a sweep's runs, and a private model's result."""
    workspace, headers = Workspace(tmp_path / "workspace"), {}
    if request.param == "server":
        cluster = request.getfixturevalue("cluster")
        given = cluster.env
        for name in (name for name in given if name.startswith("MLFLOW_")):
            monkeypatch.setenv(name, given[name])
        login = f"{given['MLFLOW_TRACKING_USERNAME']}:{given['MLFLOW_TRACKING_PASSWORD']}"
        headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    page, trained = log_a_sweep(workspace), register_a_model(workspace, tmp_path)
    with ExitStack() as running:
        if request.param == "workspace":
            running.enter_context(own_server(workspace))
            forwarded = None
        else:  # as with `kubectl port-forward`
            forwarded = "localhost:5001", f"{cluster.mlflow.address}:5000"
            page = page.replace(urlsplit(page).netloc, forwarded[0])
        tab = running.enter_context(fresh_tab(tmp_path / "profile", forwarded))
        tab.call("Network.enable")
        tab.call("Network.setExtraHTTPHeaders", headers=headers)
        yield tab, page, trained


def run_names(tab, count):
    """Once the table has this many of the sweep's runs: their names."""
    links = SHOWN.format("a[href*='/runs/']") + ".filter((it) => it.innerText.includes('lr='))"
    tab.wait_for(f"{links}.length === {count}")
    return tab.value(f"{links}.map((it) => it.innerText)")


def test_the_printed_address_leads_to_the_runs_and_a_model_to_its_statement(browsing):
    tab, page, trained = browsing
    tab.open(page)
    assert len({name[:15] for name in run_names(tab, 3)}) == 3  # The chart view cuts the rest off.
    tab.wait_for(f"{SHOWN.format('[role=columnheader]')}.some((it) => it.innerText.trim() === 'loss')")
    tab.wait_for(f"{SHOWN.format('[role=columnheader]')}.some((it) => it.offsetWidth === 340)")

    wanted = quote("params.noise_batch_ratio_short = '2^-10'")
    # The view has written its order and an empty filter into the address.
    filtered = tab.value("location.href").replace("searchFilter=", f"searchFilter={wanted}")
    tab.open("about:blank")
    tab.open(filtered)
    assert all("2^-10" in name for name in run_names(tab, 2))

    tab.open(f"{page.partition('#')[0]}#/models/browsed/versions/1")
    link = SHOWN.format("a") + ".find((it) => it.innerText === 'The privacy statement')"
    tab.open(tab.wait_for(f"{link}?.href"))
    heading = Path(trained["statement_text"]).read_text().split("\n## ")[1].partition("\n")[0]
    tab.wait_for(f"{SHOWN.format('h2')}.some((it) => it.innerText === {json.dumps(heading)})")
