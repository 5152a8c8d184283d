//! Decides what each column of a table means, and which public trace the table is.

use super::cache;
use super::names::{KNOWN, PREFIX_NAMES};
use crate::import::clock::Units;
use crate::import::hints::{Hints, TimeUnit};
use crate::import::outcomes::plain;
use crate::import::rows::Meaning;
use crate::import::rows::mapping::{Column, unit_in_name};
use crate::import::rows::{InputCount, Kind};
use crate::import::survey::{Seen, Survey};
use crate::keyword::Keyword;
use crate::trace::COLUMNS;

pub const REQUIRED: [Meaning; 3] = [Meaning::Time, Meaning::Input, Meaning::Output];
/// Only tailgate writes a column of this name. A table without it was made by hand, and its
/// sessions may be users' ids.
pub const COLUMN_OF_EXPORTS: &str = "copy";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// A table with our own column names.
    Ours,
    Mooncake,
    Bailian,
    Azure,
    BurstGpt,
    Other,
}

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ours | Self::Other => "table",
            Self::Mooncake => "mooncake",
            Self::Bailian => "bailian",
            Self::Azure => "azure",
            Self::BurstGpt => "burstgpt",
        }
    }

    pub fn block_tokens(self) -> u32 {
        if self == Self::Bailian { 16 } else { 512 }
    }

    fn of(names: &Names, time: &str) -> Self {
        let has = |name| names.find(name).is_some();
        if plain(time) == "arrival" && has("inputtokens") && has("outputtokens") {
            Self::Ours
        } else if has("chatid") && has("hashids") {
            Self::Bailian
        } else if has("hashids") && has("inputlength") {
            Self::Mooncake
        } else if has("contexttokens") {
            Self::Azure
        } else if has("requesttokens") && has("responsetokens") {
            Self::BurstGpt
        } else {
            Self::Other
        }
    }
}

/// The fields of a table, each with its name in lower case and without punctuation.
struct Names<'a>(Vec<(String, &'a Seen)>);

impl<'a> Names<'a> {
    fn of(survey: &'a Survey) -> Self {
        let columns = survey.fields.iter().filter(|seen| seen.is_column);
        Self(columns.map(|seen| (plain(&seen.path), seen)).collect())
    }

    fn find(&self, name: &str) -> Option<&'a Seen> {
        self.0
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, seen)| *seen)
    }

    /// As `find`, for a name that may go on with a unit, as `timestamp_ms` does.
    fn find_with_unit(&self, name: &str) -> Option<&'a Seen> {
        let fits = |(known, seen): &&(String, &Seen)| match known.strip_prefix(name) {
            Some("" | "utc" | "ms" | "us" | "ns" | "millis" | "seconds" | "sec") => true,
            Some("s" | "milliseconds" | "micros" | "nanos") => unit_in_name(&seen.path).is_some(),
            _ => false,
        };
        self.0.iter().find(fits).map(|(_, seen)| *seen)
    }

    /// The column that has a usual name for a meaning.
    fn usual(&self, meaning: Meaning, aliases: &[&str]) -> Option<Column> {
        use Meaning::{
            CacheRead, CacheWrite, Cached, E2e, Images, Input, Output, Reasoning, Time, Total,
            Ttft, Written,
        };
        let find = |name: &str| match meaning {
            Time | Ttft | E2e => self.find_with_unit(name),
            _ => self.find(name),
        };
        // A column called `input` may as well hold the prompt.
        let fits = |seen: &&Seen| match meaning {
            Reasoning | Total | Images | Written => seen.holds_counts(),
            Meaning::Priority => seen.values == 0 || 2 * seen.numbers > seen.values,
            Input | Output => seen.holds_counts() || seen.numbers == seen.values,
            // These are found with the other columns of the cache.
            Cached | CacheRead | CacheWrite => false,
            _ => true,
        };
        let seen = aliases
            .iter()
            .find_map(|alias| find(alias))
            .or_else(|| find(&plain(meaning.word())).filter(fits));
        Some(Column::found(meaning, &seen?.path))
    }

    /// Gives a column that the user has named the file's own spelling.
    fn respell(&self, column: &mut Column) {
        if self.0.iter().all(|(_, seen)| seen.path != column.path)
            && let Some(seen) = self
                .find(&plain(&column.path))
                .filter(|_| !column.path.is_empty())
        {
            column.path.clone_from(&seen.path);
        }
    }
}

