"""`evaluate`: a language model's held-out loss and linear probe, or a classifier's accuracy."""

import time
from collections.abc import Sequence
from typing import cast

from dp_sweeps.api.boundary import Data, checked, entry_point, listed, path_of
from dp_sweeps.api.fetching import fetched
from dp_sweeps.api.results import EvaluateResult, TrainResult
from dp_sweeps.spec.errors import RunError
from dp_sweeps.spec.numbers import Number
from dp_sweeps.spec.run import Execution
from dp_sweeps.store.files import StrPath, locate
from dp_sweeps.store.workspace import Workspace


@entry_point
def evaluate(
    model: StrPath | TrainResult,
    data: Data | Sequence[Data],
    *,
    public: bool | None = None,
    allow_sensitive: bool = False,
    text_column: str | None = None,
    label_column: str | None = None,
    messages_column: str | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    format: str | None = None,
    seq_len: Number | None = None,
    mask_rate: Number = 0.15,
    max_examples: Number = 2048,
    device: str = "auto",
    workspace: StrPath | None = None,
) -> EvaluateResult:
    """The loss of a masked or causal model on `data` and, if that has labels, a linear probe's accuracy.

    The loss on chats is that of the assistant's tokens. A classifier gets its own accuracy and macro-F1.

    `model` is a folder, an s3:// address, models:/NAME@ALIAS or a Hugging Face name. `data` is a prepared
    dataset, or files of text, for which `public` must be given. A result on public text is logged to MLflow.
    One on sensitive text needs `allow_sensitive`, and makes the total in that text's ledger infinite.
    """
    from dp_sweeps.checks.evaluate import Options, measure
    from dp_sweeps.data.manifest import is_dataset
    from dp_sweeps.tracking.mirror import log_evaluation

    if allow_sensitive and public is None:
        public = None if is_dataset(locate(path_of(listed(data)[0]))) else False
    options = checked(Options, "Cannot evaluate", locals())
    execution = checked(Execution, "Cannot evaluate", {"device": device})
    home, inputs = Workspace.at(workspace), [path_of(each) for each in listed(data)]
    started = time.time()
    result = measure(fetched(str(path_of(model)), home, hub=True), inputs, options, execution, home)
    if result["public"]:
        try:
            result["mlflow_run"] = log_evaluation(home, result, started)
        except RunError as error:
            result["warnings"].append(str(error))
    return cast(EvaluateResult, result)
