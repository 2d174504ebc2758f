"""The record of a private run, in the workspace. It lets the operator resume, and is not for publication."""

import hashlib
import secrets
from typing import Any, Self

from pydantic import Field

from dp_sweeps.data.dataset import Manifest
from dp_sweeps.learners import learner_named
from dp_sweeps.learners.learner import Learner, PublicPoint
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec import Settings, as_input_error
from dp_sweeps.spec.run import Declarations, Execution, GeneratorName
from dp_sweeps.store.files import Address, Format
from dp_sweeps.store.workspace import Workspace

PRIVATE_RUN = Format("private-run", 4)


class PrivateRun(Settings):
    name: str
    data_check: str  # tells whether a dataset is this run's, without holding its fingerprint
    # A sampler's groups must be the same at every start, so their key is stored. It must also stay secret:
    # individuals are numbered in the order of the input, and one person's records can shift every number.
    groups_key: str = Field(repr=False)
    learner: Learner
    mechanism: Mechanism
    delta: float
    held_out: int = 0  # how many individuals are kept out of training, to score the model on
    points: tuple[PublicPoint, ...] = ()
    exported: str | None = None  # the model's folder, once the run is over
    declared: Declarations = Declarations()  # at any start, for the statement
    # A run that began before version 3 keeps its groups, and its statement names the generator it began with.
    legacy_shuffle: bool = False
    generator: GeneratorName = "cryptographic"

    @classmethod
    def new(cls, manifest: Manifest, **settings: Any) -> Self:
        name = f"private-{secrets.token_hex(6)}"
        groups_key = secrets.token_hex(32)
        return cls(name=name, data_check=_data_check(name, manifest), groups_key=groups_key, **settings)

    @classmethod
    def read(cls, workspace: Workspace, name: str) -> Self:
        path = workspace.private(name) / "run.json"
        body = PRIVATE_RUN.read(path)
        if "declared" not in body:  # It is of version 1 or 2.
            declared = {"other_people": body.pop("other_people", False)}
            body = {"generator": "standard", "legacy_shuffle": True, "declared": declared} | body
        with as_input_error(f"{path} is damaged"):
            learner = learner_named(body.get("learner")).model_validate(body.pop("recipe", None))
            return cls.model_validate(body | {"learner": learner})

    def write(self, workspace: Workspace) -> None:
        workspace.private(self.name).mkdir(0o700, parents=True, exist_ok=True)
        body = self.model_dump(exclude={"learner"})
        body |= {"learner": self.learner.name, "recipe": self.learner.model_dump()}
        PRIVATE_RUN.write(workspace.private(self.name) / "run.json", body, indent=None)

    @property
    def diverged(self) -> bool:
        return bool(self.points) and self.points[-1].diverged

    def is_on(self, manifest: Manifest) -> bool:
        """Whether a dataset has the same tokens, and numbers its individuals as the sampler's groups do."""
        return self.data_check == _data_check(self.name, manifest)


class PrivateAssignment(Settings):
    """What each worker is told. It holds no secret, since Ray stores and logs such things."""

    run: str
    data: Address
    eval_data: Address | None
    workspace: Address
    charged_in: Address  # the workspace of the dataset's ledger
    earlier_runs: tuple[str, ...]  # in that ledger, when this run was admitted
    machine: str = ""  # the id of the machine that admitted it
    log_every: int
    execution: Execution


def _data_check(name: str, manifest: Manifest) -> str:
    return hashlib.sha256(f"{name}/{manifest.fingerprint}".encode()).hexdigest()
