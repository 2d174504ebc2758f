#!/usr/bin/env python
"""The default classifier's test accuracy, beside no privacy and Opacus.

    scripts/bench-head.py banking77/train.csv banking77/test.csv --label-column category --opacus --time
    scripts/bench-head.py clinc150/train.csv clinc150/test.csv --records 20 --epsilons 4
    scripts/bench-head.py goemotions/train.csv.gz goemotions/test.csv.gz --label-column labels --multi-label

Each of our figures is the mean of whole runs of `auto`, which share one encoding of the text. With several
--model values, each is also run alone. With --multi-label, the first figure is micro-F1.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DELTA = 1e-5


@torch.no_grad()
def plain_pass(model: str, texts: list[str]) -> torch.Tensor:
    tokenizer, encoder = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    features = torch.empty(len(texts), encoder.config.hidden_size)
    order = np.argsort([len(text) for text in texts])
    for part in np.split(order, range(64, len(order), 64)):
        batch = tokenizer(
            [texts[n] for n in part], padding=True, truncation=True, max_length=128, return_tensors="pt"
        )
        mask = batch["attention_mask"][..., None]
        features[part] = (encoder(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    return features


@torch.no_grad()
def exported_logits(folder: str, features: torch.Tensor) -> np.ndarray:
    """The exported model's own last block and classifier, on features that are already pooled."""
    from dp_sweeps.models.pretrained import blocks_of

    model = AutoModelForSequenceClassification.from_pretrained(folder)
    del blocks_of(model)[1][:-1]
    model.base_model.embeddings.register_forward_hook(lambda *_: features[:, None])
    return model(torch.full((len(features), 1), 9)).logits.numpy()


