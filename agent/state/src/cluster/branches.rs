//! The branch ENIs that EKS's VPC resource controller gives to pods.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::Ipv4Net;
use podlane_abi::LAST_VLAN;
use podlane_ipam::{EniId, Mac};
use serde::Deserialize;

/// The resource that a pod requests, and the annotation that then names its branch.
pub const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";

/// The branch ENI that the controller has made for a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub eni: EniId,
    pub mac: Mac,
    pub vlan: u8,
    pub ipv4: Option<Ipv4Addr>,
    pub ipv6: Option<Ipv6Addr>,
    /// Its IPv4 address, with the length of its subnet's prefix.
    pub in_subnet: Option<Ipv4Net>,
}

impl Grant {
    /// Reads the annotation [`POD_ENI`].
    pub fn parse(annotation: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Entry {
            eni_id: EniId,
            if_address: Mac,
            vlan_id: u8,
            #[serde(default)]
            private_ip: String,
            #[serde(default)]
            ipv6_addr: String,
            #[serde(default)]
            subnet_cidr: String,
        }
        let entries: Vec<Entry> =
            serde_json::from_str(annotation).map_err(|error| error.to_string())?;
        let entry = entries.into_iter().next().ok_or("it lists no ENI")?;
        if !(1..=LAST_VLAN).contains(&entry.vlan_id) {
            return Err(format!("the VLAN id {} is not from 1 to {LAST_VLAN}", entry.vlan_id));
        }
        let (ipv4, subnet) = (entry.private_ip.parse().ok(), entry.subnet_cidr.parse::<Ipv4Net>());
        Ok(Self {
            in_subnet: ipv4
                .zip(subnet.ok())
                .map(|(it, net)| Ipv4Net::new_assert(it, net.prefix_len())),
            eni: entry.eni_id,
            mac: entry.if_address,
            vlan: entry.vlan_id,
            ipv4,
            ipv6: entry.ipv6_addr.parse().ok(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_annotation_is_read_with_or_without_the_newer_keys_and_a_bad_one_is_named() {
        let old = r#"[{"eniId":"eni-0a1b","ifAddress":"02:00:00:00:00:09","privateIp":"10.0.1.57","vlanId":1}]"#;
        let new = old.replace('}', r#","ipv6Addr":"","associationID":"trunk-assoc-0c2d"}"#);
        let grant = Grant::parse(old).unwrap();
        assert_eq!((grant.vlan, grant.ipv4, grant.ipv6), (1, Some([10, 0, 1, 57].into()), None));
        assert_eq!(Grant::parse(&new), Ok(grant));
        for (text, cause) in
            [("[]", "no ENI"), (&old.replace(":1}", ":121}"), "121"), ("{", "line 1")]
        {
            assert!(Grant::parse(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
