//! Shell completions and man pages, made from the flags themselves.

use std::path::PathBuf;

use super::{Exit, Force, console};
use crate::error::Result;
use crate::store::Output;

/// Print completions for a shell
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tailgate completions bash > ~/.local/share/bash-completion/completions/tailgate"
)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

/// Print the man page, or write one for every command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tailgate man --out ~/.local/share/man/man1")]
pub struct ManArgs {
    /// The folder for the pages; it may exist
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
}

pub fn completions(args: &CompletionsArgs) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::command(), "tailgate", &mut script);
    console::print_verbatim(&script);
    Ok(Exit::Passed)
}

pub fn man(args: &ManArgs) -> Result<Exit> {
    let mut root = super::command().disable_help_subcommand(true);
    root.build();
    let commands = [&root].into_iter().chain(root.get_subcommands().filter(|_| args.out.is_some()));
    for page in commands.map(|command| clap_mangen::Man::new(command.clone())) {
        let path = args.out.as_ref().map_or("-".into(), |folder| folder.join(page.get_filename()));
        Output::claim(&path, args.force.existing())?.write(|out| page.render(out))?;
    }
    Ok(Exit::Passed)
}
