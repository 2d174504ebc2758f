"""Training a WordPiece vocabulary on public text, and checking where a given vocabulary came from.

A model publishes its vocabulary, so that must never come from sensitive text.
"""

import string
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from dp_sweeps.data.dataset import TRAINED_PREFIX, Dataset, is_dataset
from dp_sweeps.data.sketch import Sketch, sketch_of
from dp_sweeps.data.tokenizer import TextTokenizer
from dp_sweeps.preparation.options import Options
from dp_sweeps.spec import InputError, flag
from dp_sweeps.store.files import locate

_MODEL_FILES = ("config.json", "adapter_config.json")
_ROLES = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ASCII = string.ascii_lowercase + string.digits  # always known, for the text that the tokenizer meets later
_RAREST_SHARE = 2e-5  # of all characters; a rarer one is not worth two places in the vocabulary
_LONGEST_WORD = 100  # WordPiece makes a longer one [UNK]
_SAMPLE_CHARS = 12_000_000


class Origin(NamedTuple):
    unknown: bool = False
    learned_from: Sketch | None = None  # the text, if `prepare` learned the vocabulary for another dataset


def origin_of(options: Options) -> Origin:
    """Refuses a tokenizer of unknown origin for sensitive text, unless it was declared public."""
    given = locate(options.tokenizer) if options.tokenizer else None
    if given is None or not given.is_dir():
        return Origin()
    if folder := next(filter(is_dataset, (given, given.parent)), None):
        origin = _of_dataset(Dataset.open(folder))
    else:
        origin = Origin(unknown=not any((given / name).is_file() for name in _MODEL_FILES))
    if origin.unknown and not (options.public or options.public_tokenizer):
        raise InputError(
            f"It is not known what the tokenizer in {given} was learned from, and the model will publish its "
            "words. Give a model's folder or name, or a public dataset that `prepare` trained one for. Or, "
            f"if it saw public text alone, declare that with {flag('public_tokenizer', True)}, which the "
            "statement records."
        )
    return origin


def _of_dataset(source: Dataset) -> Origin:
    manifest = source.manifest
    sketch = sketch_of(source)
    if not (manifest.tokenizer.startswith(TRAINED_PREFIX) or sketch.vocabulary.encoded):
        return Origin(manifest.unknown_tokenizer)
    text_hash = sketch.text_hash if sketch.text == sketch.vocabulary else ""
    return Origin(learned_from=Sketch(text_hash=text_hash, text=sketch.vocabulary))


def with_vocabulary(sketch: Sketch, origin: Origin, options: Options) -> Sketch:
    """Add the text that the vocabulary was learned from. Refuse it if that shares this sensitive text."""
    if not options.tokenizer:
        return sketch.changed(vocabulary=sketch.text)
    if origin.learned_from is None:
        return sketch
    if not options.public and sketch.shares_text(origin.learned_from):
        raise InputError(
            f"The vocabulary in {options.tokenizer} was learned from some of this very text, so the model "
            "would reveal its words. Use one from other, public text, or a Hugging Face name."
        )
    return sketch.changed(vocabulary=origin.learned_from.text)


def train_wordpiece(texts: Iterable[str], vocab_size: int) -> TextTokenizer:
    """A tokenizer of `vocab_size` tokens, or fewer if the text holds too few different words."""
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sample = map(tokenizer.normalizer.normalize_str, _sample(texts, min(_SAMPLE_CHARS, 4000 * vocab_size)))
    splits = map(tokenizer.pre_tokenizer.pre_tokenize_str, sample)
    words = Counter(word for split in splits for word, _ in split if len(word) <= _LONGEST_WORD)
    alphabet = _alphabet(words, vocab_size)
    words = Counter({word: count for word, count in words.items() if alphabet.issuperset(word)})
    inner = {character for word in words for character in word[1:]}.union(_ASCII)
    # The trainer breaks ties between merges by id, and numbers the ## pieces in a hash map's order.
    # Handing it every single-character piece as a "special" token fixes those ids, and so the result.
    fixed = [*_ROLES.values(), *sorted(alphabet), *(f"##{character}" for character in sorted(inner))]
    learner = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.WordPieceTrainer(vocab_size=vocab_size, special_tokens=fixed, show_progress=False)
    learner.train_from_iterator(words.elements(), trainer)
    tokenizer.model = models.WordPiece(learner.get_vocab(with_added_tokens=False), unk_token="[UNK]")
    tokenizer.add_special_tokens(list(_ROLES.values()))
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", fixed.index("[SEP]")), ("[CLS]", fixed.index("[CLS]"))
    )
    tokenizer.decoder = decoders.WordPiece()
    return TextTokenizer(tokenizer, _ROLES, TRAINED_PREFIX + "{id}")


def _sample(texts: Iterable[str], budget: int) -> list[str]:
    """Every k-th text, for the least power of two k that fits `budget` characters."""
    kept: list[str] = []
    stride = 1
    size = 0
    for number, text in enumerate(texts):
        if number % stride == 0:
            kept.append(text)
            size += len(text)
            while size > budget and len(kept) > 1:
                kept = kept[::2]
                stride *= 2
                size = sum(map(len, kept))
    return kept


def _alphabet(words: Counter[str], vocab_size: int) -> set[str]:
    """ASCII, and the commonest other characters in up to half of the places that are left."""
    alphabet = set(_ASCII + string.punctuation)
    room = (vocab_size - len(_ROLES) - len(alphabet) - len(_ASCII)) // 4
    counts: Counter[str] = Counter()
    for word, count in words.items():
        for character in word:
            counts[character] += count
    least = _RAREST_SHARE * counts.total()
    others = sorted((-n, character) for character, n in counts.items() if character not in alphabet)
    return alphabet.union(character for negated, character in others[:room] if -negated >= least)
