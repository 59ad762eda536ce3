//! Every Service and slice, indexed so that a change costs in proportion to what it touches.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use podlane_abi::{IpFamily, wide::FrontendKey};

use super::{
    backends::{self, Locality},
    service::{FrontendKind, Service},
    slice::Slice,
};
use crate::{
    cluster::watch::{Change, Name},
    datapath::Target,
};

#[derive(Default)]
pub struct Catalog {
    pub services: BTreeMap<Name, Service>,
    slices: BTreeMap<Name, Slice>,
    /// A Service, and one of its slices.
    members: BTreeSet<(Name, Name)>,
    claims: BTreeSet<(FrontendKey, FrontendKind, Name)>,
    /// How many Services have each address.
    addresses: BTreeMap<IpAddr, u32>,
    pub stale: Stale,
}

/// What has changed since the maps were last written.
#[derive(Default)]
pub struct Stale {
    pub services: BTreeSet<Name>,
    pub frontends: BTreeSet<FrontendKey>,
    pub addresses: BTreeSet<IpAddr>,
}

/// A change as single objects, without those that are as they were.
fn differences<T: PartialEq>(
    change: Change<T>,
    known: &BTreeMap<Name, T>,
) -> Vec<(Name, Option<T>)> {
    let mut changes = match change {
        Change::One(name, new) => vec![(name, new)],
        Change::All(all) => {
            let gone = known.keys().filter(|&name| !all.contains_key(name));
            let gone: Vec<_> = gone.map(|name| (name.clone(), None)).collect();
            all.into_iter().map(|(name, new)| (name, Some(new))).chain(gone).collect()
        }
    };
    changes.retain(|(name, new)| known.get(name) != new.as_ref());
    changes
}

impl Catalog {
    pub fn change_services(&mut self, change: Change<Service>) {
        for (name, new) in differences(change, &self.services) {
            if let Some(old) = self.services.remove(&name) {
                self.index(&name, &old, false);
            }
            if let Some(new) = new {
                self.index(&name, &new, true);
                self.services.insert(name, new);
            }
        }
    }

    fn index(&mut self, name: &Name, service: &Service, is_there: bool) {
        self.stale.services.insert(name.clone());
        for (key, kind, _) in service.frontends().filter(|_| !service.is_foreign) {
            let claim = (key, kind, name.clone());
            let _ = if is_there { self.claims.insert(claim) } else { self.claims.remove(&claim) };
            self.stale.frontends.insert(key);
        }
        for &(_, address) in &service.addresses {
            let users = self.addresses.remove(&address).unwrap_or(0);
            let users = if is_there { users + 1 } else { users - 1 };
            self.addresses.extend((users > 0).then_some((address, users)));
            self.stale.addresses.insert(address);
        }
    }

    pub fn change_slices(&mut self, change: Change<Slice>) {
        for (name, new) in differences(change, &self.slices) {
            if let Some(old) = self.slices.remove(&name) {
                self.touch(&old.service);
                self.members.remove(&(old.service, name.clone()));
            }
            if let Some(new) = new {
                self.touch(&new.service);
                self.members.insert((new.service.clone(), name.clone()));
                self.slices.insert(name, new);
            }
        }
    }

    fn touch(&mut self, name: &Name) {
        if let Some(service) = self.services.get(name) {
            self.stale.frontends.extend(service.frontends().map(|(key, ..)| key));
            self.stale.services.insert(name.clone());
        }
    }

    pub fn touch_frontends(&mut self) {
        self.stale.frontends.extend(self.claims.iter().map(|&(key, ..)| key));
    }

    pub fn touch_addresses(&mut self) {
        self.stale.addresses.extend(self.addresses.keys());
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.contains_key(&address)
    }

    pub fn slices_of(&self, service: &Name) -> Vec<&Slice> {
        let members = self.members.range((service.clone(), Name::default())..);
        members
            .take_while(|(owner, _)| owner == service)
            .map(|(_, slice)| &self.slices[slice])
            .collect()
    }

    /// The Service that has the best claim to a frontend.
    pub fn claim(&self, key: FrontendKey) -> Option<(FrontendKind, &Name)> {
        let first = self.claims.range((key, FrontendKind::ClusterIp, Name::default())..).next();
        first.filter(|claim| claim.0 == key).map(|(_, kind, name)| (*kind, name))
    }

    pub fn count_endpoints(&self, key: FrontendKey) -> usize {
        let slices = self.claim(key).map(|(_, name)| self.slices_of(name)).unwrap_or_default();
        slices.iter().map(|slice| slice.endpoints.len()).sum()
    }

    pub fn target(&self, key: FrontendKey, here: &Locality) -> Option<Target> {
        let (kind, name) = self.claim(key)?;
        let service = &self.services[name];
        Some(backends::target(
            name,
            service,
            (kind, IpFamily::of(key.address)),
            service.port_at(key)?,
            &self.slices_of(name),
            here,
        ))
    }
}
