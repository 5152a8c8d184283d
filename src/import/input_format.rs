//! The formats that `--input-format` names.

use crate::keyword::keywords;

keywords! {
    InputFormat, "format" {
        LiteLlm = "litellm",
        Otlp = "otlp",
        Langfuse = "langfuse",
        Envoy = "envoy",
        Dynamo = "dynamo",
        Sglang = "sglang",
        Bedrock = "bedrock",
        OpenRouter = "openrouter",
        ClaudeCode = "claude-code",
        Codex = "codex",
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
