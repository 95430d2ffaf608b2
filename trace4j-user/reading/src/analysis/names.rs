//! Finds what a user means by a name.

use anyhow::{Result, bail};
use rustc_hash::FxHashSet;
use serde::Serialize;
use wildmatch::WildMatch;

use super::{Metric, View};
use crate::recording::{Method, MethodId, Sample, StackId, Trace};
use crate::text::{SUGGESTIONS, UNKNOWN_INLINED, near_matches, percent, spellings, split_method};

/// How the descriptor of a Kotlin suspend function ends.
const SUSPENDING: &str = "Lkotlin/coroutines/Continuation;)Ljava/lang/Object;";

/// Fewer samples with missing frames change no conclusion.
const NOTABLE_SHARE: f64 = 0.02;

/// The methods that a pattern with `*` wildcards names; an error with near matches if none.
///
/// The package and outer classes may be left out, and a descriptor may follow to pick one overload.
/// `Outer.Inner.method`, `Class::method`, `Class::new` and `pkg/Class.method` are understood.
pub fn find_methods(trace: &Trace, pattern: &str) -> Result<Vec<MethodId>> {
    let typed = pattern.trim();
    let (name, descriptor) = split_method(typed);
    let shortened = spellings(&name).flat_map(|name| {
        ["", "*.", "*$"].map(|left_out| (format!("{left_out}{name}"), descriptor))
    });
    let readings = [(typed.into(), "")].into_iter().chain(shortened);
    for (name, descriptor) in readings {
        let name = WildMatch::new(&name);
        let matches = |(_, method): &(u32, &Method)| {
            method.descriptor.starts_with(descriptor) && name.matches(&method.name)
        };
        let found = (0..).zip(&trace.methods).filter(matches);
        let found: Vec<_> = found.map(|(id, _)| MethodId(id)).collect();
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let names = trace.methods.iter().map(|method| method.name.as_str());
    let near = near_matches(&name, names);
    if near.is_empty() {
        bail!("no method in the recording matches \"{typed}\"");
    }
    bail!("no method in the recording matches \"{typed}\"; nearest: {}", near.join(", "))
}

/// Warns of the Kotlin suspend functions among the named and the timed methods.
pub(super) fn suspending_note(view: &View) -> Option<String> {
    let trace = &view.trace;
    let suspends = |method: &Method| method.descriptor.ends_with(SUSPENDING);
    // This spares other recordings a pass over their calls.
    trace.methods.iter().find(|method| suspends(method))?;
    let is_wanted = |id| view.has_method(id) && suspends(trace.method(id));
    let patterns = view.jvms().flat_map(|(id, _)| &trace.header(id).named_methods);
    let named = patterns.filter_map(|pattern| find_methods(trace, pattern).ok()).flatten();
    let mut methods: FxHashSet<_> = named.filter(|id| is_wanted(*id)).collect();
    view.for_each_call_of(is_wanted, |call| methods.extend([call.invocation.method])).ok()?;
    let names: Vec<_> = methods.iter().map(|id| short_name(&trace.method(*id).name)).collect();
    (!names.is_empty()).then(|| {
        format!(
            "A Kotlin suspend function returns when it suspends, so each resumption counts as a \
             call, and the time suspended is in none of them: {}.",
            some_of(names.into_iter())
        )
    })
}

/// Whether the JVM kept no record of the innermost inlined methods on this stack.
pub(crate) fn lacks_inlined_frames(trace: &Trace, stack: StackId) -> bool {
    let mut above_java = trace.frames_leaf_first(stack).take_while(|at| at.kind.tier().is_none());
    above_java.any(|at| trace.method(at.method).name == UNKNOWN_INLINED)
}

/// Warns if many samples lack the inlined methods that were in a loop, or that called a stub.
pub(super) fn unknown_inlined_note(view: &View) -> Option<String> {
    let trace = &view.trace;
    trace.methods.iter().find(|method| method.name == UNKNOWN_INLINED)?;
    let is_marked = |sample: &&Sample| lacks_inlined_frames(trace, sample.stack);
    let samples = || view.samples_of_any_method();
    let share = samples().filter(is_marked).count() as f64 / samples().count() as f64;
    (share >= NOTABLE_SHARE).then(|| {
        format!(
            "In {} of the samples the JVM did not record which inlined method was in a loop, or \
             had called System.arraycopy or a like routine. That time counts for a method around \
             it, and flame graphs show {UNKNOWN_INLINED}. Starting the JVM with \
             -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints records more of them.",
            percent(share)
        )
    })
}

/// The method that a command is about, and the metric of its figures.
#[derive(Debug, Serialize)]
pub struct Subject {
    pub method: String,
    pub descriptor: String,
    /// The other methods that the name matched.
    pub also_matched: Vec<String>,
    pub metric: String,
    pub unit: &'static str,
}

impl Subject {
    /// Takes the first of some ranked methods.
    pub(super) fn new(trace: &Trace, ranked: &[(MethodId, f64)], metric: Metric) -> Self {
        let Method { name: method, descriptor } = trace.method(ranked[0].0).clone();
        let others = ranked[1..].iter().map(|(id, _)| trace.method(*id));
        let also_matched = others.map(|it| format!("{}{}", it.name, it.descriptor)).collect();
        let (metric, unit) = (metric.name(trace).into(), metric.unit());
        Self { method, descriptor, also_matched, metric, unit }
    }

    /// The method's name with its parameters.
    pub fn signature(&self) -> String {
        format!("{}{}", self.method, parameters(&self.descriptor))
    }
}

/// The first few of some names, each once.
pub(super) fn some_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names: std::collections::BTreeSet<_> = names.collect();
    let more = names.len().saturating_sub(2 * SUGGESTIONS);
    let listed = names.into_iter().take(2 * SUGGESTIONS).collect::<Vec<_>>().join(", ");
    match more {
        0 if listed.is_empty() => "none".into(),
        0 => listed,
        _ => format!("{listed} and {more} more"),
    }
}

