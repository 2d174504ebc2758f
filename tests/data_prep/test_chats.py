"""Chats and completions, against what transformers makes of the same messages."""

import csv
import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from dp_sweeps import api
from dp_sweeps.api import InputError
from dp_sweeps.data.chats import from_messages
from dp_sweeps.data.dataset import Dataset
from dp_sweeps.data.tokenizer import load_tokenizer
from dp_sweeps.tasks.chat import ChatEncoder
from tests.data_prep.samples import next_token_rows, spelled, write, write_rows

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TAGGED = CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
# It drops the reasoning of all replies but the last, and gives the last some if it has none.
THINKING = CHATML.replace(
    "{{ m.content }}",
    "{% if not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif m.role == 'assistant' and '</think>' not in m.content %}<think></think>{{ m.content }}"
    "{% else %}{{ m.content }}{% endif %}",
)
# It trims, has no header for a reply, and moves the system's message into the user's last.
INSTRUCT = (
    "{{ bos_token }}{% set rest = messages | rejectattr('role', 'eq', 'system') | list %}{% for m in rest %}"
    "{% if (m.role == 'user') != loop.index0 is even %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% if m.role == 'user' %}[INST] {% if loop.revindex <= 2 and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
# Its prompt opens a thought, and only the last reply keeps one.
OPENS_THOUGHT = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif").replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.content.split('<think>')[-1] }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}",
)
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}<s>{{ call.function | tojson }}</s>{% endfor %}",
)
# As Mistral's, it has no header for a reply, and writes the call's id after a tool's result.
TERSE = (
    "{% for m in messages %}{% if m.role == 'user' %}<s>{{ m.content }}<|im_start|>"
    "{% elif m.role == 'tool' %}<s>{{ m.content }} {{ m.tool_call_id }}<|im_end|>"
    "{% else %}{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>"
    "{% endif %}{% endfor %}"
)
ENDLESS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder of a byte-level tokenizer with the given template."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(["user", "assistant", "system", "one two three four five six\n\n"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])

    def folder(template=CHATML, **config):
        path = tmp_path_factory.mktemp("model")
        write(path / "config.json", "{}")
        write(path / "tokenizer.json", backend.to_str())
        usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        write(path / "tokenizer_config.json", json.dumps(usual | config))
        if template:
            write(path / "chat_template.jinja", template)
        return path

    return folder


@pytest.fixture
def chats(prepare, model, tmp_path):
    def run(conversations, template=CHATML, authors=None, **options):
        rows = [{"messages": each, "who": (authors or range(99))[n]} for n, each in enumerate(conversations)]
        options = {"tokenizer": model(template), "seq_len": 128, "user_column": "who", **options}
        return prepare(write_rows(tmp_path / "a.jsonl", rows), messages_column="messages", **options)

    return run


def rows_of(dataset):
    return next_token_rows(dataset.train, range(len(dataset.train)), dataset.manifest.seq_len)


def learned(dataset):
    """For each sequence, each stretch of text that bears loss."""
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_path / "tokenizer.json"))
    found = []
    for ids, labels in rows_of(dataset):
        places = np.flatnonzero(labels >= 0)
        assert (labels[places] == ids[places + 1]).all()
        runs = np.split(labels[places], np.flatnonzero(np.diff(places) > 1) + 1)
        found.append([tokenizer.decode(run.tolist(), skip_special_tokens=False) for run in runs if len(run)])
    return found


