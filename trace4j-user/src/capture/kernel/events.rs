//! Perf events: samplers and counters.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use perf_event::events::{Hardware, Raw, Software};
use perf_event::{Builder, Counter};

/// Its clock runs the program even while it idles, so that the patrol goes on when all threads wait.
pub(super) const PATROL_CPU: u32 = 0;

/// `BR_INST_RETIRED.NEAR_CALL` on Intel's big cores, from Nehalem on.
const INTEL_NEAR_CALLS: u64 = 0x02C4;

/// `_IOW('$', 4, u64)`: sets the period of a sampler.
const PERF_EVENT_IOC_PERIOD: libc::c_ulong = 0x4008_2404;

/// A fixed period that is too short would spend the budget on samples alone.
const MIN_HARDWARE_PERIOD: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Hardware(Hardware),
    Software(Software),
    Raw(u64),
    Calls,
}

const NAMED_SOURCES: [(&str, Source); 12] = [
    ("calls", Source::Calls),
    ("cycles", Source::Hardware(Hardware::CPU_CYCLES)),
    ("instructions", Source::Hardware(Hardware::INSTRUCTIONS)),
    ("cache-references", Source::Hardware(Hardware::CACHE_REFERENCES)),
    ("cache-misses", Source::Hardware(Hardware::CACHE_MISSES)),
    ("branches", Source::Hardware(Hardware::BRANCH_INSTRUCTIONS)),
    ("branch-misses", Source::Hardware(Hardware::BRANCH_MISSES)),
    ("cpu-clock", Source::Software(Software::CPU_CLOCK)),
    ("context-switches", Source::Software(Software::CONTEXT_SWITCHES)),
    ("page-faults", Source::Software(Software::PAGE_FAULTS)),
    ("minor-faults", Source::Software(Software::PAGE_FAULTS_MIN)),
    ("major-faults", Source::Software(Software::PAGE_FAULTS_MAJ)),
];

#[derive(Debug, thiserror::Error)]
#[error("this host cannot count {0}: it has no PMU, or none with that event")]
pub(super) struct Uncountable(pub String);

/// Something to count or to sample on, as `NAME` or `NAME@PERIOD`.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub name: String,
    pub period: Option<u64>,
    source: Source,
}

impl FromStr for Event {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, period) = text.split_once('@').map_or((text, None), |(name, n)| (name, Some(n)));
        let name = name.trim().to_lowercase().replace('_', "-");
        let raw = name.strip_prefix('r').and_then(|code| u64::from_str_radix(code, 16).ok());
        let named =
            NAMED_SOURCES.iter().find(|(known, _)| *known == name).map(|(_, source)| *source);
        let Some(source) = named.or(raw.map(Source::Raw)) else {
            let known = NAMED_SOURCES.map(|(name, _)| name).join(", ");
            bail!("there is no event \"{name}\"; there are {known}, and raw codes such as r02c4");
        };
        let period = period.map(|period| period.trim().parse::<std::num::NonZeroU64>()).transpose();
        let period = period
            .with_context(|| format!("the period of {name} must be a whole number above 0"))?;
        let event = Self { name, period: period.map(u64::from), source };
        let too_short =
            event.needs_pmu() && event.period.is_some_and(|period| period < MIN_HARDWARE_PERIOD);
        ensure!(!too_short, "the period of {} must be at least {MIN_HARDWARE_PERIOD}", event.name);
        Ok(event)
    }
}

impl Event {
    pub(super) fn clock(period_ns: u64) -> Self {
        let source = Source::Software(Software::CPU_CLOCK);
        Self { name: "cpu-clock".into(), period: Some(period_ns), source }
    }

    pub(super) fn cycles(period: u64) -> Self {
        let source = Source::Hardware(Hardware::CPU_CYCLES);
        Self { name: "cycles".into(), period: Some(period), source }
    }

    pub fn is_clock(&self) -> bool {
        self.source == Source::Software(Software::CPU_CLOCK)
    }

    pub fn is_context_switches(&self) -> bool {
        self.source == Source::Software(Software::CONTEXT_SWITCHES)
    }

    pub fn is_page_faults(&self) -> bool {
        let faults = [Software::PAGE_FAULTS, Software::PAGE_FAULTS_MIN, Software::PAGE_FAULTS_MAJ];
        faults.map(Source::Software).contains(&self.source)
    }

