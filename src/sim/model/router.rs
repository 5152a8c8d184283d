//! How requests are spread over the replicas of a pool. Each router has its program's defaults.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::cache::KvCache;
use super::engine::{Engine, Job};
use crate::keyword::keywords;
use crate::seed;
use crate::sim::Settings;

keywords! {
    Router, "router" {
        RoundRobin = "round-robin",
        /// Sends a request to the replica with the fewest open requests.
        LeastLoaded = "least-loaded",
        /// Sends a request to the rank with the least to prefill and to hold, once its cache is
        /// counted, as Dynamo's KV router does.
        Prefix = "prefix",
        /// The `cache_aware` policy of SGLang's router.
        Sglang = "sglang",
        /// The default profile of llm-d's endpoint picker.
        LlmD = "llm-d",
    }
}

impl Router {
    pub fn follows_prefixes(self) -> bool {
        self >= Self::Prefix
    }
}

/// SGLang's router follows a match of over this share of a prompt, until the replicas' open requests
/// differ by both this number and this factor.
const SGLANG_LEAST_MATCH: f64 = 0.3;
const SGLANG_IMBALANCE: (usize, f64) = (64, 1.5);
/// Its tree is bounded too. The model forgets the older of two generations of this many blocks.
const SGLANG_BLOCKS: usize = 1 << 19;
/// llm-d's weights for a short queue, a free KV cache and a matching prefix.
const LLM_D_WEIGHTS: [f64; 3] = [2.0, 2.0, 3.0];
/// It matches only a prompt's first blocks, which have at least so many tokens.
const LLM_D_BLOCKS: u32 = 256;
const LLM_D_BLOCK_TOKENS: u32 = 16;
/// The size of a KV cache that is not known.
const LLM_D_TOKENS: u64 = 500_000;

/// When vLLM chooses a rank, a request that waits counts as so many that run.
const VLLM_WAITING_WEIGHT: usize = 4;

/// One engine, with what is on its way to it.
pub struct Rank {
    pub engine: Engine<usize>,
    pub open: usize,
    /// The routing load of the requests that were sent to it and are not queued yet.
    pub arriving_load: u64,
}

pub struct Routing {
    router: Router,
    /// The replicas that get requests. Replica `r` has the ranks from `r` × `Settings::ranks`.
    pub serving: Vec<usize>,
    routed: usize,
    routed_to: BTreeMap<usize, usize>,
    /// For SGLang, the replica that first got each block: the newer generation, and the older.
    owners: [HashMap<u64, usize>; 2],
    /// For llm-d, the blocks that it has sent to each replica.
    sent: BTreeMap<usize, KvCache>,
}

/// The first of those with the lowest cost.
fn cheapest(among: impl Iterator<Item = usize>, cost: impl Fn(usize) -> f64) -> usize {
    let costs = among.map(|index| (cost(index), index));
    (costs.min_by(|a, b| a.0.total_cmp(&b.0)))
        .expect("a pool has a replica")
        .1
}

impl Routing {
    pub fn new(router: Router) -> Self {
        Self {
            router,
            serving: Vec::new(),
            routed: 0,
            routed_to: BTreeMap::new(),
            owners: Default::default(),
            sent: BTreeMap::new(),
        }
    }

    pub fn remove(&mut self, replica: usize) {
        self.serving.retain(|other| *other != replica);
        self.sent.remove(&replica);
        for owners in &mut self.owners {
            owners.retain(|_, owner| *owner != replica);
        }
    }

    /// Each time this starts at the next replica, so that equal ones take turns.
    fn in_turn(&self) -> impl Iterator<Item = usize> {
        let (earlier, later) = self.serving.split_at(self.routed % self.serving.len());
        later.iter().chain(earlier).copied()
    }