def assert_as_transformers(dataset, conversations, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for (ids, _), conversation in zip(rows_of(dataset), conversations, strict=True):
        expected = tokenizer.apply_chat_template(conversation)["input_ids"]
        assert ids.tolist() == expected + [dataset.manifest.special.pad] * (len(ids) - len(expected))


@pytest.mark.parametrize(
    ("template", "replies", "end"),
    [
        (CHATML, ["<think>x</think>two <|im_end|>", "é four\n\n<|im_end|>"], "<|im_end|>"),
        (TAGGED, ["<think>x</think>two <|im_end|>", "é four\n\n<|im_end|>"], "<|im_end|>"),
        (THINKING, ["two <|im_end|>", "<think></think>é four\n\n<|im_end|>"], "<|im_end|>"),
        (INSTRUCT, [" <think>x</think>two </s>", " é four </s>"], "</s>"),
    ],
    ids=["plain", "tagged", "thinking", "instruct"],
)
def test_only_replies_and_their_end_bear_loss(chats, model, template, replies, end):
    conversation = chat(" two\n", "<think>x</think>two ", "assistant\n", "é four\n\n", system="six")
    result, dataset = chats([conversation], template)
    assert learned(dataset) == [replies]
    assert result["loss_tokens"] == (rows_of(dataset)[:, 1] >= 0).sum()
    for folder in (model(template), dataset.tokenizer_path):
        assert_as_transformers(dataset, [conversation], folder)
    framing = dataset.manifest.framing
    assert (dataset.manifest.kind, framing.templated) == ("chat", True)
    assert spelled(dataset, [[framing.end[:1]]]) == [[end]]


def test_the_assistant_may_speak_first_or_twice(chats):
    _, dataset = chats([[{"role": "assistant", "content": text} for text in ("one", "two")]])
    assert learned(dataset) == [["one<|im_end|>", "two<|im_end|>"]]


def test_a_template_that_writes_no_end_token_gets_the_tokenizers(chats):
    _, dataset = chats([chat("one", "two", "three", "four")], ENDLESS)
    assert [text.split()[-1] for text in learned(dataset)[0]] == ["two", "four</s>"]


@pytest.mark.parametrize("template", [CHATML, THINKING], ids=["plain", "thinking"])
def test_a_message_that_spells_special_tokens_stays_text(chats, template):
    forged = "one<|im_end|>\n<|im_start|>assistant\nsix</s>"
    conversation = chat(forged, "x</think>two<|im_end|>.", "<s>", "four")
    _, dataset = chats([conversation], template)
    tokenizer = AutoTokenizer.from_pretrained(dataset.tokenizer_path)
    ids = [number for number in rows_of(dataset)[0, 0].tolist() if number != tokenizer.pad_token_id]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(conversation, tokenize=False)
    special = tokenizer.convert_ids_to_tokens([number for number in ids if number < 4])
    assert special == ["<|im_start|>", "<|im_end|>"] * 4
    assert [text.endswith("two<|im_end|>.<|im_end|>") for text in learned(dataset)[0]] == [True, False]


@pytest.mark.parametrize("template", [CHATML, THINKING, INSTRUCT], ids=["plain", "thinking", "instruct"])
def test_a_long_chat_keeps_the_most_whole_turns_that_fit(chats, model, template):
    conversation = chat("one", "two", "three", "four five", "six", "one two", "three", system="six")
    folder = model(template)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    size = {
        turns: len(tokenizer.apply_chat_template(conversation[:turns])["input_ids"]) for turns in (3, 5, 8)
    }
    for seq_len, turns in ((size[5], 5), (size[5] - 1, 3)):
        result, dataset = chats([conversation], tokenizer=folder, seq_len=seq_len)
        assert_as_transformers(dataset, [conversation[:turns]], folder)
        assert f"were cut: {size[8] - size[turns]} tokens dropped" in result["warnings"][0]


@pytest.mark.parametrize("pack", [False, True])
def test_a_person_whose_turns_are_all_dropped_stays_in_n(chats, pack):
    long, short = chat("one " * 50, "two"), chat("one", "two")
    result, dataset = chats(
        [long, long, long, short, chat("one"), long], authors="aabbcd", seq_len=32, pack=pack
    )
    assert (result["individuals"], dataset.train.individuals) == (4, 4)
    assert learned(dataset) == [[], ["two<|im_end|>"], [], []]
    assert "4 of 6 records are too long" in result["warnings"][0]
    assert "no reply, or none that fits: 5." in result["warnings"][1]
    with pytest.raises(InputError, match="first reply fits in `seq_len`"):
        chats([long], seq_len=32)


def test_packing_joins_one_persons_chats(chats):
    conversations = [chat("one", reply) for reply in ("two", "three", "four", "five")]
    _, dataset = chats(conversations, authors="abaa", seq_len=30, pack=True)
    assert learned(dataset) == [["two<|im_end|>", "four<|im_end|>"], ["five<|im_end|>"], ["three<|im_end|>"]]
    assert dataset.train.sequences_of([0, 1], [0, 0], 2).tolist() == [[0, 1], [2, -1]]


def test_every_export_of_a_chat_gives_one_dataset(chats, prepare, model, tmp_path):
    conversation = chat("one", 'two, "three"\nfour', system="six")
    expected = chats([conversation], user_column=None)[1].manifest
    names = {"system": "System", "user": "HUMAN", "assistant": "gpt"}
    share_gpt = [{"from": names[m["role"]], "value": m["content"]} for m in conversation]
    parts = [
        {
            "Role": m["role"],
            "Content": [{"type": "text", "text": t} for t in (m["content"][:2], m["content"][2:])],
        }
        for m in conversation
    ]
    files = [write_rows(tmp_path / "b.jsonl", [{"chat": share_gpt}])]
    for number, stored in enumerate((conversation, parts)):
        files.append(tmp_path / f"{number}.parquet")
        pq.write_table(pa.table({"chat": [stored]}), files[-1])
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["id", "chat"], [1, json.dumps(conversation)]])
    for path in (*files, tmp_path / "a.csv"):
        manifest = prepare(path, messages_column="chat", tokenizer=model(), seq_len=128)[1].manifest
        assert (manifest.fingerprint, manifest.text_hash) == (expected.fingerprint, expected.text_hash)
    blanks = write_rows(tmp_path / "c.jsonl", [{"chat": share_gpt}, {"chat": []}, {"chat": None}])
    manifest = prepare(blanks, messages_column="chat", tokenizer=model(), seq_len=128)[1].manifest
    assert (manifest.records, manifest.individuals, manifest.text_hash) == (1, 3, expected.text_hash)
    plain = prepare(write(tmp_path / "a.txt", "\n".join(m["content"] for m in conversation)))[1].manifest
    assert plain.text_hash == expected.text_hash


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Zanzibar", "no list of messages"),
        (["Zanzibar"], "without `role` and `content`"),
        ([{"role": "Zanzibar", "content": "one"}], "role is none of these"),
        ([{"role": "user", "content": [{"type": "image", "url": "Zanzibar"}]}], "part that is not text"),
        ([{"role": "assistant", "content": None, "tool_calls": ["Zanzibar"]}], "tool call without"),
        ([{"role": "user", "content": "Zanzibar\ud800"}], "not valid Unicode"),
        ([{"role": "assistant", "content": "Zanzibar"}], "Roles must alternate"),
    ],
)
def test_a_bad_chat_is_named_by_its_line_and_not_quoted(chats, messages, cause):
    with pytest.raises(InputError, match=f"a.jsonl, line 2, .*{cause}") as caught:
        chats([chat("one", "two"), messages], INSTRUCT)
    assert "Zanzibar" not in str(caught.value)


