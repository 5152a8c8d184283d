//! The one Parquet writer and the one reader of our own table.

use std::io::{self, Write};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use super::checksum::{self, Checksummed};
use super::content::Content;
use super::detail::Detail;
use crate::error::{Place, ReadError, excerpt};
use crate::trace::{COLUMNS, Column, FORMAT_VERSION, GAP_SAMPLE_ROWS, Manifest, Row, any_type};
use crate::{progress, seed};

const VERSION_KEY: &str = "tailgate.format_version";
const MANIFEST_KEY: &str = "tailgate.manifest";
/// Columns are filled in one after the other, so a batch of rows should stay in the processor's
/// cache.
const BATCH_ROWS: usize = 512;
/// Rows with long lists make shorter batches, of about this many items.
const BATCH_ITEMS: usize = 1 << 18;
/// A reader and a writer each hold a page of every column.
const PAGE_BYTES: usize = 256 << 10;
/// Pages are compressed one by one. An agent's history shrinks to almost nothing where the turn
/// before is in the same page, and all the other agents' turns lie between the two.
const RECORDED_HASH_PAGE_BYTES: usize = 8 << 20;
/// A row group is held in memory until it is written.
const ROW_GROUP_BYTES: usize = 16 << 20;

pub fn schema() -> SchemaRef {
    let field = |column: &Column| {
        Field::new(
            column.name,
            (column.to_arrow)(&[]).data_type().clone(),
            column.nullable,
        )
    };
    Arc::new(Schema::new(COLUMNS.iter().map(field).collect::<Vec<_>>()))
}

pub struct Writer<W: Write + Send> {
    arrow: ArrowWriter<Checksummed<W>>,
    schema: SchemaRef,
    batch: Vec<Row>,
    batch_items: usize,
}

impl<W: Write + Send> Writer<W> {
    pub fn new(out: W, manifest: &Manifest) -> io::Result<Self> {
        Self::with_hash_pages_of(PAGE_BYTES, out, manifest)
    }

    /// Takes more memory, for a smaller file.
    pub fn for_recording(out: W, manifest: &Manifest) -> io::Result<Self> {
        Self::with_hash_pages_of(RECORDED_HASH_PAGE_BYTES, out, manifest)
    }

    fn with_hash_pages_of(bytes: usize, out: W, manifest: &Manifest) -> io::Result<Self> {
        let items_of =
            |list: &str| ColumnPath::new([list, "list", "item"].map(String::from).into());
        let metadata = vec![
            KeyValue::new(VERSION_KEY.into(), FORMAT_VERSION.to_string()),
            KeyValue::new(MANIFEST_KEY.into(), serde_json::to_string(manifest)?),
        ];
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_created_by(checksum::created_by())
            .set_data_page_size_limit(PAGE_BYTES)
            .set_column_data_page_size_limit(items_of("prefix_hashes"), bytes)
            // The default level looks back only 512 KiB, and this one 2 MiB.
            .set_column_compression(
                items_of("prefix_hashes"),
                Compression::ZSTD(ZstdLevel::try_new(if bytes > PAGE_BYTES { 3 } else { 1 })?),
            )
            .set_dictionary_page_size_limit(PAGE_BYTES)
            .set_offset_index_disabled(true)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_key_value_metadata(Some(metadata))
            .set_column_encoding("arrival".into(), Encoding::DELTA_BINARY_PACKED);
        // Values that seldom repeat only make a dictionary cost time and space.
        let lists = ["gaps_us", "prefix_hashes", "reply_keys", "parent_keys"].map(items_of);
        let scalars = [
            "id",
            "arrival",
            "ttft_us",
            "first_text_us",
            "e2e_us",
            "max_gap_us",
            "reply_hash",
            "last_output_us",
        ]
        .map(ColumnPath::from);
        for path in lists.into_iter().chain(scalars) {
            properties = properties.set_column_dictionary_enabled(path, false);
        }
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true);
        let schema = schema();
        let arrow =
            ArrowWriter::try_new_with_options(Checksummed::new(out), schema.clone(), options)?;
        Ok(Self {
            arrow,
            schema,
            batch: Vec::new(),
            batch_items: 0,
        })
    }

    pub fn push(&mut self, row: Row) -> io::Result<()> {
        self.batch_items +=
            row.shape.prefix_hashes.len() + row.shape.parts.len() + row.served.gaps_us.len();
        self.batch.push(row);
        if self.batch.len() >= BATCH_ROWS || self.batch_items >= BATCH_ITEMS {
            self.write_batch()
        } else {
            Ok(())
        }
    }

    fn write_batch(&mut self) -> io::Result<()> {
        let arrays = COLUMNS
            .iter()
            .map(|column| (column.to_arrow)(&self.batch))
            .collect();
        self.batch.clear();
        self.batch_items = 0;
        self.arrow
            .write(&RecordBatch::try_new(self.schema.clone(), arrays).map_err(io::Error::other)?)?;
        if self.arrow.in_progress_size() > ROW_GROUP_BYTES {
            self.arrow.flush()?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write_batch()?;
        self.arrow.into_inner()?.finish()
    }
}

