import pytest

from dp_sweeps.store import files
from dp_sweeps.store.files import names_under, publish_folder, staging_folder


def publish(out, inside):
    with staging_folder(out, inside=inside) as built:
        (built / "part").mkdir()
        for name in ("a-marker", "part/b", "c"):
            (built / name).write_text("new")
        publish_folder(built, out, "a-marker", obsolete=["old"])


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "old").write_text("old")
    return tmp_path / "out"


@pytest.mark.parametrize("inside", [False, True])
def test_only_the_new_files_remain(out, inside):
    folder = out.stat().st_ino
    publish(out, inside)
    assert sorted(names_under(out.parent)) == ["out/a-marker", "out/c", "out/part/b"]
    assert (out.stat().st_ino == folder) == inside


def test_the_marker_is_absent_until_every_other_file_has_arrived(out, monkeypatch):
    seen = []
    move = files._move
    monkeypatch.setattr(
        files, "_move", lambda *given: (move(*given), seen.append((out / "a-marker").exists()))
    )
    publish(out, inside=True)
    assert seen == [False, False, True]
