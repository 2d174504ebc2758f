"""`generate` and `evaluate`, on what `train` exports for each kind of text."""

import json
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import yaml
from peft import PeftModel
from sklearn.metrics import f1_score
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline
from typer.testing import CliRunner

from dp_sweeps import api
from dp_sweeps.api.results import EvaluateResult, GenerateResult
from dp_sweeps.cli.main import app
from dp_sweeps.commands.evaluate import EvaluateCommand
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.generation.decoding import Decoder
from dp_sweeps.store.files import cache_folder
from tests.api.shapes import check
from tests.fine_tuning.starts import saved

TEXTS = {"Code": "the class is an object", "prose, mostly": "if not in a", "other": "for this"}
LABELS = {"label_column": "label", "labels": list(TEXTS)}
TEMPLATE = (
    "{% for m in messages %}[CLS]{{ m.role }}: {{ m.content }}[SEP]{% endfor %}"
    "{% if add_generation_prompt %}[CLS]assistant:{% endif %}"
)
V1_MASKED = next((Path(__file__).parents[1] / "stored/v1/registered/private-model/artifacts").iterdir())


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(result):
    return [json.loads(line) for line in Path(result["path"]).read_text().splitlines()]


def loaded(chat, home):
    """The adapter and its tokenizer, by stock libraries alone."""
    base = AutoModelForCausalLM.from_pretrained(home / "llama")
    return PeftModel.from_pretrained(base, chat["model"]), AutoTokenizer.from_pretrained(chat["model"])


