//! The programs that no link has attached. Others reach them by a tail call.

use crate::IpFamily;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CalledProgram {
    /// Its name in an eBPF object, and that of its pin.
    pub name: &'static str,
    /// Its place in `TAIL_CALLS`.
    pub place: u32,
}

impl CalledProgram {
    pub const IPV4_PIPELINE: Self = Self { name: "podlane_ipv4", place: 0 };
    pub const IPV6_PIPELINE: Self = Self { name: "podlane_ipv6", place: 1 };
    /// It reads the DNS messages of both families.
    pub const DNS: Self = Self { name: "podlane_dns", place: 2 };
    /// It tags the frames of branches, in both families.
    pub const VLAN_TAG: Self = Self { name: "podlane_vlan_tag", place: 3 };
    /// Those that a pipeline may end with.
    pub const AFTER_PIPELINE: [Self; 2] = [Self::DNS, Self::VLAN_TAG];
    /// Each comes before the programs that call it, which is the order to install them in.
    pub const ALL: [Self; 4] =
        [Self::DNS, Self::VLAN_TAG, Self::IPV4_PIPELINE, Self::IPV6_PIPELINE];

    /// The program that handles a family's packets. It finds their [`crate::Hook`] in `cb[0]`.
    pub fn pipeline(family: IpFamily) -> Self {
        family.pick(Self::IPV4_PIPELINE, Self::IPV6_PIPELINE)
    }
}
