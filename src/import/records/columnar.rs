//! Turns the rows of a Parquet file that another program wrote into JSON lines.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, StructArray};
use arrow_schema::DataType;
use serde_json::Value;

use crate::error::ReadError;
use crate::table::parquet::Reader;
use crate::trace::any_type;

/// The text of some rows at a time, with only the columns that `wanted` picks by name.
pub fn json_lines<F: Fn(&str) -> bool>(
    reader: &Reader,
    wanted: F,
) -> Result<impl Iterator<Item = Result<String, ReadError>> + use<F>, ReadError> {
    Ok(reader.batches(wanted)?.map(|batch| {
        let rows: ArrayRef = Arc::new(StructArray::from(batch?));
        Ok(values(&rows).iter().map(|row| format!("{row}\n")).collect())
    }))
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
