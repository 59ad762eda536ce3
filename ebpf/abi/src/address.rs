//! IP addresses as the maps hold them.

use core::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use crate::layout;

/// A version of IP. Each has maps of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IpFamily {
    V4,
    V6,
}

impl IpFamily {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];
    /// The bits in which the addresses of an egress range differ.
    pub const EGRESS_BITS: u8 = 10;

    pub const fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn has(self, address: IpAddr) -> bool {
        Self::of(address) == self
    }

    /// Picks the value of this family.
    pub fn pick<T>(self, ipv4: T, ipv6: T) -> T {
        if self == Self::V4 { ipv4 } else { ipv6 }
    }

    /// In a key, stands for every address of the node.
    pub fn any(self) -> IpAddr {
        self.pick(Addr::ANY.into(), Addr6::ANY.into())
    }

    /// Where the range of [`Address::is_egress`] begins. It is aws-node's.
    pub fn first_egress_address(self) -> IpAddr {
        self.pick(FIRST_EGRESS.into(), FIRST_EGRESS_6.into())
    }

    /// What follows the name of each of this family's maps.
    pub fn map_suffix(self) -> &'static str {
        self.pick("", "6")
    }
}

impl fmt::Display for IpFamily {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.pick("IPv4", "IPv6"))
    }
}

/// An address of one IP family.
pub trait Address: Copy + Default + Eq + Into<IpAddr> + 'static {
    /// In a key, stands for every address of the node.
    const ANY: Self;
    /// The length of a prefix that matches one address.
    const BITS: u32;

    /// `None` for an address of the other family.
    fn of(address: IpAddr) -> Option<Self>;
    fn is_loopback(self) -> bool;
    fn is_link_local(self) -> bool;
    /// Whether it is in the range where EC2 has the instance's own services, such as its metadata.
    fn is_instance_service(self) -> bool;
    /// Whether this is a multicast, reserved or broadcast address.
    fn is_group(self) -> bool;
    /// Whether it is an *egress address*. A pod whose own address is of the other family has one for
    /// the connections that it opens. Every node uses the same range, so none may leave the node.
    fn is_egress(self) -> bool;
    /// The address in words, each as a register holds it after a load from a packet.
    fn words(self) -> impl Iterator<Item = u32>;
}

const FIRST_EGRESS: Addr = Addr { octets: [169, 254, 172, 0] };
const FIRST_EGRESS_6: Addr6 =
    Addr6 { octets: Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0xac, 0).octets() };
/// The bits of an address's last word that name the egress range.
const EGRESS_MASK: u32 = (u32::MAX << IpFamily::EGRESS_BITS).to_be();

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

    fn of(address: IpAddr) -> Option<Self> {
        if let IpAddr::V4(address) = address { Some(address.into()) } else { None }
    }

    #[inline]
    fn is_loopback(self) -> bool {
        self.octets[0] == 127
    }

    #[inline]
    fn is_link_local(self) -> bool {
        self.octets[0] == 169 && self.octets[1] == 254
    }

    #[inline]
    fn is_instance_service(self) -> bool {
        self.is_link_local()
    }

    #[inline]
    fn is_group(self) -> bool {
        self.octets[0] >= 224
    }

    #[inline]
    fn is_egress(self) -> bool {
        self.word() & EGRESS_MASK == FIRST_EGRESS.word()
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

/// An IPv6 address.
#[derive(Clone, Copy, Debug, Default, Eq, PartialOrd, Ord)]
#[repr(C, align(4))]
pub struct Addr6 {
    pub octets: [u8; 16],
}

impl Addr6 {
    #[inline]
    const fn word(&self, index: usize) -> u32 {
        u32::from_ne_bytes(self.octets.as_chunks().0[index])
    }

    /// Whether the two agree, apart from the bits of the last word that `mask` lacks.
    #[inline]
    const fn matches(&self, other: &Self, mask: u32) -> bool {
        (self.word(0) ^ other.word(0))
            | (self.word(1) ^ other.word(1))
            | (self.word(2) ^ other.word(2))
            | ((self.word(3) ^ other.word(3)) & mask)
            == 0
    }
}

impl Address for Addr6 {
    const ANY: Self = Self { octets: [0; 16] };
    const BITS: u32 = 128;

    fn of(address: IpAddr) -> Option<Self> {
        if let IpAddr::V6(address) = address { Some(address.into()) } else { None }
    }

    #[inline]
    fn is_loopback(self) -> bool {
        self == const { Self { octets: Ipv6Addr::LOCALHOST.octets() } }
    }

    #[inline]
    fn is_link_local(self) -> bool {
        self.octets[0] == 0xfe && self.octets[1] & 0xc0 == 0x80
    }

    #[inline]
    fn is_instance_service(self) -> bool {
        self.word(0) == 0xfd00_0ec2_u32.to_be()
    }

    #[inline]
    fn is_group(self) -> bool {
        self.octets[0] == 0xff
    }

    #[inline]
    fn is_egress(self) -> bool {
        self.matches(&FIRST_EGRESS_6, EGRESS_MASK)
    }

    #[inline]
    fn words(self) -> impl Iterator<Item = u32> {
        [self.word(0), self.word(1), self.word(2), self.word(3)].into_iter()
    }
}

impl PartialEq for Addr6 {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.matches(other, u32::MAX)
    }
}

macro_rules! conversions {
    ($($stored:ty: $standard:ty),+) => {$(
        impl From<$standard> for $stored {
            fn from(address: $standard) -> Self {
                Self { octets: address.octets() }
            }
        }

        impl From<$stored> for IpAddr {
            fn from(address: $stored) -> Self {
                address.octets.into()
            }
        }
    )+};
}
conversions!(Addr: Ipv4Addr, Addr6: Ipv6Addr);

layout!(Addr = 4, Addr6 = 16);
