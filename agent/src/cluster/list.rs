//! Reads a list of objects as it arrives. The API server's cache serves no pages, and the text of ten
//! thousand pods is larger than all else that the agent holds.

use std::{
    collections::BTreeMap,
    fmt,
    io::{self, BufReader, Read},
    marker::PhantomData,
    pin::Pin,
    time::Duration,
};

use futures::{AsyncRead, AsyncReadExt};
use kube::{Error, api::ListMeta};
use serde::{
    Deserializer,
    de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use tokio::{runtime::Handle, task::spawn_blocking, time::timeout};

/// Returns the list's resource version, and what `keep` makes of its objects. It gives up if the body
/// stalls for as long as `patience`.
pub async fn read<K: DeserializeOwned, N: Ord + Send + 'static, T: Send + 'static>(
    body: impl AsyncRead + Send + 'static,
    patience: Duration,
    keep: impl Fn(K) -> Option<(N, T)> + Send + 'static,
) -> kube::Result<(String, BTreeMap<N, T>)> {
    let body = Blocking { body: Box::pin(body), runtime: Handle::current(), patience };
    let parse = move || {
        let mut all = BTreeMap::new();
        let list = List { take: |object| all.extend(keep(object)), kind: PhantomData };
        let version =
            serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, body))
                .deserialize_map(list);
        version.map(|version| (version, all)).map_err(Error::SerdeError)
    };
    spawn_blocking(parse).await.map_err(|error| Error::Service(error.into()))?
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
struct List<K, F> {
    take: F,
    kind: PhantomData<K>,
}

impl<'de, K: DeserializeOwned, F: FnMut(K)> Visitor<'de> for List<K, F> {
    /// The resource version.
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of objects")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut fields: M) -> Result<String, M::Error> {
        let mut metadata = ListMeta::default();
        while let Some(field) = fields.next_key::<String>()? {
            match field.as_str() {
                "metadata" => metadata = fields.next_value()?,
                "items" => fields.next_value_seed(&mut self)?,
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        Ok(metadata.resource_version.unwrap_or_default())
    }
}

impl<'de, K: DeserializeOwned, F: FnMut(K)> DeserializeSeed<'de> for &mut List<K, F> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, items: D) -> Result<(), D::Error> {
        items.deserialize_any(self)
    }
}

impl<'de, K: DeserializeOwned, F: FnMut(K)> Visitor<'de> for &mut List<K, F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("objects, or null")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        while let Some(object) = items.next_element()? {
            (self.take)(object);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn odd_numbers(text: &'static str) -> kube::Result<(String, Vec<u8>)> {
        let keep = |number: u8| (number % 2 == 1).then_some((number, ()));
        let (version, all) = read(text.as_bytes(), Duration::from_mins(1), keep).await?;
        Ok((version, all.into_keys().collect()))
    }

    #[tokio::test]
    async fn a_list_is_read_in_any_order_and_a_cut_one_is_an_error() {
        let whole = r#"{"items": [1, 2, 3], "kind": "List", "metadata": {"resourceVersion": "7"}}"#;
        assert_eq!(odd_numbers(whole).await.unwrap(), ("7".into(), vec![1, 3]));
        assert_eq!(odd_numbers(r#"{"metadata": {}, "items": null}"#).await.unwrap().1, [0_u8; 0]);
        assert!(odd_numbers(&whole[..15]).await.is_err());
    }
}
