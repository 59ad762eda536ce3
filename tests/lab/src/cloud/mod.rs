//! The state of the simulated account, and the rules that EC2 enforces on it. No I/O.

mod eni;
mod groups;
mod instance_type;
mod ipv6;
pub mod options;
mod outside;
mod routes;
mod subnet;

use std::collections::{BTreeMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ipnet::Ipv4Net;

pub use self::eni::{AddressRequest, Attachment, Eni, NewEni, Phase};
pub use self::groups::Allow;
pub use self::instance_type::InstanceType;
pub use self::routes::{GATEWAY_SERVICES, NatGateway};
pub use self::subnet::Subnet;
use crate::{CLUSTER_NAME, NodeSpec, Spec, Tags};

pub const ACCOUNT: &str = "111122223333";
pub const VPC_ID: &str = "vpc-0a1b2c3d4e5f60718";

/// An error as EC2 reports it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{code}: {message}")]
pub struct Refusal {
    pub code: String,
    pub message: String,
}

pub fn refuse<T>(code: &str, message: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal { code: code.into(), message: message.into() })
}

/// The id of the subnet of this name, in any lab.
pub fn subnet_id(name: &str) -> String {
    resource_id("subnet", name)
}

/// The id of the security group of this name, in any lab.
pub fn security_group_id(name: &str) -> String {
    resource_id("sg", name)
}

/// Ids are hashes, so that their order says nothing about their age.
pub fn resource_id(kind: &str, seed: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    (kind, seed).hash(&mut hasher);
    format!("{kind}-0{:016x}", hasher.finish())
}

pub struct Instance {
    pub id: String,
    pub name: String,
    pub limits: InstanceType,
    pub zone: String,
    pub primary_ip: Ipv4Addr,
    pub tags: Tags,
    pub launched_at: jiff::Timestamp,
    /// The time whose state its IMDS keeps serving, while that is frozen.
    pub imds_frozen: Option<Instant>,
    pub imds_broken: bool,
    pub imds_hops: u8,
    pub imds_needs_token: bool,
    pub imds_unnumbered: bool,
}

pub type Enis = BTreeMap<String, Eni>;

pub struct Timing {
    pub imds_lag: Duration,
    pub describe_lag: Duration,
    pub attach: Duration,
    pub detach: Duration,
    pub branch_cooldown: Duration,
}

pub struct Cloud {
    pub ranges: Vec<Ipv4Net>,
    pub has_ipv6: bool,
    pub subnets: BTreeMap<String, Subnet>,
    /// The security groups' names, by their ids.
    pub security_groups: BTreeMap<String, String>,
    /// By their ids, for the groups that admit less than everything.
    pub group_rules: BTreeMap<String, Vec<Allow>>,
    /// The VPC resource controller does nothing.
    pub is_controller_stalled: bool,
    /// Where branches are made, if not in their trunk's subnet.
    branch_subnet: Option<String>,
    pub instances: Vec<Instance>,
    pub enis: Enis,
    /// Addresses that a VPC route sends to an ENI.
    pub routes: BTreeMap<IpAddr, String>,
    /// By the name of the subnet that each is in.
    pub nat_gateways: BTreeMap<String, NatGateway>,
    pub timing: Timing,
    pub now: Instant,
    /// Earlier states, oldest first, for the readers that lag.
    history: VecDeque<Snapshot>,
    serial: u32,
    ipv6_prefixes_assigned: usize,
}

pub struct Snapshot {
    since: Instant,
    pub enis: Enis,
    pub ranges: Vec<Ipv4Net>,
}

impl Cloud {
    /// The VPC of `spec`, with no instance yet.
    pub fn new(spec: &Spec, now: Instant) -> Result<Self> {
        let groups = spec.security_groups.iter().map(String::as_str).chain(["default", "nodes"]);
        let mut cloud = Self {
            ranges: vec!["10.0.0.0/16".parse()?],
            has_ipv6: spec.ip_family.has_ipv6(),
            subnets: BTreeMap::new(),
            security_groups: groups.map(|name| (security_group_id(name), name.into())).collect(),
            group_rules: BTreeMap::new(),
            is_controller_stalled: false,
            branch_subnet: None,
            instances: Vec::new(),
            enis: Enis::new(),
            routes: BTreeMap::new(),
            nat_gateways: BTreeMap::new(),
            timing: Timing {
                imds_lag: Duration::from_millis(500),
                describe_lag: Duration::ZERO,
                attach: Duration::from_millis(300),
                detach: Duration::from_secs(1),
                branch_cooldown: Duration::from_mins(1),
            },
            now,
            history: VecDeque::new(),
            serial: 0,
            ipv6_prefixes_assigned: 0,
        };
        for subnet in &spec.subnets {
            cloud.add_subnet(subnet)?;
        }
        spec.subnets.iter().try_for_each(|subnet| cloud.add_nat_gateway_for(subnet))?;
        cloud.advance(now);
        Ok(cloud)
    }

