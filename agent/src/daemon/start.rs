//! Start-up. Whatever may be down for a while is retried, with the probes already answering.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use backon::{ExponentialBuilder, Retryable};
use podlane_ipam::{Instance, Load, Start};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    task::block_in_place,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::{
    Agent, LoopInputs,
    deleter::VethDeleter,
    event::Event,
    first_settings::FirstSettings,
    model::Model,
    publish::Publisher,
    reconcile::{self, Reconciler},
    sources,
    trunk::{self, TrunkInputs, TrunkKeeper},
};
use crate::{
    api::{Call, LocalApi},
    clock,
    cloud::Cloud,
    cluster::{Cluster, PodReturner},
    datapath::{self, FlowSweeper, FlowTable, HeavyUsers, Loaded},
    heap,
    host::{KernelChanges, install, processes::OtherDaemons},
    logging,
    network::Network,
    notices::{Notices, Problem},
    observe::ConnectionLogger,
    policy::{self, PolicyControl},
    queries, services,
    settings::{Environment, ServiceMode},
    state::{
        Health, Inventory, NodeCache, Predecessors, Queue, Readiness, Reserve,
        status::FastPathState,
    },
    store::{self, Saver},
    takeover,
    traffic::Accountant,
};

/// How long a first start waits for a slow API server, which knows the node's role and whether
/// aws-node is about to start here.
const NODE_WAIT: Duration = Duration::from_mins(1);
/// The jitter makes each pause up to twice as long, so the longest is 15 seconds.
const START_BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_millis(7500))
    .with_jitter()
    .without_max_times();

/// Runs until a signal comes. Nothing is undone then: the pinned programs carry on.
pub async fn run(files: Vec<PathBuf>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        outcome = Box::pin(start(files)) => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; pods keep their network");
    Ok(())
}

/// What the agent has before it changes anything on the node.
struct Startup {
    /// The settings files.
    files: Vec<PathBuf>,
    environment: Environment,
    first_settings: FirstSettings,
    notices: Notices,
    api: LocalApi,
    cluster: Cluster,
    daemons: watch::Receiver<OtherDaemons>,
    policy: PolicyControl,
    policy_changed: mpsc::Receiver<()>,
}

async fn start(files: Vec<PathBuf>) -> Result<()> {
    let environment = Environment::from_process()?;
    let _lock = store::lock()?;
    let first_settings = FirstSettings::load(&files, &environment)?;
    logging::set_level(first_settings.preferred.log_level);
    info!(version = env!("CARGO_PKG_VERSION"), "starting");
    datapath::check_kernel()?;
    let (notices, announcements) = Notices::new();
    let cluster = Cluster::join(&environment, &notices, announcements)?;
    let (gate, policy, policy_changed) =
        policy::start(&cluster, &notices, &first_settings.preferred)?;
    let (api, calls) = LocalApi::open(&notices, &cluster, gate, &first_settings.preferred).await?;
    queries::start(&cluster);
    let daemons = sources::other_daemons();
    let startup = Startup {
        files,
        environment,
        first_settings,
        notices,
        api,
        cluster,
        daemons,
        policy,
        policy_changed,
    };
    let (agent, inputs) = Box::pin(startup.take_charge(calls)).await?;
    heap::trim();
    // On a worker, its netlink requests are answered without waking another thread.
    tokio::spawn(agent.serve(inputs)).await?
}

fn service_mode(model: &Model) -> ServiceMode {
    match model.configuration.settings().services.mode {
        // The previous programs may not know when to leave a connection to kube-proxy.
        ServiceMode::Hybrid if model.health.load_failure.is_some() => ServiceMode::KubeProxy,
        mode => mode,
    }
}

