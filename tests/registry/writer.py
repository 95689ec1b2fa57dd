"""A process that enrols nodes and prints each one that the registry acknowledged.

`statements FOLDER` has a child killed at each SQL statement of an enrolment in turn; `fill FOLDER`
writes until the disk is full; `PREFIX FOLDER` writes until its parent kills it.
"""

import itertools
import os
import signal
import sqlite3
import sys
from pathlib import Path

import trio

from tests.registry.sites import Site, enrol
from tunnel.registry.store import StoreUnavailable

MOST_NODES = 3000


def die_at_statement(number):
    statements, connect = itertools.count(), sqlite3.connect

    def trace(_statement):
        if next(statements) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(trace)
        return db

    sqlite3.connect = traced


async def write(folder, prefix, count, before=lambda: None):
    async with Site(folder).open() as registry:
        before()
        for number in range(count):
            await enrol(registry, f"{prefix}-{number}")
            print(f"{prefix}-{number}", flush=True)


def use_up(folder):
    room = os.statvfs(folder)
    assert room.f_blocks * room.f_frsize <= 2**20, "this is not the test's small disk"
    (folder / "ballast").write_bytes(bytes(room.f_bavail * room.f_frsize))


async def fill(folder):
    try:
        await write(folder, "node", MOST_NODES)
    except StoreUnavailable as error:
        print(error, file=sys.stderr)
    use_up(folder)
    async with Site(folder).open() as registry:
        print("full:", *(name for name, node in registry.directory.nodes.items() if node.key))
        os.remove(folder / "ballast")
        os.remove(folder / "spare")
        await enrol(registry, "later")


def die_at_every_statement(folder):
    """Forks for each, which spares an interpreter's start."""
    for number in itertools.count():
        if not os.fork():
            trio.run(write, folder, f"try{number}", 1, lambda n=number: die_at_statement(n))
            os._exit(0)
        if os.wait()[1] != signal.SIGKILL:
            return


if __name__ == "__main__":
    mode, folder = sys.argv[1], Path(sys.argv[2])
    if mode == "statements":
        die_at_every_statement(folder)
    elif mode == "fill":
        trio.run(fill, folder)
    else:
        trio.run(write, folder, mode, MOST_NODES)
