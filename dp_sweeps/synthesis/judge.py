"""The private judge, which says how well each candidate suits each label, or how typical it is.

In arrays' names, N counts candidates, C labels, and D features.
"""

import math
import secrets
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.data.tokenizer import BYTES
from dp_sweeps.learners.head import BYTES_PER_TOKEN, HeadLearner, HeadSpec
from dp_sweeps.learners.head_trainer import Features, HeadTrainer, head_inputs
from dp_sweeps.ledger.joining import statement_of_weights
from dp_sweeps.privacy import limits
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.private_run.worker import preflight
from dp_sweeps.spec import InputError, flag
from dp_sweeps.spec.run import Execution
from dp_sweeps.synthesis.budget import JUDGE
from dp_sweeps.synthesis.releases import Arrays, People, Releases, as_shares, one_hot
from dp_sweeps.synthesis.table import Table
from dp_sweeps.training.steps import TrainingJob
from dp_sweeps.training.weights import resolve_weights

_TOKENS = 128  # of each text, for the encoder
_LEAST_VOTES = 10  # in a mean cluster, in units of the noise
_LEAST_CANDIDATES = 20  # in a mean cluster
_MOST_CLUSTERS = 500


class Judge:
    def __init__(self, table: Table, dataset: Dataset, execution: Execution) -> None:
        """It loads the encoder and rehearses on made-up rows, and reads no text."""
        self._table = table
        # The encoder is given text, and not the generator's tokens. It is loaded as a classifier.
        as_text = {
            "tokenizer": BYTES,
            "seq_len": BYTES_PER_TOKEN * _TOKENS,
            "labels": table.labels or ("a", "b"),
        }
        manifest = dataset.manifest.changed(**as_text)
        spec = HeadSpec(model=(table.judge,), epsilon=1, delta=1e-9)
        self._steps = spec.steps
        self._learner = HeadLearner.of(spec, manifest, lambda ref: resolve_weights(ref, None, []))
        start = self._learner.starting_weights
        if start and statement_of_weights(start.address, start.revision):
            raise InputError(f"{start.name} was trained privately. Give a public model as {flag('judge')}.")
        trainer = preflight(
            self._learner, self._mechanism(100, 1), replace(dataset, manifest=manifest), execution
        )
        self._trainer = cast(HeadTrainer, trainer)
        self.placement = trainer.placement
        self._features = Features(self._learner.encoders[0], manifest, self.placement.device)

    def log_chances(self, texts: list[str], releases: Releases) -> NDArray:
        """[N, C]: the logarithm of each label's chance, by a private head."""
        head = {name: torch.from_numpy(values) for name, values in releases.once(JUDGE, self._head).items()}
        logits_NC = head_inputs(self._features.of_texts(texts), head["centre"]) @ head["weights"].T
        return logits_NC.log_softmax(1).numpy()

    def weights(self, texts: list[str], releases: Releases) -> NDArray:
        """[N]: how much commoner each text's cluster is in the real text than among these texts."""
        features_ND = self._features.of_texts(texts).numpy()
        released = releases.once(JUDGE, lambda people, noise: self._histogram(features_ND, people, noise))
        clusters_N = pairwise_distances_argmin(features_ND, released["centres"])
        return released["shares"][clusters_N] * len(texts) / np.bincount(clusters_N)[clusters_N]

    def _mechanism(self, individuals: int, noise_multiplier: float) -> Mechanism:
        """Steps of everyone that together cost as much as one release at this multiplier."""
        return Mechanism(
            individuals=individuals,
            batch_size=individuals,
            steps=self._steps,
            sampling="deterministic",
            noise_multiplier=limits.round_up(noise_multiplier * math.sqrt(self._steps)),
        )

    def _head(self, people: People, noise_multiplier: float) -> Arrays:
        """The held-out people add nothing, so that the evidence can be measured on them."""
        features_RD = self._features.of_texts(people.texts).numpy()
        rows_PKD = np.zeros((*people.present_PK.shape, features_RD.shape[1] + 1), np.float32)
        rows_PKD[..., -1] = NO_LABEL
        rows_PKD[people.present_PK] = np.column_stack([features_RD, people.cells_R // self._table.groups])
        job = TrainingJob(
            self._learner,
            self._mechanism(len(rows_PKD), noise_multiplier),
            Key(secrets.token_bytes(32)),
            lambda _, members: rows_PKD[members],
            held_out=np.flatnonzero(people.held_out_P),
        )
        trainer = self._trainer
        trainer.reset(0)
        for step in range(1, self._steps + 1):
            trainer.step(job, step)
        with trainer.optimizer.averaged():
            weights_CD = trainer.state["values"].view(len(self._table.labels), -1).cpu().numpy().copy()
        return {"weights": weights_CD, "centre": trainer.state["centre"].cpu().numpy()}

    def _histogram(self, features_ND: NDArray, people: People, noise_multiplier: float) -> Arrays:
        """The clusters are the candidates' own. Each record of those who were trained on votes for one."""
        voters = int((~people.held_out_P).sum())
        most = min(voters / (_LEAST_VOTES * noise_multiplier), len(features_ND) / _LEAST_CANDIDATES)
        count = min(max(int(most), 1), _MOST_CLUSTERS)
        centres = KMeans(count, max_iter=20, random_state=0).fit(features_ND).cluster_centers_
        nearest_R = pairwise_distances_argmin(self._features.of_texts(people.texts).numpy(), centres)
        votes_RD = one_hot(nearest_R, count) * ~people.held_out_R[:, None]
        return {"centres": centres, "shares": as_shares(people.noisy_sum(votes_RD, noise_multiplier), voters)}
