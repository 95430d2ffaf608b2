//! The SQL of a report. The same text runs on ClickHouse 18.16 and on current releases.

use super::sql::{Name, fits_any};
use crate::recording::RESOLUTION_NS;

/// A slow call's figures for `Length::at_rank`, by the rule of `Length::new`. No upper bound is -1.
const LENGTH_BOUNDS: &str = "arrayMap(ns -> toFloat64(ns), if(
      (wall_max_ns < 0 OR wall_max_ns > 1.1 * wall_ns) AND (wall_ns = wall_min_ns OR exit = 'unseen'),
      [wall_min_ns, wall_min_ns, toUInt64(wall_max_ns)], [wall_min_ns, wall_ns, wall_ns]))";

/// A host is compared on a percentile only when it has timed enough calls to know it.
const MIN_TIMED_FOR_P50: u32 = 100;
const MIN_TIMED_FOR_P99: u32 = 1000;

/// Of two hosts that differ, neither is the odd one.
pub const MIN_HOSTS_COMPARED: u32 = 3;

/// An outlier is also this many median absolute deviations above the median host, so that a
/// method whose duration differs on every host has none.
const OUTLIER_DEVIATIONS: u32 = 5;

/// The engine takes whole numbers as weights, so it gets hundredths of calls.
const PERCENTILES: &str = "quantilesExactWeightedArray(0.5, 0.99)\
    (bucket_ns, arrayMap(c -> toUInt64(c * 100 + 0.5), bucket_calls))";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Dimension {
    Service,
    User,
    Host,
    Method,
    Time,
    Container,
    Jdk,
}

