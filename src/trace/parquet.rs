//! The one Parquet writer and the one reader of our own table.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::ColumnPath;

use super::{COLUMNS, Detail, FORMAT_VERSION, GAP_SAMPLE_ROWS, MAX_REQUESTS, Manifest, Row};
use crate::seed;

const VERSION_KEY: &str = "tailgate.format_version";
const MANIFEST_KEY: &str = "tailgate.manifest";
pub const BATCH_ROWS: usize = 4096;
/// Columns are filled in one after the other, so these rows should stay in the processor's cache.
const READ_ROWS: usize = 512;
/// A row group is held in memory until it is written.
const ROW_GROUP_BYTES: usize = 16 << 20;

pub fn schema() -> SchemaRef {
    let field = |column: &super::row::Column| {
        Field::new(column.name, (column.to_arrow)(&[]).data_type().clone(), column.nullable)
    };
    Arc::new(Schema::new(COLUMNS.iter().map(field).collect::<Vec<_>>()))
}

pub struct Writer<W: Write + Send> {
    arrow: ArrowWriter<W>,
    schema: SchemaRef,
}

impl<W: Write + Send> Writer<W> {
    pub fn new(out: W, manifest: &Manifest) -> io::Result<Self> {
        let metadata = vec![
            KeyValue::new(VERSION_KEY.into(), FORMAT_VERSION.to_string()),
            KeyValue::new(MANIFEST_KEY.into(), serde_json::to_string(manifest)?),
        ];
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_key_value_metadata(Some(metadata))
            .set_column_encoding("arrival".into(), Encoding::DELTA_BINARY_PACKED);
        // Values that seldom repeat only make a dictionary cost time and space.
        let lists = ["gaps_us", "prefix_hashes"]
            .map(|name| ColumnPath::new([name, "list", "item"].map(String::from).into()));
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
        let options =
            ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let schema = schema();
        Ok(Self { arrow: ArrowWriter::try_new_with_options(out, schema.clone(), options)?, schema })
    }

