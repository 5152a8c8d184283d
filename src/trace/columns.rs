//! The row as a flat table. The list below is the only definition of the columns and their order.
//! Parquet, CSV, JSON lines and the journal all follow it, and `docs/privacy.md` is tested against
//! it.

use std::borrow::Cow;
use std::fmt;

use arrow_array::ArrayRef;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::field::{Field, is_default};
use super::packing::Packed;
use super::row::Row;

/// A column's name, and how its values move between rows and each kind of file.
pub struct Column {
    pub name: &'static str,
    pub nullable: bool,
    pub to_arrow: fn(&[Row]) -> ArrayRef,
    pub from_arrow: fn(&ArrayRef, &mut [Row]) -> Result<(), String>,
    pub from_text: fn(&str, &mut Row) -> Result<(), String>,
    pub to_json: fn(&Row) -> serde_json::Value,
}

const fn is_nullable<T: Field>(_: fn(&Row) -> &T) -> bool {
    T::NULLABLE
}

macro_rules! columns {
    ($($name:ident $(in $group:ident)?,)*) => {
        pub const COLUMNS: &[Column] = &[$(Column {
            name: stringify!($name),
            nullable: is_nullable(|row| &row$(.$group)?.$name),
            to_arrow: |rows| Field::to_arrow(rows.iter().map(|row| &row$(.$group)?.$name)),
            from_arrow: |array, rows| {
                Field::from_arrow(array, rows.iter_mut().map(|row| &mut row$(.$group)?.$name))
            },
            from_text: |text, row| Field::from_text(text).map(|value| row$(.$group)?.$name = value),
            to_json: |row| row$(.$group)?.$name.to_json(),
        },)*];

        /// Writes a row as a line of a journal, without the columns that are empty.
        impl Serialize for Row {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let mut object = serializer.serialize_map(None)?;
                $(if !is_default(&self$(.$group)?.$name) {
                    object.serialize_entry(stringify!($name), &self$(.$group)?.$name)?;
                })*
                object.end()
            }
        }

        fn read_value<'a, A: MapAccess<'a>>(
            object: &mut A,
            name: &str,
            row: &mut Row,
        ) -> Result<(), A::Error> {
            match name {
                $(stringify!($name) => row$(.$group)?.$name = object.next_value()?,)*
                _ => return Err(A::Error::custom("unknown column")),
            }
            Ok(())
        }

        impl Row {
            /// Appends the values that are set, each after the number of its column.
            pub fn pack(&self, out: &mut Vec<u8>) {
                $(if !self$(.$group)?.$name.is_blank() {
                    out.push(Number::$name as u8);
                    self$(.$group)?.$name.pack(out);
                })*
            }

            pub fn unpack(mut bytes: &[u8]) -> Self {
                let mut row = Self::default();
                while let Some(&number) = bytes.split_off_first() {
                    match number {
                        $(_ if number == Number::$name as u8 => {
                            row$(.$group)?.$name = Packed::unpack(&mut bytes);
                        })*
                        _ => unreachable!("this process packed the row"),
                    }
                }
                row
            }
        }

        #[expect(non_camel_case_types, reason = "the variants are the columns' names")]
        enum Number { $($name,)* }
    };
}

columns! {
    id,
    copy,
    arrival,
    class,
    api in shape,
    model in shape,
    stream in shape,
    input_tokens in served,
    output_tokens in served,
    planned_input_tokens in run,
    planned_output_tokens in run,
    cached_tokens in served,
    expected_cached_tokens in run,
    reasoning_tokens in served,
    input_source in served,
    output_source in served,
    outcome in served,
    status in served,
    reason in run,
    lag_us in run,
    wait_us in run,
    warmup in run,
    concurrency in run,
    shard in run,
    shards in run,
    shard_group in run,
    start_lag_ms in run,
    ttft_us in served,
    first_text_us in served,
    e2e_us in served,
    max_gap_us in served,
    gaps_us in served,
    max_tokens in shape,
    n in shape,
    tools in shape,
    tool_choice in shape,
    structured in shape,
    reasoning in shape,
    server_state in shape,
    parts in shape,
    part_bytes in shape,
    image_widths in shape,
    image_heights in shape,
    prefix_hashes in shape,
    block_tokens in shape,
    reply_hash in shape,
    session in shape,
    parent_id in shape,
    last_output_us in served,
    first_chunk_tokens in served,
    resent in run,
    served_model in served,
    replay_version in run,
    adapter in shape,
    base64 in shape,
    dimensions in shape,
    options in shape,
    reply_keys in shape,
    parent_keys in shape,
    made_calls in shape,
    agent_hash in shape,
    parent_agent_hash in shape,
    application_hash in shape,
    delay_us in shape,
    task_start_id in shape,
    task_requests in run,
    session_turn in run,
    unknown_output in served,
    predicted in run,
    served_choices in served,
    losses,
    sample_share,
    dropped_requests in missing,
    unreadable_requests in missing,
    replica in served,
    parameters in shape,
    accept_encoding in shape,
    cache_marks in shape,
    grammar in shape,
    grammar_field in shape,
    grammar_bytes in shape,
    grammar_hash in shape,
    media_ms in shape,
    video_widths in shape,
    video_heights in shape,
    steps in served,
    steps_source in served,
    planned_steps in run,
    probe_tokens in run,
    probe_steps in run,
    probe_made_up_steps in run,
    probe_step_us in run,
    probe_findings in run,
    probe_loop_percent in run,
    mirrored in run,
}

impl<'a> Deserialize<'a> for Row {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(RowVisitor)
    }
}

struct RowVisitor;

#[derive(serde::Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Visitor<'a> for RowVisitor {
    type Value = Row;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a row")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Row, A::Error> {
        let mut row = Row::default();
        while let Some(Key(name)) = object.next_key()? {
            read_value(&mut object, &name, &mut row)?;
        }
        Ok(row)
    }
}
