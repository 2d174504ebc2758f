# Written by scripts/write-stub.py from the commands' options. Do not edit it.
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from numpy.typing import ArrayLike
from pandas import DataFrame

from dp_sweeps.api import results as results
from dp_sweeps.api.results import *  # noqa: F403
from dp_sweeps.commands.fit import load_law as load_law
from dp_sweeps.law.law import Law as Law
from dp_sweeps.spec.errors import InputError as InputError
from dp_sweeps.spec.errors import RunError as RunError
from dp_sweeps.spec.numbers import Number
from dp_sweeps.store.files import StrPath

# ruff: noqa: F405
Data: TypeAlias = StrPath | PrepareResult
AnyLaw: TypeAlias = StrPath | FitResult | Law
AnyModel: TypeAlias = StrPath | Mapping[str, Any] | TrainResult

def account(*, individuals: Number | None = None, batch_size: Number | None = None,
    steps: Number | None = None, delta: Number | None = None, epsilon: Number | None = None,
    noise_multiplier: Number | None = None, sampling: str | None = None, max_batch_size: Number | None = None,
    bands: Number | None = None, statement: StrPath | TrainResult | None = None) -> AccountResult:
    """Turn a noise multiplier into ε, or ε into a noise multiplier, or check a privacy statement."""

def analysis(name: str, law: AnyLaw | None = None, *, epsilons: Number | Sequence[Number] | None = None,
    delta: Number | None = None, individuals: Number | Sequence[Number] | None = None,
    flops: Number | Sequence[Number] | None = None, seq_len: Number | None = None,
    workspace: StrPath | None = None) -> DataFrame:
    """One of the report's analyses as a table, over the given budgets or ones that suit the law."""

def audit(data: Data | None = None, *, plan: StrPath | PlanResult | None = None, epsilon: Number = 1.0,
    delta: Number = 1e-05, canaries: Number = 2000, confidence: Number = 0.95, sampling: str = 'poisson',
    bands: Number = 1, device: str = 'auto') -> AuditResult:
    """Measure the trainer's noise and clipping, and attack it with canaries. Exits 1 if either fails."""

def auto(sensitive: Data | Iterable[Any], *, epsilon: Number, flops: Number | None = None,
    hours: Number | None = None, delta: Number | None = None, public_text: Data | Iterable[Any] = (),
    public_text_column: str | None = None, models: AnyModel | Sequence[AnyModel] = (),
    name: str | None = None, seq_len: Number | None = None, tokenizer: Data | TrainResult | None = None,
    vocab_size: Number | None = None, sweep_overrides: Mapping[str, Any] = {},
    overrides: Mapping[str, Any] = {}, yes: bool = False, confirm: Callable[[AutoDesign], bool] | None = None,
    progress: Callable[[AutoProgress], None] = ..., labels: StrPath | Sequence[str | int] = (),
    pack: bool = False, record: str = 'line', max_tokens: Number | None = None,
    text_column: str | None = None, messages_column: str | None = None, prompt_column: str | None = None,
    completion_column: str | None = None, label_column: str | None = None, multi_label: bool = False,
    format: str | None = None, encoding: str | None = None, user_column: str | None = None,
    accept_doubts: bool = False, one_record_each: bool = False, public_tokenizer: bool = False,
    synthetic: Number | None = None, keep: Mapping[str, StrPath | Sequence[str | int]] = {},
    judge: StrPath | TrainResult | None = None, lora: Number | None = None,
    freeze: str | Sequence[str] | None = None, variant: str | None = None, memory: Number | None = None,
    sequences_per_individual: Number = 1.0, workers: Number | None = None, eval_data: Data | None = None,
    out: StrPath | None = None, merge: bool = False, register: str | None = None, again: bool = False,
    other_people: bool = False, dry_run: bool = False,
    workspace: StrPath | None = None) -> AutoResult | AutoDesign:
    """Go from sensitive text and a budget to a private model. It asks first. Repeat it to resume."""

