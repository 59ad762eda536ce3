//! IPv6 prefixes. These calls are all that the short IAM policy must allow for it.

use podlane_ipam::{Failure, Instance, Ipv6Facts, Mac, PrefixCall, PrefixOutcome, held_prefixes};

use super::{Cloud, Error, convert, metadata::of_eni};

impl Cloud {
    /// From IMDS alone. `mac` is the primary ENI's.
    pub async fn ipv6_facts(&self, mac: Mac) -> Result<Ipv6Facts, Error> {
        Ok(Ipv6Facts {
            addresses: self.optional_list(&of_eni(mac, "ipv6s")).await?,
            subnet_ranges: self.optional_list(&of_eni(mac, "subnet-ipv6-cidr-blocks")).await?,
            vpc_ranges: self.optional_list(&of_eni(mac, "vpc-ipv6-cidr-blocks")).await?,
        })
    }

    /// Makes `call`, once.
    pub async fn execute_for_prefix(&self, instance: &Instance, call: PrefixCall) -> PrefixOutcome {
        let primary = &instance.primary;
        match call {
            PrefixCall::Describe if self.is_imds_only => {
                let listed = self.optional_list(&of_eni(primary.mac, "ipv6-prefix")).await;
                let listed = listed.map_err(|error| Failure::Unreachable(error.to_string()))?;
                Ok(listed.into_iter().map(|prefix| (prefix, None)).collect())
            }
            PrefixCall::Describe => {
                let enis = self.enis_on_all_cards(instance).await?;
                enis.iter().find(|eni| eni.id == primary.id).ok_or(Failure::NotFound)?;
                Ok(held_prefixes(instance, &enis))
            }
            PrefixCall::Assign => {
                let request = (self.ec2.assign_ipv6_addresses())
                    .network_interface_id(primary.id.as_str())
                    .ipv6_prefix_count(1);
                let reply = self.call(call.api(), request.send()).await?;
                let first = reply.assigned_ipv6_prefixes().first();
                Ok(vec![(convert::parse(first.map(String::as_str), "IPv6 prefix")?, None)])
            }
        }
    }
}
