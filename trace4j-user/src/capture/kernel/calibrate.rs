//! What a trap and a sample cost outside our programs, which the programs cannot time themselves.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use memmap2::MmapOptions;
use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::{Pid, gettid};
use perf_event::events::Breakpoint;
use perf_event::{Builder, Counter};
use rustc_hash::FxHashMap;
use trace4j_ebpf::walk::JavaThread;
use trace4j_ebpf::window::{MAX_ECHOES, Plan, Role, Status, Watch};

use super::{Event, Kernel, Tables};
use crate::capture::now_ns;

/// A trap's cost drifts with the load on the host, and differs between CPUs.
const FRESH_NS: u64 = 3_000_000_000;
const READINGS_PER_CPU: usize = 5;
/// On a shared host about one reading in six is off by a microsecond.
const MIN_READINGS: usize = 3;
const MIN_ECHOES: usize = 3;

/// Moving the loader to a CPU to time a trap disturbs what runs there.
const MIN_VISIT_INTERVAL_NS: u64 = 250_000_000;

/// The first half warms the caches, and the echoes of the second are kept.
const OWN_TRAPS: u32 = 2 * MAX_ECHOES as u32;
const TICKS_TO_TIME: usize = 21;

const FAULTS_PER_ROUND: usize = 256;
const FAULT_ROUNDS: usize = 15;
const PAGE_BYTES: usize = 4096;

const COPY_ROUNDS: usize = 9;

/// Enough that the copying, and not the system call, takes most of the time.
const COPY_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Debug)]
pub struct ProbeCosts {
    pub trap_ns: u64,
    pub tick_ns: u64,
}

impl ProbeCosts {
    /// The cost of timing one call: two traps and their programs.
    pub fn call_ns(&self) -> f64 {
        2.5 * self.trap_ns as f64
    }

    /// Loading and clearing the debug registers, as a watched thread comes and goes.
    pub fn switch_ns(&self) -> u64 {
        self.trap_ns / 2
    }

    /// The same for a thread whose breakpoints are spent but not yet closed.
    pub fn spent_switch_ns(&self) -> u64 {
        self.switch_ns() / trace4j_ebpf::window::SPENT_SWITCHES_PER_ARMED_SWITCH
    }
}

/// What events and watchpoints add to the kernel's own work for a thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct KernelCosts {
    /// A PMU raises an interrupt for a sample, where a software event is in the kernel already.
    pub sample_ns: u64,
    /// The kernel's counting of each page fault, sampled or not.
    pub fault_ns: u64,
    /// The copying of each byte, which a data watchpoint slows on some CPUs.
    pub copied_byte_ns: f64,
}

fn median(mut values: Vec<u64>) -> Option<u64> {
    values.sort_unstable();
    values.get(values.len().checked_sub(1)? / 2).copied()
}

fn echo_ns(status: &Status) -> Option<u64> {
    let echoes = status.echoes_ns.iter().take(status.echo_count as usize).map(|ns| u64::from(*ns));
    median(echoes.collect()).filter(|_| status.echo_count as usize >= MIN_ECHOES)
}

#[unsafe(naked)]
extern "C" fn two_instructions() {
    std::arch::naked_asm!("nop", "ret")
}

impl Kernel {
    pub fn calibrate(&mut self) -> Result<ProbeCosts> {
        // A JVM's safety rests on this, and distributions change their kernels, so try it.
        let calls = 4 * OWN_TRAPS;
        let [first_hits, second_hits, ..] = self.trap_own_thread(calls)?.hits;
        ensure!(
            first_hits < calls && second_hits < first_hits,
            "this kernel does not disarm a breakpoint at its limit, so tracing is not safe"
        );
        let trap_ns = self.time_own_trap()?;
        let tick_ns = self.time_own_interrupt((Event::clock, "on_clock"), trap_ns)?;
        Ok(ProbeCosts { trap_ns, tick_ns })
    }

    fn time_own_trap(&mut self) -> Result<u64> {
        echo_ns(&self.trap_own_thread(OWN_TRAPS - 1)?)
            .context("hardware breakpoints do not fire here: the hypervisor may not offer them")
    }

