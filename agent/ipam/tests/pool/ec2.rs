//! A strict, stateful stand-in for one instance's view of EC2. The benchmark uses it too.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use ipnet::Ipv4Net;
use podlane_ipam::{
    Action, Amount, Attachment, EnaExpress, EniId, EniOption, EniView, Failure, Instance, Limits,
    Mac, Millis, NewEni, Outcome, PrimaryEni, Reply, SubnetId, SubnetView, TrackingTimeouts,
};

const DETACH_TIME: Millis = 2000;

/// The rows of a file of figures, by column name.
pub fn rows(csv: &str) -> Vec<BTreeMap<&str, &str>> {
    let mut lines = csv.lines().map(|line| line.split(','));
    let header = lines.next().unwrap();
    lines.map(|cells| header.clone().zip(cells).collect()).collect()
}

pub fn limits(instance_type: &str) -> Limits {
    let rows = rows(include_str!("../data/instance-limits.csv"));
    let row = rows.iter().find(|row| row["type"] == instance_type).unwrap();
    Limits {
        enis: row["enis_on_default_card"].parse().unwrap(),
        ips_per_eni: row["ips_per_eni"].parse().unwrap(),
        network_card: 0,
        prefixes: row["hypervisor"] != "xen",
        vcpus: row["vcpus"].parse().unwrap(),
        memory_mib: row["memory_mib"].parse().unwrap(),
    }
}

pub fn addresses(block: Ipv4Net) -> impl Iterator<Item = Ipv4Addr> {
    ipnet::Ipv4AddrRange::new(block.network(), block.broadcast())
}

pub struct Subnet {
    pub range: Ipv4Net,
    pub tags: BTreeMap<String, String>,
    /// Addresses that the rest of the VPC holds.
    pub foreign: BTreeSet<Ipv4Addr>,
}

pub struct Ec2 {
    pub instance: Instance,
    pub subnets: BTreeMap<SubnetId, Subnet>,
    pub enis: BTreeMap<EniId, EniView>,
    detached_at: BTreeMap<EniId, Millis>,
    tokens: BTreeMap<String, (NewEni, EniView)>,
    serial: u32,
}

impl Ec2 {
    /// An instance in `subnet-main`, which is `range`.
    pub fn launch(instance_type: &str, range: &str) -> Self {
        let subnet: Ipv4Net = range.parse().unwrap();
        let primary = PrimaryEni {
            id: "eni-1".parse().unwrap(),
            mac: Mac([2, 0, 0, 0, 0, 1]),
            address: addresses(subnet).nth(4).unwrap(),
            subnet_id: "subnet-main".parse().unwrap(),
            subnet,
        };
        let instance = Instance {
            launched_at: None,
            features: None,
            other_cards: Vec::new(),
            ipv6: podlane_ipam::Ipv6Facts::default(),
            id: "i-1".to_owned(),
            instance_type: instance_type.to_owned(),
            region: "us-west-2".to_owned(),
            zone: "us-west-2a".to_owned(),
            vpc_id: "vpc-1".to_owned(),
            vpc_ranges: vec![subnet],
            primary,
            tags: BTreeMap::new(),
            limits: limits(instance_type),
        };
        let mut ec2 = Self {
            instance,
            subnets: BTreeMap::new(),
            enis: BTreeMap::new(),
            detached_at: BTreeMap::new(),
            tokens: BTreeMap::new(),
            serial: 0,
        };
        ec2.add_subnet("subnet-main", range, &[]);
        let primary = ec2.add_eni(&[]).unwrap();
        ec2.attach(&primary, 0).unwrap();
        ec2
    }

    pub fn add_subnet(&mut self, id: &str, range: &str, tags: &[(&str, &str)]) {
        let subnet =
            Subnet { range: range.parse().unwrap(), tags: map(tags), foreign: BTreeSet::new() };
        self.subnets.insert(id.parse().unwrap(), subnet);
    }

