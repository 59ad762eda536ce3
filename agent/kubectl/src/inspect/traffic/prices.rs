//! What AWS bills for a workload's bytes, at the user's prices.

use std::{collections::BTreeMap, str::FromStr};

use podlane_messages::traffic::{Peer, Volume};
use serde::{
    Deserialize,
    de::value::{Error, StrDeserializer},
};

/// AWS bills a month as 730 hours, and a gigabyte as 2³⁰ bytes.
const MONTH_SECONDS: f64 = 730.0 * 3600.0;
const GIGABYTE: f64 = 1_073_741_824.0;

#[derive(Clone, Copy, Debug)]
pub struct Price(Peer, f64);

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (peer, number) = text.split_once('=').ok_or("write it as PEER=PRICE")?;
        let peer = Peer::deserialize(StrDeserializer::<Error>::new(&peer.trim().to_lowercase()))
            .map_err(|it| it.to_string())?;
        let price = number.trim().parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
        Ok(Self(peer, price.ok_or("the price must be a number, such as 0.01, and not negative")?))
    }
}

pub struct Prices(BTreeMap<Peer, f64>);

impl FromIterator<Price> for Prices {
    fn from_iter<T: IntoIterator<Item = Price>>(prices: T) -> Self {
        Self(prices.into_iter().map(|Price(peer, price)| (peer, price)).collect())
    }
}

impl Prices {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The cost of a month in which the bytes of so many seconds go on at the same rate.
    pub fn for_a_month(&self, peer: Peer, volume: &Volume, seconds: u32) -> f64 {
        self.cost(peer, volume) * MONTH_SECONDS / f64::from(seconds.max(1))
    }

    #[expect(clippy::cast_precision_loss, reason = "it is an estimate")]
    fn cost(&self, peer: Peer, volume: &Volume) -> f64 {
        let at = |peer, bytes: u64| self.0.get(&peer).unwrap_or(&0.0) * bytes as f64 / GIGABYTE;
        match peer {
            // What comes in from the internet is free.
            Peer::Internet => at(peer, volume.sent_bytes),
            Peer::NatGateway => {
                let in_region =
                    (volume.s3_bytes + volume.dynamodb_bytes) as f64 / volume.total().max(1) as f64;
                // Between two zones, both the node and the gateway are billed.
                at(peer, volume.total())
                    + at(Peer::Internet, volume.sent_bytes) * (1.0 - in_region)
                    + at(Peer::OtherZone, volume.other_zone_bytes) * 2.0
            }
            _ => at(peer, volume.total()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_peer_is_billed_for_its_own_directions() {
        let prices: Prices = [" Other-Zone = 1", "nat-gateway=10", "internet=100"]
            .iter()
            .map(|it| it.parse().unwrap())
            .collect();
        let plain = Volume { sent_bytes: 1 << 30, received_bytes: 3 << 30, ..Volume::default() };
        for (peer, volume, expected) in [
            (Peer::Zone, plain, 0.0),
            (Peer::OtherZone, plain, 4.0),
            (Peer::Internet, plain, 100.0),
            (Peer::NatGateway, plain, 140.0),
            (Peer::NatGateway, Volume { s3_bytes: 4 << 30, ..plain }, 40.0),
            (Peer::NatGateway, Volume { other_zone_bytes: 4 << 30, ..plain }, 148.0),
        ] {
            assert!((prices.cost(peer, &volume) - expected).abs() < 1e-9, "{peer} {volume:?}");
        }
    }

    #[test]
    fn a_price_that_cannot_be_read_says_why() {
        for (text, cause) in [
            ("0.01", "PEER=PRICE"),
            ("nat=1", "nat-gateway"),
            ("s3=-1", "negative"),
            ("s3=inf", "number"),
        ] {
            assert!(text.parse::<Price>().unwrap_err().contains(cause), "{text}");
        }
    }
}
