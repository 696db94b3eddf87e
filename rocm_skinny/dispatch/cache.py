"""The measurements made on this machine: a file for each stamp, shared by all its processes.

The process that measures holds the file's lock. Others wait and then read its results, so they
neither disturb its timings nor reach other verdicts. Where nothing can be written, results last
as long as the process.
"""

import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Iterable, Iterator

import msgspec
from filelock import FileLock

from rocm_skinny import settings
from rocm_skinny.dispatch.table import Entry, Rejection, Stamp, Table, read_table
from rocm_skinny.files import FileError, read_json, write_json
from rocm_skinny.kernels.tile import Tile

logger = logging.getLogger("rocm_skinny")
_LOCK_SECONDS = 300
# Up to 20 MB. A program that makes up shapes must not grow the file without end.
_MOST_ENTRIES = 20_000


class Cache:
    def __init__(self, stamp: Stamp) -> None:
        digest = hashlib.sha256(msgspec.json.encode(stamp)).hexdigest()[:12]
        self.path = settings.cache_folder() / f"{stamp.slug}-{digest}.json"
        self.table = Table.empty(stamp)
        self._running = self.path.with_suffix(".running")
        self._threads = threading.RLock()
        self._locked = self.writable = self._warned = False
        self._saved = self.table
        with contextlib.suppress(FileError):  # reported once the lock is held
            self._read()

    def earlier_tables(self) -> list[Table]:
        """This GPU's files from other software."""
        tables = []
        for path in sorted(self.path.parent.glob(f"{self.table.stamp.slug}-*.json")):
            with contextlib.suppress(FileError):  # reported by whoever has that stamp
                tables += [read_table(path)] if path != self.path else []
        return tables

    def add(self, entries: Iterable[Entry] = (), rejected: Iterable[Rejection] = ()) -> None:
        """Call while `locked`, which saves them at its end."""
        self.table = self.table.plus(entries, rejected)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Read what other processes have added, and save what this one adds."""
        with self._threads, contextlib.ExitStack() as stack:
            if self._locked:
                yield
                return
            self.writable = False
            with self._surviving_disk_errors():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path.with_suffix(".lock"), _LOCK_SECONDS))
                self.writable = True
            self._locked = True
            try:
                self._recover()
                yield
            finally:
                self._locked = False
                self.save()

    @contextlib.contextmanager
    def watching(self, tile: Tile) -> Iterator[None]:
        """Leave a note that outlives the process if the tile kills it or its GPU context."""
        if self.writable:
            with self._surviving_disk_errors():
                self._running.write_bytes(msgspec.json.encode(tile))
        try:
            yield
        except (KeyboardInterrupt, SystemExit):  # vLLM turns signals into the second
            self._forget_running()
            raise
        self._forget_running()

    def save(self) -> bool:
        """Whether the file now has everything."""
        if self.writable and self.table != self._saved:
            with self._surviving_disk_errors():
                if len(self.table.entries) > _MOST_ENTRIES:
                    raise OSError(f"{self.path} is full at {_MOST_ENTRIES} entries; delete it")
                write_json(self.path, self.table)
                self._saved = self.table
        return self.table == self._saved

    def _read(self) -> None:
        if not os.path.isfile(self.path):
            return
        saved = read_table(self.path)
        if saved.stamp != self.table.stamp:
            raise FileError(self.path, f"made for {saved.stamp} - at `$.stamp`")
        self.table, self._saved = self.table.plus(saved.entries, saved.rejected), saved

    def _recover(self) -> None:
        """Deal with a damaged file, and with what a killed holder of the lock left."""
        try:
            self._read()
        except FileError as error:
            logger.warning("rocm_skinny rebuilds its damaged cache: %s", error)
            self._saved = Table.empty(self.table.stamp)
            if self.writable:
                with self._surviving_disk_errors():
                    self.path.replace(self.path.with_suffix(".damaged"))
        if not self.writable:
            return
        with contextlib.suppress(FileError):  # usually, there is no such note
            tile = read_json(self._running, Tile)
            logger.warning("rocm_skinny will not use %s: a process died while running it", tile)
            self.add(rejected=[Rejection(tile, "a process died while running it")])
            if not self.save():
                self.writable = False  # which keeps the note for the next start
                return
        self._forget_running()
        with self._surviving_disk_errors():
            for draft in self.path.parent.glob(f".{self.path.name}.*.draft"):
                draft.unlink()

    def _forget_running(self) -> None:
        if self.writable:
            with self._surviving_disk_errors():
                self._running.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _surviving_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # the lock's timeout is one too
            if not self._warned:
                logger.warning(
                    "rocm_skinny cannot keep its measurements, and will repeat them at each start. "
                    "%s can name another folder. %s",
                    settings.CACHE,
                    error,
                )
            self._warned = True