/// A Java method's name without its package. Any other name stays whole.
pub fn short_name(name: &str) -> &str {
    if name.contains([' ', ':', '[']) {
        return name;
    }
    name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..])
}

/// The parameters of a descriptor as Java writes them, without packages: `(int, String[])`.
pub fn parameters(descriptor: &str) -> String {
    let mut codes = descriptor.chars().skip(1).take_while(|code| *code != ')');
    let (mut types, mut dimensions) = (Vec::new(), 0);
    while let Some(code) = codes.next() {
        let class: String;
        let name = match code {
            '[' => {
                dimensions += 1;
                continue;
            }
            'L' => {
                class = codes.by_ref().take_while(|c| *c != ';').collect();
                class.rsplit('/').next().unwrap_or_default()
            }
            'B' => "byte",
            'C' => "char",
            'D' => "double",
            'F' => "float",
            'I' => "int",
            'J' => "long",
            'S' => "short",
            'Z' => "boolean",
            _ => "?",
        };
        types.push(format!("{name}{}", "[]".repeat(std::mem::take(&mut dimensions))));
    }
    format!("({})", types.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::synthetic::{MS, START_NS, Synthetic};
    use crate::recording::Header;

    #[test]
    fn nested_classes_and_constructors_are_found_as_source_writes_them() {
        let mut made = Synthetic::new();
        let [plain, sized, run] =
            ["a.B$C.<init>()V", "a.B$C.<init>(I)V", "a.B$C.run"].map(|name| made.method(name));
        let view = made.open();
        let found = |pattern| find_methods(&view.trace, pattern).unwrap_or_default();
        assert_eq!(found("a.B.C::new"), [plain, sized]);
        assert_eq!(found("C::new()"), [plain]);
        assert_eq!(found("B.C.run"), [run]);
        assert_eq!(found("a.B.*"), [], "a class's methods are not those of its inner classes");
    }

    #[test]
    fn only_named_or_timed_suspend_functions_are_noted() {
        let header = Header { named_methods: vec!["A.named".into()], ..Synthetic::header() };
        let mut made = Synthetic::with_header(header);
        let frame = |name| format!("A.{name}(I{SUSPENDING}");
        let [_, _, timed] = ["named", "sampled", "timed"].map(|name| made.method(&frame(name)));
        let call = made.call("A.plain", START_NS, MS);
        made.window(vec![call.clone()]);
        made.window(vec![crate::recording::Invocation { method: timed, ..call }]);
        let note = suspending_note(&made.open()).unwrap();
        assert!(note.ends_with(": A.named, A.timed."), "{note}");
    }

    #[test]
    fn unknown_inlined_frames_are_noted_where_they_are_many() {
        let note = |marked| {
            let mut made = Synthetic::new();
            made.samples(START_NS, marked, &format!("A.main;{UNKNOWN_INLINED};%copy;[kernel]"));
            made.samples(START_NS, 100 - marked, "A.main;+A.work");
            unknown_inlined_note(&made.open())
        };
        assert!(note(30).is_some_and(|note| note.starts_with("In 30.0% of the samples")));
        assert_eq!(note(1), None);
    }
}
