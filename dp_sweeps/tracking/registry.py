"""Laws in MLflow: logged with their figures, registered as pyfunc models, and fetched by address."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import yaml

from dp_sweeps.law.law import Law
from dp_sweeps.spec import InputError, RunError, flag
from dp_sweeps.store.files import Location, StrPath, local_copy, locate
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking import client as connection
from dp_sweeps.tracking.client import experiment_id, log_metrics, log_params, server

ALIAS = "current"  # MLflow reserves `latest`
BASE_FOLDER = "starting-weights"  # among a registered adapter's artifacts
_LAW_FILE = "law.json"
_LAWS_EXPERIMENT = "laws"  # In a sweep's own experiment, a law's metrics would be empty charts of every run.
_A_LAW = "A scaling law fitted by dp-sweeps."
_OWN_DESCRIPTION = re.compile(rf"{_A_LAW}( \[.*\))?")  # Any other is a user's, and is left alone.
_LAWS = Path(__file__).parents[1] / "law"
SHIPPED = {name: _LAWS / f"{name}.json" for name in ("starter", "starter-v1", "banking77", "pythia")}


def name_and_alias(typed: str) -> tuple[str, str]:
    """NAME or NAME@ALIAS, checked before any work is done."""
    name, _, alias = typed.strip().removeprefix("models:/").partition("@")
    if not re.fullmatch(r"\w[\w.-]{0,199}", name):
        raise InputError(f"Cannot register under {typed!r}. Use letters, digits, '.', '-' and '_'.")
    if alias and (not re.fullmatch(r"[\w-]{1,200}", alias) or re.fullmatch(r"latest|v\d+", alias.lower())):
        raise InputError(f"MLflow does not allow the alias {alias!r}. Try {name}@{ALIAS}.")
    return name, alias or ALIAS


@contextmanager
def reaching_mlflow(workspace: Workspace, to: str) -> Iterator[Any]:
    """A client for the length of one task. Whatever goes wrong with MLflow in it becomes a `RunError`."""
    try:
        yield connection.connect(workspace)
    except InputError:
        raise
    except Exception as error:  # MLflow's stores raise whatever their drivers do.
        reason = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise RunError(f"MLflow failed to {to}: {reason}") from error


def register_law(
    workspace: Workspace, law: Law, name: str, alias: str, files: Mapping[str, Sequence[Location]]
) -> tuple[str, int]:
    """Log a run that holds the law and `files` (by folder); register it. Returns its address and version."""
    with reaching_mlflow(workspace, f"register {name}") as client, TemporaryDirectory() as scratch:
        law_file = Path(scratch, _LAW_FILE)
        law.save(law_file)
        code = Path(__file__).with_name("registry_model.py")
        model = Path(scratch, "model")
        save_pyfunc(model, code, {"law": str(law_file)}, [f"dp-sweeps=={version('dp-sweeps')}"])
        experiment = experiment_id(client, workspace, _LAWS_EXPERIMENT)
        run = client.create_run(experiment, run_name=f"law {name}", tags={"dp_sweeps.law": name}).info
        _log_scores(client, run.run_id, law)
        client.log_artifact(run.run_id, str(law_file))
        for folder, paths in files.items():
            for path in paths:
                with local_copy(path) as file:
                    client.log_artifact(run.run_id, str(file), folder)
        client.log_artifacts(run.run_id, str(model), "model")
        about = "\n\n".join(law.warnings)[:4000]
        number = register_version(client, run, name, _A_LAW, about)
        client.set_registered_model_alias(name, alias, number)
        client.set_terminated(run.run_id)
    return f"models:/{name}@{alias}", number


def add_report(workspace: Workspace, address: str, page: Location) -> None:
    """Log the report of models:/NAME/VERSION, which names that version. Link the registry's pages to it."""
    _, name, number = address.split("/")
    with reaching_mlflow(workspace, f"log {page.name}") as client, local_copy(page) as copy:
        registered = client.get_model_version(name, number)
        client.log_artifact(registered.run_id, str(copy))
        link = connection.artifact_link(client.get_run(registered.run_id).info, quote(page.name))
        client.update_model_version(name, number, f"[The report]({link})\n\n{registered.description or ''}")
        if _OWN_DESCRIPTION.fullmatch(client.get_registered_model(name).description or ""):
            client.update_registered_model(name, f"{_A_LAW} [The report of version {number}]({link})")


def register_version(client: Any, run: Any, name: str, kind: str, about: str, tags: Any = None) -> int:
    """Make the run's artifact `model` a new version of `name`. Returns its number."""
    import mlflow

    try:
        client.create_registered_model(name, description=kind)
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    made = client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, tags, description=about)
    return int(made.version)


