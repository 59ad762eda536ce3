//! Prometheus series. Those that name a pod, a workload or a policy are not for every client.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use podlane_ipam::Api;
use podlane_messages::drops::DenialCount;
use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::traffic_series::{TrafficSeries, label_value};
use crate::{
    allowances::EniCounters,
    cloud::Counts,
    datapath::{Counters, Denials},
    notices::Reason,
    policy::Causes,
    report::{NodeReport, Report},
};

type Label = [(&'static str, String); 1];

/// ADDs are counted as they happen. Every other series is read when it is scraped.
pub struct AddMetrics {
    add_seconds: Histogram,
    count: AtomicU64,
    refusals: Family<Label, Counter>,
    shortages: AtomicU64,
    /// Pods that were handed back to their controllers.
    pub returned: Counter,
}

impl Default for AddMetrics {
    fn default() -> Self {
        // `increase()` sees the first failure only if the series was there before it.
        let refusals = Family::<Label, Counter>::default();
        for reason in Reason::of_refusals() {
            refusals.get_or_create(&[("reason", reason.to_string())]).inc_by(0);
        }
        Self {
            add_seconds: Histogram::new(exponential_buckets(0.001, 2.0, 17)),
            count: AtomicU64::new(0),
            refusals,
            returned: Counter::default(),
            shortages: AtomicU64::new(0),
        }
    }
}

impl AddMetrics {
    pub fn time_add(&self, duration: Duration) {
        self.count.fetch_add(1, Relaxed);
        self.add_seconds.observe(duration.as_secs_f64());
    }

    pub fn count_refusal(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.to_string())]).inc();
        self.shortages.fetch_add(matches!(reason, Reason::NoAddress(_)).into(), Relaxed);
    }
}

struct Page(Registry);

impl Page {
    fn gauge(&mut self, name: &str, help: &str, value: impl Into<u64>) {
        self.0.register(name, help, ConstGauge::new(value.into().cast_signed()));
    }

