//! Facts about the product, and their comparison with those of the release.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::fs;
use std::path::Path;

use podlane_tests::{Context, Result, ensure, tools};
use serde_json::Value;

/// The JSON fields whose strings come from a fixed list, on which scripts can branch.
const ENUMERATED: [&str; 13] = [
    "cause", "command", "from", "hook", "limit", "owner", "path", "protocol", "services", "state",
    "target", "to", "verdict",
];

/// The facts about each subject. As text, each line is `subject: fact, fact`.
#[derive(Default)]
pub struct Facts(pub BTreeMap<String, BTreeSet<String>>);

impl Facts {
    /// Reads a file of `tests/released`.
    pub fn released(file: &str) -> Result<Self> {
        let path = tools::repository().join("tests/released").join(file);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {file}"))?;
        Self::parse(&text).with_context(|| format!("cannot parse {}", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut facts = Self::default();
        for line in text.lines() {
            let (subject, list) = line.split_once(": ").with_context(|| format!("in {line:?}"))?;
            list.split(", ").for_each(|fact| facts.add(subject, fact));
        }
        ensure!(!facts.0.is_empty(), "there are no facts");
        Ok(facts)
    }

    pub fn add(&mut self, subject: &str, fact: impl Display) {
        self.0.entry(subject.into()).or_default().insert(fact.to_string());
    }

    /// Adds the type of `value` and of everything in it, and the values of enumerated fields.
    pub fn add_json(&mut self, path: &str, value: &Value) {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "number",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        self.add(path, kind);
        let field = path.rsplit('.').next().unwrap_or_default();
        if value.is_string() && ENUMERATED.contains(&field) {
            self.add(path, value);
        }
        for item in value.as_array().into_iter().flatten() {
            self.add_json(&format!("{path}[]"), item);
        }
        for (key, item) in value.as_object().into_iter().flatten() {
            // The keys of these objects are data, and differ from run to run.
            let key = if ["ec2_calls", "tags", "eni_tags"].contains(&field) { "*" } else { key };
            self.add_json(&format!("{path}.{key}"), item);
        }
    }

    /// Describes each fact of `released` that these facts lack.
    pub fn missing_from(&self, released: &Self) -> Vec<String> {
        let compare = |(subject, facts): (&String, &BTreeSet<String>)| match self.0.get(subject) {
            None => Some(format!("{subject} has gone")),
            Some(now) if facts.is_subset(now) => None,
            Some(now) => Some(format!("{subject} lost {:?}, and has {now:?}", facts - now)),
        };
        released.0.iter().filter_map(compare).collect()
    }

    /// Writes the facts to `tmp/observed` in the target folder, from where a release copies them.
    pub fn save(&self, file: &str) -> Result<()> {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("observed");
        fs::create_dir_all(&folder)?;
        Ok(fs::write(folder.join(file), self.to_string())?)
    }

    /// Fails unless these facts include all those in a file of `tests/released`.
    pub fn check(&self, file: &str) -> Result<()> {
        self.save(file)?;
        require_none(file, &self.missing_from(&Self::released(file)?))
    }
}

impl Display for Facts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(subject, facts)| {
            let facts: Vec<_> = facts.iter().map(String::as_str).collect();
            writeln!(formatter, "{subject}: {}", facts.join(", "))
        })
    }
}

/// Fails if there is any difference from `file`, and lists them all.
pub fn require_none(file: &str, differences: &[String]) -> Result<()> {
    ensure!(
        differences.is_empty(),
        "this breaks tests/released/{file}:\n{}",
        differences.join("\n")
    );
    Ok(())
}

#[test]
fn an_addition_is_allowed_and_a_removal_or_a_change_is_reported() -> Result<()> {
    let released = Facts::parse("x.port: integer\nx.state: \"ready\", string")?;
    let differences = |json: &str| {
        let mut now = Facts::default();
        now.add_json("x", &serde_json::from_str(json).expect("the test's JSON is valid"));
        now.missing_from(&released)
    };
    assert_eq!(differences(r#"{"port": 80, "state": "ready", "added": 1}"#), [""; 0]);
    assert_eq!(differences(r#"{"state": "ready"}"#), ["x.port has gone"]);
    assert!(differences(r#"{"port": "80", "state": "ready"}"#)[0].starts_with("x.port lost"));
    assert!(differences(r#"{"port": 80, "state": "Ready"}"#)[0].starts_with("x.state lost"));
    Ok(())
}
