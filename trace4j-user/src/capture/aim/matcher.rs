//! Finds the methods that `--method` names, as their classes are loaded.
//!
//! Each class is first checked for matching names. If that finds abstract or interface methods, a
//! second pass finds their implementations.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashSet;
use wildmatch::WildMatch;

use crate::capture::now_ns;
use crate::hotspot::{ClassScanner, Hotspot, MAX_INHERITED_METHODS, Member, Signature};
use crate::naming::class_name;
use crate::text::{near_matches, spellings, split_method};

/// The loader works on classes for at most this long at a time.
const SLICE_NS: u64 = 15_000_000;

/// Scanning for new classes takes at most one part in so many of the loader's time.
const SCAN_DUTY: u64 = 250;

/// Once every exact name is found, only another copy of its class can come.
const LATE_SCAN_DUTY: u64 = 2_000;

/// At first it may take more, since a JVM that is starting has yet to load the classes.
const EAGER_SCAN_DUTY: u64 = 10;
const EAGER_NS: u64 = 3_000_000_000;

const MAX_NEAR_NAMES: usize = 4_000;
const MAX_RETRIES: u8 = 20;

/// Far more than the methods that can be watched.
const MAX_CONTRACTS: usize = 1 << 16;

/// Gives a method's name and descriptor as a recording would have them.
type FullName<'a> = dyn FnMut(u64) -> Option<(String, String)> + 'a;

struct Pattern {
    typed: String,
    /// Each way to spell the name, with what comes before its first wildcard.
    names: Vec<(WildMatch, String)>,
    /// Empty for all overloads.
    descriptor: String,
    has_wildcard: bool,
    /// The class without its package, for near matches.
    simple_class: String,
    matched: bool,
}

impl Pattern {
    fn new(typed: &str) -> Self {
        let (name, descriptor) = split_method(typed);
        let prefix = |name: &str| name.split(['*', '?']).next().unwrap_or_default().into();
        Self {
            typed: typed.trim().into(),
            names: spellings(&name).map(|name| (WildMatch::new(&name), prefix(&name))).collect(),
            descriptor: descriptor.into(),
            has_wildcard: name.contains(['*', '?']),
            simple_class: name.rsplit('.').nth(1).unwrap_or_default().to_lowercase(),
            matched: false,
        }
    }

    fn matches(&self, name: &str, descriptor: &str) -> bool {
        descriptor.starts_with(&self.descriptor)
            && self.names.iter().any(|(pattern, _)| pattern.matches(name))
    }

    fn may_match_in(&self, class: &str) -> bool {
        self.names.iter().any(|(_, prefix)| {
            let rest = prefix.strip_prefix(class);
            class.starts_with(prefix) || rest.is_some_and(|rest| rest.starts_with(['.', '$']))
        })
    }

    /// Whether the pattern may name a method that `class` inherits. Never with a wildcard, or
    /// `Cart.*` would include the methods of `Object`.
    fn may_be_inherited_by(&self, class: &str) -> bool {
        let is_in_class = |name: &str| name.rsplit_once('.').is_some_and(|(it, _)| it == class);
        !self.has_wildcard && self.names.iter().any(|(_, name)| is_in_class(name))
    }

    fn is_near(&self, class: &str) -> bool {
        let simple = class.rsplit('.').next().unwrap_or_default().to_lowercase();
        let inner = simple.rsplit('$').next().unwrap_or_default();
        [&simple, inner].iter().any(|name| {
            name.len().abs_diff(self.simple_class.len()) <= 2
                && strsim::osa_distance(name, &self.simple_class) <= 2
        })
    }
}

/// A type, a method that its subtypes implement, and the pattern that names that method.
type Contract = (u64, Signature, usize);

/// Classes to examine, each with the times that it was not ready.
type Queue = VecDeque<(u64, u8)>;

fn has_untried(queue: &Queue) -> bool {
    queue.front().is_some_and(|(_, retries)| *retries == 0)
}

pub(super) struct Matcher {
    patterns: Vec<Pattern>,
    scanner: ClassScanner,
    awaiting_names: Queue,
    awaiting_implementations: Queue,
    contracts: BTreeSet<Contract>,
    /// Some match was found through another class than its own.
    has_indirect_matches: bool,
    next_scan_ns: u64,
    eager_until_ns: u64,
    near_names: Vec<String>,
}

impl Matcher {
    pub fn new(typed: &[String]) -> Self {
        Self {
            patterns: typed.iter().map(|typed| Pattern::new(typed)).collect(),
            scanner: ClassScanner::default(),
            awaiting_names: Queue::new(),
            awaiting_implementations: Queue::new(),
            contracts: BTreeSet::new(),
            has_indirect_matches: false,
            next_scan_ns: 0,
            eager_until_ns: now_ns() + EAGER_NS,
            near_names: Vec::new(),
        }
    }

    /// Examines a class again, after another agent has redefined it.
    pub fn rescan(&mut self, class: u64) {
        self.awaiting_names.push_front((class, 0));
        // The new methods may match only through a subclass, so all classes are scanned again.
        if self.has_indirect_matches {
            self.scanner = ClassScanner::default();
        }
    }

