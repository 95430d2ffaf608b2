//! Methods: their names, their lines, and the code that runs them.

use super::{Fields, Hotspot, read_unsigned5};

pub(super) const ACC_PRIVATE: u16 = 0x2;
pub(super) const ACC_STATIC: u16 = 0x8;
const ACC_NATIVE: u16 = 0x100;
pub(super) const ACC_INTERFACE: u16 = 0x200;
pub(super) const ACC_ABSTRACT: u16 = 0x400;
const HAS_LINE_TABLE: u16 = 1;
pub(super) const IS_OVERPASS: u16 = 0x40;
const TAG_UTF8: u8 = 1;

/// Longer names are cut.
const MAX_SYMBOL_BYTES: usize = 4096;
const USUAL_SYMBOL_BYTES: usize = 160;

/// A method has at most 65,535 bytecodes, and a line seldom takes more than a byte.
const MAX_LINE_TABLE_BYTES: usize = 1 << 16;

/// A lambda's class has a few dozen constants.
const MAX_LAMBDA_CONSTANTS: usize = 256;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct MethodInfo {
    /// As the JVM writes it: `java/util/TreeMap`.
    pub class: String,
    pub name: String,
    pub descriptor: String,
    /// For a method of a lambda's class, the method that holds the lambda's body.
    pub lambda_body: Option<String>,
    pub is_native: bool,
    /// The first bytecode index of each line, and the line; sorted.
    pub lines: Vec<(u16, u16)>,
}

/// What changes about a method as it runs, and where the interpreter reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MethodState {
    pub const_method: u64,
    /// The nmethod that new calls enter; 0 if they are interpreted.
    pub code: u64,
    /// False only if it has never been called. Under `-Xint` that cannot be told, so it is true.
    pub has_run: bool,
    pub is_native: bool,
    pub is_abstract: bool,
    pub access_flags_address: u64,
    pub max_locals_address: u64,
    pub parameter_words_address: u64,
}

impl Hotspot {
    pub fn method_state(&self, method: u64) -> Option<MethodState> {
        let at = &self.offsets.method;
        let fields = Fields(self.memory.array(method, at.bytes)?);
        let (const_method, code): (u64, u64) = (fields.get(at.const_method)?, fields.get(at.code)?);
        let access: u16 = fields.get(at.access_flags)?;
        // The interpreter makes the counters at the first call, unless a compiler that inlined the
        // method has given it a profile to count in.
        let is_counted =
            fields.get::<u64>(at.counters)? != 0 || fields.get::<u64>(at.profile)? != 0;
        Some(MethodState {
            const_method,
            code,
            has_run: code != 0 || is_counted || !at.counts_calls,
            is_native: access & ACC_NATIVE != 0,
            is_abstract: access & ACC_ABSTRACT != 0,
            access_flags_address: method.checked_add(at.access_flags)?,
            max_locals_address: const_method.checked_add(at.max_locals)?,
            parameter_words_address: const_method.checked_add(at.parameter_words)?,
        })
    }

    pub fn method_id(&self, state: &MethodState) -> u32 {
        self.layout.method_id(&self.memory, state.const_method)
    }

    /// The class and the name of a method.
    fn method_name(&self, const_method: u64) -> Option<(String, String)> {
        let at = &self.offsets.method;
        let fields = Fields(self.memory.array(const_method, at.const_bytes)?);
        let pool = fields.get(at.constants)?;
        let class = self.class_name(self.pointer(pool, at.pool_holder)?)?;
        Some((class, self.constant(pool, fields.get(at.name_index)?)?))
    }

    pub fn method_holder(&self, const_method: u64) -> Option<u64> {
        let at = &self.offsets.method;
        self.pointer(self.pointer(const_method, at.constants)?, at.pool_holder)
    }

