#!/usr/bin/env python
"""The sampler of `generate` beside Hugging Face's batched `generate`, in tokens for each CPU-second.

    scripts/bench-generate.py EleutherAI/pythia-14m --top-p 0.95

Both have the same weights, precision and batch, and take turns. No record ends early, so dp-sweeps gains
nothing here from dropping the rows that have ended.
"""

import argparse
from statistics import median
from time import process_time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from dp_sweeps.generation.decoding import Decoder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=24, help="in each record")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype).eval()
    prompts = [[100 + row] for row in range(given.batch_size)]
    decoder = Decoder(model, range(1, model.config.vocab_size), [0], 1.0, given.top_p)

    def ours() -> int:
        draws = [np.random.default_rng(row) for row in range(len(prompts))]
        made = decoder.continuations(prompts, [given.tokens] * len(prompts), draws)
        return sum(len(ids) + ended for ids, ended in made)

    def theirs() -> int:
        sampling = {
            "do_sample": True,
            "top_k": 0,
            "top_p": given.top_p,
            "eos_token_id": None,
            "pad_token_id": 0,
        }
        return model.generate(torch.tensor(prompts), max_new_tokens=given.tokens, **sampling)[:, 1:].numel()

    speeds: dict[str, list[float]] = {"dp-sweeps": [], "transformers": []}
    for _ in range(given.rounds):
        for name, sample in zip(speeds, (ours, theirs), strict=True):
            started = process_time()
            speeds[name].append(sample() / (process_time() - started))
    for name, each in speeds.items():
        print(f"{name:<14}{median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})")
    print(f"{median(speeds['dp-sweeps']) / median(speeds['transformers']):.2f} times as fast")


if __name__ == "__main__":
    main()
