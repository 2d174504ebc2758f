"""`replay`, or `sweep --replay`: an adaptive sweep on recorded curves."""

from collections.abc import Callable
from typing import ClassVar, cast

from dp_sweeps.commands.command import InWorkspace, Row, Warned, narrate, say, show_table
from dp_sweeps.commands.fit import CurvesPath, load_curves, show_share
from dp_sweeps.options import Seeds, callback, option
from dp_sweeps.spec import Count, Real, Settings
from dp_sweeps.spec.sweep import Adaptive


class ReplayResult(Warned):
    compute_fraction: float
    runs: float
    mean_error: float
    worst_error: float
    inside_interval: float
    regret: float | None
    worst_regret: float | None
    expected_error: float | None
    random: Row
    seeds: int
    seeds_won: int
    grid: Row
    by_seed: list[Row]


class AimOptions(Settings):
    heading: ClassVar[str] = "The private run's budget, which fills in what a spec leaves out"

    epsilon: Real | None = option("The private run's ε.", None)
    delta: Real | None = option("The private run's δ. Default: 1e-8.", None)
    individuals: Count | None = option("The private run's number of individuals.", None)
    flops: Real | None = option("The private run's compute, in FLOPs.", None)


class AdaptiveOptions(Settings):
    heading: ClassVar[str] = "Adaptive sweep"

    budget: Real | None = option("FLOPs to spend, on the runs that teach the most.", None)
    compute_fraction: Real | None = option("The budget as a share of the grid's FLOPs.", None)
    target_error: Real | None = option("End at this expected error, such as 0.01.", None)


class ReplayCommand(AimOptions, AdaptiveOptions, InWorkspace):
    """Run an adaptive sweep on recorded curves, and score its law beside that of a random design."""

    positional = ("curves",)

    curves: CurvesPath = option("Any source that `fit` takes.")
    seeds: Seeds = option("How many times to replay.", 10)
    progress: Callable[[Row], None] = callback("Called with each seed's row of `by_seed`.")

    def run(self) -> ReplayResult:
        from dp_sweeps.sweep.replay import replay

        settings = Adaptive.checked(self.given(Adaptive), "replay")
        return cast(
            ReplayResult, replay(load_curves(self.curves, self.home), settings, self.seeds, self.progress)
        )

    def run_in_terminal(self) -> ReplayResult:
        return self.changed(progress=_show_seed).run()

    @staticmethod
    def show(result: ReplayResult) -> None:
        grid = result["grid"]
        seeds = result["seeds"]
        designs: list[Row] = [dict(result), result["random"]]
        say(f"Replay on a grid of {grid['runs']:,} runs and {grid['flops']:.3g} FLOPs", style="bold")
        shares = {
            "compute_fraction": "share of the FLOPs",
            "mean_error": "mean error",
            "worst_error": "worst error",
            "inside_interval": "inside the 90% interval",
            "regret": "mean regret of plans",
            "worst_regret": "worst regret",
        }
        show_table(
            [f"mean of {seeds} seeds" if seeds > 1 else "", "adaptive", "random"],
            [
                ["runs begun", *(f"{design['runs']:,.0f}" for design in designs)],
                *([name, *(show_share(design[key]) for design in designs)] for key, name in shares.items()),
            ],
        )
        say(f"The adaptive design had the lower error with {result['seeds_won']} of {seeds} seed(s).")
        say(f"A law fitted to the whole grid has a mean error of {show_share(grid['mean_error'])}.")


def _show_seed(scores: Row) -> None:
    at_random = show_share(scores["random"]["mean_error"])
    narrate(f"  seed {scores['seed']}: mean error {show_share(scores['mean_error'])}, at random {at_random}")
