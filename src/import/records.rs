//! Turns records of text cells into rows.

use super::bad_rows::BadRows;
use super::columns::{self, Columns, Family, Meaning};
use super::hints::{Hints, TimeUnit};
use super::imported::{COLUMN_OF_EXPORTS, Import};
use super::numbers::{self, DecimalMark};
use super::times::{Clock, Stamp};
use super::{outcomes, paths, times};
use crate::error::{Place, ReadError, form_of};
use crate::spill::{self, SpillMap, SpillVec};
use crate::trace::names::NameFilter;
use crate::trace::{COLUMNS, Names, Outcome, Part, Row, RowsBuilder, Scalar, Shape, Time};
use crate::{seed, units};

/// The most images in one request. No real request has more, and each costs memory.
const MAX_IMAGES: u32 = 10_000;

pub struct Importer<'a> {
    header: Vec<String>,
    columns: Columns,
    hints: &'a Hints,
    decimal_mark: Option<DecimalMark>,
    /// Turns a record's number into a line or a row, whichever a person can find in this kind of
    /// file.
    place: fn(u64) -> Place,
    clock: Clock<'a>,
    /// The rows so far. They get their times at the end, when the whole time column is known.
    rows: RowsBuilder,
    names: Names,
    id_of_key: SpillMap<u64>,
    bad_rows: BadRows,
    /// The meanings whose paths have led to a value.
    resolved_paths: Vec<Meaning>,
    has_no_statuses: bool,
    /// The number of rows that repeated an earlier request. This count and the next three end up in
    /// notes.
    repeated: u64,
    other_calls: u64,
    unknown_statuses: u64,
    odd_latencies: u64,
}

/// What a record says beside its row.
#[derive(Default)]
struct Extra {
    stamp: Option<Stamp>,
    /// The first column of input or output tokens whose cell is empty.
    empty_count: Option<(usize, Meaning)>,
    key: Option<u64>,
    is_other_call: bool,
    has_unknown_status: bool,
    /// Prompt tokens that the input count leaves out.
    through_cache: u32,
    /// Tokens written to the cache that the input count is taken to hold.
    written: u32,
    total: Option<u32>,
}

/// Whether the text is one that logs write for a request without an id.
fn is_placeholder(id: &str) -> bool {
    ["-", "none", "unknown", "undefined"]
        .iter()
        .any(|word| id.eq_ignore_ascii_case(word))
}

/// Whether two rows with the same id are one request. A retry, or an agent's next call, may reuse
/// the id of an earlier request.
fn is_same_request(earlier: &Row, later: &Row) -> bool {
    earlier.served.input_tokens == later.served.input_tokens
        && earlier.served.outcome == later.served.outcome
        && !earlier.failed()
}

fn set_images(shape: &mut Shape, images: u32) -> Result<(), String> {
    if images > MAX_IMAGES {
        return Err(format!(
            "{images} images are over the limit of {MAX_IMAGES} for one request"
        ));
    }
    if images > 0 {
        shape.parts = vec![Part::Image; images as usize];
        shape.parts.push(Part::User);
        shape.part_bytes = vec![0; shape.parts.len()];
    }
    Ok(())
}

fn is_null(cell: &str) -> bool {
    cell.is_empty()
        || ["null", "nan", "n/a", "#n/a", "\\N"]
            .iter()
            .any(|word| cell.eq_ignore_ascii_case(word))
}

impl<'a> Importer<'a> {
    pub fn new(
        header: &[String],
        hints: &'a Hints,
        decimal_mark: Option<DecimalMark>,
        place: fn(u64) -> Place,
    ) -> Result<Self, ReadError> {
        let decimal_mark = hints.decimal_mark.or(decimal_mark);
        Ok(Self {
            header: header.to_vec(),
            columns: Columns::resolve(header, hints).map_err(ReadError::NoTrace)?,
            hints,
            decimal_mark,
            place,
            clock: Clock::new(hints, decimal_mark),
            rows: RowsBuilder::default(),
            names: Names::default(),
            id_of_key: SpillMap::default(),
            bad_rows: BadRows::new(hints),
            resolved_paths: Vec::new(),
            has_no_statuses: false,
            repeated: 0,
            other_calls: 0,
            unknown_statuses: 0,
            odd_latencies: 0,
        })
    }

    pub fn uses(&self, column: usize) -> bool {
        self.columns.date == Some(column)
            || self
                .columns
                .meanings
                .iter()
                .any(|(index, _)| *index == column)
    }

