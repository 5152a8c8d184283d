//! The flags that settle how a foreign file is read.

use std::path::Path;

use jiff::tz::TimeZone;

use super::config::Config;
use crate::analysis::BySide;
use crate::analysis::Slo;
use crate::import::{
    self, DateOrder, DecimalMark, Hints, InputFormat, ReadOptions, SharedPrefix, TimeUnit,
};
use crate::keyword::Keyword;
use crate::scrub::HashKey;
use crate::table::Detail;
use crate::trace::classes::Classes;
use crate::trace::filter::{Condition, Filter};

pub const SELECTING: &str = "Selecting requests";
pub const READING: &str = "Reading other formats";

#[derive(clap::Args)]
pub struct WhereArgs {
    /// Keep only the requests whose model, class, api or other word or flag matches, as in
    /// model='llama-*'. Repeated for one column it takes any of the patterns
    #[arg(
        long = "where",
        value_name = "COLUMN=GLOB",
        value_parser = Condition::parse,
        help_heading = SELECTING
    )]
    conditions: Vec<Condition>,
}

impl WhereArgs {
    /// Adds the selection to `options`. A condition may be on any column, so all columns are then
    /// read.
    pub fn applied_to(&self, mut options: ReadOptions) -> ReadOptions {
        options.detail.prefix_hashes |= !self.conditions.is_empty();
        options.filter = Filter(self.conditions.clone());
        options.hints.replica_patterns = options.filter.patterns_on("replica");
        options
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = SELECTING)]
pub struct SideArgs {
    /// The baseline is the requests that match, as in replica='stable-*' [default: in one file,
    /// all but the candidate's]
    #[arg(long, value_name = "COLUMN=GLOB", value_parser = Condition::parse)]
    baseline_where: Vec<Condition>,
    /// The candidate is the requests that match [default: in one file, all but the baseline's]
    #[arg(long, value_name = "COLUMN=GLOB", value_parser = Condition::parse)]
    candidate_where: Vec<Condition>,
}

impl SideArgs {
    pub fn filters(&self) -> BySide<Filter> {
        BySide {
            baseline: Filter(self.baseline_where.clone()),
            candidate: Filter(self.candidate_where.clone()),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = READING)]
pub struct ReadArgs {
    /// litellm, otlp, otel-sdk, jaeger, phoenix, langfuse, envoy, dynamo, sglang, bedrock,
    /// openrouter, claude-code, codex, opencode, cline, qwen-code, vllm-bench, sglang-bench,
    /// guidellm, aiperf or weka; or csv, jsonl, json or parquet, to go by its columns [default:
    /// detected]
    #[arg(long, value_name = "FORMAT", value_parser = InputFormat::parse)]
    input_format: Option<InputFormat>,
    /// For requests whose prompts are unknown: assume that they start with the same TOKENS, or
    /// with `cached` that they share what the log counts as cached [default: cached, if the
    /// log has such counts]
    #[arg(long, value_name = "TOKENS|cached", value_parser = SharedPrefix::parse)]
    shared_prefix: Option<SharedPrefix>,
    /// Hash a log's prompts and session names with this key, so that its trace joins others that
    /// have it [default: a random key]
    #[arg(long, value_name = "FILE", value_parser = |path: &str| HashKey::read(Path::new(path)))]
    hash_key_file: Option<HashKey>,
    /// Names a column or a path, as in input=usage.0.prompt or ttft=wait:ms. Ours are time, input,
    /// output, cached, ttft, e2e, status, class, model, replica, stream, session, id …;
    /// repeatable. With nothing after the =, no column has that meaning
    #[arg(
        long,
        value_name = "OURS=THEIRS",
        value_delimiter = ',',
        value_parser = import::parse_mapping
    )]
    column: Vec<(String, String)>,
    /// The unit of numeric times: s, ms, us, ns or excel
    #[arg(long, value_name = "UNIT", value_parser = TimeUnit::parse)]
    time_unit: Option<TimeUnit>,
    /// What 01/02/26 means: dmy, mdy or ymd
    #[arg(long, value_name = "ORDER", value_parser = DateOrder::parse)]
    date_order: Option<DateOrder>,
    /// The zone of times that name none, such as Europe/Berlin or +02:00 [default: UTC]
    #[arg(long, value_name = "ZONE", value_parser = parse_zone, allow_hyphen_values = true)]
    time_zone: Option<TimeZone>,
    /// What 1,250 means: point (the comma groups thousands) or comma
    #[arg(long, value_name = "MARK", value_parser = DecimalMark::parse)]
    decimal_mark: Option<DecimalMark>,
    /// The tokens that each of a row's hash_ids stands for [default: 512; Bailian 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    block_tokens: Option<u32>,
    /// Leave bad rows out and say so, in place of stopping at the first
    #[arg(long, help_heading = SELECTING)]
    skip_bad_rows: bool,
    #[command(flatten)]
    selection: WhereArgs,
}

fn parse_zone(text: &str) -> Result<TimeZone, &'static str> {
    jiff::fmt::temporal::DateTimeParser::new()
        .parse_time_zone(text)
        .map_err(|_| "expected a zone such as UTC, Europe/Berlin or +02:00")
}

impl ReadArgs {
    /// The options for reading runs that are compared. The gaps between tokens are most of a run's
    /// bytes, so they are read only if an SLO limits them.
    pub fn options_to_compare(&self, config: &Config) -> ReadOptions {
        self.options(
            Detail {
                gaps: config.criteria.slos.iter().any(Slo::needs_gaps),
                prefix_hashes: false,
            },
            &config.classes,
        )
    }

    pub fn options(&self, detail: Detail, classes: &Classes) -> ReadOptions {
        let Self {
            time_unit,
            date_order,
            decimal_mark,
            block_tokens,
            skip_bad_rows,
            ..
        } = *self;
        let hints = Hints {
            format: self.input_format,
            shared_prefix: self.shared_prefix,
            hash_key: self.hash_key_file.clone(),
            columns: self.column.clone(),
            time_zone: self.time_zone.clone(),
            time_unit,
            date_order,
            decimal_mark,
            block_tokens,
            skip_bad_rows,
            replica_patterns: Vec::new(),
        };
        self.selection.applied_to(ReadOptions {
            hints,
            classes: classes.clone(),
            ..ReadOptions::plain(detail)
        })
    }
}
