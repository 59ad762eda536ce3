//! Whether kubelet's limit on pods is the truth.

/// Kubernetes' advice for one node. A limit of at least this is a choice, and wastes nothing.
const ADVISED: u32 = 110;

pub struct MaxPods<'a> {
    pub kubelet: Option<u32>,
    /// The pods that can have an address.
    pub addresses: u32,
    pub host_network: u32,
    /// The profile's name and its `maxPods`, if it has one.
    pub profile: Option<(&'a str, u32)>,
}

impl MaxPods<'_> {
    /// The limit that kubelet should have.
    pub fn right(&self) -> u32 {
        self.addresses + self.host_network
    }

    /// The limit to advise, which is no higher than Kubernetes advises unless somebody chose that.
    pub fn advised(&self) -> u32 {
        let chosen = self.profile.map(|(_, pods)| pods).or(self.kubelet);
        self.right().min(chosen.unwrap_or(0).max(ADVISED))
    }

    /// A condition's reason and message.
    pub fn mismatch(&self) -> Option<(&'static str, String)> {
        let (kubelet, right) = (self.kubelet?, self.right());
        if let Some((name, wanted)) =
            self.profile.filter(|&(_, wanted)| wanted != kubelet && wanted == right)
        {
            let message = format!(
                "kubelet admits {kubelet} pods, but the profile {name} sets maxPods to {wanted}"
            );
            return Some(("KubeletDiffersFromProfile", message));
        }
        let message = format!(
            "kubelet admits {kubelet} pods, but the node has room for {right}: {} with an address \
             and {} on the host's network",
            self.addresses, self.host_network
        );
        if kubelet > right {
            Some(("KubeletAboveCapacity", message))
        } else {
            // The standard figure allows for two hostNetwork pods, and most nodes have a few more.
            let wasted = right.min(ADVISED).saturating_sub(kubelet);
            (wasted >= 5 && wasted * 5 >= right.min(ADVISED))
                .then_some(("KubeletBelowCapacity", message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(kubelet: u32, addresses: u32, profile: Option<u32>) -> Option<&'static str> {
        let profile = profile.map(|pods| ("small", pods));
        MaxPods { kubelet: Some(kubelet), addresses, host_network: 1, profile }
            .mismatch()
            .map(|found| found.0)
    }

    #[test]
    fn the_standard_figure_is_too_high_with_one_host_network_pod() {
        assert_eq!(verdict(58, 56, None), Some("KubeletAboveCapacity"));
        assert_eq!(verdict(57, 56, None), None);
        assert_eq!(verdict(29, 56, None), Some("KubeletBelowCapacity"));
    }

    #[test]
    fn a_few_more_host_network_pods_are_no_mismatch() {
        for (kubelet, addresses, host_network) in
            [(4, 2, 4), (29, 27, 3), (29, 27, 7), (58, 56, 10)]
        {
            let node = MaxPods { kubelet: Some(kubelet), addresses, host_network, profile: None };
            assert_eq!(node.mismatch(), None);
        }
    }

    #[test]
    fn the_advice_stops_at_what_kubernetes_advises_unless_more_was_chosen() {
        let advised = |kubelet, addresses| {
            MaxPods { kubelet: Some(kubelet), addresses, host_network: 2, profile: None }.advised()
        };
        assert_eq!([advised(29, 432), advised(110, 27), advised(250, 232)], [110, 29, 234]);
    }

    #[test]
    fn a_cap_on_a_node_with_prefixes_is_a_mismatch_only_if_the_profile_disagrees() {
        assert_eq!(verdict(110, 432, None), None);
        assert_eq!(verdict(110, 249, Some(250)), Some("KubeletDiffersFromProfile"));
        assert_eq!(verdict(29, 11, Some(12)), Some("KubeletDiffersFromProfile"));
    }
}
