//! Finds the chains that are worth reading.

use std::collections::HashSet;

use super::{
    known,
    ruleset::{Chain, Effect, Rule},
};

/// Collects a table's `hooked` chains, and those that they lead to, up to the known ones.
pub fn reachable<E>(
    mut chains: Vec<Chain>,
    mut rules_of: impl FnMut(&Chain) -> Result<Vec<Rule>, E>,
) -> Result<Vec<Chain>, E> {
    let mut seen: HashSet<_> =
        chains.iter().map(|it| (it.table.clone(), it.name.clone())).collect();
    let mut next = 0;
    while let Some(chain) = chains.get(next) {
        let (rules, table) = (rules_of(chain)?, chain.table.clone());
        for rule in &rules {
            if let Effect::Jump(name) | Effect::Goto(name) = &rule.effect
                && !known::is_chain(&table.name, name)
                && seen.insert((table.clone(), name.clone()))
            {
                chains.push(Chain::regular(table.clone(), name.clone()));
            }
        }
        chains[next].rules = rules;
        next += 1;
    }
    Ok(chains)
}
