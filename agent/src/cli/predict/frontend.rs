//! Where a host port or a Service would lead a packet.

use std::net::SocketAddr;

use podlane_abi::{
    Frontend, Holder, IpFamily,
    wide::{Backend, FrontendKey},
};
use podlane_messages::predictions::Step;

use super::{Arrival, Node, Origin};
use crate::{datapath::Target, services, settings::ServiceMode};

pub struct Translation {
    pub server: SocketAddr,
    /// Absent if the packet is for no frontend.
    pub step: Option<Step>,
    /// The server is to see the node's address in place of the client's.
    pub masquerades: bool,
    pub is_by_kube_proxy: bool,
}

pub enum Stop {
    Refused,
    Dropped,
}

/// The translations to choose from, or else why the packet gets no further.
pub type Choices = Result<Vec<Translation>, (Step, Stop)>;

impl Node<'_> {
    pub(super) fn translate(&self, arrival: &Arrival) -> Choices {
        let (source, to) = (arrival.packet.source, arrival.packet.destination);
        let key = FrontendKey::new(to.ip(), to.port(), arrival.packet.protocol.number());
        let is_local = self.maps.local(to.ip()).is_some_and(|it| it.holder == Holder::NODE);
        let by_podlane = |server: SocketAddr, step: Option<Step>| {
            let masquerades = step.is_some() && server.ip() == source;
            Ok(vec![Translation { server, step, masquerades, is_by_kube_proxy: false }])
        };
        if let Some(Backend { address, port, .. }) = self.maps.host_port(key).filter(|_| is_local) {
            let step =
                Step::new("Host port", format!("It leads to {}", self.names.end(address, port, 0)));
            return by_podlane((address, port).into(), Some(step));
        }
        // A ClusterIP that is also on the node is served by it, as node-local DNS is.
        let exact = self
            .services
            .find(key)
            .filter(|(_, it)| !is_local || it.flags & Frontend::EXTERNAL != 0);
        let node_port = FrontendKey { address: IpFamily::of(to.ip()).any(), ..key };
        if let Some((name, target)) =
            exact.or_else(|| self.services.find(node_port).filter(|_| is_local))
        {
            return self.serve(arrival, name, key, &target);
        }
        match self.services.with_cluster_ip(to.ip()).filter(|_| !is_local) {
            Some(name) => {
                Err((Step::new("Service", format!("{name} has no such port")), Stop::Dropped))
            }
            None => by_podlane(to, None),
        }
    }

    fn serve(&self, arrival: &Arrival, name: &str, key: FrontendKey, target: &Target) -> Choices {
        let (source, origin) = (arrival.packet.source, arrival.origin);
        let stop = |cause: &str, end| Err((Step::new("Service", format!("{name} {cause}")), end));
        let has = |flag| target.flags & flag != 0;
        if !target.sources.is_empty() && !target.sources.iter().any(|it| it.contains(&source)) {
            return stop("has loadBalancerSourceRanges that leave the client out", Stop::Dropped);
        }
        if has(Frontend::NO_ENDPOINTS) {
            return stop("has no ready endpoint", Stop::Refused);
        }
        let takes_shortcut = self.report.datapath.services == ServiceMode::Hybrid
            && origin == Origin::Pod
            && self.obstacle_to_fast_path(arrival, key.address).is_none()
            && services::shortcut(key, target.clone()).is_some();
        let kube_proxy = self.kube_proxy.as_ref().filter(|_| !takes_shortcut);
        let is_pod = origin == Origin::Pod;
        let taken_for_pod = kube_proxy.map_or(Some(is_pod), |it| it.takes_for_pod(source, is_pod));
        let is_inside = origin == Origin::Node || taken_for_pod == Some(true);
        let backends = if is_inside { &target.inside } else { &target.outside };
        if backends.is_empty() {
            return stop(
                "has the traffic policy Local, and no endpoint on this node",
                Stop::Dropped,
            );
        }
        let masquerades = if has(Frontend::EXTERNAL) {
            origin == Origin::Node || !has(Frontend::KEEP_CLIENT)
        } else {
            kube_proxy.is_some_and(|it| it.masquerades_all() || taken_for_pod == Some(false))
        };
        let proxy = if kube_proxy.is_some() { "kube-proxy" } else { "podlane" };
        let translation = |&Backend { address, port, .. }: &Backend| {
            let (backend, count) = (self.names.end(address, port, 0), backends.len());
            let among =
                if count > 1 { format!(", one of {count} backends") } else { String::new() };
            Translation {
                server: (address, port).into(),
                step: Some(Step::new(
                    "Service",
                    format!("{proxy} leads {name} to {backend}{among}"),
                )),
                masquerades: masquerades || address == source,
                is_by_kube_proxy: kube_proxy.is_some(),
            }
        };
        Ok(backends.iter().map(translation).collect())
    }
}
