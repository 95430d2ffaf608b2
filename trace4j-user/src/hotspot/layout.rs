//! Fills in the layout that the kernel's programs walk by.

use trace4j_ebpf::blob::HEADER_WORDS;
use trace4j_ebpf::layout::*;

use super::offsets::{Flags, narrow_encoding, not_ready};
use super::{Hotspot, Memory, Unsupported, VmStructs};

/// The interpreter has about 280.
const MAX_CODELETS: usize = 1024;

fn small(tables: &VmStructs, names: &[&str]) -> Result<u32, Unsupported> {
    let offset = u16::try_from(tables.require(names)?);
    offset.map(u32::from).map_err(|_| Unsupported(format!("its {} is out of range", names[0])))
}

pub(super) fn read(
    memory: &Memory,
    tables: &VmStructs,
    flags: &Flags,
) -> Result<JvmLayout, Unsupported> {
    let one = |name| small(tables, &[name]);
    let mut layout = JvmLayout {
        blob: blob_layout(tables, flags)?,
        thread: thread_layout(tables, flags)?,
        call_stub_return: memory
            .pointer(tables.require(&["StubRoutines::_call_stub_return_address"])?)
            .ok_or_else(|| not_ready("call stub"))?,
        call_wrapper_anchor: one("JavaCallWrapper::_anchor")?,
        method_const_method: one("Method::_constMethod")?,
        const_method_bytes: tables.size_of("ConstMethod")? as u32,
        const_method_code_size: one("ConstMethod::_code_size")?,
        bcp_below_fp: if flags.release == 8 { 56 } else { 64 },
        object_class: if flags.compact_headers { 0 } else { 8 },
        const_method_pool: one("ConstMethod::_constants")?,
        pool_holder: one("ConstantPool::_pool_holder")?,
        class_name: one("Klass::_name")?,
        symbol_hash: one("Symbol::_identity_hash")
            .or_else(|_| Ok(one("Symbol::_hash_and_refcount")? + 2))?,
        symbol_length: one("Symbol::_length")?,
        symbol_body: one("Symbol::_body")?,
        ..JvmLayout::default()
    };
    // Up to JDK 19 a sweeper frees code by itself, and Shenandoah may not count its cycles.
    if flags.release >= 20 && !flags.shenandoah {
        layout.code_key = fastrand::u64(1..u64::MAX / 2);
    }
    let heaps = code_heaps(memory, tables).ok_or_else(|| not_ready("code cache"))?;
    let start = heaps.iter().map(|heap| heap.memory.start).min();
    let end = heaps.iter().map(|heap| heap.memory.end()).max();
    layout.code_cache = Span::between(start.unwrap_or(0), end.unwrap_or(0));
    layout.heaps[..heaps.len()].copy_from_slice(&heaps);
    [layout.interpreter, layout.method_entries, layout.exception_handling] =
        interpreter(memory, tables).ok_or_else(|| not_ready("interpreter"))?;
    Ok(layout)
}

fn blob_layout(tables: &VmStructs, flags: &Flags) -> Result<BlobLayout, Unsupported> {
    let block_bytes = tables.size_of("HeapBlock")?.min(64) as u32;
    let field = |names: &[&str]| Ok(block_bytes + small(tables, names)?);
    let deopt_handler = field(&[
        "CompiledMethod::_deopt_handler_begin",
        "nmethod::_deopt_handler_offset",
        "nmethod::_deoptimize_offset",
        "nmethod::_deopt_handler_entry_offset",
    ])?;
    let mut layout = BlobLayout {
        block_bytes,
        header_bytes: 0,
        used: small(tables, &["HeapBlock::Header::_used"])?,
        name: field(&["CodeBlob::_name"])?,
        size: field(&["CodeBlob::_size"])?,
        frame_words: field(&["CodeBlob::_frame_size"])?,
        frame_complete: field(&["CodeBlob::_frame_complete_offset"])?,
        code_begin: field(&["CodeBlob::_code_begin", "CodeBlob::_code_offset"])?,
        compile_id: field(&["nmethod::_compile_id"])?,
        deopt_handler,
        // From JDK 26 on there is only one handler.
        deopt_mh_handler: field(&[
            "CompiledMethod::_deopt_mh_handler_begin",
            "nmethod::_deopt_mh_handler_offset",
            "nmethod::_deoptimize_mh_offset",
            "nmethod::_deopt_handler_entry_offset",
        ])?,
        original_pc: field(&["nmethod::_orig_pc_offset"])?,
        holds_pointers: tables.find(&["CodeBlob::_code_begin"]).is_some().into(),
        frame_complete_is_short: (flags.release >= 23).into(),
    };
    let last_fields = [layout.compile_id, layout.original_pc, layout.deopt_mh_handler, layout.name];
    layout.header_bytes = last_fields.into_iter().max().unwrap_or(0) + 8;
    if layout.header_bytes as usize >= HEADER_WORDS * 4 {
        return Err(Unsupported("the headers of its compiled methods are too large".into()));
    }
    Ok(layout)
}

