//! The ADDs and DELs that have not been answered yet.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use podlane_cni_types::{
    error::{Code, Error},
    protocol::{Add, HostPort, PodName},
};
use podlane_ipam::{Cause, Key, Millis};

use super::{Inventory, Needs, Shortfall};
use crate::{
    cluster::Grant,
    notices::{Problem, Reason},
    pod::{self, Branch, Pods, Veth},
    settings::IpFamilies,
};

/// The agent gives up this long before the plugin, so that the runtime hears the cause.
const DEADLINE_MARGIN: Millis = 1000;

/// `A` is what the caller needs to answer an ADD, and `D` what it needs to answer a DEL.
pub struct Queue<A, D> {
    /// ADDs that have no address yet, oldest first.
    adds: VecDeque<PendingAdd<A>>,
    /// Interfaces whose veth is being deleted, and the DELs that wait for that.
    dels: BTreeMap<Key, Vec<D>>,
    /// Interfaces that are in the way of an ADD, because EC2 has given their branch to another pod.
    displaced: Vec<Key>,
}

pub struct PendingAdd<A> {
    pub key: Key,
    pub request: Add,
    pub caller: A,
    deadline: Millis,
}

/// Why an ADD fails.
#[derive(Debug)]
pub struct Refusal {
    pub reason: Reason,
    /// What the runtime is told.
    pub error: Error,
}

impl Refusal {
    pub fn new(reason: Reason, code: Code, message: impl std::fmt::Display) -> Self {
        Self { reason, error: code.because(message) }
    }
}

/// What stands in the way of an ADD.
enum Obstacle {
    /// The ADD waits, because the obstacle may go away before its deadline.
    Temporary(Refusal),
    Permanent(Refusal),
}

impl Obstacle {
    /// `place` says where the address is lacking, if that is not the usual pool.
    fn no_address(shortfall: Shortfall, place: &str) -> Self {
        let refusal = |cause: Cause| {
            Refusal::new(
                Reason::NoAddress(cause.reason()),
                Code::NO_ADDRESS,
                format!("{place}{cause}"),
            )
        };
        match shortfall {
            Shortfall::Wait(cause) => Self::Temporary(refusal(cause)),
            Shortfall::Refuse(cause) => Self::Permanent(refusal(cause)),
        }
    }

    fn no_branch_yet(message: impl std::fmt::Display) -> Self {
        Self::Temporary(Refusal::new(Reason::BranchNotReady, Code::TRY_AGAIN_LATER, message))
    }

    fn unmet(message: impl std::fmt::Display) -> Self {
        Self::Permanent(Refusal::new(Reason::PodEniUnsupported, Code::UNSUPPORTED_FIELD, message))
    }
}

/// What every ADD's decision depends on, besides the inventory.
#[derive(Clone, Copy)]
pub struct AddContext<'a> {
    pub now: Millis,
    pub aws_node_runs: bool,
    pub veth_prefix: &'a str,
    /// How many of the last addresses are kept from the pods for which `is_ordinary` holds.
    pub reserve: u32,
    pub is_ordinary: &'a dyn Fn(&PodName) -> bool,
    pub needs: &'a dyn Fn(&Add) -> Needs,
    /// Whether a new pod's security groups are strict.
    pub is_strict: bool,
}

/// What the caller must do about a DEL.
#[derive(Debug, PartialEq, Eq)]
pub enum DelStep<D> {
    /// There is no such interface, so the DEL has succeeded.
    Answer(Option<D>),
    /// Delete this link, and then call [`Queue::finish_del`].
    DeleteLink(String),
    /// An earlier DEL is deleting the link.
    Wait,
}

impl<A, D> Default for Queue<A, D> {
    fn default() -> Self {
        Self { adds: VecDeque::new(), dels: BTreeMap::new(), displaced: Vec::new() }
    }
}

impl<A, D> Queue<A, D> {
    /// Queues an ADD, which waits for `longest_wait` at most.
    pub fn push_add(&mut self, request: Add, caller: A, now: Millis, longest_wait: Millis) {
        let patience = request.patience_ms - DEADLINE_MARGIN.min(request.patience_ms / 4);
        let (key, deadline) = (pod::key(&request.attachment), now + patience.min(longest_wait));
        self.adds.push_back(PendingAdd { key, request, caller, deadline });
    }

    /// Forgets the ADDs that nobody waits for any more.
    pub fn drop_adds(&mut self, is_abandoned: impl Fn(&A) -> bool) {
        self.adds.retain(|add| !is_abandoned(&add.caller));
    }

    pub fn waiting_adds(&self) -> u32 {
        self.count_adds(|_| true)
    }

    pub fn count_adds(&self, is_meant: impl Fn(&Add) -> bool) -> u32 {
        self.adds.iter().filter(|add| is_meant(&add.request)).count().try_into().unwrap_or(u32::MAX)
    }

    /// The interfaces that must be deleted before a waiting ADD can go on.
    pub fn take_displaced(&mut self) -> Vec<Key> {
        mem::take(&mut self.displaced)
    }