pub fn write(
    out: impl Write + Send,
    mut rows: impl Iterator<Item = Row>,
    manifest: &Manifest,
) -> io::Result<()> {
    let mut writer = Writer::new(out, manifest)?;
    rows.try_for_each(|row| writer.push(row))?;
    writer.finish()
}

/// An opened Parquet file, ours or anyone's.
pub struct Reader {
    content: Content,
    footer: ArrowReaderMetadata,
}

/// Runs a step of the Parquet library, which panics on some kinds of damage.
fn guarded<T, E>(step: impl FnOnce() -> Result<T, E>) -> Result<T, ReadError> {
    crate::panics::contained(step)
        .and_then(Result::ok)
        .ok_or(ReadError::Damaged)
}

impl Reader {
    pub fn new(content: Content) -> Result<Self, ReadError> {
        checksum::verify(&content)?;
        Self::unverified(content)
    }

    /// For a first look, which `new` will follow.
    pub fn unverified(content: Content) -> Result<Self, ReadError> {
        let written = guarded(|| ArrowReaderMetadata::load(&content, ArrowReaderOptions::new()))?;
        let with =
            |options| guarded(|| ArrowReaderMetadata::try_new(written.metadata().clone(), options));
        // Parquet's own types leave fewer Arrow spellings of one thing to handle, but only Arrow's
        // metadata holds the unit of a duration.
        let mut footer = with(ArrowReaderOptions::new().with_skip_arrow_metadata(true))?;
        let is_duration = |field: &FieldRef| matches!(field.data_type(), DataType::Duration(_));
        if written.schema().fields().iter().any(is_duration) {
            let pairs = written
                .schema()
                .fields()
                .iter()
                .zip(footer.schema().fields());
            let fields: Fields = pairs
                .map(|(written, plain)| if is_duration(written) { written } else { plain })
                .cloned()
                .collect();
            footer = with(ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields))))?;
        }
        Ok(Self { content, footer })
    }

    pub fn column_names(&self) -> Vec<String> {
        self.footer
            .schema()
            .fields()
            .iter()
            .map(|field| field.name().clone())
            .collect()
    }

    /// The path of each column, with the fields of a struct in place of it.
    pub fn leaves(&self) -> Vec<Vec<String>> {
        fn below(field: &Field) -> Vec<Vec<String>> {
            let mut paths = match field.data_type() {
                DataType::Struct(fields) => fields.iter().flat_map(|field| below(field)).collect(),
                _ => vec![Vec::new()],
            };
            paths
                .iter_mut()
                .for_each(|path| path.insert(0, field.name().clone()));
            paths
        }
        self.footer
            .schema()
            .fields()
            .iter()
            .flat_map(|field| below(field))
            .collect()
    }

    /// Whether the file has the three columns that make it our table, under our names.
    pub fn is_ours(&self) -> bool {
        let kind = |name| {
            self.footer
                .schema()
                .field_with_name(name)
                .ok()
                .map(Field::data_type)
        };
        matches!(kind("arrival"), Some(DataType::Timestamp(..)))
            && kind("input_tokens").is_some()
            && kind("output_tokens").is_some()
    }

    fn metadata(&self, key: &str) -> Option<&str> {
        let pairs = self
            .footer
            .metadata()
            .file_metadata()
            .key_value_metadata()?;
        pairs.iter().find(|pair| pair.key == key)?.value.as_deref()
    }

    pub fn manifest(&self) -> Result<Manifest, ReadError> {
        let is_known = |version: &str| {
            version
                .parse()
                .is_ok_and(|version: u32| version <= FORMAT_VERSION)
        };
        if let Some(version) = self
            .metadata(VERSION_KEY)
            .filter(|version| !is_known(version))
        {
            return Err(ReadError::NewerFormat {
                found: excerpt(version),
                known: FORMAT_VERSION,
            });
        }
        Ok(self
            .metadata(MANIFEST_KEY)
            .and_then(|json| serde_json::from_str(json).ok())
            .unwrap_or_default())
    }

    /// The batches of the columns that `wanted` picks by name.
    pub fn batches<F: Fn(&str) -> bool>(
        &self,
        wanted: F,
    ) -> Result<impl Iterator<Item = Result<RecordBatch, ReadError>> + use<F>, ReadError> {
        let roots = self
            .footer
            .schema()
            .fields()
            .iter()
            .enumerate()
            .filter(|(_, field)| wanted(field.name()));
        let mask =
            ProjectionMask::roots(self.footer.parquet_schema(), roots.map(|(index, _)| index));
        let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(
            self.content.clone(),
            self.footer.clone(),
        );
        let mut batches = guarded(|| {
            builder
                .with_projection(mask)
                .with_batch_size(BATCH_ROWS)
                .build()
        })?;
        Ok(std::iter::from_fn(move || {
            guarded(|| batches.next().transpose()).transpose()
        }))
    }

    /// As the footer has it.
    pub fn row_count(&self) -> u64 {
        self.footer
            .metadata()
            .file_metadata()
            .num_rows()
            .unsigned_abs()
    }

    /// Whether our table's rows are in order of arrival.
    pub fn is_in_order(&self) -> Result<bool, ReadError> {
        let mut latest = i64::MIN;
        for batch in self.batches(|name| name == "arrival")? {
            let batch = batch?;
            let times = any_type::micros(batch.column(0)).unwrap_or_default();
            for time in times.into_iter().flatten() {
                if time < latest {
                    return Ok(false);
                }
                latest = time;
            }
        }
        Ok(true)
    }

    /// Reads our table. Rows without an `id` get one from `source` and their position.
    pub fn scan(
        &self,
        source: u64,
        detail: Detail,
        visit: &mut dyn FnMut(&mut Row),
    ) -> Result<(), ReadError> {
        let wanted =
            |name: &str| detail.includes(name) && COLUMNS.iter().any(|column| column.name == name);
        let mut gaps = self.batches(|name| name == "gaps_us")?;
        let bar = progress::bar("reading", self.row_count());
        let mut blank = Row::default();
        blank.shape.stream = true;
        let mut rows = Vec::new();
        let mut first = 0;
        for batch in self.batches(wanted)? {
            let batch = batch?;
            let end = first + batch.num_rows() as u64;
            rows.clear();
            rows.extend((first..end).map(|index| Row {
                id: seed::id(source, index),
                ..blank.clone()
            }));
            fill(&mut rows, &batch, first)?;
            if !detail.gaps
                && first < GAP_SAMPLE_ROWS as u64
                && let Some(gaps) = gaps.next()
            {
                fill(&mut rows, &gaps?, first)?;
            }
            for (row, number) in rows.iter_mut().zip(first + 1..) {
                let checked = if detail.prefix_hashes {
                    row.check()
                } else {
                    row.check_values()
                };
                checked.map_err(|problem| Place::Row(number).has(problem))?;
                visit(row);
            }
            first = end;
            bar.set_position(end);
        }
        // Damage to a page's header can end a column early.
        if first == self.row_count() {
            Ok(())
        } else {
            Err(ReadError::Damaged)
        }
    }
}

