use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use super::console;
use super::exit::Exit;
use crate::error::Result;
use crate::fit::ServerModel;
use crate::net::listen::parse_address;
use crate::net::signal::Signals;
use crate::sim::model::costs::Costs;
use crate::sim::{Faults, Settings, Sim, Speculation};
use crate::store;
use crate::units::{parse_duration, parse_positive, parse_positive_duration, parse_share};

/// Serve a simulated model: continuous batching, a prefix cache, and faults on demand
#[derive(clap::Args)]
#[command(
    after_help = "It runs no language model. Without --server it predicts nothing about a real \
      server.

Example:\n  tailgate sim --listen 127.0.0.1:8001 --decode-factor 1.3"
)]
pub struct Args {
    /// The address to serve on; port 0 picks a free one
    #[arg(
        long,
        value_name = "ADDR",
        value_parser = parse_address,
        default_value = "127.0.0.1:8000"
    )]
    listen: SocketAddr,
    /// Take the costs and limits from a model that `tailgate fit` wrote
    #[arg(
        long,
        value_name = "MODEL.json",
        conflicts_with_all = [
            "slots",
            "batch_tokens",
            "prefill_per_token",
            "step",
            "step_per_request",
            "noise",
            "cache_tokens",
            "tokens_per_step",
        ]
    )]
    server: Option<PathBuf>,
    /// The name that it lists; it answers to any
    #[arg(long, value_name = "NAME", default_value_t = Settings::default().model)]
    model: String,
    /// Refuse requests without this bearer token
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Decides the noise, the faults and the words
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Run this many times faster
    #[arg(long, value_name = "X", value_parser = parse_positive, default_value = "1")]
    speed: f64,
    /// The context length
    #[arg(
        long,
        value_name = "TOKENS",
        value_parser = clap::value_parser!(u32).range(2..=10_000_000),
        default_value_t = Settings::default().context_tokens
    )]
    context: u32,
    /// Requests that run at once
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u32).range(1..),
        default_value_t = Settings::default().slots as u32
    )]
    slots: u32,
    /// Requests that may wait; more get a 503
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_queue as u32)]
    max_queue: u32,
    /// Prompt tokens that one step takes on
    #[arg(
        long,
        value_name = "TOKENS",
        value_parser = clap::value_parser!(u32).range(1..),
        default_value_t = Settings::default().batch_tokens
    )]
    batch_tokens: u32,
    /// What a prompt token costs [default: 25us]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    prefill_per_token: Option<Duration>,
    /// What a step costs at least [default: 8ms]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    step: Option<Duration>,
    /// What each running request adds to a step [default: 100us]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    step_per_request: Option<Duration>,
    /// How much steps vary
    #[arg(
        long,
        value_name = "SHARE",
        value_parser = parse_share,
        default_value_t = Settings::default().noise
    )]
    noise: f64,
    /// The size of the prefix cache; 0 turns it off
    #[arg(long, value_name = "TOKENS", default_value_t = Settings::default().cache_tokens)]
    cache_tokens: u64,
    /// Speculate, so that a step gives this many tokens of a reply to natural text
    #[arg(long, value_name = "X", value_parser = parse_tokens_per_step)]
    tokens_per_step: Option<f64>,
    /// The same for a prompt without punctuation, such as a replay's [default: as for natural text]
    #[arg(long, value_name = "X", value_parser = parse_tokens_per_step, requires = "tokens_per_step")]
    made_up_tokens_per_step: Option<f64>,
    /// Split longer words into several tokens
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u8).range(1..),
        default_value_t = Settings::default().max_token_bytes as u8
    )]
    max_token_bytes: u8,
    #[command(flatten)]
    faults: FaultArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Faults")]
