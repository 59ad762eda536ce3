use podlane_tests::{Fault, IMDS, Result, Spec, TestLab, ensure, eventually};

fn token(lab: &TestLab, node: &str) -> Result<String> {
    let lifetime = "X-aws-ec2-metadata-token-ttl-seconds: 600";
    lab.sh(node, &format!("curl --fail --silent --max-time 20 -X PUT -H '{lifetime}' http://{IMDS}/latest/api/token"))
}

fn get(lab: &TestLab, token: &str, path: &str) -> Result<String> {
    let header = format!("X-aws-ec2-metadata-token: {token}");
    lab.sh(
        "node1",
        &format!("curl --fail --silent -H '{header}' http://{IMDS}/latest/meta-data/{path}"),
    )
}

#[test]
fn only_the_instances_own_token_opens_its_metadata() -> Result<()> {
    let lab = TestLab::up(Spec::workers(2).no_agent())?;
    assert_eq!(get(&lab, &token(&lab, "node1")?, "instance-id")?, lab.node("node1")?.instance_id);
    assert!(get(&lab, &token(&lab, "node2")?, "instance-id").is_err());
    assert!(get(&lab, "", "instance-id").is_err());
    Ok(())
}

#[test]
fn a_token_arrives_with_a_ttl_of_one() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let chain = format!(
        "chain input {{ type filter hook input priority 0; ip saddr {IMDS} ip ttl 1 counter; }}"
    );
    lab.sh("node1", &format!("nft 'table ip watch {{ {chain}; }}'"))?;
    assert!(lab.sh("node1", "nft list ruleset")?.contains("packets 0 "));
    token(&lab, "node1")?;
    assert!(!lab.sh("node1", "nft list ruleset")?.contains("packets 0 "));
    Ok(())
}

#[test]
fn frozen_metadata_catches_up_only_when_the_fault_is_cleared() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    let (eni, token) = (lab.node("node1")?.enis.remove(0), token(&lab, "node1")?);
    let read =
        |name: &str| get(&lab, &token, &format!("network/interfaces/macs/{}/{name}", eni.mac));
    lab.fault(Fault::FreezeImds { node: "node1".into() })?;
    lab.fault(Fault::ImdsLag { millis: 0 })?;
    lab.fault(Fault::AddAddresses { eni: eni.id.clone(), count: 2, prefixes: false })?;
    lab.fault(Fault::AddVpcRange { cidr: "100.64.0.0/16".parse()? })?;
    assert_eq!(read("local-ipv4s")?, eni.primary_ip.to_string());
    lab.fault(Fault::Clear)?;
    eventually("the metadata to catch up", || {
        ensure!(read("local-ipv4s")?.lines().count() == 3);
        ensure!(read("vpc-ipv4-cidr-blocks")? == "10.0.0.0/16\n100.64.0.0/16");
        Ok(())
    })
}