    /// The index of the rank that gets the job.
    pub fn choose(&mut self, ranks: &[Rank], settings: &Settings, job: &Job<usize>) -> usize {
        let each = settings.ranks as usize;
        let ranks_of = |replica: usize| replica * each..(replica + 1) * each;
        let open = |replica: usize| ranks[ranks_of(replica)].iter().map(|rank| rank.open).sum();
        let replica = match self.router {
            Router::RoundRobin => self.serving[self.routed % self.serving.len()],
            Router::Prefix => {
                let rank = cheapest(self.in_turn().flat_map(ranks_of), |rank| {
                    let Rank {
                        engine,
                        arriving_load,
                        ..
                    } = &ranks[rank];
                    (engine.routing_load() + arriving_load + engine.routing_load_of(job)) as f64
                });
                self.routed += 1;
                return rank;
            }
            Router::Sglang if !job.is_prefilled => self.as_sglang(&open, job),
            Router::LeastLoaded | Router::Sglang => self.least_loaded(&open),
            Router::LlmD => self.as_llm_d(&|replica| &ranks[ranks_of(replica)], settings, job),
        };
        self.routed += 1;
        if settings.ranks_by_load {
            return cheapest(ranks_of(replica), |rank| {
                let running = ranks[rank].engine.metrics().running;
                (running + VLLM_WAITING_WEIGHT * ranks[rank].open.saturating_sub(running)) as f64
            });
        }
        let routed = self.routed_to.entry(replica).or_default();
        *routed += 1;
        replica * each + (*routed - 1) % each
    }

    fn least_loaded(&self, open: &dyn Fn(usize) -> usize) -> usize {
        cheapest(self.in_turn(), |replica| open(replica) as f64)
    }

    fn as_sglang(&mut self, open: &dyn Fn(usize) -> usize, job: &Job<usize>) -> usize {
        let least_loaded = self.least_loaded(open);
        let least = open(least_loaded);
        let most = self.in_turn().map(open).max().unwrap_or(least);
        let (difference, factor) = SGLANG_IMBALANCE;
        let is_unbalanced = most - least > difference && most as f64 > factor * least as f64;
        let owner = |hash: u64| {
            self.owners
                .iter()
                .find_map(|owners| owners.get(&hash).copied())
        };
        let blocks = job.prompt_blocks();
        let owned = blocks
            .iter()
            .map_while(|block| Some((block.end, owner(block.hash)?)));
        let owned = Vec::from_iter(owned);
        let least_match = SGLANG_LEAST_MATCH * f64::from(job.prompt_tokens);
        let replica = match owned.last() {
            Some(&(end, owner)) if !is_unbalanced && f64::from(end) > least_match => owner,
            _ => least_loaded,
        };
        for (index, block) in job.blocks.iter().enumerate() {
            let owner = owned.get(index).map_or(replica, |(_, owner)| *owner);
            self.owners[0].insert(block.hash, owner);
        }
        if self.owners[0].len() > SGLANG_BLOCKS {
            self.owners[1] = std::mem::take(&mut self.owners[0]);
        }
        replica
    }

    fn as_llm_d<'a>(
        &mut self,
        ranks_of: &dyn Fn(usize) -> &'a [Rank],
        settings: &Settings,
        job: &Job<usize>,
    ) -> usize {
        let engines = |replica: usize| ranks_of(replica).iter().map(|rank| &rank.engine);
        let waiting = |replica: usize| -> usize {
            engines(replica)
                .map(|engine| engine.metrics().waiting)
                .sum()
        };
        let shortest = self.in_turn().map(waiting).min().unwrap_or(0);
        let longest = self.in_turn().map(waiting).max().unwrap_or(0);
        let most_matched = LLM_D_BLOCKS * settings.block_tokens.max(LLM_D_BLOCK_TOKENS);
        let most_tokens = settings.kv_tokens.unwrap_or(LLM_D_TOKENS);
        let room = most_tokens as f64 * f64::from(settings.ranks);
        let cost = |replica: usize| {
            let sent = self.sent.get(&replica);
            let matched = sent.map_or(0, |sent| sent.held(job.prompt_blocks()).tokens);
            let costs = [
                (waiting(replica) - shortest) as f64 / (longest - shortest).max(1) as f64,
                engines(replica).map(Engine::tokens_in_use).sum::<u64>() as f64 / room,
                -f64::from(matched.min(most_matched))
                    / f64::from(job.prompt_tokens.min(most_matched)),
            ];
            // Chance decides between equal scores.
            let chance = 1e-9 * seed::fraction(seed::mix(self.routed as u64, replica as u64));
            let weighted = costs
                .into_iter()
                .zip(LLM_D_WEIGHTS)
                .map(|(cost, weight)| cost * weight);
            weighted.sum::<f64>() + chance
        };
        let replica = cheapest(self.in_turn(), cost);
        self.sent
            .entry(replica)
            .or_default()
            .remember(&job.blocks, most_tokens);
        replica
    }
}
