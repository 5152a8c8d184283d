//! How the traffic of two recordings differs, and how much of a change in latency is its doing.

use std::collections::BTreeMap;

use serde::Serialize;

use super::recording::Recording;
use super::sides::Sides;
use crate::analysis::cell::{Basis, Cell, Status, TAIL};
use crate::analysis::metric::Metric;
use crate::analysis::policy::{MIN_PAIRS, TRAFFIC_ALARMS, TRAFFIC_CHANGE, TRAFFIC_SHARE_CHANGE};
use crate::analysis::stats::blocks::BlockMean;
use crate::analysis::stats::permutation_test::BLOCKS;
use crate::analysis::verdict::{BySide, Side};
use crate::keyword::keywords;
use crate::trace::property::Property;
use crate::trace::{Name, classes};

keywords! {
    /// Where several have changed, the earlier is named first.
    Aspect, "figure" {
        PromptTokens = "prompt_tokens",
        OutputTokens = "output_tokens",
        PrefixReuse = "prefix_reuse",
        /// Requests a second on one replica, and on all of them.
        ReplicaLoad = "replica_load",
        Rate = "rate",
        ClassShare = "class_share",
        ModelShare = "model_share",
        OptionShare = "option_share",
    }
}

impl Aspect {
    pub fn is_share(self) -> bool {
        self == Self::PrefixReuse || self >= Self::ClassShare
    }
}

/// One mean or share of the traffic, on each side.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Figure {
    pub figure: Aspect,
    /// The class, the model or the option. Null for a figure of all requests.
    pub of: Option<Name>,
    pub baseline: f64,
    pub candidate: f64,
    /// It differs by enough to matter, and by more than chance explains.
    pub changed: bool,
}

impl Figure {
    /// Whether the change makes more work for a server. `None` if that is not known.
    pub fn is_heavier(&self) -> Option<bool> {
        match self.figure {
            Aspect::PromptTokens | Aspect::OutputTokens | Aspect::ReplicaLoad => {
                Some(self.candidate > self.baseline)
            }
            Aspect::PrefixReuse => Some(self.candidate < self.baseline),
            _ => None,
        }
    }
}

/// A change in one class's p95, as the product of the traffic's part and the server's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Attribution {
    pub class: Name,
    pub metric: Metric,
    pub measured_ratio: f64,
    /// Both are null where too few requests are alike.
    pub traffic_ratio: Option<f64>,
    pub server_ratio: Option<f64>,
    pub server: Status,
    /// The changes in the traffic that could give its part.
    pub because: Vec<Figure>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TrafficChange {
    pub figures: Vec<Figure>,
    /// For each class whose latency has moved, the latency that says most. The largest comes first.
    pub attributions: Vec<Attribution>,
}

type Means = BTreeMap<(Aspect, Option<Name>), BySide<BlockMean>>;

#[derive(Clone, Copy, Default)]
struct ClassMeans {
    requests: [f64; BLOCKS],
    prompt: BlockMean,
    output: BlockMean,
    reuse: BlockMean,
}

