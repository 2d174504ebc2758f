#!/usr/bin/env python
"""The default classifier's test accuracy, beside Opacus and no privacy on the same cached features.

    scripts/bench-head.py banking77/train.csv banking77/test.csv --label-column category --opacus --time
    scripts/bench-head.py clinc150/train.csv clinc150/test.csv --records 20 --epsilons 4

Each of our figures is the mean of whole runs of `auto`, which share one encoding of the text. Opacus trains a
linear layer with Adam on Poisson batches, and gets the best of three learning rates on the test set. --time
also runs the command line once, beside a plain, length-sorted pass of the encoder, each in a new process.
--records deals the rows out to people, and compares that with one row from each of them.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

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


def scores(predicted: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    from sklearn.metrics import f1_score

    return 100 * np.array([np.mean(predicted == wanted), f1_score(wanted, predicted, average="macro")])


@torch.no_grad()
def predictions(folder: str, features: torch.Tensor) -> np.ndarray:
    """The exported model's own last block and classifier, on features that are already pooled."""
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    pooled = model.bert.encoder.layer[-1](features[:, None])
    return model.classifier(model.bert.pooler(pooled.view(len(features), 1, -1))).argmax(1).numpy()


def with_opacus(
    features: torch.Tensor, classes: torch.Tensor, epsilon: float, rate: float
) -> torch.nn.Module:
    from opacus import PrivacyEngine

    head = torch.nn.Linear(features.shape[1], int(classes.max()) + 1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, classes), batch_size=1024)
    wrapped, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=head, optimizer=torch.optim.Adam(head.parameters(), rate), data_loader=loader,
        target_epsilon=epsilon, target_delta=DELTA, epochs=10, max_grad_norm=1.0,
    )  # fmt: skip
    for _ in range(10):
        for inputs, wanted in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(wrapped(inputs), wanted).backward()
            optimizer.step()
    return head.eval()


def ours(table: pd.DataFrame, labels: list[str], model: str, epsilon: float, encoded: dict) -> tuple:
    """A run in a workspace and a state folder of its own. It returns that folder, and the result."""
    from dp_sweeps import api
    from dp_sweeps.learners.head_trainer import HeadTrainer

    def once(trainer, split, indices, real=HeadTrainer._encoded_rows):
        if not encoded:
            encoded["rows"] = real(trainer, split, np.arange(len(split)))
        return encoded["rows"][indices]

    folder = tempfile.TemporaryDirectory()
    table.to_csv(file := Path(folder.name, "train.csv"), index=False)
    with patch.dict(os.environ, XDG_STATE_HOME=folder.name), patch.object(HeadTrainer, "_encoded_rows", once):
        columns = {"user_column": "person", "label_column": "label", "labels": labels}
        result = api.auto(
            file, **columns, models=model, epsilon=epsilon, delta=DELTA, yes=True, workspace=folder.name
        )
    return folder, result


def timings(table: pd.DataFrame, labels: list[str], model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(file := f"{folder}/train.csv", index=False)
        Path(folder, "labels.txt").write_text("\n".join(labels))
        auto = (
            f"-m dp_sweeps auto {file} --user-column person --label-column label --labels {folder}/labels.txt"
        )
        auto += f" --model {model} --epsilon 4 --yes --workspace {folder}"
        for name, arguments in {"A plain pass": f"{__file__} {file} - --model {model}", "auto": auto}.items():
            started = time.perf_counter()
            environment = os.environ | {"XDG_STATE_HOME": folder}
            subprocess.run(
                [sys.executable, *arguments.split()], env=environment, check=True, capture_output=True
            )
            print(f"{name}: {time.perf_counter() - started:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test", help="With -, it only encodes the training text.")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--model", default=ENCODER)
    parser.add_argument("--epsilons", type=float, nargs="*", default=[1, 4, 8])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--records", type=int, default=1)
    parser.add_argument("--opacus", action="store_true", help="Also train with Opacus, which takes minutes.")
    parser.add_argument("--time", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    train = pd.read_csv(given.train).rename(columns={given.label_column: "label"})
    if given.test == "-":
        plain_pass(given.model, list(train["text"]))
        return
    labels = sorted(set(train["label"]))
    train = train.sample(frac=1, random_state=0, ignore_index=True)
    train["person"] = [f"person-{number // given.records}" for number in train.index]
    if given.time:
        timings(train, labels, given.model)
    if not given.epsilons:
        return

    test = pd.read_csv(given.test)
    features = plain_pass(given.model, list(test["text"]))
    wanted = test[given.label_column].map(labels.index).to_numpy()
    tables = {"dp-sweeps": train} | ({"one row each": train[:: given.records]} if given.records > 1 else {})
    encoded: dict = {name: {} for name in tables}
    for name, table in tables.items():
        for epsilon in given.epsilons:
            figures, inside = [], 0
            for _ in range(given.runs):
                folder, result = ours(table, labels, given.model, epsilon, encoded[name])
                with folder:
                    figures.append(scores(predictions(result["model"], features), wanted))
                inside += result["score"]["low"] <= figures[-1][0] / 100 <= result["score"]["high"]
            accuracy, f1 = np.mean(figures, 0)
            print(f"{name}, ε = {epsilon:g}: {accuracy:.2f}, macro-F1 {f1:.2f}; {inside} in their interval")
    if given.records == 1:
        compare(
            torch.from_numpy(encoded["dp-sweeps"]["rows"]),
            features,
            wanted,
            given.epsilons if given.opacus else [],
        )


def compare(rows: torch.Tensor, test: torch.Tensor, wanted: np.ndarray, epsilons: list[float]) -> None:
    from sklearn.linear_model import LogisticRegression

    features, classes = rows[:, :-1], rows[:, -1].long()
    test = torch.nn.functional.layer_norm(test, test.shape[1:]) / math.sqrt(test.shape[1])
    exact = LogisticRegression(C=30, max_iter=300).fit(features, classes)
    print("No privacy: {:.2f}, macro-F1 {:.2f}".format(*scores(exact.predict(test), wanted)))
    for epsilon in epsilons:
        heads = (with_opacus(features, classes, epsilon, rate) for rate in (0.03, 0.1, 0.3))
        best = max(tuple(scores(head(test).argmax(1).numpy(), wanted)) for head in heads)
        print("Opacus, ε = {:g}: {:.2f}, macro-F1 {:.2f}".format(epsilon, *best))


if __name__ == "__main__":
    main()
