//! The loader's side of the eBPF programs.

mod breakpoints;
mod btf;
mod calibrate;
mod cpus;
mod events;
pub mod features;
mod log;
mod tables;
mod tracepoints;

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::panic::resume_unwind;

use anyhow::{Context, Result, anyhow, bail};
use aya::maps::{HashMap, Map, MapData, PerCpuArray, RingBuf};
use aya::programs::{BtfTracePoint, PerfEvent, Program};
use aya::{Btf, Ebpf, EbpfLoader};
pub use breakpoints::Breakpoints;
pub use calibrate::{KernelCosts, ProbeCosts, TrapCosts};
pub use events::Event;
use perf_event::Counter;
pub use tables::Tables;
use trace4j_ebpf::meter::Meter;
use trace4j_ebpf::tables::{SCRATCHES_PER_CPU, Settings};

use self::cpus::Cpus;
use self::log::KernelLog;
use self::tracepoints::{Links, TRACEPOINTS};
use super::without::Without;
use crate::capabilities::{Capabilities, Capability};

static PROGRAMS: &[u8] = aya::include_bytes_aligned!("../../../../trace4j-ebpf/trace4j.bpf.o");

/// The inode of the initial pid namespace, which the kernel fixes.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// About a second of deep stacks.
const RING_BYTES_PER_CPU: u32 = 256 << 10;

pub type Ring = RingBuf<MapData>;

pub struct Kernel {
    pub tables: Tables,
    pub cpus: Cpus,
    pub without: Without,
    ebpf: Ebpf,
    pids: HashMap<MapData, u32, u32>,
    lost: PerCpuArray<MapData, u64>,
    meters: PerCpuArray<MapData, [u64; size_of::<Meter>() / 8]>,
    log: KernelLog,
    _warm_task_events: Counter,
    links: Links,
}

impl Kernel {
    /// Loads the programs. Nothing is sampled until [`Kernel::start_sampling`].
    pub fn load(counters: &[Event], event: Option<&Event>) -> Result<(Self, Ring)> {
        check_privilege()?;
        // Probing takes time, so it waits for a failure to explain.
        Self::try_to_load(counters, event).map_err(|error| match features::lack() {
            Ok(Some(lack)) => anyhow!("{lack}. {}", features::REMEDY),
            _ => error,
        })
    }

    fn try_to_load(counters: &[Event], event: Option<&Event>) -> Result<(Self, Ring)> {
        let possible_cpus =
            aya::util::nr_cpus().map_err(|(path, error)| anyhow!("{path}: {error}"))?;
        let ring_bytes =
            (RING_BYTES_PER_CPU * cpus::online()?.len().clamp(4, 64) as u32).next_power_of_two();
        let namespace = std::fs::metadata("/proc/self/ns/pid")
            .context("/proc does not belong to this pid namespace: mount it anew")?
            .ino();
        let settings = Settings {
            pid_namespace_inode: if namespace == INITIAL_PID_NAMESPACE {
                0
            } else {
                namespace as u32
            },
            loader_pid: std::process::id(),
            counters: counters.len() as u32,
            counts_faults: counters.iter().chain(event).any(Event::is_page_faults).into(),
            ring_wake_bytes: ring_bytes / 4,
            is_verbose: crate::verbose::is_on().into(),
            kernel: btf::kernel_offsets()?,
        };
        let mut ebpf = EbpfLoader::new()
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .map_max_entries("RING", ring_bytes)
            .map_max_entries("SCRATCH", SCRATCHES_PER_CPU * possible_cpus as u32)
            .load(PROGRAMS)
            .context("the kernel refuses the eBPF maps; `trace4j doctor` says what it lacks")?;
        verify(ebpf.programs_mut().filter(|(name, _)| event.is_some() || *name != "on_event"))?;
        let log = KernelLog::new(&mut ebpf)?;
        let mut take = |name: &str| ebpf.take_map(name).with_context(|| format!("no map {name}"));
        let mut counted = Vec::new();
        for (index, counter) in counters.iter().enumerate() {
            let Map::PerfEventArray(data) = take(&format!("COUNTER_{index}"))? else {
                bail!("no map for counter {index}");
            };
            // aya's own type can only open output buffers; the update is the same as an array's.
            counted.push((counter.clone(), Map::Array(data).try_into()?));
        }
        let ring = take("RING")?.try_into()?;
        let kernel = Self {
            tables: Tables::map([
                take("JVMS")?,
                take("THREADS")?,
                take("THREAD_INDEX")?,
                take("WINDOWS")?,
                take("WORKS")?,
                take("PATROL")?,
            ])?,
            pids: take("PIDS")?.try_into()?,
            lost: take("LOST")?.try_into()?,
            meters: take("METER")?.try_into()?,
            log,
            ebpf,
            _warm_task_events: events::keep_task_events_warm()?,
            cpus: Cpus::new(counted)?,
            without: Without::default(),
            links: Links::default(),
        };
        Ok((kernel, ring))
    }

