//! Parquet files that another program wrote under its own column names.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use serde_json::Value;

use super::DecimalMark;
use super::imported::{Found, Import};
use super::logs::Logs;
use super::records::Importer;
use crate::error::{Place, ReadError};
use crate::progress;
use crate::table::parquet::Reader;
use crate::trace::any_type;
use crate::wire::json::Json;

pub fn read(reader: &Reader, logs: &mut Logs) -> Result<Found, ReadError> {
    let roots = reader.column_names();
    if let Some(format) = logs.detect_in_header(&roots) {
        each_as_json(reader, |number, text| {
            if number == 1 {
                logs.begin(format);
            }
            logs.read(
                &Json::parse_any_size(text.as_bytes()).unwrap_or(Json::Null),
                Place::Row(number),
            )
        })?;
        return Ok(if reader.row_count() == 0 {
            Import::empty().into()
        } else {
            Found::Log
        });
    }
    logs.allow_a_table()?;
    let leaves = reader.leaves();
    let names: Vec<String> = leaves.iter().map(|path| path.join(".")).collect();
    let mut importer = Importer::new(&names, logs.hints, Some(DecimalMark::Point), Place::Row)?;
    let used: Vec<bool> = (0..names.len()).map(|index| importer.uses(index)).collect();
    let wanted = |root: &str| {
        leaves
            .iter()
            .zip(&used)
            .any(|(path, used)| *used && path[0] == root)
    };
    let mut number = 0;
    let bar = progress::bar("reading", reader.row_count());
    for batch in reader.batches(wanted)? {
        let batch = batch?;
        bar.set_position(number);
        let cells_of = |(path, used): (&Vec<String>, &bool)| {
            if !used {
                return None;
            }
            let root = batch.column_by_name(&path[0])?;
            let leaf = path[1..].iter().try_fold(root, |array, name| {
                array.as_struct_opt()?.column_by_name(name)
            });
            Some(texts(leaf?))
        };
        let columns: Vec<Option<Vec<String>>> = leaves.iter().zip(&used).map(cells_of).collect();
        for index in 0..batch.num_rows() {
            number += 1;
            importer.push(number, |column| {
                columns[column].as_ref().map_or("", |cells| &cells[index])
            })?;
        }
    }
    Ok(importer.finish()?.into())
}

/// Shows each row to `visit` as a JSON object, with its number.
pub fn each_as_json(
    reader: &Reader,
    mut visit: impl FnMut(u64, &str) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    let mut number = 0;
    for batch in reader.batches(|_| true)? {
        for row in
            values(&(std::sync::Arc::new(arrow_array::StructArray::from(batch?)) as ArrayRef))
        {
            number += 1;
            visit(number, &row.to_string())?;
        }
    }
    Ok(())
}

/// Each value of a column as text. A null is empty, and a nested value is JSON.
fn texts(array: &ArrayRef) -> Vec<String> {
    if array.data_type().is_nested() {
        return values(array).iter().map(Value::to_string).collect();
    }
    let texts = any_type::texts(array).unwrap_or_else(|| vec![None; array.len()]);
    texts.into_iter().map(Option::unwrap_or_default).collect()
}

fn values(array: &ArrayRef) -> Vec<Value> {
    let rows = 0..array.len();
    let all: Vec<Value> = if let Some(fields) = array.as_struct_opt() {
        let mut columns: Vec<_> = fields
            .columns()
            .iter()
            .map(|column| values(column).into_iter())
            .collect();
        let names = fields.column_names();
        rows.map(|_| {
            names
                .iter()
                .copied()
                .zip(columns.iter_mut().flat_map(Iterator::next))
                .collect()
        })
        .collect()
    } else if let Some(lists) = array.as_list_opt::<i32>() {
        rows.map(|row| values(&lists.value(row)).into()).collect()
    } else if let Some(maps) = array.as_map_opt() {
        let object = |entries: arrow_array::StructArray| {
            texts(entries.column(0))
                .into_iter()
                .zip(values(entries.column(1)))
                .collect()
        };
        rows.map(|row| object(maps.value(row))).collect()
    } else if array.data_type().is_nested() {
        vec![Value::Null; array.len()]
    } else if array.data_type().is_numeric() || *array.data_type() == DataType::Boolean {
        texts(array)
            .iter()
            .map(|text| text.parse().unwrap_or_default())
            .collect()
    } else {
        texts(array).into_iter().map(Value::String).collect()
    };
    all.into_iter()
        .enumerate()
        .map(|(row, value)| {
            if array.is_null(row) {
                Value::Null
            } else {
                value
            }
        })
        .collect()
}
