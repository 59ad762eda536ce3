//! Legacy iptables, which has no netlink interface. The layouts are those of
//! `linux/netfilter_ipv4/ip_tables.h` and `linux/netfilter_ipv6/ip6_tables.h`.

mod editing;
mod socket;

use std::{collections::BTreeMap, ffi::CStr};

pub use editing::{Extension, add_once, delete};
use podlane_abi::IpFamily;
pub use socket::{is_used, read, read_if_used, table_names};

const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// An entry begins with its conditions. These fields follow, at these distances.
const TARGET_OFFSET: usize = 4;
const NEXT_OFFSET: usize = 6;
/// An entry ends with its counters, before its matches and its target.
const COUNTERS: usize = 16;
/// The size of the head of a match or a target.
const TARGET: usize = 32;

/// A table as the kernel stores it.
pub struct Blob {
    pub family: IpFamily,
    /// For each hook that the table has: the offsets of its chain's first rule, and of its policy.
    pub hooks: [Option<(usize, usize)>; 5],
    pub entries: Vec<u8>,
}

/// An `ipt_entry`, with its target.
pub struct Entry<'a> {
    pub offset: usize,
    pub bytes: &'a [u8],
    /// The bytes between its own fields and its target.
    matches: &'a [u8],
    pub target: &'a str,
    pub options: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The verdict of the standard target. One that is not negative is the offset to jump to.
    pub fn verdict(&self) -> Option<i32> {
        self.options
            .first_chunk()
            .copied()
            .map(i32::from_ne_bytes)
            .filter(|_| self.target.is_empty())
    }

    /// The name and the options of each of its matches.
    pub fn matches(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> {
        let mut rest = self.matches;
        std::iter::from_fn(move || {
            let size = u16::from_ne_bytes(*rest.first_chunk()?);
            let (first, others) = rest.split_at_checked(size.into())?;
            rest = others;
            Some((text(first.get(2..)?)?, first.get(TARGET..)?))
        })
    }

    /// The name of the chain that begins after this entry, if it is such a heading. The table ends
    /// with one too.
    pub fn heading(&self) -> Option<&'a str> {
        text(self.options).filter(|_| self.target == "ERROR")
    }
}

fn text(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}

impl Blob {
    /// The size of an entry's conditions, and that of the entry without its matches and its target.
    fn sizes(&self) -> (usize, usize) {
        self.family.pick((84, 112), (136, 168))
    }

    /// `None` if one is cut short.
    pub fn parse(&self) -> Option<Vec<Entry<'_>>> {
        let (blob, mut entries, mut offset) = (&self.entries, Vec::new(), 0);
        let (conditions, least) = self.sizes();
        while offset < blob.len() {
            let field = |at: usize| {
                Some(usize::from(u16::from_ne_bytes(*blob.get(offset + at..)?.first_chunk()?)))
            };
            let bytes = blob
                .get(offset..offset + field(conditions + NEXT_OFFSET)?)
                .filter(|bytes| bytes.len() >= least)?;
            let (before, target) = bytes.split_at_checked(field(conditions + TARGET_OFFSET)?)?;
            entries.push(Entry {
                offset,
                bytes,
                matches: before.get(least..)?,
                target: text(target.get(2..)?)?,
                options: target.get(TARGET..)?,
            });
            offset += bytes.len();
        }
        Some(entries)
    }

    /// The name of each chain, by the offset of its first rule.
    pub fn chain_starts<'a>(&self, entries: &[Entry<'a>]) -> BTreeMap<usize, &'a str> {
        let built_in =
            self.hooks.iter().zip(BUILT_IN).filter_map(|(hook, name)| Some(((*hook)?.0, name)));
        let own = entries
            .iter()
            .filter_map(|head| Some((head.offset + head.bytes.len(), head.heading()?)));
        built_in.chain(own).collect()
    }
}
