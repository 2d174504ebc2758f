import json
import sys
from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from dp_sweeps.api import InputError
from dp_sweeps.data import stand_in
from dp_sweeps.data.tokenizer import TextTokenizer, load_tokenizer
from dp_sweeps.preparation.vocabulary import train_wordpiece
from tests.data_prep.samples import by_individual, write

BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = ["ab", "s", "12", " ", "\n", "\u00a0", "\u2009", "\u3000", "\x85", "\x1f", "'", "朝", "<end>"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "docstrings.jsonl"
    stand_in.write_corpus(path)
    return path


@pytest.fixture(scope="module")
def texts(corpus):
    return [json.loads(line)["text"] for line in corpus.read_text().splitlines()]


def test_the_docstring_corpus_is_large_repeatable_prose(corpus, texts, tmp_path):
    stand_in.write_corpus(tmp_path / "again.jsonl")
    assert (tmp_path / "again.jsonl").read_bytes() == corpus.read_bytes()
    sources = {json.loads(line)["source"] for line in corpus.read_text().splitlines()}
    assert {"python/argparse.py", "torch/optim/adam.py"} <= sources
    assert sum(len(text.split()) for text in texts) > 500_000
    assert not any(">>>" in text for text in texts)


def test_prose_is_kept_and_code_is_dropped():
    docstring = """Returns the :class:`~Tensor` that
    holds the sum.

    Notes
    -----
    It never changes its input.
    total = add(one, two)
    >>> add(1, 2)
    this is what it prints

    x[0] + f(y) * 2 - z.real
    """
    assert list(stand_in.prose(docstring)) == [
        "Returns the Tensor that holds the sum.",
        "Notes It never changes its input.",
    ]


def test_training_gives_the_same_vocabulary_every_time(texts):
    trained = [train_wordpiece(texts[:1000], 2000) for _ in range(4)]
    assert {(tokenizer.fingerprint, tokenizer.vocab_size) for tokenizer in trained} == {
        (trained[0].fingerprint, 2000)
    }


def test_a_large_alphabet_stays_within_the_vocabulary_size():
    tokenizer = train_wordpiece(["".join(map(chr, range(0x4E00, 0x5E00))), "привет мир " * 9], 128)
    assert tokenizer.vocab_size <= 128
    assert tokenizer.unknown not in tokenizer.encode(["Any ASCII, {0-9}!"])[0]


def test_the_sample_spans_the_whole_input():
    tokenizer = train_wordpiece(["early " * 1000] * 500 + ["latest " * 1000] * 500, 128)
    assert tokenizer.encode(["early", "latest"])[1].tolist() == [1, 1]


def test_auto_tokenizer_reproduces_the_stored_sequences(prepare, texts, tmp_path):
    from transformers import AutoTokenizer

    texts = [text for text in texts[:300] if len(text) < 500] + ["Ünïcode\u00a0café 朝\x07x"]
    path = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    others = write(tmp_path / "others.txt", "\n".join(" ".join(text.split()[::-1]) for text in texts))
    public, _ = prepare(others, public=True, tokenizer=None, vocab_size=400)
    result, dataset = prepare(path, tokenizer=public["path"], seq_len=512)
    loaded = AutoTokenizer.from_pretrained(dataset.tokenizer_path)
    expected = loaded(texts, padding="max_length", max_length=512).input_ids
    assert np.array_equal(dataset.train.gather(range(len(texts))), expected)
    assert (len(loaded), loaded.mask_token_id) == (400, dataset.manifest.special.mask)
    assert sorted(loaded.all_special_ids) == list(dataset.manifest.special.all)
    assert result["tokenizer"] == public["tokenizer"]


AWKWARD = st.sampled_from(["w1", "W12", " ", " ", "\n", "\u00a0", "\u0301", "\x07", "朝", "[SEP]", "'", "Σ"])


@given(
    batches=st.lists(st.lists(st.lists(AWKWARD | st.text(max_size=3)).map("".join), max_size=4), max_size=4)
)
def test_remembered_words_give_the_ids_of_whole_texts(vocabulary, batches):
    tokenizer = load_tokenizer(vocabulary)
    plain = Tokenizer.from_file(f"{vocabulary}/tokenizer/tokenizer.json")
    plain.encode_special_tokens = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dp_sweeps.data.tokenizer._MOST_CHARS", 20)
        for texts in batches:
            expected = [plain.encode(text, add_special_tokens=False).ids for text in texts]
            tokens, lengths = tokenizer.encode(texts)
            assert lengths.tolist() == [len(ids) for ids in expected]
            assert tokens.tolist() == [number for ids in expected for number in ids]


@pytest.fixture(scope="module", params=[False, True], ids=["gpt2", "digits-apart"])
def byte_level(request):
    """A vocabulary that has merged runs of spaces, so a cut inside one would change the ids."""
    backend, splitter = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Digits(individual_digits=True)
    backend.pre_tokenizer = pre_tokenizers.Sequence([digits, splitter]) if request.param else splitter
    trainer = trainers.BpeTrainer(initial_alphabet=splitter.alphabet(), special_tokens=["<end>"])
    backend.train_from_iterator(map("".join, product(PIECES, repeat=3)), trainer)
    return backend, TextTokenizer(backend, dict.fromkeys(("pad", "bos", "eos"), "<end>"), "bytes")


def test_remembered_words_give_a_byte_level_tokenizers_ids(byte_level):
    backend, tokenizer = byte_level
    texts = ["", *map("".join, product(PIECES, repeat=4)), ""]
    expected = [encoding.ids for encoding in backend.encode_batch(texts)]
    tokens, lengths = tokenizer.encode(texts)
    assert len(tokenizer._words._ids) < len(texts)
    assert lengths.tolist() == [len(ids) for ids in expected]
    assert tokens.tolist() == [number for ids in expected for number in ids]


def test_text_that_spells_a_special_token_stays_text(prepare, tmp_path):
    _, dataset = prepare(write(tmp_path / "a.txt", "w1 [MASK] [SEP]"))
    assert by_individual(dataset) == [["w1 [ mask ] [ sep ]"]]


def word_level_folder(folder, words, special, config):
    vocabulary = {word: number for number, word in enumerate([*words, *special])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=special[1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    write(folder / "config.json", "{}")
    write(folder / "tokenizer.json", tokenizer.to_str())
    write(
        folder / "tokenizer_config.json", json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **config})
    )
    return folder


def test_a_foreign_tokenizer_neither_truncates_pads_nor_overflows(prepare, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)  # tokenizer.json alone is enough
    special = ["<pad>", "<unk>", "<s>", "</s>", "<gap>"]
    words = [f"v{number}" for number in range(70_000)]
    folder = word_level_folder(tmp_path / "big", words, special, {"mask_token": {"content": "<gap>"}})
    _, dataset = prepare(write(tmp_path / "a.txt", "v1 v69999 </s> v3"), tokenizer=folder, seq_len=7)
    assert dataset.train.gather([0]).tolist() == [[70_002, 1, 69_999, 70_001, 3, 70_003, 70_000]]
    assert (dataset.manifest.special.mask, dataset.manifest.vocab_size) == (70_004, 70_005)


def test_a_folder_with_only_vocab_txt(prepare, tmp_path):
    write(tmp_path / "old" / "vocab.txt", "\n".join([*BERT, "play", "##ing"]))
    write(tmp_path / "old" / "config.json", '{"model_type": "bert"}')
    _, dataset = prepare(write(tmp_path / "a.txt", "Playing"), tokenizer=tmp_path / "old", seq_len=5)
    assert dataset.train.gather([0]).tolist() == [[2, 5, 6, 3, 0]]


def test_unusable_tokenizers_are_refused(prepare, tmp_path):
    text = write(tmp_path / "a.txt", "w1")
    changed = prepare(text)[1].tokenizer_path / "tokenizer.json"
    changed.write_text(changed.read_text().replace('"w17":', '"other":'))
    prepare = partial(prepare, public_tokenizer=True)
    causes = {
        word_level_folder(tmp_path / "decoder", ["w1"], ["<eos>", "<unk>"], {}): "lacks these tokens",
        write(tmp_path / "broken" / "tokenizer.json", "{").parent: "Cannot load",
        write(
            tmp_path / "bare" / "config.json", '{"model_type": "bert"}'
        ).parent: "no vocabulary|Cannot load",
        tmp_path / "absent": "is neither",
        changed.parents[1]: "was changed",
    }
    for folder, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            prepare(text, tokenizer=folder)
