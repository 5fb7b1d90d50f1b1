"""--processes N: this process becomes the first of N, so that signals and the exit status work as with one."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tcgan.errors import InputError, LostProcessError
from tcgan.system.threads import usable_cores

_SECONDS_TO_FOLLOW = 10


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def processes(count: int | None) -> Iterator[None]:
    if count is None or "WORLD_SIZE" in os.environ:
        if count not in (None, started := int(os.environ.get("WORLD_SIZE", 1))):
            raise InputError(f"The launcher started {started} processes, not {count}.", "Leave out --processes.")
        if "TCGAN_RENDEZVOUS" in os.environ:
            threading.Thread(target=_end_with_the_first, daemon=True).start()
        yield
    elif count == 1:
        yield
    else:
        with tempfile.TemporaryDirectory() as folder, _leading(count, Path(folder, "rendezvous")):
            yield


@contextmanager
def _leading(count: int, rendezvous: Path) -> Iterator[None]:
    loopback = "Loopback Pseudo-Interface 1" if sys.platform == "win32" else socket.if_nameindex()[0][1]
    # A file and the loopback interface, so that other machines cannot join in.
    os.environ |= {"TCGAN_RENDEZVOUS": rendezvous.as_uri(), "GLOO_SOCKET_IFNAME": loopback}
    os.environ |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "RANK": "0", "LOCAL_RANK": "0"}
    os.environ.setdefault("OMP_NUM_THREADS", str(max(usable_cores() // count, 1)))
    others = [
        subprocess.Popen(
            [sys.executable, "-m", "tcgan", *sys.argv[1:]],
            env=os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches the first alone, which tells the others at a step's end
        )
        for rank in range(1, count)
    ]
    done = threading.Event()
    for other in others:
        threading.Thread(target=_end_if_it_dies, args=(other, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        for other in others:
            other.kill()  # the first writes last, so they have nothing left to do
            other.communicate()


def _end_with_the_first() -> None:
    os.read(0, 1)  # the pipe closes when the first process ends, however it ends
    os._exit(0)


def _end_if_it_dies(other: subprocess.Popen[bytes], done: threading.Event) -> None:
    """A GPU's exchange waits for a dead process for ever, and so does the rendezvous."""
    if other.wait() and not done.wait(_SECONDS_TO_FOLLOW):
        print(f"Error: {LostProcessError()}", file=sys.stderr, flush=True)
        os._exit(1)
