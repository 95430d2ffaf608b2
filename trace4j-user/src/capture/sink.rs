//! Writes what was captured, defining each JVM, thread, method and frame in a file the first time
//! that the file needs it. That is what makes each file of a rotation complete in itself.

use std::io;
use std::rc::Rc;

use rustc_hash::FxHashSet;

use crate::java_names::{is_jdk, top_level_class};
use crate::naming::{Code, Node, Origins, Path, Symbol, Written};
use crate::recording::*;

pub struct JvmLabel {
    pub jvm: Jvm,
    pub pod: Pod,
    pub written: Written<JvmId>,
}

pub struct ThreadLabel {
    pub jvm: Rc<JvmLabel>,
    pub tid: u32,
    pub name: String,
    pub role: ThreadRole,
    pub written: Written<ThreadId>,
}

impl ThreadLabel {
    /// `name` is empty where it has none, or where that is not known.
    pub fn of_virtual(jvm: Rc<JvmLabel>, thread_id: u64, name: String) -> Self {
        Self {
            jvm,
            tid: FIRST_VIRTUAL_TID + (thread_id % u64::from(FIRST_VIRTUAL_TID)) as u32,
            name: if name.is_empty() { format!("virtual-{thread_id}") } else { name },
            role: ThreadRole::Application,
            written: Written::default(),
        }
    }
}

pub struct Sink {
    writer: Writer,
    /// Counts the files.
    pub file: u32,
    pub samples: u64,
    pub invocations: u64,
    /// Of this file: the classes whose origin it has, and those with new methods and without one.
    placed_classes: FxHashSet<Box<str>>,
    new_classes: FxHashSet<Box<str>>,
}

impl Sink {
    pub fn new(writer: Writer) -> Self {
        let (placed_classes, new_classes) = Default::default();
        Self { writer, file: 0, samples: 0, invocations: 0, placed_classes, new_classes }
    }

    pub fn next_file(&mut self, writer: Writer) {
        self.writer = writer;
        self.file += 1;
        self.placed_classes.clear();
    }

    pub fn push(&mut self, record: Record) {
        self.writer.push(record);
    }

    pub fn sample(&mut self, sample: Sample, context: SampleContext) {
        self.samples += 1;
        self.writer.push_sample(sample, context);
    }

    pub fn window(&mut self, window: Window, draw: Draw) {
        self.invocations += window.invocations.len() as u64;
        self.writer.push_drawn(window, draw);
    }

    pub fn reach(&mut self, reach: Reach) {
        self.writer.push_reach(reach);
    }

    pub fn throttled(&mut self, throttled: Throttled) {
        self.writer.push_throttled(throttled);
    }

    pub fn other_costs(&mut self, costs: OtherCosts) {
        self.writer.push_other_costs(costs);
    }

    pub fn slow_call(&mut self, call: SlowCall) {
        self.writer.push_slow_call(call);
    }

    pub fn write_origins(&mut self, origins: &Origins) {
        for class in self.new_classes.drain() {
            if let Some((pid, path)) = origins.of(&class) {
                self.writer.push_origin(&class, pid, path);
                self.placed_classes.insert(class);
            }
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }

    pub fn file_bytes(&self) -> u64 {
        self.writer.written_bytes()
    }

    pub fn jvm(&mut self, label: &JvmLabel) -> JvmId {
        let known = label.written.get(self.file);
        known.unwrap_or_else(|| {
            let id = self.writer.jvm(label.jvm.clone());
            if label.pod != *Pod::NONE {
                self.writer.push_pod(id, label.pod.clone());
            }
            label.written.set(self.file, id)
        })
    }

    pub fn thread(&mut self, label: &ThreadLabel) -> ThreadId {
        label.written.get(self.file).unwrap_or_else(|| {
            let jvm = self.jvm(&label.jvm);
            let thread = Thread { jvm, tid: label.tid, name: label.name.clone(), role: label.role };
            label.written.set(self.file, self.writer.thread(thread))
        })
    }

    pub fn method(&mut self, symbol: &Symbol) -> MethodId {
        let known = symbol.written.get(self.file);
        known.unwrap_or_else(|| {
            let class = top_level_class(&symbol.method.name);
            if !is_jdk(class) && !self.placed_classes.contains(class) {
                self.new_classes.insert(class.into());
            }
            symbol.written.set(self.file, self.writer.method(symbol.method.clone()))
        })
    }

    pub fn stack(&mut self, path: &Path) -> StackId {
        let mut parent = StackId::EMPTY;
        let mut new: Vec<&Node> = Vec::new();
        for node in std::iter::successors(path.as_deref(), |node| node.parent.as_deref()) {
            if let Some(id) = node.written.get(self.file) {
                parent = id;
                break;
            }
            new.push(node);
        }
        // Methods first, so that the frames follow one another and compress well.
        let methods: Vec<_> = new.iter().map(|node| self.method(&node.location.symbol)).collect();
        for (node, method) in new.into_iter().zip(methods).rev() {
            let frame =
                Frame { parent, method, line: node.location.line, kind: node.location.kind };
            parent = node.written.set(self.file, self.writer.frame(frame));
        }
        parent
    }

    /// Describes a version of a method, unless the file has it and there is nothing to add.
    pub fn compilation(
        &mut self,
        jvm: &JvmLabel,
        code: &Code,
        time_ns: Option<u64>,
        inlined: &[Rc<Symbol>],
    ) {
        if code.compilation_written.get(self.file).is_some()
            && time_ns.is_none()
            && inlined.is_empty()
        {
            return;
        }
        code.compilation_written.set(self.file, ());
        let method = self.method(&code.method.symbol);
        let mut inlined: Vec<_> = inlined.iter().map(|symbol| self.method(symbol)).collect();
        inlined.sort_unstable();
        inlined.dedup();
        let nmethod = &code.nmethod;
        let compilation = Compilation {
            jvm: self.jvm(jvm),
            compile_id: nmethod.compile_id,
            method,
            tier: code.tier,
            osr: nmethod.osr,
            time_ns,
            size_bytes: (nmethod.code.end - nmethod.code.start) as u32,
            inlined,
        };
        self.push(Record::Compilation(compilation));
    }
}
