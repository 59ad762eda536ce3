//! Creating, attaching, detaching and deleting ENIs, and assigning addresses to them.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use ipnet::{Ipv4Net, Ipv6Net};

use super::groups::Branch;
use super::subnet::{Free, span};
use super::{Cloud, Refusal, attached_to, refuse, resource_id, security_group_id};
use crate::Tags;

#[derive(Clone, PartialEq)]
pub struct Eni {
    pub id: String,
    pub mac: String,
    pub subnet: String,
    pub primary_ip: Ipv4Addr,
    pub addresses: BTreeSet<Ipv4Addr>,
    pub prefixes: BTreeSet<Ipv4Net>,
    pub ipv6: Option<Ipv6Addr>,
    pub ipv6_prefixes: BTreeSet<Ipv6Net>,
    /// EC2 and IMDS then show no IPv4 address. The lab still sets one aside for it.
    pub lacks_ipv4: bool,
    pub interface_type: String,
    pub description: String,
    pub security_groups: Vec<String>,
    pub tracking_timeouts: Tags,
    pub tags: Tags,
    pub attachment: Option<Attachment>,
    pub branch: Option<Branch>,
    created: Instant,
}

#[derive(Clone, PartialEq)]
pub struct Attachment {
    pub id: String,
    /// A number that is unique in the lab, and names the links of this attachment.
    pub serial: u32,
    pub instance: String,
    pub card: usize,
    pub device_index: usize,
    pub delete_on_termination: bool,
    pub phase: Phase,
    /// See [`super::options`].
    pub options: Tags,
}

/// The state of an attachment. An attach or a detach holds the time at which it completes.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Attaching(Instant),
    Attached,
    Detaching(Instant),
}

impl Attachment {
    pub fn is_primary(&self) -> bool {
        (self.card, self.device_index) == (0, 0)
    }

    /// The name of its link in the node, while there is one.
    pub fn link(&self) -> Option<String> {
        let number = if self.is_primary() { 5 } else { 5 + self.serial };
        (!matches!(self.phase, Phase::Attaching(_))).then(|| format!("ens{number}"))
    }
}

impl Eni {
    pub fn all_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        let delegated = self.prefixes.iter().flat_map(|&prefix| span(prefix));
        [self.primary_ip].into_iter().chain(self.addresses.iter().copied()).chain(delegated)
    }

    fn slots(&self) -> usize {
        1 + self.addresses.len() + self.prefixes.len()
    }
}

pub struct NewEni {
    pub subnet: String,
    pub interface_type: String,
    pub description: String,
    pub security_groups: Vec<String>,
    pub tracking_timeouts: Tags,
    pub tags: Tags,
    pub wanted: AddressRequest,
    /// It gets an IPv6 address if its subnet has a range.
    pub wants_ipv6: bool,
}

impl NewEni {
    pub fn in_subnet(id: &str) -> Self {
        Self {
            subnet: id.into(),
            interface_type: "interface".into(),
            description: String::new(),
            security_groups: Vec::new(),
            tracking_timeouts: Tags::new(),
            tags: Tags::new(),
            wanted: AddressRequest::AddressCount(0),
            wants_ipv6: false,
        }
    }
}

/// What one call asks to have assigned.
pub enum AddressRequest {
    AddressCount(usize),
    PrefixCount(usize),
    Addresses(Vec<Ipv4Addr>),
    Prefixes(Vec<Ipv4Net>),
}

/// Addresses and prefixes that one call assigned.
pub type Assigned = (Vec<Ipv4Addr>, Vec<Ipv4Net>);

impl AddressRequest {
    fn slots(&self) -> usize {
        match self {
            Self::AddressCount(count) | Self::PrefixCount(count) => *count,
            Self::Addresses(addresses) => addresses.len(),
            Self::Prefixes(prefixes) => prefixes.len(),
        }
    }

