//! `podlane max-pods`: how many pods fit on an instance type.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    num::NonZeroU32,
    path::PathBuf,
};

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

/// Work out how many pods fit on an instance type
///
/// The limits come from this node, from EC2 with --instance-type, or from --enis and
/// --ips-per-eni. With no other option the result is AWS's standard figure.
#[derive(Debug, clap::Args)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Args {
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
    /// Show the arithmetic
    #[arg(long)]
    explain: bool,
    /// What to print
    #[arg(long, short, value_enum, default_value_t = Format::Number)]
    output: Format,
}

const EXPRESSION_HELP: &str = "The result, in terms of default_enis, ips_per_eni, max_pods, \
                               instance_type, vcpus and memory_mib";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Number,
    Json,
    /// A kubelet configuration drop-in
    Kubelet,
    /// A node configuration for Amazon Linux 2023
    Nodeadm,
    /// Part of a Karpenter node class
    Karpenter,
}

/// The instance type to calculate for.
struct Machine {
    instance_type: Option<String>,
    limits: Limits,
    tags: BTreeMap<String, String>,
}

/// The result, and `--output json`.
#[derive(Debug, Serialize)]
struct Figure {
    max_pods: u32,
    instance_type: Option<String>,
    profile: Option<String>,
    enis: u32,
    ips_per_eni: u32,
    pod_enis: u32,
    prefix_delegation: bool,
    addresses: u32,
    host_network_pods: u32,
    /// What Karpenter's `RESERVED_ENIS` should be.
    reserved_enis: u32,
    steps: Vec<String>,
    warnings: Vec<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let figure = figure(&args).await?;
    for warning in &figure.warnings {
        eprintln!("warning: {warning}");
    }
    Ok(io::stdout().write_all(render(&figure, &args)?.as_bytes())?)
}

async fn figure(args: &Args) -> anyhow::Result<Figure> {
    let expression = args.expression.as_deref().map(str::parse::<Expression>).transpose()?;
    calculate(args, &machine(args).await?, expression)
}

