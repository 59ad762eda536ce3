//! IPv6 prefixes on ENIs.

use ipnet::Ipv6Net;

use super::{Cloud, Refusal, refuse};

impl Cloud {
    /// Assigns `count` of the subnet's /80s. The first holds the ENIs' own addresses, and is left out.
    pub fn assign_ipv6_prefixes(
        &mut self,
        id: &str,
        count: usize,
    ) -> Result<Vec<Ipv6Net>, Refusal> {
        let eni = self.eni(id)?.clone();
        if self.subnet(&eni.subnet)?.ipv6.is_none() {
            return refuse("InvalidParameterValue", "The subnet has no IPv6 CIDR block");
        }
        if let Some(attachment) = &eni.attachment {
            let limits = self.instance(&attachment.instance)?.limits;
            if !limits.takes_prefixes() {
                let message =
                    format!("Prefixes are not supported on instance type {}", limits.name);
                return refuse("InvalidParameterValue", message);
            }
        }
        Ok(self.add_ipv6_prefixes(id, count))
    }

    /// Does the same without any check.
    pub fn add_ipv6_prefixes(&mut self, id: &str, count: usize) -> Vec<Ipv6Net> {
        let Some(eni) = self.enis.get_mut(id) else { return Vec::new() };
        // One that was taken away is not given out again.
        let first = 1 + self.ipv6_prefixes_assigned;
        self.ipv6_prefixes_assigned += count;
        let all = self.subnets[&eni.subnet]
            .ipv6
            .into_iter()
            .flat_map(|range| range.subnets(80))
            .flatten();
        let assigned: Vec<_> = all.skip(first).take(count).collect();
        eni.ipv6_prefixes.extend(&assigned);
        assigned
    }
}
