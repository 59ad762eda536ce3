//! Reads a list of objects as it arrives. The text of ten thousand pods is larger than all else that
//! the agent holds.

use std::{
    fmt,
    io::{self, BufReader, Read},
    pin::Pin,
    time::Duration,
};

use futures::{AsyncRead, AsyncReadExt};
use kube::api::ListMeta;
use serde::{
    Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;
use tokio::{runtime::Handle, task::spawn_blocking, time::timeout};

use super::header::Header;

/// Has `keep` add each object to `kept`. Returns the list's resource version, and `kept`. It gives up
/// if the body stalls for as long as `patience`.
pub async fn read<T: Send + 'static>(
    body: impl AsyncRead + Send + 'static,
    patience: Duration,
    mut kept: T,
    keep: impl Fn(&mut T, Header, &RawValue) + Send + 'static,
) -> serde_json::Result<(u64, T)> {
    let body = Blocking { body: Box::pin(body), runtime: Handle::current(), patience };
    let parse = move || {
        let list = List(|header, object: &RawValue| keep(&mut kept, header, object));
        let mut text = serde_json::Deserializer::from_reader(BufReader::new(body));
        Ok((text.deserialize_map(list)?, kept))
    };
    spawn_blocking(parse).await.map_err(Error::custom)?
}

struct Blocking {
    body: Pin<Box<dyn AsyncRead + Send>>,
    runtime: Handle,
    patience: Duration,
}

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.runtime.block_on(async { timeout(self.patience, self.body.read(buffer)).await? })
    }
}

/// Visits the list, and then its items.
struct List<F>(F);

impl<'de, F: FnMut(Header, &RawValue)> Visitor<'de> for List<F> {
    /// The resource version.
    type Value = u64;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of objects")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut fields: M) -> Result<u64, M::Error> {
        let mut metadata = ListMeta::default();
        while let Some(field) = fields.next_key::<String>()? {
            match field.as_str() {
                "metadata" => metadata = fields.next_value()?,
                "items" => fields.next_value_seed(&mut self)?,
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        let version = metadata.resource_version.and_then(|version| version.parse().ok());
        version.ok_or(Error::missing_field("resourceVersion"))
    }
}

impl<'de, F: FnMut(Header, &RawValue)> DeserializeSeed<'de> for &mut List<F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, items: D) -> Result<(), D::Error> {
        items.deserialize_any(self)
    }
}

impl<'de, F: FnMut(Header, &RawValue)> Visitor<'de> for &mut List<F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("objects, or null")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        while let Some(object) = items.next_element::<Box<RawValue>>()? {
            (self.0)(Header::read(&object).map_err(Error::custom)?, &object);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn versions(text: &'static str) -> serde_json::Result<(u64, Vec<u64>)> {
        let keep = |all: &mut Vec<_>, header: Header, _: &RawValue| all.push(header.version);
        read(text.as_bytes(), Duration::from_mins(1), Vec::new(), keep).await
    }

    #[tokio::test]
    async fn a_list_is_read_in_any_order_and_a_cut_one_is_an_error() {
        let whole = r#"{"items": [{"metadata": {"resourceVersion": "3"}}], "kind": "List", "metadata": {"resourceVersion": "7"}}"#;
        assert_eq!(versions(whole).await.unwrap(), (7, vec![3]));
        let empty = r#"{"metadata": {"resourceVersion": "7"}, "items": null}"#;
        assert_eq!(versions(empty).await.unwrap(), (7, vec![]));
        assert!(versions(&whole[..51]).await.is_err());
        assert!(versions("{}").await.is_err(), "that is no list, so it is not an empty one");
    }
}
