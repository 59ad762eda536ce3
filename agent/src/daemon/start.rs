//! Start-up. Whatever may be down for a while is retried, with the probes already answering.

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use podlane_ipam::{Load, Pool, Start};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::block_in_place,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    Agent, Inputs, Schedule, inherit, sources,
    store::{self, Memory},
};
use crate::{
    api::{Call, Front, State},
    clock,
    cloud::Cloud,
    cluster::Cluster,
    datapath::{self, Attacher, Janitor, NodeMaps},
    heap,
    host::{Changes, Host, install, processes::Neighbours},
    notices::{Notices, Problem},
    settings::{self, Environment, LogLevel, Settings},
    takeover,
};

/// How long a first start waits for a slow API server, which knows the node's role and whether
/// aws-node is about to start here.
const NODE_WAIT: Duration = Duration::from_mins(1);

pub struct Launch {
    pub files: Vec<PathBuf>,
    pub set_log_level: fn(LogLevel),
}

/// Runs until a signal comes. Nothing is undone then: the pinned programs carry on.
pub async fn run(launch: Launch) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        outcome = Box::pin(start(launch)) => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; pods keep their network");
    Ok(())
}

/// What is there before the agent changes anything on the node.
struct Surroundings {
    launch: Launch,
    environment: Environment,
    settings: Settings,
    notices: Notices,
    front: Front,
    cluster: Cluster,
    neighbours: watch::Receiver<Neighbours>,
}

async fn start(launch: Launch) -> Result<()> {
    let environment = Environment::from_process()?;
    let settings::Loaded { settings, warnings } = settings::load(&launch.files, &environment)?;
    (launch.set_log_level)(settings.log_level);
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    for warning in warnings {
        warn!(warning);
    }
    datapath::check_kernel(aya::util::KernelVersion::current()?)?;
    let _lock = store::lock()?;
    let (notices, announcements) = Notices::new();
    let cluster = Cluster::join(&environment, &notices, announcements)?;
    let (front, calls) = Front::open(&notices, &cluster).await?;
    let neighbours = sources::neighbours();
    let around =
        Surroundings { launch, environment, settings, notices, front, cluster, neighbours };
    let (agent, inputs) = Box::pin(around.take_charge(calls)).await?;
    heap::trim();
    // On a worker, its netlink requests are answered without waking another thread.
    tokio::spawn(agent.serve(inputs)).await?
}

impl Surroundings {
    async fn take_charge(self, calls: mpsc::Receiver<Call>) -> Result<(Agent, Inputs)> {
        let remembered = Memory::load();
        let is_restart = remembered.is_some();
        let (cloud, mut memory) = self.learn_instance(remembered).await;
        if !is_restart && !store::has_ledger() {
            let _ = timeout(NODE_WAIT, self.cluster.described_or_unreachable()).await;
            self.await_turn(&cloud, &memory).await;
        }
        memory.learn(&self.cluster.view().borrow());
        let selection = memory.select(&self.settings)?;
        info!(profile = selection.profile, reason = selection.reason, "chose a profile");
        memory.policy = Some(selection.policy.clone());

        let loaded = self.persist(async || block_in_place(|| datapath::load(&self.settings))).await;
        let load_failure = loaded.failure.map(|error| {
            format!(
                "the previous programs keep running, because the new ones did not load: {error:#}"
            )
        });
        self.notices.set(Problem::ProgramsNotLoaded, load_failure.clone());
        install::plugin()?;

        let (events, received) = mpsc::unbounded_channel();
        let mac = memory.instance.primary.mac;
        tokio::spawn(sources::program_log(loaded.object));
        tokio::spawn(sources::settings(self.launch.files, self.environment, events.clone()));
        tokio::spawn(sources::instance(cloud.clone(), mac, is_restart, events.clone()));
        let services_changed =
            self.cluster.follow_services(self.settings.services.mode, self.neighbours.clone())?;
        let inputs =
            Inputs { calls, events: received, services_changed, kernel: Changes::subscribe()? };

        let start = Start {
            now: clock::millis(),
            unix_seconds: clock::unix_seconds(),
            seed: fastrand::u64(..),
        };
        let mut agent = Agent {
            pool: Pool::new(
                store::load_ledger(),
                memory.instance.clone(),
                selection.policy.clone(),
                start,
            ),
            settings: self.settings,
            memory,
            selection,
            load: Load::default(),
            waiting: VecDeque::new(),
            leaving: BTreeMap::new(),
            schedule: Schedule::default(),
            inheritance: inherit::Progress::default(),
            uplink_names: Vec::new(),
            is_unsaved: false,
            is_open: false,
            load_failure,
            host: Host::connect()?,
            maps: NodeMaps::open()?,
            attacher: Attacher::new(loaded.programs)?,
            janitor: Janitor::start()?,
            cloud,
            cluster: self.cluster.view(),
            standing: self.cluster.keep_node(),
            neighbours: self.neighbours,
            front: self.front,
            notices: self.notices,
            events,
            set_log_level: self.launch.set_log_level,
        };
        agent.find_pods(is_restart).await.context("cannot take stock of the node's pods")?;
        agent.memory.save()?;
        agent.front.start_managing();
        Ok((agent, inputs))
    }

    async fn learn_instance(&self, remembered: Option<Memory>) -> (Cloud, Memory) {
        let endpoint = self.environment.ec2_endpoint.as_deref();
        let region = remembered.as_ref().map(|memory| memory.instance.region.as_str());
        let cloud = self.persist(async || Ok(Cloud::connect(endpoint, region).await?)).await;
        let memory = match remembered {
            Some(memory) => memory,
            None => Memory::new(self.persist(async || Ok(cloud.instance().await?)).await),
        };
        (cloud, memory)
    }

    /// Changes nothing for as long as aws-node has the node.
    async fn await_turn(&self, cloud: &Cloud, memory: &Memory) {
        let turn = takeover::Turn {
            cluster: &self.cluster,
            neighbours: &self.neighbours,
            cloud,
            instance: &memory.instance,
            housekeeping: &self.settings.addresses.housekeeping,
        };
        turn.wait(|reason| {
            self.notices.set(Problem::AwsNodeActive, Some(reason.clone()));
            self.front.set_state(State::Waiting(reason));
        })
        .await;
        self.notices.set(Problem::AwsNodeActive, None);
    }

    /// Repeats an attempt until it succeeds, and meanwhile gives its error to the readiness probe.
    async fn persist<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> T {
        let mut pause = 250;
        loop {
            let error = match attempt().await {
                Ok(value) => {
                    self.front.set_state(State::starting());
                    return value;
                }
                Err(error) => format!("{error:#}"),
            };
            warn!(error, "cannot start yet");
            self.front.set_state(State::NotReady(error));
            sleep(Duration::from_millis(fastrand::u64(pause / 2..pause))).await;
            pause = (pause * 2).min(15_000);
        }
    }
}

impl Agent {
    async fn find_pods(&mut self, is_restart: bool) -> Result<()> {
        if !is_restart {
            self.inherit_pods().await?;
        }
        let snapshot = self.survey().await?;
        self.recover_pods(&snapshot)
    }
}
