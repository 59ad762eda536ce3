//! What a developer with Kubernetes' own role `edit` or `admin` can do, and cannot learn.

use std::process::Stdio;

use podlane_tests::*;
use serde_json::{Value, json};

use super::{Site, knock, with_traffic};
use crate::meter::PORT;

/// Each namespace, with the workloads that the other must not learn of. These are also searched for in
/// kubelet's Events, so none is a word that Kubernetes writes by itself, such as "cache" or "secret".
const TENANTS: [(&str, &[&str]); 2] = [("red", &["hidden-db", "redis"]), ("blue", &["secret-db"])];

/// Each tenant knocks at the other's closed pods and Service, on its own node and on the other. Only `web` to `open` is allowed.
fn while_tenants_knock<T>(site: &Site, check: impl FnOnce() -> Result<T>) -> Result<T> {
    let [web, open, hidden] = [("web", "node1"), ("open", "node2"), ("hidden-db", "node2")]
        .map(|(name, node)| site.pod(name, node));
    let (web, open, hidden) = (web?, open?, hidden?);
    let secrets = [site.pod("secret-db", "node1")?, site.pod("secret-db", "node2")?];
    let services = [site.cluster_ip("blue", "secret-db")?, site.cluster_ip("red", "hidden-db")?];
    let _servers = [Echo::start(&open.netns, PORT)?, Echo::start(&site.lab.netns("peer")?, PORT)?];
    let knocks = [
        (&web, secrets[0].ip),
        (&web, secrets[1].ip),
        (&web, services[0]),
        (&open, hidden.ip),
        (&open, services[1]),
        (&secrets[0], hidden.ip),
    ];
    let traffic = || {
        ensure!(
            in_parallel(knocks, |(client, server)| knock(client, (server, PORT)))
                .into_iter()
                .all(|it| it.is_ok_and(|it| !it))
        );
        [(&web, open.ip), (&secrets[0], open.ip), (&secrets[1], PEER), (&hidden, PEER)]
            .iter()
            .try_for_each(|(client, server)| {
                transfer(&client.netns, (*server, PORT), 20_000).map(drop)
            })
    };
    with_traffic(traffic, check)
}

/// Asks both nodes by a Query of the tenant's own making, and returns all that they have said.
fn ask_directly(site: &Site, tenant: &str, (number, question): (usize, &Value)) -> Result<String> {
    let (name, spec) = (
        format!("raw-{number}"),
        json!({"question": question.to_string(), "nodes": ["node1", "node2"]}),
    );
    let query = json!({"apiVersion": "podlane.io/v1", "kind": "Query", "metadata": {"name": name}, "spec": spec});
    site.kubectl(tenant)?
        .args(["create", "-n", tenant, "--validate=false", "-f", "-"])
        .feed(&query.to_string())?;
    let answers = eventually("both answers", || {
        let listed = site.run(
            tenant,
            &format!("get answers.podlane.io -n {tenant} -l podlane.io/query={name} -o json"),
        )?;
        let answers: Vec<Value> =
            serde_json::from_value(serde_json::from_str::<Value>(&listed.output)?["items"].take())?;
        ensure!(
            answers.iter().filter(|it| it["spec"]["isLast"] == true).count() == 2,
            "{answers:?}"
        );
        Ok(answers)
    })?;
    site.cluster.api()?.delete(&json!({"apiVersion": "podlane.io/v1", "kind": "Query", "metadata": {"namespace": tenant, "name": name}}))?;
    let read = |answer: &Value| {
        let output = std::process::Command::new("sh")
            .args(["-c", "base64 -d | gunzip"])
            .feed(answer["spec"]["output"].as_str().unwrap_or_default())?;
        Ok(format!("{output}{}", answer["spec"]["error"]))
    };
    answers.iter().map(read).collect()
}

