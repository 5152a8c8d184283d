//! Compares one latency of one class between requests that are alike.
//!
//! This is coarsened exact matching with overlap weights. The interval of a weighted quantile is
//! Woodruff's, with blocks of time as clusters, since neighbouring requests share a queue. The two
//! sides' intervals are joined by the method of variance estimates recovery (MOVER).

use foldhash::HashMap;
use statrs::statistics::Statistics;

use super::sides::Case;
use crate::analysis::metric::Metric;
use crate::analysis::policy::{FALSE_PASSES, OUTLIER};
use crate::analysis::stats::blocks::{BlockMean, critical_t, standard_error_of_sum};
use crate::analysis::stats::interval::RESOLUTION_MS;
use crate::analysis::stats::permutation_test::BLOCKS;
use crate::analysis::stats::quantile;
use crate::analysis::verdict::{BySide, Side};
use crate::units::share;

/// With this many requests a side, a stratum spans a factor of two in each length, and a fifth in
/// the delay that load adds. With more requests strata are narrower, and with fewer wider.
const USUAL_REQUESTS: f64 = 2000.0;
const LENGTH_WIDTH: f64 = std::f64::consts::LN_2;
const DELAY_WIDTH: f64 = 0.2;
/// A few tokens more or less make no difference, so these are added to every length.
const FEW_PROMPT_TOKENS: f32 = 32.0;
const FEW_OUTPUT_TOKENS: f32 = 4.0;
/// All requests that met less load than this share of the baseline's are in one stratum. A canary
/// often gets less load than the baseline ever has.
const QUIETEST: f64 = 0.1;
/// Such a canary is compared with what the reference server says of the baseline at its load. Load
/// may really matter this many times as much, or as little.
const MOST_LOAD_EFFECT: f64 = 1.5;
/// A latency counts as at most e times its expectation in a slope, so that no stall decides that.
const LARGEST_RESIDUAL: f32 = 1.0;
/// Nothing is known of the baseline beyond this many times the load that it nearly never exceeded.
const BEYOND_THE_PEAK: f64 = 1.1;
const PEAK: f64 = 0.995;

/// The logarithms of what a latency grows with, at most in proportion: the prompt, its new tokens
/// and, where it matters, the output or the longest of the others' prompts.
type Lengths = [f32; 3];

#[derive(Clone, Copy)]
struct Unit {
    /// The logarithm of its latency, as if it had been an average request of its stratum.
    value: f32,
    /// The logarithm of its latency over the expected one.
    residual: f32,
    /// The logarithms of its expected latency, and of the part of it that load adds.
    expected: f32,
    delay: f32,
    lengths: Lengths,
    /// The open requests at its arrival, and their tokens, in the baseline's mean prompts.
    load: [f32; 2],
    stratum: u32,
    block: u8,
}

pub struct Matching {
    /// In the order of their values.
    units: BySide<Vec<Unit>>,
    strata: usize,
}

fn unit(case: &Case, metric: Metric, mean_prompt: f32) -> Option<Unit> {
    let Case {
        request,
        reference,
        expected,
        ..
    } = case;
    let log = |ms: f64| (ms.max(RESOLUTION_MS) as f32).ln();
    let measured = log(request.measured.of(metric)?);
    let modelled = expected.latencies.of(metric)?;
    let (of_model, delay, third_length) = if metric == Metric::Stall {
        (0.0, 0.0, modelled as f32 + FEW_PROMPT_TOKENS)
    } else {
        let alone = reference.alone(request).of(metric)?;
        let output = if metric == Metric::Ttft {
            1.0
        } else {
            request.output_tokens + FEW_OUTPUT_TOKENS
        };
        (log(modelled), log(modelled / alone), output)
    };
    let lengths = [
        request.prompt_tokens + FEW_PROMPT_TOKENS,
        request.prompt_tokens - request.reused_tokens + FEW_PROMPT_TOKENS,
        third_length,
    ];
    Some(Unit {
        value: measured - of_model,
        residual: measured - of_model,
        expected: of_model,
        delay,
        lengths: lengths.map(f32::ln),
        load: [expected.open_requests, expected.open_tokens / mean_prompt],
        stratum: case.kind,
        block: request.block,
    })
}

fn quantile_of(units: &[Unit], q: f64, figure: impl Fn(&Unit) -> f32) -> f32 {
    // These only place the edges of strata, for which some thousands of requests are plenty.
    let some = units.iter().step_by(1 + units.len() / 20_000);
    let mut values = Vec::from_iter(some.map(|unit| f64::from(figure(unit))));
    quantile::of_unsorted(&mut values, q).unwrap_or(0.0) as f32
}

