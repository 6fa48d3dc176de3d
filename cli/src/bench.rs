//! `embank bench`.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embank_api::request::{Bags, Lookup, MAX_IDS, Pooling, Update, Write};
use embank_api::status::TableStatus;
use embank_api::wire::MAX_BODY_BYTES;
use embank_api::{Code, Context, Result, ensure};
use embank_client::{Options, Table};
use indicatif::HumanCount;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use serde::Serialize;
use tokio::task::{JoinSet, block_in_place};

use crate::Connection;
use crate::files::{Input, Selection};
use crate::output::{columns, print, print_json, warn};

const PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];
/// 1 GiB of them.
const MOST_IDS_FROM_FILE: usize = 1 << 27;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  embank bench movies --batch 100 --clients 16
  embank bench movies --ids-from movies.parquet --skew 1.05 --bag 32
  embank bench scratch --rows 10000000 --train")]
pub struct Bench {
    table: String,
    /// Ids in a request.
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(1..=MAX_IDS as i64))]
    batch: u32,
    /// Sum the rows of this many ids at a time.
    #[arg(long, value_name = "N")]
    bag: Option<NonZero<usize>>,
    /// The exponent of Zipf's law, by which ids are drawn. 0 is uniform, and clicks are near 1.
    #[arg(long, value_name = "EXPONENT", default_value_t = 0.0)]
    skew: f64,
    /// Requests under way at once. Each client sends its next when it has the reply.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    clients: u16,
    /// How long to measure, after a warm-up of a fifth as long.
    #[arg(long, default_value = "10", value_parser = parse_seconds)]
    seconds: Duration,
    /// Draw ids from 0 up to this, or from this many of --ids-from. Defaults to the table's rows.
    #[arg(long, value_name = "N")]
    rows: Option<NonZero<u64>>,
    /// Draw the ids of a file, such as `embank export` writes. The first 134 million are read.
    #[arg(long, value_name = "FILE")]
    ids_from: Option<PathBuf>,
    /// Follow each lookup with an update. This creates and changes rows, so use a scratch table.
    #[arg(long)]
    train: bool,
    /// Send ids straight to their shards, whose own addresses must be in reach.
    #[arg(long)]
    direct: bool,
    #[command(flatten)]
    connection: Connection,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be from 0.001 to 86400")
}

/// What each client asks for.
struct Load {
    count: u64,
    /// Empty if the ids are the numbers up to `count`.
    listed: Vec<i64>,
    zipf: Option<Zipf<f64>>,
    batch: usize,
    bags: Option<Bags<'static>>,
    gradients: Option<Vec<f32>>,
    dimension: usize,
}

impl Load {
    fn draw(&self, random: &mut SmallRng) -> i64 {
        let rank = match self.zipf {
            Some(zipf) => (random.sample(zipf) as u64 - 1).min(self.count - 1),
            None => random.random_range(0..self.count),
        };
        self.listed.get(rank as usize).copied().unwrap_or(rank as i64)
    }

