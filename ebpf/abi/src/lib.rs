//! The layout of podlane's eBPF maps, shared by the programs and the agent.
//!
//! Addresses are bytes in network order, and every number is in the host's order, so that
//! `bpftool map dump` reads naturally. No type has padding: it would make equal keys differ.
//!
//! A type that holds an address is generic over the [`Address`] family, and IPv4 is the default.
//! [`wide`] has the same types for an address of either family.
#![no_std]

mod address;
mod dns;
mod flow;
pub mod maps;
mod names;
mod node;
mod observe;
mod policy;
mod programs;
mod quota;
mod service;
mod traffic;
pub mod wide;

pub use address::*;
pub use dns::*;
pub use flow::*;
pub use names::*;
pub use node::*;
pub use observe::*;
pub use policy::*;
pub use programs::*;
pub use quota::*;
pub use service::*;
pub use traffic::*;

/// The version of the layouts in this crate. Maps are pinned in a folder named after it.
pub const LAYOUT_VERSION: u32 = 1;

/// The mark of a packet whose destination no pod has. A routing rule makes the stack say so. This is
/// the whole mark and not a bit of it, since the rule also sees marks such as WireGuard's 0xca6c.
pub const UNREACHABLE_MARK: u32 = 0x0800;

/// The mark of a fast connection's packet that a program has translated. If it crosses the stack,
/// podlane's netfilter rules leave it alone. It is a whole mark too, and the programs do not trust it.
pub const TRANSLATED_MARK: u32 = 0x1000;

/// The bit of the mark by which podlane's netfilter rules have a pod's packet routed as the node's own.
/// aws-node uses it for the same purpose, so other programs leave it free. After routing, on a node with
/// exemptions from SNAT, it says that the packet is exempt.
pub const NODE_ROUTE_BIT: u32 = 0x80;

/// `cb[1]` of a packet that a program has redirected to a link, whose egress program then lets it pass.
///
/// The IP stack overwrites that word, so no rule can set it. The stack keeps the length of IPv4's
/// options or the offset of an IPv6 header there, and this value is neither.
pub const REDIRECTED: u32 = 0x706c_616f;

/// `lo` is link 1 in every namespace.
pub const LOOPBACK: u32 = 1;

/// IP protocol numbers.
pub mod protocol {
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
    pub const SCTP: u8 = 132;
}

/// Turns nanoseconds of `CLOCK_MONOTONIC` into the seconds in which the maps keep time.
#[allow(clippy::cast_possible_truncation, reason = "32 bits hold 136 years since boot")]
pub const fn second(nanoseconds: u64) -> u32 {
    (nanoseconds / 1_000_000_000) as u32
}

/// Declares a one-byte code with named values. It is not an `enum`, because a map may hold any
/// byte, such as a value that a later release wrote.
macro_rules! code {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $name:ident = $value:literal, $text:literal;)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $type(pub u8);

        impl $type {
            $($(#[$about])* pub const $name: Self = Self($value);)+
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// The name that commands and metrics show.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)+
                    _ => "unknown",
                }
            }
        }
    };
}
pub(crate) use code;

/// Pins the size of each map type, and lets aya copy it.
macro_rules! layout {
    ($($type:ty = $size:literal),+ $(,)?) => {$(
        const _: () = assert!(size_of::<$type>() == $size);

        #[cfg(feature = "aya")]
        #[allow(unsafe_code)]
        // SAFETY: the type is `repr(C)`, made of integers and free of padding.
        unsafe impl aya::Pod for $type {}
    )+};
}
pub(crate) use layout;