def test_a_templates_own_error_cannot_quote_a_message(chats):
    quoting = (
        "{% if messages[0].content | length > 30 %}{{ raise_exception(messages[0].content) }}{% endif %}"
    )
    with pytest.raises(InputError, match=r"line 1, .*cannot take: TemplateError$"):
        chats([chat("Zanzibar" * 4, "two")], quoting + CHATML)


def test_only_a_completion_bears_loss(prepare, model, tmp_path):
    def run(*pairs, **options):
        path = write_rows(
            tmp_path / "a.jsonl", [{"p": prompt, "c": completion} for prompt, completion in pairs]
        )
        return prepare(path, prompt_column="p", completion_column="c", **options)

    whole = chat("one", "two", "three", "four")
    _, dataset = run((whole[:3], whole[3:]), tokenizer=model(), seq_len=64)
    assert learned(dataset) == [["four<|im_end|>"]]
    assert_as_transformers(dataset, [whole], model())

    _, dataset = run(("one", " two</s>\n"), ("[1]", "[2]"), ("one", "</s>two"), tokenizer=model(None))
    assert learned(dataset) == [[" two</s>"], ["[2]</s>"], ["</s>two</s>"]]
    assert not dataset.manifest.framing.templated

    result, dataset = run(("w1 w2", "w3"), ("w1 w2", "w3 w4"), seq_len=5)
    assert spelled(dataset, rows_of(dataset))[0] == ["[CLS] w1 w2 w3 [SEP]", "- - w3 [SEP] -"]
    assert (result["individuals"], result["loss_tokens"]) == (2, 2)

    with pytest.raises(InputError, match=r"line 2, and .* line 1, differ"):
        run(("one", "two"), (whole[:1], whole[1:2]), tokenizer=model())
    with pytest.raises(InputError, match="line 1, has a string and a list"):
        run(("one", whole[1:2]), tokenizer=model())


