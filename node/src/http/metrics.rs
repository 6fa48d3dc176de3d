//! `GET /metrics`, for the shards in this process. It asks no peer, so it works while they are down.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use embank_api::checkpoint::{self, Checkpoint, CheckpointState};
use embank_api::stats::{CacheStats, Latency, ShardStatus};
use embank_api::{Code, Context};
use jiff::Timestamp;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::{App, Reply};
use crate::Table;
use crate::follow::Activity;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Every value is a table's name, a number or a word of ours, so none needs escaping.
type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Debug)]
pub struct Requests {
    counts: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram, fn() -> Histogram>,
    since: Timestamp,
}

impl Default for Requests {
    fn default() -> Self {
        let seconds = Family::new_with_constructor((|| Histogram::new(Latency::BOUNDS)) as fn() -> Histogram);
        Self { counts: Family::default(), seconds, since: Timestamp::now() }
    }
}

/// Times a request until its reply begins, under the last fixed word of its route.
pub(super) async fn observe(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let path = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    let route =
        path.and_then(|path| path.rsplit('/').find(|word| !word.starts_with('{'))).unwrap_or("unknown");
    let (mut labels, start) = (vec![("route", route.to_owned())], Instant::now());
    let response = next.run(request).await;
    app.requests.seconds.get_or_create(&labels).observe(start.elapsed().as_secs_f64());
    labels.push(("status", response.status().as_str().into()));
    app.requests.counts.get_or_create(&labels).inc();
    response
}

pub(super) async fn serve(State(app): State<Arc<App>>) -> Reply {
    let mut scrape = Scrape {
        requests: app.requests.clone(),
        shards: Vec::new(),
        uploads: Vec::new(),
        catalogs: Vec::new(),
        followers: Vec::new(),
    };
    for (name, table) in app.members.iter().filter_map(|(name, member)| Some((name, member.get()?))) {
        let labels = vec![("table", name.clone())];
        scrape.add_shards(&labels, table.local_statuses());
        scrape.uploads.push((labels.clone(), table.uploaded_bytes()));
        if table.takes_checkpoints() {
            scrape
                .catalogs
                .push((labels, Catalog::of(&table, table.checkpoints().await?, app.requests.since)));
        }
    }
    for follower in app.followers.iter() {
        let labels = vec![("table", follower.name().to_owned())];
        scrape.add_shards(&labels, follower.report().served);
        scrape.followers.push((labels, follower.activity()));
    }
    let (mut registry, mut body) = (Registry::with_prefix("embank"), String::new());
    registry.register_collector(Box::new(scrape));
    text::encode(&mut body, &registry).or_code(Code::Internal, "writing the metrics")?;
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], body).into_response())
}

#[derive(Debug)]
struct Catalog {
    all: Vec<Checkpoint>,
    last: Option<Checkpoint>,
    due: Option<Timestamp>,
    has_bucket: bool,
}

impl Catalog {
    fn of(table: &Table, all: Vec<Checkpoint>, started: Timestamp) -> Self {
        let (spec, last) =
            (&table.spec().checkpoints, checkpoint::select(&all, checkpoint::LATEST).ok().cloned());
        let schedule = spec.parse_schedule().ok().flatten();
        let due = schedule
            .and_then(|schedule| schedule.next_after(last.as_ref().map_or(started, |last| last.created_at)));
        Self { all, last, due, has_bucket: spec.object_store.is_some() }
    }
}

#[derive(Debug)]
struct Scrape {
    requests: Requests,
    shards: Vec<(Labels, ShardStatus)>,
    uploads: Vec<(Labels, u64)>,
    catalogs: Vec<(Labels, Catalog)>,
    followers: Vec<(Labels, Activity)>,
}

impl Scrape {
    fn add_shards(&mut self, table: &Labels, statuses: Vec<ShardStatus>) {
        for status in statuses {
            self.shards.push(([&table[..], &[("shard", status.index.to_string())]].concat(), status));
        }
    }
}

enum Value {
    Counter(f64),
    Gauge(f64),
    Histogram(Latency),
    Absent,
}

fn count(number: u64) -> Value {
    Value::Counter(number as f64)
}

fn level(number: u64) -> Value {
    Value::Gauge(number as f64)
}

fn time(time: Option<Timestamp>) -> Value {
    time.map_or(Value::Absent, |time| Value::Gauge(time.as_second() as f64))
}

/// A name, its help, and how to read it.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Value);

#[rustfmt::skip]
const OF_CACHES: &[Metric<CacheStats>] = &[
    ("cache_hits", "Ids found in the tier", |cache| count(cache.hits)),
    ("cache_misses", "Ids that the tier was asked for and lacked", |cache| count(cache.misses)),
    ("cache_evictions", "Rows dropped for room", |cache| count(cache.evictions)),
    ("cache_errors", "Failed reads, writes and checksums", |cache| count(cache.errors)),
    ("cache_rows", "Rows in the tier", |cache| level(cache.rows)),
    ("cache_capacity_rows", "Rows that the tier can hold", |cache| level(cache.capacity_rows)),
    ("cache_dirty_rows", "Rows that are newer than in the tiers below", |cache| level(cache.dirty_rows)),
    ("cache_bytes", "Space that the tier takes", |cache| level(cache.bytes)),
    ("cache_latency_seconds", "Time that a batch spent in the tier", |cache| Value::Histogram(cache.latency)),
];