fn add_classes(means: &mut Means, sides: &Sides, side: Side) {
    let recording = sides.recordings[side];
    let rows = &recording.measured.rows;
    let mut classes = vec![ClassMeans::default(); sides.classes.len()];
    let mut by_category = vec![[0.0; BLOCKS]; rows.categories().count()];
    let mut all = [0.0; BLOCKS];
    let mut all_prompts = BlockMean::default();
    for (request, label) in sides.compared(side) {
        let (class, block) = (&mut classes[label.class], request.block);
        let of_category = &mut by_category[request.category.unwrap_or(0) as usize];
        for counts in [&mut class.requests, of_category, &mut all] {
            counts[usize::from(block)] += 1.0;
        }
        if request.has_counts {
            let prompt = f64::from(request.prompt_tokens);
            class.prompt.add(block, prompt, 1.0);
            all_prompts.add(block, prompt, 1.0);
            class.output.add(block, request.output_tokens.into(), 1.0);
            class.reuse.add(block, request.reused_tokens.into(), prompt);
        }
    }
    // Prompts that grow move to another automatic class, so each class's own mean hardly shows it.
    let by_length = (sides.classes.iter()).filter(|class| classes::length_in(class).is_some());
    if by_length.count() > 1 {
        means.entry((Aspect::PromptTokens, None)).or_default()[side] = all_prompts;
    }
    let tells_reuse = recording.tells_reuse();
    let mut shares: BTreeMap<(Aspect, Name), [f64; BLOCKS]> = BTreeMap::new();
    for (name, class) in sides.classes.iter().zip(classes) {
        shares.insert((Aspect::ClassShare, name.clone()), class.requests);
        let mut own = vec![
            (Aspect::PromptTokens, class.prompt),
            (Aspect::OutputTokens, class.output),
        ];
        if tells_reuse {
            own.push((Aspect::PrefixReuse, class.reuse));
        }
        for (aspect, mean) in own {
            means.entry((aspect, Some(name.clone()))).or_default()[side] = mean;
        }
    }
    let knows_options =
        sides.recordings.baseline.has_bodies == sides.recordings.candidate.has_bodies;
    for ((category, _), counts) in rows.categories().zip(by_category) {
        let options = Property::kind(&category.properties).into_iter();
        let options = options
            .filter(|_| knows_options)
            .map(|option| (Aspect::OptionShare, option.to_string().into()));
        let model = (category.model.clone()).map(|model| (Aspect::ModelShare, model));
        for key in options.chain(model) {
            let sums = shares.entry(key).or_default();
            sums.iter_mut()
                .zip(counts)
                .for_each(|(sum, count)| *sum += count);
        }
    }
    for ((aspect, name), counts) in shares {
        let mean = &mut means.entry((aspect, Some(name))).or_default()[side];
        (0..BLOCKS).for_each(|block| mean.add(block as u8, counts[block], all[block]));
    }
}

/// Requests a second, from the gaps between arrivals that follow each other.
fn rate(arrivals: impl Iterator<Item = (f64, u8)>, sample_share: f64, mean: &mut BlockMean) {
    let mut last_ms = None;
    for (arrival_ms, block) in arrivals {
        if let Some(last_ms) = last_ms.replace(arrival_ms) {
            mean.add(block, 1.0 / sample_share, (arrival_ms - last_ms) / 1e3);
        }
    }
}

fn add_rates(means: &mut Means, recording: &Recording, side: Side) {
    if recording.measured.manifest.arrivals_unknown {
        return;
    }
    let load = &mut means.entry((Aspect::ReplicaLoad, None)).or_default()[side];
    for replica in &recording.replicas {
        let arrivals = replica.requests.iter().scan(0, |block, request| {
            *block = request.block.max(*block);
            Some((request.arrival_ms, *block))
        });
        rate(arrivals, recording.sample_share, load);
    }
    let rows = &recording.measured.rows;
    let arrivals = (rows.iter().enumerate()).map(|(index, row)| {
        (
            row.arrival.0 as f64 / 1e3,
            (index * BLOCKS / rows.len()) as u8,
        )
    });
    let of_all = &mut means.entry((Aspect::Rate, None)).or_default()[side];
    rate(arrivals, recording.sample_share, of_all);
}

impl TrafficChange {
    pub fn of(sides: &Sides) -> Self {
        let mut means = Means::new();
        for side in Side::BOTH {
            add_classes(&mut means, sides, side);
            add_rates(&mut means, sides.recordings[side], side);
        }
        let level = TRAFFIC_ALARMS / means.len().max(1) as f64;
        let names_models = |side| {
            let rows = &sides.recordings[side].measured.rows;
            rows.any(|category| category.model.is_some())
        };
        let has_enough = |side: Side| sides.recordings[side].measured.rows.len() >= MIN_PAIRS;
        let has_enough = Side::BOTH.into_iter().all(has_enough);
        let figure = |((aspect, of), means): ((Aspect, Option<Name>), BySide<BlockMean>)| {
            let [baseline, candidate] = Side::BOTH.map(|side| {
                let is_known_absent = aspect == Aspect::OptionShare
                    || aspect == Aspect::ModelShare && names_models(side);
                means[side].mean().or(is_known_absent.then_some(0.0))
            });
            let (baseline, candidate) = (baseline?, candidate?);
            let least = if aspect.is_share() {
                TRAFFIC_SHARE_CHANGE
            } else {
                TRAFFIC_CHANGE * baseline.min(candidate)
            };
            Some(Figure {
                changed: has_enough
                    && (candidate - baseline).abs() > least.max(means.margin(level)),
                figure: aspect,
                of,
                baseline,
                candidate,
            })
        };
        let mut figures = Vec::from_iter(means.into_iter().filter_map(figure));
        let has_one_replica = |side| sides.recordings[side].replicas.len() == 1;
        if Side::BOTH.into_iter().all(has_one_replica) {
            figures.retain(|figure| figure.figure != Aspect::Rate);
        }
        Self {
            figures,
            attributions: Vec::new(),
        }
    }

