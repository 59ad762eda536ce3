//! The SDK's HTTP client, with the proxy and the certificates that the environment names.

use std::{env, fs, net::IpAddr, path::Path};

use aws_smithy_http_client::{
    Builder, Connector,
    proxy::ProxyConfig,
    tls::{Provider, TlsContext, TrustStore, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::client::{
    http::{
        HttpClient, HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector,
        http_client_fn,
    },
    orchestrator::HttpRequest,
    runtime_components::RuntimeComponents,
};
use hyper::Uri;
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use super::Error;

/// These name a service on the instance itself, whatever its address.
const LOCAL_ENDPOINTS: [&str; 2] =
    ["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];

pub(super) fn client() -> Result<SharedHttpClient, Error> {
    let mut trusted = TrustStore::default();
    if let Some(path) = env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()) {
        let unusable =
            |error| Error::CaBundle { path: path.clone().into(), detail: format!("{error:#}") };
        trusted.add_pem_certificate(read_bundle(path.as_ref()).map_err(unusable)?);
    }
    let tls = TlsContext::builder()
        .with_trust_store(trusted)
        .build()
        .expect("a trust store makes a context");
    let [direct, proxied] = [ProxyConfig::disabled(), ProxyConfig::from_env()].map(|proxy| {
        let tls = tls.clone();
        Builder::new().build_with_connector_fn(move |settings, components| {
            let mut connector = Connector::builder().proxy_config(proxy.clone());
            connector.set_connector_settings(settings.cloned());
            connector.set_sleep_impl(components.and_then(RuntimeComponents::sleep_impl));
            connector
                .tls_provider(Provider::Rustls(CryptoMode::Ring))
                .tls_context(tls.clone())
                .build()
        })
    });
    Ok(http_client_fn(move |settings, components| {
        let [direct, proxied] =
            [&direct, &proxied].map(|client| client.http_connector(settings, components));
        SharedHttpConnector::new(ByDestination { direct, proxied })
    }))
}

/// The SDK would panic at a certificate that it cannot use.
fn read_bundle(path: &Path) -> anyhow::Result<Vec<u8>> {
    let (pem, mut roots) = (fs::read(path)?, RootCertStore::empty());
    for certificate in CertificateDer::pem_slice_iter(&pem) {
        roots.add(certificate?)?;
    }
    anyhow::ensure!(
        !roots.is_empty(),
        "it has no line that starts with -----BEGIN CERTIFICATE-----"
    );
    Ok(pem)
}

/// Keeps IMDS and Pod Identity away from the proxy, whatever `NO_PROXY` says. A proxy would answer
/// for its own instance, and would see the tokens.
#[derive(Debug)]
struct ByDestination {
    direct: SharedHttpConnector,
    proxied: SharedHttpConnector,
}

impl HttpConnector for ByDestination {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let connector = if host(request.uri()).is_some_and(|host| is_local(&host)) {
            &self.direct
        } else {
            &self.proxied
        };
        connector.call(request)
    }
}

fn host(url: &str) -> Option<String> {
    Some(url.parse::<Uri>().ok()?.host()?.trim_matches(['[', ']']).to_owned())
}

fn is_local(name: &str) -> bool {
    let by_address = match name.parse() {
        Ok(IpAddr::V4(address)) => address.is_link_local() || address.is_loopback(),
        Ok(IpAddr::V6(address)) => {
            address.segments()[..2] == [0xfd00, 0xec2] || address.is_loopback()
        }
        Err(_) => name == "localhost",
    };
    let mut configured =
        LOCAL_ENDPOINTS.iter().filter_map(|variable| host(&env::var(variable).ok()?));
    by_address || configured.any(|configured| configured == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_instances_own_services_are_known_by_their_addresses() {
        let is_direct = |url| is_local(&host(url).unwrap());
        assert!(
            [
                "http://169.254.170.23/v1/credentials",
                "http://[fd00:ec2::23]/v1",
                "http://localhost:1338"
            ]
            .map(is_direct)
                == [true; 3]
        );
        assert!(["https://ec2.example/", "https://10.0.0.9"].map(is_direct) == [false; 2]);
    }

    #[test]
    fn a_bundle_that_the_sdk_would_panic_at_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for content in
            ["", "text", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"]
        {
            fs::write(&file, content).unwrap();
            assert!(read_bundle(file.path()).is_err(), "{content}");
        }
    }
}
