//! The steps of docs/guides/lock-down.md, on an app of three tiers that also calls a host by its name.

use std::fs;
use std::time::Duration;

use podlane_tests::{
    BUSYBOX, Connection, Context, Echo, Guide, Pod, Protocol::Tcp, Resolver, Result, Stream,
    ensure, eventually,
};
use serde_json::{Value, json};

use crate::kinds::{NAMESPACE, SERVICE};
use crate::names::{Host, PORT, publish};
use crate::probe::{Call, await_calls, check_calls, while_repeating};
use crate::site::{Site, for_xa};

const TIERS: [(&str, &str, u16); 3] =
    [("web", "node1", 80), ("api", "node2", 8080), ("db", "node1", 5432)];

fn tier((name, node, port): (&str, &str, u16)) -> [Value; 2] {
    let labels = json!({"app": name, "version": "1"});
    let container = json!({"name": "main", "image": BUSYBOX, "command": ["sleep", "86400"]});
    let pod =
        json!({"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    [
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "namespace": "shop"}, "spec": spec}),
        SERVICE.with_spec(
            &format!("shop/{name}"),
            &json!({"selector": {"app": name}, "ports": [{"port": port}]}),
        ),
    ]
}

struct App<'a> {
    site: &'a Site,
    web: Pod,
    api: Pod,
    db: Pod,
    payments: Host,
    _servers: Vec<Echo>,
}

impl<'a> App<'a> {
    fn start(site: &'a Site) -> Result<Self> {
        site.cluster
            .apply(&[&[NAMESPACE.named("shop")], TIERS.map(tier).as_flattened()].concat())?;
        site.cluster.run(
            "wait deployments --all --namespace shop --for=condition=Available --timeout=240s",
        )?;
        let (pods, mut servers) = (site.lab.pods()?, Vec::new());
        let [web, api, db] = TIERS.map(|(name, _, port)| -> Result<_> {
            let pod =
                pods.iter().find(|pod| pod.name.starts_with(name)).context("it has no pod")?;
            servers.push(Echo::start(&pod.netns, port)?);
            Ok(pod.clone())
        });
        let payments = Host::new(site)?;
        publish(site, std::slice::from_ref(&payments))?;
        Ok(Self { site, web: web?, api: api?, db: db?, payments, _servers: servers })
    }

    /// Returns the app's work as a closure that another thread can repeat: a customer's request, and its effects.
    fn request(&self) -> impl Fn() -> Result<()> + Send + use<'_> {
        let (dns, customer) = (self.site.cluster.dns_address(), &self.site.get("yb").netns);
        let (family, web, api, payments) =
            (self.site.family, &self.web, &self.api, self.payments.name("open"));
        move || {
            Connection::once(customer, Tcp, (web.ip, 80))?;
            for (client, name, port) in
                [(web, "api.shop.svc.cluster.local", 8080), (api, &payments, PORT)]
            {
                let addresses = Resolver::open(&client.netns, dns)?.look_up(name, family)?;
                Connection::once(
                    &client.netns,
                    Tcp,
                    (*addresses.first().context("it has no address")?, port),
                )?;
            }
            Ok(())
        }
    }

    /// What the app never does: a stranger's calls, a skipped tier, and a host that only another tier calls.
    fn other_calls(&self, is_allowed: bool) -> Vec<Call<'_>> {
        let stranger = &self.site.get("zb").netns;
        vec![
            (stranger, (self.web.ip, 80), is_allowed),
            (stranger, (self.db.ip, 5432), is_allowed),
            (&self.web.netns, (self.db.ip, 5432), is_allowed),
            (&self.db.netns, (self.payments.address, PORT), is_allowed),
        ]
    }
}

pub fn the_guide_locks_an_app_down_and_breaks_none_of_its_connections(site: &Site) -> Result<()> {
    site.set_policies(&[for_xa("Ingress", &json!([]))])?;
    let app = App::start(site)?;
    let request = app.request();
    eventually("the app to work", &request)?;
    // It opens before anybody watches, and is never opened again.
    let database =
        Stream::with_pause(&app.api.netns, Tcp, (app.db.ip, 5432), Duration::from_millis(200))?;
    while_repeating(move || request().context("a request has failed"), || follow_the_guide(&app))?;
    database.finish().context("the database's connection")?;
    site.cluster.run("delete namespace shop --wait=false").map(drop)
}

fn follow_the_guide(app: &App<'_>) -> Result<()> {
    let (site, cluster) = (app.site, &app.site.cluster);
    let mut guide = Guide::on(cluster, "guides/lock-down.md")?.variable("WATCH_SECONDS", "10");
    guide.run_through("podlane suggest")?;
    let suggested = fs::read_to_string(guide.file("shop.yaml"))?;
    eprintln!("{suggested}");
    for wanted in ["10 s", "app: db", "k8s-app: kube-dns", &app.payments.name("open")] {
        ensure!(suggested.contains(wanted), "it lacks {wanted}");
    }
    ensure!(
        !suggested.contains("ipBlock") && !suggested.contains("version:"),
        "it has more than it needs"
    );

    guide.run_through("kubectl apply")?;
    eventually("the nodes to audit the policies", || {
        let pods = cluster.run("podlane policies --namespace shop --output json")?;
        let pods: Value = serde_json::from_str(&pods)?;
        let is_audited =
            |pod: &Value| pod["audited_rules"].to_string().contains("suggested-default-deny");
        ensure!(
            pods["pods"].as_array().is_some_and(|all| all.len() == 3 && all.iter().all(is_audited)),
            "{pods}"
        );
        Ok(())
    })?;
    check_calls(&app.other_calls(true)).context("in the audit")?;
    check_calls(&[(&site.get("zb").netns, (site.get("xa").ip, 80), false)])
        .context("beside the audit")?;
    the_audit_has_each_other_call_once(app)?;
    let flows = guide.run_through("podlane flows")?;
    ensure!(flows.contains("audited"), "{flows}");

    guide.run_through("kubectl annotate")?;
    await_calls(&app.other_calls(false))?;
    site.await_event(&["ConnectionDenied", "pod/db-", "shop/suggested-"])?;
    let events = guide.run_through("kubectl get events")?;
    ensure!(events.contains("ConnectionDenied"), "{events}");
    guide.finish()
}

/// The app's own connections are not among them. Each call is made over TCP and over UDP.
fn the_audit_has_each_other_call_once(app: &App<'_>) -> Result<()> {
    let listed = app.site.cluster.run("podlane flows --namespace shop --limit 0 --output json")?;
    let listed: Value = serde_json::from_str(&listed)?;
    let audited =
        listed["flows"].as_array().into_iter().flatten().filter(|it| it["state"] == "audited");
    let mut found: Vec<_> = audited
        .map(|it| json!([it["destination"]["address"], it["destination"]["port"]]).to_string())
        .collect();
    let calls = app.other_calls(true);
    let mut expected: Vec<_> =
        calls.iter().chain(&calls).map(|call| json!(call.1).to_string()).collect();
    found.sort();
    expected.sort();
    ensure!(found == expected, "{found:?} are not {expected:?}");
    Ok(())
}
