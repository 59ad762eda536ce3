//! Lists and watches. Each object is cut down at once to the little that podlane uses of it, and each
//! watch knows whether it is current.

mod collection;
mod follower;
mod header;
mod health;
mod list;
mod registry;
mod request;

use std::{collections::BTreeMap, sync::Arc};

pub use collection::Collection;
use futures::stream::BoxStream;
pub use health::WatchHandle;
use kube::api::ObjectMeta;
pub use registry::WatchRegistry;
pub use request::{Failure, MERGE_PATCH, get, list_once, write};

/// `namespace/name`, or the name alone for an object of the whole cluster.
pub type Name = Arc<str>;

/// The changes of a collection. The first is [`Change::All`], and the stream never ends.
pub type Changes<T> = BoxStream<'static, Change<T>>;

pub enum Change<T> {
    /// Every object that there is.
    All(BTreeMap<Name, T>),
    /// `None` if it has gone, cannot be read, or is of no interest.
    One(Name, Option<T>),
}

impl<T> Change<T> {
    pub fn apply(self, known: &mut BTreeMap<Name, T>) {
        match self {
            Self::All(all) => *known = all,
            Self::One(name, Some(new)) => drop(known.insert(name, new)),
            Self::One(name, None) => drop(known.remove(&name)),
        }
    }

    /// An object for which `keep` returns nothing counts as gone.
    pub fn filter_map<U>(self, mut keep: impl FnMut(&Name, T) -> Option<U>) -> Change<U> {
        match self {
            Self::All(all) => {
                let kept =
                    all.into_iter().filter_map(|(name, it)| keep(&name, it).map(|it| (name, it)));
                Change::All(kept.collect())
            }
            Self::One(name, object) => {
                let kept = object.and_then(|object| keep(&name, object));
                Change::One(name, kept)
            }
        }
    }
}

pub fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.labels.as_ref()?.get(key).map(String::as_str)
}

#[cfg(test)]
mod tests;
