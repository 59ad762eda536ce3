//! Reading IMDS, and what it says of the ENIs. That lags behind EC2, and sometimes by a lot.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use aws_config::imds::client::error::ImdsError;
use aws_sdk_ec2::primitives::{DateTime, DateTimeFormat};
use ipnet::{IpNet, Ipv4Net};
use podlane_ipam::{
    Attachment, EniKind, EniView, ImdsListing, Limits, Mac, SecurityGroupId, TrackingTimeouts,
};

use super::{Cloud, Error, failure};

pub(super) fn of_eni(mac: Mac, leaf: &str) -> String {
    format!("network/interfaces/macs/{mac}/{leaf}")
}

impl Cloud {
    pub async fn security_groups_in_imds(&self, mac: Mac) -> Result<Vec<SecurityGroupId>, Error> {
        self.metadata_list(&of_eni(mac, "security-group-ids")).await
    }

    /// The ENIs' IPv4 addresses, and their prefixes of some families. Each list of each ENI takes a request.
    pub async fn addresses_in_imds(
        &self,
        with_ipv4_prefixes: bool,
        with_ipv6: bool,
    ) -> Result<ImdsListing, Error> {
        let mut listing = ImdsListing::new();
        for mac in self.metadata_list("network/interfaces/macs/").await? {
            let singles: Vec<IpAddr> = self.optional_list(&of_eni(mac, "local-ipv4s")).await?;
            listing.extend(singles.into_iter().map(|address| (mac, address.into())));
            for leaf in with_ipv4_prefixes
                .then_some("ipv4-prefix")
                .into_iter()
                .chain(with_ipv6.then_some("ipv6-prefix"))
            {
                let prefixes: Vec<IpNet> = self.optional_list(&of_eni(mac, leaf)).await?;
                listing.extend(prefixes.into_iter().map(|prefix| (mac, prefix)));
            }
        }
        Ok(listing)
    }

    /// The ENIs with an IPv4 address on the first network card. IMDS knows no tags.
    pub async fn enis_in_imds(&self) -> Result<Vec<EniView>, Error> {
        let mut views = Vec::new();
        for mac in self.metadata_list("network/interfaces/macs/").await? {
            let cards: Vec<u32> = self.optional_list(&of_eni(mac, "network-card")).await?;
            let addresses: Vec<Ipv4Addr> = self.optional_list(&of_eni(mac, "local-ipv4s")).await?;
            let ([] | [0], [address, secondary @ ..]) = (&cards[..], &addresses[..]) else {
                continue;
            };
            let mut blocks: Vec<Ipv4Net> = self.optional_list(&of_eni(mac, "ipv4-prefix")).await?;
            blocks.extend(secondary.iter().copied().map(Ipv4Net::from));
            let device_index = self.metadata(&of_eni(mac, "device-number")).await?;
            // For a while after an attach, IMDS gives a new ENI the primary one's number.
            if device_index == 0 && mac != self.metadata("mac").await? {
                continue;
            }
            views.push(EniView {
                id: self.metadata(&of_eni(mac, "interface-id")).await?,
                mac,
                address: *address,
                subnet_id: self.metadata(&of_eni(mac, "subnet-id")).await?,
                subnet: self.metadata(&of_eni(mac, "subnet-ipv4-cidr-block")).await?,
                blocks,
                security_groups: self.security_groups_in_imds(mac).await?,
                tracking: TrackingTimeouts::default(),
                express: podlane_ipam::EnaExpress::Disabled,
                attachment: Some(Attachment {
                    id: String::new(),
                    device_index,
                    delete_on_termination: true,
                }),
                tags: BTreeMap::new(),
                created_at: None,
                kind: EniKind::Plain,
                card: 0,
                ipv6_prefixes: self.optional_list(&of_eni(mac, "ipv6-prefix")).await?,
            });
        }
        Ok(views)
    }

    /// Without EC2, an instance type's limits are taken to be what the instance has.
    pub(super) async fn limits_in_imds(&self) -> Result<Limits, Error> {
        let enis = self.enis_in_imds().await?;
        let number = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        let system = rustix::system::sysinfo();
        Ok(Limits {
            enis: number(enis.len()),
            ips_per_eni: number(1 + enis.iter().map(|eni| eni.blocks.len()).max().unwrap_or(0)),
            network_card: 0,
            prefixes: true,
            vcpus: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count()),
            memory_mib: (system.totalram * u64::from(system.mem_unit)) >> 20,
        })
    }

    /// In seconds since 1970. It only sizes a new node's pool, so the agent can do without it.
    pub(super) async fn launch_time(&self) -> Option<u64> {
        let text =
            Box::pin(self.imds.get("/latest/dynamic/instance-identity/document")).await.ok()?;
        let document: serde_json::Value = serde_json::from_str(text.as_ref()).ok()?;
        let time = DateTime::from_str(document["pendingTime"].as_str()?, DateTimeFormat::DateTime);
        time.ok()?.secs().try_into().ok()
    }

    pub(super) async fn metadata<T: FromStr>(&self, path: &str) -> Result<T, Error> {
        parse(path, self.text(path).await.map_err(|error| unreadable(path, &error))?.trim())
    }

    /// The lines of a file, or the names in a folder.
    pub(super) async fn metadata_list<T: FromStr>(&self, path: &str) -> Result<Vec<T>, Error> {
        list(path, &self.metadata::<String>(path).await?)
    }

    /// IMDS has no file where a list would be empty.
    pub(super) async fn optional_list<T: FromStr>(&self, path: &str) -> Result<Vec<T>, Error> {
        match self.text(path).await {
            Err(ImdsError::ErrorResponse(reply)) if reply.response().status().as_u16() == 404 => {
                Ok(Vec::new())
            }
            text => list(path, &text.map_err(|error| unreadable(path, &error))?),
        }
    }

    async fn text(&self, path: &str) -> Result<String, ImdsError> {
        Box::pin(self.imds.get(format!("/latest/meta-data/{path}"))).await.map(String::from)
    }
}

fn unreadable(path: &str, error: &ImdsError) -> Error {
    Error::Metadata { path: path.to_owned(), detail: failure::chain(error) }
}

fn list<T: FromStr>(path: &str, text: &str) -> Result<Vec<T>, Error> {
    text.split_whitespace().map(|item| parse(path, item.trim_end_matches('/'))).collect()
}

fn parse<T: FromStr>(path: &str, text: &str) -> Result<T, Error> {
    text.parse().map_err(|_| Error::Metadata {
        path: path.to_owned(),
        detail: format!("unexpected value {text:?}"),
    })
}
