//! How much memory this process may use.

use std::fs;
use std::path::Path;

use sysinfo::System;

/// The machine's memory, or its container's limit if that is lower.
pub(super) fn usable_memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let machine = Some(system.total_memory()).filter(|&bytes| bytes > 0);
    machine.into_iter().chain(cgroup_limit(Path::new("/"))).min()
}

/// The lowest limit of the process's cgroup and of its ancestors, which all bind it. A cgroup may
/// have no file for a limit, or lie outside the tree that a container sees.
fn cgroup_limit(root: &Path) -> Option<u64> {
    let mut limits = Vec::new();
    for membership in fs::read_to_string(root.join("proc/self/cgroup")).ok()?.lines() {
        let (controllers, path) = membership.split_once(':')?.1.split_once(":/")?;
        let (mount, files) = match controllers {
            "" => ("sys/fs/cgroup", &["memory.max", "memory.high"][..]),
            "memory" => ("sys/fs/cgroup/memory", &["memory.limit_in_bytes"][..]),
            _ => continue,
        };
        for cgroup in Path::new(path).ancestors() {
            let read = |file| fs::read_to_string(root.join(mount).join(cgroup).join(file)).ok();
            limits.extend(files.iter().filter_map(|file| read(file)?.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_of(membership: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::TempDir::new().unwrap();
        let cgroups = files.iter().map(|&(path, text)| (format!("sys/fs/cgroup/{path}"), text));
        for (path, text) in cgroups.chain([("proc/self/cgroup".to_owned(), membership)]) {
            fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), format!("{text}\n")).unwrap();
        }
        cgroup_limit(root.path())
    }

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        assert_eq!(limit_of("0::/pod/leaf", &[("pod/memory.max", "500")]), Some(500));
        let throttled = [("memory.max", "max"), ("a/memory.max", "500"), ("a/memory.high", "400")];
        assert_eq!(limit_of("0::/a", &throttled), Some(400));
        assert_eq!(limit_of("0::/", &[("memory.max", "max")]), None);
        // Under Docker, the container's own cgroup of version 1 is the root of what it sees.
        let docker = "5:cpu:/docker/1\n4:memory:/docker/1\n0::/";
        assert_eq!(limit_of(docker, &[("memory/memory.limit_in_bytes", "300")]), Some(300));
    }
}