    /// Creates an ENI in the instance's subnet, as somebody else would.
    pub fn add_eni(&mut self, tags: &[(&str, &str)]) -> Result<EniId, Failure> {
        let new = NewEni {
            token: format!("outside-{}", self.serial),
            subnet: self.instance.primary.subnet_id.clone(),
            security_groups: vec!["sg-nodes".parse().unwrap()],
            tracking: TrackingTimeouts::default(),
            amount: Amount::Addresses(0),
            with_ipv6_prefix: false,
            tags: map(tags),
            created_at: 0,
        };
        Ok(self.create(&new)?.id)
    }

    pub fn attached(&self) -> impl Iterator<Item = &EniView> {
        self.enis.values().filter(|eni| eni.attachment.is_some())
    }

    /// The secondary addresses of the attached ENIs, those in prefixes included.
    pub fn pool(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.attached().flat_map(|eni| &eni.blocks).copied().flat_map(addresses)
    }

    /// A subnet's free addresses, lowest first.
    pub fn free(&self, id: &SubnetId) -> impl Iterator<Item = Ipv4Addr> + use<> {
        let (range, taken) = (self.subnets[id].range, self.taken(id));
        addresses(range).filter(move |address| !taken.contains(address))
    }

    fn taken(&self, id: &SubnetId) -> BTreeSet<Ipv4Addr> {
        let subnet = &self.subnets[id];
        let enis = self.enis.values().filter(|eni| eni.subnet_id == *id);
        let on_enis = enis
            .flat_map(|eni| eni.blocks.iter().copied().flat_map(addresses).chain([eni.address]));
        let reserved = addresses(subnet.range).take(4).chain([subnet.range.broadcast()]);
        on_enis.chain(reserved).chain(subnet.foreign.iter().copied()).collect()
    }

    pub fn apply(&mut self, action: &Action, now: Millis) -> Outcome {
        match action {
            Action::DescribeEnis => return Ok(Reply::Enis(self.attached().cloned().collect())),
            Action::DescribeSubnets => return Ok(Reply::Subnets(self.describe_subnets())),
            Action::FindStrays { tag, value } => {
                let found =
                    |eni: &&EniView| eni.attachment.is_none() && eni.tags.get(tag) == Some(value);
                return Ok(Reply::Strays(self.enis.values().filter(found).cloned().collect()));
            }
            Action::Assign { eni, amount } => {
                return self.assign(eni, *amount).map(Reply::Assigned);
            }
            Action::Create(new) => {
                return self.create(new).map(|eni| Reply::Created(Box::new(eni)));
            }
            Action::Attach { eni, device_index, options } => {
                let attachment = self.attach(eni, *device_index)?;
                self.eni(eni)?.express = options.express;
                return Ok(Reply::Attached(attachment));
            }
            Action::SetOption { eni, option } => match *option {
                EniOption::Express(express) => self.eni(eni)?.express = express,
                EniOption::Tracking(timeouts) => self.eni(eni)?.tracking = timeouts,
            },
            Action::Unassign { eni, blocks } => {
                let eni = self.eni(eni)?;
                if !blocks.iter().all(|block| eni.blocks.contains(block)) {
                    return Err(Failure::NotFound);
                }
                eni.blocks.retain(|block| !blocks.contains(block));
            }
            Action::DeleteOnTermination { eni, attachment } => {
                let found = self.eni(eni)?.attachment.as_mut().filter(|a| a.id == *attachment);
                found.ok_or(Failure::NotFound)?.delete_on_termination = true;
            }
            Action::Tag { eni, tags } => self.eni(eni)?.tags.extend(tags.clone()),
            Action::SetSecurityGroups { eni, groups } => {
                self.eni(eni)?.security_groups.clone_from(groups);
            }
            Action::Detach { eni, attachment } => {
                self.eni(eni)?
                    .attachment
                    .take_if(|a| a.id == *attachment)
                    .ok_or(Failure::NotFound)?;
                self.detached_at.insert(eni.clone(), now);
            }
            Action::Delete { eni } => {
                let detaching = self.detached_at.get(eni).is_some_and(|at| now < at + DETACH_TIME);
                if self.eni(eni)?.attachment.is_some() || detaching {
                    return Err(Failure::InUse);
                }
                self.enis.remove(eni);
            }
        }
        Ok(Reply::Done)
    }

