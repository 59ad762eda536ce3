//! Four nodes are moved under traffic. The third has a fault, and goes back.
//!
//! The steps that succeed are the commands of docs/guides/migrate.md.

use podlane_tests::*;
use serde_json::{Value, json};

use crate::aws_node;

const NODES: [&str; 4] = ["node1", "node2", "node3", "node4"];
const PORT: u16 = 80;

/// Returns whether `kubectl podlane migrate` succeeded, and all that it printed.
fn migrate(cluster: &Cluster, line: &str, variables: &[(&str, &str)]) -> Result<(bool, String)> {
    let mut command = cluster.client("env")?;
    command.arg(bin_dir()?.join("kubectl-podlane")).arg("migrate").args(line.split_whitespace());
    let output = command.envs(variables.iter().copied()).output_for(b"")?;
    Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

#[track_caller]
fn assert_ends(outcome: &(bool, String), has_succeeded: bool, words: &[&str]) {
    assert!(
        outcome.0 == has_succeeded && words.iter().all(|word| outcome.1.contains(word)),
        "{}",
        outcome.1
    );
}

/// A StatefulSet whose one pod is `web-NODE-0`.
fn workload(node: &str) -> Value {
    let (name, ports) = (format!("web-{node}"), json!([{"containerPort": PORT, "hostPort": 8080}]));
    let container =
        json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "9999"], "ports": ports});
    let pod = json!({"nodeSelector": {"kubernetes.io/hostname": node}, "terminationGracePeriodSeconds": 0, "containers": [container]});
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
    let spec = json!({"serviceName": name, "selector": {"matchLabels": {"app": name}}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": spec})
}

fn pod_on(lab: &TestLab, node: &str) -> Result<Pod> {
    eventually("the pod to run", || {
        ensure!(has_condition(&lab.cluster()?.get(&format!("pod web-{node}-0"))?, "Ready"));
        lab.pod(&format!("web-{node}-0"))
    })
}

fn moved_nodes(cluster: &Cluster) -> Result<String> {
    Ok(cluster
        .run("get nodes --selector podlane.io/cni --output name")?
        .replace("node/", "")
        .replace('\n', " "))
}

#[test]
fn a_migration_stops_at_the_node_with_a_fault_and_that_node_goes_back() -> Result<()> {
    let spec = Spec::workers(NODES.len()).no_agent();
    let values = json!({"clusterEndpoint": API_SERVER.to_string()});
    let lab = TestLab::up(spec.kubernetes(KubeProxy::None.with_values(values)))?;
    let cluster = lab.cluster()?;
    NODES.iter().try_for_each(|node| aws_node::install(&lab, node))?;
    let variables = json!({"AWS_MANAGE_ENIS_NON_SCHEDULABLE": "true", "https_proxy": "proxy:3128", "NO_PROXY": "10.0.0.0/8"});
    cluster.apply(&[
        aws_node::definition("crd.k8s.amazonaws.com", "ENIConfig"),
        aws_node::daemon_set(&variables, &[]),
    ])?;
    cluster.apply(&NODES.map(workload))?;
    let pods = NODES.iter().map(|node| pod_on(&lab, node)).collect::<Result<Vec<_>>>()?;
    cluster.apply(&[json!({"apiVersion": "crd.k8s.amazonaws.com/v1alpha1", "kind": "ENIConfig", "metadata": {"name": "a"}})])?;
    let mut guide = migration_guide(&cluster)?;
    guide.run_through("helm install")?;
    let _servers =
        pods.iter().map(|pod| Echo::start(&pod.netns, PORT)).collect::<Result<Vec<_>>>()?;
    let talk = |from: usize, to: usize| {
        Stream::start(&pods[from].netns, Protocol::Tcp, (pods[to].ip, PORT))
    };
    let streams = [talk(0, 1)?, talk(1, 3)?, talk(3, 0)?];

    // node2 keeps its rules in legacy iptables, as Bottlerocket does.
    lab.sh("node2", "iptables-nft-save | iptables-legacy-restore; nft flush ruleset
        iptables-legacy -t nat -N OWNER; iptables-legacy -t nat -A OUTPUT -d 198.51.100.2 -j OWNER -c 7 700")?;
    // On node3, a rule of aws-node's hides one that cuts the pod off.
    lab.sh("node3", &format!("ip rule add priority 2000 from {} blackhole", pods[2].ip))?;

    a_dry_run_changes_nothing(&lab, &cluster)?;
    no_node_moves_while_eks_would_put_aws_node_back(&cluster)?;
    let said = guide.run_through("migrate \"$NODE\"")?;
    assert!(said.ends_with("node1 is podlane's, and 1 of its 1 pods answer\n"), "{said}");
    assert_eq!(moved_nodes(&cluster)?, "node1 ");
    // aws-node's stand-in cannot ask for addresses, so those that it has must stay.
    lab.fault(Fault::Deny(Calls::to("Unassign*").from("node3")))?;
    let outcome = migrate(&cluster, "--all --settle=1 --timeout=40", &[])?;
    let words = [
        "node2 is podlane's, and 1 of its 1 pods answer",
        "1 of 4 nodes untouched",
        "default/web-node3-0 no longer answers",
        "--back node3",
    ];
    assert_ends(&outcome, false, &words);
    assert_eq!(moved_nodes(&cluster)?, "node1 node2 node3 ");

    assert_ends(
        &migrate(&cluster, "--all --settle=1", &[])?,
        false,
        &["node3: its move has failed"],
    );

    a_drain_that_is_held_up_leaves_the_agent(&cluster)?;
    assert_ends(&migrate(&cluster, "--back node4", &[])?, false, &["has not been moved"]);
    assert_ends(&migrate(&cluster, "--back node3", &[])?, true, &["node3 is aws-node's again"]);
    // The agent that now waits on node3 would not take over while IAM denies an action.
    lab.fault(Fault::Clear)?;
    assert_eq!(moved_nodes(&cluster)?, "node1 node2 ");
    let replacement = pod_on(&lab, "node3")?;
    ping(&pods[0].netns, replacement.ip)?;
    let node3 = lab.sh("node3", "ls /etc/cni/net.d /sys/fs/bpf; ip link")?;
    assert!(
        replacement.container_id != pods[2].container_id && !node3.contains("podlane"),
        "{node3}"
    );
    let node3 = cluster.get("node node3")?;
    assert!(node3["spec"]["taints"].is_null(), "{node3}");
    assert!(!node3["metadata"].to_string().contains("podlane.io/"), "{node3}");

    lab.sh("node3", "ip rule delete priority 2000")?;
    eventually("node3's new agent to pass its checks", || {
        let (is_ready, said) = migrate(&cluster, "node3 --dry-run", &[])?;
        ensure!(is_ready, said);
        Ok(())
    })?;
    guide.finish()?;
    assert_eq!(moved_nodes(&cluster)?, "node1 node2 node3 node4 ");

    for stream in streams {
        assert!(stream.finish()? > 0);
    }
    legacy_rules_are_cleared(&lab)
}

/// The stand-in's proxy does not exist, so the agents must not get it from the printed values.
fn migration_guide(cluster: &Cluster) -> Result<Guide> {
    let no_proxy = json!({"https_proxy": "", "HTTPS_PROXY": ""});
    Guide::on(cluster, "guides/migrate.md")?
        .lab_values(&json!({"clusterEndpoint": API_SERVER.to_string(), "env": no_proxy}))?
        .variable("NODE", "node1")
        .without(&["aws"])
}

fn a_dry_run_changes_nothing(lab: &TestLab, cluster: &Cluster) -> Result<()> {
    let proxy = lab.start_proxy()?.remove("HTTPS_PROXY").context("no proxy")?;
    let outcome = eventually("every agent to pass its checks", || {
        let outcome = migrate(
            cluster,
            "--all --dry-run --batch-size=3",
            &[("HTTPS_PROXY", &proxy), ("NO_PROXY", "example.com")],
        )?;
        ensure!(outcome.1.contains("Batch 2 would move node4"), outcome.1);
        Ok(outcome)
    })?;
    assert_ends(
        &outcome,
        true,
        &[
            "AWS_MANAGE_ENIS_NON_SCHEDULABLE",
            "restarts aws-node on every other node",
            "can delete every ENIConfig",
            "reaches the API server https://172.20.0.1 through its HTTPS_PROXY",
        ],
    );
    assert!(lab.service("aws", "proxy")?.log().contains(&format!("CONNECT {API_SERVER}:443")));
    let spared = [("HTTPS_PROXY", "http://127.0.0.1:9"), ("NO_PROXY", "192.0.2.0/24")];
    assert_ends(&migrate(cluster, "", &spared)?, true, &["Nothing was changed"]);
    assert_eq!(cluster.get("daemonset vpc --namespace kube-system")?["metadata"]["generation"], 1);
    assert_eq!(moved_nodes(cluster)?, "");
    Ok(())
}

fn no_node_moves_while_eks_would_put_aws_node_back(cluster: &Cluster) -> Result<()> {
    cluster.run("-n kube-system label daemonset vpc by=addon --field-manager=eks")?;
    let command = "aws eks delete-addon --cluster-name CLUSTER --addon-name vpc-cni --preserve";
    assert_ends(&migrate(cluster, "", &[])?, true, &["# Chart values", command]);
    let outcome = migrate(cluster, "--all", &[])?;
    assert_ends(&outcome, false, &["nothing was changed", command]);
    assert_eq!(moved_nodes(cluster)?, "");
    let advice = outcome.1.rsplit("`kubectl ").next().and_then(|rest| rest.split('`').next());
    cluster.run(&advice.context("there is no second command")?.replace('\'', "")).map(drop)
}

fn a_drain_that_is_held_up_leaves_the_agent(cluster: &Cluster) -> Result<()> {
    let agents =
        || cluster.run("get pods -n kube-system -l app.kubernetes.io/name=podlane -o name");
    let before = agents()?;
    cluster.run("create poddisruptionbudget web --selector app=web-node3 --min-available 1")?;
    assert_ends(&migrate(cluster, "--back node3 --timeout=5", &[])?, false, &["web-node3-0 stays"]);
    assert_eq!(agents()?, before);
    assert_ends(&migrate(cluster, "node3", &[])?, false, &["on its way back"]);
    cluster.run("delete poddisruptionbudget web").map(drop)
}

fn legacy_rules_are_cleared(lab: &TestLab) -> Result<()> {
    let rules = eventually("the legacy rules to go", || {
        let rules = lab.sh("node2", "iptables-legacy-save --counters")?;
        ensure!(!rules.contains("AWS") && !rules.contains("CNI-DN-"), rules);
        Ok(rules)
    })?;
    assert!(
        rules.contains("[7:700] -A OUTPUT -d 198.51.100.2/32 -j OWNER")
            && rules.contains("CNI-HOSTPORT-DNAT"),
        "{rules}"
    );
    let status = lab.podlane("node2", &["status"])?;
    assert!(
        status["datapath"]["fast_path"] == true
            && !status["warnings"].to_string().contains("Takeover"),
        "{status}"
    );
    Connection::once(&lab.netns("peer")?, Protocol::Tcp, (lab.ip("node2")?, 8080)).map(drop)
}
