//! Defines a container that some of the target's processes run in.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Container {
    /// The runtime's id for it, as 64 hexadecimal digits.
    pub id: String,
    /// Its names in Kubernetes. It is null for a container that no kubelet started.
    pub kubernetes: Option<KubernetesNames>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct KubernetesNames {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

impl Container {
    /// The labels that recordings can be grouped by. A container with no name goes by the start of its id, as in
    /// `docker ps`.
    pub fn labels(&self) -> Vec<(&'static str, &str)> {
        match &self.kubernetes {
            Some(KubernetesNames { namespace, pod, container }) => {
                vec![("namespace", namespace), ("pod", pod), ("container", container)]
            }
            None => vec![("container", self.id.get(..12).unwrap_or(&self.id))],
        }
    }
}
