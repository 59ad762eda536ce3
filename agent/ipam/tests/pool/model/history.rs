//! The histories that proptest generates and shrinks.

use proptest::{collection::vec, prelude::*};

/// The mean number of steps in a history.
pub const MEAN_LENGTH: usize = 1200;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    RunAgent,
    /// EC2 carries out the pending call, or its answer reaches the pool.
    AdvanceCall,
    PassTime,
    AddPod,
    DeletePod,
    ConfigureLinks,
    Crash,
    ChangeFromOutside,
    ChangePolicy,
    SetDraining,
}

impl Step {
    pub const TOTAL_WEIGHT: u32 = 200;

    /// Maps a number below [`Self::TOTAL_WEIGHT`] to a step. The ranges are the steps' weights.
    pub fn weighted(number: u32) -> Self {
        match number {
            0..60 => Self::RunAgent,
            60..120 => Self::AdvanceCall,
            120..150 => Self::PassTime,
            150..163 => Self::AddPod,
            163..175 => Self::DeletePod,
            175..188 => Self::ConfigureLinks,
            188..193 => Self::Crash,
            193..198 => Self::ChangeFromOutside,
            198 => Self::ChangePolicy,
            _ => Self::SetDraining,
        }
    }
}

#[derive(Clone, Debug)]
pub struct History {
    /// Decides the instance type and the first policy.
    pub seed: u64,
    /// Each step has its own seed for its details, so removing one step leaves the others' alone.
    pub steps: Vec<(Step, u64)>,
}

/// A history shrinks by losing steps. A smaller seed would be no simpler, so seeds do not shrink.
pub fn histories() -> impl Strategy<Value = History> {
    let step = ((0..Step::TOTAL_WEIGHT).prop_map(Step::weighted), any::<u64>()).no_shrink();
    (any::<u64>().no_shrink(), vec(step, 0..=2 * MEAN_LENGTH))
        .prop_map(|(seed, steps)| History { seed, steps })
}

/// Starts as `history` itself, and shrinks by losing steps.
pub fn subsequences(history: History) -> impl Strategy<Value = History> {
    vec![proptest::bool::weighted(1.0); history.steps.len()].prop_map(move |is_kept| {
        let kept = history.steps.iter().zip(is_kept).filter(|(_, is_kept)| *is_kept);
        History { seed: history.seed, steps: kept.map(|(&step, _)| step).collect() }
    })
}
