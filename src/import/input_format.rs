//! The formats that `--input-format` names.

use crate::keyword::keywords;

keywords! {
    InputFormat, "format" {
        LiteLlm = "litellm",
        Otlp = "otlp",
        OtelSdk = "otel-sdk",
        Jaeger = "jaeger",
        Phoenix = "phoenix",
        Langfuse = "langfuse",
        Envoy = "envoy",
        Dynamo = "dynamo",
        Sglang = "sglang",
        Bedrock = "bedrock",
        OpenRouter = "openrouter",
        ClaudeCode = "claude-code",
        Codex = "codex",
        OpenCode = "opencode",
        Cline = "cline",
        QwenCode = "qwen-code",
        VllmBench = "vllm-bench",
        SglangBench = "sglang-bench",
        GuideLlm = "guidellm",
        AiPerf = "aiperf",
        Weka = "weka",
        Csv = "csv",
        Json = "json",
        Jsonl = "jsonl",
        Parquet = "parquet",
    }
}
