"""A trained head as a stock Hugging Face classifier, which needs no custom code.

Such a classifier reads only its first token, through a dense layer and a tanh. So the export gains one more
block, whose attention takes the mean over the tokens and whose two layer norms standardise and centre it. The
dense layer then shrinks its input so much that the tanh is as good as linear.
"""

import copy
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import logging as transformers_logging

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.tokenizer import load_tokenizer
from dp_sweeps.learners import export
from dp_sweeps.learners.head import HeadLearner
from dp_sweeps.learners.head_trainer import CONSTANT, encoded, head_inputs
from dp_sweeps.learners.learner import Export, PublicPoint
from dp_sweeps.models.pretrained import POOLING_MARK, blocks_of, reload
from dp_sweeps.privacy.statement import Statement
from dp_sweeps.privacy.verification import WEIGHTS_FILE
from dp_sweeps.spec import show_count

_MEAN_WEIGHT = 1e6  # The block adds the mean to the first token's own state, which this drowns.
_SHRINK = 2**-11
_DROWNING = 2**15  # With such queries and keys, MPNet's bias for each position is lost in rounding.


class HeadExport(Export):
    def __init__(self, learner: HeadLearner, dataset: Dataset) -> None:
        self._learner = learner
        self._dataset = dataset
        self._weights_CD = torch.zeros(len(learner.shape.labels), learner.width + 1)
        self._centre_D = torch.zeros(learner.width)
        self._pooling = learner.encoders[0].pooling
        self.state = {learner.optimizer.result_name: self._weights_CD.view(-1), "centre": self._centre_D}

    @torch.no_grad()
    def save(self, folder: Path, check: bool) -> str:
        shape = self._learner.shape
        transformers_logging.disable_progress_bar()
        export.save_whole(self._classifier(), folder)
        assert shape.pretrained
        load_tokenizer(shape.pretrained.address).save(folder)
        if check:
            batch = export.single_predictions(shape, self._dataset.manifest.special)
            features_BD = encoded(reload(shape).base_model, self._pooling, batch.ids_BS)
            trained_BC = head_inputs(features_BD, self._centre_D) @ self._weights_CD.T
            export.check_same(
                export.logits_as_card_says(shape, folder, False, batch.ids_BS, batch.attend_BS), trained_BC
            )
        return WEIGHTS_FILE

    def _classifier(self) -> Any:
        model = reload(self._learner.shape)
        width = self._learner.shape.width
        identity = torch.eye(width)

        # These families name their layers differently, but list them in the same order.
        blocks = blocks_of(model)[1]
        block = copy.deepcopy(blocks[-1])
        for parameter in block.parameters():
            parameter.zero_()  # With no queries or keys, attention weighs all tokens alike.
        query, key, value, output, *_ = _layers(block, nn.Linear)
        first_norm, second_norm = _layers(block, nn.LayerNorm)
        if model.config.model_type == "mpnet":
            query.bias.fill_(_DROWNING)
            key.bias.fill_(_DROWNING)
        value.weight.copy_(identity)
        if self._pooling == "mean":
            output.weight.copy_(_MEAN_WEIGHT * identity)
        first_norm.weight.fill_(1)
        first_norm.bias.copy_(-math.sqrt(width) * self._centre_D[:width])
        second_norm.weight.fill_(1)
        blocks.append(block)
        model.config.update({"num_hidden_layers": len(blocks), POOLING_MARK: True})

        # `reload` shares its tensors with the next caller, so these are replaced and not overwritten.
        *_, dense, last = _layers(model, nn.Linear)
        lift = math.sqrt(width) if model.config.model_type == "distilbert" else 0.0  # It has a ReLU.
        weights_CD = self._weights_CD[:, :width] * math.sqrt((1 - CONSTANT**2) / width)
        dense.weight.data = _SHRINK * identity
        dense.bias.data = torch.full((width,), _SHRINK * lift)
        last.weight.data = weights_CD / _SHRINK
        last.bias.data = self._weights_CD[:, -1] * CONSTANT - lift * weights_CD.sum(1)
        return model

    def card(self, statement: Statement, last: PublicPoint) -> str:
        shape = self._learner.shape
        facts = {
            "Model": f"A linear head on a frozen encoder of {show_count(shape.params)} parameters. The "
            "model's last block only pools the encoder's output, and needs float32 or bfloat16.",
            "Training": f"{last.updates:,} steps of DP-{self._learner.optimizer.title}",
        }
        return export.model_card(shape, statement, last, self._dataset.manifest, facts)


def _layers(module: nn.Module, kind: type[nn.Module]) -> list[Any]:
    return [layer for layer in module.modules() if isinstance(layer, kind)]
