"""A dataset's tokenizer: where it comes from, how it is saved, and turning text into ids quickly."""

import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from dp_sweeps.data.dataset import Dataset, is_dataset, token_dtype
from dp_sweeps.data.split import Special
from dp_sweeps.spec import InputError
from dp_sweeps.store.files import local_copy
from dp_sweeps.store.s3 import S3Path, is_s3

BYTES = "bytes"  # the name of a tokenizer that has no words, and from whose ids any text can be read back
_NEEDED = ("pad", "cls", "sep", "mask")
_USUAL = {  # for a tokenizer_config.json that leaves these to its class: BERT's spelling, then RoBERTa's
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "unk": ("[UNK]", "<unk>"),
}
_ROLES = (*_USUAL, "bos", "eos")
_SAMPLE = "The Café's  naïve owner paid $1,024.50 for 東京 maps;\n\tUNBELIEVABLE, isn't it?"
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_KEPT = ("chat_template", "model_max_length", "clean_up_tokenization_spaces")  # of tokenizer_config.json
Roles = dict[str, str]  # each role's token
Parts = tuple[Tokenizer, Roles, dict[str, Any]]  # The last are the `_KEPT` settings.
Tokenised = tuple[NDArray, NDArray[np.int64]]  # the ids of all the texts end to end, and how many each has
_MOST_CHARS = 3_000_000  # about 300,000 words, in 45 MB
# The last two bytes in UTF-8 of each space beyond ASCII. U+180E was one until Unicode 6.3.
_SPACE_ENDINGS = [
    int.from_bytes(space.encode()[-2:])
    for space in (*filter(str.isspace, map(chr, range(0x80, 0x3001))), "\u180e")
]


