"""Maps that calibration and `evaluate` have computed, kept so that sweeps need no network."""

import hashlib
import io
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

FILE = "maps.sqlite"
_MOST_BYTES = 2**28


class MapMemo:
    """Keyed by the network's input, so that an edited image is never mistaken for its old self.

    It holds the maps of one `owner`, a digest of weights and settings, and only as many as fit in
    256 MB. It is a cache: whatever goes wrong with it, the maps are computed instead.
    """

    def __init__(self, path: Path, owner: str) -> None:
        self._path, self._owner = path, owner

    def recall(self, images: np.ndarray) -> np.ndarray | None:
        query = "SELECT maps FROM maps WHERE owner = ? AND input = ?"
        with suppress(sqlite3.Error), closing(self._connect()) as store:
            for (blob,) in store.execute(query, (self._owner, self.key(images))):
                return np.load(io.BytesIO(blob))
        return None

    def keep(self, entries: list[tuple[bytes, np.ndarray]]) -> None:
        with suppress(sqlite3.Error, OSError), closing(self._connect()) as store, store:
            store.execute("DELETE FROM maps WHERE owner < ? OR owner > ?", (self._owner,) * 2)
            pages, free, size = (
                store.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
            room = _MOST_BYTES - (pages - free) * size
            for key, maps in entries:
                if (room := room - maps.nbytes) > 0:
                    np.save(stream := io.BytesIO(), maps)
                    row = (self._owner, key, stream.getvalue())
                    store.execute("INSERT OR IGNORE INTO maps VALUES (?, ?, ?)", row)

    @staticmethod
    def key(images: np.ndarray) -> bytes:
        return (
            hashlib.sha256(np.ascontiguousarray(images).data).digest() + str(images.shape).encode()
        )

    def _connect(self) -> sqlite3.Connection:
        store = sqlite3.connect(self._path)
        store.execute("CREATE TABLE IF NOT EXISTS maps (owner, input, maps, UNIQUE (owner, input))")
        return store
