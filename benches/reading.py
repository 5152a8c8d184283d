"""Measures how fast `report` reads each kind of log, and in how much memory.

Usage: reading.py MEGABYTES [LOG...]. Each log's lines are repeated, with ids of their own.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, TAILGATE

IDS = re.compile(r'("(?:id|request_id|requestId|traceId|uuid|session_id|session\.id|sessionId)": ?")')
LOGS = ["litellm.jsonl", "otlp.jsonl", "envoy.log", "dynamo.jsonl", "sglang.log", "bedrock.jsonl", "claude-code/s1.jsonl"]


def measure(log: Path, megabytes: int, folder: str) -> None:
    text = "".join(line for line in log.read_text().splitlines(keepends=True) if line.startswith("{"))
    pieces = IDS.sub(lambda found: found[1] + "\0", text).split("\0")
    large = Path(folder, "log")
    with large.open("w") as file:
        file.writelines(f"{turn}-".join(pieces) for turn in range(megabytes * 10**6 // len(text)))
    command = ["/usr/bin/time", "-f", "%e %M", str(TAILGATE), "report", str(large), "--json", "-"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, kib = map(float, ran.stderr.split()[-2:])
    rows = json.loads(ran.stdout)["runs"][0]["rows"]
    size = large.stat().st_size
    print(
        f"| {log.name} | {rows:,} | {size // rows:,} | {size / 1e6 / seconds:.0f} MB/s | {kib / 1024:.0f} MiB |", flush=True
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for path in [Path(name) for name in sys.argv[2:]] or [ROOT / "fixtures/logs" / name for name in LOGS]:
            measure(path, int(sys.argv[1]), scratch)
