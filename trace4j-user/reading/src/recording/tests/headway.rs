//! Counts that rest on what threads allocate, and on the samples right after their idle sleeps.

use super::*;

const SAMPLES: u64 = 2_000;
const BYTES_PER_CALL: u64 = 1_700;

/// A pool of four threads. While `S.serve` is in use, it has half of their samples.
#[derive(Clone, Copy)]
struct Pool {
    call_ns: u64,
    timed_call_ns: u64,
    /// What the pool allocates, over what its windows suggest.
    allocation_factor: f64,
    idle_sleeps_per_window: u32,
    /// `S.serve` is in use for this first part of the time.
    used_share: f64,
    /// Of its samples, those in long calls that no window meets.
    long_share: f64,
    /// What each window finds when it opens.
    in_progress: Option<InProgress>,
}

/// Its requests work in the kernel, and take longer when they are timed.
const SLOWED: Pool = Pool {
    call_ns: 8 * US,
    timed_call_ns: 13 * US,
    allocation_factor: 1.0,
    idle_sleeps_per_window: 8,
    used_share: 1.0,
    long_share: 0.0,
    in_progress: None,
};

impl Pool {
    /// The count, and the ends of its interval, each over the truth.
    fn counted(self) -> [f64; 3] {
        let (mut made, mut random) = (Synthetic::new(), fastrand::Rng::with_seed(1));
        let threads = [0, 1, 2, 3].map(|index| made.use_thread(&format!("worker-{index}")));
        let calls_per_sample = 0.5 * (1.0 - self.long_share) * (10 * MS / self.call_ns) as f64;
        let kib = calls_per_sample * BYTES_PER_CALL as f64 * self.allocation_factor / 1024.0;
        let used_samples = (self.used_share * SAMPLES as f64) as u64;
        for index in 0..SAMPLES {
            let time_ns = START_NS + index * 10 * MS;
            made.thread = threads[index as usize % threads.len()];
            let serves = index < used_samples && random.bool();
            let sample = made.sample(time_ns, if serves { "S.serve;[kernel]" } else { "S.other" });
            let context = SampleContext {
                is_early: Some(!serves || random.f64() >= self.long_share),
                allocated_kib: (index >= 4).then_some(kib as u32),
            };
            made.writer.push_sample(sample, context);
        }
        for index in 0..20 {
            self.add_window(&mut made, START_NS + index * used_samples / 20 * 10 * MS);
        }
        let (jvm, method) = (made.jvm, made.method("S.serve"));
        let count = made.open().trace.estimate(jvm, method);
        [count.calls, count.low, count.high].map(|it| it / calls_per_sample / used_samples as f64)
    }

    fn add_window(self, made: &mut Synthetic, open_ns: u64) {
        let call =
            |index: u64| made.call("S.serve", open_ns + index * 200 * US, self.timed_call_ns);
        let calls = (0..16).map(call).collect();
        let (selection, trap_cost_ns) = (Selection::Sampled, 8_000);
        let window = Window { selection, trap_cost_ns, ..made.window_of(calls) };
        let span = Some(CallSpan {
            allocated_bytes: Some(15 * BYTES_PER_CALL),
            idle_sleeps: self.idle_sleeps_per_window,
            early_cpu_ns: 16 * self.timed_call_ns,
        });
        made.writer.push_drawn(
            window,
            Draw { span, in_progress: self.in_progress, ..Draw::new(Trigger::Sample, 0.05, 1.0) },
        );
    }
}

#[test]
fn a_request_that_timing_slows_is_counted_by_what_it_allocates() {
    let [count, ..] = SLOWED.counted();
    assert!((0.92..1.05).contains(&count), "{count}");
}

#[test]
fn windows_inside_one_task_say_nothing_of_allocation() {
    let in_loop = Pool { idle_sleeps_per_window: 0, ..SLOWED };
    assert_eq!(in_loop.counted(), Pool { allocation_factor: 1.5, ..in_loop }.counted());
}

#[test]
fn allocation_moves_no_end_of_an_interval() {
    let [_, low, high] = Pool { idle_sleeps_per_window: 0, ..SLOWED }.counted();
    for allocation_factor in [0.1, 0.7, 1.0, 1.5, 10.0] {
        let [count, own_low, own_high] = Pool { allocation_factor, ..SLOWED }.counted();
        assert!((own_low / low - 1.0).abs() + (own_high / high - 1.0).abs() < 1e-6);
        assert!(low <= count.min(1.0) && count.max(1.0) <= high, "{count}: {low} to {high}");
    }
}

#[test]
fn what_is_allocated_in_other_phases_adds_no_calls() {
    let [count, ..] = Pool { used_share: 0.75, ..SLOWED }.counted();
    assert!((0.85..1.05).contains(&count), "{count}");
}

#[test]
fn late_samples_show_long_calls_that_no_window_met() {
    let (call_ns, long_share) = (100 * US, 0.45);
    let pool =
        Pool { call_ns, timed_call_ns: call_ns, long_share, idle_sleeps_per_window: 0, ..SLOWED };
    let [count, low, high] = pool.counted();
    assert!((0.9..1.1).contains(&count) && low < 1.0 && 1.0 < high, "{count}: {low} to {high}");
}

#[test]
fn late_samples_widen_a_count_even_if_no_window_opened_in_a_long_call() {
    let (call_ns, long_share) = (30 * US, 0.45);
    let pool =
        Pool { call_ns, timed_call_ns: call_ns, long_share, idle_sleeps_per_window: 0, ..SLOWED };
    let [count, low, high] = Pool { in_progress: Some(InProgress::default()), ..pool }.counted();
    assert!(low < 1.0, "{count}: {low} to {high}");
}
