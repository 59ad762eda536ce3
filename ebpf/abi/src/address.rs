//! IP addresses as the maps hold them.

use crate::layout;

/// An address of one IP family.
pub trait Address: Copy + Default + Eq + 'static {
    /// In a key, stands for every address of the node.
    const ANY: Self;
    /// The length of a prefix that matches one address.
    const BITS: u32;

    fn is_loopback(self) -> bool;
    fn is_link_local(self) -> bool;
    /// Whether this is a multicast, reserved or broadcast address.
    fn is_group(self) -> bool;
    /// The address in words, each as a register holds it after a load from a packet.
    fn words(self) -> impl Iterator<Item = u32>;
}

/// An IPv4 address.
#[derive(Clone, Copy, Debug, Default, Eq, PartialOrd, Ord)]
#[repr(C, align(4))]
pub struct Addr {
    pub octets: [u8; 4],
}

impl Addr {
    /// In a key, stands for every address of the node.
    pub const ANY: Self = Self { octets: [0; 4] };

    const fn word(self) -> u32 {
        u32::from_ne_bytes(self.octets)
    }
}

impl Address for Addr {
    const ANY: Self = Self::ANY;
    const BITS: u32 = 32;

    #[inline]
    fn is_loopback(self) -> bool {
        self.octets[0] == 127
    }

    #[inline]
    fn is_link_local(self) -> bool {
        self.octets[0] == 169 && self.octets[1] == 254
    }

    #[inline]
    fn is_group(self) -> bool {
        self.octets[0] >= 224
    }

    #[inline]
    fn words(self) -> impl Iterator<Item = u32> {
        core::iter::once(self.word())
    }
}

// A derived comparison calls `memcmp`.
impl PartialEq for Addr {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.word() == other.word()
    }
}

impl From<core::net::Ipv4Addr> for Addr {
    fn from(address: core::net::Ipv4Addr) -> Self {
        Self { octets: address.octets() }
    }
}

impl From<Addr> for core::net::Ipv4Addr {
    fn from(address: Addr) -> Self {
        address.octets.into()
    }
}

layout!(Addr = 4);