class Bench:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given = given
        self.test = pd.read_csv(given.test).rename(columns={given.label_column: "label"})
        train = pd.read_csv(given.train).rename(columns={given.label_column: "label"})
        self.train = train.sample(frac=1, random_state=0, ignore_index=True)
        self.train["person"] = [f"person-{number // given.records}" for number in self.train.index]
        self.labels = sorted({label for cell in train["label"] for label in cell.split("|")})
        self.test_features = cache(lambda model: plain_pass(model, list(self.test["text"])))
        self.rows: dict[tuple[str, int], np.ndarray] = {}  # by encoder and number of records

    def wanted(self, table: pd.DataFrame) -> np.ndarray:
        marks = table["label"].str.get_dummies().reindex(columns=self.labels, fill_value=0).to_numpy()
        return marks if self.given.multi_label else marks.argmax(1)

    def figures(self, logits: np.ndarray) -> np.ndarray:
        from sklearn.metrics import f1_score

        predicted = logits > 0 if self.given.multi_label else logits.argmax(1)
        wanted = self.wanted(self.test)
        return 100 * np.array([f1_score(wanted, predicted, average=each) for each in ("micro", "macro")])

    def auto(self, table: pd.DataFrame, models: list[str], epsilon: float, folder: str, **more) -> dict:
        """A run with a workspace and a state folder of its own."""
        from dp_sweeps import api
        from dp_sweeps.learners.head_trainer import Features

        def once(features, split, indices, real=Features.rows):
            key = features._shape.name, len(split)
            if key not in self.rows:
                self.rows[key] = real(features, split, np.arange(len(split)))
            return self.rows[key][indices]

        table.to_csv(file := Path(folder, "train.csv"), index=False)
        asked = {"user_column": "person", "label_column": "label", "labels": self.labels, "delta": DELTA}
        asked |= {"multi_label": self.given.multi_label, "models": models, "workspace": folder}
        with patch.dict(os.environ, XDG_STATE_HOME=folder), patch.object(Features, "rows", once):
            return api.auto(file, **asked, **more, epsilon=epsilon, yes=True)

    def ours(self, title: str, table: pd.DataFrame, models: list[str]) -> None:
        for epsilon in self.given.epsilons:
            figures, chosen = [], []
            for _ in range(self.given.runs):
                with tempfile.TemporaryDirectory() as folder:
                    result = self.auto(table, models, epsilon, folder)
                    chosen.append(result["starting_weights"])
                    logits = exported_logits(result["model"], self.test_features(chosen[-1]))
                figures.append(self.figures(logits))
            show(f"{title}, ε = {epsilon:g}", np.mean(figures, 0))
            if len(models) > 1:
                print("  It chose", ", ".join(chosen))

    def with_compute(self, model: str, epsilon: float, flops: float) -> None:
        """One run, in which an adapter may go on from the head."""
        with tempfile.TemporaryDirectory() as folder:
            result = self.auto(self.train, [model], epsilon, folder, flops=flops, seq_len=32)
            classify = pipeline("text-classification", result["model"], top_k=None, function_to_apply="none")
            answers = classify(list(self.test["text"]), truncation=True, batch_size=8)
        logits = pd.DataFrame({each["label"]: each["score"] for each in answer} for answer in answers)
        title = f"With {flops:g} FLOPs, ε = {result['headline']['epsilon']:g} in all"
        show(title, self.figures(logits[self.labels].to_numpy()))

    def on_the_same_features(self, model: str) -> None:
        """Opacus trains a linear layer, and gets the best of three learning rates on the test set."""
        from sklearn.linear_model import LogisticRegression

        test = self.test_features(model)
        test = torch.nn.functional.layer_norm(test, test.shape[1:]) / math.sqrt(test.shape[1])
        features, wanted = self.rows[model, len(self.train)][:, : test.shape[1]], self.wanted(self.train)
        if self.given.multi_label:  # with the head's own weight on a label that is present
            exact = LogisticRegression(C=3, max_iter=300, class_weight={0: 1, 1: 3})
            logits = np.column_stack([exact.fit(features, each).decision_function(test) for each in wanted.T])
        else:
            logits = LogisticRegression(C=30, max_iter=300).fit(features, wanted).decision_function(test)
        show("No privacy", self.figures(logits))
        data = torch.utils.data.TensorDataset(torch.tensor(features), torch.tensor(wanted))
        for epsilon in self.given.epsilons if self.given.opacus else ():
            figures = []
            for rate in (0.03, 0.1, 0.3):
                head = torch.nn.Linear(features.shape[1], len(self.labels))
                with_opacus(
                    head, head, data, epsilon, torch.optim.Adam(head.parameters(), rate), 1024, 10, 1.0
                )
                figures.append(tuple(self.figures(head(test).detach().numpy())))
            show(f"Opacus on the features, ε = {epsilon:g}", max(figures))

    def as_the_tutorial(self, name: str, epsilon: float) -> None:
        """Opacus's text classifier: the last block, the pooler and the classifier, for three passes."""
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(self.labels))
        model.requires_grad_(False)
        for layer in (model.bert.encoder.layer[-1], model.bert.pooler, model.classifier):
            layer.requires_grad_(True)

        def ids_of(table: pd.DataFrame) -> torch.Tensor:
            settings = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
            return tokenizer(list(table["text"]), **settings)["input_ids"]

        def logits_of(ids: torch.Tensor) -> torch.Tensor:
            ids = ids[:, : int((ids > 0).sum(1).max())]
            return model(ids, attention_mask=ids > 0).logits

        data = torch.utils.data.TensorDataset(ids_of(self.train), torch.tensor(self.wanted(self.train)))
        started = time.perf_counter()
        optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
        with_opacus(model.train(), logits_of, data, epsilon, optimizer, 32, 3, 0.1)
        title = f"Opacus as in its tutorial ({time.perf_counter() - started:.0f} s), ε = {epsilon:g}"
        model.eval()
        with torch.no_grad():
            show(title, self.figures(torch.cat([*map(logits_of, ids_of(self.test).split(32))]).numpy()))

    def coverage(self, model: str, epsilon: float) -> None:
        """Each repeat trains on a new half of the training set, and takes the other half as fresh data."""
        from dp_sweeps.data.dataset import Dataset
        from dp_sweeps.privacy.randomness import Key
        from dp_sweeps.privacy.score import held_out_people, private_score
        from dp_sweeps.private_run.record import PrivateRun
        from dp_sweeps.spec.run import Execution
        from dp_sweeps.store.workspace import Workspace
        from dp_sweeps.training.placement import Placement
        from dp_sweeps.training.steps import TrainingJob

        half = len(self.train) // 2
        with tempfile.TemporaryDirectory() as folder:
            name = self.auto(self.train[:half], [model], epsilon, folder)["run"]
            run = PrivateRun.read(Workspace(Path(folder)), name)
            manifest = Dataset.open(f"{folder}/auto/train/sensitive").manifest
        trainer = run.learner.trainer(manifest, run.mechanism, Placement.of(Execution()))
        inside = 0
        for seed in range(self.given.repeats):
            rows = np.random.default_rng(seed).permutation(self.rows[model, len(self.train)])[:, None]
            key = Key(os.urandom(32))
            people = held_out_people(half, run.held_out, key)
            job = TrainingJob(
                run.learner, run.mechanism, key, lambda _, who, rows=rows: rows[who], held_out=people
            )
            trainer.reset(0)
            for step in range(1, run.mechanism.steps + 1):
                trainer.step(job, step)
            with trainer.optimizer.averaged():
                measure = trainer.measure(rows.__getitem__)
                score = private_score(measure, people, run.mechanism, Key(os.urandom(32)))
                inside += score.low <= measure.measured(np.arange(half, len(rows)))[0].mean() <= score.high
        print(f"The interval held the accuracy on fresh data in {inside} of {self.given.repeats} repeats.")

    def timings(self, model: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.train.to_csv(file := f"{folder}/train.csv", index=False)
            Path(folder, "labels.txt").write_text("\n".join(self.labels))
            auto = f"-m dp_sweeps auto {file} --user-column person --label-column label --epsilon 4 --yes"
            auto += (
                f" --labels {folder}/labels.txt --workspace {folder}"
                + " --multi-label" * self.given.multi_label
            )
            for name, arguments in {"A plain pass": f"{__file__} {file} -", "auto": auto}.items():
                started = time.perf_counter()
                command = [sys.executable, *arguments.split(), "--model", model]
                environment = os.environ | {"XDG_STATE_HOME": folder}
                subprocess.run(command, env=environment, check=True, capture_output=True)
                print(f"{name}: {time.perf_counter() - started:.1f} s")


def with_opacus(model, logits_of, data, epsilon, optimizer, batch_size, epochs, clip_norm) -> None:
    from opacus import PrivacyEngine

    _, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=model, optimizer=optimizer, data_loader=torch.utils.data.DataLoader(data, batch_size),
        target_epsilon=epsilon, target_delta=DELTA, epochs=epochs, max_grad_norm=clip_norm,
    )  # fmt: skip
    for _ in range(epochs):
        for inputs, wanted in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits_of(inputs), wanted).backward()
            optimizer.step()


