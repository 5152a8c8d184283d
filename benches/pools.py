"""Plans fleets of several pools, ranks and cache tiers on Dynamo, and then starts them.

Usage, inside scripts/isolated.sh: pools.py FOLDER [CASE...]
"""

import csv
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness import TAILGATE, dynamo, tailgate

CHAT = "--requests 600 --input-tokens median=900,sigma=0.5 --output-tokens median=40,sigma=0.4"
SHARED = "--requests 600 --rate 12 --prefix-tokens 1500 --prefixes 12 --input-tokens 300..1200 --output-tokens 20..60"
SPILLING = (
    "--speedup-ratio 0.15 --num-gpu-blocks-override 600 --num-host-blocks 20000 --kv-bytes-per-token 131072"
    " --host-offload-d2h-bandwidth-gbps 0 --host-offload-h2d-bandwidth-gbps 0"
)


@dataclass
class Case:
    traffic: str
    # The flags of each pool, by its model or its role. Only the workers know these.
    pools: dict[str, str]
    slos: list[str]
    router: str = "round-robin"


def split(flags: str) -> dict[str, str]:
    return {role: f"--disaggregation-mode {role} {flags}" for role in ("prefill", "decode")}


def model(name: str, flags: str) -> str:
    return f"--model-name {name} --endpoint dyn://{name}.backend.generate {flags}"


CASES = {
    "models": Case(
        f"{CHAT} --rate 15",
        {"small": model("small", "--speedup-ratio 0.8"), "big": model("big", "--speedup-ratio 0.15 --max-num-seqs 12")},
        ["ttft:p95<1500ms"],
    ),
    "ranks": Case(
        f"{CHAT} --rate 20", {"both": "--data-parallel-size 4 --speedup-ratio 0.2 --max-num-seqs 6"}, ["ttft:p95<800ms"]
    ),
    "spill": Case(
        "--requests 900 --rate 12 --prefix-tokens 3000 --prefixes 30 --input-tokens 150 --output-tokens 30",
        {"both": SPILLING},
        ["ttft:p90<1500ms"],
    ),
    "prompts": Case(
        "--requests 400 --rate 8 --input-tokens median=3000,sigma=0.3 --output-tokens median=30,sigma=0.4",
        split("--speedup-ratio 0.15"),
        ["ttft:p95<1500ms", "tpot:p95<100ms"],
    ),
    "replies": Case(
        "--requests 400 --rate 8 --input-tokens median=300,sigma=0.4 --output-tokens median=200,sigma=0.3",
        split("--speedup-ratio 0.25 --max-num-seqs 16"),
        ["ttft:p95<1s", "tpot:p95<60ms"],
    ),
    "spill-short": Case(
        "--requests 900 --rate 5 --prefix-tokens 3000 --prefixes 30 --input-tokens 150 --output-tokens 4",
        {"both": SPILLING},
        ["ttft:p90<1500ms"],
    ),
    "sglang": Case(
        f"{CHAT} --rate 15", {"both": "--engine-type sglang --speedup-ratio 0.2"}, ["ttft:p95<1s", "tpot:p95<90ms"]
    ),
    "ranks-kv": Case(
        SHARED, {"both": "--data-parallel-size 2 --speedup-ratio 0.15 --max-num-seqs 8"}, ["ttft:p95<1s"], "prefix"
    ),
    "split-kv": Case(
        SHARED, split("--speedup-ratio 0.15 --max-num-seqs 16"), ["ttft:p95<1500ms", "tpot:p95<100ms"], "prefix"
    ),
}


def make_trace(case: Case, path: Path) -> None:
    subprocess.run([TAILGATE, "synth", *case.traffic.split(), "--out", path], check=True, capture_output=True)
    if "small" in case.pools:
        rows = list(csv.DictReader(path.read_text().splitlines()))
        with path.open("w") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row | {"model": list(case.pools)[number % 2]} for number, row in enumerate(rows))


def run(folder: Path, name: str) -> None:
    case, trace = CASES[name], folder / f"{name}.csv"
    make_trace(case, trace)
    slos = [word for slo in case.slos for word in ("--slo", slo)]

    def on_fleet(sizes: dict[str, int], *words: object) -> dict:  # type: ignore[type-arg]
        flags = " -- ".join(f"{case.pools[pool]} --num-workers {size}" for pool, size in sizes.items())
        router, models = "kv" if case.router == "prefix" else case.router, 2 if "small" in sizes else 1
        with dynamo(*flags.split(), workers=sum(sizes.values()), router=router, models=models) as fleet:
            return dict(tailgate(*words, trace, "--target", fleet.url, *slos, "--force")[1])

    def really(sizes: dict[str, int]) -> str:
        report = on_fleet(sizes, "replay", "--out", folder / f"{name}-{'-'.join(map(str, sizes.values()))}.parquet")
        worst = max(report["slos"], key=lambda slo: (slo["value"] or 1e9) / slo["limit"])
        return f"{list(sizes.values())}: {report['verdict']}, {worst['slo']} at {worst['value']} ms"

    began = time.monotonic()
    exact = ["--headroom", 0, "--spares", 0, "--router", case.router]
    plan = on_fleet(dict.fromkeys(case.pools, 1), "plan", *exact, "--out", folder / name)
    print(f"{name}: after {time.monotonic() - began:.0f} s, off by {plan['fit_error']}: {plan['headline']}", flush=True)
    sizes = {pool["model"] if "small" in case.pools else pool["role"]: pool["replicas"] for pool in plan["pools"]}
    if sizes:
        predicted = [round(slo["value"]) for slo in plan["slo_results"]]
        print(f"{name}: {really(sizes)}; predicted {predicted}", flush=True)
        # If two fewer in the largest pool miss, the fleet has at most one worker too many there.
        largest = max(sizes, key=lambda pool: sizes[pool])
        if sizes[largest] > 2:
            print(f"{name}: {really(sizes | {largest: sizes[largest] - 2})}", flush=True)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(exist_ok=True)
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda name: run(out, name), sys.argv[2:] or CASES))
