"""Runs the protocol's requests on a folder or a bucket, and repeats those that fail."""

import contextlib
import datetime
import os
import threading
import time
from pathlib import Path
from typing import Any
from urllib import parse, request

from gradopt_jax.sites.requests import Create, Delete, Get, List, Pause, Put, Request, Result, Steps

# A part of a snapshot may take minutes on a slow link. A store that is silent is given up sooner.
_CLIENT = {"allow_http": True, "timeout": "15m", "connect_timeout": "5s", "read_timeout": "60s"}
_RETRIES = {"max_retries": 0, "retry_timeout": datetime.timedelta(0)}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class StoppedError(Exception):
    """Ends the protocol, wherever it is."""


class Store:
    """A connection to one run's folder or prefix.

    Attributes:
        fault: While the store is out of reach, since when and why.
        stopped: Once it is set, no further request is made.
    """

    def __init__(self, url: str | os.PathLike[str], creates: bool = True) -> None:
        try:
            import obstore
        except ImportError as error:
            raise ImportError('Site needs the extra "sites": pip install ".[sites]"') from error
        self._obstore, self.url = obstore, os.fspath(url)
        self.bytes_sent = self.bytes_received = self.outages = 0
        self.fault: tuple[float, Exception] | None = None
        self.stopped, self._answered_at = threading.Event(), time.monotonic()
        self._store: Any
        if "://" in self.url and not self.url.startswith("file://"):
            options: Any = {"client_options": _CLIENT, "retry_config": _RETRIES}
            if parse.urlparse(self.url).scheme not in ("s3", "gs", "az"):
                raise ValueError("the store must be a folder, or a file, s3, gs or az URL.")
            self._store = obstore.store.from_url(self.url, **options)
            return
        path = (
            request.url2pathname(parse.urlparse(self.url).path) if "://" in self.url else self.url
        )
        folder = Path(path).expanduser().absolute()
        if creates:
            folder.mkdir(parents=True, exist_ok=True)
        elif not folder.is_dir():
            raise ValueError("there is no such folder.")
        self._store = obstore.store.LocalStore(folder)

    def run(self, steps: Steps[Result], patience: float | None = None) -> Result:
        """Runs a part of the protocol. With `patience`, it gives up on an outage of that length."""
        answer = None
        while True:
            try:
                asked = steps.send(answer)
            except StopIteration as end:
                return end.value
            answer = self._answered(asked, patience)

    def has_answered_within(self, seconds: float) -> bool:
        """A server that hangs gives no error for a long time, but it fails this test."""
        return not self.fault and time.monotonic() - self._answered_at < seconds

    def check_reach(self, patience: float) -> None:
        if (fault := self.fault) and time.monotonic() - fault[0] > patience:
            cause = str(fault[1]).partition("\n")[0]
            raise ConnectionError(
                f"the store has not answered for {patience:.0f} seconds. Check its address, that "
                f"the bucket exists, and the credentials. The last error was: {cause}"
            )

    def _answered(self, asked: Request, patience: float | None) -> Any:
        pause = _FIRST_PAUSE
        while not self.stopped.is_set():
            try:
                answer, self.fault = self._tried(asked), None
                self._answered_at = time.monotonic()
                return answer
            except (self._obstore.exceptions.BaseError, OSError) as error:
                self.outages += self.fault is None
                self.fault = self.fault[0] if self.fault else time.monotonic(), error
            if patience is not None:
                self.check_reach(patience)
            self.stopped.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise StoppedError

    def _tried(self, asked: Request) -> Any:
        match asked:
            case Get(key):
                try:
                    data = bytes(self._store.get(key).bytes())
                except FileNotFoundError:
                    return None
                self.bytes_received += len(data)
                return data
            case Put(key, data) | Create(key, data):
                self.bytes_sent += len(data)
                mode = "create" if isinstance(asked, Create) else "overwrite"
                try:
                    self._store.put(key, data, mode=mode, use_multipart=False)
                except self._obstore.exceptions.AlreadyExistsError:
                    return False
                return True
            case List(folder, after):
                return [x["path"] for x in self._store.list(folder, offset=after or None).collect()]
            case Delete(keys):
                for key in keys:
                    with contextlib.suppress(FileNotFoundError):
                        self._store.delete(key)
            case Pause(seconds):
                self.stopped.wait(seconds)
        return None
