//! `kubectl podlane status`: the nodes, the subnets and the zones at a glance.

mod room;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use podlane_ipam::{Limit, NetworkName, Room};
use podlane_messages::{
    output::{Output, duration, joined, plain, table},
    question::Question,
    report::{AgentState, Report, Warning},
};
use serde::Serialize;

use self::room::Subnet;
use super::{
    encryption::Encryption,
    session::{Agents, Answers, Missing, Privilege, paragraphs, some_of},
};

/// Show each node's pool and problems, each subnet's use, and each zone's room for pods
///
/// It fails if an agent is down or does not answer.
#[derive(clap::Args)]
pub struct ClusterStatus {
    #[command(flatten)]
    agents: Agents,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Overview {
    nodes: BTreeMap<String, NodeOverview>,
    subnets: BTreeMap<String, Subnet>,
    /// How many more pods fit in each zone.
    zones: BTreeMap<String, u32>,
    encryption: Encryption,
    #[serde(flatten)]
    missing: Missing,
}

#[derive(Serialize)]
struct NodeOverview {
    version: String,
    state: AgentState,
    /// Why the agent is not serving.
    reason: Option<String>,
    problems: Vec<Warning>,
    zone: Option<String>,
    profile: Option<String>,
    pods: Option<u32>,
    used: Option<u32>,
    free: Option<u32>,
    room: Option<u32>,
    /// What bounds that room.
    limit: Option<String>,
    /// The room of each network that has something on the node.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    networks: BTreeMap<NetworkName, Room>,
}

impl ClusterStatus {
    pub async fn run(&self) -> Result<()> {
        let session = self.agents.connect(Privilege::Operator).await?;
        let overview = Overview::of(session.ask(session.find().await?, &Question::Status).await?);
        self.output.print(&overview, Overview::describe)?;
        let down = overview.nodes.iter().filter(|(_, node)| node.state == AgentState::Down);
        let down: Vec<_> = down.map(|(name, _)| name.clone()).collect();
        ensure!(down.is_empty(), "the agent is down on {}", some_of(&down));
        overview.missing.ensure_all_answered()
    }
}

impl Overview {
    fn of(Answers { by_node, missing }: Answers<Report>) -> Self {
        let pools: Vec<_> = by_node
            .values()
            .filter_map(|report| report.node.as_ref())
            .map(|node| (node.instance.zone.as_str(), &node.pool))
            .collect();
        let reports =
            || by_node.iter().filter_map(|(name, report)| Some((name, report.node.as_ref()?)));
        let with_networks = reports()
            .flat_map(|(_, node)| node.pools().map(|pool| (node.instance.zone.as_str(), pool)));
        let subnets = room::subnets(&with_networks.collect::<Vec<_>>());
        let encryption = Encryption(
            reports()
                .map(|(name, node)| (name.clone(), node.instance.features.map(|it| it.encrypts)))
                .collect(),
        );
        let zones = room::zones(&pools, &subnets);
        let nodes =
            by_node.into_iter().map(|(name, report)| (name, NodeOverview::of(report))).collect();
        Self { nodes, subnets, zones, encryption, missing }
    }

    fn describe(&self) -> String {
        let nodes = table(
            ["NODE", "VERSION", "STATE", "PROFILE", "PODS", "FREE", "ROOM", "LIMIT", "PROBLEMS"],
            self.nodes.iter().map(|(name, node)| node.cells(name)),
        );
        let subnets = (!self.subnets.is_empty()).then(|| {
            let header = ["SUBNET", "ZONE", "RANGE", "USED", "FREE", "COUNTED"];
            table(header, self.subnets.iter().map(|(id, subnet)| subnet_cells(id, subnet)))
        });
        let zones = (!self.zones.is_empty()).then(|| {
            let rows = self.zones.iter().map(|(zone, room)| [zone.clone(), room.to_string()]);
            table(["ZONE", "MORE PODS THAT FIT"], rows)
        });
        let ending = [
            self.networks(),
            self.encryption.describe(),
            self.explanations(),
            self.missing.describe(),
        ];
        paragraphs([nodes].into_iter().chain(subnets).chain(zones).chain(ending))
    }

    fn networks(&self) -> String {
        let rows = self
            .nodes
            .iter()
            .flat_map(|(node, it)| it.networks.iter().map(move |network| (node, network)));
        let rows: Vec<_> = rows
            .map(|(node, (name, it))| {
                [name.to_string(), node.clone(), it.used.to_string(), it.pods.to_string()]
            })
            .collect();
        if rows.is_empty() {
            String::new()
        } else {
            table(["NETWORK", "NODE", "PODS", "ROOM"], rows)
        }
    }

    /// What the agents say of their states and problems, each message once.
    fn explanations(&self) -> String {
        let mut by_message = BTreeMap::<_, Vec<_>>::new();
        for (name, node) in &self.nodes {
            for message in node.reason.iter().chain(node.problems.iter().map(|it| &it.message)) {
                by_message.entry(message).or_default().push(name.clone());
            }
        }
        let lines = by_message.iter().map(|(text, nodes)| format!("On {}: {text}", some_of(nodes)));
        lines.map(|line| plain(&line)).collect::<Vec<_>>().join("\n")
    }
}

impl NodeOverview {
    fn of(Report { version, state, reason, warnings, node, .. }: Report) -> Self {
        let node = node.as_ref();
        let pool = node.map(|node| &node.pool);
        Self {
            version,
            state,
            reason,
            problems: warnings,
            zone: node.map(|node| node.instance.zone.clone()),
            profile: node.map(|node| node.profile.name.clone()),
            pods: pool.map(|pool| pool.room.used),
            used: pool.map(|pool| pool.used),
            free: pool.map(|pool| pool.free),
            room: pool.map(|pool| pool.room.pods),
            limit: pool.and_then(|pool| limit_name(&pool.room.limit)),
            networks: node
                .iter()
                .flat_map(|node| &node.networks)
                .filter_map(|it| Some((it.name, it.pool.as_ref()?.room.clone())))
                .collect(),
        }
    }

    fn cells(&self, name: &str) -> [String; 9] {
        [
            name.to_owned(),
            self.version.clone(),
            self.state.to_string(),
            joined(&self.profile),
            joined(self.pods),
            joined(self.free),
            joined(self.room),
            joined(&self.limit),
            joined(self.problems.iter().map(|problem| &problem.reason)),
        ]
    }
}

/// The kind of a limit, such as `subnet-full`, which is its tag in the report.
fn limit_name(limit: &Limit) -> Option<String> {
    Some(serde_json::to_value(limit).ok()?["limit"].as_str()?.replace('_', "-"))
}

fn subnet_cells(id: &str, subnet: &Subnet) -> [String; 6] {
    let bar = subnet.used_percent().map(|percent| {
        let filled = "#".repeat(percent as usize / 5);
        format!("{filled:.<20} {percent:>3}%")
    });
    [
        id.to_owned(),
        subnet.zone.clone(),
        joined(subnet.range),
        joined(bar),
        subnet.free.to_string(),
        format!("{} ago", duration(subnet.age_seconds)),
    ]
}
