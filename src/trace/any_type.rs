//! Reads an Arrow column whose type is not the one that we write.
//!
//! Arrow's own casts cover every pair of its types, which would add a tenth to the binary and to
//! its build. Parquet has few types, and we want only numbers and text.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    ArrowTemporalType, ArrowTimestampType, Date32Type, Decimal128Type, Decimal256Type, DecimalType,
    DurationMicrosecondType, DurationMillisecondType, DurationNanosecondType, DurationSecondType,
    Float16Type, Float32Type, Float64Type, Time32MillisecondType, Time64MicrosecondType,
    Time64NanosecondType, TimestampMicrosecondType, TimestampMillisecondType,
    TimestampNanosecondType, TimestampSecondType,
};
use arrow_array::{Array, ArrowPrimitiveType, downcast_integer_array};
use arrow_schema::{DataType, TimeUnit};

/// The times or durations of a column in microseconds; `None` if it holds something else.
pub fn micros(array: &dyn Array) -> Option<Vec<Option<i64>>> {
    use DataType::*;
    use TimeUnit::*;
    fn scaled<T: ArrowPrimitiveType<Native = i64>>(
        array: &dyn Array,
        nanos: i64,
    ) -> Vec<Option<i64>> {
        let scale = |ticks: i64| {
            if nanos == 1 {
                ticks.div_euclid(1_000)
            } else {
                ticks.saturating_mul(nanos / 1_000)
            }
        };
        array
            .as_primitive::<T>()
            .iter()
            .map(|ticks| ticks.map(scale))
            .collect()
    }
    Some(match array.data_type() {
        Timestamp(Second, _) => scaled::<TimestampSecondType>(array, 1_000_000_000),
        Timestamp(Millisecond, _) => scaled::<TimestampMillisecondType>(array, 1_000_000),
        Timestamp(Microsecond, _) => scaled::<TimestampMicrosecondType>(array, 1_000),
        Timestamp(Nanosecond, _) => scaled::<TimestampNanosecondType>(array, 1),
        Duration(Second) => scaled::<DurationSecondType>(array, 1_000_000_000),
        Duration(Millisecond) => scaled::<DurationMillisecondType>(array, 1_000_000),
        Duration(Microsecond) => scaled::<DurationMicrosecondType>(array, 1_000),
        Duration(Nanosecond) => scaled::<DurationNanosecondType>(array, 1),
        _ => return None,
    })
}

/// Whether the column is of floats, and has one so large that its last digits were lost.
pub fn has_rounded_floats(array: &dyn Array) -> bool {
    match array.data_type() {
        DataType::Float64 => array
            .as_primitive::<Float64Type>()
            .iter()
            .flatten()
            .any(|number| number.abs() > 2f64.powi(53)),
        DataType::Float32 => array
            .as_primitive::<Float32Type>()
            .iter()
            .flatten()
            .any(|number| number.abs() > 2f32.powi(24)),
        _ => false,
    }
}

/// A column as whole numbers. A duration counts in microseconds, and a fraction is rounded. `None`
/// if a value is no number.
pub fn whole_numbers(array: &dyn Array) -> Option<Vec<Option<i128>>> {
    // pandas stores an integer column that has gaps as floats, with NaN in the gaps.
    let rounded = |number: f64| (!number.is_nan()).then(|| number.round() as i128);
    let parsed = |text: String| {
        text.trim()
            .parse()
            .map(Some)
            .or_else(|_| text.trim().parse().map(rounded))
            .ok()
    };
    Some(downcast_integer_array!(
        array => array.iter().map(|number| number.map(i128::from)).collect(),
        DataType::Float64 => {
            let floats = array.as_primitive::<Float64Type>();
            floats.iter().map(|number| rounded(number?)).collect()
        }
        DataType::Boolean => array.as_boolean().iter().map(|flag| flag.map(i128::from)).collect(),
        DataType::Duration(_) => micros(array)?.into_iter().map(|us| us.map(i128::from)).collect(),
        _ => {
            let texts = texts(array)?.into_iter();
            texts.map(|text| text.map_or(Some(None), parsed)).collect::<Option<_>>()?
        }
    ))
}