    /// Picks all the requested addresses or none. It takes the lowest free ones, so an address that
    /// was just released is soon assigned again.
    fn pick(self, free: &Free) -> Result<Assigned, Refusal> {
        match self {
            Self::AddressCount(count) if free.0.len() < count => subnet_full(),
            Self::AddressCount(count) => {
                Ok((free.0.iter().copied().take(count).collect(), Vec::new()))
            }
            Self::PrefixCount(count) if free.prefixes().take(count).count() < count => refuse(
                "InsufficientCidrBlocks",
                "The specified subnet does not have enough free cidr blocks to satisfy the request.",
            ),
            Self::PrefixCount(count) => Ok((Vec::new(), free.prefixes().take(count).collect())),
            Self::Addresses(addresses) => {
                match addresses.iter().find(|address| !free.0.contains(address)) {
                    Some(address) => refuse(
                        "InvalidParameterValue",
                        format!("Address {address} is not free in the subnet"),
                    ),
                    None => Ok((addresses, Vec::new())),
                }
            }
            Self::Prefixes(prefixes) => {
                let usable = |prefix: Ipv4Net| {
                    prefix.prefix_len() == 28 && prefix == prefix.trunc() && free.holds(prefix)
                };
                match prefixes.iter().find(|&&prefix| !usable(prefix)) {
                    Some(prefix) => refuse(
                        "InvalidParameterValue",
                        format!("{prefix} is not a free /28 of the subnet"),
                    ),
                    None => Ok((Vec::new(), prefixes)),
                }
            }
        }
    }
}

fn subnet_full<T>() -> Result<T, Refusal> {
    refuse(
        "InsufficientFreeAddressesInSubnet",
        "The specified subnet does not have enough free addresses to satisfy the request.",
    )
}

fn no_prefixes<T>(instance_type: &str) -> Result<T, Refusal> {
    refuse(
        "InvalidParameterValue",
        format!("Prefixes are not supported on instance type {instance_type}"),
    )
}

impl Cloud {
    /// Looks up an ENI. A new one is not found until the lag of descriptions has passed.
    pub fn eni(&mut self, id: &str) -> Result<&mut Eni, Refusal> {
        match self.enis.get_mut(id) {
            Some(eni)
                if eni.created + self.timing.describe_lag <= self.now
                    || eni.attachment.is_some() =>
            {
                Ok(eni)
            }
            _ => refuse(
                "InvalidNetworkInterfaceID.NotFound",
                format!("The networkInterface ID '{id}' does not exist"),
            ),
        }
    }

    pub fn check_security_groups(&self, ids: &[String]) -> Result<(), Refusal> {
        match ids.iter().find(|id| !self.security_groups.contains_key(*id)) {
            Some(id) => {
                refuse("InvalidGroup.NotFound", format!("The security group '{id}' does not exist"))
            }
            None if ids.len() > 5 => {
                refuse("SecurityGroupsPerInterfaceLimitExceeded", "At most 5 security groups")
            }
            None => Ok(()),
        }
    }

    pub fn create(&mut self, mut new: NewEni) -> Result<String, Refusal> {
        let mut free = self.free(self.subnet(&new.subnet)?);
        self.check_security_groups(&new.security_groups)?;
        if new.security_groups.is_empty() {
            new.security_groups.push(security_group_id("default"));
        }
        let Some(primary_ip) = free.0.pop_first() else { return subnet_full() };
        let (addresses, prefixes) =
            new.wanted.pick(&free).or_else(|refusal| match refusal.code.as_str() {
                // Only an assign call has a code of its own for this.
                "InsufficientCidrBlocks" => refuse(
                    "InvalidParameterValue",
                    "There aren't sufficient free Ipv4 addresses or prefixes",
                ),
                _ => Err(refusal),
            })?;
        let serial = self.next_serial();
        let [.., high, low] = serial.to_be_bytes();
        let id = resource_id("eni", serial);
        let range = self.subnet(&new.subnet)?.ipv6.filter(|_| new.wants_ipv6);
        let own = |range: Ipv6Net| range.network().to_bits() | u128::from(primary_ip.to_bits());
        let eni = Eni {
            ipv6: range.map(own).map(Ipv6Addr::from_bits),
            ipv6_prefixes: BTreeSet::new(),
            lacks_ipv4: false,
            id: id.clone(),
            mac: format!("02:e1:00:00:{high:02x}:{low:02x}"),
            subnet: new.subnet,
            primary_ip,
            addresses: addresses.into_iter().collect(),
            prefixes: prefixes.into_iter().collect(),
            interface_type: new.interface_type,
            description: new.description,
            security_groups: new.security_groups,
            tracking_timeouts: new.tracking_timeouts,
            tags: new.tags,
            attachment: None,
            branch: None,
            created: self.now,
        };
        self.enis.insert(id.clone(), eni);
        Ok(id)
    }

    pub fn assign(&mut self, id: &str, wanted: AddressRequest) -> Result<Assigned, Refusal> {
        let eni = self.eni(id)?.clone();
        // A detached ENI has no limit yet: it is checked when it is attached.
        if let Some(attachment) = &eni.attachment {
            let limits = self.instance(&attachment.instance)?.limits;
            if matches!(wanted, AddressRequest::PrefixCount(_) | AddressRequest::Prefixes(_))
                && !limits.takes_prefixes()
            {
                return no_prefixes(limits.name);
            }
            if eni.slots().saturating_add(wanted.slots()) > limits.ips_per_eni {
                return refuse(
                    "PrivateIpAddressLimitExceeded",
                    "Number of private addresses will exceed limit.",
                );
            }
        }
        let grant = wanted.pick(&self.free(self.subnet(&eni.subnet)?))?;
        let eni = self.eni(id)?;
        eni.addresses.extend(&grant.0);
        eni.prefixes.extend(&grant.1);
        Ok(grant)
    }

