//! The phases in which an agent takes the node's packets over from whatever carried them before.
//!
//! The predecessor stays in charge until podlane's programs know all that it knows. An agent that
//! follows one of its own kind has only to attach its programs, and to look for leftover filters.

/// What carried the node's packets when the agent started, apart from programs with the same maps.
#[derive(Clone, Copy, Debug)]
pub struct Predecessors {
    /// aws-node's rules are still on the node.
    pub aws_node: bool,
    /// The links may have podlane's programs with other maps: those of another layout, or those whose
    /// pins somebody has deleted.
    pub other_maps: bool,
}

/// The work that comes next. A takeover goes through these in order, and never back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TakeoverPhase {
    /// The maps lack the pods that the predecessor serves.
    FillMaps,
    /// The flow table lacks the connections that were opened under aws-node.
    SeedFlows,
    /// Some link does not have this agent's programs yet.
    AttachPrograms,
    /// The filters of AWS's policy agent may be on the links. An earlier agent may have been stopped
    /// before it had removed them, so every start comes through this phase.
    RemoveFilters,
    /// aws-node's rules stay for as long as a connection needs them.
    RemoveRules,
    Done,
}

/// How much of the cluster's configuration has reached the maps.
#[derive(Clone, Copy, Debug)]
pub struct MapContents {
    /// The maps have the pods' network policy, or it denies nothing.
    pub has_policy: bool,
    /// The rules of network policy are in the maps that this agent has made.
    pub has_policy_in_new_maps: bool,
    pub has_services: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Takeover {
    from: Predecessors,
    phase: TakeoverPhase,
}

impl Takeover {
    pub fn new(from: Predecessors) -> Self {
        let phase = if from.aws_node || from.other_maps {
            TakeoverPhase::FillMaps
        } else {
            TakeoverPhase::AttachPrograms
        };
        Self { from, phase }
    }

    pub fn phase(self) -> TakeoverPhase {
        self.phase
    }

    /// Moves on if `finished` is the current phase. Every pass of repair fills the maps and
    /// attaches the programs, and only the first to succeed changes the phase.
    pub fn finish(&mut self, finished: TakeoverPhase) {
        use TakeoverPhase::{
            AttachPrograms, Done, FillMaps, RemoveFilters, RemoveRules, SeedFlows,
        };
        self.phase = match self.phase {
            current if current != finished => current,
            FillMaps if self.from.aws_node => SeedFlows,
            FillMaps | SeedFlows => AttachPrograms,
            AttachPrograms => RemoveFilters,
            RemoveFilters if self.from.aws_node => RemoveRules,
            RemoveFilters | RemoveRules | Done => Done,
        };
    }

    /// Whether aws-node's rules are there, which route each pod to its ENI. The maps are then left
    /// alone until the agent knows every pod's ENI too.
    pub fn has_aws_node_rules(self) -> bool {
        self.from.aws_node && self.phase != TakeoverPhase::Done
    }

    /// Whether the links are changing from aws-node's routing to the programs, during which the fast
    /// path stays off. While only some links have programs, a flow could be fast one way and cross
    /// the stack the other, and would then be taken for two. If the fast path is on, an earlier
    /// agent has made the switch.
    pub fn is_switching(self, is_fast_path_on: bool) -> bool {
        self.from.aws_node && !self.has_attached() && !is_fast_path_on
    }

    /// Whether the programs would let through what the predecessor denies, and so cannot be
    /// attached yet.
    ///
    /// podlane's programs run before those of AWS's policy agent. They judge an open connection to a
    /// Service rightly only once the Services are known.
    pub fn must_wait_for_policy(self, is_switching: bool, maps: MapContents) -> bool {
        let replaces_maps = self.from.other_maps && !self.has_attached();
        (is_switching && !(maps.has_policy && maps.has_services))
            || (replaces_maps && !maps.has_policy_in_new_maps)
    }

    fn has_attached(self) -> bool {
        self.phase > TakeoverPhase::AttachPrograms
    }
}

#[cfg(test)]
mod tests {
    use super::{TakeoverPhase::*, *};

    const RESTART: Predecessors = Predecessors { aws_node: false, other_maps: false };
    const AWS_NODE: Predecessors = Predecessors { aws_node: true, other_maps: false };
    const OTHER_LAYOUT: Predecessors = Predecessors { aws_node: false, other_maps: true };
    const EMPTY: MapContents =
        MapContents { has_policy: false, has_policy_in_new_maps: false, has_services: false };

    /// The takeover in each of its phases before `Done`.
    fn stages(from: Predecessors) -> Vec<Takeover> {
        let (mut takeover, mut stages) = (Takeover::new(from), Vec::new());
        while takeover.phase() != Done {
            stages.push(takeover);
            takeover.finish(takeover.phase());
        }
        stages
    }

    fn phases_where(from: Predecessors, holds: impl Fn(Takeover) -> bool) -> Vec<TakeoverPhase> {
        stages(from).into_iter().filter(|&stage| holds(stage)).map(Takeover::phase).collect()
    }

    #[test]
    fn each_predecessor_needs_its_own_phases() {
        let all = |from| phases_where(from, |_| true);
        assert_eq!(all(RESTART), [AttachPrograms, RemoveFilters]);
        assert_eq!(all(OTHER_LAYOUT), [FillMaps, AttachPrograms, RemoveFilters]);
        assert_eq!(
            all(AWS_NODE),
            [FillMaps, SeedFlows, AttachPrograms, RemoveFilters, RemoveRules]
        );
    }

    #[test]
    fn only_the_current_phases_work_moves_the_takeover_on() {
        for stage in stages(AWS_NODE) {
            for other in phases_where(AWS_NODE, |other| other.phase() != stage.phase()) {
                let mut takeover = stage;
                takeover.finish(other);
                assert_eq!(takeover.phase(), stage.phase(), "after {other:?}");
            }
        }
    }

    #[test]
    fn the_fast_path_stays_off_until_every_link_has_left_aws_node() {
        let switching = |from, is_on| phases_where(from, |stage| stage.is_switching(is_on));
        assert_eq!(switching(AWS_NODE, false), [FillMaps, SeedFlows, AttachPrograms]);
        assert_eq!(switching(AWS_NODE, true), []);
        assert_eq!(switching(OTHER_LAYOUT, false), []);
    }

    #[test]
    fn a_switch_from_aws_node_waits_for_policy_and_for_services() {
        let waits = |has_policy, has_services| {
            let maps = MapContents { has_policy, has_services, ..EMPTY };
            Takeover::new(AWS_NODE).must_wait_for_policy(true, maps)
        };
        assert_eq!(
            [waits(false, true), waits(true, false), waits(true, true)],
            [true, true, false]
        );
    }

    #[test]
    fn another_layout_stays_attached_until_the_new_maps_have_the_policy() {
        let waiting =
            |from, maps| phases_where(from, |stage| stage.must_wait_for_policy(false, maps));
        let in_old_maps = MapContents { has_policy: true, has_services: true, ..EMPTY };
        assert_eq!(waiting(OTHER_LAYOUT, in_old_maps), [FillMaps, AttachPrograms]);
        assert_eq!(
            waiting(OTHER_LAYOUT, MapContents { has_policy_in_new_maps: true, ..EMPTY }),
            []
        );
        assert_eq!(waiting(RESTART, EMPTY), []);
    }
}
