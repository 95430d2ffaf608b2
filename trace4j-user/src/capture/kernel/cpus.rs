//! The counters and samplers of each CPU, while CPUs come and go.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, anyhow};
use aya::maps::{Array, MapData};
use perf_event::Counter;

use super::events::{self, Event, Uncountable};
use crate::capture::now_ns;
use crate::capture::schedule::Jitter;

/// A PMU's sampler that has not fired in this much of the JVMs' CPU time is given up.
const MAX_SILENCE_NS: u64 = 3_000_000_000;

pub struct Cpus {
    online: BTreeMap<u32, Cpu>,
    /// Each event of `--counters`, with the map in which the programs find it by CPU.
    counted: Vec<(Event, Array<MapData, RawFd>)>,
    clock: Option<Clock>,
    /// With its program.
    event: Option<(Event, RawFd)>,
    is_sampling: bool,
    has_failed_to_follow: bool,
    /// The periods of the clock that have been sampled; `None` once the event has fired.
    silent_periods: Option<u64>,
    warnings: Vec<String>,
}

struct Clock {
    period_ns: u64,
    program: RawFd,
    jitter: Jitter,
}

/// Its events stop when they are dropped.
#[derive(Default)]
struct Cpu {
    generation: u64,
    counters: Vec<Counter>,
    clock_sampler: Option<Counter>,
    event_sampler: Option<Counter>,
}

/// Each online CPU, with a number that changes whenever it has been offline. That ends its events
/// for good, and makes the kernel build this folder anew.
pub(super) fn online() -> Result<BTreeMap<u32, u64>> {
    let cpus = aya::util::online_cpus().map_err(|(path, error)| anyhow!("{path}: {error}"))?;
    let generation = |cpu| {
        let folder = std::fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology"));
        folder.map_or(0, |folder| folder.ino())
    };
    Ok(cpus.into_iter().map(|cpu| (cpu, generation(cpu))).collect())
}

/// A hybrid CPU's efficiency cores have a PMU of their own, which may lack an event. It is an
/// error only if all CPUs do.
fn open_on_each<T>(
    cpus: impl IntoIterator<Item = u32>,
    warnings: &mut Vec<String>,
    open: impl Fn(u32) -> Result<T>,
) -> Result<Vec<(u32, T)>> {
    let (mut opened, mut lacks) = (Vec::new(), Vec::new());
    for cpu in cpus {
        match open(cpu) {
            Ok(event) => opened.push((cpu, event)),
            Err(error) => lacks.push(error.downcast::<Uncountable>()?),
        }
    }
    match lacks.pop() {
        Some(lack) if opened.is_empty() => return Err(lack.into()),
        Some(Uncountable(name)) => warnings.push(format!(
            "warning: only {} CPUs can count {name}, so calls on the others are left out",
            opened.len()
        )),
        None => {}
    }
    Ok(opened)
}

impl Cpus {
    pub(super) fn new(counted: Vec<(Event, Array<MapData, RawFd>)>) -> Result<Self> {
        let mut cpus = Self {
            online: BTreeMap::new(),
            counted,
            clock: None,
            event: None,
            is_sampling: false,
            has_failed_to_follow: false,
            silent_periods: Some(0),
            warnings: Vec::new(),
        };
        cpus.follow_changes()?;
        Ok(cpus)
    }

    pub fn count(&self) -> u32 {
        self.online.len() as u32
    }

    fn follow_changes(&mut self) -> Result<()> {
        let mut new = online()?;
        self.online.retain(|number, cpu| new.get(number) == Some(&cpu.generation));
        new.retain(|number, _| !self.online.contains_key(number));
        for (number, generation) in &new {
            self.online.insert(*number, Cpu { generation: *generation, ..Cpu::default() });
        }
        let new = Vec::from_iter(new.into_keys());
        // The clock first, so that a CPU with the wrong PMU still gives samples.
        self.open_samplers_on(&new)?;
        for (event, map) in &mut self.counted {
            let count = |cpu| event.count_on(cpu);
            for (number, counter) in open_on_each(new.clone(), &mut self.warnings, count)? {
                map.set(number, counter.as_raw_fd(), 0)?;
                self.online.entry(number).or_default().counters.push(counter);
            }
        }
        Ok(())
    }

    pub(super) fn open_samplers(
        &mut self,
        period_ns: u64,
        program: RawFd,
        event: Option<(Event, RawFd)>,
    ) -> Result<()> {
        let jitter = Jitter::new(period_ns, fastrand::u64(..), now_ns());
        (self.clock, self.event) = (Some(Clock { period_ns, program, jitter }), event);
        self.open_samplers_on(&Vec::from_iter(self.online.keys().copied()))
    }

    fn open_samplers_on(&mut self, cpus: &[u32]) -> Result<()> {
        let Some(Clock { period_ns, program, .. }) = self.clock else { return Ok(()) };
        let open = |event: &Event, cpu, program| {
            let mut sampler = event.sample_on(cpu, period_ns, program)?;
            if self.is_sampling {
                sampler.enable()?;
            }
            anyhow::Ok(sampler)
        };
        for cpu in cpus {
            let sampler = open(&Event::clock(period_ns), *cpu, program)?;
            self.online.entry(*cpu).or_default().clock_sampler = Some(sampler);
        }
        let Some((event, program)) = &self.event else { return Ok(()) };
        let sample = |cpu| open(event, cpu, *program);
        for (cpu, sampler) in open_on_each(cpus.to_vec(), &mut self.warnings, sample)? {
            self.online.entry(cpu).or_default().event_sampler = Some(sampler);
        }
        Ok(())
    }

