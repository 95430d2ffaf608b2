//! Offsets in the kernel's own structures, from its BTF.

use anyhow::{Context, Result};
use btf_rs::{Btf, Type};
use trace4j_ebpf::tables::KernelOffsets;

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

pub(super) fn kernel_offsets() -> Result<KernelOffsets> {
    let btf = std::fs::read(KERNEL_BTF).with_context(|| {
        format!("cannot read {KERNEL_BTF}: the kernel must be built with CONFIG_DEBUG_INFO_BTF")
    })?;
    let btf = Btf::from_bytes(&btf).with_context(|| format!("cannot parse {KERNEL_BTF}"))?;
    let find = |structure: &str, member: &str| {
        let types = btf.resolve_types_by_name(structure).unwrap_or_default();
        let offset = types.iter().find_map(|found| member_offset(&btf, found, member));
        offset.with_context(|| format!("the kernel has no {structure}.{member}"))
    };
    let io = find("task_struct", "ioac").ok().zip(find("task_io_accounting", "rchar").ok());
    Ok(KernelOffsets {
        task_pid: find("task_struct", "pid")?,
        task_group_leader: find("task_struct", "group_leader")?,
        task_thread_pid: find("task_struct", "thread_pid")?,
        task_io_bytes: io.map_or(0, |(accounting, read)| accounting + read),
        pid_level: find("pid", "level")?,
        pid_numbers: find("pid", "numbers")?,
        namespace_inode: find("pid_namespace", "ns")? + find("ns_common", "inum")?,
    })
}

/// Looks inside anonymous members too.
fn member_offset(btf: &Btf, owner: &Type, name: &str) -> Option<u32> {
    let (Type::Struct(owner) | Type::Union(owner)) = owner else { return None };
    owner.members.iter().find_map(|member| {
        let within = match btf.resolve_name(member).unwrap_or_default().as_str() {
            "" => member_offset(btf, &btf.resolve_chained_type(member).ok()?, name)?,
            found => (found == name).then_some(0)?,
        };
        Some(member.bit_offset() / 8 + within)
    })
}
