//! Groups slow calls by the endpoint that they served.

use serde::Serialize;

use super::causes::heaviest;
use super::{Lengths, Slow, total_ns};
use crate::analysis::ratio;
use crate::recording::Trace;

#[derive(Serialize)]
pub(crate) struct Endpoint {
    /// `None` for the calls whose endpoint is not known.
    pub endpoint: Option<String>,
    pub calls: usize,
    /// Of its calls; and that as a share of all slow calls'.
    pub wall_ns: u64,
    pub share: f64,
    #[serde(flatten)]
    pub lengths: Lengths,
    /// The one with the most of its time.
    pub cause: String,
}

/// The largest share of the slow time first. There are none if no call has an endpoint.
pub(crate) fn endpoints(trace: &Trace, calls: &[Slow<'_>]) -> Vec<Endpoint> {
    if calls.iter().all(|slow| slow.call.request().endpoint.is_none()) {
        return Vec::new();
    }
    let mut calls = Vec::from_iter(calls);
    let all_ns = total_ns(&calls);
    calls.sort_by_key(|slow| (&slow.call.request().endpoint, slow.call.wall_ns()));
    let endpoint = |calls: &[&Slow<'_>]| {
        let cause = heaviest(calls.iter().map(|slow| (slow.cause, slow.call.wall_ns())));
        Endpoint {
            endpoint: calls[0].call.request().endpoint.clone(),
            calls: calls.len(),
            wall_ns: total_ns(calls),
            share: ratio(total_ns(calls) as f64, all_ns as f64),
            lengths: Lengths::of(calls),
            cause: cause.unwrap_or(calls[0].cause).in_words(trace),
        }
    };
    let groups = calls.chunk_by(|a, b| a.call.request().endpoint == b.call.request().endpoint);
    let mut endpoints = Vec::from_iter(groups.map(endpoint));
    endpoints.sort_by_key(|endpoint| std::cmp::Reverse(endpoint.wall_ns));
    endpoints
}
