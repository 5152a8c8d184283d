"""A server of the Responses and Messages APIs whose replies call tools by a script.

The small models that run here cannot call tools. So each request goes on to a real engine as a chat, and the reply is
that engine's text, times and token counts, with the script's calls at its end.
"""

import json
import secrets
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def text_of(content):
    return content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content or [])


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_tool(tool):
    schema = tool.get("parameters") or tool.get("input_schema") or {"type": "object", "properties": {}}
    definition = {"name": tool.get("name", tool.get("type")), "description": tool.get("description", "")}
    return {"type": "function", "function": definition | {"parameters": schema}}


def chat_of_responses(body):
    messages = [{"role": "system", "content": body.get("instructions", "")}]
    tools = list(body.get("tools") or [])
    for item in body["input"]:
        kind = item.get("type", "message")
        if kind == "additional_tools":
            tools += item["tools"]
        elif kind == "message":
            messages.append({"role": item["role"].replace("developer", "system"), "content": text_of(item["content"])})
        elif kind.endswith("_call"):
            arguments = item.get("arguments") or json.dumps({"input": item["input"]})
            messages[-1].setdefault("tool_calls", []).append(chat_call(item["call_id"], item["name"], arguments))
        elif kind.endswith("_output"):
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": text_of(item["output"])})
    return messages, tools


def chat_of_messages(body):
    # As vLLM does, this leaves Claude Code's stamp out.
    system = [block for block in body.get("system", []) if not block["text"].startswith("x-anthropic-billing-header")]
    messages = [{"role": "system", "content": text_of(system)}]
    for message in body["messages"]:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for result in (block for block in blocks if block["type"] == "tool_result"):
            messages.append({"role": "tool", "tool_call_id": result["tool_use_id"], "content": text_of(result["content"])})
        if text := text_of([block for block in blocks if block["type"] == "text"]):
            messages.append({"role": message["role"], "content": text})
        for use in (block for block in blocks if block["type"] == "tool_use"):
            messages[-1].setdefault("tool_calls", []).append(chat_call(use["id"], use["name"], json.dumps(use["input"])))
    return messages, body.get("tools", [])


class Generation:
    """Yields the engine's text as it comes. Afterwards it has the whole text, and the counts."""

    def __init__(self, engine, messages, tools, tokens):
        body = {"model": "smollm2", "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        body |= {"max_tokens": tokens, "min_tokens": tokens, "ignore_eos": True}
        body |= {"tools": [chat_tool(tool) for tool in tools]} if tools else {}
        headers = {"content-type": "application/json"}
        self.request = urllib.request.Request(f"{engine}/v1/chat/completions", json.dumps(body).encode(), headers)
        self.text = ""

    def __iter__(self):
        with urllib.request.urlopen(self.request, timeout=300) as reply:
            for event in (json.loads(line[5:]) for line in reply if line.startswith(b"data: {")):
                if usage := event.get("usage"):
                    self.input, self.output = usage["prompt_tokens"], usage["completion_tokens"]
                    self.cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                for choice in event["choices"]:
                    if piece := choice["delta"].get("content"):
                        self.text += piece
                        yield piece


def responses_events(generation, calls):
    response = {"id": f"resp_{secrets.token_hex(12)}"}
    message = {"type": "message", "id": f"msg_{secrets.token_hex(12)}", "role": "assistant", "content": []}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.output_item.added", "output_index": 0, "item": message}
    for piece in generation:
        yield {"type": "response.output_text.delta", "output_index": 0, "delta": piece}
    items = [message | {"content": [{"type": "output_text", "text": generation.text}]}]
    for call_id, name, given in calls:
        item = {"type": "function_call", "arguments": json.dumps(given)}
        items.append({"call_id": call_id, "name": name} | item)
    for place, item in enumerate(items):
        yield {"type": "response.output_item.done", "output_index": place, "item": item}
    usage = {"input_tokens": generation.input, "input_tokens_details": {"cached_tokens": generation.cached}}
    usage |= {"output_tokens": generation.output, "total_tokens": generation.input + generation.output}
    yield {"type": "response.completed", "response": response | {"usage": usage}}


def messages_events(generation, calls):
    message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": "smollm2"}
    yield {"type": "message_start", "message": message | {"content": [], "usage": {"input_tokens": 0, "output_tokens": 0}}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    for piece in generation:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": piece}}
    yield {"type": "content_block_stop", "index": 0}
    for index, (call_id, name, given) in enumerate(calls, 1):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        yield {"type": "content_block_start", "index": index, "content_block": block}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(given)}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    usage = {"input_tokens": generation.input - generation.cached, "cache_read_input_tokens": generation.cached}
    usage |= {"output_tokens": generation.output}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if calls else "end_turn"}, "usage": usage}
    yield {"type": "message_stop"}


APIS = {"/v1/responses": (chat_of_responses, responses_events), "/v1/messages": (chat_of_messages, messages_events)}


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if (path := self.path.split("?")[0]) not in APIS:
            return self.send_error(404)
        to_chat, events = APIS[path]
        messages, tools = to_chat(body)
        calls = [(f"call_{secrets.token_hex(12)}", *call) for call in self.server.script(messages, tools)]
        self.server.seen.append({"headers": dict(self.headers), "body": body, "calls": calls})
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for event in events(Generation(self.server.engine, messages, tools, self.server.tokens), calls):
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_server(engine, script, tokens):
    """`script` takes a chat's messages and tools, and gives each call's name and arguments. `seen` has the requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.engine, server.script, server.tokens, server.seen = engine, script, tokens, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
