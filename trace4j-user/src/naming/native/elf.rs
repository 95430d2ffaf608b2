//! The functions of one untrusted ELF file.
//!
//! The file is read, never mapped, since its owner can truncate it. Only addresses stay in memory,
//! 16 bytes a function; a name is read and demangled when it is asked for.

use std::ffi::CStr;
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;
use std::time::SystemTime;

use cpp_demangle::{DemangleOptions, Symbol};
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, NoteIterator};
use object::{LittleEndian as LE, Pod};

/// libjvm's largest table has 3.3 MB. A file with a larger one is named as a whole.
const MAX_TABLE_BYTES: u64 = 64 << 20;
const MAX_NOTE_BYTES: u64 = 4096;
const MAX_NAME_BYTES: usize = 2048;
/// The host's only: a container's debug file could rename the functions of a library that it
/// shares with other containers.
const DEBUG_FILES: &str = "/usr/lib/debug/.build-id";

pub struct Library {
    file: File,
    version: (u64, SystemTime),
    tables: OnceLock<Option<Tables>>,
}

impl Library {
    pub fn new(file: File) -> Option<Self> {
        Some(Self { version: version(&file)?, file, tables: OnceLock::new() })
    }

    /// A file that was rewritten in place no longer fits the addresses that were read from it.
    pub fn is_unchanged(&self) -> bool {
        version(&self.file) == Some(self.version)
    }

    pub fn function_at(&self, file_offset: u64) -> Option<String> {
        let tables = self.tables.get_or_init(|| Tables::read(&self.file, Path::new(DEBUG_FILES)));
        tables.as_ref()?.function_at(&self.file, file_offset).filter(|_| self.is_unchanged())
    }
}

fn version(file: &File) -> Option<(u64, SystemTime)> {
    let metadata = file.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

struct Segment {
    file_offsets: Range<u64>,
    address: u64,
}

struct Function {
    address: u64,
    size_bytes: u32,
    name_offset: u32,
}

pub struct Tables {
    segments: Vec<Segment>,
    /// By address.
    functions: Vec<Function>,
    names_offset: u64,
    /// Holds the names, if the library itself doesn't.
    debug_file: Option<File>,
}

impl Tables {
    pub fn read(file: &File, debug_files: &Path) -> Option<Self> {
        let library = Elf::read(file)?;
        let segments = library.code_segments()?;
        let with = |(functions, names_offset), debug_file| Self {
            segments,
            functions,
            names_offset,
            debug_file,
        };
        if let Some(all) = library.functions(elf::SHT_SYMTAB) {
            return Some(with(all, None));
        }
        let debug_file =
            library.debug_file_name().and_then(|name| File::open(debug_files.join(name)).ok());
        match debug_file.as_ref().and_then(|file| Elf::read(file)?.functions(elf::SHT_SYMTAB)) {
            Some(all) => Some(with(all, debug_file)),
            None => Some(with(library.functions(elf::SHT_DYNSYM)?, None)),
        }
    }

    pub fn function_at(&self, file: &File, file_offset: u64) -> Option<String> {
        let segment = self.segments.iter().find(|it| it.file_offsets.contains(&file_offset))?;
        let address = segment.address.checked_add(file_offset - segment.file_offsets.start)?;
        let following = self.functions.partition_point(|function| function.address <= address);
        let function = self.functions[..following].last();
        let function = function.filter(|it| address - it.address < u64::from(it.size_bytes))?;

        let mut name = [0; MAX_NAME_BYTES + 1];
        let position = self.names_offset.checked_add(function.name_offset.into())?;
        let names = self.debug_file.as_ref().unwrap_or(file);
        names.read_at(&mut name[..MAX_NAME_BYTES], position).ok()?;
        let name = CStr::from_bytes_until_nul(&name).ok()?.to_string_lossy();
        Some(readable(&name)).filter(|name| !name.is_empty())
    }
}

pub struct Elf<'a> {
    file: &'a File,
    header: FileHeader64<LE>,
    sections: Vec<SectionHeader64<LE>>,
}

impl<'a> Elf<'a> {
    pub fn read(file: &'a File) -> Option<Self> {
        let header = *table::<FileHeader64<LE>>(file, 0, 1)?.first()?;
        (header.is_supported() && header.is_little_endian()).then_some(())?;
        let sections = table(file, header.e_shoff.get(LE), header.e_shnum.get(LE).into())?;
        Some(Self { file, header, sections })
    }

