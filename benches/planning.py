"""Holds `fit`, `predict` and `plan` against servers that we did not write.

Usage: planning.py gpu FOLDER | benchmaq FOLDER [WORD...] | h100 FOLDER | llama | sglang | speed MOONCAKE_FILE | peak
or inside scripts/isolated.sh: planning.py dynamo [AT_ONCE [CASE...]] | limits
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from harness import EARLIER_TAILGATE, ROOT, TAILGATE, TOOLS, dynamo, free_port, model_server, serving, sim, tailgate

# For each set-up, its moderate and its saturating run.
GPU_FITS = {
    "a40-05b": ["rate-8-seed-1", "rate-inf-seed-1"],
    "a40-7b-tp1": ["rate-4-seed-1", "rate-inf-seed-1"],
    "l40s-27b": ["concurrency-10", "concurrency-200"],
    "a40-7b-tp2": ["rate-4-seed-1", "rate-inf-seed-1"],
    "a40-7b-tp1-other-host": ["rate-4-seed-2", "rate-inf-seed-2"],
    "h100-70b": ["concurrency-25", "concurrency-200"],
    "l40s-35b-moe": ["concurrency-10", "concurrency-200"],
}
METRICS = ["ttft", "tpot"]
CHAT = "--requests 480 --rate 12 --input-tokens median=900,sigma=0.5 --output-tokens median=40,sigma=0.4"
SHARED = "--requests 480 --rate 12 --prefix-tokens 3000 --prefixes 12 --input-tokens 150 --output-tokens 30"
AGENTS = "--requests 720 --rate 20 --turns 6 --tool-time 500ms --prefix-tokens 1500 --input-tokens 500 --output-tokens 20"
# A trace, the workers' flags, and an SLO. Only the workers know their flags.
FLEETS = {
    "chat, slow prefill": (CHAT, "--speedup-ratio 0.2 --max-num-seqs 32", "ttft:p95<700ms"),
    "chat, few slots": (CHAT, "--speedup-ratio 0.3 --max-num-seqs 4", "ttft:p95<800ms"),
    "shared prefixes, small cache": (SHARED, "--speedup-ratio 0.15 --num-gpu-blocks-override 400", "ttft:p95<1500ms"),
    "chat, small batches": (CHAT, "--speedup-ratio 0.25 --max-num-batched-tokens 512", "tpot:p95<80ms"),
    "agents": (AGENTS, "--speedup-ratio 0.15 --max-num-seqs 16", "ttft:p95<900ms"),
}
ROUTERS = {"round-robin": "round-robin", "prefix": "kv"}


def quietly(*words: object) -> float:
    """Gives the seconds that it took."""
    began = time.monotonic()
    subprocess.run([str(word) for word in words], check=True, capture_output=True)
    return time.monotonic() - began


def errors(run: Path, model: Path, *flags: object) -> list[tuple[float, bool]]:
    """For each metric: the relative error of the predicted p95, and whether its interval covers the measured one."""
    measured = tailgate("report", run)[1]["runs"][0]["total"]["latency_ms"]
    report = tailgate("predict", run, "--server", model, *flags)[1]
    predictions = report["predictions"]
    for caveat in report["caveats"]:
        if caveat["effect"] != "note":
            print(f"{run} gets no verdict: {caveat['kind']}")
    found = []
    for metric in METRICS:
        [own] = [own for own in predictions if (own["metric"], own["quantile"]) == (metric, 0.95)]
        real = measured[metric]["p95"]
        found.append(
            (own["ms"] / real - 1, own["interval_ms"][0] <= real <= own["interval_ms"][1]) if own["ms"] else (1, False)
        )
    return found


def print_errors(name: str, runs: list[list[tuple[float, bool]]]) -> None:
    entries = []
    for metric in zip(*runs, strict=True):
        sizes = [abs(error) for error, _ in metric]
        entries += [
            f"{np.median(sizes):.1%}",
            f"{np.quantile(sizes, 0.9):.1%}",
            f"{np.mean([covers for _, covers in metric]):.0%}",
        ]
    print(f"| {name} | {len(runs)} | {' | '.join(entries)} |", flush=True)


def on_gpu_runs(folder: Path, runs: str) -> None:
    everything, longest_s = [], 0.0
    for setup, fitted in GPU_FITS.items():
        model = folder / f"{setup}.json"
        files = [Path(runs, setup, f"{name}.parquet") for name in fitted]
        longest_s = max(longest_s, quietly(TAILGATE, "fit", *files, "--out", model))
        own = []
        for run in sorted(set(Path(runs, setup).glob("*.parquet")) - set(files)):
            own.append(errors(run, model, *(f"--{run.stem}".rsplit("-", 1) if run.stem.startswith("concurrency") else [])))
        print_errors(setup, own)
        everything += own
    print_errors("all", everything)
    print(f"The longest fit took {longest_s:.1f} s.")


def on_closed_loops(folder: Path, results: str, *only: str) -> None:
    """Reads the results of `vllm bench serve` in a copy of llm-benchmaq. Each layout and prompt length has its own fit."""
    setups: dict[tuple[str, int, int], dict[int, Path]] = {}
    for file in sorted(Path(results).rglob("*_in*_c*.json")):
        if found := re.search(r"(?:DP(\d))?_in(\d+)_out128_p\d+_c(\d+)_", file.name):
            setups.setdefault((file.parent.name, int(found[1] or 1), int(found[2])), {})[int(found[3])] = file
    by_model: dict[str, list[list[tuple[float, bool]]]] = {}
    for (name, ranks, _), runs in setups.items():
        fitted = [25 if 25 in runs else 10, 200]
        if (only and name not in only) or not set(fitted) <= set(runs):
            continue
        files, flags = (
            [runs[slots] for slots in fitted],
            ["--ranks", str(ranks), "--out", str(folder / "model.json"), "--force"],
        )
        is_fitted = subprocess.run([TAILGATE, "fit", *files, *flags], capture_output=True, check=False).returncode == 0
        for slots in set(runs) - set(fitted):
            own = errors(runs[slots], folder / "model.json", "--concurrency", slots) if is_fitted else [(1.0, False)] * 2
            by_model.setdefault(name, []).append(own)
    for name, found_errors in by_model.items():
        print_errors(name, found_errors)
    print_errors("all", [own for found_errors in by_model.values() for own in found_errors])


def on_h100_recordings(folder: Path, runs: str) -> None:
    recordings = sorted(Path(runs).glob("*.parquet"))
    for fitted in recordings:
        quietly(TAILGATE, "fit", fitted, "--out", folder / "model.json", "--force")
        print_errors(fitted.stem, [errors(run, folder / "model.json") for run in recordings])


def behind_sglangs_router(folder: Path, *only: str) -> None:
    tools = TOOLS / "sglang-router"
    if not tools.exists():
        quietly(sys.executable, "-m", "venv", tools)
        quietly(tools / "bin/pip", "install", "sglang-router==0.3.2")
    server = ["--step", "20ms", "--step-per-request", "300us", "--prefill-per-token", "100us"]
    for prefixes, limit in (case.split(",") for case in only or ["1,1s", "1,4s", "6,1s"]):
        trace, slo = folder / f"{prefixes}-{limit}.parquet", ["--slo", f"ttft:p95<{limit}"]
        shape = f"--requests 900 --rate 20 --prefix-tokens 1000 --prefixes {prefixes} --input-tokens 700 --output-tokens 40"
        quietly(TAILGATE, "synth", *shape.split(), "--out", trace)
        exact = ["--router", "sglang", "--headroom", 0, "--spares", 0, "--out", folder / trace.stem]
        with sim(*server) as one:
            plan = tailgate("plan", trace, "--target", one.url, "--probe-time", "8s", *slo, *exact)[1]
        print(f"{prefixes} system prompts, {slo[1]}: {plan['headline']}", flush=True)
        with ExitStack() as stack:
            urls = [
                stack.enter_context(sim(*server)).url for _ in range(plan["sizing"]["replicas"] if plan["sizing"] else 8)
            ]
            port, metrics = free_port(), ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
            command = [tools / "bin/python", "-m", "sglang_router.launch_router", "--host", "127.0.0.1", "--port", port]
            router = stack.enter_context(serving([*command, *metrics, "--worker-urls", *urls], port, health=True))
            time.sleep(5)
            out = ["--out", folder / "run.parquet", "--force", "--model", "tailgate-sim", "--dialect", "generic"]
            real = tailgate("replay", trace, "--target", router.url, *slo, *out)[1]
        predicted = [result["value"] for result in plan["slo_results"]]
        print(f"{len(urls)} replicas: {real['verdict']}, {real['slos'][0]['value']} ms; predicted {predicted}", flush=True)


def other_limits(folder: Path) -> None:
    """A model of one worker is asked about other limits, and a worker is then started with each."""
    usual = "--speedup-ratio 0.3 --num-gpu-blocks-override 1000"
    changes = {
        "--batch-tokens 2048": "--max-num-batched-tokens 2048",
        "--batch-tokens 512": "--max-num-batched-tokens 512",
        "--max-running 4": "--max-num-seqs 4",
        "--kv-tokens 32000": "--num-gpu-blocks-override 500",
        "--kv-tokens 128000": "--num-gpu-blocks-override 2000",
    }
    trace = folder / "trace.parquet"
    shape = "--requests 180 --rate 3 --prefix-tokens 1000 --prefixes 60 --input-tokens 300..1200 --output-tokens 20..40"
    quietly(TAILGATE, "synth", *shape.split(), "--arrivals", "poisson", "--out", trace)
    with dynamo(*usual.split()) as worker:
        tailgate("plan", trace, "--target", worker.url, "--slo", "ttft:p95<2s", "--out", folder / "plan")

    def one(what_if: str) -> None:
        out = folder / f"{what_if.strip('-')}.parquet"
        with dynamo(*usual.split(), *changes[what_if].split()) as worker:
            real = tailgate("replay", trace, "--target", worker.url, "--out", out)[1]["runs"][0]["total"]["latency_ms"]
        report = tailgate("predict", trace, "--server", folder / "plan/model.json", *what_if.split())[1]
        tails = [own for own in report["predictions"] if own["quantile"] == 0.95 and own["metric"] in METRICS]
        print(what_if, [(own["metric"], real[own["metric"]]["p95"], own["interval_ms"]) for own in tails], flush=True)

    with ThreadPoolExecutor(len(changes)) as pool:
        list(pool.map(one, changes))


def large_peak(folder: Path) -> None:
    trace = folder / "trace.parquet"
    lengths = ["--input-tokens", "100..900", "--output-tokens", 40]
    quietly(TAILGATE, "synth", "--requests", 2000, "--rate", 20, *lengths, "--out", trace)
    plan = ["plan", trace, "--server", ROOT / "fixtures/v1/model.json", "--slo", "ttft:p95<1s", "--load", 100]
    for binary in filter(None, [TAILGATE, EARLIER_TAILGATE]):
        command = ["/usr/bin/time", "-f", f"{binary}: %e s, %U s of CPU, %M KiB", binary, *plan, "--out", folder / "plan"]
        ran = subprocess.run([*map(str, command), "--force"], capture_output=True, text=True, check=False)
        print(ran.stdout.splitlines()[0], ran.stderr.splitlines()[-1], sep="\n", flush=True)


def on_llama(folder: Path) -> None:
    def replay(name: str, url: str, requests: int, *flags: object) -> Path:
        shape = ["--input-tokens", "30..90", "--output-tokens", "6..14", "--requests", requests]
        tailgate("replay", "--target", url, *shape, *flags, "--out", folder / f"{name}.parquet")
        return folder / f"{name}.parquet"

    with model_server() as server:
        fitted = [replay(f"fit-{slots}", server.url, 30, "--concurrency", slots) for slots in (2, 8)]
        quietly(TAILGATE, "fit", *fitted, "--out", folder / "model.json")
        for flags in (["--concurrency", 1], ["--concurrency", 4], ["--concurrency", 6]):
            found = errors(replay(f"other-{flags[1]}", server.url, 24, *flags), folder / "model.json", *flags)
            print(
                *flags,
                *(
                    f"{metric} {error:+.0%}, covered: {covers}"
                    for metric, (error, covers) in zip(METRICS, found, strict=True)
                ),
            )


def on_dynamo(folder: Path, at_once: str = "1", *only: str) -> None:
    def started(trace: Path, flags: str, slo: str, router: str, workers: int) -> Any:
        with dynamo(*flags.split(), workers=workers, router=ROUTERS[router]) as fleet:
            out = trace.with_name(f"{router}-{workers}.parquet")
            return tailgate("replay", trace, "--target", fleet.url, "--slo", slo, "--out", out, "--no-metrics")[1]

    def one(name: str) -> None:
        shape, flags, slo = FLEETS[name]
        own = folder / str(list(FLEETS).index(name))
        own.mkdir()
        trace = own / "trace.parquet"
        quietly(TAILGATE, "synth", *shape.split(), "--out", trace)
        exact = ["--slo", slo, "--headroom", 0, "--spares", 0]
        for router in ROUTERS:
            with dynamo(*flags.split()) as worker:
                began = time.monotonic()
                plan = tailgate("plan", trace, "--target", worker.url, *exact, "--router", router, "--out", own / router)[1]
                seconds = time.monotonic() - began
            if not plan["sizing"]:
                print(f"| {name} | {router} | {plan['headline']} |", flush=True)
                continue
            named = plan["sizing"]["replicas"]
            real = [started(trace, flags, slo, router, workers) for workers in (named, named - 2) if workers > 0]
            verdicts = " | ".join(f"{report['verdict']} ({report['slos'][0]['value']:.0f} ms)" for report in real)
            cached = f"{plan['cached_share']:.1%} / {real[0]['runs'][0]['total']['cached_share'] or 0:.1%}"
            predicted = f"{plan['slo_results'][0]['value']:.0f} ms"
            print(f"| {name} | {router} | {seconds:.0f} s | {named} ({predicted}) | {verdicts} | {cached} |", flush=True)

    with ThreadPoolExecutor(int(at_once)) as pool:
        list(pool.map(one, only or FLEETS))


def speed(folder: Path, mooncake: str) -> None:
    """The file is repeated, with blocks of its own, until it lasts an hour."""
    rows = [json.loads(line) for line in Path(mooncake).read_text().splitlines()]
    length_ms, hour = rows[-1]["timestamp"] + 1, folder / "hour.jsonl"
    again = (
        row
        | {"timestamp": row["timestamp"] + turn * length_ms, "hash_ids": [block + turn * 10**7 for block in row["hash_ids"]]}
        for turn in range(3_600_000 // length_ms + 1)
        for row in rows
    )
    hour.write_text("".join(json.dumps(row) + "\n" for row in again if row["timestamp"] < 3_600_000))
    model = json.loads((ROOT / "fixtures/v1/model.json").read_text())
    model["costs"] |= {"step_ms": 8, "per_1000_prefill_tokens_ms": 20}
    model["seen"] |= {"prompt_tokens": [1, 200_000], "most_tokens_in_use": 400_000}
    (folder / "model.json").write_text(json.dumps(model))
    served = ["--server", folder / "model.json"]
    print(f"predict: {quietly(TAILGATE, 'predict', hour, *served, '--replicas', 8, '--router', 'prefix'):.2f} s")
    quietly(
        TAILGATE,
        "synth",
        ROOT / "examples/mixtures/chat.toml",
        "--rate",
        20,
        "--duration",
        "24h",
        "--out",
        folder / "day.parquet",
    )
    plan = [
        TAILGATE,
        "plan",
        folder / "day.parquet",
        *served,
        "--slo",
        "ttft:p95<300ms",
        "--slo",
        "tpot:p95<12ms",
        "--out",
        folder / "plan",
    ]
    subprocess.run(["/usr/bin/time", "-f", "plan: %e s, %M KiB", *map(str, plan)], check=False)
    # Dynamo 1.6 has the simulator only as a function.
    call = "run_trace_replay([sys.argv[1]], num_workers=8, router_mode='kv_router', trace_block_size=512)"
    peer = f"import sys; from dynamo.replay.api import run_trace_replay; {call}"
    print(f"dynamo.replay: {quietly(TOOLS / 'dynamo/bin/python', '-c', peer, hour):.2f} s")


if __name__ == "__main__":
    parts: dict[str, Any] = {"gpu": on_gpu_runs, "llama": on_llama, "dynamo": on_dynamo, "speed": speed}
    parts |= {"benchmaq": on_closed_loops}
    parts |= {"h100": on_h100_recordings, "sglang": behind_sglangs_router, "limits": other_limits, "peak": large_peak}
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
