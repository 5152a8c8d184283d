//! Picks the flags that `-h` shows. `--help` shows them all.

/// The flags that `-h` shows for each command with many flags: those that a first use needs. There
/// are at most 16, counting `-h` itself.
const MAIN_FLAGS: [(&str, &str); 14] = [
    (
        "watch",
        "baseline candidate baseline-where candidate-where for listen tolerance slo config accept \
         json html",
    ),
    (
        "shrink",
        "baseline candidate out budget config force model api-key-env",
    ),
    (
        "record",
        "listen upstream out admin classes hash-key-file sample inject-usage retain-for \
         retain-size mirror mirror-out mirror-share",
    ),
    (
        "replay",
        "target out dry-run speed rate concurrency load limit input-tokens output-tokens model \
         api-key-env slo config html",
    ),
    (
        "report",
        "slo config accept json html where input-format column",
    ),
    (
        "diff",
        "baseline candidate baseline-where candidate-where tolerance slo config accept json html \
         markdown junit where",
    ),
    (
        "check",
        "baseline candidate out budget repeats dry-run resume replicas speed tolerance slo config \
         accept model api-key-env",
    ),
    (
        "plan",
        "target server out slo config accept hourly-cost gpus-per-replica headroom router load \
         model api-key-env where",
    ),
    ("fit", "out force where input-format column"),
    (
        "predict",
        "server replicas router out load speed slo config json html where",
    ),
    (
        "sweep",
        "target out resume over levels slo config hourly-cost gpus-per-replica router duration \
         input-tokens output-tokens model api-key-env",
    ),
    (
        "synth",
        "out requests duration rate arrivals seed input-tokens output-tokens prefix-tokens turns \
         tool-time force",
    ),
    (
        "convert",
        "out format force since until classes class sample peak where input-format column",
    ),
    (
        "sim",
        "listen server model speed context slots step prefill-per-token cache-tokens \
         prefill-factor decode-factor stall-every error-rate",
    ),
];

pub fn shorten(command: clap::Command) -> clap::Command {
    let Some((_, main_flags)) = MAIN_FLAGS
        .iter()
        .find(|(name, _)| *name == command.get_name())
    else {
        return command;
    };
    let examples = command.get_after_help().cloned().unwrap_or_default();
    let short_ending = format!("{examples}\n\nThese are the main flags. `--help` has them all.");
    command
        .after_help(short_ending)
        .after_long_help(examples)
        .mut_args(|arg| {
            let is_hidden = arg
                .get_long()
                .is_some_and(|flag| main_flags.split(' ').all(|main| main != flag));
            arg.hide_short_help(is_hidden)
        })
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_main_flag_exists_and_no_short_help_has_over_sixteen() {
        let mut tailgate = crate::cli::command();
        for (name, flags) in super::MAIN_FLAGS {
            let command = tailgate.find_subcommand(name).unwrap();
            for flag in flags.split(' ') {
                assert!(
                    command
                        .get_arguments()
                        .any(|arg| arg.get_long() == Some(flag)),
                    "{name} --{flag}"
                );
            }
        }
        for command in tailgate.get_subcommands_mut() {
            let help = command.render_help().to_string();
            let flags = help
                .lines()
                .take_while(|line| !line.starts_with("Example"))
                .filter(|line| line.starts_with("      --") || line.starts_with("  -h"))
                .count();
            assert!(flags <= 16 && help.contains("Example"), "{help}");
        }
    }
}
