use podlane_cni_types::protocol::{Attachment, HostPort, Transport};
use podlane_ipam::Shortage;

use super::*;
use crate::fixtures::{NOW, configuration, inventory};

/// A node with two free addresses. Callers are known by their container's id.
struct Node {
    queue: Queue<&'static str, &'static str>,
    inventory: Inventory,
    context: AddContext<'static>,
}

impl Node {
    fn new() -> Self {
        let context = AddContext {
            now: NOW,
            aws_node_runs: false,
            veth_prefix: "eni",
            reserve: 0,
            needs: &|_| Needs::Nothing,
            is_strict: true,
            is_ordinary: &|pod| pod.name != "critical",
        };
        Self { queue: Queue::default(), inventory: inventory(&configuration("{}")), context }
    }

    fn add(&mut self, container: &'static str, host_port: Option<u16>) {
        let port = |host_port| HostPort {
            host_ip: None,
            host_port,
            pod_port: 80,
            protocol: Transport::Tcp,
        };
        let request = Add {
            pod_uid: None,
            attachment: Attachment { container_id: container.into(), ifname: "eth0".into() },
            pod: Some(PodName { namespace: "default".into(), name: container.into() }),
            host_ports: host_port.map(port).into_iter().collect(),
            shaped: false,
            bandwidth: podlane_cni_types::protocol::Bandwidth::default(),
            patience_ms: 20_000,
        };
        self.queue.push_add(request, container, self.context.now, 60_000);
    }

    fn del(&mut self, container: &'static str) -> (DelStep<&'static str>, Vec<&'static str>) {
        self.queue.push_del(&Key::new(container, "eth0"), Some(container), self.inventory.pods())
    }

    fn finish_del(&mut self, container: &str) -> Vec<&'static str> {
        let key = Key::new(container, "eth0");
        self.inventory.release(&key, self.context.now);
        self.queue.finish_del(&key)
    }

    /// The ADDs that are answered, each with its reason if it failed.
    fn answers(&mut self) -> Vec<(&'static str, Option<Reason>)> {
        let decided = self.queue.decide_adds(&mut self.inventory, self.context).into_iter();
        decided.map(|(add, outcome)| (add.caller, outcome.err().map(|no| no.reason))).collect()
    }
}

#[test]
fn the_oldest_adds_get_the_addresses_and_the_rest_fail_before_their_plugin_gives_up() {
    let mut node = Node::new();
    for container in ["a", "b", "c"] {
        node.add(container, None);
    }
    assert_eq!(node.answers(), [("a", None), ("b", None)]);
    assert_eq!(node.queue.next_deadline(), Some(NOW + 19_000));
    node.context.now = NOW + 18_999;
    assert_eq!(node.answers(), []);
    node.context.now += 1;
    assert_eq!(node.answers(), [("c", Some(Reason::NoAddress(Shortage::AwaitingEc2)))]);
    assert_eq!(node.queue.next_deadline(), None);
}

#[test]
fn a_repeated_add_keeps_its_address_its_link_and_its_host_port() {
    let mut node = Node::new();
    node.add("a", Some(80));
    node.answers();
    let before = node.inventory.pods().clone();
    node.add("a", Some(80));
    assert_eq!(node.answers(), [("a", None)]);
    assert_eq!(*node.inventory.pods(), before);
}

#[test]
fn a_taken_host_port_fails_at_once_unless_its_pod_is_being_deleted() {
    let mut node = Node::new();
    node.add("a", Some(80));
    node.add("b", Some(80));
    assert_eq!(node.answers(), [("a", None), ("b", Some(Reason::HostPortTaken))]);
    node.del("a");
    node.add("b", Some(80));
    assert_eq!(node.answers(), []);
    node.finish_del("a");
    assert_eq!(node.answers(), [("b", None)]);
}

#[test]
fn a_del_overtakes_a_waiting_add_which_then_takes_no_address() {
    let mut node = Node::new();
    node.add("a", None);
    node.add("b", None);
    assert_eq!(node.del("a"), (DelStep::Answer(Some("a")), vec!["a"]));
    assert_eq!(node.answers(), [("b", None)]);
}

#[test]
fn repeated_dels_delete_the_link_once_and_an_add_waits_behind_them() {
    let mut node = Node::new();
    node.add("a", None);
    node.answers();
    assert!(matches!(node.del("a").0, DelStep::DeleteLink(link) if link.starts_with("eni")));
    assert_eq!(node.del("a").0, DelStep::Wait);
    node.add("a", None);
    assert_eq!(node.answers(), []);
    assert_eq!(node.finish_del("a"), ["a", "a"]);
    assert_eq!(node.answers(), [("a", None)]);
}

#[test]
fn no_address_is_given_while_aws_node_runs_or_to_a_caller_that_has_gone() {
    let mut node = Node::new();
    node.context.aws_node_runs = true;
    node.add("a", None);
    node.add("gone", None);
    assert_eq!(node.answers(), []);
    node.queue.drop_adds(|&caller| caller == "gone");
    node.context.now += 19_000;
    assert_eq!(node.answers(), [("a", Some(Reason::Problem(Problem::AwsNodeReturned)))]);
    assert_eq!(node.inventory.pods().interfaces().count(), 0);
}

#[test]
fn the_reserve_goes_only_to_a_pod_that_is_not_ordinary() {
    let mut node =
        Node { inventory: inventory(&configuration("pool: {maxIps: 2}")), ..Node::new() };
    node.context.reserve = 1;
    for container in ["a", "b", "critical"] {
        node.add(container, None);
    }
    let refused = Some(Reason::NoAddress(Shortage::AddressLimit));
    assert_eq!(node.answers(), [("a", None), ("b", refused), ("critical", None)]);
}
