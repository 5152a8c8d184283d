//! Holds the help and the manual to the flags that exist.

use std::fs;
use std::path::{Path, PathBuf};

/// Fails unless each `tailgate` command among `lines` parses. Gives their number.
fn check_commands<'a>(lines: impl Iterator<Item = &'a str>) -> usize {
    let check = |line: &str| {
        let words = shlex::split(line).unwrap_or_else(|| panic!("a quote is not closed: {line}"));
        let words = words
            .into_iter()
            .take_while(|word| !["|", ">", "&"].contains(&word.as_str()));
        super::command()
            .try_get_matches_from(words)
            .unwrap_or_else(|error| panic!("{line}\n{error}"));
    };
    lines
        .map(str::trim)
        .filter(|line| line.starts_with("tailgate "))
        .map(check)
        .count()
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let docs = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().is_some_and(|kind| kind == "md"))
        .chain([root.join("README.md")]);
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

#[test]
fn every_command_is_well_formed_and_has_an_example_that_parses() {
    super::command().debug_assert();
    for command in super::command().get_subcommands() {
        let examples = command.get_after_help().unwrap().to_string();
        // A line that the terminal's width made clap wrap could not be pasted into a shell.
        let mut commands = examples.lines().filter(|line| line.starts_with("  "));
        assert!(commands.all(|line| line.len() <= 80), "{examples}");
        assert!(
            check_commands(examples.replace("\\\n", " ").lines()) > 0,
            "{command}"
        );
    }
}

#[test]
fn every_command_in_the_manual_parses() {
    let in_page = |(_, text): (_, String)| {
        let text = text.replace("\\\n", " ");
        check_commands(
            text.split("```sh")
                .skip(1)
                .flat_map(|rest| rest.split("```").next().unwrap().lines()),
        )
    };
    assert!(pages().map(in_page).sum::<usize>() > 20);
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        heading
            .trim()
            .to_lowercase()
            .replace(' ', "-")
            .replace([',', ':', '`'], "")
    };
    for (page, text) in pages() {
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
        {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let has_section = |text: String| {
                text.lines().any(|line| {
                    line.split_once("## ")
                        .is_some_and(|(_, title)| anchor(title) == section)
                })
            };
            assert!(
                target.exists()
                    && (section.is_empty() || has_section(fs::read_to_string(target).unwrap())),
                "{page:?}: {link}"
            );
        }
    }
}

#[test]
fn every_message_that_the_manual_explains_is_one_of_ours() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sources = crate::store::list_below(&root.join("src"))
        .unwrap()
        .into_iter()
        .chain([root.join("src/error.rs")]);
    let code: String = sources
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    // A long message goes on in the next line of code after a backslash.
    let code = regex::Regex::new(r"\\\n *").unwrap().replace_all(&code, "");
    let page = fs::read_to_string(root.join("docs/troubleshooting.md")).unwrap();
    let messages: Vec<&str> = page
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split('`').next())
        .collect();
    assert!(messages.len() > 20);
    for fragment in messages.iter().flat_map(|message| message.split('…')) {
        assert!(code.contains(fragment.trim()), "{fragment}");
    }
}
