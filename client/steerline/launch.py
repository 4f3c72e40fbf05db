"""Run a server as a child process for the length of a `with` block."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from steerline.errors import SteerlineError

SERVE = (sys.executable, "-m", "steerline", "serve")


@dataclass(frozen=True)
class LocalServer:
    url: str
    process: subprocess.Popen[bytes]  # leads its own process group
    log: Path


@contextmanager
def local_server(
    arguments: Sequence[str],
    log: Path,
    *,
    env: Mapping[str, str] | None = None,
    command: Sequence[str] = SERVE,
    port: int | None = None,
    timeout: float = 1800,
) -> Iterator[LocalServer]:
    """Start `steerline serve *arguments` on loopback, and wait until it is healthy."""
    port = free_port(port or 0)  # or another server would answer in its place
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, *arguments, "--host", "127.0.0.1", "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**os.environ, "VLLM_HOST_IP": "127.0.0.1", **(env or {})},
            start_new_session=True,
        )
    server = LocalServer(f"http://127.0.0.1:{port}", process, log)
    try:
        _wait_until_healthy(server, timeout)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port(port: int = 0, host: str = "127.0.0.1") -> int:
    """`port` if nothing listens on it, or for 0 any such port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise SteerlineError(f"Cannot listen: {error.strerror}. Choose another --port.") from None


def _wait_until_healthy(server: LocalServer, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    with httpx.Client(trust_env=False) as http:
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(f"{server.url}/health").is_success:
                    return
            time.sleep(0.25)
    tail = "\n".join(server.log.read_text(errors="replace").splitlines()[-25:])
    raise SteerlineError(f"The server did not start. The end of {server.log}:\n{tail}")
