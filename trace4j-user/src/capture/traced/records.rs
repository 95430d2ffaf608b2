//! Takes in a JVM's records from the ring.

use std::mem::replace;

use trace4j_ebpf::records::{self as kernel, Call, CalleeKind, Frame, Head, RecordKind, StackHead};
use trace4j_ebpf::tables::CERTAIN;

use super::{Drawn, Traced, waking_loader_ns};
use crate::capture::calls::NamedCall;
use crate::capture::headway::Reading;
use crate::capture::losses;
use crate::capture::shared::Shared;
use crate::capture::threads::NameSource;
use crate::capture::window::{NamedWait, OpenWindow};
use crate::naming::{Code, NamedStack, PhysicalFrame};
use crate::recording::{CodeBody, CodePosition, FrameKind, Record, Sample, SampleContext};
use crate::text::IN_KERNEL;

/// The machine code of a method is recorded once a file has so many samples in it.
const SAMPLES_FOR_BODY: u32 = 16;
const MAX_BODY_BYTES: u64 = 256 << 10;

impl Traced {
    /// `None` for a record that has not the size of its kind.
    pub fn on_record(&mut self, shared: &mut Shared, head: &Head, bytes: &[u8]) -> Option<()> {
        self.polling.active_ns = self.polling.active_ns.max(head.time_ns);
        match head.kind {
            RecordKind::CALL => self.on_call(shared, bytemuck::try_from_bytes(bytes).ok()?),
            RecordKind::STRAY => _ = self.on_sign(bytemuck::try_from_bytes(bytes).ok()?, true),
            RecordKind::WAIT => self.on_wait(bytemuck::try_from_bytes(bytes).ok()?),
            RecordKind::PAUSE => _ = self.on_pause(shared, bytemuck::try_from_bytes(bytes).ok()?),
            RecordKind::MILESTONE => {
                self.on_milestone(shared, bytemuck::try_from_bytes(bytes).ok()?)
            }
            RecordKind::THREAD_NAME => self.on_name(bytemuck::try_from_bytes(bytes).ok()?)?,
            // It has done its work by waking the loader.
            RecordKind::WAKE_UP => {}
            _ => {
                let (stack, frames) = bytes.split_at_checked(size_of::<StackHead>())?;
                self.on_stack(
                    shared,
                    bytemuck::try_from_bytes(stack).ok()?,
                    bytemuck::try_cast_slice(frames).ok()?,
                );
            }
        }
        Some(())
    }

    fn on_stack(&mut self, shared: &mut Shared, head: &StackHead, frames: &[Frame]) {
        let stack = self.namer.stack(frames, head.end, &mut shared.paths, &mut shared.native);
        self.losses.add(losses::UNNAMED_FRAMES, stack.unnamed_frames);
        if self.namer.take_saw_unloading() || stack.unnamed_frames != 0 {
            self.polling.note_unloading(head.head.time_ns);
        }
        match head.head.kind {
            kind @ (RecordKind::PATH | RecordKind::WAIT_PATH) => {
                if let Some(named) = self.named.as_mut().filter(|_| kind == RecordKind::WAIT_PATH) {
                    named.note_wait(&stack.java_frames, head.head.time_ns);
                }
                self.sent_paths.insert(head.path, stack.path)
            }
            _ => self.on_sample(shared, head, frames.first(), stack),
        }
    }

