//! Turns a thread's headway at its samples and calls into what the counts of calls rest on.

use trace4j_ebpf::records::Headway;

use crate::recording::{CallSpan, EARLY_NS, SampleContext};

/// No thread allocates faster. A count that seems to was read while the JVM replaced its buffer.
const MAX_BYTES_PER_NS: u64 = 32;

#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub time_ns: u64,
    pub headway: Headway,
}

impl Reading {
    fn bytes_since(self, earlier: Self) -> Option<u64> {
        let most_bytes = MAX_BYTES_PER_NS * self.time_ns.checked_sub(earlier.time_ns)?;
        let bytes = self.headway.allocated_bytes.checked_sub(earlier.headway.allocated_bytes)?;
        (earlier.headway.allocated_bytes != 0 && bytes <= most_bytes).then_some(bytes)
    }

    /// How much of the thread's early time is left, if the probes took so much of it.
    fn early_left_ns(self, probe_ns: u64) -> u64 {
        let left_ns = (EARLY_NS + probe_ns).saturating_sub(self.headway.busy_cpu_ns);
        if self.headway.woke_ns == 0 { 0 } else { left_ns }
    }

    /// For a sample, given its thread's previous one.
    pub fn context(self, previous: Self) -> SampleContext {
        // The remainder is carried over, so that small steps add up.
        let carried_bytes = previous.headway.allocated_bytes % 1024;
        let kib = self.bytes_since(previous).map(|bytes| (bytes + carried_bytes) / 1024);
        SampleContext {
            is_early: (self.headway.woke_ns != 0).then(|| self.early_left_ns(0) != 0),
            allocated_kib: kib.and_then(|kib| kib.try_into().ok()),
        }
    }
}

/// Each call has the reading at its start, and its CPU time.
pub fn span_of(calls: &[(Reading, u64)], probe_ns_per_call: u64) -> Option<CallSpan> {
    let allocated_bytes = calls.last()?.0.bytes_since(calls[0].0);
    let stretches = || calls.chunk_by(|a, b| a.0.headway.woke_ns == b.0.headway.woke_ns);
    let early_ns = |(earlier_calls, (reading, cpu_ns)): (u64, &(Reading, u64))| {
        reading.early_left_ns(earlier_calls * probe_ns_per_call).min(*cpu_ns)
    };
    Some(CallSpan {
        allocated_bytes,
        idle_sleeps: stretches().count() as u32 - 1,
        early_cpu_ns: stretches().flat_map(|calls| (0..).zip(calls)).map(early_ns).sum(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::{MS, US};

    fn steps_kib(counts: &[u64]) -> Vec<Option<u32>> {
        let read = |(tick, &allocated_bytes): (u64, &u64)| Reading {
            time_ns: tick * 10 * MS,
            headway: Headway { allocated_bytes, ..Headway::default() },
        };
        let readings = Vec::from_iter((0..).zip(counts).map(read));
        readings.windows(2).map(|pair| pair[1].context(pair[0]).allocated_kib).collect()
    }

    #[test]
    fn small_steps_add_up() {
        assert_eq!(steps_kib(&[0, 100, 700, 1_300, 2_100]), [None, Some(0), Some(1), Some(1)]);
    }

    #[test]
    fn a_count_with_a_heap_address_in_it_is_left_out() {
        assert_eq!(steps_kib(&[1_024, 0x7_0000_0000, 4_096, 5_120]), [None, None, Some(1)]);
    }

    #[test]
    fn early_time_is_that_without_the_probes() {
        // Calls of 200 µs, to which the probes add 50: four after one sleep, and one after the next.
        let call = |woke_ns, index: u64| {
            let busy_cpu_ns = index * 250 * US;
            let time_ns = woke_ns + busy_cpu_ns;
            let headway = Headway { allocated_bytes: time_ns / US, woke_ns, busy_cpu_ns };
            (Reading { time_ns, headway }, 200 * US)
        };
        let calls = [call(MS, 0), call(MS, 1), call(MS, 2), call(MS, 3), call(5 * MS, 0)];
        let span =
            CallSpan { allocated_bytes: Some(4_000), idle_sleeps: 1, early_cpu_ns: 700 * US };
        assert_eq!(span_of(&calls, 50 * US), Some(span));
    }
}
