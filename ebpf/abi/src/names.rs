//! Domain names in network policy.
//!
//! The maps know a name only by its [`NameDigest`]. When a trusted resolver answers a pod, the programs store
//! a [`Lookup`] for each address in the answer. It has a [`Grant`] for each name and wildcard that has led
//! there. A connection that no address rule allows is then allowed if the pod's rule set has an entry for one
//! of those digests, and the entry's [`NameRanks`] come before whatever denies the address.

#[expect(deprecated, reason = "it is the only keyed hash in `core`")]
use core::hash::SipHasher;
use core::{hash::Hasher, net::IpAddr};

use crate::{Addr6, RuleKey, code, layout};

/// The secret from which digests are made, so that nobody can choose a name whose digest is another's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct NameKey(pub [u64; 2]);

/// Stands for a name, or for all the names below one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct NameDigest(pub u64);

impl NameKey {
    /// The digest of `word` followed by the words that `rest` stands for.
    #[inline(never)]
    #[expect(deprecated, reason = "it is the only keyed hash in `core`")]
    pub fn prepend(&self, word: u64, rest: NameDigest) -> NameDigest {
        let mut hasher = SipHasher::new_with_keys(self.0[0], self.0[1]);
        hasher.write_u64(rest.0);
        hasher.write_u64(word);
        NameDigest(hasher.finish())
    }

    /// The digest of a name's words, as [`words_of`] gives them. It begins with the last, so the digest
    /// of every parent is made on the way.
    pub fn digest(&self, words: impl DoubleEndedIterator<Item = u64>) -> NameDigest {
        words.rfold(NameDigest::ROOT, |rest, word| self.prepend(word, rest))
    }
}

/// A label in whole words: its length, its bytes in lower case, and zeros. It has at most 63 bytes.
pub fn words_of(label: &[u8]) -> impl DoubleEndedIterator<Item = u64> + use<> {
    let mut bytes = [0; 64];
    bytes[0] = label.len().to_le_bytes()[0];
    bytes[1..=label.len()].copy_from_slice(label);
    bytes.make_ascii_lowercase();
    (0..=label.len() / 8).map(move |index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}

impl NameDigest {
    pub const ROOT: Self = Self(0);

    /// Stands for the wildcard that matches every name below this one.
    #[must_use]
    pub const fn subdomains(self) -> Self {
        Self(!self.0)
    }

    /// As much of it as fits into a connection's entry in the flow table. The rules have entries for
    /// tags too, so an open connection needs no [`Lookup`].
    pub const fn tag(self) -> u32 {
        (self.0 >> 40) as u32
    }

    pub const fn of_tag(tag: u32) -> Self {
        Self(tag as u64)
    }

    /// The key of a rule set's entries for it, whose values are [`NameRanks`]. One of them covers every
    /// service. Their set is one that no pod has.
    #[inline]
    #[allow(clippy::cast_possible_truncation, reason = "the key has room for 62 bits")]
    pub const fn key(self, generation: u32, set: u32) -> RuleKey {
        let mixed = self.0 ^ (set as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        RuleKey {
            generation,
            set: 1 << 31 | (mixed >> 34) as u32,
            class: mixed as u32,
            service: [0; 4],
        }
    }
}

/// A number for each of the tiers Admin, NetworkPolicy and Baseline.
///
/// In a name's entry, it is the rank of the tier's first rule that has the name, or 0. In the entries of
/// [`Self::reach_set`], it is the last rank that comes before the tier denies or passes a class of addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NameRanks(pub u32);

impl NameRanks {
    /// The bits of each tier. The lowest bit is in none, so [`crate::Ruling::NO_RULES`] has no rank.
    const TIERS: [u32; 3] = [0xfffe_0000, 0x0001_0000, 0x0000_fffe];
    /// The greatest rank of each tier.
    pub const LAST: [u32; 3] = [0x7fff, 1, 0x7fff];

    pub const fn new([admin, network_policy, baseline]: [u32; 3]) -> Self {
        Self(admin << 17 | network_policy << 16 | baseline << 1)
    }

    /// The set that says how far the names of the rule set `set` reach.
    pub const fn reach_set(set: u32) -> u32 {
        1 << 30 | set
    }

    #[inline]
    pub fn is_within(self, reach: Self) -> bool {
        Self::TIERS.iter().any(|tier| (1..=reach.0 & tier).contains(&(self.0 & tier)))
    }
}

/// An address that a pod has looked up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct LookupKey {
    /// The index of the pod's veth. A pod with several goes by the greatest.
    pub pod: u32,
    /// An IPv4 address is mapped, since a pod may ask in either family.
    pub address: Addr6,
}

impl Addr6 {
    /// An IPv6 address as it is, and an IPv4 address as `::ffff:a.b.c.d`.
    #[inline]
    pub fn mapped(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().into(),
            IpAddr::V6(address) => address.into(),
        }
    }
}

/// What a pod has been told of an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Lookup {
    /// The unused ones come last, and are zero.
    pub grants: [Grant; Self::GRANTS],
    /// The name that the pod has asked for last. `HOST_NAMES` may have its text.
    pub host: NameDigest,
    /// The address of the pod's next younger look-up.
    pub next: Addr6,
    /// When its last grant ends.
    pub expires: u32,
    /// Not 0 if an answer has had the address again since it was last the pod's oldest.
    pub is_renewed: u32,
}

impl Lookup {
    pub const GRANTS: usize = 8;
    /// How many a pod may always have.
    pub const GUARANTEED: u32 = 128;
    /// How many a pod may have at most.
    pub const MOST: u32 = 8192;
    /// How many all pods together may have beyond those that they are guaranteed. No pod borrows more
    /// than it leaves to the others.
    pub const POOL: u32 = 32_768;
}

/// Says that a name, or a name below a wildcard, has led to an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Grant {
    pub name: NameDigest,
    /// The last second in which it opens connections.
    pub expires: u32,
    /// Those of a lower priority give way first.
    pub priority: u32,
}

impl Grant {
    /// It is a wildcard over the name that the pod has asked for. A later rule may have it.
    pub const PARENT: u32 = 1;
    /// The pod has asked for this name.
    pub const ASKED: u32 = 2;
    /// One of the pod's rules has it.
    pub const IN_RULE: u32 = 3;
}

/// The words of a name, and zeros after them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct HostName(pub [u64; Self::WORDS]);

impl HostName {
    pub const WORDS: usize = 32;
}

code! {
    /// Why no domain name has allowed a connection. The key of its denial has this in `reserved`.
    NameFinding {
        /// No rule with a name could have.
        NONE = 0, "none";
        NEVER_ASKED = 1, "never-asked";
        EXPIRED = 2, "asked-too-long-ago";
        /// The pod has looked the address up, by a name that no rule allows on that port.
        OTHER_NAME = 3, "name-not-allowed";
    }
}

layout!(NameDigest = 8, LookupKey = 20, Lookup = 160, HostName = 256);
