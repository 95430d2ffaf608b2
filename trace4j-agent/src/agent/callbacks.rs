//! What the agent does on the JVM's own threads: copy, append to the queue, return.

use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering;

use jni::sys::{jint, jobject};

use super::connection::is_agent_thread;
use super::java::Jni;
use super::jvmti::{self, Callbacks, Jvmti, event};
use super::virtual_threads::events;
use super::{lock, now_ns, thread_id, threads, with_connection};
use crate::message::{Message, PackedScopes, ScopePacker};

pub const TABLE: Callbacks = {
    let mut table: Callbacks = [std::ptr::null(); _];
    table[event::VM_DEATH - event::FIRST] = vm_death as _;
    table[event::THREAD_START - event::FIRST] = thread_start as _;
    table[event::COMPILED_METHOD_LOAD - event::FIRST] = compiled_method_load as _;
    table[event::COMPILED_METHOD_UNLOAD - event::FIRST] = compiled_method_unload as _;
    table[event::DYNAMIC_CODE_GENERATED - event::FIRST] = dynamic_code_generated as _;
    table[event::GC_START - event::FIRST] = gc_start as _;
    table[event::GC_FINISH - event::FIRST] = gc_finish as _;
    table[event::VIRTUAL_THREAD_START - event::FIRST] = events::start as _;
    table[event::VIRTUAL_THREAD_END - event::FIRST] = events::end as _;
    table
};

/// `jvmtiCompiledMethodLoadRecordHeader`
#[repr(C)]
struct RecordHeader {
    kind: jint,
    major_version: jint,
    minor_version: jint,
    next: *const RecordHeader,
}

/// `jvmtiCompiledMethodLoadInlineRecord`
#[repr(C)]
struct InlineRecord {
    header: RecordHeader,
    count: jint,
    stacks: *const PcStack,
}

const INLINE_RECORD_KIND: jint = 2;

/// `PCStackInfo`. Its frames are innermost first.
#[repr(C)]
struct PcStack {
    pc: u64,
    depth: jint,
    methods: *const u64,
    bcis: *const jint,
}

/// # Safety
/// `record` is the `compile_info` of the running callback.
unsafe fn pack_scopes(mut record: *const RecordHeader, code_address: u64) -> PackedScopes {
    let mut packer = ScopePacker::default();
    // SAFETY: the list ends in null, a record's kind gives its type, and arrays have their counts.
    unsafe {
        while let Some(header) = record.as_ref() {
            if (header.kind, header.major_version) == (INLINE_RECORD_KIND, 1) {
                let inline = &*record.cast::<InlineRecord>();
                for stack in jvmti::slice(inline.stacks, inline.count) {
                    let methods = jvmti::slice(stack.methods, stack.depth).iter().copied();
                    let bcis = jvmti::slice(stack.bcis, stack.depth).iter().copied();
                    if let Ok(offset) = stack.pc.wrapping_sub(code_address).try_into() {
                        packer.push(offset, methods.zip(bcis).rev());
                    }
                }
            }
            record = header.next;
        }
    }
    packer.finish()
}

unsafe extern "C" fn compiled_method_load(
    jvmti: Jvmti,
    method: u64,
    size_bytes: jint,
    address: u64,
    _map_length: jint,
    _map: *const c_void,
    records: *const RecordHeader,
) {
    with_connection(jvmti, |connection| {
        let (time_ns, replayed, size_bytes) = (now_ns(), is_agent_thread(), size_bytes as u32);
        // SAFETY: the JVM passed these records.
        let scopes = unsafe { pack_scopes(records, address) };
        let mut ids = scopes.methods();
        if !ids.contains(&method) {
            ids.push(method);
        }
        for id in connection.unknown_methods(ids) {
            if !jvmti.describe_method(id).is_some_and(|method| connection.send(&method)) {
                // The loader could not name this code.
                return connection.count_drop();
            }
        }
        let code = Message::CodeLoaded { time_ns, replayed, method, address, size_bytes, scopes };
        connection.send(&code);
    });
}

extern "C" fn compiled_method_unload(jvmti: Jvmti, _method: u64, address: u64) {
    with_connection(jvmti, |connection| {
        connection.send(&Message::CodeUnloaded { time_ns: now_ns(), address });
    });
}

unsafe extern "C" fn dynamic_code_generated(
    jvmti: Jvmti,
    name: *const c_char,
    address: u64,
    size_bytes: jint,
) {
    with_connection(jvmti, |connection| {
        // SAFETY: the JVM passed this string.
        let name = unsafe { jvmti::text(name) };
        connection.send(&Message::Stub { address, size_bytes: size_bytes as u32, name });
    });
}

extern "C" fn thread_start(jvmti: Jvmti, jni: Jni, thread: jobject) {
    with_connection(jvmti, |connection| {
        if lock(&connection.thread_starts).may_announce(now_ns()) {
            threads::announce(connection, (jvmti, jni), thread, Some(thread_id()));
        } else {
            threads::forget(connection, jni, thread);
        }
    });
}

extern "C" fn gc_start(jvmti: Jvmti) {
    with_connection(jvmti, |connection| connection.gc_start_ns.store(now_ns(), Ordering::Relaxed));
}

extern "C" fn gc_finish(jvmti: Jvmti) {
    with_connection(jvmti, |connection| {
        let start_ns = connection.gc_start_ns.swap(0, Ordering::Relaxed);
        if start_ns != 0 {
            connection.send(&Message::GcPause { start_ns, duration_ns: now_ns() - start_ns });
        }
    });
}

/// Closing also ends the agent's thread, for which an exiting JVM would wait 300 ms.
extern "C" fn vm_death(jvmti: Jvmti, jni: Jni) {
    with_connection(jvmti, |connection| {
        if let Some(slot) = super::slot_of(jvmti).filter(|it| it.virtual_threads.is_on()) {
            slot.virtual_threads.answer_roll_call(jvmti, jni, connection);
        }
        connection.flush();
        connection.close();
    });
}
