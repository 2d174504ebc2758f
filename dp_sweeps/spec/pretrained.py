"""Starting from Hugging Face weights: what a spec says, and what was found there."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.settings import AnyCase, Count, NonNegative, Positive, Settings, Whole

Text = Annotated[str, Field(pattern=r"\S", max_length=1000)]
_BLOCKS = re.compile(r"(?:blocks?|layers?)(?:[ .]?(\d{1,4})(?: ?[-–] ?(\d{1,4}))?)?")


def _parts(given: Any) -> Any:
    parts = given if isinstance(given, list | tuple) else [] if given is None else str(given).split(",")
    parts = [re.sub("^embedding$", "embeddings", str(part).strip().lower()) for part in parts]
    for part in parts:
        if part not in ("embeddings", "head") and not _BLOCKS.fullmatch(part):
            raise InputError(
                f"{part!r} is no part of a model. Name embeddings, head, blocks, or some blocks counted "
                "from 0, such as blocks.2 or blocks.0-3."
            )
    return tuple(parts)


class Lora(Settings):
    """A low-rank adapter, in PEFT's terms. The weights under it are frozen."""

    rank: Annotated[Count, Field(le=1024)]
    alpha: Positive | None = None  # An update is scaled by alpha / rank. By default it is twice the rank.
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    target_modules: tuple[Text, ...] | Text = "all-linear"
    modules_to_save: tuple[Text, ...] = ()  # trained whole
    use_rslora: bool = False
    use_dora: bool = False

    @model_validator(mode="before")
    @classmethod
    def _pefts_spellings(cls, given: Any) -> Any:
        theirs = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout"}
        if isinstance(given, dict):
            return {theirs.get(key, key): value for key, value in given.items()}
        return {"rank": given} if isinstance(given, int | str) else given

    @model_validator(mode="after")
    def _one_spelling(self) -> Self:
        """Two spellings of one adapter must be one run, or a repeated command would spend its ε again."""
        targets = self.target_modules
        vars(self).update(
            alpha=float(self.alpha or 2 * self.rank),
            target_modules=targets if isinstance(targets, str) else tuple(sorted(set(targets))),
            modules_to_save=tuple(sorted(set(self.modules_to_save))),
        )
        return self

    @property
    def plain(self) -> bool:
        """Whether it is two matrices beside some of a Llama's projections, and nothing more."""
        targets = self.target_modules
        projections = targets == "all-linear" or all(name.endswith("_proj") for name in targets)
        return projections and not (self.dropout or self.modules_to_save or self.use_dora)


class WeightsRef(Settings):
    """A spec's `{pretrained: NAME_OR_FOLDER}`."""

    pretrained: Text
    revision: Text | None = None  # on the hub
    freeze: Annotated[tuple[str, ...], BeforeValidator(_parts)] = ()
    name: Text | None = None  # in curves and plans
    lora: Lora | None = None
    task: Annotated[Literal["classify", "generate"], AnyCase] = (
        "classify"  # what it learns from labelled text
    )

    def frozen(self, layers: int) -> tuple[str, ...]:
        """`freeze` in its one spelling, with each block on its own."""
        blocks: set[int] = set()
        for match in filter(None, map(_BLOCKS.fullmatch, self.freeze)):
            first, last = (int(match[1]), int(match[2] or match[1])) if match[1] else (0, layers - 1)
            if not first <= last < layers:
                raise InputError(f"Cannot freeze {match[0]}: {self.pretrained} has blocks 0 to {layers - 1}.")
            blocks.update(range(first, last + 1))
        parts = ["embeddings", *(f"blocks.{index}" for index in sorted(blocks)), "head"]
        return tuple(part for part in parts if part in self.freeze or part.startswith("blocks."))


# A spec's model: the name of a size to train from scratch, or weights to start from.
NameOrWeights = Annotated[
    Annotated[str, Tag("<name>")] | Annotated[WeightsRef, Tag("<start>")],
    Discriminator(lambda given: "<start>" if isinstance(given, dict | WeightsRef) else "<name>"),
]


class WeightsInfo(Settings):
    """Weights are known by their content, so two of these that differ only in where they lie are equal."""

    name: str
    address: str  # a name on the hub, or a folder
    revision: str | None  # the hub's commit
    sha256: str  # of the configuration and the weights
    architecture: str  # Hugging Face's class
    params: Count  # frozen ones included
    frozen: tuple[str, ...]
    frozen_params: Whole = 0  # files of the first release do not give it
    table_rows: Count  # of the embedding, which may be padded past the tokenizer's vocabulary
    longest: Count | None  # the most positions that it has
    # For the architectures that run on our own transformer.
    feed_width: Count | None = None
    norm_epsilon: Positive | None = None
    tanh_gelu: bool = False
    lora: Lora | None = None
    task: Literal["classify", "generate"] = "classify"
    pad_token: Whole | None = None  # a classifier's

    @property
    def start(self) -> WeightsRef:
        return WeightsRef(
            pretrained=self.address, revision=self.revision, freeze=self.frozen, name=self.name,
            lora=self.lora, task=self.task,
        )  # fmt: skip

    @property
    def public_name(self) -> str:
        """Its name on the hub, or its folder's name. A path may hold a user's or a project's name."""
        return self.address if self.revision else PurePath(self.address).name

    def check_is(self, sha256: str | None) -> None:
        if sha256 != self.sha256:
            raise InputError(f"{self.address} no longer holds the weights that {self.name} stands for.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightsInfo) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple:
        return self.name, self.sha256, self.frozen, self.lora, self.task


def show_frozen(frozen: Sequence[str]) -> list[str]:
    """The parts, with neighbouring blocks as ranges."""
    numbers = [int(part.removeprefix("blocks.")) for part in frozen if part.startswith("blocks.")]
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    blocks = [f"blocks.{run[0]}" + (f"-{run[-1]}" if len(run) > 1 else "") for run in runs]
    return ["embeddings"] * ("embeddings" in frozen) + blocks + ["head"] * ("head" in frozen)
