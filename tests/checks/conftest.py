import pydoc_data.topics

import pytest

from dp_sweeps import api


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Real English: the language reference that ships with Python."""
    path = tmp_path_factory.mktemp("text") / "topics.txt"
    path.write_text("\n".join(pydoc_data.topics.topics.values())[:200_000], encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def data(text):
    return api.prepare(text, text.parent / "data", public=True, seq_len=12, vocab_size=200)["path"]


@pytest.fixture(scope="session")
def sensitive(text, data):
    messages, out = text.parent / "messages.txt", text.parent / "sensitive"
    messages.write_text("".join(f"My appointment is in room {room}.\n" for room in range(50)))
    api.prepare(messages, out, public=False, one_record_each=True, seq_len=12, tokenizer=data)
    return out
