//! `report`, `explain`, `phases`, `jit` and `diff`, as users run them.

mod saved;
mod traced;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use serde_json::Value;

pub fn trials() -> Vec<Trial> {
    [saved::trials(), traced::trials()].into_iter().flatten().collect()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The first item of a list whose field contains some text.
fn item_with<'a>(list: &'a Value, field: &str, text: &str) -> Result<&'a Value> {
    let matches = |item: &&Value| item[field].as_str().is_some_and(|own| own.contains(text));
    items(list).iter().find(matches).with_context(|| format!("no {field} has {text} in {list:#}"))
}

fn number(value: &Value) -> Result<f64> {
    value.as_f64().with_context(|| format!("{value} is no number"))
}
