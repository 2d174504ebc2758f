"""Small inputs, and a dataset read back as words."""

import json
import random

from tokenizers import Tokenizer

from dp_sweeps.tasks import task_of

WORDS = [f"w{number}" for number in range(200)]


def lines(seed, count, words=8):
    """Texts that no other seed gives."""
    draws = random.Random(seed)
    return [" ".join(draws.choices(WORDS, k=words)) for _ in range(count)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_rows(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_jsonl(path, rows):
    """`rows` holds (author, text) pairs."""
    return write_rows(path, ({"author": author, "text": text} for author, text in rows))


def by_individual(dataset, split="train"):
    """For each individual, the text of each of their sequences."""
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_path / "tokenizer.json"))
    sequences = getattr(dataset, split)
    texts = [[] for _ in range(sequences.individuals)]
    every = range(len(sequences))
    for owner, ids in zip(owners_of(sequences), sequences.gather(every), strict=True):
        texts[owner].append(tokenizer.decode(ids.tolist()))
    return texts


def spelled(dataset, rows):
    """Pairs of ids and labels, as the tokens' names. A dash is no label."""
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_path / "tokenizer.json"))
    return [
        [" ".join("-" if n < 0 else tokenizer.id_to_token(n) for n in row) for row in pair] for pair in rows
    ]


def owners_of(split):
    """The number, within the split, of each sequence's owner, as its index file has it."""
    owners = split._index["individual"].astype(int)
    return owners if split._packs is None else owners[split._packs[:-1]]


def next_token_rows(split, *arguments):
    return task_of(split.layout).next_token_rows(split, *arguments)


def class_rows(split, *arguments):
    return task_of(split.layout).rows(split, *arguments)
