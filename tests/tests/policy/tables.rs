//! Truth tables, which follow from the API's text.

use podlane_tests::{
    Context,
    Protocol::{Tcp, Udp},
    Result,
};
use serde_json::{Value, json};

use crate::probe::{Cell, await_table};
use crate::site::{Site, for_xa, labelled, only, policy, with};

/// Says which cells are allowed.
type Table = fn(Cell) -> bool;
/// What it shows, the specs of its policies, and their effect.
type Case = (&'static str, Vec<Value>, Table);

fn run(site: &Site, cases: Vec<Case>) -> Result<()> {
    cases.into_iter().try_for_each(|(title, specs, allows)| {
        site.set_policies(&specs).and_then(|_| await_table(site, &allows)).context(title)
    })
}

fn is_in(namespace: char, pod: &str) -> bool {
    pod.starts_with(namespace)
}

fn ingress(rule: &Value) -> Value {
    for_xa("Ingress", &json!([rule]))
}

fn egress(rule: &Value) -> Value {
    for_xa("Egress", &json!([rule]))
}

fn from(peer: &Value) -> Vec<Value> {
    vec![ingress(&json!({"from": [peer]}))]
}

fn on(ports: &Value) -> Value {
    ingress(&json!({"ports": ports}))
}

fn deny(types: &[&str]) -> Value {
    json!({"podSelector": {}, "policyTypes": types})
}

fn expression(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
}

fn the_pod(name: &str) -> Value {
    json!({"namespaceSelector": {}, "podSelector": labelled("id", name)})
}

pub fn upstreams_cases(site: &Site) -> Result<()> {
    run(site, [isolation(), peers(), ports(), directions()].concat())?;
    let (yb, all) = (only(site.get("yb").ip), site.family.twin_range("0.0.0.0/0"));
    let block = |block: Value| egress(&json!({"to": [{"ipBlock": block}]}));
    let (only_yb, all_but_yb) =
        (block(json!({"cidr": yb})), block(json!({"cidr": all, "except": [yb]})));
    run(
        site,
        vec![
            ("egress to a pod by its address", vec![only_yb.clone()], |c| {
                c.from != "xa" || c.to == "yb"
            }),
            ("an exception", vec![all_but_yb.clone()], |c| c.from != "xa" || c.to != "yb"),
            ("an exception that is allowed again", vec![all_but_yb, only_yb], |_| true),
            ("ingress by address", from(&json!({"ipBlock": {"cidr": yb}})), |c| {
                c.to != "xa" || c.from == "yb"
            }),
        ],
    )
}

fn isolation() -> Vec<Case> {
    vec![
        ("deny ingress", vec![json!({"podSelector": {}})], |c| !is_in('x', c.to)),
        ("deny egress", vec![deny(&["Egress"])], |c| !is_in('x', c.from)),
        ("deny both", vec![deny(&["Ingress", "Egress"])], |c| {
            !is_in('x', c.from) && !is_in('x', c.to)
        }),
        ("allow all", vec![json!({"podSelector": {}, "ingress": [{}], "egress": [{}]})], |_| true),
        (
            "allow all ingress on top of a port",
            vec![on(&json!([{"port": 81}])), ingress(&json!({}))],
            |_| true,
        ),
        (
            "allow all egress on top of a port",
            vec![egress(&json!({"ports": [{"port": 81}]})), egress(&json!({}))],
            |_| true,
        ),
    ]
}

fn peers() -> Vec<Case> {
    let (b, y) = (
        json!({"podSelector": labelled("pod", "b")}),
        json!({"namespaceSelector": labelled("ns", "y")}),
    );
    let by_name = json!({"namespaceSelector": labelled("kubernetes.io/metadata.name", "z")});
    let listed = json!({"namespaceSelector": expression("ns", "NotIn", &["x"]), "podSelector": expression("pod", "In", &["b", "c"])});
    vec![
        ("by pod", from(&b), |c| c.to != "xa" || c.from == "xb"),
        ("by namespace", from(&y), |c| c.to != "xa" || is_in('y', c.from)),
        ("by either", vec![ingress(&json!({"from": [b, y]}))], |c| {
            c.to != "xa" || c.from == "xb" || is_in('y', c.from)
        }),
        ("by both", from(&with(b, &y)), |c| c.to != "xa" || c.from == "yb"),
        ("by In and NotIn", from(&listed), |c| {
            c.to != "xa" || ["yb", "yc", "zb", "zc"].contains(&c.from)
        }),
        ("by the namespace's name", from(&by_name), |c| c.to != "xa" || is_in('z', c.from)),
        ("all of its own namespace", from(&json!({"podSelector": {}})), |c| {
            c.to != "xa" || is_in('x', c.from)
        }),
        ("egress by namespace", vec![egress(&json!({"to": [y]}))], |c| {
            c.from != "xa" || is_in('y', c.to)
        }),
    ]
}

fn ports() -> Vec<Case> {
    let (tcp, udp) = (json!([{"port": 81}]), json!([{"protocol": "UDP", "port": 80}]));
    let y = json!([{"namespaceSelector": labelled("ns", "y")}]);
    vec![
        ("a port", vec![on(&tcp)], |c| c.to != "xa" || (c.protocol, c.port) == (Tcp, 81)),
        ("stacked ports", vec![on(&tcp), on(&udp)], |c| {
            c.to != "xa" || [(Tcp, 81), (Udp, 80)].contains(&(c.protocol, c.port))
        }),
        ("a whole protocol", vec![on(&json!([{"protocol": "TCP"}]))], |c| {
            c.to != "xa" || c.protocol == Tcp
        }),
        ("a range", vec![on(&json!([{"port": 70, "endPort": 80}]))], |c| {
            c.to != "xa" || (c.protocol, c.port) == (Tcp, 80)
        }),
        ("UDP from a namespace", vec![ingress(&json!({"from": y, "ports": udp}))], |c| {
            c.to != "xa" || (is_in('y', c.from) && (c.protocol, c.port) == (Udp, 80))
        }),
        ("SCTP opens nothing else", vec![on(&json!([{"protocol": "SCTP", "port": 80}]))], |c| {
            c.to != "xa"
        }),
    ]
}

fn directions() -> Vec<Case> {
    let (from_xb, to_80) = (json!({"from": [the_pod("xb")]}), json!({"ports": [{"port": 80}]}));
    let both =
        json!({"podSelector": labelled("pod", "a"), "ingress": [from_xb], "egress": [to_80]});
    let of_both = |c: Cell| {
        (c.to != "xa" || c.from == "xb") && (c.from != "xa" || (c.protocol, c.port) == (Tcp, 80))
    };
    let servers = with(
        json!({"podSelector": {}, "ingress": [{"from": [the_pod("xa")]}]}),
        &json!({"namespace": "y"}),
    );
    vec![
        ("both directions in one policy", vec![both], of_both),
        (
            "a client's denial against a server's permission",
            vec![servers, egress(&json!({"to": [the_pod("ya")]}))],
            |c| {
                if c.from == "xa" { c.to == "ya" } else { !is_in('y', c.to) }
            },
        ),
        ("both directions apart", vec![ingress(&from_xb), egress(&to_80)], of_both),
    ]
}

pub fn changes_of_labels_and_policies(site: &Site) -> Result<()> {
    let peers = json!({"from": [{"namespaceSelector": labelled("trusted", "yes")}, {"podSelector": labelled("trusted", "yes")}]});
    let name = site.set_policies(&[ingress(&peers)])? + "-0";
    await_table(site, &|c| c.to != "xa")?;
    let steps: [(_, Table); 5] = [
        ("label namespace y trusted=yes", |c| c.to != "xa" || is_in('y', c.from)),
        ("label --namespace x pods xb xc trusted=yes", |c| {
            c.to != "xa" || is_in('y', c.from) || ["xb", "xc"].contains(&c.from)
        }),
        ("label namespace y trusted-", |c| c.to != "xa" || ["xb", "xc"].contains(&c.from)),
        ("label --namespace x pods xb xc trusted-", |c| c.to != "xa"),
        ("label --namespace x --overwrite pod xa pod=other", |_| true),
    ];
    for (command, allows) in steps {
        site.cluster.run(command)?;
        await_table(site, &allows).context(command)?;
    }
    site.cluster.run("label --namespace x --overwrite pod xa pod=a")?;
    await_table(site, &|c| c.to != "xa").context("the subject's label is back")?;
    site.cluster.apply(&[policy(&name, &on(&json!([{"protocol": "UDP"}])))])?;
    await_table(site, &|c| c.to != "xa" || c.protocol == Udp).context("edited")?;
    site.cluster.run(&format!("delete --namespace x networkpolicy {name}"))?;
    await_table(site, &|_| true).context("deleted")
}

fn is_web(c: Cell) -> bool {
    (c.protocol, c.port) == (Tcp, if c.to == "xb" { 81 } else { 80 })
}

/// The Services have other ports than their pods, and select them by another label than any policy.
pub fn reported_failures(site: &Site) -> Result<()> {
    let web = json!([{"port": "web"}]);
    let (yb, zc) = (only(site.get("yb").ip), only(site.get("zc").ip));
    let [vpc, wider] =
        site.family.pick(["10.0.0.0/16", "10.0.0.0/8"], ["2001:db8::/56", "2001:db8::/40"]);
    let overlapping = json!([
        {"to": [{"ipBlock": {"cidr": vpc, "except": [yb]}}], "ports": [{"port": 80}]},
        {"to": [{"ipBlock": {"cidr": wider, "except": [zc]}}], "ports": [{"port": 81}]},
        {"to": [{"ipBlock": {"cidr": yb}}], "ports": [{"protocol": "UDP"}]},
    ]);
    run(
        site,
        vec![
            (
                "a name with two numbers, one a sidecar's",
                vec![json!({"podSelector": {}, "ingress": [{"ports": web}]})],
                |c| !is_in('x', c.to) || is_web(c),
            ),
            (
                "the same in egress",
                vec![with(deny(&["Egress"]), &json!({"egress": [{"ports": web}]}))],
                |c| !is_in('x', c.from) || is_web(c),
            ),
            ("overlapping blocks", vec![for_xa("Egress", &overlapping)], |c| {
                match (c.from, c.protocol, c.port) {
                    ("xa", Tcp, 80) => c.to != "yb",
                    ("xa", Tcp, _) => c.to != "zc",
                    ("xa", Udp, _) => c.to == "yb",
                    _ => true,
                }
            }),
        ],
    )
}
