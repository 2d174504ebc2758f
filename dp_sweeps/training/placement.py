"""Where and how a worker computes: the automatic values of `Execution`, settled for this machine."""

import ctypes
import math
import os
import platform
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch.nn.attention import SDPBackend

from dp_sweeps.clipping.sliced_logits import MOST_LOGITS
from dp_sweeps.spec import InputError, RunError
from dp_sweeps.spec.run import Execution, Recipe, state_bytes
from dp_sweeps.spec.shape import ModelSpec

# All but cuDNN's. Under a mask, its gradient can be NaN at lengths of 64 modulo 128 (pytorch issue 196678),
# and such an example would count as zero in silence.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
USE_LESS_MEMORY = "Choose a smaller model or fewer bands, or train an adapter."
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
_CPU_MICROBATCH_BYTES = 200e6
_LEAST_BF16_WIDTH = 512  # On a CPU, a narrower model loses as much to conversions as its products gain.
_MOST_PLAIN_ATTENTION = 256  # tokens. Up to there, a CPU's fused attention is the slower one in bf16.
_GPU_MICROBATCH_TOKENS = 131_072  # enough to fill a large GPU even at BertTiny's width


@dataclass(frozen=True)
class Placement:
    device: torch.device
    engine: str
    bf16: bool
    compiled: bool
    cuda_graphs: bool
    microbatch: int | None
    gpu_share: float
    bf16_if_large: bool = False  # whether this is a CPU with bf16 instructions, and the precision is open

    @classmethod
    def of(cls, execution: Execution) -> Self:
        cuda = execution.device != "cpu" and has_gpu()
        if execution.device == "cuda" and not cuda:
            raise InputError("device is 'cuda', but torch finds no GPU here.")
        native_bf16 = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        if cuda and execution.precision == "bf16" and not native_bf16:
            raise InputError(f"{torch.cuda.get_device_name()} has no bf16. Set precision to float32.")
        cpu_bf16 = not cuda and torch.cpu.get_capabilities().get("avx512_bf16", False)
        ours = execution.engine != "opacus"  # Opacus's hooks neither compile nor replay
        return cls(
            device=torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu"),
            engine=execution.engine,
            bf16=execution.precision == "bf16" if execution.precision else native_bf16,
            compiled=ours and (cuda if execution.compile is None else execution.compile),
            cuda_graphs=ours and cuda and execution.cuda_graphs,
            microbatch=execution.microbatch,
            gpu_share=execution.gpus_per_worker,
            bf16_if_large=cpu_bf16 and not execution.precision,
        )

    def suiting(self, shape: ModelSpec) -> Self:
        """Turn off compiling and CUDA graphs for Hugging Face's own code, unless it is a compiled Llama.

        A large Llama with an adapter gets bf16 on a CPU that has it, since its frozen products take the time.
        """
        if not shape.runs_their_code or (shape.compiles and self.compiled):
            return self
        bf16 = self.bf16 or (shape.compiles and bool(shape.rank) and self.rounds(shape.width))
        return replace(self, compiled=False, cuda_graphs=False, bf16=bf16)

    def rounds(self, width: int) -> bool:
        """Whether this is a CPU on which a Llama of that width is quicker in bf16."""
        return self.bf16_if_large and width >= _LEAST_BF16_WIDTH

    def attention(self, seq_len: int) -> list[SDPBackend]:
        is_slow = self.bf16 and self.device.type == "cpu" and seq_len <= _MOST_PLAIN_ATTENTION
        return [SDPBackend.MATH] if is_slow else ATTENTION

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    @property
    def memory_bytes(self) -> float:
        """This worker's share of its GPU's memory, or all of the machine's."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory * self.gpu_share
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def example_bytes(self, recipe: Recipe) -> float:
        """Activations and gradients: about 24 widths a token in each block, and three sets of logits."""
        shape = recipe.shape
        logits = 0 if shape.labels else recipe.mask_rate * shape.vocab_size
        values = recipe.sequences_per_step * shape.seq_len * (24 * shape.layers * shape.width + 3 * logits)
        whole_gradient = self.engine == "opacus" and shape.tied
        return 4 * (values + (shape.trained_params if whole_gradient else 0))

    def state_bytes(self, recipe: Recipe, bands: int) -> int:
        shape = recipe.shape
        each = 6 if self.device.type == "cuda" else 4
        each_frozen = 2 if self.bf16 and shape.runs_their_code else each  # See `model_of`.
        return state_bytes(shape.params, shape.trained_params, recipe.optimizer, bands, each, each_frozen)

    def check_fits(self, recipe: Recipe, bands: int) -> None:
        """Refuse a run that is too large. On a CPU, a process that tried would be killed without a word."""
        needed = self.state_bytes(recipe, bands)
        if needed > 0.9 * self.memory_bytes:
            held = f"{recipe.shape.name} and its optimizer"
            if bands > 1:
                held = f"With {bands} bands, the noise's history and the model"
            sizes = f"{needed / 1e9:,.1f} of the device's {self.memory_bytes / 1e9:,.1f} GB"
            raise InputError(f"{held} take {sizes}. {USE_LESS_MEMORY}")

    def microbatch_for(self, recipe: Recipe, examples: int, bands: int = 1) -> int:
        """A size that divides a worker's `examples` into equal microbatches that should fit."""
        if self.microbatch:
            return min(self.microbatch, examples)
        shape = recipe.shape
        each = self.example_bytes(recipe)
        if self.device.type == "cuda":
            spare = 0.7 * self.memory_bytes - self.state_bytes(recipe, bands)
            most = min(spare / each, _GPU_MICROBATCH_TOKENS / (shape.seq_len * recipe.sequences_per_step))
        else:
            # Small microbatches stay in the cache; but each one also walks through all the parameters.
            most = max(_CPU_MICROBATCH_BYTES, 16 * shape.trained_params, 8 * shape.params) / each
        if shape.compiles:  # More logits would be computed several times. The margin is for their padding.
            logits = (
                recipe.sequences_per_step * (recipe.mask_rate * shape.seq_len + 4) * (shape.vocab_size + 8)
            )
            most = min(most, MOST_LOGITS[self.device.type] / logits)
        return math.ceil(examples / math.ceil(examples / max(1, int(most))))


def has_gpu() -> bool:
    """Whether torch can use a GPU. One that the driver lists and CUDA cannot start is an error."""
    if torch.cuda.is_available():
        return True
    if torch.cuda.device_count():  # This asks NVML, which answers under any driver.
        raise InputError(
            f"This machine has a GPU, but this build of torch, for CUDA {torch.version.cuda}, cannot start "
            "it. Most often the NVIDIA driver is too old: `nvidia-smi` shows the newest CUDA that it runs. "
            "Update it, install a torch built for that CUDA, or set the device to cpu."
        )
    return False


def is_out_of_memory(error: BaseException | None) -> bool:
    """The compiler wraps this error in its own. The CPU and CUDA's libraries say it only in a message."""
    if error is None or isinstance(error, InputError | RunError):
        return False
    worded = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    own = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return own or worded or is_out_of_memory(error.__cause__ or error.__context__)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it unmaps each, and every step faults its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from <malloc.h>
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
