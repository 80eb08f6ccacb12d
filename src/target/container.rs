//! Finds which container a process runs in, with no call to a runtime or to Kubernetes' API.
//!
//! Docker, Podman, containerd and CRI-O all put a container's id in the name of its cgroup. The kubelet links each
//! container's log under a name that has the id with the pod, the namespace and the container's own name.

use super::process;
use crate::model::{Container, KubernetesNames, Pid};
use std::collections::HashMap;

/// The folder of the kubelet's links.
pub const LOG_LINKS: &str = "/var/log/containers";
const ID_DIGITS: usize = 64;
/// The fewest digits that are taken for the start of an id, so that a short name such as `db` is not.
const MIN_ID_PREFIX_DIGITS: usize = 6;

fn is_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The id of the innermost container in the text of `/proc/PID/cgroup`. The cgroup of conmon, the monitor
/// that Podman and CRI-O run outside each container, has the container's id too and is skipped.
fn id_in_cgroups(text: &str) -> Option<&str> {
    let folders = text.lines().flat_map(|line| line.rsplit('/')).filter(|folder| !folder.contains("conmon"));
    folders.flat_map(|folder| folder.split(['-', '.', ':'])).find(|word| is_id(word))
}

/// The id of the container that a process runs in.
pub fn id_of(pid: Pid) -> Option<String> {
    id_in_cgroups(&process::read(&format!("/proc/{pid}/cgroup"))?).map(String::from)
}

/// Parses `POD_NAMESPACE_CONTAINER-ID.log`. None of the names can hold an underscore.
fn parse_link(name: &str) -> Option<(String, KubernetesNames)> {
    let (names, id) = name.strip_suffix(".log")?.rsplit_once('-')?;
    let [pod, namespace, container] = Vec::from_iter(names.split('_').map(String::from)).try_into().ok()?;
    Some((id.into(), KubernetesNames { namespace, pod, container }))
}

/// The names of the kubelet's containers, by their ids.
fn kubelet_names() -> HashMap<String, KubernetesNames> {
    let links = std::fs::read_dir(LOG_LINKS).into_iter().flatten().flatten();
    links.filter_map(|link| parse_link(link.file_name().to_str()?)).collect()
}

/// Looks up the containers of processes. The kubelet's links are read once, if any process is in a container.
#[derive(Default)]
pub struct Containers(std::cell::OnceCell<HashMap<String, KubernetesNames>>);

impl Containers {
    pub fn of(&self, pid: Pid) -> Option<Container> {
        id_of(pid).map(|id| self.named(id))
    }

    pub fn named(&self, id: String) -> Container {
        Container { kubernetes: self.0.get_or_init(kubelet_names).get(&id).cloned(), id }
    }
}

/// Whether a text matches a pattern, in which `*` is any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(start) else { return false };
    // The earliest place for each middle part leaves the most room for the rest.
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let left = middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1));
    left.is_some_and(|left| left.ends_with(end))
}

/// The containers that the user has chosen. One that meets both conditions is a target.
#[derive(Clone, Debug)]
pub struct ContainerChoice {
    /// A pattern for `POD` or for `NAMESPACE/POD`.
    pub pod: Option<String>,
    /// A pattern for the container's name in its pod, or the start of its id.
    pub container: Option<String>,
}

impl ContainerChoice {
    pub fn admits(&self, found: &Container) -> bool {
        let names = found.kubernetes.as_ref();
        let is_pod = |pattern: &String| {
            let (namespace, pod) = pattern.split_once('/').unwrap_or(("*", pattern));
            names.is_some_and(|names| matches(namespace, &names.namespace) && matches(pod, &names.pod))
        };
        let is_container = |pattern: &String| {
            names.is_some_and(|names| matches(pattern, &names.container))
                || pattern.len() >= MIN_ID_PREFIX_DIGITS && found.id.starts_with(pattern)
        };
        self.pod.as_ref().is_none_or(is_pod) && self.container.as_ref().is_none_or(is_container)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_cgroup_gives_the_id_and_conmons_does_not() {
        let (id, outer) = ("0123abcd".repeat(8), "f".repeat(64));
        for cgroup in [
            "0::/kubepods.slice/kubepods-pod6a2f_41.slice/cri-containerd-ID.scope",
            "0::/../../kubepods-burstable-pod6a2f.slice/crio-ID.scope/container",
            "0::/system.slice/containerd.service/kubepods-pod6a2f.slice:cri-containerd:ID",
            "1:name=systemd:/\n4:memory:/kubepods/besteffort/pod6a2f-41/ID\n0::/",
            "0::/machine.slice/libpod-ID.scope",
            &format!("0::/docker/{outer}/kubelet/ID"),
        ] {
            assert_eq!(id_in_cgroups(&cgroup.replace("ID", &id)), Some(id.as_str()), "{cgroup}");
        }
        assert_eq!(id_in_cgroups(&format!("0::/machine.slice/libpod-conmon-{id}.scope")), None);
        assert_eq!(id_in_cgroups("0::/system.slice/nginx.service"), None);
    }

    #[test]
    fn a_choice_goes_by_namespace_pod_name_and_id() {
        let (id, names) = parse_link(&format!("edge-7d9f-x2_web_tls-proxy-{}.log", "db".repeat(32))).unwrap();
        let found = Container { id, kubernetes: Some(names) };
        let admits = |(pod, container): (&str, &str)| {
            let given = |text: &str| (!text.is_empty()).then(|| text.into());
            ContainerChoice { pod: given(pod), container: given(container) }.admits(&found)
        };
        let chosen = [("edge-*", ""), ("web/*", "tls-proxy"), ("*/e*-*-x2", "*proxy"), ("", "dbdbdb")];
        assert_eq!(chosen.map(admits), [true; 4]);
        let passed_over = [("edge", ""), ("other/edge-*", ""), ("edge-*", "db"), ("*x2*x2", ""), ("", "tls")];
        assert_eq!(passed_over.map(admits), [false; 5]);
    }
}
