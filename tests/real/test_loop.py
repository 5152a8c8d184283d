"""Record, replay and diff on a real server. TAILGATE_MODEL_SERVER and TAILGATE_SLOWER_FLAGS choose another."""

import os
import pydoc_data.topics
import shlex

import duckdb
import openai
import pytest
from harness import model_server, recorder, tailgate

SLOWER = shlex.split(os.environ.get("TAILGATE_SLOWER_FLAGS", "-fa off --no-cache-prompt"))
PROSE = pydoc_data.topics.topics["objects"].split()


def talk(client):
    """Three turns each of seven conversations over two system prompts, and some plain completions."""
    for conversation in range(7):
        system = " ".join(PROSE[conversation % 2 * 150 :][:100])
        messages = [{"role": "system", "content": system}]
        for turn in range(3):
            start = 300 + 14 * (3 * conversation + turn)
            messages.append({"role": "user", "content": "Explain: " + " ".join(PROSE[start : start + 8 + 3 * turn])})
            ask = {"model": "smollm2", "messages": messages, "max_tokens": 6 + conversation, "temperature": 0}
            if conversation % 3 == 2:
                reply = client.chat.completions.create(**ask).choices[0].message.content
            else:
                chunks = client.chat.completions.create(**ask, stream=True)
                reply = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            messages.append({"role": "assistant", "content": reply})
    client.completions.create(model="smollm2", prompt="The capital of France is", max_tokens=5)
    list(client.completions.create(model="smollm2", prompt="One, two, three,", max_tokens=7, stream=True))


@pytest.mark.quick
def test_the_official_clients_traffic_replays_exactly_and_a_slower_server_fails(tmp_path):
    trace, (baseline, again, slower) = tmp_path / "trace", (tmp_path / f"{name}.parquet" for name in "abc")
    with model_server() as server, recorder(server.url, trace, "--inject-usage") as proxy:
        talk(openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none", default_headers={"x-tailgate-class": "support"}))
    original = tailgate("report", trace)[1]["runs"][0]["total"]["cached_share"]

    with model_server() as server:
        for run in (baseline, again):
            audit = tailgate("replay", trace, "--target", server.url, "--out", run)[1]["runs"][0]["audit"]
            inputs, outputs, cached = audit["input_tokens"], audit["output_tokens"], audit["reported_cached_share"]
            print(f"prompts {inputs}\noutputs {outputs}\ncached {cached:.1%}, recorded {original:.1%}")
            assert (outputs["exact"], inputs["requests"]) == (23, 23)
            assert inputs["largest_difference"] <= 3
            assert original > 0.5 and cached <= original + 0.01
            # In the second replay, llama.cpp's slots start full, and it may evict one that a later turn needs.
            assert run == again or cached >= original - 0.01
    with model_server(*SLOWER) as server:
        tailgate("replay", trace, "--target", server.url, "--out", slower)
    code, report = tailgate("diff", baseline, slower)
    print(report["headline"])
    assert code == 1

    pairs = duckdb.sql(
        f"""select count(*), sum((run.output_tokens = trace.output_tokens and run.class = trace.class)::int),
                   max(abs(run.input_tokens::int - trace.input_tokens::int)), count(slow.e2e_us)
            from '{trace}/*.parquet' trace join '{baseline}' run using (id) join '{slower}' slow using (id)"""
    ).fetchall()[0]
    assert pairs[:2] == (23, 23) and pairs[2] <= 3 and pairs[3] == 23