async fn machine(args: &Args) -> anyhow::Result<Machine> {
    let instance_type = args.instance_type.as_ref().map(|name| name.trim().to_lowercase());
    if let Some((enis, ips_per_eni)) = args.enis.zip(args.ips_per_eni) {
        let (vcpus, memory_mib) = (args.vcpus.map_or(0, u32::from), args.memory_mib.unwrap_or(0));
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
    args: &Args,
    settings: Option<&settings::Settings>,
    machine: &Machine,
) -> anyhow::Result<(Option<String>, PoolSettings, Option<MaxPods>)> {
    let Some(profiles) = settings.map(|settings| &settings.addresses) else {
        return Ok((None, PoolSettings::default(), None));
    };
    let profile = if let Some(name) = &args.profile {
        profiles.named(name).with_context(|| format!("the settings have no profile {name:?}"))?
    } else {
        let instance_type = machine.instance_type.as_deref().unwrap_or_default();
        profiles.first_match(instance_type, &machine.tags, None).0
    };
    Ok((Some(profile.name), profile.pool, profile.max_pods))
}

fn calculate(
    args: &Args,
    machine: &Machine,
    expression: Option<Expression>,
) -> anyhow::Result<Figure> {
    let limits = &machine.limits;
    let load = || settings::load(&args.config, &Environment::from_process()?);
    let settings = (!args.config.is_empty()).then(load).transpose()?.map(|loaded| loaded.settings);
    let is_ipv6 = args.ipv6 || settings.as_ref().is_some_and(|it| !it.ip_family.has_ipv4());
    let (profile, pool, max_pods) = profile(args, settings.as_ref(), machine)?;
    let has_trunk = settings.as_ref().is_some_and(|it| it.pod_security_groups.enabled)
        && takes_trunk(machine.instance_type.as_deref().unwrap_or_default(), limits);
    let mode = Mode {
        prefix_delegation: args.prefix_delegation || pool.mode().prefix_delegation,
        custom_networking: args.custom_networking || pool.mode().custom_networking,
        max_enis: args.max_enis.or(pool.max_enis).map(u32::from),
        reserved_enis: args.reserved_enis + u32::from(has_trunk),
        max_ips: pool.max_ips,
    };
    let addresses = if is_ipv6 { IPV6_PODS } else { mode.addresses(limits) };
    ensure!(addresses > 0, "these limits and options leave no address for pods");
    let fit = addresses.saturating_add(args.host_network_pods);
    let mut steps = if is_ipv6 {
        vec![format!("with IPv6, pods on one node: {IPV6_PODS}")]
    } else {
        arithmetic(&mode, limits)
    };
    steps.splice(..0, profile.iter().map(|name| format!("profile: {name}")));
    steps.push(format!("pods: {addresses} + {} hostNetwork = {fit}", args.host_network_pods));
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
    } else if (is_ipv6 || mode.uses_prefixes(limits)) && !args.uncapped {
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
        host_network_pods: args.host_network_pods,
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

fn render(figure: &Figure, args: &Args) -> anyhow::Result<String> {
    let Figure { max_pods, reserved_enis, .. } = figure;
    let mut lines: Vec<String> = match args.output {
        Format::Json => return Ok(serde_json::to_string_pretty(figure)? + "\n"),
        _ if !args.explain => Vec::new(),
        Format::Number => figure.steps.clone(),
        _ => figure.steps.iter().map(|step| format!("# {step}")).collect(),
    };
    if args.output == Format::Karpenter && *reserved_enis > 0 {
        lines.push(format!("# Set RESERVED_ENIS={reserved_enis} on Karpenter's controller."));
    }
    lines.push(match args.output {
        Format::Number | Format::Json if args.explain => format!("max pods: {max_pods}"),
        Format::Number | Format::Json => max_pods.to_string(),
        Format::Kubelet => format!(
            "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n\
             maxPods: {max_pods}"
        ),
        Format::Nodeadm => format!(
            "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet:\n    config:\n      \
             maxPods: {max_pods}"
        ),
        Format::Karpenter => format!("spec:\n  kubelet:\n    maxPods: {max_pods}"),
    });
    Ok(lines.join("\n") + "\n")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }

    /// What the command prints for an m5.xlarge, given offline.
    async fn print(options: &[&str]) -> anyhow::Result<String> {
        let limits = ["max-pods", "--enis=4", "--ips-per-eni=15"];
        let Line { args } = Line::try_parse_from(limits.iter().chain(options))?;
        render(&figure(&args).await?, &args)
    }

    #[tokio::test]
    async fn each_option_changes_the_figure_as_the_formula_says() {
        for (options, expected) in [
            (&[][..], 58),
            (&["--host-network-pods=5"], 61),
            (&["--custom-networking"], 44),
            (&["--max-enis=2"], 30),
            (&["--max-enis=9"], 58),
            (&["--reserved-enis=1", "--custom-networking"], 30),
            (&["--prefix-delegation", "--vcpus=30"], 110),
            (&["--prefix-delegation", "--vcpus=31"], 250),
            (&["--prefix-delegation", "--uncapped"], 898),
            (&["--expression=default_enis * (ips_per_eni - 1)"], 56),
            (&["--expression=min(max_pods, vcpus * 10)", "--vcpus=4"], 40),
        ] {
            assert_eq!(print(options).await.unwrap(), format!("{expected}\n"), "{options:?}");
        }
    }

    #[tokio::test]
    async fn a_figure_that_cannot_be_had_is_an_error_and_never_a_fallback() {
        for (option, cause) in [
            ("--expression=max_pods +", "at character 11"),
            ("--expression=2 * enis", "at character 5"),
            ("--expression=max_pods - 58", "positive"),
            ("--expression=max_pods / 0", "zero"),
            ("--expression=vcpus * 10", "pass --vcpus"),
            ("--reserved-enis=4", "no address"),
        ] {
            let message = print(&[option]).await.unwrap_err().to_string();
            assert!(message.contains(cause), "{option}: {message}");
        }
    }

    #[tokio::test]
    async fn what_is_to_be_pasted_is_yaml_with_the_figure_in_its_place() {
        for (format, place) in [
            ("json", "/max_pods"),
            ("kubelet", "/maxPods"),
            ("nodeadm", "/spec/kubelet/config/maxPods"),
            ("karpenter", "/spec/kubelet/maxPods"),
        ] {
            let text = print(&["--custom-networking", "--explain", "-o", format]).await.unwrap();
            let document: serde_json::Value = serde_saphyr::from_str(&text).unwrap();
            assert_eq!(document.pointer(place), Some(&44.into()), "{text}");
            assert!(text.contains("3 * (15 - 1) = 42"), "{text}");
            assert_eq!(text.contains("RESERVED_ENIS=1"), format == "karpenter");
        }
    }

    #[tokio::test]
    async fn a_profile_is_chosen_by_instance_type_or_by_name() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let profiles = "profiles:
          - {name: small, match: {instanceTypes: [m5.*]}, maxPods: 12}
          - {name: one-eni, match: {labels: {a: b}}, pool: {maxEnis: 1}, maxPods: 99}";
        std::fs::write(&file, profiles).unwrap();
        let config = format!("--config={}", file.path().display());
        assert_eq!(print(&[&config]).await.unwrap(), "58\n");
        assert_eq!(print(&[&config, "--instance-type=M5.xlarge"]).await.unwrap(), "12\n");
        assert_eq!(print(&[&config, "--profile=one-eni"]).await.unwrap(), "16\n");
    }
}
