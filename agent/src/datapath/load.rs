//! Loads the embedded programs, and pins them with their maps.

use std::{collections::BTreeMap, fs, io, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Map, MapInfo},
    programs::SchedClassifier,
    util::{KernelVersion, nr_cpus},
};
use podlane_abi::{Hook, IpFamily};

use super::{FlowTable, admissions, maps, pins::mount_bpffs, policy};
use crate::{
    digest::sha1_hex,
    settings::{ServiceMode, Settings},
};

/// The object for the families that a node carries. One without IPv6 pays nothing for it.
fn object_for(families: &[IpFamily]) -> &'static [u8] {
    static IPV4: &[u8] = aya::include_bytes_aligned!(env!("PODLANE_EBPF_IPV4"));
    static DUAL: &[u8] = aya::include_bytes_aligned!(env!("PODLANE_EBPF_DUAL"));
    if families.contains(&IpFamily::V6) { DUAL } else { IPV4 }
}

/// The maps that one release hands on to the next, and that the families share.
const SHARED_MAPS: [&str; 12] = [
    "BRANCH_MACS",
    "LINK_KINDS",
    "UNRECORDED",
    "SERVICE_LEASE",
    "POLICY",
    "POLICY_RULES",
    "DENIAL_COUNTS",
    "PACKETS",
    "DROPS",
    "POD_DROPS",
    "TABLE_EVENTS",
    "AYA_LOGS",
];

/// The same, for those that each family has for itself.
const FAMILY_MAPS: [&str; 21] = [
    "CONFIG",
    "LOCALS",
    "ENIS",
    "RANGES",
    "PROXIED",
    "STACK_RANGES",
    "POD_SOURCES",
    "FLOW_TABLES",
    "DATAGRAMS",
    "HOST_PORTS",
    "FRONTENDS",
    "BACKENDS",
    "MEMBERS",
    "SOURCE_RANGES",
    "AFFINITY",
    "SUBJECTS",
    "PEERS",
    "EXCHANGES",
    "DENIALS",
    "TRACE_FILTER",
    "TRACE",
];

/// Those of them without which no rule is enforced. IPv6's are new only where no pod has that family yet.
const POLICY_MAPS: [&str; 4] = ["POLICY", "POLICY_RULES", "SUBJECTS", "PEERS"];

/// The maps that index the flow table. Other programs may not have kept them up, so they are made
/// anew whenever the programs are.
const INDEX: [&str; 3] = ["ADMITTED", "USAGE", "ACCOUNTS"];

/// The names of the instances that some maps have.
fn instances(maps: &[&str], families: &[IpFamily]) -> Vec<String> {
    let of = |family: &IpFamily| {
        maps.iter().map(|name| format!("{name}{}", family.map_suffix())).collect::<Vec<_>>()
    };
    families.iter().flat_map(of).collect()
}

/// The maps that are not pinned, and whose size the agent chooses.
const CACHES: [&str; 2] = ["EARLIER_PORTS", "EXHAUSTED"];

/// The size of a map, if it depends on the settings or the machine, or has ever been another.
fn size(name: &str, settings: &Settings, cpus: u32) -> Option<u32> {
    // In most kernels, each CPU sets 128 entries of an LRU map aside. Where that is all of them,
    // entries are evicted as soon as they are made.
    let lru = |least: u32| least.max(256 * cpus);
    let by_mode = |hybrid, ebpf| match settings.services.mode {
        ServiceMode::KubeProxy => 1,
        ServiceMode::Hybrid => hybrid,
        ServiceMode::Ebpf => ebpf,
    };
    match name.trim_end_matches(IpFamily::V6.map_suffix()) {
        "FRONTENDS" => Some(by_mode(32_768, 65_536)),
        "BACKENDS" | "MEMBERS" => Some(by_mode(65_536, 262_144)),
        "AFFINITY" => Some(by_mode(1, lru(32_768))),
        "DATAGRAMS" => Some(lru(4096)),
        "DENIALS" | "EXCHANGES" | "POD_DROPS" | "EARLIER_PORTS" | "EXHAUSTED" => Some(lru(2048)),
        "SERVICE_LEASE" => Some(2),
        // A connection has an entry for each direction.
        "FLOWS" => Some(settings.datapath.max_flows.saturating_mul(2)),
        // Each CPU may have taken one connection out, to look at it, or be about to put one in.
        "ADMITTED" => Some(settings.datapath.max_flows + 1024),
        _ => None,
    }
}

