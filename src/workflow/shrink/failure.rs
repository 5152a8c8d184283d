//! Reads from the folder of a check what failed, and in which requests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::case::Case;
use super::starts;
use crate::analysis::{LossTest, Measured, Metric, PairTable, Report, Side, Status, Verdict};
use crate::error::{Error, Result};
use crate::import::{self, ReadOptions};
use crate::render::{FileFormat, Reportable};
use crate::store;
use crate::table::Detail;
use crate::workflow::read;
use crate::workflow::results_folder::file_of_candidate;

/// A search starts from this many of the requests that lost most.
const WORST_REQUESTS: usize = 4;

/// What is read of a stored report, or of a stored ranking.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    name: String,
    files: String,
    verdict: Option<Verdict>,
    candidates: Vec<Stored>,
    cells: Vec<StoredCell>,
    explanations: Vec<StoredExplanation>,
    runs: Vec<StoredRun>,
}

#[derive(Deserialize)]
struct StoredExplanation {
    class: String,
    metric: Metric,
    by_property: Option<StoredSplit>,
}

#[derive(Deserialize)]
struct StoredSplit {
    inside: StoredLoss,
}

#[derive(Deserialize)]
struct StoredLoss {
    ratio: f64,
    added_ms: f64,
}

/// The loss that a search looks for.
struct Loss<'a> {
    class: &'a str,
    metric: Metric,
    size: StoredLoss,
}

impl Stored {
    fn loss(&self) -> Option<Loss<'_>> {
        // One kind of request loses more than a percentile of its class does.
        let of_a_kind = self.explanations.iter().find_map(|explanation| {
            let StoredLoss { ratio, added_ms } = explanation.by_property.as_ref()?.inside;
            let is_plain = !matches!(explanation.metric, Metric::Task | Metric::Stall);
            is_plain.then_some(Loss {
                class: &explanation.class,
                metric: explanation.metric,
                size: StoredLoss { ratio, added_ms },
            })
        });
        // A check stops at its first regression, when other cells of that class may be as clear.
        let is_clear = |cell: &&StoredCell| {
            let has_regressed =
                |other: &StoredCell| other.class == cell.class && other.status == Status::Regressed;
            let is_over = cell.quantile.is_some()
                && cell
                    .interval
                    .is_some_and(|[low, _]| low > 1.0 + cell.tolerance);
            cell.status == Status::Regressed || is_over && self.cells.iter().any(has_regressed)
        };
        // A median or a well-sampled tail is the surest to show again, and a few requests have no
        // task.
        let merit = |cell: &&StoredCell| {
            let is_plain = !matches!(cell.metric, Metric::Capacity | Metric::Task | Metric::Stall);
            let is_sure = cell.requests_needed.is_none() || cell.quantile < Some(0.99);
            (is_plain, is_sure, cell.ratio.unwrap_or(f64::MAX).to_bits())
        };
        let of_a_cell = self
            .cells
            .iter()
            .filter(is_clear)
            .max_by_key(merit)
            .map(|cell| Loss {
                class: &cell.class,
                metric: cell.metric,
                size: StoredLoss {
                    ratio: cell.ratio.unwrap_or(1.0),
                    added_ms: cell.candidate_ms.unwrap_or(0.0) - cell.baseline_ms.unwrap_or(0.0),
                },
            });
        of_a_kind.or(of_a_cell)
    }
}

#[derive(Deserialize)]
struct StoredCell {
    class: String,
    metric: Metric,
    quantile: Option<f64>,
    status: Status,
    ratio: Option<f64>,
    interval: Option<[f64; 2]>,
    tolerance: f64,
    baseline_ms: Option<f64>,
    candidate_ms: Option<f64>,
    requests_needed: Option<usize>,
}

#[derive(Deserialize)]
struct StoredRun {
    side: Option<Side>,
    source: PathBuf,
}

pub struct Failure {
    pub test: LossTest,
    pub starts: Vec<Case>,
    /// The baseline's name for each model that the candidate was asked for.
    pub baseline_models: BTreeMap<String, String>,
}

fn read_report(folder: &Path, candidate: &str) -> Result<Stored> {
    let path = folder.join(file_of_candidate(
        candidate,
        &Report::file_name(FileFormat::Json),
    ));
    let remedy = "Give the folder of a finished `tailgate check`";
    if !store::exists(&path).unwrap_or(false) {
        return Err(Error::in_file(
            folder,
            format!("it has no report.json. {remedy}"),
        ));
    }
    store::parse_text(&path, |text, _| {
        serde_json::from_str(text).map_err(|error| {
            format!(
                "line {}: this is not the report of a check. {remedy}",
                error.line()
            )
        })
    })
}

