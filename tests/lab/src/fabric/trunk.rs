//! VLAN tags on a trunk's port. nftables can neither add nor remove one, so two tc programs trade the
//! tag for the packet's mark. They work on a kernel that has no VLAN links.

use anyhow::Result;

use crate::Run;
use crate::bpf::{self, instruction};
use crate::machine::Machine;

const MARK: u64 = 8;
const VLAN_TCI: u64 = 24;
const RETURN_OK: [u64; 2] = [instruction(0xb7, 0, 0, 0), instruction(0x95, 0, 0, 0)];

const UNTAG: [u64; 6] = [
    instruction(0x61, 0x12, VLAN_TCI, 0), // r2 = the tag, or 0
    instruction(0x57, 0x02, 0, 0xfff),    // r2 = its id
    instruction(0x63, 0x21, MARK, 0),     // the mark = r2
    instruction(0x85, 0, 0, 19),          // bpf_skb_vlan_pop
    RETURN_OK[0],
    RETURN_OK[1],
];

const TAG: [u64; 6] = [
    instruction(0x61, 0x13, MARK, 0), // r3 = the mark
    instruction(0x15, 0x03, 2, 0),    // if that is 0, skip two
    instruction(0xb7, 0x02, 0, 0x8100_u16.to_be() as u32), // r2 = 802.1Q
    instruction(0x85, 0, 0, 18),      // bpf_skb_vlan_push
    RETURN_OK[0],
    RETURN_OK[1],
];

pub fn attach(switch: Machine, port: &str) -> Result<()> {
    // The switch has a sysfs of its own, and shares every other folder with the machine.
    let folder = "/sys/fs/bpf";
    let sh = |script: String| switch.command("sh").args(["-ec", &script]).run().map(drop);
    sh(format!("mount -t bpf bpf {folder}; tc qdisc add dev {port} clsact"))?;
    for (direction, program) in [("ingress", UNTAG), ("egress", TAG)] {
        let pin = format!("{folder}/{direction}");
        bpf::pin(&program, &switch.path(&pin))?;
        sh(format!("tc filter add dev {port} {direction} bpf direct-action object-pinned {pin}"))?;
    }
    Ok(())
}
