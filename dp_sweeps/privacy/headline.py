"""The guarantee to quote for a model. Its weights may carry any earlier run on the data, so all count."""

from typing import Self

from dp_sweeps.privacy.summary import Summary
from dp_sweeps.spec.settings import Settings


class Headline(Settings):
    epsilon: float | None  # None is infinite
    delta: float
    basis: str

    @classmethod
    def of(cls, ledger: Summary) -> Self:
        """The least lifetime budget that holds, or else the ledger's only run, or else its odometer."""
        if ledger.sweeps:
            basis = "This data was used without privacy, by a sweep or an exact evaluation."
            return cls(epsilon=None, delta=ledger.total.delta, basis=basis)
        if holding := [(budget.epsilon, budget.delta) for budget in ledger.budgets if budget.holds]:
            epsilon, delta = min(holding)
            basis = "That is the data's lifetime budget, which holds however its runs are chosen."
            if any(budget.earlier_runs for budget in ledger.budgets):
                basis += " It was set after the first run, and must not have depended on earlier results."
            return cls(epsilon=epsilon, delta=delta, basis=basis)
        if odometer := ledger.odometer:
            basis = (
                f"That covers all {len(ledger.runs):,} runs in this ledger so far, even if one was chosen "
                "after seeing another."
            )
            return cls(epsilon=odometer.epsilon, delta=odometer.delta, basis=basis)
        basis = "It is the only run in this ledger so far."
        return cls(epsilon=ledger.total.epsilon, delta=ledger.total.delta, basis=basis)

    @property
    def figures(self) -> str:
        return f"ε = {'∞' if self.epsilon is None else format(self.epsilon, 'g')}, δ = {self.delta}"
