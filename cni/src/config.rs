//! The network configuration on standard input.

use std::{
    io::{self, Read},
    net::IpAddr,
    num::NonZeroU16,
    sync::mpsc,
    thread,
    time::Duration,
};

use podlane_cni::{
    CNI_VERSIONS,
    error::{Code, Error},
    protocol::{Attachment, Bandwidth, HostPort, MAX_REQUEST_BYTES, Transport},
};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::previous::Previous;

const INPUT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_TIMEOUT_SECONDS: u16 = 50;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    #[serde(rename = "cniVersion")]
    pub version: String,
    #[serde(default)]
    name: String,
    #[serde(default, rename = "type")]
    pub plugin: String,
    timeout_seconds: Option<NonZeroU16>,
    #[serde(rename = "runtimeConfig")]
    runtime: Option<RuntimeConfig>,
    pub prev_result: Option<Previous>,
    /// Runtimes send `null` for an empty list.
    #[serde(default, rename = "cni.dev/valid-attachments", deserialize_with = "present")]
    pub valid_attachments: Option<Vec<Attachment>>,
}

fn present<'de, D: serde::Deserializer<'de>>(list: D) -> Result<Option<Vec<Attachment>>, D::Error> {
    Option::deserialize(list).map(|list| Some(list.unwrap_or_default()))
}

/// containerd writes these keys capitalised, as Go reads them in any case.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RuntimeConfig {
    port_mappings: Option<Vec<PortMapping>>,
    bandwidth: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortMapping {
    #[serde(alias = "HostPort")]
    host_port: NonZeroU16,
    #[serde(alias = "ContainerPort")]
    container_port: NonZeroU16,
    #[serde(default, alias = "Protocol")]
    protocol: String,
    #[serde(default, rename = "hostIP", alias = "HostIP")]
    host_ip: String,
}

pub fn read_input() -> Result<String, Error> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut input = Vec::new();
        let read = io::stdin().take(MAX_REQUEST_BYTES as u64 + 1).read_to_end(&mut input);
        sender.send(read.map(|_| input))
    });
    let input = receiver
        .recv_timeout(INPUT_TIMEOUT)
        .unwrap_or_else(|_| {
            Err(io::Error::other(format!("it was not closed within {INPUT_TIMEOUT:?}")))
        })
        .map_err(|error| {
            Code::IO_FAILURE
                .because(format!("cannot read the configuration from standard input: {error}"))
        })?;
    if input.len() > MAX_REQUEST_BYTES {
        return Err(Code::INVALID_CONFIG
            .because(format!("the configuration is over {MAX_REQUEST_BYTES} bytes long")));
    }
    let text = String::from_utf8(input)
        .map_err(|_| Code::UNDECODABLE.because("the configuration is not UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn stated_version(input: &str) -> Option<String> {
    Some(serde_json::from_str::<Value>(input).ok()?.get("cniVersion")?.as_str()?.to_owned())
}

impl Config {
    pub fn parse(input: &str) -> Result<Self, Error> {
        let config: Self = serde_json::from_str(input).map_err(|error| {
            if error.is_data() {
                Code::INVALID_CONFIG.because(format!("the configuration is invalid: {error}"))
            } else {
                Code::UNDECODABLE.because(format!("the configuration is not JSON: {error}"))
            }
        })?;
        if !CNI_VERSIONS.contains(&config.version.as_str()) {
            let message = format!(
                "cniVersion {:?} is not one of {}",
                config.version,
                CNI_VERSIONS.join(", ")
            );
            return Err(Code::INCOMPATIBLE_VERSION.because(message));
        }
        if config.name.is_empty() {
            return Err(Code::INVALID_CONFIG.because("the configuration has no network name"));
        }
        Ok(config)
    }

    /// How long an ADD, CHECK or GC may take.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(
            self.timeout_seconds.map_or(DEFAULT_TIMEOUT_SECONDS, NonZeroU16::get).into(),
        )
    }

    pub fn bandwidth(&self) -> Bandwidth {
        let rate = |name: &str| {
            let mut limits =
                self.runtime.iter().flat_map(|runtime| runtime.bandwidth.iter().flatten());
            limits
                .find(|(key, _)| key.eq_ignore_ascii_case(name))
                .and_then(|(_, rate)| rate.as_u64())
                .unwrap_or(0)
        };
        Bandwidth { ingress: rate("ingressRate"), egress: rate("egressRate") }
    }

    pub fn is_shaped(&self) -> bool {
        self.bandwidth() != Bandwidth::default()
    }

    pub fn host_ports(&self) -> Result<Vec<HostPort>, Error> {
        let mappings =
            self.runtime.iter().flat_map(|runtime| runtime.port_mappings.iter().flatten());
        mappings.map(PortMapping::host_port).collect()
    }
}

