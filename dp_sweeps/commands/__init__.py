"""One module for each command. Both the command line and `dp_sweeps.api` are built from these lists."""

from dp_sweeps.commands.account import AccountCommand
from dp_sweeps.commands.audit import AuditCommand
from dp_sweeps.commands.auto import AutoCommand
from dp_sweeps.commands.bench import BenchCommand
from dp_sweeps.commands.command import Command
from dp_sweeps.commands.demo import DemoCommand
from dp_sweeps.commands.evaluate import EvaluateCommand
from dp_sweeps.commands.fit import FitCommand
from dp_sweeps.commands.generate import GenerateCommand
from dp_sweeps.commands.ledger import LedgerCommand
from dp_sweeps.commands.pipeline import PipelineCommand
from dp_sweeps.commands.plan import PlanCommand
from dp_sweeps.commands.predict import PredictCommand
from dp_sweeps.commands.prepare import PrepareCommand
from dp_sweeps.commands.replay import ReplayCommand
from dp_sweeps.commands.report import AnalysisCommand, ReportCommand
from dp_sweeps.commands.status import StatusCommand
from dp_sweeps.commands.sweep import SweepCommand
from dp_sweeps.commands.train import TrainCommand
from dp_sweeps.commands.validate import ValidateCommand

# By their heading in `dp-sweeps --help`.
COMMANDS: dict[str, list[type[Command]]] = {
    "Start here": [DemoCommand, AutoCommand],
    "Train a private model": [PrepareCommand, PlanCommand, TrainCommand],
    "Use a private model": [EvaluateCommand, GenerateCommand],
    "Check a guarantee": [AccountCommand, LedgerCommand, AuditCommand],
    "Measure the best settings on public text": [
        SweepCommand,
        StatusCommand,
        FitCommand,
        PredictCommand,
        ReportCommand,
        ValidateCommand,
    ],
    "Run at scale": [BenchCommand, PipelineCommand],
}
ONLY_IN_PYTHON: list[type[Command]] = [AnalysisCommand, ReplayCommand]