    fn gauges<K: ToString>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (K, u64)>,
    ) {
        let family = Family::<Label, Gauge>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key.to_string())]).set(value.cast_signed());
        }
        self.0.register(name, help, family);
    }

    fn counters<K: ToString>(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: impl IntoIterator<Item = (K, u64)>,
    ) {
        let family = Family::<Label, Counter>::default();
        for (key, value) in values {
            family.get_or_create(&[(label, key.to_string())]).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    fn text(&self) -> Result<String> {
        let mut page = String::new();
        text::encode(&mut page, &self.0)?;
        Ok(page)
    }
}

fn calls(node: &NodeReport, which: fn(&Counts) -> u64) -> impl Iterator<Item = (String, u64)> {
    Api::ALL.iter().map(move |api| (api.to_string(), node.ec2_calls.get(api).map_or(0, which)))
}

/// `traffic` is absent for a client that may see no names.
pub fn own(report: &Report, adds: &AddMetrics, traffic: Option<&TrafficSeries>) -> Result<String> {
    let mut page = Page(Registry::with_prefix("podlane"));
    page.gauge(
        "names_withheld",
        "Whether this page lacks the series that have names",
        traffic.is_none(),
    );
    page.gauges("build_info", "The agent's version", "version", [(&report.version, 1)]);
    page.gauge("ready", "Whether the readiness probe passes", report.ready);
    let problems = report.warnings.iter().map(|warning| (&warning.reason, 1));
    page.gauges("problem", "A problem that `podlane status` explains", "reason", problems);
    let watches = report.watches.iter().map(|watch| (&watch.kind, watch.current.into()));
    page.gauges("watch_current", "Whether changes of a kind reach the node", "kind", watches);
    page.0.register("add_duration_seconds", "How long ADDs took", adds.add_seconds.clone());
    page.0.register("add_failures", "ADDs that failed", adds.refusals.clone());
    page.0.register(
        "returned_pods",
        "Pods handed back to their controllers",
        adds.returned.clone(),
    );
    if let Some(node) = &report.node {
        pool(&mut page, node);
        page.counters("ec2_calls", "Calls to EC2", "action", calls(node, |counts| counts.calls));
        page.counters(
            "ec2_errors",
            "Calls that failed",
            "action",
            calls(node, |counts| counts.errors),
        );
        page.counters(
            "ec2_throttled",
            "Calls that were throttled",
            "action",
            calls(node, |c| c.throttled),
        );
        page.gauge("fast_path", "Whether connections skip the stack", node.datapath.fast_path);
        page.gauge("flows", "Connections in the flow table", node.datapath.flows);
        page.gauge("flows_limit", "Connections that the table holds", node.datapath.max_flows);
        page.counters(
            "flow_table_events",
            "Changes to the table",
            "event",
            Counters::table_events()?,
        );
        page.counters("packets", "Packets that the programs passed", "path", Counters::packets()?);
        page.counters("drops", "Packets that the programs refused", "reason", Counters::drops()?);
        let help = "Answers of trusted resolvers to pods whose look-ups are read";
        page.counters("dns_answers", help, "outcome", Counters::dns_answers()?);
        allowances(&mut page, &EniCounters::read(node));
    }
    let Some((node, traffic)) = report.node.as_ref().zip(traffic) else { return page.text() };
    let heavy =
        node.datapath.heavy_pods.iter().map(|(pod, &flows)| (label_value(pod), flows.into()));
    page.gauges("pod_flows", "Connections of a pod that holds much of the table", "pod", heavy);
    policy(&mut page)?;
    let (mut text, mut unprefixed) = (String::new(), Registry::default());
    traffic.register(&mut unprefixed, node.datapath.open_cost_metrics)?;
    text::encode_registry(&mut text, &unprefixed)?;
    Ok(text + &page.text()?)
}

fn policy(page: &mut Page) -> Result<()> {
    let family = Family::<[(&str, String); 3], Counter>::default();
    for DenialCount { policy, direction, denied, audited } in
        Causes::read()?.by_policy(&Denials::open()?.counts()?)
    {
        let policy = label_value(&policy);
        for (verdict, count) in [("denied", denied), ("audited", audited)] {
            let labels = [
                ("policy", policy.clone()),
                ("direction", direction.to_string()),
                ("verdict", verdict.into()),
            ];
            family.get_or_create(&labels).inc_by(count);
        }
    }
    page.0.register("policy_denials", "Connections that network policy does not allow", family);
    Ok(())
}

fn allowances(page: &mut Page, counters: &EniCounters) {
    let family = Family::<[(&str, String); 2], Counter>::default();
    for (link, allowance, packets) in counters.exceeded() {
        let labels =
            [("link", link.escape_default().to_string()), ("allowance", allowance.name.into())];
        family.get_or_create(&labels).inc_by(packets);
    }
    page.0.register("ena_allowance_exceeded", "Packets that EC2 has queued or dropped", family);
    page.gauges(
        "ena_conntrack_allowance_available",
        "Further connections that the security groups can track",
        "link",
        counters.connections_available().map(|(link, count)| (link.escape_default(), count)),
    );
}

fn pool(page: &mut Page, node: &NodeReport) {
    let pool = &node.pool;
    let states = [("used", pool.used), ("cooling", pool.cooling), ("free", pool.free)];
    page.gauges("addresses", "Addresses in the pool", "state", states.map(|(s, n)| (s, n.into())));
    if let Some(ipv6) = &pool.ipv6 {
        page.gauge("ipv6_addresses", "Pods that have an IPv6 address", ipv6.used);
        page.gauge("ipv6_prefixes", "IPv6 prefixes on the primary ENI", ipv6.prefixes.len() as u64);
    }
    page.gauge("enis", "ENIs that are attached, or on their way", pool.enis.len() as u64);
    page.gauge("enis_limit", "ENIs that may be attached", pool.max_enis);
    page.gauge("pod_capacity", "Pods with an address that the node can hold", pool.room.capacity);
    page.gauge("pod_room", "Further pods that can get an address", pool.room.pods);
    let networks = || node.networks.iter().filter_map(|it| Some((it.name, it.pool.as_ref()?)));
    if networks().next().is_some() {
        let (pods, room) = (
            networks().map(|(name, it)| (name, it.room.used.into())),
            networks().map(|(name, it)| (name, it.room.pods.into())),
        );
        page.gauges("network_pods", "Pods that have an address of a network", "network", pods);
        page.gauges("network_pod_room", "Further pods that can get one", "network", room);
    }
    let subnets = pool.subnets.iter().map(|(id, &free)| (id, free.into()));
    page.gauges(
        "subnet_free_addresses",
        "Free addresses in a subnet that the pool uses",
        "subnet",
        subnets,
    );
    page.gauge("waiting_pods", "ADDs that wait for an address", node.waiting_pods);
    if let Some(kubelet) = node.kubelet_max_pods {
        page.gauge("kubelet_max_pods", "kubelet's limit", kubelet);
    }
    page.gauge(
        "max_pods_mismatch",
        "Whether kubelet's limit is wrong",
        crate::report::max_pods(node).mismatch().is_some(),
    );
}

/// aws-node's counters have no `_total`, which an OpenMetrics counter must, so all are gauges here.
pub fn aws_nodes(report: &Report, adds: &AddMetrics) -> Result<String> {
    let mut page = Page(Registry::with_prefix("awscni"));
    page.gauge("add_ip_req_count", "ADDs", adds.count.load(Relaxed));
    page.gauge(
        "no_available_ip_addresses",
        "ADDs that got no address",
        adds.shortages.load(Relaxed),
    );
    if let Some(node @ NodeReport { pool, .. }) = &report.node {
        let prefixes: usize = pool.enis.iter().map(|eni| eni.prefixes.len()).sum();
        page.gauge("eni_allocated", "ENIs that are attached", pool.enis.len() as u64);
        page.gauge("eni_max", "ENIs that may be attached", pool.max_enis);
        page.gauge("ip_max", "Addresses that pods can have", pool.room.capacity);
        page.gauge("total_ip_addresses", "Addresses in the pool", pool.total);
        page.gauge("assigned_ip_addresses", "Addresses that pods hold", pool.used);
        page.gauge("total_ipv4_prefixes", "Prefixes in the pool", prefixes as u64);
        page.gauges("ec2api_req_count", "Calls to EC2", "fn", calls(node, |counts| counts.calls));
        page.gauges(
            "ec2api_error_count",
            "Calls that failed",
            "fn",
            calls(node, |counts| counts.errors),
        );
    }
    page.text()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_enas_counters_become_the_series_that_the_alert_uses() {
        let counters = [("pps_allowance_exceeded", 7), ("conntrack_allowance_available", 9)];
        let mut page = Page(Registry::with_prefix("podlane"));
        allowances(&mut page, &EniCounters::of_one_link(&counters));
        let text = page.text().unwrap();
        let series: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        let expected = [
            r#"podlane_ena_allowance_exceeded_total{link="ens5",allowance="pps"} 7"#,
            r#"podlane_ena_conntrack_allowance_available{link="ens5"} 9"#,
        ];
        assert_eq!(series, expected);
    }
}
