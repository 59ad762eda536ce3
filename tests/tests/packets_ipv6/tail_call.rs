//! The attached programs are in IPv4's object, and hand each packet to its family's pipeline.

use aya::EbpfLoader;
use aya::maps::{MapData, ProgramArray};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use podlane_abi::CalledProgram;
use podlane_tests::packet::*;
use podlane_tests::{Result, shipped_object};

use crate::node::*;

const DROPPED: u32 = 2;
const REDIRECTED: u32 = 7;

#[test]
fn a_pods_ipv6_packet_is_routed_by_the_program_for_ipv6_and_dropped_without_it() -> Result<()> {
    let (node, object) = (Node::new(), shipped_object(podlane_tests::Family::V4)?);
    let mut ipv4 = EbpfLoader::new().btf(None).load(&object)?;
    let mut programs: ProgramArray<MapData> = ipv4.take_map("TAIL_CALLS").unwrap().try_into()?;
    let attached: &mut SchedClassifier =
        ipv4.program_mut("podlane_from_pod").unwrap().try_into()?;
    attached.load()?;

    let (frame, mut context) = (udp((A, 5000), (B, 53)).frame(), [0; 192]);
    // This is `ifindex` in `struct __sk_buff`.
    context[40..44].copy_from_slice(&FROM_A.1.to_ne_bytes());
    let send = || {
        let options = TestRunOptions {
            data_in: Some(&frame),
            ctx_in: Some(&context),
            ..TestRunOptions::new()
        };
        attached.test_run(options).map(|result| result.return_value)
    };
    assert_eq!(send()?, DROPPED);
    programs.set(CalledProgram::IPV6_PIPELINE.place, node.program(FROM_A.0).fd()?, 0)?;
    assert_eq!(send()?, REDIRECTED);
    Ok(())
}