#[rustfmt::skip]
const OF_SHARDS: &[Metric<ShardStatus>] = &[
    ("rows", "Rows in the shard", |shard| level(shard.rows)),
    ("store_reads", "Ids looked for in RocksDB", |shard| count(shard.store.reads)),
    ("store_latency_seconds", "Time that a batch spent in RocksDB", |shard| Value::Histogram(shard.store.latency)),
    ("write_back_queued_rows", "Rows on their way to RocksDB", |shard| level(shard.store.queued_rows)),
    ("write_back_stalls", "Times that a write waited for the queue", |shard| count(shard.store.stalls)),
    ("write_back_stall_seconds", "Time that writes waited for it", |shard| Value::Counter(shard.store.stall_seconds)),
    ("expired_rows", "Rows dropped by expireAfter", |shard| count(shard.store.expired_rows)),
    ("unadmitted_ids", "Times that admission left an id without a row", |shard| count(shard.store.unadmitted_ids)),
    ("journal_bytes", "Size of the journal since its last trim", |shard| level(shard.store.journal_bytes)),
    ("volume_bytes", "Size of the data volume", |shard| level(shard.store.volume_bytes)),
    ("volume_free_bytes", "Free space of the data volume", |shard| level(shard.store.volume_free_bytes)),
];

#[rustfmt::skip]
const OF_CATALOGS: &[Metric<Catalog>] = &[
    ("last_checkpoint_timestamp_seconds", "When the newest complete checkpoint was cut",
        |catalog| time(catalog.last.as_ref().map(|last| last.created_at))),
    ("last_checkpoint_bytes", "Its size",
        |catalog| catalog.last.as_ref().and_then(|last| last.bytes).map_or(Value::Absent, level)),
    ("checkpoint_due_timestamp_seconds", "The first scheduled time after it", |catalog| time(catalog.due)),
    ("checkpoint_failing", "Whether checkpoints or their uploads fail",
        |catalog| level(checkpoint::trouble(&catalog.all).is_some().into())),
    ("checkpoint_has_bucket", "Whether checkpoints are uploaded", |catalog| level(catalog.has_bucket.into())),
];

#[rustfmt::skip]
const OF_FOLLOWERS: &[Metric<Activity>] = &[
    ("follow_version_timestamp_seconds", "When the checkpoint being served was cut",
        |it| time(it.status.serving.as_ref().map(|version| version.created_at))),
    ("follow_version_step", "Its step",
        |it| it.status.serving.as_ref().and_then(|version| version.step).map_or(Value::Absent, level)),
    ("follow_loading", "Whether another is on its way", |it| level(it.status.loading().is_some().into())),
    ("follow_failing", "Whether following the source fails", |it| level(it.status.error.is_some().into())),
    ("follow_switches", "Changes of the version being served", |it| count(it.switches)),
    ("follow_downloaded_bytes", "Bytes fetched from the bucket", |it| count(it.downloaded_bytes)),
];

fn encode_each<T>(
    encoder: &mut DescriptorEncoder,
    metrics: &[Metric<T>],
    sources: &[(Labels, T)],
) -> fmt::Result {
    for (name, help, read) in metrics {
        let values = Vec::from_iter(sources.iter().map(|(labels, source)| (labels, read(source))));
        let kind = values.iter().find_map(|(_, value)| match value {
            Value::Counter(_) => Some(MetricType::Counter),
            Value::Gauge(_) => Some(MetricType::Gauge),
            Value::Histogram(_) => Some(MetricType::Histogram),
            Value::Absent => None,
        });
        let Some(kind) = kind else { continue };
        let mut family = encoder.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in values {
            let mut metric = family.encode_family(labels)?;
            match value {
                Value::Counter(number) => metric.encode_counter::<NoLabelSet, _, f64>(&number, None)?,
                Value::Gauge(number) => metric.encode_gauge(&number)?,
                Value::Histogram(Latency { counts, nanoseconds }) => {
                    let buckets =
                        Vec::from_iter(Latency::BOUNDS.into_iter().chain([f64::INFINITY]).zip(counts));
                    metric.encode_histogram::<NoLabelSet>(
                        nanoseconds as f64 / 1e9,
                        counts.iter().sum(),
                        &buckets,
                        None,
                    )?;
                }
                Value::Absent => {}
            }
        }
    }
    Ok(())
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let with = |labels: &Labels, name, value: String| [&labels[..], &[(name, value)]].concat();
        let caches = self.shards.iter().flat_map(|(labels, shard)| {
            shard.caches.iter().map(move |(tier, cache)| (with(labels, "tier", tier.clone()), *cache))
        });
        let states = self.catalogs.iter().flat_map(|(labels, catalog)| {
            use CheckpointState::{Complete, Failed, Local, Pending};
            [Pending, Local, Complete, Failed].map(|state| {
                let count = catalog.all.iter().filter(|checkpoint| checkpoint.state == state).count();
                (with(labels, "state", state.to_string()), count as u64)
            })
        });
        encode_each(&mut encoder, OF_CACHES, &Vec::from_iter(caches))?;
        encode_each(&mut encoder, OF_SHARDS, &self.shards)?;
        encode_each(&mut encoder, OF_CATALOGS, &self.catalogs)?;
        encode_each(&mut encoder, OF_FOLLOWERS, &self.followers)?;
        encode_each(
            &mut encoder,
            &[("checkpoints", "Checkpoints in the list", |&number| level(number))],
            &Vec::from_iter(states),
        )?;
        encode_each(
            &mut encoder,
            &[("uploaded_bytes", "Bytes sent to the bucket", |&bytes| count(bytes))],
            &self.uploads,
        )?;
        let Requests { counts, seconds, .. } = &self.requests;
        counts.encode(encoder.encode_descriptor(
            "requests",
            "Requests answered",
            None,
            MetricType::Counter,
        )?)?;
        seconds.encode(encoder.encode_descriptor(
            "request_seconds",
            "Time until a reply began",
            None,
            MetricType::Histogram,
        )?)
    }
}