/// How much more the candidate's latencies follow its load than the reference server expects, at
/// the most. The slope is zero where they follow it as expected.
#[derive(Clone, Copy, Default)]
pub struct LoadResponse {
    pub excess_slope: f64,
    /// What that adds to the logarithm of a usual latency.
    pub excess_delay: f64,
}

fn load_response(candidate: &[Unit]) -> LoadResponse {
    let usual = quantile_of(candidate, 0.5, |unit| unit.residual);
    let residual = |unit: &Unit| (unit.residual - usual).clamp(-LARGEST_RESIDUAL, LARGEST_RESIDUAL);
    let points = || (candidate.iter()).map(|unit| [unit.delay, residual(unit)].map(f64::from));
    let [mean_delay, mean_residual] = [0, 1].map(|axis| points().map(|own| own[axis]).mean());
    // A slope is a mean of each point's own slope, weighted by its squared distance.
    let mut slope = BlockMean::default();
    for (unit, [delay, residual]) in candidate.iter().zip(points()) {
        let distance = delay - mean_delay;
        slope.add(
            unit.block,
            distance * (residual - mean_residual),
            distance * distance,
        );
    }
    let steepest = slope
        .mean()
        .map(|own| own + critical_t(FALSE_PASSES) * slope.standard_error());
    let excess_slope = steepest.unwrap_or(0.0);
    LoadResponse {
        excess_slope,
        excess_delay: excess_slope * mean_delay,
    }
}

impl Matching {
    /// `mean_prompt` is that of all the baseline's requests. `None` if a side has no such latency.
    pub fn of(cases: BySide<&[Case]>, metric: Metric, mean_prompt: f32) -> Option<Self> {
        let mut units = cases.each(|cases| {
            Vec::from_iter(
                cases
                    .iter()
                    .filter_map(|case| unit(case, metric, mean_prompt)),
            )
        });
        let fewer = units.baseline.len().min(units.candidate.len());
        if fewer == 0 {
            return None;
        }
        let scale = (USUAL_REQUESTS / fewer as f64).powf(0.25).clamp(0.4, 2.0);
        let (length_width, delay_width) = ((LENGTH_WIDTH * scale) as f32, DELAY_WIDTH * scale);
        // The usual length is in the middle of its stratum, so that no edge parts equal requests.
        let usual: Lengths = std::array::from_fn(|index| {
            quantile_of(&units.baseline, 0.5, |unit| unit.lengths[index])
        });
        let least_delay = quantile_of(&units.baseline, QUIETEST, |unit| unit.delay);

        let mut strata: HashMap<(u32, [i8; 3], i16), u32> = HashMap::default();
        // For each stratum, the sum of its expected latencies and their number.
        let mut sums: Vec<(f64, f64)> = Vec::new();
        for unit in units.baseline.iter_mut().chain(&mut units.candidate) {
            let lengths = std::array::from_fn(|index| {
                ((unit.lengths[index] - usual[index]) / length_width).round() as i8
            });
            let delay = (f64::from(unit.delay - least_delay).max(0.0) / delay_width) as i16;
            let next = strata.len() as u32;
            unit.stratum = *strata.entry((unit.stratum, lengths, delay)).or_insert(next);
            sums.resize(strata.len(), (0.0, 0.0));
            let (sum, count) = &mut sums[unit.stratum as usize];
            *sum += f64::from(unit.expected);
            *count += 1.0;
        }
        for side in Side::BOTH {
            for unit in &mut units[side] {
                let (sum, count) = sums[unit.stratum as usize];
                unit.value += (sum / count) as f32;
            }
            units[side].sort_unstable_by(|a, b| a.value.total_cmp(&b.value));
        }
        Some(Self {
            units,
            strata: strata.len(),
        })
    }

    pub fn load_response(&self) -> LoadResponse {
        load_response(&self.units.candidate)
    }

    pub fn requests(&self) -> BySide<usize> {
        self.units.each(Vec::len)
    }

