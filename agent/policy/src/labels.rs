//! An object's labels, in little memory.
//!
//! Selectors only ask whether keys and values are equal, so only digests of them are kept. The
//! digests have 64 bits and a key that is random for each process, so nobody can choose two labels
//! that collide.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use crate::pool::Pool;

/// How many values are shared as one part. Objects that differ in one label share their other parts.
const PART: usize = 32;

static DIGEST_KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
static PARTS: LazyLock<Mutex<Pool<[Digest]>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(u64);

impl Digest {
    pub fn of(text: &str) -> Self {
        Self(DIGEST_KEY.hash_one(text))
    }
}

/// A clone shares the memory of the original.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels {
    /// In ascending order.
    keys: Arc<[Digest]>,
    /// In the order of their keys.
    values: Arc<[Arc<[Digest]>]>,
}

impl Labels {
    pub(crate) fn get(&self, key: Digest) -> Option<Digest> {
        let place = self.keys.binary_search(&key).ok()?;
        Some(self.values[place / PART][place % PART])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Digest, Digest)> {
        self.keys.iter().copied().zip(self.values.iter().flat_map(|part| part.iter().copied()))
    }

    pub(crate) fn keys(&self) -> &[Digest] {
        &self.keys
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        let mut pairs: Vec<_> =
            labels.iter().map(|(key, value)| (Digest::of(key), Digest::of(value))).collect();
        pairs.sort_unstable();
        let (keys, values): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        let mut parts = PARTS.lock().unwrap_or_else(PoisonError::into_inner);
        Self {
            keys: parts.share(keys),
            values: values.chunks(PART).map(|part| parts.share(part)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hundred(own: &str) -> Labels {
        let common = (1..100).map(|number| (format!("key{number}"), format!("value{number}")));
        common.chain([("name".into(), own.into())]).collect::<BTreeMap<_, _>>().into()
    }

    #[test]
    fn every_label_is_found_by_its_key() {
        let labels = hundred("a");
        for number in 1..100 {
            let found = labels.get(Digest::of(&format!("key{number}")));
            assert_eq!(found, Some(Digest::of(&format!("value{number}"))));
        }
        assert_eq!(labels.get(Digest::of("value1")), None);
    }

    #[test]
    fn objects_that_differ_in_one_label_share_the_rest() {
        let (a, b) = (hundred("a"), hundred("b"));
        assert!(Arc::ptr_eq(&a.keys, &b.keys));
        let parts = a.values.iter().zip(&*b.values);
        assert_eq!(parts.filter(|(a, b)| !Arc::ptr_eq(a, b)).count(), 1);
    }
}
