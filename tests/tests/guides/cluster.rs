//! The guides that start with no podlane.

use std::process;

use podlane_tests::{
    Guide, KubeProxy, Lab, Result, Spec, TestLab, ensure, ensure_documented, eventually,
};

/// Takes a lab down even if the test fails before the guide does so.
struct NamedLab(String);

impl Drop for NamedLab {
    fn drop(&mut self) {
        Lab::down(&self.0).ok();
    }
}

#[test]
fn trying_podlane_in_the_lab_goes_as_the_guide_says() -> Result<()> {
    let lab = NamedLab(format!("test-{}-guide", process::id()));
    let mut guide = Guide::with_own_lab("guides/try-it.md", &lab.0)?;
    guide.run_through("podlane status")?;

    let cluster = Lab::open(&lab.0)?.cluster()?;
    let doctor = "-n kube-system exec daemonset/podlane -- podlane doctor";
    eventually("the sample of doctor's output", || {
        ensure_documented("support.md", &format!("kubectl {doctor}"), &cluster.run(doctor)?)
    })?;

    guide.finish()?;
    ensure!(Lab::open(&lab.0).is_err(), "the lab is still up");
    Ok(())
}

/// The lab's cluster stands in for the one that `aws` or `kubeadm` would have made.
#[test]
fn each_way_to_install_gives_a_pod_an_address_of_the_vpc() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent().kubernetes(KubeProxy::Iptables))?;
    let cluster = lab.cluster()?;
    let install = |page: &str, left_out: &[&str]| {
        let mut guide = Guide::on(&cluster, page)?.without(left_out)?;
        let listed = guide.run_through("kubectl get pod hello")?;
        let address = lab.ip("hello")?;
        ensure!(listed.contains(&address.to_string()), "{address} is not in {listed}");
        ensure!(lab.node("node1")?.eni_of(address).is_some(), "EC2 has not assigned {address}");
        guide.finish()
    };
    let uninstall = || {
        Guide::on(&cluster, "install.md#Uninstalling")?.finish()?;
        let conflists = lab.sh("node1", "ls /etc/cni/net.d")?;
        ensure!(!conflists.contains("podlane"), "{conflists} is left");
        Ok(())
    };

    let build = ["cargo xtask dist", "skopeo", "cargo install"];
    Guide::on(&cluster, "guides/build.md")?.without(&build)?.finish()?;
    install("guides/install-eks.md", &["aws"])?;
    uninstall()?;
    install("guides/install-kubeadm.md", &["aws", "sudo kubeadm"])?;
    uninstall()?;

    let mut gitops = Guide::on(&cluster, "guides/gitops.md")?;
    gitops.run_through("rollout status")?;
    cluster.wait_until_ready()?;
    gitops.finish()?;
    let status = cluster.run("-n kube-system exec daemonset/podlane -- podlane status")?;
    ensure!(status.contains("general"), "the guide's profile is not in force:\n{status}");
    Ok(())
}
