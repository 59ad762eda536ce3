//! A domain name as a rule has it.

use std::fmt;

use podlane_abi::{NameDigest, NameKey, words_of};

const LONGEST: usize = 253;
const LONGEST_LABEL: usize = 63;

/// One name, or with `*.` before it every name below that one. It is in lower case and has no final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DomainName(Box<str>);

impl DomainName {
    pub fn parse(written: &str) -> Result<Self, String> {
        let text = written.trim();
        let text = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=LONGEST_LABEL).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if text.len() <= LONGEST && text.strip_prefix("*.").unwrap_or(text).split('.').all(is_label)
        {
            Ok(Self(text.to_ascii_lowercase().into()))
        } else {
            Err(format!("{written:?} is not a domain name such as example.com or *.example.com"))
        }
    }

    pub fn is_wildcard(&self) -> bool {
        self.0.starts_with('*')
    }

    /// All that a rule can have to match this name: itself, and the wildcard before each of its parents.
    pub fn patterns(&self) -> impl Iterator<Item = Self> {
        let parents = self.0.match_indices('.').map(|(dot, _)| &self.0[dot..]);
        [self.clone()].into_iter().chain(parents.map(|parent| Self(format!("*{parent}").into())))
    }

    /// What stands for it in the maps.
    pub fn digest(&self, key: &NameKey) -> NameDigest {
        let labels = self.0.trim_start_matches("*.").split('.');
        let digest = key.digest(labels.flat_map(|label| words_of(label.as_bytes())));
        if self.is_wildcard() { digest.subdomains() } else { digest }
    }
}

impl fmt::Display for DomainName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_spaces_and_a_final_dot_do_not_matter() {
        let read = DomainName::parse(" _Sip.Example.COM. ").unwrap();
        let patterns: Vec<_> = read.patterns().map(|it| it.to_string()).collect();
        assert_eq!(patterns, ["_sip.example.com", "*.example.com", "*.com"]);
    }

    #[test]
    fn a_wildcard_is_a_whole_first_label() {
        let (long_label, long_name) = ("a".repeat(64), "a.".repeat(127) + "a");
        let odd = ["", ".", "*", "*.", "a.*.com", "*a.com", "a..com", "https://a.com", "ü.com"];
        for text in odd.into_iter().chain([&*long_label, &*long_name]) {
            assert!(DomainName::parse(text).is_err(), "{text}");
        }
    }
}
