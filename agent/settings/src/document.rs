//! Reads a settings file, and finds the mistakes in it, each with its key and its line.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use podlane_ipam::{ExpressionError, Limits, Match, MaxPods, PoolSettings, Profile, Variables};
use serde::de::DeserializeOwned;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use crate::{Error, error::unknown, file::File, outline::Outline};

/// The most that a ConfigMap holds.
const SIZE_LIMIT: u64 = 1 << 20;
const MOST_PROFILES: usize = 1000;

/// An instance type on which to try expressions out.
const SAMPLE: Variables<'static> = Variables {
    instance_type: "m5.4xlarge",
    limits: &Limits {
        enis: 8,
        ips_per_eni: 30,
        network_card: 0,
        prefixes: true,
        vcpus: 16,
        memory_mib: 65536,
    },
};

/// A parsed file that still knows where each of its keys stands.
#[derive(Debug)]
pub(crate) struct Document {
    pub file: File,
    path: PathBuf,
    outline: Outline,
    /// The start of every key's path, if the settings are a part of the file.
    prefix: &'static str,
}

/// The text of a settings file.
pub fn read(path: &Path) -> Result<String, Error> {
    let unreadable = |cause| Error::Unreadable { path: path.to_owned(), cause };
    let mut bytes = Vec::new();
    let file = fs::File::open(path).map_err(unreadable)?;
    if file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > SIZE_LIMIT {
        return Err(Error::TooLarge { path: path.to_owned(), limit: SIZE_LIMIT });
    }
    io::read_to_string(&bytes[..]).map_err(unreadable)
}

/// Reads YAML that may be empty, and names the line and the key of a mistake.
pub(crate) fn deserialize<T: DeserializeOwned + Default>(
    path: &Path,
    text: &str,
    outline: &Outline,
) -> Result<T, Error> {
    serde_saphyr::from_str::<Option<T>>(text).map(Option::unwrap_or_default).map_err(|error| {
        let (line, error) = (error.location().map_or(1, |at| at.line()), error.without_snippet());
        let message = describe(error) + hidden_cause(text, line);
        Error::File {
            path: path.to_owned(),
            line,
            key: culprit(error, outline).to_owned(),
            message,
        }
    })
}

impl Document {
    pub fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        let outline = Outline::of(text);
        Self::new(deserialize(path, text, &outline)?, path, outline, "")
    }

    pub fn new(
        file: File,
        path: &Path,
        outline: Outline,
        prefix: &'static str,
    ) -> Result<Self, Error> {
        Self { file, path: path.to_owned(), outline, prefix }.checked()
    }

    pub fn error(&self, key: &str, message: String) -> Error {
        let key = format!("{}{key}", self.prefix);
        Error::File { path: self.path.clone(), line: self.outline.line_of(&key), key, message }
    }

    pub fn has(&self, key: &str) -> bool {
        self.outline.has(&format!("{}{key}", self.prefix))
    }

    fn profiles(&self) -> &[Profile] {
        self.file.profiles.as_deref().unwrap_or_default()
    }

    /// The top level and each profile, with the start of its keys' paths.
    fn layers(&self) -> impl Iterator<Item = (String, Option<&PoolSettings>, Option<&MaxPods>)> {
        let profiles = self.profiles().iter().enumerate().map(|(index, profile)| {
            (format!("profiles[{index}]."), Some(&profile.pool), profile.max_pods.as_ref())
        });
        [(String::new(), self.file.pool.as_ref(), self.file.max_pods.as_ref())]
            .into_iter()
            .chain(profiles)
    }

    /// Finds the mistakes that no single value shows.
    fn checked(self) -> Result<Self, Error> {
        if self.profiles().len() > MOST_PROFILES {
            return Err(self.error("profiles", format!("there may be at most {MOST_PROFILES}")));
        }
        for (index, Profile { name, .. }) in self.profiles().iter().enumerate() {
            let key = format!("profiles[{index}].name");
            if name.trim().is_empty() || name.contains(char::is_control) {
                return Err(self.error(&key, "a profile's name is one line of text".to_owned()));
            }
            if self.profiles()[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(self.error(&key, format!("an earlier profile is also named {name:?}")));
            }
        }
        for (prefix, pool, max_pods) in self.layers() {
            if let Some((key, message)) = pool.and_then(contradiction) {
                return Err(self.error(&format!("{prefix}pool.{key}"), message.to_owned()));
            }
            if let Some(error) = max_pods.and_then(failure_on_every_type) {
                return Err(self.error(&format!("{prefix}maxPods"), error.to_string()));
            }
        }
        Ok(self)
    }

    pub fn warnings(&self) -> Vec<String> {
        let catch_all = self.profiles().iter().position(|p| p.matches == Match::default());
        let unreachable =
            catch_all.filter(|index| index + 1 < self.profiles().len()).map(|index| {
                let message = "never applies, because an earlier profile matches every node";
                self.error(&format!("profiles[{}]", index + 1), message.to_owned())
            });
        let overridden = self.layers().filter_map(|(prefix, pool, _)| {
            pool?.warm_ips.and(pool?.warm_enis.or(pool?.warm_prefixes))?;
            let message = "overrides the warmEnis or warmPrefixes beside it";
            Some(self.error(&format!("{prefix}pool.warmIps"), message.to_owned()))
        });
        unreachable.into_iter().chain(overridden).map(|warning| warning.to_string()).collect()
    }
}