class TextTokenizer:
    """Encodes text as text: no special token is added, and none can be spelled."""

    def __init__(self, backend: Tokenizer, roles: Roles, name: str, settings: dict | None = None) -> None:
        """`roles` gives the token for pad and unk, and for cls, sep and mask or, in a decoder's, bos and eos.

        `{id}` in `name` is a content id. `settings` are further entries for tokenizer_config.json.
        """
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        self._backend = backend
        self._roles = dict(roles)
        self.settings = dict(settings or {})
        vocabulary = backend.get_vocab()
        ids = {role: vocabulary[token] for role, token in roles.items()}
        added = backend.get_added_tokens_decoder()
        every = {*ids.values(), *(number for number, token in added.items() if token.special)}
        first, last = ("cls", "sep") if "mask" in ids else ("bos", "eos")
        self.special = Special(
            pad=ids["pad"], cls=ids[first], sep=ids[last], mask=ids.get("mask"), all=tuple(sorted(every))
        )
        self.id_of = vocabulary.__getitem__
        self.end_token = roles[last]
        self.unknown: int | None = ids.get("unk")
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.dtype = token_dtype(self.vocab_size)
        parts = json.loads(backend.to_str())
        content = [parts["normalizer"], parts["pre_tokenizer"], parts["model"], ids, sorted(every)]
        content.append({number: token.content for number, token in added.items()})
        self.fingerprint = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
        self._words = WordCache(self._encode_each, self.dtype) if splits_by_word(parts) else None
        self.name = name.replace("{id}", self.fingerprint[:12])

    def __reduce__(self) -> tuple[type, tuple]:
        """Unpickle through `__init__`, since a pickled backend forgets `encode_special_tokens`."""
        return TextTokenizer, (self._backend, self._roles, self.name, self.settings)

    def encode(self, texts: list[str]) -> Tokenised:
        """The ids of all the texts end to end, and how many each text has."""
        return self._words.encode(texts) if self._words else self._encode_each(texts)

    def _encode_each(self, texts: list[str]) -> Tokenised:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        lengths = np.fromiter(map(len, encodings), np.int64, len(texts))
        ids = chain.from_iterable([encoding.ids for encoding in encodings])
        return self._as_text(np.fromiter(ids, self.dtype, lengths.sum())), lengths

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[NDArray, NDArray]]:
        """Each text's ids, and the span of characters that each of those covers."""
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [(self._as_text(np.array(each.ids)), np.array(each.offsets)) for each in encodings]

    def _as_text(self, tokens: NDArray) -> NDArray:
        # SentencePiece models list "</s>" as an ordinary piece too, and so can still produce it from text.
        spelled = np.isin(tokens, [number for number in self.special.all if number != self.unknown])
        if spelled.any():
            if self.unknown is None:
                raise InputError(f"The text spells a special token, which {self.name} cannot keep as text.")
            tokens[spelled] = self.unknown
        return tokens

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids))

    def with_aliases(self) -> tuple["TextTokenizer", dict[str, str], NDArray]:
        """A copy that has a further token for each special one, which no text can guess.

        It comes with those aliases, and with this tokenizer's id for each of the copy's.
        """
        backend = Tokenizer.from_str(self._backend.to_str())
        backend.post_processor = None  # it may trim the offsets
        added = {n: token for n, token in backend.get_added_tokens_decoder().items() if n in self.special.all}
        aliases = {token.content: f"<{secrets.token_hex(8)}>" for token in added.values()}
        for token in added.values():  # It keeps the settings by which it takes in the spaces around it.
            token.content = aliases[token.content]
            token.special = False
        backend.add_tokens(list(added.values()))
        own_ids = np.arange(self.vocab_size + len(added), dtype=np.int32)
        own_ids[np.array(list(map(backend.token_to_id, aliases.values())))] = list(added)
        return TextTokenizer(backend, self._roles, self.name), aliases, own_ids

    def added_around(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that `tokenizer(text)` puts before a text's own, and after them."""
        encoding = self._backend.encode(_SAMPLE)
        own = [place for place, part in enumerate(encoding.sequence_ids) if part is not None]
        return (tuple(encoding.ids[: own[0]]), tuple(encoding.ids[own[-1] + 1 :])) if own else ((), ())

    @property
    def named_tokens(self) -> dict[str, str]:
        """Such as `eos_token`, as the saved tokenizer has them and a chat template reads them."""
        config = {f"{role}_token": token for role, token in self._roles.items()} | self.settings
        return {key: token for key, token in config.items() if key.endswith("_token") and token}

    def agrees_with(self, other: "TextTokenizer") -> bool:
        """Whether both give text the same ids. Saving a tokenizer again can change its fingerprint."""

        def behaviour(of: TextTokenizer) -> tuple:
            marks = of.special.cls, of.special.sep, of.special.mask
            return of._backend.get_vocab(), marks, of._backend.encode(_SAMPLE, add_special_tokens=False).ids

        return behaviour(self) == behaviour(other)

    def save(self, folder: Path) -> None:
        """Save under the generic class, so that `AutoTokenizer` takes tokenizer.json exactly as it is."""
        folder.mkdir(exist_ok=True)
        self._backend.save(str(folder / "tokenizer.json"), pretty=False)
        config = {key: self.settings[key] for key in _KEPT if key in self.settings}
        config |= {**self.named_tokens, "tokenizer_class": _GENERIC_CLASS}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")


def load_tokenizer(address: str) -> TextTokenizer:
    """From a prepared dataset's folder, a Hugging Face folder, or a name on the Hugging Face hub."""
    if address == BYTES:
        return _of_bytes()
    folder = S3Path.at(address) if is_s3(address) else Path(address).expanduser()
    if is_dataset(folder):
        dataset = Dataset.open(folder)
        tokenizer = _load(str(dataset.tokenizer_path), dataset.manifest.tokenizer)
        if tokenizer.fingerprint != dataset.manifest.tokenizer_fingerprint:
            raise InputError(f"The tokenizer in {dataset.path} was changed. Prepare that dataset again.")
        return tokenizer
    if folder.is_dir():
        with local_copy(folder) as copy:
            return _load(str(copy), f"{folder.resolve().name}-{{id}}")
    if is_s3(address) or folder.exists() or address.startswith((".", "~", "/")) or address.count("/") > 1:
        raise InputError(f"The tokenizer {address} is neither a folder nor a Hugging Face name.", "tokenizer")
    return _load(address, address)


def _of_bytes() -> TextTokenizer:
    vocabulary = {byte: number for number, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    return TextTokenizer(backend, dict.fromkeys(("pad", "bos", "eos"), "<end>"), BYTES)


def _load(address: str, name: str) -> TextTokenizer:
    locate = Path(address).joinpath if Path(address).is_dir() else partial(_downloaded, address)
    try:
        backend, roles, kept = _from_json(locate) or _from_transformers(address)
    except Exception as error:  # the hub, the network, the files and their parsers each have their own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the tokenizer {address}: {reason}") from None
    settings = {key: value for key, value in kept.items() if value is not None}
    templates = settings.get("chat_template")
    if isinstance(templates, list | dict):  # There are several, each with its name.
        named = templates if isinstance(templates, dict) else {t["name"]: t["template"] for t in templates}
        settings["chat_template"] = named.get("default")
    # A role that `_used` fills in or leaves out is saved as it was, since a chat template may write it.
    settings |= {f"{role}_token": roles.get(role) for role in ("bos", "eos", "unk")}
    tokenizer = TextTokenizer(backend, _used(roles, address), name, settings)
    if tokenizer.vocab_size <= len(tokenizer.special.all):
        raise InputError(f"The tokenizer {address} has no vocabulary. Is its tokenizer.json missing?")
    return tokenizer


def _used(roles: Roles, address: str) -> Roles:
    """An encoder's roles if it has them all. Else a decoder's, whose end token fills in for any other."""
    lacking = [role for role in _NEEDED if role not in roles]
    if not lacking:
        return {role: token for role, token in roles.items() if role in _USUAL}
    if "eos" not in roles:
        raise InputError(
            f"The tokenizer {address} lacks these tokens: {', '.join(lacking)} for an encoder, or eos for a "
            "decoder. Use one such as google-bert/bert-base-uncased or openai-community/gpt2."
        )
    used = {role: roles.get(role, roles["eos"]) for role in ("pad", "bos", "eos")}
    # GPT-2 calls its end token the unknown one too, though no text gives it.
    return used | ({"unk": roles["unk"]} if roles.get("unk") not in (None, *used.values()) else {})


def _downloaded(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file))
    except EntryNotFoundError:
        raise FileNotFoundError(file) from None


def _from_json(locate: Callable[[str], Path]) -> Parts | None:
    """Most tokenizers are whole in these two files, which saves the seconds that importing torch takes."""
    try:
        backend = Tokenizer.from_buffer(locate("tokenizer.json").read_bytes())
        config = json.loads(locate("tokenizer_config.json").read_bytes())
    except FileNotFoundError:
        return None
    kept = {key: config.get(key) for key in _KEPT}
    with suppress(FileNotFoundError):
        kept["chat_template"] = locate("chat_template.jinja").read_text(encoding="utf-8")
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    named = {}
    for role in _ROLES:
        if token := config.get(f"{role}_token"):
            named[role] = token["content"] if isinstance(token, dict) else token
    roles = {}
    for role, usual in _USUAL.items():
        if token := next(filter(special.__contains__, [named[role]] if role in named else usual), None):
            roles[role] = token
    if len(roles) == len(_USUAL):
        return backend, {role: token for role, token in named.items() if token in special} | roles, kept
    whole = config.get("tokenizer_class") == _GENERIC_CLASS and special.issuperset(named.values())
    return (backend, named, kept) if whole and "eos" in named else None


def _from_transformers(address: str) -> Parts:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(address, trust_remote_code=False)
    tokens = {role: getattr(loaded, f"{role}_token") for role in _ROLES}
    roles = {role: str(token) for role, token in tokens.items() if token}
    backend = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    return backend, roles, {key: getattr(loaded, key) for key in _KEPT}


def splits_by_word(parts: Mapping[str, Any]) -> bool:
    """Whether a text's ids are those of its words, end to end, under this tokenizer.json.

    BERT's steps never look across a space. GPT-2's pattern joins a space to what follows it, and to no word
    before it.
    """
    if any(
        token["rstrip"] or token["content"].split() != [token["content"]] for token in parts["added_tokens"]
    ):
        return False
    splitter = parts["pre_tokenizer"] or {}
    if parts["normalizer"]:
        return (parts["normalizer"]["type"], splitter.get("type")) == ("BertNormalizer", "BertPreTokenizer")
    steps = [step for step in splitter.get("pretokenizers", [splitter]) if step.get("type") != "Digits"]
    return [(s.get("type"), s.get("use_regex"), s.get("add_prefix_space")) for s in steps] == [
        ("ByteLevel", True, False)
    ]


class WordCache:
    """Tokenises each distinct word once. It is only for a tokenizer that `splits_by_word`."""

    def __init__(self, encode: Callable[[list[str]], Tokenised], dtype: np.dtype) -> None:
        self._encode = encode
        self._dtype = dtype
        self._ids: dict[str, bytes] = {}
        self._chars = 0

    def encode(self, texts: list[str]) -> Tokenised:
        distinct, which, first_words = _words(texts)
        stored = self._ids_of(distinct)
        ids = np.frombuffer(b"".join(stored), self._dtype)
        sizes = np.fromiter(map(len, stored), np.int64) // self._dtype.itemsize
        edges = np.concatenate([[0], np.cumsum(sizes[which])])
        shifts = (np.cumsum(sizes) - sizes)[which] - edges[:-1]
        return ids[np.arange(edges[-1]) + np.repeat(shifts, sizes[which])], np.diff(edges[first_words])

    def _ids_of(self, words: list[str]) -> list[bytes]:
        if self._chars > _MOST_CHARS:
            self._ids = {}  # Another thread goes on with the table that it has.
            self._chars = 0
        known = self._ids
        stored = list(map(known.get, words))
        places = [place for place, ids in enumerate(stored) if ids is None]
        tokens, lengths = self._encode([words[place] for place in places])
        content = tokens.tobytes()
        edges = [0, *(tokens.itemsize * np.cumsum(lengths)).tolist()]
        for place, (start, end) in zip(places, pairwise(edges), strict=True):
            stored[place] = known[words[place]] = content[start:end]
            self._chars += len(words[place])
        return stored  # type: ignore[return-value]


def _words(texts: list[str]) -> tuple[list[str], NDArray[np.int32], NDArray[np.intp]]:
    """The distinct words; which of them each word is; and each text's first word, then the number of words.

    A word has the spaces before it, of whatever kind.
    Arrow is handed buffers, because its conversions from and to other arrays import pandas.
    """
    import pyarrow as pa  # It is slow to import, and every command imports this module.

    encoded = [text.encode() for text in texts]
    content = b"".join(encoded)
    starts = np.cumsum([0, *map(len, encoded)])
    values = np.frombuffer(content, np.uint8)
    spaces = np.flatnonzero((values[2:] == ord(" ")) & (values[1:-1] > ord(" "))) + 2
    endings = values[spaces - 2].astype(np.uint16) << 8 | values[spaces - 1]
    is_edge = np.zeros(len(content) + 1, bool)
    is_edge[starts] = is_edge[spaces[~np.isin(endings, _SPACE_ENDINGS)]] = True
    edges = np.flatnonzero(is_edge)
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(content)]
    words = pa.Array.from_buffers(pa.large_string(), len(edges) - 1, buffers).dictionary_encode()
    which = np.frombuffer(words.indices.buffers()[1], np.int32, len(words))
    return words.dictionary.to_pylist(), which, np.searchsorted(edges, starts)