fn thread_layout(tables: &VmStructs, flags: &Flags) -> Result<ThreadLayout, Unsupported> {
    let one = |name| small(tables, &[name]);
    let tlab_start = one("ThreadLocalAllocBuffer::_start")?;
    if one("ThreadLocalAllocBuffer::_top")? != tlab_start + 8 {
        return Err(Unsupported("its allocation buffers have an unknown layout".into()));
    }
    let anchor =
        ["sp", "pc", "fp"].map(|r| tables.find(&[&format!("JavaFrameAnchor::_last_Java_{r}")]));
    if anchor != [Some(0), Some(8), Some(16)] {
        return Err(Unsupported("its frame anchors have an unknown layout".into()));
    }
    Ok(ThreadLayout {
        anchor: one("JavaThread::_anchor")?,
        state: one("JavaThread::_thread_state")?,
        stack_base: one("JavaThread::_stack_base")?,
        stack_size: one("JavaThread::_stack_size")?,
        deoptimising: one("JavaThread::_vframe_array_head")?,
        allocated_bytes: one("Thread::_allocated_bytes")?,
        tlab_start: one("Thread::_tlab")? + tlab_start,
        pending_monitor: small(
            tables,
            &["JavaThread::_current_pending_monitor", "Thread::_current_pending_monitor"],
        )?,
        object: one("JavaThread::_threadObj")?,
        object_is_handle: (flags.release >= 16).into(),
        mounted: one("JavaThread::_vthread").unwrap_or(0),
        in_java_state: tables.constant("_thread_in_Java").ok_or_else(|| not_ready("states"))?
            as u32,
    })
}

fn code_heaps(memory: &Memory, tables: &VmStructs) -> Option<Vec<CodeHeap>> {
    let field = |base: u64, names: &[&str]| base.checked_add(tables.find(names)?);
    let addresses = match tables.find(&["CodeCache::_heap"]) {
        Some(heap) => vec![memory.pointer(heap)?],
        None => {
            let array = memory.pointer(tables.find(&["CodeCache::_heaps"])?)?;
            let length = field(array, &["GrowableArrayBase::_len", "GenericGrowableArray::_len"])?;
            let data = memory.pointer(field(array, &["GrowableArray<int>::_data"])?)?;
            let length = memory.read::<u32>(length)? as usize;
            memory.array(data, Some(length).filter(|n| (1..=MAX_CODE_HEAPS).contains(n))?)?
        }
    };
    let heap = |address: u64| {
        let bound = |space, bound| memory.pointer(field(field(address, &[space])?, &[bound])?);
        let shift: u32 = memory.read(field(address, &["CodeHeap::_log2_segment_size"])?)?;
        Some(CodeHeap {
            memory: Span::between(
                bound("CodeHeap::_memory", "VirtualSpace::_low")?,
                bound("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
            ),
            segment_map: bound("CodeHeap::_segmap", "VirtualSpace::_low")?,
            segment_shift: shift.into(),
        })
    };
    addresses.into_iter().map(heap).collect()
}

/// The whole interpreter, its method entries, and its exception handling.
fn interpreter(memory: &Memory, tables: &VmStructs) -> Option<[Span; 3]> {
    let field = |base: u64, name| base.checked_add(tables.find(&[name])?);
    let queue = memory.pointer(tables.find(&["AbstractInterpreter::_code"])?)?;
    let start = memory.pointer(field(queue, "StubQueue::_stub_buffer")?)?;
    let bytes = |name| Some(u64::from(memory.read::<u32>(field(queue, name)?)?));
    let whole = Span { start, length: bytes("StubQueue::_buffer_limit")? };
    let mut codelet = start;
    let used = Span { start, length: bytes("StubQueue::_queue_end")? };
    let (mut entries, mut exceptions) = (None::<Span>, None);
    for _ in 0..MAX_CODELETS {
        if !used.contains(codelet) {
            break;
        }
        let size: u32 = memory.read(field(codelet, "InterpreterCodelet::_size")?)?;
        let description = memory.pointer(field(codelet, "InterpreterCodelet::_description")?)?;
        let (description, span) =
            (memory.c_string(description)?, Span { start: codelet, length: size.into() });
        // Later JDKs put "native" in front for native methods.
        if description.contains("method entry point") {
            entries = Some(Span::between(entries.unwrap_or(span).start, span.end()));
        } else if description.starts_with("exception handling") {
            exceptions = Some(span);
        }
        codelet = span.end();
    }
    Some([whole, entries?, exceptions?])
}

impl Hotspot {
    pub(super) fn name_layout(
        &mut self,
        tables: &VmStructs,
        flags: &Flags,
    ) -> Result<NameLayout, Unsupported> {
        let class = |name: &str| {
            let address = tables.require(&[
                &format!("vmClasses::_klasses[static_cast<int>(vmClassID::{name}_klass_knum)]"),
                &format!(
                    "SystemDictionary::_well_known_klasses[SystemDictionary::{name}_klass_knum]"
                ),
            ])?;
            self.memory.pointer(address).ok_or_else(|| not_ready("core classes"))
        };
        let (thread, string) = (class("Thread")?, class("String")?);
        self.locks.park_blocker = self.field_offset(thread, "parkBlocker").filter(|_| !flags.zgc);
        let offset = |class, name| self.field_offset(class, name);
        let (reference_base, reference_shift) =
            narrow_encoding(&self.memory, tables, "CompressedOops", "oop")?;
        let array_length = match (flags.compact_headers, flags.narrow_classes) {
            (true, _) => 8,
            (false, true) => 12,
            (false, false) => 16,
        };
        // A ZGC reference may be stale until a barrier heals it, and then leads to other data.
        let thread_name = offset(thread, "name").filter(|_| !flags.zgc);
        let fields = thread_name.zip(offset(string, "value")).unwrap_or_default();
        let data: u32 = array_length + 4;
        Ok(NameLayout {
            reference_base,
            reference_shift,
            references_are_narrow: flags.narrow_references.into(),
            thread_name: fields.0,
            string_value: fields.1,
            string_coder: offset(string, "coder").unwrap_or(0),
            array_length,
            array_data: if flags.release >= 23 { data } else { data.next_multiple_of(8) },
            unused: 0,
        })
    }
}
