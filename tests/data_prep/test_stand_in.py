import json

import pytest

from dp_sweeps.data.stand_in import set_aside
from dp_sweeps.spec import InputError


def test_no_record_is_both_public_and_set_aside(tmp_path):
    records = [f"record {number}" for number in range(300)]
    (tmp_path / "in.txt").write_text("\n".join(records * 2))
    outputs = tmp_path / "public.jsonl", tmp_path / "messages.jsonl"
    set_aside([tmp_path / "in.txt"], None, *outputs)
    public, messages = (
        {json.loads(line)["text"] for line in path.read_text().splitlines()} for path in outputs
    )
    assert public | messages == set(records)
    assert not public & messages
    assert 70 < len(messages) < 130


def test_too_little_text_is_refused_and_writes_nothing(tmp_path):
    (tmp_path / "in.txt").write_text("one\ntwo\n")
    with pytest.raises(InputError, match="too little text"):
        set_aside([tmp_path / "in.txt"], None, tmp_path / "public.jsonl", tmp_path / "messages.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]