/// The report of the candidate that is meant, and what its files begin with. `names` are those that
/// the candidate may have had in a check of several.
fn failed_report(folder: &Path, names: &[String]) -> Result<(Stored, String)> {
    let report = read_report(folder, "candidate")?;
    if report.verdict != Some(Verdict::Fail) {
        return Err(Error::in_file(
            folder,
            "this check did not fail, so it has no loss to shrink",
        ));
    }
    if report.candidates.is_empty() {
        return Ok((report, "candidate".into()));
    }
    let is_named = |other: &&Stored| names.contains(&other.name);
    let has_failed = |other: &&Stored| other.verdict == Some(Verdict::Fail);
    let mut candidates = report.candidates.iter();
    let meant = candidates
        .clone()
        .find(is_named)
        .or(candidates.find(has_failed));
    let Some(files) = meant.filter(has_failed).map(|other| other.files.clone()) else {
        return Err(Error::in_file(
            folder,
            "this candidate did not fail. Give --candidate one that did",
        ));
    };
    Ok((read_report(folder, &files)?, files))
}

impl Failure {
    pub fn read(folder: &Path, candidate_names: &[String]) -> Result<Self> {
        let (report, files) = failed_report(folder, candidate_names)?;
        let Some(loss) = report.loss() else {
            return Err(Error::in_file(
                folder,
                "this check failed on an SLO, on its answers or on a hang, and only a loss against \
                 the baseline can be shrunk",
            ));
        };
        // The folder may have been moved since the check, and a stored baseline is elsewhere.
        let path_of = |run: &StoredRun| {
            let in_folder = folder.join(run.source.file_name().unwrap_or_default());
            if store::exists(&in_folder).unwrap_or(false) {
                in_folder
            } else {
                run.source.clone()
            }
        };
        let options = ReadOptions::plain(Detail::ALL);
        let runs_of = |side| {
            let runs = report.runs.iter().filter(|run| run.side == Some(side));
            read::each(&Vec::from_iter(runs.map(path_of)), &options)
        };
        let (baselines, candidates) = (runs_of(Side::Baseline)?, runs_of(Side::Candidate)?);
        let mut baseline_models = BTreeMap::new();
        for (.., pair) in PairTable::of(&baselines, &candidates).iter() {
            if let (Some(own), Some(other)) = (&pair.candidate.model, &pair.baseline.model) {
                baseline_models
                    .entry(own.to_string())
                    .or_insert_with(|| other.to_string());
            }
        }

        let key = rand::random();
        let StoredLoss { ratio, added_ms } = loss.size;
        let (test, starts) = if loss.metric == Metric::Capacity {
            let run = import::open(
                &folder.join(format!("capacity-{files}-1.parquet")),
                &options,
            )?;
            let streams = run.rows.iter().all(|row| row.shape.stream);
            let metric = if streams { Metric::Ttft } else { Metric::E2e };
            (
                LossTest::new(metric, 1.0 / ratio, f64::MAX),
                starts::bursts(&run.rows, key),
            )
        } else {
            let metric = if loss.metric == Metric::Task {
                Metric::E2e
            } else {
                loss.metric
            };
            let (path, keys) = worst_requests(&baselines, &candidates, loss.class, metric)
                .ok_or_else(|| {
                    Error::in_file(folder, "its runs do not show the loss in its report")
                })?;
            let run = import::open(Path::new(path), &options)?;
            let index_of = |key: &(u64, u32)| run.rows.iter().position(|row| row.key() == *key);
            let worst = Vec::from_iter(keys.iter().filter_map(index_of));

            (
                LossTest::new(metric, ratio, added_ms),
                starts::around(&run.rows, &worst, metric, key),
            )
        };
        Ok(Self {
            test,
            starts,
            baseline_models,
        })
    }
}

/// The file of one of the candidate's runs, and the keys of the requests that lost most in it.
fn worst_requests<'a>(
    baselines: &[Measured],
    candidates: &'a [Measured],
    class: &str,
    metric: Metric,
) -> Option<(&'a str, Vec<(u64, u32)>)> {
    let of_run = |run: &'a Measured| {
        let pairs = PairTable::of(baselines, std::slice::from_ref(run));
        let own = pairs
            .iter()
            .filter(|(_, repeat, pair)| *repeat == 1 && &*pair.baseline.class == class);
        let mut losses = Vec::from_iter(own.filter_map(|(.., pair)| {
            let added = metric.value(&pair.candidate)? - metric.value(&pair.baseline)?;
            (added > 0.0).then(|| (added, pair.candidate.key()))
        }));
        losses.sort_by(|a, b| b.0.total_cmp(&a.0));
        losses.truncate(WORST_REQUESTS);
        let (added, keys): (Vec<f64>, Vec<_>) = losses.into_iter().unzip();
        (!keys.is_empty()).then(|| (added.iter().sum::<f64>(), run.origin.as_str(), keys))
    };
    let mut runs = Vec::from_iter(candidates.iter().filter_map(of_run));
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    // The very worst run may have had a stall by chance.
    let (_, path, keys) = runs.get(runs.len().saturating_sub(1) * 3 / 4)?.clone();
    Some((path, keys))
}
