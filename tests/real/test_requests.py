"""Options, grammars and speculation on llama.cpp and on Dynamo, with the official client."""

import json
import pydoc_data.topics
import statistics
from pathlib import Path

import openai
import pytest
from harness import TAILGATE, dynamo, get, model_server, recorder, tailgate
from support import run

NGRAM = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8)
SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 400}}, "required": ["story"]}
CLASSES = {
    "plain": {},
    "penalties": {
        "temperature": 0.7,
        "top_p": 0.9,
        "frequency_penalty": 0.5,
        "seed": 7,
        "stop": ["\nUser:", "###"],
        "extra_body": {"top_k": 20, "repeat_penalty": 1.1, "min_p": 0.02},
    },
    "logprobs": {"logprobs": True, "top_logprobs": 10, "logit_bias": {"500": -5, "600": -5}},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "story", "schema": SCHEMA}}},
    "ebnf": {"extra_body": {"grammar": 'root ::= [A-Za-z ,.]{300,} "!"'}},
    "json": {"response_format": {"type": "json_object"}},
}
SETTINGS = ["temperature", "top_p", "top_k", "min_p", "frequency_penalty", "repeat_penalty", "n_probs"]
PROSE = pydoc_data.topics.topics["objects"].split()


def ask(url, name, prompt, tokens, **options):
    """Gives the last chunk."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", default_headers={"x-tailgate-class": name})
    messages = [{"role": "user", "content": prompt}]
    usage = {"include_usage": True}
    chunks = client.chat.completions.create(
        model="smollm2", messages=messages, max_tokens=tokens, stream=True, stream_options=usage, **options
    )
    return list(chunks)[-1]


def settings_of_last_request(server):
    """What the server's only slot says that it was last asked for."""
    parameters = json.loads(get(f"{server.url}/slots"))[0]["params"]
    return {name: parameters[name] for name in SETTINGS}


def by_class(report, figure):
    return {summary["class"]: figure(summary) for summary in report["runs"][0]["classes"]}


def test_llama_cpp_gets_the_recorded_settings_and_each_class_keeps_its_tpot(tmp_path):
    with model_server("--parallel", 1, "--slots") as server:
        for name, options in CLASSES.items():
            trace, out = tmp_path / name, tmp_path / f"{name}.parquet"
            with recorder(server.url, trace) as proxy:
                for topic in ["a fox", "the sea", "a clock", "winter", "a baker", "two kings"]:
                    ask(proxy.url, name, f"Write a long story about {topic}.", 48, **options)
            asked = settings_of_last_request(server)
            _, replayed = tailgate("replay", trace, "--target", server.url, "--concurrency", 1, "--out", out)
            assert settings_of_last_request(server) == asked
            audit = replayed["runs"][0]["audit"]
            assert (audit["output_tokens"]["exact"], audit["input_tokens"]["exact"]) == (6, 6)
            tpots = [report["runs"][0]["total"]["latency_ms"]["tpot"] for report in (tailgate("report", trace)[1], replayed)]
            print(name, asked, [{key: round(tpot[key], 1) for key in ("p50", "max")} for tpot in tpots])
            assert 0.5 < tpots[1]["p50"] / tpots[0]["p50"] < 2


def record_copies_and_chats(server, trace: Path):
    """Gives each class's tokens a step by the server's own counts."""
    counts = {"copy": [], "chat": []}
    with recorder(server.url, trace) as proxy:
        for number in range(24):
            passage = " ".join(PROSE[20 * number :][:20])
            prompts = {"copy": f"Repeat this. {passage} {passage} {passage}", "chat": f"Tell me about the number {number}."}
            for name, prompt in prompts.items():
                timings = ask(proxy.url, name, prompt, 40, temperature=0).model_extra["timings"]
                counts[name].append((timings["predicted_n"], timings["predicted_n"] - timings.get("draft_n_accepted", 0)))
    return {
        name: statistics.mean(n for n, _ in each) / statistics.mean(steps for _, steps in each)
        for name, each in counts.items()
    }


def test_llama_cpp_without_its_drafts_is_named_for_lost_acceptance_and_a_twin_is_not(tmp_path):
    trace = tmp_path / "trace"
    runs = {name: tmp_path / f"{name}.parquet" for name in ("baseline", "twin", "plain")}
    with model_server(*NGRAM) as server:
        counted = record_copies_and_chats(server, trace)
    recorded = by_class(tailgate("report", trace)[1], lambda summary: summary["tokens_per_step"])
    print("tokens a step: counted", counted, "recorded", recorded)
    assert recorded == pytest.approx(counted, rel=0.05)
    for name, out in runs.items():
        with model_server(*(() if name == "plain" else NGRAM)) as server:
            tailgate("replay", trace, "--target", server.url, "--concurrency", 1, "--out", out)
    causes = {}
    for name in ("twin", "plain"):
        _, report = tailgate("diff", runs["baseline"], runs[name])
        print(name, report["verdict"], report["headline"], [caveat["message"] for caveat in report["caveats"]])
        causes[name] = {explanation["class"]: explanation["cause"] for explanation in report["explanations"]}
    assert causes["plain"]["copy"] == "acceptance"
    assert "acceptance" not in causes["twin"].values()


def drafts(rates):
    return ("--speedup-ratio", 0.25, "--max-num-seqs", 8, "--ais-nextn", 3, "--ais-nextn-accept-rates", rates)


def made_up(tmp_path, rate, requests):
    trace = tmp_path / "trace.parquet"
    run(
        TAILGATE,
        "synth",
        "--requests",
        requests,
        "--rate",
        rate,
        "--input-tokens",
        200,
        "--output-tokens",
        100,
        "--out",
        trace,
    )
    return trace


@pytest.mark.isolated
def test_dynamo_with_drafts_passes_a_twin_and_fails_a_lower_acceptance(tmp_path):
    trace, usual = made_up(tmp_path, rate=4, requests=60), drafts("0.8,0.7,0.6")
    with dynamo(*usual) as baseline, dynamo(*usual) as twin, dynamo(*drafts("0.5,0.4,0.3")) as lower:
        reports = [
            tailgate("check", trace, "--baseline", baseline.url, "--candidate", server.url, "--out", tmp_path / name)[1]
            for name, server in (("twin", twin), ("lower", lower))
        ]
    for report in reports:
        print(report["headline"], [each["total"]["tokens_per_step"] for each in report["runs"]])
    assert [report["verdict"] for report in reports] == ["pass", "fail"]
    assert reports[1]["explanations"][0]["cause"] == "acceptance"


@pytest.mark.isolated
def test_the_fleet_that_is_planned_for_dynamo_with_drafts_passes_when_started(tmp_path):
    trace, worker = made_up(tmp_path, rate=25, requests=750), drafts("0.8,0.7,0.6")
    slos = ("--slo", "ttft:p95<500ms", "--slo", "tpot:p95<20ms")
    with dynamo(*worker) as server:
        bare = ("--headroom", 0, "--spares", 0)
        code, plan = tailgate("plan", trace, "--target", server.url, *slos, *bare, "--out", tmp_path / "plan")
    print(plan["headline"])
    assert code == 0
    with dynamo(*worker, workers=plan["sizing"]["replicas"]) as fleet:
        code, report = tailgate("replay", trace, "--target", fleet.url, *slos, "--out", tmp_path / "run.parquet")
    print(report["headline"], report["runs"][0]["total"]["latency_ms"]["ttft"]["p95"])
    assert code == 0
