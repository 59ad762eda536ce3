//! Mistakes in settings, each with its place.

use std::{io, path::PathBuf};

/// The keys that the chart rolls out node by node.
const ROLLED_SECTIONS: [&str; 10] = [
    "snat",
    "mtu",
    "datapath",
    "services",
    "policy",
    "cni",
    "ipFamily",
    "otherFamilyEgress",
    "podSecurityGroups",
    "multiNic",
];

/// Why settings cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{} is larger than the limit of {limit} bytes for a settings file", path.display())]
    TooLarge { path: PathBuf, limit: u64 },
    #[error("{}: line {line}: {}{message}", path.display(), prefix(key))]
    File { path: PathBuf, line: u64, key: String, message: String },
    #[error("environment variable {name}: {message}")]
    Variable { name: String, message: String },
}

impl Error {
    /// Whether the mistake is in one of the sections that the chart rolls out node by node.
    pub fn is_in_rolled_section(&self) -> bool {
        let Self::File { key, .. } = self else { return false };
        key.split('.').next().is_some_and(|section| ROLLED_SECTIONS.contains(&section))
    }
}

fn prefix(key: &str) -> String {
    if key.is_empty() { String::new() } else { format!("{}: ", key.escape_debug()) }
}

/// What to say of a word that is none of `known`.
pub(crate) fn unknown(kind: &str, word: &str, known: &[&str]) -> String {
    let likeness = |name: &str| strsim::jaro_winkler(&word.to_lowercase(), &name.to_lowercase());
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest.filter(|name| likeness(name) > 0.75) {
        Some(name) => format!("unknown {kind} {word:?}; did you mean {name:?}?"),
        None => format!("unknown {kind} {word:?}; use one of {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rolled_sections_are_the_charts() {
        let keys = ROLLED_SECTIONS.map(|key| format!("{key:?}")).join(" ");
        let helpers = include_str!("../../../deploy/chart/templates/_helpers.tpl");
        assert!(helpers.contains(&format!("pick .Values.settings {keys} |")), "{keys}");
    }
}