    pub fn next_deadline(&self) -> Option<Millis> {
        self.adds.iter().map(|add| add.deadline).min()
    }

    /// Offers addresses to the ADDs in order. Returns those that now have an interface in
    /// `inventory`, and those that have failed. The others go on waiting.
    pub fn decide_adds(
        &mut self,
        inventory: &mut Inventory,
        context: AddContext<'_>,
    ) -> Vec<(PendingAdd<A>, Result<(), Refusal>)> {
        let mut decided = Vec::new();
        for add in mem::take(&mut self.adds) {
            match self.allocate(&add, inventory, context) {
                Ok(()) => decided.push((add, Ok(()))),
                Err(Obstacle::Temporary(_)) if context.now < add.deadline => {
                    self.adds.push_back(add);
                }
                Err(Obstacle::Temporary(refusal) | Obstacle::Permanent(refusal)) => {
                    decided.push((add, Err(refusal)));
                }
            }
        }
        decided
    }

    fn allocate(
        &mut self,
        PendingAdd { key, request, .. }: &PendingAdd<A>,
        inventory: &mut Inventory,
        context: AddContext<'_>,
    ) -> Result<(), Obstacle> {
        let later = |reason, message| {
            Obstacle::Temporary(Refusal::new(reason, Code::TRY_AGAIN_LATER, message))
        };
        if context.aws_node_runs {
            let message = "aws-node is running on this node again, and may take any address back; \
                           remove it with `kubectl podlane migrate`";
            return Err(later(Reason::Problem(Problem::AwsNodeReturned), message));
        }
        if self.is_deleting(key) {
            return Err(later(Reason::PodLeaving, "its DEL is still under way"));
        }
        if let Some(limit) =
            inventory.lack_of_encryption().filter(|_| inventory.pods().get(key).is_none())
        {
            return Err(Obstacle::no_address(Shortfall::Refuse(Cause::Limit(limit)), ""));
        }
        check_host_ips(request, inventory.ip_family())?;
        self.check_host_ports(key, request, inventory.pods())?;
        let veth = Veth {
            host_ports: request.host_ports.clone(),
            shaped: request.shaped,
            ..new_veth(key, request.pod.as_ref(), inventory, context)
        };
        let is_first = inventory.pods().beside(key).all(|other| other.carrier.card().is_some());
        let wants_cards = match (context.needs)(request) {
            Needs::Unknown(_) | Needs::UnknownNetwork(_) | Needs::Network(_)
                if inventory.pods().get(key).is_some() =>
            {
                false
            }
            Needs::UnknownNetwork(cause) => {
                return Err(Obstacle::Temporary(Refusal::new(
                    Reason::NetworkUnknown,
                    Code::TRY_AGAIN_LATER,
                    cause,
                )));
            }
            Needs::Network(network) => {
                let allocated = inventory.allocate_in_network(
                    network,
                    (key, request.pod.clone(), veth),
                    context.now,
                );
                return allocated.map_err(|shortfall| {
                    Obstacle::no_address(shortfall, &format!("in the network {network}, "))
                });
            }
            Needs::Unknown(cause) => return Err(Obstacle::no_branch_yet(cause)),
            Needs::Unmet(cause) => return Err(Obstacle::unmet(cause)),
            Needs::Branch(_) if !is_first => {
                return Err(Obstacle::unmet(
                    "a pod with security groups of its own has one interface",
                ));
            }
            Needs::Branch(grant) => {
                return self.allocate_branch(
                    (key, request.pod.clone(), veth),
                    grant,
                    inventory,
                    context,
                );
            }
            needs => needs == Needs::EveryCard && is_first,
        };
        if wants_cards && let Err((card, shortfall)) = inventory.check_cards(key, context.now) {
            return Err(Obstacle::no_address(shortfall, &format!("on network card {card}, ")));
        }
        if context.reserve > 0
            && inventory.pods().get(key).is_none()
            && request.pod.as_ref().is_some_and(context.is_ordinary)
        {
            let room = inventory.room_in(None, context.now);
            if (1..=context.reserve).contains(&room.pods) {
                let message = format!(
                    "the last addresses are kept for DaemonSets and critical pods (capacity.reserve); {}",
                    room.limit
                );
                return Err(Obstacle::Permanent(Refusal::new(
                    Reason::NoAddress(room.limit.reason()),
                    Code::NO_ADDRESS,
                    message,
                )));
            }
        }
        let allocated = inventory.allocate(key, request.pod.clone(), veth, context.now);
        allocated.map_err(|shortfall| Obstacle::no_address(shortfall, ""))?;
        if wants_cards {
            allocate_on_cards(key, request, inventory, context);
        }
        Ok(())
    }