    pub fn append(&mut self, rows: &[Row]) -> io::Result<()> {
        for rows in rows.chunks(BATCH_ROWS) {
            let arrays = COLUMNS.iter().map(|column| (column.to_arrow)(rows)).collect();
            self.arrow
                .write(&RecordBatch::try_new(self.schema.clone(), arrays).map_err(io::Error::other)?)?;
            if self.arrow.in_progress_size() > ROW_GROUP_BYTES {
                self.arrow.flush()?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        Ok(self.arrow.close().map(drop)?)
    }
}

pub fn write(out: impl Write + Send, rows: &[Row], manifest: &Manifest) -> io::Result<()> {
    let mut writer = Writer::new(out, manifest)?;
    writer.append(rows)?;
    writer.finish()
}

/// An opened Parquet file, ours or anyone's.
pub struct Reader(ParquetRecordBatchReaderBuilder<Content>, Content);

#[derive(Clone)]
pub enum Content {
    InMemory(Bytes),
    /// Only the pages of the wanted columns are read, a few at a time.
    OnDisk(Arc<File>),
}

impl Length for Content {
    fn len(&self) -> u64 {
        match self {
            Self::InMemory(bytes) => Length::len(bytes),
            Self::OnDisk(file) => file.len(),
        }
    }
}

impl ChunkReader for Content {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(match self {
            Self::InMemory(bytes) => Box::new(bytes.get_read(start)?),
            Self::OnDisk(file) => Box::new(file.get_read(start)?),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        match self {
            Self::InMemory(bytes) => bytes.get_bytes(start, length),
            // A damaged length must not be allocated.
            Self::OnDisk(file) if length as u64 > file.len() => {
                Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
            }
            Self::OnDisk(file) => file.get_bytes(start, length),
        }
    }
}

fn damaged<E>(_: E) -> String {
    "this Parquet file is damaged or cut short. Copy or export it again".into()
}

/// Runs a step of the Parquet library, which panics on some kinds of damage.
fn guarded<T, E>(step: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    crate::panics::contained(step).ok_or(()).map_err(damaged)?.map_err(damaged)
}

impl Reader {
    pub fn new(content: Content) -> Result<Self, String> {
        // Parquet's own types suffice, and leave fewer Arrow spellings of one thing to handle.
        let plain = || ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let typed = guarded(|| ParquetRecordBatchReaderBuilder::try_new(content.clone()))?;
        let has_durations =
            typed.schema().fields().iter().any(|field| matches!(field.data_type(), DataType::Duration(_)));
        // Only Arrow's metadata holds the unit of a duration.
        if has_durations {
            return Ok(Self(typed, content));
        }
        guarded(|| ParquetRecordBatchReaderBuilder::try_new_with_options(content.clone(), plain()))
            .map(|builder| Self(builder, content))
    }

    pub fn column_names(&self) -> Vec<String> {
        self.0.schema().fields().iter().map(|field| field.name().clone()).collect()
    }

    /// Whether the file has the three columns that make it our table, under our names.
    pub fn is_ours(&self) -> bool {
        let kind = |name| self.0.schema().field_with_name(name).ok().map(Field::data_type);
        matches!(kind("arrival"), Some(DataType::Timestamp(..)))
            && kind("input_tokens").is_some()
            && kind("output_tokens").is_some()
    }

    fn metadata(&self, key: &str) -> Option<&str> {
        let pairs = self.0.metadata().file_metadata().key_value_metadata()?;
        pairs.iter().find(|pair| pair.key == key)?.value.as_deref()
    }

    pub fn manifest(&self) -> Result<Manifest, String> {
        if let Some(version) = self
            .metadata(VERSION_KEY)
            .filter(|version| !version.parse().is_ok_and(|v: u32| v <= FORMAT_VERSION))
        {
            let version = crate::error::excerpt(version);
            return Err(format!(
                "it has format version {version}, and this tailgate reads up to {FORMAT_VERSION}. Upgrade tailgate"
            ));
        }
        Ok(self.metadata(MANIFEST_KEY).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default())
    }

    /// Calls `visit` with each batch of the columns that `wanted` picks by name.
    pub fn batches(
        self,
        wanted: impl Fn(&str) -> bool,
        mut visit: impl FnMut(&RecordBatch) -> Result<(), String>,
    ) -> Result<(), String> {
        let roots = self.0.schema().fields().iter().enumerate().filter(|(_, field)| wanted(field.name()));
        let mask = ProjectionMask::roots(self.0.parquet_schema(), roots.map(|(index, _)| index));
        let mut batches = guarded(|| self.0.with_projection(mask).with_batch_size(READ_ROWS).build())?;
        while let Some(batch) = guarded(|| batches.next().transpose())? {
            visit(&batch)?;
        }
        Ok(())
    }

    /// Reads our table. Rows without an `id` get one from `source` and their position.
    pub fn rows(self, source: u64, detail: Detail) -> Result<Vec<Row>, String> {
        let mut rows: Vec<Row> = Vec::new();
        // Only a hint, since the count may be damaged.
        let _ =
            rows.try_reserve_exact((self.0.metadata().file_metadata().num_rows() as usize).min(MAX_REQUESTS));
        let content = self.1.clone();
        let wanted = |name: &str| detail.includes(name) && COLUMNS.iter().any(|column| column.name == name);
        self.batches(wanted, |batch| {
            let first = rows.len();
            let blank = |index| Row { id: seed::id(source, index as u64), stream: true, ..Row::default() };
            rows.extend((first..first + batch.num_rows()).map(blank));
            for column in COLUMNS {
                let Some(array) = batch.column_by_name(column.name) else { continue };
                if let Some(gap) = array
                    .nulls()
                    .filter(|_| column.name == "arrival")
                    .and_then(|nulls| nulls.iter().position(|set| !set))
                {
                    return Err(format!(
                        "row {} has no arrival. Fill it in or remove the row",
                        first + gap + 1
                    ));
                }
                (column.from_arrow)(array, &mut rows[first..]).map_err(|problem| {
                    format!(
                        "column {}, from row {}: {problem}. Mend or drop the column",
                        column.name,
                        first + 1
                    )
                })?;
            }
            let mut numbered = rows[first..].iter().zip(first + 1..);
            numbered.try_for_each(|(row, number)| {
                (if detail.prefix_hashes { row.check() } else { row.check_values() })
                    .map_err(|problem| format!("row {number}: {problem}"))
            })
        })?;
        if !detail.gaps {
            Self::new(content)?.add_first_gaps(&mut rows)?;
        }
        Ok(rows)
    }

    fn add_first_gaps(self, rows: &mut [Row]) -> Result<(), String> {
        let gaps = COLUMNS.iter().find(|column| column.name == "gaps_us").expect("it is one of ours");
        let mut first = 0;
        Self(self.0.with_limit(GAP_SAMPLE_ROWS), self.1).batches(
            |name| name == gaps.name,
            |batch| {
                if let (Some(array), Some(rest)) = (batch.column_by_name(gaps.name), rows.get_mut(first..)) {
                    (gaps.from_arrow)(array, rest)
                        .map_err(|problem| format!("column gaps_us: {problem}. Mend or drop the column"))?;
                }
                first += batch.num_rows();
                Ok(())
            },
        )
    }
}

#[cfg(test)]
pub mod tests {
    use arrow_array::{ArrayRef, Float64Array, Int8Array, Int64Array, TimestampNanosecondArray};
    use rand::RngExt;

    use super::*;
    use crate::trace::{Api, CountSource, Outcome, Part, Time};

    pub fn full_row() -> Row {
        Row {
            id: u64::MAX - 1,
            copy: 2,
            arrival: Time(1_700_000_000_000_001),
            class: "rag".into(),
            api: Api::Messages,
            model: Some("org/model".into()),
            stream: true,
            input_tokens: Some(100),
            output_tokens: Some(3),
            input_source: Some(CountSource::Estimate),
            outcome: Some(Outcome::Cancelled),
            status: Some(200),
            lag_us: Some(-1),
            gaps_us: vec![1, 2],
            parts: vec![Part::System, Part::User],
            part_bytes: vec![10, 20],
            prefix_hashes: vec![u64::MAX, 7],
            ..Row::default()
        }
    }

    fn file_of(rows: &[Row]) -> Vec<u8> {
        let mut file = Vec::new();
        write(&mut file, rows, &Manifest::made_by("test")).unwrap();
        file
    }

    fn opened(file: Vec<u8>) -> Result<Reader, String> {
        Reader::new(Content::InMemory(file.into()))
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
        opened(writer.into_inner().unwrap())?.rows(0, Detail::ALL)
    }

    #[test]
    fn rows_and_manifest_come_back_unchanged() {
        let rows = [full_row(), Row { class: "x".into(), ..Row::default() }];
        let reader = opened(file_of(&rows)).unwrap();
        assert_eq!(reader.manifest().unwrap().made_by, "test");
        assert_eq!(reader.rows(0, Detail::ALL).unwrap(), rows);
    }

    #[test]
    fn other_widths_and_units_are_read_and_values_that_do_not_fit_are_refused() {
        let rows = foreign(Arc::new(Float64Array::from(vec![12.0, f64::NAN]))).unwrap();
        let seen: Vec<_> =
            rows.iter().map(|row| (row.arrival.0, row.input_tokens, row.output_tokens)).collect();
        assert_eq!(seen, [(1, Some(12), Some(1)), (2_000, None, Some(2))]);
        assert!(foreign(Arc::new(Int64Array::from(vec![1, -1]))).unwrap_err().contains("input_tokens"));
        assert!(foreign(Arc::new(Int64Array::from(vec![1, 1_000_000_000]))).unwrap_err().contains("row 2"));
    }

    #[test]
    fn a_damaged_file_is_an_error_and_never_a_panic() {
        let file = file_of(&[full_row(), full_row()]);
        let mut rng = seed::rng(1);
        let refused = (0..400).filter(|_| {
            let mut copy = file.clone();
            copy[rng.random_range(0..file.len())] ^= 1 << rng.random_range(0..8);
            opened(copy).and_then(|reader| reader.rows(0, Detail::ALL)).is_err()
        });
        assert!(refused.count() > 50);
    }
}
