//! The one definition of how many pods fit, shared by the calculator and the allocator.

use crate::Limits;
pub use crate::instance::takes_trunk;

/// EC2 delegates no IPv4 prefix of another length.
pub(crate) const PREFIX_LENGTH: u8 = 28;
/// The addresses in a delegated prefix.
pub const PREFIX_SIZE: u32 = 1 << (32 - PREFIX_LENGTH);

/// The pods that a node without IPv4 addresses for pods takes. A /80 sets no limit, so this is the
/// number of egress addresses.
pub const IPV6_PODS: u32 = 1021;

/// The hostNetwork pods that AWS's standard figure assumes: the CNI's own and kube-proxy.
pub const STANDARD_HOST_NETWORK_PODS: u32 = 2;

/// The choices that change how many addresses an instance can give to pods.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Mode {
    pub prefix_delegation: bool,
    /// The primary ENI carries no pods.
    pub custom_networking: bool,
    pub max_enis: Option<u32>,
    /// ENI slots that something else occupies.
    pub reserved_enis: u32,
    pub max_ips: Option<u32>,
}

impl Mode {
    /// The ENIs that may be attached, whoever owns them.
    pub fn eni_limit(&self, limits: &Limits) -> u32 {
        self.max_enis.map_or(limits.enis, |most| most.min(limits.enis))
    }

    /// The ENIs that can carry pods.
    pub fn pod_enis(&self, limits: &Limits) -> u32 {
        let unusable = self.reserved_enis.saturating_add(self.custom_networking.into());
        self.eni_limit(limits).saturating_sub(unusable)
    }

    /// Whether prefixes are asked for, supported, and small enough for `max_ips`.
    pub fn uses_prefixes(&self, limits: &Limits) -> bool {
        self.prefix_delegation
            && limits.prefixes
            && self.max_ips.is_none_or(|most| most >= PREFIX_SIZE)
    }

    /// The addresses that one slot of an ENI holds.
    pub fn slot_size(&self, limits: &Limits) -> u32 {
        if self.uses_prefixes(limits) { PREFIX_SIZE } else { 1 }
    }

    /// The addresses that `slots` more slots of `size` add to a pool that holds `held`.
    pub fn growth(&self, held: u32, slots: u32, size: u32) -> u32 {
        let allowed = self.max_ips.unwrap_or(u32::MAX).saturating_sub(held) / size;
        slots.min(allowed) * size
    }

    /// The addresses that pods can have.
    pub fn addresses(&self, limits: &Limits) -> u32 {
        let slots = self.pod_enis(limits).saturating_mul(limits.slots_per_eni());
        self.growth(0, slots, self.slot_size(limits))
    }
}

/// The figure that AWS publishes for an instance type.
pub fn standard_max_pods(limits: &Limits) -> u32 {
    Mode::default().addresses(limits).saturating_add(STANDARD_HOST_NETWORK_PODS)
}

/// The most pods that AWS recommends under prefix delegation.
pub fn recommended_cap(vcpus: u32) -> u32 {
    if vcpus > 30 { 250 } else { 110 }
}
