//! The maps' types with `IpAddr` for an address. User space handles both families alike in this form,
//! and narrows a key or a value to one family's layout only where it meets a map.

use core::net::IpAddr;

use crate::{Address, IpFamily};

/// A key or a value that the maps of the family `A` hold in another form.
pub trait StoredAs<A: Address>: Copy {
    type Stored;

    /// `None` if it belongs to the other family.
    fn narrow(self) -> Option<Self::Stored>;
    fn widen(stored: Self::Stored) -> Self;
}

impl<A: Address> StoredAs<A> for IpAddr {
    type Stored = A;

    fn narrow(self) -> Option<A> {
        A::of(self)
    }

    fn widen(stored: A) -> Self {
        stored.into()
    }
}

/// A key that holds no address, and so is told which family's map it is for.
impl<A: Address, T: Copy> StoredAs<A> for (IpFamily, T) {
    type Stored = T;

    fn narrow(self) -> Option<T> {
        self.0.has(A::ANY.into()).then_some(self.1)
    }

    fn widen(stored: T) -> Self {
        (IpFamily::of(A::ANY.into()), stored)
    }
}

macro_rules! without_addresses {
    ($($type:ty),+) => {$(
        impl<A: Address> StoredAs<A> for $type {
            type Stored = Self;

            fn narrow(self) -> Option<Self> {
                Some(self)
            }

            fn widen(stored: Self) -> Self {
                stored
            }
        }
    )+};
}

without_addresses!(u8, u16, u32, i32, u64, crate::Account, crate::DenialCause, crate::Frontend);
without_addresses!(crate::Local, crate::PolicySwitch, crate::Range, crate::RuleKey);
without_addresses!(crate::Ruling, crate::SlotKey, crate::Addr6);
without_addresses!(crate::ChunkKey, crate::Chunk, crate::DnsClient, crate::DnsConfig);
without_addresses!(crate::DnsStreams, crate::HostName, crate::Lookup, crate::LookupKey);
without_addresses!(crate::NameDigest, crate::ByteCounts, crate::Destination);

/// Each struct is listed with the fields that hold addresses, and then with the others.
macro_rules! with_addresses {
    ($($name:ident { $($wide:ident),+; $($plain:ident),* })+) => {$(
        pub type $name = crate::$name<IpAddr>;

        impl<A: Address> StoredAs<A> for $name {
            type Stored = crate::$name<A>;

            fn narrow(self) -> Option<Self::Stored> {
                let Self { $($wide,)+ $($plain),* } = self;
                Some(crate::$name { $($wide: StoredAs::<A>::narrow($wide)?,)+ $($plain),* })
            }

            fn widen(crate::$name { $($wide,)+ $($plain),* }: Self::Stored) -> Self {
                Self { $($wide: StoredAs::<A>::widen($wide),)+ $($plain),* }
            }
        }
    )+};
}

with_addresses! {
    Affinity { backend; expires }
    Backend { address; port, reserved }
    ClientKey { address; group }
    Config { node; epoch, timeouts, first_port, last_port, fast_path, services_known, keeps_ports }
    Denial { connection; cause, at }
    Eni { gateway; ifindex }
    Flow { tuple; mtu, exit, eni, path, flags, state, sent, expires, epoch, ack }
    FlowKey { tuple; protocol, side, reserved }
    FrontendKey { address; port, protocol, reserved }
    MemberKey { backend; set }
    Subject { address; ingress, egress }
    TraceEvent { arrived, left; length, hook, exit, path, reason }
    TraceFilter { address; until }
    TrafficKey { address; veth, port, protocol, class }
    Tuple { src, dst; src_port, dst_port }
}

impl Flow {
    /// The entry for the replies, as far as it follows from this one, which has `key`.
    pub fn twin(&self, key: &FlowKey) -> (FlowKey, Self) {
        let (tuple, exit) = (key.tuple.reversed(), key.side);
        (key.twin(&self.route()), Self { tuple, exit, flags: crate::Route::REPLY, ..*self })
    }
}
