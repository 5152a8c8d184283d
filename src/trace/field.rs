//! How each type of value in a row is written to and read from Arrow, text and JSON.
//!
//! Reading is generous about types, since other programs rewrite our files (any integer width,
//! floats for nullable integers, any time unit), and strict about values: nothing is truncated or
//! wrapped.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Int64Type, UInt16Type, UInt32Type, UInt64Type};
use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, BooleanArray, Float64Array, ListArray, PrimitiveArray,
    StringArray, TimestampMicrosecondArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::DataType;
use serde::Serialize;
use serde_json::Value;

use super::any_type;
use super::keywords::{
    Api, CountSource, Encoding, GrammarKind, Outcome, Part, ProbeFinding, Reason, RequestOption,
    ToolChoice,
};
use super::loss::{Loss, Losses};
use super::name::Name;
use super::parameter::Parameter;
use super::request_fields::FieldId;
use super::time::Time;
use crate::error::form_of;
use crate::keyword::Keyword;
use crate::units;

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

const ROUNDED: &str = "its 64-bit numbers were turned into floats, which rounds them. In pandas, \
                       read the original again with dtype_backend=\"pyarrow\"";
const NULL_IN_LIST: &str = "a list holds a null";

/// A single value. Columns hold it plain, optional or in lists.
pub trait Scalar: Clone + Serialize + 'static {
    fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef;
    fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String>;
    fn parse(text: &str) -> Result<Self, String>;

    /// The items of lists, one list after the other.
    fn joined(lists: &[&Vec<Self>]) -> ArrayRef {
        Self::array(lists.iter().flat_map(|list| list.iter().map(Some)))
    }

    /// The items of a column of lists.
    fn items(array: &ArrayRef) -> Result<Vec<Self>, String> {
        Self::values(array)?
            .into_iter()
            .collect::<Option<_>>()
            .ok_or(NULL_IN_LIST.into())
    }

    fn json(&self) -> Value {
        serde_json::to_value(self).unwrap_or_default()
    }
}

/// The type of a column.
pub trait Field: Sized + 'static {
    const NULLABLE: bool;
    fn to_arrow<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef;
    /// Fills `slots` from `array`. A null leaves its slot as it is.
    fn from_arrow<'a>(
        array: &ArrayRef,
        slots: impl Iterator<Item = &'a mut Self>,
    ) -> Result<(), String>;
    fn from_text(text: &str) -> Result<Self, String>;
    fn to_json(&self) -> Value;
}

impl<T: Scalar> Field for T {
    const NULLABLE: bool = false;

    fn to_arrow<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
        T::array(values.map(Some))
    }

    fn from_arrow<'a>(
        array: &ArrayRef,
        slots: impl Iterator<Item = &'a mut Self>,
    ) -> Result<(), String> {
        for (slot, value) in slots.zip(T::values(array)?) {
            if let Some(value) = value {
                *slot = value;
            }
        }
        Ok(())
    }

    fn from_text(text: &str) -> Result<Self, String> {
        T::parse(text)
    }

    fn to_json(&self) -> Value {
        self.json()
    }
}

impl<T: Scalar> Field for Option<T> {
    const NULLABLE: bool = true;

    fn to_arrow<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
        T::array(values.map(Option::as_ref))
    }

    fn from_arrow<'a>(
        array: &ArrayRef,
        slots: impl Iterator<Item = &'a mut Self>,
    ) -> Result<(), String> {
        if array.null_count() < array.len() {
            slots
                .zip(T::values(array)?)
                .for_each(|(slot, value)| *slot = value);
        }
        Ok(())
    }

    fn from_text(text: &str) -> Result<Self, String> {
        T::parse(text).map(Some)
    }

    fn to_json(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::json)
    }
}

impl<T: Scalar> Field for Vec<T> {
    const NULLABLE: bool = false;

