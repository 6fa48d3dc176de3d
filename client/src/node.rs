//! HTTP calls to one node, with retries.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use embank_api::reshard::{ShardCount, ShardsRequest};
use embank_api::status::{TableList, TableStatus};
use embank_api::wire::{EPOCH_HEADER, JSON, RETRY_KEY_HEADER, SHARD_HEADER, SHARDS_HEADER};
use embank_api::{Code, Context, Error, Result, ensure};
use futures::SinkExt;
use futures::channel::mpsc;
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Body, Certificate, Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(120);
/// With the first attempt and the last, this ends within the ten minutes that a node keeps an
/// idempotency key.
const MAX_PATIENCE: Duration = Duration::from_secs(5 * 60);
/// Small enough to reach the socket from the CPU's cache.
const SLICE_BYTES: usize = 256 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Options {
    /// A bearer token.
    pub token: Option<String>,
    /// The certificates to trust, in PEM. Without them, those of the system.
    pub ca: Option<Vec<u8>>,
    /// How long to keep retrying a call that may yet succeed. Five minutes at most.
    pub patience: Duration,
    /// Send each id straight to its shard. Otherwise the node first connected to forwards it, which
    /// is slower but needs only that one address. Through a port-forward it does so anyway.
    pub direct: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { token: None, ca: None, patience: MAX_PATIENCE, direct: true }
    }
}

/// Makes `ring` the provider of every TLS connection in this process, unless one is already chosen.
#[allow(deprecated, reason = "kube brings `ring`, and rustls can't choose between two providers")]
pub fn install_tls_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

#[derive(Clone)]
pub struct Node {
    http: reqwest::Client,
    url: Url,
    patience: Duration,
}

fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| {
        Code::InvalidConfig.error(format!("{text:?} is not a URL such as http://127.0.0.1:7400"))
    })
}

impl Node {
    pub fn new(url: &str, options: &Options) -> Result<Self> {
        ensure!(options.patience <= MAX_PATIENCE, InvalidConfig, "patience may be {MAX_PATIENCE:?} at most");
        install_tls_provider();
        let url = parse_url(url)?;
        let mut headers = HeaderMap::new();
        if let Some(token) = &options.token {
            let value = HeaderValue::try_from(format!("Bearer {}", token.trim()));
            let mut value = value.or_code(Code::InvalidConfig, "the token can't be sent")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut builder = reqwest::Client::builder()
            .default_headers(headers)
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT);
        if let Some(pem) = &options.ca {
            let roots = Certificate::from_pem_bundle(pem).or_code(Code::InvalidConfig, "reading the CA")?;
            ensure!(!roots.is_empty(), InvalidConfig, "the CA holds no certificate in PEM");
            builder = builder.tls_certs_only(roots);
        } else if url.scheme() == "http" {
            // Loading the system's roots is slow, and fails where there are none.
            builder = builder.tls_certs_only([]);
        }
        let http = builder.build().or_code(Code::InvalidConfig, "setting up HTTP")?;
        Ok(Self { http, url, patience: options.patience })
    }

    /// Another node, with the same credentials.
    pub fn at(&self, url: &str) -> Result<Self> {
        let url = parse_url(url)?;
        let downgrade = self.url.scheme() == "https" && url.scheme() == "http";
        ensure!(!downgrade, InvalidConfig, "{url} has no TLS, but {} has", self.url);
        Ok(Self { url, ..self.clone() })
    }

    /// The same node, for calls that aren't retried.
    pub(crate) fn impatient(&self) -> Self {
        Self { patience: Duration::ZERO, ..self.clone() }
    }

    pub(crate) fn patience(&self) -> Duration {
        self.patience
    }

    pub fn url(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }

    pub(crate) fn is_loopback(&self) -> bool {
        let host = self.url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }

    /// Each part of `path` is escaped, so a name can't reach another route.
    pub(crate) fn url_of(&self, path: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        url
    }

    pub fn call(&self, method: Method, path: &[&str]) -> Call<'_> {
        self.call_url(method, self.url_of(path))
    }

    pub(crate) fn call_url(&self, method: Method, url: Url) -> Call<'_> {
        let request = self.http.request(method, url).timeout(ATTEMPT_TIMEOUT);
        Call { node: self, request, patience: self.patience }
    }

    pub async fn tables(&self) -> Result<Vec<TableStatus>> {
        Ok(self.call(Method::GET, &["v1", "tables"]).receive::<TableList>().await?.tables)
    }

    pub async fn status(&self, table: &str) -> Result<TableStatus> {
        self.call(Method::GET, &["v1", "tables", table]).receive().await
    }

    pub async fn shard_count(&self, table: &str) -> Result<ShardCount> {
        self.call(Method::GET, &["v1", "tables", table, "shards"]).receive().await
    }

    /// Starts the move to that many shards, without waiting for it.
    pub async fn set_shard_count(&self, table: &str, shards: u32) -> Result<ShardCount> {
        self.call(Method::PUT, &["v1", "tables", table, "shards"])
            .json(&ShardsRequest { shards })
            .receive()
            .await
    }
}

/// One request, which may be sent several times.
pub struct Call<'a> {
    node: &'a Node,
    request: RequestBuilder,
    patience: Duration,
}

