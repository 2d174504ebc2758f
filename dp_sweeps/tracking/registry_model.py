"""The code of a registered law. MLflow stores this file beside the law's JSON and runs it to load them."""

from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

from dp_sweeps.law.law import Law
from dp_sweeps.spec.errors import InputError
from dp_sweeps.spec.numbers import parse_count

INPUTS = ("params", "steps", "noise_batch_ratio")
OPTIONAL = ("batch_size", "bands", "layers")


class LawModel(PythonModel):
    """Takes a table with the columns `INPUTS`, and returns a row of predictions for each of its rows.

    A column `seq_len` chooses among the law's sequence lengths. A column `model` of names replaces `params`.
    The columns `batch_size`, `bands` and `layers` are optional.

    It declares no signature, because MLflow's refuse whole numbers in a column of doubles, and the reverse.
    """

    def load_context(self, context: Any) -> None:
        self.law = Law.load(Path(context.artifacts["law"]))

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        one_row = isinstance(model_input, dict) and all(map(pd.api.types.is_scalar, model_input.values()))
        table = pd.DataFrame([model_input] if one_row else model_input)
        if "model" in table and "params" not in table:
            table = table.rename(columns={"model": "params"})
        elif "params" in table:
            table = table.astype({"params": float})
        if missing := [name for name in INPUTS if name not in table]:
            raise InputError(f"A law needs the columns {', '.join(INPUTS)}. Missing: {', '.join(missing)}.")
        if "seq_len" not in table or table.empty:
            return self._predicted(self.law, table)
        numbered = table.reset_index(drop=True).groupby("seq_len", dropna=False)
        parts = [self._predicted(self.law.at(parse_count(length)), rows) for length, rows in numbered]
        return pd.concat(parts).sort_index().set_axis(table.index)

    def _predicted(self, law: Law, table: pd.DataFrame) -> pd.DataFrame:
        law = law.given(**{name: table[name].to_numpy(dtype=float) for name in OPTIONAL if name in table})
        predicted = law.predict(table["params"].tolist(), *(table[name].astype(float) for name in INPUTS[1:]))
        beyond = predicted.pop("extrapolated")
        names = [",".join(name for name in beyond if beyond[name][row]) for row in range(len(table))]
        return pd.DataFrame({**predicted, "extrapolated": names}, index=table.index)


set_model(LawModel())
