"""What a private run can train. A new learner is one file in this package, and one line in `LEARNERS`."""

from dp_sweeps.learners.head import HeadLearner
from dp_sweeps.learners.learner import Learner
from dp_sweeps.learners.transformer import TransformerLearner
from dp_sweeps.spec import InputError

LEARNERS: list[type[Learner]] = [
    TransformerLearner,
    HeadLearner,
]


def learner_named(name: object) -> type[Learner]:
    """The learner that a training spec or a stored run names. Where none is named, it is the transformer."""
    for learner in LEARNERS:
        if learner.name == (name or TransformerLearner.name):
            return learner
    raise InputError(f"There is no learner {name!r}. Known: {', '.join(each.name for each in LEARNERS)}.")
