//! Defines the flags that choose the target (the processes to profile), and that say how to find its requests
//! and group them into routes.

use crate::capture::RouteOptions;
use crate::model::{Pid, RouteRule};
use crate::profiles::{Profiles, Proxy};
use crate::target::{ContainerChoice, Selection};
use anyhow::{Result, ensure};
use clap::ArgGroup;
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(next_help_heading = "Target (with all its threads and children)")]
#[command(group(ArgGroup::new("target").required(true).multiple(true).args(["pid", "name", "cgroup", "pod", "container", "all", "command"])))]
#[command(group(ArgGroup::new("alone").args(["pid", "name", "cgroup", "all", "command"]).conflicts_with_all(["pod", "container"])))]
pub struct TargetArgs {
    /// These processes
    #[arg(short, long, value_delimiter = ',', value_name = "PID[,PID]")]
    pid: Vec<Pid>,
    /// The processes with this name
    #[arg(long)]
    name: Option<String>,
    /// The processes in this cgroup
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// The containers of this host's Kubernetes pods that match. `*` is any text
    #[arg(long, value_name = "[NAMESPACE/]POD")]
    pod: Option<String>,
    /// The containers with this name in their pod, or the one whose id starts so. It narrows --pod
    #[arg(long, value_name = "NAME|ID")]
    container: Option<String>,
    /// Every process
    #[arg(short, long)]
    all: bool,
    /// Run this command
    #[arg(last = true)]
    command: Vec<OsString>,

    /// A proxy's profile. NGINX, Pingora and other HTTP servers are recognised without it
    #[arg(long, value_name = "NAME|FILE", conflicts_with = "request_start", help_heading = "Requests")]
    proxy: Option<String>,
    /// In any other program, the function whose call starts a request
    #[arg(long, value_name = "SYMBOL", requires = "request_end", help_heading = "Requests")]
    request_start: Option<String>,
    /// The function whose call, on the same thread, ends it
    #[arg(long, value_name = "SYMBOL", requires = "request_start", help_heading = "Requests")]
    request_end: Option<String>,
    /// The cheapest routes beyond this many are counted as (other)
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1024), help_heading = "Requests")]
    max_routes: u32,
    /// Make a route of the requests that match [NAME=][METHOD ][HOST][/PATH]. `*` is any text in a segment, `:name` is any segment, and the first match wins
    #[arg(long, value_name = "RULE", value_parser = RouteRule::parse, conflicts_with = "request_start", help_heading = "Requests")]
    route: Vec<RouteRule>,
    /// Name a route by this many segments of its path [default: 1, or 0 with --by-host]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=16), conflicts_with = "request_start", help_heading = "Requests")]
    depth: Option<u32>,
    /// Make a route of each host name, and store those names
    #[arg(long, conflicts_with = "request_start", help_heading = "Requests")]
    by_host: bool,
    /// Divide each route by its requests' method
    #[arg(long, conflicts_with = "request_start", help_heading = "Requests")]
    by_method: bool,
    /// Divide each route by the class of its responses' status
    #[arg(long, help_heading = "Requests")]
    by_status: bool,
    /// Follow requests with uprobes alone, even where their socket calls would do. It costs several times as much
    #[arg(long, help_heading = "Requests")]
    pub uprobes: bool,
}

impl TargetArgs {
    pub fn selection(&self) -> Selection {
        match (&self.name, &self.cgroup) {
            (Some(name), _) => Selection::Name(name.clone()),
            (_, Some(path)) => Selection::Cgroup(path.clone()),
            _ if self.pod.is_some() || self.container.is_some() => Selection::Containers(ContainerChoice {
                pod: self.pod.clone(),
                container: self.container.clone(),
            }),
            _ if self.all => Selection::All,
            _ if self.pid.is_empty() => Selection::Command(self.command.clone()),
            _ => Selection::Pids(self.pid.clone()),
        }
    }

    pub fn routes(&self) -> Result<RouteOptions> {
        ensure!(
            self.route.len() <= RouteRule::MAX_RULES,
            "there are {} --route rules, and the most is {}; join some with `*`",
            self.route.len(),
            RouteRule::MAX_RULES
        );
        let TargetArgs { max_routes, by_host, by_method, by_status, .. } = *self;
        let depth = self.depth.unwrap_or(if by_host { 0 } else { 1 });
        Ok(RouteOptions { max_routes, rules: self.route.clone(), depth, by_host, by_method, by_status })
    }

    /// Whether cachelens launches the target itself, from a command after `--`.
    pub fn is_command(&self) -> bool {
        !self.command.is_empty()
    }

    /// Returns the proxy profile that the flags give, or `None` to have the proxy recognised from its binary.
    pub fn proxy(&self, profiles: &Profiles) -> Result<Option<Proxy>> {
        match (&self.request_start, &self.request_end) {
            (Some(start), Some(end)) => Ok(Some(Proxy::between(start, end))),
            _ => self.proxy.as_ref().map(|name| profiles.proxy(name)).transpose(),
        }
    }
}
