"""`generate`: synthetic records from a private model."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from dp_sweeps.api.boundary import checked, entry_point, listed, path_of
from dp_sweeps.api.fetching import fetched
from dp_sweeps.api.results import GenerateResult, TrainResult
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import Number
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import StrPath, locate, refuse_job_tempdir
from dp_sweeps.store.workspace import Workspace


@entry_point
def generate(
    model: StrPath | TrainResult,
    count: Number,
    out: StrPath,
    *,
    prompts: StrPath | Sequence[StrPath] | None = None,
    public: bool = False,
    prompt_column: str | None = None,
    format: str | None = None,
    label_shares: str | Mapping[str, Number] | None = None,
    temperature: Number = 1.0,
    top_p: Number = 1.0,
    max_tokens: Number | None = None,
    seed: Number | None = None,
    batch_size: Number = 64,
    device: str = "auto",
    workspace: StrPath | None = None,
    progress: Callable[[int], None] = lambda records: None,
) -> GenerateResult:
    """Sample `count` records into the JSON Lines file `out`, and put the model's statement beside it.

    `model` is a decoder that `train` exported: a folder, an s3:// address or models:/NAME@ALIAS. `prompts`
    are files that are used in turn. They and `label_shares`, as in `{"refund": 3, "other": 1}`, must be
    public, since the records repeat them, and `public` declares that of the prompts. `progress` is called
    with the number of records so far.
    """
    if not (path := locate(out)).name.endswith(".jsonl"):
        raise InputError(f"--out must be a file whose name ends in .jsonl, and {path} is not.")
    from dp_sweeps.generation.generation import Options, generate_records

    options = checked(Options, "Cannot generate", locals())
    result = generate_records(
        fetched(str(path_of(model)), Workspace.at(workspace), hub=False),
        None if prompts is None else listed(prompts),
        refuse_job_tempdir(path, "The text"),
        options,
        checked(Execution, "Cannot generate", {"device": device}),
        Workspace.at(workspace),
        progress,
    )
    return cast(GenerateResult, result)
