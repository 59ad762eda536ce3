//! Installing without Helm: from the rendered manifest, and through the demo.

use std::fs;

use podlane_tests::{
    EC2, IMDS, KubeProxy, NodeSpec, Result, Run, Spec, TestLab, bin_dir, tools, xtask,
};
use serde_json::{Value, json};

#[test]
fn the_manifest_makes_a_tainted_control_plane_ready_and_inspect_finds_it() -> Result<()> {
    let spec = Spec::of([NodeSpec::control_plane("cp1")]).no_agent().bin_dir(bin_dir()?);
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None))?;
    let cluster = lab.cluster()?;
    let misspelt = cluster.install(&json!({"settings": {"snat": {"exclued": []}}}));
    assert!(misspelt.is_err_and(|error| error.to_string().contains("exclued")));

    let manifest = fs::read_to_string(tools::repository().join("deploy/podlane.yaml"))?;
    let first_variable = "            - name: MY_NODE_NAME\n";
    assert_eq!(manifest.matches(first_variable).count(), 1, "the agent would not find the lab");
    let endpoints = [("AWS_ENDPOINT_URL_EC2", EC2), ("AWS_EC2_METADATA_SERVICE_ENDPOINT", IMDS)]
        .map(|(name, host)| format!("            - {{name: {name}, value: 'http://{host}'}}\n"));
    let manifest = manifest.replace(first_variable, &(endpoints.concat() + first_variable));
    cluster.client("kubectl")?.args(["apply", "--filename=-"]).feed(&manifest)?;
    cluster.wait_until_ready()?;

    // As on an operator's machine: a kubeconfig, and a route to the API server.
    let mut inspect = xtask()?;
    inspect.args(["inspect", "--context=lab", "status", "--output=json"]);
    inspect.env("KUBECONFIG", lab.folder().join("cluster/admin.conf")).env("NO_PROXY", "*");
    inspect.env("KUBECACHEDIR", lab.folder().join("cluster/cache"));
    let status: Value = serde_json::from_str(&lab.netns("aws")?.enter(|| inspect.run())?)?;
    assert_eq!([&status["state"], &status["profile"]["name"]], ["serving", "control-plane"]);
    assert_eq!(lab.node("cp1")?.addresses().len(), 0);
    Ok(())
}

#[test]
fn the_demo_reaches_a_pod_through_a_service() -> Result<()> {
    let output = xtask()?.args(["demo", "--kubernetes"]).run()?;
    for words in ["the node's IP stack forwarded 0 packets", "led to the server"] {
        assert!(output.contains(words), "{output}");
    }
    Ok(())
}
