"""Holds some conversations through the official client, and saves OpenTelemetry's spans of them.

Usage: traced_client.py URL KEY SPANS_FILE
"""

import os
import pydoc_data.topics
import sys

import openai
from opentelemetry import trace
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

PROSE = pydoc_data.topics.topics["objects"].split()
url, key, spans_file = sys.argv[1:]
os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "span_only"
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(FileSpanExporter(spans_file), max_export_batch_size=5))
trace.set_tracer_provider(provider)
OpenAIInstrumentor().instrument()
client = openai.OpenAI(base_url=f"{url}/v1", api_key=key)

for conversation in range(4):
    messages = [{"role": "system", "content": " ".join(PROSE[conversation % 2 * 90 :][:60])}]
    with trace.get_tracer("application").start_as_current_span("conversation"):
        for turn in range(3):
            messages.append(
                {"role": "user", "content": "Zq7Secret " + " ".join(PROSE[200 + 30 * conversation + 9 * turn :][:9])}
            )
            ask = {"model": "small", "messages": messages, "max_tokens": 4 + turn, "temperature": 0}
            if conversation == 3:
                reply = client.chat.completions.create(**ask).choices[0].message.content
            else:
                chunks = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
                reply = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
            messages.append({"role": "assistant", "content": reply})
provider.shutdown()
