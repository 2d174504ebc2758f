"""Trying the product against real training: the audit, the benchmark and evaluation.

The options of `evaluate` and `audit` are here, so that the command line starts without torch.
"""

from typing import Annotated

from pydantic import Field

from dp_sweeps.options import BANDS_HELP, Device, Switch, option
from dp_sweeps.preparation.options import Columns
from dp_sweeps.spec import AnyCase, Count, Positive, Settings
from dp_sweeps.spec.run import Bands, MaskRate, Sampling


class EvaluateOptions(Columns):
    public: Switch | None = option(
        "Whether the files need protection. A result on public text is logged to MLflow.",
        None,
        flag="--public/--sensitive",
    )
    epsilon: Positive | None = option("Spend this ε of sensitive text on a score that can be shown.", None)
    delta: Positive | None = option("The δ that goes with it. Default: as for `auto`.", None)
    again: Switch = option("Pay for a score of data that has spent privacy before.", False)
    other_people: Switch = option("Declare that no one in this sensitive text is in another dataset.", False)
    allow_sensitive: Switch = option("Score sensitive text exactly, giving up its privacy for good.", False)
    seq_len: Annotated[Count, Field(ge=3)] | None = option(
        "Tokens of context. Default: the model's, up to 512.", None
    )
    mask_rate: MaskRate = option("The share of tokens that an encoder predicts.", 0.15)
    max_examples: Annotated[Count, Field(le=100_000)] = option(
        "Sample this many records or sequences at most.", 2048
    )


class AuditOptions(Settings):
    epsilon: Positive = option("The ε to train at, and to try to refute.", 1.0)
    delta: Positive = option("The δ that goes with it.", 1e-5)
    canaries: Annotated[Count, Field(ge=1000, le=20_000)] = option(
        "Made-up people for the attack to find, from 1,000 to 20,000. More find smaller faults.", 2000
    )
    confidence: Annotated[Positive, Field(ge=0.5, lt=1)] = option(
        "The confidence of the lower bound on ε.", 0.95
    )
    sampling: Annotated[Sampling, AnyCase] = option("How batches are drawn.", "poisson")
    bands: Bands = option(BANDS_HELP, 1)
    device: Device = option("Where to run the model.", "auto")
