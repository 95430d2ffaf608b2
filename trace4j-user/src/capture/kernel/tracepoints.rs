//! Attaches the programs to the scheduler's tracepoints.
//!
//! `sched_waking` matters only to a call that is being followed, and even a program that returns
//! at once slows every wake-up on the host. So it is attached only while calls are followed.

use anyhow::{Context, Result};
use aya::programs::BtfTracePoint;
use aya::programs::tp_btf::BtfTracePointLink;

use super::Kernel;

/// A program, and its tracepoint.
type Tracepoint = (&'static str, &'static str);

const SWITCH: Tracepoint = ("on_switch", "sched_switch");
const WAKING: Tracepoint = ("on_waking", "sched_waking");
pub(super) const TRACEPOINTS: [Tracepoint; 2] = [SWITCH, WAKING];

/// Attaching interrupts every CPU, so it must not happen at every slow call.
const LINGER_NS: u64 = 2_000_000_000;

/// A program is detached when its link is dropped.
#[derive(Default)]
pub(super) struct Links {
    switch: Option<BtfTracePointLink>,
    waking: Option<BtfTracePointLink>,
    followed_ns: u64,
}

impl Kernel {
    pub(super) fn set_watching_switches(&mut self, is_on: bool) -> Result<()> {
        self.links.switch = is_on.then(|| self.attach(SWITCH)).transpose()?;
        self.links.waking = None;
        Ok(())
    }

    /// Call this when a call begins to be followed, and every second for as long as it is.
    pub fn watch_wakings(&mut self, now_ns: u64) -> Result<()> {
        self.links.followed_ns = now_ns;
        if self.links.waking.is_none() && self.links.switch.is_some() {
            self.links.waking = Some(self.attach(WAKING)?);
        }
        Ok(())
    }

    pub fn end_unused_wakings(&mut self, now_ns: u64) {
        self.links.waking.take_if(|_| now_ns > self.links.followed_ns + LINGER_NS);
    }

    fn attach(&mut self, (name, tracepoint): Tracepoint) -> Result<BtfTracePointLink> {
        let program = self.ebpf.program_mut(name).with_context(|| format!("no program {name}"))?;
        let program = <&mut BtfTracePoint>::try_from(program)?;
        let link = program.attach().with_context(|| format!("cannot attach to {tracepoint}"))?;
        Ok(program.take_link(link)?)
    }
}
