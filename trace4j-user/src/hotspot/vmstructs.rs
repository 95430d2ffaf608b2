//! The tables in which HotSpot describes its own types to debuggers.

use rustc_hash::FxHashMap;

use super::Memory;

/// Several times what any JDK has.
const MAX_ENTRIES: u64 = 8192;

/// A JVM, or a part of one, that trace4j cannot read with certainty.
#[derive(Clone, Debug, thiserror::Error)]
#[error("unsupported JVM: {0}")]
pub struct Unsupported(pub String);

#[derive(Default)]
pub struct VmStructs {
    /// By `Type::field`: the offset, or the address of a static field.
    fields: FxHashMap<String, u64>,
    sizes: FxHashMap<String, u64>,
    constants: FxHashMap<String, i32>,
}

impl VmStructs {
    /// `symbol` gives the address in the process of a symbol that libjvm exports. The tables are
    /// filled when the library is initialised, so this fails on a JVM that is just starting.
    pub fn read(
        memory: &Memory,
        symbol: impl Fn(&str) -> Option<u64>,
    ) -> Result<Self, Unsupported> {
        Self::read_tables(memory, &|name| memory.read(symbol(&format!("gHotSpotVM{name}"))?))
            .filter(|tables| !tables.fields.is_empty() && !tables.sizes.is_empty())
            .ok_or_else(|| Unsupported("it does not have HotSpot's VMStructs tables".into()))
    }

    fn read_tables(memory: &Memory, exported: &dyn Fn(&str) -> Option<u64>) -> Option<Self> {
        let rows = |table: &str, entry: &str, columns: &[&str]| -> Option<Vec<Vec<u64>>> {
            let (start, stride) = (exported(table)?, exported(&format!("{entry}ArrayStride"))?);
            let offset =
                |column| usize::try_from(exported(&format!("{entry}{column}Offset"))?).ok();
            let offsets: Vec<usize> = columns.iter().map(offset).collect::<Option<_>>()?;
            let stride = Some(stride).filter(|stride| (8..=128).contains(stride))?;
            let bytes = memory.up_to(start, (stride * MAX_ENTRIES) as usize);
            let row = |row: &[u8]| -> Option<Vec<u64>> {
                let word = |at: &usize| Some(u64::from_le_bytes(*row.get(*at..)?.first_chunk()?));
                offsets.iter().map(word).collect::<Option<Vec<_>>>().filter(|row| row[0] != 0)
            };
            Some(bytes.chunks_exact(stride as usize).map_while(row).collect())
        };
        let mut tables = Self::default();
        let columns = ["TypeName", "FieldName", "IsStatic", "Offset", "Address"];
        for row in rows("Structs", "StructEntry", &columns)? {
            let name = format!("{}::{}", memory.c_string(row[0])?, memory.c_string(row[1])?);
            tables.fields.insert(name, if row[2] as u32 != 0 { row[4] } else { row[3] });
        }
        for row in rows("Types", "TypeEntry", &["TypeName", "Size"])? {
            tables.sizes.insert(memory.c_string(row[0])?, row[1]);
        }
        for row in rows("IntConstants", "IntConstantEntry", &["Name", "Value"])? {
            tables.constants.insert(memory.c_string(row[0])?, row[1] as i32);
        }
        Some(tables)
    }

    /// The offset of a field, or the address of a static one, under the first of its names that
    /// this JDK knows.
    pub fn find(&self, names: &[&str]) -> Option<u64> {
        names.iter().find_map(|name| self.fields.get(*name).copied())
    }

    pub fn require(&self, names: &[&str]) -> Result<u64, Unsupported> {
        self.find(names).ok_or_else(|| Unsupported(format!("it has no {}", names.join(" or "))))
    }

    pub fn size_of(&self, type_name: &str) -> Result<u64, Unsupported> {
        let size = self.sizes.get(type_name).copied();
        size.ok_or_else(|| Unsupported(format!("it has no type {type_name}")))
    }

    pub fn constant(&self, name: &str) -> Option<i32> {
        self.constants.get(name).copied()
    }

    /// The addresses of the values of the `-XX` flags that this JDK has among `names`.
    pub fn flag_addresses<const N: usize>(
        &self,
        memory: &Memory,
        names: [&str; N],
    ) -> Option<[Option<u64>; N]> {
        let flag = if self.sizes.contains_key("JVMFlag") { "JVMFlag" } else { "Flag" };
        let field = |name: &str| self.find(&[&format!("{flag}::{name}")]);
        let stride = self.size_of(flag).ok().filter(|size| (16..=128).contains(size))? as usize / 8;
        let count = memory.read::<u64>(field("numFlags")?)?.min(MAX_ENTRIES) as usize;
        let table = memory.array::<u64>(memory.pointer(field("flags")?)?, count * stride)?;
        let (name_at, address_at) = (field("_name")? as usize / 8, field("_addr")? as usize / 8);
        let mut found = [None; N];
        for row in table.chunks_exact(stride) {
            if let Some(name) = memory.c_string(*row.get(name_at)?)
                && let Some(index) = names.iter().position(|wanted| *wanted == name)
            {
                found[index] = Some(*row.get(address_at)?);
            }
        }
        Some(found)
    }

    /// The values of boolean `-XX` flags; `None` for those that this JDK does not have.
    pub fn flags<const N: usize>(
        &self,
        memory: &Memory,
        names: [&str; N],
    ) -> Option<[Option<bool>; N]> {
        let value = |address: Option<u64>| Some(memory.read::<u8>(address?)? != 0);
        Some(self.flag_addresses(memory, names)?.map(value))
    }

    /// The JDK's version string, such as `17.0.15+6`.
    pub fn release(&self, memory: &Memory) -> Option<String> {
        memory.c_string(memory.pointer(self.find(&["Abstract_VM_Version::_s_vm_release"])?)?)
    }
}
