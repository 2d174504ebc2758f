"""Text with a score, which a model learns to predict."""

# ruff: noqa: RUF012

from typing import Any

from numpy.typing import NDArray

from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks.base import Head, Task


class Regressor(Head):
    name = "text regressor"
    problem_type = "regression"
    loss_unit = "in squared error"

    def losses(self, outputs_NC: Any, targets_N: Any) -> Any:  # torch tensors
        return (outputs_NC[:, 0] - targets_N) ** 2

    def blind_loss(self, shape: ModelSpec) -> float:
        return 25.0  # for scores of up to about 5

    def metrics(self, outputs_NC: NDArray, targets_N: NDArray) -> dict[str, Any]:
        return {"mean_absolute_error": abs(outputs_NC[:, 0] - targets_N).mean()}


class Scored(Task):
    name = "scored"
    title = "scored text"
    columns = {"score_column": "The column of each text's score."}
    head = Regressor()
    outputs = ("score",)

    def target(self, cell: Any) -> float:
        return float(cell)


TASK = Scored()