/// The meanings that a trace needs, and that neither a usual name nor `--column` gives a column.
pub fn missing(survey: &Survey, hints: &Hints) -> Vec<Meaning> {
    let names = Names::of(survey);
    let is_missing = |(meaning, aliases): &&(Meaning, &[&str])| {
        REQUIRED.contains(meaning)
            && hints
                .column(meaning.word())
                .map_or_else(|| names.usual(*meaning, aliases).is_none(), str::is_empty)
    };
    KNOWN
        .iter()
        .filter(is_missing)
        .map(|(meaning, _)| *meaning)
        .collect()
}

/// Adds the reasoning and the total that stand in the same object as the output's count. They show
/// whether that count is whole.
fn add_counts_beside_output(survey: &Survey, mapped: &mut Vec<Column>) {
    let output = mapped
        .iter()
        .find(|column| column.meaning == Meaning::Output);
    let Some((parent, _)) = output.and_then(|column| column.path.rsplit_once('.')) else {
        return;
    };
    let parent = format!("{parent}.");
    let siblings = [
        (
            Meaning::Reasoning,
            ["reasoning", "reasoningtokens", "thoughtstokencount"],
        ),
        (Meaning::Total, ["total", "totaltokens", "totaltokencount"]),
    ];
    for (meaning, names) in siblings {
        let is_it = |seen: &&Seen| {
            let own_name = seen.path.strip_prefix(&parent).map(plain);
            own_name.is_some_and(|name| names.contains(&name.as_str())) && seen.holds_counts()
        };
        if mapped.iter().all(|column| column.meaning != meaning) {
            mapped.extend(
                survey
                    .fields
                    .iter()
                    .find(is_it)
                    .map(|seen| Column::found(meaning, &seen.path)),
            );
        }
    }
}

#[derive(Clone)]
pub struct Columns {
    pub family: Family,
    pub kind: Kind,
    pub mapped: Vec<Column>,
    /// Further columns of our own table: their positions in `COLUMNS`, and their names in the file.
    pub ours: Vec<(usize, String)>,
    pub input_count: InputCount,
    /// A column of dates that goes before a time column of clock times.
    pub date: Option<String>,
    /// Whether rows with the same id are one request. They are not with `chat_id`, which may name a
    /// whole conversation.
    pub id_names_a_request: bool,
    /// What the user should know about columns that are not used.
    pub notes: Vec<String>,
}

impl Columns {
    /// Call it only if no meaning is `missing`.
    pub fn resolve(survey: &Survey, hints: &Hints) -> Result<Self, String> {
        let names = Names::of(survey);
        let mut mapped = Column::all_of_user(hints)?;
        mapped.iter_mut().for_each(|column| names.respell(column));
        for (meaning, aliases) in KNOWN {
            let is_free = |column: &Column| {
                mapped.iter().all(|taken| {
                    taken.meaning != *meaning
                        && (taken.path != column.path || !REQUIRED.contains(&taken.meaning))
                })
            };
            let usual = names.usual(*meaning, aliases).filter(is_free);
            mapped.extend(usual);
        }
        let time = mapped.iter().find(|column| column.meaning == Meaning::Time);
        let time = time.map(|column| column.path.clone()).unwrap_or_default();
        let input_count = cache::add_columns(survey, &mut mapped);
        add_counts_beside_output(survey, &mut mapped);
        mapped.retain(|column| !column.path.is_empty());
        let mut columns = Self {
            family: Family::of(&names, &time),
            kind: Kind::Table,
            ours: Vec::new(),
            input_count,
            date: names
                .find("date")
                .map(|seen| seen.path.clone())
                .filter(|date| *date != time),
            id_names_a_request: mapped.iter().any(|column| {
                column.meaning == Meaning::Id
                    && (column.is_from_user || plain(&column.path) != "chatid")
            }),
            notes: Vec::new(),
            mapped,
        };
        match (columns.family, names.find("type")) {
            (Family::Ours, _) => columns.add_our_columns(&names),
            (Family::Bailian, Some(kind))
                if hints.column("class").is_none() && !columns.has(Meaning::Class) =>
            {
                columns
                    .mapped
                    .push(Column::found(Meaning::Class, &kind.path));
            }
            _ => {}
        }
        columns.note_unused(&names, hints);
        Ok(columns)
    }

