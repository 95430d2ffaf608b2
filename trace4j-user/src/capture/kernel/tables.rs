//! The tables that the loader shares with the programs, mapped into its memory.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Result, bail};
use aya::maps::Map;
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use trace4j_ebpf::layout::JvmLayout;
use trace4j_ebpf::patrol::{MAX_PATROLLED_WORKS, Patrol};
use trace4j_ebpf::tables::*;
use trace4j_ebpf::walk::JavaThread;
use trace4j_ebpf::window::{Plan, Status, Window};
use trace4j_ebpf::work::{Brief, IdlePlace, LoopFrame, ReturnWatch, Work};

/// An array map whose values the kernel may change at any moment.
struct Shared<T> {
    memory: MmapRaw,
    value: PhantomData<T>,
}

impl<T: Pod> Shared<T> {
    fn new(map: Map, values: usize) -> Result<Self> {
        let Map::Array(data) = map else { bail!("a shared table is not an array") };
        let memory = MmapOptions::new()
            .len(values * size_of::<T>())
            .map_raw(data.fd().as_fd().as_raw_fd())?;
        Ok(Self { memory, value: PhantomData })
    }

    fn field<F: Pod>(&self, index: u32, offset: usize) -> *mut F {
        let start = index as usize * size_of::<T>() + offset;
        assert!(
            start + size_of::<F>() <= self.memory.len() && start.is_multiple_of(align_of::<F>())
        );
        self.memory.as_mut_ptr().wrapping_add(start).cast()
    }

    fn read<F: Pod>(&self, index: u32, offset: usize) -> F {
        // SAFETY: `field` checks bounds and alignment, and any bytes are a valid `F`.
        unsafe { self.field::<F>(index, offset).read_volatile() }
    }

    fn write<F: Pod>(&self, index: u32, offset: usize, value: F) {
        // SAFETY: `field` checks bounds and alignment, and no reference points into the mapping.
        unsafe { self.field::<F>(index, offset).write_volatile(value) }
    }
}

/// Hands out the indices of a table. One that was just given back waits, in case a program on
/// another CPU is still using it; otherwise low ones are reused, to touch few pages.
struct Indices {
    next: u32,
    end: u32,
    free: VecDeque<u32>,
}

impl Indices {
    const MIN_FREE_BEFORE_REUSE: usize = 8;

    fn take(&mut self) -> Option<u32> {
        if self.free.len() > Self::MIN_FREE_BEFORE_REUSE || self.next == self.end {
            return self.free.pop_front();
        }
        self.next += 1;
        Some(self.next - 1)
    }
}

fn parts(probability: f64) -> u32 {
    (probability * f64::from(CERTAIN)) as u32
}

pub struct Tables {
    jvms: Shared<JvmEntry>,
    threads: Shared<ThreadEntry>,
    /// By tid.
    thread_index: Shared<u16>,
    windows: Shared<Window>,
    works: Shared<Work>,
    patrol: Shared<Patrol>,
    thread_indices: Indices,
    work_indices: Indices,
    jvm_indices: Indices,
    window_indices: Indices,
}

impl Tables {
    /// Has an empty layout; the loader's own thread belongs to it while it calibrates.
    pub const NO_JVM: u32 = 0;

    pub(super) fn map(
        [jvms, threads, thread_index, windows, works, patrol]: [Map; 6],
    ) -> Result<Self> {
        Ok(Self {
            jvms: Shared::new(jvms, MAX_JVMS as usize)?,
            threads: Shared::new(threads, MAX_THREADS as usize)?,
            thread_index: Shared::new(thread_index, MAX_TIDS as usize)?,
            windows: Shared::new(windows, MAX_WINDOWS as usize)?,
            works: Shared::new(works, MAX_WORKS as usize)?,
            patrol: Shared::new(patrol, 1)?,
            thread_indices: Indices { next: 0, end: MAX_THREADS, free: VecDeque::new() },
            work_indices: Indices { next: 0, end: MAX_WORKS, free: VecDeque::new() },
            jvm_indices: Indices { next: Self::NO_JVM + 1, end: MAX_JVMS, free: VecDeque::new() },
            window_indices: Indices { next: 0, end: MAX_WINDOWS, free: VecDeque::new() },
        })
    }