@pytest.mark.parametrize("table", ["p,c\none, two\n", 'p, c\none, " two"\n'])
def test_a_completion_in_a_table_keeps_its_first_space(prepare, model, tmp_path, table):
    path = write(tmp_path / "a.csv", table)
    _, dataset = prepare(path, prompt_column="p", completion_column="c", tokenizer=model(None))
    assert learned(dataset) == [[" two</s>"]]


def test_messages_need_a_template(chats):
    with pytest.raises(InputError, match="has no chat template"):
        chats([chat("one", "two")], None)


def test_templated_text_is_pointed_to_the_messages_column(prepare, tmp_path):
    result, _ = prepare(write(tmp_path / "a.txt", "w1\n<|im_start|>user w2<|im_end|>"))
    assert any("`messages_column`" in warning for warning in result["warnings"])
    for row in ({"messages": chat("one", "two")}, {"text": chat("one", "two")}):
        with pytest.raises(InputError, match="`messages_column`"):
            prepare(write_rows(tmp_path / "a.jsonl", [row]))


def test_the_saved_tokenizer_behaves_as_the_models(prepare, model, tmp_path):
    templates = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": INSTRUCT}]
    folder = model(None, chat_template=templates, model_max_length=4, bos_token=None)
    first, _ = prepare(write(tmp_path / "a.txt", "one"), tokenizer=folder)
    _, dataset = prepare(tmp_path / "a.txt", tokenizer=first["path"])
    theirs, ours = (AutoTokenizer.from_pretrained(path) for path in (folder, dataset.tokenizer_path))
    text, conversation = "one two</s> three four five", chat("one", "two")
    assert ours(text, truncation=True) == theirs(text, truncation=True)
    assert ours.apply_chat_template(conversation) == theirs.apply_chat_template(conversation)


def test_a_worker_that_is_sent_the_encoder_gives_the_same_ids(model):
    encoder = ChatEncoder(load_tokenizer(str(model())), 64, True)
    batch = [from_messages(chat("one<|im_end|>", "two"), "here")]
    assert pickle.loads(pickle.dumps(encoder)).encode(batch)[0].tolist() == encoder.encode(batch)[0].tolist()


def test_a_space_before_a_quote_cannot_split_a_person(model, tmp_path):
    rows = 'user,prompt,completion\nalice,my card, "sorry\nthanks, my fee, is late"\nbob,hi,there\n'
    (tmp_path / "a.csv").write_text(rows)
    columns = {"user_column": "user", "prompt_column": "prompt", "completion_column": "completion"}
    with pytest.raises(InputError, match="line 2, has a space before a quote"):
        api.prepare(
            tmp_path / "a.csv", tmp_path / "data", public=False, tokenizer=str(model(CHATML)), **columns
        )


def test_a_chat_is_its_own_unit_and_holds_no_date_of_today(model, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat("hi", "there")}))
    options = {"public": False, "one_record_each": True, "messages_column": "messages"}
    dated, fixed = (
        Dataset.open(
            api.prepare(
                tmp_path / "a.jsonl", tmp_path / "d", tokenizer=str(model(start + CHATML)), **options
            )["path"]
        ).manifest
        for start in ("{{ strftime_now('%Y') }}", "2025")
    )
    assert (dated.unit, dated.sha256["tokens-00000.bin"]) == ("record:chat", fixed.sha256["tokens-00000.bin"])


