import os

import pytest
from hypothesis import settings

from dp_sweeps.store.files import create_if_absent
from dp_sweeps.store.workspace import machine_key, state_folder

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# Two test processes share the cores, so neither spins up threads.
os.environ["OMP_NUM_THREADS"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _no_services_of_the_developer():
    for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "DP_SWEEPS_WORKSPACE"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="session")
def _state_of_the_session(tmp_path_factory):
    """For fixtures that several tests share."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _state_of_the_test(_state_of_the_session, tmp_path_factory, monkeypatch):
    """Each test is on a machine that has seen no sensitive text."""
    key = machine_key()  # the session's, so that a shared dataset's ids can be compared with the test's own
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    create_if_absent(state_folder() / "key", key)
