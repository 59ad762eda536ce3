//! Reading and deleting other programs' nftables rules. podlane adds none.
//!
//! Only the outermost attributes are decoded, so a rule may hold any expression.

use std::{collections::BTreeMap, ffi::CStr};

use anyhow::{Context, Result};
use netlink_packet_netfilter::{
    NetfilterProtoFamily as Family,
    nftables::{
        ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute,
        TableMessage,
    },
    none::ControlMessage,
};
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_DUMP, NlasIterator};

use super::netfilter;

const NFTABLES_SUBSYSTEM: u16 = 10;
/// netlink's header and netfilter's, which begins with the family.
const FAMILY_AT: usize = 16;
const ATTRIBUTES_AT: usize = 20;

struct Attributes<'a>(BTreeMap<u16, &'a [u8]>);

impl<'a> Attributes<'a> {
    fn parse(bytes: &'a [u8]) -> Self {
        let each = NlasIterator::new(bytes).map_while(Result::ok);
        Self(each.map(|nla| (nla.kind(), &nla.into_inner()[4..nla.length().into()])).collect())
    }

    fn text(&self, kind: u16) -> String {
        let text = self.0.get(&kind).and_then(|bytes| CStr::from_bytes_until_nul(bytes).ok());
        text.unwrap_or_default().to_string_lossy().into_owned()
    }

    fn bytes<const N: usize>(&self, kind: u16) -> Option<[u8; N]> {
        self.0.get(&kind)?.first_chunk().copied()
    }
}

pub struct Rule {
    table: String,
    pub chain: String,
    handle: u64,
    /// Its bytes, in which comments and the names of chains stand as text.
    content: String,
}

impl Rule {
    pub fn mentions(&self, text: &str) -> bool {
        self.content.contains(text)
    }

    pub fn delete(&self) -> Result<()> {
        let attributes = vec![
            RuleAttribute::Table(self.table.clone()),
            RuleAttribute::Chain(self.chain.clone()),
            RuleAttribute::Handle(self.handle),
        ];
        commit(NfTablesMessage::DeleteRule(RuleMessage { attributes }))
            .with_context(|| format!("cannot delete a rule of {}", self.chain))
    }
}

/// The rules of an IPv4 table.
pub fn rules(table: &str) -> Result<Vec<Rule>> {
    const CHAIN: u16 = 2;
    const HANDLE: u16 = 3;
    let request = RuleMessage { attributes: vec![RuleAttribute::Table(table.into())] };
    list(Family::IPv4, NfTablesMessage::GetRule(request), |message, attributes| {
        Some(Rule {
            table: table.into(),
            chain: attributes.text(CHAIN),
            handle: u64::from_be_bytes(attributes.bytes(HANDLE)?),
            content: String::from_utf8_lossy(message).into_owned(),
        })
    })
}

pub struct Chain {
    pub table: String,
    pub name: String,
    /// It sees forwarded packets, and drops those that no rule accepts.
    pub drops_forwarded: bool,
}

impl Chain {
    pub fn delete(&self) -> Result<()> {
        let attributes = vec![
            ChainAttribute::Table(self.table.clone()),
            ChainAttribute::Name(self.name.clone()),
        ];
        commit(NfTablesMessage::DeleteChain(ChainMessage { attributes }))
            .with_context(|| format!("cannot delete the chain {}", self.name))
    }
}

/// The chains that may see IPv4 packets.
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
            let hook =
                attributes.0.get(&HOOK).and_then(|hook| Attributes::parse(hook).bytes(HOOK_NUMBER));
            let number = |bytes: Option<[u8; 4]>| bytes.map(i32::from_be_bytes);
            [Family::IPv4, Family::Inet].contains(&message[FAMILY_AT].into()).then(|| Chain {
                table: attributes.text(TABLE),
                name: attributes.text(NAME),
                drops_forwarded: number(hook) == Some(libc::NF_INET_FORWARD)
                    && number(attributes.bytes(POLICY)) == Some(libc::NF_DROP),
            })
        },
    )
}

pub fn delete_table(name: &str) -> Result<()> {
    let attributes = vec![TableAttribute::Name(name.into())];
    commit(NfTablesMessage::DeleteTable(TableMessage { attributes }))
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

fn commit(change: NfTablesMessage) -> Result<()> {
    let bracket = |end| netfilter::request(Family::Unspec, NFTABLES_SUBSYSTEM, end, 0);
    let change = netfilter::request(Family::IPv4, 0, change, NLM_F_ACK);
    netfilter::exchange(
        &[bracket(ControlMessage::BatchBegin), change, bracket(ControlMessage::BatchEnd)].concat(),
        |_| Ok(()),
    )
}
