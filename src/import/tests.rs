use proptest::prelude::*;

use super::*;
use crate::table::export::{self, Format};
use crate::table::parquet::tests::full_row;
use crate::testing::seeded;
use crate::trace::{Manifest, Outcome, Row, Table, prefix};

const START: i64 = 1_700_158_623_500_000;

fn read_with(text: &str, hints: &Hints) -> Result<Vec<Row>, String> {
    robustness::import(text.as_bytes(), hints)
        .map(|table| table.rows)
        .map_err(|problem| problem.to_string())
}

fn read(text: &str) -> Result<Vec<Row>, String> {
    read_with(text, &Hints::default())
}

fn essentials(rows: &[Row]) -> Vec<(i64, u32, u32)> {
    rows.iter()
        .map(|row| {
            (
                row.arrival.0,
                row.served.input_tokens.unwrap(),
                row.served.output_tokens.unwrap(),
            )
        })
        .collect()
}

#[test]
fn files_as_people_save_them_read_as_the_clean_one() {
    for text in [
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:17:03.5000000,4808,12",
        "Export of Monday\n\n,timestamp,contexttokens,generatedtokens\n,,,\n0,2023-11-16T18:17:03.\
         5Z,4808.0,12.0\n\n",
        "sep=;\nTime;Prompt Tokens;Completion Tokens\n16.11.2023 18:17:03,5;4.808;12,0\n",
        "time\tinput_tokens\toutput_tokens\n11/16/2023 6:17:03.5 PM\t\"4,808\"\t12\n",
        "date,time,isl,osl\n16/11/2023,19:17:03.5+01:00,4808,12\ndate,time,isl,osl\n",
        "ts|isl|osl\n16/Nov/2023:13:17:03.5 -0500|4808|12",
        "ts;isl;osl\n1700158623,5;4808;12",
        "# exported\n{\"ts\":1700158623.5,\"isl\":4808.0,\"osl\":12,\"hash_ids\":[0.0,1,2,3,4,5,6,\
         7,8,9]}",
        "{\"created\":1700158623500,\"usage\":{\"prompt_tokens\":4808,\"completion_tokens\":\"12\"\
         }}\r\n\r\n",
        "{\"data\": [\n {\"start_time\": \"Thu, 16 Nov 2023 18:17:03.5 GMT\", \"isl\": 4808, \
         \"osl\": 12}\n]}",
    ] {
        assert_eq!(
            read(text).map(|rows| essentials(&rows)),
            Ok(vec![(START, 4808, 12)]),
            "{text}"
        );
    }
}

#[test]
fn a_doubt_names_the_flag_that_settles_it() {
    let ambiguous_date = "time,isl,osl\n01/02/2024 10:00:00,1,1\n";
    for (text, flag) in [
        (ambiguous_date, "--date-order"),
        ("time,isl,osl\n0,1,1\n250,1,1\n", "--time-unit"),
        ("time_s;isl;osl\n1,250;1;1\n", "--decimal-mark"),
        (
            "time,isl,osl\n2024-02-01 10:00:00,1,1\n2024-02-01 10:00:00+02:00,1,1\n",
            "--time-zone",
        ),
        (
            "when,a,b\n1,2,3\n",
            "--column time=NAME --column input=NAME",
        ),
        (
            r#"{"timestamp":1.25,"input_length":9,"output_length":1,"hash_ids":[0]}"#,
            "--time-unit",
        ),
        (
            r#"{"timestamp":1,"input_length":40,"output_length":1,"hash_ids":[0,1,2]}"#,
            "--block-tokens",
        ),
    ] {
        assert!(read(text).unwrap_err().contains(flag), "{text}");
    }
    let settled = read_with(
        ambiguous_date,
        &Hints {
            date_order: Some(DateOrder::DayMonthYear),
            ..Hints::default()
        },
    );
    let settled_by_a_later_row = read(&format!("{ambiguous_date}13/02/2024 10:00:00,1,1\n"));
    assert_eq!(
        settled.unwrap()[0].arrival,
        settled_by_a_later_row.unwrap()[0].arrival
    );
}

#[test]
fn a_column_map_names_unknown_columns() {
    let columns = ["time=when_ms", "input=a", "output=b", "class=team"]
        .map(|pair| parse_mapping(pair).unwrap())
        .into();
    let rows = read_with(
        "when_ms,a,b,team\n-1.5,2,3,search\n",
        &Hints {
            columns,
            ..Hints::default()
        },
    )
    .unwrap();
    assert_eq!(
        (essentials(&rows), &*rows[0].class),
        (vec![(-1500, 2, 3)], "search")
    );
}

#[test]
fn a_bad_row_is_named_by_its_line_and_left_out_only_on_request() {
    for (bad, cause) in [
        ("3,x,1", "whole number"),
        ("3,1", "empty"),
        ("3,1,1,1", "4 fields"),
        ("3,1000000000,1", "limit"),
        ("3,-1,1", "negative"),
    ] {
        for newline in ["\n", "\r\n", "\r"] {
            let text = ["time_s,isl,osl", "1,1,1", "", bad, "4,1,1"].join(newline);
            let problem = read(&text).unwrap_err();
            assert!(
                problem.starts_with("line 4:") && problem.contains(cause),
                "{problem}"
            );
            let table = robustness::import(
                text.as_bytes(),
                &Hints {
                    skip_bad_rows: true,
                    ..Hints::default()
                },
            )
            .unwrap();
            assert_eq!(table.rows.len(), 2);
            assert!(table.notes[0].contains("1 bad row: line 4"));
        }
    }
    assert!(
        read("time_s,isl,osl,note\n1,1,1,\"open\n2,1,1,x\n3,1,1,y\n")
            .unwrap_err()
            .starts_with("line 2: a quote")
    );
}

