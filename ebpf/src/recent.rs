//! The pods that a CPU has lately handled packets of. Each packet of a known connection would otherwise search
//! the node's addresses twice: for its sender, and for its receiver.

use podlane_abi::Local;

use crate::{ip::Ip, kernel};

const PLACES: usize = 64;

/// It starts as zeros.
pub struct RecentPods<A>([Copied<A>; PLACES]);

/// A copy of an entry of `LOCALS`. Every change to a pod's entry starts a new epoch, and so outdates its copies.
struct Copied<A> {
    address: A,
    epoch: u32,
    local: Local,
}

impl<A: Ip> RecentPods<A> {
    /// The pod that has `address`. `epoch` was read before this call, and `search` reads `LOCALS`.
    #[inline(always)]
    pub fn get(
        &mut self,
        address: A,
        epoch: u32,
        search: impl FnOnce(A) -> Option<Local>,
    ) -> Option<&Local> {
        // The addresses of one node differ most in their last bits.
        let last_bits = address.words().fold(0, |_, word| u32::from_be(word));
        let copied = &mut self.0[kernel::index::<PLACES>(last_bits)];
        if copied.epoch != epoch || copied.address != address || !copied.local.is_pod() {
            core::hint::cold_path();
            *copied = Copied { address, epoch, local: search(address)? };
        }
        copied.local.is_pod().then_some(&copied.local)
    }
}
