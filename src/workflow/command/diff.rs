//! The steps of `diff`.

use std::path::PathBuf;

use crate::analysis::{self, BySide, Criteria, Recording, RecordingBuilder, Report, Side};
use crate::error::{Error, Result};
use crate::import::{self, ReadOptions};
use crate::trace::filter::Filter;
use crate::workflow::read;
use crate::workflow::sides::Sides;

pub fn run(sides: &Sides, criteria: &Criteria) -> Result<Report> {
    if are_runs(sides)? {
        let runs = read::sides(&sides.paths, &sides.options)?;
        return analysis::diff(&runs.baseline, &runs.candidate, criteria);
    }
    let mut recordings = if sides.is_split() {
        read_recordings(sides, &sides.paths.baseline, &Side::BOTH)?
    } else {
        let read = |side: Side| read_recordings(sides, &sides.paths[side], &[side]);
        let (baseline, candidate) = rayon::join(|| read(Side::Baseline), || read(Side::Candidate));
        baseline?.into_iter().chain(candidate?).collect()
    };
    for (side, recording) in Side::BOTH.into_iter().zip(&mut recordings) {
        if recording.measured.rows.len() == 0 {
            return Err(nothing_matches(sides, side));
        }
        recording.measured.origin = sides.name(side);
    }
    sides.compare(BySide::from_fn(|side| &recordings[side as usize]), criteria)
}

/// Runs need less of their files than recordings do, and several on a side are repeats, not parts.
fn are_runs(sides: &Sides) -> Result<bool> {
    let paths = [&sides.paths.baseline[..], &sides.paths.candidate].concat();
    if sides.has_filters() {
        Ok(false)
    } else if paths.iter().all(|path| import::is_a_run(path)) {
        Ok(true)
    } else {
        Ok(paths.len() > 2 && read::measured(&paths[0], &sides.options)?.is_run())
    }
}

/// Reads one input once, for each of the `wanted` sides that it has.
fn read_recordings(sides: &Sides, paths: &[PathBuf], wanted: &[Side]) -> Result<Vec<Recording>> {
    let begin = |side: &Side| (sides.selector(*side), RecordingBuilder::default());
    let mut builders = Vec::from_iter(wanted.iter().map(begin));
    let mut checked = Ok(());
    let table = import::scan_in_order(paths, &sides.options_for_all_rows(), &mut |row| {
        if checked.is_ok() {
            checked = builders[0].0.check(row);
        }
        for (selector, builder) in &mut builders {
            selector.add(row, builder);
        }
    })?;
    checked?;
    Ok((builders
        .into_iter()
        .map(|(_, builder)| builder.finish(&table)))
    .collect())
}

/// The reader's own error says which values the input has.
fn nothing_matches(sides: &Sides, side: Side) -> Error {
    let refusal = |filter: &Filter| {
        let options = ReadOptions {
            filter: filter.clone(),
            ..sides.options_for_all_rows()
        };
        let is_a_file = sides.paths[side]
            .iter()
            .all(|path| !crate::store::is_special(path) && path != "-");
        (!filter.is_empty() && is_a_file)
            .then(|| import::open_all(&sides.paths[side], &options).err())?
    };
    let as_flag = |error: Error| {
        Error::input(
            error
                .to_string()
                .replace("--where", &format!("--{side}-where")),
        )
    };
    let of_side = refusal(&sides.filters[side]).map(as_flag);
    of_side
        .or_else(|| refusal(&sides.options.filter))
        .unwrap_or_else(|| {
            Error::input(format!(
                "the {side}, {}, has no request. Check the conditions against `tailgate report`",
                sides.name(side)
            ))
        })
}
