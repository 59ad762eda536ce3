//! The result of the plugins that ran before this one.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// A CNI result. It is passed on whole, with podlane's part added.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Previous {
    #[serde(default)]
    pub interfaces: Vec<Value>,
    #[serde(default)]
    ips: Vec<Value>,
    #[serde(default)]
    pub routes: Vec<Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// The destination of a default route by this gateway.
pub fn everywhere(gateway: IpAddr) -> &'static str {
    if gateway.is_ipv4() { "0.0.0.0/0" } else { "::/0" }
}

impl Previous {
    pub fn lists(&self, address: IpNet) -> bool {
        self.ips.iter().any(|ip| ip["address"] == address.to_string())
    }

    pub fn has_default_route_by(&self, gateway: IpAddr) -> bool {
        self.routes
            .iter()
            .any(|route| route["dst"] == everywhere(gateway) && route["gw"] == gateway.to_string())
    }

    /// Adds an address of the interface that was added last.
    pub fn add_address(&mut self, mut ip: Value, version: &str) {
        ip["interface"] = json!(self.interfaces.len() - 1);
        if version < "1.0.0" {
            let is_ipv6 = ip["address"].as_str().is_some_and(|address| address.contains(':'));
            ip["version"] = json!(if is_ipv6 { "6" } else { "4" });
        }
        self.ips.push(ip);
    }

    pub fn finish(mut self, version: &str) -> Value {
        self.rest.insert("cniVersion".into(), json!(version));
        json!(self)
    }
}
