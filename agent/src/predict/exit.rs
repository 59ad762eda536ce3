//! Follows the packet of a network's pod out of the VPC, where its subnet's routes decide what the outside sees.

use podlane_ipam::Exit;
use podlane_messages::{
    output::joined,
    predictions::{End, Passage, Step},
};

use crate::{cloud::Cloud, report::NodeReport, vpc_routes::VpcRoutes};

pub async fn follow(
    node: &NodeReport,
    cloud: Option<&Cloud>,
    passages: impl Iterator<Item = &mut Passage>,
) {
    let (vpc, routes) = (node.instance.all_vpc_ranges(), VpcRoutes::new(cloud, &node.instance));
    for passage in passages {
        let End::Leaves { packet, eni: Some(_) } = passage.end else { continue };
        let server = packet.destination.ip();
        let pod = node.pods.iter().find(|pod| pod.addresses.contains(&packet.source));
        let outbound = pod.filter(|_| !vpc.iter().any(|range| range.contains(&server)));
        let Some((network, eni)) = outbound.and_then(|pod| Some((pod.network?, node.eni_of(pod)?)))
        else {
            continue;
        };
        let subnet = &eni.subnet_id;
        let text = match routes.exit(subnet, server).await {
            Ok(Exit::Nat { id, addresses }) => {
                format!("{subnet} leads to {id}, so the outside sees {}", joined(addresses))
            }
            Ok(Exit::Routed) => {
                format!("{subnet} leads it out of the VPC with the pod's own address")
            }
            Ok(Exit::None(cause)) => {
                passage.end = End::Dropped;
                format!("{subnet} has {cause}")
            }
            Err(cause) => {
                passage.end = End::Unknown;
                format!("the routes of {subnet} decide, and they cannot be read: {cause}")
            }
        };
        passage.steps.push(Step::new("Network", format!("In the network {network}, {text}")));
    }
}
