//! The offsets that only the loader needs. Layouts are chosen by which fields a JDK has.

use super::{Memory, Unsupported, VmStructs};

/// The releases whose code generation the walker's byte patterns have been checked against.
const SUPPORTED_RELEASES: std::ops::RangeInclusive<u32> = 8..=27;

pub(super) struct Flags {
    pub release: u32,
    pub narrow_references: bool,
    pub narrow_classes: bool,
    pub compact_headers: bool,
    pub zgc: bool,
    pub shenandoah: bool,
    pub compiles: bool,
    pub graal: bool,
}

pub(super) fn not_ready(what: &str) -> Unsupported {
    Unsupported(format!("its {what} cannot be read"))
}

impl Flags {
    pub fn read(memory: &Memory, tables: &VmStructs) -> Result<Self, Unsupported> {
        let version = tables.release(memory).ok_or_else(|| not_ready("version"))?;
        let major = version.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
        // JDK 8 calls its VM 25.x, and is the only one with a single code heap.
        let release =
            if tables.find(&["CodeCache::_heap"]).is_some() { Ok(8) } else { major.parse() };
        let release = release.ok().filter(|release| SUPPORTED_RELEASES.contains(release));
        let release = release.ok_or_else(|| {
            let (first, last) = SUPPORTED_RELEASES.into_inner();
            Unsupported(format!("it is HotSpot {version}, and trace4j knows JDK {first} to {last}"))
        })?;
        let names = [
            "UseCompressedOops",
            "UseCompressedClassPointers",
            "UseCompactObjectHeaders",
            "UseZGC",
            "UseShenandoahGC",
            "UseCompiler",
            "UseJVMCICompiler",
        ];
        let flags = tables.flags(memory, names).ok_or_else(|| not_ready("flags"))?;
        // From JDK 27 on, class pointers are always narrow, and there is no flag.
        let narrow_classes = flags[1] != Some(false);
        let [narrow_references, _, compact_headers, zgc, shenandoah, compiles, graal] =
            flags.map(|flag| flag == Some(true));
        Ok(Self {
            release,
            narrow_references,
            narrow_classes,
            compact_headers,
            zgc,
            shenandoah,
            compiles,
            graal,
        })
    }
}

pub(super) struct Offsets {
    pub method: MethodOffsets,
    pub class: ClassOffsets,
    pub code: CodeOffsets,
    pub threads: ThreadList,
    pub os_thread: u64,
    pub os_thread_id: u64,
    pub total_collections: u64,
    pub unsigned5_excluded: u8,
}

pub(super) struct MethodOffsets {
    pub bytes: usize,
    pub const_method: u64,
    pub access_flags: u64,
    pub code: u64,
    pub counters: u64,
    pub profile: u64,
    /// The interpreter counts calls only for a compiler's sake.
    pub counts_calls: bool,
    pub const_bytes: usize,
    pub const_words: u64,
    pub const_flags: u64,
    pub constants: u64,
    pub code_size: u64,
    pub name_index: u64,
    pub signature_index: u64,
    pub max_locals: u64,
    pub parameter_words: u64,
    pub pool_bytes: u64,
    pub pool_holder: u64,
    pub pool_tags: u64,
    pub call_entries: Option<CallEntries>,
}

/// The entries that a constant pool's cache has for calls.
pub(super) struct CallEntries {
    pub cache: u64,
    /// From JDK 22 on they are in an array of their own, and not after the cache.
    pub array: Option<u64>,
    pub first: u64,
    pub bytes: u64,
    pub pool_index: u64,
}

pub(super) struct ClassOffsets {
    pub name: u64,
    pub layout_helper: u64,
    pub access_flags: u64,
    pub state: u64,
    pub superclass: u64,
    pub interfaces: u64,
    pub methods: u64,
    pub default_methods: u64,
    pub constants: Option<u64>,
    /// From JDK 21 on the fields are a stream, and before that an array.
    pub field_stream: Option<u64>,
    pub fields: Option<u64>,
    pub field_count: Option<u64>,
    /// The table with the names of the fields that the JVM adds to some classes.
    pub vm_symbols: Option<u64>,
    pub vtable_start: u64,
    pub vtable_length: u64,
    pub list: ClassList,
    /// The base and the shift of narrow class pointers.
    pub narrow: Option<(u64, u32)>,
    pub compact_headers: bool,
    /// Whether an inline cache points at a `CompiledICData` (JDK 23 on).
    pub caches_hold_data: bool,
}

pub(super) enum ClassList {
    Loaders {
        head: u64,
        next_loader: u64,
        classes: u64,
        next_class: u64,
    },
    Dictionary {
        table: u64,
        size: u64,
        buckets: u64,
        next: u64,
        class: u64,
        subclass: u64,
        sibling: u64,
    },
}

