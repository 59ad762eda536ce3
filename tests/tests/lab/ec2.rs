use std::thread;

use podlane_tests::{
    Calls, EC2, EniSpec, Fault, Iam, NodeSpec, Result, Run, Spec, SubnetSpec, TestLab, ensure,
    eventually, tools,
};

fn run_boto3(iam: Iam, cases: &str) -> Result<()> {
    let subnet = |name: &str, cidr| SubnetSpec::new(name, cidr).tag("name", name);
    let spec = Spec::workers(1)
        .node(NodeSpec::new("xen").instance_type("t2.medium"))
        .subnet(subnet("main", "10.0.0.0/19"))
        .subnet(subnet("tiny", "10.0.64.0/28"))
        .subnet(subnet("elsewhere", "10.0.65.0/24").zone("us-west-2b"));
    let lab = TestLab::up(spec.iam(iam).no_agent())?;
    lab.fault(Fault::AddEni(EniSpec::detached().description("foreign")))?;
    lab.command("node1", tools::python("python"))?
        .args(["-", cases])
        .feed(include_str!("boto3_client.py"))
        .map(drop)
}

#[test]
fn boto3_finds_ec2s_behaviour_and_limits() -> Result<()> {
    run_boto3(Iam::Plain, "PlainPolicy")
}

#[test]
fn the_scoped_policy_keeps_other_clusters_enis_out_of_reach() -> Result<()> {
    run_boto3(Iam::Scoped, "ScopedPolicy")
}

fn assign_one(lab: &TestLab) -> Result<String> {
    let eni = &lab.node("node1")?.enis[0].id;
    lab.call_ec2(&format!(
        "Action=AssignPrivateIpAddresses&NetworkInterfaceId={eni}&SecondaryPrivateIpAddressCount=1"
    ))
}

fn assigned(lab: &TestLab) -> Result<usize> {
    Ok(lab.node("node1")?.addresses().len())
}

#[test]
fn a_call_without_credentials_is_refused() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    assert!(
        lab.sh("node1", &format!("curl --silent -d Action=DescribeSubnets http://{EC2}/"))?
            .contains("AuthFailure")
    );
    Ok(())
}

#[test]
fn a_fault_applies_only_to_the_calls_that_it_selects() -> Result<()> {
    let lab = TestLab::up(Spec::workers(2).no_agent())?;
    lab.fault(Fault::Deny(Calls::all().from("node2")))?;
    lab.fault(Fault::Throttle(Calls::to("Assign*").skip(1).times(2)))?;
    assert!(
        lab.fault(Fault::Throttle(Calls::to("Asign*"))).is_err(),
        "a misspelt action would never strike"
    );
    for _ in 0..4 {
        assign_one(&lab)?;
        lab.call_ec2("Action=DescribeSubnets")?;
    }
    let refused: Vec<_> = lab
        .calls()?
        .into_iter()
        .enumerate()
        .filter_map(|(n, call)| Some((n, call.error?)))
        .collect();
    assert_eq!(refused, [(2, "RequestLimitExceeded".into()), (4, "RequestLimitExceeded".into())]);
    assert_eq!(assigned(&lab)?, 2);
    Ok(())
}

#[test]
fn a_lost_reply_has_its_effect_and_a_lost_request_has_none() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    lab.fault(Fault::Disconnect(Calls::mutating().times(1)))?;
    lab.fault(Fault::LoseReply(Calls::mutating().times(1)))?;
    for expected in [0, 1] {
        assert!(assign_one(&lab).is_err());
        assert_eq!(assigned(&lab)?, expected);
    }
    Ok(())
}

#[test]
fn a_stalled_call_waits_until_the_faults_are_cleared() -> Result<()> {
    for (fault, while_held) in
        [(Fault::Stall(Calls::all()), 0), (Fault::StallReply(Calls::all()), 1)]
    {
        let lab = TestLab::up(Spec::workers(1).no_agent())?;
        lab.fault(fault)?;
        let (seen, answer) = thread::scope(|scope| {
            let caller = scope.spawn(|| assign_one(&lab));
            let seen = eventually("the call to be held", || {
                ensure!(lab.status()?.stalled_calls == 1);
                assigned(&lab)
            });
            (lab.fault(Fault::Clear).and(seen), caller.join().expect("the caller does not panic"))
        });
        assert!(answer?.contains("<privateIpAddress>"));
        assert_eq!((seen?, assigned(&lab)?), (while_held, 1));
    }
    Ok(())
}

#[test]
fn a_subnet_can_be_fragmented_filled_and_freed() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let eni = lab.node("node1")?.enis[0].id.clone();
    let assign =
        |prefixes| lab.fault(Fault::AddAddresses { eni: eni.clone(), count: 1, prefixes }).is_ok();
    lab.fault(Fault::FragmentSubnet { subnet: "main".into() })?;
    assert_eq!([assign(true), assign(false)], [false, true]);
    lab.fault(Fault::FillSubnet { subnet: "main".into(), leave: 1 })?;
    assert_eq!([assign(false), assign(false)], [true, false]);
    lab.fault(Fault::FreeSubnet { subnet: "main".into() })?;
    assert_eq!([assign(true), assign(false)], [true, true]);
    Ok(())
}

#[test]
fn a_new_eni_is_not_found_while_descriptions_lag() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    lab.fault(Fault::DescribeLag { millis: 300_000 })?;
    let eni = lab.fault(Fault::AddEni(EniSpec::detached()))?.expect("an id");
    let describe = format!("Action=DescribeNetworkInterfaces&NetworkInterfaceId.1={eni}");
    assert!(lab.call_ec2(&describe)?.contains("InvalidNetworkInterfaceID.NotFound"));
    lab.fault(Fault::DescribeLag { millis: 0 })?;
    assert!(lab.call_ec2(&describe)?.contains("<status>available</status>"));
    Ok(())
}
