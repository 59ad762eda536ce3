use podlane_messages::record::Edge;
use serde_json::{Value, from_value, json};

use super::*;

fn party(kind: &str, name: &str) -> Value {
    json!({"address": "10.0.0.1", "port": 80, "name": format!("shop/{name}-1"), "workload": name, "workload_kind": kind})
}

fn edge(verdict: &str, source: &Value, destination: &Value, backend: Option<&Value>) -> Edge {
    let bytes = if verdict == "opened" { 1024 } else { 0 };
    let record = json!({
        "time": "", "verdict": verdict, "protocol": "tcp", "sent_bytes": bytes, "received_bytes": bytes,
        "source": source, "destination": destination, "backend": backend, "policy": (bytes == 0).then_some("closed"),
    });
    from_value(json!({"id": 0, "connections": 2, "record": record})).unwrap()
}

#[test]
fn replicas_share_an_edge_a_service_stands_between_and_denials_outlast_the_limit() {
    let (web, service, db) =
        (party("Deployment", "web"), party("Service", "db"), party("StatefulSet", "db"));
    let through = edge("opened", &web, &service, Some(&db));
    let edges = [through.clone(), through, edge("denied", &db, &web, None)];
    assert_eq!(
        notations::text(&Graph::of(&edges, 3)),
        "FROM                   TO                     PORTS   CONNECTIONS  SENT     RECEIVED  DENIALS\n\
         shop/db (StatefulSet)  shop/web (Deployment)  80/tcp  0            0 B      0 B       2 by closed\n\
         shop/db (Service)      shop/db (StatefulSet)  80/tcp  4            2.0 KiB  2.0 KiB   -\n\
         shop/web (Deployment)  shop/db (Service)      80/tcp  4            2.0 KiB  2.0 KiB   -"
    );
    let small = Graph::of(&edges, 1);
    assert!(small.edges[0].denied == 2 && small.notes[0].starts_with("2 smaller edges"));
}

#[test]
fn a_name_stays_text_in_every_format() {
    let host = json!({"address": "203.0.113.1", "port": 443, "host": "<b>\"x\"]\\N&lt;\n"});
    let graph = Graph::of(&[edge("opened", &party("Pod", "a"), &host, None)], 10);
    assert!(notations::dot(&graph).contains(r#"label="<b>\"x\"]\\N&amp;lt; \nHost""#));
    assert!(
        notations::mermaid(&graph)
            .contains(r##"["#60;b#62;#34;x#34;#93;#92;N#38;lt#59; <br>Host"]"##)
    );
    assert_eq!(page::html(&graph).matches(r"&lt;b&gt;&quot;x&quot;]\N&amp;lt;").count(), 2);
}

#[test]
fn any_graph_is_drawn_with_its_cycles_and_loops() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (count, vertices) = (random.usize(0..40), random.u8(1..15));
        let mut any = || party("Deployment", &format!("app{}", random.u8(..vertices)));
        let graph = Graph::of(
            &(0..count).map(|_| edge("opened", &any(), &any(), None)).collect::<Vec<_>>(),
            500,
        );
        let page = page::html(&graph);
        assert_eq!(
            page.matches("marker-end").count() + page.matches("marker-start").count(),
            graph.edges.len(),
            "{seed}"
        );
        assert!(!page.contains("NaN"), "{seed}");
    }
}
