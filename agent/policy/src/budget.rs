//! What one policy, one namespace and one node may cost, and the counting of it.

use std::fmt;

/// The most items that the rules of one policy may list. An item is a peer, an exception, a port or
/// a selector's value.
pub const MAX_ITEMS: usize = 4096;

/// The most items that a node keeps of one namespace's policies.
pub const MAX_NAMESPACE_ITEMS: usize = 50_000;

/// What a policy counts as besides its selector and its rules.
pub const ITEMS_PER_POLICY: usize = 10;

/// What the rules of one namespace's pods may add to the cluster-wide rules of those pods.
pub const NAMESPACE_BUDGET: Usage = Usage { entries: 100_000, classes: 2048, work: 4_000_000 };

/// What all rules of a node may take. The maps hold two generations.
pub const NODE_BUDGET: Usage = Usage { entries: 250_000, classes: 32_000, work: 40_000_000 };

/// A key, a value or a name counts as one item, and as more if it is longer than a label's can be.
pub fn text_items(text: &str) -> usize {
    1 + text.len() / 64
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Entries of the maps for ports and for ranges. Those for single pods and nodes do not count.
    pub entries: usize,
    /// Groups of addresses that the rules can tell apart.
    pub classes: usize,
    /// Steps of the compiler. One is about what it takes to test one label.
    pub work: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Entries,
    Classes,
    Work,
}

impl Usage {
    pub(crate) fn of(self, resource: Resource) -> usize {
        match resource {
            Resource::Entries => self.entries,
            Resource::Classes => self.classes,
            Resource::Work => self.work,
        }
    }

    pub(crate) fn beyond(self, other: Self) -> Self {
        Self {
            entries: self.entries.saturating_sub(other.entries),
            classes: self.classes.saturating_sub(other.classes),
            work: self.work.saturating_sub(other.work),
        }
    }

    /// A resource of which it has more than `limit` does.
    pub(crate) fn excess(self, limit: Self) -> Option<Resource> {
        let mut all = [Resource::Classes, Resource::Entries, Resource::Work].into_iter();
        all.find(|&resource| self.of(resource) > limit.of(resource))
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Entries => "entries",
            Self::Classes => "classes of peers",
            Self::Work => "steps of work",
        })
    }
}

/// A [`Meter`] has passed its limit.
#[derive(Clone, Copy, Debug)]
pub struct Exceeded(pub Resource);

/// Counts what is used, and stops the work at a limit.
pub struct Meter {
    pub used: Usage,
    limit: Usage,
}

impl Meter {
    pub fn new(limit: Usage) -> Self {
        Self { used: Usage::default(), limit }
    }

    pub fn unlimited() -> Self {
        Self::new(Usage { entries: usize::MAX, classes: usize::MAX, work: usize::MAX })
    }

    pub fn work(&mut self, steps: usize) -> Result<(), Exceeded> {
        self.used.work += steps;
        self.used.excess(self.limit).map_or(Ok(()), |resource| Err(Exceeded(resource)))
    }

    pub fn entries(&mut self, count: usize) -> Result<(), Exceeded> {
        self.used.entries += count;
        self.work(count)
    }

    pub fn class(&mut self) -> Result<(), Exceeded> {
        self.used.classes += 1;
        self.work(1)
    }
}