    /// Nothing waits for a node's DEL before a branch's VLAN id or address is given to the next pod.
    fn allocate_branch(
        &mut self,
        new: (&Key, Option<PodName>, Veth),
        grant: Grant,
        inventory: &mut Inventory,
        context: AddContext<'_>,
    ) -> Result<(), Obstacle> {
        if inventory.pods().get(new.0).is_some() {
            return Ok(());
        }
        if !inventory.trunking.is_ready {
            return Err(Obstacle::no_branch_yet(
                "the node's trunk ENI is not ready; see `podlane status`",
            ));
        }
        let lacking =
            |family| Obstacle::unmet(format!("its branch {} has no {family} address", grant.eni));
        let addresses = inventory.addresses_of(&grant).map_err(lacking)?;
        let in_the_way = inventory.pods().interfaces().filter(|(_, other)| {
            other.carrier.branch().is_some_and(|branch| branch.vlan == grant.vlan)
                || addresses.all().any(|address| other.addresses.contains(address))
        });
        if let Some((pod, other)) = in_the_way.into_iter().next() {
            self.displaced.extend(other.carrier.branch().map(|_| other.key.clone()));
            return Err(Obstacle::no_branch_yet(format!(
                "{pod} still has its branch's VLAN id or address"
            )));
        }
        let Grant { eni, mac, vlan, in_subnet, .. } = grant;
        let branch = Branch { eni: Some(eni), mac, vlan, is_strict: context.is_strict, in_subnet };
        let allocated = inventory.allocate_branch(new, branch, addresses, context.now);
        allocated.map_err(|shortfall| Obstacle::no_address(shortfall, ""))
    }

    /// A host port that another pod has is worth waiting for only if that pod is being deleted.
    fn check_host_ports(&self, key: &Key, request: &Add, pods: &Pods) -> Result<(), Obstacle> {
        for (pod, other) in pods.interfaces().filter(|(_, other)| other.key != *key) {
            let is_taken = |ours: &&_| other.veth.host_ports.iter().any(|port| port.overlaps(ours));
            if let Some(port) = request.host_ports.iter().find(is_taken) {
                let message = format!("hostPort {port} is taken by {pod}");
                let obstacle = if self.is_deleting(&other.key) {
                    Obstacle::Temporary
                } else {
                    Obstacle::Permanent
                };
                return Err(obstacle(Refusal::new(
                    Reason::HostPortTaken,
                    Code::HOST_PORT_TAKEN,
                    message,
                )));
            }
        }
        Ok(())
    }

    /// Queues a DEL. It also returns the ADDs of the same interface that the DEL has overtaken.
    pub fn push_del(&mut self, key: &Key, caller: Option<D>, pods: &Pods) -> (DelStep<D>, Vec<A>) {
        let (overtaken, others): (VecDeque<_>, _) =
            mem::take(&mut self.adds).into_iter().partition(|add| add.key == *key);
        self.adds = others;
        let overtaken = overtaken.into_iter().map(|add| add.caller).collect();
        let Some((_, interface)) = pods.get(key) else {
            return (DelStep::Answer(caller), overtaken);
        };
        let step = if self.is_deleting(key) {
            DelStep::Wait
        } else {
            DelStep::DeleteLink(interface.veth.link.clone())
        };
        self.dels.entry(key.clone()).or_default().extend(caller);
        (step, overtaken)
    }

    /// Returns the DELs that waited for this interface's link to be deleted.
    pub fn finish_del(&mut self, key: &Key) -> Vec<D> {
        self.dels.remove(key).unwrap_or_default()
    }

    pub fn is_deleting(&self, key: &Key) -> bool {
        self.dels.contains_key(key)
    }
}

fn new_veth(
    key: &Key,
    pod: Option<&PodName>,
    inventory: &Inventory,
    context: AddContext<'_>,
) -> Veth {
    let is_taken =
        |name: &str| inventory.pods().interfaces().any(|(_, other)| other.veth.link == name);
    Veth { link: pod::link_name(context.veth_prefix, key, pod, is_taken), ..Veth::default() }
}

fn allocate_on_cards(key: &Key, request: &Add, inventory: &mut Inventory, context: AddContext<'_>) {
    for ((card, key), number) in inventory.card_keys(key).into_iter().zip(1..) {
        // aws-node derives the link's name from the pod's, with this number after it.
        let numbered = request
            .pod
            .clone()
            .map(|pod| PodName { name: format!("{}.{number}", pod.name), ..pod });
        let veth = new_veth(&key, numbered.as_ref(), inventory, context);
        inventory.allocate_on_card(card, (&key, request.pod.clone(), veth), context.now);
    }
}

/// A host port leads to the pod's address of the same family, which the pod must have.
fn check_host_ips(request: &Add, families: IpFamilies) -> Result<(), Obstacle> {
    let is_lacking = |port: &&HostPort| {
        port.host_ip
            .is_some_and(|ip| !if ip.is_ipv4() { families.has_ipv4() } else { families.has_ipv6() })
    };
    let Some(port) = request.host_ports.iter().find(is_lacking) else { return Ok(()) };
    let message =
        format!("hostPort {port} is in a family that pods have no address of; see ipFamily");
    Err(Obstacle::Permanent(Refusal::new(Reason::WiringFailed, Code::UNSUPPORTED_FIELD, message)))
}

#[cfg(test)]
mod tests;