    /// Takes up columns that the first records of a JSON file lacked.
    pub fn extend_header(&mut self, header: &[String]) -> Result<(), String> {
        let mut widened = Columns::resolve(header, self.hints)?;
        widened.meanings.retain(|(_, meaning)| {
            self.columns
                .meanings
                .iter()
                .all(|(_, known)| known != meaning)
        });
        if widened
            .meanings
            .iter()
            .any(|(_, meaning)| *meaning == Meaning::Key)
        {
            self.columns.key_names_a_request = widened.key_names_a_request;
        }
        self.columns.meanings.extend(widened.meanings);
        self.columns.latency_units.extend(widened.latency_units);
        self.header = header.to_vec();
        Ok(())
    }

    pub fn push<'c>(
        &mut self,
        number: u64,
        cell: impl Fn(usize) -> &'c str,
    ) -> Result<(), ReadError> {
        if let Some(problem) = self.totals(&cell) {
            return Err((self.place)(number).has(problem));
        }
        self.add(number, cell)
            .or_else(|problem| self.reject(number, &problem))
    }

    /// The error for a row that sums up several requests, whose tokens must not pass for those of
    /// one request.
    fn totals<'c>(&self, cell: impl Fn(usize) -> &'c str) -> Option<String> {
        let (index, _) = self
            .columns
            .meanings
            .iter()
            .find(|(_, meaning)| *meaning == Meaning::Requests)?;
        let requests = numbers::count(cell(*index).trim(), self.decimal_mark)
            .ok()
            .filter(|requests| *requests > 1)?;
        Some(format!(
            "column {} says {requests}, so its rows are totals and not requests. Export a row for \
             each request, or make up traffic of that rate and those lengths with `tailgate \
             synth`. If the column means something else, add --column requests=",
            self.header[*index].escape_debug()
        ))
    }

    pub fn reject(&mut self, number: u64, problem: &str) -> Result<(), ReadError> {
        self.bad_rows.reject((self.place)(number), problem)
    }

    fn read_cells<'c>(&mut self, cell: impl Fn(usize) -> &'c str) -> Result<(Row, Extra), String> {
        let mut extra = Extra::default();
        let mut row = Row {
            id: self.rows.len() as u64,
            shape: Shape {
                stream: true,
                ..Shape::default()
            },
            ..Row::default()
        };
        for position in 0..self.columns.meanings.len() {
            let (index, meaning) = self.columns.meanings[position];
            let inner_path = self
                .columns
                .inner_paths
                .iter()
                .find(|(known, _)| *known == meaning);
            let inner =
                inner_path.map(|(_, path)| paths::find(cell(index), path).unwrap_or_default());
            if inner.as_ref().is_some_and(|text| !text.is_empty())
                && !self.resolved_paths.contains(&meaning)
            {
                self.resolved_paths.push(meaning);
            }
            let text = inner.as_deref().unwrap_or(cell(index)).trim();
            let read = match meaning {
                Meaning::Time => {
                    let date = self.columns.date.map(|date| cell(date).trim());
                    self.clock
                        .read(text, date)
                        .map(|stamp| extra.stamp = Some(stamp))
                }
                Meaning::Input | Meaning::Output if is_null(text) => {
                    extra.empty_count.get_or_insert((index, meaning));
                    Ok(())
                }
                _ if is_null(text) => Ok(()),
                _ => self.fill(&mut row, &mut extra, meaning, text),
            };
            read.map_err(|problem| {
                format!("column {}: {problem}", self.header[index].escape_debug())
            })?;
        }
        Ok((row, extra))
    }

    /// Checks a row's token counts, and adds what its input and output columns leave out.
    fn complete_counts(&self, row: &mut Row, extra: &Extra) -> Result<(), String> {
        // A request whose reply came without usage has neither count, or has a status. Any other
        // empty count is a fault.
        let has_no_usage = row.served.outcome.is_some()
            || row
                .served
                .input_tokens
                .or(row.served.output_tokens)
                .is_none();
        let has_no_output = !row.shape.api.generates() && row.served.input_tokens.is_some();
        if let Some((index, meaning)) = extra.empty_count
            && !self.has_ids()
            && !has_no_usage
            && !has_no_output
        {
            let name = self
                .hints
                .column(columns::name_of(meaning))
                .unwrap_or(&self.header[index]);
            return Err(format!("column {}: it is empty", name.escape_debug()));
        }
        row.served.input_tokens = row
            .served
            .input_tokens
            .map(|tokens| tokens.saturating_add(extra.through_cache));
        let through_cache = row
            .served
            .cached_tokens
            .unwrap_or(0)
            .saturating_add(extra.written);
        if row
            .served
            .input_tokens
            .is_some_and(|input| input < through_cache)
            && !self.has_ids()
        {
            return Err(
                "it has more cached tokens than input tokens, so its input column leaves them \
                 out; add them with --column cache_read=NAME,cache_write=NAME"
                    .into(),
            );
        }
        if let (Some(input), Some(output), Some(reasoning)) = (
            row.served.input_tokens,
            row.served.output_tokens,
            row.served.reasoning_tokens,
        ) && extra.total == Some(input.saturating_add(output).saturating_add(reasoning))
        {
            // The total shows that the output's count leaves reasoning out.
            row.served.output_tokens = Some(output.saturating_add(reasoning));
        }
        Ok(())
    }

    /// Fills in an outcome that the file only implies, and drops latencies that cannot be right.
    fn complete_outcome(&mut self, row: &mut Row) {
        if self.columns.family == Family::BurstGpt {
            // BurstGPT marks a failed request by zero output tokens.
            row.served.outcome = Some(if row.served.output_tokens == Some(0) {
                Outcome::HttpError
            } else {
                Outcome::Ok
            });
        }
        if self.columns.family != Family::Ours
            && row
                .served
                .ttft_us
                .zip(row.served.e2e_us)
                .is_some_and(|(first, all)| first > all)
        {
            self.odd_latencies += 1;
            (row.served.ttft_us, row.served.e2e_us) = (None, None);
        }
        let has_statuses = self
            .columns
            .meanings
            .iter()
            .any(|(_, meaning)| *meaning == Meaning::Status);
        if !self.columns.latency_units.is_empty()
            && !has_statuses
            && self.columns.family != Family::Ours
        {
            // A row without a status counts as a success, because otherwise its latency would be
            // ignored.
            self.has_no_statuses |= row.served.outcome.is_none();
            row.served.outcome.get_or_insert(Outcome::Ok);
        }
    }

    fn add<'c>(&mut self, number: u64, cell: impl Fn(usize) -> &'c str) -> Result<(), String> {
        let (mut row, extra) = self.read_cells(cell)?;
        if extra.is_other_call {
            self.other_calls += 1;
            return Ok(());
        }
        let is_ours = self.columns.family == Family::Ours;
        row.shape.stream &= row.shape.api.generates() || is_ours;
        self.complete_counts(&mut row, &extra)?;
        self.complete_outcome(&mut row);
        self.check_block_count(&row)?;
        row.check()?;
        let names = if is_ours {
            NameFilter::for_our_tables()
        } else {
            NameFilter::for_imports()
        };
        names.disguise(&mut row);
        self.unknown_statuses += u64::from(extra.has_unknown_status);
        if let Some(key) = extra.key
            && !self.has_ids()
        {
            if self.columns.key_names_a_request
                && let Some(earlier) = self.id_of_key.get(key)
                && is_same_request(&self.rows.get(earlier as usize), &row)
            {
                // A request takes its time from its first line and its counts from its last.
                self.rows
                    .replace(earlier as usize, &Row { id: earlier, ..row });
                self.repeated += 1;
                return Ok(());
            }
            self.id_of_key.insert(key, row.id);
        }
        self.clock
            .keep(number, extra.stamp.expect("a time column is required"));
        self.rows.push(&row);
        Ok(())
    }

    fn has_ids(&self) -> bool {
        self.has_our_column("id")
    }

    fn is_export(&self) -> bool {
        self.has_our_column(COLUMN_OF_EXPORTS)
    }

    fn has_our_column(&self, name: &str) -> bool {
        self.columns
            .meanings
            .iter()
            .any(|(_, meaning)| match meaning {
                Meaning::Ours(column) => COLUMNS[*column].name == name,
                _ => false,
            })
    }

    fn fill(
        &mut self,
        row: &mut Row,
        extra: &mut Extra,
        meaning: Meaning,
        text: &str,
    ) -> Result<(), String> {
        let count = || numbers::count(text, self.decimal_mark);
        let key = || {
            text.strip_suffix(".0")
                .unwrap_or(text)
                .parse()
                .unwrap_or_else(|_| seed::of_text(text))
        };
        // Our CSV puts a quote before a name that a spreadsheet would run.
        let name = text
            .strip_prefix('\'')
            .filter(|rest| rest.starts_with(['=', '+', '-', '@']))
            .unwrap_or(text);
        match meaning {
            Meaning::Time | Meaning::Requests => {}
            Meaning::CacheRead => {
                row.served.cached_tokens = Some(count()?);
                extra.through_cache = extra.through_cache.saturating_add(count()?);
            }
            Meaning::CacheWrite => {
                extra.through_cache = extra.through_cache.saturating_add(count()?)
            }
            Meaning::Written => extra.written = count()?,
            Meaning::Reasoning => row.served.reasoning_tokens = Some(count()?),
            Meaning::Total => extra.total = count().ok(),
            Meaning::Ttft => row.served.ttft_us = self.latency(meaning, text)?.filter(|us| *us > 0),
            Meaning::E2e => row.served.e2e_us = self.latency(meaning, text)?,
            Meaning::Call => match outcomes::api_of_call(text) {
                Some(api) => row.shape.api = api,
                None => extra.is_other_call = true,
            },
            Meaning::Input => row.served.input_tokens = Some(count()?),
            Meaning::Output => row.served.output_tokens = Some(count()?),
            Meaning::Cached => row.served.cached_tokens = Some(count()?),
            Meaning::Class => row.class = self.names.get(name),
            Meaning::Model => row.shape.model = Some(self.names.get(name)),
            Meaning::Stream => row.shape.stream = bool::parse(text)?,
            Meaning::Session if self.is_export() => row.shape.session = Some(u64::parse(text)?),
            Meaning::Session => {
                let session = text.strip_suffix(".0").unwrap_or(text);
                row.shape.session = Some(self.hints.session_hash(session));
            }
            Meaning::ParentKey if self.is_export() => row.shape.parent_id = Some(u64::parse(text)?),
            Meaning::Key => extra.key = (!is_placeholder(text)).then(key),
            Meaning::ParentKey => row.shape.parent_id = Some(key()),
            Meaning::Status => match outcomes::of_status(text) {
                Some((outcome, status)) => {
                    row.served.outcome = Some(outcome);
                    row.served.status = status;
                }
                None if self.hints.column("status").is_some() => {
                    return Err(format!(
                        "{} is no HTTP status, and no word such as success or failure",
                        form_of(text)
                    ));
                }
                None => extra.has_unknown_status = true,
            },
            Meaning::Images => set_images(&mut row.shape, count()?)?,
            Meaning::BlockIds => {
                let ids: Vec<i64> = crate::trace::field::Field::from_text(text)?;
                row.shape.prefix_hashes = chained(ids.into_iter().map(|id| id as u64), 0);
                let of_family = self.columns.family.block_tokens();
                row.shape.block_tokens = self.hints.block_tokens.or(Some(of_family));
            }
            Meaning::Ours(column) if COLUMNS[column].name == "id" && !self.is_export() => {
                row.id = key()
            }
            Meaning::Ours(column) => (COLUMNS[column].from_text)(text, row)?,
        }
        Ok(())
    }

    /// Reads a latency in microseconds. Logs write -1 or a dash where there is none.
    fn latency(&mut self, meaning: Meaning, text: &str) -> Result<Option<i64>, String> {
        let Some((_, unit)) = self
            .columns
            .latency_units
            .iter()
            .find(|(known, _)| *known == meaning)
        else {
            return Ok(None);
        };
        match numbers::amount(text, self.decimal_mark) {
            Ok(..0) => Ok(None),
            Ok(amount) => Ok(times::to_micros(amount, *unit)),
            Err(_) if is_placeholder(text) => Ok(None),
            Err(problem) if self.hints.column(columns::name_of(meaning)).is_some() => Err(problem),
            Err(_) => {
                self.odd_latencies += 1;
                Ok(None)
            }
        }
    }

    /// Checks that the block ids cover the prompt. A wrong block size would silently change how
    /// much of each prompt is shared.
    fn check_block_count(&self, row: &Row) -> Result<(), String> {
        let (Some(block), Some(input), ids @ 1..) = (
            row.shape.block_tokens.filter(|tokens| *tokens > 0),
            row.served.input_tokens,
            row.shape.prefix_hashes.len() as u32,
        ) else {
            return Ok(());
        };
        if self.has_ids()
            || self.hints.block_tokens.is_some()
            || (input / block..=input.div_ceil(block)).contains(&ids)
        {
            return Ok(());
        }
        Err(format!(
            "{ids} block ids do not cover {input} tokens in blocks of {block}; give the block \
             size with --block-tokens"
        ))
    }

    pub fn finish(self) -> Result<Import, ReadError> {
        let has_ids = self.has_ids();
        let is_export = self.is_export();
        let leads_nowhere =
            |(meaning, _): &&(Meaning, String)| !self.resolved_paths.contains(meaning);
        if let Some((meaning, _)) = self.columns.inner_paths.iter().find(leads_nowhere) {
            let theirs = self
                .hints
                .column(columns::name_of(*meaning))
                .unwrap_or_default();
            return Err(
                format!("--column names `{theirs}`, which no row has. Check the path").into(),
            );
        }
        let family_unit = match self.columns.family {
            Family::Bailian | Family::BurstGpt => Some(TimeUnit::Seconds),
            // Mooncake's published files count whole milliseconds. The copies that other benchmarks
            // use count seconds, with fractions.
            Family::Mooncake if !self.clock.has_fractions() => Some(TimeUnit::Milliseconds),
            _ => None,
        };
        let mut notes = Vec::new();
        let times =
            self.clock
                .settle(self.columns.named_unit, family_unit, self.place, &mut notes)?;
        if !has_ids && let Some(index) = stray_time(&times) {
            let problem = "its time is over twenty years from the others, as one that was never \
                           set is. Mend or remove it";
            return Err((self.place)(self.clock.line_of(index)).has(problem));
        }
        notes.extend(self.bad_rows.note());
        notes.extend(self.notes());
        for (index, ours) in &self.columns.unused_latencies {
            let name = self.header[*index].escape_debug();
            notes.push(format!(
                "column {name} is not used, as its unit is unknown. Give it, as in --column \
                 {ours}={name}:ms"
            ));
        }
        if self.has_no_statuses {
            notes.push(outcomes::NO_STATUSES.into());
        }
        let has_our_names = self.columns.family == Family::Ours;
        let id_of_key = self.id_of_key;
        let missing = self.bad_rows.missing();
        let count = self.rows.len();
        let complete = move |(index, (mut row, time)): (usize, (Row, i64))| {
            row.missing.add(missing.part_of_row(index, count));
            row.arrival = Time(time);
            if !has_ids {
                row.shape.parent_id = row.shape.parent_id.and_then(|key| id_of_key.get(key));
            }
            row
        };
        let rows = self
            .rows
            .finish()
            .drain()
            .zip(times.drain())
            .enumerate()
            .map(complete);
        let mut import = Import {
            has_ids,
            has_our_names,
            is_export,
            ..Import::of(self.columns.family.name(), rows)
        };
        import.table.notes = notes;
        import.table.manifest.failures_unknown = self.has_no_statuses;
        Ok(import)
    }

    fn notes(&self) -> Vec<String> {
        let counts = [
            (
                self.odd_latencies,
                "had a latency that is no number, or a first token after its end, which is left \
                 out",
            ),
            (
                self.repeated,
                "repeated the id of an earlier one, so each id has its first time and its last \
                 counts",
            ),
            (
                self.other_calls,
                "had no request for text, such as one for an image, and so no place in the trace",
            ),
            (
                self.unknown_statuses,
                "had a status that is no HTTP status and no known word, and so no outcome",
            ),
        ];
        let mut notes = Vec::new();
        for (rows, what) in counts {
            if rows > 0 {
                notes.push(format!("{} {what}", units::counted(rows, "row")));
            }
        }
        if let Some(index) = self.columns.unused_prefix
            && self.hints.shared_prefix.is_none()
        {
            notes.push(format!(
                "column {} is not used, so a replay shares no prefix. Assume one with \
                 --shared-prefix TOKENS",
                self.header[index].escape_debug()
            ));
        }
        notes
    }
}

/// The index of the first time that is over twenty years from the median.
fn stray_time(times_us: &SpillVec<i64>) -> Option<usize> {
    const TWENTY_YEARS_US: u64 = 20 * 366 * 86_400_000_000;
    let earliest = times_us.iter().min()?;
    let latest = times_us.iter().max()?;
    if earliest.abs_diff(latest) <= TWENTY_YEARS_US {
        return None;
    }
    let middle = spill::sorted(times_us.iter(), |time| *time).get(times_us.len() / 2);
    times_us
        .iter()
        .position(|time| time.abs_diff(middle) > TWENTY_YEARS_US)
}

/// Makes each id stand for the whole prefix up to it. Bailian's ids name a block's content alone.
pub fn chained(ids: impl Iterator<Item = u64>, scope: u64) -> Vec<u64> {
    let mut state = scope;
    let link = |id| {
        state = seed::mix(state, id);
        state
    };
    ids.map(link).collect()
}
