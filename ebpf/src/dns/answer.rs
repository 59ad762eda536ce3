//! Works out which addresses an answer gives for its question, and by which names.

use aya_ebpf::btf_maps::lpm_trie::Key;
use podlane_abi::{AnswerOutcome, DnsClient, Grant, HostName, Lookup, NameDigest, RuleKey};

use super::{
    client, lookups,
    message::{self, A, AAAA, CNAME, HEADER, Head},
    name, queries,
};
use crate::{
    family::global,
    kernel::{self, index},
    maps::{HOST_NAMES, POLICY_RULES},
    workspace::{ALIASES, Alias, Workspace},
};

global! {
    /// Returns an [`AnswerOutcome`], and leaves the records to [`open_next_record`] if all are well formed.
    pub fn read_answer(work: &mut Workspace, client: &mut DnsClient) -> u8, else AnswerOutcome::LOST.0, {
        match message::read_head(work) {
            Head::Malformed => return AnswerOutcome::MALFORMED.0,
            Head::Lookup if work.reader.is_response() => {}
            _ => return AnswerOutcome::UNASKED.0,
        }
        let (first_record, answer) = (work.reader.cursor, &mut work.answer);
        (answer.alias_count, answer.has_addresses, answer.has_lost_address) = (0, false, false);
        work.name.renew_budget();
        let mut is_sound = true;
        kernel::repeat_while(work.reader.records, |number| {
            is_sound = message::read_record(work);
            if is_sound {
                scan_record(work, &number);
            }
            is_sound
        });
        if !is_sound {
            return AnswerOutcome::MALFORMED.0;
        }
        if !queries::take_query(work, client) {
            return AnswerOutcome::UNASKED.0;
        }
        if !work.reader.is_error() && work.answer.has_addresses && gather_grants(work) {
            (work.reader.cursor, work.answer.records_left) = (first_record, work.reader.answers);
            work.name.renew_budget();
        }
        AnswerOutcome::READ.0
    }
}

global! {
    /// Notes an alias or an address of the answer section. Returns whether the record is in that section.
    fn scan_record(work: &mut Workspace, number: &u32) -> bool, else false, {
        let Workspace { answer, reader, .. } = work;
        if *number >= reader.answers {
            return false;
        }
        let record = &reader.record;
        answer.has_addresses |= matches!(record.kind, A | AAAA);
        if record.kind == CNAME && (answer.alias_count as usize) < ALIASES {
            let alias = Alias { owner: record.owner, offset: record.data, ttl: record.ttl };
            answer.aliases[index::<ALIASES>(answer.alias_count)] = alias;
            answer.alias_count += 1;
        }
        true
    }
}

global! {
    /// Opens the next record's address, if it is one of the chain's last name. Returns whether it is.
    pub fn open_next_record(work: &mut Workspace, client: &mut DnsClient) -> bool, else false, {
        work.answer.records_left -= 1;
        if !message::read_record(work) {
            (work.answer.records_left, work.answer.has_lost_address) = (0, true);
            return false;
        }
        let (record, target) = (&work.reader.record, &work.answer.target);
        if !matches!(record.kind, A | AAAA) || record.owner != target.owner {
            return false;
        }
        let expires = (work.now + work.config.grace).saturating_add(record.ttl.min(target.ttl));
        work.answer.has_lost_address |= !lookups::store_address(work, client, expires);
        true
    }
}

/// Follows the aliases from the question, in whatever order the answer has them. Returns false if they loop.
#[inline(always)]
fn gather_grants(work: &mut Workspace) -> bool {
    let answer = &mut work.answer;
    answer.target = Alias { owner: NameDigest::ROOT, offset: HEADER, ttl: u32::MAX };
    (answer.grant_count, answer.is_chain_whole) = (0, false);
    work.name.renew_budget();
    kernel::repeat_while(work.answer.alias_count + 1, |_| follow_alias(work));
    work.answer.is_chain_whole && offer_question(work)
}

global! {
    /// Grants what the pod's rules have of the chain's present name. Returns whether that is an alias.
    fn follow_alias(work: &mut Workspace) -> bool, else false, {
        if !name::read(work, work.answer.target.offset) {
            return false;
        }
        kernel::repeat_while(work.name.word_count, |word| {
            offer(work, &[word, Grant::IN_RULE]);
            true
        });
        let (answer, owner) = (&mut work.answer, work.name.digest());
        answer.target.owner = owner;
        let mut known = answer.aliases.iter().take(answer.alias_count as usize);
        let Some(&Alias { offset, ttl, .. }) = known.find(|alias| alias.owner == owner) else {
            answer.is_chain_whole = true;
            return false;
        };
        (answer.target.offset, answer.target.ttl) = (offset, ttl.min(answer.target.ttl));
        true
    }
}

global! {
    /// Also grants the question's name and the wildcards over it, which a later rule may have, and keeps
    /// its text for reports.
    fn offer_question(work: &mut Workspace) -> bool, else false, {
        if work.answer.alias_count != 0 && !name::read(work, HEADER) {
            return false;
        }
        kernel::repeat_while(work.name.word_count, |word| {
            offer(work, &[word, if word == 0 { Grant::ASKED } else { Grant::PARENT }]);
            true
        });
        let (asked, count) = (work.reader.asked, work.name.word_count);
        if count as usize <= HostName::WORDS && HOST_NAMES.get_ptr(asked).is_none() {
            for (place, (to, from)) in (0..).zip(work.answer.host.0.iter_mut().zip(&work.name.words)) {
                *to = if place < count { *from } else { 0 };
            }
            client::store_host_name(asked);
        }
        true
    }
}

global! {
    /// Adds the pattern at a word of the last name to the grants, with a priority. Returns whether it has.
    fn offer(work: &mut Workspace, offered: &[u32; 2]) -> bool, else false, {
        let [word, priority] = *offered;
        let Some(name) = work.name.pattern(word) else { return false };
        let [enforced, audited] = work.packet.sets;
        if priority == Grant::IN_RULE && !is_in_rules(name, enforced) && !is_in_rules(name, audited) {
            return false;
        }
        let answer = &mut work.answer;
        let count = answer.grant_count as usize;
        if count >= Lookup::GRANTS || answer.grants.iter().take(count).any(|it| it.name == name) {
            return false;
        }
        answer.grants[index::<{ Lookup::GRANTS }>(answer.grant_count)] = Grant { name, expires: 0, priority };
        answer.grant_count += 1;
        true
    }
}

#[inline(always)]
fn is_in_rules(name: NameDigest, [generation, set]: [u32; 2]) -> bool {
    set != 0
        && POLICY_RULES
            .get(&Key::new(RuleKey::ALL_SERVICES_BITS, name.key(generation, set)))
            .is_some()
}
