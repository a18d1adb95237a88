"""Zarr over HTTP, through the project's retries and cache."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import zarr.abc.store as interface
from zarr.core.buffer import Buffer, BufferPrototype

from aurora_jax.data import fetching
from aurora_jax.data.arrays import ArrayStore, Wanted
from aurora_jax.data.store import Field
from aurora_jax.data.values import is_blank
from aurora_jax.errors import UserError

_replies: contextvars.ContextVar[dict[str, bytes]] = contextvars.ContextVar("replies")
"""The chunks fetched for the fields being read. They enter the cache once those have proved good."""


@functools.cache
def _threads(process: int) -> concurrent.futures.Executor:
    """Apart from the threads in which Zarr decodes, so that waiting never holds up decoding."""
    return concurrent.futures.ThreadPoolExecutor(32)


class HttpStore(interface.Store):
    """A read-only Zarr store. HTTP lists no folders, so it needs consolidated metadata.

    Chunks are cached under `edition`, and not at all without one: only a service promises not to change them.
    """

    supports_writes = supports_deletes = False
    supports_listing = True  # So that an attempt reaches `list_dir`, which says what to do.

    def __init__(self, url: str, edition: str | None = None):
        super().__init__(read_only=True)
        self.url, self.edition = url, edition
        self._index: dict[str, bytes | None] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HttpStore) and other.url == self.url

    def __reduce__(self) -> tuple:
        return HttpStore, (self.url, self.edition)

    async def get(self, key: str, prototype: BufferPrototype, byte_range: Any = None) -> Buffer | None:
        work = functools.partial(contextvars.copy_context().run, self._get, key, byte_range)
        content = await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), work)
        return None if content is None else prototype.buffer.from_bytes(content)

    def _get(self, key: str, part: Any) -> bytes | None:
        span: tuple = ()
        if isinstance(part, interface.RangeByteRequest):
            span = part.start, part.end - part.start
        elif part is not None:
            span = (part.offset if isinstance(part, interface.OffsetByteRequest) else -part.suffix,)
        url = fetching.join(self.url, key)
        name = f"{fetching.shown(url)} {span}"
        replies = _replies.get(None)
        if replies is None:  # Metadata and coordinates, which xarray reads more than once while it opens.
            if name not in self._index:
                self._index[name] = fetching.fetch(url, *span)
            return self._index[name]
        if self.edition is None:
            return fetching.fetch(url, *span)
        name += f" {self.edition}"
        if (kept := fetching.recall(name)) is not None:
            return kept
        content: bytes | None = fetching.fetch(url, *span)
        if content is not None:
            replies[name] = content
        return content

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._get, key, None) is not None

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def list_dir(self, prefix: str = "") -> AsyncIterator[str]:
        raise UserError(
            "it has no consolidated metadata, which HTTP needs. Run zarr.consolidate_metadata on it."
        )

    list = list_prefix = list_dir


class RemoteArrayStore(ArrayStore):
    """The fields of a dataset in an `HttpStore`."""

    remote = True

    def read_chunk(self, wanted: Wanted) -> Iterator[tuple[int, Field]]:
        with _collecting() as replies:
            fields = list(super().read_chunk(wanted))
        yield from fields
        # This is reached only if no field was refused. Blank days are repaired now and then.
        if not any(is_blank(field.values) for _, field in fields):
            for name, content in replies.items():
                fetching.keep(name, content)


@contextlib.contextmanager
def _collecting() -> Iterator[dict[str, bytes]]:
    token = _replies.set({})
    try:
        yield _replies.get()
    finally:
        _replies.reset(token)
