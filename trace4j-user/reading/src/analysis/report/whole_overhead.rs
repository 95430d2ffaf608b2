//! All the CPU time that tracing used.

use serde::Serialize;

use super::quality::accounts;
use crate::analysis::View;
use crate::recording::{OtherCosts, Overhead};

#[derive(Debug, Serialize)]
pub(crate) struct WholeOverhead {
    #[serde(flatten)]
    pub all: Shares,
    /// What the budget limits. `None` if no JVM was traced for that long.
    pub after_start_up: Option<Shares>,
}

/// Of what the budget is a share of.
#[derive(Debug, Serialize)]
pub(crate) struct Shares {
    /// The sum of the others.
    pub share: f64,
    pub probes_share: f64,
    pub loader_share: f64,
    pub tracepoints_share: f64,
    pub agent_share: f64,
}

impl WholeOverhead {
    /// `None` for a recording that does not have these figures.
    pub(super) fn new(view: &View) -> Option<Self> {
        let with_others = |account| Some((account, view.trace.other_costs(account)?));
        let mut accounts: Vec<_> = accounts(view).filter_map(with_others).collect();
        let all = Shares::new(&accounts)?;
        accounts.retain(|(account, _)| !account.is_in_start_up(view.trace.jvm(account.jvm)));
        Some(Self { all, after_start_up: Shares::new(&accounts) })
    }
}

impl Shares {
    fn new(accounts: &[(&Overhead, &OtherCosts)]) -> Option<Self> {
        let total_ns = |part: fn(&Overhead, &OtherCosts) -> u64| -> f64 {
            accounts.iter().map(|(account, others)| part(account, others) as f64).sum()
        };
        let basis_ns = total_ns(|account, _| account.basis_ns());
        let parts = [
            total_ns(|account, _| account.spent_ns()),
            total_ns(|_, others| others.loader_ns),
            total_ns(|_, others| others.tracepoints_ns),
            total_ns(|_, others| others.agent_ns),
        ];
        let share = parts.iter().sum::<f64>() / basis_ns;
        let [probes_share, loader_share, tracepoints_share, agent_share] =
            parts.map(|part_ns| part_ns / basis_ns);
        let shares = Self { share, probes_share, loader_share, tracepoints_share, agent_share };
        (basis_ns > 0.0).then_some(shares)
    }
}
