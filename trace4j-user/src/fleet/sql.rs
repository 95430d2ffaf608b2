//! The only ways in which text enters a statement.

use std::fmt::{self, Write};
use std::str::FromStr;

use serde::Deserialize;

const MAX_NAME_BYTES: usize = 100;

/// The name of a database or a cluster.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn default_database() -> Self {
        Self("trace4j".into())
    }

    pub(super) fn literal(&self) -> String {
        literal(&self.0)
    }

    pub(super) fn identifier(&self) -> String {
        format!("`{}`", self.0)
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
        if (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(allowed) {
            return Ok(Self(text.into()));
        }
        Err(format!("a name has 1 to {MAX_NAME_BYTES} ASCII letters, digits, _ or -"))
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// A string literal of printable ASCII, which is also safe to show on a terminal.
pub(super) fn literal(text: &str) -> String {
    let mut quoted = String::from("'");
    for byte in text.bytes() {
        match byte {
            b'\'' | b'\\' => quoted.extend(['\\', char::from(byte)]),
            b' '..=b'~' => quoted.push(char::from(byte)),
            _ => write!(quoted, "\\x{byte:02X}").expect("a string takes any text"),
        }
    }
    quoted + "'"
}

/// A condition that holds where `column` fits any of the patterns, in which only `*` is special.
pub(super) fn fits_any(column: &str, patterns: &[String]) -> String {
    let fits = |pattern: &String| {
        if !pattern.contains('*') {
            return format!("{column} = {}", literal(pattern));
        }
        let translate = |c: char| match c {
            '*' => ".*".into(),
            _ if r"\.+?()|[]{}^$".contains(c) => format!("\\{c}"),
            _ => c.to_string(),
        };
        let expression: String = pattern.chars().map(translate).collect();
        format!("match({column}, {})", literal(&format!("^{expression}$")))
    };
    match patterns {
        [] => "1".into(),
        _ => format!("({})", patterns.iter().map(fits).collect::<Vec<_>>().join(" OR ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_literal() {
        assert_eq!(literal("a'\\\né"), r"'a\'\\\x0A\xC3\xA9'");
        assert!("a`b".parse::<Name>().is_err());
        assert!("".parse::<Name>().is_err());
    }

    #[test]
    fn only_the_star_is_special() {
        let patterns = ["A$B.*".into(), "100%".into()];
        assert_eq!(fits_any("m", &patterns), r"(match(m, '^A\\$B\\..*$') OR m = '100%')");
    }
}
