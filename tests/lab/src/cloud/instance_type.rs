//! The limits of the instance types that the lab knows.

/// A type's limits, as `DescribeInstanceTypes` reports them.
#[derive(Clone, Copy, Debug)]
pub struct InstanceType {
    pub name: &'static str,
    pub vcpus: usize,
    pub memory_mib: usize,
    /// A bare-metal type has no hypervisor.
    pub hypervisor: Option<&'static str>,
    pub network_cards: usize,
    pub enis_per_card: usize,
    pub ips_per_eni: usize,
    pub has_ena_express: bool,
    /// The most queues of one ENI, if their number can be chosen.
    pub most_queues: Option<usize>,
    pub encrypts: bool,
    /// For how many seconds its ENIs remember an idle TCP connection by default.
    pub tcp_timeout: usize,
}

impl InstanceType {
    pub const ALL: [Self; 16] = [
        Self { hypervisor: Some("xen"), ..Self::nitro("t2.medium", 2, 4, 3, 6) },
        Self::nitro("t3.micro", 2, 1, 2, 2),
        Self::nitro("t3.small", 2, 2, 3, 4),
        Self::nitro("t3.medium", 2, 4, 3, 6),
        Self::nitro("m5.large", 2, 8, 3, 10),
        Self::nitro("m5.xlarge", 4, 16, 4, 15),
        Self::nitro("m5.2xlarge", 8, 32, 4, 15),
        Self::nitro("m5.4xlarge", 16, 64, 8, 30),
        Self::nitro("m5.24xlarge", 96, 384, 15, 50),
        Self { hypervisor: None, ..Self::nitro("m5.metal", 96, 384, 15, 50) },
        Self {
            has_ena_express: true,
            most_queues: Some(32),
            encrypts: true,
            ..Self::nitro("m6i.32xlarge", 128, 512, 15, 50)
        },
        Self {
            most_queues: Some(2),
            encrypts: true,
            tcp_timeout: 350,
            ..Self::nitro("m8i.large", 2, 8, 3, 20)
        },
        Self { encrypts: true, ..Self::nitro("c7g.large", 2, 4, 3, 10) },
        Self { encrypts: true, ..Self::nitro("p3dn.24xlarge", 96, 768, 15, 50) },
        Self { encrypts: true, network_cards: 4, ..Self::nitro("p4d.24xlarge", 96, 1152, 15, 50) },
        Self { encrypts: true, network_cards: 32, ..Self::nitro("p5.48xlarge", 192, 2048, 2, 50) },
    ];

    const fn nitro(
        name: &'static str,
        vcpus: usize,
        gib: usize,
        enis_per_card: usize,
        ips_per_eni: usize,
    ) -> Self {
        let hypervisor = Some("nitro");
        Self {
            name,
            vcpus,
            memory_mib: gib * 1024,
            hypervisor,
            network_cards: 1,
            enis_per_card,
            ips_per_eni,
            has_ena_express: false,
            most_queues: None,
            encrypts: false,
            tcp_timeout: 432_000,
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.name == name)
    }

    pub fn branches(self) -> u8 {
        match self.vcpus {
            _ if self.name.starts_with('t') || !self.takes_prefixes() => 0,
            ..=2 => 9,
            3..=4 => 18,
            5..=8 => 38,
            9..=16 => 54,
            _ => 107,
        }
    }

    pub fn takes_prefixes(&self) -> bool {
        self.hypervisor != Some("xen")
    }
}
