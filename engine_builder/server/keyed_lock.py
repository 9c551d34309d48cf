"""Slow checks, such as reading a model's weights, kept off the threads that answer other requests."""

import asyncio
import weakref
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class KeyedLock:
    """Callers with one key go one after another, and hold no thread while they wait. The first does the slow work."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def run(self, key: str, function: Callable[[], T]) -> T:
        async with self._locks.setdefault(key, asyncio.Lock()):
            return await asyncio.to_thread(function)
