"""A whole learner with no transformer in it: it learns each token's mean share of an individual's text."""

from typing import ClassVar

import numpy as np
import torch
from safetensors.torch import save_file

from dp_sweeps.learners.learner import Export, Learner
from dp_sweeps.privacy.statement import Trained
from dp_sweeps.spec import Count, Positive
from dp_sweeps.spec.run import PrivateSpec
from dp_sweeps.training.steps import BaseTrainer


class SharesSpec(PrivateSpec):
    learning_rate: Positive


class SharesLearner(Learner):
    name: ClassVar[str] = "token-shares"
    spec_type: ClassVar[type[PrivateSpec]] = SharesSpec

    vocab_size: Count

    @classmethod
    def of(cls, spec, manifest, find):
        return cls(vocab_size=manifest.vocab_size, learning_rate=spec.learning_rate, clip_norm=0.3)

    @property
    def trained(self):
        return Trained(
            model="token shares",
            task="table of token shares",
            params=self.vocab_size,
            trained_params=self.vocab_size,
            frozen=(),
            lora=None,
            optimizer=self.optimizer.title,
            sequences_per_step=1,
        )

    def trainer(self, manifest, mechanism, placement):
        return SharesTrainer(self, placement)

    def export(self, dataset, merge):
        return SharesExport(self)


class SharesTrainer(BaseTrainer):
    """An individual's loss is half the squared distance from the weights to their own shares."""

    def __init__(self, learner, placement):
        self.shares_V = torch.zeros(learner.vocab_size, device=placement.device)
        super().__init__(self.shares_V, learner.optimizer, placement)

    def initialise(self, seed):
        self.shares_V.zero_()

    def accumulate(self, members, rows, seed, clip_norm):
        gradients_BV = self.gradients(rows(members))
        norms_B1 = gradients_BV.norm(dim=1, keepdim=True)
        self.total.copy_((gradients_BV / (1.00001 * norms_B1).clamp(min=clip_norm)).sum(0))

    def evaluate(self, rows, members):
        return float(self.gradients(rows(members)).square().sum(1).mean() / 2)

    def rows_of(self, dataset, key):
        def rows(step, members):
            chosen = dataset.train.sequences_of(members, key.draws("sequences", step, members), 1)
            return dataset.train.gather(chosen.flatten())

        return rows

    def made_up_rows(self, count, hostile=False):
        return np.random.default_rng(0).integers(1 if hostile else len(self.shares_V), size=(count, 8))

    def evaluation(self, split, trained_on):
        return lambda: self.evaluate(split.gather, np.arange(min(64, len(split))))

    def gradients(self, ids_BS):
        ids_BS = torch.as_tensor(ids_BS, device=self.placement.device).long()
        return self.shares_V - torch.nn.functional.one_hot(ids_BS, len(self.shares_V)).float().mean(1)


class SharesExport(Export):
    def __init__(self, learner):
        self.state = {learner.optimizer.result_name: torch.zeros(learner.vocab_size)}

    def save(self, folder, check):
        save_file(self.state, folder / "model.safetensors")
        return "model.safetensors"

    def card(self, statement, last):
        return f"# {statement.run}\n\nToken shares at {statement.headline.figures}.\n"
