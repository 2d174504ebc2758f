"""The types of what the API returns and reports. Each is a plain dict, declared in its command's module."""

from dp_sweeps.commands.account import AccountResult as AccountResult
from dp_sweeps.commands.audit import AuditResult as AuditResult
from dp_sweeps.commands.auto import AutoDesign as AutoDesign
from dp_sweeps.commands.auto import AutoProgress as AutoProgress
from dp_sweeps.commands.auto import AutoResult as AutoResult
from dp_sweeps.commands.bench import BenchResult as BenchResult
from dp_sweeps.commands.command import Row as Row
from dp_sweeps.commands.demo import DemoResult as DemoResult
from dp_sweeps.commands.evaluate import EvaluateResult as EvaluateResult
from dp_sweeps.commands.fit import FitResult as FitResult
from dp_sweeps.commands.generate import GenerateResult as GenerateResult
from dp_sweeps.commands.ledger import LedgerResult as LedgerResult
from dp_sweeps.commands.pipeline import PipelineResult as PipelineResult
from dp_sweeps.commands.plan import PlanResult as PlanResult
from dp_sweeps.commands.predict import PredictResult as PredictResult
from dp_sweeps.commands.prepare import PrepareResult as PrepareResult
from dp_sweeps.commands.replay import ReplayResult as ReplayResult
from dp_sweeps.commands.report import ReportResult as ReportResult
from dp_sweeps.commands.status import StatusResult as StatusResult
from dp_sweeps.commands.sweep import SweepResult as SweepResult
from dp_sweeps.commands.train import TrainDryRun as TrainDryRun
from dp_sweeps.commands.train import TrainProgress as TrainProgress
from dp_sweeps.commands.train import TrainResult as TrainResult
from dp_sweeps.commands.validate import ValidateResult as ValidateResult
