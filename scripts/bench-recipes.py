#!/usr/bin/env python
"""Real private runs of `starter`'s plans, beside those of `starter-v1`, which knows only the paper's recipe.

    scripts/bench-recipes.py corpus/ --keep work
    scripts/bench-recipes.py corpus/ --keep work --plans a b d --sweep default 1

With --sweep, each plan comes from a sweep designed for its budget, at that multiple of the run's cost.

The corpus is `starter`'s, as Parquet files with the columns `text` and `source`. Its first 8M tokens give the
tokenizer. Later passages are held out, or cut into individuals of 100 words. A private run cannot be seeded,
so --seeds counts repetitions. With the same --keep folder, finished runs are reused.
"""

import argparse
import json
import os
from itertools import islice, product
from pathlib import Path
from statistics import fmean

import pandas as pd

from dp_sweeps import api
from dp_sweeps.api.results import PlanResult

# The law, ε, individuals and FLOPs.
PLANS = {
    "a": ("starter", 4, 100_000, 1e12),
    "a-v1": ("starter-v1", 4, 100_000, 1e12),
    "a-v1-fourfold": ("starter-v1", 4, 100_000, 4e12),
    "b": ("starter", 1, 100_000, 5e11),
    "b-v1": ("starter-v1", 1, 100_000, 5e11),
    "c": ("starter", 4, 20_000, 1e12),
    "c-v1": ("starter-v1", 4, 20_000, 1e12),
    "d": ("starter", 8, 100_000, 2.5e11),
    "e": ("starter", 1, 20_000, 5e11),
    "f": ("starter", 8, 100_000, 3e12),
}
SWEPT_ROWS, HELD_OUT_ROWS, WORDS = 10_000, 400, 100


def prepare(corpus: Path, folder: Path) -> None:
    if not (public := folder / "public").exists():
        api.prepare(
            corpus, public, public=True, seq_len=16, vocab_size=1024, max_tokens="8M", user_column="source"
        )
    texts = pd.read_parquet(corpus)["text"][SWEPT_ROWS:]
    records = {"held-out": list(texts[:HELD_OUT_ROWS])}
    for count in {individuals for _, _, individuals, _ in PLANS.values()}:
        passages = (text.split() for text in texts[HELD_OUT_ROWS:])
        pieces = (words[at - WORDS : at] for words in passages for at in range(WORDS, len(words) + 1, WORDS))
        records[str(count)] = [" ".join(piece) for piece in islice(pieces, count)]
    for name, own in records.items():
        if not (folder / name).exists():
            pd.DataFrame({"text": own}).to_parquet(file := folder / f"{name}.parquet")
            api.prepare(file, folder / name, public=False, one_record_each=True, seq_len=16, tokenizer=public)


def loss_of(plan: PlanResult, folder: Path, name: str) -> float:
    if not (stored := folder / f"{name}.json").exists():
        settings = {"log_every": plan["steps"], "execution.microbatch": 128}
        # The smaller dataset is part of the larger, so each has its own workspace and state folder.
        data, workspace = folder / str(plan["individuals"]), folder / f"workspace-{plan['individuals']}"
        os.environ["XDG_STATE_HOME"] = str(workspace / "state")
        trained = api.train(plan, data, settings, again=True, workspace=workspace)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        options = {"allow_sensitive": True, "max_examples": 20_000, "workspace": folder / "workspace"}
        scored = api.evaluate(trained, folder / "held-out", **options)
        stored.write_text(json.dumps({"loss": scored["loss"], "epsilon": trained["epsilon"]}))
    return float(json.loads(stored.read_text())["loss"])


def swept_law(folder: Path, name: str, cost: str, budget: dict[str, float]) -> Path:
    if not (law := folder / f"{name}.law.json").exists():
        settings = {"name": name, "data": folder / "public", "variant": "decoder"}
        settings |= {"cost": None if cost == "default" else cost, "execution.max_concurrent_runs": 1}
        swept = api.sweep(None, settings, **budget, workspace=folder / "workspace")
        print(f"{name}: {swept['runs']} runs, {swept['flops'] / budget['flops']:.2f} times the run's FLOPs")
        api.fit(swept, law, workspace=folder / "workspace")
    return law


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--keep", type=Path, required=True, help="a folder for the data and the models")
    parser.add_argument("--plans", nargs="*", choices=PLANS, default=list(PLANS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sweep", nargs="+", default=[None], metavar="COST")
    given = parser.parse_args()
    given.keep.mkdir(parents=True, exist_ok=True)
    os.environ["XDG_STATE_HOME"] = str(given.keep / "state")  # The corpus only stands for sensitive text.
    prepare(given.corpus, given.keep)
    for cost, name in product(given.sweep, given.plans):
        law, epsilon, individuals, flops = PLANS[name]
        budget = {"epsilon": epsilon, "delta": 1e-6, "individuals": individuals, "flops": flops}
        if cost:
            name = f"{name}-swept-{cost}"
            law = str(swept_law(given.keep, name, cost, budget))
        plan = api.plan(law, **budget)
        losses = [loss_of(plan, given.keep, f"{name}-{seed}") for seed in range(given.seeds)]
        real, error = ", ".join(f"{loss:.3f}" for loss in losses), plan["loss"] / fmean(losses) - 1
        setting = "{model}, batch {batch_size}, {steps} steps, {bands} band(s)".format(**plan)
        print(f"{law}, ε = {epsilon}, N = {individuals:,}, {flops:g} FLOPs: {setting}")
        print(f"  predicted {plan['loss']:.3f}; real {real}; error {error:+.1%}")
        print(f"  extrapolates in: {', '.join(plan['extrapolated']) or 'nothing'}", flush=True)


if __name__ == "__main__":
    main()
