//! Every relative link of the manual leads to a file, and to a heading in it if it names one.

use std::fs;
use std::path::{Path, PathBuf};

use podlane_tests::{Context, Result, ensure, tools};

fn pages_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            pages.extend(pages_under(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    Ok(pages)
}

/// A page without its code blocks.
fn prose(page: &Path) -> Result<String> {
    let text = fs::read_to_string(page).with_context(|| format!("{}", page.display()))?;
    Ok(text.split("```").step_by(2).collect())
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let kept = heading.trim().chars().filter(|&c| c.is_alphanumeric() || " -_".contains(c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

fn resolves(page: &Path, link: &str) -> Result<bool> {
    let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    if wanted.is_empty() || !target.is_file() {
        return Ok(wanted.is_empty() && target.exists());
    }
    let text = prose(&target)?;
    let mut headings = text.lines().filter(|line| line.starts_with('#'));
    Ok(headings.any(|line| anchor(line.trim_start_matches('#')) == wanted))
}

#[test]
fn every_relative_link_and_anchor_resolves() -> Result<()> {
    let root = tools::repository();
    let mut pages = pages_under(&root.join("docs"))?;
    pages.extend(["README.md", "CHANGELOG.md"].map(|name| root.join(name)));
    let (mut count, mut broken) = (0, Vec::new());
    for page in &pages {
        let text = prose(page)?;
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            count += 1;
            if !resolves(page, link)? {
                broken.push(format!("{}: {link}", page.strip_prefix(root)?.display()));
            }
        }
    }
    ensure!(count > pages.len(), "only {count} links were found");
    ensure!(broken.is_empty(), "these links lead nowhere:\n{}", broken.join("\n"));
    Ok(())
}

#[test]
fn a_missing_file_or_heading_does_not_resolve() -> Result<()> {
    let readme = tools::repository().join("README.md");
    ensure!(resolves(&readme, "docs/alerts.md#podlaneagentdown")?);
    for link in ["docs/absent.md", "docs/absent.md#alerts", "docs/alerts.md#absent", "#absent"] {
        ensure!(!resolves(&readme, link)?, "{link} resolves");
    }
    Ok(())
}
