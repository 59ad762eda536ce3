//! Checks that imports go one way: no modules of the product or of xtask may import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use podlane_lab::tools;
use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree, Visibility};

const CRATES: [&str; 13] = [
    "agent/src",
    "agent/cloud/src",
    "agent/ipam/src",
    "agent/kubectl/src",
    "agent/messages/src",
    "agent/policy/src",
    "agent/settings/src",
    "agent/state/src",
    "cni/src",
    "cni/types/src",
    "ebpf/src",
    "ebpf/abi/src",
    "xtask/src",
];

/// The path of a module or an item, from the root of its crate.
type Name = Vec<String>;

#[derive(Default)]
struct Crate {
    /// What each module mentions.
    modules: BTreeMap<Name, Vec<Name>>,
    /// The item that each `use` gives another name to.
    aliases: BTreeMap<Name, Name>,
    current: Name,
}

pub fn check() -> Result<()> {
    let mut circles = Vec::new();
    for folder in CRATES {
        let mut sources = Crate::default();
        sources.read(&tools::repository().join(folder), &[])?;
        circles.extend(sources.circles().into_iter().map(|pair| format!("{folder}: {pair}")));
    }
    ensure!(circles.is_empty(), "these modules import each other:\n{}", circles.join("\n"));
    Ok(())
}

impl Crate {
    fn read(&mut self, folder: &Path, parent: &[String]) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let mut module = parent.to_vec();
            module.extend((!["mod", "lib", "main"].contains(&stem.as_str())).then_some(stem));
            if path.is_dir() {
                self.read(&path, &module)?;
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                self.add(module, &fs::read_to_string(&path)?)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, module: Name, source: &str) -> Result<()> {
        self.modules.entry(module.clone()).or_default();
        self.current = module;
        self.visit_file(&syn::parse_file(source)?);
        Ok(())
    }

    /// Notes that the current module mentions `path`. Returns the path from the crate's root.
    fn mention(&mut self, path: impl IntoIterator<Item = String>) -> Name {
        let mut name = self.current.clone();
        for segment in path {
            match segment.as_str() {
                "crate" => name.clear(),
                "super" => drop(name.pop()),
                "self" => {}
                _ => name.push(segment),
            }
        }
        self.modules.entry(self.current.clone()).or_default().push(name.clone());
        name
    }

    fn import(&mut self, mut path: Name, tree: &UseTree, is_exported: bool) {
        match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                self.import(path, &step.tree, is_exported);
            }
            UseTree::Group(group) => {
                group.items.iter().for_each(|tree| self.import(path.clone(), tree, is_exported));
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                path.push(ident.to_string());
                let target = self.mention(path);
                let alias = [&self.current[..], &[ident.to_string()]].concat();
                self.aliases.extend(is_exported.then_some((alias, target)));
            }
            UseTree::Glob(_) => drop(self.mention(path)),
        }
    }

    /// For each module, the siblings that it or one of its children mentions.
    fn edges(&self) -> BTreeMap<&[String], BTreeSet<&[String]>> {
        let mut edges = BTreeMap::<_, BTreeSet<_>>::new();
        for (module, names) in self.modules.iter().filter(|(module, _)| !is_test(module)) {
            for name in names {
                let name = self.aliases.get(name).unwrap_or(name);
                let shared = module.iter().zip(name).take_while(|(a, b)| a == b).count();
                if let (Some(from), Some(to)) = (module.get(..=shared), name.get(..=shared))
                    && self.modules.contains_key(to)
                {
                    edges.entry(from).or_default().insert(to);
                }
            }
        }
        edges
    }

    /// Each import from which a chain of imports leads back.
    fn circles(&self) -> Vec<String> {
        let edges = self.edges();
        let leads = |from: &[String], to: &[String]| {
            let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
            while let Some(module) = next.pop() {
                next.extend(
                    edges.get(module).into_iter().flatten().filter(|&&new| seen.insert(new)),
                );
            }
            seen.contains(to)
        };
        let pairs = edges.iter().flat_map(|(&from, all)| all.iter().map(move |&to| (from, to)));
        let circular = pairs.filter(|&(from, to)| leads(to, from));
        circular
            .map(|(from, to)| format!("{} imports {}", from.join("::"), to.join("::")))
            .collect()
    }
}

fn is_test(module: &[String]) -> bool {
    module.last().is_some_and(|name| name == "tests" || name == "fixtures")
}

impl Visit<'_> for Crate {
    fn visit_item_use(&mut self, item: &ItemUse) {
        // A parent's private `use` is visible to its children too.
        let is_exported = !matches!(item.vis, Visibility::Inherited) || !self.current.is_empty();
        self.import(Vec::new(), &item.tree, is_exported);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.mention(path.segments.iter().map(|segment| segment.ident.to_string()));
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        self.current.push(item.ident.to_string());
        visit::visit_item_mod(self, item);
        self.current.pop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn circles(files: &[(&str, &str)]) -> Vec<String> {
        let mut sources = Crate::default();
        for (module, source) in files {
            sources.add(module.split_terminator("::").map(String::from).collect(), source).unwrap();
        }
        sources.circles()
    }

    #[test]
    fn a_circle_is_found_through_children_re_exports_and_paths_in_code() {
        let mut files = vec![
            ("", "pub use b::Thing;"),
            ("a", ""),
            ("a::child", "use crate::{Thing, other::X};"),
            ("b", "pub struct Thing;"),
        ];
        assert!(circles(&files).is_empty());
        files[3].1 = "fn f() { super::a::g() }";
        assert_eq!(circles(&files), ["a imports b", "b imports a"]);
    }
}