    pub fn follows_time(&self) -> bool {
        self.is_clock() || self.source == Source::Hardware(Hardware::CPU_CYCLES)
    }

    pub(super) fn needs_pmu(&self) -> bool {
        !matches!(self.source, Source::Software(_))
    }

    fn builder(&self) -> Result<Builder<'static>> {
        Ok(match self.source {
            Source::Hardware(event) => Builder::new(event),
            Source::Software(event) => Builder::new(event),
            Source::Raw(code) => Builder::new(Raw::new(code)),
            Source::Calls => {
                // The kernel accepts any raw code, so ask which PMU it is. Hybrid chips have none
                // by this name.
                let pmu =
                    std::fs::read_to_string("/sys/bus/event_source/devices/cpu/caps/pmu_name");
                let big_cores = ["nehalem", "westmere", "bridge", "well", "lake", "rapids"];
                let counts_calls =
                    pmu.is_ok_and(|pmu| big_cores.iter().any(|core| pmu.contains(core)));
                ensure!(
                    counts_calls,
                    "this host cannot count calls: that needs the PMU of an Intel big core"
                );
                Builder::new(Raw::new(INTEL_NEAR_CALLS))
            }
        })
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        let absent =
            matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV));
        if absent && self.needs_pmu() {
            return Uncountable(self.name.clone()).into();
        }
        anyhow!("cannot open the perf event {}: {error}", self.name)
    }

    /// User mode only, which leaves out the probes.
    pub(super) fn count_on(&self, cpu: u32) -> Result<Counter> {
        let counter =
            self.builder()?.any_pid().one_cpu(cpu as usize).pinned(true).enabled(true).build();
        let mut counter = counter.map_err(|error| self.explain(error))?;
        // A pinned event that found no free counter reads as nothing.
        let short = || format!("the PMU has no counter left for {}: ask for fewer", self.name);
        counter.read().with_context(short)?;
        Ok(counter)
    }

    pub(super) fn sample_on(
        &self,
        cpu: u32,
        mean_period_ns: u64,
        program: RawFd,
    ) -> Result<Counter> {
        let mut builder = self.builder()?;
        builder.any_pid().one_cpu(cpu as usize);
        builder.exclude_idle(self.is_clock() && cpu != PATROL_CPU);
        builder.exclude_kernel(self.needs_pmu() && !self.follows_time());
        match self.period {
            Some(period) => builder.sample_period(period),
            None => builder.sample_frequency((1_000_000_000 / mean_period_ns).max(1)),
        };
        with_program(&builder, program).map_err(|error| self.explain(error))
    }

    pub(super) fn sample_self(&self, program: RawFd) -> Result<Counter> {
        let mut builder = self.builder()?;
        builder.include_kernel().sample_period(self.period.unwrap_or(1));
        with_program(&builder, program).map_err(|error| self.explain(error))
    }
}

/// The returned event is still disabled.
fn with_program(builder: &Builder<'_>, program: RawFd) -> io::Result<Counter> {
    let mut counter = builder.build()?;
    counter.set_bpf(program)?;
    Ok(counter)
}

pub(super) fn set_period(sampler: &Counter, period_ns: u64) {
    // SAFETY: the request reads a `u64` through the pointer. It fails only for a bad descriptor
    // or a period of 0.
    unsafe { libc::ioctl(sampler.as_raw_fd(), PERF_EVENT_IOC_PERIOD, &raw const period_ns) };
}

/// While no event on a task exists, opening one takes the kernel several milliseconds.
pub(super) fn keep_task_events_warm() -> Result<Counter> {
    Builder::new(Software::DUMMY).build().context("the kernel refuses perf events")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_read_as_perf_writes_them() {
        let event: Event = " Page_Faults@10".parse().unwrap();
        assert_eq!((event.name.as_str(), event.period), ("page-faults", Some(10)));
        assert_eq!("r02c4".parse::<Event>().unwrap().source, Source::Raw(0x2C4));
        for (bad, cause) in
            [("cycle", "no event"), ("cycles@0", "above 0"), ("cycles@5", "at least")]
        {
            assert!(bad.parse::<Event>().unwrap_err().to_string().contains(cause), "{bad}");
        }
    }
}
