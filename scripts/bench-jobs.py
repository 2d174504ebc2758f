#!/usr/bin/env python
"""A classifier, a chat adapter and E2E on real data, side by side with Opacus and PEFT.

    scripts/bench-jobs.py classifier banking77/train.csv banking77/test.csv --seeds 2 --threads 1
    scripts/bench-jobs.py chat chats/train.jsonl.gz chats/dev.jsonl.gz --threads 1
    scripts/bench-jobs.py e2e e2e/train.csv.gz e2e/test.csv.gz --hours 1
    scripts/bench-jobs.py e2e e2e/train.csv.gz e2e/test.csv.gz --model openai-community/gpt2 --passes 5

The job `e2e` needs `pip install sacrebleu`, and differs from the rest: it runs `auto` with its defaults, and
gives Opacus the same time. With --passes it tunes all the weights, like Li et al. (arXiv 2110.05679).

The defaults are sized for one CPU core.

Both sides train the same weights with the same ε, δ, Poisson batches, steps, clip norm, Adam, schedule and
threads, and each calibrates its own noise. Each run has a process of its own, and is timed from the file of
text to the saved model: for dp-sweeps, that is all of `prepare` and `train`. `evaluate` scores every model.

The Opacus side follows its text-classifier tutorial: rows padded to one length, the model's own dropout, and
a `BatchMemoryManager`. --ghost and --pad-to-longest try its faster forms. The side that is not private is the
same loop without Opacus. A private run cannot be seeded, so for dp-sweeps --seeds counts repetitions.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stdout
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from opacus.utils.batch_memory_manager import BatchMemoryManager
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, pad
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from dp_sweeps import api
from dp_sweeps.data.split import NO_LABEL
from dp_sweeps.spec.run import Schedule

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETER = "HuggingFaceTB/SmolLM2-135M"
E2E = "prompt", "completion"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Figures = dict[str, Any]
Example = tuple[list[int], int | list[int]]  # the ids; and the class, or each position's next token


def stopwatch() -> Callable[[], Figures]:
    """With one thread, CPU time that falls short of the clock's shows that other work took the core."""
    clock, cpu = time.perf_counter(), time.process_time()
    return lambda: {"seconds": time.perf_counter() - clock, "cpu_seconds": time.process_time() - cpu}


def schedule_of(given: Namespace) -> Schedule:
    if given.constant_rate:
        return Schedule(warmup_steps=0, decay_steps=10**12)
    return Schedule.for_run_of(given.steps)


def with_dp_sweeps(given: Namespace, folder: Path, columns: Figures, **weights: Any) -> Figures:
    """Train into `folder / "model"`."""
    spec = {key: getattr(given, key) for key in ("epsilon", "delta", "batch_size", "steps", "learning_rate")}
    spec |= {"optimizer": given.optimizer, "bands": given.bands}
    spec["sampling"] = "cyclic-poisson" if given.bands > 1 else "poisson"
    spec |= {"clip_norm": given.clip_norm, "schedule": schedule_of(given).model_dump()}
    spec["model"] = {"pretrained": given.model, "lora": given.rank and {"rank": given.rank}, **weights}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    elapsed = stopwatch()
    options = {"public": False, "one_record_each": True, "tokenizer": given.model, "seq_len": given.seq_len}
    data = api.prepare(given.train, folder / "data", **options, **columns)
    trained = api.train(folder / "spec.yaml", data, out=folder / "model", workspace=folder / "workspace")
    return {**elapsed(), "noise_multiplier": trained["noise_multiplier"]}


def collated(examples: list[Example], pad_id: int, width: int | None) -> tuple[torch.Tensor, ...]:
    """The ids, their attention mask and the targets. Without `width`, rows are as long as the longest."""
    width = width or max(len(ids) for ids, _ in examples)

    def padded(rows: list[Any], value: int) -> torch.Tensor:
        return torch.stack([pad(torch.tensor(row), (0, width - len(row)), value=value) for row in rows])

    ids, targets = map(list, zip(*examples, strict=True))
    attend = padded([[1] * len(row) for row in ids], 0)
    is_class = isinstance(targets[0], int)
    return padded(ids, pad_id), attend, torch.tensor(targets) if is_class else padded(targets, NO_LABEL)


