"""The two instruments: what a program cost, and what the fake server saw of it."""

import os
import resource
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import numpy.typing as npt
import peer_tools
from harness import Server, free_port, get, serving

TIMEOUT_S = 3600
Integers = npt.NDArray[np.int64]


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def fake_server(ttft_ms: int, gap_ms: int) -> Iterator[Server]:
    port = free_port()
    timing = ["--ttft-us", ttft_ms * 1000, "--gap-us", gap_ms * 1000]
    with serving([peer_tools.fake_server(), "--port", port, *timing], port) as server:
        yield server


@dataclass
class Served:
    """The streams that the fake server finished, in the order of their arrival."""

    arrival_ns: Integers
    first_token_ns: Integers
    end_ns: Integers
    prompt_tokens: Integers
    output_tokens: Integers

    @staticmethod
    def by(server: Server) -> "Served":
        log = np.array(get(f"{server.url}/log").split(), dtype=np.int64).reshape(-1, 5)
        return Served(*log[log[:, 0].argsort()].T)

    def expect(self, requests: int, output_tokens: int) -> None:
        seen = len(self.arrival_ns), int(self.output_tokens.sum())
        assert seen == (requests, output_tokens), f"served {seen} requests and tokens, not {requests, output_tokens}"

    def all_overlapped(self) -> bool:
        return bool(self.first_token_ns.max() < self.end_ns.min())


@dataclass
class Cost:
    exit_code: int
    output: str
    started_ns: int
    wall_s: float
    cpu_s: float
    peak_mib: float

    def expect(self, *exit_codes: int) -> "Cost":
        assert self.exit_code in exit_codes, f"exit code {self.exit_code}:\n{self.output[-3000:]}"
        return self


def ended_children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def running_cpu_s(pid: int) -> float:
    """Of all threads, from the scheduler's nanoseconds."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def run(command: Sequence[object], meanwhile: Callable[[subprocess.Popen[bytes]], None] = lambda _: None) -> Cost:
    """Runs a program to its end, as the leader of a session."""
    with scratch() as folder, (folder / "output").open("wb") as output:
        # A child of Python inherits Python's peak memory as its own; a child of GNU time does not.
        words = [str(word) for word in [peer_tools.debian("time"), "-f", "%M", "-o", folder / "peak", *command]]
        cpu_before_s, started_ns = ended_children_cpu_s(), time.time_ns()
        process = subprocess.Popen(words, stdout=output, stderr=output, cwd=folder, start_new_session=True)
        ended = os.pidfd_open(process.pid)
        try:
            meanwhile(process)
            # Popen's own timeout polls, which would round the wall time up.
            assert select.select([ended], [], [], TIMEOUT_S)[0], f"{command[0]} did not end"
            wall_s = (time.time_ns() - started_ns) / 1e9
        finally:
            os.close(ended)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        peak_mib = int((folder / "peak").read_text().split()[-1]) / 1024
        said = (folder / "output").read_text(errors="replace")
        return Cost(process.returncode, said, started_ns, wall_s, ended_children_cpu_s() - cpu_before_s, peak_mib)


def run_many_processes(command: Sequence[object]) -> Cost:
    """For a program whose workers are not all waited for: samples its whole session.

    Memory is the anonymous part, since the workers share their libraries, and walking their pages would stall them.
    """
    cpu_s: dict[int, float] = {}
    memory_kib = [0]

    def sample(leader: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while leader.poll() is None and time.monotonic() < deadline:
            memory_kib.append(0)
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with suppress(OSError, IndexError):
                    if os.getsid(pid) == leader.pid:
                        cpu_s[pid] = max(cpu_s.get(pid, 0), running_cpu_s(pid))
                        memory_kib[-1] += int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0])
            time.sleep(1)

    cost = run(command, sample)
    cost.cpu_s, cost.peak_mib = max(cost.cpu_s, sum(cpu_s.values())), max(memory_kib) / 1024
    return cost


def query(sql: str) -> list[Any]:
    with duckdb.connect() as database:
        return database.execute(sql).fetchall()


def p99(values: npt.ArrayLike) -> float:
    return float(np.percentile(np.asarray(values, dtype=np.float64), 99))
