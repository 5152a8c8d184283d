//! Python's spelling of lists and dictionaries, which pandas writes into the cells of a CSV file.

/// Respells a value as JSON. JSON itself stays as it is.
pub fn to_json(python: &str) -> String {
    let mut json = String::with_capacity(python.len());
    let mut rest = python;
    while let Some(start) = rest.find(['\'', '"']) {
        json += &outside_strings(&rest[..start]);
        let quote = char::from(rest.as_bytes()[start]);
        rest = copy_string(&rest[start + 1..], quote, &mut json);
    }
    json + &outside_strings(rest)
}

fn outside_strings(text: &str) -> String {
    let words = [
        ("None", "null"),
        ("True", "true"),
        ("False", "false"),
        ("nan", "null"),
    ];
    words.into_iter().fold(text.into(), |text, (python, json)| {
        text.replace(python, json)
    })
}

/// Copies the string that `text` is the rest of, and gives what follows it.
fn copy_string<'a>(text: &'a str, quote: char, json: &mut String) -> &'a str {
    json.push('"');
    let mut letters = text.chars();
    while let Some(letter) = letters.next().filter(|letter| *letter != quote) {
        match letter {
            '"' => *json += "\\\"",
            '\\' => match letters.next() {
                Some('\'') => json.push('\''),
                Some('x') => *json += "\\u00",
                Some('U') => {
                    let code =
                        u32::from_str_radix(&String::from_iter(letters.by_ref().take(8)), 16);
                    json.extend(
                        code.ok()
                            .and_then(char::from_u32)
                            .filter(|letter| !letter.is_ascii()),
                    );
                }
                escaped => json.extend(['\\'].into_iter().chain(escaped)),
            },
            other => json.push(other),
        }
    }
    json.push('"');
    letters.as_str()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn quotes_escapes_and_words_are_respelled() {
        let python = r#"[{'a': 'it\'s "None"\n\x07\U000e0001\\', "b'": None, 'c': [True, 1.5]}]"#;
        assert_eq!(
            serde_json::from_str::<Value>(&super::to_json(python)).unwrap(),
            json!([{"a": "it's \"None\"\n\u{7}\u{e0001}\\", "b'": null, "c": [true, 1.5]}])
        );
    }
}