struct FaultArgs {
    /// Make prefill take this many times as long
    #[arg(long, value_name = "X", value_parser = parse_positive, default_value = "1")]
    prefill_factor: f64,
    /// Make decode take this many times as long
    #[arg(long, value_name = "X", value_parser = parse_positive, default_value = "1")]
    decode_factor: f64,
    /// Hold each request that has tools for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "0")]
    tools_delay: Duration,
    /// Stall at random, this far apart on average
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    stall_every: Option<Duration>,
    /// The length of a stall
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_duration,
        default_value = "300ms",
        requires = "stall_every"
    )]
    stall_for: Duration,
    /// Slow down once, this long after the first request
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    slow_after: Option<Duration>,
    /// The length of the slowdown
    #[arg(
        long,
        value_name = "DURATION",
        value_parser = parse_duration,
        default_value = "20s",
        requires = "slow_after"
    )]
    slow_for: Duration,
    /// How many times slower it is meanwhile
    #[arg(
        long,
        value_name = "X",
        value_parser = parse_positive,
        default_value = "4",
        requires = "slow_after"
    )]
    slow_factor: f64,
    /// Answer this share of requests with a 500
    #[arg(long, value_name = "SHARE", value_parser = parse_share, default_value = "0")]
    error_rate: f64,
    /// Break this share of streams half-way
    #[arg(long, value_name = "SHARE", value_parser = parse_share, default_value = "0")]
    truncate_rate: f64,
    /// End each reply after this share of its tokens
    #[arg(long, value_name = "SHARE", value_parser = parse_share, default_value = "100%")]
    stop_at: f64,
}

fn parse_tokens_per_step(text: &str) -> Result<f64, String> {
    let tokens = parse_positive(text)?;
    if tokens < 1.0 {
        return Err("a step gives at least one token".into());
    }
    Ok(tokens)
}

pub async fn run(args: Args) -> Result<Exit> {
    let defaults = Settings::default();
    let &FaultArgs {
        prefill_factor,
        decode_factor,
        tools_delay,
        error_rate,
        truncate_rate,
        stop_at,
        ..
    } = &args.faults;
    let stalls = args
        .faults
        .stall_every
        .map(|every| (every, args.faults.stall_for));
    let slowdown = args
        .faults
        .slow_after
        .map(|after| (after, args.faults.slow_for, args.faults.slow_factor));
    let ms = |given: Option<Duration>| given.map(|duration| duration.as_secs_f64() * 1e3);
    let mut settings = Settings {
        model: args.model,
        api_key: args.api_key,
        seed: args.seed,
        context_tokens: args.context,
        slots: args.slots as usize,
        max_queue: args.max_queue as usize,
        batch_tokens: args.batch_tokens,
        costs: Costs::plain(
            ms(args.step).unwrap_or(defaults.costs.step_ms),
            ms(args.step_per_request).unwrap_or(defaults.costs.per_request_ms),
            ms(args.prefill_per_token)
                .map_or(defaults.costs.per_1000_prefill_tokens_ms, |ms| ms * 1e3),
        ),
        kv_tokens: defaults.kv_tokens,
        block_tokens: defaults.block_tokens,
        noise: args.noise,
        cache_tokens: args.cache_tokens,
        max_token_bytes: args.max_token_bytes.into(),
        speed: args.speed,
        speculation: args.tokens_per_step.map(|on_natural_text| Speculation {
            on_natural_text,
            on_made_up_words: args.made_up_tokens_per_step.unwrap_or(on_natural_text),
        }),
        faults: Faults {
            prefill_factor,
            decode_factor,
            tools_delay,
            stalls,
            slowdown,
            error_rate,
            truncate_rate,
            stop_at,
        },
        ..Settings::default()
    };
    if let Some(path) = &args.server {
        settings = store::parse_text(path, ServerModel::parse)?.in_place_of(settings);
    }
    let mut signals = Signals::of_command()?;
    let sim = Sim::start(args.listen, settings)?;
    console::say(&format!(
        "a simulated server, with no model behind it, is listening on http://{}",
        sim.address
    ));
    signals.next().await;
    Ok(Exit::Passed)
}
