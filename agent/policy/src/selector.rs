//! Label selectors, and an index that finds which of many match some labels.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
};

use serde::Deserialize;

use crate::{
    budget::{Exceeded, Meter, text_items},
    labels::{Digest, Labels},
};

/// The longest selector that is put into the URL of a request.
const MAX_QUERY_BYTES: usize = 1024;

/// A label selector. One with no requirement matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "Written")]
pub struct Selector(Arc<[Requirement]>);

#[derive(Debug, PartialEq, Eq, Hash)]
struct Requirement {
    written: Expression,
    key: Digest,
    /// In ascending order, each once.
    values: Box<[Digest]>,
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize)]
struct Expression {
    key: Box<str>,
    operator: Operator,
    #[serde(default)]
    values: Box<[Box<str>]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Written {
    match_labels: BTreeMap<Box<str>, Box<str>>,
    match_expressions: Vec<Expression>,
}

impl Selector {
    /// Matches what has all of these labels, as a Service's selector does.
    pub fn of_labels(labels: BTreeMap<String, String>) -> Self {
        let match_labels =
            labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Self::try_from(Written { match_labels, ..Written::default() }).expect("each has one value")
    }
}

impl TryFrom<Written> for Selector {
    type Error = String;

    fn try_from(Written { match_labels, match_expressions }: Written) -> Result<Self, String> {
        let equals =
            |(key, value)| Expression { key, operator: Operator::In, values: Box::new([value]) };
        let all = match_labels.into_iter().map(equals).chain(match_expressions);
        all.map(Requirement::new).collect::<Result<_, _>>().map(Self)
    }
}

impl Requirement {
    fn new(written: Expression) -> Result<Self, String> {
        let takes_values = matches!(written.operator, Operator::In | Operator::NotIn);
        if takes_values == written.values.is_empty() {
            let fault = if takes_values { "needs values" } else { "takes no values" };
            return Err(format!("the operator {:?} {fault}", written.operator));
        }
        let mut values: Vec<_> = written.values.iter().map(|value| Digest::of(value)).collect();
        values.sort_unstable();
        values.dedup();
        Ok(Self { key: Digest::of(&written.key), values: values.into(), written })
    }

    fn matches(&self, labels: &Labels) -> bool {
        let value = labels.get(self.key);
        let is_listed = || value.is_some_and(|value| self.values.binary_search(&value).is_ok());
        match self.written.operator {
            Operator::In => is_listed(),
            Operator::NotIn => !is_listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|requirement| requirement.matches(labels))
    }

    /// A key that everything it matches has, with one of these values.
    pub fn required_label(&self) -> Option<(Digest, &[Digest])> {
        let required = self.0.iter().find(|it| it.written.operator == Operator::In)?;
        Some((required.key, &required.values))
    }

    /// How many items it counts as: one for each value, or for a key that has none.
    pub fn items(&self) -> usize {
        let of = |Expression { key, values, .. }: &Expression| {
            let values: usize = values.iter().map(|value| text_items(value)).sum();
            text_items(key) + values.saturating_sub(1)
        };
        self.0.iter().map(|requirement| of(&requirement.written)).sum()
    }

    /// Its text, if the API server is sure to take that as a request's `labelSelector`. A custom
    /// resource can hold keys and values that no label could have.
    pub fn as_query(&self) -> Option<String> {
        let is_valid = |Expression { key, values, .. }: &Expression| {
            is_label_key(key) && values.iter().all(|value| is_label_name(value))
        };
        let are_valid = self.0.iter().all(|requirement| is_valid(&requirement.written));
        are_valid.then(|| self.to_string()).filter(|text| text.len() <= MAX_QUERY_BYTES)
    }
}

/// Whether `text` has only letters, digits and `inner`, and begins and ends with a letter or a digit.
fn is_word(text: &str, inner: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric();
    text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|letter| is_plain(letter) || inner.contains(letter))
}

fn is_label_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, "-_.")
}

fn is_label_key(text: &str) -> bool {
    let Some((domain, name)) = text.split_once('/') else { return is_label_name(text) };
    domain.len() <= 253
        && !domain.contains(char::is_uppercase)
        && domain.split('.').all(|part| is_word(part, "-"))
        && is_label_name(name)
}

/// As kubectl's `--selector` takes it.
impl fmt::Display for Selector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |Expression { key, operator, values }: &Expression| match (operator, &**values) {
            (Operator::In, [value]) => format!("{key}={value}"),
            (Operator::In, _) => format!("{key} in ({})", values.join(",")),
            (Operator::NotIn, _) => format!("{key} notin ({})", values.join(",")),
            (Operator::Exists, _) => key.to_string(),
            (Operator::DoesNotExist, _) => format!("!{key}"),
        };
        let texts: Vec<_> = self.0.iter().map(|requirement| text(&requirement.written)).collect();
        formatter.write_str(&texts.join(","))
    }
}

/// Distinct selectors, each with a value. Labels are tried only against those that they have a
/// chance to match.
#[derive(Default)]
pub struct SelectorIndex<T> {
    entries: Vec<(Selector, T)>,
    places: HashMap<Selector, usize>,
    /// The selectors that require a label, by its key and its value.
    by_label: BTreeMap<Digest, BTreeMap<Digest, Vec<usize>>>,
    others: Vec<usize>,
}

impl<T> SelectorIndex<T> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Selector, T)> {
        self.entries.iter()
    }

    /// The value of a selector. `new` makes it for one that the index does not have yet.
    pub fn entry(&mut self, selector: &Selector, new: impl FnOnce() -> T) -> &mut T {
        let place = *self.places.entry(selector.clone()).or_insert(self.entries.len());
        if place == self.entries.len() {
            self.entries.push((selector.clone(), new()));
            self.file(selector, place);
        }
        &mut self.entries[place].1
    }

    /// Files a selector under the one of its required labels that the fewest others require.
    fn file(&mut self, selector: &Selector, place: usize) {
        let crowd = |required: &&Requirement| -> usize {
            let by_value = self.by_label.get(&required.key);
            required.values.iter().filter_map(|value| by_value?.get(value)).map(Vec::len).sum()
        };
        let required = selector.0.iter().filter(|other| other.written.operator == Operator::In);
        let Some(rarest) = required.min_by_key(crowd) else { return self.others.push(place) };
        let by_value = self.by_label.entry(rarest.key).or_default();
        for &value in &rarest.values {
            by_value.entry(value).or_default().push(place);
        }
    }

    /// Calls `found` with the value of each selector that matches.
    pub fn find<'a>(
        &'a self,
        labels: &Labels,
        meter: &mut Meter,
        mut found: impl FnMut(&'a T),
    ) -> Result<(), Exceeded> {
        let mut work = 1 + self.by_label.len().min(labels.keys().len());
        let mut try_all = |places: &[usize]| {
            for (selector, value) in places.iter().map(|&place| &self.entries[place]) {
                work += selector.0.len().max(1);
                if selector.matches(labels) {
                    found(value);
                }
            }
        };
        let filed = |&key: &Digest| self.by_label.get(&key)?.get(&labels.get(key)?);
        if self.by_label.len() < labels.keys().len() {
            self.by_label.keys().filter_map(filed).for_each(|places| try_all(places));
        } else {
            labels.keys().iter().filter_map(filed).for_each(|places| try_all(places));
        }
        try_all(&self.others);
        meter.work(work)
    }
}