/// All that a tenant can get, each with how it has got that.
fn harvest(site: &Site, tenant: &str) -> Result<Vec<(String, String)>> {
    let (own, other) = if tenant == "red" { ("web", "blue") } else { ("open", "red") };
    let mut all = Vec::new();
    let readers = [
        "flows",
        "policies",
        "top",
        "traffic",
        "observe --seconds 2",
        "map --seconds 2",
        "suggest --seconds 2",
    ];
    for line in readers.map(|command| format!("{command} -n {tenant} -o json")) {
        let printed = site.podlane(tenant, &line)?;
        ensure!(printed.contains(own), "{line} has nothing of the tenant's own:\n{printed}");
        all.push((line, printed));
    }

    let foreign: Vec<_> = site
        .lab
        .pods()?
        .into_iter()
        .filter(|pod| pod.namespace == other)
        .map(|pod| pod.ip)
        .collect();
    let service = if tenant == "red" {
        site.cluster_ip("blue", "secret-db")?
    } else {
        site.cluster_ip("red", "hidden-db")?
    };
    let own_pod = site.pod(own, if tenant == "red" { "node1" } else { "node2" })?;
    let targets = || foreign.iter().chain([&service]);
    let lines = targets().flat_map(|it| {
        [
            format!("deploy/{own} {it}:{PORT}"),
            format!("deploy/{own} {it}:1"),
            format!("{it} deploy/{own}:{PORT}"),
        ]
    });
    let explained = site
        .kubectl(tenant)?
        .args(["podlane", "explain", "-n", tenant, "-f", "-"])
        .output_for(lines.collect::<Vec<_>>().join("\n").as_bytes())?;
    let explained = String::from_utf8([explained.stdout, explained.stderr].concat())?;
    ensure!(
        explained.contains("a policy of another namespace") && explained.contains("It arrives"),
        explained
    );
    all.push(("explain".into(), explained));

    let trial = |source, server| json!({"command": "predict", "trials": [{"source": source, "destination": format!("{server}:{PORT}"), "protocol": "tcp"}]});
    let mut questions =
        vec![trial(foreign[0], foreign[1]), trial(foreign[0], service), trial(own_pod.ip, service)];
    questions.extend(
        ["status", "doctor", "support-bundle", "drops", "probe-sources"]
            .map(|command| json!({"command": command})),
    );
    questions.extend(
        ["policies", "top", "traffic"]
            .map(|command| json!({"command": command, "namespace": other})),
    );
    questions.extend(
        [Value::Null, json!(foreign)]
            .map(|among| json!({"command": "flows", "among": among, "limit": 0})),
    );
    questions
        .push(json!({"command": "edges", "namespace": other, "seconds": 0, "with_labels": true}));
    for (number, question) in questions.iter().enumerate() {
        all.push((question.to_string(), ask_directly(site, tenant, (number, question))?));
    }

    all.extend(read_objects_and_ports(site, tenant, &own_pod)?);
    Ok(all)
}

fn read_objects_and_ports(
    site: &Site,
    tenant: &str,
    own_pod: &Pod,
) -> Result<Vec<(String, String)>> {
    let mut all = Vec::new();
    let objects = [
        "events -n TENANT",
        "podidentities",
        "answers.podlane.io -A",
        "queries.podlane.io -A",
        "pods -n kube-system",
    ];
    for line in objects.map(|it| format!("get {} -o json", it.replace("TENANT", tenant))) {
        let said = site.run(tenant, &line)?;
        all.push((line, said.output + &said.errors));
    }
    let token = site.run(tenant, &format!("create token default -n {tenant}"))?.output;
    for node in site.lab.status()?.nodes {
        for (place, header) in [
            ("9712/metrics", ""),
            ("9712/metrics", token.trim()),
            ("9712/readyz", ""),
            ("9712/healthz", ""),
            ("61678/metrics", ""),
        ] {
            let url = format!("http://{}:{place}", node.primary_ip);
            let mut curl = std::process::Command::new("curl");
            curl.args([
                "--silent",
                "--show-error",
                "--noproxy",
                "*",
                "--header",
                &format!("Authorization: Bearer {header}"),
                &url,
            ]);
            all.push((url, own_pod.netns.enter(|| curl.run())?));
        }
    }
    Ok(all)
}

