"""Records: one clean text and one user id each, with a label or as a chat if the options say so."""

import string
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dp_sweeps.data.cells import as_label, as_text, person_of, with_plain_newlines
from dp_sweeps.data.chats import Chat, from_messages, from_pair
from dp_sweeps.data.ids import IdCheck, as_user
from dp_sweeps.data.inputs import InputFile, Position, place_of
from dp_sweeps.data.readers import READERS, Reading
from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.text import MAX_RECORD_CHARS, too_long

_MOST_SAMPLED = 50_000
_LEAST_SAMPLED = 5  # of a file's records, unless all are
_LEAST_CHARS = 20  # Many people write the same short text, so in one file those do not count.
_MUCH = 1 / 3


class Record(NamedTuple):
    text: str  # empty when the row has none; of a chat, all its messages
    user: str | None  # None without a user column, or if the row has neither text nor id
    label: int  # the number of its class, or 0
    chat: Chat | None


def read_records(files: list[InputFile], reading: Reading, labels: Sequence[str] = ()) -> Iterator[Record]:
    """After the last record, what is doubtful about them all is added to the reading's doubts."""
    ids, repeats = IdCheck(), RepeatCheck()
    classes = {as_label(label): number for number, label in enumerate(labels)}
    first: Chat | None = None
    for file in files:
        for number, cell, stored_user, other in READERS[file.format](file.path, reading):
            try:
                chat = _chat(cell, other, reading, place_of(file, number)) if reading.chats else None
                text = (
                    with_plain_newlines("\n".join(m.content for m in chat.messages)).strip()
                    if chat
                    else as_text(cell)
                )
                user = as_user(stored_user) if reading.user_column else None
                label = _class_of(other, classes, reading) if classes and text else 0
            except (UnicodeError, TypeError) as error:
                raise unreadable(file, number, error) from None
            if len(text) > MAX_RECORD_CHARS:
                raise too_long(place_of(file, number))
            if user == "" and text:
                raise InputError(
                    f"{place_of(file, number)} has text but no id in {reading.user_column!r}. "
                    "Every record needs its owner: check --user-column, fill it in, or remove the record."
                )
            if first is None and text:
                first = chat
            if first and chat and text and chat.templated != first.templated:
                raise InputError(
                    f"{chat.place} and {first.place} differ: one has plain strings, and one has lists of "
                    "messages. Give every prompt and completion in one of the two forms."
                )
            if user and not text and not user.strip(string.punctuation):
                user = None  # A row of dashes or of units is no one's.
            if user:
                ids.see(user, text, file, number)
            if text:
                repeats.see(text, user and person_of(user), file)
            yield Record(text, user or None, label, chat)
    reading.doubts.extend(ids.doubts())
    if repeated := repeats.found(within_a_file=not (reading.public or reading.user_column)):
        if repeated.by_others and not reading.public:
            effect = "Each copy counts as another individual, which weakens its author's guarantee."
            reading.doubts.append(f"{repeated.what}. {effect} Give each record once.")
        else:
            reading.warnings.append(f"{repeated.what}. Give each record once.")


def decoded_rows(
    file: InputFile, reading: Reading, decode: Callable[[Any], str]
) -> Iterator[tuple[Position, str, str | None]]:
    """Each row's number, clean text and `decode`d second column, which is `None` if either is absent."""
    for number, stored_text, stored_second, _ in READERS[file.format](file.path, reading):
        try:
            text = as_text(stored_text)
            second = decode(stored_second) if reading.user_column and text else None
        except (UnicodeError, TypeError) as error:
            raise unreadable(file, number, error) from None
        yield number, text, second


def _chat(cell: Any, completion: Any, reading: Reading, place: str) -> Chat:
    return from_pair(cell, completion, place) if reading.other_column else from_messages(cell, place)


def _class_of(cell: Any, classes: dict[str, int], reading: Reading) -> int:
    if not (label := as_label(cell)):
        raise TypeError(f"text but no label in {reading.other_column!r}. Fill it in, or remove the record")
    if label not in classes:
        raise TypeError("a label that is not among --labels. Add it there, or remove the record")
    return classes[label]


def unreadable(file: InputFile, number: Position, error: Exception) -> InputError:
    what = "holds text that is not valid Unicode" if isinstance(error, UnicodeError) else f"has {error}"
    return InputError(f"{place_of(file, number)} {what}.")


class Repeated(NamedTuple):
    what: str
    by_others: bool  # whether the copies count as other individuals than the originals do


class RepeatCheck:
    """A record is sampled if its hash is below a limit that falls, so all its copies are or none is."""

    def __init__(self) -> None:
        self._limit = 2**32
        self._files: list[InputFile] = []
        self._copies: Counter[tuple[int, int, int, str | None]] = Counter()  # by hash, length, file and user

    def see(self, text: str, user: str | None, file: InputFile) -> None:
        if not self._files or file is not self._files[-1]:
            self._files.append(file)
        if (hashed := zlib.crc32(text.encode())) < self._limit:
            self._copies[hashed, len(text), len(self._files) - 1, user] += 1
            if len(self._copies) > _MOST_SAMPLED:
                self._limit //= 2
                self._copies = Counter({key: n for key, n in self._copies.items() if key[0] < self._limit})

    def found(self, within_a_file: bool) -> Repeated | None:
        first: dict[tuple[int, int], int] = {}  # the first file that has each text
        chars: Counter[int] = Counter()
        sampled: Counter[int] = Counter()
        repeated: Counter[tuple[bool, int, int]] = Counter()  # characters, by `by_others` and the two files
        for (hashed, length, later, user), copies in self._copies.items():
            chars[later] += length * copies
            sampled[later] += 1
            earlier = first.setdefault((hashed, length), later)
            if earlier != later and (user is None or (hashed, length, earlier, user) in self._copies):
                repeated[user is None, earlier, later] += length * copies
            elif length >= _LEAST_CHARS and earlier != later:
                repeated[True, earlier, later] += length * copies
            elif length >= _LEAST_CHARS and within_a_file:
                repeated[True, later, later] += length * (copies - 1)
        for (by_others, *pair), size in sorted(repeated.items(), reverse=True):
            judged = [file for file in pair if sampled[file] >= _LEAST_SAMPLED or self._limit == 2**32]
            if any(size >= _MUCH * chars[file] for file in judged):
                one, other = (self._files[file].path for file in pair)
                whose = "its own records" if one is other else f"the records of {one}"
                return Repeated(f"{other} repeats many of {whose}, as if a file were given twice", by_others)
        return None
