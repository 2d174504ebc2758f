"""Where a GPU's surroundings fail, shown with stand-ins for the compiler and the driver."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import config
from torch._dynamo.exc import BackendCompilerFailed

from dp_sweeps.spec import InputError, RunError
from dp_sweeps.spec.run import Execution
from dp_sweeps.training.placement import Placement
from tests import tiny

JOB = tiny.job(tiny.shape())


def compiling(monkeypatch, before):
    """In place of the compiler, `before` is called ahead of each compiled function."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *given: before() or function(*given))
    return tiny.trainer(JOB, compile=True, microbatch=8)


def test_running_out_of_memory_while_compiling_halves_the_microbatch(monkeypatch):
    def autotune():
        try:
            if trainer.microbatch > 2:
                raise torch.OutOfMemoryError
        except torch.OutOfMemoryError as error:
            raise BackendCompilerFailed(autotune, error, None) from None  # as Dynamo does

    trainer = compiling(monkeypatch, autotune)
    assert tiny.error(trainer.gradient(JOB, 1), tiny.mean_gradient(trainer, JOB, 1)) < 1e-4
    assert trainer.microbatch == 2


def test_a_missing_compiler_is_named_with_its_remedy(monkeypatch):
    def build():
        if torch._dynamo.eval_frame._stance.stance != "force_eager":
            raise BackendCompilerFailed(build, RuntimeError("Failed to find C compiler."), None)

    with pytest.raises(RunError, match=r"Failed to find C compiler\. .*execution\.compile"):
        compiling(monkeypatch, build).gradient(JOB, 1)


def test_a_trainer_that_another_thread_reuses_may_still_recompile(monkeypatch):
    limits = set()
    trainer = compiling(
        monkeypatch, lambda: limits.update([config.recompile_limit, config.accumulated_recompile_limit])
    )
    for step in (1, 2):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(trainer.gradient, JOB, step).result()
    assert limits == {4096}


def test_attention_never_goes_to_cudnn(monkeypatch):
    allowed, attention = set(), F.scaled_dot_product_attention

    def watched(*given, **options):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*given, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    tiny.trainer(JOB).gradient(JOB, 1)
    assert allowed == {False}


def test_a_gpu_whose_driver_is_too_old_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(InputError, match="driver is too old"):
        Placement.of(Execution())
    assert Placement.of(Execution(device="cpu")).device_name == "cpu"
