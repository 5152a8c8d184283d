//! Hands a file's records to its format's reader, a batch at a time. Where each record stands
//! alone, the batches are read on all cores.

use super::field::{Field, Reading};
use super::formats::{FORMATS, Format, ReadRecord, Reader};
use super::records::{BATCH_BYTES, Batch, Flaw, Records};
use super::rows::{Builder, Built, Collector, Context, Kind, Severity};
use crate::error::{Place, ReadError};
use crate::scrub::KnownParts;
use crate::trace::Row;

/// Each worker remembers up to 8 MiB of hashes, and one thread cannot feed more than these.
const MOST_WORKERS: usize = 8;
/// No more batches are begun together once they have this size, so a long line is read alone.
const ROUND_BYTES: usize = 4 << 20;

pub fn workers() -> Vec<KnownParts> {
    let count = (3 * rayon::current_num_threads()).min(MOST_WORKERS);
    std::iter::repeat_with(KnownParts::default)
        .take(count)
        .collect()
}

/// How one file is read.
pub struct Job<'a> {
    pub context: Context<'a>,
    /// `None` for a table.
    pub format: Option<&'static Format>,
}

type Read<'a> = &'a mut dyn FnMut(Field, &mut Builder) -> Result<(), String>;

impl Job<'_> {
    pub fn read_in_order(
        &self,
        records: Records,
        reader: &mut dyn Reader,
        known_parts: &mut KnownParts,
        collector: &mut Collector,
    ) -> Result<(), ReadError> {
        for (number, batch) in records.enumerate() {
            collector.add(
                self.build(&batch?, number, known_parts, &mut |record, rows| {
                    reader.read(record, rows)
                }),
            )?;
        }
        let mut rows = Builder::new(&self.context, known_parts, 0);
        reader.end(&mut rows);
        collector.add(rows.built)
    }

    /// While the pool builds one round of batches, this thread collects the round before and reads
    /// the round after.
    pub fn read_on_all_cores(
        &self,
        mut records: Records,
        mut read: ReadRecord,
        workers: &mut [KnownParts],
        collector: &mut Collector,
    ) -> Result<(), ReadError> {
        let size = workers.len();
        let mut round = next_round(&mut records, size);
        let mut built = Vec::new();
        let mut batches_begun = 0;
        while !round.is_empty() {
            let before = std::mem::replace(
                &mut built,
                Vec::from_iter(round.iter().map(|_| Built::default())),
            );
            round = rayon::in_place_scope(|scope| {
                for ((batch, built), known_parts) in
                    round.into_iter().zip(&mut built).zip(&mut *workers)
                {
                    scope.spawn(move |_| {
                        *built = self.build(&batch, batches_begun, known_parts, &mut read)
                    });
                    batches_begun += 1;
                }
                before
                    .into_iter()
                    .try_for_each(|built| collector.add(built))?;
                Ok::<_, ReadError>(next_round(&mut records, size))
            })?;
        }
        built
            .into_iter()
            .try_for_each(|built| collector.add(built))?;
        records.take_error().map_or(Ok(()), Err)
    }

    /// Makes the rows of a file's batch `number`.
    pub fn build(
        &self,
        batch: &Batch,
        number: usize,
        known_parts: &mut KnownParts,
        read: Read,
    ) -> Built {
        // The survey takes the file's start, and then ever fewer of its records.
        let to_survey = match number {
            0 => 200,
            _ => usize::from(number < 256 || number.is_multiple_of(16)),
        };
        let mut rows = Builder::new(&self.context, known_parts, to_survey);
        batch.each(&mut |place, record| {
            rows.place = place;
            match record {
                Ok(record) => {
                    let reading =
                        Reading::new(record, self.context.hints, self.context.decimal_mark);
                    self.read_record(reading.field(), &mut rows, read);
                }
                Err(flaw) => self.take_flaw(flaw, &mut rows),
            }
        });
        let is_at_the_end = |problem: &mut (Place, _, _)| Some(problem.0) == batch.doubtful_end();
        if rows.built.problems.pop_if(is_at_the_end).is_some() {
            self.take_flaw(Flaw::Unfinished, &mut rows);
        }
        rows.built
    }

    fn read_record(&self, whole: Field, rows: &mut Builder, read: Read) {
        let mut read_one = |record: Field, rows: &mut Builder| {
            let result = read(record, rows);
            let is_refused = std::mem::take(&mut rows.built.tally.is_refused);
            if let Err(problem) = whole.reading.take_problem().and(result) {
                let severity = if is_refused {
                    Severity::Fatal
                } else {
                    Severity::BadRow
                };
                rows.built.problems.push((rows.place, problem, severity));
            }
        };
        let Some(format) = self.format else {
            return read_one(whole, rows);
        };
        if format.each_record(whole, &mut |record| read_one(record, rows)) {
            return;
        }
        let is_other_log = |other: &Format| other.kind != Kind::Session && other.is_in(whole);
        if self.context.hints.format.is_some() && format.kind != Kind::Session {
            read_one(whole, rows);
        } else if format.kind == Kind::Session {
            // An agent keeps many kinds of line for itself.
        } else if FORMATS.iter().any(is_other_log) {
            rows.leave_out("records of another program's log, which needs a file of its own");
            rows.built.tally.unsaved.unreadable_requests += 1;
        } else {
            rows.leave_out("records of another kind");
        }
    }

    fn take_flaw(&self, flaw: Flaw, rows: &mut Builder) {
        let severity = match flaw {
            Flaw::NotJson => return rows.leave_out("lines that are not JSON"),
            // The slowest requests of a benchmark are written last.
            _ if self.context.kind == Kind::Benchmark => Severity::BadRow,
            Flaw::Unfinished => return rows.leave_out("a last line that was still being written"),
            Flaw::Torn => Severity::Torn,
            // A program writes valid JSON, unless other output broke into its line.
            Flaw::Invalid if self.context.kind.is_log() => Severity::Torn,
            Flaw::Invalid | Flaw::Bad(_) => Severity::BadRow,
        };
        rows.built
            .problems
            .push((rows.place, flaw.problem(), severity));
    }
}

