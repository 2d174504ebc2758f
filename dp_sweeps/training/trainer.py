"""The trainer of a transformer. It passes a worker's examples through an engine, a microbatch at a time."""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from dp_sweeps.clipping.clipper import TransformerClipper
from dp_sweeps.clipping.per_example import uncompiled
from dp_sweeps.data.dataset import Dataset, Manifest
from dp_sweeps.data.split import NO_LABEL, Special, Split
from dp_sweeps.privacy.randomness import Key
from dp_sweeps.privacy.score import Accuracy, Loss, Measure
from dp_sweeps.spec import RunError, setting
from dp_sweeps.spec.run import Recipe
from dp_sweeps.spec.shape import ModelSpec
from dp_sweeps.tasks import head_of, sequences_for
from dp_sweeps.tasks.labelled import Classifier
from dp_sweeps.tasks.objectives import Batch, in_windows, objective_for
from dp_sweeps.training.engines import engine_for, model_of
from dp_sweeps.training.placement import Placement, is_out_of_memory, keep_freed_memory
from dp_sweeps.training.steps import BaseTrainer, Members, Rows, StepRows

_MOST_EVAL_SEQUENCES = 2048
_MOST_MADE_UP_LOSS = 50.0  # in nats. Above it, each label is less likely than 1e-21.
_MADE_UP_ROWS = 4
_ROWS_AT_ONCE = 8192  # read from the dataset
_BUCKET_WIDTHS = 8  # how many widths a bucket may have
_NARROWEST = 8
_SLACK = 1.1  # in a graph's memory, for the gaps between tensors
_TALLIES = 4  # after the gradient in the buffer: summed loss, labels, clipped examples, examples with labels


def individuals_tokens(recipe: Recipe, dataset: Dataset, key: Key) -> StepRows:
    """Each individual gives `sequences_per_step` rows to a step. One who owns too few adds blank rows."""
    shape, split, count = recipe.shape, dataset.train, recipe.sequences_per_step
    objective = objective_for(shape, dataset.manifest.special, recipe.mask_rate, torch.device("cpu"))
    blank = objective.blank(shape.seq_len).int().numpy()

    def tokens(step: int, members: Members) -> NDArray[np.int32]:
        chosen = split.sequences_of(members, key.draws("sequences", step, members), count).flatten()
        draws = key.draws("windows", step, (members[:, None] * count + np.arange(count)).flatten())
        rows = np.repeat(blank[None], len(chosen), 0)
        rows[chosen >= 0] = sequences_for(shape, split, chosen[chosen >= 0], draws[chosen >= 0])
        return rows

    return tokens


