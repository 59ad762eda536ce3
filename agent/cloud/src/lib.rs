//! EC2 and IMDS. No type of the AWS SDK leaves this crate.
//!
//! The SDK's retries are off. Whether a call may be repeated, and when, is the planner's decision.

mod calls;
mod convert;
mod failure;
mod groups;
mod http;
mod instance;
mod metadata;
mod prefix;
mod probe;
mod topology;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use aws_config::{
    BehaviorVersion, Region, environment::EnvironmentVariableRegionProvider, imds,
    meta::region::RegionProviderChain, profile::ProfileFileRegionProvider,
    provider_config::ProviderConfig, retry::RetryConfig, timeout::TimeoutConfig,
};
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use ipnet::Ipv4Net;
use podlane_ipam::{Api, Cause, Failure, SubnetId};
pub use podlane_messages::report::Counts;
use podlane_settings::Environment;
pub use probe::{Permission, PermissionVerdict};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Short enough for an ADD to outlast one call that hangs.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The SDK's own limit of one second is too short for a busy node, and it does not retry after it.
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the instance could not be learnt.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no AWS region: set AWS_REGION, or run this on an EC2 instance that serves IMDSv2")]
    NoRegion,
    #[error("cannot read {path} from the instance metadata service: {detail}")]
    Metadata { path: String, detail: String },
    #[error("cannot use AWS_CA_BUNDLE, {}: {detail}", path.display())]
    CaBundle { path: PathBuf, detail: String },
    #[error(transparent)]
    Ec2(#[from] Cause),
}

/// A handle on EC2 and IMDS. Clones are cheap and share their counts.
#[derive(Debug, Clone)]
pub struct Cloud {
    ec2: aws_sdk_ec2::Client,
    imds: imds::Client,
    region: String,
    /// EC2 is never called.
    pub is_imds_only: bool,
    shared: Arc<Mutex<Shared>>,
}

#[derive(Debug, Default)]
struct Shared {
    counts: BTreeMap<Api, Counts>,
    /// A subnet's range never changes, and an ENI's description lacks it.
    ranges: BTreeMap<SubnetId, Ipv4Net>,
}

impl Cloud {
    /// Sets the clients up from the SDK's usual chain. With the region
    /// of an earlier run in `known_region`, this needs neither IMDS nor EC2 to be up.
    pub async fn connect(
        environment: &Environment,
        known_region: Option<&str>,
    ) -> Result<Self, Error> {
        let http = http::client()?;
        let providers = ProviderConfig::without_region()
            .with_behavior_version(Some(BehaviorVersion::latest()))
            .with_http_client(http.clone());
        let imds = imds::Client::builder().configure(&providers).connect_timeout(CONNECT_TIMEOUT);
        let imds = imds.read_timeout(METADATA_TIMEOUT).build();
        let region_in_imds = imds::region::ImdsRegionProvider::builder().configure(&providers);
        let region = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
            .or_else(ProfileFileRegionProvider::builder().configure(&providers).build())
            .or_else(known_region.map(|name| Region::new(name.to_owned())))
            .or_else(region_in_imds.imds_client(imds.clone()).build())
            .region()
            .await
            .ok_or(Error::NoRegion)?;
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .operation_timeout(CALL_TIMEOUT);
        let shared = aws_config::defaults(BehaviorVersion::latest())
            .http_client(http)
            .region(region.clone())
            .timeout_config(timeouts.build())
            .load()
            .await;
        let mut config =
            aws_sdk_ec2::config::Builder::from(&shared).retry_config(RetryConfig::disabled());
        if let Some(endpoint) = &environment.ec2_endpoint {
            let scheme = if endpoint.contains("://") { "" } else { "https://" };
            config = config.endpoint_url(format!("{scheme}{endpoint}"));
        }
        Ok(Self {
            ec2: aws_sdk_ec2::Client::from_conf(config.build()),
            imds,
            region: region.to_string(),
            is_imds_only: environment.is_imds_only,
            shared: Arc::default(),
        })
    }

    pub fn counts(&self) -> BTreeMap<Api, Counts> {
        self.shared().counts.clone()
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes one request, and counts it.
    async fn call<T, E>(
        &self,
        api: Api,
        request: impl Future<Output = Result<T, SdkError<E>>>,
    ) -> Result<T, Failure>
    where
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        // The SDK's futures are tens of kilobytes each.
        let result = Box::pin(request).await.map_err(|error| failure::classify(&error));
        let mut shared = self.shared();
        let counts = shared.counts.entry(api).or_default();
        counts.calls += 1;
        counts.errors += u64::from(result.is_err());
        counts.throttled += u64::from(matches!(result, Err(Failure::Throttled)));
        result
    }
}