pub struct Loaded {
    pub programs: BTreeMap<Hook, SchedClassifier>,
    /// Holds the buffer of the programs' log.
    pub object: Ebpf,
    /// Why this release's programs did not load, if these are the previous one's.
    pub failure: Option<anyhow::Error>,
}

pub fn check_kernel(running: KernelVersion) -> Result<()> {
    ensure!(
        running >= KernelVersion::new(6, 1, 0),
        "podlane needs Linux 6.1 or later, and this node runs {running}"
    );
    Ok(())
}

/// Has the verifier judge the programs unless it has already, and leaves nothing behind.
pub fn verify(families: &[IpFamily]) -> Result<()> {
    let bytes = object_for(families);
    check_kernel(KernelVersion::current()?)?;
    if maps::folder().join("programs").join(sha1_hex(bytes)).is_dir() {
        return Ok(());
    }
    pass_verifier(&mut loader().load(bytes)?)
}

/// Makes the pinned maps and programs be this release's. The links are not touched.
pub fn load(settings: &Settings, families: &[IpFamily]) -> Result<Loaded> {
    let bytes = object_for(families);
    check_kernel(KernelVersion::current()?)?;
    mount_bpffs().context("cannot mount bpffs on /sys/fs/bpf")?;
    let folder = maps::folder();
    let all_programs = folder.join("programs");
    fs::create_dir_all(&all_programs)?;

    let cpus =
        nr_cpus().map_err(|(_, error)| error).context("cannot count the CPUs")?.try_into()?;
    // A restart finds its own programs pinned, and is spared the verifier.
    let ours = all_programs.join(sha1_hex(bytes));
    let pin_of = |name: &str| folder.join(name.to_lowercase());
    // aya would reuse a pinned map of another size.
    let fits = |name: &&str| {
        let pinned = MapInfo::from_pin(pin_of(name));
        pinned.is_ok_and(|map| {
            size(name, settings, cpus).is_none_or(|size| size == map.max_entries())
        })
    };
    let handed_on =
        [instances(&SHARED_MAPS, &[IpFamily::V4]), instances(&FAMILY_MAPS, families)].concat();
    let (index, tables) = (instances(&INDEX, families), instances(&["FLOWS"], families));
    let all = || handed_on.iter().chain(&index).map(String::as_str);
    let is_current = ours.is_dir() && all().all(|name| fits(&name));
    let is_handed_on = |name: &str| handed_on.iter().any(|other| other == name);
    let (kept, new): (Vec<_>, Vec<_>) =
        all().partition(|name| is_current || (is_handed_on(name) && fits(name)));

    if new.iter().any(|name| POLICY_MAPS.contains(name)) {
        policy::mark_as_blank().context("cannot note that the policy maps are new")?;
    }

    let mut loader = loader();
    for name in all().chain(tables.iter().map(String::as_str)).chain(CACHES) {
        size(name, settings, cpus).map(|size| loader.map_max_entries(name, size));
    }
    for name in kept {
        loader.map_pin_path(name, pin_of(name));
    }
    let mut object = loader.load(bytes).context("cannot create the eBPF maps")?;
    let outcome = if is_current {
        Ok(())
    } else {
        pass_verifier(&mut object).and_then(|()| pin(&mut object, &new, &ours))
    };
    let (programs, failure) = match outcome {
        Ok(()) => (pinned_programs(&ours)?, None),
        Err(error) => {
            let mut releases = fs::read_dir(&all_programs)?;
            let Some(programs) =
                releases.find_map(|entry| pinned_programs(&entry.ok()?.path()).ok())
            else {
                return Err(error);
            };
            // The agent writes to all its maps, also to those that the previous programs lack.
            pin_maps(&object, new.into_iter().filter(|name| !pin_of(name).exists()))?;
            (programs, Some(error))
        }
    };
    if !families.contains(&IpFamily::V6) {
        unpin_ipv6().context("cannot remove IPv6's maps")?;
    }
    for (&family, name) in families.iter().zip(&tables) {
        let Some(Map::HashMap(fresh)) = object.take_map(name) else {
            return Err(anyhow!("the object has no flow table"));
        };
        FlowTable::resize(family, &fresh).context("cannot set up the flow table")?;
    }
    if failure.is_none() {
        admissions::index_once(settings.datapath.max_flows)
            .context("cannot index the flow table")?;
    }
    Ok(Loaded { programs, object, failure })
}

