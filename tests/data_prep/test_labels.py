import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from dp_sweeps.api import InputError
from dp_sweeps.data.inputs import read_labels
from tests.data_prep.samples import class_rows, next_token_rows, spelled, write, write_rows

TEXTS = ["w1", "w2 w3 w4 w5", "w1 w2 w3 w4 w5 w6 w7 w8 w9"]


@pytest.fixture
def labelled(prepare, tmp_path):
    def run(classes, labels="w20,W10,unused", **options):
        rows = [{"text": text, "class": label} for text, label in zip(TEXTS, classes, strict=False)]
        path = write_rows(tmp_path / "a.jsonl", rows)
        return prepare(path, label_column="class", labels=labels, **{"seq_len": 7, **options})

    return run


@pytest.mark.parametrize("frame", ["[CLS] $A [SEP]", "$A", "[CLS] [CLS] $A"])
def test_a_classifier_sees_what_the_saved_tokenizer_gives(labelled, vocabulary, tmp_path, frame):
    backend = Tokenizer.from_file(f"{vocabulary}/tokenizer/tokenizer.json")
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    write(tmp_path / "model" / "tokenizer.json", backend.to_str())
    write(tmp_path / "model" / "tokenizer_config.json", "{}")
    write(tmp_path / "model" / "config.json", "{}")
    result, dataset = labelled([" w10", "W20", "w10"], tokenizer=tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(dataset.tokenizer_path)
    for seq_len in (7, 4):
        expected = tokenizer(TEXTS, truncation=True, padding="max_length", max_length=seq_len)
        for row, (ids, classes) in enumerate(class_rows(dataset.train, range(3), seq_len).tolist()):
            assert ids == expected.input_ids[row]
            last = sum(expected.attention_mask[row]) - 1
            assert classes == [-100] * last + [(1, 0, 1)[row]] + [-100] * (seq_len - 1 - last)
    assert (dataset.manifest.kind, dataset.manifest.labels) == ("labelled", ("w20", "W10", "unused"))
    assert result["sequences"] == 3
    assert "1 of 3 records are too long for 7 tokens, and were cut" in result["warnings"][-1]


def test_a_decoder_learns_each_text_after_its_labels_name(labelled):
    result, dataset = labelled(["w10", "w20", "w10"])
    assert spelled(dataset, next_token_rows(dataset.train, range(3), 7)) == [
        ["[CLS] w10 : w1 [SEP] [PAD] [PAD]", "- - w1 [SEP] - - -"],
        ["[CLS] w20 : w2 w3 w4 w5", "- - w2 w3 w4 w5 [SEP]"],
        ["[CLS] w10 : w1 w2 w3 w4", "- - w1 w2 w3 w4 w5"],
    ]
    assert result["loss_tokens"] == 12


def test_labels_that_the_tokenizer_cannot_spell_get_distinct_prompts(labelled):
    assert len(set(labelled(["☃"], "☃,☂")[1].manifest.framing.label_prompts)) == 2


def test_a_label_may_be_spelled_as_any_table_does(labelled):
    _, dataset = labelled([1.0, "0", True], [0, 1, "TRUE"])
    assert class_rows(dataset.train, range(3), 7)[:, 1].max(1).tolist() == [1, 0, 2]


def test_the_fingerprint_follows_the_labels_and_the_text_hash_does_not(labelled, prepare, tmp_path):
    manifests = [labelled(*given)[1].manifest for given in (("a", "a,b"), ("b", "a,b"), ("a", "a,c"))]
    manifests.append(prepare(tmp_path / "a.jsonl", seq_len=7)[1].manifest)
    assert len({manifest.fingerprint for manifest in manifests}) == 4
    assert len({manifest.text_hash for manifest in manifests}) == 1


@pytest.mark.parametrize(
    ("label", "cause"), [("Zanzibar", "not among `labels`"), (None, "no label in 'class'")]
)
def test_an_unknown_label_is_named_by_its_line_alone(labelled, label, cause):
    with pytest.raises(InputError, match=f"a.jsonl, line 2, .*{cause}") as caught:
        labelled(["w10", label])
    assert "zanzibar" not in str(caught.value).lower()


def test_the_set_comes_from_a_list_or_a_file(tmp_path):
    files = {
        "lines.txt": "\ufeffa\r\n\r\nb c\r\n",
        "row.txt": "a, b c\n",
        "x,y.json": json.dumps(["a", "b c"], indent=1),
    }
    for given in (
        "a, b c,",
        ["a", "b c"],
        *(str(write(tmp_path / name, text)) for name, text in files.items()),
    ):
        assert read_labels(given) == ("a", "b c")
    assert len(read_labels(",".join(map(str, range(2000))))) == 2000
    causes = {
        "a,A": "one class twice",
        "a,": "two labels or more",
        "a,null": "no value",
        "absent.txt": "no file",
    }
    for given, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_labels(given)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label_column": "c"}, "never read from the data"),
        ({"labels": "a,b"}, "needs `label_column`"),
        ({"label_column": "c", "labels": "a,b", "pack": True}, "cannot join labelled"),
        ({"label_column": "c", "labels": "a,b", "user_column": "C"}, "name the same column"),
        ({"label_column": "x", "labels": "a,b"}, "no (column|label in) 'x'"),
        ({"label_column": "c", "labels": "a,b", "messages_column": "m"}, "just one"),
        ({"prompt_column": "text"}, "together"),
        ({"prompt_column": "text", "completion_column": "x"}, "no column 'x'.*`completion_column`"),
    ],
)
def test_columns_that_do_not_go_together_are_refused(prepare, tmp_path, options, cause):
    for path in (
        write(tmp_path / "a.csv", "text,c\nw1,a\n"),
        write_rows(tmp_path / "a.jsonl", [{"text": "w1", "c": "a"}]),
    ):
        with pytest.raises(InputError, match=cause):
            prepare(path, **options)


@pytest.mark.parametrize(
    "content", ["label\ncard\nloan\n", "Intent\r\ncard\r\nloan\r\n", "Mine\n,class\n0,card\n1,loan\n"]
)
def test_the_header_of_a_file_of_labels_is_no_class(prepare, tmp_path, content):
    labels = write(tmp_path / "labels.csv", content)
    _, dataset = prepare([{"text": "w1", "intent": "loan"}], label_column="intent", labels=labels)
    assert dataset.manifest.labels == ("card", "loan")


@pytest.mark.parametrize(
    ("names", "labels", "classes"),
    [
        (["neg", "Pos"], "neg,pos", [1, 0]),
        (["neg", "pos"], "pos,neg,other", [0, 1]),
        (["neg", "pos"], "0,1", [1, 0]),
        (["1", "2"], "1,2", [1, 0]),
        (["1", "2"], "0,1", [1, 0]),
    ],
)
def test_classes_that_datasets_numbered_go_by_name_or_number(prepare, tmp_path, names, labels, classes):
    about = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    table = pa.table({"text": TEXTS[:2], "label": [1, 0]}, metadata={"huggingface": json.dumps(about)})
    pq.write_table(table, tmp_path / "a.parquet")
    _, dataset = prepare(tmp_path / "a.parquet", label_column="label", labels=labels)
    assert class_rows(dataset.train, range(2), 7)[:, 1].max(1).tolist() == classes