    /// Gives the time of each step. It takes one at least.
    async fn run(self: Arc<Self>, table: Table, until: Instant) -> Result<Vec<Duration>> {
        let mut random = SmallRng::from_rng(&mut rand::rng());
        let (mut ids, mut values, mut times) = (vec![0; self.batch], Vec::new(), Vec::new());
        while times.is_empty() || Instant::now() < until {
            ids.fill_with(|| self.draw(&mut random));
            let lookup = Lookup { bags: self.bags.clone(), ..Lookup::of(&ids) };
            values.resize(lookup.result_rows() * self.dimension, 0.0);
            let start = Instant::now();
            table.lookup_into(&lookup, &mut values).await?;
            if let Some(gradients) = &self.gradients {
                let Lookup { ids, bags, .. } = lookup;
                let update = Update { ids, bags, gradients: gradients.into(), ..Update::default() };
                table.write(&Write::Update(update)).await?;
            }
            times.push(start.elapsed());
        }
        Ok(times)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures {
    steps: usize,
    steps_per_second: f64,
    ids_per_second: f64,
    milliseconds: BTreeMap<&'static str, f64>,
    /// For each tier that was asked. Other clients of the table count too.
    hit_rates: BTreeMap<String, f64>,
}

impl Figures {
    fn of(
        mut times: Vec<Duration>,
        spent: Duration,
        batch: usize,
        [before, after]: [TableStatus; 2],
    ) -> Self {
        times.sort_unstable();
        let at = |share: f64| times[(share * times.len() as f64).ceil() as usize - 1].as_secs_f64() * 1e3;
        let hit_rates = after.caches.into_iter().filter_map(|(tier, now)| {
            let then = before.caches.get(&tier)?;
            let (hits, misses) = (now.hits.checked_sub(then.hits)?, now.misses.checked_sub(then.misses)?);
            (hits + misses > 0).then(|| (tier, hits as f64 / (hits + misses) as f64))
        });
        let steps_per_second = times.len() as f64 / spent.as_secs_f64();
        Self {
            steps: times.len(),
            steps_per_second,
            ids_per_second: steps_per_second * batch as f64,
            milliseconds: PERCENTILES.map(|(name, share)| (name, at(share))).into(),
            hit_rates: hit_rates.collect(),
        }
    }

    fn describe(&self) -> String {
        let names = PERCENTILES.map(|(name, _)| name);
        let hits =
            self.hit_rates.iter().map(|(tier, rate)| format!("\n{tier} cache: {:.1}% hits", 100.0 * rate));
        format!(
            "{} ids a second, in {:.1} steps a second\n\nMilliseconds for a step:\n{}\n{}",
            HumanCount(self.ids_per_second as u64),
            self.steps_per_second,
            columns(names, [names.map(|name| format!("{:.3}", self.milliseconds[name]))]),
            String::from_iter(hits)
        )
    }
}

impl Bench {
    pub async fn run(self) -> Result<()> {
        let options =
            Options { direct: self.direct, ..self.connection.credentials.options(Connection::PATIENCE)? };
        let table = Table::connect(&self.connection.url, &self.table, &options).await?;
        let load = Arc::new(self.load(&table.status().await?)?);
        let run_for = async |time: Duration| {
            let until = Instant::now() + time;
            let clients =
                JoinSet::from_iter((0..self.clients).map(|_| load.clone().run(table.clone(), until)));
            clients.join_all().await.into_iter().collect::<Result<Vec<_>>>().map(|times| times.concat())
        };
        run_for(self.seconds / 5).await?;
        let (before, start) = (table.status().await?, Instant::now());
        let (times, spent) = (run_for(self.seconds).await?, start.elapsed());
        let figures = Figures::of(times, spent, load.batch, [before, table.status().await?]);
        if !self.train && !figures.hit_rates.values().any(|&rate| rate > 0.0) {
            warn("no id was in a cache; if the table's ids aren't 0, 1, 2 and so on, give --ids-from");
        }
        if self.connection.json { print_json(&figures) } else { print(figures.describe()) }
    }

    fn load(&self, table: &TableStatus) -> Result<Load> {
        let (mut count, mut listed) = (self.rows.map_or(table.rows, NonZero::get), Vec::new());
        if let Some(path) = &self.ids_from {
            let mut input = Input::open(path, &Selection::default(), &table.spec.layout())?;
            let read = block_in_place(|| input.ids.read(MOST_IDS_FROM_FILE, &mut listed))?.end;
            count = self.rows.map_or(read, |rows| rows.get().min(read));
            // An export is in the order of the shards, and the first would get every hot id.
            listed.shuffle(&mut SmallRng::seed_from_u64(0));
        }
        ensure!(count > 0, InvalidRequest, "there are no ids to draw from; give --rows");
        let zipf = (self.skew != 0.0).then(|| Zipf::new(count as f64, self.skew));
        let (batch, dimension) = (self.batch as usize, table.spec.dimension as usize);
        let bags = self.bag.map(|bag| Bags {
            offsets: (0..batch as i64).step_by(bag.get()).collect(),
            pooling: Pooling::Sum,
            weights: None,
        });
        let numbers = bags.as_ref().map_or(batch, |bags| bags.offsets.len()) * dimension;
        ensure!(numbers * size_of::<f32>() <= MAX_BODY_BYTES, TooLarge, "a reply would be over 256 MiB");
        let gradients = self.train.then(|| (0..numbers).map(|_| rand::random_range(-1e-3..1e-3)).collect());
        let zipf = zipf.transpose().or_code(Code::InvalidRequest, "--skew")?;
        Ok(Load { count, listed, zipf, batch, bags, gradients, dimension })
    }
}
