//! nftables' netlink attributes, whose numbers are in network order.

use std::ffi::CStr;

use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NlasIterator};

/// The attributes on one level. One that is missing reads as empty.
#[derive(Default)]
pub struct Attributes<'a>(Vec<(u16, &'a [u8])>);

impl<'a> Attributes<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        let each = NlasIterator::new(bytes).map_while(Result::ok);
        Self(each.map(|nla| (nla.kind(), &nla.into_inner()[4..nla.length().into()])).collect())
    }

    pub fn bytes(&self, kind: u16) -> &'a [u8] {
        self.0.iter().find(|&&(own, _)| own == kind).map_or(&[], |&(_, bytes)| bytes)
    }

    pub fn text(&self, kind: u16) -> String {
        CStr::from_bytes_until_nul(self.bytes(kind))
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    }

    pub fn number(&self, kind: u16) -> Option<u32> {
        self.bytes(kind).first_chunk().copied().map(u32::from_be_bytes)
    }

    #[must_use]
    pub fn nested(&self, kind: u16) -> Self {
        Self::parse(self.bytes(kind))
    }

    /// The bytes of a constant.
    pub fn data(&self, kind: u16) -> &'a [u8] {
        self.nested(kind).bytes(1)
    }

    /// The items of a list.
    pub fn items(&self) -> impl Iterator<Item = Self> {
        self.0.iter().map(|(_, bytes)| Self::parse(bytes))
    }
}

fn bytes(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = [DefaultNla::new(kind, value.to_vec())];
    let mut encoded = vec![0; attribute.as_slice().buffer_len()];
    attribute.as_slice().emit(&mut encoded);
    encoded
}

pub fn text(kind: u16, value: &str) -> Vec<u8> {
    bytes(kind, &[value.as_bytes(), &[0]].concat())
}

pub fn number(kind: u16, value: i32) -> Vec<u8> {
    bytes(kind, &value.to_be_bytes())
}

pub fn nested(kind: u16, inner: &[Vec<u8>]) -> Vec<u8> {
    bytes(kind | NLA_F_NESTED, &inner.concat())
}

/// A constant.
pub fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[bytes(1, value)])
}