    /// Each call traps twice in a row, up to the limits, of which the second is the lower.
    fn trap_own_thread(&mut self, calls: u32) -> Result<Status> {
        let address = two_instructions as extern "C" fn() as usize as u64;
        let mut plan = Plan::default();
        plan.watches[0] = Watch { address, role: Role::RETURN, limit: 2 * OWN_TRAPS };
        plan.watches[1] = Watch { address: address + 1, role: Role::ECHO_AFTER, limit: OWN_TRAPS };
        let tid = gettid().as_raw() as u32;
        let full = "the table of watched threads is full";
        let thread =
            self.tables.add_thread(tid, Tables::NO_JVM, &JavaThread::default()).context(full)?;
        let status = self.tables.add_window(thread, plan, 0).context(full).and_then(|window| {
            let armed = self
                .arm(tid, &plan.watches[..2], true)
                .context("the kernel refuses hardware breakpoints");
            (0..calls).for_each(|_| std::hint::black_box(two_instructions as extern "C" fn())());
            let status = self.tables.remove_window(thread, window).status;
            armed.map(|_| status)
        });
        self.tables.remove_thread(thread);
        status
    }

    /// Samples the loader's own thread quickly, and measures the gaps that the interrupts leave
    /// between its clock readings.
    fn time_own_interrupt(
        &mut self,
        (event, program): (fn(u64) -> Event, &str),
        trap_ns: u64,
    ) -> Result<u64> {
        // As a count of cycles it is a few times shorter, and still far longer than an interrupt.
        let period_ns = 40 * trap_ns;
        let mut sampler = event(period_ns).sample_self(self.program(program)?)?;
        sampler.enable()?;
        let (mut gaps_ns, mut last_ns) = (Vec::with_capacity(TICKS_TO_TIME), now_ns());
        let deadline_ns = last_ns + 100 * TICKS_TO_TIME as u64 * period_ns;
        let mut preemptions = own_preemptions()?;
        while gaps_ns.len() < TICKS_TO_TIME && last_ns < deadline_ns {
            let gap_ns = now_ns() - last_ns;
            last_ns += gap_ns;
            if gap_ns > trap_ns / 2 {
                // On a busy host other threads leave more gaps than the ticks do, and longer ones.
                let before = std::mem::replace(&mut preemptions, own_preemptions()?);
                gaps_ns.extend((preemptions == before).then_some(gap_ns));
                last_ns = now_ns();
            }
        }
        ensure!(!gaps_ns.is_empty(), "the CPU clock event does not tick here");
        Ok(median(gaps_ns).unwrap_or_default())
    }

    /// Call this once the samplers are running.
    pub fn time_kernel_work(
        &mut self,
        event: Option<&Event>,
        costs: &ProbeCosts,
    ) -> Result<KernelCosts> {
        let mut sample_ns = 0;
        if event.is_some_and(Event::needs_pmu) {
            // An NMI costs more than a timer's tick, and in a virtual machine several times more.
            let nmi_ns = self.time_own_interrupt((Event::cycles, "on_event"), costs.trap_ns);
            sample_ns = nmi_ns.unwrap_or(0).max(costs.tick_ns);
        }
        let mut added_ns = Vec::new();
        for _ in 0..if self.cpus.sees_faults() { FAULT_ROUNDS } else { 0 } {
            self.cpus.events().try_for_each(Counter::disable)?;
            let plain_ns = time_page_faults()?;
            self.cpus.events().try_for_each(Counter::enable)?;
            added_ns.push(time_page_faults()?.saturating_sub(plain_ns));
        }
        Ok(KernelCosts {
            sample_ns,
            fault_ns: median(added_ns).unwrap_or(0),
            copied_byte_ns: time_slowed_copying()?,
        })
    }

    fn time_trap_on(&mut self, cpu: u32) -> Result<u64> {
        let own = Pid::from_raw(0);
        let (anywhere, mut there) = (sched_getaffinity(own)?, CpuSet::new());
        there.set(cpu as usize)?;
        sched_setaffinity(own, &there)?;
        let trap_ns = self.time_own_trap();
        sched_setaffinity(own, &anywhere)?;
        trap_ns
    }
}

fn own_preemptions() -> Result<i64> {
    Ok(getrusage(UsageWho::RUSAGE_THREAD)?.involuntary_context_switches())
}