class MeanOfExamples(torch.nn.Module):
    """Cross-entropy in which each example is divided by its own number of targets, as clipping needs."""

    reduction = "mean"  # Ghost clipping sets it to "none".

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        each = cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view(len(logits), -1)
        losses = each.sum(1) / (targets != NO_LABEL).view(len(logits), -1).sum(1).clamp(min=1)
        return losses if self.reduction == "none" else losses.mean()


def fit(model: Any, examples: list[Example], pad_id: int, given: Namespace, private: bool) -> Figures:
    """Train `model` in place, with Opacus or without privacy."""
    rate, schedule, criterion = given.batch_size / len(examples), schedule_of(given), MeanOfExamples()
    sampler = UniformWithReplacementSampler(num_samples=len(examples), sample_rate=rate, steps=given.steps)
    collate = partial(collated, pad_id=pad_id, width=None if given.pad_to_longest else given.seq_len)
    trained = [parameter for parameter in model.to(DEVICE).train().parameters() if parameter.requires_grad]
    optimizer: Any = torch.optim.Adam(trained)

    def loss_of(batch: tuple[torch.Tensor, ...]) -> Any:
        ids, attend, targets = (part.to(DEVICE) for part in batch)
        # Opacus needs a row of positions for each example, where the model would share one.
        positions = torch.arange(ids.shape[1], device=DEVICE).repeat(len(ids), 1)
        return criterion(model(input_ids=ids, attention_mask=attend, position_ids=positions).logits, targets)

    if not private:
        for step, members in enumerate(sampler, 1):
            members.sort(key=lambda member: len(examples[member][0]))
            for first in range(0, len(members), given.physical_batch):
                part = [examples[member] for member in members[first : first + given.physical_batch]]
                (loss_of(collated(part, pad_id, None)) * len(part) / len(members)).backward()
            optimizer.param_groups[0]["lr"] = given.non_private_rate * schedule.factor(step)
            optimizer.step()
            optimizer.zero_grad()
        return {}

    # `make_private_with_epsilon` takes only whole epochs, and rates of one over a whole number.
    noise_multiplier = get_noise_multiplier(
        target_epsilon=given.epsilon,
        target_delta=given.delta,
        sample_rate=rate,
        steps=given.steps,
        accountant="prv",
    )
    model, optimizer, *ghost_criterion, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        criterion=criterion,
        data_loader=DataLoader(examples, batch_sampler=sampler, collate_fn=collate),
        noise_multiplier=noise_multiplier,
        max_grad_norm=given.clip_norm,
        poisson_sampling=False,  # The loader is Poisson already.
        grad_sample_mode="ghost" if given.ghost else "hooks",
    )
    criterion = ghost_criterion[0] if given.ghost else criterion
    optimizer.expected_batch_size = given.batch_size
    updates: list[None] = []
    seen, started = 0, time.perf_counter()
    optimizer.attach_step_hook(lambda _: updates.append(None))
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=given.physical_batch, optimizer=optimizer
    ) as physical_batches:
        for batch in physical_batches:
            optimizer.zero_grad()
            loss_of(batch).backward()
            seen += len(batch[0])
            optimizer.param_groups[0]["lr"] = given.learning_rate * schedule.factor(len(updates) + 1)
            optimizer.step()
    return {
        "noise_multiplier": noise_multiplier,
        "examples": seen,
        "train_seconds": time.perf_counter() - started,
    }


def with_pytorch(load: Callable[[Any], Any], given: Namespace, folder: Path, private: bool) -> Figures:
    """Train into `folder / "model"`. `load` takes the tokenizer, and returns the model and its examples."""
    elapsed = stopwatch()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    model, examples = load(tokenizer)
    if given.rank:
        task = "SEQ_CLS" if isinstance(examples[0][1], int) else "CAUSAL_LM"
        lora = LoraConfig(
            task_type=task, r=given.rank, lora_alpha=2 * given.rank, target_modules="all-linear"
        )
        model = get_peft_model(model, lora)
    figures = fit(model, examples, tokenizer.pad_token_id, given, private)
    if given.rank and given.job is not chat:  # An adapter's own files name no labels, and it decodes slowly.
        model = model.merge_and_unload()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return elapsed() | figures


def labels_of(given: Namespace) -> list[str]:
    """The test file stands for the public source of the label set."""
    return sorted(set(pd.read_csv(given.test, dtype=str)[given.label_column]))


