//! Follows the packet of a network's pod out of the VPC, where its subnet's routes decide what the outside sees.

use podlane_ipam::Exit;
use podlane_messages::{
    output::joined,
    predictions::{End, Passage, Step},
};

use crate::{cloud::Cloud, report::NodeReport};

pub async fn follow(
    node: &NodeReport,
    cloud: &Cloud,
    passages: impl Iterator<Item = &mut Passage>,
) {
    let (vpc, mut topology) = (node.instance.all_vpc_ranges(), None);
    for passage in passages {
        let End::Leaves { packet, eni: Some(_) } = passage.end else { continue };
        let server = packet.destination.ip();
        let pod = node.pods.iter().find(|pod| pod.addresses.contains(&packet.source));
        let outbound = pod.filter(|_| !vpc.iter().any(|range| range.contains(&server)));
        let Some((network, eni)) = outbound.and_then(|pod| Some((pod.network?, node.eni_of(pod)?)))
        else {
            continue;
        };
        if topology.is_none() {
            topology =
                Some(cloud.current_topology(&node.instance.vpc_id).await.unwrap_or_default());
        }
        let subnet = &eni.subnet_id;
        let text = match topology.as_ref().and_then(|it| it.exit(subnet.as_str(), server)) {
            Some(Exit::Nat { id, addresses }) => {
                format!("{subnet} leads to {id}, so the outside sees {}", joined(addresses))
            }
            Some(Exit::Routed) => {
                format!("{subnet} leads it out of the VPC with the pod's own address")
            }
            Some(Exit::None(cause)) => {
                passage.end = End::Dropped;
                format!("{subnet} has {cause}")
            }
            None => {
                format!("the routes of {subnet} cannot be read from EC2, so they were not checked")
            }
        };
        passage.steps.push(Step::new("Network", format!("In the network {network}, {text}")));
    }
}
