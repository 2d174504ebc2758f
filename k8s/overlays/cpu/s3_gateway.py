"""The one open port of an S3 server's pod. It holds each answer back until the server's volume is synced.

SeaweedFS and MinIO answer a write that a power cut can still undo, and no setting of theirs changes that.
Every answer waits, not only a successful write's: a client whose write got no answer repeats it, is told
that the object exists, and then relies on that object.
"""

import asyncio
import ctypes
import os
import signal
import sys
from asyncio import StreamReader, StreamWriter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

VOLUME = "/data"
OPEN_PORT = 9000
SERVER_PORT = 8333
CHUNK_BYTES = 1 << 20
_synced: dict[str, dict[str, tuple[int, int, int]]] = {}  # for each folder, the last state of each entry


@contextmanager
def opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_changed_files(folder: str) -> None:
    """For SeaweedFS, which appends to a few large files. `fsync` works on every kind of volume.

    A folder's files come before its subfolders, so that objects reach the disk before their names do.
    """
    entries = [entry for entry in os.scandir(folder) if entry.name != "lost+found"]
    states = {}
    for entry in entries:
        with suppress(FileNotFoundError):  # compaction removes a file once it has synced its replacement
            status = entry.stat()
            states[entry.path] = (status.st_ino, status.st_size, status.st_mtime_ns)

    earlier = _synced.get(folder, {})
    if states != earlier:
        changed = [path for path in states if states[path] != earlier.get(path)]
        for path in [*changed, folder]:
            with suppress(FileNotFoundError), opened(path) as descriptor:
                os.fsync(descriptor)
        _synced[folder] = states
    for entry in entries:
        if entry.is_dir():
            with suppress(FileNotFoundError):
                sync_changed_files(entry.path)


def sync_file_system(folder: str) -> None:
    """For MinIO, which has a folder for each object: too many to look through before each answer."""
    with opened(folder) as descriptor:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Gateway:
    def __init__(self, sync: Callable[[str], None]) -> None:
        self._sync = sync
        self._one_sync = asyncio.Lock()
        self._failed = False

    async def serve(self) -> None:
        server = await asyncio.start_server(self._connect, port=OPEN_PORT, limit=CHUNK_BYTES)
        await server.serve_forever()

    async def _connect(self, from_client: StreamReader, to_client: StreamWriter) -> None:
        with suppress(OSError), closing(to_client):
            from_server, to_server = await asyncio.open_connection(
                "127.0.0.1", SERVER_PORT, limit=CHUNK_BYTES
            )
            requests = asyncio.create_task(self._pass_requests(from_client, to_server))
            try:
                await self._pass_answers(from_server, to_client)
            finally:
                requests.cancel()

    async def _pass_requests(self, from_client: StreamReader, to_server: StreamWriter) -> None:
        with suppress(OSError), closing(to_server):
            while chunk := await from_client.read(CHUNK_BYTES):
                to_server.write(chunk)
                await to_server.drain()

    async def _pass_answers(self, from_server: StreamReader, to_client: StreamWriter) -> None:
        while chunk := await from_server.read(CHUNK_BYTES):
            # An S3 client sends one request at a time on a connection, so each answer begins a chunk.
            if b"HTTP/".startswith(chunk[:5]) and not await self._make_durable():
                return
            to_client.write(chunk)
            await to_client.drain()

    async def _make_durable(self) -> bool:
        """One failure is final, since Linux reports a lost write only once and a second sync would pass."""
        async with self._one_sync:
            if not self._failed:
                try:
                    await asyncio.to_thread(self._sync, VOLUME)
                except OSError as error:
                    self._failed = True
                    print(
                        f"Cannot sync {VOLUME}, so no more requests are answered: {error}. "
                        "Repair the volume, then delete this pod.",
                        file=sys.stderr,
                    )
            return not self._failed


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process ignores it otherwise
    sync = {"seaweedfs": sync_changed_files, "minio": sync_file_system}[sys.argv[1]]
    asyncio.run(Gateway(sync).serve())
