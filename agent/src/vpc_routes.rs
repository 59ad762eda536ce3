//! The VPC's routes as they are now, for a command. EC2 is asked once, and only if they are needed.

use std::net::IpAddr;

use podlane_ipam::{Exit, Instance, SubnetId, Topology};
use podlane_messages::output::joined;
use tokio::sync::OnceCell;

use crate::cloud::Cloud;

pub struct VpcRoutes<'a> {
    cloud: Option<&'a Cloud>,
    vpc: &'a str,
    topology: OnceCell<Result<Topology, String>>,
}

impl<'a> VpcRoutes<'a> {
    pub fn new(cloud: Option<&'a Cloud>, instance: &'a Instance) -> Self {
        Self { cloud, vpc: &instance.vpc_id, topology: OnceCell::new() }
    }

    /// What becomes of a packet that leaves `subnet` for `server`, or why that is not known.
    pub async fn exit(&self, subnet: &SubnetId, server: IpAddr) -> Result<Exit, String> {
        let read = async || {
            let cloud = self.cloud.ok_or("EC2 cannot be asked")?;
            cloud.current_topology(self.vpc).await.map_err(|failure| failure.to_string())
        };
        let topology = self.topology.get_or_init(read).await.as_ref()?;
        topology.exit(subnet.as_str(), server).ok_or_else(|| match &topology.failures {
            failures if failures.is_empty() => "EC2 lists no route table for it".to_owned(),
            failures => joined(failures.values()),
        })
    }
}