    /// All requests at loads that the baseline has seen.
    pub fn all(&self) -> Weighted<'_> {
        let peak = |index: usize| {
            let load = quantile_of(&self.units.baseline, PEAK, |unit| unit.load[index]);
            // One or two more requests are no new load, however idle the baseline was.
            load * BEYOND_THE_PEAK as f32 + 2.0
        };
        self.weighted([peak(0), peak(1)])
    }

    /// The requests that met no more load than this share of the baseline's did.
    pub fn calmest(&self, share: f64) -> Weighted<'_> {
        let [_, most_tokens] = self.all().most_load;
        let open = quantile_of(&self.units.baseline, share, |unit| unit.load[0]);
        self.weighted([open, most_tokens])
    }

    fn weighted(&self, most_load: [f32; 2]) -> Weighted<'_> {
        let mut weighted = Weighted {
            matching: self,
            most_load,
            counts: vec![BySide::default(); self.strata],
            weights: Vec::new(),
        };
        let mut counts: Vec<BySide<f64>> = weighted.counts.clone();
        for side in Side::BOTH {
            for unit in weighted.within_load(side) {
                counts[unit.stratum as usize][side] += 1.0;
            }
        }
        let overlap = |count: &BySide<f64>| {
            count.baseline * count.candidate / (count.baseline + count.candidate).max(1.0)
        };
        let total: f64 = counts.iter().map(overlap).sum();
        let weights = |count: &BySide<f64>| {
            count.each(|own| overlap(count) / own.max(1.0) / total.max(f64::MIN_POSITIVE))
        };
        weighted.weights = counts.iter().map(weights).collect();
        weighted.counts = counts;
        weighted
    }
}

/// The requests up to some load, weighted so that each stratum counts the same on both sides.
pub struct Weighted<'a> {
    matching: &'a Matching,
    most_load: [f32; 2],
    /// By stratum. A side's weights add up to one over its requests.
    counts: Vec<BySide<f64>>,
    weights: Vec<BySide<f64>>,
}

/// One quantile of both sides.
pub struct Change<'a> {
    weighted: &'a Weighted<'a>,
    q: f64,
    logs: BySide<f64>,
    /// The standard error of the share of each side's requests that is below its quantile.
    errors: BySide<f64>,
    /// How far the lengths and loads that still differ could move the result, down and up.
    imbalance: [f64; 2],
}

