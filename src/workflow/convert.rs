//! Cuts a table down, step by step, to what `convert` writes.

use std::time::Duration;

use crate::error::{Error, Result, unknown_name};
use crate::progress;
use crate::table::export::Format;
use crate::table::select::{self, Bound, Busy};
use crate::trace::classes::{self, Automatic, ClassBy, Classes};
use crate::trace::{Manifest, Outcome, Reason, Row, Rows, Table};
use crate::units::{counted, percent};

/// The steps of a conversion, in the order in which they apply.
pub struct Steps<'a> {
    pub spread: Option<Duration>,
    pub since: Option<Bound>,
    pub until: Option<Bound>,
    pub rules: &'a Classes,
    pub class_by: Option<ClassBy>,
    pub only_classes: &'a [String],
    /// The share to sample, and the seed of the draw.
    pub sample: Option<(f64, u64)>,
    pub peak: Option<(Duration, Busy)>,
    pub writes_sessions: bool,
    pub format: Format,
}

impl Steps<'_> {
    pub fn apply(&self, mut table: Table) -> Result<Table> {
        let _busy = progress::spinner("selecting");
        let read = table.rows.len();
        if let Some(tick) = self.spread {
            table.rows = select::spread(&table.rows, tick);
        }
        if self.since.is_some() || self.until.is_some() {
            table.rows = select::between(&table.rows, self.since, self.until);
        }
        self.reclass(&mut table);
        if !self.only_classes.is_empty() && !table.rows.is_empty() {
            table.rows = self.of_classes(&table.rows)?;
        }
        if let Some((share, seed)) = self.sample {
            let (rows, kept) = select::sample(&table.rows, share, seed);
            table.rows = rows;
            let of_all_traffic = kept * table.manifest.sample.unwrap_or(1.0);
            let is_one_sample = of_all_traffic < 1.0 && !table.manifest.mixed_samples;
            table.manifest.sample = is_one_sample.then_some(of_all_traffic);
        }
        if let Some((window, by)) = self.peak {
            table.rows = select::peak(&table.rows, window, by);
        }
        self.fit_format(&mut table);
        if self.writes_sessions {
            table.rows = select::with_sessions(&table.rows);
        }
        if table.rows.is_empty() {
            return Err(Error::input(format!(
                "none of the {} is left, so nothing was written. Widen --since, --until or \
                 --sample",
                counted(read, "request")
            )));
        }
        let Manifest {
            made_by,
            tailgate_version,
            ..
        } = Manifest::made_by("convert");
        table.manifest = Manifest {
            made_by,
            tailgate_version,
            slice: Vec::new(),
            ..table.manifest
        };
        Ok(table)
    }

    fn reclass(&self, table: &mut Table) {
        let mut automatic = self.class_by.map(Automatic::new);
        let reclassed = |mut row: Row| {
            if let Some(automatic) = &mut automatic {
                row.class = automatic.of(&row);
            }
            self.rules.reclass(&mut row);
            row
        };
        if !self.rules.0.is_empty() || self.class_by.is_some() {
            table.rows = table.rows.iter().map(reclassed).collect();
        }
        for class in self.rules.needing_head() {
            table.notes.push(format!(
                "the rule for {class} tests a header or a path, which a trace lacks; it keeps \
                 only the rows that had that class"
            ));
        }
    }

    fn of_classes(&self, rows: &Rows) -> Result<Rows> {
        let present: Vec<&str> = rows
            .contents()
            .classes
            .iter()
            .map(|class| &**class)
            .collect();
        if let Some(unknown) = self
            .only_classes
            .iter()
            .find(|named| !present.iter().any(|class| classes::includes(named, class)))
        {
            return Err(Error::input(format!(
                "--class: {}",
                unknown_name("class", unknown, &present)
            )));
        }
        Ok(rows.filtered(|row| {
            self.only_classes
                .iter()
                .any(|class| classes::includes(class, &row.class))
        }))
    }

    fn fit_format(&self, table: &mut Table) {
        let format = self.format;
        let unheld = if format.holds(&Row::default()) {
            0
        } else {
            table.rows.iter().filter(|row| !format.holds(row)).count()
        };
        if unheld > 0 {
            table.rows = table.rows.iter().filter(|row| format.holds(row)).collect();
            let requests = counted(unheld, "request");
            table.notes.push(format!(
                "left out {requests} without input or output tokens, which {format} cannot hold"
            ));
        }
        if table.manifest.is_unfinished()
            && format != Format::Parquet
            && format.holds(&Row::default())
        {
            table.rows = table
                .rows
                .iter()
                .chain(mark_of_interruption(&table.rows))
                .collect();
            table.notes.push(format!(
                "this run is incomplete. Since {format} has no manifest to say so, a last row \
                 that was skipped as interrupted stands for the missing requests"
            ));
        }
        let is_for_peers = !format.holds(&Row::default());
        if is_for_peers && let Some(share) = table.manifest.sample {
            table.notes.push(format!(
                "{format} cannot hold the fact that this is {} of the traffic, so whatever reads \
                 it takes it for the whole",
                percent(share)
            ));
        }
    }
}

/// A row that marks the run as interrupted. Without that mark, the requests that had ended would
/// pass for a whole run, although the slowest are not among them.
fn mark_of_interruption(rows: &Rows) -> Option<Row> {
    let last = rows.get(rows.len().checked_sub(1)?);
    let mut mark = Row {
        id: !last.id,
        arrival: last.arrival,
        class: last.class,
        ..Row::default()
    };
    mark.served.outcome = Some(Outcome::Skipped);
    mark.run.reason = Some(Reason::Interrupted);
    Some(mark)
}
