"""Large files: `diff` beside DuckDB, what ten times the rows costs the other commands, and a long replay."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import duckdb
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from clients import TTFT_MS, UNTRUSTED, Outcome, Work
from harness import TAILGATE
from metering import TIMEOUT_S, Cost, Served, fake_server, run, scratch
from results import BUILDS, OURS, Goal, Row, Settings, each, line, number
from workloads import Trace, agent_trace, as_recording, large_log, large_run

SENDING_S = 2
PERCENTILES = """
select filename, class, count(*),
  quantile_cont(ttft_us, [0.5, 0.95, 0.99]),
  quantile_cont((e2e_us - ttft_us) / (output_tokens - 1), [0.5, 0.95, 0.99]),
  quantile_cont(e2e_us, [0.5, 0.95, 0.99])
from read_parquet(?, filename = true) where outcome = 'ok' group by all
"""


def diff(settings: Settings) -> Iterator[Row]:
    rows = settings.size(1_000_000, 20_000)
    files = [str(large_run(rows, 1024, 64, side)) for side in range(2)]
    peaks_mib: dict[str, list[float]] = {build: [] for build in BUILDS}

    def measure(name: str) -> float:
        if name in BUILDS:
            cost, report = reporting("diff", *files, binary=BUILDS[name])
            assert [side["rows"] for side in json.loads(report)["runs"]] == [rows, rows]
            peaks_mib[name].append(cost.peak_mib)
            return cost.wall_s
        with duckdb.connect() as database:
            started = time.perf_counter()
            groups = database.execute(PERCENTILES, [files]).fetchall()
            assert sum(group[2] for group in groups) == 2 * rows
            return time.perf_counter() - started

    figures = settings.alternate([*BUILDS, "DuckDB"], measure)
    yield Row(f"`diff` of {rows:,} rows a side", "s", figures, Goal(3, "DuckDB"))
    yield Row("`diff`: peak memory of that", "MiB", peaks_mib)


def live_diff(settings: Settings) -> Iterator[Row]:
    """The same two files, as runs and as recordings, which they are without their lags."""
    rows = settings.size(1_000_000, 20_000)
    runs = [large_run(rows, 1024, 64, side) for side in range(2)]
    files = {OURS: [as_recording(path) for path in runs], "a paired diff": runs}
    costs = settings.alternate(list(files), lambda name: reporting("diff", *files[name])[0])
    seconds = each(costs, lambda cost: cost.wall_s)
    yield Row(f"`diff` of two recordings, {rows:,} rows a side", "s", seconds, Goal(2, "a paired diff"))
    yield Row("`diff` of two recordings: peak memory of that", "MiB", each(costs, lambda cost: cost.peak_mib))


def reporting(*words: object, binary: str = TAILGATE) -> tuple[Cost, str]:
    with scratch() as folder:
        cost = run([binary, *words, "--json", folder / "report.json"]).expect(0)
        return cost, (folder / "report.json").read_text()


Command = Callable[[Path, int], Cost]


def converting(*flags: str) -> Command:
    def measure(file: Path, rows: int) -> Cost:
        with scratch() as folder:
            cost = run([TAILGATE, "convert", file, "--out", folder / "out.parquet", *flags]).expect(0)
            written = pq.read_metadata(folder / "out.parquet").num_rows
        assert 0 < written < rows if flags else written == rows
        return cost

    return measure


def summarising(file: Path, rows: int) -> Cost:
    cost, said = reporting("report", file)
    assert json.loads(said)["runs"][0]["rows"] == rows
    return cost


def dry_run(file: Path, rows: int) -> Cost:
    cost = run([TAILGATE, "replay", file, "--dry-run"]).expect(0)
    assert f"{rows:,} requests" in cost.output
    return cost


def starting(file: Path, _rows: int) -> Cost:
    """All that a replay does before its load: reading, scheduling, the pre-flight and planning. Then it is killed."""
    with fake_server(TTFT_MS, 1) as server, scratch() as folder:

        def kill(timer: subprocess.Popen[bytes]) -> None:
            deadline = time.monotonic() + TIMEOUT_S
            while not (folder / ".run.journal").exists() and timer.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            time.sleep(SENDING_S)
            # GNU time must live to tell the peak.
            for child in Path(f"/proc/{timer.pid}/task/{timer.pid}/children").read_text().split():
                os.kill(int(child), signal.SIGKILL)

        cost = run([TAILGATE, "replay", file, "--target", server.url, "--out", folder / "run.parquet"], kill)
    cost.expect(128 + signal.SIGKILL).wall_s -= SENDING_S
    return cost


def growth(work: str, measure: Command, files: dict[int, Path]) -> str:
    costs = [measure(file, rows) for rows, file in files.items()]
    memory = " / ".join(number(cost.peak_mib) for cost in costs)
    seconds = " / ".join(number(cost.wall_s) for cost in costs)
    cpu = " / ".join(number(cost.cpu_s) for cost in costs)
    return line(f"{work}: {' / '.join(f'{rows:,}' for rows in files)} rows", f"{memory} MiB; {seconds} s; CPU {cpu} s")


def commands(files: dict[int, Path], kind: str) -> Iterator[str]:
    yield growth(f"`convert`, {kind}", converting(), files)
    yield growth(f"`convert --peak 10s`, {kind}", converting("--peak", "10s"), files)
    yield growth(f"`report`, {kind}", summarising, files)
    yield growth(f"`replay --dry-run`, {kind}", dry_run, files)
    yield growth(f"the start of a `replay`, {kind}", starting, files)


def sizes(settings: Settings) -> list[int]:
    return [settings.size(400_000, 12_000) * times for times in (1, 10, 100)[: settings.size(3, 2)]]


def tables(settings: Settings) -> Iterator[str]:
    return commands({rows: large_run(rows, 384, 16) for rows in sizes(settings)}, "Parquet")


def logs(settings: Settings) -> Iterator[str]:
    yield growth("`convert`, CSV out of order", converting(), {rows: large_log(rows) for rows in sizes(settings)})


def agents(settings: Settings) -> Iterator[str]:
    few = settings.size(20_000, 400)
    return commands({rows: agent_trace(rows) for rows in (few, 10 * few)}, "agents")


def long_replay(settings: Settings) -> Iterator[Row]:
    """TAILGATE_EARLIER_BINARY names another build to run beside this one."""
    seconds = settings.size(600, 5)
    work = Work(Trace.even(seconds * 1000, 1, 128, 16), 10)
    binaries = {OURS: TAILGATE, "earlier": os.environ.get("TAILGATE_EARLIER_BINARY")}
    outcomes: dict[str, list[Outcome]] = {}
    memory_mib: dict[str, list[list[float]]] = {}
    for name, binary in binaries.items():
        if binary:
            outcome, readings = watched_replay(binary, work)
            outcomes[name], memory_mib[name] = [outcome], [readings]
    what = f"`replay` of {seconds} s at 1,000 a second"
    yield Row(f"{what}: memory after a fifth", "MiB", each(memory_mib, lambda mib: mib[seconds // 5]))
    yield Row(f"{what}: memory at its end", "MiB", each(memory_mib, lambda mib: mib[seconds - 1]))
    yield Row(f"{what}: peak memory", "MiB", each(outcomes, lambda outcome: outcome.cost.peak_mib))
    yield Row(f"{what}: CPU", "s", each(outcomes, lambda outcome: outcome.cost.cpu_s))
    yield Row(f"{what}: p99 schedule error", "ms", each(outcomes, Outcome.schedule_error_ms))


def watched_replay(binary: str, work: Work) -> tuple[Outcome, list[float]]:
    """Also gives the resident memory in each second."""
    memory_mib: list[float] = []

    def watch(timer: subprocess.Popen[bytes]) -> None:
        while timer.poll() is None and len(memory_mib) < TIMEOUT_S:
            time.sleep(1)
            with suppress(OSError, IndexError):
                child = Path(f"/proc/{timer.pid}/task/{timer.pid}/children").read_text().split()[0]
                memory_mib.append(int(Path(f"/proc/{child}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024)

    with fake_server(TTFT_MS, work.gap_ms) as server, scratch() as folder:
        command = [binary, "replay", work.trace.write(folder), "--target", server.url, "--out", folder / "run.parquet"]
        cost = run(command, watch).expect(0, UNTRUSTED)
        served = Served.by(server)
    served.expect(len(work.trace.rows), work.trace.total("output_length"))
    return Outcome(work, cost, served, []), memory_mib