    pub fn get(&self, meaning: Meaning) -> Option<&Column> {
        self.mapped.iter().find(|column| column.meaning == meaning)
    }

    pub fn has(&self, meaning: Meaning) -> bool {
        self.get(meaning).is_some()
    }

    /// Reads each column that has the name of one of ours as that, where it says more.
    fn add_our_columns(&mut self, names: &Names) {
        let is_export = names.find(COLUMN_OF_EXPORTS).is_some();
        let [has_ids, has_outcome] = ["id", "outcome"].map(|name| names.find(name).is_some());
        self.kind = Kind::OurTable {
            has_ids,
            is_measured: is_export || has_ids && has_outcome,
            is_export,
        };
        self.mapped.retain(|column| {
            let is_replaced = match plain(&column.path).as_str() {
                "id" | "ttftus" | "e2eus" | "reasoning" => true,
                "status" => has_outcome,
                "session" => is_export,
                _ => false,
            };
            column.is_from_user || !is_replaced
        });
        for (position, ours) in COLUMNS.iter().enumerate() {
            if let Some(seen) = names.find(&plain(ours.name))
                && self.mapped.iter().all(|column| {
                    column.path != seen.path
                        || column.is_from_user && !REQUIRED.contains(&column.meaning)
                })
                && !["class", "model", "session", "replica", "stream"]
                    .iter()
                    .any(|name| {
                        ours.name == *name
                            && self
                                .mapped
                                .iter()
                                .any(|column| column.meaning.word() == *name)
                    })
            {
                self.ours.push((position, seen.path.clone()));
            }
        }
    }

    fn note_unused(&mut self, names: &Names, hints: &Hints) {
        let lacks_unit = |column: &mut Column| {
            matches!(column.meaning, Meaning::Ttft | Meaning::E2e) && column.unit.is_none()
        };
        for Column { meaning, path, .. } in self.mapped.extract_if(.., lacks_unit) {
            let name = path.escape_debug();
            self.notes.push(format!(
                "column {name} is not used, as its unit is unknown. Give it, as in --column \
                 {meaning}={name}:ms"
            ));
        }
        if let Some(seen) = names.find(Meaning::Priority.word())
            && !self.has(Meaning::Priority)
            && hints.column(Meaning::Priority.word()).is_none()
        {
            self.notes.push(format!(
                "column {} is not used, so all requests wait in one queue. A server takes \
                 priorities as numbers, so put those in place of its words",
                seen.path.escape_debug()
            ));
        }
        if let Some(seen) = PREFIX_NAMES.into_iter().find_map(|name| names.find(name))
            && hints.shared_prefix.is_none()
        {
            self.notes.push(format!(
                "column {} is not used, so a replay shares no prefix. Assume one with \
                 --shared-prefix TOKENS",
                seen.path.escape_debug()
            ));
        }
    }

    pub fn units(&self) -> Units {
        let (of_whole_numbers, of_fractions) = match self.family {
            Family::Bailian | Family::BurstGpt => {
                (Some(TimeUnit::Seconds), Some(TimeUnit::Seconds))
            }
            // Mooncake's published files count whole milliseconds. The copies that other benchmarks
            // use count seconds, with fractions.
            Family::Mooncake => (Some(TimeUnit::Milliseconds), None),
            _ => (None, None),
        };
        Units {
            named: self.get(Meaning::Time).and_then(|column| column.unit),
            of_whole_numbers,
            of_fractions,
        }
    }

    /// The names and the paths of all the columns that are read.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let mapped = self.mapped.iter().map(|column| &column.path);
        mapped
            .chain(self.ours.iter().map(|(_, name)| name))
            .chain(&self.date)
            .map(String::as_str)
    }
}
