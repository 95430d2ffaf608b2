//! A Java method as users know it.

use std::rc::Rc;

use super::{Location, Paths, Symbol};
use crate::hotspot::MethodInfo;
use crate::recording::{FrameKind, Tier};

pub struct JavaMethod {
    pub symbol: Rc<Symbol>,
    /// As the kernel computes it; 0 for a method that only the agent knows.
    pub id: u32,
    pub is_native: bool,
    lines: Box<[(u16, u16)]>,
}

impl JavaMethod {
    pub(super) fn new(info: MethodInfo, id: u32, paths: &mut Paths) -> Rc<Self> {
        let mut class = class_name(&info.class);
        // All the lambdas of a class would share one name; the body tells them apart.
        class +=
            info.lambda_body.as_deref().and_then(|body| body.strip_prefix("lambda")).unwrap_or("");
        let symbol = paths.symbol(format!("{class}.{}", info.name), info.descriptor);
        Rc::new(Self { symbol, id, is_native: info.is_native, lines: info.lines.into() })
    }

    pub fn tier(&self, of_code: Tier) -> Tier {
        if self.is_native { Tier::Native } else { of_code }
    }

    /// Compilers give a method's entry a negative index.
    pub(super) fn location(&self, bci: i32, kind: FrameKind) -> Location {
        let after = self.lines.partition_point(|(start, _)| i32::from(*start) <= bci.max(0));
        let line = after.checked_sub(1).map_or(0, |index| self.lines[index].1);
        Location { symbol: self.symbol.clone(), line: line.into(), kind }
    }
}

/// A class as Java writes it, without the numbers that differ from run to run in the names of
/// generated classes.
pub fn class_name(internal: &str) -> String {
    let is_suffix = |text: &str| {
        text.starts_with("0x") || !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
    };
    let mut name = match internal.rsplit_once(['/', '.', '+']) {
        Some((name, suffix)) if is_suffix(suffix) => name,
        _ => internal,
    };
    if let Some((lambda, count)) = name.rsplit_once('$')
        && lambda.ends_with("$$Lambda")
        && is_suffix(count)
    {
        name = lambda;
    }
    name.replace('/', ".")
}

#[cfg(test)]
mod tests {
    use super::class_name;

    #[test]
    fn generated_classes_have_the_same_name_on_every_jdk() {
        for internal in [
            "a/B$$Lambda$1/1831932724",
            "a/B$$Lambda$14+0x0000000800c03000",
            "a/B$$Lambda$14.0x0000000800c03000",
            "a/B$$Lambda+0x00007f2c4c000a00",
            "a/B$$Lambda$7",
        ] {
            assert_eq!(class_name(internal), "a.B$$Lambda");
        }
        assert_eq!(
            class_name("java/lang/invoke/LambdaForm$MH+0x0001"),
            "java.lang.invoke.LambdaForm$MH"
        );
        assert_eq!(class_name("a/Outer$1"), "a.Outer$1");
    }
}