    fn on_sample(
        &mut self,
        shared: &mut Shared,
        head: &StackHead,
        top: Option<&Frame>,
        stack: NamedStack,
    ) {
        let Head { kind, tid, time_ns, .. } = head.head;
        self.threads.note_task_name(tid, &head.task_name, time_ns);
        let on_event = kind == RecordKind::EVENT_SAMPLE;
        let tick_ns = shared.costs.typical.tick_ns;
        let sample_ns = if on_event { shared.kernel_costs.sample_ns } else { tick_ns };
        // Waking the loader takes a second interrupt.
        let waking_ns = if head.wakes_loader() { tick_ns } else { 0 };
        if head.has_new_code != 0 {
            self.polling.pay(waking_loader_ns(shared), self.ledger.busy_cores, time_ns);
        }
        let cost_ns = head.periods * sample_ns + waking_ns + u64::from(head.program_ns);
        self.ledger.spent.samples_ns += cost_ns;
        let reserve_ns = if on_event { 0 } else { head.periods * shared.sample_reserve_ns() };
        self.spend(shared, tid, cost_ns + reserve_ns, time_ns);

        let top = top.filter(|top| top.kind == kernel::FrameKind::COMPILED_TOP);
        let code = top.and_then(|top| {
            let code = stack
                .java_frames
                .first()?
                .code
                .clone()
                .filter(|code| code.nmethod.compile_id == top.id)?;
            let pc = top.target.wrapping_add(top.offset.into());
            let offset_bytes = pc.checked_sub(code.nmethod.code.start)? as u32;
            code.note_sample(pc);
            Some((code, CodePosition { compile_id: top.id, offset_bytes }))
        });
        if !on_event {
            self.note_sample_of_work(shared, (tid, time_ns), (&stack, head.periods));
        }
        self.schedule_by_sample(shared, head, stack.java_frames);

        let mut path = stack.path;
        if head.in_kernel != 0 {
            let kernel = shared.paths.location(IN_KERNEL, FrameKind::Marker);
            path = shared.paths.child(path, &kernel);
        }
        let sample = Sample {
            time_ns,
            thread: shared.sink.thread(&self.threads.label(tid, time_ns)),
            stack: shared.sink.stack(&path),
            state: stack.state,
            on_event,
            code: code.as_ref().map(|(_, position)| *position),
        };
        let context = self.context_of(head);
        shared.sink.sample(sample, context);
        let of_copy =
            SampleContext { allocated_kib: context.allocated_kib.and(Some(0)), ..context };
        (1..head.periods).for_each(|_| shared.sink.sample(sample, of_copy));
        let is_thinned = head.periods <= shared.thinning.least_periods().into();
        let reason = if is_thinned { losses::SAMPLES_THINNED } else { losses::SAMPLES_REPEATED };
        self.losses.add(reason, head.periods.saturating_sub(1));
        shared.thinning.note(head.periods, time_ns);
        shared.kernel.cpus.note_sample(on_event, head.periods);
        if let Some((code, _)) = code {
            let (file, written) = (shared.sink.file, &code.samples_written);
            shared.sink.compilation(&self.label, &code, None, &[]);
            if written.set(file, written.get(file).unwrap_or(0).saturating_add(1))
                == SAMPLES_FOR_BODY
            {
                self.write_body(shared, &code);
            }
        }
    }

    fn context_of(&mut self, head: &StackHead) -> SampleContext {
        let now = Reading { time_ns: head.head.time_ns, headway: head.headway };
        let thread = self.threads.watchable.get_mut(&head.head.tid);
        let thread = thread.filter(|_| head.headway.allocated_bytes != 0);
        now.context(thread.map(|it| replace(&mut it.sampled, now)).unwrap_or_default())
    }

    fn schedule_by_sample(
        &mut self,
        shared: &Shared,
        head: &StackHead,
        frames: Vec<PhysicalFrame>,
    ) {
        let Head { kind, tid, time_ns, .. } = head.head;
        let methods = Vec::from_iter(frames.iter().map(|frame| frame.method));
        let periods = if kind == RecordKind::EVENT_SAMPLE { 0 } else { head.periods as u32 };
        self.scheduler.note_sample(tid, &methods, periods, shared.unpaused(time_ns));
        let Some(thread) = self.threads.watchable.get(&tid) else {
            if !frames.is_empty() {
                self.threads.suspect_change();
            }
            let active = self.named.as_ref().map_or(&[][..], |named| named.active());
            let is_target = |method: &u64| active.binary_search(method).is_ok();
            self.samples_on_unknown_threads += u32::from(methods.iter().any(is_target));
            return;
        };
        if let Some(window) = self.windows.get_mut(&tid)
            && methods.contains(&window.order.method)
        {
            window.note_seen_inside(time_ns);
        }
        match &mut self.named {
            Some(named) => named.note_sample((tid, thread), &frames, time_ns),
            None => self.publish_probability_of(shared, tid, time_ns),
        }
        if head.window_probability != 0 {
            // Only one tick in `periods` got as far as the draw.
            let probability =
                f64::from(head.window_probability) / f64::from(CERTAIN) / head.periods as f64;
            self.drawn.push(Drawn { tid, time_ns, frames, probability });
        }
    }

