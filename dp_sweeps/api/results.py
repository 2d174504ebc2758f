"""The types of what the API returns and reports. Each is a plain dict that `json.dumps` takes."""

from typing import Any, NotRequired, TypedDict

from dp_sweeps.spec.run import Sampling

Row = dict[str, Any]  # a nested record


class _Warned(TypedDict):
    warnings: list[str]


class _Mechanism(_Warned):
    epsilon: float
    delta: float
    individuals: int
    batch_size: int
    steps: int
    noise_multiplier: float
    sampling: Sampling
    max_batch_size: int | None
    bands: NotRequired[int]  # absent only from a result that an earlier release stored
    coefficients: NotRequired[list[float]]  # one for each band


class _Certified(_Mechanism):
    membership_advantage: float
    method: str
    discretization: float | None
    adjacency: str
    accountant: str
    noise_batch_ratio: float
    passes: float


class PrepareResult(_Warned):
    path: str
    name: str
    public: bool
    records: int
    individuals: int
    unit: str
    sequences: int
    eval_sequences: int
    tokens: int
    loss_tokens: NotRequired[int]  # absent only from a result that an earlier release stored
    seq_len: int
    tokenizer: str
    vocab_size: int
    fingerprint: str
    unigram_loss: NotRequired[float | None]  # of public text
    doubts: NotRequired[list[str]]  # those of the warnings that are about which text is whose


class SweepResult(_Warned):
    name: str
    dry_run: bool
    search: bool
    runs: int
    flops: float
    curves: str
    models: NotRequired[list[Row]]  # of a dry run
    # These come with a budget. A dry run estimates the time on this machine, where it can.
    design: NotRequired[Row]
    seconds: NotRequired[float | None]
    # These come with a sweep that was run.
    reused: NotRequired[int]
    finished: NotRequired[int]
    diverged: NotRequired[int]
    pruned: NotRequired[int]
    paused: NotRequired[int]
    devices: NotRequired[list[str]]
    unigram_loss: NotRequired[float | None]
    label_entropy: NotRequired[float | None]  # for classifiers, in place of the unigram loss
    cells: NotRequired[list[Row]]
    mlflow_page: NotRequired[str | None]  # the address of its runs in MLflow's UI
    # These come with an adaptive sweep: the first three always, and the others once it was run.
    grid_flops: NotRequired[float]
    budget: NotRequired[float]
    pauses: NotRequired[list[int]]
    compute_fraction: NotRequired[float]
    ended_by: NotRequired[str]
    expected_error: NotRequired[float | None]
    hopeless: NotRequired[int]


class ReplayResult(_Warned):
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


class StatusResult(TypedDict):
    workspace: str
    sweeps: list[Row]


class FitResult(_Warned):
    law: str
    models: dict[str, int]
    seq_len: int
    batch_size: int
    runs: int
    steps_range: list[int]
    noise_batch_ratio_range: list[float]
    form: str
    backtest: Row
    measure: str
    lengths: list[Row]
    batch_effect: Row | None
    probes: Row | None
    findings: list[Row]
    figures: list[str]
    model_uri: str | None
    model_version: NotRequired[int]  # with `register`
    report: NotRequired[str]  # with `register`


class PredictResult(_Warned):
    """Each `Any` is one value, or nested lists of values in the shape that the arguments broadcast to."""

    params: Any
    model: NotRequired[Any]  # where one was named, or the law's models are pretrained
    steps: Any
    noise_batch_ratio: Any
    batch_size: Any
    bands: Any
    layers: NotRequired[Any]  # where it was given
    optimizer: Row
    seq_len: int
    loss: Any
    low: Any
    high: Any
    learning_rate: Any
    learning_rate_at_edge: Any
    extrapolated: list[str]


class AccountResult(_Certified, total=False):
    replace_one_epsilon: float | None
    true_positive_rates: list[Row]
    # These further keys come with a `statement`.
    statement: str
    headline: Row
    composed_epsilon: float | None
    clip_norm: float | None
    trained: Row | None
    generator: str | None
    files: dict[str, str]
    other_people: bool
    one_record_each: bool
    accept_doubts: bool
    public_tokenizer: bool
    public_prompts: bool
    run: str
    dataset: str
    unit: str
    sampling_rate: float
    most_steps_joined: int
    truncation_chance: float
    steps_charged: int
    updates: int
    software: dict[str, str]
    released: list[str]
    weights_sha256: str
    starting_weights: Row | None
    not_covered: list[str]
    ledger: Row


