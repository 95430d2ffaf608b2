//! What tracing has taken from one JVM, beside what the JVM has used itself.

use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::Process;

use super::clock_ns;
use crate::recording::Overhead;

const CPU_READING_INTERVAL_NS: u64 = 250_000_000;

pub struct Ledger {
    pub spent: Overhead,
    /// How many cores the JVM has lately kept busy.
    pub busy_cores: f64,
    pid: i32,
    cpu_clock: Option<ClockId>,
    cpu_ns: u64,
    cpu_read_ns: u64,
    page_faults: Option<u64>,
    interval_start_ns: u64,
    /// Each with its CPU time at the last reading.
    agent_threads: Vec<(u32, u64)>,
    /// What they used before that reading, and is still to be reported.
    agent_cpu_ns: u64,
}

/// The clocks at the start of a pause.
pub struct Paused {
    jvm_cpu_ns: u64,
    agent_cpu_ns: u64,
}

impl Ledger {
    pub fn new(pid: u32, now_ns: u64) -> Self {
        let cpu_clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).ok();
        Self {
            spent: Overhead::default(),
            busy_cores: 0.0,
            pid: pid as i32,
            cpu_clock,
            cpu_ns: cpu_clock.and_then(clock_ns).unwrap_or(0),
            cpu_read_ns: now_ns,
            page_faults: None,
            interval_start_ns: now_ns,
            agent_threads: Vec::new(),
            agent_cpu_ns: 0,
        }
    }

    pub fn follow_cpu(&mut self, now_ns: u64) {
        if now_ns >= self.cpu_read_ns + CPU_READING_INTERVAL_NS {
            self.read_cpu(now_ns);
        }
    }

    fn jvm_cpu_ns(&self) -> u64 {
        self.cpu_clock.and_then(clock_ns).unwrap_or(self.cpu_ns)
    }

    /// The JVM's page faults since the last call.
    pub fn new_page_faults(&mut self) -> Option<u64> {
        let stat = Process::new(self.pid).and_then(|process| process.stat()).ok()?;
        let faults = stat.minflt + stat.majflt;
        faults.checked_sub(self.page_faults.replace(faults)?)
    }

    pub fn add_agent_thread(&mut self, tid: u32) {
        self.agent_threads.extend(thread_cpu_ns(self.pid, tid).map(|cpu_ns| (tid, cpu_ns)));
    }

    /// The CPU time of the agent's thread since the last call.
    pub fn new_agent_cpu_ns(&mut self) -> u64 {
        let mut used_ns = std::mem::take(&mut self.agent_cpu_ns);
        self.agent_threads.retain_mut(|(tid, before_ns)| {
            let Some(cpu_ns) = thread_cpu_ns(self.pid, *tid) else { return false };
            used_ns += cpu_ns.saturating_sub(std::mem::replace(before_ns, cpu_ns));
            true
        });
        used_ns
    }

    pub fn pause(&mut self) -> Paused {
        Paused { jvm_cpu_ns: self.jvm_cpu_ns(), agent_cpu_ns: self.new_agent_cpu_ns() }
    }

    /// Leaves out a pause.
    pub fn skip(&mut self, paused_ns: u64, at_start: Paused) {
        self.cpu_ns += self.jvm_cpu_ns().saturating_sub(at_start.jvm_cpu_ns);
        self.new_agent_cpu_ns();
        self.agent_cpu_ns = at_start.agent_cpu_ns;
        self.cpu_read_ns += paused_ns;
        self.interval_start_ns += paused_ns;
    }

    fn read_cpu(&mut self, now_ns: u64) {
        let cpu_ns = self.jvm_cpu_ns();
        let used_ns = cpu_ns.saturating_sub(std::mem::replace(&mut self.cpu_ns, cpu_ns));
        let passed_ns = now_ns.saturating_sub(std::mem::replace(&mut self.cpu_read_ns, now_ns));
        self.spent.jvm_cpu_ns += used_ns;
        // CPU time advances in steps, which over a short time would look like many cores.
        if passed_ns >= CPU_READING_INTERVAL_NS / 2 {
            self.busy_cores = used_ns as f64 / passed_ns as f64;
        }
    }

    /// What was spent since the last call. Its `jvm` is left to the caller.
    pub fn close_interval(&mut self, now_ns: u64) -> Overhead {
        self.read_cpu(now_ns);
        let interval_ns = now_ns - std::mem::replace(&mut self.interval_start_ns, now_ns);
        Overhead { end_ns: now_ns, interval_ns, ..std::mem::take(&mut self.spent) }
    }
}

fn thread_cpu_ns(pid: i32, tid: u32) -> Option<u64> {
    let task = Process::new(pid).and_then(|process| process.task_from_tid(tid as i32));
    Some(task.and_then(|task| task.schedstat()).ok()?.sum_exec_runtime)
}
