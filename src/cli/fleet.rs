//! The flags that describe, price and size a fleet, for `sweep`, `fit`, `predict` and `plan`.

use crate::analysis::capacity::{ApiPrice, Fleet, Role};
use crate::error::{Error, Result};
use crate::fit::{Layout, MOST_RANKS, WhatIf};
use crate::keyword::Keyword;
use crate::sim::QueueOrder;
use crate::sim::model::router::Router;
use crate::units::{parse_positive, parse_ratio};
use crate::workflow::plan::{PerPool, PoolOptions};

pub const WHAT_IF: &str = "Another server than the model's";

type ForPool<T> = (Option<String>, T);

fn for_pool<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<ForPool<T>, String> {
    match text.rsplit_once('=') {
        Some((pool, value)) => Ok((Some(pool.into()), parse(value)?)),
        None => Ok((None, parse(text)?)),
    }
}

fn parse_number(text: &str) -> Result<ForPool<f64>, String> {
    for_pool(text, parse_positive)
}

fn parse_router(text: &str) -> Result<ForPool<Router>, String> {
    for_pool(text, Router::parse)
}

pub fn parse_api_price(text: &str) -> Result<ApiPrice, String> {
    let prices = text.split(',').map(|price| parse_positive(price.trim()));
    let (input, output, cached_input) = match prices.collect::<Result<Vec<_>, _>>()?[..] {
        [input, output] => (input, output, input),
        [input, output, cached_input] => (input, output, cached_input),
        _ => {
            return Err("expected two or three prices, such as 0.60,2.40 or 0.60,2.40,0.15".into());
        }
    };
    Ok(ApiPrice {
        input,
        output,
        cached_input,
    })
}

#[derive(clap::Args)]
#[command(next_help_heading = "Cost and fleet")]
pub struct PriceArgs {
    /// What the replica costs an hour, in any currency. In a plan, POOL is a model, prefill or
    /// decode, and the flag is repeatable
    #[arg(long, value_name = "[POOL=]C", value_parser = parse_number)]
    hourly_cost: Vec<ForPool<f64>>,
    /// The GPUs that it has [default: 1]
    #[arg(long, value_name = "[POOL=]N", value_parser = parse_number)]
    gpus_per_replica: Vec<ForPool<f64>>,
    /// Size the fleet for this much more than the peak
    #[arg(long, value_name = "SHARE", value_parser = parse_ratio, default_value = "20%")]
    headroom: f64,
    /// Replicas to add to each pool against a failure
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(..=4096))]
    spares: u32,
    /// How the fleet's router spreads requests: round-robin, least-loaded, or by their prefixes as
    /// prefix (Dynamo's), sglang or llm-d [default: round-robin]
    #[arg(long, value_name = "[MODEL=]ROUTER", value_parser = parse_router)]
    router: Vec<ForPool<Router>>,
}

impl PriceArgs {
    pub fn pools(&self) -> PoolOptions {
        PoolOptions {
            hourly_cost: PerPool(self.hourly_cost.clone()),
            gpus: PerPool(self.gpus_per_replica.clone()),
            router: PerPool(self.router.clone()),
            ..PoolOptions::default()
        }
    }

    pub fn fleet(&self) -> Fleet {
        let pools = self.pools();
        Fleet {
            hourly_cost: pools.hourly_cost.of(None, Role::Both),
            gpus_per_replica: pools.gpus.of(None, Role::Both).unwrap_or(1.0),
            headroom: self.headroom,
            spares: self.spares,
            ..Fleet::default()
        }
    }

    /// For a command that sizes one pool.
    pub fn only_router(&self) -> Result<Router> {
        let pools = self.pools();
        let mut names = (pools.hourly_cost.names())
            .chain(pools.gpus.names())
            .chain(pools.router.names());
        if names.next().is_some() {
            return Err(Error::input(
                "a sweep sizes one pool, so its price and its router take no name",
            ));
        }
        Ok(pools
            .router
            .of(None, Role::Both)
            .unwrap_or(Router::RoundRobin))
    }
}

#[derive(clap::Args)]
pub struct LayoutArgs {
    /// The server is one prefill and one decode worker [default: as Dynamo says]
    #[arg(long)]
    split: bool,
    /// The data-parallel ranks of a replica [default: as the server says]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_RANKS)))]
    ranks: Option<u32>,
}

impl LayoutArgs {
    pub fn layout(&self) -> Layout {
        Layout {
            is_split: self.split,
            ranks: self.ranks,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = WHAT_IF)]
pub struct WhatIfArgs {
    /// The most requests that a rank runs at once, as vLLM's --max-num-seqs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_running: Option<u32>,
    /// The most tokens of a step, as vLLM's --max-num-batched-tokens
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    batch_tokens: Option<u32>,
    /// The tokens that a rank's KV cache holds
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    kv_tokens: Option<u64>,
    /// The tokens that its cache in the host's memory holds
    #[arg(long, value_name = "N")]
    host_cache_tokens: Option<u64>,
    /// Which waiting request goes next: arrival, or by priority lower-first or higher-first
    #[arg(long, value_name = "ORDER", value_parser = QueueOrder::parse)]
    queue_order: Option<QueueOrder>,
}

impl WhatIfArgs {
    pub fn what_if(&self) -> WhatIf {
        WhatIf {
            max_running: self.max_running,
            batch_tokens: self.batch_tokens,
            kv_tokens: self.kv_tokens,
            host_cache_tokens: self.host_cache_tokens,
            queue_order: self.queue_order,
        }
    }
}
