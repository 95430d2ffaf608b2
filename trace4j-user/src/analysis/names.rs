//! Finds what a user means by a name.

use anyhow::{Result, bail};
use serde::Serialize;
use wildmatch::WildMatch;

use super::Metric;
use crate::recording::{Method, MethodId, Trace};
use crate::text::{SUGGESTIONS, near_matches, split_method};

/// The methods that a pattern with `*` wildcards names; an error with near matches if none.
///
/// The package and outer classes may be left out, and a descriptor may follow to pick one overload. `Class::method`
/// and `pkg/Class.method`, as other tools print them, are understood.
pub fn find_methods(trace: &Trace, pattern: &str) -> Result<Vec<MethodId>> {
    let typed = pattern.trim();
    let (name, descriptor) = split_method(typed);
    let shortened = ["", "*.", "*$"].map(|left_out| (format!("{left_out}{name}"), descriptor));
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