    fn code_segments(&self) -> Option<Vec<Segment>> {
        let (offset, count) = (self.header.e_phoff.get(LE), self.header.e_phnum.get(LE));
        let headers = table::<ProgramHeader64<LE>>(self.file, offset, count.into())?;
        let code = headers.iter().filter(|header| {
            header.p_type.get(LE) == elf::PT_LOAD && header.p_flags.get(LE) & elf::PF_X != 0
        });
        let segments = code.map(|header| {
            let start = header.p_offset.get(LE);
            let file_offsets = start..start.saturating_add(header.p_filesz.get(LE));
            Segment { file_offsets, address: header.p_vaddr.get(LE) }
        });
        Some(segments.collect())
    }

    fn sections_of(&self, kind: u32) -> impl Iterator<Item = &SectionHeader64<LE>> {
        self.sections.iter().filter(move |section| section.sh_type.get(LE) == kind)
    }

    fn contents<T: Pod>(&self, section: &SectionHeader64<LE>) -> Option<Vec<T>> {
        let count = section.sh_size.get(LE) / size_of::<T>() as u64;
        table(self.file, section.sh_offset.get(LE), count)
    }

    /// The functions of a symbol table, and where their names start in the file.
    fn functions(&self, kind: u32) -> Option<(Vec<Function>, u64)> {
        let section = self.sections_of(kind).next()?;
        let names_section = self.sections.get(section.sh_link.get(LE) as usize)?;
        let symbols = self.contents::<Sym64<LE>>(section)?;
        let defined = symbols.iter().filter(|symbol| {
            symbol.st_type() == elf::STT_FUNC && symbol.st_shndx.get(LE) != elf::SHN_UNDEF
        });
        let functions = defined.filter_map(|symbol| {
            let size_bytes = u32::try_from(symbol.st_size.get(LE)).ok().filter(|size| *size > 0)?;
            let (address, name_offset) = (symbol.st_value.get(LE), symbol.st_name.get(LE));
            Some(Function { address, size_bytes, name_offset })
        });
        let mut functions: Vec<_> = functions.collect();
        drop(symbols);

        // Of a function's aliases keep the public one: `malloc`, not `__libc_malloc`.
        let names = self.contents::<u8>(names_section)?;
        let obscurity = |function: &Function| {
            let name = names.iter().skip(function.name_offset as usize).take(64);
            let underscores = name.clone().take_while(|byte| **byte == b'_').count();
            (underscores, name.take_while(|byte| !matches!(byte, 0 | b'@')).count())
        };
        // The loader waits for this while classes may unload, so only aliases' names are scanned.
        functions.sort_by_key(|function| function.address);
        functions.dedup_by(|alias, kept| {
            let is_alias = alias.address == kept.address;
            if is_alias && obscurity(alias) < obscurity(kept) {
                std::mem::swap(alias, kept);
            }
            is_alias
        });
        functions.shrink_to_fit();
        Some((functions, names_section.sh_offset.get(LE)))
    }

    /// `ab/cdef.debug`, from the build id.
    pub fn debug_file_name(&self) -> Option<String> {
        let notes = self.sections_of(elf::SHT_NOTE);
        notes.filter(|section| section.sh_size.get(LE) <= MAX_NOTE_BYTES).take(16).find_map(
            |section| {
                let bytes = self.contents::<u8>(section)?;
                let notes =
                    NoteIterator::<FileHeader64<LE>>::new(LE, section.sh_addralign.get(LE), &bytes);
                let id = notes.ok()?.map_while(Result::ok).find(|note| {
                    note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
                })?;
                let digits: String = id.desc().iter().map(|byte| format!("{byte:02x}")).collect();
                digits.split_at_checked(2).map(|(folder, rest)| format!("{folder}/{rest}.debug"))
            },
        )
    }
}

fn table<T: Pod>(file: &File, offset: u64, count: u64) -> Option<Vec<T>> {
    let length = count.checked_mul(size_of::<T>() as u64).filter(|it| *it <= MAX_TABLE_BYTES)?;
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).ok()?;
    object::pod::slice_from_all_bytes(&bytes).ok().map(<[T]>::to_vec)
}

/// A symbol as its author wrote it: demangled, less parameters, `@VERSION` and `.cold`.
pub fn readable(symbol: &str) -> String {
    let plain = symbol.split(['@', '.']).next().filter(|it| !it.is_empty()).unwrap_or(symbol);
    // Without the prefix, a C function called `i` would be demangled to `int`.
    if plain.starts_with("_Z")
        && let Ok(parsed) = Symbol::new(plain)
    {
        let mut name = BoundedName(String::new());
        let options = DemangleOptions::new().no_params().no_return_type();
        if parsed.structured_demangle(&mut name, &options).is_ok() {
            return name.0;
        }
    }
    plain.into()
}

/// Back-references let a short symbol stand for an exponentially long name.
struct BoundedName(String);

impl fmt::Write for BoundedName {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}
