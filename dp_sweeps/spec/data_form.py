"""The form of a dataset's examples. Losses that were measured on different forms cannot be compared."""

from typing import Literal

from dp_sweeps.spec.settings import Settings, Whole

Kind = Literal["text", "chat", "labelled"]  # a prompt with its completion is a chat


class DataForm(Settings):
    kind: Kind = "text"
    labels: Whole = 0  # the number of classes
    packed: bool = False

    def __str__(self) -> str:
        called = {"text": "plain text", "chat": "chats", "labelled": f"text with {self.labels:,} labels"}
        return f"packed {called[self.kind]}" if self.packed else called[self.kind]

    @property
    def loss_slack(self) -> float:
        """The nats to add to two losses before their ratio is judged.

        A class or a short reply has few predictions, so its mean loss is noisy and can come near 0. The
        ratio of two such losses would often look like a spike or like divergence.
        """
        return 0.0 if self.kind == "text" else 2.0
