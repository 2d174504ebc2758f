import json
import random
from types import SimpleNamespace

import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dp_sweeps import api
from dp_sweeps.private_run import worker
from tests.fine_tuning import starts
from tests.private.conftest import mlflow_uri  # noqa: F401

WORDS = ["user", "assistant", "card", "lost", "stolen", "pay", "late", "fee", "my", "is", "sorry", "thanks"]
SPECIAL = ["<pad>", "<unk>", "<s>", "</s>", "<turn>", "<end>"]
TEMPLATE = (
    "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)
TOPICS = {"Card": ["card", "lost", "stolen"], "Payment": ["pay", "late", "fee"], "Praise": ["thanks"]}


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """The folder of a tiny model of some kind, with a tokenizer of whole words and a chat template."""
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(SPECIAL + WORDS)}, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece()
    backend.add_special_tokens(SPECIAL)
    roles = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "<end>"}
    root = tmp_path_factory.mktemp("weights")

    def folder(kind):
        if not (root / kind).exists():
            starts.saved(
                kind,
                root / kind,
                vocab_size=len(SPECIAL + WORDS),
                eos_token_id=5,
                max_position_embeddings=512,
            )
            PreTrainedTokenizerFast(
                tokenizer_object=backend, chat_template=TEMPLATE, **roles
            ).save_pretrained(root / kind)
        return str(root / kind)

    return folder


def write_records(path, people, unlike=None):
    """Each has a labelled question, and a chat in which it is answered. Person n has n % 4 + 1 records.

    None has a question of the file `unlike`.
    """
    taken = {json.loads(line)["text"] for line in unlike.read_text().splitlines()} if unlike else set()
    draws = random.Random(0)
    with path.open("w") as file:
        for person in range(people):
            for _ in range(person % 4 + 1):
                text = None
                while text is None or text in taken:
                    label = draws.choice(list(TOPICS))
                    text = " ".join(["my", *draws.choices(TOPICS[label], k=draws.randint(1, 4))])
                messages = [{"role": "user", "content": text}, {"role": "assistant", "content": "sorry is"}]
                print(
                    json.dumps({"person": person, "text": text, "label": label, "messages": messages}),
                    file=file,
                )
    return path


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("records") / "records.jsonl", 300)


@pytest.fixture
def job(weights, records, tmp_path, mlflow_uri, monkeypatch):  # noqa: F811
    """Prepare the records as sensitive text and others as public text, and train."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri)
    draws = random.Random(0)
    monkeypatch.setattr(
        worker, "secrets", SimpleNamespace(token_bytes=draws.randbytes, randbits=draws.getrandbits)
    )

    def job(kind, columns, model, merge=False, **settings):
        options = {"tokenizer": weights(kind), "seq_len": 18, **columns}
        data = api.prepare(records, tmp_path / "sensitive", public=False, user_column="person", **options)
        few = write_records(tmp_path / "few.jsonl", 24, unlike=records)
        public = api.prepare(few, tmp_path / "public", public=True, **options)
        spec = {
            "epsilon": 30,
            "delta": 1e-4,
            "batch_size": 60,
            "steps": 30,
            "log_every": 30,
            "learning_rate": 0.05,
        }
        spec |= {"model": {"pretrained": weights(kind), **model}, "execution": {"device": "cpu"}} | settings
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
        return api.train(
            tmp_path / "spec.yaml", data, eval_data=public, merge=merge, workspace=tmp_path / "ws"
        )

    return job
