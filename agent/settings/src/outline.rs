//! Where each key of a YAML file stands, so that a mistake can name both its key and its line.

use std::fmt;

use serde::{Deserialize, Deserializer, de};
use serde_saphyr::{Location, Spanned};

/// Every key's path, such as `profiles[0].pool.warmIps`, with its place, in the file's order.
#[derive(Debug, Default)]
pub(crate) struct Outline(Vec<(String, Location)>);

impl Outline {
    /// Empty if `text` is not YAML.
    pub fn of(text: &str) -> Self {
        let keys = serde_saphyr::from_str::<Self>(text).unwrap_or_default().0.into_iter();
        Self(keys.map(|(path, at)| (path.trim_start_matches('.').to_owned(), at)).collect())
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().any(|(path, _)| path == key)
    }

    pub fn top_level(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(path, _)| path.as_str()).filter(|path| !path.contains(['.', '[']))
    }

    /// The last key that starts at or before `at`.
    pub fn key_at(&self, at: Location) -> &str {
        let before = self.0.iter().rfind(|(_, start)| place(start) <= place(&at));
        before.map_or("", |(path, _)| path)
    }

    /// The key of the value that starts at `at`. A mapping starts where its first key does.
    pub fn owner_at(&self, at: Location) -> &str {
        let key = self.key_at(at);
        let starts_here =
            self.0.iter().any(|(path, start)| path == key && place(start) == place(&at));
        let is_parent =
            |path: &str| key.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'));
        let parent = self.0.iter().rfind(|(path, _)| is_parent(path));
        parent.filter(|_| starts_here && !key.ends_with(']')).map_or(key, |(path, _)| path)
    }

    /// The line of `key`, or of its nearest parent that the file has.
    pub fn line_of(&self, key: &str) -> u64 {
        let ancestors = self.0.iter().filter(|(path, _)| key.starts_with(path.as_str()));
        ancestors.max_by_key(|(path, _)| path.len()).map_or(1, |(_, at)| at.line())
    }

    fn add(&mut self, step: &str, at: Location, inner: Self) {
        self.0.push((step.to_owned(), at));
        self.0.extend(inner.0.into_iter().map(|(path, at)| (format!("{step}{path}"), at)));
    }
}

fn place(at: &Location) -> (u64, u64) {
    (at.line(), at.column())
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($visit:ident($type:ty)),*) => {
        $(fn $visit<E>(self, _: $type) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> de::Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML value")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, inner)) = map.next_entry::<Spanned<String>, Self>()? {
            self.add(&format!(".{}", key.value), key.referenced, inner);
        }
        Ok(self)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        let mut index = 0;
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.add(&format!("[{index}]"), item.referenced, item.value);
            index += 1;
        }
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));
}