#[test]
fn an_error_does_not_quote_prose() {
    let problem = read("time_s,isl,osl\n1,my secret prompt,1\n").unwrap_err();
    assert!(!problem.contains("secret"), "{problem}");
}

#[test]
fn bailian_ids_are_chained_and_its_turns_linked() {
    let line = |id, parent, ids| {
        let turn = format!(r#""chat_id":{id},"parent_chat_id":{parent},"timestamp":{id}.5"#);
        format!(r#"{{{turn},"input_length":32,"output_length":1,"type":"text","hash_ids":{ids}}}"#)
    };
    let rows = read(
        &[
            line(7, -1, "[0,1]"),
            line(8, -1, "[2,1]"),
            line(9, 7, "[0,3]"),
        ]
        .join("\n"),
    )
    .unwrap();
    let mut cache = prefix::IdealCache::default();
    assert_eq!(
        rows.iter().map(|row| cache.serve(row)).collect::<Vec<_>>(),
        [0, 0, 16]
    );
    assert_ne!(
        rows[0].shape.prefix_hashes[1],
        rows[1].shape.prefix_hashes[1]
    );
    assert_eq!(
        (
            rows[2].shape.parent_id,
            rows[1].shape.parent_id,
            &*rows[0].class,
            rows[0].arrival.0
        ),
        (Some(rows[0].id), None, "text", 7_500_000)
    );
}

#[test]
fn azure_images_and_burstgpt_failures_are_kept() {
    let azure = read(
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n2024-10-15T12:00:00.269Z,2,900,5\n",
    )
    .unwrap();
    assert_eq!(
        azure[0]
            .shape
            .parts
            .iter()
            .filter(|part| part.is_media())
            .count(),
        2
    );
    let burst = read(
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n5,GPT-4,9,0,9,API \
         log\n",
    )
    .unwrap();
    assert_eq!(
        (burst[0].served.outcome, burst[0].arrival.0),
        (Some(Outcome::HttpError), 5_000_000)
    );
}

#[test]
fn our_text_exports_read_back_whole() {
    let table = Table::new(
        vec![
            full_row(),
            Row {
                id: 3,
                class: "=1+1".into(),
                ..Row::default()
            },
        ],
        Manifest::default(),
    );
    for format in [Format::Csv, Format::Jsonl] {
        let mut file = Vec::new();
        export::write(&table, format, &mut file).unwrap();
        assert_eq!(
            read(str::from_utf8(&file).unwrap()).unwrap(),
            table.rows.iter().collect::<Vec<_>>(),
            "{format}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn any_cells_give_rows_or_a_message(
        time in "[0-9:./ ,TZ+eé-]{0,30}",
        count in "[0-9.,eE -]{0,45}",
    ) {
        match read(&format!("time;isl;osl\n{time};{count};1\n")) {
            Ok(rows) => prop_assert!(rows.iter().all(|row| row.check().is_ok())),
            Err(problem) => prop_assert!(
                problem.contains("line 2") || problem.contains("--time-unit"),
                "{problem}"
            ),
        }
    }

    #[test]
    fn any_instant_is_read_to_the_microsecond(
        us in 1_300_000_000_000_000i64..4_000_000_000_000_000,
        hours in -12i8..=12,
    ) {
        let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(hours));
        let zoned = jiff::ZonedDateTime::new(jiff::Timestamp::from_microsecond(us).unwrap(), zone);
        let date = zoned.strftime("%F %T%.f%:z").to_string();
        let seconds = format!("{}.{:06}", us / 1_000_000, us % 1_000_000);
        for spelled in [date, seconds, us.to_string()] {
            let rows = read(&format!("time,isl,osl\n{spelled},1,1")).unwrap();
            prop_assert_eq!(rows[0].arrival.0, us);
        }
    }
}

/// The small files among the fixtures of logs.
fn sample_files() -> Vec<Vec<u8>> {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let mut paths = crate::store::list_below(&root).unwrap();
    paths.retain(|path| {
        ["logs", "traps", "written"]
            .iter()
            .any(|name| path.starts_with(root.join(name)))
    });
    paths.sort();
    paths
        .iter()
        .map(|path| std::fs::read(path).unwrap())
        .collect()
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn a_damaged_log_gives_sound_rows_or_a_message(
        file: prop::sample::Index,
        place: prop::sample::Index,
        cut in 0..4usize,
        damage in r#"[\[\]{},:"\\\n]|-1|9{10,22}|1e300|null|"#,
        selector: u8,
    ) {
        static FILES: std::sync::LazyLock<Vec<Vec<u8>>> = std::sync::LazyLock::new(sample_files);
        let mut bytes = file.get(&FILES).clone();
        let start = place.index(bytes.len() - cut);
        bytes.splice(start..start + cut, damage.bytes());
        robustness::check_file(selector, &bytes);
    }
}