/// Reads a file in memory, with and without a watchpoint that never fires.
fn time_slowed_copying() -> Result<f64> {
    static UNTOUCHED: u8 = 0;
    let mut watch = Builder::new(Breakpoint::read_write(&raw const UNTOUCHED as u64, 1)).build()?;
    let mut file = File::from(memfd_create(c"trace4j-copy", MFdFlags::MFD_CLOEXEC)?);
    let mut bytes = vec![0; COPY_BYTES];
    file.write_all(&bytes)?;
    let mut time_copying = || {
        let start_ns = now_ns();
        file.read_exact_at(&mut bytes, 0)?;
        anyhow::Ok(now_ns() - start_ns)
    };
    // The two alternate, so that both see the host at the same speed. The fastest of each counts,
    // since only a disturbance makes one slower.
    let (mut plain_ns, mut watched_ns) = (u64::MAX, u64::MAX);
    for _ in 0..COPY_ROUNDS {
        plain_ns = plain_ns.min(time_copying()?).min(time_copying()?);
        watch.enable()?;
        watched_ns = watched_ns.min(time_copying()?).min(time_copying()?);
        watch.disable()?;
    }
    // A real slowdown is by half or more. A small one is noise, which would add up over megabytes.
    let added_ns = watched_ns.checked_sub(plain_ns).filter(|added_ns| *added_ns > plain_ns / 8);
    Ok(added_ns.unwrap_or(0) as f64 / COPY_BYTES as f64)
}

/// The mean time of a fault, as a page that was never written is read.
fn time_page_faults() -> Result<u64> {
    let pages = MmapOptions::new().len(FAULTS_PER_ROUND * PAGE_BYTES).map_anon()?;
    let start_ns = now_ns();
    for page in pages.as_chunks::<PAGE_BYTES>().0 {
        std::hint::black_box(page[0]);
    }
    Ok((now_ns() - start_ns) / FAULTS_PER_ROUND as u64)
}

/// The latest cost of a trap on each CPU.
pub struct TrapCosts {
    /// A moving average of the readings, good enough for budgets.
    pub typical: ProbeCosts,
    readings: FxHashMap<u32, VecDeque<(u64, u64)>>,
    last_visit_ns: u64,
}

impl TrapCosts {
    pub fn new(typical: ProbeCosts) -> Self {
        let mut costs = Self { typical, readings: FxHashMap::default(), last_visit_ns: 0 };
        costs.note(sched_getcpu().unwrap_or(0) as u32, typical.trap_ns);
        costs
    }

    fn note(&mut self, cpu: u32, trap_ns: u64) {
        let readings = self.readings.entry(cpu).or_default();
        readings.truncate(READINGS_PER_CPU - 1);
        readings.push_front((now_ns(), trap_ns));
    }

    fn recent_ns(&self, cpu: u32) -> Vec<u64> {
        let since_ns = now_ns().saturating_sub(FRESH_NS);
        let fresh = self.readings.get(&cpu).into_iter().flatten().filter(|it| it.0 > since_ns);
        fresh.map(|(_, trap_ns)| *trap_ns).collect()
    }

    /// The cost for a window whose calls ran on `cpu`: from its own echoes, else from that CPU's
    /// latest. Also returns the time that finding out took from whatever runs there.
    pub fn for_window(&mut self, kernel: &mut Kernel, status: &Status, cpu: u32) -> (u64, u64) {
        // Echoes that were all interrupted, or were no traps of their own, say nothing of the
        // others.
        let plausible_ns = self.typical.trap_ns / 4..3 * self.typical.trap_ns;
        if let Some(trap_ns) = echo_ns(status).filter(|ns| plausible_ns.contains(ns)) {
            self.note(status.echo_cpu, trap_ns);
            self.typical.trap_ns = (7 * self.typical.trap_ns + trap_ns) / 8;
            return (trap_ns, 0);
        }
        let (start_ns, mut visit_ns) = (now_ns(), 0);
        let is_due = start_ns > self.last_visit_ns + MIN_VISIT_INTERVAL_NS;
        if is_due && self.recent_ns(cpu).len() < MIN_READINGS {
            self.last_visit_ns = start_ns;
            let start_cpu_ns = crate::capture::own_cpu_ns();
            if let Ok(trap_ns) = kernel.time_trap_on(cpu) {
                self.note(cpu, trap_ns);
                visit_ns = crate::capture::own_cpu_ns() - start_cpu_ns;
            }
        }
        (median(self.recent_ns(cpu)).unwrap_or(self.typical.trap_ns), visit_ns)
    }
}
