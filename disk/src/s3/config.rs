//! Checks a URL and the `AWS_*` variables, and makes a client from them.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, io};

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path as Key;
use object_store::{BackoffConfig, Certificate, ClientOptions, RetryConfig};
use url::Url;

use super::error::invalid;

/// How long one request may take, with its body.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The variables that name the store's address. The first that is set counts.
const ENDPOINT_VARIABLES: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];

/// The parts of `s3://BUCKET/PREFIX`.
pub struct Location {
    pub bucket: String,
    pub prefix: Key,
}

/// The `AWS_*` variables that are set and not empty.
pub struct Variables(BTreeMap<String, String>);

impl Location {
    /// An error does not repeat the URL, which may hold a key by mistake.
    pub fn parse(url: &str) -> io::Result<Self> {
        let Some(rest) = url.strip_prefix("s3://") else {
            return Err(invalid("the URL does not start with s3://; write s3://BUCKET/PREFIX"));
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if !bucket.starts_with(char::is_alphanumeric) || !bucket.bytes().all(is_allowed) {
            return Err(invalid(
                "the URL names no valid bucket; write s3://BUCKET/PREFIX, with the store's address \
                 in AWS_ENDPOINT_URL and the keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            ));
        }
        let prefix = Key::parse(prefix).map_err(|_| {
            invalid("the URL's prefix has an empty part, `.`, `..` or a control character")
        })?;
        Ok(Self { bucket: bucket.to_owned(), prefix })
    }
}

impl Variables {
    pub fn new(all: impl IntoIterator<Item = (String, String)>) -> Self {
        let is_set =
            |(name, value): &(String, String)| name.starts_with("AWS_") && !value.is_empty();
        Self(all.into_iter().filter(is_set).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Whether the variables hold the keys themselves. If not, the client asks the cloud for some.
    pub fn has_keys(&self) -> bool {
        self.get("AWS_ACCESS_KEY_ID").is_some()
    }

    /// The store's address. `None` stands for Amazon S3.
    pub fn endpoint(&self) -> io::Result<Option<Url>> {
        let found = ENDPOINT_VARIABLES.iter().find_map(|name| Some((name, self.get(name)?)));
        let Some((name, value)) = found else { return Ok(None) };
        let is_plain_address = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url.password().is_none()
        };
        let Some(url) = Url::parse(value).ok().filter(is_plain_address) else {
            return Err(invalid(format!("{name} is no address; write it as https://HOST:PORT")));
        };
        let allows_http = self.get("AWS_ALLOW_HTTP").is_some_and(|value| {
            ["1", "true", "on", "yes", "y"].contains(&value.to_ascii_lowercase().as_str())
        });
        if url.scheme() == "http" && !allows_http {
            return Err(invalid(format!(
                "{name} asks for unencrypted HTTP; use https://, or set AWS_ALLOW_HTTP=true"
            )));
        }
        Ok(Some(url))
    }

    pub fn client(&self, bucket: &str) -> io::Result<AmazonS3> {
        self.check_keys()?;
        let endpoint = self.endpoint()?;
        let mut builder = AmazonS3Builder::new().with_client_options(self.http_options(&endpoint)?);
        for (name, value) in &self.0 {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        if let Some(endpoint) = endpoint {
            let address = endpoint.as_str().trim_end_matches('/');
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, address);
        }
        // These retries only get past a connection that the store has closed, or a single failure.
        let retry = RetryConfig {
            backoff: BackoffConfig::default(),
            max_retries: 2,
            retry_timeout: Duration::from_secs(5),
        };
        // Not every store can delete in bulk, and files are removed one at a time anyway.
        let builder = builder.with_retry(retry).with_disable_bulk_delete(true);
        builder.with_bucket_name(bucket).build().map_err(|error| {
            invalid(format!("cannot set up the store's client: {error}; check the AWS_* variables"))
        })
    }

    fn check_keys(&self) -> io::Result<()> {
        if self.has_keys() != self.get("AWS_SECRET_ACCESS_KEY").is_some() {
            return Err(invalid(
                "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set; set both",
            ));
        }
        // These go into a request's headers. A key that was read from a file often ends in a newline.
        for name in ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"] {
            if self.get(name).is_some_and(|value| !value.bytes().all(|b| b.is_ascii_graphic())) {
                return Err(invalid(format!(
                    "{name} holds a space, a line break or a character that is not ASCII; remove it"
                )));
            }
        }
        Ok(())
    }

    fn http_options(&self, endpoint: &Option<Url>) -> io::Result<ClientOptions> {
        let mut options = ClientOptions::new().with_timeout(REQUEST_TIMEOUT);
        if self.has_keys() && endpoint.as_ref().is_some_and(|url| url.scheme() == "http") {
            // No request uses TLS, so a host without any certificates will do.
            return Ok(options.with_no_system_certificates(true));
        }
        if let Some(path) = self.get("AWS_CA_BUNDLE") {
            let unreadable = |cause: &dyn std::error::Error| {
                invalid(format!("cannot read the certificates in AWS_CA_BUNDLE, {path:?}: {cause}"))
            };
            let bundle = fs::read(path).map_err(|cause| unreadable(&cause))?;
            let bundle =
                Certificate::from_pem_bundle(&bundle).map_err(|cause| unreadable(&cause))?;
            options = bundle.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        Ok(options)
    }
}