impl Startup {
    async fn take_charge(self, calls: mpsc::Receiver<Call>) -> Result<(Agent, LoopInputs)> {
        let cached = store::load_node_cache();
        let is_restart = cached.is_some();
        let (cloud, mut cache) = self.learn_instance(cached).await;
        self.await_ipv6(&cloud, &mut cache.instance).await;
        if !is_restart && !store::has_ledger() {
            let _ = timeout(NODE_WAIT, self.cluster.described_or_unreachable()).await;
            self.await_consent().await;
            self.await_handover(&cloud, &cache).await;
        }
        cache.learn(&self.cluster.view().borrow());
        let inherits = !is_restart && takeover::has_traces();
        cache.has_inheritance |= inherits;
        let (events, received) = mpsc::unbounded_channel();
        let mut model = self.model(&cache, &events)?;
        model.health.settings_failure.clone_from(&self.first_settings.rollout_failure);

        let counts_bytes = sources::topology(&cloud, &model, &events);
        let loaded = self.load_programs(&mut model).await;
        install::plugin()?;
        let to_loop = events.clone();
        let sweeper =
            FlowSweeper::start(move |users| drop(to_loop.send(Event::HeavyUsers(users))))?;
        let mut network =
            Network::open(loaded.programs, cache.instance.addresses().collect(), sweeper)?;
        let kernel = KernelChanges::subscribe(network.families)?;
        let found = self.find_pods(&mut model.inventory, &mut network, inherits).await;
        found.context("cannot take stock of the node's pods")?;
        let mut saver = Saver::default();
        // Only the first agent has learnt what no later one could. The loop reports other failures.
        if !is_restart {
            saver.save(&mut model.inventory, &mut model.configuration)?;
        }

        let trunk = self.keep_trunk(&cloud, &model, &network, &events).await?;
        let Self {
            files, environment, notices, api, cluster, daemons, policy, policy_changed, ..
        } = self;
        tokio::spawn(sources::program_log(loaded.object));
        tokio::spawn(sources::settings(files, environment, events.clone()));
        let pool_outline = super::imds::follow(&cloud, &model, is_restart, &notices, &events);
        let (pod_network, pods) = watch::channel(services::PodNetwork::default());
        let inputs =
            services::Inputs { mode: service_mode(&model), daemons: daemons.clone(), pods };
        let services_changed =
            services::start(&cluster, &notices, api.service_names.clone(), inputs)?;
        api.start_managing();
        let returner = PodReturner::new(
            cluster.own_node().cloned(),
            notices.clone(),
            api.adds.returned.clone(),
        );
        let deleter = VethDeleter::new(events.clone());
        let accountant = Accountant::start(api.service_names.clone());
        let mut publisher = Publisher {
            api,
            notices: notices.clone(),
            capacity: cluster.start_node_updater(),
            pod_addresses: cluster.start_annotator(),
            pod_network,
            pool_outline,
            trunk,
            connection_log: ConnectionLogger::default(),
            counts_bytes,
        };
        publisher.configure(model.configuration.settings());
        let predecessors = Predecessors {
            aws_node: cache.has_inheritance,
            other_maps: !FlowTable::other_layouts()?.is_empty() || policy.has_lost_rules(),
        };
        let reconciler = Reconciler::new(notices.clone(), predecessors);
        let mut cluster = cluster.view();
        // The Node may have changed while the programs were loading.
        cluster.mark_changed();
        Ok((
            Agent {
                model,
                network,
                reconciler,
                saver,
                publisher,
                policy,
                accountant,
                returner,
                deleter,
                cloud,
                notices,
                events,
            },
            LoopInputs {
                calls,
                events: received,
                services_changed,
                policy_changed,
                kernel,
                cluster,
                daemons,
            },
        ))
    }

    async fn keep_trunk(
        &self,
        cloud: &Cloud,
        model: &Model,
        network: &Network,
        events: &mpsc::UnboundedSender<Event>,
    ) -> Result<watch::Sender<TrunkInputs>> {
        let instance = model.configuration.cache().instance.clone();
        let (inputs, may_ask) = (watch::Sender::default(), model.configuration.wants_trunk());
        if may_ask || model.inventory.pods().branches().next().is_some() {
            let keeper = TrunkKeeper {
                cloud: cloud.clone(),
                cluster: self.cluster.clone(),
                instance,
                notices: self.notices.clone(),
                events: events.clone(),
                may_ask,
            };
            tokio::spawn(keeper.run(inputs.subscribe()));
        } else {
            let links = network.snapshot(model.inventory.pods()).await?.links;
            // The kernel's own idle tunnels have no MAC.
            if links.values().any(|link| !link.is_up && link.mac != [0; 6]) {
                tokio::spawn(trunk::find_unused(cloud.clone(), instance, events.clone()));
            }
        }
        Ok(inputs)
    }

    async fn load_programs(&self, model: &mut Model) -> Loaded {
        let (settings, families) = (model.configuration.settings(), model.inventory.families());
        let loaded =
            self.retry(async || block_in_place(|| datapath::load(settings, families))).await;
        model.health.load_failure = loaded.failure.as_ref().map(|error| {
            format!(
                "the previous programs keep running, because the new ones did not load: {error:#}"
            )
        });
        self.notices.set(Problem::ProgramsNotLoaded, model.health.load_failure.clone());
        loaded
    }

