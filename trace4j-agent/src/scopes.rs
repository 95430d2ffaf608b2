//! Which Java frames each instruction of a compiled method stands for.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// A method's id, and a bytecode index in it (negative at its entry).
pub type Scope = (u64, i32);

/// Deeper than HotSpot inlines, even through method handles.
const MAX_DEPTH: usize = 512;

/// A node of the scope tree: its caller, an index into the methods, and a bytecode index.
/// Nodes are referred to by their byte offset plus one; 0 is no node.
type Node = (u32, u32, i32);

/// A step in code offset from the record before, and the innermost node there.
type Record = (u32, u32);

/// A compiled method's scopes as a tree, in about five bytes for each place where they change.
///
/// The bytes are three postcard byte strings: method ids, nodes and records. They may be hostile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackedScopes(Box<[u8]>);

impl PackedScopes {
    fn parts(&self) -> (&[[u8; 8]], &[u8], &[u8]) {
        let (methods, nodes, records): (&[u8], _, _) =
            postcard::from_bytes(&self.0).unwrap_or_default();
        (methods.as_chunks().0, nodes, records)
    }

    /// The frames at `offset_bytes` from the start of the code, outermost first; empty if unknown.
    ///
    /// HotSpot describes an instruction at its end. So a return address takes the first record at
    /// or after it, and any other pc the first record after it.
    pub fn at(&self, offset_bytes: u32, is_return_address: bool) -> Vec<Scope> {
        self.find(u64::from(offset_bytes) + u64::from(!is_return_address)).unwrap_or_default()
    }

    fn find(&self, wanted_offset: u64) -> Option<Vec<Scope>> {
        let (methods, nodes, mut records) = self.parts();
        let mut offset = 0;
        let mut node = loop {
            let ((step, node), rest) = postcard::take_from_bytes::<Record>(records).ok()?;
            (offset, records) = (offset + u64::from(step), rest);
            if offset >= wanted_offset {
                break node;
            }
        };
        let mut scopes = Vec::new();
        while let Some(position) = node.checked_sub(1) {
            if scopes.len() == MAX_DEPTH {
                return None;
            }
            let (caller, method, bci): Node =
                postcard::from_bytes(nodes.get(position as usize..)?).ok()?;
            scopes.push((u64::from_le_bytes(*methods.get(method as usize)?), bci));
            node = caller;
        }
        scopes.reverse();
        Some(scopes)
    }

    /// Every method that occurs, once.
    pub fn methods(&self) -> Vec<u64> {
        self.parts().0.iter().copied().map(u64::from_le_bytes).collect()
    }

    pub fn len_bytes(&self) -> usize {
        self.0.len()
    }
}

/// Builds a [`PackedScopes`].
#[derive(Default)]
pub struct ScopePacker {
    methods: Vec<u8>,
    method_indexes: HashMap<u64, u32>,
    nodes: Vec<u8>,
    nodes_by_caller: HashMap<(u32, Scope), u32>,
    /// The scopes of the last record, with their nodes. The next record shares most of them.
    path: Vec<(Scope, u32)>,
    /// Code offsets and their nodes.
    records: Vec<(u32, u32)>,
}

impl ScopePacker {
    /// Adds the frames, outermost first, of the instruction that ends at `offset_bytes`.
    pub fn push(&mut self, offset_bytes: u32, scopes: impl IntoIterator<Item = Scope>) {
        let mut node = 0;
        for (depth, scope) in scopes.into_iter().enumerate() {
            if self.path.get(depth).is_none_or(|(known, _)| *known != scope) {
                self.path.truncate(depth);
                let callee = self.intern(node, scope);
                self.path.push((scope, callee));
            }
            node = self.path[depth].1;
        }
        self.records.push((offset_bytes, node));
    }

    fn intern(&mut self, caller: u32, scope @ (method, bci): Scope) -> u32 {
        *self.nodes_by_caller.entry((caller, scope)).or_insert_with(|| {
            let index = *self.method_indexes.entry(method).or_insert_with(|| {
                self.methods.extend(method.to_le_bytes());
                self.methods.len() as u32 / 8 - 1
            });
            let node = self.nodes.len() as u32 + 1;
            append::<Node>(&mut self.nodes, &(caller, index, bci));
            node
        })
    }

    pub fn finish(mut self) -> PackedScopes {
        self.records.sort_by_key(|(offset, _)| *offset);
        let (mut records, mut previous) = (Vec::new(), 0);
        // A look-up searches forward, so the last record of a run answers for all of it.
        for run in self.records.chunk_by(|a, b| a.1 == b.1) {
            let (offset, node) = run[run.len() - 1];
            append::<Record>(&mut records, &(offset - previous, node));
            previous = offset;
        }
        let mut bytes = Vec::new();
        append(&mut bytes, &(self.methods, self.nodes, records));
        PackedScopes(bytes.into())
    }
}

fn append<T: Serialize>(bytes: &mut Vec<u8>, value: &T) {
    postcard::to_io(value, bytes).expect("numbers and bytes can be written to memory");
}