    fn write_body(&mut self, shared: &mut Shared, code: &Code) -> Option<()> {
        let range = &code.nmethod.code;
        let length = Some(range.end - range.start).filter(|bytes| *bytes <= MAX_BODY_BYTES)?;
        let bytes = self.jvm.memory.array(range.start, length as usize)?;
        let sources = self.namer.sources(code, &mut shared.paths)?;
        let nodes = sources.iter().flat_map(|(_, path)| {
            std::iter::successors(path.as_ref(), |node| node.parent.as_ref())
        });
        let inlined =
            nodes.filter(|node| node.parent.is_some()).map(|node| node.location.symbol.clone());
        let sink = &mut shared.sink;
        sink.compilation(&self.label, code, None, &inlined.collect::<Vec<_>>());
        let sources =
            sources.iter().map(|(offset_bytes, path)| (*offset_bytes, sink.stack(path))).collect();
        let (jvm, compile_id) = (sink.jvm(&self.label), code.nmethod.compile_id);
        sink.push(Record::CodeBody(CodeBody {
            jvm,
            compile_id,
            address: range.start,
            bytes,
            sources,
        }));
        Some(())
    }

    pub(super) fn on_call(&mut self, shared: &mut Shared, call: &Call) {
        if call.end == kernel::CallEnd::UNMOUNTED {
            self.on_sign(call, false);
        }
        let is_its_window =
            |window: &&mut OpenWindow| window.plan.kernel.serial == call.window_serial;
        let open = self.windows.get_mut(&call.head.tid).into_iter();
        let Some(window) = open.chain(&mut self.closing).find(is_its_window) else {
            return self.losses.add(losses::AFTER_WINDOW, 1);
        };
        let mut callee = call.entry.callee;
        let resolved = match callee.kind {
            CalleeKind::TARGET => Some(window.plan.target.clone()),
            _ => {
                callee.receiver_class = self.jvm.class_of(callee.receiver_class);
                window
                    .callees
                    .entry(callee)
                    .or_insert_with(|| self.namer.callee(&callee, &mut shared.paths))
                    .clone()
            }
        };
        let Some(callee) = resolved else { return self.losses.add(losses::CALLEE_UNKNOWN, 1) };
        if call.spent.failed_counter_reads != 0 {
            return self.losses.add(losses::COUNTERS_UNREAD, 1);
        }
        let path = self.sent_paths.get(call.entry.path).unwrap_or_else(|| {
            self.losses.add(losses::PATH_LOST, 1);
            let marker = shared.paths.location("[broken stack]", FrameKind::Marker);
            shared.paths.child(None, &marker)
        });
        if let Some(named) = &mut self.named {
            named.note_call(window.order.method, call.head.time_ns);
            let address = match (&callee.code, call.entry.callee.kind) {
                (Some(code), _) => code.nmethod.method,
                (None, CalleeKind::TARGET) => window.order.method,
                (None, _) => call.entry.callee.target,
            };
            named.note_callee(address, &path, call.head.time_ns);
        }
        let thread = self.threads.label(call.head.tid, call.entry.start_ns);
        window.calls.push(NamedCall { raw: *call, callee, thread, path });
    }

    fn on_wait(&mut self, wait: &kernel::Wait) {
        let Head { tid, time_ns: start_ns, .. } = wait.head;
        let closing = self.closing.iter_mut().filter(|window| window.order.tid == tid);
        if let Some(window) = closing.chain(self.windows.get_mut(&tid)).next() {
            let path = self.sent_paths.get(wait.path).flatten();
            window.waits.push(NamedWait { start_ns, duration_ns: wait.duration_ns, path });
        }
    }

    fn on_name(&mut self, record: &kernel::ThreadName) -> Option<()> {
        let bytes = record.bytes.get(..record.length_bytes as usize)?;
        let name = match record.is_utf16 {
            0 => bytes.iter().copied().map(char::from).collect(),
            _ => String::from_utf16_lossy(bytemuck::try_cast_slice(bytes).ok()?),
        };
        self.threads.rename(record.head.tid, name, NameSource::Heap, record.head.time_ns);
        Some(())
    }
}
