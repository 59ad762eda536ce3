//! The commands, flags and arguments of `podlane`, as its help lists them.

use std::process::Command;

use podlane_tests::{Result, Run, bin_dir};

use crate::facts::Facts;

/// Adds the command that `words` name, and all its subcommands.
fn add_command(facts: &mut Facts, words: &[&str]) -> Result<()> {
    let mut podlane = Command::new(bin_dir()?.join("podlane"));
    let (name, help) = (words.join(" "), podlane.arg("help").args(&words[1..]).run()?);
    facts.add(&name, "command");
    for entry in entries(&help, "Commands:").iter().filter(|entry| !entry[0].starts_with("help ")) {
        let subcommand = entry[0].split(' ').next().unwrap_or_default();
        add_command(facts, &[words, &[subcommand]].concat())?;
    }
    for (position, entry) in (1..).zip(entries(&help, "Arguments:")) {
        let subject = format!("{name} (argument {position})");
        facts.add(&subject, "argument");
        if entry[0].starts_with('[') {
            facts.add(&subject, "optional");
        }
        if entry[0].split(' ').next().is_some_and(|word| word.ends_with("...")) {
            facts.add(&subject, "repeats");
        }
        add_values(facts, &subject, &entry);
    }
    for entry in entries(&help, "Options:") {
        let syntax = entry[0].split("  ").next().unwrap_or_default();
        let (short, rest) = syntax.split_once(", ").map_or((None, syntax), |(a, b)| (Some(a), b));
        let (long, value) = rest.split_once(' ').unwrap_or((rest, ""));
        if long != "--help" {
            let subject = format!("{name} {long}");
            facts.add(&subject, if value.is_empty() { "switch" } else { "takes a value" });
            if let Some(short) = short {
                facts.add(&subject, format!("short {short}"));
            }
            add_values(facts, &subject, &entry);
        }
    }
    Ok(())
}

/// Splits a section of clap's help into its entries, each as its trimmed lines.
fn entries<'a>(help: &'a str, heading: &str) -> Vec<Vec<&'a str>> {
    /// An entry's first line is indented by less than this, and its further lines by at least this.
    const INDENT: &str = "          ";
    let section = help.lines().skip_while(|line| *line != heading).skip(1);
    let mut entries: Vec<Vec<_>> = Vec::new();
    for line in section.filter(|line| !line.is_empty()).take_while(|line| line.starts_with(' ')) {
        match entries.last_mut() {
            Some(entry) if line.starts_with(INDENT) => entry.push(line.trim()),
            _ => entries.push(vec![line.trim()]),
        }
    }
    entries
}

/// Adds an entry's default, its environment variable and the values that it accepts.
fn add_values(facts: &mut Facts, subject: &str, entry: &[&str]) {
    let text = entry.join(" ");
    let note = |label: &str| Some(text.split_once(&format!("[{label}: "))?.1.split_once(']')?.0);
    // A default of several words is a description, which may be reworded.
    if let Some(default) = note("default").filter(|default| !default.contains(' ')) {
        facts.add(subject, format!("default {default}"));
    }
    if let Some((variable, _)) = note("env").and_then(|note| note.split_once('=')) {
        facts.add(subject, format!("variable {variable}"));
    }
    let inline = note("possible values").into_iter().flat_map(|list| list.split(", "));
    let listed = entry.iter().filter_map(|line| line.strip_prefix("- ")?.split(':').next());
    inline.chain(listed).for_each(|value| facts.add(subject, format!("accepts {value}")));
}

#[test]
fn podlane_keeps_its_commands_and_flags() -> Result<()> {
    let mut facts = Facts::default();
    add_command(&mut facts, &["podlane"])?;
    facts.check("commands.txt")
}