    pub(super) fn set_sampling(&mut self, is_on: bool) -> Result<()> {
        self.is_sampling = is_on;
        let cpus = self.online.values_mut();
        let mut samplers =
            cpus.flat_map(|cpu| cpu.clock_sampler.iter_mut().chain(&mut cpu.event_sampler));
        Ok(samplers.try_for_each(if is_on { Counter::enable } else { Counter::disable })?)
    }

    pub fn jitter_samplers(&mut self, now_ns: u64) {
        if let Some(period_ns) = self.clock.as_mut().and_then(|it| it.jitter.next_period_ns(now_ns))
        {
            let samplers = self.online.values().flat_map(|cpu| &cpu.clock_sampler);
            samplers.for_each(|sampler| events::set_period(sampler, period_ns));
        }
    }

    /// All but the clock's samplers.
    pub(super) fn events(&mut self) -> impl Iterator<Item = &mut Counter> {
        self.online
            .values_mut()
            .flat_map(|cpu| cpu.counters.iter_mut().chain(&mut cpu.event_sampler))
    }

    /// Whether the sampler's program runs at every period, even on an idle host.
    pub fn is_always_ticking(&self) -> bool {
        self.is_sampling && self.online.contains_key(&events::PATROL_CPU)
    }

    pub fn samples_an_event(&self) -> bool {
        self.event.is_some()
    }

    pub(super) fn sees_faults(&self) -> bool {
        self.counts_faults() || self.samples(Event::is_page_faults)
    }

    fn counts_faults(&self) -> bool {
        self.counted.iter().any(|(event, _)| event.is_page_faults())
    }

    fn samples(&self, is_of_kind: fn(&Event) -> bool) -> bool {
        self.event.as_ref().is_some_and(|(event, _)| is_of_kind(event))
    }

    /// The clock then opens the windows.
    fn stop_sampling_event(&mut self) -> Option<Event> {
        self.online.values_mut().for_each(|cpu| cpu.event_sampler = None);
        self.event.take().map(|(event, _)| event)
    }

    /// Returns whether `--counters` still counts them.
    pub fn stop_sampling_faults(&mut self) -> bool {
        if self.samples(Event::is_page_faults) {
            self.stop_sampling_event();
        }
        self.counts_faults()
    }

    pub fn note_sample(&mut self, is_of_event: bool, periods: u64) {
        self.silent_periods = self.silent_periods.filter(|_| !is_of_event).map(|it| it + periods);
    }

    /// Opens the events of CPUs that have come online, and gives up an event that never fires.
    /// Returns what the user should know.
    pub fn review(&mut self) -> Vec<String> {
        if let Err(error) = self.follow_changes() {
            self.online.retain(|_, cpu| cpu.clock_sampler.is_some());
            if !std::mem::replace(&mut self.has_failed_to_follow, true) {
                let text = format!("warning: CPUs that came online may be left out: {error:#}");
                self.warnings.push(text);
            }
        }
        let period_ns = self.clock.as_ref().map_or(0, |clock| clock.period_ns);
        if self.silent_periods.is_some_and(|periods| periods * period_ns >= MAX_SILENCE_NS)
            // With a period of the user's, a long silence may be what was asked for.
            && self.samples(|event| event.needs_pmu() && event.period.is_none())
            && let Some(Event { name, .. }) = self.stop_sampling_event()
        {
            self.warnings.push(format!(
                "warning: {name} gave no sample, so the CPU clock takes its place; other counters \
                 may hold the PMU, or the hypervisor may not pass on its interrupts"
            ));
        }
        std::mem::take(&mut self.warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_may_be_missing_on_some_cpus_but_not_on_all() {
        let open = |cpu| match cpu {
            0 | 1 => Ok(()),
            2 | 3 => Err(Uncountable("r02c4".into()).into()),
            _ => Err(anyhow!("too many open files")),
        };
        let mut warnings = Vec::new();
        let mut failure =
            |cpus| open_on_each(cpus, &mut warnings, open).err().map(|it| it.to_string());
        assert!(failure(2..4).unwrap().contains("cannot count r02c4"));
        assert_eq!(failure(0..5).unwrap(), "too many open files");
        assert_eq!(failure(0..4), None);
        assert!(matches!(&warnings[..], [only] if only.contains("only 2 CPUs can count r02c4")));
    }

    #[test]
    fn a_silent_pmu_gives_way_to_the_clock() {
        for (name, fires, is_kept) in [
            ("cycles", false, false),
            ("cycles", true, true),
            ("major-faults", false, true),
            ("cache-misses@100000000", false, true),
        ] {
            let mut cpus = Cpus::new(Vec::new()).unwrap();
            let (period_ns, program) = (10_000_000, -1);
            cpus.clock = Some(Clock { period_ns, program, jitter: Jitter::new(period_ns, 1, 0) });
            cpus.event = Some((name.parse().unwrap(), program));
            cpus.note_sample(false, 299);
            assert!(cpus.review().is_empty() && cpus.samples_an_event());
            cpus.note_sample(fires, 1);
            cpus.note_sample(false, 1000);
            assert_eq!((cpus.review().is_empty(), cpus.samples_an_event()), (is_kept, is_kept));
        }
    }
}