    pub fn may_match_more(&self) -> bool {
        !self.contracts.is_empty()
            || self.patterns.iter().any(|pattern| !pattern.matched || pattern.has_wildcard)
    }

    pub fn is_behind(&self) -> bool {
        has_untried(&self.awaiting_names) || has_untried(&self.awaiting_implementations)
    }

    /// The addresses of `Method`s that match, from classes not seen before. An inherited one may
    /// come again with a new subclass. `full_name` gives a method's name and descriptor as a
    /// recording would have them.
    pub fn new_matches(
        &mut self,
        jvm: &Hotspot,
        mut full_name: impl FnMut(u64) -> Option<(String, String)>,
    ) -> Vec<u64> {
        self.scan_if_due(jvm);
        let (mut matches, until_ns) = (Vec::new(), now_ns() + SLICE_NS);
        let mut queue = std::mem::take(&mut self.awaiting_names);
        work_through(jvm, &mut queue, until_ns, |class| {
            self.match_names(jvm, class, &mut full_name, &mut matches)?;
            self.awaiting_implementations.push_front((class, 0));
            Some(())
        });
        self.awaiting_names = queue;
        // A class's supertypes are loaded before it, so by now their contracts are known.
        if !has_untried(&self.awaiting_names) {
            let mut queue = std::mem::take(&mut self.awaiting_implementations);
            if !self.contracts.is_empty() {
                work_through(jvm, &mut queue, until_ns, |class| {
                    self.match_implementations(jvm, class, &mut matches)
                });
                self.awaiting_implementations = queue;
            }
        }
        let mut seen = FxHashSet::default();
        matches.retain(|method| seen.insert(*method));
        matches
    }

    /// Takes the place of [`Matcher::new_matches`] while there is no room for more. Returns how many
    /// classes go unsearched.
    pub fn skip_new_classes(&mut self, jvm: &Hotspot) -> usize {
        self.scan_if_due(jvm);
        self.awaiting_implementations.clear();
        std::mem::take(&mut self.awaiting_names).len()
    }

    fn scan_if_due(&mut self, jvm: &Hotspot) {
        let start_ns = now_ns();
        if start_ns < self.next_scan_ns || self.is_behind() {
            return;
        }
        // The application's classes are the newest, and come first.
        let classes = self.scanner.new_classes(jvm).into_iter().rev();
        let has_found_classes = classes.len() != 0;
        classes.for_each(|class| self.awaiting_names.push_front((class, 0)));
        let duty = match (self.may_match_more(), start_ns < self.eager_until_ns) {
            (true, true) => EAGER_SCAN_DUTY,
            (false, false) if !has_found_classes => LATE_SCAN_DUTY,
            _ => SCAN_DUTY,
        };
        self.next_scan_ns = start_ns + duty * (now_ns() - start_ns);
    }

    fn contracts_of(&self, class: u64) -> impl Iterator<Item = Contract> {
        self.contracts.range((class, [0; 2], 0)..=(class, [u64::MAX; 2], usize::MAX)).copied()
    }

    /// `None` for a class that is still being built.
    fn match_names(
        &mut self,
        jvm: &Hotspot,
        class: u64,
        full_name: &mut FullName<'_>,
        matches: &mut Vec<u64>,
    ) -> Option<()> {
        let name = class_name(&jvm.class_name(class)?);
        // Its address may have been that of a class that is now unloaded.
        for contract in self.contracts_of(class).collect::<Vec<_>>() {
            self.contracts.remove(&contract);
        }
        let keeps_near = self.near_names.len() < MAX_NEAR_NAMES;
        let is_near = keeps_near
            && self.patterns.iter().any(|pattern| !pattern.matched && pattern.is_near(&name));
        if !is_near && !self.patterns.iter().any(|pattern| pattern.may_match_in(&name)) {
            return Some(());
        }
        let declared = named_members(jvm, class, full_name)?;
        let is_interface = jvm.is_interface(class)?;
        for index in 0..self.patterns.len() {
            let pattern = &self.patterns[index];
            let own = declared.iter().filter(|(_, name, kind)| pattern.matches(name, kind));
            let mut found: Vec<_> = own.map(|(member, ..)| (*member, is_interface)).collect();
            let is_declared = !found.is_empty();
            if !is_declared && pattern.may_be_inherited_by(&name) {
                found = inherited_matches(jvm, (class, &name), pattern, full_name)?;
                self.has_indirect_matches |= !found.is_empty();
            }
            for (member, is_of_interface) in found {
                let is_virtual = !member.is_static && !member.is_private;
                let is_contract = member.is_abstract || is_of_interface && is_virtual;
                if is_contract && self.contracts.len() < MAX_CONTRACTS {
                    self.contracts.insert((class, member.signature, index));
                }
                if !member.is_abstract && (is_declared || !is_contract) {
                    self.patterns[index].matched = true;
                    matches.push(member.method);
                }
            }
        }
        let concrete = declared.into_iter().filter(|(member, ..)| !member.is_abstract);
        self.near_names.extend(concrete.map(|(_, name, _)| name).filter(|_| keeps_near));
        Some(())
    }

