//! Random histories of faults and crashes, with the address invariants checked at every step.
//!
//! The histories are the same in every run. Set `PODLANE_MODEL_SEEDS` to a number to try that many.
//! A history that fails is shrunk, and then printed with a transcript of what happened in it.

mod history;
mod world;

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
};

use proptest::{
    strategy::Strategy,
    test_runner::{Config, RngSeed, TestError, TestRunner},
};

use self::{
    history::{History, MEAN_LENGTH, Step, histories, subsequences},
    world::World,
};

/// Seeds of histories that reach states which few others do.
const REGRESSION_SEEDS: [u64; 3] = [1454, 2662, 4093];

/// Returns how many addresses pods held and released before the faults stopped.
fn replay(history: &History, world: &mut World) -> usize {
    for &(step, seed) in &history.steps {
        world.rng.seed(seed);
        world.take(step);
    }
    let released = world.released_addresses();
    world.rng.seed(history.seed);
    world.check_recovery();
    released
}

/// Runs `test` in a new world, and prints the world's transcript if an assertion fails.
fn with_transcript(seed: u64, test: impl FnOnce(&mut World)) {
    let mut world = World::new(seed);
    let outcome = catch_unwind(AssertUnwindSafe(|| test(&mut world)));
    assert!(outcome.is_ok(), "{}", world.transcript());
}

/// Runs `test` on so many histories. Returns the first that fails, after one pass of shrinking.
fn first_failure(
    cases: u32,
    histories: &impl Strategy<Value = History>,
    test: impl Fn(&History),
) -> Option<History> {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        max_shrink_iters: 100_000,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(histories, |history| {
        test(&history);
        Ok(())
    });
    outcome.err().map(|error| match error {
        TestError::Fail(_, history) => history,
        TestError::Abort(reason) => panic!("{reason}"),
    })
}

#[test]
fn the_address_invariants_hold_through_faults_and_crashes() {
    let cases = std::env::var("PODLANE_MODEL_SEEDS").map_or(150, |n| n.parse().unwrap());
    let served = Cell::new(0);
    let test = |history: &History| {
        served.set(served.get() + replay(history, &mut World::new(history.seed)));
    };
    if let Some(mut history) = first_failure(cases, &histories(), test) {
        // Removing a step can make an earlier one unnecessary, so one pass is not enough.
        while let Some(shorter) = first_failure(1, &subsequences(history.clone()), test)
            && shorter.steps.len() < history.steps.len()
        {
            history = shorter;
        }
        with_transcript(history.seed, |world| {
            println!("shrunk to {} steps: {history:?}", history.steps.len());
            replay(&history, world);
        });
        panic!("this history fails only sometimes");
    }
    assert!(served.get() > 5 * cases as usize, "the histories must serve pods: {served:?}");
}

#[test]
fn the_address_invariants_hold_in_histories_that_reach_rare_states() {
    for seed in REGRESSION_SEEDS {
        with_transcript(seed, |world| {
            for _ in 0..MEAN_LENGTH {
                let step = Step::weighted(world.rng.u32(..Step::TOTAL_WEIGHT));
                world.take(step);
            }
            world.check_recovery();
        });
    }
}