impl PortMapping {
    fn host_port(&self) -> Result<HostPort, Error> {
        let fault = |code: Code, what: String| {
            code.because(format!("portMappings: hostPort {} has {what}", self.host_port))
        };
        let protocol = match self.protocol.trim().to_ascii_lowercase().as_str() {
            "tcp" | "" => Transport::Tcp,
            "udp" => Transport::Udp,
            "sctp" => Transport::Sctp,
            other => {
                return Err(fault(
                    Code::UNSUPPORTED_FIELD,
                    format!("protocol {other:?}, not tcp, udp or sctp"),
                ));
            }
        };
        let host_ip = match (self.host_ip.trim(), self.host_ip.trim().parse::<IpAddr>()) {
            ("", _) => None,
            (_, Ok(address)) if address.is_unspecified() => None,
            (_, Ok(address)) => Some(address),
            (text, Err(_)) => {
                return Err(fault(
                    Code::INVALID_CONFIG,
                    format!("hostIP {text:?}, which is no address"),
                ));
            }
        };
        Ok(HostPort {
            host_ip,
            host_port: self.host_port.get(),
            pod_port: self.container_port.get(),
            protocol,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_runtime(runtime: &str) -> Result<Config, Error> {
        Config::parse(&format!(
            r#"{{"cniVersion": "1.0.0", "name": "n", "runtimeConfig": {runtime}}}"#
        ))
    }

    #[test]
    fn port_mappings_read_the_same_from_containerd_and_from_the_specification() {
        let ports = |mapping| {
            with_runtime(&format!(r#"{{"portMappings": [{mapping}]}}"#))
                .unwrap()
                .host_ports()
                .unwrap()
        };
        let expected =
            [HostPort { host_ip: None, host_port: 53, pod_port: 5353, protocol: Transport::Udp }];
        assert_eq!(
            ports(r#"{"hostPort": 53, "containerPort": 5353, "protocol": "udp"}"#),
            expected
        );
        assert_eq!(
            ports(
                r#"{"HostPort": 53, "ContainerPort": 5353, "Protocol": "UDP", "HostIP": "0.0.0.0"}"#
            ),
            expected
        );
    }

    #[test]
    fn a_host_port_of_an_unknown_protocol_is_refused_by_name() {
        let config = with_runtime(
            r#"{"portMappings": [{"hostPort": 9, "containerPort": 9, "protocol": "dccp"}]}"#,
        );
        let error = config.unwrap().host_ports().unwrap_err();
        assert_eq!(error.code, Code::UNSUPPORTED_FIELD);
        assert!(error.msg.contains("dccp"), "{error}");
    }

    #[test]
    fn only_a_positive_rate_makes_a_pod_shaped() {
        assert!(
            with_runtime(r#"{"bandwidth": {"EgressRate": 1000, "IngressRate": 0}}"#)
                .unwrap()
                .is_shaped()
        );
        assert!(
            !with_runtime(r#"{"bandwidth": {"ingressRate": 0, "ingressBurst": 9}}"#)
                .unwrap()
                .is_shaped()
        );
    }

    #[test]
    fn a_missing_list_of_attachments_is_not_an_empty_one() {
        let list = |rest| {
            Config::parse(&format!(r#"{{"cniVersion": "1.1.0", "name": "n"{rest}}}"#))
                .unwrap()
                .valid_attachments
        };
        assert_eq!(list(""), None);
        assert_eq!(list(r#", "cni.dev/valid-attachments": null"#), Some(vec![]));
    }
}
