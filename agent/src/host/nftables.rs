//! Reading and changing nftables' chains and rules.
//!
//! Only the outermost attributes are decoded, so a rule may hold any expression.

use anyhow::{Context, Result};
use netlink_packet_netfilter::{
    NetfilterProtoFamily as Family,
    nftables::{
        ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute,
        TableMessage,
    },
    none::ControlMessage,
};
use podlane_abi::IpFamily;
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NetlinkBuffer};

use super::{
    attributes::{self, Attributes},
    netfilter,
};

const NFTABLES_SUBSYSTEM: u16 = 10;
/// netlink's header and netfilter's, which begins with the family.
const FAMILY_AT: usize = 16;
const ATTRIBUTES_AT: usize = 20;

/// The families whose chains can see packets that are routed.
const FAMILIES: [(Family, &str); 4] = [
    (Family::IPv4, "ip"),
    (Family::IPv6, "ip6"),
    (Family::Inet, "inet"),
    (Family::NetDev, "netdev"),
];

fn family_named(name: &str) -> Result<Family> {
    Ok(FAMILIES.iter().find(|(_, known)| *known == name).context("no such family")?.0)
}

pub struct Rule {
    family: Family,
    table: String,
    pub chain: String,
    handle: u64,
    /// Its bytes, in which comments and the names of chains stand as text.
    pub text: String,
}

impl Rule {
    pub fn delete(&self) -> Result<()> {
        let attributes = vec![
            RuleAttribute::Table(self.table.clone()),
            RuleAttribute::Chain(self.chain.clone()),
            RuleAttribute::Handle(self.handle),
        ];
        commit(self.family, NfTablesMessage::DeleteRule(RuleMessage { attributes }))
            .with_context(|| format!("cannot delete a rule of {}", self.chain))
    }
}

/// The rules of a table that is for one IP family.
pub fn rules(family: IpFamily, table: &str) -> Result<Vec<Rule>> {
    const CHAIN: u16 = 2;
    const HANDLE: u16 = 3;
    let request = RuleMessage { attributes: vec![RuleAttribute::Table(table.into())] };
    let family = netfilter::family(family);
    list(family, NfTablesMessage::GetRule(request), |message, attributes| {
        Some(Rule {
            family,
            table: table.into(),
            chain: attributes.text(CHAIN),
            handle: u64::from_be_bytes(*attributes.bytes(HANDLE).first_chunk()?),
            text: String::from_utf8_lossy(message).into_owned(),
        })
    })
}

/// One step of a rule.
pub struct Expression<'a> {
    pub name: String,
    pub attributes: Attributes<'a>,
}

