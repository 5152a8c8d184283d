"""Verdicts on live traffic, with programs that we did not write: a canary behind LiteLLM, and mirrors of llama.cpp."""

import pydoc_data.topics
import secrets
import shutil
import subprocess
from pathlib import Path

import duckdb
import openai
import pytest
from harness import TAILGATE, dynamo, free_port, litellm, model_server, recorder, sim, tailgate
from support import chat, run, wait_for

NGRAM = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8)
PROSE = pydoc_data.topics.topics["objects"].split()


@pytest.mark.isolated
@pytest.mark.parametrize(("speed", "expected"), [(0.25, 0), (0.19, 1)])
def test_a_tenth_of_the_traffic_judges_a_dynamo_canary_from_litellms_own_log(tmp_path, monkeypatch, speed, expected):
    key = f"sk-{secrets.token_hex(32)}"
    monkeypatch.setenv("TAILGATE_API_KEY", key)
    callback = Path(shutil.copy(Path(__file__).with_name("litellm_logger.py"), tmp_path))
    log, trace = tmp_path / "payloads.jsonl", tmp_path / "trace.parquet"
    lengths = ("--input-tokens", "100..900", "--output-tokens", "10..30")
    run(TAILGATE, "synth", "--requests", 2000, "--rate", 6, *lengths, "--out", trace)
    with (
        dynamo("--speedup-ratio", 0.25) as stable,
        dynamo("--speedup-ratio", speed) as canary,
        litellm({"stable": stable, "canary": canary}, key, callback, weights=(9, 1)) as gateway,
    ):
        tailgate("replay", trace, "--target", gateway.url, "--model", "smollm2", "--out", tmp_path / "run.parquet")
    code, report = tailgate("diff", log, "--candidate-where", "replica=canary")
    print(report["headline"], [run["rows"] for run in report["runs"]])
    assert code == expected


def copy_passages(url, passages):
    """A prompt that asks for its own words again is one on which n-gram drafts are accepted."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    for passage in passages:
        text = " ".join(PROSE[10 * passage : 10 * passage + 24])
        messages = [{"role": "user", "content": f"Repeat this text exactly, and say nothing else:\n{text}"}]
        reply = client.chat.completions.create(model="smollm2", messages=messages, max_tokens=28, temperature=0)
        assert reply.choices[0].message.content
        yield passage


def test_a_mirror_names_lost_acceptance_on_real_prompts_and_its_death_harms_no_client(tmp_path):
    mirrors, passages = tmp_path / "mirrors", 70

    def rows_of(name):
        ran = run(TAILGATE, "convert", mirrors / name, "--format", "jsonl", "--out", "-", check=False)
        return len(ran.stdout.splitlines())

    with model_server(*NGRAM) as production, model_server(*NGRAM) as baseline, model_server() as candidate:
        flags = ("--mirror", f"baseline={baseline.url}", "--mirror", f"candidate={candidate.url}")
        with recorder(production.url, tmp_path / "trace", *flags, "--mirror-out", mirrors) as proxy:
            for passage in copy_passages(proxy.url, range(passages)):
                wait_for(lambda sent=passage + 1: rows_of("candidate") == rows_of("baseline") == sent, "the mirrors")
            _, report = tailgate("diff", mirrors / "baseline", mirrors / "candidate", "--accept", "client_lag")
            print(report["headline"])
            # On a CPU a step costs as much as its tokens, so losing the drafts makes no candidate slower.
            assert any("lost acceptance" in caveat["message"] for caveat in report["caveats"])

            for passage in copy_passages(proxy.url, range(6)):
                if passage == 1:
                    candidate.process.kill()
    outcomes = "select count(*), count(*) filter (outcome = 'ok') from '{}/*.parquet'"
    assert duckdb.sql(outcomes.format(tmp_path / "trace")).fetchall() == [(passages + 6, passages + 6)]
    [(rows, served)] = duckdb.sql(outcomes.format(mirrors / "candidate")).fetchall()
    assert rows == passages + 6 and served <= passages + 2


def test_a_watch_follows_two_mirrors_in_s3(tmp_path, store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sim("--step", "1ms") as production, sim("--step", "2ms") as baseline, sim("--step", "30ms") as candidate:
        flags = ["--mirror", f"baseline={baseline.url}", "--mirror", f"candidate={candidate.url}"]
        flags += ["--mirror-out", "s3://tailgate/mirrors", "--rotate-every", "1s"]
        sides = ["--baseline", "s3://tailgate/mirrors/baseline", "--candidate", "s3://tailgate/mirrors/candidate"]
        command = [TAILGATE, "watch", *sides, "--accept", "client_lag", "--for", "80s", "--listen", str(free_port())]
        with recorder(production.url, tmp_path / "trace", *flags) as proxy, subprocess.Popen(command) as watch:
            wait_for(lambda: chat(proxy.url, tokens=8) and watch.poll() is not None, "the watch's end")
    assert watch.returncode == 1
