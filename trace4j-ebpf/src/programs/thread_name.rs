//! Reads a thread's name from the Java heap. JVMTI has no event for a rename, and pools rename
//! their threads for each task, so only this gives the name at the time of a call.

use trace4j_ebpf::layout::{JvmLayout, NameLayout};
use trace4j_ebpf::machine::{Machine, at, index_below};
use trace4j_ebpf::records::{Head, MAX_NAME_BYTES, RecordKind};
use trace4j_ebpf::tables::ThreadEntry;

use crate::kernel::Current;
use crate::maps::{self, Scratch, Wake};

/// The thread must be running Java code, so that no collector is moving objects under it.
#[inline(never)]
pub fn send_if_changed(jvm: &JvmLayout, thread: &mut ThreadEntry, scratch: &mut Scratch) {
    let layout = &jvm.names;
    if layout.thread_name == 0 {
        return;
    }
    let name = reference(layout, at(scratch.thread_object, layout.thread_name));
    if name == thread.name_reference || name == 0 {
        return;
    }
    let array = reference(layout, at(name, layout.string_value));
    let mut length: u32 = Current.value(at(array, layout.array_length));
    let record = &mut scratch.name;
    if layout.string_coder == 0 {
        (record.is_utf16, length) = (1, length.wrapping_mul(2));
    } else {
        record.is_utf16 = Current.value::<u8>(at(name, layout.string_coder)).into();
    }
    record.length_bytes = length.min(MAX_NAME_BYTES as u32 - 2);
    let bytes = &mut record.bytes[..index_below::<MAX_NAME_BYTES>(record.length_bytes)];
    Current.read(at(array, layout.array_data), bytes);
    record.head = Head { kind: RecordKind::THREAD_NAME, ..scratch.head };
    if array != 0 && maps::send(record, Wake::IfFilling) {
        thread.name_reference = name;
    }
}

#[inline(always)]
fn reference(layout: &NameLayout, field: u64) -> u64 {
    if layout.references_are_narrow == 0 {
        return Current.value(field);
    }
    match Current.value::<u32>(field) {
        0 => 0,
        narrow => {
            layout.reference_base.wrapping_add(u64::from(narrow) << (layout.reference_shift & 7))
        }
    }
}