impl Call<'_> {
    pub(crate) fn with(self, change: impl FnOnce(RequestBuilder) -> RequestBuilder) -> Self {
        Self { request: change(self.request), ..self }
    }

    pub fn body(self, content_type: &'static str, body: Vec<u8>) -> Self {
        self.with(|request| request.header(CONTENT_TYPE, content_type).body(body))
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        self.body(JSON, serde_json::json!(body).to_string().into())
    }

    /// Refused by a node that has moved to another number of shards.
    pub(crate) fn of_shard(self, shard: u32, shards: u32) -> Self {
        self.with(|it| it.header(SHARD_HEADER, shard).header(SHARDS_HEADER, shards))
    }

    pub fn epoch(self, epoch: Option<u64>) -> Self {
        epoch.into_iter().fold(self, |call, epoch| call.with(|request| request.header(EPOCH_HEADER, epoch)))
    }

    pub fn retry_key(self, key: Option<&str>) -> Self {
        key.into_iter().fold(self, |call, key| call.with(|request| request.header(RETRY_KEY_HEADER, key)))
    }

    /// For a call that takes as long as its work does. TCP keep-alives still notice a lost node.
    pub fn unhurried(self) -> Self {
        self.with(|request| request.timeout(Duration::from_secs(24 * 60 * 60)))
    }

    pub(crate) fn patience_at_most(self, patience: Duration) -> Self {
        Self { patience: self.patience.min(patience), ..self }
    }

    /// Gives the reply's body.
    pub async fn send(&self) -> Result<impl AsRef<[u8]> + use<>> {
        let mut retries = self.retries();
        loop {
            match self.fetch(self.request()?).await {
                Ok(body) => return Ok(body),
                Err(error) => retries.pause_or_fail(error).await?,
            }
        }
    }

    /// Sends a large body from where its pieces lie, a slice at a time, instead of from a whole copy.
    pub(crate) async fn send_pieces(&self, content_type: &'static str, pieces: &[&[u8]]) -> Result<()> {
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut retries = self.retries();
        loop {
            let (mut sender, slices) = mpsc::channel::<Result<Vec<u8>>>(1);
            let request = self.request()?.header(CONTENT_TYPE, content_type).header(CONTENT_LENGTH, length);
            let feed = async move {
                for piece in pieces {
                    for slice in piece.chunks(SLICE_BYTES) {
                        // It fails only when the connection has, and the reply says why.
                        let _ = sender.feed(Ok(slice.to_vec())).await;
                    }
                }
                drop(sender);
                std::future::pending().await
            };
            let outcome = tokio::select! {
                outcome = self.fetch(request.body(Body::wrap_stream(slices))) => outcome,
                never = feed => never,
            };
            match outcome {
                Ok(_) => return Ok(()),
                Err(error) => retries.pause_or_fail(error).await?,
            }
        }
    }

    async fn fetch(&self, request: RequestBuilder) -> Result<impl AsRef<[u8]> + use<>> {
        self.answer(request).await?.bytes().await.map_err(|error| self.failure(error))
    }

    pub async fn receive<T: DeserializeOwned>(self) -> Result<T> {
        let body = self.send().await?;
        serde_json::from_slice(body.as_ref())
            .or_code(Code::Internal, format_args!("the reply of {}", self.node.url()))
    }

    pub(crate) fn retries(&self) -> Retries {
        Retries::within(self.patience)
    }

    /// Gives a successful reply whose body is still to be read.
    pub(crate) async fn attempt(&self) -> Result<Response> {
        self.answer(self.request()?).await
    }

    fn request(&self) -> Result<RequestBuilder> {
        self.request.try_clone().ok_or_else(|| Code::InvalidRequest.error("a header isn't plain text"))
    }

    async fn answer(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.failure(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = response.bytes().await.map_err(|error| self.failure(error))?;
        Err(serde_json::from_slice(&body).unwrap_or_else(|_| {
            // Not a node's own answer, but perhaps that of a proxy in front of one.
            let code =
                if matches!(status.as_u16(), 429 | 502..=504) { Code::Unavailable } else { Code::Internal };
            code.error(format!("{} answered {status}", self.node.url()))
        }))
    }

    pub(crate) fn failure(&self, error: reqwest::Error) -> Error {
        let code = if is_tls_refusal(&error) { Code::InvalidConfig } else { Code::Unavailable };
        Err::<(), _>(error.without_url()).or_code(code, self.node.url()).expect_err("built from an error")
    }
}

/// An untrusted certificate, or TLS spoken to a plain port. Waiting mends neither.
fn is_tls_refusal(error: &(dyn std::error::Error + 'static)) -> bool {
    // An `io::Error` leaves the error that it wraps out of its chain of sources.
    let wrapped = error.downcast_ref::<std::io::Error>().and_then(|io| io.get_ref());
    error.is::<rustls::Error>()
        || wrapped.is_some_and(|inner| is_tls_refusal(inner))
        || error.source().is_some_and(is_tls_refusal)
}

pub(crate) struct Retries {
    patience: Duration,
    /// Set by the first failure, since a call that waits for a checkpoint may fail late.
    deadline: Option<Instant>,
    pause: Duration,
}

impl Retries {
    pub fn within(patience: Duration) -> Self {
        Self { patience, deadline: None, pause: FIRST_PAUSE }
    }

    pub fn from_now(patience: Duration) -> Self {
        Self { deadline: Some(Instant::now() + patience), ..Self::within(patience) }
    }

    pub fn has_time(&mut self) -> bool {
        Instant::now() + self.pause <= *self.deadline.get_or_insert_with(|| Instant::now() + self.patience)
    }

    /// Waits before the next attempt, if there is time for one.
    pub async fn pause(&mut self) -> bool {
        if !self.has_time() {
            return false;
        }
        // Jitter keeps the clients of a restarted node from returning all at once.
        tokio::time::sleep(self.pause.mul_f64(rand::random_range(0.5..1.0))).await;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        true
    }

    pub async fn pause_or_fail(&mut self, error: Error) -> Result<()> {
        if error.code.is_retryable() && self.pause().await { Ok(()) } else { Err(error) }
    }
}