    pub fn open_samplers(&mut self, period_ns: u64, event: Option<&Event>) -> Result<()> {
        let event = event.map(|event| anyhow::Ok((event.clone(), self.program("on_event")?)));
        self.cpus.open_samplers(period_ns, self.program("on_clock")?, event.transpose()?)
    }

    pub fn start_sampling(&mut self) -> Result<()> {
        self.set_watching_switches(!self.without.slow_calls)?;
        self.cpus.set_sampling(!self.without.samples)
    }

    pub fn stop_sampling(&mut self) -> Result<()> {
        self.set_watching_switches(false)?;
        self.cpus.set_sampling(false)
    }

    fn program(&self, name: &str) -> Result<RawFd> {
        let program = self.ebpf.program(name).with_context(|| format!("no program {name}"))?;
        Ok(<&PerfEvent>::try_from(program)?.fd()?.as_fd().as_raw_fd())
    }

    pub fn follow(&mut self, pid: u32, jvm_index: u32) -> Result<()> {
        Ok(self.pids.insert(pid, jvm_index, 0)?)
    }

    pub fn unfollow(&mut self, pid: u32) {
        // It fails only for a pid that is not followed.
        let _ = self.pids.remove(&pid);
    }

    /// How many records the ring has had no room for, in all.
    pub fn lost_records(&mut self) -> u64 {
        self.log.flush();
        self.lost.get(&0, 0).map_or(0, |counts| counts.iter().sum())
    }

    /// The time that the tracepoints' programs have taken on all CPUs, apart from walking stacks,
    /// and that of the patrol through what they note.
    pub fn tracepoints_ns(&self) -> u64 {
        let total_ns = |words| bytemuck::cast::<_, Meter>(words).total_ns;
        let meters = self.meters.get(&0, 0);
        self.tables.patrol_ns() + meters.map_or(0, |it| it.iter().copied().map(total_ns).sum())
    }
}

/// Loads the programs in parallel, since the verifier takes most of the start-up time.
fn verify<'a>(programs: impl Iterator<Item = (&'a str, &'a mut Program)>) -> Result<()> {
    let refused = |name| format!("the kernel refuses the eBPF program {name}");
    let mut tracepoints = Vec::new();
    std::thread::scope(|scope| {
        let mut loads = Vec::new();
        for (name, program) in programs {
            match program {
                Program::PerfEvent(program) => {
                    loads.push(scope.spawn(move || program.load().with_context(|| refused(name))));
                }
                other => tracepoints.push((name, <&mut BtfTracePoint>::try_from(other)?)),
            }
        }
        // Parsing BTF on this thread reuses the heap that the first parse left free.
        let types = Btf::from_sys_fs()?;
        for (name, program) in tracepoints {
            let found = TRACEPOINTS.into_iter().find(|(known, _)| *known == name);
            let (_, tracepoint) = found.with_context(|| format!("{name} has no tracepoint"))?;
            program.load(tracepoint, &types).with_context(|| refused(name))?;
        }
        loads
            .into_iter()
            .try_for_each(|load| load.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn check_privilege() -> Result<()> {
    let held = Capabilities::effective()?;
    if held.allow(Capability::Bpf) && held.allow(Capability::Perfmon) {
        return Ok(());
    }
    bail!("tracing needs root (or CAP_BPF, CAP_PERFMON and CAP_SYS_PTRACE): run it with sudo")
}
