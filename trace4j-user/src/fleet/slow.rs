//! The causes of a fleet's slow calls.

use anyhow::Result;
use serde::de::value::{Error, StrDeserializer};
use serde::{Deserialize, Serialize};

use super::client::Client;
use super::query::Query;
use super::report::{Keys, timestamp};
use super::schema::SLOW_CALLS;
use crate::analysis::ratio;
use crate::analysis::slow::Length;
use crate::recording::Activity;

#[derive(Serialize)]
pub(crate) struct SlowCalls {
    /// These two are of all that pass the filters, whether or not their cause is listed.
    pub calls: u64,
    pub wall_ns: u64,
    pub causes: Vec<Cause>,
}

#[derive(Serialize)]
pub(crate) struct Cause {
    /// Its `method` is the application's, and absent for what can stop a thread anywhere.
    #[serde(flatten)]
    pub keys: Keys,
    pub kind: String,
    pub hosts: u32,
    pub calls: u64,
    pub wall_ns: u64,
    pub share: f64,
    pub median_ns: u64,
    pub max_ns: u64,
    /// These two are given where calls of unknown length leave the figure open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median_at_least_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_at_least_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub peer: String,
}

#[derive(Serialize)]
pub(crate) struct Holder {
    pub thread: String,
    pub method: String,
    pub is_waker: bool,
}

#[derive(Default, Deserialize)]
struct Totals {
    sum_calls: f64,
    sum_wall_ns: f64,
}

#[derive(Deserialize)]
struct Sums {
    #[serde(flatten)]
    keys: Keys,
    period: Option<u32>,
    cause_kind: String,
    cause_method: String,
    hosts: u32,
    sum_calls: f64,
    sum_wall_ns: f64,
    median_ns: f64,
    max_ns: f64,
    median_bounds_ns: [f64; 3],
    max_bounds_ns: [f64; 3],
    /// The holder's role, thread and method, and the peer.
    blamed: [String; 4],
}

impl SlowCalls {
    /// `None` until `init` has added their table.
    pub fn fetch(client: &Client, query: &Query) -> Result<Option<Self>> {
        if !SLOW_CALLS.exists(client)? {
            return Ok(None);
        }
        let sums: Vec<Sums> = client.select(&query.slow_causes_sql())?;
        let all: Totals = client.select(&query.slow_totals_sql())?.pop().unwrap_or_default();
        let causes = sums.into_iter().map(|sums| sums.into_cause(all.sum_wall_ns)).collect();
        Ok(Some(Self { calls: all.sum_calls as u64, wall_ns: all.sum_wall_ns as u64, causes }))
    }
}

impl Sums {
    fn into_cause(self, all_ns: f64) -> Cause {
        let [role, thread, method, peer] = self.blamed;
        let holder = Holder { thread, method, is_waker: role == "waker" };
        let method = Some(self.cause_method).filter(|name| !name.is_empty());
        let at_least_ns = |likeliest_ns: f64, bounds_ns: [f64; 3]| {
            Length::at_rank(likeliest_ns as u64, bounds_ns.map(|ns| ns as u64)).at_least_ns
        };
        Cause {
            keys: Keys { time: self.period.map(timestamp), method, ..self.keys },
            kind: self.cause_kind,
            hosts: self.hosts,
            calls: self.sum_calls as u64,
            wall_ns: self.sum_wall_ns as u64,
            share: ratio(self.sum_wall_ns, all_ns),
            median_ns: self.median_ns as u64,
            max_ns: self.max_ns as u64,
            median_at_least_ns: at_least_ns(self.median_ns, self.median_bounds_ns),
            max_at_least_ns: at_least_ns(self.max_ns, self.max_bounds_ns),
            holder: (!role.is_empty()).then_some(holder),
            peer,
        }
    }
}

impl Cause {
    /// A kind that only a later release knows keeps its name.
    pub fn kind_in_words(&self) -> &str {
        let known = Activity::deserialize(StrDeserializer::<Error>::new(&self.kind));
        known.map_or(&self.kind, |activity| activity.in_words())
    }
}
