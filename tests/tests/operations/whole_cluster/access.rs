//! The plugin's way to the API server: rights, contexts, proxies and credentials.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use podlane_tests::*;
use serde_json::{Value, json};

use super::Site;

pub fn a_wrong_choice_of_nodes_or_lacking_rights_are_named(site: &Site) -> Result<()> {
    site.await_outcome("status --selector no=such", false, &["no node matches"])?;
    site.await_outcome("status --agent-namespace default", false, &["pass --agent-namespace"])?;
    site.await_outcome("top --namespace none", false, &["no chosen node runs a pod"])?;
    site.cluster.run("create clusterrole look --verb list,get --resource nodes,pods")?;
    site.cluster.run("create clusterrolebinding look --clusterrole look --user viewer")?;
    let file = site.cluster.kubeconfig_of("viewer")?;
    let line = format!("doctor --kubeconfig {}", file.display());
    site.await_outcome(
        &line,
        false,
        &[r#"create queries.podlane.io in the namespace "kube-system""#],
    )?;
    site.cluster.run("create clusterrole ask --verb create --resource queries.podlane.io")?;
    site.cluster.run("create clusterrolebinding ask --clusterrole ask --user viewer")?;

    // The viewer may list no Service, and must hear that in the API server's own words.
    eventually("the refusal", || {
        let (_, said) = site.run(&format!("explain a b:80 --kubeconfig {}", file.display()))?;
        ensure!(said.trim_end().ends_with("at the cluster scope") && !said.contains('{'), said);
        Ok(())
    })?;

    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(&file)?)?;
    let mut admin = kubeconfig["users"][0].clone();
    (admin["name"], admin["user"]["as"]) = (json!("other"), Value::Null);
    let mut context = kubeconfig["contexts"][0].clone();
    (context["name"], context["context"]["user"]) = (json!("other"), json!("other"));
    kubeconfig["users"] = json!([kubeconfig["users"][0], admin]);
    kubeconfig["contexts"] = json!([kubeconfig["contexts"][0], context]);
    fs::write(&file, kubeconfig.to_string())?;
    let line = format!("top --kubeconfig {} --context other", file.display());
    site.await_outcome(&line, true, &["FLOWS"])
}

static PROXIED: AtomicUsize = AtomicUsize::new(0);

/// Serves one client of SOCKS 5 that needs no password, whatever it asks for, with the API server.
fn relay(mut client: TcpStream) -> io::Result<()> {
    let mut request = [0; 300];
    for answer in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
        let _length = client.read(&mut request)?;
        client.write_all(answer)?;
    }
    let mut server = TcpStream::connect((API_SERVER, 443))?;
    PROXIED.fetch_add(1, Ordering::Relaxed);
    let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || io::copy(&mut from_client, &mut to_server));
    io::copy(&mut server, &mut client).map(drop)
}

pub fn the_kubeconfigs_namespace_proxy_and_credential_helper_are_used(site: &Site) -> Result<()> {
    // Threads stay in the namespace in which they were started.
    let port = site.lab.netns("aws")?.enter(|| {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|it| drop(thread::spawn(|| relay(it))));
        });
        Ok(port)
    })?;
    let mut kubeconfig: Value =
        serde_json::from_str(&site.cluster.run("config view --raw -o json")?)?;
    let (version, runs) =
        ("client.authentication.k8s.io/v1", site.lab.folder().join("helper-runs"));
    let status = json!({"token": kubeconfig["users"][0]["user"]["token"], "expirationTimestamp": "2999-01-01T00:00:00Z"});
    let credential = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
    let script = format!("echo >>{}; echo '{credential}'", runs.display());
    let helper = json!({"apiVersion": version, "command": "sh", "args": ["-c", script], "interactiveMode": "Never"});
    kubeconfig["users"][0]["user"] = json!({"exec": helper});
    kubeconfig["clusters"][0]["cluster"]["proxy-url"] = json!(format!("socks5://127.0.0.1:{port}"));
    kubeconfig["contexts"][0]["context"]["namespace"] = json!("shop");
    let file = site.lab.folder().join("helper.conf");
    fs::write(&file, kubeconfig.to_string())?;

    let mut counts = Vec::new();
    for nodes in ["kubernetes.io/hostname=node1", "kubernetes.io/os=linux"] {
        fs::write(&runs, "")?;
        let (has_succeeded, said) =
            site.run(&format!("top -l {nodes} --kubeconfig {}", file.display()))?;
        ensure!(has_succeeded, said);
        counts.push(fs::read(&runs)?.len());
    }
    ensure!(
        counts[0] == counts[1] && PROXIED.load(Ordering::Relaxed) > 0,
        "the helper ran {counts:?} times"
    );
    site.await_outcome(
        &format!("explain web crawler:80 --kubeconfig {}", file.display()),
        false,
        &["no pod \"shop/web\""],
    )
}
