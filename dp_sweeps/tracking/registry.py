"""Laws in MLflow: logged with their figures, registered as pyfunc models, and fetched by address."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import yaml

from dp_sweeps.law.law import Law
from dp_sweeps.spec.errors import InputError, RunError, flag
from dp_sweeps.store.files import Location, StrPath, local_copy, locate
from dp_sweeps.store.workspace import Workspace
from dp_sweeps.tracking.client import (
    connect,
    database,
    experiment_id,
    log_metrics,
    log_params,
    server,
    tracking_uri,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

ALIAS = "current"  # MLflow reserves `latest`
BASE_FOLDER = "starting-weights"  # among a registered adapter's artifacts
_LAW_FILE = "law.json"
SHIPPED = {
    name: Path(__file__).parents[1] / "law" / f"{name}.json"
    for name in ("starter", "starter-v1", "banking77")
}


def name_and_alias(typed: str) -> tuple[str, str]:
    """NAME or NAME@ALIAS, checked before any work is done."""
    name, _, alias = typed.strip().removeprefix("models:/").partition("@")
    if not re.fullmatch(r"\w[\w.-]{0,199}", name):
        raise InputError(f"Cannot register under {typed!r}. Use letters, digits, '.', '-' and '_'.")
    if alias and (not re.fullmatch(r"[\w-]{1,200}", alias) or re.fullmatch(r"latest|v\d+", alias.lower())):
        raise InputError(f"MLflow does not allow the alias {alias!r}. Try {name}@{ALIAS}.")
    return name, alias or ALIAS


@contextmanager
def reaching_mlflow(workspace: Workspace, to: str) -> Iterator["MlflowClient"]:
    """A client for the length of one task. Whatever goes wrong with MLflow in it becomes a `RunError`."""
    try:
        yield connect(workspace)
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
        save_pyfunc(
            Path(scratch, "model"), code, {"law": str(law_file)}, [f"dp-sweeps=={version('dp-sweeps')}"]
        )
        experiment = experiment_id(client, workspace, law.name)
        run = client.create_run(experiment, run_name=f"law {name}", tags={"dp_sweeps.law": name}).info
        try:
            _log_scores(client, run.run_id, law)
            client.log_artifact(run.run_id, str(law_file))
            for folder, paths in files.items():
                for path in paths:
                    with local_copy(path) as file:
                        client.log_artifact(run.run_id, str(file), folder)
            client.log_artifacts(run.run_id, str(Path(scratch, "model")), "model")
            about = "\n\n".join(law.warnings)[:4000]
            number = register_version(client, run, name, "A scaling law fitted by dp-sweeps.", about)
            client.set_registered_model_alias(name, alias, number)
        except BaseException:
            client.set_terminated(run.run_id, "FAILED")
            raise
        client.set_terminated(run.run_id)
    return f"models:/{name}@{alias}", number


def add_to_version(workspace: Workspace, address: str, file: Location) -> None:
    """Log a file that names models:/NAME/VERSION, and so could not be written before it."""
    _, name, number = address.split("/")
    with reaching_mlflow(workspace, f"log {file.name}") as client, local_copy(file) as copy:
        client.log_artifact(client.get_model_version(name, number).run_id, str(copy))


def register_version(
    client: "MlflowClient",
    run: Any,
    name: str,
    kind: str,
    about: str,
    tags: Mapping[str, str] | None = None,
) -> int:
    """Make the run's artifact `model` a new version of `name`. Returns its number."""
    import mlflow

    try:
        client.create_registered_model(name, description=kind)
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    made = client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id, tags, description=about)
    return int(made.version)


def fetch_law(workspace: Workspace, address: str) -> Law:
    """The law at models:/NAME@ALIAS or models:/NAME/VERSION. Only its JSON is read: no code of it is run."""
    with _fetched(workspace, address, "law", lambda file: Path(file.path).name == _LAW_FILE) as (file, exact):
        return Law.load(file).model_copy(update={"version": exact})


def fetched_model(workspace: Workspace, address: str) -> AbstractContextManager[tuple[Path, str]]:
    """A copy of the Hugging Face folder that `train` registered, and the address of its version."""
    return _fetched(
        workspace, address, "model", lambda file: file.is_dir and Path(file.path).name != BASE_FOLDER
    )


