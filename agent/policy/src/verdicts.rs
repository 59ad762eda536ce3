//! Flattens ordered rules into one verdict for each protocol and port, and those into prefixes.

use std::{collections::BTreeSet, iter, ops::Range};

use podlane_abi::Ruling;

/// Every [`podlane_abi::service`].
pub const ALL_SERVICES: Range<u32> = 0..1 << 24;

/// What a rule does with the connections that it matches.
#[derive(Clone, Copy)]
pub enum Effect {
    Decides(Ruling),
    /// The rules before this place are skipped.
    SkipsTo(usize),
}

/// Some services that a rule matches.
#[derive(Clone)]
pub struct Span {
    pub services: Range<u32>,
    /// The rule's place in the order.
    pub rule: usize,
    /// It matches them whoever the peer is.
    pub is_general: bool,
}

/// A stretch of services over which the verdicts are the same.
pub struct Stretch {
    pub services: Range<u32>,
    /// By all the spans.
    pub ruling: Ruling,
    /// By the general spans alone.
    pub general: Ruling,
}

/// Some services, and what is said of them.
pub type Verdict = (Range<u32>, Ruling);

/// The spans that cover a service, each as its rule and its place among the spans.
pub type Open = BTreeSet<(usize, usize)>;

/// Visits all services in order, in pieces over which the same spans are open. `visit` gets all of
/// those, and the general ones among them.
fn sweep(spans: &[Span], mut visit: impl FnMut(Range<u32>, &Open, &Open)) {
    let filled = spans.iter().enumerate().filter(|(_, span)| !span.services.is_empty());
    let mut edges: Vec<_> = filled
        .flat_map(|(index, span)| [(span.services.start, index), (span.services.end, index)])
        .collect();
    edges.sort_unstable();
    let (mut all, mut general) = (Open::new(), Open::new());
    let (mut edges, mut start) = (edges.into_iter().peekable(), ALL_SERVICES.start);
    while start < ALL_SERVICES.end {
        while let Some((_, index)) = edges.next_if(|&(at, _)| at == start) {
            let span = &spans[index];
            for open in iter::once(&mut all).chain(span.is_general.then_some(&mut general)) {
                if !open.remove(&(span.rule, index)) {
                    open.insert((span.rule, index));
                }
            }
        }
        let end = edges.peek().map_or(ALL_SERVICES.end, |&(at, _)| at);
        visit(start..end, &all, &general);
        start = end;
    }
}

/// Returns stretches that cover all services, in order. `effects` has one for each rule.
pub fn flatten(spans: &[Span], effects: &[Effect]) -> Vec<Stretch> {
    flatten_by(spans, |open| first_ruling(open, effects))
}

/// As [`flatten`], with any value that follows from the open spans.
pub fn flatten_by(spans: &[Span], value: impl Fn(&Open) -> Ruling) -> Vec<Stretch> {
    let mut stretches = Vec::<Stretch>::new();
    sweep(spans, |services, all, general| {
        let (ruling, general) = (value(all), value(general));
        match stretches.last_mut() {
            Some(last) if (last.ruling, last.general) == (ruling, general) => {
                last.services.end = services.end;
            }
            _ => stretches.push(Stretch { services, ruling, general }),
        }
    });
    stretches
}

/// Cuts the general spans of one tier down to where each is the first that matches, since no later
/// one of that tier counts there. What is left is in order, and does not overlap.
pub fn first_matches(spans: &[Span]) -> Vec<Span> {
    let mut firsts = Vec::new();
    sweep(spans, |services, all, _| {
        firsts.extend(all.first().map(|&(rule, _)| Span { services, rule, is_general: true }));
    });
    firsts
}

/// Those of `firsts`, as [`first_matches`] gives them, that overlap one of `spans`. `spans` are in
/// the order of their starts.
pub fn overlapping(mut firsts: &[Span], spans: &[Span]) -> Vec<Span> {
    let mut found = Vec::new();
    for Span { services, .. } in spans {
        firsts = &firsts[firsts.partition_point(|first| first.services.end <= services.start)..];
        let count = firsts.partition_point(|first| first.services.start < services.end);
        found.extend_from_slice(&firsts[..count]);
        firsts = &firsts[count..];
    }
    found
}

/// The parts of `own` that `usual` contradicts. Both cover all services, in order.
pub fn differences(own: &[Verdict], mut usual: &[Verdict]) -> Vec<Verdict> {
    let mut found = Vec::<Verdict>::new();
    for (services, ruling) in own {
        usual = &usual[usual.partition_point(|(other, _)| other.end <= services.start)..];
        let overlapping = usual.iter().take_while(|(other, _)| other.start < services.end);
        for (other, _) in overlapping.filter(|(_, other)| other != ruling) {
            let part = other.start.max(services.start)..other.end.min(services.end);
            match found.last_mut() {
                Some((last, same)) if last.end == part.start && same == ruling => {
                    last.end = part.end;
                }
                _ => found.push((part, *ruling)),
            }
        }
    }
    found
}

/// What no rule decides is allowed.
fn first_ruling(matching: &Open, effects: &[Effect]) -> Ruling {
    let mut from = 0;
    while let Some(&(rule, _)) = matching.range((from, 0)..).next() {
        match effects[rule] {
            Effect::Decides(ruling) => return ruling,
            Effect::SkipsTo(next) => from = next,
        }
    }
    Ruling::ALLOW
}

/// The fewest prefixes that cover `services`. Each is its first service, and how many of the last
/// bits it leaves open.
pub fn prefixes(mut services: Range<u32>) -> impl Iterator<Item = (u32, u32)> {
    iter::from_fn(move || {
        let first = services.start;
        let open_bits =
            services.end.checked_sub(first)?.checked_ilog2()?.min(first.trailing_zeros());
        services.start += 1 << open_bits;
        Some((first, open_bits))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_cover_a_range_exactly() {
        for range in [0..1, 1..65_536, 80..81, 8000..8101, 5..5, ALL_SERVICES] {
            let mut next = range.start;
            for (first, open_bits) in prefixes(range.clone()) {
                assert_eq!((first, first % (1 << open_bits)), (next, 0));
                next += 1 << open_bits;
            }
            assert_eq!(next, range.end);
        }
        assert_eq!(prefixes(1..65_536).count(), 16);
    }
}