    pub fn eni(&mut self, id: &EniId) -> Result<&mut EniView, Failure> {
        self.enis.get_mut(id).ok_or(Failure::NotFound)
    }

    fn describe_subnets(&self) -> Vec<SubnetView> {
        let view = |(id, subnet): (&SubnetId, &Subnet)| SubnetView {
            id: id.clone(),
            range: subnet.range,
            free: subnet.range.hostmask().to_bits() + 1
                - u32::try_from(self.taken(id).len()).unwrap(),
            tags: subnet.tags.clone(),
        };
        self.subnets.iter().map(view).collect()
    }

    pub fn assign(&mut self, id: &EniId, amount: Amount) -> Result<Vec<Ipv4Net>, Failure> {
        let slots = self.instance.limits.slots_per_eni() as usize;
        let (Amount::Addresses(n) | Amount::Prefixes(n)) = amount;
        let eni = self.eni(id)?;
        if eni.blocks.len() + n as usize > slots {
            return Err(Failure::EniFull);
        }
        let subnet = eni.subnet_id.clone();
        let (length, failure) = match amount {
            Amount::Addresses(_) => (32, Failure::SubnetFull),
            Amount::Prefixes(_) => (28, Failure::NoFreePrefix),
        };
        assert!(length == 32 || self.instance.limits.prefixes, "this type takes no prefixes");
        let taken = self.taken(&subnet);
        let is_free = |block: &Ipv4Net| addresses(*block).all(|address| !taken.contains(&address));
        let candidates = self.subnets[&subnet].range.subnets(length).unwrap();
        let blocks: Vec<_> = candidates.filter(is_free).take(n as usize).collect();
        if blocks.len() < n as usize {
            return Err(failure);
        }
        self.eni(id)?.blocks.extend(&blocks);
        Ok(blocks)
    }

    fn create(&mut self, new: &NewEni) -> Result<EniView, Failure> {
        if let Some((first, eni)) = self.tokens.get(&new.token) {
            assert_eq!(first, new, "a token was used for two different requests");
            return Ok(eni.clone());
        }
        let subnet =
            self.subnets.get(&new.subnet).ok_or(Failure::Rejected("no such subnet".into()))?;
        self.serial += 1;
        let id: EniId = format!("eni-{}", self.serial).parse().unwrap();
        let [a, b, c, d] = self.serial.to_be_bytes();
        let eni = EniView {
            id: id.clone(),
            mac: Mac([2, 0, a, b, c, d]),
            address: self.free(&new.subnet).next().ok_or(Failure::SubnetFull)?,
            subnet_id: new.subnet.clone(),
            subnet: subnet.range,
            blocks: Vec::new(),
            security_groups: new.security_groups.clone(),
            tracking: new.tracking,
            express: EnaExpress::Disabled,
            attachment: None,
            tags: new.tags.clone(),
            created_at: Some(new.created_at),
            kind: podlane_ipam::EniKind::Plain,
            card: 0,
            ipv6_prefixes: Vec::from_iter(
                new.with_ipv6_prefix
                    .then(|| format!("2001:db8::{:x}:0:0:0/80", self.serial).parse().unwrap()),
            ),
        };
        self.enis.insert(id.clone(), eni);
        self.assign(&id, new.amount).inspect_err(|_| drop(self.enis.remove(&id)))?;
        self.tokens.insert(new.token.clone(), (new.clone(), self.enis[&id].clone()));
        Ok(self.enis[&id].clone())
    }

    pub fn attach(&mut self, id: &EniId, device_index: u32) -> Result<String, Failure> {
        if self.eni(id)?.attachment.is_some() {
            return Err(Failure::InUse);
        }
        if self.attached().flat_map(|eni| &eni.attachment).any(|a| a.device_index == device_index) {
            return Err(Failure::IndexTaken);
        }
        if self.attached().count() >= self.instance.limits.enis as usize {
            return Err(Failure::NoEniSlot);
        }
        self.serial += 1;
        let name = format!("eni-attach-{}", self.serial);
        self.eni(id)?.attachment =
            Some(Attachment { id: name.clone(), device_index, delete_on_termination: false });
        Ok(name)
    }
}

pub fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}
