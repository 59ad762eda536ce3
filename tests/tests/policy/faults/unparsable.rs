//! Objects that reach an agent in a form that it cannot parse.

use podlane_tests::{ApiFault, Context, Result, UNPARSABLE, ensure, eventually, in_parallel};
use serde_json::{Value, json};

use super::gates::{Phase, World, pairs, prepare_pods};
use super::reports::names;
use super::rig::{NODES, Rig, SMALL_NODE, Temporary};
use super::rules::service;
use super::workload::{PORT, Workload};
use crate::kinds::{
    APPLICATION_POLICY, CLUSTER_POLICY, DEFINITION, EKS_CLUSTER_POLICY, Kind, NAMESPACE,
    NETWORK_POLICY, NODE, POD, POD_IDENTITY, admin_spec, deny_rule, in_namespace,
};
use crate::probe::{await_probes, check_probes, while_probing};

/// Objects of every kind on which no probe depends. They have `decoy` in their text.
pub struct Decoys<'a> {
    _objects: Vec<Temporary<'a>>,
    _pods: Vec<Workload<'a>>,
}

impl<'a> Decoys<'a> {
    pub fn new(rig: &'a Rig) -> Result<Self> {
        rig.namespaces(["decoys"])?;
        let isolating = json!({"podSelector": {}});
        let denial = json!([deny_rule("ingress", &in_namespace("decoys"))]);
        let start = |node| rig.start(&format!("decoys/decoy-{node}"), node, &json!({}));
        let pods =
            ["node1", "node2", SMALL_NODE].into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let mut objects = vec![
            NODE.named("decoy"),
            NETWORK_POLICY.with_spec("decoys/decoy", &isolating),
            APPLICATION_POLICY.with_spec("decoys/decoy", &isolating),
            CLUSTER_POLICY.with_spec("decoy", &admin_spec("decoys", "ingress", &denial)),
            EKS_CLUSTER_POLICY.with_spec("eks-decoy", &admin_spec("decoys", "ingress", &denial)),
        ];
        objects.extend(service("decoys/decoy", &pods[0], &[("web", 80, PORT)]));
        let objects =
            objects.into_iter().map(|object| rig.create(object)).collect::<Result<_>>()?;
        Ok(Self { _objects: objects, _pods: pods })
    }
}

/// Objects that a proxy garbles while it has that fault. They are whole again when this is dropped.
pub struct Marked<'a> {
    rig: &'a Rig,
    objects: Vec<Value>,
}

impl<'a> Marked<'a> {
    /// An agent watches only the definitions of policies, so none of those can be a decoy. A policy
    /// keeps its subject, since one that might select any pod rightly cuts allowed connections.
    pub fn decoys(rig: &'a Rig, kinds: &[Kind]) -> Result<Self> {
        Self::new(rig, kinds, |kind, text| match kind {
            DEFINITION => text.contains(CLUSTER_POLICY.resource).then_some(""),
            CLUSTER_POLICY | EKS_CLUSTER_POLICY => {
                text.contains("decoy").then_some("/spec/ingress")
            }
            _ => text.contains("decoy").then_some(""),
        })
    }

    /// `choose` gets the text of each object of these kinds, and returns the field to garble, if any.
    fn new(
        rig: &'a Rig,
        kinds: &[Kind],
        choose: fn(Kind, &str) -> Option<&'static str>,
    ) -> Result<Self> {
        let mut marked = Self { rig, objects: Vec::new() };
        for &kind in kinds {
            for listed in rig.api.list_like(&kind.named(""))? {
                if let Some(field) = choose(kind, &listed.to_string()) {
                    let object = kind.object("", &json!({"metadata": listed["metadata"]}));
                    marked.annotate(&object, Some(field))?;
                    marked.objects.push(object);
                }
            }
        }
        Ok(marked)
    }

    fn annotate(&self, object: &Value, value: Option<&str>) -> Result<()> {
        self.rig.api.patch(object, &json!({"metadata": {"annotations": {UNPARSABLE: value}}}))
    }
}

impl Drop for Marked<'_> {
    fn drop(&mut self) {
        for object in &self.objects {
            // If this fails, the agents' problems stay, and the check fails for that.
            self.annotate(object, None).ok();
        }
    }
}

/// Waits until `doctor` or an Event names an unparsable object of each kind.
pub fn await_reports(rig: &Rig, node: &str, kinds: &[Kind]) -> Result<()> {
    eventually("the unparsable objects to be reported", || {
        let said = rig.diagnosis(node, "ObjectUnreadable").unwrap_or_default();
        let events = rig.refusals()?;
        for &kind in kinds {
            let about = format!("{} ", kind.name);
            let name = if kind == EKS_CLUSTER_POLICY { "/eks-decoy:" } else { "/decoy:" };
            let is_about = |event: &String| event.starts_with(&about) && event.contains(name);
            let is_named = names(&said, kind) || events.iter().any(is_about);
            ensure!(is_named, "nothing names {}: {said} {events:#?}", kind.resource);
        }
        Ok(())
    })
}

/// Every node gets all objects of a kind garbled, so that none can make up for another. Allowed
/// connections may fail meanwhile.
pub fn garbling_what_rules_depend_on_opens_nothing(
    rig: &Rig,
    world: &World<'_>,
    phase: Phase,
) -> Result<()> {
    let groups: [&[Kind]; 7] = [
        &[NETWORK_POLICY, APPLICATION_POLICY],
        &[CLUSTER_POLICY, EKS_CLUSTER_POLICY],
        &[DEFINITION],
        &[NAMESPACE],
        &[NODE],
        &[POD],
        &[POD_IDENTITY],
    ];
    let (residents, mut failures) = (pairs(&world.residents, &world.residents), Vec::new());
    for (number, kinds) in groups.into_iter().enumerate() {
        let mut newcomers = prepare_pods(rig, &format!("garbled{number}"), phase)?;
        if kinds.contains(&CLUSTER_POLICY) {
            // Those policies then deny everything, and so the look-ups too.
            for pod in &mut newcomers {
                pod.looks_up.clear();
            }
        }
        let outcome = while_probing(&world.forbidden(&residents, phase), || {
            let _faults = NODES.map(|node| rig.inject(node, kinds, ApiFault::Unparsable));
            let _marked = Marked::new(rig, kinds, |_, _| Some(""))?;
            await_reports(rig, NODES[0], kinds)?;
            let adds = in_parallel(&mut newcomers, |pod| pod.try_add().map(drop));
            adds.into_iter().collect::<Result<()>>()?;
            check_probes(&world.forbidden_with(&newcomers, phase)).context("new pods")
        });
        failures.extend(outcome.err().map(|error| format!("{}: {error:#}", kinds[0].name)));
        await_probes(&world.settled_probes(&residents, phase)).context(kinds[0].name)?;
        NODES.iter().try_for_each(|node| rig.await_health(node))?;
    }
    ensure!(failures.is_empty(), "with garbled objects of {}", failures.join("\nand of "));
    Ok(())
}