fn contradiction(pool: &PoolSettings) -> Option<(&'static str, &'static str)> {
    let has_target = pool.warm_ips.or(pool.warm_enis).or(pool.warm_prefixes).is_some();
    if pool.adaptive == Some(has_target) {
        Some((
            "adaptive",
            "a pool is either adaptive or has one of warmIps, warmEnis and warmPrefixes",
        ))
    } else if pool
        .minimum_ips
        .zip(pool.max_ips)
        .is_some_and(|(least, most)| u32::from(least) > most)
    {
        Some(("minimumIps", "is more than maxIps"))
    } else if pool.mode().custom_networking && pool.mode().max_enis == Some(1) {
        Some((
            "maxEnis",
            "leaves no ENI for pods, since the primary carries none with these settings",
        ))
    } else {
        None
    }
}

/// A result of zero or less may hold for the sample alone; a wrong type or function never does.
fn failure_on_every_type(max_pods: &MaxPods) -> Option<ExpressionError> {
    max_pods.evaluate(SAMPLE).err().filter(|error| match error {
        ExpressionError::NotPositive { .. } => {
            matches!(max_pods, MaxPods::Expression(expression) if expression.is_constant())
        }
        _ => true,
    })
}

/// The key that an error is about. The parser places these two kinds at the key itself.
fn culprit<'a>(error: &serde_saphyr::Error, outline: &'a Outline) -> &'a str {
    use serde_saphyr::Error::{SerdeInvalidType, SerdeInvalidValue};
    error.location().map_or("", |at| match error {
        SerdeInvalidType { .. } | SerdeInvalidValue { .. } => outline.key_at(at),
        _ => outline.owner_at(at),
    })
}

/// Text that was pasted from a web page can look right and not be.
fn hidden_cause(text: &str, line: u64) -> &'static str {
    let has_one = (1..).zip(text.lines()).any(|(n, text)| n == line && text.contains('\u{a0}'));
    if has_one {
        " (this line has a no-break space, which YAML does not take for a space)"
    } else {
        ""
    }
}

fn describe(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error::{
        InvalidScalar, NullIntoString, SerdeUnknownField, SerdeUnknownVariant, Unexpected,
    };
    match error {
        SerdeUnknownField { field, expected, .. } => unknown("key", field, expected),
        SerdeUnknownVariant { variant, expected, .. } => unknown("value", variant, expected),
        InvalidScalar { ty: "u16", .. } => "expected a whole number from 0 to 65535".to_owned(),
        InvalidScalar { ty: "u32", .. } => "expected a whole number, not negative".to_owned(),
        InvalidScalar { ty: "boolean", .. } => "expected true or false".to_owned(),
        Unexpected { expected: "mapping start", .. } => {
            "expected keys with values, or {} for none".to_owned()
        }
        Unexpected { expected: "sequence start", .. } => {
            "expected a list, or [] for none".to_owned()
        }
        NullIntoString { .. } => r#"has no value; write "" for an empty one"#.to_owned(),
        other => UserMessageFormatter.format_message(other).replace("a nonzero u32", "1 or more"),
    }
}
