//! Everything that a lab's server holds, behind one lock.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use ipnet::IpNet;

use crate::cgroup;
use crate::cloud::{Cloud, Eni, attached_to};
use crate::control::check_name;
use crate::ec2::Ec2;
use crate::fabric::Fabric;
use crate::imds::Imds;
use crate::machine::{InitProcess, Machine};
use crate::{
    EniStatus, Family, HostStatus, INTERNET, NodeSpec, NodeStatus, PEER, Spec, Status, SubnetStatus,
};

pub struct World {
    pub spec: Spec,
    pub cloud: Cloud,
    pub ec2: Ec2,
    pub imds: Imds,
    pub machines: BTreeMap<String, Machine>,
    pub stalled_calls: usize,
    /// The error that left the fabric out of step with the cloud. No later result can be trusted.
    pub fabric_error: Option<String>,
    fabric: Fabric,
    processes: Vec<InitProcess>,
    folder: PathBuf,
}

impl World {
    pub fn new(folder: &Path, mut spec: Spec) -> Result<Self> {
        let cloud = Cloud::new(&spec, Instant::now())?;
        let (mut processes, mut machines) = (Vec::new(), BTreeMap::new());
        for name in ["fabric", "aws", "internet", "peer"] {
            let (process, machine) = InitProcess::spawn(name, &[])?;
            processes.push(process);
            machines.insert(name.to_owned(), machine);
        }
        let nodes = std::mem::take(&mut spec.nodes);
        let mut world = Self {
            cloud,
            ec2: Ec2::new(spec.iam, spec.ip_family),
            imds: Imds::default(),
            fabric: Fabric::new(&machines, spec.offloads, spec.ip_family.has_ipv6())?,
            spec,
            machines,
            stalled_calls: 0,
            fabric_error: None,
            processes,
            folder: folder.into(),
        };
        for node in nodes {
            world.launch(node)?;
        }
        world.synchronise();
        Ok(world)
    }

    pub fn launch(&mut self, node: NodeSpec) -> Result<()> {
        check_name("node", &node.name)?;
        ensure!(!self.machines.contains_key(&node.name), "the name {} is taken", node.name);
        let bin_dir = self.spec.bin_dir.as_ref().unwrap_or(&self.folder);
        let cgroup = self
            .spec
            .kubernetes
            .as_ref()
            .map(|_| cgroup::create(&self.folder, &node.name))
            .transpose()?;
        let folders: Vec<&Path> =
            [&self.folder, bin_dir].into_iter().chain(&cgroup).map(PathBuf::as_path).collect();
        let (process, machine) = InitProcess::spawn(&node.name, &folders)?;
        self.cloud.launch(&node)?;
        self.processes.push(process);
        self.machines.insert(node.name.clone(), machine);
        self.spec.nodes.push(node);
        Ok(())
    }

    /// Brings the cloud up to the present, and the network into line with the cloud.
    pub fn synchronise(&mut self) {
        self.cloud.advance(Instant::now());
        if self.is_up() && self.fabric_error.is_none() {
            self.fabric_error = self
                .fabric
                .sync(&self.cloud, &self.machines)
                .err()
                .map(|error| format!("{error:#}"));
        }
    }

    pub fn is_up(&self) -> bool {
        !self.processes.is_empty()
    }

    /// Returns when every process of the lab has ended.
    pub fn shut_down(&mut self) {
        self.processes.iter_mut().for_each(InitProcess::begin_shutdown);
        self.processes.clear();
    }

    /// Returns the status without pods, of which the server has no record.
    pub fn status(&self) -> Status {
        let cloud = &self.cloud;
        let mut ec2_calls = BTreeMap::new();
        for call in &self.ec2.calls {
            *ec2_calls.entry(call.action.clone()).or_default() += 1;
        }
        let nodes = cloud.instances.iter().map(|instance| NodeStatus {
            name: instance.name.clone(),
            instance_id: instance.id.clone(),
            instance_type: instance.limits.name.into(),
            zone: instance.zone.clone(),
            netns: self.machines[&instance.name].netns(),
            primary_ip: instance.primary_ip.into(),
            ipv6: attached_to(&cloud.enis, &instance.id)[0].ipv6.map(IpAddr::V6),
            enis: attached_to(&cloud.enis, &instance.id).into_iter().map(eni_status).collect(),
        });
        let subnets = cloud.subnets.values().map(|subnet| SubnetStatus {
            name: subnet.name.clone(),
            id: subnet.id.clone(),
            cidr: subnet.cidr.into(),
            ipv6: subnet.ipv6.map(IpNet::V6),
            free: cloud.free(subnet).0.len(),
            zone: subnet.zone.clone(),
            nat_address: cloud.nat_gateway_of(subnet).map(|it| it.address.into()),
        });
        let host = |(name, ip): (&str, _)| HostStatus {
            name: name.into(),
            ip,
            ipv6: cloud.has_ipv6.then(|| Family::V6.twin(ip)),
            netns: self.machines[name].netns(),
        };
        Status {
            nodes: nodes.collect(),
            pods: Vec::new(),
            hosts: [("internet", INTERNET), ("peer", PEER)].map(host).into(),
            subnets: subnets.collect(),
            detached_enis: cloud
                .enis
                .values()
                .filter(|eni| eni.attachment.is_none() && eni.branch.is_none())
                .map(eni_status)
                .collect(),
            branches: cloud
                .enis
                .values()
                .filter(|eni| eni.branch.is_some())
                .map(eni_status)
                .collect(),
            ec2_calls,
            listed_by_imds: self.imds.listed.clone(),
            stalled_calls: self.stalled_calls,
        }
    }
}

fn eni_status(eni: &Eni) -> EniStatus {
    let attachment = eni.attachment.as_ref();
    EniStatus {
        id: eni.id.clone(),
        device_index: attachment.map(|attachment| attachment.device_index),
        network_card: attachment.map(|attachment| attachment.card),
        link: attachment.and_then(crate::cloud::Attachment::link),
        vlan: eni.branch.as_ref().map(|branch| branch.vlan),
        mac: eni.mac.clone(),
        primary_ip: eni.primary_ip.into(),
        addresses: eni.addresses.iter().copied().map(IpAddr::V4).collect(),
        prefixes: eni.prefixes.iter().copied().map(IpNet::V4).collect(),
        ipv6: eni.ipv6.map(IpAddr::V6),
        ipv6_prefixes: eni.ipv6_prefixes.iter().copied().map(IpNet::V6).collect(),
        subnet_id: eni.subnet.clone(),
        security_groups: eni.security_groups.clone(),
        interface_type: eni.interface_type.clone(),
        description: eni.description.clone(),
        tags: eni.tags.clone(),
        options: attachment
            .iter()
            .flat_map(|it| it.options.clone())
            .chain(eni.tracking_timeouts.clone())
            .collect(),
        delete_on_termination: attachment
            .is_some_and(|attachment| attachment.delete_on_termination),
    }
}