@contextmanager
def _fetched(
    workspace: Workspace, address: str, kind: str, is_wanted: Callable[[Any], bool]
) -> Iterator[tuple[Path, str]]:
    parts = re.fullmatch(r"models:/([^/@]+)(?:@([\w-]+)|/(\d+))?", address)
    if not parts:
        raise InputError(
            f"{address} is not a {kind}'s address. Write models:/NAME@ALIAS or models:/NAME/VERSION."
        )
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
                found = (
                    client.get_model_version(name, number)
                    if number
                    else client.get_model_version_by_alias(name, alias or ALIAS)
                )
            except mlflow.MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                raise InputError(f"MLflow has no {kind} {address}. {_known(client, kind)}") from None
            folder = f"{client.get_model_version_download_uri(name, found.version)}/artifacts"
            store = tracking_uri(workspace)
            file = next(filter(is_wanted, mlflow.artifacts.list_artifacts(folder, tracking_uri=store)), None)
            if file is None:
                raise InputError(
                    f"{address} holds no {_LAW_FILE if kind == 'law' else 'weights'}: it is not a dp-sweeps "
                    f"{kind}, or its files are gone."
                )
            fetched = mlflow.artifacts.download_artifacts(
                f"{folder}/{Path(file.path).name}", dst_path=scratch, tracking_uri=store
            )
        yield Path(fetched), f"models:/{name}/{found.version}"


def _known(client: "MlflowClient", kind: str) -> str:
    models = client.search_registered_models(max_results=20)
    if known := [f"models:/{model.name}@{alias}" for model in models for alias in model.aliases]:
        return f"It has {', '.join(known)}."
    return f"To register one, give {flag('register', 'NAME')} to `{'fit' if kind == 'law' else 'train'}`."


def has_mlflow_store(workspace: Workspace) -> bool:
    """Check this before a look-up, which would otherwise create an empty database."""
    return bool(server()) or database(workspace).exists()


def save_pyfunc(folder: Path, code: Path, artifacts: dict[str, str], requirements: list[str]) -> None:
    """Save a pyfunc model, without the local paths and the exact time that MLflow would record."""
    import mlflow

    mlflow.pyfunc.save_model(
        str(folder),
        python_model=str(code),
        artifacts=artifacts,
        signature=False,
        pip_requirements=requirements,
    )
    described = yaml.safe_load((folder / "MLmodel").read_bytes())
    described["utc_time_created"] = f"{described['utc_time_created'][:10]} 00:00:00.000000"
    flavor = described["flavors"]["python_function"]
    flavor["model_code_path"] = code.name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    (folder / "MLmodel").write_text(yaml.safe_dump(described), encoding="utf-8")


def _log_scores(client: "MlflowClient", run_id: str, law: Law) -> None:
    log_params(client, run_id, {"form": law.form.name, "seq_len": law.seq_len, "batch_size": law.batch_size})
    if law.has_several_lengths:
        log_params(client, run_id, {"seq_lens": law.lengths})
    scores = [
        (f"backtest/{kind.replace(' ', '_')}/{measure}", getattr(score, measure), 0, 0)
        for kind, score in law.backtest.get(law.form.name, {}).items()
        for measure in ("mean_error", "worst_error")
    ]
    log_metrics(client, run_id, scores)


def read_law(address: StrPath, workspace: StrPath | None) -> Law:
    """The law, with its `address` in a form that holds from any folder."""
    if str(address).startswith("models:"):
        law = fetch_law(Workspace.at(workspace), str(address))
    elif address in SHIPPED and not Path(address).is_file():
        law = Law.load(SHIPPED[str(address)])
    else:
        address = locate(address)
        law = Law.load(address)
    return law.model_copy(update={"address": str(address)})


def law_arguments(law: Law, workspace: StrPath | None) -> list[str]:
    """What names this law in a command. It prefers its version, since a refit moves an alias."""
    if not law.version:
        return [law.address or "LAW"]
    return [law.version] if server() else [law.version, "--workspace", str(Workspace.at(workspace).root)]
