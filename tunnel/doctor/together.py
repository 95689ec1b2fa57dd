"""Runs checks at the same time, and keeps their order."""

from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from typing import TypeVar

import trio

from tunnel.doctor import limits
from tunnel.doctor.finding import Finding

Item = TypeVar("Item")
Result = TypeVar("Result")


async def each_of(
    items: Iterable[Item], function: Callable[[Item], Awaitable[Result]]
) -> list[Result]:
    results: dict[int, Result] = {}
    turns = trio.Semaphore(limits.AT_ONCE)

    async def run(index: int, item: Item) -> None:
        async with turns:
            results[index] = await function(item)

    async with trio.open_nursery() as nursery:
        for index, item in enumerate(items):
            nursery.start_soon(run, index, item)
    return [results[index] for index in sorted(results)]


async def findings_of(
    items: Iterable[Item], check: Callable[[Item], Awaitable[list[Finding]]]
) -> list[Finding]:
    return list(chain.from_iterable(await each_of(items, check)))


async def together(*checks: Callable[[], Awaitable[list[Finding]]]) -> list[list[Finding]]:
    return await each_of(checks, lambda check: check())