/// Removes what a node has pinned while it still had IPv6.
fn unpin_ipv6() -> io::Result<()> {
    let names = FAMILY_MAPS.iter().chain(&INDEX).chain(&["FLOWS"]);
    let pins = names.map(|name| maps::pin_of(&name.to_lowercase(), IpFamily::V6));
    pins.filter(|pin| pin.exists()).try_for_each(fs::remove_file)
}

fn loader<'a>() -> EbpfLoader<'a> {
    let mut loader = EbpfLoader::new();
    // The programs read no kernel type, and the kernel's BTF takes tens of megabytes.
    loader.btf(None).verifier_log_level(VerifierLogLevel::DEBUG);
    loader
}

pub(super) fn program_name(hook: Hook) -> String {
    format!("podlane_{}", hook.name().replace('-', "_"))
}

fn program(object: &mut Ebpf, hook: Hook) -> Result<&mut SchedClassifier> {
    Ok(object.program_mut(&program_name(hook)).context("the object lacks a program")?.try_into()?)
}

fn pass_verifier(object: &mut Ebpf) -> Result<()> {
    for &hook in Hook::ALL {
        program(object, hook)?.load().map_err(|error| {
            // The verifier's log has thousands of lines, and ends with its reason.
            let text = format!("{:#}", anyhow!(error));
            let tail: Vec<_> = text.lines().rev().take(40).collect();
            let tail: Vec<_> = tail.into_iter().rev().collect();
            anyhow!("the kernel refused the program {}: {}", program_name(hook), tail.join("\n"))
        })?;
    }
    Ok(())
}

/// The folder of the programs appears last and whole, so a crash here only repeats the work.
fn pin(object: &mut Ebpf, new_maps: &[&str], programs: &Path) -> Result<()> {
    let all_programs = maps::folder().join("programs");
    fs::remove_dir_all(&all_programs)?;
    pin_maps(object, new_maps.iter().copied())?;
    let unfinished = all_programs.join("unfinished");
    fs::create_dir_all(&unfinished)?;
    for &hook in Hook::ALL {
        program(object, hook)?.pin(unfinished.join(program_name(hook)))?;
    }
    Ok(fs::rename(unfinished, programs)?)
}

fn pin_maps<'a>(object: &Ebpf, names: impl Iterator<Item = &'a str>) -> Result<()> {
    for name in names {
        let pin = maps::folder().join(name.to_lowercase());
        if pin.exists() {
            fs::remove_file(&pin)?;
        }
        object.map(name).context("the object lacks a map")?.pin(pin)?;
    }
    Ok(())
}

fn pinned_programs(folder: &Path) -> Result<BTreeMap<Hook, SchedClassifier>> {
    let open = |&hook| Ok((hook, SchedClassifier::from_pin(folder.join(program_name(hook)))?));
    Hook::ALL.iter().map(open).collect()
}

#[cfg(test)]
mod tests {
    use aya_obj::generated::bpf_map_type::{BPF_MAP_TYPE_LRU_HASH, BPF_MAP_TYPE_LRU_PERCPU_HASH};

    use super::*;

    #[test]
    fn an_old_kernel_is_named_in_the_refusal() {
        let error = check_kernel(KernelVersion::new(5, 15, 9)).unwrap_err();
        assert_eq!(
            error.to_string(),
            "podlane needs Linux 6.1 or later, and this node runs 5.15.9"
        );
        assert!(check_kernel(KernelVersion::new(6, 1, 0)).is_ok());
    }

    #[test]
    fn every_lru_map_grows_with_the_cpus() {
        let settings = crate::test_settings("services: {mode: ebpf}");
        let object = aya_obj::Object::parse(object_for(&[IpFamily::V4, IpFamily::V6])).unwrap();
        let lru_types = [BPF_MAP_TYPE_LRU_HASH, BPF_MAP_TYPE_LRU_PERCPU_HASH].map(|it| it as u32);
        let lru_maps = object.maps.iter().filter(|(_, map)| lru_types.contains(&map.map_type()));
        let sizes: Vec<_> = lru_maps.map(|(name, _)| (name, size(name, &settings, 192))).collect();
        assert!(
            !sizes.is_empty() && sizes.iter().all(|&(_, size)| size > Some(128 * 192)),
            "{sizes:?}"
        );
        assert_eq!(size("DATAGRAMS", &settings, 2), Some(4096));
    }
}
