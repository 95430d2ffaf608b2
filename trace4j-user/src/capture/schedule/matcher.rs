//! Finds the methods that `--method` names, as their classes are loaded.

use std::collections::VecDeque;

use wildmatch::WildMatch;

use crate::capture::now_ns;
use crate::hotspot::{ClassScanner, Hotspot};
use crate::naming::class_name;
use crate::text::{near_matches, split_method};

/// The loader works on classes for at most this long at a time.
const SLICE_NS: u64 = 15_000_000;

/// Looking for new classes takes at most one part in so many of the loader's time.
const SCAN_DUTY: u64 = 250;

/// Once every exact name is found, only another copy of its class can come.
const LATE_SCAN_DUTY: u64 = 2_000;

/// At first it may take more, since a JVM that is starting has yet to load the classes.
const EAGER_SCAN_DUTY: u64 = 10;
const EAGER_NS: u64 = 3_000_000_000;

const MAX_NEAR_NAMES: usize = 4_000;
const MAX_RETRIES: u8 = 20;

struct Pattern {
    typed: String,
    name: WildMatch,
    /// Empty for all overloads.
    descriptor: String,
    /// What comes before the first wildcard.
    prefix: String,
    /// The class without its package, for near matches.
    simple_class: String,
    matched: bool,
}

impl Pattern {
    fn new(typed: &str) -> Self {
        let (name, descriptor) = split_method(typed);
        Self {
            typed: typed.trim().into(),
            name: WildMatch::new(&name),
            descriptor: if descriptor == "()" { "" } else { descriptor }.into(),
            prefix: name.split(['*', '?']).next().unwrap_or_default().into(),
            simple_class: name.rsplit('.').nth(1).unwrap_or_default().to_lowercase(),
            matched: false,
        }
    }

    fn may_match_in(&self, class: &str) -> bool {
        let rest = self.prefix.strip_prefix(class);
        class.starts_with(&self.prefix) || rest.is_some_and(|rest| rest.starts_with(['.', '$']))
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

pub(super) struct Matcher {
    patterns: Vec<Pattern>,
    scanner: ClassScanner,
    /// Classes to look into, each with the times that it was not ready.
    waiting: VecDeque<(u64, u8)>,
    next_scan_ns: u64,
    eager_until_ns: u64,
    near_names: Vec<String>,
}

impl Matcher {
    pub fn new(typed: &[String]) -> Self {
        Self {
            patterns: typed.iter().map(|typed| Pattern::new(typed)).collect(),
            scanner: ClassScanner::default(),
            waiting: VecDeque::new(),
            next_scan_ns: 0,
            eager_until_ns: now_ns() + EAGER_NS,
            near_names: Vec::new(),
        }
    }

    pub fn look_again(&mut self, class: u64) {
        self.waiting.push_front((class, 0));
    }

    pub fn may_match_more(&self) -> bool {
        self.patterns.iter().any(|pattern| !pattern.matched || pattern.typed.contains(['*', '?']))
    }

    pub fn is_behind(&self) -> bool {
        self.waiting.front().is_some_and(|(_, retries)| *retries == 0)
    }

    /// The addresses of `Method`s that match, from classes not seen before. `full_name` gives a
    /// method's name and descriptor as a recording would have them.
    pub fn new_matches(
        &mut self,
        jvm: &Hotspot,
        mut full_name: impl FnMut(u64) -> Option<(String, String)>,
    ) -> Vec<u64> {
        let start_ns = now_ns();
        if start_ns >= self.next_scan_ns && !self.is_behind() {
            // The application's classes are the newest, and come first.
            let classes = self.scanner.new_classes(jvm).into_iter().rev();
            let has_found_classes = classes.len() != 0;
            classes.for_each(|class| self.waiting.push_front((class, 0)));
            let duty = match (self.may_match_more(), start_ns < self.eager_until_ns) {
                (true, true) => EAGER_SCAN_DUTY,
                (false, false) if !has_found_classes => LATE_SCAN_DUTY,
                _ => SCAN_DUTY,
            };
            self.next_scan_ns = start_ns + duty * (now_ns() - start_ns);
        }
        let (mut matches, start_ns) = (Vec::new(), now_ns());
        for _ in 0..self.waiting.len() {
            let Some((class, retries)) =
                self.waiting.pop_front_if(|_| now_ns() < start_ns + SLICE_NS)
            else {
                break;
            };
            let stalls = jvm.memory.stalls();
            if self.look_into(jvm, class, &mut full_name, &mut matches).is_none()
                && retries < MAX_RETRIES
            {
                let has_stalled = jvm.memory.stalls() != stalls;
                self.waiting.push_back((class, if has_stalled { 1 } else { retries + 1 }));
            }
        }
        matches
    }

    /// `None` for a class that is still being built.
    fn look_into(
        &mut self,
        jvm: &Hotspot,
        class: u64,
        full_name: &mut impl FnMut(u64) -> Option<(String, String)>,
        matches: &mut Vec<u64>,
    ) -> Option<()> {
        let name = class_name(&jvm.class_name(class)?);
        let keeps_near = self.near_names.len() < MAX_NEAR_NAMES;
        let is_near = keeps_near
            && self.patterns.iter().any(|pattern| !pattern.matched && pattern.is_near(&name));
        if !is_near && !self.patterns.iter().any(|pattern| pattern.may_match_in(&name)) {
            return Some(());
        }
        let named = |method| Some((method, full_name(method)?));
        let methods: Vec<_> =
            jvm.class_methods(class)?.into_iter().map(named).collect::<Option<_>>()?;
        for (method, (name, descriptor)) in methods {
            for pattern in &mut self.patterns {
                if pattern.name.matches(&name) && descriptor.starts_with(&pattern.descriptor) {
                    pattern.matched = true;
                    matches.push(method);
                }
            }
            if keeps_near {
                self.near_names.push(name);
            }
        }
        Some(())
    }

    /// For each pattern that has matched nothing: the pattern, and the nearest names.
    pub fn unmatched(&self) -> impl Iterator<Item = (&str, Vec<&str>)> {
        let near = |typed| near_matches(typed, self.near_names.iter().map(String::as_str));
        let unmatched = self.patterns.iter().filter(|pattern| !pattern.matched);
        unmatched.map(move |pattern| (pattern.typed.as_str(), near(&pattern.typed)))
    }
}

#[cfg(test)]
mod tests {
    use super::Pattern;

    #[test]
    fn only_classes_that_could_match_are_looked_into() {
        let exact = Pattern::new(" java/util/TreeMap::put ");
        assert!(
            exact.may_match_in("java.util.TreeMap") && exact.name.matches("java.util.TreeMap.put")
        );
        assert!(
            !exact.may_match_in("java.util.Tree") && !exact.may_match_in("java.util.TreeMap$Entry")
        );
        assert!(exact.is_near("other.TreMap") && !exact.is_near("java.util.HashSet"));
        let wild = Pattern::new("com.shop.*.handle*");
        assert!(wild.may_match_in("com.shop.web.Cart") && !wild.may_match_in("com.shopping.Cart"));
    }
}
