//! `cargo xtask aws-check`, on the lab's cluster.

use podlane_tests::*;

#[test]
fn the_check_for_real_clusters_passes_and_reports_what_does_not() -> Result<()> {
    let spec = Spec::workers(2).ip_family(Families::Dual).pod_security_groups();
    let spec = spec.settings("{ipFamily: dual, podSecurityGroups: {enabled: true}}");
    let lab = TestLab::up(spec.kubernetes(KubeProxy::Iptables))?;
    let allow = vec!["10.0.0.0/16:8080".parse()?];
    let group =
        lab.fault(Fault::AddGroup { name: "web".into(), allow })?.context("it has no id")?;
    let _outside = Echo::start(&lab.netns("internet")?, 80)?;
    // Only the binary runs in the lab's namespace, where cargo could fetch nothing.
    xtask()?.arg("--help").run()?;
    let check = |port: u16| {
        let mut command = lab.cluster()?.client("env")?;
        command.arg(tools::target_dir().join("debug/xtask"));
        command.args([
            "aws-check",
            "--context=lab",
            "--image",
            BUSYBOX,
            "--security-group",
            &group,
            "--outside",
            &format!("{INTERNET}:{port}"),
        ]);
        let output = command.output_for(b"")?;
        eventually("its namespace to go", || {
            ensure!(!lab.cluster()?.run("get namespaces")?.contains("podlane-check"));
            Ok(())
        })?;
        anyhow::Ok((
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat())?,
        ))
    };
    let (has_passed, report) = check(80)?;
    assert!(has_passed && report.matches("| passed |").count() == 13, "{report}");
    assert!(report.contains("## `podlane status` on node2"), "{report}");

    let (has_passed, report) = check(81)?;
    assert!(!has_passed && report.contains("| SNAT to the outside | FAILED |"), "{report}");
    assert!(report.contains("| A hostPort | passed |"), "{report}");
    Ok(())
}
