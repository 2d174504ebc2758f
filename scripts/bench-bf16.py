#!/usr/bin/env python
"""In bf16, how long one clipped example's contribution is, with the margin for rounding and without it."""

import argparse

import torch

from dp_sweeps import Clipper
from dp_sweeps.clipping import per_example, summing
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.models.transformer import Transformer
from dp_sweeps.spec.shape import shape_named
from dp_sweeps.tasks.objectives import Masker


def without_margin(squares, clip_norm):
    return per_example.clipping_scale([(square, None) for square, _ in squares], clip_norm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared public dataset")
    parser.add_argument("--model", default="BertTiny")
    parser.add_argument("--examples", type=int, default=32)
    given = parser.parse_args()
    dataset, device = Dataset.open(given.data), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    manifest = dataset.manifest
    chosen = torch.arange(given.examples) * (len(dataset.train) // given.examples)
    tokens = torch.from_numpy(dataset.train.gather(chosen)).to(device)
    tokens[::4, 1:-1] = tokens[::4, 1:2]  # one token throughout: the most cancellation that text can cause
    masker = Masker(manifest.special, manifest.vocab_size, 0.15, device)

    default = per_example.cheaper_as_ghost
    for variant in ("bert", "rotary"):
        model = Transformer(shape_named(given.model, variant, manifest.vocab_size, manifest.seq_len), device)
        clipper = Clipper(model.initialise(0), 1e-3)
        for layers, ghost in (("default", default), ("all ghost", lambda *_: True)):
            for margin, scale in (
                ("without margin", without_margin),
                ("with margin", per_example.clipping_scale),
            ):
                per_example.cheaper_as_ghost, summing.clipping_scale, lengths = ghost, scale, []
                for example, seed in zip(tokens[:, None], chosen[:, None].to(device), strict=True):
                    model.zero_grad()
                    with torch.autocast(device.type, torch.bfloat16):
                        clipper.backward(model(masker(example, seed)))
                    lengths.append(torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm())
                low, middle, high = torch.stack(lengths).cpu().quantile(torch.tensor([0, 0.5, 1]).double())
                print(
                    f"{variant:7}{layers:10}{margin:15} least {low:.5f}  median {middle:.5f}  most {high:.5f}"
                )


if __name__ == "__main__":
    main()