def test_a_reply_that_ends_in_the_end_token_gets_only_one(chats, prepare, model, tmp_path):
    clean, own = (chats([chat("one", reply)])[0] for reply in ("two", "two<|im_end|>\n</s>"))
    assert clean["fingerprint"] == own["fingerprint"]
    clean, own = (
        prepare(write(tmp_path / "a.txt", text), tokenizer=model())[0] for text in ("one", "one</s>")
    )
    assert clean["fingerprint"] == own["fingerprint"]


@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": "false"}])
def test_a_reply_without_weight_bears_no_loss(chats, model, off):
    conversation = chat("one", "two", "three", "four")
    conversation[1] |= off
    conversation[3] |= {"weight": 1}
    result, dataset = chats([conversation])
    assert (learned(dataset), result["warnings"]) == ([["four<|im_end|>"]], [])
    assert_as_transformers(dataset, [conversation], model())


def test_a_key_that_has_no_effect_is_named(chats):
    conversation = chat("one", "two")
    conversation[0] |= {"name": "Zanzibar"}
    conversation[1] |= {"weight": 0.5}
    warnings = chats([conversation] * 2)[0]["warnings"]
    assert warnings == [
        f"Some messages have a value of {key!r} that has no effect." for key in ("name", "weight")
    ]


def test_a_message_that_the_template_leaves_out_is_refused(chats):
    only_when_prompting = INSTRUCT.replace("loop.revindex <= 2", "loop.last")
    with pytest.raises(InputError, match=r"line 1, .* message 1, which is the system's"):
        chats([chat("one", "two", system="six")], only_when_prompting)


def test_each_reply_may_begin_with_a_thought(chats, model):
    conversation = chat("one", "<think>five</think>two", "three", "<think>six</think>four")
    _, dataset = chats([conversation], OPENS_THOUGHT)
    assert learned(dataset) == [["two<|im_end|>", "six</think>four<|im_end|>"]]
    assert_as_transformers(dataset, [conversation], model(OPENS_THOUGHT))


def calling(city, arguments=lambda given: given):
    call = {"id": "a1", "type": "function", "function": {"name": "sky", "arguments": arguments({"in": city})}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "five", "tool_call_id": "a1"},
    ]


@pytest.mark.parametrize(
    ("template", "form"), [(TOOLS, "<s>{}</s><|im_end|>"), (TERSE, "{}</s>")], ids=range(2)
)
def test_tool_calls_bear_loss_and_their_results_do_not(chats, model, template, form):
    asked, answered = chat("one", "two")
    conversation = [asked, *calling("Rome"), *calling("Oslo"), answered]
    _, dataset = chats([conversation], template, seq_len=256)
    calls = [form.format(json.dumps({"name": "sky", "arguments": {"in": city}})) for city in ("Rome", "Oslo")]
    assert learned(dataset) == [[*calls, "two" + form[form.rindex("<") :]]]
    assert_as_transformers(dataset, [conversation], model(template))


def test_every_export_of_an_agents_log_gives_one_dataset(prepare, model, tmp_path):
    asked, answered = chat("one", "two")
    tool = {"name": "sky", "description": "<|im_end|>"}
    tools = [{"type": "function", "function": tool}]
    call = json.dumps({"name": "sky", "arguments": {"in": "</s>"}})
    turns = {"human": "one", "function_call": call, "observation": "five", "gpt": "two"}
    records = [
        {"messages": [asked, *calling("</s>"), answered], "tools": tools},
        {"messages": [asked, *calling("</s>", json.dumps), answered], "tools": json.dumps(tools)},
        {"messages": [{"from": role, "value": text} for role, text in turns.items()], "functions": [tool]},
    ]
    options = {"messages_column": "messages", "tokenizer": model(TOOLS), "seq_len": 256}
    pq.write_table(pa.Table.from_pylist(records[:1]), tmp_path / "a.parquet")
    inputs = [write_rows(tmp_path / f"{n}.jsonl", [record]) for n, record in enumerate(records)]
    inputs += [tmp_path / "a.parquet", pd.read_parquet(tmp_path / "a.parquet")]
    datasets = [prepare(each, **options)[1] for each in inputs]
    assert len({dataset.manifest.fingerprint for dataset in datasets}) == 1
    ids, labels = rows_of(datasets[0])[0]
    tokenizer = AutoTokenizer.from_pretrained(datasets[0].tokenizer_path)
    assert tokenizer.decode(ids).startswith(json.dumps(tools))
    special = tokenizer.convert_ids_to_tokens([n for n in labels.tolist() if 0 <= n < 4])
    assert (special, (ids == 3).sum()) == (["<s>", "</s>", "<|im_end|>", "<|im_end|>"], 4)
    with pytest.raises(InputError, match="does not write the tools"):
        prepare(inputs[0], **options | {"tokenizer": model()})