    fn to_arrow<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
        let lists: Vec<&Self> = values.collect();
        let items = T::joined(&lists);
        let item = arrow_schema::Field::new_list_field(items.data_type().clone(), false);
        Arc::new(ListArray::new(
            Arc::new(item),
            OffsetBuffer::from_lengths(lists.iter().map(|list| list.len())),
            items,
            None,
        ))
    }

    fn from_arrow<'a>(
        array: &ArrayRef,
        slots: impl Iterator<Item = &'a mut Self>,
    ) -> Result<(), String> {
        if array.logical_null_count() == array.len() {
            return Ok(());
        }
        let lists = array.as_list_opt::<i32>().ok_or("expected lists")?;
        let offsets = lists.value_offsets();
        let first = offsets[0] as usize;
        let items = T::items(
            &lists
                .values()
                .slice(first, offsets[offsets.len() - 1] as usize - first),
        )?;
        for (slot, bounds) in slots.zip(offsets.windows(2)) {
            *slot = items[bounds[0] as usize - first..bounds[1] as usize - first].to_vec();
        }
        Ok(())
    }

    fn from_text(text: &str) -> Result<Self, String> {
        let inner = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        let inner =
            inner.ok_or_else(|| format!("{} is not a list such as [1, 2]", form_of(text)))?;
        let items = inner
            .split([',', ' ', '\n', '\r', '\t'])
            .filter(|item| !item.is_empty());
        items
            .map(|item| T::parse(item.trim_matches(['"', '\''])))
            .collect()
    }

    fn to_json(&self) -> Value {
        self.iter().map(T::json).collect()
    }
}

/// The error for a value of the wrong type. The value is not quoted, since it could be text from a
/// prompt.
fn misfit(array: &dyn Array, wanted: &DataType) -> String {
    format!(
        "it has type {} and holds a value that is no {wanted}",
        array.data_type()
    )
}

fn integers<A: ArrowPrimitiveType<Native: TryFrom<i128>>>(
    array: &ArrayRef,
) -> Result<PrimitiveArray<A>, String> {
    if any_type::has_rounded_floats(array) {
        return Err(ROUNDED.into());
    }
    let narrowed = |number: Option<i128>| number.map(A::Native::try_from).transpose().ok();
    let converted = || {
        any_type::whole_numbers(array)?
            .into_iter()
            .map(narrowed)
            .collect()
    };
    array
        .as_primitive_opt()
        .cloned()
        .or_else(converted)
        .ok_or_else(|| misfit(array, &A::DATA_TYPE))
}

fn texts<T: Clone>(
    array: &ArrayRef,
    mut read: impl FnMut(&str) -> Result<T, String>,
) -> Result<Vec<Option<T>>, String> {
    let converted = || any_type::texts(array).map(StringArray::from);
    let strings = array
        .as_string_opt()
        .cloned()
        .or_else(converted)
        .ok_or_else(|| misfit(array, &DataType::Utf8))?;
    let mut values = Vec::with_capacity(strings.len());
    // Parsed texts are cached, because a column has few different ones and parsing costs more than
    // a search.
    let mut known: Vec<(&str, T)> = Vec::new();
    for text in strings
        .iter()
        .map(|text| text.filter(|text| !text.is_empty()))
    {
        let value = |text| match known.iter().find(|(known, _)| *known == text) {
            Some((_, value)) => Ok(value.clone()),
            None => read(text).inspect(|value| {
                if known.len() < 8 {
                    known.push((text, value.clone()));
                }
            }),
        };
        values.push(text.map(value).transpose()?);
    }
    Ok(values)
}

macro_rules! integer_scalars {
    ($($native:ty => $arrow:ty),*) => {$(
        impl Scalar for $native {
            fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
                Arc::new(values.map(|value| value.copied()).collect::<PrimitiveArray<$arrow>>())
            }

            fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String> {
                Ok(integers::<$arrow>(array)?.iter().collect())
            }

            fn joined(lists: &[&Vec<Self>]) -> ArrayRef {
                let slices: Vec<&[Self]> = lists.iter().map(|list| &list[..]).collect();
                Arc::new(PrimitiveArray::<$arrow>::from(slices.concat()))
            }

            fn items(array: &ArrayRef) -> Result<Vec<Self>, String> {
                let items = integers::<$arrow>(array)?;
                if items.null_count() > 0 {
                    return Err(NULL_IN_LIST.into());
                }
                Ok(items.values().to_vec())
            }

            fn parse(text: &str) -> Result<Self, String> {
                let is_float = text.contains(['.', 'e', 'E']);
                let is_huge = |number: f64| number.abs() > 2f64.powi(53);
                if is_float && text.parse().is_ok_and(is_huge) {
                    return Err(ROUNDED.into());
                }
                text.strip_suffix(".0").unwrap_or(text).parse().map_err(|_| {
                    let form = form_of(text);
                    format!("{form} is not a whole number from {} to {}", Self::MIN, Self::MAX)
                })
            }
        }
    )*};
}
integer_scalars!(u16 => UInt16Type, u32 => UInt32Type, u64 => UInt64Type, i64 => Int64Type);