/// Gives `sink` the rows that `produce` makes on another thread.
pub fn on_two_threads<T: Send>(
    produce: impl FnOnce(&mut dyn FnMut(Row)) -> T + Send,
    sink: &mut dyn FnMut(&mut Row),
) -> T {
    let (sender, receiver) = std::sync::mpsc::sync_channel::<Vec<Row>>(8);
    std::thread::scope(|scope| {
        let producer = scope.spawn(move || {
            let (mut rows, mut bytes) = (Vec::new(), 0);
            let result = produce(&mut |row| {
                bytes += size_of::<Row>()
                    + size_of_val(&*row.shape.prefix_hashes)
                    + size_of_val(&*row.served.gaps_us);
                rows.push(row);
                if bytes >= BATCH_BYTES {
                    // Sending fails only if the other thread is unwinding, which ends the command.
                    let next = Vec::with_capacity(rows.len());
                    let _ = sender.send(std::mem::replace(&mut rows, next));
                    bytes = 0;
                }
            });
            let _ = sender.send(rows);
            result
        });
        for mut rows in receiver {
            rows.iter_mut().for_each(&mut *sink);
        }
        producer
            .join()
            .unwrap_or_else(|failure| std::panic::resume_unwind(failure))
    })
}

/// The next batches. An error ends them, and stays with `records`.
fn next_round(records: &mut Records, size: usize) -> Vec<Batch> {
    let mut round = Vec::new();
    let mut bytes = 0;
    while round.len() < size
        && bytes < ROUND_BYTES
        && records.peek(0).is_some()
        && let Some(Ok(batch)) = records.next()
    {
        bytes += batch.bytes();
        round.push(batch);
    }
    round
}
