//! Wakes the event loop at a time of the monotonic clock.
//!
//! Tokio's timers wake twice for a sleep of over 64 ms, and every wake-up takes a busy host's CPU
//! from a JVM.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use anyhow::Result;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::now_ns;

pub struct Timer {
    /// Dropped first.
    readiness: AsyncFd<RawFd>,
    timer: TimerFd,
}

impl Timer {
    pub fn new() -> Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let descriptor = timer.as_fd().as_raw_fd();
        // SAFETY: `timer` keeps the descriptor open for as long as this is in use.
        let readiness = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Self { readiness, timer })
    }

    /// Cancel-safe.
    pub async fn sleep_until(&self, time_ns: u64) -> Result<()> {
        let time = Expiration::OneShot(Duration::from_nanos(time_ns.max(1)).into());
        self.timer.set(time, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
        loop {
            // It may be ready from a sleep that was cancelled.
            self.readiness.readable().await?.clear_ready();
            if now_ns() >= time_ns {
                return Ok(());
            }
        }
    }
}