pub fn no_command_query_event_or_port_gives_a_further_name(site: &Site) -> Result<()> {
    while_tenants_knock(site, || {
        for ((tenant, _), (_, private)) in [(TENANTS[0], TENANTS[1]), (TENANTS[1], TENANTS[0])] {
            // The names are there to be found.
            let seen = site.podlane("admin", &format!("flows -n {tenant}"))?;
            ensure!(seen.contains(private[0]), "{seen}");
            let harvest = harvest(site, tenant)?;
            for (way, text) in &harvest {
                let leak = text.lines().find(|line| private.iter().any(|it| line.contains(it)));
                ensure!(leak.is_none(), "{tenant} learns by {way}: {leak:?}");
            }
            let peer = if tenant == "red" { "blue/open" } else { "red/web" };
            ensure!(
                harvest[0].1.contains(peer),
                "{tenant} does not see its allowed peer:\n{}",
                harvest[0].1
            );
        }
        let (_, page) = site.lab.agent("node1")?.get(9712, "/metrics")?;
        ensure!(page.contains("secret-db"), "the node's loopback is shown no names");
        Ok(())
    })
}

pub fn a_refusal_is_one_line_that_names_the_right(site: &Site) -> Result<()> {
    for (line, right) in [
        ("flows -n blue", r#"create queries.podlane.io in the namespace "blue""#),
        ("traffic", r#"create queries.podlane.io in the namespace "default""#),
        ("status", r#"create queries.podlane.io in the namespace "kube-system""#),
        ("connectivity -n red", r#"pods/exec in the namespace "kube-system""#),
        (
            "explain -n red deploy/web blue/open:80",
            r#"cannot list resource "pods" in API group "" in the namespace "blue""#,
        ),
    ] {
        let said = site.run("red", &format!("podlane {line}"))?;
        ensure!(
            !said.has_succeeded
                && said.output.is_empty()
                && said.errors.lines().count() == 1
                && said.errors.contains(right),
            "{line}: {}",
            said.errors
        );
    }
    ensure_documented(
        "cluster.md",
        "kubectl podlane flows -n blue",
        &site.run("red", "podlane flows -n blue")?.errors,
    )
}

pub fn a_reader_of_the_whole_cluster_needs_no_exec(site: &Site) -> Result<()> {
    site.cluster.run(
        "create clusterrolebinding reader --clusterrole podlane-cluster-reader --user reader",
    )?;
    site.cluster.run("create role logs --verb get --resource pods/log -n kube-system")?;
    site.cluster.run("create rolebinding logs --role logs --user reader -n kube-system")?;
    let bundle =
        format!("support-bundle -o json {}", site.lab.folder().join("bundle.tar.gz").display());
    for (line, words) in [
        ("status", "serving"),
        ("doctor -o json", "node2"),
        ("drops", "secret-db-rule"),
        ("traffic", "hidden-db"),
        ("policies", "secret-db-rule"),
        ("explain deploy/red/web deploy/blue/open:7000", "It arrives"),
        (&bundle, r#""unanswered": {}"#),
    ] {
        let printed = site.podlane("reader", line)?;
        ensure!(printed.contains(words), "{line}: {printed}");
    }
    Ok(())
}

pub fn a_node_that_hangs_is_named_and_no_query_is_left(site: &Site) -> Result<()> {
    let mut observer = site
        .kubectl("blue")?
        .args(["podlane", "observe", "-n", "blue"])
        .stdout(Stdio::null())
        .spawn()?;
    let observers =
        || anyhow::Ok(site.lab.sh("node1", "ps -eo args")?.matches("podlane answer").count());
    let has_started =
        eventually("the observer", || (observers()? == 1).then_some(()).context("not yet"));
    std::process::Command::new("kill").args(["-INT", &observer.id().to_string()]).run()?;
    observer.wait()?;
    has_started?;

    site.cluster.signal_agent("node2", "STOP")?;
    let said = site.run("blue", "podlane policies -n blue --timeout 5");
    site.cluster.signal_agent("node2", "CONT")?;
    let said = said?;
    ensure!(
        !said.has_succeeded
            && said.output.contains("secret-db-rule")
            && said.output.contains("No answer from node2: it took more than 5 s"),
        said.output
    );
    eventually("the queries and their answers to go", || {
        let left = site.cluster.list("queries.podlane.io,answers.podlane.io --all-namespaces")?;
        ensure!(left.is_empty() && observers()? == 0, "{left:?}");
        Ok(())
    })
}
