"""Runs tailgate and its peers in turn against one fake server, and prints a Markdown table.

Run it on an idle machine, with the Python that `scripts/install-tools.sh --slow` sets up. Missing peers are
installed. TAILGATE_BINARY names the binary, by default the release build. TAILGATE_EARLIER_BINARY names a
second build, which is measured beside it in the rows of `record`, `diff` and `report`. A missed goal shows in the
table; the exit code is 1 only if a measurement failed.
"""

import argparse
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import peer_tools
import reading
import recording
import replaying
import scaling
from results import HEADER, Row, Settings, line

MEASUREMENTS: dict[str, Callable[[Settings], Iterator[Row | str]]] = {
    "record-events": recording.cpu_per_event,
    "record-requests": recording.cpu_per_request,
    "record-agents": recording.cpu_per_long_request,
    "record-memory": recording.memory_per_stream,
    "record-latency": recording.added_latency,
    "mirror-latency": recording.latency_with_mirrors,
    "record-neighbours": recording.neighbours_gap,
    "parquet-size": recording.parquet_per_request,
    "agent-storage": recording.storage_per_turn,
    "replay-streams": replaying.many_streams,
    "replay-rate": replaying.steady_rate,
    "replay-mooncake": replaying.mooncake,
    "highest-rate": replaying.highest_rate,
    "most-streams": replaying.most_streams,
    "diff": scaling.diff,
    "live-diff": scaling.live_diff,
    "read-logs": reading.logs,
    "read-large-logs": reading.large_logs,
    "scale-tables": scaling.tables,
    "scale-logs": scaling.logs,
    "scale-agents": scaling.agents,
    "long-replay": scaling.long_replay,
}


def hardware() -> str:
    facts = dict(fact.partition(":")[::2] for fact in Path("/proc/cpuinfo").read_text().replace("\t", "").splitlines())
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor, kernel = facts.get("model name", platform.machine()).strip(), platform.release().split("-")[0]
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory_gib:.0f} GiB, Linux {kernel}, loopback"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, metavar="NAME", help=", ".join(MEASUREMENTS))
    parser.add_argument("--rounds", type=int, metavar="N", help="of each comparison (default: 3, and 1 with --quick)")
    parser.add_argument("--quick", action="store_true", help="small sizes, which show only that everything runs")
    parser.add_argument("--no-aiperf", action="store_true", help="leave out the slowest peer")
    flags = parser.parse_args()
    if flags.rounds is not None and flags.rounds < 1:
        parser.error("--rounds must be at least 1")
    settings = Settings(flags.rounds or (1 if flags.quick else 3), flags.quick, not flags.no_aiperf)

    print(f"{hardware()}. {peer_tools.versions()}, DuckDB {duckdb.__version__}.")
    print(
        f"Rounds: {settings.rounds}{', at sizes too small to judge by' if settings.quick else ''}.\n\n{HEADER}", flush=True
    )
    failed = False
    for name in flags.only or MEASUREMENTS:
        started = time.monotonic()
        try:
            for row in MEASUREMENTS[name](settings):
                print(row, flush=True)
        except Exception:
            # The other measurements take minutes, and are still worth having.
            traceback.print_exc()
            print(line(name, "**FAILED**"), flush=True)
            failed = True
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
