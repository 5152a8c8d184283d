//! Flags, help, exit codes and progress. Each command's file turns its flags into the options of a
//! workflow.

mod check;
mod compare;
mod config;
mod console;
mod convert;
mod demo;
mod diff;
mod exit;
mod fit;
mod fleet;
mod given;
mod inputs;
mod load;
mod manual;
mod mirror;
mod outputs;
mod plan;
mod predict;
mod record;
mod replay;
mod report;
mod server_file;
mod shape;
mod short_help;
mod shrink;
mod sim;
mod sweep;
mod synth;
mod target;
#[cfg(test)]
mod tests;
mod trend;
mod watch;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use exit::Exit;
use given::GivenFlags;

use crate::error::Result;
use crate::spill;

/// Record real LLM traffic, replay it on a candidate server, and gate on the tail of each workload
/// class.
#[derive(Parser)]
#[command(
    name = "tailgate",
    bin_name = "tailgate",
    version,
    max_term_width = 110,
    after_help = "\
Start with `tailgate demo`. Any path may be s3://bucket/key.

Exit codes: 0 passed, 1 regression or SLO missed, 2 bad usage or input, 3 no verdict."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(demo::Args),
    Record(Box<record::Args>),
    Replay(Box<replay::Args>),
    Report(report::Args),
    Diff(diff::Args),
    Watch(Box<watch::Args>),
    Check(Box<check::Args>),
    Shrink(Box<shrink::Args>),
    Trend(trend::Args),
    Plan(Box<plan::Args>),
    Fit(fit::Args),
    Predict(Box<predict::Args>),
    Sweep(Box<sweep::Args>),
    Compare(compare::Args),
    Synth(synth::Args),
    Convert(convert::Args),
    Sim(sim::Args),
    Completions(manual::CompletionsArgs),
    Man(manual::ManArgs),
}

/// Runs the `tailgate` command to its end. `args` starts with the program's name.
///
/// It prints as the command does; `--json` gives a program the result. A command that sends or
/// serves requests starts a runtime of its own, raises the limit on open files, and catches Ctrl-C,
/// SIGTERM and their like for the rest of the process's life.
///
/// ```
/// let exit = tailgate::run(["tailgate", "replay", "--dry-run", "--rate", "5"]);
/// assert_eq!(exit, std::process::ExitCode::SUCCESS);
/// ```
pub fn run(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> ExitCode {
    let parsed = command()
        .try_get_matches_from(args)
        .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let (cli, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(usage) => {
            // A write error is ignored, since the reader may have closed the pipe on purpose.
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() {
                Exit::BadInput
            } else {
                Exit::Passed
            } as u8);
        }
    };
    // The command runs on a new thread, since the caller may be inside a runtime, where no other
    // runtime can start.
    let ended = std::thread::scope(|scope| {
        scope
            .spawn(|| spill::guard(|| dispatch(cli.command, &matches)))
            .join()
    });
    let exit = ended
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        .unwrap_or_else(|error| {
            console::say(&format!(
                "error: {}.",
                error.to_string().trim_end_matches('.')
            ));
            if error.is_bad_input() {
                Exit::BadInput
            } else {
                Exit::NoVerdict
            }
        });
    ExitCode::from(exit as u8)
}

fn command() -> clap::Command {
    // `--speed -1` should be told what is wrong with -1, not that there is no such flag.
    let take_negatives = |arg: Arg| {
        if arg.get_action().takes_values() && !arg.is_positional() {
            arg.allow_negative_numbers(true)
        } else {
            arg
        }
    };
    let from_environment = |arg: Arg| {
        let name = format!(
            "TAILGATE_{}",
            arg.get_long()
                .unwrap_or_default()
                .replace('-', "_")
                .to_uppercase()
        );
        let arg = arg.env(name).hide_env_values(true);
        if matches!(arg.get_action(), ArgAction::SetTrue) {
            arg.value_parser(BoolishValueParser::new())
        } else {
            arg
        }
    };
    Cli::command()
        .mut_subcommand("record", |record| record.mut_args(from_environment))
        .mut_subcommands(|command| short_help::shorten(command.mut_args(take_negatives)))
}

fn dispatch(chosen: Command, matches: &ArgMatches) -> Result<Exit> {
    crate::net::signal::survive_file_size_limit();
    let (name, matches) = matches.subcommand().expect("a command is required");
    let tailgate = command();
    let given = GivenFlags::of(
        tailgate.find_subcommand(name).expect("it has been parsed"),
        matches,
    );
    match chosen {
        Command::Demo(args) => block_on(demo::run(args)),
        Command::Record(args) => block_on(record::run(*args, &given)),
        Command::Replay(args) => block_on(replay::run(*args, &given)),
        Command::Check(args) => block_on(check::run(*args, &given)),
        Command::Shrink(args) => block_on(shrink::run(*args, &given)),
        Command::Sweep(args) => block_on(sweep::run(*args, &given)),
        Command::Plan(args) => block_on(plan::run(*args, &given)),
        Command::Fit(args) => fit::run(&args),
        Command::Predict(args) => predict::run(*args),
        Command::Sim(args) => block_on(sim::run(args)),
        Command::Report(args) => report::run(&args),
        Command::Diff(args) => diff::run(args),
        Command::Watch(args) => block_on(watch::run(*args)),
        Command::Trend(args) => trend::run(&args),
        Command::Convert(args) => convert::run(&args),
        Command::Compare(args) => compare::run(&args),
        Command::Synth(args) => synth::run(&args),
        Command::Completions(args) => manual::completions(&args, tailgate),
        Command::Man(args) => manual::man(&args, tailgate),
    }
}

fn block_on(command: impl Future<Output = Result<Exit>>) -> Result<Exit> {
    let runtime = crate::net::runtime()?;
    let exit = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    exit
}