def bench(models: StrPath | Sequence[StrPath] = (), *, engines: Sequence[str] = (), variant: str = 'bert',
    seq_len: Number = 512, vocab_size: Number = 30522, batch_size: Number | None = None,
    microbatch: Number | None = None, steps: Number | None = None, bands: Number = 1, device: str = 'auto',
    precision: str | None = None, compile: bool | None = None,
    progress: Callable[[str], None] = ...) -> BenchResult:
    """Time private training against Opacus and against ordinary training."""

def demo(data: StrPath | Sequence[StrPath] = (), *, text_column: str | None = None,
    progress: Callable[[AutoProgress], None] = ..., workspace: StrPath | None = None) -> DemoResult:
    """Go from text to a law, a plan and a private model, at toy size, in a few minutes."""

def evaluate(model: StrPath | TrainResult, data: Data | Sequence[Data], *, name: str | None = None,
    device: str = 'auto', public: bool | None = None, epsilon: Number | None = None,
    delta: Number | None = None, again: bool = False, other_people: bool = False,
    allow_sensitive: bool = False, seq_len: Number | None = None, mask_rate: Number = 0.15,
    max_examples: Number = 2048, text_column: str | None = None, messages_column: str | None = None,
    prompt_column: str | None = None, completion_column: str | None = None, label_column: str | None = None,
    multi_label: bool = False, format: str | None = None, encoding: str | None = None,
    user_column: str | None = None, accept_doubts: bool = False, one_record_each: bool = False,
    public_tokenizer: bool = False, workspace: StrPath | None = None) -> EvaluateResult:
    """Measure a language model's held-out loss and linear probe, or a classifier's accuracy."""

def fit(source: StrPath | SweepResult, out: StrPath | None = None, *, register: str | None = None,
    form: str | None = None, eval_loss: bool = False, workspace: StrPath | None = None) -> FitResult:
    """Fit a scaling law to loss curves, and measure how wrong it is."""

def generate(model: StrPath | TrainResult, count: Number, out: StrPath, *,
    prompts: StrPath | Sequence[StrPath] | None = None, device: str = 'auto',
    progress: Callable[[int], None] = ..., public: bool = False, prompt_column: str | None = None,
    label_shares: str | Mapping[str, Number] | None = None, temperature: Number = 1.0, top_p: Number = 1.0,
    max_tokens: Number | None = None, seed: Number | None = None, batch_size: Number | None = None,
    format: str | None = None, encoding: str | None = None,
    workspace: StrPath | None = None) -> GenerateResult:
    """Sample synthetic records from a private model, at no further cost in privacy. Repeat it to resume."""

def ledger(data: Data, *, epsilon: Number | None = None, delta: Number | None = None,
    order: Number | None = None, join: Data | None = None, yes: bool = False,
    confirm: Callable[[str], bool] | None = None, workspace: StrPath | None = None) -> LedgerResult:
    """Show what a sensitive dataset has spent, set its lifetime budget, or join its ledger to another."""

def pipeline(out: StrPath, *, image: str | None = None, auto: bool = False) -> PipelineResult:
    """Compile the Kubeflow pipeline: prepare, sweep, fit and register, report."""

def plan(law: AnyLaw | None = None, *, model: AnyModel | None = None, data: Data | None = None,
    vocab_size: Number | None = None, labels: StrPath | Sequence[str | int] = (),
    sequences_per_step: Number = 1, throughput: StrPath | BenchResult | None = None,
    out: StrPath | None = None, epsilon: Number | None = None, delta: Number,
    individuals: Number | None = None, flops: Number | None = None, gpu_hours: Number | None = None,
    target_loss: Number | None = None, price: Number | None = None, device: str | None = None,
    max_params: Number | None = None, max_steps: Number | None = None, min_batch_size: Number = 1,
    sampling: str | None = None, bands: Number | None = None,
    optimizer: str | Mapping[str, Any] | None = None, seq_len: Number | None = None,
    memory: Number | None = None, sequences_per_individual: Number = 1.0, lora: Number | None = None,
    freeze: str | Sequence[str] | None = None, variant: str | None = None,
    workspace: StrPath | None = None) -> PlanResult:
    """Choose the model, batch size, steps and recipe for a privacy, data and compute budget."""

