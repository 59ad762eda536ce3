//! What kube-proxy's rules would do with a packet for a Service.

use std::net::{IpAddr, SocketAddr};

use podlane_abi::{DropReason, Frontend, wide::Backend};

use super::node::Sender;
use crate::{datapath::Target, services::KubeProxyConfig};

pub struct Choice {
    pub backend: SocketAddr,
    /// The backend is to see the node's address in place of the client's.
    pub masquerades: bool,
}

/// The backends that kube-proxy chooses from, or else what the programs call its reason for having none.
pub fn choices(
    config: &KubeProxyConfig,
    target: &Target,
    client: IpAddr,
    sender: Sender,
) -> Result<Vec<Choice>, DropReason> {
    let has = |flag| target.flags & flag != 0;
    if !target.sources.is_empty() && !target.sources.iter().any(|it| it.contains(&client)) {
        return Err(DropReason::SOURCE_NOT_ALLOWED);
    }
    if has(Frontend::NO_ENDPOINTS) {
        return Err(DropReason::NO_ENDPOINTS);
    }
    let taken_for_pod = config.takes_for_pod(client, sender == Sender::LocalPod);
    let is_inside = sender == Sender::Node || taken_for_pod == Some(true);
    let backends = if is_inside { &target.inside } else { &target.outside };
    if backends.is_empty() {
        return Err(DropReason::NO_LOCAL_ENDPOINTS);
    }
    let masquerades = if has(Frontend::EXTERNAL) {
        sender == Sender::Node || !has(Frontend::KEEP_CLIENT)
    } else {
        config.masquerades_all() || taken_for_pod == Some(false)
    };
    let choice = |&Backend { address, port, .. }: &Backend| Choice {
        backend: (address, port).into(),
        masquerades: masquerades || address == client,
    };
    Ok(backends.iter().map(choice).collect())
}