def load_classifier(given: Namespace, table: pd.DataFrame, tokenizer: Any) -> tuple[Any, list[Example]]:
    labels = labels_of(given)
    model = AutoModelForSequenceClassification.from_pretrained(given.model, id2label=dict(enumerate(labels)))
    model.base_model.embeddings.requires_grad_(False)
    model.base_model.encoder.layer[: given.frozen_blocks].requires_grad_(False)
    rows = tokenizer(list(table["text"]), truncation=True, max_length=given.seq_len)["input_ids"]
    return model, list(zip(rows, map(labels.index, table[given.label_column]), strict=True))


def accuracy_of(given: Namespace, folder: Path) -> Figures:
    options = {"allow_sensitive": True, "label_column": given.label_column, "max_examples": 100_000}
    result = api.evaluate(folder / "model", given.test, **options)
    return {"accuracy": result["accuracy"], "macro_f1": result["macro_f1"]}


def classifier(given: Namespace, side: str, folder: Path) -> Figures:
    """A private classifier's accuracy. Both files are CSV, with the column `text`."""
    if side == "dp-sweeps":
        columns = {"label_column": given.label_column, "labels": labels_of(given)}
        frozen = ["embeddings", *(f"blocks.{block}" for block in range(given.frozen_blocks))]
        figures = with_dp_sweeps(given, folder, columns, freeze=frozen)
    else:
        load = partial(load_classifier, given, pd.read_csv(given.train, dtype=str))
        figures = with_pytorch(load, given, folder, private=side == "opacus")
    return figures | accuracy_of(given, folder)


def conversations_in(path: str) -> list[list[dict[str, str]]]:
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line)["messages"] for line in lines]


def load_chat_model(given: Namespace, tokenizer: Any) -> tuple[Any, list[Example]]:
    """The loss is on each reply and its end token. A conversation is cut at the sequence length."""
    render = partial(tokenizer.apply_chat_template, tokenize=False)
    question = [{"role": "user", "content": "Hello"}]
    header = render(question, add_generation_prompt=True).removeprefix(render(question))
    reply = re.compile(f"{re.escape(header)}(.*?{re.escape(tokenizer.eos_token)})", re.DOTALL)
    examples: list[Example] = []
    for text in render(conversations_in(given.train)):
        replies = [range(*found.span(1)) for found in reply.finditer(text)]
        encoded = tokenizer(
            text,
            add_special_tokens=False,
            truncation=True,
            max_length=given.seq_len,
            return_offsets_mapping=True,
        )
        ids, replied = encoded["input_ids"], set().union(*replies)
        pairs = zip(ids[1:], encoded["offset_mapping"][1:], strict=True)
        examples.append((ids, [token if start in replied else NO_LABEL for token, (start, _) in pairs]))
    return AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32, use_cache=False), examples


def chat(given: Namespace, side: str, folder: Path) -> Figures:
    """A private adapter's held-out loss on the assistant's tokens. Both files are JSONL, with `messages`."""
    figures: Figures = {}
    if side == "dp-sweeps":
        figures = with_dp_sweeps(given, folder, {"messages_column": "messages"})
        held_out = conversations_in(given.test)[: given.count]
        prompts = pd.DataFrame({"prompt": [messages[0]["content"] for messages in held_out]})
        prompts.to_csv(folder / "prompts.csv", index=False)
        replies = api.generate(
            folder / "model",
            len(prompts),
            folder / "replies.jsonl",
            prompts=folder / "prompts.csv",
            public=True,
            seed=0,
        )
        figures["replies_that_stop"] = 1 - replies["cut_short"] / replies["count"]
    elif side != "untuned":
        figures = with_pytorch(partial(load_chat_model, given), given, folder, private=side == "opacus")
    model = given.model if side == "untuned" else folder / "model"
    options = {"messages_column": "messages", "seq_len": given.seq_len, "max_examples": given.held_out}
    return figures | {"loss": api.evaluate(model, given.test, allow_sensitive=True, **options)["loss"]}


def load_completer(given: Namespace, tokenizer: Any) -> tuple[Any, list[Example]]:
    """The loss is on each completion and its end token."""
    table = pd.read_csv(given.train, dtype=str)
    tokenizer.pad_token = tokenizer.eos_token
    examples: list[Example] = []
    for prompt, reply in zip(*(tokenizer(list(table[name]))["input_ids"] for name in E2E), strict=True):
        ids = [tokenizer.bos_token_id, *prompt, *reply][: given.seq_len]
        examples.append((ids, ([NO_LABEL] * len(prompt) + [*reply, tokenizer.eos_token_id])[: len(ids)]))
    return AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32, use_cache=False), examples