pub(super) struct CodeOffsets {
    pub method: u64,
    pub level: u64,
    pub state: u64,
    pub entry_bci: u64,
    pub entry: u64,
    pub verified_entry: u64,
    /// Whether those two are 16-bit offsets from the code rather than pointers (JDK 23 on).
    pub entries_are_offsets: bool,
    pub stubs: u64,
    pub pcs: u64,
    pub pcs_end: u64,
    pub scopes: Scopes,
    pub immutable_data: Option<u64>,
    pub metadata: Metadata,
}

pub(super) enum Scopes {
    Offset(u64),
    Pointer(u64),
}

pub(super) enum Metadata {
    InBlob(u64),
    AfterData { data: u64, offset: u64 },
    Mutable { data: u64, relocation_bytes: u64 },
}

pub(super) enum ThreadList {
    Linked { head: u64, next: u64, count: u64 },
    Array { list: u64, length: u64, threads: u64 },
}

impl Offsets {
    pub fn read(memory: &Memory, tables: &VmStructs, flags: &Flags) -> Result<Self, Unsupported> {
        let one = |name| tables.require(&[name]);
        let heap =
            memory.pointer(one("Universe::_collectedHeap")?).ok_or_else(|| not_ready("heap"))?;
        let threads = match tables.find(&["ThreadsSMRSupport::_java_thread_list"]) {
            Some(list) => ThreadList::Array {
                list,
                length: one("ThreadsList::_length")?,
                threads: one("ThreadsList::_threads")?,
            },
            None => ThreadList::Linked {
                head: one("Threads::_thread_list")?,
                next: one("JavaThread::_next")?,
                count: one("Threads::_number_of_threads")?,
            },
        };
        Ok(Self {
            method: method_offsets(tables, flags)?,
            class: class_offsets(memory, tables, flags)?,
            code: code_offsets(tables)?,
            threads,
            os_thread: tables.require(&["JavaThread::_osthread", "Thread::_osthread"])?,
            os_thread_id: one("OSThread::_thread_id")?,
            total_collections: heap.wrapping_add(one("CollectedHeap::_total_collections")?),
            unsigned5_excluded: u8::from(flags.release >= 20),
        })
    }
}

fn method_offsets(tables: &VmStructs, flags: &Flags) -> Result<MethodOffsets, Unsupported> {
    let one = |name| tables.require(&[name]);
    Ok(MethodOffsets {
        bytes: tables.size_of("Method")?.min(1024) as usize,
        const_method: one("Method::_constMethod")?,
        access_flags: one("Method::_access_flags")?,
        code: one("Method::_code")?,
        counters: one("Method::_method_counters")?,
        profile: one("Method::_method_data")?,
        counts_calls: flags.compiles,
        const_bytes: tables.size_of("ConstMethod")?.min(1024) as usize,
        const_words: one("ConstMethod::_constMethod_size")?,
        const_flags: tables.require(&["ConstMethod::_flags", "ConstMethod::_flags._flags"])?,
        constants: one("ConstMethod::_constants")?,
        code_size: one("ConstMethod::_code_size")?,
        name_index: one("ConstMethod::_name_index")?,
        signature_index: one("ConstMethod::_signature_index")?,
        max_locals: one("ConstMethod::_max_locals")?,
        parameter_words: one("ConstMethod::_size_of_parameters")?,
        pool_bytes: tables.size_of("ConstantPool")?.min(1024),
        pool_holder: one("ConstantPool::_pool_holder")?,
        pool_tags: one("ConstantPool::_tags")?,
        call_entries: call_entries(tables),
    })
}

fn call_entries(tables: &VmStructs) -> Option<CallEntries> {
    let size_of = |name| Some(tables.size_of(name).ok()?.min(1024));
    let array = tables.find(&["ConstantPoolCache::_resolved_method_entries"]);
    let (first, entry, pool_index) = match array {
        Some(_) => (8, "ResolvedMethodEntry", "_cpool_index"),
        None => (size_of("ConstantPoolCache")?, "ConstantPoolCacheEntry", "_indices"),
    };
    Some(CallEntries {
        cache: tables.find(&["ConstantPool::_cache"])?,
        array,
        first,
        bytes: size_of(entry)?,
        pool_index: tables.find(&[&format!("{entry}::{pool_index}")])?,
    })
}

