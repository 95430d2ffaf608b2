//! What the user asks of a recording.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use trace4j_ebpf::tables::MAX_COUNTERS;
use trace4j_ebpf::window::MAX_WATCHES;

use super::kernel::{Event, ProbeCosts};
use crate::text;

const DEFAULT_BUDGET: f64 = 0.01;
const BUDGETS: std::ops::RangeInclusive<f64> = 0.0001..=0.5;
const DEFAULT_FREQUENCY: u32 = 99;
const MAX_FREQUENCY: u32 = 10_000;
/// The most that samples may take of the budget.
const SAMPLES_SHARE: f64 = 0.6;
const MAX_LENGTH: u32 = 10_000;
const MAX_NAMED_DEPTH: u32 = 64;
const MAX_PATTERNS: usize = 1_000;
const MAX_PATTERN_BYTES: usize = 1_000;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Time only this method, on all threads; repeatable, with * wildcards
    #[arg(long = "method", value_name = "pkg.Class.name")]
    pub methods: Vec<String>,
    /// The time from which a call is slow [default: 50ms]; if given, faster timed calls keep no
    /// path
    #[arg(long, value_name = "TIME", value_parser = text::parse_duration)]
    pub slower_than: Option<Duration>,
    /// The share of each JVM's CPU time, counted as at least one core, that tracing may take
    #[arg(long, value_name = "PERCENT", default_value = "1%", value_parser = text::parse_percent)]
    pub budget: f64,
    /// Samples a second on each CPU [default: 99, or fewer to fit the budget]
    #[arg(long, value_name = "HZ")]
    pub frequency: Option<u32>,
    /// The event whose samples choose what to time [default: cpu-clock]
    #[arg(long, value_name = "NAME[@PERIOD]")]
    pub event: Option<String>,
    /// Events to count in each call, such as instructions, cache-misses or page-faults
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub counters: Vec<String>,
    /// Consecutive calls to time in each batch [default: 16; with --method, up to 256]
    #[arg(long, value_name = "N")]
    pub length: Option<u32>,
    /// Levels of calls to time: up to 4, or 64 with --method [default: 1, and sometimes 2]
    #[arg(long, value_name = "N")]
    pub depth: Option<u8>,
    /// Read everything from the JVM's memory, and load nothing into it
    #[arg(long)]
    pub no_agent: bool,
    /// For the benchmark: pause at one SIGUSR1 and resume at the next, and answer each with a line
    #[arg(long, hide = true)]
    pub pausable: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            methods: Vec::new(),
            slower_than: None,
            budget: DEFAULT_BUDGET,
            frequency: None,
            event: None,
            counters: Vec::new(),
            length: None,
            depth: None,
            no_agent: false,
            pausable: false,
        }
    }
}

impl Options {
    pub fn validate(&self) -> Result<()> {
        let within =
            |value: Option<u32>, most| value.is_none_or(|value| (1..=most).contains(&value));
        ensure!(BUDGETS.contains(&self.budget), "the budget must be from 0.01% to 50%");
        ensure!(
            within(self.frequency, MAX_FREQUENCY),
            "the frequency must be from 1 to {MAX_FREQUENCY}"
        );
        ensure!(within(self.length, MAX_LENGTH), "the length must be from 1 to {MAX_LENGTH}");
        let depth = self.depth.map(u32::from);
        ensure!(
            within(depth, MAX_WATCHES as u32) || !self.methods.is_empty(),
            "the depth must be from 1 to {MAX_WATCHES}: a thread has that many debug registers. \
             With --method it may be up to {MAX_NAMED_DEPTH}"
        );
        ensure!(within(depth, MAX_NAMED_DEPTH), "the depth must be from 1 to {MAX_NAMED_DEPTH}");
        ensure!(self.methods.len() <= MAX_PATTERNS, "at most {MAX_PATTERNS} methods can be named");
        for method in &self.methods {
            let fits = (1..=MAX_PATTERN_BYTES).contains(&method.trim().len());
            ensure!(fits, "a method's name must have from 1 to {MAX_PATTERN_BYTES} characters");
        }
        self.named_event()?;
        self.counted_events().map(drop)
    }

    fn named_event(&self) -> Result<Option<Event>> {
        let event = self.event.as_deref().map(str::parse::<Event>).transpose()?;
        let both = event.as_ref().is_some_and(|event| event.is_clock() && event.period.is_some());
        ensure!(
            !(both && self.frequency.is_some()),
            "give the clock a period or a frequency, not both"
        );
        Ok(event)
    }

    /// What is sampled beside the clock.
    pub(super) fn sampled_event(&self) -> Result<Option<Event>> {
        Ok(self.named_event()?.filter(|event| !event.is_clock()))
    }

    pub(super) fn counted_events(&self) -> Result<Vec<Event>> {
        let mut events: Vec<Event> = Vec::new();
        for name in self.counters.iter().filter(|name| !name.trim().is_empty()) {
            let event: Event = name.parse().context("in the counters")?;
            ensure!(event.period.is_none(), "a counter has no period: write {}", event.name);
            ensure!(!event.is_clock(), "cpu-clock is no counter: every call has its CPU time");
            if !events.contains(&event) {
                events.push(event);
            }
        }
        ensure!(events.len() <= MAX_COUNTERS, "at most {MAX_COUNTERS} counters can be read");
        Ok(events)
    }

    /// A window may be spent at once, so it must not cost more than a second's budget.
    pub(super) fn longest_window(&self, costs: &ProbeCosts) -> Result<u32> {
        let longest = ((self.budget * 1e9 / costs.call_ns()) as u32).max(2);
        ensure!(
            self.length.is_none_or(|length| length <= longest),
            "timing over {longest} calls in a row would cost more than a second's budget: raise \
             --budget"
        );
        Ok(longest)
    }

    /// What a thread's samples of one event may spend on walking its stack, on average.
    pub(super) fn walk_allowance_ns(
        &self,
        costs: &ProbeCosts,
        period_ns: u64,
        samplers: u32,
    ) -> u32 {
        let sample_ns = period_ns as f64 * self.budget * SAMPLES_SHARE / f64::from(samplers);
        (sample_ns as u64).saturating_sub(costs.tick_ns).max(costs.tick_ns) as u32
    }

    /// The interrupts cannot be limited later, so their rate has to fit the budget from the start.
    pub(super) fn sample_period_ns(&self, costs: &ProbeCosts, samplers: u32) -> Result<u64> {
        // The walk of a typical stack costs about as much as the interrupt.
        let sample_ns = 2 * costs.tick_ns * u64::from(samplers);
        let shortest_ns = |share: f64| (sample_ns as f64 / (self.budget * share)) as u64;
        let clock = self.named_event()?.filter(Event::is_clock).and_then(|clock| clock.period);
        let Some(period_ns) = clock.or(self.frequency.map(|hz| 1_000_000_000 / u64::from(hz)))
        else {
            return Ok(shortest_ns(0.5).max(1_000_000_000 / u64::from(DEFAULT_FREQUENCY)));
        };
        ensure!(
            period_ns >= shortest_ns(1.0),
            "sampling that often would take about {} here, more than the budget: raise --budget",
            text::percent(sample_ns as f64 / period_ns as f64)
        );
        Ok(period_ns)
    }
}
