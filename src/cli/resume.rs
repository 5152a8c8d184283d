//! The flag that takes up a `check` or a `sweep` again, and the flags that must then be the same.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use clap::ArgMatches;
use clap::parser::ValueSource;

use super::Force;
use crate::seed;
use crate::workflow::results_folder::Earlier;

/// These change no run, but for `--config` and `--prompts`, which count by their content. The questions of `--quality`
/// are asked anew.
const NOT_COMPARED: [&str; 14] = [
    "accept",
    "allow-overload",
    "ready-timeout",
    "out",
    "force",
    "resume",
    "json",
    "html",
    "markdown",
    "csv",
    "junit",
    "config",
    "prompts",
    "quality",
];
/// The ends of the names of flags that may hold a credential or a text.
const SECRET: [&str; 10] = [
    "-start",
    "-stop",
    "-ready",
    "header",
    "url",
    "extra-body",
    "key-env",
    "target",
    "baseline",
    "candidate",
];

#[derive(clap::Args, Clone, Copy)]
pub struct Resume {
    /// Keep the finished runs in --out, make the rest, and write the reports anew; the trace, the servers and the
    /// other flags must be the same
    #[arg(long, conflicts_with = "force")]
    resume: bool,
}

impl Resume {
    /// For the reports, which are written anew.
    pub fn or(self, force: Force) -> Force {
        Force { force: force.force || self.resume }
    }

    pub fn earlier(self, force: Force) -> Earlier {
        match (self.resume, force.force) {
            (true, _) => Earlier::Resume,
            (_, true) => Earlier::Replace,
            _ => Earlier::Refuse,
        }
    }
}

/// The command's flags that differ from their defaults, in a form that may be stored.
pub fn given_flags(matches: &ArgMatches) -> BTreeMap<String, String> {
    let (name, matches) = matches.subcommand().expect("a command was given");
    let stored = |arg: &clap::Arg| {
        let id = arg.get_id().as_str();
        let flag = arg.get_long().filter(|flag| !NOT_COMPARED.contains(flag))?;
        let values: Vec<&OsStr> = matches.get_raw(id)?.collect();
        if matches.value_source(id) != Some(ValueSource::CommandLine)
            || arg.get_default_values().iter().eq(&values)
        {
            return None;
        }
        let text = values.join(OsStr::new(" ")).to_string_lossy().into_owned();
        let is_secret = SECRET.iter().any(|end| flag.ends_with(end));
        Some((
            flag.to_string(),
            if is_secret { format!("<digest {:06x}>", seed::of_text(&text) >> 40) } else { text },
        ))
    };
    super::command()
        .find_subcommand(name)
        .into_iter()
        .flat_map(clap::Command::get_arguments)
        .filter_map(stored)
        .collect()
}
