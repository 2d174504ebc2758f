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
from transformers.utils import logging as transformers_logging

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.learners import export
from dp_sweeps.learners.head import HeadLearner
from dp_sweeps.learners.head_trainer import CONSTANT, encoded, head_inputs
from dp_sweeps.learners.learner import Export, PublicPoint
from dp_sweeps.models.pretrained import reload
from dp_sweeps.privacy.statement import Statement
from dp_sweeps.privacy.verification import WEIGHTS_FILE
from dp_sweeps.spec.numbers import show_count

_MEAN_WEIGHT = 1e6  # The block adds the mean to the first token's own state, which this drowns.
_SHRINK = 2**-11


class HeadExport(Export):
    def __init__(self, learner: HeadLearner, dataset: Dataset) -> None:
        self._learner = learner
        self._dataset = dataset
        self._weights_CD = torch.zeros(len(learner.shape.labels), learner.shape.width + 1)
        self._centre_D = torch.zeros(learner.shape.width)
        self.state = {learner.optimizer.result_name: self._weights_CD.view(-1), "centre": self._centre_D}

    @torch.no_grad()
    def save(self, folder: Path, check: bool) -> str:
        shape = self._learner.shape
        transformers_logging.disable_progress_bar()
        export.save_whole(self._classifier(), folder)
        export.copy_tokenizer(self._dataset, folder)
        if check:
            batch = export.single_predictions(shape, self._dataset.manifest.special)
            features_BD = encoded(reload(shape).base_model, self._learner.pooling, batch.ids_BS)
            trained_BC = head_inputs(features_BD, self._centre_D) @ self._weights_CD.T
            export.check_same(
                export.logits_as_card_says(shape, folder, False, batch.ids_BS, batch.attend_BS), trained_BC
            )
        return WEIGHTS_FILE

    def _classifier(self) -> Any:
        model = reload(self._learner.shape)
        width = self._learner.shape.width
        identity = torch.eye(width)

        blocks = model.base_model.encoder.layer
        block = copy.deepcopy(blocks[-1])
        for parameter in block.parameters():
            parameter.zero_()  # With no queries or keys, attention weighs all tokens alike.
        block.attention.self.value.weight.copy_(identity)
        if self._learner.pooling == "mean":
            block.attention.output.dense.weight.copy_(_MEAN_WEIGHT * identity)
        block.attention.output.LayerNorm.weight.fill_(1)
        block.attention.output.LayerNorm.bias.copy_(-math.sqrt(width) * self._centre_D)
        block.output.LayerNorm.weight.fill_(1)
        blocks.append(block)
        model.config.num_hidden_layers += 1

        # `reload` shares its tensors with the next caller, so these are replaced and not overwritten.
        if hasattr(model.classifier, "out_proj"):
            dense, last = model.classifier.dense, model.classifier.out_proj
        else:
            dense, last = model.base_model.pooler.dense, model.classifier
        dense.weight.data = _SHRINK * identity
        dense.bias.data = torch.zeros(width)
        last.weight.data = self._weights_CD[:, :-1] * math.sqrt((1 - CONSTANT**2) / width) / _SHRINK
        last.bias.data = self._weights_CD[:, -1] * CONSTANT
        return model

    def card(self, statement: Statement, last: PublicPoint) -> str:
        shape = self._learner.shape
        facts = {
            "Model": f"A linear head on a frozen encoder of {show_count(shape.params)} parameters. The "
            "model's last block only pools the encoder's output, and needs float32 or bfloat16.",
            "Training": f"{last.updates:,} steps of DP-{self._learner.optimizer.title}",
        }
        return export.model_card(shape, statement, last, self._dataset.manifest, facts)
