//! Which backends a frontend leads to on this node. The rules are kube-proxy's.

use std::{collections::BTreeSet, sync::Arc};

use podlane_abi::{
    Frontend, IpFamily, protocol,
    wide::{Backend, FrontendKey},
};
use sha1::{Digest, Sha1};

use super::{
    service::{FrontendKind, Port, Service},
    slice::{Endpoint, Hints, Place, Slice},
};
use crate::datapath::Target;

/// The node and zone that backends are chosen for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Locality {
    pub node: String,
    pub zone: Option<String>,
}

impl Locality {
    fn has(&self, endpoint: &Endpoint) -> bool {
        endpoint.node.as_deref() == Some(&self.node)
    }

    /// What a load balancer's health check is told. A dual-stack pod counts once.
    pub fn ready_endpoints(&self, slices: &[&Slice]) -> usize {
        let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        let ready: BTreeSet<_> =
            endpoints.filter(|e| e.is_ready && self.has(e)).map(|e| e.address).collect();
        let ipv4 = ready.iter().filter(|address| address.is_ipv4()).count();
        ipv4.max(ready.len() - ipv4)
    }
}

type Candidate<'a> = (&'a Endpoint, u16);

pub fn target(
    name: &str,
    service: &Service,
    (kind, family): (FrontendKind, IpFamily),
    port: &Port,
    slices: &[&Slice],
    here: &Locality,
) -> Target {
    let numbered = slices.iter().filter_map(|slice| {
        let &(_, number) = slice.ports.iter().find(|(name, _)| *name == port.name)?;
        Some(slice.endpoints.iter().map(move |endpoint| (endpoint, number)))
    });
    let all: Vec<Candidate<'_>> =
        numbered.flatten().filter(|(endpoint, _)| family.has(endpoint.address)).collect();
    let anywhere = usable(&all, &nearby(&all, here));
    let on_node: Vec<_> = all.iter().copied().filter(|(endpoint, _)| here.has(endpoint)).collect();
    let local = usable(&on_node, &on_node);

    let mut flags = if anywhere.is_empty() { Frontend::NO_ENDPOINTS } else { 0 };
    let (inside, outside) = match kind {
        FrontendKind::ClusterIp if service.is_internally_local => (local.clone(), local),
        FrontendKind::ClusterIp => (anywhere.clone(), anywhere),
        _ if service.is_externally_local => {
            flags |= Frontend::EXTERNAL | Frontend::KEEP_CLIENT;
            (anywhere, local)
        }
        _ => {
            flags |= Frontend::EXTERNAL;
            (anywhere.clone(), anywhere)
        }
    };
    let is_local = if kind == FrontendKind::ClusterIp {
        service.is_internally_local
    } else {
        service.is_externally_local
    };
    let allowed = if is_local { &on_node } else { &all };
    // A clash between two groups does no harm: a remembered backend must still be in the set.
    let digest = Sha1::digest(format!("{name}:{}", port.name));
    Target {
        inside,
        outside,
        serving: backends(allowed, |endpoint| endpoint.is_ready || endpoint.is_draining),
        sources: if kind == FrontendKind::LoadBalancer {
            service.source_ranges.iter().copied().filter(|range| family.has(range.addr())).collect()
        } else {
            Arc::default()
        },
        affinity_seconds: service.affinity_seconds,
        affinity_group: u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]),
        flags,
    }
}