macro_rules! keyword_scalars {
    ($($word:ty),*) => {$(
        impl Scalar for $word {
            fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
                let words = values.map(|value| value.map(|value| value.word()));
                Arc::new(words.collect::<StringArray>())
            }

            fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String> {
                texts(array, <Self as Keyword>::parse)
            }

            fn parse(text: &str) -> Result<Self, String> {
                <Self as Keyword>::parse(text)
            }
        }
    )*};
}
keyword_scalars!(
    Api,
    Loss,
    Outcome,
    CountSource,
    Reason,
    Part,
    ToolChoice,
    RequestOption,
    Encoding,
    GrammarKind,
    ProbeFinding
);

macro_rules! spelled_scalars {
    ($($type:ty),*) => {$(
        impl Scalar for $type {
            fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
                let texts = values.map(|value| value.map(Self::to_string));
                Arc::new(texts.collect::<StringArray>())
            }

            fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String> {
                texts(array, str::parse)
            }

            fn parse(text: &str) -> Result<Self, String> {
                text.parse()
            }
        }
    )*};
}
spelled_scalars!(FieldId, Parameter);

impl Scalar for f64 {
    fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        Arc::new(values.map(|value| value.copied()).collect::<Float64Array>())
    }

    /// pandas has NaN in place of a null.
    fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String> {
        let numbers = texts(array, Self::parse)?;
        Ok(numbers
            .into_iter()
            .map(|number| number.filter(|number| !number.is_nan()))
            .collect())
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.replace(',', ".")
            .parse()
            .map_err(|_| format!("{} is no number", form_of(text)))
    }
}

impl Scalar for bool {
    fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        Arc::new(values.map(|value| value.copied()).collect::<BooleanArray>())
    }

    fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String> {
        match array.as_boolean_opt() {
            Some(flags) => Ok(flags.iter().collect()),
            None => texts(array, |text| {
                Self::parse(text.strip_suffix(".0").unwrap_or(text))
                    .map_err(|_| misfit(array, &DataType::Boolean))
            }),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "t" | "yes" | "y" | "1" => Ok(true),
            "false" | "f" | "no" | "n" | "0" => Ok(false),
            _ => Err(format!("{} is neither true nor false", form_of(text))),
        }
    }
}

/// Hands out one shared copy of each distinct name.
#[derive(Default)]
pub struct Names(foldhash::HashSet<Name>);

impl Names {
    pub fn get(&mut self, text: &str) -> Name {
        self.0.get(text).cloned().unwrap_or_else(|| {
            let name = Name::from(text);
            self.0.insert(name.clone());
            name
        })
    }
}

impl Scalar for Name {
    fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        Arc::new(values.collect::<StringArray>())
    }

    fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String> {
        let mut names = Names::default();
        texts(array, |text| Ok(names.get(text)))
    }

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl Scalar for Time {
    fn array<'a>(values: impl Iterator<Item = Option<&'a Self>>) -> ArrayRef {
        let times: TimestampMicrosecondArray = values.map(|time| time.map(|time| time.0)).collect();
        Arc::new(times.with_timezone("UTC"))
    }

    fn values(array: &ArrayRef) -> Result<Vec<Option<Self>>, String> {
        let times = match array.data_type() {
            DataType::Timestamp(..) => any_type::micros(array),
            _ => None,
        };
        let times = times.ok_or("expected timestamps")?;
        Ok(times.into_iter().map(|us| us.map(Self)).collect())
    }

    fn parse(text: &str) -> Result<Self, String> {
        let time = text.parse::<jiff::Timestamp>();
        time.map(|time| Self(time.as_microsecond())).map_err(|_| {
            format!(
                "{} is not a time such as 2026-01-31T09:00:00Z",
                form_of(text)
            )
        })
    }

    fn json(&self) -> Value {
        units::timestamp(self.0).into()
    }
}

impl Field for Losses {
    const NULLABLE: bool = false;

    fn to_arrow<'a>(values: impl Iterator<Item = &'a Self>) -> ArrayRef {
        let lists: Vec<Vec<Loss>> = values.map(|losses| (*losses).into()).collect();
        Field::to_arrow(lists.iter())
    }

    fn from_arrow<'a>(
        array: &ArrayRef,
        slots: impl Iterator<Item = &'a mut Self>,
    ) -> Result<(), String> {
        let mut lists: Vec<Vec<Loss>> = vec![Vec::new(); array.len()];
        Field::from_arrow(array, lists.iter_mut())?;
        slots
            .zip(lists)
            .for_each(|(slot, list)| *slot = list.into());
        Ok(())
    }

    fn from_text(text: &str) -> Result<Self, String> {
        Vec::<Loss>::from_text(text).map(Self::from)
    }

    fn to_json(&self) -> Value {
        Vec::<Loss>::from(*self).to_json()
    }
}
