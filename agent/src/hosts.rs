//! The host names by which the node's pods have found the servers that they call.

use anyhow::Result;
use podlane_abi::{
    Grant, Lookup, NameFinding,
    wide::{Denial, FlowKey, Tuple},
};
use podlane_messages::record::LookupFinding;

use crate::{
    clock,
    datapath::{HostLookups, finding_in},
};

pub struct Hosts(HostLookups);

impl Hosts {
    pub fn open() -> Result<Self> {
        HostLookups::open().map(Self)
    }

    /// The name by which the client has last found the server, and then the others that have led there and
    /// have not expired.
    pub fn names(&self, connection: &Tuple) -> Vec<String> {
        let Some(lookup) = self.0.get(connection.src, connection.dst) else { return Vec::new() };
        let now = clock::second();
        let is_other = |it: &&Grant| {
            it.priority >= Grant::ASKED && it.expires >= now && it.name != lookup.host
        };
        let others = lookup.grants.iter().filter(is_other).map(|grant| grant.name);
        [lookup.host].into_iter().chain(others).filter_map(|name| self.0.text(name)).collect()
    }

    /// Why no domain name has allowed a connection, if one could have.
    pub fn finding(&self, key: &FlowKey, denial: &Denial) -> Option<LookupFinding> {
        let lookup = self.0.get(denial.connection.src, denial.connection.dst);
        describe(finding_in(key), lookup.as_ref().and_then(expiry))
    }
}

/// When the grant has ended that matters most among those which have.
pub fn expiry(lookup: &Lookup) -> Option<u32> {
    let now = clock::second();
    let expired = lookup.grants.iter().filter(|it| it.priority != 0 && it.expires < now);
    expired.max_by_key(|it| (it.priority, it.expires)).map(|it| it.expires)
}

pub fn describe(finding: NameFinding, expiry: Option<u32>) -> Option<LookupFinding> {
    match finding {
        NameFinding::NEVER_ASKED => Some(LookupFinding::NeverAsked),
        NameFinding::OTHER_NAME => Some(LookupFinding::NameNotAllowed),
        NameFinding::EXPIRED => {
            let expired_at = expiry.and_then(|second| clock::time_of(second).ok());
            Some(LookupFinding::AskedTooLongAgo { expired_at })
        }
        _ => None,
    }
}
