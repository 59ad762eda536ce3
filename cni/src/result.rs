//! The result of an ADD, in the caller's version of the specification.

use ipnet::IpNet;
use podlane_cni::protocol::Wired;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::config::Config;

/// The result of the plugins before this one. It is passed on whole, with ours added.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Previous {
    #[serde(default)]
    interfaces: Vec<Value>,
    #[serde(default)]
    ips: Vec<Value>,
    #[serde(default)]
    routes: Vec<Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Previous {
    pub fn lists(&self, address: IpNet) -> bool {
        self.ips.iter().any(|ip| ip["address"] == address.to_string())
    }

    /// Adds an address of the interface that was added last.
    fn add_address(&mut self, mut ip: Value, version: &str) {
        ip["interface"] = json!(self.interfaces.len() - 1);
        if version < "1.0.0" {
            ip["version"] = json!("4");
        }
        self.ips.push(ip);
    }

    fn finish(mut self, version: &str) -> Value {
        self.rest.insert("cniVersion".into(), json!(version));
        json!(self)
    }
}

pub fn of_pod(config: &Config, ifname: &str, sandbox: &str, wired: &Wired) -> Value {
    let mut result = config.prev_result.clone().unwrap_or_default();
    let mut inside = json!({"name": ifname, "mac": wired.mac, "sandbox": sandbox});
    if config.version.as_str() >= "1.1.0" {
        inside["mtu"] = json!(wired.mtu);
    }
    result.interfaces.extend([json!({"name": wired.host_link, "mac": wired.host_mac}), inside]);
    result
        .add_address(json!({"address": wired.address, "gateway": wired.gateway}), &config.version);
    result.routes.push(json!({"dst": "0.0.0.0/0", "gw": wired.gateway}));
    result.finish(&config.version)
}

/// In a chain, `lo` is left out, so that nobody takes its address for the pod's.
pub fn of_loopback(config: &Config, sandbox: &str) -> Value {
    let result = config.prev_result.clone().unwrap_or_else(|| {
        let mut result = Previous::default();
        result
            .interfaces
            .push(json!({"name": "lo", "mac": "00:00:00:00:00:00", "sandbox": sandbox}));
        result.add_address(json!({"address": "127.0.0.1/8"}), &config.version);
        result
    });
    result.finish(&config.version)
}