    pub fn add_jvm(
        &mut self,
        layout: JvmLayout,
        serial: u32,
        walk_allowance_ns: u32,
    ) -> Option<u32> {
        let index = self.jvm_indices.take()?;
        let entry = JvmEntry { layout, serial, walk_allowance_ns, ..JvmEntry::default() };
        self.jvms.write(index, 0, entry);
        Some(index)
    }

    pub fn remove_jvm(&mut self, index: u32) {
        self.jvm_indices.free.push_back(index);
    }

    pub fn set_window_probability(&self, jvm_index: u32, probability: f64, on_event: bool) {
        self.jvms.write(jvm_index, offset_of!(JvmEntry, event_opens_windows), u32::from(on_event));
        self.jvms.write(jvm_index, offset_of!(JvmEntry, window_probability), parts(probability));
    }

    pub fn set_window_probability_of_thread(&self, thread_index: u32, probability: f64) {
        let offset = offset_of!(ThreadEntry, window_probability);
        self.threads.write(thread_index, offset, parts(probability));
    }

    pub fn set_deadline(&self, window_index: u32, time_ns: u64) {
        self.windows.write(window_index, offset_of!(Window, plan.deadline_ns), time_ns);
    }

    /// Returns how many have been skipped in all, because the limit was reached.
    pub fn allow_event_samples(&self, jvm_index: u32, count: u32) -> u32 {
        self.jvms.write(jvm_index, offset_of!(JvmEntry, event_samples_left), count);
        self.jvms.read(jvm_index, offset_of!(JvmEntry, event_samples_skipped))
    }

    pub fn set_least_periods(&self, jvm_index: u32, periods: u32) {
        self.jvms.write(jvm_index, offset_of!(JvmEntry, least_periods), periods);
    }

    pub fn wake_for_new_code(&self, jvm_index: u32, wakes: bool) {
        self.jvms.write(jvm_index, offset_of!(JvmEntry, wakes_for_new_code), u32::from(wakes));
    }

    /// Returns the index of the entry; `None` if the table is full or has the thread already.
    pub fn add_thread(&mut self, tid: u32, jvm_index: u32, thread: &JavaThread) -> Option<u32> {
        if tid >= MAX_TIDS || self.thread_index.read::<u16>(tid, 0) != 0 {
            return None;
        }
        let index = self.thread_indices.take()?;
        let (java_thread, stack) = (thread.address, thread.stack);
        self.threads.write(
            index,
            0,
            ThreadEntry {
                tid,
                jvm_index,
                java_thread,
                stack,
                window_probability: CERTAIN,
                ..ThreadEntry::default()
            },
        );
        // Last, since it makes the entry visible.
        self.thread_index.write(tid, 0, index as u16 + 1);
        Some(index)
    }

    pub fn remove_thread(&mut self, thread_index: u32) {
        let tid = self.threads.read(thread_index, offset_of!(ThreadEntry, tid));
        self.thread_index.write(tid, 0, 0u16);
        self.thread_indices.free.push_back(thread_index);
    }

    pub fn add_window(&mut self, thread_index: u32, plan: Plan, waits_allowed: u32) -> Option<u32> {
        let index = self.window_indices.take()?;
        self.windows.write(index, 0, Window { plan, waits_allowed, ..Window::default() });
        self.threads.write(thread_index, offset_of!(ThreadEntry, window), index + 1);
        Some(index)
    }

    /// Returns the window as it was left.
    pub fn remove_window(&mut self, thread_index: u32, index: u32) -> Window {
        self.threads.write(thread_index, offset_of!(ThreadEntry, window), 0u32);
        self.window_indices.free.push_back(index);
        self.windows.read(index, 0)
    }

