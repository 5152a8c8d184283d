"""Large files: `diff` beside DuckDB, and what ten times the rows costs the other commands."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from clients import TTFT_MS, UNTRUSTED
from harness import TAILGATE
from metering import PATIENCE_S, Cost, Served, fake_server, run, scratch
from results import OURS, Goal, Row, Settings, line, number
from workloads import large_run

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
    peaks_mib = []

    def measure(name: str) -> float:
        if name == OURS:
            cost, report = reporting("diff", *files)
            assert [side["rows"] for side in json.loads(report)["runs"]] == [rows, rows]
            peaks_mib.append(cost.peak_mib)
            return cost.wall_s
        with duckdb.connect() as database:
            started = time.perf_counter()
            groups = database.execute(PERCENTILES, [files]).fetchall()
            assert sum(group[2] for group in groups) == 2 * rows
            return time.perf_counter() - started

    figures = settings.alternate([OURS, "DuckDB"], measure)
    yield Row(f"`diff` of {rows:,} rows a side", "s", figures, Goal(10, "DuckDB"), Goal(3, "DuckDB"))
    yield Row("`diff`: peak memory of that", "MiB", {OURS: peaks_mib})


def reporting(*words: object) -> tuple[Cost, str]:
    with scratch() as folder:
        cost = run([TAILGATE, *words, "--json", folder / "report.json"]).expect(0)
        return cost, (folder / "report.json").read_text()


def growth(settings: Settings, work: str, measure: Callable[[Path, int], Cost]) -> Iterator[str]:
    few = settings.size(1_000_000, 10_000)
    # Short requests, so that ten million of them fit the memory of an ordinary machine.
    small, large = (measure(large_run(rows, 384, 16), rows) for rows in (few, 10 * few))
    sizes = f"{few:,} and {10 * few:,} rows"
    for what, unit, less, more in [
        ("time", "s", small.wall_s, large.wall_s),
        ("peak memory", "MiB", small.peak_mib, large.peak_mib),
    ]:
        ratio = f"{more / less:.1f}× for 10× the rows"
        yield line(f"{work}: {what}, {sizes}", f"{number(less)} and {number(more)} {unit}", ratio=ratio)


def convert(settings: Settings) -> Iterator[str]:
    def measure(file: Path, rows: int) -> Cost:
        with scratch() as folder:
            cost = run([TAILGATE, "convert", file, "--out", folder / "out.parquet"]).expect(0)
            assert pq.read_metadata(folder / "out.parquet").num_rows == rows
        return cost

    return growth(settings, "`convert`, Parquet to Parquet", measure)


def report(settings: Settings) -> Iterator[str]:
    def measure(file: Path, rows: int) -> Cost:
        cost, said = reporting("report", file)
        assert json.loads(said)["runs"][0]["rows"] == rows
        return cost

    return growth(settings, "`report`", measure)


def replay(settings: Settings) -> Iterator[str]:
    """Sending ten million requests takes hours. All else is done in full: reading, planning, a row each, the report."""

    def measure(file: Path, rows: int) -> Cost:
        with fake_server(TTFT_MS, 10) as server, scratch() as folder:

            def interrupt(process: subprocess.Popen[bytes]) -> None:
                deadline = time.monotonic() + PATIENCE_S
                while not len(arrivals_ns := Served.by(server).arrival_ns):
                    if process.poll() is not None or time.monotonic() > deadline:
                        return
                    time.sleep(0.1)
                time.sleep(max(0, SENDING_S - (time.time_ns() - int(arrivals_ns[0])) / 1e9))
                os.killpg(process.pid, signal.SIGINT)

            out = folder / "run.parquet"
            cost = run([TAILGATE, "replay", file, "--target", server.url, "--out", out], interrupt).expect(UNTRUSTED)
            assert pq.read_metadata(out).num_rows == rows
        cost.wall_s -= SENDING_S
        return cost

    return growth(
        settings, f"`replay`, all planned and stored, interrupted after {SENDING_S} s that are not counted", measure
    )
