"""The registry in one SQLite file: a lone relay's store, or a relay's copy of a shared one."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import trio

from tunnel.errors import TunnelError
from tunnel.files import write_private
from tunnel.registry.store import FORMAT, Changes, StoreUnavailable, Writes, check_format

FILE_NAME = "registry.db"
_APPLICATION_ID = int.from_bytes(b"tunl")
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE head (revision INTEGER NOT NULL, is_copy INTEGER NOT NULL);
    CREATE TABLE records (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    INSERT INTO head VALUES (0, 0);
"""

T = TypeVar("T")


class SqliteStore:
    """Uses the rollback journal: unlike a write-ahead log, it lets a full disk still be read."""

    def __init__(self, path: Path) -> None:
        self.path = path

    async def read(self, since: int = 0) -> Changes:
        def select(db: sqlite3.Connection) -> Changes:
            revision = _revision(db)
            if since and since == revision:
                return Changes(revision, {}, whole=False)
            return Changes(revision, dict(db.execute("SELECT name, value FROM records")))

        return await self._run(select)

    async def commit(self, expected: int, writes: Writes, at_least: int = 0) -> int | None:
        def swap(db: sqlite3.Connection) -> int | None:
            if _revision(db) != expected:
                return None
            return _write(db, max(expected + 1, at_least), writes)

        return await self._run(swap, writing=True)

    async def is_copy(self) -> bool:
        return bool(
            await self._run(lambda db: db.execute("SELECT is_copy FROM head").fetchone()[0])
        )

    async def overwrite(self, changes: Changes, *, is_copy: bool) -> None:
        """Takes over what another store holds."""

        def take(db: sqlite3.Connection) -> None:
            if changes.whole:
                db.execute("DELETE FROM records")
            db.execute("UPDATE head SET is_copy = ?", (is_copy,))
            _write(db, changes.revision, dict.fromkeys(changes.removed) | changes.records)

        await self._run(take, writing=True)

    async def _run(self, work: Callable[[sqlite3.Connection], T], *, writing: bool = False) -> T:
        return await trio.to_thread.run_sync(self._transact, work, writing)

    def _transact(self, work: Callable[[sqlite3.Connection], T], writing: bool) -> T:
        try:
            if not self.path.exists():
                write_private(self.path, _empty_database(), replace=False)
            with closing(sqlite3.connect(self.path, isolation_level=None)) as db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                    raise sqlite3.DatabaseError("not a tunnel registry")
                check_format(db.execute("PRAGMA user_version").fetchone()[0], self.path)
                result = work(db)
                db.execute("COMMIT")
                return result
        except (sqlite3.OperationalError, OSError) as error:
            raise StoreUnavailable(
                f"cannot {'write' if writing else 'read'} the registry {self.path} ({error}); "
                "check the disk's free space and the file's owner"
            ) from error
        except sqlite3.DatabaseError as error:
            raise TunnelError(
                f"{self.path} is damaged ({error}); move it away and run `tunnel restore`"
            ) from error


def _empty_database() -> bytes:
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(_SCHEMA)
        return db.serialize()


def _revision(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT revision FROM head").fetchone()[0])


def _write(db: sqlite3.Connection, revision: int, writes: Writes) -> int:
    for name, value in writes.items():
        if value is None:
            db.execute("DELETE FROM records WHERE name = ?", (name,))
        else:
            db.execute("REPLACE INTO records VALUES (?, ?)", (name, value))
    db.execute("UPDATE head SET revision = ?", (revision,))
    db.execute(f"PRAGMA user_version = {FORMAT}")
    return revision