    pub fn changed(&self) -> impl Iterator<Item = &Figure> {
        self.figures.iter().filter(|figure| figure.changed)
    }

    /// The share of the baseline's load that a replica of the candidate got, if that is less.
    pub fn lighter_load(&self) -> Option<f64> {
        let load = self
            .changed()
            .find(|own| own.figure == Aspect::ReplicaLoad)?;
        Some(load.candidate / load.baseline).filter(|share| *share < 1.0)
    }

    pub fn is_heavier(&self) -> bool {
        self.changed()
            .any(|figure| figure.is_heavier() == Some(true))
    }

    /// If something keeps the server from passing, `is_in_doubt` is set, and no class calls it
    /// unchanged.
    pub fn attribute(&mut self, cells: &[Cell], is_in_doubt: bool) {
        let of_class = |cells: &[Cell]| {
            let tails = cells.iter().filter(|cell| {
                let is_telling = cell.quantile == Some(TAIL) && cell.metric != Metric::Stall;
                is_telling && cell.requests >= MIN_PAIRS
            });
            let size = |cell: &Cell| cell.measured_ratio.unwrap_or(1.0).ln().abs();
            let weight = |cell: &Cell| (cell.status == Status::Regressed, size(cell));
            let cell = tails.max_by(|a, b| weight(a).partial_cmp(&weight(b)).expect("no NaN"))?;
            let has_regressed = cells.iter().any(|cell| cell.status == Status::Regressed);
            let has_moved = size(cell) > cell.tolerance.ln_1p() || cell.status == Status::Regressed;
            // A class that fails for another figure than a p95 must not be called unchanged.
            (has_moved && has_regressed == (cell.status == Status::Regressed))
                .then(|| self.attribution(cell, cells))
        };
        let by_class = cells.chunk_by(|a, b| a.class == b.class);
        let mut attributions = Vec::from_iter(by_class.filter_map(of_class));
        attributions.retain(|own| !own.because.is_empty() || own.server == Status::Regressed);
        for own in &mut attributions {
            if is_in_doubt && own.server == Status::Unchanged {
                own.server = Status::Unknown;
            }
        }
        let weight = |own: &Attribution| {
            (
                own.server == Status::Regressed,
                own.measured_ratio.ln().abs(),
            )
        };
        attributions.sort_by(|a, b| weight(b).partial_cmp(&weight(a)).expect("no NaN"));
        self.attributions = attributions;
    }

    fn attribution(&self, cell: &Cell, of_class: &[Cell]) -> Attribution {
        let measured_ratio = cell.measured_ratio.unwrap_or(1.0);
        let is_known = !matches!(cell.reason, Basis::NotAlike | Basis::NoVerdict);
        let server_ratio = cell.ratio.filter(|_| is_known);
        let traffic_ratio = server_ratio.map(|server| measured_ratio / server);
        let is_slower = traffic_ratio.unwrap_or(measured_ratio) > 1.0;
        let mut because = Vec::from_iter(
            self.changed()
                .filter(|figure| figure.is_heavier() == Some(is_slower))
                .cloned(),
        );
        // Other classes' requests share the server, but the class's own are the likelier cause.
        let is_own = |figure: &Figure| figure.of.as_ref().is_none_or(|of| *of == cell.class);
        if because.iter().any(is_own) {
            because.retain(is_own);
        }
        let is_in_doubt =
            |own: &Cell| own.suspect || own.quantile == Some(0.5) && own.looks_worse();
        let rules_out_a_loss = cell.bound.is_some() && !of_class.iter().any(is_in_doubt);
        Attribution {
            class: cell.class.clone(),
            metric: cell.metric,
            measured_ratio,
            traffic_ratio,
            server_ratio,
            server: match cell.status {
                Status::Unknown | Status::Unchanged if rules_out_a_loss => Status::Unchanged,
                Status::Unchanged => Status::Unknown,
                status => status,
            },
            because,
        }
    }
}
