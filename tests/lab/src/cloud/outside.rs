//! Changes that others make to the account.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{
    AddressRequest, Cloud, Instance, NewEni, Phase, Subnet, attached_to, security_group_id,
    subnet_id,
};
use crate::{EniSpec, Fault};

impl Cloud {
    /// Applies a fault that is not about calls. Returns the id of what it made, if anything.
    pub fn change_from_outside(&mut self, fault: Fault) -> Result<Option<String>> {
        match fault {
            Fault::AddEni(spec) => return self.add_eni(spec).map(Some),
            Fault::AddSubnet(spec) => {
                self.add_nat_gateway_for(&spec)?;
                return self.add_subnet(&spec).map(Some);
            }
            Fault::AddVpcRange { cidr } => self.ranges.push(cidr.trunc()),
            Fault::FreezeImds { node } => {
                self.node_mut(&node)?.imds_frozen = Some(self.ago(self.timing.imds_lag));
            }
            Fault::UnnumberImds { node } => self.node_mut(&node)?.imds_unnumbered = true,
            Fault::OpenImds { node, hops, without_token } => {
                let instance = self.node_mut(&node)?;
                (instance.imds_hops, instance.imds_needs_token) = (hops, !without_token);
            }
            Fault::BranchSubnet { subnet } => self.branch_subnet = Some(subnet_id(&subnet)),
            Fault::BreakImds { node } => self.node_mut(&node)?.imds_broken = true,
            Fault::AddGroup { name, allow } => return self.add_group(&name, allow).map(Some),
            Fault::AddTrunk { node } => return self.add_trunk(&node, None).map(Some),
            Fault::AddBranch { node, groups } => return self.add_branch(&node, &groups).map(Some),
            Fault::StallController => self.is_controller_stalled = true,
            Fault::BranchCooldown { millis } => {
                self.timing.branch_cooldown = Duration::from_millis(millis);
            }
            Fault::Clear => {
                self.is_controller_stalled = false;
                for instance in &mut self.instances {
                    (instance.imds_frozen, instance.imds_broken) = (None, false);
                    instance.imds_unnumbered = false;
                }
            }
            Fault::ImdsLag { millis } => self.timing.imds_lag = Duration::from_millis(millis),
            Fault::DescribeLag { millis } => {
                self.timing.describe_lag = Duration::from_millis(millis);
            }
            Fault::AttachTime { millis } => self.timing.attach = Duration::from_millis(millis),
            Fault::DetachTime { millis } => self.timing.detach = Duration::from_millis(millis),
            Fault::AddIpv6Prefix { eni } => {
                return Ok(self.assign_ipv6_prefixes(&eni, 1)?.first().map(ToString::to_string));
            }
            Fault::RemoveAddress { address: IpAddr::V6(address) } => {
                let mut all = self.enis.values_mut().map(|eni| &mut eni.ipv6_prefixes);
                let holder =
                    all.find(|prefixes| prefixes.iter().any(|prefix| prefix.contains(&address)));
                let prefixes =
                    holder.with_context(|| format!("no ENI has {address} in a prefix"))?;
                prefixes.retain(|prefix| !prefix.contains(&address));
            }
            Fault::RemoveAddress { address: IpAddr::V4(address) } => {
                let holder = self
                    .enis
                    .values_mut()
                    .find(|eni| eni.all_addresses().skip(1).any(|own| own == address));
                let eni = holder.with_context(|| {
                    format!("no ENI has {address} as a secondary address or in a prefix")
                })?;
                eni.addresses.remove(&address);
                eni.prefixes.retain(|prefix| !prefix.contains(&address));
            }
            Fault::AddAddresses { eni, count, prefixes } => {
                self.assign(
                    &eni,
                    if prefixes {
                        AddressRequest::PrefixCount(count)
                    } else {
                        AddressRequest::AddressCount(count)
                    },
                )?;
            }
            Fault::DetachEni { eni } => self.detach_at_once(&eni)?,
            Fault::RemoveEni { eni } => {
                self.detach_at_once(&eni)?;
                self.enis.remove(&eni);
            }
            Fault::FillSubnet { subnet, leave } => {
                let free = self.free(self.subnet(&subnet_id(&subnet))?);
                self.subnet_mut(&subnet)?.taken.extend(free.0.into_iter().skip(leave));
            }
            Fault::FragmentSubnet { subnet } => {
                let free = self.free(self.subnet(&subnet_id(&subnet))?);
                self.subnet_mut(&subnet)?
                    .taken
                    .extend(free.prefixes().map(|prefix| prefix.broadcast()));
            }
            Fault::FreeSubnet { subnet } => self.subnet_mut(&subnet)?.taken.clear(),
            Fault::Tag { resource, key, value } => self.tag(&resource, key, value)?,
            Fault::SetSecurityGroup { eni, group } => {
                let groups =
                    vec![self.group(&group).cloned().unwrap_or_else(|| security_group_id(&group))];
                self.check_security_groups(&groups)?;
                self.eni(&eni)?.security_groups = groups;
            }
            Fault::Route { address, node } => {
                let primary = attached_to(&self.enis, &self.node(&node)?.id)[0].id.clone();
                self.routes.insert(address, primary);
            }
            other => bail!("{other:?} is a fault on calls"),
        }
        Ok(None)
    }