@pytest.fixture(autouse=True)
def _own_workspace(home, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(home)  # An adapter finds its base in the current folder.
    monkeypatch.setenv("DP_SWEEPS_WORKSPACE", str(tmp_path_factory.mktemp("workspace")))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def trained(home):
    """Trains with so little noise that a few steps teach a tiny model its three texts."""

    def trained(name, rows, columns, **spec):
        file = written(home / f"{name}.jsonl", rows)
        held_out = written(home / "held-out.jsonl", rows[:-1])
        held_out.write_text(held_out.read_text().replace("it is", "is it"))  # so that it is other text
        public = api.prepare(held_out, home / f"{name}-public", public=True, seq_len=48, **columns)
        spec = {
            "epsilon": 50,
            "delta": 1e-4,
            "batch_size": len(rows),
            "steps": 2,
            "learning_rate": 0.02,
        } | spec
        spec |= {"sampling": "deterministic", "log_every": spec["steps"], "execution": {"device": "cpu"}}
        (home / "spec.yaml").write_text(yaml.safe_dump(spec))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_STATE_HOME", str(home / f"{name}-state"))  # Two models learn the same text.
            declared = {"public": False, "one_record_each": True, "accept_doubts": True}
            sensitive = api.prepare(file, home / f"{name}-data", seq_len=48, **declared, **columns)
            # A new MLflow store takes many seconds.
            for slow in ("publish.register_model", "driver.log_progress"):
                patch.setattr(f"dp_sweeps.private_run.{slow}", lambda *_: (None, []))
            draws = random.Random(0)
            seeded = SimpleNamespace(token_bytes=draws.randbytes, randbits=draws.getrandbits)
            patch.setattr("dp_sweeps.private_run.worker.secrets", seeded)
            return api.train(home / "spec.yaml", sensitive, eval_data=public, workspace=home / name)

    return trained


@pytest.fixture(scope="module")
def start(home, data):
    def start(kind):
        vocab_size = Dataset.open(data).manifest.vocab_size
        return saved(kind, home / kind, vocab_size, data, max_position_embeddings=64)

    return start


@pytest.fixture(scope="module")
def by_label(trained, data):
    rows = [{"text": text, "label": label} for label, text in TEXTS.items()] * 40
    settings = {
        "model": "1x32",
        "variant": "decoder",
        "steps": 60,
        "schedule": {"warmup_steps": 0, "decay_steps": 200},
    }
    return trained("by-label", rows, {"tokenizer": data, **LABELS}, **settings)


@pytest.fixture(scope="module")
def chat(trained, start):
    config = Path(start("llama"), "tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TEMPLATE}))
    rows = [
        {"messages": turns(*[text, "it is"] * (1 + n % 2))} for n, text in enumerate([*TEXTS.values()] * 4)
    ]
    columns = {"tokenizer": config.parent, "messages_column": "messages"}
    return trained("chat", rows, columns, model={"pretrained": str(config.parent), "lora": {"rank": 2}})


@pytest.fixture(scope="module")
def classifier(trained, start, data):
    rows = [{"text": text, "label": label} for label, text in TEXTS.items()] * 40
    model = {"pretrained": start("bert"), "lora": {"rank": 2}}
    return trained("classifier", rows, {"tokenizer": data, **LABELS}, model=model, steps=12)


@pytest.fixture(scope="module")
def mixed(home):
    """Texts of many lengths, on which a classifier's answers vary."""
    words = " ".join(TEXTS.values()).split()
    rows = [{"text": " ".join(words[n % 11 :][: 1 + n % 5]), "label": [*TEXTS][n % 7 % 3]} for n in range(44)]
    return written(home / "mixed.jsonl", rows)


def test_each_label_gets_its_own_text_which_stops_by_itself(by_label, data, tmp_path):
    seen = []
    result = api.generate(
        by_label, 7, tmp_path / "a.jsonl", temperature=0, batch_size=4, progress=seen.append
    )
    check(result, GenerateResult)
    each = [{"text": text, "label": label, "cut_short": False} for label, text in TEXTS.items()]
    assert read(result) == (each * 3)[:7]
    assert (result["count"], result["cut_short"], [*result["labels"].values()]) == (7, 0, [3, 2, 2])
    assert seen == [0, 4, 7]
    assert api.account(statement=result["statement"])["epsilon"] == by_label["epsilon"] == result["epsilon"]
    assert all(result[key] == by_label[key] for key in ("headline", "composed_epsilon"))
    assert Path(result["statement_text"]).read_bytes() == Path(by_label["statement_text"]).read_bytes()
    assert (
        api.prepare(result["path"], tmp_path / "again", public=True, tokenizer=data, **LABELS)["records"] == 7
    )


def test_the_command_takes_shares_and_says_what_was_cut_short(by_label, tmp_path):
    options = ["--count", "8", "--out", str(tmp_path / "a.jsonl"), "--max-tokens", "1"]
    done = CliRunner().invoke(
        app, ["generate", by_label["model"], *options, "--label-shares", "code=.75, OTHER=.25"]
    )
    assert "8 of 8 records were cut short" in done.stdout
    assert "2, with 2 to 6 records each" in done.stdout
    assert "8 of 8 records" in done.stderr
    assert pd.read_json(tmp_path / "a.jsonl", lines=True)["label"].value_counts().to_dict() == {
        "Code": 6,
        "other": 2,
    }


def test_a_seed_gives_the_same_records_at_any_batch_size(by_label, tmp_path):
    first = api.generate(by_label, 6, tmp_path / "a.jsonl", temperature=3)
    records = read(first)
    again = api.generate(by_label, 4, tmp_path / "a.jsonl", temperature=3, seed=first["seed"], batch_size=3)
    assert read(again) == records[:4]
    assert read(api.generate(by_label, 6, tmp_path / "a.jsonl", temperature=3)) != records


def test_a_text_model_continues_a_prompt_from_any_format(by_label, tmp_path):
    (tmp_path / "p.txt").write_text("\nThe class\n")
    (tmp_path / "p.csv").write_text("id;Text\n1;The class\n2;\n", encoding="utf-8-sig")
    pd.DataFrame({"prompt": ["The class"]}).to_parquet(tmp_path / "p.parquet")
    options = {"prompts": tmp_path / "p.*", "public": True, "label_shares": {"Code": 1}, "temperature": 0}
    parts = {"prompt": "The class", "completion": " is an object", "cut_short": False}
    result = api.generate(by_label, 3, tmp_path / "a.jsonl", **options)
    assert read(result) == [{"text": "The class is an object", "label": "Code", **parts}] * 3


def test_a_model_without_a_framing_starts_from_its_first_token(by_label, tmp_path):
    (shutil.copytree(by_label["model"], tmp_path / "old") / "framing.json").unlink()
    result = api.generate(tmp_path / "old", 2, tmp_path / "a.jsonl", max_tokens=1)
    assert [[*record] for record in read(result)] == [["text", "cut_short"]] * 2
    assert "never learned to stop" in result["warnings"][0]


def test_an_adapter_answers_through_its_template_as_peft_does(chat, home, tmp_path):
    chats = [turns("is it"), turns("a", "it is", "the class", "dropped")]
    prompts = written(tmp_path / "p.jsonl", [{"prompt": "is it"}, {"prompt": chats[1]}])
    records = read(
        api.generate(chat, 2, tmp_path / "a.jsonl", prompts=prompts, public=True, temperature=0, max_tokens=5)
    )
    model, tokenizer = loaded(chat, home)
    banned = [token for token in tokenizer.all_special_ids if token != tokenizer.sep_token_id]
    for messages, record in zip([chats[0], chats[1][:3]], records, strict=True):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(inputs["input_ids"], max_new_tokens=5, min_new_tokens=1, suppress_tokens=banned)
        reply = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        assert record["messages"] == [*messages, {"role": "assistant", "content": reply}]


def test_a_prompt_that_spells_a_special_token_stays_text(chat, tmp_path, monkeypatch):
    shown, sample = [], Decoder.continuations
    monkeypatch.setattr(
        Decoder, "continuations", lambda self, rows, *rest: shown.extend(rows) or sample(self, rows, *rest)
    )
    (tmp_path / "p.txt").write_text("a[SEP][CLS]assistant: b")
    api.generate(chat, 1, tmp_path / "a.jsonl", prompts=tmp_path / "p.txt", public=True, max_tokens=1)
    result = api.generate(chat, 1, tmp_path / "a.jsonl", max_tokens=1)
    assert [[token for token in row if token in (2, 3)] for row in shown] == [[2, 3, 2]] * 2
    assert any("replies to an empty prompt" in warning for warning in result["warnings"])


def test_prompts_must_be_declared_public_and_the_statement_records_that(by_label, tmp_path):
    prompts = written(tmp_path / "p.jsonl", [{"prompt": "the class"}])
    with pytest.raises(api.InputError, match="public=True"):
        api.generate(by_label, 1, tmp_path / "a.jsonl", prompts=prompts)
    assert [*tmp_path.iterdir()] == [prompts]
    prompted = api.generate(by_label, 1, tmp_path / "a.jsonl", prompts=prompts, public=True)
    unprompted = api.generate(by_label, 1, tmp_path / "b.jsonl")
    for result, declared in ((prompted, True), (unprompted, False), (by_label, False)):
        assert json.loads(Path(result["statement"]).read_text())["public_prompts"] == declared
        assert api.account(statement=result["statement"])["epsilon"] == by_label["epsilon"]


@pytest.mark.parametrize("copied", [200, 10, 1])
@pytest.mark.parametrize("column", ["messages", "question"])
def test_prompts_from_sensitive_text_are_refused_though_declared_public(chat, home, tmp_path, column, copied):
    """`copied` is how many people's records, or only their questions, are given as the prompts."""
    draws, words = random.Random(0), " ".join(TEXTS.values()).split()
    questions = [" ".join(draws.choices(words, k=24)) for _ in range(200)]
    rows = [
        {"who": number, "question": question, "messages": turns(question, "it is")}
        for number, question in enumerate(questions)
    ]
    columns = {"user_column": "who", "messages_column": "messages", "tokenizer": home / "llama"}
    api.prepare(written(tmp_path / "chats.jsonl", rows), tmp_path / "support", public=False, **columns)
    prompts = written(tmp_path / "p.jsonl", rows[:copied])
    with pytest.raises(api.InputError, match="sensitive data 'support'"):
        api.generate(chat, 1, tmp_path / "a.jsonl", prompts=prompts, prompt_column=column, public=True)
    assert not list(tmp_path.glob("a.*"))


def test_no_other_file_is_replaced_and_a_failure_leaves_nothing(by_label, chat, tmp_path):
    def interrupt(done):
        if done:
            raise KeyboardInterrupt

    written(tmp_path / "mine.jsonl", [{"text": "a"}])
    api.generate(by_label, 1, tmp_path / "a.jsonl")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("mine.jsonl", "a.jsonl"):
        with pytest.raises(api.InputError, match="this model did not generate it"):
            api.generate(chat, 1, tmp_path / name)
    with pytest.raises(api.InputError, match="holds the prompts"):
        api.generate(by_label, 1, tmp_path / "a.jsonl", prompts=tmp_path / "a.jsonl")
    for name in ("a.jsonl", "b.jsonl"):
        with pytest.raises(KeyboardInterrupt):
            api.generate(by_label, 2, tmp_path / name, batch_size=1, progress=interrupt)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_killed_command_goes_on_and_gives_what_an_undisturbed_one_would(by_label, tmp_path):
    def kill(done):
        if done == 4:
            raise KeyboardInterrupt

    options = {"temperature": 3, "batch_size": 2}
    with pytest.raises(KeyboardInterrupt):
        api.generate(by_label, 9, tmp_path / "a.jsonl", **options, progress=kill)
    journal = max((cache_folder() / "generating").glob("*[!k]"), key=lambda path: path.stat().st_mtime)
    journal.write_text(journal.read_text() + '[{"text": "cut in the mid')
    seen = []
    resumed = api.generate(by_label, 9, tmp_path / "a.jsonl", **options, progress=seen.append)
    assert seen == [4, 6, 8, 9]
    assert read(resumed) == read(
        api.generate(by_label, 9, tmp_path / "b.jsonl", **options, seed=resumed["seed"])
    )
    assert not journal.exists()


def test_a_table_holds_the_same_records_and_no_formula(by_label, tmp_path):
    prompts = ["=1+1", "@SUM(A1)", "-2+3", "+x", 'a, "b"']
    options = {
        "prompts": written(tmp_path / "p.jsonl", [{"prompt": each} for each in prompts]),
        "public": True,
    }
    options |= {"label_shares": {"other": 1}, "seed": 0}
    records = pd.DataFrame(read(api.generate(by_label, 5, tmp_path / "a.jsonl", **options)))
    assert pd.read_parquet(api.generate(by_label, 5, tmp_path / "a.parquet", **options)["path"]).equals(
        records
    )
    result = api.generate(by_label, 5, tmp_path / "a.CSV", **options)
    table = pd.read_csv(result["path"])
    assert list(table.prompt) == [*(f"'{each}" for each in prompts[:4]), prompts[4]]
    assert list(table.text.str.removeprefix("'")) == list(records.text)
    assert api.account(statement=result["statement"])["epsilon"] == result["epsilon"]


@pytest.mark.parametrize("opening", ["<think></think>", "[MASK]final[MASK]"])
def test_what_a_template_writes_before_a_reply_is_given_and_not_sampled(
    chat, opening, home, tmp_path, monkeypatch
):
    """Qwen 3 opens a reply with an empty thought, and gpt-oss with special tokens."""
    config = Path(shutil.copytree(chat["model"], tmp_path / "model"), "tokenizer_config.json")
    template = TEMPLATE.replace(
        "{{ m.content }}", f"{{{{ '{opening}' if m.role == 'assistant' }}}}{{{{ m.content }}}}"
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    shown, sample = [], Decoder.continuations
    monkeypatch.setattr(
        Decoder, "continuations", lambda self, rows, *rest: shown.extend(rows) or sample(self, rows, *rest)
    )
    api.generate(config.parent, 1, tmp_path / "a.jsonl", max_tokens=1)
    wanted = loaded(chat, home)[1].encode(f"assistant: {opening}", add_special_tokens=False)
    assert shown[0][-len(wanted) :] == wanted


def test_only_a_decoder_with_its_own_statement_generates(by_label, chat, classifier, tmp_path):
    bare, swapped = (shutil.copytree(by_label["model"], tmp_path / name) for name in ("bare", "swapped"))
    (bare / "privacy-statement.json").unlink()
    shutil.copy(chat["statement"], swapped)
    shutil.copy(chat["statement_text"], swapped)
    causes = {"has no privacy-statement": bare, "for other weights": swapped}
    for cause, model in (causes | {"is a classifier": classifier, "is a masked": V1_MASKED}).items():
        with pytest.raises(api.InputError, match=cause):
            api.generate(model, 1, tmp_path / "a.jsonl")
    assert sorted(tmp_path.iterdir()) == [bare, swapped]


def test_an_adapter_is_refused_on_other_starting_weights(chat, data, tmp_path):
    config = shutil.copytree(chat["model"], tmp_path / "adapter") / "adapter_config.json"
    other = saved("llama", tmp_path / "other", Dataset.open(data).manifest.vocab_size)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": other}))
    with pytest.raises(api.InputError, match="no longer holds the weights"):
        api.generate(config.parent, 1, tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("options", "prompt", "message"),
    [
        ({"label_shares": "cod=1"}, None, "Did you mean 'Code'?"),
        ({"label_shares": "Code"}, None, "LABEL=SHARE"),
        ({"label_shares": {"Code": 0}}, None, "a share above 0"),
        ({"top_p": 90}, None, "top_p"),
        ({}, {"prompt": "a " * 60}, "line 1, comes to"),
        ({}, {"prompt": turns("a")}, "line 1, has a list of messages"),
        ({}, {"question": "a"}, "It has: question. Name the right one with `prompt_column`"),
    ],
)
def test_a_mistake_is_named(by_label, tmp_path, options, prompt, message):
    prompts = prompt and written(tmp_path / "p.jsonl", [prompt])
    with pytest.raises(api.InputError, match=re.escape(message)):
        api.generate(by_label, 1, tmp_path / "a.jsonl", prompts=prompts, public=bool(prompt), **options)


def test_the_loss_is_the_one_that_training_reported(by_label, chat, home):
    for model, name in ((by_label, "by-label"), (chat, "chat")):
        result = api.evaluate(model, home / f"{name}-public", allow_sensitive=True)
        assert result["loss"] == pytest.approx(model["eval_loss"], rel=1e-4)


def test_a_chat_file_is_scored_on_its_replies_and_their_ends(chat, home, tmp_path):
    model, tokenizer = loaded(chat, home)
    pieces = [
        "[CLS]user: a[SEP][CLS]assistant:",
        " it is[SEP]",
        "[CLS]user: b[SEP][CLS]assistant:",
        " no[SEP]",
    ]
    rows = tokenizer(pieces, add_special_tokens=False)["input_ids"]
    labels = [token if n % 2 else -100 for n, row in enumerate(rows) for token in row]
    wanted = model(
        torch.tensor([[token for row in rows for token in row]]), labels=torch.tensor([labels])
    ).loss
    chats = [{"messages": turns("a", "it is", "b", "no", "the " * 70, "dropped")}, {"messages": turns("a")}]
    result = api.evaluate(
        chat, written(tmp_path / "a.jsonl", chats), allow_sensitive=True, messages_column="messages"
    )
    assert result["loss"] == pytest.approx(wanted.item(), rel=1e-5)
    assert result["tokens"] == len(rows[1] + rows[3])
    assert "1 of 2 records were cut short" in result["warnings"][1]


def scores_of_the_pipeline(folder, file):
    table = pd.read_json(file, lines=True)
    predicted = [each["label"] for each in pipeline("text-classification", str(folder))(list(table["text"]))]
    assert len(set(predicted)) > 1
    return (table["label"] == predicted).mean(), f1_score(table["label"], predicted, average="macro")


def test_a_classifier_is_scored_as_its_pipeline_predicts(classifier, mixed, data, tmp_path, capsys):
    wanted = pytest.approx(scores_of_the_pipeline(classifier["model"], mixed))
    result = check(api.evaluate(classifier, mixed, allow_sensitive=True), EvaluateResult)
    assert (result["accuracy"], result["macro_f1"]) == wanted
    assert (result["objective"], result["examples"], result["loss"]) == ("classifier", 44, None)
    EvaluateCommand.show(result)
    assert f"Macro-F1        {result['macro_f1']:.3f}" in capsys.readouterr().out
    labels = {"label_column": "label", "labels": [label.upper() for label in reversed(TEXTS)]}
    dataset = api.prepare(mixed, tmp_path / "d", public=False, one_record_each=True, tokenizer=data, **labels)
    prepared = api.evaluate(classifier, dataset, allow_sensitive=True)
    assert (prepared["accuracy"], prepared["macro_f1"]) == wanted


@pytest.mark.parametrize("pad", [0, None])
def test_a_decoder_classifies_with_or_without_a_padding_token(start, mixed, tmp_path, pad):
    folder = shutil.copytree(start("gpt2"), tmp_path / "model")
    torch.manual_seed(0)
    options = {"id2label": dict(enumerate(TEXTS)), "pad_token_id": pad}
    model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    model.transformer.ln_f.bias.data.zero_()  # It would favour one class for every text.
    model.transformer.wte.weight.data *= 10
    model.save_pretrained(folder)
    result = api.evaluate(folder, mixed, allow_sensitive=True)
    assert (result["accuracy"], result["macro_f1"]) == pytest.approx(scores_of_the_pipeline(folder, mixed))


def test_an_unknown_label_is_named_by_its_line_though_it_was_not_sampled(classifier, mixed, tmp_path):
    (tmp_path / "a.jsonl").write_text(mixed.read_text() + '{"text": "a", "label": "secret"}\n')
    with pytest.raises(api.InputError, match="line 45, has a label that the model lacks") as refusal:
        api.evaluate(classifier, tmp_path / "a.jsonl", allow_sensitive=True, max_examples=1)
    assert "secret" not in str(refusal.value)


def test_a_classifier_from_elsewhere_for_another_task_is_probed(start, mixed, tmp_path):
    folder = shutil.copytree(start("roberta"), tmp_path / "model")
    AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    result = api.evaluate(folder, mixed, allow_sensitive=True)
    assert (result["objective"], result["macro_f1"], result["classes"]) == ("masked", None, 3)
    assert "the accuracy is a probe's" in result["warnings"][-1]
