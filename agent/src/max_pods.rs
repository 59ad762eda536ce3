//! Works out how many pods fit on an instance type, for `podlane max-pods`.

use std::{collections::BTreeMap, num::NonZeroU32, path::PathBuf};

use anyhow::{Context, bail, ensure};
use podlane_ipam::{
    Expression, Limits, MaxPods, PoolSettings, Variables,
    capacity::{
        IPV6_PODS, Mode, PREFIX_SIZE, STANDARD_HOST_NETWORK_PODS, recommended_cap, takes_trunk,
    },
};
use serde::Serialize;

use crate::{
    cloud::Cloud,
    settings::{self, Environment},
};

// Without a doc comment, since clap would take that for the help of the command.
#[derive(Debug, clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Inputs {
    /// Ask EC2 for this type's limits; with --enis, only name the type
    #[arg(long, value_name = "TYPE")]
    instance_type: Option<String>,
    /// Offline: ENIs on the default network card
    #[arg(long, value_name = "N", requires = "ips_per_eni", value_parser = clap::value_parser!(u32).range(1..=1000))]
    enis: Option<u32>,
    /// Offline: IPv4 addresses on one ENI
    #[arg(long, value_name = "N", requires = "enis", value_parser = clap::value_parser!(u32).range(1..=1000))]
    ips_per_eni: Option<u32>,
    /// Offline: vCPUs, which choose between the caps of 110 and 250
    #[arg(long, value_name = "N", requires = "enis")]
    vcpus: Option<NonZeroU32>,
    /// Offline: memory, for an expression that uses it
    #[arg(long, value_name = "N", requires = "enis")]
    memory_mib: Option<u64>,
    /// Pods that need no address: podlane, kube-proxy and other hostNetwork DaemonSets
    #[arg(long, value_name = "N", default_value_t = STANDARD_HOST_NETWORK_PODS)]
    host_network_pods: u32,
    /// Each address slot holds a /28
    #[arg(long)]
    prefix_delegation: bool,
    /// The primary ENI carries no pods
    #[arg(long)]
    custom_networking: bool,
    /// The most ENIs to attach, the primary included
    #[arg(long, value_name = "N")]
    max_enis: Option<NonZeroU32>,
    /// ENI slots that something else takes
    #[arg(long, value_name = "N", default_value_t = 0)]
    reserved_enis: u32,
    /// Pods have only IPv6 addresses, which are no limit
    #[arg(long)]
    ipv6: bool,
    /// Do not apply AWS's caps under prefix delegation
    #[arg(long)]
    uncapped: bool,
    /// Take the mode and maxPods from these settings and aws-node's variables; flags override them
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// The profile to use, instead of the first that matches the instance's type and tags
    #[arg(long, value_name = "NAME", requires = "config")]
    profile: Option<String>,
    #[arg(long, value_name = "CEL", allow_hyphen_values = true, help = EXPRESSION_HELP)]
    expression: Option<String>,
}

const EXPRESSION_HELP: &str = "The result, in terms of default_enis, ips_per_eni, max_pods, \
                               instance_type, vcpus and memory_mib";

/// The instance type to calculate for.
struct Machine {
    instance_type: Option<String>,
    limits: Limits,
    tags: BTreeMap<String, String>,
}

/// The result, and `--output json`.
#[derive(Debug, Serialize)]
pub struct Figure {
    pub max_pods: u32,
    instance_type: Option<String>,
    profile: Option<String>,
    enis: u32,
    ips_per_eni: u32,
    pod_enis: u32,
    prefix_delegation: bool,
    addresses: u32,
    host_network_pods: u32,
    /// What Karpenter's `RESERVED_ENIS` should be.
    pub reserved_enis: u32,
    pub steps: Vec<String>,
    pub warnings: Vec<String>,
}

pub async fn figure(inputs: &Inputs) -> anyhow::Result<Figure> {
    let expression = inputs.expression.as_deref().map(str::parse::<Expression>).transpose()?;
    calculate(inputs, &machine(inputs).await?, expression)
}

async fn machine(inputs: &Inputs) -> anyhow::Result<Machine> {
    let instance_type = inputs.instance_type.as_ref().map(|name| name.trim().to_lowercase());
    if let Some((enis, ips_per_eni)) = inputs.enis.zip(inputs.ips_per_eni) {
        let (vcpus, memory_mib) =
            (inputs.vcpus.map_or(0, u32::from), inputs.memory_mib.unwrap_or(0));
        let limits =
            Limits { enis, ips_per_eni, network_card: 0, prefixes: true, vcpus, memory_mib };
        return Ok(Machine { instance_type, limits, tags: BTreeMap::new() });
    }
    let ask = async {
        let endpoint = Environment::variables().filter(|(name, _)| name == "AWS_EC2_ENDPOINT");
        let cloud = Cloud::connect(&Environment::from_vars(endpoint)?, None).await?;
        let (name, limits, tags) = if let Some(name) = instance_type {
            let (limits, ..) = cloud.limits(&name).await?;
            (name, limits, BTreeMap::new())
        } else {
            let instance = cloud.instance().await?;
            (instance.instance_type, instance.limits, instance.tags)
        };
        anyhow::Ok(Machine { instance_type: Some(name), limits, tags })
    };
    ask.await.context("cannot get the instance's limits (offline, pass --enis and --ips-per-eni)")
}