    fn node_mut(&mut self, name: &str) -> Result<&mut Instance> {
        let found = self.instances.iter_mut().find(|instance| instance.name == name);
        found.with_context(|| format!("no node is named {name}"))
    }

    fn subnet_mut(&mut self, name: &str) -> Result<&mut Subnet> {
        self.subnets.get_mut(&subnet_id(name)).with_context(|| format!("no subnet is named {name}"))
    }

    fn detach_at_once(&mut self, eni: &str) -> Result<()> {
        self.detach(eni, self.now)?;
        self.eni(eni)?.attachment = None;
        Ok(())
    }

    fn tag(&mut self, resource: &str, key: String, value: Option<String>) -> Result<()> {
        let tags = if self.node(resource).is_ok() {
            &mut self.node_mut(resource)?.tags
        } else if let Some(subnet) = self.subnets.get_mut(&subnet_id(resource)) {
            &mut subnet.tags
        } else {
            &mut self
                .enis
                .get_mut(resource)
                .with_context(|| format!("{resource} is no node, subnet or ENI"))?
                .tags
        };
        match value {
            Some(value) => tags.insert(key, value),
            None => tags.remove(&key),
        };
        Ok(())
    }

    fn add_eni(&mut self, spec: EniSpec) -> Result<String> {
        let instance = spec
            .node
            .map(|node| self.node(&node).map(|instance| instance.id.clone()))
            .transpose()?;
        let lacks_ipv4 = spec.ipv6_only || spec.interface_type == "efa-only";
        let id = self.create(NewEni {
            interface_type: spec.interface_type,
            description: spec.description,
            tags: spec.tags,
            wanted: AddressRequest::AddressCount(spec.addresses),
            wants_ipv6: spec.ipv6_only,
            ..NewEni::in_subnet(&subnet_id(&spec.subnet))
        })?;
        self.enis.get_mut(&id).expect("it was just made").lacks_ipv4 = lacks_ipv4;
        let Some(instance) = instance else { return Ok(id) };
        let used: Vec<_> = (attached_to(&self.enis, &instance).into_iter())
            .filter_map(|eni| eni.attachment.as_ref().map(|at| (at.card, at.device_index)))
            .collect();
        let index = (0..=used.len())
            .find(|&index| !used.contains(&(spec.card, index)))
            .expect("one is free");
        match self.attach(&id, &instance, spec.card, index) {
            Ok(attachment) => attachment.phase = Phase::Attached,
            Err(refusal) => {
                self.enis.remove(&id);
                return Err(refusal.into());
            }
        }
        Ok(id)
    }
}
