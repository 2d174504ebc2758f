import pytest

from dp_sweeps.api import InputError, sweep
from dp_sweeps.spec import parse_count, parse_number
from dp_sweeps.spec.files import EXAMPLES, read_sweep
from dp_sweeps.spec.shape import shape_named
from tests.command import cli_error, cli_json
from tests.tiny import runs_at

# tests/fine_tuning/from_the_hub.py runs these, which need a download.
HUB_SPECS = "banking77", "chats", "pythia"

CLEAN = """\
data: text
models: [BertTiny, 2x96]
noise_batch_ratios: [0, 2^-10]
learning_rates: [0.001]
batch_size: 1024
steps: 10000
execution: {device: cpu}
"""
TYPED = """\ufeff# my sweep\r
\r
Data: text\r
MODELS: BertTiny, 2x96\r
noise-batch-ratios:\r
  - 0\r
  - 2**-10\r
  - 0.0\r
Learning Rates: 1e-3\r
batch_size: 1,024\r
steps: 10k\r
seeds:\r
execution:\r
  Device: CPU\r
"""


@pytest.fixture
def read(tmp_path):
    def read(text, overrides=None):
        (tmp_path / "grid.yaml").write_bytes(text.encode())
        return read_sweep(str(tmp_path / "grid.yaml"), overrides or {})

    return read


def test_a_spec_as_people_type_it_equals_a_clean_one(read):
    assert read(TYPED) == read(CLEAN)
    assert read(CLEAN).name == "grid"


def test_overrides_are_yaml_and_reach_nested_keys(read):
    given = {
        "execution.workers": "2",
        "seeds": "[1, 010]",
        "data": "a: #b",
        "learning-rates": {"low": 1, "high": 2},
    }
    spec = read(CLEAN, given)
    assert (spec.execution.workers, spec.execution.device) == (2, "cpu")
    assert (spec.seeds, spec.data, spec.rates_per_cell) == ([1, 10], "a: #b", 3)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("seed: 1", "unknown key 'seed'. Did you mean 'seeds'?"),
        (
            "schedule: {warmup: 1, decay_steps: 5}",
            "schedule: unknown key 'warmup'. Did you mean 'warmup_steps'?",
        ),
        ("Steps: 5", "'steps' is given twice, the second time on line 8"),
        ("clip_norms: [1, -1]", "clip_norms.1: Input should be greater than 0"),
        ("clip_norms: []", "clip_norms: List should have at least 1 item"),
        ("mask_rate: 15%", "'15%' is not a finite number"),
        ("name: ../up", "cannot name a sweep"),
        ("seeds: &loop [*loop]", "recursive"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "repeats its"),
        ("? [a]\n: 1", "not valid YAML"),
        ("seeds: " + "[" * 2000, "nested too deeply"),
        ("note:\n" + "- " * 2000, "nested too deeply"),
        ("clip_norms: [0,001, 0,004]", "'0,001' seems to have a decimal comma. Write 0.001"),
        ("clip_norms: [1,5, 2]", "'1,5' seems to have a decimal comma"),
        ("clip_norms: [1,0,5]", "'0,5' seems to have a decimal comma"),
        ("clip_norms: 0,5; 1,5", "'0,5' seems to have a decimal comma"),
        ("clip_norms:\n- 2,5e-1", "'2,5e-1' seems to have a decimal comma"),
        ("mask_rate: 0,2", "'0,2' seems to have a decimal comma"),
        ("adaptive: {compute_fraction: 0,5}", "'0,5' seems to have a decimal comma"),
        ("seeds: [1", "not valid YAML"),
        ("note: " + "x" * 100_000, "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(read, more, message):
    with pytest.raises(InputError) as refusal:
        read(CLEAN + more)
    assert message in str(refusal.value)


def test_commas_without_spaces_still_part_a_list(read):
    spec = read(
        CLEAN, {"seeds": "[0,1]", "clip_norms": "1,10,100", "noise_batch_ratios": "[0,0.5,2^-8,1e-3]"}
    )
    assert (spec.seeds, spec.clip_norms) == ([0, 1], [1, 10, 100])
    assert spec.noise_batch_ratios == [0, 0.5, 2**-8, 1e-3]
    assert read(CLEAN, {"noise_batch_ratios": "0,1e-3"}).noise_batch_ratios == [0, 1e-3]
    with pytest.raises(InputError, match="decimal comma"):
        read(CLEAN, {"noise-batch-ratios": "0,001"})


def test_an_alias_a_comment_and_a_quoted_null_keep_their_meaning(read):
    spec = read(CLEAN + "clip_norms: &both\n- 1  # not 0,5\n- 2\nseeds: *both\nnote: 'null'\nlog_every: null")
    assert (spec.clip_norms, spec.seeds, spec.note, spec.log_every) == ([1, 2], [1, 2], "null", None)


def test_a_grid_past_the_limit_is_refused(read):
    with pytest.raises(InputError, match="limit is 100,000"):
        read(CLEAN, {"seeds": list(range(1000)), "clip_norms": list(range(1, 100))})


def test_opacus_gets_an_untied_model_or_a_reason(read):
    assert not read(CLEAN, {"execution.engine": "Opacus"}).shapes(100, 16)[0].tied
    with pytest.raises(InputError, match="tied"):
        read(CLEAN, {"execution.engine": "opacus", "tied": "yes"})


def test_a_runs_name_is_stable_and_ignores_how_it_is_executed(read):
    def name(overrides):
        spec = read(CLEAN, overrides)
        return runs_at(spec, "abc", spec.shapes(30522, 512)[0], 2**-10, 1, 2**-8)[0].id

    # Workspaces find their finished runs by this name.
    assert name({}) == name({"execution.workers": 4, "name": "other", "models": "2x96"}) == "d2f87a979bd6e27d"
    changes = [{"seeds": 1}, {"steps": 9999}, {"variant": "rotary"}, {"mask_rate": 0.2}, {"batch_size": 512}]
    assert len({name(change) for change in [{}, *changes]}) == 6


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.yaml")} - {*HUB_SPECS}))
def test_every_shipped_spec_has_a_dry_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = sweep(name, dry_run=True)
    assert result["runs"] == sum(model["runs"] for model in result["models"]) > 0
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_papers_grid(tmp_path):
    result = cli_json("sweep", "paper", "--dry-run", "--set", "models=Tiny,Base", cwd=tmp_path)
    params = shape_named("BertTiny").params + shape_named("BertBase").params
    assert result["runs"] == 2 * 19 * 3
    assert result["flops"] == pytest.approx(6 * params * 1024 * 512 * 128_000 * 19 * 3)
    assert "Did you mean 'BertTiny'?" in cli_error("sweep", "paper", "--dry-run", "--set", "models=BertTinny")


@pytest.mark.parametrize(
    ("typed", "value"), [("1e7", 1e7), ("10M", 1e7), ("2^-15", 2**-15), (" 1.5k ", 1500)]
)
def test_numbers_as_people_type_them(typed, value):
    assert parse_number(typed) == value


@pytest.mark.parametrize("typed", ["nan", "inf", "2^9999", "1.5", "1,5", ""])
def test_what_is_not_a_count_is_refused(typed):
    with pytest.raises(InputError):
        parse_count(typed)
