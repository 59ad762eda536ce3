//! When the kernel is next compared with the wanted state.

use podlane_ipam::Millis;

/// Lets a run of netlink events, such as a burst of ADDs causes, be answered by one pass.
const SETTLE: Millis = 150;
const CHECK_EVERY: Millis = 4000;
const PASS_EVERY: Millis = 60_000;

/// A *pass* reconciles everything. A *check* looks only at what changes without a netlink event.
#[derive(Default)]
pub struct Schedule {
    pass_at: Millis,
    check_at: Millis,
}

impl Schedule {
    pub fn pass_now(&mut self) {
        self.pass_at = 0;
    }

    pub fn pass_soon(&mut self, now: Millis) {
        self.pass_by(now + SETTLE);
    }

    pub fn pass_by(&mut self, time: Millis) {
        self.pass_at = self.pass_at.min(time);
    }

    pub fn is_pass_soon(&self, now: Millis) -> bool {
        self.pass_at <= now + SETTLE
    }

    /// Whether a pass is due. If so, the next is planned.
    pub fn take_pass(&mut self, now: Millis) -> bool {
        take(&mut self.pass_at, now, PASS_EVERY)
    }

    /// Whether a check is due. If so, the next is planned.
    pub fn take_check(&mut self, now: Millis) -> bool {
        take(&mut self.check_at, now, CHECK_EVERY)
    }

    pub fn next(&self) -> Millis {
        self.pass_at.min(self.check_at)
    }
}

fn take(due_at: &mut Millis, now: Millis, period: Millis) -> bool {
    let is_due = now >= *due_at;
    if is_due {
        *due_at = now + period;
    }
    is_due
}
