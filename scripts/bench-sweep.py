#!/usr/bin/env python
"""What a real sweep adds to `bench`: its rate on real shards, and the time between one-worker runs."""

import argparse
import os
import tempfile
from pathlib import Path

import pandas as pd
import torch

from dp_sweeps import api, cluster
from dp_sweeps.data.dataset import read_manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared public dataset")
    parser.add_argument("--model", default="BertTiny")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    given = parser.parse_args()
    manifest = read_manifest(Path(given.data))
    spec = {"data": given.data, "noise_batch_ratios": 2**-10, "learning_rates": 2**-9}
    one_at_a_time = {"execution": {"cpus_per_worker": given.threads, "max_concurrent_runs": 1}}
    torch.set_num_threads(given.threads)

    with tempfile.TemporaryDirectory() as scratch, cluster.connected():
        text = {"seq_len": manifest.seq_len, "vocab_size": manifest.vocab_size}
        sizes = {"models": given.model, "batch_size": given.batch_size, "steps": 60, "log_every": 20}

        def bench() -> float:
            result = api.bench([given.model], engines=["one-pass"], batch_size=given.batch_size, **text)
            return result["results"][0]["examples_per_s"]

        first = bench()
        swept = api.sweep("paper-check", spec | sizes | one_at_a_time, workspace=scratch)
        warm, last = pd.read_parquet(swept["curves"]).examples_per_s[1:].median(), bench()
        print(f"Examples/s: {first:.1f} in bench, {warm:.1f} in a sweep, {last:.1f} in bench again")
        print(f"The sweep runs at {2 * warm / (first + last):.0%} of bench's rate")

        before = set(Path(scratch).glob("runs/*/run.json"))
        short = {
            "name": "short",
            "models": "1x8",
            "batch_size": 1,
            "steps": 1,
            "seeds": list(range(given.runs)),
        }
        api.sweep("paper-check", spec | short | one_at_a_time, workspace=scratch)
        ends = sorted(path.stat().st_mtime for path in set(Path(scratch).glob("runs/*/run.json")) - before)
        gaps = pd.Series(ends).diff().dropna()
        print(f"Between one-step runs: {gaps.mean():.2f} s on average, {gaps.max():.2f} s at most")


if __name__ == "__main__":
    main()
