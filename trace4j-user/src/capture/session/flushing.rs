//! Closes each second's accounts, and writes out and rotates the recording.

use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::Session;
use crate::attach::Watcher;
use crate::capture::shared_costs::Interval;
use crate::capture::timer::Timer;
use crate::capture::traced::Traced;
use crate::capture::{Next, Output, Status, host, losses, now_ns, own_cpu_ns};
use crate::recording::{Header, Loss, OtherCosts, Progress, Record, Writer};

/// The rest of the host's budget is for slow calls and samples, which come first.
const MOST_WITHHELD_OF_HOST: f64 = 0.5;

/// An output that goes on after a failed write gets one more try.
pub fn begin_file(
    output: &mut dyn Output,
    opened: Option<File>,
    header: &Header,
) -> Result<Writer> {
    match Writer::new(opened.map_or_else(|| output.open(), Ok)?, header.clone()) {
        Ok(writer) => return Ok(writer),
        Err(error) => output.closed(Err(error))?,
    }
    Writer::new(output.open()?, header.clone()).context("cannot begin a file of the recording")
}

impl Session<'_> {
    pub(super) fn account_for(&mut self, traced: &mut Traced, ends_file: bool) {
        let (overhead, lost) = traced.flush(&mut self.shared, ends_file, now_ns());
        self.spent_ns += overhead.spent_ns();
        self.basis_ns += overhead.basis_ns();
        self.status.lost += lost;
        let is_starting = overhead.is_in_start_up(&traced.label.jvm);
        let agent_ns = traced.new_agent_cpu_ns();
        self.shared_costs.add_interval(Interval { overhead, agent_ns, is_starting });
    }

    fn charge_upkeep(&mut self, parts: &[OtherCosts], now_ns: u64) {
        let by_jvm = FxHashMap::from_iter(parts.iter().map(|costs| (costs.jvm, costs)));
        let mut withheld = 0.0;
        for traced in self.traced.values_mut() {
            let costs = by_jvm.get(&self.shared.sink.jvm(&traced.label));
            withheld += costs.map_or(0.0, |costs| traced.charge_upkeep(&self.shared, costs));
        }
        let most = MOST_WITHHELD_OF_HOST * self.shared.host.share();
        self.shared.host.withhold(withheld.min(most), self.shared.unpaused(now_ns));
        if let Some(share) = self.shared_costs.overhead_after_start_up() {
            self.output.note_overhead(share);
        }
    }

    fn write_out(&mut self, ends_file: bool) -> io::Result<()> {
        let mut traced = std::mem::take(&mut self.traced);
        traced.values_mut().for_each(|traced| self.account_for(traced, ends_file));
        self.traced = traced;
        self.shared.kernel.end_unused_wakings(now_ns());
        let lost_records = self.shared.kernel.lost_records();
        let count = lost_records - std::mem::replace(&mut self.lost_records, lost_records);
        let (time_ns, tracepoints_ns) = (now_ns(), self.shared.kernel.tracepoints_ns());
        let (loader_cpu_ns, parts) = self.shared_costs.divide(own_cpu_ns(), tracepoints_ns);
        self.charge_upkeep(&parts, time_ns);
        let sink = &mut self.shared.sink;
        sink.write_origins(&self.shared.paths.origins);
        if count != 0 {
            sink.push(Record::Loss(Loss { jvm: None, reason: losses::RING_FULL.into(), count }));
        }
        parts.into_iter().for_each(|costs| sink.other_costs(costs));
        sink.push(Record::Progress(Progress { time_ns, loader_cpu_ns }));
        if ends_file {
            sink.push(Record::End);
        }
        let written = sink.flush();
        self.status = Status {
            elapsed: Duration::from_nanos(time_ns - self.shared.run_start_ns),
            file_bytes: sink.file_bytes(),
            jvms: self.traced.len(),
            samples: sink.samples,
            invocations: sink.invocations,
            lost: self.status.lost + count,
            overhead: self.spent_ns as f64 / self.basis_ns.max(1) as f64,
        };
        written
    }

    pub(super) async fn flush(&mut self, watcher: &mut Watcher, timer: &Timer) -> Result<Next> {
        for text in self.shared.kernel.cpus.review() {
            self.note(None, text);
        }
        let written = match self.write_out(false).map(|()| self.output.flushed(&self.status)) {
            Ok(Next::Rotate) => {
                self.call_roll(watcher, timer).await?;
                self.write_out(true)
            }
            Ok(next) => return Ok(next),
            Err(error) => Err(error),
        };
        self.output.closed(written)?;
        let file = self.shared.sink.file;
        self.traced.values_mut().for_each(|traced| traced.forget_unused(file, now_ns()));
        self.shared.paths.forget_unused(file);
        let header = host::header_of_next_file(&self.shared.header)?;
        self.shared.sink.next_file(begin_file(self.output, None, &header)?);
        Ok(Next::Continue)
    }

    pub(super) fn finish(&mut self) -> Result<()> {
        self.shared.is_ending = true;
        self.end_jvms(&self.traced.keys().copied().collect::<Vec<_>>());
        self.shared.kernel.stop_sampling()?;
        for (pattern, mut near) in std::mem::take(&mut self.unmatched)
            .into_iter()
            .filter(|_| self.jvms_traced > 0)
            .collect::<Vec<_>>()
        {
            near.dedup();
            let nearest = if near.is_empty() {
                String::new()
            } else {
                format!("; nearest: {}", near.join(", "))
            };
            self.note(
                None,
                format!("warning: --method {pattern} matches no loaded method{nearest}"),
            );
        }
        let written = self.write_out(true);
        self.output.closed(written)
    }
}
