"""An S3 server on the loopback, in a network namespace of its own, with made-up keys.

A client that lacks credentials would ask a cloud's metadata server. Here it has some, is told not
to ask, and could reach nothing but the loopback anyway.
"""

import contextlib
import os
import subprocess
import sys
import time
import urllib.request

from gradopt_jax.demo import launcher, link

BUCKET = "bucket"
_INSIDE = "GRADOPT_OWN_NETWORK"
_SERVER = """
import io, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple
# Moto checks a condition and then writes, so only one request at a time makes that atomic.
app, lock = create_backend_app("s3"), threading.Lock()
def atomic(environ, start):
    size = int(environ.get("CONTENT_LENGTH") or 0)
    environ["wsgi.input"] = io.BytesIO(environ["wsgi.input"].read(size))
    with lock:
        return list(app(environ, start))
run_simple("127.0.0.1", int(sys.argv[1]), atomic, threaded=True)
"""


def run_isolated(arguments: list[str], rate: str | None = None, **options):
    """Runs Python in a network of its own, in which `server` may be used."""
    address = launcher.free_address()
    env = {k: x for k, x in launcher.environment().items() if not k.startswith("AWS_")}
    env |= {
        _INSIDE: address,
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return subprocess.run(link.shaped(rate, [sys.executable, *arguments]), env=env, **options)


def is_isolated() -> bool:
    return _INSIDE in os.environ


@contextlib.contextmanager
def server():
    """Yields the server's process, once it has a bucket."""
    address = os.environ[_INSIDE]
    command = [sys.executable, "-c", _SERVER, address.partition(":")[2]]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _made_bucket(address):
                if process.poll() is not None:
                    raise RuntimeError('The S3 server did not start. Install the extra "test".')
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


def _made_bucket(address: str) -> bool:
    try:
        urllib.request.urlopen(urllib.request.Request(f"http://{address}/{BUCKET}", method="PUT"))
    except OSError:
        return False
    return True
