//! The folders under `released` are as the agent of that commit wrote them, and never change.

use std::path::PathBuf;

use podlane_ipam::Start;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::{state::NodeCache, store::tests::covers};

/// A dual-stack node with a host port, a branch pod and a pod on four network cards.
const DUAL: &str = "e16a3f0-dual";

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/store/released").join(name)
}

fn copy_of(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(released(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

fn json_of(folder: &Path, file: &str) -> Value {
    read_from(&folder.join(file)).unwrap().unwrap_or_default()
}

/// Reads the ledger and writes it again, as an agent does when it starts. Returns the new file.
fn restart(folder: &Path) -> Value {
    let cache: NodeCache = read_from(&folder.join("node.json")).unwrap().unwrap();
    let saved = read(folder, Unreadable::SetAside).unwrap().unwrap_or_default();
    let start = Start { now: 0, unix_seconds: 0, seed: 0 };
    let node = (cache.instance, cache.policy.unwrap());
    write(folder, &Inventory::new(saved, cache.addressing, node, start)).unwrap();
    json_of(folder, FILE)
}

/// The entries of version 2 that the allocations of version 1 must become.
fn expected_interfaces(old: &Path) -> Vec<Value> {
    let main = json_of(old, FILE)["allocations"].as_object().cloned().unwrap();
    let others = [v1::IPV6_FILE, v1::CARRIERS_FILE]
        .into_iter()
        .flat_map(|file| json_of(old, file)["allocations"].as_array().cloned().unwrap_or_default());
    let others = others.map(|held| (held["address"].as_str().unwrap().to_owned(), held));
    let entry = |(address, held): (String, Value)| {
        let mut veth = held["record"].as_object().cloned().unwrap();
        let [name, second, carrier] =
            ["name", "second_address", "carrier"].map(|it| veth.remove(it));
        json!({"pod": name, "interface": {
            "key": held["key"], "since": held["since"], "veth": veth,
            "addresses": {"first": address, "second": second},
            "carrier": carrier.unwrap_or("shared".into()),
        }})
    };
    main.into_iter().chain(others).map(entry).collect()
}

/// The pools' ledgers that version 2 must have. Version 1 kept an empty one on an IPv6 node.
fn expected_pools(old: &Path) -> Vec<Value> {
    let cards = json_of(old, v1::CARRIERS_FILE)["cards"].as_object().cloned().unwrap_or_default();
    let cards =
        cards.into_iter().map(|(card, it)| (json!({"card": card.parse::<u32>().unwrap()}), it));
    let all = [(json!("main"), json_of(old, FILE))].into_iter().chain(cards);
    let entry = |(id, mut ledger): (Value, Value)| {
        ledger.as_object_mut().unwrap().remove("version");
        for held in ledger["allocations"].as_object_mut().unwrap().values_mut() {
            held.as_object_mut().unwrap().remove("record");
        }
        json!({"id": id, "ledger": ledger})
    };
    all.filter(|(_, ledger)| ledger["enis"] != json!({})).map(entry).collect()
}

#[test]
fn what_each_release_has_stored_is_imported_whole() {
    for (name, pools, interfaces) in [("1b3ec1d", 1, 1), ("e16a3f0-ipv6", 0, 1), (DUAL, 4, 6)] {
        let (old, folder) = (released(name), copy_of(name));
        let new = restart(folder.path());
        for (list, expected, count) in [
            ("pools", expected_pools(&old), pools),
            ("interfaces", expected_interfaces(&old), interfaces),
        ] {
            let found = new[list].as_array().unwrap();
            assert_eq!((expected.len(), found.len()), (count, count), "{name}: {list}");
            for entry in expected {
                assert!(found.iter().any(|it| covers(it, &entry)), "{entry} is not in {new:#}");
            }
        }
        assert_eq!(new["ipv6_prefix"], json_of(&old, v1::IPV6_FILE)["claim"]);
        assert_eq!(new["trunk"], json_of(&old, v1::CARRIERS_FILE)["trunk"]);
        remove_version_1(folder.path());
        assert_eq!(restart(folder.path()), new, "{name} does not survive a restart");
    }
}

#[test]
fn files_that_an_interrupted_import_has_left_are_not_believed() {
    let folder = copy_of(DUAL);
    let mut later = restart(folder.path());
    later["interfaces"].as_array_mut().unwrap().retain(|it| it["pod"]["name"] != "db");
    later["trunk"].take();
    fs::write(folder.path().join(FILE), later.to_string()).unwrap();
    assert_eq!(restart(folder.path()), later);
}

#[test]
fn one_damaged_file_of_version_1_does_not_lose_the_others() {
    for (damaged, interfaces_left) in [(FILE, 4), (v1::IPV6_FILE, 6), (v1::CARRIERS_FILE, 2)] {
        let folder = copy_of(DUAL);
        let file = folder.path().join(damaged);
        fs::write(&file, "{").unwrap();
        assert!(read(folder.path(), Unreadable::Fail).is_err() && file.exists());
        assert_eq!(restart(folder.path())["interfaces"].as_array().unwrap().len(), interfaces_left);
        assert!(file.with_extension("unreadable").exists());
    }
}

#[test]
fn a_ledger_of_an_unknown_version_is_refused() {
    let folder = copy_of(DUAL);
    let mut later = restart(folder.path());
    later["version"] = 3.into();
    fs::write(folder.path().join(FILE), later.to_string()).unwrap();
    let error = read(folder.path(), Unreadable::Fail).err().unwrap();
    assert!(format!("{error:#}").contains("version 3"), "{error:#}");
}