    pub fn window_status(&self, index: u32) -> Status {
        self.windows.read(index, offset_of!(Window, status))
    }

    pub fn request_stop(&self, index: u32) {
        self.windows.write(index, offset_of!(Window, stop_requested), 1u32);
    }

    pub fn allow_waits(&self, index: u32, in_all: u32) {
        self.windows.write(index, offset_of!(Window, waits_allowed), in_all);
    }
}

/// The table of each thread's current task.
impl Tables {
    pub fn add_work(&mut self, thread_index: u32, threshold_ns: u64) -> Option<u32> {
        let (index, mut work) = (self.work_indices.take()?, Work::default());
        work.orders.threshold_ns = threshold_ns;
        self.works.write(index, 0, work);
        self.threads.write(thread_index, offset_of!(ThreadEntry, work), index + 1);
        Some(index)
    }

    pub fn remove_work(&mut self, thread_index: Option<u32>, index: u32) {
        if let Some(thread_index) = thread_index {
            self.threads.write(thread_index, offset_of!(ThreadEntry, work), 0u32);
        }
        self.work_indices.free.push_back(index);
    }

    pub fn are_works_few(&self) -> bool {
        self.work_indices.next <= MAX_PATROLLED_WORKS
    }

    /// Has the kernel announce each task that reaches this age. `None` stops that.
    pub fn set_patrol(&self, age_ns: Option<u64>) {
        self.patrol.write(0, offset_of!(Patrol, work_count), u64::from(self.work_indices.next));
        self.patrol.write(0, offset_of!(Patrol, age_ns), age_ns.unwrap_or(0));
    }

    pub(super) fn patrol_ns(&self) -> u64 {
        self.patrol.read(0, offset_of!(Patrol, spent_ns))
    }

    pub fn work(&self, index: u32) -> Work {
        self.works.read(index, 0)
    }

    pub fn brief(&self, index: u32) -> Brief {
        self.works.read(index, offset_of!(Work, brief))
    }

    pub fn skipped_switches(&self, index: u32) -> u64 {
        self.works.read(index, offset_of!(Work, skipped_switches))
    }

    pub fn missed_tasks(&self, index: u32) -> u32 {
        self.works.read(index, offset_of!(Work, missed))
    }

    /// Has the kernel report a task's waits and its end. `None` stops that.
    pub fn follow_work(&self, index: u32, walks_allowed: Option<u32>) {
        self.works.write(index, offset_of!(Work, orders.walks_allowed), walks_allowed.unwrap_or(0));
        self.works.write(
            index,
            offset_of!(Work, orders.is_followed),
            u32::from(walks_allowed.is_some()),
        );
    }

    pub fn ignore_task(&self, index: u32, serial: u32) {
        self.works.write(index, offset_of!(Work, orders.excused), u64::from(serial) + 1);
    }

    /// Marks the current sleep as idle, unless the thread has switched since `switches` was read.
    pub fn set_idle_now(&self, index: u32, switches: u64) {
        if self.brief(index).switches == switches {
            self.works.write(index, offset_of!(Work, brief.idle_switch), switches + 1);
        }
    }

    pub fn set_idle_place(&self, index: u32, nth: usize, place: IdlePlace) {
        self.works.write(
            index,
            offset_of!(Work, orders.idle_places) + nth * size_of::<IdlePlace>(),
            place,
        );
    }

    pub fn set_loop_frame(&self, index: u32, frame: LoopFrame) {
        self.works.write(index, offset_of!(Work, orders.loop_frame), frame);
    }

    /// Gives up the thread's probe after it has left the CPU so many more times.
    pub fn limit_probe(&self, index: u32, pauses: u64) {
        let until_switch = self.brief(index).switches + 2 * pauses;
        self.works.write(index, offset_of!(Work, orders.probe_until_switch), until_switch);
    }

    pub fn set_return_watch(&self, index: u32, nth: usize, watch: ReturnWatch) {
        self.works.write(index, offset_of!(Work, watches) + nth * size_of::<ReturnWatch>(), watch);
    }
}
