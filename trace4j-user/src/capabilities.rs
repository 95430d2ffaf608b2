//! What the kernel lets this process do.

use anyhow::{Context, Result};

/// By their bit numbers.
#[derive(Clone, Copy)]
pub enum Capability {
    DacOverride = 1,
    DacReadSearch = 2,
    Kill = 5,
    Setgid = 6,
    Setuid = 7,
    SysPtrace = 19,
    SysAdmin = 21,
    Perfmon = 38,
    Bpf = 39,
}

#[derive(Clone, Copy)]
pub struct Capabilities(u64);

impl Capabilities {
    pub fn effective() -> Result<Self> {
        let status = procfs::process::Process::myself().and_then(|own| own.status());
        let status =
            status.context("/proc does not belong to this pid namespace: mount it anew")?;
        Ok(Self(status.capeff))
    }

    /// Itself, or an older one that includes it.
    pub fn allow(self, capability: Capability) -> bool {
        let wider = match capability {
            Capability::Bpf | Capability::Perfmon => Capability::SysAdmin,
            Capability::DacReadSearch => Capability::DacOverride,
            other => other,
        };
        self.0 & (1 << capability as u32 | 1 << wider as u32) != 0
    }
}

#[cfg(test)]
mod tests {
    use super::Capabilities;
    use super::Capability::*;

    #[test]
    fn sys_admin_stands_in_for_the_capabilities_that_were_split_from_it() {
        let allowed = |held| [Bpf, Perfmon, SysPtrace].map(|it| Capabilities(held).allow(it));
        assert_eq!(allowed(1 << 21), [true, true, false]);
        assert_eq!(allowed(1 << 39 | 1 << 19), [true, false, true]);
    }
}