    /// `None` for a class that is still being built.
    fn match_implementations(
        &mut self,
        jvm: &Hotspot,
        class: u64,
        matches: &mut Vec<u64>,
    ) -> Option<()> {
        let types = jvm.supertypes(class)?.into_iter().chain([class]);
        let contracts = types.flat_map(|it| self.contracts_of(it)).take(MAX_CONTRACTS);
        let contracts: BTreeSet<_> =
            contracts.map(|(_, signature, index)| (signature, index)).collect();
        // An interface's default methods are found through the classes that use them.
        if contracts.is_empty() || jvm.is_interface(class)? {
            return Some(());
        }
        let wanted = contracts.iter().map(|(signature, _)| *signature).collect();
        for member in jvm.implementations(class, wanted)? {
            for (_, index) in contracts.range((member.signature, 0)..(member.signature, usize::MAX))
            {
                self.patterns[*index].matched = true;
            }
            self.has_indirect_matches = true;
            matches.push(member.method);
        }
        Some(())
    }

    /// For each pattern that has matched nothing: the pattern, and the nearest names.
    pub fn unmatched(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        self.patterns.iter().filter(|pattern| !pattern.matched).map(|pattern| {
            let names = self.near_names.iter().map(String::as_str);
            (pattern.typed.as_str(), near_matches(&split_method(&pattern.typed).0, names))
        })
    }
}

/// Examines each queued class at most once, and queues again those that were not ready.
fn work_through(
    jvm: &Hotspot,
    queue: &mut Queue,
    until_ns: u64,
    mut examine: impl FnMut(u64) -> Option<()>,
) {
    for _ in 0..queue.len() {
        let Some((class, retries)) = queue.pop_front_if(|_| now_ns() < until_ns) else { break };
        let stalls = jvm.memory.stalls();
        if examine(class).is_none() && retries < MAX_RETRIES {
            let has_stalled = jvm.memory.stalls() != stalls;
            queue.push_back((class, if has_stalled { 1 } else { retries + 1 }));
        }
    }
}

/// A class's own methods, with their names and descriptors.
fn named_members(
    jvm: &Hotspot,
    class: u64,
    full_name: &mut FullName<'_>,
) -> Option<Vec<(Member, String, String)>> {
    let named = |member: Member| full_name(member.method).map(|(name, kind)| (member, name, kind));
    jvm.members(class)?.into_iter().map(named).collect()
}

/// The methods that a class inherits under a pattern's name, and whether each is an interface's.
fn inherited_matches(
    jvm: &Hotspot,
    (class, class_name): (u64, &str),
    pattern: &Pattern,
    full_name: &mut FullName<'_>,
) -> Option<Vec<(Member, bool)>> {
    let mut found: Vec<(Member, bool)> = Vec::new();
    let is_interface = jvm.is_interface(class)?;
    let (mut nearer, mut work) = (FxHashSet::default(), 0);
    for supertype in jvm.supertypes(class)? {
        let is_of_interface = jvm.is_interface(supertype)?;
        let members = named_members(jvm, supertype, full_name)?;
        work += 1 + members.len();
        for (member, name, descriptor) in members {
            let method = name.rsplit('.').next().unwrap_or_default();
            let stays_behind =
                member.is_private || method.starts_with('<') || member.is_static && is_of_interface;
            let is_inherited = !stays_behind && nearer.insert(member.signature);
            if is_inherited && pattern.matches(&format!("{class_name}.{method}"), &descriptor) {
                // A method that an interface inherits from `Object` matches its implementations
                // too.
                found.push((member, is_of_interface || is_interface));
            }
        }
        if work > MAX_INHERITED_METHODS {
            break;
        }
    }
    Some(found)
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn only_classes_that_could_match_are_examined() {
        let exact = Pattern::new(" java/util/TreeMap::put ");
        assert!(exact.may_match_in("java.util.TreeMap"));
        assert!(exact.matches("java.util.TreeMap.put", "(II)V"));
        assert!(
            !exact.may_match_in("java.util.Tree") && !exact.may_match_in("java.util.TreeMap$Entry")
        );
        assert!(exact.is_near("other.TreMap") && !exact.is_near("java.util.HashSet"));
        let wild = Pattern::new("com.shop.*.handle*");
        assert!(wild.may_match_in("com.shop.web.Cart") && !wild.may_match_in("com.shopping.Cart"));
    }

    #[test]
    fn a_dot_finds_a_nested_class_and_empty_brackets_no_parameters() {
        let new = Pattern::new("a.Outer.Inner::new()");
        assert!(new.may_match_in("a.Outer$Inner") && new.matches("a.Outer$Inner.<init>", "()V"));
        assert!(!new.matches("a.Outer$Inner.<init>", "(I)V"));
        let all = Pattern::new("a.Outer.*");
        assert!(!all.matches("a.Outer$Inner.run", "()V") && !all.may_be_inherited_by("a.Outer"));
    }
}
