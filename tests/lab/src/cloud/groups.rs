//! Security groups that have rules, and the branch ENIs that carry pods' own.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Cloud, Eni, NewEni, Phase, attached_to, security_group_id};
use crate::control::check_name;

/// A rule of a security group: a range or a group, and the TCP port that it may connect to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Allow {
    pub source: String,
    pub port: u16,
}

impl FromStr for Allow {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (source, port) = text.rsplit_once(':').context("write it like 10.0.0.0/16:5432")?;
        let port = port.trim().parse().context("the port is a number up to 65535")?;
        Ok(Self { source: source.trim().into(), port })
    }
}

/// What makes an ENI a VLAN on a trunk.
#[derive(Clone, PartialEq)]
pub struct Branch {
    pub trunk: String,
    pub vlan: u8,
    /// See [`super::Attachment::serial`].
    pub serial: u32,
}

impl Cloud {
    /// Makes a group, or replaces its rules. Returns its id.
    pub(super) fn add_group(&mut self, name: &str, allow: Vec<Allow>) -> Result<String> {
        check_name("group", name)?;
        let id = security_group_id(name);
        for Allow { source, .. } in &allow {
            let is_group = source == name || self.group(source).is_some();
            ensure!(
                is_group || source.parse::<IpNet>().is_ok(),
                "{source} is neither a range nor a group"
            );
        }
        self.security_groups.insert(id.clone(), name.into());
        self.group_rules.insert(id.clone(), allow);
        Ok(id)
    }

    /// The id of the group that has this name or id.
    pub fn group(&self, word: &str) -> Option<&String> {
        self.security_groups
            .iter()
            .find(|(id, name)| *id == word || *name == word)
            .map(|(id, _)| id)
    }

    /// The ranges and TCP ports that an ENI's groups admit. `None` if one was not made with rules,
    /// and so admits everything.
    pub fn admitted_by(&self, eni: &Eni) -> Option<Vec<(IpNet, u16)>> {
        let groups = eni.security_groups.iter().map(|id| self.group_rules.get(id));
        let rules = groups.collect::<Option<Vec<_>>>()?.into_iter().flatten();
        let ranges = |rule: &Allow| {
            self.ranges_of(&rule.source).into_iter().zip(std::iter::repeat(rule.port))
        };
        Some(rules.flat_map(ranges).collect())
    }

    fn ranges_of(&self, source: &str) -> Vec<IpNet> {
        let Some(group) = self.group(source) else {
            return source.parse::<IpNet>().iter().map(IpNet::trunc).collect();
        };
        let members = self.enis.values().filter(|eni| eni.security_groups.contains(group));
        members.flat_map(Eni::ranges).collect()
    }

    pub fn trunk_of(&self, instance: &str) -> Option<&Eni> {
        attached_to(&self.enis, instance).into_iter().find(|eni| eni.interface_type == "trunk")
    }

    pub fn branches_on<'a>(
        &'a self,
        trunk: &'a str,
    ) -> impl Iterator<Item = (&'a Eni, &'a Branch)> {
        let branches = self.enis.values().filter_map(|eni| Some((eni, eni.branch.as_ref()?)));
        branches.filter(move |(_, branch)| branch.trunk == trunk)
    }

    /// Attaches a trunk at the highest device index that is free, as EKS's controller does.
    pub fn add_trunk(&mut self, node: &str, subnet: Option<&str>) -> Result<String> {
        let instance = self.node(node)?;
        let (id, slots, enis) = (
            instance.id.clone(),
            instance.limits.enis_per_card,
            attached_to(&self.enis, &instance.id),
        );
        ensure!(instance.limits.branches() > 0, "a {} takes no trunk", instance.limits.name);
        let is_free = |&index: &usize| {
            enis.iter()
                .filter_map(|eni| eni.attachment.as_ref())
                .all(|at| (at.card, at.device_index) != (0, index))
        };
        let index =
            (1..slots).rfind(is_free).with_context(|| format!("{node} has no free ENI slot"))?;
        let trunk = self.create(NewEni {
            interface_type: "trunk".into(),
            description: "aws-k8s-trunk-eni".into(),
            security_groups: enis[0].security_groups.clone(),
            tags: [("node.k8s.amazonaws.com/instance_id".into(), id.clone())].into(),
            ..NewEni::in_subnet(subnet.unwrap_or(&enis[0].subnet))
        })?;
        self.attach(&trunk, &id, 0, index)?.phase = Phase::Attached;
        Ok(trunk)
    }

    /// Makes a branch with the lowest VLAN id that is free.
    pub fn add_branch(&mut self, node: &str, groups: &[String]) -> Result<String> {
        let instance = self.node(node)?;
        let trunk = self.trunk_of(&instance.id).with_context(|| format!("{node} has no trunk"))?;
        let is_free = |vlan: &u8| self.branches_on(&trunk.id).all(|(_, other)| other.vlan != *vlan);
        let vlan =
            (1..=instance.limits.branches()).find(is_free).context("every branch is taken")?;
        let id = |group: &String| {
            self.group(group).cloned().with_context(|| format!("there is no group {group}"))
        };
        let new = NewEni {
            interface_type: "branch".into(),
            description: "aws-k8s-branch-eni".into(),
            security_groups: groups.iter().map(id).collect::<Result<_>>()?,
            wants_ipv6: true,
            tags: [("node.k8s.amazonaws.com/instance_id".into(), instance.id.clone())].into(),
            ..NewEni::in_subnet(self.branch_subnet.as_ref().unwrap_or(&trunk.subnet))
        };
        let branch = Branch { trunk: trunk.id.clone(), vlan, serial: self.next_serial() };
        let id = self.create(new)?;
        self.enis.get_mut(&id).expect("it was just made").branch = Some(branch);
        Ok(id)
    }
}

impl Eni {
    /// All that is assigned to it.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        let singles = self.all_addresses().map(IpAddr::V4).chain(self.ipv6.map(IpAddr::V6));
        singles.map(IpNet::from).chain(self.ipv6_prefixes.iter().copied().map(IpNet::V6))
    }
}
