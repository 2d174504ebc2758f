"""The connection to MLflow, which is the user's server or SQLite in the workspace, and links into its UI."""

import hashlib
import json
import logging
import os
import shlex
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dp_sweeps.store.files import cache_folder, file_lock
from dp_sweeps.store.workspace import Workspace

# MLflow reads these when it is imported; without them it calls out unasked.
QUIET_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # By default, MLflow waits minutes for a server that is down
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_CONTENT = ("experiments", "runs", "registered_models")
_ADDRESSES = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_WAIT_SECONDS = 60  # for another process's write
_OWN_SERVER = "http://127.0.0.1:5000"
_VIEW = "by-loss"
_NAME_COLUMN = "attributes.`Run Name`"
_RUNS = "workflowType=machine_learning"  # Without it, a fresh browser shows traces, and no way to the runs.


def database(workspace: Workspace) -> Path:
    """MLflow's SQLite file, used when there is no server. For a workspace on S3, it is in the local cache."""
    if isinstance(workspace.root, Path):
        return workspace.root / "mlflow.db"
    return cache_folder() / f"mlflow-{hashlib.sha256(str(workspace.root).encode()).hexdigest()[:16]}.db"


def server() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(workspace: Workspace) -> str:
    return server() or f"sqlite:///{database(workspace)}"


def connect(workspace: Workspace) -> Any:
    for name, value in (QUIET_ENVIRONMENT | _DEFAULTS).items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for chatty in ("mlflow", "alembic"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # It also raises what it logs.
    client = partial(MlflowClient, tracking_uri(workspace), tracking_uri(workspace))
    if not server():
        ensure_created(database(workspace), client)
        point_artifacts_at(database(workspace), _artifacts(workspace))
    return client()


def _artifacts(workspace: Workspace) -> str:
    return (workspace.root / "mlflow-artifacts").as_uri()


def experiment_id(client: Any, workspace: Workspace, name: str) -> str:
    """The experiment of this name, made if need be."""
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
    # A server chooses where artifacts go. A database would put them under the current folder.
    served = tracking_uri(workspace).startswith(("http", "databricks"))
    artifacts = None if served else _artifacts(workspace)
    kind = {"mlflow.experimentKind": "custom_model_development"}  # opens the UI on runs, not on traces
    return str(client.create_experiment(name, artifacts, kind))


def runs_of(client: Any, experiment: str) -> list[Any]:
    """All of an experiment's runs, the newest first."""
    page = client.search_runs([experiment])
    runs = list(page)
    while page.token:
        page = client.search_runs([experiment], page_token=page.token)
        runs += page
    return runs


def log_params(client: Any, run_id: str, params: Mapping[str, object]) -> None:
    from mlflow.entities import Param

    client.log_batch(run_id, params=[Param(key, str(value)[:2000]) for key, value in params.items()])


def log_metrics(client: Any, run_id: str, rows: Iterable[tuple[str, Any, int, int]]) -> None:
    """A row is a name, a value, a time in milliseconds and a step. Those with no value are left out."""
    from mlflow.entities import Metric

    client.log_batch(run_id, [Metric(*row) for row in rows if row[1] is not None])


def ensure_created(file: Path, create: Callable[[], object]) -> None:
    """Create MLflow's SQLite file. One with no rows is made again, as a kill may have cut it short."""
    if not _has_content(file):
        with file_lock(file.with_name(f".{file.name}.lock")):
            if not _has_content(file):
                file.write_bytes(b"")
                create()


def point_artifacts_at(file: Path, folder_uri: str) -> None:
    """Rewrite the absolute addresses that MLflow stores, if the workspace has moved."""
    name = folder_uri.rpartition("/")[2]
    with closing(sqlite3.connect(file, _WAIT_SECONDS)) as database, database:
        for (old,) in database.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old == folder_uri or not str(old).endswith(f"/{name}"):
                continue
            for table, column in _ADDRESSES:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old, "new": folder_uri},
                )


def _has_content(file: Path) -> bool:
    """MLflow's first row, the default experiment, comes after its last migration."""
    if not file.exists():
        return False
    with closing(sqlite3.connect(file, _WAIT_SECONDS)) as database, database:
        database.execute("BEGIN")  # so that no migration drops a table between the queries
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        return any(database.execute(f"SELECT 1 FROM {t}").fetchone() for t in _CONTENT if t in tables)


def ui_command(workspace: Workspace, program: str = "mlflow") -> str:
    """What to type to browse this workspace's runs."""
    quiet = " ".join(f"{name}={value}" for name, value in QUIET_ENVIRONMENT.items())
    return f"{quiet} {shlex.quote(program)} ui --backend-store-uri {shlex.quote(tracking_uri(workspace))}"


def sweep_page(client: Any, experiment: str, loss: str) -> str:
    """Save a view of a sweep's runs, and return its address on the user's server or on `ui_command`'s."""
    column = f"metrics.`{loss}`"
    view = {
        "orderByKey": column,  # Sorted by date, the runs would hide under their parent.
        "orderByAsc": True,
        "selectedColumns": [column],
        "columnOrder": [_NAME_COLUMN],
        "columnWidths": {_NAME_COLUMN: 340},
    }
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))
    own = urlsplit(server() or "")
    host = own.netloc.rpartition("@")[2]  # without any password
    root = f"{own.scheme}://{host}{own.path.rstrip('/')}" if own.scheme.startswith("http") else _OWN_SERVER
    return f"{root}/#/experiments/{experiment}/runs?{_RUNS}&viewStateShareKey={_VIEW}"


def artifact_link(run: Any, path: str) -> str:
    """A relative link to an artifact, which works wherever MLflow's UI is served."""
    return f"#/experiments/{run.experiment_id}/runs/{run.run_id}/artifacts/{path}?{_RUNS}"
