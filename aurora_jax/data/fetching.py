"""Fetching bytes over HTTP with bounded retries, and the size-limited cache of good replies."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from time import sleep
from typing import TypeVar

import requests
import urllib3

from aurora_jax.caches import cache_folder
from aurora_jax.console import progress_bar
from aurora_jax.errors import UserError

ATTEMPTS = 6
FIRST_PAUSE = 1.0
"""Seconds before the second attempt. Each pause is twice the last, unless the server names one."""
LONGEST_PAUSE = 120
TIMEOUT = (15, 60)
"""Seconds to connect, and of silence in a reply."""
CACHE_GIGABYTES = 10.0

_PASSING = (408, 429, 500, 502, 503, 504)
Result = TypeVar("Result")


_reached: set[str] = set()
"""Hosts that have answered. For any other, a failed connection more likely means no network than a hiccup."""


class BadReply(UserError):
    """A reply that cannot be right, and may be right if asked for again."""


@functools.cache
def _session(process: int) -> requests.Session:
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=64))
    return session


def shown(url: str) -> str:
    """An address without the password or token that it may carry, fit for messages and saved files."""
    return re.sub(r"(?<=://)[^/@]*@", "", url.partition("?")[0])


def join(root: str, path: str) -> str:
    """The address of a file under a root, keeping the root's query."""
    base, mark, query = root.partition("?")
    return f"{base.rstrip('/')}/{urllib.parse.quote(path)}{mark}{query}"


def _get(url: str, headers: dict[str, str], receive: Callable[[requests.Response], Result]) -> Result | None:
    host = urllib.parse.urlsplit(url).netloc
    for attempt in range(ATTEMPTS):
        pause = FIRST_PAUSE * 2**attempt
        try:
            with _session(os.getpid()).get(url, headers=headers, stream=True, timeout=TIMEOUT) as reply:
                _reached.add(host)
                problem = f"it answered {reply.status_code} {reply.reason}"
                if reply.ok:
                    return receive(reply)
                if reply.status_code == 404:
                    return None
                if reply.status_code not in _PASSING:
                    raise UserError(
                        f"Cannot fetch {shown(url)}: {problem}. Check the address and your access."
                    )
                with contextlib.suppress(KeyError, urllib3.exceptions.InvalidHeader):
                    pause = urllib3.Retry().parse_retry_after(reply.headers["Retry-After"])
        except BadReply as error:
            problem = str(error)
        except (requests.exceptions.ChunkedEncodingError, requests.exceptions.ContentDecodingError):
            problem = "the reply was cut short"
        except requests.RequestException as error:
            problem = f"the connection failed ({type(error).__name__})"
            if attempt and host not in _reached:
                break
        if pause > LONGEST_PAUSE:
            problem += f" and asks for a pause of {pause:.0f} s"
            break
        sleep(pause * (attempt < ATTEMPTS - 1))
    raise UserError(
        f"Cannot fetch {shown(url)} in {attempt + 1} {'tries' if attempt else 'try'}: {problem}. "
        "Check the network, try later, or name a mirror as SERVICE@URL."
    )


def fetch(
    url: str,
    start: int | None = None,
    length: int | None = None,
    use: Callable[[bytes], Result] = bytes,  # type: ignore[assignment]
) -> Result | None:
    """`use` of a file, or of `length` bytes from `start`; None if there is no such file.

    A negative start counts from the end. If `use` raises `BadReply`, the bytes are fetched again.

    """
    span = (
        ""
        if start is None
        else str(start)
        if start < 0
        else f"{start}-{start + length - 1 if length else ''}"
    )

    def receive(reply: requests.Response) -> Result:
        if start is not None and reply.status_code != 206:
            raise UserError(
                f"The server of {shown(url)} ignores requests for part of a file. "
                "Name another as SERVICE@URL, or download the file and name that."
            )
        if (
            start is not None
            and start >= 0
            and not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        ):
            raise BadReply("it sent another part of the file")
        if length and len(reply.content) != length:
            raise BadReply(f"it sent {len(reply.content):,} bytes of {length:,}")
        return use(reply.content)

    return _get(url, {"Range": f"bytes={span}", "Accept-Encoding": "identity"} if span else {}, receive)


def download(url: str, path: Path, progress: bool) -> bool:
    """Copy a whole file to disk, and say whether there is one."""

    def receive(reply: requests.Response) -> bool:
        size = int(reply.headers.get("Content-Length") or 0)
        with path.open("wb") as file, progress_bar(disable=not progress) as bar:
            task = bar.add_task(f"Fetching {path.name} (MB)", total=-(-size // 10**6) or None)
            for piece in reply.iter_content(10**6):
                file.write(piece)
                bar.advance(task)
        return True

    return bool(_get(url, {}, receive))


def _entry(key: str) -> Path:
    return cache_folder("downloads") / hashlib.sha256(key.encode()).hexdigest()


def recall(key: str) -> bytes | None:
    """What was kept under a key, if it is still there and whole."""
    try:
        stored = _entry(key).read_bytes()
        os.utime(_entry(key))
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(memoryview(stored)[32:]).digest() == stored[:32] else None


_unswept: dict[Path, float] = {}
"""For each cache, the bytes that this process has added since it last looked at the total."""


def keep(key: str, content: bytes) -> None:
    """Add to the cache, and drop what has gone unused longest once it is full. A full disk is no error."""
    try:
        limit = float(os.environ.get("AURORA_JAX_CACHE_GB") or CACHE_GIGABYTES) * 1e9
    except ValueError:
        raise UserError("AURORA_JAX_CACHE_GB must be a number of gigabytes, such as 10.") from None
    if len(content) + 32 > limit:
        return
    path = _entry(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.writelines([hashlib.sha256(content).digest(), content])
        Path(file.name).replace(path)
        _unswept[path.parent] = _unswept.get(path.parent, limit) + len(content) + 32
        if _unswept[path.parent] > limit / 10:
            _unswept[path.parent] = 0
            _sweep(path.parent, limit * 0.9)


def _sweep(folder: Path, room: float) -> None:
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