class Trainer(BaseTrainer):
    microbatch: int  # individuals, each of whom gives `sequences_per_step` sequences of full length

    def __init__(
        self,
        recipe: Recipe,
        special: Special,
        batch_size: int,
        placement: Placement,
        tallies: bool = False,
        bands: int = 1,
    ) -> None:
        """It serves any recipe that differs from this one in learning rate, schedule and clip norm alone.

        `tallies` counts the loss and the clip rate. They get no noise, so they are for public text alone.
        Microbatches leave room for the history of noise in `bands`.
        """
        keep_freed_memory()
        shape = recipe.shape
        placement = placement.suiting(shape)
        self._recipe = recipe
        self._special = special
        self.model = model_of(shape, placement.device, placement.bf16)
        super().__init__(self.model.values, recipe.optimizer, placement, _TALLIES if tallies else 0)
        self.tallies = self._buffer[len(self.total) :]
        self._engine = engine_for(placement.engine, self.model, self.total)
        # As a tensor, the clip norm can change without a new CUDA graph.
        self._clip_norm = self._engine.clip_norm = self.total.new_ones(())
        self._objective = objective_for(
            shape, special, recipe.mask_rate, placement.device, placement.compiled
        )
        self._blank = self._objective.blank(shape.seq_len).numpy()
        self.microbatch = placement.microbatch_for(recipe, math.ceil(batch_size / self.workers.size), bands)
        self._fixed_shape = placement.compiled or placement.cuda_graphs
        self._pinned_size = 0
        self.model.jit = cache(_compiled) if placement.compiled else uncompiled
        self._graph: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def initialise(self, seed: int) -> None:
        self.model.initialise(seed)

    def accumulate(self, members: Members, rows: Rows, seed: int, clip_norm: float) -> None:
        self._clip_norm.fill_(clip_norm)
        self.model.seed_dropout(seed)
        if self._engine.slow_parameters:  # Their cost grows as the square of the microbatch.
            self.resize(1)

        def add_all() -> None:
            if self._fixed_shape and self._pinned_size != self.microbatch:
                self._pin()
            if self.placement.cuda_graphs and self._graph is None:
                self._graph = self._capture()
            self._buffer.zero_()
            for microbatch in self._microbatches(members, rows, seed):
                if self._graph:
                    self._graph[1].copy_(microbatch)
                    self._graph[0].replay()
                else:
                    self._add(microbatch)

        self._until_it_fits(add_all)

    def rows_of(self, dataset: Dataset, key: Key) -> StepRows:
        return individuals_tokens(self._recipe, dataset, key)

    def made_up_rows(self, count: int, hostile: bool = False) -> NDArray[np.int32]:
        return made_up_rows(count, self.model.shape, self._special, hostile)

    def named(self, gradient: Tensor) -> dict[str, Tensor]:
        return self.model.named(gradient)

    def has_diverged(self, public_loss: float | None, manifest: Manifest) -> bool:
        made_up_loss = self.evaluate(self.made_up_rows(_MADE_UP_ROWS).__getitem__, np.arange(_MADE_UP_ROWS))
        shape = self.model.shape
        if not made_up_loss <= max(_MOST_MADE_UP_LOSS, 2 * head_of(shape).blind_loss(shape)):
            return True
        slack = manifest.form.loss_slack
        return public_loss is not None and loss_has_diverged(public_loss, shape, slack)

    def evaluate(self, rows: Rows, members: Members) -> float:
        """The mean loss for each label, under masks that are the same at every step and in every run."""
        sums = self._loss_sums(members[self.workers.share(len(members))], rows, mask_seed=0)
        self.workers.sum(sums)
        return float(sums[0] / sums[1])

    def measure(self, rows: Rows) -> Measure:
        """Clipping makes a classifier overconfident, so its loss can rise while its answers improve."""
        head = head_of(self.model.shape)
        if isinstance(head, Classifier) and head.architecture == Classifier.architecture:
            return Accuracy(partial(self._accuracies, head, rows), head.scored_by)

        def sums_of(people: Members, seeds: list[int]) -> NDArray:
            sums_B2 = np.zeros((len(people), 2))
            for place, person in enumerate(people.tolist()):
                own = rows(np.array([person]))
                sums_B2[place] = self._loss_sums(np.arange(len(own)), own.__getitem__, seeds[place]).cpu()
            return sums_B2

        def losses(people: Members) -> NDArray:
            seeds = [secrets.randbits(63) for _ in people]  # A person's number may depend on others' records.
            tuned_B = sums_of(people, seeds)[:, 0]
            trained = self.model.values.clone()
            self.initialise(0)
            untuned_B2 = sums_of(people, seeds)
            self.model.values.copy_(trained)
            return np.column_stack([tuned_B, untuned_B2])

        return Loss(losses, most=1 + head.blind_loss(self.model.shape))

    @torch.no_grad()
    def _accuracies(self, head: Classifier, rows: Rows, people: Members) -> tuple[NDArray, NDArray]:
        means_BC = np.zeros((len(people), len(self.model.shape.labels) + 2))
        for place, person in enumerate(people.tolist()):
            own = torch.from_numpy(rows(np.array([person]))).to(self._buffer.device)
            batch = self._objective(own, own.new_zeros(len(own)))
            with_text_R = (batch.labels_BK[:, 0] != NO_LABEL).cpu().numpy()
            with self._precision():
                outputs_RC = cast(Any, self.model).outputs(batch)[:, 0]
            figures_RC = head.figures(outputs_RC.float().cpu().numpy(), batch.labels_BK.cpu().numpy())
            means_BC[place] = figures_RC[with_text_R].sum(0) / max(with_text_R.sum(), 1)
        return means_BC[:, 0], means_BC[:, 1:]

    def evaluation(self, split: Split, trained_on: int) -> Callable[[], float]:
        """It takes a tenth as many sequences as are trained on between calls, which adds 3% to the time."""
        count = min(len(split), _MOST_EVAL_SEQUENCES, max(64, trained_on // 10))
        rows = partial(sequences_for, self.model.shape, split)
        return partial(self.evaluate, rows, np.arange(count) * len(split) // count)

    def resize(self, size: int) -> None:
        if size != self.microbatch:
            self.microbatch, self._graph = size, None
            torch.cuda.empty_cache()

    @torch.no_grad()
    def _loss_sums(self, members: Members, tokens: Rows, mask_seed: int) -> Tensor:
        """The members' summed loss and their number of labels. Sequences may be longer than the model."""
        sums = self._buffer.new_zeros(2)
        tokens_BL, seeds_B = torch.from_numpy(tokens(members)), torch.from_numpy(members ^ mask_seed)
        whole = in_windows(
            self._objective, tokens_BL.to(sums.device), seeds_B.to(sums.device), self._blank.shape[-1]
        )

        def add_all() -> None:
            sums.zero_()
            for batch in self._parts(whole):
                labels_B = (batch.labels_BK != NO_LABEL).sum(1)
                losses_B = self._losses(batch)
                sums.add_(torch.stack([losses_B * labels_B, labels_B]).sum(1))

        self._until_it_fits(add_all)
        return sums

    def _until_it_fits(self, work: Callable[[], None]) -> None:
        """Start `work` over with half the microbatch whenever memory runs out. It has released nothing."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.microbatch == 1:
                    problem = "does not fit in this device, even one example at a time"
                    raise RunError(f"{self.model.shape.name} {problem}.") from None
            self.resize((self.microbatch + 1) // 2)  # outside the handler, whose traceback holds the memory

    def _microbatches(self, members: Members, tokens: Rows, mask_seed: int) -> Iterator[Tensor]:
        """Microbatches on the device. None splits an individual. A row is a mask seed, then tokens."""
        most, seq_len = self._recipe.sequences_per_step, self._blank.shape[-1]
        at_once = self.microbatch * max(1, _ROWS_AT_ONCE // (self.microbatch * most))
        for start in range(0, len(members), at_once):
            part = members[start : start + at_once]
            seeds_BK = (part ^ mask_seed)[:, None] ^ (np.arange(most) << 48)
            tokens_BKS = tokens(part).reshape(len(part), most, *self._blank.shape)
            groups = buckets(self._objective.lengths(tokens_BKS), seq_len)
            for who, rows, width in [(np.arange(len(part)), most, seq_len)] if self._fixed_shape else groups:
                scales = self.placement.microbatch is None and not self._engine.slow_parameters
                count = self.microbatch * most * seq_len // (rows * width) if scales else self.microbatch
                for chosen in np.split(who, range(count, len(who), count)):
                    host = self._host_rows(count if self._fixed_shape else len(chosen), rows, width)
                    # A decoder's or a classifier's second row of labels gets a copy of the seed.
                    host.numpy()[: len(chosen), ..., 0].T[:] = seeds_BK[chosen, :rows].T
                    host.numpy()[: len(chosen), ..., 1:] = tokens_BKS[chosen, :rows, ..., :width]
                    yield host.to(self._buffer.device, non_blocking=True)

    def _parts(self, whole: Batch) -> Iterator[Batch]:
        """Microbatches of like lengths. Compiled code gets one shape: the last row repeats, unlabelled."""
        count = len(whole.ids_BS)
        size = self.microbatch * self._recipe.sequences_per_step
        compiled = self.placement.compiled
        lengths_B, order_B = whole.attend_BS.sum(1).sort(descending=True, stable=True)
        for start in range(0, count, size):
            rows_B = torch.arange(start, start + size if compiled else min(start + size, count)).to(order_B)
            ids_BS, attend_BS, where_BK, labels_BK = (
                part[order_B[rows_B.clamp(max=count - 1)]] for part in whole
            )
            width = ids_BS.shape[1] if compiled else int(lengths_B[start])
            labels_BK = labels_BK.where(rows_B[:, None] < count, NO_LABEL)
            yield Batch(ids_BS[:, :width], attend_BS[:, :width], where_BK.clamp(max=width - 1), labels_BK)

    def _host_rows(self, examples: int, rows: int | None = None, width: int | None = None) -> Tensor:
        """Blank sequences, each after a seed of 0."""
        blank = self._blank[..., :width]
        size = (examples, rows or self._recipe.sequences_per_step, *blank.shape[:-1], 1 + blank.shape[-1])
        host = torch.empty(size, dtype=torch.int64, pin_memory=self._buffer.is_cuda)
        host.numpy()[..., 0], host.numpy()[..., 1:] = 0, blank
        return host

    @contextmanager
    def _precision(self) -> Iterator[None]:
        device = self._buffer.device.type
        autocast = torch.autocast(device, torch.bfloat16, self.placement.bf16, cache_enabled=False)
        with autocast, sdpa_kernel(self.placement.attention(self.model.shape.seq_len)):
            yield

    def _losses(self, batch: Batch) -> Tensor:
        with self._precision():
            return self.model(batch)

    def _mean_losses(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each individual's mean over their sequences that have labels; each sequence's loss and labels."""
        batch = self._objective(rows.flatten(0, 1)[..., 1:], rows.flatten(0, 1).flatten(1)[:, 0])
        losses_BK = self._losses(batch).view(rows.shape[:2])
        labels_BK = (batch.labels_BK != NO_LABEL).sum(1).view_as(losses_BK)
        return losses_BK.sum(1) / (labels_BK > 0).sum(1).clamp(min=1), losses_BK.detach(), labels_BK

    def _add(self, rows: Tensor) -> None:
        losses_B, losses_BK, labels_BK = self._mean_losses(rows)
        tallied = len(self.tallies) > 0
        norms_B = self._engine.backward(losses_B, rows.shape[1], return_norms=tallied)
        if tallied and norms_B is not None:
            labels_B = labels_BK.sum(1)
            tallies = [(losses_BK * labels_BK).sum(1), labels_B, norms_B > self._clip_norm, labels_B > 0]
            self.tallies += torch.stack(tallies).sum(1)

    def _pin(self) -> None:
        if isinstance(self._engine, TransformerClipper):
            with torch.compiler.set_stance("force_eager"):
                losses_B = self._mean_losses(self._host_rows(1).to(self._buffer.device))[0]
                self._engine.pin(losses_B, self._recipe.sequences_per_step, self.microbatch, self.model.jit)
        self._pinned_size = self.microbatch

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Record one microbatch for replay. The warm-up compiles, on a side stream as capture requires."""
        rows = self._host_rows(self.microbatch).to(self._buffer.device)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            # cuBLAS makes its workspaces now. Later they would lie in a large segment, and keep all of it.
            with torch.compiler.set_stance("force_eager"):
                self._add(rows[:1])
            for _ in range(2):
                torch.cuda.reset_peak_memory_stats()
                self._add(rows)
        needed = int(_SLACK * (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()))
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes CUDA calls of its own, which the default mode would reject.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            # A graph never gives memory back. Within one segment, what the activations free merges and holds
            # the examples' larger gradients; in a segment each, it would lie idle.
            torch.empty(needed, dtype=torch.uint8, device=rows.device)
            self._add(rows)
        return graph, rows


def buckets(lengths_BK: NDArray[np.int64], seq_len: int) -> Iterator[tuple[NDArray[np.intp], int, int]]:
    """For each bucket: who is in it, and the number of rows and the width that hold all of their text.

    `lengths_BK` has each individual's sequences, with 0 for a blank one. Both sizes take a few fixed
    values and follow from those sequences alone, so no one changes how another's gradient is computed.
    """
    most = lengths_BK.shape[1]
    unit = _NARROWEST * -(-seq_len // (_BUCKET_WIDTHS * _NARROWEST))
    widths_B = np.minimum(unit * -(-np.maximum(lengths_BK.max(1), 1) // unit), seq_len)
    used_B = np.maximum(((lengths_BK > 0) * np.arange(1, most + 1)).max(1), 1)
    rows_B = np.minimum(2 ** np.ceil(np.log2(used_B)).astype(np.int64), most)
    for rows, width in sorted(set(zip(rows_B.tolist(), widths_B.tolist(), strict=True)), reverse=True):
        yield np.flatnonzero((rows_B == rows) & (widths_B == width)), rows, width


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import config
    from torch._dynamo.exc import ShortenTraceback

    compiled = torch.compile(function, dynamic=False, fullgraph=True)

    def call(*arguments: Any) -> Any:
        # One function meets each layer's shape, and each model's in a reused process. The limits hold for
        # one thread, and a reused Ray actor gives each run a new one.
        try:
            with config.patch(recompile_limit=4096, accumulated_recompile_limit=4096):
                return compiled(*arguments)
        except ShortenTraceback as error:  # the parent of every failure of the compiler's backend
            if is_out_of_memory(error):
                raise
            reason = str(error).partition("\n\n")[0].replace("\n", " ")[:400].rstrip(".")
            switch = setting("execution.compile", False)
            raise RunError(
                f"The step cannot be compiled here: {reason}. Compiling needs a C compiler (C++ for a CPU) "
                f"and Python's headers. Install them, or do without, with {switch}."
            ) from error

    return call


def loss_has_diverged(loss: float | None, shape: ModelSpec, slack: float) -> bool:
    """Whether a loss is not finite, or is more than twice that of a blind guess."""
    return loss is None or not loss <= 2 * (head_of(shape).blind_loss(shape) + slack)


def made_up_tokens(size: tuple[int, int], shape: ModelSpec, special: Special) -> NDArray:
    ordinary = np.setdiff1d(np.arange(shape.vocab_size), special.all, assume_unique=True)
    return np.random.default_rng(0).choice(ordinary, size)


def made_up_rows(count: int, shape: ModelSpec, special: Special, hostile: bool = False) -> NDArray[np.int32]:
    """Sequences of full length as the model's objective takes them, with as many labels as can be.

    Hostile ones repeat one token, so that the gradients of all positions, rows and tied weights line up.
    """
    size = (count, shape.seq_len)
    ids_BS = np.full(size, made_up_tokens((1, 1) if hostile else size, shape, special), np.int32)
    if shape.labels:
        labels_BS = np.full_like(ids_BS, NO_LABEL)
        labels_BS[:, -1] = ids_BS[:, -1] % len(shape.labels)
        return np.stack([ids_BS, labels_BS], 1)
    if shape.ends:
        return np.stack([ids_BS, np.roll(ids_BS, -1, 1)], 1)
    ids_BS[:, 0], ids_BS[:, -1] = special.cls, special.sep
    return ids_BS