@torch.no_grad()
def bleu_of(given: Namespace, folder: Path) -> Figures:
    """sacreBLEU against all of each prompt's references, in lower case as the challenge's own scorer is."""
    import sacrebleu

    references = pd.read_csv(given.test, dtype=str).groupby("prompt")["completion"].agg(list)
    tokenizer = AutoTokenizer.from_pretrained(given.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32).to(DEVICE).eval()
    prompts = sorted(references.index, key=len)
    written = []
    for first in range(0, len(prompts), 32):
        texts = [tokenizer.bos_token + prompt for prompt in prompts[first : first + 32]]
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        options = {"num_beams": given.beams, "max_new_tokens": 80, "pad_token_id": tokenizer.eos_token_id}
        ids = model.generate(**inputs, **options, do_sample=False, use_cache=True)[
            :, inputs.input_ids.shape[1] :
        ]
        written += tokenizer.batch_decode(ids, skip_special_tokens=True)
    pd.DataFrame({"prompt": prompts, "written": written}).to_csv(folder / "written.csv", index=False)
    streams = list(zip_longest(*references[prompts]))  # sacreBLEU skips a reference that is None.
    return {"bleu": sacrebleu.corpus_bleu(written, streams, lowercase=True).score}


def e2e(given: Namespace, side: str, folder: Path) -> Figures:
    """A private model's BLEU on the E2E challenge. Both files are CSV, with `prompt` and `completion`."""
    examples = given.passes * len(pd.read_csv(given.train))
    if side == "dp-sweeps":
        asked = {"prompt_column": "prompt", "completion_column": "completion", "one_record_each": True}
        asked |= {"epsilon": given.epsilon, "delta": given.delta, "merge": True, "out": folder / "model"}
        budget = {"hours": given.hours}
        if examples:
            params = AutoModelForCausalLM.from_pretrained(given.model).num_parameters()
            budget = {"models": given.model, "seq_len": given.seq_len}
            budget["flops"] = 6 * params * given.seq_len * examples
        elapsed = stopwatch()
        trained = api.auto(given.train, **asked, **budget, yes=True)
        figures = elapsed() | {name: trained[name] for name in ("batch_size", "steps", "noise_multiplier")}
        return figures | bleu_of(given, folder)

    def run(**settings: Any) -> Figures:
        own = Namespace(**vars(given) | settings | ({"rank": None} if given.passes else {}))
        return with_pytorch(partial(load_completer, own), own, folder, private=True) | settings

    if not examples:
        trial = run(steps=1, batch_size=128)
        examples = 3600 * given.hours * trial["examples"] / trial["train_seconds"]
    steps = round(3 * examples ** (1 / 3))
    return run(steps=steps, batch_size=round(examples / steps)) | bleu_of(given, folder)


def run_once(given: Namespace, side: str, seed: int) -> Figures:
    torch.set_num_threads(given.threads)
    torch.manual_seed(seed)
    kept = given.keep and nullcontext(Path(given.keep, f"{given.job.__name__}-{side}-{seed}"))
    with kept or tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        Path(folder).mkdir(parents=True, exist_ok=True)
        # The text only stands for sensitive text, so each run starts a ledger that goes with its folder.
        os.environ.update(XDG_STATE_HOME=f"{folder}/state", DP_SWEEPS_WORKSPACE=f"{folder}/workspace")
        return {"side": side, "seed": seed, **given.job(given, side, Path(folder))}


def summary_of(runs: list[Figures]) -> Figures:
    """For each side and figure, the mean and the standard deviation over its runs."""
    summary: Figures = {}
    for side in dict.fromkeys(run["side"] for run in runs):
        own = [run for run in runs if run["side"] == side]
        summary[side] = {}
        for key in [key for key in own[0] if key not in ("side", "seed")]:
            values = [run[key] for run in own]
            spread = statistics.stdev(values) if len(values) > 1 else None
            summary[side][key] = {"mean": statistics.fmean(values), "spread": spread}
    return summary