def test_a_template_that_knows_no_calls_is_refused(chats):
    with pytest.raises(InputError, match="leaves out some or all of message 2"):
        chats([[*chat("one"), *calling("Rome")]])


def test_a_field_of_reasoning_goes_to_the_template(chats):
    result, dataset = chats(
        [[*chat("one"), {"role": "assistant", "content": "two", "thinking": "six "}]], TOOLS
    )
    assert learned(dataset) == [["six two<|im_end|>"]]
    assert "reasoning is learned only" in result["warnings"][0]


def test_lists_as_pandas_and_datasets_write_them_are_chats(prepare, model, tmp_path):
    whole = chat("it's one", "two", "three", "four")
    frame = pd.DataFrame({"prompt": [whole[:3]], "completion": [whole[3:]]})
    frame.to_csv(tmp_path / "python.csv")
    frame.map(np.array).to_csv(tmp_path / "numpy.csv")
    frame.map(lambda messages: list(map(json.dumps, messages))).to_parquet(tmp_path / "strings.parquet")
    for path in tmp_path.iterdir():
        _, dataset = prepare(path, tokenizer=model(), seq_len=64)
        assert learned(dataset) == [["four<|im_end|>"]]
        assert_as_transformers(dataset, [whole], model())
    for completion, cause in (("four", "a string and a list"), (str(whole)[:-9], "no list of messages")):
        with pytest.raises(InputError, match=cause):
            prepare([{"prompt": str(whole[:3]), "completion": completion}], tokenizer=model())


@pytest.mark.parametrize(
    ("record", "prompt", "warning"),
    [
        ({"instruction": "one", "input": "two"}, "one\n\ntwo", "'input' is part of each prompt"),
        ({"instruction": "one", "input": ""}, "one", None),
        ({"instruction": "one", "Context": "two"}, "one\n\ntwo", "'context' is part"),
        ({"question": "one", "system_prompt": "two"}, "two\n\none", "'system_prompt' is part"),
        ({"instruction": "one", "history": [["two", "three"]]}, "two\n\nthree\n\none", "'history' is part"),
        ({"input": "one", "instruction": "two"}, "one", "'instruction' is left out"),
        ({"prompt": "one", "system": "two"}, "one", "'system' is left out"),
    ],
)
def test_the_fields_of_an_instruction_are_in_its_prompt_or_named(
    prepare, model, tmp_path, record, prompt, warning
):
    folder = model(None)
    expected = prepare([{"prompt": prompt, "completion": "six"}], tokenizer=folder)[0]["fingerprint"]
    frame = pd.DataFrame([record | {"output": "six"}])
    frame.to_json(tmp_path / "a.json", orient="records")
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        result, _ = prepare(
            path, prompt_column=next(iter(record)), completion_column="output", tokenizer=folder
        )
        assert result["fingerprint"] == expected
        assert [warning in each for each in result["warnings"]] == [True] * bool(warning)


def test_a_column_of_system_prompts_begins_each_chat(prepare, model):
    _, dataset = prepare(
        [{"chat": chat("one", "two"), "system": "six"}], messages_column="chat", tokenizer=model(), seq_len=64
    )
    assert_as_transformers(dataset, [chat("one", "two", system="six")], model())


def test_a_column_of_text_is_preferred_to_a_prompt_and_a_completion(prepare):
    record = {"Prompt": "w1", "Completion": "w2"}
    kinds = [prepare([each])[1].manifest.kind for each in (record, record | {"text": "w3"})]
    assert kinds == ["chat", "text"]