/// What `digest` makes of each rule of one chain.
pub fn read_chain<T>(
    family: &str,
    table: &str,
    chain: &str,
    digest: fn(&[Expression<'_>]) -> T,
) -> Result<Vec<T>> {
    const EXPRESSIONS: u16 = 4;
    let family = family_named(family)?;
    let attributes = vec![RuleAttribute::Table(table.into()), RuleAttribute::Chain(chain.into())];
    list(family, NfTablesMessage::GetRule(RuleMessage { attributes }), |_, rule| {
        let listed = rule.nested(EXPRESSIONS);
        let each = listed
            .items()
            .map(|item| Expression { name: item.text(1), attributes: item.nested(2) });
        Some(digest(&each.collect::<Vec<_>>()))
    })
}

/// A number that changes with every change to the ruleset. `None` if the kernel has no nftables.
pub fn generation() -> Result<Option<u32>> {
    let request = encode(libc::NFT_MSG_GETGEN, NLM_F_ACK, &[]);
    let mut generation = None;
    let outcome = netfilter::exchange(&request, |message| {
        generation =
            message.get(ATTRIBUTES_AT..).and_then(|rest| Attributes::parse(rest).number(1));
        Ok(())
    });
    let errno = outcome
        .as_ref()
        .err()
        .and_then(|error| error.downcast_ref::<std::io::Error>()?.raw_os_error());
    if matches!(errno, Some(libc::EINVAL | libc::EPROTONOSUPPORT)) {
        return Ok(None);
    }
    outcome.map(|()| generation).context("cannot read nftables")
}

/// Makes an IPv4 table hold one chain that translates the node's own connections, in one step.
/// Each rule is a list of encoded expressions.
pub fn replace_output_nat(table: &str, rules: &[Vec<Vec<u8>>]) -> Result<()> {
    use attributes::{nested, number, text};
    const CHAIN: &str = "output";
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);
    // Creating the table first lets its deletion succeed whether or not it was there.
    let mut changes = [libc::NFT_MSG_NEWTABLE, libc::NFT_MSG_DELTABLE, libc::NFT_MSG_NEWTABLE]
        .map(|kind| encode(kind, 0, &[text(1, table)]))
        .to_vec();
    let chain = [text(1, table), text(3, CHAIN), hook, text(7, "nat")];
    changes.push(encode(libc::NFT_MSG_NEWCHAIN, NLM_F_CREATE, &chain));
    for (number, rule) in (1..).zip(rules) {
        let flags = NLM_F_CREATE | NLM_F_APPEND | if number == rules.len() { NLM_F_ACK } else { 0 };
        changes.push(encode(
            libc::NFT_MSG_NEWRULE,
            flags,
            &[text(1, table), text(2, CHAIN), nested(4, rule)],
        ));
    }
    anyhow::ensure!(!rules.is_empty(), "the table {table} would be empty");
    commit_all(&changes.concat())
        .with_context(|| format!("cannot write the nftables table {table}"))
}

/// An IPv4 request of any kind, with attributes that are encoded already.
fn encode(kind: i32, flags: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    let empty = NfTablesMessage::GetTable(TableMessage { attributes: vec![] });
    let mut bytes =
        [netfilter::request(Family::IPv4, 0, empty, flags), attributes.concat()].concat();
    let length = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
    let mut header = NetlinkBuffer::new(&mut bytes);
    header.set_length(length);
    header.set_message_type(NFTABLES_SUBSYSTEM << 8 | u16::try_from(kind).unwrap_or(0));
    bytes
}

pub struct Chain {
    pub table: String,
    pub name: String,
    pub family: &'static str,
    /// The kernel hands it the packets that it forwards.
    pub sees_forwarded: bool,
    pub drops_by_default: bool,
}

impl Chain {
    pub fn delete(&self) -> Result<()> {
        let attributes = vec![
            ChainAttribute::Table(self.table.clone()),
            ChainAttribute::Name(self.name.clone()),
        ];
        commit(
            family_named(self.family)?,
            NfTablesMessage::DeleteChain(ChainMessage { attributes }),
        )
        .with_context(|| format!("cannot delete the chain {}", self.name))
    }
}

/// The chains that may see IP packets.
pub fn chains() -> Result<Vec<Chain>> {
    const TABLE: u16 = 1;
    const NAME: u16 = 3;
    const HOOK: u16 = 4;
    const POLICY: u16 = 5;
    const HOOK_NUMBER: u16 = 1;
    list(
        Family::Unspec,
        NfTablesMessage::GetChain(ChainMessage { attributes: vec![] }),
        |message, attributes| {
            let own = Family::from(message[FAMILY_AT]);
            let &(_, family) = FAMILIES.iter().find(|&&(family, _)| family == own)?;
            let hook = attributes.nested(HOOK).number(HOOK_NUMBER).map(u32::cast_signed);
            let is_local = own != Family::NetDev
                && matches!(hook, Some(libc::NF_INET_LOCAL_IN | libc::NF_INET_LOCAL_OUT));
            Some(Chain {
                table: attributes.text(TABLE),
                name: attributes.text(NAME),
                family,
                sees_forwarded: hook.is_some() && !is_local,
                drops_by_default: attributes.number(POLICY).map(u32::cast_signed)
                    == Some(libc::NF_DROP),
            })
        },
    )
}

/// Deletes an IPv4 table.
pub fn delete_table(name: &str) -> Result<()> {
    let attributes = vec![TableAttribute::Name(name.into())];
    commit(Family::IPv4, NfTablesMessage::DeleteTable(TableMessage { attributes }))
        .with_context(|| format!("cannot delete the table {name}"))
}

fn list<T>(
    family: Family,
    request: NfTablesMessage,
    read: impl Fn(&[u8], Attributes<'_>) -> Option<T>,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let visit = |message: &[u8]| {
        items.extend(read(
            message,
            Attributes::parse(message.get(ATTRIBUTES_AT..).context("a short message")?),
        ));
        Ok(())
    };
    netfilter::exchange(&netfilter::request(family, 0, request, NLM_F_DUMP), visit)
        .context("cannot read nftables")?;
    Ok(items)
}

fn commit(family: Family, change: NfTablesMessage) -> Result<()> {
    commit_all(&netfilter::request(family, 0, change, NLM_F_ACK))
}

/// The last of the changes must ask for an acknowledgement.
fn commit_all(changes: &[u8]) -> Result<()> {
    let bracket = |end| netfilter::request(Family::Unspec, NFTABLES_SUBSYSTEM, end, 0);
    let batch = [&bracket(ControlMessage::BatchBegin), changes, &bracket(ControlMessage::BatchEnd)]
        .concat();
    netfilter::exchange(&batch, |_| Ok(()))
}
