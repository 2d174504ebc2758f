#!/usr/bin/env python
"""The regret of `plan --model` against laws: by default, the two shipped ones and one of the tests' curves.

    scripts/bench-rules.py [LAW ...]

For each measured model and each budget, the law scores the batch size, steps and bands of the rules, and its
own best ones for that model. Regret is the ratio of the two losses, less 1. Both are at the law's best
learning rate, so the rules' own rate is compared apart. A law that knows one optimizer and one band holds the
rules to those. Where the rules choose steps or noise that the law did not measure, the budget is outside.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from dp_sweeps import api
from dp_sweeps.law.law import Law
from dp_sweeps.planning import rules
from dp_sweeps.planning.candidates import candidate_models
from dp_sweeps.planning.request import Request
from dp_sweeps.planning.search import PlanBudget, SettingRanker
from dp_sweeps.privacy.mechanism import Mechanism
from dp_sweeps.spec.shape import shape_named

CURVES = Path(__file__).parents[1] / "tests" / "data" / "decoder-cpu.csv"
DELTA = 1e-6
EPSILONS, INDIVIDUALS, EXAMPLES = (1, 4, 8), (10**4, 10**5, 10**6), (3e4, 2e5, 1.5e6)


def compare(law: Law) -> tuple[list[float], list[float], int]:
    """Each budget's regret, its ratio of the rules' rate to the law's, and how many budgets were outside."""
    regrets, rates, outside = [], [], 0
    bands = 1 if law.recipes[law.optimizer] == (1, 1) else None
    for model in (model for model in candidate_models(law) if model.name in law.models):
        shape = model.shape or shape_named(model.name.removeprefix("decoder-"), "decoder", 1024, law.seq_len)
        ranker = SettingRanker(law, [model], settings=600)
        for epsilon, individuals, examples in product(EPSILONS, INDIVIDUALS, EXAMPLES):
            budget = PlanBudget(epsilon, DELTA, individuals, examples * model.example_flops)
            asked = {"epsilon": epsilon, "delta": DELTA, "individuals": individuals, "flops": budget.compute}
            request = Request.model_validate(asked | {"bands": bands, "optimizer": law.optimizer})
            setting, _ = rules.setting_by_rule(
                replace(model, shape=shape), budget, model.example_flops, request
            )
            batch_size, steps, choice = setting.batch_size, setting.steps, setting.choice
            multiplier = float(budget.estimated_multiplier(batch_size, steps, choice.sampling, choice.bands))
            point = model.size, steps, multiplier / batch_size
            known = choice.bands <= law.recipes[law.optimizer][1]
            scored = law.given(batch_size, choice.bands, law.optimizer, model.layers) if known else None
            if not scored or any(
                scored.extrapolated(*point)[axis] for axis in ("steps", "noise_batch_ratio")
            ):
                outside += 1
                continue
            loss = float(scored.loss(*point))
            regrets.append(loss / min(loss, ranker.least_loss(budget)) - 1)
            sizes = {"batch_size": batch_size, "steps": steps, "bands": choice.bands}
            mechanism = Mechanism.model_construct(**sizes, noise_multiplier=multiplier)
            best_rate = float(scored.learning_rate(*point))
            rates.append(rules.learning_rate(shape, law.optimizer, mechanism) / best_rate)
    return regrets, rates, outside


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("laws", nargs="*", default=["starter", "starter-v1", str(CURVES)])
    for name in parser.parse_args().laws:
        with tempfile.TemporaryDirectory() as folder:
            law = api.load_law(api.fit(name, f"{folder}/law.json") if name.endswith(".csv") else name)
        regrets, rates, outside = compare(law)
        low, middle, high = np.quantile(rates, [0.05, 0.5, 0.95])
        print(
            f"{Path(name).name}: {len(regrets)} budgets, and {outside} outside. Regret: median "
            f"{np.median(regrets):.2%}, 90th percentile {np.quantile(regrets, 0.9):.2%}, worst "
            f"{max(regrets):.2%}. Rate over the law's: {middle:.2f}, 90% within {low:.2f} to {high:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
