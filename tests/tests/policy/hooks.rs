//! What a pod does before its kubelet has reported its address.

use podlane_tests::Result;
use serde_json::json;

use crate::probe::await_calls;
use crate::site::{Site, for_xa, labelled, pod, with};

/// kubelet reports no address until the hook has ended, and kills the pod if the hook fails.
pub fn a_post_start_hook_reaches_a_server_on_another_node(site: &Site) -> Result<()> {
    let xa = site.get("xa");
    let from = json!([{"podSelector": labelled("role", "hooked")}]);
    site.set_policies(&[for_xa("Ingress", &json!([{"from": from}]))])?;
    await_calls(&[(&site.get("xb").netns, (xa.ip, 80), false)])?;
    let labels = json!({"metadata": {"labels": {"role": "hooked"}}});
    let mut hooked = with(pod("hooked", "node2", "sleep 999"), &labels);
    let call = ["nc", "-w", "30", &xa.ip.to_string(), "80", "-e", "true"];
    hooked["spec"]["containers"][0]["lifecycle"] =
        json!({"postStart": {"exec": {"command": call}}});
    let outcome = site.start(&hooked).map(drop);
    site.cluster.run("delete --namespace x pod hooked --wait=false").and(outcome)
}
