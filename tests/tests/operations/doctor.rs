//! Each of doctor's checks sees the fault that it is for.

use std::fs;

use podlane_tests::{
    Calls, Context, Fault, Result, Run, Spec, TestLab, doctor_checks, ensure, eventually,
};
use serde_json::Value;

use crate::{find, impostors};

/// Asserts that each check has the status, and a message that contains the text.
pub fn expect(checks: &Value, findings: &[(&str, &str, &str)]) -> Result<()> {
    findings.iter().try_for_each(|&(name, status, text)| {
        let check = find(checks, "name", name)?;
        ensure!(
            check["status"] == status
                && check["message"].as_str().is_some_and(|m| m.contains(text)),
            "wanted {status} and {text:?}: {check}"
        );
        Ok(())
    })
}

#[test]
fn a_healthy_node_has_no_finding_and_each_fault_has_its_own() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).settings("pool: {minimumIps: 4, warmIps: 0}"))?;
    let (pod, other) = (lab.add_pod("node1", "web")?, lab.add_pod("node1", "other")?);
    let changes =
        || anyhow::Ok(lab.calls()?.iter().filter(|c| c.is_mutating() && c.error.is_none()).count());
    let (before, healthy) = (changes()?, doctor_checks(&lab, "")?);
    assert!(
        healthy.as_array().context("no checks")?.iter().all(|check| check["status"] == "ok"),
        "{healthy:#}"
    );
    assert_eq!(changes()?, before, "doctor changes nothing in EC2");

    for (hops, without_token, finding) in
        [(2, false, "hop limit is 2"), (1, true, "without a token")]
    {
        lab.fault(Fault::OpenImds { node: "node1".into(), hops, without_token })?;
        expect(&doctor_checks(&lab, "")?, &[("imds-hop-limit", "warn", finding)])?;
    }
    lab.fault(Fault::BreakImds { node: "node1".into() })?;
    let findings = [("imds", "fail", "metadata"), ("agent", "warn", "IMDS does not list")];
    eventually("the agent to notice too", || expect(&doctor_checks(&lab, "")?, &findings))?;
    lab.fault(Fault::Clear)?;

    lab.fault(Fault::Deny(Calls::to("AttachNetworkInterface")))?;
    lab.fault(Fault::RemoveAddress { address: other.ip })?;
    lab.fault(Fault::FillSubnet { subnet: lab.status()?.subnets[0].name.clone(), leave: 0 })?;
    lab.sh("web", "ip link set eth0 mtu 9100")?;
    lab.sh(
        "node1",
        "iptables -P FORWARD DROP
        echo {} >/etc/cni/net.d/00-other.conflist
        ip rule add priority 30400 from 198.51.100.1 table 30400",
    )?;
    lab.agent("node1")?.set_settings("pool: {warmIsp: 1}")?;
    // Under that personality the kernel reports version 2.6, and a private mount hides the pins.
    let hidden = "unshare --mount sh -c 'mount -t tmpfs none /sys/fs/bpf; exec \"$@\"' - setarch --uname-2.6";
    expect(
        &doctor_checks(&lab, hidden)?,
        &[("kernel", "fail", "needs Linux 6.1"), ("bpffs", "fail", "restart the agent")],
    )?;
    let findings = [
        ("agent", "warn", "warmIsp"),
        ("iam", "fail", "ec2:AttachNetworkInterface"),
        ("subnet", "fail", "0 free addresses"),
        ("consistency", "fail", "default/other holds"),
        ("mtu", "fail", "default/web has an MTU of 9100"),
        ("other-cni", "fail", "00-other.conflist"),
        ("forward-policy", "fail", "FORWARD"),
        ("network-managers", "warn", "nm-cloud-setup"),
    ];
    eventually("every finding", || expect(&doctor_checks(&lab, "")?, &findings))?;

    // The agent repairs these within moments, so a loop has to keep breaking them.
    let saboteur = lab.service("node1", "saboteur")?;
    let script = format!(
        "while :; do ip link set ens5 mtu 9000; echo 1 >/proc/sys/net/ipv4/conf/ens5/rp_filter; ip route del {0} 2>/dev/null; ip address replace {0}/32 dev ens5; sleep 0.01; done",
        pod.ip
    );
    saboteur.launcher("sh")?.args(["-c", &script]).run()?;
    let findings = [
        ("mtu", "fail", "ens5 has an MTU of 9000"),
        ("rp-filter", "fail", "ens5/rp_filter must be 2"),
        ("consistency", "fail", "no route to default/web"),
        ("network-managers", "fail", &pod.ip.to_string()),
    ];
    eventually("the lasting faults", || expect(&doctor_checks(&lab, "")?, &findings))?;
    saboteur.kill()?;

    lab.agent("node1")?.kill()?;
    expect(&doctor_checks(&lab, "")?, &[("agent", "fail", "down")])
}

#[test]
fn kubelets_flags_are_read_from_the_nodes_own_kubelet_only() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1))?;
    let steps = podlane_tests::checks![
        max_pods_names_the_source_that_won_and_those_that_lost,
        impostors::only_the_nodes_own_daemons_are_believed,
        impostors::the_token_is_never_sent_by_plain_http,
    ];
    podlane_tests::run_checks(&lab, "kubelet", steps)
}

fn max_pods_names_the_source_that_won_and_those_that_lost(lab: &TestLab) -> Result<()> {
    fs::create_dir_all(lab.path("node1", "/run/k/conf.d/20")?)?;
    for (file, content) in [
        ("config.json", r#"{"kind": "KubeletConfiguration", "maxPods": 12}"#),
        ("conf.d/10.conf", "maxPods: 13"),
        ("conf.d/20/a.conf", "\u{feff}maxPods: 14\r\n"),
        ("conf.d/30.conf.bak", "maxPods: 15"),
    ] {
        fs::write(lab.path("node1", &format!("/run/k/{file}"))?, content)?;
    }
    let files = "--config /run/k/config.json --config-dir=/run/k/conf.d";
    let losers =
        "13 from the drop-in /run/k/conf.d/10.conf and 12 from the config file /run/k/config.json";
    for (flag, finding) in [
        (
            "--v=2",
            (
                "warn",
                format!(
                    "14 from the drop-in /run/k/conf.d/20/a.conf, which overrides {losers}. Set maxPods there to 27"
                ),
            ),
        ),
        ("--max-pods=58", ("warn", "58 from the flag --max-pods, which overrides 14".to_owned())),
        // Without the flag, kubelet would have 14.
        ("--max-pods=110", ("warn", "Set the flag to 27".to_owned())),
        ("--max-pods=27", ("ok", "27 from the flag".to_owned())),
    ] {
        let kubelet = impostors::start_named(lab, "kubelet", "", &format!("{files} {flag}"))?;
        eventually(flag, || {
            expect(&doctor_checks(lab, "")?, &[("max-pods", finding.0, &finding.1)])
        })?;
        kubelet.kill()?;
    }
    Ok(())
}
