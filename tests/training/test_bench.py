"""What `bench` reports. How fast anything is belongs to `bench` itself, not to a test."""

import subprocess
import sys

import pytest

from dp_sweeps.api import InputError, bench
from dp_sweeps.spec.shape import shape_named

SMALL = {"seq_len": 16, "vocab_size": 100, "batch_size": 8, "steps": 1, "device": "cpu"}


def test_a_row_for_each_model_and_engine():
    rows = bench(["1x16", "2x16"], **SMALL)["results"]
    engines = ["one-pass", "opacus", "non-private"]
    assert [(row["model"], row["engine"]) for row in rows] == [
        (m, e) for m in ("1x16", "2x16") for e in engines
    ]
    assert rows[0]["params"] == shape_named("1x16", vocab_size=100, seq_len=16).params
    assert all(row["microbatch"] in (1, 2, 4, 8) and row["peak_bytes"] > 16 * row["params"] for row in rows)


def test_memory_follows_the_microbatch():
    small, large = (
        bench(["1x16"], engines=["one-pass"], microbatch=n, **SMALL)["results"][0] for n in (2, 8)
    )
    fixed = 20 * small["params"]  # the weights, their sum, two moments and the noise that is being drawn
    assert (large["peak_bytes"] - fixed) / (small["peak_bytes"] - fixed) == pytest.approx(4, rel=0.15)


def test_bands_add_their_history_to_a_private_engines_memory():
    plain, banded = (
        bench(["1x16"], engines=["one-pass", "non-private"], microbatch=4, bands=n, **SMALL)["results"]
        for n in (1, 16)
    )
    added = [more["peak_bytes"] - less["peak_bytes"] for less, more in zip(plain, banded, strict=True)]
    assert added == pytest.approx([15 * 4 * plain[0]["params"], 0], rel=0.05)
    assert [row["history_share"] for row in (*plain, banded[1])] == [0, 0, 0]
    with pytest.raises(InputError, match=r"`bands`: .* 1"):
        bench(bands=0)


def test_an_unknown_engine_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'one-pass'"):
        bench(engines=["onepass"])


def test_it_runs_where_ray_and_mlflow_are_not_installed():
    absent = dict.fromkeys(["ray", "mlflow", "optuna", "dp_accounting", "opacus"])
    program = f"import sys; sys.modules.update({absent}); from dp_sweeps.cli.main import app; app()"
    arguments = ["bench", "1x16", "--seq-len=8", "--vocab-size=50", "--engine=one-pass", "--device=cpu"]
    arguments += ["--bands=4"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "examples/s" in done.stdout


def test_the_default_models_include_a_decoder():
    rows = bench(engines=["one-pass"], microbatch=8, **SMALL)["results"]
    assert [row["model"] for row in rows] == ["BertTiny", "BertMini", "DecoderTiny"]
    assert rows[2]["params"] == 100 * 128 + 2 * (12 * 128**2 + 13 * 128) + 2 * 128