def show(title: str, figures) -> None:
    print("{}: {:.2f}, macro-F1 {:.2f}".format(title, *figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test", help="With -, it only encodes the training text.")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--multi-label", action="store_true")
    parser.add_argument("--model", action="append")
    parser.add_argument("--epsilons", type=float, nargs="*", default=[1, 4, 8])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--records", type=int, default=1, help="Deal so many rows to each person.")
    parser.add_argument("--repeats", type=int, help="Test the score's interval so often, at ε = 4.")
    parser.add_argument("--flops", type=float, help="Also give `auto` this compute, for an adapter.")
    parser.add_argument("--opacus", action="store_true", help="Also train Opacus on the same features.")
    parser.add_argument("--tutorial", type=float, metavar="EPSILON", help="Also follow Opacus's tutorial.")
    parser.add_argument("--time", action="store_true", help="Time the command beside a plain pass.")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    models = given.model or [ENCODER]
    if given.test == "-":
        plain_pass(models[0], list(pd.read_csv(given.train)["text"]))
        return
    bench = Bench(given)
    if given.time:
        bench.timings(models[0])
    for model in models:
        bench.ours(model, bench.train, [model])
    if len(models) > 1:
        bench.ours("Choosing among them", bench.train, models)
    if given.records > 1:
        bench.ours("One row from each person", bench.train[:: given.records], models)
    for epsilon in given.epsilons if given.flops else ():
        bench.with_compute(models[0], epsilon, given.flops)
    if given.epsilons:
        bench.on_the_same_features(models[0])
    if given.repeats:
        bench.coverage(models[0], 4)
    if given.tutorial:
        bench.as_the_tutorial(models[0], given.tutorial)


if __name__ == "__main__":
    main()
