//! The Services' names, for the operator's commands.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use podlane_messages::report::ServiceName;
use tokio::task::spawn_blocking;

use super::catalog::Catalog;

/// Shares the catalog between the thread that changes it and those who ask for names.
#[derive(Clone, Default)]
pub struct ServiceNames(Arc<Mutex<Catalog>>);

impl ServiceNames {
    pub(super) fn lock(&self) -> MutexGuard<'_, Catalog> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for an update that is under way, without holding up other tasks.
    pub async fn list(&self) -> Vec<ServiceName> {
        let shared = self.clone();
        spawn_blocking(move || shared.names()).await.unwrap_or_default()
    }

    fn names(&self) -> Vec<ServiceName> {
        let catalog = self.lock();
        let frontends = catalog.services.iter().flat_map(|(name, service)| {
            service.frontends().map(move |(key, _, port)| ServiceName {
                address: key.address,
                port: key.port,
                protocol: key.protocol,
                name: if port.name.is_empty() {
                    name.to_string()
                } else {
                    format!("{name}:{}", port.name)
                },
            })
        });
        frontends.collect()
    }
}