impl Dimension {
    fn columns(&self) -> &'static str {
        match self {
            Self::Service => "service",
            Self::User => "user",
            Self::Host => "host",
            Self::Method => "method, descriptor",
            Self::Time => "period",
            Self::Container => "container",
            Self::Jdk => "jdk",
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Rank {
    /// CPU time in the method itself
    #[value(name = "self")]
    Own,
    /// CPU time with its callees
    Total,
    /// The time of all its calls, waiting included
    Wall,
    Calls,
    P50,
    P99,
}

pub struct Query {
    pub database: Name,
    pub by: Vec<Dimension>,
    /// In seconds since 1970, on whole minutes.
    pub since: u32,
    pub until: Option<u32>,
    pub step_seconds: u32,
    pub services: Vec<String>,
    pub users: Vec<String>,
    pub hosts: Vec<String>,
    pub methods: Vec<String>,
    pub rank: Rank,
    pub limit: u32,
    /// How many times the median host's figure makes an outlier.
    pub outlier_ratio: f64,
}

impl Query {
    /// Calls nest, so their figures mean nothing across all methods.
    pub fn is_about_methods(&self) -> bool {
        self.by.contains(&Dimension::Method) || !self.methods.is_empty()
    }

    /// It runs on the tables of every release, so it leaves out counts' bounds and slow calls.
    pub fn script(&self) -> String {
        [self.coverage_sql(), self.groups_sql(false), self.outliers_sql()].join(";\n\n") + ";"
    }

    /// `FINAL` leaves out the copies that a retry made and no merge has removed yet.
    fn source(&self, table: &str) -> String {
        let until = self.until.map(|until| format!(" AND time < toDateTime({until})"));
        format!(
            "FROM {}.{table} FINAL\nWHERE time >= toDateTime({}){} AND {} AND {}",
            self.database.identifier(),
            self.since,
            until.unwrap_or_default(),
            fits_any("service", &self.services),
            fits_any("user", &self.users),
        )
    }

    /// The keys as a `SELECT` lists them.
    fn selected(&self, keys: &str) -> String {
        let step = self.step_seconds;
        keys.replace(
            "period",
            &format!("toUInt32(intDiv(toUInt32(time), {step}) * {step}) AS period"),
        )
    }

    /// What follows `ORDER BY` and `LIMIT`, so that each period has its own lines.
    fn for_each_period(&self) -> (&str, &str) {
        if self.by.contains(&Dimension::Time) { ("period, ", " BY period") } else { ("", "") }
    }

    pub(super) fn coverage_sql(&self) -> String {
        format!(
            "SELECT toUInt32(uniqExact(host)) AS hosts, toUInt32(uniqExact(service)) AS services,
  sum(overhead_ns) / sum(overhead_basis_ns) AS overhead,
  toFloat64(sum(arraySum(loss_counts))) AS lost
{} AND {}",
            self.source("jvms"),
            fits_any("host", &self.hosts),
        )
    }

    pub(super) fn whole_overhead_sql(&self) -> String {
        format!(
            "SELECT sum(whole_overhead_ns) / sum(overhead_basis_ns) AS share,
  toFloat64(min(whole_overhead_ns)) AS least_ns
{} AND {}",
            self.source("jvms"),
            fits_any("host", &self.hosts),
        )
    }

    pub(super) fn groups_sql(&self, has_bounds: bool) -> String {
        let keys = self.by.iter().map(Dimension::columns).collect::<Vec<_>>().join(", ");
        let rank = match self.rank {
            Rank::Own => "sum_self_ns",
            Rank::Total => "sum_total_ns",
            Rank::Wall => "sum_wall_ns",
            Rank::Calls => "sum_calls",
            Rank::P50 => "percentiles[1]",
            Rank::P99 => "percentiles[2]",
        };
        // Native functions have neither calls nor bounds.
        let bounds = match has_bounds {
            true => {
                "\n  sum(greatest(calls_low, 0)) AS sum_low, sum(greatest(calls_high, 0)) AS sum_high,
  toUInt32(countIf(calls_high < 0 AND timed > 0)) AS unbounded,"
            }
            false => "",
        };
        let (first, each) = self.for_each_period();
        format!(
            "SELECT {selected}, toUInt32(uniqExact(host)) AS hosts,{bounds}
  toFloat64(sum(self_cpu_ns)) AS sum_self_ns, toFloat64(sum(total_cpu_ns)) AS sum_total_ns,
  toFloat64(sum(timed)) AS sum_timed, sum(calls) AS sum_calls, sum(wall_sum_ns) AS sum_wall_ns,
  toFloat64(sum(slowed)) AS sum_slowed, toFloat64(sum(unfinished)) AS sum_unfinished,
  toFloat64(max(wall_max_ns)) AS max_ns, sum(alloc_sum_bytes) / sum(alloc_calls) AS mean_alloc_bytes,
  arrayMap(ns -> toFloat64(ns), {PERCENTILES}) AS percentiles
{source} AND {hosts} AND {methods}
GROUP BY {keys}
ORDER BY {first}{rank} DESC, sum_wall_ns DESC, {keys}
LIMIT {limit}{each}",
            selected = self.selected(&keys),
            source = self.source("methods"),
            hosts = fits_any("host", &self.hosts),
            methods = fits_any("method", &self.methods),
            limit = self.limit,
        )
    }

    fn slow_source(&self) -> String {
        let methods = match self.methods.as_slice() {
            [] => "1".into(),
            methods => format!("arrayExists(name -> {}, seen_methods)", fits_any("name", methods)),
        };
        format!("{} AND {} AND {methods}", self.source("slow_calls"), fits_any("host", &self.hosts))
    }

    pub(super) fn slow_totals_sql(&self) -> String {
        let sums = "toFloat64(count()) AS sum_calls, toFloat64(sum(wall_ns)) AS sum_wall_ns";
        format!("SELECT {sums}\n{}", self.slow_source())
    }

    /// It blames the holder or peer with the most time, and a waker only if there is neither.
    pub(super) fn slow_causes_sql(&self) -> String {
        let places = self.by.iter().filter(|it| **it != Dimension::Method).map(Dimension::columns);
        let keys = places.chain(["cause_kind, cause_method"]).collect::<Vec<_>>().join(", ");
        let (first, each) = self.for_each_period();
        format!(
            "SELECT {keys}, toUInt32(uniqExactMerge(part_hosts)) AS hosts,
  toFloat64(sum(part_calls)) AS sum_calls, toFloat64(sum(part_ns)) AS sum_wall_ns,
  toFloat64(medianExactMerge(part_walls)) AS median_ns, toFloat64(max(part_max_ns)) AS max_ns,
  medianExactForEachMerge(part_bounds) AS median_bounds_ns,
  maxForEach(part_max_bounds) AS max_bounds_ns,
  argMax([holder_role, holder_thread, holder_method, peer],
    (holder_role = 'holder' OR peer != '', holder_role = 'waker', part_ns)) AS blamed
FROM (
  SELECT {selected}, holder_role, holder_thread, holder_method, peer,
    uniqExactState(cityHash64(host)) AS part_hosts, count() AS part_calls, sum(wall_ns) AS part_ns,
    medianExactState(wall_ns) AS part_walls, max(wall_ns) AS part_max_ns,
    medianExactForEachState({LENGTH_BOUNDS}) AS part_bounds,
    maxForEach({LENGTH_BOUNDS}) AS part_max_bounds
  {source}
  GROUP BY {keys}, holder_role, holder_thread, holder_method, peer
)
GROUP BY {keys}
ORDER BY {first}sum_wall_ns DESC, {keys}
LIMIT {limit}{each}",
            selected = self.selected(&keys),
            source = self.slow_source(),
            limit = self.limit,
        )
    }

    /// A host is compared with all hosts of its service, whichever of them the user asks about.
    pub(super) fn outliers_sql(&self) -> String {
        format!(
            "SELECT service, method, descriptor, host, statistic, value_ns, typical_ns, timed, hosts
FROM (
  SELECT service, method, descriptor, statistic, names, figures, counts, hosts, typical_ns,
    arrayReduce('medianExact', arrayMap(ns -> abs(ns - typical_ns), figures)) AS deviation_ns
  FROM (
    SELECT service, method, descriptor, statistic, groupArray(host) AS names,
      groupArray(toFloat64(figure)) AS figures, groupArray(sum_timed) AS counts,
      toUInt32(count()) AS hosts, toFloat64(medianExact(figure)) AS typical_ns
    FROM (
      SELECT service, method, descriptor, host, toFloat64(sum(timed)) AS sum_timed,
        {PERCENTILES} AS percentiles
      {source} AND {methods} AND timed > 0
      GROUP BY service, method, descriptor, host
    )
    ARRAY JOIN percentiles AS figure, ['p50', 'p99'] AS statistic,
      [{MIN_TIMED_FOR_P50}, {MIN_TIMED_FOR_P99}] AS min_timed
    WHERE sum_timed >= min_timed
    GROUP BY service, method, descriptor, statistic
    HAVING hosts >= {MIN_HOSTS_COMPARED}
  )
)
ARRAY JOIN names AS host, figures AS value_ns, counts AS timed
WHERE value_ns >= {ratio} * greatest(typical_ns, {RESOLUTION_NS})
  AND value_ns - typical_ns >= greatest({OUTLIER_DEVIATIONS} * deviation_ns, {RESOLUTION_NS})
  AND {hosts}
ORDER BY statistic, value_ns / greatest(typical_ns, {RESOLUTION_NS}) DESC, service, method, host
LIMIT 1 BY service, method, descriptor, host
LIMIT {limit}",
            source = self.source("methods").replace('\n', " "),
            methods = fits_any("method", &self.methods),
            hosts = fits_any("host", &self.hosts),
            ratio = self.outlier_ratio,
            limit = self.limit,
        )
    }
}
