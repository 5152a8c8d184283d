"""`shrink`, its script, ranking and bisection, on servers that we did not write."""

import subprocess
import sys
import time
from contextlib import ExitStack

import pyarrow.parquet as pq
import pytest
from harness import TAILGATE, dynamo, model_server, sim, tailgate
from support import run

CONVERSATIONS = """
requests = {requests}
rate = {rate}
[[class]]
name = "chat"
prefix_tokens = {prefix}
turns = 2
think_time = "1s"
tools = {tools}
input_tokens = {{ median = 40, sigma = 0.3 }}
output_tokens = {{ median = {reply}, sigma = 0.3 }}
"""
WORKER = ["--max-num-seqs", 24]


def trace_in(folder, requests, rate, prefix, reply, tools=0):
    spec = CONVERSATIONS.format(requests=requests, rate=rate, prefix=prefix, reply=reply, tools=tools)
    (folder / "trace.toml").write_text(spec)
    run(TAILGATE, "synth", folder / "trace.toml", "--out", folder / "trace.parquet")
    return folder / "trace.parquet"


def shrunk(trace, baseline, candidate, *flags):
    """Fails a check and shrinks it. Gives the classes of the requests that are left."""
    check, bug = trace.parent / "check", trace.parent / "bug"
    servers = ["--baseline", baseline.url, "--candidate", candidate.url]
    code, report = tailgate("check", trace, *servers, "--out", check, *flags)
    assert code == 1, report["headline"]
    began = time.monotonic()
    said = subprocess.run([TAILGATE, "shrink", check, *servers, "--out", bug], capture_output=True, text=True, check=False)
    assert said.returncode == 0, said.stderr
    print(
        report["headline"], report["explanations"][0]["summary"], f"{time.monotonic() - began:.0f} s", said.stdout, sep="\n"
    )
    for other, expected in ((candidate, 1), (baseline, 0)):
        ran = run(sys.executable, "-I", "-S", bug / "repro.py", baseline.url, other.url, check=False)
        assert ran.returncode == expected, ran.stdout + ran.stderr
    return pq.read_table(bug / "trace.parquet")["class"].to_pylist()


@pytest.mark.quick
def test_the_script_shows_a_loss_and_none_between_equals_and_says_if_a_server_is_gone(tmp_path):
    trace = trace_in(tmp_path, requests=30, rate=30, prefix=100, reply=4, tools=2)
    with sim() as baseline, sim("--tools-delay", "300ms") as candidate:
        assert shrunk(trace, baseline, candidate, "--repeats", 1, "--concurrency", 8) == ["request"]
    assert run(sys.executable, tmp_path / "bug/repro.py", baseline.url, candidate.url, check=False).returncode == 2


def test_a_lost_cache_on_llama_cpp_keeps_one_request_and_its_history(tmp_path):
    trace = trace_in(tmp_path, requests=20, rate=1, prefix=250, reply=3)
    with model_server() as baseline, model_server("--no-cache-prompt") as candidate:
        assert shrunk(trace, baseline, candidate, "--repeats", 1, "--concurrency", 1) == ["history", "request"]


def test_a_smaller_batch_on_llama_cpp_keeps_one_request_more_than_its_slots(tmp_path):
    trace = trace_in(tmp_path, requests=24, rate=1, prefix=0, reply=48)
    with model_server() as baseline, model_server("--parallel", 2) as candidate:
        # On one CPU thread a prefill hides the wait for a slot, so the history that caches the prompts stays too.
        assert shrunk(trace, baseline, candidate, "--repeats", 1, "--concurrency", 4).count("request") == 3


@pytest.mark.isolated
def test_a_lost_cache_on_dynamo_keeps_one_request_and_its_history(tmp_path):
    trace = trace_in(tmp_path, requests=3000, rate=4, prefix=3000, reply=40)
    with dynamo(*WORKER) as baseline, dynamo(*WORKER, "--no-enable-prefix-caching") as candidate:
        assert shrunk(trace, baseline, candidate, "--budget", "2m") == ["history", "request"]


@pytest.mark.isolated
def test_a_smaller_batch_on_dynamo_keeps_one_request_more_than_its_slots(tmp_path):
    trace = trace_in(tmp_path, requests=3000, rate=8, prefix=0, reply=80)
    with dynamo(*WORKER) as baseline, dynamo("--max-num-seqs", 6) as candidate:
        assert shrunk(trace, baseline, candidate, "--budget", "2m") == ["request"] * 7


def check_all(trace, workers, *flags):
    """Checks a candidate for each list of a worker's flags."""
    with ExitStack() as running:
        baseline, *candidates = [running.enter_context(dynamo(*WORKER, *worker)) for worker in [[], *workers]]
        named = [word for candidate in candidates for word in ("--candidate", candidate.url)]
        began = time.monotonic()
        code, report = tailgate("check", trace, "--baseline", baseline.url, *named, "--out", trace.parent / "check", *flags)
    print(f"{time.monotonic() - began:.0f} s", report["headline"])
    for candidate in report["candidates"]:
        print(*(candidate[field] for field in ("verdict", "rank", "capacity", "differences", "headline")))
    return code, report


@pytest.mark.isolated
def test_four_set_ups_on_dynamo_are_ranked_by_capacity_and_the_loser_is_dropped(tmp_path):
    trace = trace_in(tmp_path, requests=6000, rate=8, prefix=500, reply=40)
    workers = [[], ["--speedup-ratio", 0.7], ["--max-num-seqs", 64], ["--max-num-seqs", 36]]
    code, report = check_all(trace, workers, "--budget", "5m")
    assert (code, [candidate["rank"] for candidate in report["candidates"]]) == (1, [3, None, 1, 2])


@pytest.mark.isolated
def test_the_sixth_of_eight_builds_on_dynamo_is_found_to_be_the_first_bad_one(tmp_path):
    trace = trace_in(tmp_path, requests=60, rate=10, prefix=500, reply=40)
    code, report = check_all(trace, [[]] * 5 + [["--speedup-ratio", 0.7]] * 3, "--bisect")
    assert (code, report["first_bad"]) == (1, report["candidates"][5]["name"])
