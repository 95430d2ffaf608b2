//! Lets the benchmark switch tracing off and on many times a second, which a noisy host needs to
//! show a slowdown of 1%.
//!
//! A pause freezes everything, and moves every deadline by its length. Work that it finished early,
//! or that fell due at its end, would be done while the benchmark is not measuring.

use std::io::{self, Write};

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::now_ns;
use super::shared::Shared;
use super::traced::Traced;

pub const WARNING: &str = "warning: with --pausable, times and counts are not to be trusted";

pub struct Switch(Option<Signal>);

impl Switch {
    pub fn new(is_pausable: bool) -> io::Result<Self> {
        is_pausable.then(|| signal(SignalKind::user_defined1())).transpose().map(Self)
    }

    /// Cancel-safe. `None` if there is no switch.
    pub async fn flipped(&mut self) -> Option<()> {
        self.0.as_mut()?.recv().await
    }

    /// Returns at the next flip, with the length of the pause.
    pub async fn pause(&mut self, shared: &mut Shared, jvms: &mut [&mut Traced]) -> Result<u64> {
        let start_ns = now_ns();
        let at_start =
            jvms.iter_mut().map(|jvm| jvm.pause(shared)).collect::<io::Result<Vec<_>>>()?;
        shared.kernel.stop_sampling()?;
        writeln!(io::stdout(), "paused")?;
        self.flipped().await;
        shared.kernel.start_sampling()?;
        let paused_ns = now_ns() - start_ns;
        shared.paused_ns += paused_ns;
        for (jvm, paused) in jvms.iter_mut().zip(at_start) {
            jvm.resume(&shared.kernel.tables, paused_ns, paused)?;
        }
        writeln!(io::stdout(), "resumed")?;
        Ok(paused_ns)
    }
}
