//! Alternates traced and untraced periods of one warm JVM.
//!
//! On a shared host one second of a workload differs from the next by 20%. The shorter the periods,
//! the more of them there are, and the more of that drift two neighbours have in common.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Bench;
use super::jvm::Jvm;
use super::period::Period;
use super::recording::Recording;
use super::statistics::Estimate;
use super::tracer::{START_UP, Tracer, Tracing};

/// With two, an interval is three times as wide.
const MIN_ROUNDS: usize = 3;

/// Long enough for one round to say nothing about the next, and to have a p99.
const PAIRS_PER_ROUND: usize = 16;

/// For what pausing and resuming themselves stir up.
const SWITCH_SETTLING: Duration = Duration::from_millis(3);

const PEER_PERIOD: Duration = Duration::from_secs(1);

/// A peer gets rounds until its slowdown is known this well, or until it has had so many times the
/// time of trace4j.
const PEER_MARGIN: f64 = 0.03;
const PEER_MOST_TIMES: u32 = 3;

/// With fewer, a narrow interval is often luck.
const PEER_MIN_ROUNDS: usize = 8;

#[derive(Default)]
pub struct Round {
    pub untraced: Period,
    pub traced: Period,
}

/// The logarithm of the time for the same work, traced over untraced.
pub fn slowdown(rounds: &[Round]) -> Estimate {
    Estimate::of(rounds.iter().map(|it| (it.traced.step_ns() / it.untraced.step_ns()).ln()))
}

pub struct Comparison {
    pub tracer: Tracer,
    pub rounds: Vec<Round>,
    /// Of trace4j.
    pub recording: Option<Recording>,
}

pub fn compare(bench: &Bench, jvm: &mut Jvm, tracer: Tracer, time: Duration) -> Result<Comparison> {
    let (rounds, recording) = if tracer.is_peer() {
        let is_known =
            |it: &[Round]| it.len() >= PEER_MIN_ROUNDS && slowdown(it).margin <= PEER_MARGIN;
        (repeat(PEER_MOST_TIMES * time, is_known, || restarting(bench, jvm, tracer))?, None)
    } else {
        let mut tracing = tracer.start(bench, jvm)?;
        if tracer != Tracer::Control {
            sleep(START_UP);
        }
        (repeat(time, |_| false, || pausing(bench, jvm, &mut tracing))?, tracing.stop()?)
    };
    let has_steps = |round: &Round| round.traced.steps != 0 && round.untraced.steps != 0;
    ensure!(rounds.iter().all(has_steps), "the workload stood still");
    Ok(Comparison { tracer, rounds, recording })
}

fn repeat(
    time: Duration,
    is_enough: impl Fn(&[Round]) -> bool,
    mut round: impl FnMut() -> Result<Round>,
) -> Result<Vec<Round>> {
    let (mut rounds, started) = (Vec::new(), Instant::now());
    while rounds.len() < MIN_ROUNDS || started.elapsed() < time && !is_enough(&rounds) {
        rounds.push(round()?);
    }
    Ok(rounds)
}

fn pausing(bench: &Bench, jvm: &mut Jvm, tracing: &mut Tracing) -> Result<Round> {
    let mean_ms = bench.options.period_ms.unwrap_or(jvm.workload.period_ms());
    let mean = Duration::from_millis(mean_ms.into());
    let mut round = Round::default();
    for _ in 0..PAIRS_PER_ROUND {
        // It varies, so that it cannot fall into step with the collector.
        let length = mean.mul_f64(0.75 + fastrand::f64() / 2.0);
        for period in [&mut round.untraced, &mut round.traced] {
            tracing.pause_or_resume()?;
            sleep(SWITCH_SETTLING);
            *period += jvm.measure(length)?;
        }
    }
    Ok(round)
}

/// The peers cannot pause, so each of their periods is a run of its own.
fn restarting(bench: &Bench, jvm: &mut Jvm, tracer: Tracer) -> Result<Round> {
    let (after_start, after_stop) = tracer.settling();
    let untraced = jvm.measure(PEER_PERIOD)?;
    let tracing = tracer.start(bench, jvm)?;
    sleep(after_start);
    let traced = jvm.measure(PEER_PERIOD)?;
    tracing.stop()?;
    sleep(after_stop);
    Ok(Round { untraced, traced })
}
