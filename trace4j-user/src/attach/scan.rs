//! Finds JVMs as they start.
//!
//! A JVM creates threads after it has mapped libjvm, and the kernel says which id it gave out last.
//! So only processes with new threads are checked, and an idle host costs one read a period.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use nix::unistd::{Pid, getpgid};
use rustc_hash::FxHashMap;

use super::follow::Context;
use super::jvm::libjvm_base;
use super::launch::Family;
use super::process::{Process, Status};
use super::waiter::any_ready;
use crate::allowance::Allowance;
use crate::capture::thread_cpu_ns;

const HOST_PERIOD: Duration = Duration::from_millis(100);

/// A command's JVMs may be short-lived, and are what the user came for.
const COMMAND_PERIOD: Duration = Duration::from_millis(10);

/// A full scan finds JVMs that were missed, as when a check ran out of descriptors.
const FULL_SCAN_PERIOD: Duration = Duration::from_secs(300);

/// The period where the last id is unknown, as when LXCFS replaces `/proc/loadavg`.
const BLIND_SCAN_PERIOD: Duration = Duration::from_secs(1);

/// With more new ids than this, listing the processes is quicker.
const MAX_NEW_IDS: u32 = 1000;

/// A process that keeps creating threads without being a JVM is checked with exponential backoff.
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// Each new id costs a read, so scans are rarer where threads start all the time. They may take
/// this much CPU time at once, and then a tenth of the default budget.
const BURST_CPU_NS: f64 = 200e6;
const CPU_NS_PER_SECOND: f64 = 1e6;

/// A JVM that lives this long is found whatever that costs.
const LONGEST_HOST_PERIOD: Duration = Duration::from_secs(2);
const LONGEST_COMMAND_PERIOD: Duration = Duration::from_millis(100);

pub fn all_pids() -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn is_the_kernels(file: &File) -> bool {
    fstatfs(file).is_ok_and(|system| system.filesystem_type() == PROC_SUPER_MAGIC)
}

fn last_id(loadavg: &File) -> Option<u32> {
    let mut line = [0; 128];
    let length = loadavg.read_at(&mut line, 0).ok()?;
    str::from_utf8(&line[..length]).ok()?.split_whitespace().last()?.parse().ok()
}

/// Most new threads have ended by the next scan, which this learns far sooner than `/proc` tells it.
fn is_alive(id: &u32) -> bool {
    getpgid(Some(Pid::from_raw(*id as i32))) != Err(Errno::ESRCH)
}

/// The process of a thread, if it has several. A JVM's child has one until it runs its program.
pub fn threaded_process(id: u32) -> Option<u32> {
    let status = Status::of(id).ok().filter(|status| status.number("Threads") > Some(1))?;
    status.number("Tgid").filter(|pid| *pid != std::process::id())
}

/// The process, if it has loaded a JVM of any kind.
pub fn open_if_jvm(pid: u32) -> Option<Process> {
    let process = Process::open(pid).ok()?;
    (!matches!(libjvm_base(&process.maps().ok()?), Ok(None))).then_some(process)
}

struct Candidate {
    /// Even reading a memory map can hang, so the check runs on the follower's thread.
    follower: Option<JoinHandle<()>>,
    has_new_threads: bool,
    next_poll: Instant,
    backoff: Duration,
}

/// Starts a follower for every JVM, or every one of `family`, until the tracer detaches.
pub fn run(context: &Arc<Context>, family: Option<Family>) {
    let (period, longest_period) = match family {
        Some(_) => (COMMAND_PERIOD, LONGEST_COMMAND_PERIOD),
        None => (HOST_PERIOD, LONGEST_HOST_PERIOD),
    };
    let loadavg = File::open("/proc/loadavg").ok().filter(is_the_kernels);
    let full_scan_period = if loadavg.is_some() { FULL_SCAN_PERIOD } else { BLIND_SCAN_PERIOD };
    let mut candidates = FxHashMap::<u32, Candidate>::default();
    let (mut seen_id, mut next_full_scan) = (0, Instant::now());
    let (mut allowance, mut cpu_ns) = (Allowance::new(BURST_CPU_NS, CPU_NS_PER_SECOND), 0);
    loop {
        let (newest_id, now) = (loadavg.as_ref().and_then(last_id).unwrap_or(0), Instant::now());
        let ids = if now >= next_full_scan || newest_id.wrapping_sub(seen_id) > MAX_NEW_IDS {
            next_full_scan = now + full_scan_period;
            all_pids()
        } else {
            (seen_id + 1..=newest_id).collect()
        };
        seen_id = newest_id;
        for pid in ids.into_iter().filter(is_alive).filter_map(threaded_process) {
            let new = Candidate {
                follower: None,
                has_new_threads: true,
                next_poll: now,
                backoff: period,
            };
            candidates.entry(pid).or_insert(new).has_new_threads = true;
        }
        candidates.retain(|&pid, candidate| {
            candidate.follower.take_if(|follower| follower.is_finished());
            if candidate.follower.is_none()
                && candidate.has_new_threads
                && now >= candidate.next_poll
            {
                candidate.follower =
                    context.spawn(move |context| follow_if_jvm(context, pid, family)).ok();
                candidate.has_new_threads = candidate.follower.is_none();
                candidate.next_poll = now + candidate.backoff;
                candidate.backoff = (candidate.backoff * 2).min(MAX_BACKOFF);
            }
            candidate.follower.is_some() || now < candidate.next_poll + MAX_BACKOFF
        });
        let before_ns = std::mem::replace(&mut cpu_ns, thread_cpu_ns());
        let most_ns = CPU_NS_PER_SECOND * longest_period.as_secs_f64();
        let repaying = allowance.spend(most_ns.min((cpu_ns - before_ns) as f64), Instant::now());
        if any_ready(&[context.detach.as_fd()], period.max(repaying)) {
            return;
        }
    }
}

fn follow_if_jvm(context: &Context, pid: u32, family: Option<Family>) {
    if family.is_none_or(|family| family.includes(pid))
        && let Some(process) = open_if_jvm(pid)
    {
        context.follow(&process);
    }
}