/// Each value as a CSV file would spell it; `None` for a type that has no such spelling, such as a
/// list.
pub fn texts(array: &dyn Array) -> Option<Vec<Option<String>>> {
    use DataType::*;
    use TimeUnit::*;
    let each = |text: &dyn Fn(usize) -> Option<String>| {
        (0..array.len())
            .map(|row| if array.is_valid(row) { text(row) } else { None })
            .collect::<Vec<_>>()
    };
    let spelled = |value: &dyn std::fmt::Debug| Some(format!("{value:?}"));
    let lossy = |bytes: &[u8]| Some(String::from_utf8_lossy(bytes).into_owned());
    Some(downcast_integer_array!(
        array => each(&|row| spelled(&array.value(row))),
        Null => vec![None; array.len()],
        Boolean => each(&|row| spelled(&array.as_boolean().value(row))),
        Utf8 => each(&|row| Some(array.as_string::<i32>().value(row).into())),
        // ClickHouse, and so Langfuse, may write its strings without saying that they are text.
        Binary => each(&|row| lossy(array.as_binary::<i32>().value(row))),
        // Bytes of a fixed size, such as a UUID, are written in hexadecimal.
        FixedSizeBinary(_) => each(&|row| {
            let bytes = array.as_fixed_size_binary().value(row);
            Some(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
        }),
        Float16 => each(&|row| spelled(&array.as_primitive::<Float16Type>().value(row))),
        Float32 => each(&|row| spelled(&array.as_primitive::<Float32Type>().value(row))),
        Float64 => each(&|row| spelled(&array.as_primitive::<Float64Type>().value(row))),
        Decimal128(..) => each(&|row| decimal::<Decimal128Type>(array, row)),
        Decimal256(..) => each(&|row| decimal::<Decimal256Type>(array, row)),
        Date32 => each(&|row| spelled(&array.as_primitive::<Date32Type>().value_as_date(row)?)),
        Time32(Millisecond) => each(&|row| clock_time::<Time32MillisecondType>(array, row)),
        Time64(Microsecond) => each(&|row| clock_time::<Time64MicrosecondType>(array, row)),
        Time64(Nanosecond) => each(&|row| clock_time::<Time64NanosecondType>(array, row)),
        Timestamp(Second, _) => each(&|row| timestamp::<TimestampSecondType>(array, row)),
        Timestamp(Millisecond, _) => each(&|row| timestamp::<TimestampMillisecondType>(array, row)),
        Timestamp(Microsecond, _) => each(&|row| timestamp::<TimestampMicrosecondType>(array, row)),
        Timestamp(Nanosecond, _) => each(&|row| timestamp::<TimestampNanosecondType>(array, row)),
        Duration(_) => {
            let micros = micros(array)?;
            each(&|row| Some(jiff::SignedDuration::from_micros(micros[row]?).to_string()))
        }
        _ => return None,
    ))
}

fn decimal<T: DecimalType>(array: &dyn Array, row: usize) -> Option<String> {
    Some(array.as_primitive::<T>().value_as_string(row))
}

fn clock_time<T: ArrowTemporalType>(array: &dyn Array, row: usize) -> Option<String>
where
    i64: From<T::Native>,
{
    let time = array.as_primitive::<T>().value_as_time(row)?;
    Some(format!("{time:?}"))
}

/// A timestamp as text. One with a zone ends in `Z`, because Arrow stores it in UTC whatever the
/// zone's name.
fn timestamp<T: ArrowTimestampType>(array: &dyn Array, row: usize) -> Option<String> {
    let times = array.as_primitive::<T>();
    Some(format!(
        "{:?}{}",
        times.value_as_datetime(row)?,
        times.timezone().map_or("", |_| "Z")
    ))
}

#[cfg(test)]
mod tests {
    use arrow_array::{
        Decimal128Array, DurationMillisecondArray, Float32Array, NullArray, StringArray,
        TimestampMillisecondArray, UInt64Array,
    };

    use super::*;

    #[test]
    fn numbers_are_read_from_each_type_that_other_programs_store_them_in() {
        let decimals = Decimal128Array::from(vec![Some(1_200), None])
            .with_precision_and_scale(38, 2)
            .unwrap();
        assert_eq!(whole_numbers(&decimals), Some(vec![Some(12), None]));
        assert_eq!(
            whole_numbers(&Float32Array::from(vec![11.6, f32::NAN])),
            Some(vec![Some(12), None])
        );
        assert_eq!(
            whole_numbers(&DurationMillisecondArray::from(vec![12])),
            Some(vec![Some(12_000)])
        );
        assert_eq!(
            whole_numbers(&UInt64Array::from(vec![u64::MAX])),
            Some(vec![Some(u64::MAX.into())])
        );
        assert_eq!(
            whole_numbers(&StringArray::from(vec!["18446744073709551615"])),
            Some(vec![Some(u64::MAX.into())])
        );
        assert_eq!(whole_numbers(&NullArray::new(1)), Some(vec![None]));
        assert_eq!(whole_numbers(&StringArray::from(vec!["twelve"])), None);
    }

    #[test]
    fn a_time_names_utc_only_if_its_column_has_a_zone() {
        let times = TimestampMillisecondArray::from(vec![1_700_000_000_500]);
        assert_eq!(
            texts(&times),
            Some(vec![Some("2023-11-14T22:13:20.500".into())])
        );
        assert_eq!(
            texts(&times.with_timezone("Asia/Tokyo")),
            Some(vec![Some("2023-11-14T22:13:20.500Z".into())])
        );
    }
}
