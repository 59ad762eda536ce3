//! Learning which instance this is. IMDS is asked only for what cannot go stale.

use std::collections::BTreeMap;

use aws_sdk_ec2::types::InstanceType;
use ipnet::Ipv4Net;
use podlane_ipam::{Api, Cause, Failure, Features, Instance, Limits, Mac, NetworkCard, PrimaryEni};

use super::{
    Cloud, Error,
    calls::{PAGE_SIZE, more},
    convert::{self, filter},
    metadata::of_eni,
};

impl Cloud {
    /// Asks IMDS and EC2, once each. The caller retries.
    pub async fn instance(&self) -> Result<Instance, Error> {
        let id: String = self.metadata("instance-id").await?;
        let instance_type = self.instance_type().await?;
        let mac = self.metadata("mac").await?;
        let primary = PrimaryEni {
            id: self.metadata(&of_eni(mac, "interface-id")).await?,
            mac,
            address: self.metadata("local-ipv4").await?,
            subnet_id: self.metadata(&of_eni(mac, "subnet-id")).await?,
            subnet: self.metadata(&of_eni(mac, "subnet-ipv4-cidr-block")).await?,
        };
        let ((limits, other_cards, features), tags) = if self.is_imds_only {
            ((self.limits_in_imds().await?, Vec::new(), None), BTreeMap::new())
        } else {
            (self.limits(&instance_type).await?, self.tags(&id).await?)
        };
        Ok(Instance {
            region: self.region.clone(),
            zone: self.metadata("placement/availability-zone").await?,
            vpc_id: self.metadata(&of_eni(mac, "vpc-id")).await?,
            vpc_ranges: self.vpc_ranges(mac).await?,
            ipv6: self.ipv6_facts(mac).await?,
            launched_at: self.launch_time().await,
            limits,
            other_cards,
            features,
            tags,
            id,
            instance_type,
            primary,
        })
    }

    /// This instance's type, from IMDS alone.
    pub async fn instance_type(&self) -> Result<String, Error> {
        self.metadata("instance-type").await
    }

    /// The VPC's ranges, which can grow, from IMDS alone. `mac` is the primary ENI's.
    pub async fn vpc_ranges(&self, mac: Mac) -> Result<Vec<Ipv4Net>, Error> {
        self.metadata_list(&of_eni(mac, "vpc-ipv4-cidr-blocks")).await
    }

    /// Those of the default network card, how many ENIs each other card takes, and what the type supports.
    pub async fn limits(
        &self,
        instance_type: &str,
    ) -> Result<(Limits, Vec<NetworkCard>, Option<Features>), Error> {
        let api = Api::DescribeInstanceTypes;
        let request =
            self.ec2.describe_instance_types().instance_types(InstanceType::from(instance_type));
        let limits = self.call(api, request.send()).await.and_then(|reply| {
            let unknown =
                || Failure::Rejected(format!("there is no instance type {instance_type:?}"));
            let info = reply.instance_types().first().ok_or_else(unknown)?;
            let limits = convert::limits(info)?;
            Ok((limits, convert::other_cards(info, limits.network_card), convert::features(info)))
        });
        Ok(limits.map_err(|failure| Cause::of(api, &failure))?)
    }

    /// The instance's tags. A role that may not read them gets none, since labels can stand in.
    async fn tags(&self, instance_id: &str) -> Result<BTreeMap<String, String>, Cause> {
        let api = Api::DescribeTags;
        let request = self
            .ec2
            .describe_tags()
            .filters(filter("resource-id", instance_id))
            .max_results(PAGE_SIZE);
        let (mut tags, mut token) = (BTreeMap::new(), None);
        loop {
            let page = match self.call(api, request.clone().set_next_token(token).send()).await {
                Ok(page) => page,
                Err(failure @ Failure::Denied(_)) => {
                    tracing::warn!(
                        "no profile can match on EC2 tags: {}",
                        Cause::of(api, &failure)
                    );
                    return Ok(tags);
                }
                Err(failure) => return Err(Cause::of(api, &failure)),
            };
            let found = page.tags.into_iter().flatten();
            tags.extend(found.filter_map(|tag| Some((tag.key?, tag.value.unwrap_or_default()))));
            token = more(page.next_token);
            if token.is_none() {
                return Ok(tags);
            }
        }
    }
}
