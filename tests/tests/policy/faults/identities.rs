//! A pod is judged as who it is, whatever the API server or a late node believes of its address.

use podlane_tests::{Context, Result, ensure};
use serde_json::{Value, json};

use super::rig::{Rig, SMALL_NODE};
use super::workload::pod_object;
use crate::kinds::{NETWORK_POLICY, admin_denial, in_namespace};
use crate::probe::{Probe, await_calls, check_calls, check_probes, probes_of, while_probing};
use crate::site::{labelled, with};

/// The new pods have no address in their status, and a further card's address never shows there.
pub fn an_admin_denial_holds_for_a_new_pods_first_connection(rig: &Rig) -> Result<()> {
    rig.namespaces(["vault", "intruders"])?;
    let deny = |way| rig.create(admin_denial(way, "vault", way, &in_namespace("intruders")));
    let _policies = [deny("ingress")?, deny("egress")?];
    let vault = rig.start("vault/vault", "node1", &json!({}))?;
    let free = rig.start("bystanders/free", "node1", &json!({}))?;
    for number in 0..5 {
        let new = rig.start_unreported(&format!("intruders/new{number}"), "node2", &json!({}))?;
        check_calls(&[new.calls(&vault, false), vault.calls(&new, false), new.calls(&free, true)])?;
    }

    let cards = json!({"annotations": {"k8s.amazonaws.com/nicConfig": "multi-nic-attachment"}});
    let object = pod_object("intruders/trainer", SMALL_NODE, &json!({}));
    let mut trainer = rig.prepare(with(object, &json!({"metadata": cards})))?;
    trainer.add()?;
    ensure!(trainer.pod.ips.len() == 4, "it has {:?}", trainer.pod.ips);
    let calls = probes_of(&[trainer.calls(&vault, false), trainer.calls(&free, true)]);
    let from = |&source| {
        calls.iter().map(move |probe| Probe {
            label: format!("{} from {source}", probe.label),
            source: Some(source),
            ..*probe
        })
    };
    check_probes(&trainer.pod.ips.iter().flat_map(from).collect::<Vec<_>>())
}

fn role(name: &str) -> Value {
    json!({"role": name})
}

/// The pod with the role `guarded` talks only to friends, in both directions.
fn only_friends(namespace: &str) -> Value {
    let friends = json!([{"podSelector": labelled("role", "friend")}]);
    let spec = json!({"podSelector": labelled("role", "guarded"), "ingress": [{"from": friends}], "egress": [{"to": friends}]});
    NETWORK_POLICY.with_spec(&format!("{namespace}/only-friends"), &spec)
}

pub fn an_address_does_not_pass_its_rights_on_while_an_agent_is_down(rig: &Rig) -> Result<()> {
    rig.namespaces(["reuse"])?;
    let _policy = rig.create(only_friends("reuse"))?;
    let guarded = rig.start("reuse/guarded", "node1", &role("guarded"))?;
    let staying = rig.start("reuse/staying", SMALL_NODE, &role("friend"))?;
    let leaving = rig.start("reuse/leaving", SMALL_NODE, &role("friend"))?;
    let allowed = [staying.calls(&guarded, true), guarded.calls(&staying, true)];
    await_calls(
        &[allowed, [leaving.calls(&guarded, true), guarded.calls(&leaving, true)]].concat(),
    )?;

    let (agent, address) = (rig.lab.agent("node1")?, leaving.ip());
    agent.kill()?;
    drop(leaving);
    let stranger = rig.start_unreported("reuse/stranger", SMALL_NODE, &role("stranger"));
    let stranger = stranger.or_else(|error| agent.start().and(Err(error)))?;
    let forbidden = [stranger.calls(&guarded, false), guarded.calls(&stranger, false)];
    let calls = [forbidden, allowed].concat();
    let while_down = check_calls(&calls).context("while the agent is down");
    while_down.and(while_probing(&probes_of(&calls), || agent.start()))?;
    ensure!(stranger.ip() == address, "the stranger has {}, and not {address}", stranger.ip());
    Ok(())
}

/// The rule names no namespace, so the server's node watches the Pods by their label.
pub fn a_pod_loses_its_rights_with_its_label_while_its_own_agent_is_down(rig: &Rig) -> Result<()> {
    rig.namespaces(["relabelled", "guarded"])?;
    let friends = json!([{"namespaceSelector": {}, "podSelector": labelled("role", "friend")}]);
    let spec = json!({"podSelector": {}, "ingress": [{"from": friends}]});
    let _policy = rig.create(NETWORK_POLICY.with_spec("guarded/only-friends", &spec))?;
    let guarded = rig.start("guarded/guarded", "node1", &json!({}))?;
    let staying = rig.start("relabelled/staying", "node2", &role("friend"))?;
    let leaving = rig.start("relabelled/leaving", "node2", &role("friend"))?;
    await_calls(&[staying.calls(&guarded, true), leaving.calls(&guarded, true)])?;

    let agent = rig.lab.agent("node2")?;
    agent.kill()?;
    let outcome = while_probing(&probes_of(&[staying.calls(&guarded, true)]), || {
        rig.api.patch(&leaving.object, &json!({"metadata": {"labels": role("stranger")}}))?;
        await_calls(&[leaving.calls(&guarded, false)])
    });
    agent.start().and(outcome)
}

/// After a reboot, kubelet makes new sandboxes for pods whose status still has the old addresses.
pub fn pods_that_swap_addresses_keep_their_own_rights(rig: &Rig) -> Result<()> {
    rig.namespaces(["swap"])?;
    let _policy = rig.create(only_friends("swap"))?;
    let guarded = rig.start("swap/guarded", "node1", &role("guarded"))?;
    let mut friend = rig.start("swap/friend", SMALL_NODE, &role("friend"))?;
    let mut stranger = rig.start("swap/stranger", SMALL_NODE, &role("stranger"))?;
    await_calls(&[friend.calls(&guarded, true), stranger.calls(&guarded, false)])?;
    let before = [friend.ip(), stranger.ip()];

    // A third pod holds one address for a moment, so that each ADD has only one to choose from.
    stranger.release()?;
    let placeholder = rig.start_unreported("swap/placeholder", SMALL_NODE, &json!({}))?;
    friend.release()?;
    stranger.add()?;
    let forbidden = [stranger.calls(&guarded, false), guarded.calls(&stranger, false)];
    check_calls(&forbidden)?;
    while_probing(&probes_of(&forbidden), || {
        drop(placeholder);
        friend.add()?;
        ensure!([stranger.ip(), friend.ip()] == before, "they have not swapped");
        await_calls(&[friend.calls(&guarded, true), guarded.calls(&friend, true)])
    })
}
