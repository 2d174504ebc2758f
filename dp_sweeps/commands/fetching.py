"""From a model's address to files that Hugging Face can load."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dp_sweeps.models.pretrained import ADAPTER_CONFIG, Base, Fetched
from dp_sweeps.spec import InputError
from dp_sweeps.store.files import local_copy, locate
from dp_sweeps.store.workspace import Workspace, base_file


@contextmanager
def fetched(model: str, workspace: Workspace, *, hub: bool) -> Iterator[Fetched]:
    """A folder here or, with `hub`, a name there."""
    if model.startswith("models:"):
        from dp_sweeps.tracking.registry import fetched_model

        with fetched_model(workspace, model) as (folder, version):
            yield Fetched(str(folder), version, _base_of(folder, workspace))
    elif (
        hub and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) and not Path(model.partition("/")[0]).exists()
    ):
        yield Fetched(model, model)
    else:
        path = locate(model)
        if not any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
            raise InputError(
                f"There is no model at {path}: it should be a folder with a config.json, or an adapter."
            )
        with local_copy(path) as folder:
            yield Fetched(str(folder), str(path), _base_of(folder, workspace))


def _base_of(folder: Path, workspace: Workspace) -> Base | None:
    """A private adapter names only the last part of its base's path. Find the rest."""
    from dp_sweeps.ledger.joining import readable_statement_in
    from dp_sweeps.private_run.record import PrivateRun

    statement = readable_statement_in(folder) if (folder / ADAPTER_CONFIG).is_file() else None
    if not (statement and (start := statement.starting_weights)):
        return None
    named = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    if start.revision or "/" in named:
        return Base(start.sha256, None)
    places = [locate(named), folder.parent / named]
    if (remembered := base_file(start.sha256)).is_file():
        places.insert(0, locate(remembered.read_text(encoding="utf-8")))
    with suppress(InputError):
        if recorded := PrivateRun.read(workspace, statement.run).learner.starting_weights:
            places.insert(0, locate(recorded.address))
    for place in places:
        if (place / "config.json").is_file():
            return Base(start.sha256, str(place))
    raise InputError(
        f"This adapter needs its starting weights, in a folder named {named!r}. Put that folder, or a link "
        "to it, in the current folder."
    )
