//! The program that gives a frame its branch's VLAN tag and MACs, as the frame leaves by the trunk.
//!
//! The pipelines of both families end with a tail call to it.

use podlane_abi::DropReason;

use crate::{
    kernel::{Skb, Verdict},
    maps::{BRANCH_MACS, BRANCH_ROUTERS, DROPS},
    observe,
    shared::Lookup,
};

#[inline(always)]
pub fn run(skb: &mut Skb) -> Verdict {
    let Err(reason) = tag(skb) else { return Verdict::CONTINUE };
    observe::count(&DROPS, reason.0.into());
    Verdict::DROP
}

/// A frame that has a tag already has come through a VLAN link of aws-node's.
#[inline(always)]
fn tag(skb: &mut Skb) -> Result<(), DropReason> {
    let vlan = skb.wanted_vlan();
    let [mac @ .., _, _] = BRANCH_MACS.read(vlan.into()).ok_or(DropReason::UNKNOWN_BRANCH)?;
    let padded @ [router @ .., _, _] =
        BRANCH_ROUTERS.read(vlan.into()).ok_or(DropReason::UNKNOWN_BRANCH)?;
    let address = |macs: &mut [[u8; 6]; 2]| {
        macs[1] = mac;
        if u64::from_ne_bytes(padded) != 0 {
            macs[0] = router;
        }
    };
    let is_tagged =
        skb.vlan() != 0 || (skb.change_header(0, address).is_ok() && skb.push_vlan(vlan));
    is_tagged.then_some(()).ok_or(DropReason::REWRITE_FAILED)
}
