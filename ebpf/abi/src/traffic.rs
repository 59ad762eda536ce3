//! The counts of bytes, by their owner and by the class of the other end.

use crate::{Addr, Addr6, code, layout};

code! {
    /// Where the other end of a connection is, as far as that decides what AWS charges. A value fits into
    /// four bits, and 0 stands for a class that is not known yet.
    PeerClass {
        NODE = 1, "node";
        ZONE = 2, "zone";
        OTHER_ZONE = 3, "other-zone";
        /// In the VPC, but in no subnet that the agent knows of.
        VPC = 4, "vpc";
        PEERED = 5, "peered";
        INTERNET = 6, "internet";
        S3 = 7, "s3";
        DYNAMODB = 8, "dynamodb";
        NAT = 10, "nat";
        /// The NAT gateway is in another zone.
        FAR_NAT = 11, "far-nat";
        NAT_TO_S3 = 12, "nat-to-s3";
        FAR_NAT_TO_S3 = 13, "far-nat-to-s3";
        NAT_TO_DYNAMODB = 14, "nat-to-dynamodb";
        FAR_NAT_TO_DYNAMODB = 15, "far-nat-to-dynamodb";
    }
}

impl PeerClass {
    pub const UNKNOWN: Self = Self(0);

    pub const fn crosses_nat_gateway(self) -> bool {
        self.0 >= Self::NAT.0
    }
}

/// The group of `PEER_CLASSES` that has the VPC's own ranges. Each further group is one route table.
pub const VPC_GROUP: u32 = 0;

/// A value of `PEER_CLASSES`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Destination {
    pub class: PeerClass,
    /// For a subnet of the node's zone, the group that has its route table. Otherwise it is 0.
    pub route_table: u8,
}

/// Whose bytes a count has. They are a pod's, or else those that the node has passed on for a Service's frontend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct TrafficKey<A = Addr> {
    /// The index of the pod's veth, or 0.
    pub veth: u32,
    /// This and the next two fields are the frontend's, and are zero for a pod.
    pub address: A,
    pub port: u16,
    pub protocol: u8,
    pub class: PeerClass,
}

/// Bytes of IP packets, headers included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct ByteCounts {
    pub sent: u64,
    pub received: u64,
}

layout!(Destination = 2, TrafficKey = 12, TrafficKey<Addr6> = 24, ByteCounts = 16);
