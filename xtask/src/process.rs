//! Child processes that end with the benchmark, and what `/proc` says about them.

use std::collections::BTreeMap;
use std::fs;
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Killed on drop.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| format!("cannot start {command:?}"))?))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&mut self, signal: i32) -> Result<()> {
        if self.0.try_wait()?.is_none() {
            // SAFETY: `kill` touches no memory, and the pid is ours until we have waited for it.
            unsafe { libc::kill(self.pid() as i32, signal) };
        }
        Ok(())
    }

    /// Ends it as Ctrl-C would.
    pub fn interrupt(mut self) -> Result<ExitStatus> {
        self.signal(libc::SIGINT)?;
        Ok(self.0.wait()?)
    }

    /// Of all its threads, those that have ended included.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut clock = 0;
        // SAFETY: the pointer is to a live local.
        let error = unsafe { libc::clock_getcpuclockid(self.pid() as i32, &mut clock) };
        ensure!(error == 0, "process {} has ended", self.pid());
        Ok(read_clock(clock))
    }

    /// Of its threads with this name.
    pub fn thread_cpu_time(&self, name: &str) -> Duration {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).into_iter().flatten();
        let time_ns = |task: fs::DirEntry| {
            let read = |file| fs::read_to_string(task.path().join(file)).ok();
            (read("comm")?.trim_end() == name).then_some(())?;
            read("schedstat")?.split_whitespace().next()?.parse::<u64>().ok()
        };
        Duration::from_nanos(tasks.flatten().filter_map(time_ns).sum())
    }

    /// A size from `/proc/PID/status`, such as `VmRSS`, in millions of bytes.
    pub fn megabytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        Ok(number_after(&status, field).with_context(|| format!("no {field}"))? * 1024e-6)
    }

    /// What the kernel holds for its eBPF maps and programs.
    pub fn ebpf_megabytes(&self) -> f64 {
        let infos = fs::read_dir(format!("/proc/{}/fdinfo", self.pid())).into_iter().flatten();
        let infos = infos.flatten().flat_map(|entry| fs::read_to_string(entry.path()));
        // Several descriptors can name one object.
        let by_id: BTreeMap<_, _> = infos
            .filter_map(|info| {
                let id = info
                    .lines()
                    .find(|it| it.starts_with("map_id") || it.starts_with("prog_id"))?;
                Some((id.to_owned(), number_after(&info, "memlock")?))
            })
            .collect();
        by_id.values().sum::<f64>() * 1e-6
    }

    pub fn has_perf_event(&self) -> bool {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid())).into_iter().flatten();
        let mut targets = entries.flatten().flat_map(|entry| fs::read_link(entry.path()));
        targets.any(|target| target.as_os_str() == "anon_inode:[perf_event]")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only where it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn number_after(text: &str, field: &str) -> Option<f64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Now, on the clock of recordings and of `System.nanoTime()`.
pub fn monotonic_ns() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC).as_nanos() as u64
}

fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
