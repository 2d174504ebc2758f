#!/usr/bin/env python
"""How good files of synthetic labelled text are, beside the real training text.

    dp-sweeps auto banking77/train.csv --one-record-each --label-column category --labels topics.txt \\
        --epsilon 8 --hours 1 --synthetic 10000 --out shared.csv
    dp-sweeps generate MODEL --count 10000 --top-p 0.95 --out unchosen.csv
    scripts/bench-synthetic.py banking77/test.csv banking77/train.csv shared.csv unchosen.csv

A classifier is trained on each file and scored on the first, which is real and held out. One reads TF-IDF of
words and pairs of words, and one the mean of a frozen encoder's states. Neither shares features with the
judge that chose the records. AUC is that of a discriminator on those states, between the file and the
held-out text, in five folds: 0.5 means that it cannot tell them apart.
"""

import argparse

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel, AutoTokenizer

from dp_sweeps.spec.run import Execution
from dp_sweeps.training.placement import Placement


@torch.inference_mode()
def states(texts: pd.Series, encoder: str) -> np.ndarray:
    tokenizer = AutoTokenizer.from_pretrained(encoder)
    is_quicker = Placement.of(Execution(device="cpu")).bf16_if_large
    model = AutoModel.from_pretrained(encoder, dtype=torch.bfloat16 if is_quicker else torch.float32).eval()
    means = np.zeros((len(texts), model.config.hidden_size), np.float32)
    for part in np.array_split(np.argsort(texts.str.len().to_numpy()), len(texts) // 64 + 1):
        given = tokenizer(list(texts.iloc[part]), padding=True, truncation=True, return_tensors="pt")
        weights = given.attention_mask[..., None] / given.attention_mask.sum(1)[:, None, None]
        means[part] = (model(**given).last_hidden_state.float() * weights).sum(1)
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", help="a CSV with the column `text`, as all the files are")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--label-column", default="category", help="`generate` calls it `label`")
    parser.add_argument("--encoder", default="distilbert/distilbert-base-uncased")
    given = parser.parse_args()

    def read(file: str) -> pd.DataFrame:
        return pd.read_csv(file, dtype=str, keep_default_na=False).rename(
            columns={given.label_column: "label"}
        )

    test = read(given.test)
    test_states = states(test.text, given.encoder)
    print("file, records, TF-IDF accuracy, encoder accuracy, AUC, words (10%, 50%, 90%), duplicates")
    for file in [*given.files, given.test]:
        table = read(file)
        figures = "held out"
        if file != given.test:
            words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
            by_words = make_pipeline(words, LogisticRegression(C=20, max_iter=300)).fit(
                table.text, table.label
            )
            own = states(table.text, given.encoder)
            linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.02, max_iter=300))
            by_states = linear.fit(own, table.label).score(test_states, test.label)
            drawn = np.random.default_rng(0).permutation(own)[: len(test)]
            is_own = np.repeat([1, 0], [len(drawn), len(test)])
            order = np.random.default_rng(0).permutation(len(is_own))
            auc = cross_val_score(
                linear, np.vstack([drawn, test_states])[order], is_own[order], scoring="roc_auc"
            )
            figures = f"{by_words.score(test.text, test.label):.1%}, {by_states:.1%}, {auc.mean():.2f}"
        lengths = table.text.str.split().str.len().quantile([0.1, 0.5, 0.9]).astype(int).tolist()
        duplicates = table.text.str.casefold().str.strip().duplicated().mean()
        print(f"{file}, {len(table):,}, {figures}, {lengths}, {duplicates:.1%}", flush=True)


if __name__ == "__main__":
    main()
