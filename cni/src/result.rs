//! The result of an ADD, in the caller's version of the specification.

use podlane_cni::protocol::Wired;
use serde_json::{Value, json};

use crate::{
    config::Config,
    previous::{Previous, everywhere},
};

pub fn of_pod(config: &Config, ifname: &str, sandbox: &str, wired: &Wired) -> Value {
    let mut result = config.prev_result.clone().unwrap_or_default();
    add_interface(&mut result, config, (ifname, sandbox), wired);
    for (ifname, wired) in &wired.further {
        add_interface(&mut result, config, (ifname, sandbox), wired);
    }
    result.finish(&config.version)
}

fn add_interface(
    result: &mut Previous,
    config: &Config,
    (ifname, sandbox): (&str, &str),
    wired: &Wired,
) {
    let mut inside = json!({"name": ifname, "mac": wired.mac, "sandbox": sandbox});
    if config.version.as_str() >= "1.1.0" {
        inside["mtu"] = json!(wired.mtu);
    }
    result.interfaces.extend([json!({"name": wired.host_link, "mac": wired.host_mac}), inside]);
    for (address, gateway) in wired.addresses() {
        result.add_address(json!({"address": address, "gateway": gateway}), &config.version);
        if !wired.lacks_default_route {
            result.routes.push(json!({"dst": everywhere(gateway), "gw": gateway}));
        }
    }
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
