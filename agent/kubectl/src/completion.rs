//! Completion of `kubectl podlane`, through kubectl's own.

use clap::{Arg, Command};

/// kubectl runs the program of this name on the PATH to complete a plugin's arguments.
pub const SCRIPT: &str = "#!/bin/sh
# Save this as kubectl_complete-podlane in a folder on the PATH, and make it executable.
exec kubectl-podlane complete -- \"$@\"";

/// What the last of `words` may become, one candidate on each line, and then kubectl's directive.
pub fn candidates(mut root: Command, words: &[String]) -> String {
    const FILES_TOO: &str = ":0";
    const NO_FILES: &str = ":4";
    root.build();
    let (typed, before) = words.split_last().map_or(("", &[][..]), |(last, rest)| (last, rest));
    let command = before.first().and_then(|name| root.find_subcommand(name)).unwrap_or(&root);
    let spellings = |option: &Arg| {
        let short = option.get_short().map(|letter| format!("-{letter}"));
        option.get_long().map(|name| format!("--{name}")).into_iter().chain(short)
    };
    let options = || command.get_arguments().filter(|option| !option.is_hide_set());
    let awaiting = options().find(|option| {
        option.get_action().takes_values() && spellings(option).any(|it| before.last() == Some(&it))
    });
    let mut all: Vec<String> = match awaiting {
        Some(option) => {
            option.get_possible_values().iter().map(|it| it.get_name().into()).collect()
        }
        None if typed.starts_with('-') => options().filter_map(|it| spellings(it).next()).collect(),
        None => {
            let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
            shown.map(|it| it.get_name().into()).collect()
        }
    };
    let directive = if all.is_empty() { FILES_TOO } else { NO_FILES };
    all.retain(|candidate| candidate.starts_with(typed));
    all.push(directive.into());
    all.join("\n")
}