fn backends(from: &[Candidate<'_>], is_wanted: fn(&Endpoint) -> bool) -> Vec<Backend> {
    let chosen = from.iter().filter(|(endpoint, _)| is_wanted(endpoint));
    let sorted: BTreeSet<_> =
        chosen.map(|&(endpoint, port)| Backend::new(endpoint.address, port)).collect();
    sorted.into_iter().collect()
}

/// The ready ones of `preferred`, or failing those, the draining ones of `all`.
fn usable(all: &[Candidate<'_>], preferred: &[Candidate<'_>]) -> Vec<Backend> {
    let ready = backends(preferred, |endpoint| endpoint.is_ready);
    if ready.is_empty() { backends(all, |endpoint| endpoint.is_draining) } else { ready }
}

/// The part of `target` that podlane serves beside kube-proxy, which keeps all else: affinity, whose
/// state it shares with the node's own clients, source ranges, and the refusal when there is no backend.
///
/// It also keeps UDP other than DNS by a ClusterIP. A UDP flow that passes from podlane to kube-proxy gets a new
/// backend, which only an exchange as short as a DNS query never notices.
pub fn shortcut(key: FrontendKey, target: Target) -> Option<Target> {
    const DNS: u16 = 53;
    let is_external = target.flags & Frontend::EXTERNAL != 0;
    let backends = if is_external { &target.outside } else { &target.inside };
    let is_plain =
        target.affinity_seconds == 0 && target.sources.is_empty() && !backends.is_empty();
    let is_dns = (key.protocol, key.port) == (protocol::UDP, DNS) && !is_external;
    (is_plain && (key.protocol == protocol::TCP || is_dns))
        .then_some(Target { flags: target.flags | Frontend::SHORTCUT, ..target })
}

/// Hints count only if every ready endpoint has them, and one names this node or its zone.
fn nearby<'a>(all: &[Candidate<'a>], here: &Locality) -> Vec<Candidate<'a>> {
    let hinted = |places: fn(&Hints) -> &[Place], ours: &str| {
        let mut chosen = Vec::new();
        for &(endpoint, port) in all.iter().filter(|(endpoint, _)| endpoint.is_ready) {
            let places =
                endpoint.hints.as_deref().map(places).filter(|places| !places.is_empty())?;
            chosen
                .extend(places.iter().any(|place| place.name == ours).then_some((endpoint, port)));
        }
        (!chosen.is_empty()).then_some(chosen)
    };
    (hinted(|hints| &hints.for_nodes, &here.node))
        .or_else(|| hinted(|hints| &hints.for_zones, here.zone.as_ref()?))
        .unwrap_or_else(|| all.to_vec())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The last octets of the backends for clients inside and outside, and the flags.
    fn choose(kind: FrontendKind, mut spec: Value, endpoints: &Value) -> (Vec<u8>, Vec<u8>, u32) {
        let metadata = json!({"name": "web", "namespace": "a", "labels": {"kubernetes.io/service-name": "web"}});
        let object = |mut body: Value| {
            body["metadata"] = metadata.clone();
            body
        };
        spec["clusterIPs"] = json!(["172.20.0.9"]);
        spec["ports"] = json!([{"name": "http", "port": 80}]);
        let service = Service::of(from_value(object(json!({"spec": spec}))).unwrap()).unwrap();
        let ports = json!([{"name": "admin", "port": 9}, {"name": "http", "port": 8080}]);
        let slice =
            Slice::of(from_value(object(json!({"ports": ports, "endpoints": endpoints}))).unwrap())
                .unwrap();
        let here = Locality { node: "n1".into(), zone: Some("z1".into()) };
        let target =
            target("a/web", &service, (kind, IpFamily::V4), &service.ports[0], &[&slice], &here);
        assert!(target.inside.iter().all(|backend| backend.port == 8080));
        let octets = |list: &[Backend]| {
            list.iter()
                .map(|backend| {
                    podlane_abi::Address::of(backend.address)
                        .map_or(0, |it: podlane_abi::Addr| it.octets[3])
                })
                .collect()
        };
        (octets(&target.inside), octets(&target.outside), target.flags)
    }

    fn endpoint(octet: u8, node: &str, is_ready: bool) -> Value {
        let conditions = json!({"ready": is_ready, "serving": true, "terminating": !is_ready});
        json!({"addresses": [format!("10.0.0.{octet}")], "nodeName": node, "conditions": conditions})
    }

    #[test]
    fn a_draining_endpoint_serves_only_those_who_have_no_ready_one() {
        let endpoints = json!([endpoint(1, "n1", false), endpoint(2, "n2", true)]);
        let local =
            choose(FrontendKind::NodePort, json!({"externalTrafficPolicy": "Local"}), &endpoints);
        assert_eq!(local, (vec![2], vec![1], Frontend::EXTERNAL | Frontend::KEEP_CLIENT));
        assert_eq!(
            choose(FrontendKind::ClusterIp, json!({}), &json!([endpoint(1, "n2", false)])).0,
            [1]
        );
    }

    #[test]
    fn beside_kube_proxy_the_only_udp_that_is_translated_is_dns() {
        let backend = Backend::new(std::net::Ipv4Addr::new(10, 0, 0, 1).into(), 8080);
        let is_translated = |protocol, port| {
            let target = Target { inside: vec![backend], ..Target::default() };
            shortcut(FrontendKey::new(backend.address, port, protocol), target).is_some()
        };
        assert!(is_translated(protocol::TCP, 80) && is_translated(protocol::UDP, 53));
        assert!(!is_translated(protocol::UDP, 8125));
    }

    #[test]
    fn beside_kube_proxy_an_outside_client_is_served_only_where_no_range_or_policy_refuses_any() {
        let backend = Backend::new(std::net::Ipv4Addr::new(10, 0, 0, 1).into(), 8080);
        let open = Target {
            inside: vec![backend],
            outside: vec![backend],
            flags: Frontend::EXTERNAL,
            ..Target::default()
        };
        let flags = |protocol, target| {
            shortcut(FrontendKey::new(backend.address, 53, protocol), target).map(|it| it.flags)
        };
        assert_eq!(
            flags(protocol::TCP, open.clone()),
            Some(Frontend::EXTERNAL | Frontend::SHORTCUT)
        );
        assert_eq!(flags(protocol::UDP, open.clone()), None);
        assert_eq!(flags(protocol::TCP, Target { outside: Vec::new(), ..open.clone() }), None);
        assert_eq!(
            flags(
                protocol::TCP,
                Target { sources: ["10.0.0.0/8".parse().unwrap()].into(), ..open }
            ),
            None
        );
    }

    #[test]
    fn having_no_local_endpoint_is_not_having_none() {
        let spec = json!({"internalTrafficPolicy": "Local"});
        assert_eq!(
            choose(FrontendKind::ClusterIp, spec.clone(), &json!([endpoint(2, "n2", true)])),
            (vec![], vec![], 0)
        );
        assert_eq!(choose(FrontendKind::ClusterIp, spec, &Value::Null).2, Frontend::NO_ENDPOINTS);
    }

    #[test]
    fn zone_hints_count_only_while_every_ready_endpoint_has_one() {
        let mut endpoints = json!([endpoint(1, "n2", true), endpoint(2, "n3", true)]);
        endpoints[0]["hints"] = json!({"forZones": [{"name": "z1"}]});
        assert_eq!(choose(FrontendKind::ClusterIp, json!({}), &endpoints).0, [1, 2]);
        endpoints[1]["hints"] = json!({"forZones": [{"name": "z2"}]});
        assert_eq!(choose(FrontendKind::ClusterIp, json!({}), &endpoints).0, [1]);
    }
}
