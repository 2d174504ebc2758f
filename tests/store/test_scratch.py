import subprocess
import sys

from dp_sweeps.store.files import cache_folder, names_under, scratch_folder

HOLDER = """
from dp_sweeps.store.files import scratch_folder
with scratch_folder() as folder:
    (folder / "tokens").write_text("secret")
    print(flush=True)
    input()
"""


def test_what_a_killed_process_left_is_removed_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("DP_SWEEPS_CACHE", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline()
        with scratch_folder() as outer, scratch_folder():
            assert outer.is_dir()
        holder.kill()
    assert len(list(tmp_path.rglob("tokens"))) == 1
    assert not names_under(cache_folder())


def test_the_copies_that_an_earlier_release_kept_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("DP_SWEEPS_CACHE", str(tmp_path))
    kept = ["overlap/id.key", "s3/mlflow-0123.db", "s3/public/0123/tokens-00000.bin"]
    for name in [*kept, "s3/datasets/0123/tokens-00000.bin", "s3/fetching/4567/tokens-00000.bin"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    cache_folder()
    assert sorted(names_under(tmp_path)) == kept
