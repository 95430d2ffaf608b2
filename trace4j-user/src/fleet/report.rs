//! The engine's answers to a [`Query`].

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::client::Client;
use super::query::Query;
use super::schema::{JVMS, Layout, METHODS};
use crate::analysis::{Interval, nearest};

#[derive(Serialize)]
pub struct Report {
    pub since: String,
    pub until: Option<String>,
    #[serde(flatten)]
    pub coverage: Coverage,
    pub groups: Vec<Group>,
    pub outliers: Vec<Outlier>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Coverage {
    pub hosts: u32,
    pub services: u32,
    /// The share of the JVMs' time that probes took.
    pub overhead: Option<f64>,
    /// Samples, calls and events that the tracers lost or dropped.
    pub lost: f64,
}

/// What a group's rows have in common: one field for each dimension that was asked for.
#[derive(Deserialize, Serialize)]
pub struct Keys {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jdk: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub descriptor: Option<String>,
}

#[derive(Serialize)]
pub struct Group {
    #[serde(flatten)]
    pub keys: Keys,
    pub hosts: u32,
    pub self_cpu_ns: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_cpu_ns: Option<u64>,
    pub timed: u64,
    /// The timed calls that measuring may have lengthened.
    pub slowed: u64,
    /// Calls whose end was not seen. They are in no other figure.
    pub unfinished: u64,
    #[serde(flatten)]
    pub calls: Option<Calls>,
}

/// Weighted, so it describes all calls and not just the timed ones.
#[derive(Serialize)]
pub struct Calls {
    pub calls: f64,
    /// The sum of each recording's interval. `None` if any was shipped without one.
    pub calls_interval: Option<Interval>,
    pub mean_ns: f64,
    pub p50_ns: f64,
    pub p99_ns: f64,
    pub max_ns: f64,
    pub mean_alloc_bytes: Option<f64>,
}

#[derive(Deserialize, Serialize)]
pub struct Outlier {
    pub service: String,
    pub method: String,
    pub descriptor: String,
    pub host: String,
    /// `p50`, or `p99` where only the tail stands out.
    pub statistic: String,
    pub value_ns: f64,
    /// The figure of the median host.
    pub typical_ns: f64,
    pub timed: f64,
    /// How many were compared.
    pub hosts: u32,
}

#[derive(Deserialize)]
struct Sums {
    #[serde(flatten)]
    keys: Keys,
    period: Option<u32>,
    hosts: u32,
    sum_self_ns: f64,
    sum_total_ns: f64,
    sum_timed: f64,
    sum_slowed: f64,
    sum_unfinished: f64,
    sum_calls: f64,
    #[serde(default)]
    sum_low: f64,
    #[serde(default)]
    sum_high: f64,
    /// How many rows have calls but no bounds. `None` if the table has no bounds at all.
    unbounded: Option<u32>,
    sum_wall_ns: f64,
    max_ns: f64,
    mean_alloc_bytes: Option<f64>,
    percentiles: [f64; 2],
}

impl Report {
    pub fn fetch(client: &Client, query: &Query) -> Result<Self> {
        Layout::require(client)?;
        let sums: Vec<Sums> = client.select(&query.groups_sql(METHODS.is_upgraded(client)?))?;
        Ok(Self {
            since: timestamp(query.since),
            until: query.until.map(timestamp),
            coverage: client.select(&query.coverage_sql())?.pop().unwrap_or_default(),
            groups: sums.into_iter().map(|sums| sums.into_group(query)).collect(),
            outliers: client.select(&query.outliers_sql())?,
        })
    }
}

/// With the loader, the tracepoints and the agent. `None` if any recording was shipped without.
pub(crate) fn whole_overhead(client: &Client, query: &Query) -> Result<Option<f64>> {
    #[derive(Deserialize)]
    struct Row {
        share: Option<f64>,
        least_ns: f64,
    }
    if !JVMS.is_upgraded(client)? {
        return Ok(None);
    }
    let row: Option<Row> = client.select(&query.whole_overhead_sql())?.pop();
    Ok(row.filter(|row| row.least_ns >= 0.0).and_then(|row| row.share))
}

impl Sums {
    fn into_group(self, query: &Query) -> Group {
        // The middle of the last bucket may lie above the slowest call.
        let [p50_ns, p99_ns] = self.percentiles.map(|ns| ns.min(self.max_ns));
        let interval = Interval { low: self.sum_low, high: self.sum_high };
        let calls_interval = (self.unbounded == Some(0)).then_some(interval);
        let calls = (query.is_about_methods() && self.sum_timed > 0.0).then(|| Calls {
            calls: calls_interval.map_or(self.sum_calls, |it| nearest(self.sum_calls, it)),
            calls_interval,
            mean_ns: self.sum_wall_ns / self.sum_calls,
            p50_ns,
            p99_ns,
            max_ns: self.max_ns,
            mean_alloc_bytes: self.mean_alloc_bytes,
        });
        Group {
            // Added over several methods, it would count a sample once for each.
            total_cpu_ns: self.keys.method.is_some().then_some(self.sum_total_ns as u64),
            keys: Keys { time: self.period.map(timestamp), ..self.keys },
            hosts: self.hosts,
            self_cpu_ns: self.sum_self_ns as u64,
            timed: self.sum_timed as u64,
            slowed: self.sum_slowed as u64,
            unfinished: self.sum_unfinished as u64,
            calls,
        }
    }
}

pub(super) fn timestamp(unix_seconds: u32) -> String {
    let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(unix_seconds.into());
    humantime::format_rfc3339_seconds(time).to_string()
}