    pub fn method_info(&self, state: &MethodState) -> Option<MethodInfo> {
        let at = &self.offsets.method;
        let (class, name) = self.method_name(state.const_method)?;
        let fields = Fields(self.memory.array(state.const_method, at.const_bytes)?);
        let pool = fields.get(at.constants)?;
        let descriptor = self.constant(pool, fields.get(at.signature_index)?)?;
        let mut lines = Vec::new();
        if fields.get::<u16>(at.const_flags)? & HAS_LINE_TABLE != 0 {
            let table = at.const_bytes + usize::from(fields.get::<u16>(at.code_size)?);
            let length = (fields.get::<u32>(at.const_words)? as usize * 8).checked_sub(table)?;
            let bytes = self.memory.up_to(
                state.const_method.checked_add(table as u64)?,
                length.min(MAX_LINE_TABLE_BYTES),
            );
            lines = decode_lines(&bytes, self.offsets.unsigned5_excluded)?;
        }
        let lambda_body = class.contains("$$Lambda").then(|| self.lambda_body(pool)).flatten();
        let info =
            MethodInfo { class, name, descriptor, lambda_body, is_native: state.is_native, lines };
        Some(info).filter(|info| info.descriptor.starts_with('(') && !info.name.is_empty())
    }

    fn lambda_body(&self, pool: u64) -> Option<String> {
        let tags = self.byte_array(self.pointer(pool, self.offsets.method.pool_tags)?)?;
        let texts = (0..).zip(tags).take(MAX_LAMBDA_CONSTANTS).filter(|(_, tag)| *tag == TAG_UTF8);
        texts
            .filter_map(|(index, _)| self.constant(pool, index))
            .find(|text| text.starts_with("lambda$"))
    }

    /// An `Array<u1>`.
    pub(super) fn byte_array(&self, array: u64) -> Option<Vec<u8>> {
        self.memory.array(array.checked_add(4)?, self.memory.read::<u32>(array)? as usize)
    }

    /// An array of classes or methods.
    pub(super) fn pointer_array(&self, array: u64) -> Option<Vec<u64>> {
        let count = self.memory.read::<u32>(array)?.min(u16::MAX.into());
        self.memory.array(array.checked_add(8)?, count as usize)
    }

    pub(super) fn constant(&self, pool: u64, index: u16) -> Option<String> {
        self.symbol(self.symbol_address(pool, index)?)
    }

    pub(super) fn symbol_address(&self, pool: u64, index: u16) -> Option<u64> {
        Some(self.pointer(pool, self.offsets.method.pool_bytes + 8 * u64::from(index))? & !1)
    }

    pub(super) fn symbol(&self, symbol: u64) -> Option<String> {
        let mut fields = Fields(self.memory.up_to(symbol, USUAL_SYMBOL_BYTES));
        let length: u16 = fields.get(self.layout.symbol_length.into())?;
        let length = usize::from(length).min(MAX_SYMBOL_BYTES);
        let end = self.layout.symbol_body as usize + length;
        if end > fields.0.len() {
            fields.0 = self.memory.array(symbol, end)?;
        }
        let text = cesu8::from_java_cesu8(&fields.0[end - length..end]).ok()?;
        Some(text.into_owned())
    }
}

/// Each entry is the step from the previous one: 5 bits of bci and 3 of line, or an escape.
fn decode_lines(mut bytes: &[u8], excluded: u8) -> Option<Vec<(u16, u16)>> {
    let signed = |bytes: &mut &[u8]| {
        let zigzag = read_unsigned5(bytes, excluded)?;
        Some(((zigzag >> 1) ^ (zigzag & 1).wrapping_neg()) as u16)
    };
    let (mut bci, mut line, mut lines) = (0u16, 0u16, Vec::new());
    loop {
        let (bci_step, line_step) = match *bytes.split_off_first()? {
            0 => break,
            0xFF => (signed(&mut bytes)?, signed(&mut bytes)?),
            packed => (u16::from(packed >> 3), u16::from(packed & 7)),
        };
        (bci, line) = (bci.wrapping_add(bci_step), line.wrapping_add(line_step));
        lines.push((bci, line));
    }
    lines.sort_by_key(|(bci, _)| *bci);
    Some(lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_tables_decode_in_both_encodings() {
        // Line 100 at bci 0, line 102 at bci 5, and back to line 101 at bci 45.
        let old = [0xFF, 0, 200, 0, 5 << 3 | 2, 0xFF, 80, 1, 0];
        let new = [0xFF, 1, 201, 1, 5 << 3 | 2, 0xFF, 81, 2, 0];
        let lines = Some(vec![(0, 100), (5, 102), (45, 101)]);
        assert_eq!(decode_lines(&old, 0), lines);
        assert_eq!(decode_lines(&new, 1), lines);
        assert_eq!(decode_lines(&old[..5], 0), None);
    }
}
