//! A thread's stack at one moment.

use std::rc::Rc;

use trace4j_ebpf::infer::Check;
use trace4j_ebpf::layout::Span;
use trace4j_ebpf::walk::METHOD_BELOW_FP;
use trace4j_ebpf::work::{LoopFrame, MAX_FINGERPRINT_WORDS};

use crate::hotspot::Hotspot;
use crate::naming::{NamedStack, Node, Path, PhysicalFrame};
use crate::recording::{FrameKind, StackState};

/// An interpreted frame reaches at least this far below the slot of its return address.
const FIXED_FRAME_BYTES: u64 = 64;

const USUAL_DEPTH: usize = 64;

pub struct StackSnapshot {
    pub path: Path,
    /// The Java frames, root first.
    pub frames: Vec<Rc<Node>>,
    /// The frames that are not inlined, each with its index in `frames`.
    physical: Vec<(usize, PhysicalFrame)>,
}

/// A frame that a watch can see return.
#[derive(Clone, Copy)]
pub struct WatchableFrame {
    pub depth: usize,
    pub height_bytes: u32,
}

/// The Java frames of a path, root first.
pub fn java_frames(path: &Path) -> Vec<Rc<Node>> {
    let nodes = std::iter::successors(path.as_ref(), |node| node.parent.as_ref());
    let mut frames = Vec::with_capacity(USUAL_DEPTH);
    frames.extend(nodes.filter(|it| it.location.kind.tier().is_some()).cloned());
    frames.reverse();
    frames
}

impl StackSnapshot {
    /// `None` unless the stack is whole.
    pub fn new(stack: &NamedStack) -> Option<Self> {
        let frames = java_frames(&stack.path);
        let is_physical =
            |depth: &usize| matches!(frames[*depth].location.kind, FrameKind::Java(_));
        let mut depths = Vec::with_capacity(stack.java_frames.len());
        depths.extend((0..frames.len()).filter(is_physical));
        let is_whole = stack.state == StackState::Whole && depths.len() == stack.java_frames.len();
        let physical = depths.into_iter().zip(stack.java_frames.iter().rev().cloned()).collect();
        (is_whole && !frames.is_empty()).then_some(Self {
            path: stack.path.clone(),
            frames,
            physical,
        })
    }

    /// The index from the root of the physical frame that holds the frame at `depth`.
    fn index_holding(&self, depth: usize) -> usize {
        self.physical.partition_point(|(own, _)| *own <= depth).saturating_sub(1)
    }

    /// How many physical frames are inside the one that holds the frame at `depth`.
    pub fn frames_inside(&self, depth: usize) -> usize {
        self.physical.len() - 1 - self.index_holding(depth)
    }

    fn watchable(&self, index: usize) -> Option<WatchableFrame> {
        let (depth, frame) = self.physical.get(index)?;
        (frame.height_bytes != 0)
            .then_some(WatchableFrame { depth: *depth, height_bytes: frame.height_bytes })
    }

    pub fn has_frame_at(&self, height_bytes: u32) -> bool {
        self.physical.iter().any(|(_, frame)| frame.height_bytes == height_bytes)
    }

    pub fn frame_holding(&self, depth: usize) -> Option<WatchableFrame> {
        self.watchable(self.index_holding(depth))
    }

    /// The outermost physical frame with at least `depth` frames around it.
    pub fn frame_from(&self, depth: usize) -> Option<WatchableFrame> {
        self.watchable(self.physical.partition_point(|(own, _)| *own < depth))
    }

    /// Identifies the frame at `depth`: its method, its compile id and its stack height.
    pub fn frame_key(&self, depth: usize) -> (u64, u32, u32) {
        let frame = &self.physical[self.index_holding(depth)].1;
        (
            frame.method,
            frame.code.as_ref().map_or(0, |it| it.nmethod.compile_id),
            frame.height_bytes,
        )
    }

    /// The frame at `depth`, for the kernel to compare from one moment to the next.
    pub fn loop_frame(&self, depth: usize, stack: &Span, jvm: &Hotspot) -> Option<LoopFrame> {
        let frame = &self.physical[self.index_holding(depth)].1;
        let height_bytes = Some(frame.height_bytes).filter(|bytes| *bytes != 0)?;
        let slot = stack.end().checked_sub(height_bytes.into())?;
        let most_words = if jvm.moves_concurrently { 0 } else { MAX_FINGERPRINT_WORDS as u64 - 1 };
        let Some(code) = &frame.code else {
            // Its locals are above its return address. The frames further out do not change either.
            let height_bytes = height_bytes + 8 + METHOD_BELOW_FP as u32;
            return Some(LoopFrame {
                guard: Check { height_bytes, low_half: frame.method as u32 },
                bottom: slot.checked_sub(FIXED_FRAME_BYTES)?,
                words_at: slot + 8,
                word_count: most_words,
            });
        };
        let bottom = (slot + 8).checked_sub(code.nmethod.frame_bytes.into())?;
        Some(LoopFrame {
            guard: Check { height_bytes, low_half: jvm.memory.read(slot)? },
            bottom,
            words_at: bottom,
            word_count: most_words.min(slot.checked_sub(bottom)? / 8),
        })
    }
}
