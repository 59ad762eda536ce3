//! The tables and rules that send pods' packets out of the ENIs that own their addresses.

use std::collections::BTreeSet;

use anyhow::Result;
use podlane_state::{
    UplinkRouting,
    host::{SourceRule, UPLINK_TABLES},
};

use super::{Host, Route, Rule, Snapshot};

impl Host {
    /// Fills the table of the uplink that has this link, which must be up.
    pub async fn ensure_uplink_table(
        &self,
        snapshot: &Snapshot,
        wanted: &UplinkRouting,
        link: u32,
    ) -> Result<()> {
        for route in wanted.routes.difference(&snapshot.routes).filter(|route| route.link == link) {
            self.add_route(route).await?;
        }
        Ok(())
    }

    /// Adds the rules that are missing, and deletes the rules and routes that are not wanted.
    pub async fn ensure_source_rules(
        &self,
        snapshot: &Snapshot,
        wanted: &UplinkRouting,
    ) -> Result<()> {
        let is_outdated =
            |rule: &Rule| SourceRule::of(rule).is_some_and(|it| !wanted.rules.contains(&it));
        self.delete_rules(&snapshot.rules, is_outdated).await?;
        let present: BTreeSet<_> = snapshot.rules.iter().filter_map(SourceRule::of).collect();
        for &rule in wanted.rules.difference(&present) {
            self.add_own_source_rule(rule).await?;
        }
        let places: BTreeSet<_> =
            wanted.routes.iter().map(|it| (it.table, it.destination)).collect();
        let is_outdated = |route: &Route| {
            UPLINK_TABLES.contains(&route.table)
                && !places.contains(&(route.table, route.destination))
        };
        self.delete_routes(&snapshot.routes, is_outdated).await
    }
}