    /// Starts an instance with its primary ENI.
    pub fn launch(&mut self, node: &NodeSpec) -> Result<()> {
        ensure!(self.node(&node.name).is_err(), "there is already a node named {}", node.name);
        let limits = InstanceType::named(&node.instance_type).with_context(|| {
            let known = InstanceType::ALL.map(|known| known.name).join(", ");
            format!("unknown instance type {}; the lab knows {known}", node.instance_type)
        })?;
        let mut primary = NewEni::in_subnet(&subnet_id(&node.subnet));
        primary.security_groups = vec![security_group_id("nodes")];
        // As a launch template might, this shortens a timeout of five days.
        if limits.takes_prefixes() && limits.tcp_timeout > 86_400 {
            primary.tracking_timeouts.insert("TcpEstablishedTimeout".into(), "86400".into());
        }
        primary.wants_ipv6 = true;
        let owned = (format!("kubernetes.io/cluster/{CLUSTER_NAME}"), "owned".to_owned());
        primary.tags.extend([owned.clone()]);
        let eni = self.create(primary)?;
        let mut tags = node.tags.clone();
        tags.insert("Name".into(), node.name.clone());
        tags.extend([owned]);
        let id = resource_id("i", &node.name);
        self.instances.push(Instance {
            id: id.clone(),
            name: node.name.clone(),
            limits,
            zone: self.subnets[&self.enis[&eni].subnet].zone.clone(),
            primary_ip: self.enis[&eni].primary_ip,
            tags,
            launched_at: jiff::Timestamp::now()
                - jiff::SignedDuration::from_hours(if node.is_new { 0 } else { 24 }),
            imds_frozen: None,
            imds_broken: false,
            imds_hops: 1,
            imds_needs_token: true,
            imds_unnumbered: false,
        });
        let attachment = self.attach(&eni, &id, 0, 0)?;
        attachment.phase = Phase::Attached;
        attachment.delete_on_termination = true;
        // However far a reader lags, an instance has had its primary ENI from the start.
        for snapshot in &mut self.history {
            snapshot.enis.insert(eni.clone(), self.enis[&eni].clone());
        }
        Ok(())
    }

    /// Moves the clock, completes the attaches and detaches that are due, and remembers the state.
    pub fn advance(&mut self, now: Instant) {
        self.now = now;
        for eni in self.enis.values_mut() {
            let Some(attachment) = &mut eni.attachment else { continue };
            match attachment.phase {
                Phase::Attaching(due) if due <= now => attachment.phase = Phase::Attached,
                Phase::Detaching(due) if due <= now => eni.attachment = None,
                _ => {}
            }
        }
        if self
            .history
            .back()
            .is_none_or(|last| last.enis != self.enis || last.ranges != self.ranges)
        {
            self.history.push_back(Snapshot {
                since: now,
                enis: self.enis.clone(),
                ranges: self.ranges.clone(),
            });
        }
        let oldest_read = (self.instances.iter().filter_map(|instance| instance.imds_frozen))
            .fold(self.ago(Duration::from_mins(10)), Instant::min);
        while self.history.get(1).is_some_and(|next| next.since < oldest_read) {
            self.history.pop_front();
        }
    }

    /// Returns a time in the past. If the machine booted after that, it returns the oldest on
    /// record.
    fn ago(&self, lag: Duration) -> Instant {
        self.now.checked_sub(lag).unwrap_or(self.history[0].since)
    }

    fn as_of(&self, moment: Instant) -> &Snapshot {
        self.history.iter().rfind(|snapshot| snapshot.since <= moment).unwrap_or(&self.history[0])
    }

    /// The ENIs as EC2's describe calls see them.
    pub fn described(&self) -> &Enis {
        if self.timing.describe_lag.is_zero() {
            &self.enis
        } else {
            &self.as_of(self.ago(self.timing.describe_lag)).enis
        }
    }

    /// The state as an instance's IMDS sees it.
    pub fn seen_by_imds(&self, instance: &Instance) -> &Snapshot {
        self.as_of(instance.imds_frozen.unwrap_or_else(|| self.ago(self.timing.imds_lag)))
    }

    pub fn node(&self, name: &str) -> Result<&Instance> {
        self.instances
            .iter()
            .find(|instance| instance.name == name)
            .with_context(|| format!("no node is named {name}"))
    }

    pub fn instance(&self, id: &str) -> Result<&Instance, Refusal> {
        match self.instances.iter().find(|instance| instance.id == id) {
            Some(instance) => Ok(instance),
            None => refuse(
                "InvalidInstanceID.NotFound",
                format!("The instance ID '{id}' does not exist"),
            ),
        }
    }

    /// The instance that a packet from `address` came from.
    pub fn sender(&self, address: Ipv4Addr) -> Option<&Instance> {
        let eni = self.enis.values().find(|eni| eni.all_addresses().any(|own| own == address))?;
        self.instance(&eni.attachment.as_ref()?.instance).ok()
    }

    fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }
}

/// An instance's ENIs, by network card and device index.
pub fn attached_to<'a>(enis: &'a Enis, instance: &str) -> Vec<&'a Eni> {
    let mut found: Vec<_> = enis
        .values()
        .filter(|eni| eni.attachment.as_ref().is_some_and(|at| at.instance == instance))
        .collect();
    found.sort_by_key(|eni| eni.attachment.as_ref().map(|at| (at.card, at.device_index)));
    found
}
