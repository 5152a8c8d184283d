"""The whole loop on a fleet and a gateway that we did not write: NVIDIA Dynamo, and LiteLLM before llama.cpp."""

import pydoc_data.topics
import secrets

import anthropic
import duckdb
import openai
import pytest
from harness import ROOT, TAILGATE, dynamo, litellm, model_server, recorder, tailgate
from support import run

pytestmark = pytest.mark.isolated

PROSE = pydoc_data.topics.topics["objects"].split()
HEADERS = {"x-tailgate-class": "support"}


def talk(url, model, conversations, tokens, key="none"):
    """Two turns each, streamed, by the official client."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, default_headers=HEADERS)
    for conversation in range(conversations):
        messages = [{"role": "system", "content": " ".join(PROSE[:20])}]
        for turn in range(2):
            start = 40 + 12 * (2 * conversation + turn)
            messages.append({"role": "user", "content": "Explain: " + " ".join(PROSE[start : start + 10])})
            chunks = client.chat.completions.create(
                model=model, messages=messages, max_tokens=tokens + conversation % 3, stream=True, temperature=0
            )
            reply = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
            messages.append({"role": "assistant", "content": reply})


def check(*words, out):
    """The servers share the client's cores, so its lag is accepted."""
    code, report = tailgate("check", *words, "--accept", "client_lag", "--out", out)
    print(report["verdict"], report["headline"])
    return code, report


def assert_exact(report, requests, prompt_slack):
    for audit in (each["audit"] for each in report["runs"]):
        print("prompts", audit["input_tokens"], "outputs", audit["output_tokens"])
        assert audit["output_tokens"]["exact"] == audit["input_tokens"]["requests"] == requests
        assert audit["input_tokens"]["largest_difference"] <= prompt_slack


@pytest.mark.quick
def test_dynamo_replays_exactly_passes_a_twin_and_fails_a_slower_worker(tmp_path):
    trace, usual = tmp_path / "trace", ("--speedup-ratio", 0.25)
    with dynamo(*usual) as baseline, dynamo(*usual) as twin, dynamo("--speedup-ratio", 0.15) as slower:
        with recorder(baseline.url, trace, "--inject-usage") as proxy:
            talk(proxy.url, "smollm2", conversations=12, tokens=10)
            claude = anthropic.Anthropic(base_url=proxy.url, api_key="none", default_headers=HEADERS)
            question = [{"role": "user", "content": " ".join(PROSE[:200])}]
            with claude.messages.stream(model="smollm2", max_tokens=9, messages=question) as stream:
                usage = stream.get_final_message().usage
        recorded = duckdb.sql(
            f"select input_tokens, output_tokens from '{trace}/*.parquet' where api = 'messages'"
        ).fetchall()
        assert recorded == [(usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens)]

        sides = (trace, "--speed", 3, "--repeats", 3, "--tolerance", "25%", "--baseline", baseline.url, "--candidate")
        code, report = check(*sides, twin.url, out=tmp_path / "twin")
        # Dynamo has no route that counts tokens, and its random replies split differently when they are sent back.
        assert_exact(report, requests=25, prompt_slack=5)
        assert code == 0
        assert check(*sides, slower.url, out=tmp_path / "slower")[0] == 1


def test_the_fleet_that_a_sweep_of_one_worker_names_carries_the_trace(tmp_path):
    # Everything runs at twice the speed, to save time: the trace, the engine and the SLOs.
    trace, recorded = tmp_path / "trace.parquet", ROOT / "fixtures/dynamo/fleet-trace.parquet"
    halved = "make_timestamp(epoch_us(arrival) // 2) as arrival"
    duckdb.sql(f"copy (select * replace ({halved}) from '{recorded}') to '{trace}'")
    engine = ("--speedup-ratio", 0.5, "--max-num-seqs", 64, "--num-gpu-blocks-override", 4096)
    slos = ("--model", "smollm2", "--slo", "ttft:p95<500ms", "--slo", "tpot:p95<50ms")
    with dynamo(*engine) as worker:
        # A whole search takes eleven runs, and ends near the middle one of these.
        search = ("--levels", "0.125,0.162,0.21", "--router", "prefix", "--headroom", 0, "--spares", 0)
        code, sweep = tailgate("sweep", trace, "--target", worker.url, *slos, *search, "--out", tmp_path / "sweep")
    print(sweep["headline"], sweep["sizing"])
    assert code == 0
    with dynamo(*engine, workers=sweep["sizing"]["replicas"], router="kv") as fleet:
        code, report = tailgate("replay", trace, "--target", fleet.url, *slos, "--out", tmp_path / "fleet.parquet")
    print([(slo["slo"], slo["class"], slo["reason"]) for slo in report["slos"]])
    assert code == 0


def test_litellm_replays_exactly_passes_a_twin_and_fails_a_slower_server(tmp_path, monkeypatch):
    key = f"sk-{secrets.token_hex(32)}"
    monkeypatch.setenv("TAILGATE_API_KEY", key)
    trace, slow = tmp_path / "trace", ("--no-cache-prompt", "-fa", "off", "--batch-size", 16, "--ubatch-size", 16)
    with (
        model_server() as first,
        model_server() as second,
        model_server(*slow) as third,
        litellm({"baseline": first, "twin": second, "slower": third}, key) as gateway,
    ):
        with recorder(gateway.url, trace, "--inject-usage") as proxy:
            talk(proxy.url, "baseline", conversations=10, tokens=3, key=key)
        # Runs of one llama.cpp differ by up to 60% on shared cores.
        sides = (trace, "--concurrency", 1, "--tolerance", "75%", "--baseline", gateway.url, "--candidate", gateway.url)
        code, report = check(*sides, "--candidate-model", "twin", "--repeats", 3, out=tmp_path / "twin")
        assert_exact(report, requests=20, prompt_slack=3)
        assert code == 0
        assert check(*sides, "--candidate-model", "slower", "--repeats", 1, out=tmp_path / "slower")[0] == 1

        # A reply that would end by itself, after a word or two, is still made as long as was asked.
        said = run(
            TAILGATE, "replay", "--target", gateway.url, "--requests", 1, "--input-tokens", 50, "--output-tokens", 100
        )
        assert "exact output lengths" in said.stderr and "100 tokens asked, 100 served" in said.stdout
