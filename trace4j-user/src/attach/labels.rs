//! What people call a JVM: its main class, service, container and JDK.

use std::fs;

use nix::fcntl::OFlag;

use super::process::{Process, Status};
use super::selector::CONTAINER_ID_DIGITS;
use crate::recording::Jvm;

const MAX_LABEL_CHARS: usize = 200;

/// The main class, service and container; the other labels are left empty.
pub fn describe(process: &Process, status: &Status, cgroup: &str, java_command: &str) -> Jvm {
    let arguments = process.words("cmdline");
    let main_class = main_class(java_command, &arguments);
    // A JVM in our own unit was started by hand or by us, and is not that unit's service.
    let own_cgroup = self::cgroup(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default());
    let service = value_after("-Dotel.service.name=", &arguments)
        .or_else(|| value_after("OTEL_SERVICE_NAME=", &process.words("environ")))
        .or_else(|| systemd_service(cgroup).filter(|_| cgroup != own_cgroup))
        .unwrap_or_else(|| main_class.trim_end_matches(".jar").into());
    let container = container_id(cgroup).or_else(|| pid_namespace(process, status));
    let bounded = |label: String| label.chars().take(MAX_LABEL_CHARS).collect();
    Jvm {
        main_class: bounded(main_class),
        service: bounded(service),
        container: container.unwrap_or_default(),
        ..Jvm::default()
    }
}

fn value_after(prefix: &str, words: &[String]) -> Option<String> {
    let value = words.iter().find_map(|word| word.strip_prefix(prefix));
    value.filter(|value| !value.is_empty()).map(Into::into)
}

/// The class, or the jar's file name. A JVM inside another program takes that program's name.
fn main_class(java_command: &str, arguments: &[String]) -> String {
    // The launcher joins its arguments with spaces, which the path of a jar may contain too.
    let jar = arguments.windows(2).find(|pair| pair[0] == "-jar").map(|pair| pair[1].as_str());
    let jar = jar.filter(|jar| java_command.starts_with(jar));
    let path = jar.or(java_command.split_whitespace().next());
    let path = path.or(arguments.first().map(String::as_str)).unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default().into()
}

/// The path in the unified hierarchy, or on older hosts in systemd's.
pub fn cgroup(listing: &str) -> String {
    let path_in = |hierarchy: &str| {
        let mut paths = listing.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        paths.find(|(name, path)| *name == hierarchy && *path != "/").map(|(_, path)| path)
    };
    ["", "name=systemd", "memory"].into_iter().find_map(path_in).unwrap_or("/").into()
}

fn systemd_service(cgroup: &str) -> Option<String> {
    let unit =
        cgroup.rsplit('/').find(|name| name.ends_with(".service") || name.ends_with(".scope"));
    unit?.strip_suffix(".service").map(Into::into)
}

/// Docker, containerd, CRI-O and Podman all put a 64-digit id in the cgroup's name.
fn container_id(cgroup: &str) -> Option<String> {
    let id = cgroup.rsplit(|c: char| !c.is_ascii_hexdigit()).find(|digits| digits.len() == 64)?;
    Some(id[..CONTAINER_ID_DIGITS].into())
}

/// Names any other container as `lsns` would.
fn pid_namespace(process: &Process, status: &Status) -> Option<String> {
    let namespace = process.open_entry("ns/pid", OFlag::O_PATH).ok()?;
    let inode = nix::sys::stat::fstat(namespace).ok()?.st_ino;
    status.is_in_nested_pid_namespace().then(|| format!("ns-{inode}"))
}

/// From HotSpot's release, which up to JDK 8 had a numbering of its own: `25.472-b08` is 8u472.
pub fn jdk(release: &str) -> String {
    let old = release.split_once("-b").and_then(|(version, _)| version.strip_prefix("25."));
    match old.and_then(|update| update.parse::<u32>().ok()) {
        Some(update) => format!("8u{update}"),
        None => release.split(['+', '-']).next().unwrap_or_default().into(),
    }
}

/// The feature release and the update of a JDK's label.
pub fn jdk_version(jdk: &str) -> (u32, u32) {
    let mut numbers = jdk.split(['.', 'u']).map(|number| number.parse().unwrap_or(0));
    let feature = numbers.next().unwrap_or(0);
    (feature, numbers.nth(usize::from(feature != 8)).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn main_classes() {
        let words = |words: &[&str]| words.iter().map(|word| word.to_string()).collect::<Vec<_>>();
        assert_eq!(main_class("a.Main -jar x", &words(&["java", "a.Main", "-jar", "x"])), "a.Main");
        assert_eq!(main_class("/a b/c.jar 1", &words(&["java", "-jar", "/a b/c.jar"])), "c.jar");
        assert_eq!(main_class("jdk.compiler/com.sun.Main A.java", &[]), "com.sun.Main");
        assert_eq!(main_class("", &words(&["/usr/bin/jsvc"])), "jsvc");
    }

    #[test]
    fn services_and_containers() {
        let id = "0123456789abcdef".repeat(4);
        let pod = cgroup(&format!("0::/kubepods.slice/pod1.slice/cri-containerd-{id}.scope\n"));
        assert_eq!(container_id(&pod).unwrap(), "0123456789ab");
        assert_eq!(systemd_service(&pod), None);
        let old_host = cgroup("4:memory:/x\n1:name=systemd:/system.slice/tomcat10.service\n0::/\n");
        assert_eq!(systemd_service(&old_host).unwrap(), "tomcat10");
        assert_eq!(systemd_service("/user.slice/user@1000.service/app.slice/vte.scope"), None);
    }

    #[test]
    fn jdks() {
        for (release, label, version) in [
            ("25.472-b08", "8u472", (8, 472)),
            ("11.0.30-internal+0-adhoc", "11.0.30", (11, 30)),
            ("25.0.1+8-LTS", "25.0.1", (25, 1)),
            ("25+36", "25", (25, 0)),
        ] {
            assert_eq!((jdk(release).as_str(), jdk_version(label)), (label, version));
        }
    }
}
