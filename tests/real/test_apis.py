"""Each API that llama.cpp serves, through the recorder with the official clients, and then replayed."""

import json

import anthropic
import duckdb
import openai
import pytest
from harness import model_server, recorder, tailgate

HELLO = [{"role": "user", "content": "Say hello."}]
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds it.", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def server():
    # A cache hit changes the arithmetic, and so could change the text.
    with model_server("--no-cache-prompt", "--temp", 0) as running:
        yield running


def refusal(call):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        call()
    return caught.value.body


def results(url):
    ours, theirs = openai.OpenAI(base_url=f"{url}/v1", api_key="none"), anthropic.Anthropic(base_url=url, api_key="none")
    ask = {"model": "smollm2", "messages": HELLO, "max_tokens": 6}
    too_long = {**ask, "messages": [{"role": "user", "content": "1" * 5000}]}
    whole, message = ours.chat.completions.create(**ask), theirs.messages.create(**ask)
    respond = {"model": "smollm2", "input": "Say hello.", "max_output_tokens": 6}
    return [
        (whole.choices, whole.usage),
        [(chunk.choices, chunk.usage) for chunk in ours.chat.completions.create(**ask, stream=True)],
        ours.chat.completions.create(**ask, n=2).choices,
        ours.chat.completions.create(**ask, tools=[TOOL]).choices,
        ours.chat.completions.create(**ask, response_format={"type": "json_object"}).choices,
        [chunk.choices for chunk in ours.completions.create(model="smollm2", prompt="Paris is", max_tokens=6, stream=True)],
        ours.responses.create(**respond).output_text,
        [(event.type, getattr(event, "delta", None)) for event in ours.responses.create(**respond, stream=True)],
        (message.content, message.usage),
        [(event.type, getattr(event, "delta", None)) for event in theirs.messages.create(**ask, stream=True)],
        refusal(lambda: ours.chat.completions.create(**too_long, stream=True)),
        refusal(lambda: theirs.messages.create(**too_long)),
        [model.id for model in ours.models.list()],
    ]


def test_clients_get_the_same_results_direct_and_proxied_and_every_api_replays(server, tmp_path):
    direct = results(server.url)
    for name, flags in (("plain", []), ("injected", ["--inject-usage"])):
        with recorder(server.url, tmp_path / name, *flags) as proxy:
            assert results(proxy.url) == direct
    recorded = duckdb.sql(
        f"select outcome, output_source, count(*) from '{tmp_path}/injected/*.parquet' group by all"
    ).fetchall()
    # With two choices, llama.cpp counts only one.
    assert sorted(recorded) == [("http_error", "estimate", 2), ("ok", "estimate", 1), ("ok", "usage", 9)]

    run = tmp_path / "run.parquet"
    report = tailgate("replay", tmp_path / "injected", "--target", server.url, "--out", run, "--concurrency", 1)[1]
    print(json.dumps(report["runs"][0]["manifest"]["replay"]["not_reproduced"], indent=1))
    served = duckdb.sql(
        f"""select api, outcome, input_tokens::int - planned_input_tokens::int,
                   output_tokens::int - planned_output_tokens::int
            from '{run}' where outcome <> 'skipped'"""
    ).fetchall()
    assert len(served) == 10
    for api, outcome, input_error, output_error in served:
        # llama.cpp cannot force the length of a reply in Anthropic's API.
        assert outcome == "ok" and abs(input_error) <= 3 and (output_error == 0 or api == "messages"), served


def test_embeddings_replay_with_their_length(tmp_path):
    with model_server("--embeddings", "--pooling", "mean") as server:
        with recorder(server.url, tmp_path / "trace") as proxy:
            client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none")
            client.embeddings.create(
                model="smollm2", input=["A first text to embed.", "And a second, longer text to embed."]
            )
        report = tailgate("replay", tmp_path / "trace", "--target", server.url, "--out", tmp_path / "run.parquet")[1]
    assert report["runs"][0]["audit"]["input_tokens"]["exact"] == 1
