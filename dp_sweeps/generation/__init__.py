"""Write synthetic records with a trained model. Only the options are here, since the modules import torch."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from dp_sweeps.options import Form, Name, Switch, option
from dp_sweeps.preparation.options import FileFormat
from dp_sweeps.spec import Count, NonNegative, Positive, Whole

Shares = Annotated[str | Mapping[Any, Any], Form("str | Mapping[str, Number]", "A=3,B=1")]


class GenerateOptions(FileFormat):
    count: Count = option("How many records to write.")
    public: Switch = option("Declare that no prompt comes from the sensitive data's people.", False)
    prompt_column: Name | None = option(
        "The prompts' column, of strings or lists of messages. Default: prompt, messages or text.", None
    )
    label_shares: Shares | None = option("Public shares of the labels. Default: all alike.", None)
    temperature: NonNegative = option("Lower is less varied; 0 takes the likeliest token.", 1.0)
    top_p: Annotated[Positive, Field(le=1)] = option(
        "Sample from the likeliest tokens that hold this much.", 1.0
    )
    max_tokens: Count | None = option(
        "The most new tokens in a record. Default: the length in training.", None
    )
    seed: Whole | None = option("Repeats an earlier sample. Default: a new one.", None)
    batch_size: Count | None = option("Records sampled at once. Default: up to 512, by their length.", None)
