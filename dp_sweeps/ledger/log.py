"""An append-only sequence of numbered documents. All it asks of storage is `create_if_absent`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dp_sweeps.spec.errors import InputError
from dp_sweeps.store.files import Format, Location, create_if_absent, names_in


@dataclass(frozen=True)
class Log:
    """Entries 1, 2, 3 … Whoever creates entry n + 1 knows that entries 1 to n were all there was."""

    folder: Location
    format: Format

    def length(self, known: int = 0) -> int:
        """The number of entries. With `known` of them seen before, it looks only for later ones."""
        if not known:
            stems = (name.removesuffix(".json") for name in names_in(self.folder))
            known = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        while self.path(known + 1).is_file():
            known += 1
        return known

    def read(self, number: int) -> dict[str, Any]:
        path = self.path(number)
        if not path.is_file():
            raise InputError(f"The ledger is damaged: {path} is missing. Restore it from a backup.")
        return self.format.read(path)

    def create(self, number: int, body: Mapping[str, Any]) -> bool:
        return create_if_absent(self.path(number), (self.format.dumps(body) + "\n").encode())

    def path(self, number: int) -> Location:
        return self.folder / f"{number:08d}.json"
