//! Shell completions and man pages, made from the flags themselves.

use std::path::PathBuf;

use super::console;
use super::exit::Exit;
use super::outputs::Force;
use crate::error::Result;
use crate::store::Output;

/// Print completions for a shell
#[derive(clap::Args)]
#[command(after_help = r"Example:
  tailgate completions bash \
      > ~/.local/share/bash-completion/completions/tailgate")]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

/// Print the man page, or write one for every command
#[derive(clap::Args)]
#[command(mut_arg("force", |arg| arg.requires("out")))]
#[command(after_help = "Example:\n  tailgate man --out ~/.local/share/man/man1")]
pub struct ManArgs {
    /// The folder for the pages; it may exist
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    force: Force,
}

pub fn completions(args: &CompletionsArgs, mut tailgate: clap::Command) -> Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut tailgate, "tailgate", &mut script);
    console::print_verbatim(&script);
    Ok(Exit::Passed)
}

pub fn man(args: &ManArgs, tailgate: clap::Command) -> Result<Exit> {
    let mut root = tailgate.disable_help_subcommand(true);
    root.build();
    let mut commands = vec![&root];
    if args.out.is_some() {
        commands.extend(root.get_subcommands());
    }
    for page in commands
        .into_iter()
        .map(|command| clap_mangen::Man::new(command.clone()))
    {
        let path = args
            .out
            .as_ref()
            .map_or("-".into(), |folder| folder.join(page.get_filename()));
        Output::claim(&path, args.force.existing())?.write(|out| page.render(out))?;
    }
    Ok(Exit::Passed)
}
