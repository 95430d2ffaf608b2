//! Methods that follow each other at one address.

use std::collections::HashSet;

use fastrand::Rng;

use super::fake_jvm::{FakeJvm, MEMORY};
use crate::layout::JvmLayout;

const CONST_METHOD: u64 = MEMORY.start + 0x100;
const POOL: u64 = MEMORY.start + 0x200;
const CLASS: u64 = MEMORY.start + 0x300;
const SYMBOL: u64 = MEMORY.start + 0x400;

#[derive(Clone, Copy, Default)]
struct Loaded<'a> {
    class: &'a str,
    random_bits: u16,
    references: u16,
    code_bytes: u16,
    name_index: u16,
}

/// With the symbols of JDK 17.
fn id_of(jvm: &mut FakeJvm, loaded: Loaded) -> u32 {
    let layout = JvmLayout {
        const_method_code_size: 8,
        symbol_hash: 2,
        symbol_length: 4,
        symbol_body: 6,
        ..JvmLayout::default()
    };
    for (from, to) in [(CONST_METHOD, POOL), (POOL, CLASS), (CLASS, SYMBOL)] {
        jvm.write(from, to);
    }
    jvm.write(CONST_METHOD + 8, u64::from(loaded.name_index) << 16 | u64::from(loaded.code_bytes));
    let header = [loaded.references, loaded.random_bits, loaded.class.len() as u16];
    let mut symbol = [bytemuck::bytes_of(&header), loaded.class.as_bytes()].concat();
    symbol.resize(64, 0);
    for (word, address) in symbol.as_chunks().0.iter().zip((SYMBOL..).step_by(8)) {
        jvm.write(address, u64::from_le_bytes(*word));
    }
    layout.method_id(&*jvm, CONST_METHOD)
}

#[test]
fn generated_classes_differ_even_with_the_same_random_bits() {
    let mut jvm = FakeJvm::new(&mut Rng::with_seed(0), 0);
    let names = (0..2000).flat_map(|n| [format!("Payload{n:04}"), format!("P{n}")]);
    let ids = names.map(|class| id_of(&mut jvm, Loaded { class: &class, ..Loaded::default() }));
    assert_eq!(HashSet::<u32>::from_iter(ids).len(), 4000);
}

#[test]
fn a_class_that_comes_back_with_other_methods_differs() {
    let mut jvm = FakeJvm::new(&mut Rng::with_seed(0), 0);
    let first = Loaded { class: "Script1", code_bytes: 30, name_index: 9, ..Loaded::default() };
    let id = id_of(&mut jvm, first);
    assert_ne!(id, id_of(&mut jvm, Loaded { code_bytes: 31, ..first }));
    assert_ne!(id, id_of(&mut jvm, Loaded { name_index: 10, ..first }));
    assert_ne!(id, id_of(&mut jvm, Loaded { random_bits: 1, ..first }));
}

#[test]
fn further_references_to_the_name_change_nothing() {
    let mut jvm = FakeJvm::new(&mut Rng::with_seed(0), 0);
    for class in ["A", "Ab", "Abc", "Abcdefgh", "com/example/Service"] {
        let first = Loaded { class, references: 1, ..Loaded::default() };
        assert_eq!(id_of(&mut jvm, first), id_of(&mut jvm, Loaded { references: 0x202, ..first }));
    }
}