/// The name, pool settings and pod limit of the profile that `--config` selects.
fn profile(
    inputs: &Inputs,
    settings: Option<&settings::Settings>,
    machine: &Machine,
) -> anyhow::Result<(Option<String>, PoolSettings, Option<MaxPods>)> {
    let Some(profiles) = settings.map(|settings| &settings.addresses) else {
        return Ok((None, PoolSettings::default(), None));
    };
    let profile = if let Some(name) = &inputs.profile {
        profiles.named(name).with_context(|| format!("the settings have no profile {name:?}"))?
    } else {
        let instance_type = machine.instance_type.as_deref().unwrap_or_default();
        profiles.first_match(instance_type, &machine.tags, None).0
    };
    Ok((Some(profile.name), profile.pool, profile.max_pods))
}

fn calculate(
    inputs: &Inputs,
    machine: &Machine,
    expression: Option<Expression>,
) -> anyhow::Result<Figure> {
    let limits = &machine.limits;
    let load = || settings::load(&inputs.config, &Environment::from_process()?);
    let settings =
        (!inputs.config.is_empty()).then(load).transpose()?.map(|loaded| loaded.settings);
    let is_ipv6 = inputs.ipv6 || settings.as_ref().is_some_and(|it| !it.ip_family.has_ipv4());
    let (profile, pool, max_pods) = profile(inputs, settings.as_ref(), machine)?;
    let has_trunk = settings.as_ref().is_some_and(|it| it.pod_security_groups.enabled)
        && takes_trunk(machine.instance_type.as_deref().unwrap_or_default(), limits);
    let mode = Mode {
        prefix_delegation: inputs.prefix_delegation || pool.mode().prefix_delegation,
        custom_networking: inputs.custom_networking || pool.mode().custom_networking,
        max_enis: inputs.max_enis.or(pool.max_enis).map(u32::from),
        reserved_enis: inputs.reserved_enis + u32::from(has_trunk),
        max_ips: pool.max_ips,
    };
    let addresses = if is_ipv6 { IPV6_PODS } else { mode.addresses(limits) };
    ensure!(addresses > 0, "these limits and options leave no address for pods");
    let fit = addresses.saturating_add(inputs.host_network_pods);
    let mut steps = if is_ipv6 {
        vec![format!("with IPv6, pods on one node: {IPV6_PODS}")]
    } else {
        arithmetic(&mode, limits)
    };
    steps.splice(..0, profile.iter().map(|name| format!("profile: {name}")));
    steps.push(format!("pods: {addresses} + {} hostNetwork = {fit}", inputs.host_network_pods));
    let mut warnings = Vec::new();
    if mode.prefix_delegation && !limits.prefixes {
        warnings
            .push("this instance type takes no prefixes, so it gets single addresses".to_owned());
    }

    let max_pods = if let Some(expression) = expression {
        let pods = evaluate(&MaxPods::Expression(expression), machine, &mut steps)?;
        warnings.extend((pods > fit).then(|| format!("only {fit} of these {pods} pods can run")));
        pods
    } else if let Some(limit) = max_pods {
        evaluate(&limit, machine, &mut steps)?.min(fit)
    } else if (is_ipv6 || mode.uses_prefixes(limits)) && !inputs.uncapped {
        let cap = recommended_cap(limits.vcpus);
        if limits.vcpus == 0 && fit > cap {
            warnings.push("assuming 30 vCPUs or fewer; pass --vcpus".to_owned());
        }
        steps.push(format!("AWS's cap under prefix delegation (250 above 30 vCPUs): {cap}"));
        fit.min(cap)
    } else {
        fit
    };
    Ok(Figure {
        max_pods,
        instance_type: machine.instance_type.clone(),
        profile,
        enis: limits.enis,
        ips_per_eni: limits.ips_per_eni,
        pod_enis: mode.pod_enis(limits),
        prefix_delegation: mode.uses_prefixes(limits),
        addresses,
        host_network_pods: inputs.host_network_pods,
        reserved_enis: mode.reserved_enis + u32::from(mode.custom_networking),
        steps,
        warnings,
    })
}

fn evaluate(limit: &MaxPods, machine: &Machine, steps: &mut Vec<String>) -> anyhow::Result<u32> {
    let limits = &machine.limits;
    let instance_type = machine.instance_type.as_deref().unwrap_or_default();
    let MaxPods::Expression(expression) = limit else {
        let pods = limit.evaluate(Variables { instance_type, limits })?;
        steps.push(format!("maxPods: {pods}"));
        return Ok(pods);
    };
    for (variable, unknown) in [
        ("instance_type", instance_type.is_empty()),
        ("vcpus", limits.vcpus == 0),
        ("memory_mib", limits.memory_mib == 0),
    ] {
        if unknown && expression.uses(variable) {
            bail!("the expression uses {variable}: pass --{}", variable.replace('_', "-"));
        }
    }
    let pods = expression.evaluate(Variables { instance_type, limits })?;
    steps.push(format!("{} = {pods}", expression.as_str().replace(['\r', '\n'], " ")));
    Ok(pods)
}

fn arithmetic(mode: &Mode, limits: &Limits) -> Vec<String> {
    let (enis, ips) = (mode.pod_enis(limits), limits.ips_per_eni);
    let mut steps = vec![format!("ENIs on the default network card: {}", limits.enis)];
    steps.extend(mode.max_enis.map(|most| format!("at most {most}: {}", mode.eni_limit(limits))));
    steps.extend((mode.reserved_enis > 0).then(|| format!("less {} reserved", mode.reserved_enis)));
    steps.extend(
        mode.custom_networking.then(|| "less the primary, for custom networking".to_owned()),
    );
    let per_slot =
        if mode.uses_prefixes(limits) { format!(" * {PREFIX_SIZE}") } else { String::new() };
    let bound = mode.max_ips.map(|most| format!(", within maxIps {most},")).unwrap_or_default();
    steps.push(format!(
        "addresses: {enis} * ({ips} - 1){per_slot}{bound} = {}",
        mode.addresses(limits)
    ));
    steps
}