class PlanResult(_Certified):
    plan: str | None  # its file
    model: str
    params: int
    shape: Row | None
    seq_len: int
    tokenizer: str | None
    learning_rate: float
    schedule: Row | None
    clip_norm: float | None
    mask_rate: float | None
    sequences_per_step: NotRequired[int]
    loss: float | None  # with `low` and `high`, `None` in a plan with no law
    low: float | None
    high: float | None
    extrapolated: list[str]
    rules: NotRequired[list[str]]  # A plan of version 1 has neither of these two.
    assumed_share: NotRequired[float | None]
    law: str | None
    swept: Row | None
    measured_on: NotRequired[Row | None]  # A plan of version 1 has none.
    budget: Row
    flops: float
    gpu_hours: float | None
    device: str | None
    cost: float | None
    tokens_per_param: float
    optimizer: Row
    memory_bytes: NotRequired[float | None]  # A plan of version 1 has none of these three.
    gain: NotRequired[float | None]
    paper_recipe: NotRequired[Row | None]
    settings_ranked: int
    near_optimal: dict[str, list[int]]
    smallest_near_optimal: str
    alternatives: list[Row]
    lengths: list[Row]
    loss_if_doubled: dict[str, float]
    worth_doubling: str | None
    saturating_compute: float | None


class TrainResult(_Mechanism):
    run: str
    model: str
    statement: str
    statement_text: str
    model_uri: str | None
    headline: NotRequired[Row]  # These two are absent only from a result that an earlier release stored.
    composed_epsilon: NotRequired[float | None]
    membership_advantage: float
    unit: str
    updates: int
    predicted_loss: float | None
    eval_loss: float | None


class TrainDryRun(_Mechanism):
    dry_run: bool
    status: str  # of the run of these settings: "new", "unfinished", "finished" or "diverged"
    unit: str
    params: int
    predicted_loss: float | None
    ledger: Row  # as it would be with the run
    headline: Row
    steps_left: int
    seconds: float  # for those steps
    seconds_per_step: float | None  # This and the rest are None for a finished run.
    device: str | None
    workers: int | None
    microbatch: int | None
    memory_bytes: int | None  # the first worker's peak
    device_memory_bytes: int | None


class TrainProgress(_Mechanism):
    run: str
    resumed: bool
    points: list[Row]  # `step`, `updates`, `eval_loss` and `predicted_loss` of each checkpoint so far


class EvaluateResult(_Warned):
    model: str
    objective: str
    params: int
    data: str
    public: bool
    seq_len: int
    mask_rate: float | None
    loss: float | None
    loss_error: float | None
    perplexity: float | None
    sequences: int | None
    tokens: int | None
    accuracy: float | None
    accuracy_low: float | None
    accuracy_high: float | None
    macro_f1: float | None
    majority_accuracy: float | None
    untrained_accuracy: float | None
    examples: int | None
    classes: int | None
    mlflow_run: str | None


class GenerateResult(_Warned):
    path: str
    count: int
    cut_short: int
    labels: dict[str, int]  # how many records each has
    seed: int
    model: str
    public_prompts: bool
    statement: str
    statement_text: str
    headline: Row
    composed_epsilon: float | None
    epsilon: float
    delta: float


class LedgerResult(_Warned):
    dataset: str
    other_names: list[str]
    path: str
    unit: str
    runs: list[Row]
    sweeps: list[str]
    budgets: list[Row]
    total: Row
    odometer: Row | None
    unseen: str


class ReportResult(_Warned):
    report: str
    sections: list[str]
    left_out: dict[str, str]
    exported: list[str]


class ValidateResult(_Warned):
    plans: list[Row]
    seeds: int
    runs: int
    reused: int
    devices: list[str]


class AuditResult(_Mechanism):
    passed: bool
    epsilon_lower_bound: float
    epsilon_ceiling: float
    certified_epsilon: float
    confidence: float
    canaries: int
    included: int
    guesses: int
    correct: int
    canary_norm_over_clip: float
    noise_scale: NotRequired[float | None]  # These three are absent only from an earlier release's result.
    sensitivity: NotRequired[float | None]
    faults: NotRequired[list[str]]
    device: str


class BenchResult(TypedDict):
    device: str
    threads: int
    torch: str
    precision: str
    compiled: bool
    variant: str
    vocab_size: int
    batch_size: int
    bands: NotRequired[int]  # absent only from a result that an earlier release stored
    ceiling_flops_per_s: float | None
    results: list[Row]


class PipelineResult(_Warned):
    pipeline: str
    image: str


class AutoResult(TrainResult, total=False):
    """These keys are always there. They are not required, so that this is taken wherever `train`'s is."""

    law: str | None  # its file, as are the other two
    plan: str
    report: str


class AutoDesign(_Warned):
    dry_run: bool
    name: str
    epsilon: float
    delta: float
    individuals: int
    flops: float  # the private run's budget
    unit: str
    seq_len: int
    tokenizer: str
    sweep: SweepResult | None  # its dry run, if there is one to make
    plan: PlanResult
    provisional: bool  # whether the law's plan will replace that one
    train: TrainDryRun
    seconds: float


class DemoResult(_Warned):
    law: str
    model_uri: str | None
    report: str
    curves: str
    cells: list[Row]
    unigram_loss: float | None
    plan: PlanResult
    train: TrainResult
    statement: str
    mlflow_ui: str
    mlflow_page: str | None


class AutoProgress(TypedDict):
    """A stage has begun if this holds nothing more than its name."""

    stage: str
    update: NotRequired[Any]  # what `sweep` or `train` reports
    result: NotRequired[Any]