impl Weighted<'_> {
    fn within_load(&self, side: Side) -> impl Iterator<Item = &Unit> {
        let [requests, tokens] = self.most_load;
        let units = self.matching.units[side].iter();
        units.filter(move |unit| unit.load[0] <= requests && unit.load[1] <= tokens)
    }

    fn units(&self, side: Side) -> impl Iterator<Item = (&Unit, f64)> {
        let weighted =
            move |unit| -> (&Unit, f64) { (unit, self.weights[Unit::stratum(unit)][side]) };
        (self.within_load(side).map(weighted)).filter(|(_, weight)| *weight > 0.0)
    }

    /// The requests that have some like them on the other side.
    pub fn matched(&self) -> BySide<usize> {
        let shared = (self.counts.iter()).filter(|count| count.baseline.min(count.candidate) > 0.0);
        BySide::from_fn(|side| shared.clone().map(|count| count[side] as usize).sum())
    }

    pub fn matched_share(&self, side: Side) -> f64 {
        share(self.matched()[side], self.matching.requests()[side])
    }

    /// On each side, the requests that have none like them, and are far slower than their lengths
    /// and their load explain.
    pub fn slow_and_unmatched(&self) -> BySide<BlockMean> {
        let usual_tail = quantile_of(&self.matching.units.baseline, 0.95, |unit| unit.residual);
        BySide::from_fn(|side| {
            let mut share = BlockMean::default();
            for unit in self.within_load(side) {
                let is_unmatched = self.weights[unit.stratum()][side] == 0.0;
                let is_slow = f64::from(unit.residual - usual_tail) > OUTLIER.ln();
                share.add(unit.block, (is_unmatched && is_slow).into(), 1.0);
            }
            share
        })
    }

    /// The share of the candidate's requests that met more load than is compared.
    pub fn share_over_the_load(&self) -> f64 {
        let within: f64 = self.counts.iter().map(|count| count.candidate).sum();
        1.0 - within / self.matching.requests().candidate as f64
    }

    /// The logarithms of a side's quantiles, which are given in rising order.
    fn quantiles<const N: usize>(&self, side: Side, shares: [f64; N]) -> [f64; N] {
        let mut units = self.units(side);
        let (mut passed, mut value) = (0.0, f64::NAN);
        shares.map(|q| {
            while (passed < q || value.is_nan())
                && let Some((unit, weight)) = units.next()
            {
                passed += weight;
                value = unit.value.into();
            }
            value
        })
    }

    /// The reference server allows for what still differs within the strata. But it may not have
    /// learnt what a length costs, if the baseline's requests are all alike.
    fn imbalance(&self) -> [f64; 2] {
        let means = BySide::from_fn(|side| {
            let mut sums = [0.0; 5];
            for (unit, weight) in self.units(side) {
                let [prompt, new, third] = unit.lengths;
                let figures = [prompt, new, third, unit.delay, unit.expected];
                for (sum, figure) in sums.iter_mut().zip(figures) {
                    *sum += weight * f64::from(figure);
                }
            }
            sums
        });
        let [prompt, new, third, delay, allowed_for] =
            std::array::from_fn(|index| means.candidate[index] - means.baseline[index]);
        let of_load = [delay / MOST_LOAD_EFFECT, MOST_LOAD_EFFECT * delay];
        let extreme = |pick: fn(f64, f64) -> f64| {
            [prompt, new, third].into_iter().fold(0.0, pick) + pick(of_load[0], of_load[1])
        };
        [
            (extreme(f64::max) - allowed_for).max(0.0),
            (allowed_for - extreme(f64::min)).max(0.0),
        ]
    }

    /// `None` if no request has one like it on the other side.
    pub fn changes<const N: usize>(&self, shares: [f64; N]) -> Option<[Change<'_>; N]> {
        if self.matched().candidate == 0 {
            return None;
        }
        let logs = BySide::from_fn(|side| self.quantiles(side, shares));
        let imbalance = self.imbalance();
        Some(std::array::from_fn(|index| {
            let logs = logs.each(|logs| logs[index]);
            Change {
                weighted: self,
                q: shares[index],
                logs,
                errors: self.errors(logs),
                imbalance,
            }
        }))
    }

    fn errors(&self, logs: BySide<f64>) -> BySide<f64> {
        let is_below = |side: Side, unit: &Unit| f64::from(f64::from(unit.value) <= logs[side]);
        // Both sides tell the share of a stratum that is below, since one may have a lone request.
        let mut below = vec![0.0; self.counts.len()];
        for side in Side::BOTH {
            (self.units(side)).for_each(|(unit, _)| below[unit.stratum()] += is_below(side, unit));
        }
        let share_and_correction = |(below, count): (&f64, &BySide<f64>)| {
            let all = count.baseline + count.candidate;
            (below / all, (all / (all - 1.0)).sqrt())
        };
        let strata = Vec::from_iter(below.iter().zip(&self.counts).map(share_and_correction));
        BySide::from_fn(|side| {
            let mut blocks = [0.0; BLOCKS];
            for (unit, weight) in self.units(side) {
                let (share, correction) = strata[unit.stratum()];
                blocks[usize::from(unit.block)] +=
                    weight * (is_below(side, unit) - share) * correction;
            }
            standard_error_of_sum(&blocks)
        })
    }
}

impl Unit {
    fn stratum(&self) -> usize {
        self.stratum as usize
    }
}

impl Change<'_> {
    /// The candidate's quantile over the baseline's.
    pub fn ratio(&self) -> f64 {
        (self.logs.candidate - self.logs.baseline).exp()
    }

    /// Whether the candidate has more requests beyond the middle of the two quantiles, throughout
    /// its time. One pause delays all open requests alike, and so gives a narrow interval by itself.
    pub fn is_throughout(&self, probability: f64) -> bool {
        let middle = f64::midpoint(self.logs.baseline, self.logs.candidate);
        let beyond = BySide::from_fn(|side| {
            let units = self.weighted.units(side);
            let beyond = units.filter(|(unit, _)| f64::from(unit.value) > middle);
            beyond.map(|(_, weight)| weight).sum::<f64>()
        });
        let errors = self.weighted.errors(BySide::from_fn(|_| middle));
        let margin = critical_t(probability) * errors.baseline.hypot(errors.candidate);
        beyond.candidate - beyond.baseline > margin
    }

    /// The true ratio is below the first with the given probability, and as often above the second.
    pub fn interval(&self, probability: f64) -> [f64; 2] {
        let critical = critical_t(probability);
        let reach = BySide::from_fn(|side| {
            let margin = critical * self.errors[side];
            let ends = (self.weighted).quantiles(side, [self.q - margin, self.q + margin]);
            ends.map(|end| (end - self.logs[side]).abs())
        });
        let down = reach.candidate[0].hypot(reach.baseline[1]) + self.imbalance[0];
        let up = reach.candidate[1].hypot(reach.baseline[0]) + self.imbalance[1];
        [self.ratio() / down.exp(), self.ratio() * up.exp()]
    }
}
