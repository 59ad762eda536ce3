//! `kubectl podlane map`, as Graphviz and Chromium read it.

use std::fs;
use std::process::Command;

use podlane_tests::*;

use super::{Site, knock, with_traffic};
use crate::meter::PORT;

/// A pod's owner can be given any name, and that name is the workload's.
const MARKUP: &str = r#"</text><script>document.body.remove()</script><img src=x>"]\N"#;

pub fn graphviz_and_chromium_draw_it(site: &Site) -> Result<()> {
    let [mut holder, _] = super::workload("red", "markup", Some("node1"), None);
    let mut pod = holder["spec"]["template"].take();
    pod["metadata"] = serde_json::json!({"name": "markup", "ownerReferences": [
        // The garbage collector leaves a pod alone whose owner is of a group that it does not know.
        {"apiVersion": "example.test/v1", "kind": "StatefulSet", "name": MARKUP, "uid": "1", "controller": true},
    ]});
    site.cluster.api()?.create_pod("red", &pod)?;
    let odd = eventually("the pod", || site.pod("markup", "node1"))?;
    let (web, open, db) =
        (site.pod("web", "node1")?, site.pod("open", "node2")?, site.pod("hidden-db", "node2")?);
    let (_servers, service) = (
        [Echo::start(&open.netns, PORT)?, Echo::start(&site.lab.netns("internet")?, PORT)?],
        site.cluster_ip("blue", "open")?,
    );
    let traffic = || {
        transfer(&web.netns, (service, PORT), 200_000)?;
        transfer(&odd.netns, (INTERNET, PORT), 2000)?;
        knock(&web, (db.ip, PORT)).map(drop)
    };
    let draw = |format| site.podlane("red", &format!("map -n red --seconds 3 -o {format}"));
    let drawn = with_traffic(traffic, || {
        in_parallel(["dot", "html", "mermaid"], draw).into_iter().collect::<Result<Vec<_>>>()
    })?;

    let (page, profile) = (site.lab.folder().join("map.html"), site.lab.folder().join("chromium"));
    fs::write(&page, &drawn[1])?;
    // It gets a network namespace with no link in it.
    let mut chromium = Command::new("unshare");
    chromium.args([
        "--net",
        "chromium",
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--no-first-run",
        "--dump-dom",
    ]);
    let document =
        chromium.arg(format!("--user-data-dir={}", profile.display())).arg(&page).run()?;
    let picture = document
        .split_once("<figure>")
        .and_then(|(_, rest)| rest.split_once("</figure>"))
        .context("it has no figure")?
        .0;
    ensure!(
        !document.contains("<script") && !document.contains("<img") && document.contains("<table>"),
        document
    );

    let graphviz = Command::new("dot").arg("-Tsvg").feed(&drawn[0])?;
    let escaped =
        "&lt;/text&gt;&lt;script&gt;document.body.remove()&lt;/script&gt;&lt;img src=x&gt;";
    for svg in [picture, &graphviz] {
        let words = [
            ">red/web<",
            ">blue/open<",
            ">Service<",
            ">203.0.113.10<",
            " MiB<",
            " denied<",
            escaped,
            r"]\N<",
        ];
        ensure!(words.iter().all(|word| svg.contains(word)), "{words:?} are not all in\n{svg}");
    }
    ensure!(
        drawn[2].contains(r#"["red/web<br>Deployment"]"#) && !drawn[2].contains("<script"),
        "{}",
        drawn[2]
    );
    site.cluster.run("delete pod -n red markup").map(drop)
}
