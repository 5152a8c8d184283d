//! Writes a table in each format that `convert` offers.

use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};

use super::parquet;
use crate::error::{Error, Result};
use crate::keyword::keywords;
use crate::spill::SpillMap;
use crate::store::Compression;
use crate::trace::names::spreadsheet_safe;
use crate::trace::{COLUMNS, Row, Table, prefix};
use crate::{progress, seed};

keywords! {
    Format, "format" {
        Parquet = "parquet",
        Csv = "csv",
        Tsv = "tsv",
        Jsonl = "jsonl",
        /// Times in milliseconds, as published, and as AIPerf reads them.
        Mooncake = "mooncake",
        /// Times in seconds, as GuideLLM and vLLM's client read them.
        MooncakeSeconds = "mooncake_seconds",
    }
}

impl Format {
    /// The format that a file's name promises, under any compression.
    pub fn of_path(path: &Path) -> Result<Self> {
        const NOT_WRITTEN: [&str; 16] = [
            "arrow", "avro", "bz2", "db", "duckdb", "feather", "lz4", "orc", "sqlite", "tar",
            "tgz", "txt", "xls", "xlsx", "xz", "zip",
        ];
        let inner = if Compression::of_path(path).is_some() {
            path.with_extension("")
        } else {
            path.into()
        };
        match inner
            .extension()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase()
            .as_str()
        {
            "csv" => Ok(Self::Csv),
            "tsv" | "tab" => Ok(Self::Tsv),
            "jsonl" | "ndjson" | "json" => Ok(Self::Jsonl),
            other if NOT_WRITTEN.contains(&other) => Err(Error::in_file(
                path,
                format!(
                    "tailgate writes no .{other}. End the name in .parquet, .csv, .tsv or .jsonl, \
                     with .gz or .zst if you like"
                ),
            )),
            _ => Ok(Self::Parquet),
        }
    }

    /// Whether the format can hold this row. The tools that read Mooncake files cannot replay a
    /// request of no length.
    pub fn holds(self, row: &Row) -> bool {
        !matches!(self, Self::Mooncake | Self::MooncakeSeconds)
            || row.asked_input().unwrap_or(0) > 0 && row.asked_output().unwrap_or(0) > 0
    }
}

/// The size of a block in a Mooncake file.
pub const MOONCAKE_BLOCK_TOKENS: u32 = 512;

pub fn write(table: &Table, format: Format, out: &mut (dyn Write + Send)) -> io::Result<()> {
    let rows = progress::bar("writing", table.rows.len() as u64).wrap_iter(table.rows.iter());
    match format {
        Format::Parquet => parquet::write(out, rows, &table.manifest),
        Format::Csv => write_csv(rows, b',', out),
        Format::Tsv => write_csv(rows, b'\t', out),
        Format::Jsonl => write_jsonl(rows, out),
        Format::Mooncake | Format::MooncakeSeconds => write_mooncake(rows, format, out),
    }
}

fn write_csv(
    rows: impl Iterator<Item = Row>,
    separator: u8,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut csv = csv::WriterBuilder::new()
        .delimiter(separator)
        .from_writer(out);
    csv.write_record(COLUMNS.iter().map(|column| column.name))?;
    for row in rows {
        csv.write_record(COLUMNS.iter().map(|column| match (column.to_json)(&row) {
            Value::Null => String::new(),
            Value::Array(items) if items.is_empty() => String::new(),
            Value::String(text) => spreadsheet_safe(&text).into_owned(),
            other => other.to_string(),
        }))?;
    }
    csv.flush()
}

fn write_jsonl(rows: impl Iterator<Item = Row>, out: &mut dyn Write) -> io::Result<()> {
    for row in rows {
        for (index, column) in COLUMNS.iter().enumerate() {
            write!(
                out,
                "{}\"{}\":{}",
                if index == 0 { '{' } else { ',' },
                column.name,
                (column.to_json)(&row)
            )?;
        }
        out.write_all(b"}\n")?;
    }
    Ok(())
}

/// Writes what every reader of Mooncake files accepts: sorted times from zero, small dense ids, and
/// exactly one id for each started block.
fn write_mooncake(
    rows: impl Iterator<Item = Row>,
    format: Format,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut start = None;
    let mut dense_ids = SpillMap::default();
    let mut next_id = 0;
    for row in rows {
        let input = row.asked_input().unwrap_or(0);
        let output = row.asked_output().unwrap_or(0);
        let dense_id = |(hash, end): (u64, u32)| {
            let key = seed::mix(end.into(), hash);
            dense_ids.recall(key).unwrap_or_else(|| {
                dense_ids.insert(key, next_id);
                next_id += 1;
                next_id - 1
            })
        };
        let ids: Vec<u64> = block_keys(&row, input).map(dense_id).collect();
        let offset_us = row.arrival.0 - *start.get_or_insert(row.arrival.0);
        let time = if format == Format::Mooncake {
            json!((offset_us + 500) / 1000)
        } else {
            json!(offset_us as f64 / 1e6)
        };
        write!(out, r#"{{"timestamp":{time},"input_length":{input},"#)?;
        writeln!(
            out,
            r#""output_length":{output},"hash_ids":{}}}"#,
            json!(ids)
        )?;
    }
    Ok(())
}

/// Identifies each Mooncake block by the hash of our block in which it ends, and by where it ends.
fn block_keys(row: &Row, input: u32) -> impl Iterator<Item = (u64, u32)> {
    let blocks = prefix::blocks(row);
    let total: u64 = blocks.iter().map(|block| u64::from(block.size)).sum();
    // Token counts differ a little between requests with the same text, so a recording's positions
    // are taken at a fixed four bytes a token: equal prefixes then get equal keys.
    let size_per_token = if row.shape.block_tokens.is_some() {
        1
    } else {
        4
    };
    let mut next = 0;
    let mut covered = 0u64;
    let unique_hash = seed::mix(row.id, row.copy.into());
    (1..=input.div_ceil(MOONCAKE_BLOCK_TOKENS)).map(move |number| {
        let end = (number * MOONCAKE_BLOCK_TOKENS).min(input);
        let position = if end == input && row.shape.block_tokens.is_none() {
            total
        } else {
            u64::from(end) * size_per_token
        };
        while next < blocks.len() && covered < position {
            covered += u64::from(blocks[next].size);
            next += 1;
        }
        let hashed = next > 0 && (covered >= position || row.shape.block_tokens.is_none());
        let hash = if hashed {
            blocks[next - 1].hash
        } else {
            unique_hash
        };
        (hash, end)
    })
}
