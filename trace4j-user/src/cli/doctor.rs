//! `trace4j doctor`: what this kernel, CPU and user allow, and what to change.

mod checks;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::text::printable;

/// The result of trying one thing.
enum Finding {
    Works(String),
    /// Tracing works without it.
    Limits(Problem),
    /// Tracing does not work without it.
    Blocks(Problem),
}

struct Problem {
    seen: String,
    remedy: String,
}

impl Finding {
    fn limits(seen: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Limits(Problem { seen: seen.into(), remedy: remedy.into() })
    }

    fn blocks(seen: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Blocks(Problem { seen: seen.into(), remedy: remedy.into() })
    }
}

pub fn run() -> Result<ExitCode> {
    let mut out = io::stdout().lock();
    let mut passes = |subject: &str, finding: Finding| {
        print(&mut out, subject, &finding).map(|()| !matches!(finding, Finding::Blocks(_)))
    };
    let mut can_record = true;
    for (subject, check) in checks::ALL {
        can_record &= passes(subject, check())?;
    }
    if !(can_record && passes("Probes", checks::probes())?) {
        writeln!(out, "\ntrace4j cannot record here yet. Reading recordings needs none of this.")?;
        return Ok(ExitCode::FAILURE);
    }
    writeln!(out, "\ntrace4j can record here. `trace4j list` shows the JVMs.")?;
    Ok(ExitCode::SUCCESS)
}

fn print(out: &mut impl Write, subject: &str, finding: &Finding) -> io::Result<()> {
    let (verdict, seen, remedy) = match finding {
        Finding::Works(seen) => ("ok", seen, None),
        Finding::Limits(Problem { seen, remedy }) => ("note", seen, Some(remedy)),
        Finding::Blocks(Problem { seen, remedy }) => ("FAIL", seen, Some(remedy)),
    };
    // A verifier's refusal has many lines.
    for (index, line) in seen.lines().chain(remedy.map(String::as_str)).enumerate() {
        let (verdict, subject) = if index == 0 { (verdict, subject) } else { ("", "") };
        writeln!(out, "{verdict:<6}{subject:<19}{}", printable(line))?;
    }
    Ok(())
}