def arguments() -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = parser.add_subparsers(required=True)

    def add(job: Callable[..., Figures], sides: list[str], **defaults: Any) -> Any:
        formatter = argparse.ArgumentDefaultsHelpFormatter
        own = jobs.add_parser(job.__name__, help=job.__doc__, formatter_class=formatter)
        own.add_argument("train", help="the text that stands for sensitive text")
        own.add_argument("test", help="held-out text")
        own.add_argument("--sides", nargs="+", choices=sides, default=sides, help="what to run")
        own.add_argument("--model", help="a Hugging Face name or folder")
        own.add_argument("--rank", type=int, help="of a LoRA adapter on all linear layers")
        own.add_argument("--epsilon", type=float, default=8.0, help="ε")
        own.add_argument("--delta", type=float, default=1e-5, help="δ")
        own.add_argument("--steps", type=int, help="of each run")
        own.add_argument("--seeds", type=int, default=1, help="runs of each side")
        own.add_argument("--batch-size", type=int, help="expected, under Poisson sampling")
        own.add_argument("--seq-len", type=int, help="the most tokens in an example")
        own.add_argument("--learning-rate", type=float, help="at its peak")
        own.add_argument("--non-private-rate", type=float, help="the same, without privacy")
        own.add_argument("--optimizer", default="adam", help="of dp-sweeps alone")
        own.add_argument("--bands", type=int, default=1, help="of the noise of dp-sweeps alone")
        own.add_argument("--constant-rate", action="store_true", help="no warm-up and no decay")
        own.add_argument("--clip-norm", type=float, default=1.0, help="of each example's gradient")
        own.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of each run")
        own.add_argument("--physical-batch", type=int, help="the most examples in a pass of the other sides")
        own.add_argument("--ghost", action="store_true", help="Opacus uses ghost clipping")
        own.add_argument("--pad-to-longest", action="store_true", help="Opacus pads less")
        own.add_argument("--keep", help="a new folder in which to leave the models and the generated text")
        own.add_argument("--json", action="store_true", help="print one JSON object")
        if job is classifier:
            own.add_argument("--label-column", default="category", help="in both files")
            own.add_argument("--frozen-blocks", type=int, default=6, help="with the classifier's embeddings")
        own.set_defaults(job=job, **defaults)
        return own

    sides = ["dp-sweeps", "opacus", "non-private"]
    add(
        classifier, sides, model=ENCODER, steps=40, batch_size=256, seq_len=64, learning_rate=3e-2,
        non_private_rate=1e-2, physical_batch=32,
    )  # fmt: skip
    own = add(
        chat, [*sides, "untuned"], model=CHAT_MODEL, rank=16, steps=16, batch_size=32, seq_len=256,
        learning_rate=8e-3, non_private_rate=1e-3, physical_batch=2,
    )  # fmt: skip
    own.add_argument("--held-out", type=int, default=50, help="conversations to score")
    own.add_argument("--count", type=int, default=32, help="replies to sample")
    own = add(
        e2e, ["dp-sweeps", "opacus"], model=COMPLETER, rank=8, epsilon=3, delta=8e-6, seq_len=96,
        learning_rate=8e-3, physical_batch=8, pad_to_longest=True,
    )  # fmt: skip
    own.add_argument("--hours", type=float, default=1.0, help="of training, for each side")
    own.add_argument("--passes", type=float, default=0, help="over the data, in place of the hours")
    own.add_argument("--beams", type=int, default=5, help="of the search for each description")
    return parser.parse_args()


def main() -> None:
    given, runs = arguments(), []
    os.environ.update(OMP_NUM_THREADS=str(given.threads), RAYON_NUM_THREADS=str(given.threads))
    for seed in range(given.seeds):  # The sides take turns, so that a busy spell slows them alike.
        for side in [side for side in given.sides if side != "untuned" or seed == 0]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs.append(process.submit(run_once, given, side, seed).result())
            print(json.dumps(runs[-1]), file=sys.stderr, flush=True)
    summary = summary_of(runs)
    ratio = None
    if {"dp-sweeps", "opacus"} <= summary.keys():
        ratio = summary["dp-sweeps"]["seconds"]["mean"] / summary["opacus"]["seconds"]["mean"]
    if given.json:
        settings = vars(given) | {"job": given.job.__name__, "device": DEVICE}
        print(json.dumps({"settings": settings, "runs": runs, "summary": summary, "time_ratio": ratio}))
        return
    for side, figures in summary.items():
        print(side)
        for key, figure in figures.items():
            spread = "" if figure["spread"] is None else f" ± {figure['spread']:.2g}"
            print(f"  {key:<19}{figure['mean']:.4g}{spread}")
    if ratio:
        print(f"dp-sweeps takes {ratio:.2f} of Opacus's time.")


if __name__ == "__main__":
    main()