/// `first` is the number of rows before these.
fn fill(rows: &mut [Row], batch: &RecordBatch, first: u64) -> Result<(), ReadError> {
    for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let Some(column) = COLUMNS.iter().find(|column| column.name == field.name()) else {
            continue;
        };
        if column.name == "arrival"
            && let Some(nulls) = array.nulls()
            && let Some(gap) = nulls.iter().position(|is_set| !is_set)
        {
            return Err(format!(
                "row {} has no arrival. Fill it in or remove the row",
                first + gap as u64 + 1
            )
            .into());
        }
        (column.from_arrow)(array, rows).map_err(|problem| {
            format!(
                "column {}, from row {}: {problem}. Mend or drop the column",
                column.name,
                first + 1
            )
        })?;
    }
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use arrow_array::{ArrayRef, Float64Array, Int8Array, Int64Array, TimestampNanosecondArray};

    use super::*;

    /// Every column has a value, and no two numbers are alike.
    pub fn full_row() -> Row {
        let texts = [
            ("id", "18446744073709551614"),
            ("arrival", "2023-11-14T22:13:20.000001Z"),
            ("api", "messages"),
            ("input_source", "estimate"),
            ("output_source", "usage"),
            ("outcome", "cancelled"),
            ("reason", "interrupted"),
            ("lag_us", "-1"),
            ("tool_choice", "required"),
            ("parts", "[system, user]"),
            ("options", "[logprobs]"),
            (
                "parameters",
                "[top_p=0.9, logprobs=true, reasoning.effort=high]",
            ),
            ("accept_encoding", "[gzip, br]"),
            ("grammar", "regex"),
            ("grammar_field", "guided_regex"),
            ("steps_source", "usage"),
            ("probe_findings", "[remembers, no_drafts]"),
            ("losses", "[refused, dimensions]"),
            ("sample_share", "0.25"),
        ];
        let mut row = Row::default();
        for (column, number) in COLUMNS.iter().zip(100..) {
            let own = texts
                .iter()
                .filter(|(name, _)| *name == column.name)
                .map(|(_, text)| text.to_string());
            let mut candidates =
                own.chain([number.to_string(), "true".into(), format!("[{number}, 7]")]);
            assert!(
                candidates.any(|text| (column.from_text)(&text, &mut row).is_ok()),
                "{}",
                column.name
            );
        }
        row
    }

    fn file_of(rows: &[Row]) -> Vec<u8> {
        let mut file = Vec::new();
        write(&mut file, rows.iter().cloned(), &Manifest::made_by("test")).unwrap();
        file
    }

    fn opened(file: &[u8]) -> Result<Reader, ReadError> {
        Reader::new(Content::copied_from(file)?)
    }

    fn rows_in(file: &[u8]) -> Result<Vec<Row>, ReadError> {
        let mut rows = Vec::new();
        opened(file)?.scan(0, Detail::ALL, &mut |row| rows.push(row.clone()))?;
        Ok(rows)
    }

    fn foreign(input: ArrayRef) -> Result<Vec<Row>, String> {
        let arrival: ArrayRef = Arc::new(TimestampNanosecondArray::from(vec![1_500, 2_000_000]));
        let output: ArrayRef = Arc::new(Int8Array::from(vec![1, 2]));
        let batch = RecordBatch::try_from_iter([
            ("arrival", arrival),
            ("input_tokens", input),
            ("output_tokens", output),
        ])
        .unwrap();
        let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        rows_in(&writer.into_inner().unwrap()).map_err(|problem| problem.to_string())
    }

    #[test]
    fn rows_and_manifest_come_back_unchanged() {
        let rows = [
            full_row(),
            Row {
                class: "x".into(),
                ..Row::default()
            },
        ];
        let file = file_of(&rows);
        assert_eq!(opened(&file).unwrap().manifest().unwrap().made_by, "test");
        assert_eq!(rows_in(&file).unwrap(), rows);
        assert_eq!(
            crate::trace::Rows::from_iter([full_row()]).get(0),
            full_row()
        );
    }

    #[test]
    fn other_widths_and_units_are_read_and_values_that_do_not_fit_are_refused() {
        let rows = foreign(Arc::new(Float64Array::from(vec![12.0, f64::NAN]))).unwrap();
        let seen: Vec<_> = rows
            .iter()
            .map(|row| {
                (
                    row.arrival.0,
                    row.served.input_tokens,
                    row.served.output_tokens,
                )
            })
            .collect();
        assert_eq!(seen, [(1, Some(12), Some(1)), (2_000, None, Some(2))]);
        assert!(
            foreign(Arc::new(Int64Array::from(vec![1, -1])))
                .unwrap_err()
                .contains("input_tokens")
        );
        assert!(
            foreign(Arc::new(Int64Array::from(vec![1, 1_000_000_000])))
                .unwrap_err()
                .contains("row 2")
        );
    }

    #[test]
    fn no_damaged_bit_gives_other_rows() {
        let rows = [full_row(), full_row()];
        let file = file_of(&rows);
        let label = memchr::memmem::rfind(&file, b" (file crc32 ").unwrap();
        for place in 0..file.len() {
            let mut copy = file.clone();
            copy[place] ^= 1 << (place % 7);
            let is_harmless = (label..label + 13).contains(&place);
            assert_eq!(
                rows_in(&copy),
                if is_harmless {
                    Ok(rows.to_vec())
                } else {
                    Err(ReadError::Damaged)
                }
            );
        }
    }
}