def predict(law: AnyLaw, *, steps: ArrayLike, noise_batch_ratio: ArrayLike, params: ArrayLike | None = None,
    model: str | Sequence[str] | None = None, layers: ArrayLike | None = None,
    batch_size: ArrayLike | None = None, bands: ArrayLike | None = None,
    optimizer: str | Mapping[str, Any] | None = None, seq_len: Number | None = None,
    workspace: StrPath | None = None) -> PredictResult:
    """Predict one run's loss, with a 90% interval and the best learning rate."""

def prepare(inputs: Data | Iterable[Any], out: StrPath, *, progress: Callable[[int], None] = ...,
    public: bool, name: str = '', seq_len: Number = 512, tokenizer: Data | TrainResult | None = None,
    vocab_size: Number | None = None, labels: StrPath | Sequence[str | int] = (), pack: bool = False,
    record: str = 'line', max_tokens: Number | None = None, text_column: str | None = None,
    messages_column: str | None = None, prompt_column: str | None = None,
    completion_column: str | None = None, label_column: str | None = None, multi_label: bool = False,
    format: str | None = None, encoding: str | None = None, user_column: str | None = None,
    accept_doubts: bool = False, one_record_each: bool = False,
    public_tokenizer: bool = False) -> PrepareResult:
    """Turn text, chats or labelled text into a dataset of token sequences."""

def replay(curves: StrPath | SweepResult, *, seeds: Number = 10,
    progress: Callable[[dict[str, Any]], None] = ..., epsilon: Number | None = None,
    delta: Number | None = None, individuals: Number | None = None, flops: Number | None = None,
    budget: Number | None = None, compute_fraction: Number | None = None, target_error: Number | None = None,
    workspace: StrPath | None = None) -> ReplayResult:
    """Run an adaptive sweep on recorded curves, and score its law beside that of a random design."""

def report(law: AnyLaw | None, out: StrPath, *, export: StrPath | None = None,
    epsilons: Number | Sequence[Number] | None = None, delta: Number | None = None,
    individuals: Number | Sequence[Number] | None = None, flops: Number | Sequence[Number] | None = None,
    seq_len: Number | None = None, workspace: StrPath | None = None) -> ReportResult:
    """Write one offline page: the curves, the backtest, the analyses and a budget explorer."""

def status(name: str | SweepResult | None = None, *, workspace: StrPath | None = None) -> StatusResult:
    """Show how far a sweep has got, from the workspace alone."""

def sweep(spec: StrPath | None = None, overrides: Mapping[str, Any] = {}, *, dry_run: bool = False,
    allow_sensitive: bool = False, other_people: bool = False, progress: Callable[[Any], None] = ...,
    epsilon: Number | None = None, delta: Number | None = None, individuals: Number | None = None,
    flops: Number | None = None, budget: Number | None = None, compute_fraction: Number | None = None,
    target_error: Number | None = None, workspace: StrPath | None = None) -> SweepResult:
    """Train a grid of models and noise levels on public text. Repeat it to resume."""

def train(plan: StrPath | PlanResult, data: Data, overrides: Mapping[str, Any] = {}, *,
    progress: Callable[[TrainProgress], None] = ..., one_record_each: bool = False,
    public_tokenizer: bool = False, workers: Number | None = None, eval_data: Data | None = None,
    out: StrPath | None = None, merge: bool = False, register: str | None = None, again: bool = False,
    other_people: bool = False, dry_run: bool = False,
    workspace: StrPath | None = None) -> TrainResult | TrainDryRun:
    """Train a private model on sensitive text, and state its guarantee. Repeat it to resume."""

def validate(plans: StrPath | PlanResult | Sequence[StrPath | PlanResult], data: Data, *,
    law: AnyLaw | None = None, seeds: Number = 1, device: str = 'auto', progress: Callable[[str], None] = ...,
    workspace: StrPath | None = None) -> ValidateResult:
    """Train plans on public text, beside a smaller and a larger model. Repeat it to resume."""