    fn model(&self, cache: &NodeCache, events: &mpsc::UnboundedSender<Event>) -> Result<Model> {
        let configuration = self.first_settings.configure(cache)?;
        let (instance, selection) =
            (configuration.cache().instance.clone(), configuration.selection());
        info!(profile = selection.profile, reason = selection.reason, "chose a profile");
        let start = Start {
            now: clock::millis(),
            unix_seconds: clock::unix_seconds(),
            seed: fastrand::u64(..),
        };
        let (addressing, policy) = (configuration.cache().addressing, selection.policy.clone());
        let inventory = Inventory::new(store::load_ledger(), addressing, (instance, policy), start);
        let mut model = Model {
            firewall: sources::firewall(
                inventory.families(),
                configuration.settings().services.mode,
                events.clone(),
            ),
            inventory,
            configuration,
            queue: Queue::default(),
            reserve: Reserve::default(),
            health: Health::default(),
            daemons: *self.daemons.borrow(),
            has_cluster: self.cluster.own_node().is_some(),
            fast_path: FastPathState::default(),
            heavy_users: HeavyUsers::default(),
            topology: store::load_topology(),
            load: Load::default(),
        };
        model.configure_sources();
        Ok(model)
    }

    async fn find_pods(
        &self,
        inventory: &mut Inventory,
        network: &mut Network,
        inherits: bool,
    ) -> Result<()> {
        if inherits {
            let bound = self.cluster.view().borrow().pods.clone().unwrap_or_default();
            let prefix = &self.first_settings.preferred.cni.veth_prefix;
            takeover::adopt_pods(&network.host, network.families, inventory, &bound, prefix)
                .await?;
        }
        reconcile::recover_pods(inventory, network, &self.notices).await
    }

    async fn learn_instance(&self, cached: Option<NodeCache>) -> (Cloud, NodeCache) {
        let region = cached.as_ref().map(|cache| cache.instance.region.as_str());
        let cloud = self.retry(async || Ok(Cloud::connect(&self.environment, region).await?)).await;
        let cache = match cached {
            Some(cache) => cache,
            None => NodeCache::new(self.retry(async || Ok(cloud.instance().await?)).await),
        };
        (cloud, cache)
    }

    /// Waits until the instance can give pods the IPv6 addresses that the settings ask for. What is
    /// known of it may be from before it had any.
    async fn await_ipv6(&self, cloud: &Cloud, instance: &mut Instance) {
        let settings = &self.first_settings.preferred;
        let look_again = async || {
            anyhow::Ok(Instance {
                ipv6: cloud.ipv6_facts(instance.primary.mac).await?,
                ..instance.clone()
            })
        };
        let capable = async || {
            let fresh = look_again().await?;
            match fresh.obstacle_to_ipv6() {
                Some(obstacle) => bail!("ipFamily asks for IPv6, but {obstacle}"),
                None => Ok(fresh),
            }
        };
        if settings.ip_family.has_ipv6() && instance.obstacle_to_ipv6().is_some() {
            *instance = self.retry(capable).await;
        } else if settings.other_family_egress
            && instance.ipv6.addresses.is_empty()
            && let Ok(fresh) = look_again().await
        {
            *instance = fresh;
        }
    }

    /// Changes nothing while another CNI serves the node, unless the node has been given to podlane.
    async fn await_consent(&self) {
        let is_chosen = || {
            let is_labelled =
                self.cluster.view().borrow().node.as_ref().is_some_and(takeover::is_chosen);
            is_labelled || self.cluster.own_node().is_none()
        };
        while let Some(file) = install::other_cnis_conflist().filter(|_| !is_chosen()) {
            let (key, value) = podlane_messages::handover::LABEL;
            let reason = format!(
                "another CNI serves this node by {}, so podlane changes nothing. Keep podlane off the node with the \
                 chart's nodeSelector, or drain the node and label it {key}={value}",
                file.display()
            );
            self.notices.set(Problem::OtherCniActive, Some(reason.clone()));
            self.api.set_readiness(Readiness::Waiting(reason));
            sleep(Duration::from_secs(1)).await;
        }
        self.notices.set(Problem::OtherCniActive, None);
    }

    /// Changes nothing for as long as aws-node has the node.
    async fn await_handover(&self, cloud: &Cloud, cache: &NodeCache) {
        let handover = takeover::Handover {
            cluster: &self.cluster,
            daemons: &self.daemons,
            policy: &self.api.policy,
            cloud,
            instance: &cache.instance,
            settings: &self.first_settings.preferred,
        };
        handover
            .wait(|reason| {
                self.notices.set(Problem::AwsNodeActive, Some(reason.clone()));
                self.api.set_readiness(Readiness::Waiting(reason));
            })
            .await;
        self.notices.set(Problem::AwsNodeActive, None);
    }

    /// Repeats an attempt until it succeeds, and meanwhile gives its error to the readiness probe.
    async fn retry<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> T {
        let explain = |error: &anyhow::Error, _pause| {
            let error = format!("{error:#}");
            warn!(error, "cannot start yet");
            self.api.set_readiness(Readiness::NotReady(error));
        };
        let outcome = (|| attempt()).retry(START_BACKOFF).notify(explain).await;
        self.api.set_readiness(Readiness::starting());
        outcome.expect("the backoff never ends")
    }
}
