import csv
import random

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests.api.test_auto import set_pace
from tests.jobs.conftest import TOPICS, weights  # noqa: F401
from tests.private.conftest import mlflow_uri  # noqa: F401

# ruff: noqa: F811

SECRET = "pin zebra quartz violet"
CHANNELS = {"web": "my", "phone": "sorry"}  # the word that each channel's texts begin with


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """Every word of the tests' texts is one token, and so a tiny model learns them in seconds."""
    words = [*TOPICS, *CHANNELS, *CHANNELS.values(), *SECRET.split(), "channel", "text", "User", "Assistant"]
    words += [word for each in TOPICS.values() for word in each]
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([f"{word} {word}" for word in words] * 2, special_tokens=["<end>"])
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<end>").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def asked(tokenizer, weights, tmp_path, mlflow_uri, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    monkeypatch.setenv("DP_SWEEPS_CACHE", str(tmp_path / "cache"))
    set_pace(monkeypatch, 1e-4)
    generator = {"models": "1x32", "tokenizer": tokenizer, "public_tokenizer": True, "seq_len": 16}
    return generator | {"judge": weights("bert"), "epsilon": 8, "flops": 2.5e10, "yes": True}


def write_tickets(people, planted=0):
    """2% of the people give praise, and a quarter of all phone. One more person repeats the secret."""
    draws = random.Random(0)
    with open("tickets.csv", "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["customer", "text", "topic", "channel", "address"])
        for person in range(people):
            topic = "Praise" if person % 50 == 0 else ("Card", "Payment")[person % 2]
            for _ in range(1 + person % 3):
                channel = "phone" if draws.random() < 0.25 else "web"
                text = " ".join([CHANNELS[channel], *draws.choices(TOPICS[topic], k=draws.randint(2, 6))])
                rows.writerow([f"c{person}", text, topic, channel, f"{person} Mill Lane"])
        rows.writerows([["talker", SECRET, "Card", "web", ""]] * planted)
    return "tickets.csv"
