//! The formats that are known by their fields, each in a file of its own, and `table` for any other
//! file with a time and two token counts.

mod aiperf;
mod bedrock;
mod bench_serve;
mod claude_code;
mod cline;
mod codex;
mod dynamo;
mod envoy;
mod format;
mod guidellm;
mod langfuse;
mod litellm;
mod opencode;
mod openrouter;
mod qwen_code;
mod sglang;
mod spans;
pub mod table;
mod weka;

pub use format::{Format, ReadRecord, Reader, Reads};

use super::field::Field;

/// A record is in the first of these that recognises it.
pub static FORMATS: [Format; 21] = [
    litellm::FORMAT,
    spans::otlp::FORMAT,
    spans::jaeger::FORMAT,
    spans::phoenix::FORMAT,
    spans::sdk::FORMAT,
    langfuse::FORMAT,
    envoy::FORMAT,
    dynamo::FORMAT,
    sglang::FORMAT,
    bedrock::FORMAT,
    openrouter::FORMAT,
    qwen_code::FORMAT,
    claude_code::FORMAT,
    codex::FORMAT,
    opencode::FORMAT,
    cline::FORMAT,
    bench_serve::OF_SGLANG,
    bench_serve::OF_VLLM,
    guidellm::FORMAT,
    aiperf::FORMAT,
    weka::FORMAT,
];

/// The fields in which APIs and log collectors wrap records: as a list, as an object or as JSON
/// text.
const WRAPPERS: [&str; 11] = [
    "data",
    "logEvents",
    "events",
    "observations",
    "spans",
    "hits",
    "_source",
    "jsonPayload",
    "message",
    "@message",
    "log",
];
const DEEPEST_WRAPPING: usize = 3;

impl Format {
    /// Shows `visit` the records of this format that `value` is or wraps, and says whether there
    /// were any.
    pub fn each_record(&self, value: Field, visit: &mut dyn FnMut(Field)) -> bool {
        self.each_record_within(DEEPEST_WRAPPING, value, visit)
    }

    fn each_record_within(&self, depth: usize, value: Field, visit: &mut dyn FnMut(Field)) -> bool {
        if (self.recognises)(value) {
            visit(value);
            return true;
        }
        if depth == 0 {
            return false;
        }
        let mut has_any = false;
        for name in WRAPPERS {
            let wrapped = value.get(name).parsed();
            let wrapped = wrapped.field();
            for inner in wrapped
                .objects()
                .chain([wrapped])
                .filter(|inner| inner.json().is_object())
            {
                has_any |= self.each_record_within(depth - 1, inner, visit);
            }
        }
        has_any
    }

    pub fn is_in(&self, value: Field) -> bool {
        self.each_record(value, &mut |_| {})
    }
}