fn class_offsets(
    memory: &Memory,
    tables: &VmStructs,
    flags: &Flags,
) -> Result<ClassOffsets, Unsupported> {
    let one = |name| tables.require(&[name]);
    let list = match tables.find(&["ClassLoaderData::_klasses"]) {
        Some(classes) => ClassList::Loaders {
            head: one("ClassLoaderDataGraph::_head")?,
            next_loader: one("ClassLoaderData::_next")?,
            classes,
            next_class: one("Klass::_next_link")?,
        },
        None => ClassList::Dictionary {
            table: one("SystemDictionary::_dictionary")?,
            size: one("BasicHashtable<mtInternal>::_table_size")?,
            buckets: one("BasicHashtable<mtInternal>::_buckets")?,
            next: one("BasicHashtableEntry<mtInternal>::_next")?,
            class: one("IntptrHashtableEntry::_literal")?,
            subclass: one("Klass::_subklass")?,
            sibling: one("Klass::_next_sibling")?,
        },
    };
    let narrow = narrow_encoding(memory, tables, "CompressedKlassPointers", "klass")?;
    Ok(ClassOffsets {
        name: one("Klass::_name")?,
        layout_helper: one("Klass::_layout_helper")?,
        access_flags: tables.require(&["Klass::_access_flags", "InstanceKlass::_access_flags"])?,
        state: one("InstanceKlass::_init_state")?,
        superclass: one("Klass::_super")?,
        interfaces: one("InstanceKlass::_transitive_interfaces")?,
        methods: one("InstanceKlass::_methods")?,
        default_methods: one("InstanceKlass::_default_methods")?,
        constants: tables.find(&["InstanceKlass::_constants"]),
        field_stream: tables.find(&["InstanceKlass::_fieldinfo_stream"]),
        fields: tables.find(&["InstanceKlass::_fields"]),
        field_count: tables.find(&["InstanceKlass::_java_fields_count"]),
        vm_symbols: tables.find(&["Symbol::_vm_symbols[0]", "vmSymbols::_symbols[0]"]),
        vtable_start: tables.size_of("InstanceKlass")?.min(4096),
        vtable_length: tables.require(&["Klass::_vtable_len", "InstanceKlass::_vtable_len"])?,
        list,
        narrow: flags.narrow_classes.then_some(narrow),
        compact_headers: flags.compact_headers,
        caches_hold_data: tables.size_of("CompiledICHolder").is_err(),
    })
}

/// The base and the shift of compressed pointers of one `kind`, which have moved twice.
pub(super) fn narrow_encoding(
    memory: &Memory,
    tables: &VmStructs,
    owner: &str,
    kind: &str,
) -> Result<(u64, u32), Unsupported> {
    let address = |field: &str| {
        tables.require(&[
            &format!("{owner}::{field}"),
            &format!("{owner}::_narrow_{kind}.{field}"),
            &format!("Universe::_narrow_{kind}.{field}"),
        ])
    };
    let (base, shift) = (memory.read(address("_base")?), memory.read(address("_shift")?));
    base.zip(shift).ok_or_else(|| not_ready("pointer encoding"))
}

fn code_offsets(tables: &VmStructs) -> Result<CodeOffsets, Unsupported> {
    let one = |name| tables.require(&[name]);
    let immutable_data = tables.find(&["nmethod::_immutable_data"]);
    let metadata = match (tables.find(&["CodeBlob::_mutable_data"]), immutable_data) {
        (Some(data), _) => {
            Metadata::Mutable { data, relocation_bytes: one("CodeBlob::_relocation_size")? }
        }
        (None, Some(_)) => Metadata::AfterData {
            data: one("CodeBlob::_data_offset")?,
            offset: one("nmethod::_metadata_offset")?,
        },
        (None, None) => Metadata::InBlob(one("nmethod::_metadata_offset")?),
    };
    Ok(CodeOffsets {
        method: tables.require(&["nmethod::_method", "CompiledMethod::_method"])?,
        level: one("nmethod::_comp_level")?,
        state: one("nmethod::_state")?,
        entry_bci: one("nmethod::_entry_bci")?,
        entry: tables.require(&["nmethod::_entry_point", "nmethod::_entry_offset"])?,
        verified_entry: tables
            .require(&["nmethod::_verified_entry_point", "nmethod::_verified_entry_offset"])?,
        entries_are_offsets: tables.find(&["nmethod::_entry_point"]).is_none(),
        stubs: one("nmethod::_stub_offset")?,
        pcs: one("nmethod::_scopes_pcs_offset")?,
        pcs_end: match immutable_data {
            Some(_) => one("nmethod::_scopes_data_offset")?,
            None => one("nmethod::_dependencies_offset")?,
        },
        scopes: match tables.find(&["nmethod::_scopes_data_offset"]) {
            Some(offset) => Scopes::Offset(offset),
            None => Scopes::Pointer(one("CompiledMethod::_scopes_data_begin")?),
        },
        immutable_data,
        metadata,
    })
}
