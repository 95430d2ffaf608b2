//! Figures and names as people read and type them.

use std::borrow::Cow;
use std::io::Write;
use std::time::Duration;

/// How many names a message offers.
pub const SUGGESTIONS: usize = 5;

/// Stands in a call path where the JVM did not record which inlined methods made a call.
#[doc(hidden)]
pub const UNKNOWN_INLINED: &str = "[inlined frames unknown]";

/// The leaf of a sample whose thread was in the kernel.
#[doc(hidden)]
pub const IN_KERNEL: &str = "[kernel]";

/// Classes are not nested deeper in practice, and each level is one more pattern to try.
const MAX_NESTING: usize = 8;

/// Three significant digits, without an exponent.
fn significant(value: f64) -> String {
    match value.abs() {
        size if size >= 99.95 => format!("{value:.0}"),
        size if size >= 9.995 => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut step = 0;
    while value.abs() >= 999.5 && step + 1 < units.len() {
        value /= 1000.0;
        step += 1;
    }
    let digits = if step == 0 { format!("{value:.0}") } else { significant(value) };
    format!("{digits}{}", units[step])
}

pub fn duration(ns: f64) -> String {
    scaled(ns, &[" ns", " µs", " ms", " s"])
}

pub fn bytes(bytes: f64) -> String {
    scaled(bytes, &[" B", " kB", " MB", " GB", " TB"])
}

pub fn count(count: f64) -> String {
    scaled(count, &["", " k", " M", " G", " T"])
}

/// A share from 0 to 1, as a percentage.
pub fn percent(share: f64) -> String {
    let digits = if share != 0.0 && share.abs() < 0.01 { 2 } else { 1 };
    format!("{:.digits$}%", share * 100.0)
}

fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Text from a traced program with its control characters escaped, so that it cannot move the
/// cursor, start a new line or reorder what a terminal shows.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return text.into();
    }
    let escape = |c: char| if is_active(c) { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escape).collect::<String>().into()
}

/// The same JSON, with the characters escaped that JSON allows in a string but a terminal obeys.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    if json.bytes().max() < Some(0x7f) {
        return json.into();
    }
    let mut text = String::with_capacity(json.len());
    for c in json.chars() {
        match c >= '\x7f' && is_active(c) {
            true => text += &format!("\\u{:04x}", u32::from(c)),
            false => text.push(c),
        }
    }
    text.into()
}

/// Tells the user something, on standard error.
pub fn say(message: &str) {
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(std::io::stderr(), "trace4j: {}", printable(message));
}

/// A typed method as its name and its descriptor, which may be empty. Also takes `Class::method`,
/// `Class#method` and `pkg/Class.method`, as other tools print them, and `Class::new`.
pub fn split_method(typed: &str) -> (String, &str) {
    let typed = typed.trim();
    let (name, descriptor) = typed.split_at(typed.find('(').unwrap_or(typed.len()));
    let name = name.strip_suffix("::new").map_or(name.into(), |class| format!("{class}.<init>"));
    (name.replace("::", ".").replace(['/', '#'], "."), descriptor)
}

/// How the JVM may spell a typed name, the likeliest first: `a.B.C.run`, `a.B$C.run`, `a$B$C.run`.
#[doc(hidden)]
pub fn spellings(name: &str) -> impl Iterator<Item = String> + use<> {
    let nest = |name: &String| {
        let (dot, _) = name.rmatch_indices('.').nth(1)?;
        Some(format!("{}${}", &name[..dot], &name[dot + 1..]))
    };
    std::iter::successors(Some(name.to_owned()), nest).take(1 + MAX_NESTING)
}

/// A main class without its package, or a jar without its folder.
pub fn short_class(main_class: &str) -> &str {
    let separator = if main_class.ends_with(".jar") { '/' } else { '.' };
    main_class.rsplit(separator).next().unwrap_or(main_class)
}

/// The names that are most like a misspelt one, best first.
pub fn near_matches<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let typed: String = typed.to_lowercase().chars().filter(|c| *c != '*').take(256).collect();
    let parts = typed.split('.').count();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        // As much of the name as was typed, since the package is optional.
        let start = name.rmatch_indices('.').nth(parts - 1).map_or(0, |(dot, _)| dot + 1);
        let tail: String = name[start..].chars().take(256).collect();
        let likeness = strsim::normalized_damerau_levenshtein(&typed, &tail);
        if name.contains(&typed) { likeness.max(0.8) } else { likeness }
    };
    let mut scored: Vec<_> =
        names.map(|name| (likeness(name), name)).filter(|(score, _)| *score >= 0.6).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    scored.into_iter().take(SUGGESTIONS).map(|(_, name)| name).collect()
}

/// Parses `10ms`, `1.5 s` or `2m30s`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().replace(['µ', 'μ'], "u"))
        .map_err(|error| format!("{error}; write it like 500us, 10ms, 30s or 5m"))
}

/// Parses `1%` or `0.5 %` to a share. A bare number is refused: 0.5 could be either.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
    let number = number.filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.map(|number| number / 100.0).ok_or_else(|| "write a percentage, like 1% or 0.5%".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits_and_a_unit() {
        assert_eq!(duration(999.4), "999 ns");
        assert_eq!(duration(999.6), "1.00 µs");
        assert_eq!(duration(20_340.0), "20.3 µs");
        assert_eq!(duration(4e12), "4000 s");
        assert_eq!(bytes(1_536_000.0), "1.54 MB");
        assert_eq!(count(12.0), "12");
        assert_eq!(percent(0.0042), "0.42%");
    }

    #[test]
    fn methods_are_typed_as_in_source() {
        assert_eq!(split_method("a/Foo::new(I"), ("a.Foo.<init>".into(), "(I"));
        assert_eq!(split_method("Foo::newest").0, "Foo.newest");
        assert_eq!(spellings("a.B.C.*").collect::<Vec<_>>(), ["a.B.C.*", "a.B$C.*", "a$B$C.*"]);
        assert_eq!(spellings("Cart.*").collect::<Vec<_>>(), ["Cart.*"]);
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é"), "a\\u{1b}[2J\\n\\u{202e}é");
    }

    #[test]
    fn ambiguous_figures_are_refused() {
        assert_eq!(parse_percent(" 0.5 %"), Ok(0.005));
        assert!(parse_percent("0.5").is_err());
        assert_eq!(parse_duration("20µs"), Ok(Duration::from_micros(20)));
        assert!(parse_duration("20").is_err());
    }
}