@contextmanager
def fetched_model(workspace: Workspace, address: str, kind: str = "model") -> Iterator[tuple[Path, str]]:
    """A copy of a registered model's Hugging Face folder, or of a law's JSON, and its version's address."""
    parts = re.fullmatch(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+))?", address)
    if not parts:
        raise InputError(f"{address} is no address. Write models:/NAME@ALIAS or models:/NAME/VERSION.")
    if not has_mlflow_store(workspace):
        raise InputError(
            f"There is no {kind} {address}: the workspace {workspace.root} has no MLflow database, and "
            f"MLFLOW_TRACKING_URI is not set. Pass the {flag('workspace')} that it was registered in."
        )
    name, alias, number = parts.groups()
    with TemporaryDirectory() as scratch:
        with reaching_mlflow(workspace, f"fetch {address}") as client:
            import mlflow

            try:
                if not number:
                    number = client.get_model_version_by_alias(name, alias or ALIAS).version
                folder = f"{client.get_model_version_download_uri(name, number)}/artifacts"
            except mlflow.MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                raise InputError(f"MLflow has no {kind} {address}. {_known(client, kind)}") from None
            store = connection.tracking_uri(workspace)
            listed = mlflow.artifacts.list_artifacts(folder, tracking_uri=store)
            files = {Path(file.path).name: file.is_dir for file in listed}
            if kind == "law":
                wanted = [file for file in files if file == _LAW_FILE]
            else:
                wanted = [file for file, is_dir in files.items() if is_dir and file != BASE_FOLDER]
            if not wanted:
                raise InputError(f"{address} is not a dp-sweeps {kind}, or its files are gone.")
            source = f"{folder}/{wanted[0]}"
            fetched = mlflow.artifacts.download_artifacts(source, dst_path=scratch, tracking_uri=store)
        yield Path(fetched), f"models:/{name}/{int(number)}"


def _known(client: Any, kind: str) -> str:
    models = client.search_registered_models(max_results=20)
    if known := [f"models:/{model.name}@{alias}" for model in models for alias in model.aliases]:
        return f"It has {', '.join(known)}."
    return f"To register one, give {flag('register', 'NAME')} to `{'fit' if kind == 'law' else 'train'}`."


def has_mlflow_store(workspace: Workspace) -> bool:
    """Check this before a look-up, which would otherwise create an empty database."""
    return bool(server()) or connection.database(workspace).exists()


def save_pyfunc(folder: Path, code: Path, artifacts: dict[str, str], requirements: list[str]) -> None:
    """Save a pyfunc model, without the local paths and the exact time that MLflow would record."""
    import mlflow

    settings = {"artifacts": artifacts, "pip_requirements": requirements}
    mlflow.pyfunc.save_model(str(folder), python_model=str(code), signature=False, **settings)
    described = yaml.safe_load((folder / "MLmodel").read_bytes())
    described["utc_time_created"] = f"{described['utc_time_created'][:10]} 00:00:00.000000"
    flavor = described["flavors"]["python_function"]
    flavor["model_code_path"] = code.name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    (folder / "MLmodel").write_text(yaml.safe_dump(described), encoding="utf-8")


def _log_scores(client: Any, run_id: str, law: Law) -> None:
    params = {"sweep": law.name, "form": law.form.name, "seq_len": law.seq_len, "batch_size": law.batch_size}
    log_params(client, run_id, params | ({"seq_lens": law.lengths} if law.has_several_lengths else {}))
    scores = [
        (f"backtest/{kind.replace(' ', '_')}/{measure}", getattr(score, measure), 0, 0)
        for kind, score in law.backtest.get(law.form.name, {}).items()
        for measure in ("mean_error", "worst_error")
    ]
    log_metrics(client, run_id, scores)


def read_law(address: StrPath, workspace: StrPath | None) -> Law:
    """The law, with its `address` in a form that holds from any folder. No registered code is run."""
    if str(address).startswith("models:"):
        with fetched_model(Workspace.at(workspace), str(address), "law") as (file, exact):
            law = Law.load(file).changed(version=exact)
    elif address in SHIPPED and not Path(address).is_file():
        law = Law.load(SHIPPED[str(address)])
    else:
        address = locate(address)
        law = Law.load(address)
    return law.changed(address=str(address))


def law_arguments(law: Law, workspace: StrPath | None) -> list[str]:
    """What names this law in a command. It prefers its version, since a refit moves an alias."""
    if not law.version:
        return [law.address or "LAW"]
    return [law.version] if server() else [law.version, "--workspace", str(Workspace.at(workspace).root)]