    pub fn unassign(
        &mut self,
        id: &str,
        addresses: &[Ipv4Addr],
        prefixes: &[Ipv4Net],
    ) -> Result<(), Refusal> {
        let eni = self.eni(id)?;
        if !addresses.iter().all(|address| eni.addresses.contains(address))
            || !prefixes.iter().all(|prefix| eni.prefixes.contains(prefix))
        {
            let message =
                format!("Some of the specified addresses are not assigned to interface {id}");
            return refuse("InvalidParameterValue", message);
        }
        eni.addresses.retain(|address| !addresses.contains(address));
        eni.prefixes.retain(|prefix| !prefixes.contains(prefix));
        Ok(())
    }

    /// The caller must have checked that the ENI exists.
    pub fn attach(
        &mut self,
        id: &str,
        to: &str,
        card: usize,
        device_index: usize,
    ) -> Result<&mut Attachment, Refusal> {
        let (eni, instance) = (&self.enis[id], self.instance(to)?);
        let limits = instance.limits;
        let on_card: Vec<_> = (attached_to(&self.enis, to).into_iter())
            .filter_map(|other| other.attachment.as_ref().filter(|at| at.card == card))
            .collect();
        if eni.attachment.is_some() {
            return refuse("InvalidNetworkInterface.InUse", format!("Interface: [{id}] in use."));
        }
        if self.subnets[&eni.subnet].zone != instance.zone {
            let message = "You may not attach a network interface to an instance if they are not in the same availability zone";
            return refuse("InvalidParameterCombination", message);
        }
        if card >= limits.network_cards {
            return refuse(
                "InvalidParameterValue",
                format!("{} has no network card {card}", limits.name),
            );
        }
        if on_card.iter().any(|other| other.device_index == device_index) {
            let message = format!(
                "Instance '{to}' already has an interface attached at device index '{device_index}'."
            );
            return refuse("InvalidParameterValue", message);
        }
        if on_card.len() >= limits.enis_per_card {
            let message = format!(
                "Interface count {} exceeds the limit for {}",
                on_card.len() + 1,
                limits.name
            );
            return refuse("AttachmentLimitExceeded", message);
        }
        if eni.slots() > limits.ips_per_eni {
            let message = format!("Interface {id} has more addresses than {} allows", limits.name);
            return refuse("InvalidInterface.IpAddressLimitExceeded", message);
        }
        if !eni.prefixes.is_empty() && !limits.takes_prefixes() {
            return no_prefixes(limits.name);
        }
        let serial = self.next_serial();
        let attachment = Attachment {
            id: resource_id("eni-attach", serial),
            serial,
            instance: to.into(),
            card,
            device_index,
            delete_on_termination: false,
            options: Tags::new(),
            phase: Phase::Attaching(self.now + self.timing.attach),
        };
        Ok(self.enis.get_mut(id).expect("it was just read").attachment.insert(attachment))
    }

    pub fn eni_by_attachment(&self, id: &str) -> Result<&Eni, Refusal> {
        match self.enis.values().find(|eni| eni.attachment.as_ref().is_some_and(|at| at.id == id)) {
            Some(eni) => Ok(eni),
            None => refuse(
                "InvalidAttachmentID.NotFound",
                format!("Interface attachment '{id}' does not exist"),
            ),
        }
    }

    pub fn detach(&mut self, id: &str, due: Instant) -> Result<(), Refusal> {
        match &mut self.eni(id)?.attachment {
            Some(attachment) if attachment.is_primary() => refuse(
                "OperationNotPermitted",
                "The network interface at device index 0 cannot be detached.",
            ),
            Some(Attachment { phase: Phase::Detaching(_), .. }) | None => Ok(()),
            Some(attachment) => {
                attachment.phase = Phase::Detaching(due);
                Ok(())
            }
        }
    }

    pub fn delete(&mut self, id: &str) -> Result<(), Refusal> {
        if self.eni(id)?.attachment.is_some() {
            return refuse(
                "InvalidParameterValue",
                format!("Network interface '{id}' is currently in use."),
            );
        }
        self.enis.remove(id);
        Ok(())
    }
}
