//! Targets as they are deployed: in other namespaces, with replaced files, and without full root.

use crate::support::{CACHELENS, Desk, assert_faults, counts, fails, until};
use anyhow::{Context, Result};
use lab::{Cpus, Kind, Load, Recorder, Running, Server, Setup, Workload};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

crate::scenarios! {
    a_proxy_in_other_namespaces_is_exact: [Root, Nginx, Namespaces],
    a_profiler_inside_a_namespace_sees_beside_and_below_it: [Alone, Root, Compiler, Namespaces],
    one_path_names_two_programs_in_two_namespaces: [Root, Compiler, Namespaces],
    targets_are_chosen_and_labelled_by_pod_and_container: [Root, Compiler, Namespaces],
    a_deleted_or_replaced_binary_is_exact: [Root, Pingora],
    two_recorders_at_once_are_both_exact: [Root, Nginx],
    the_documented_capabilities_are_enough: [Root, Nginx, MultiAttach],
    root_gives_up_what_it_does_not_need: [Root, Nginx, MultiAttach],
}

fn ask(server: &Server) -> Result<()> {
    ["/faults", "/ping"]
        .repeat(100)
        .into_iter()
        .try_for_each(|path| lab::get(server.address, "zone1.example", path).map(drop))
}

fn assert_exact(desk: &Desk, file: &str, function: &str) -> Result<()> {
    let report = desk.report(file)?;
    assert_eq!(counts(&report), [("/faults", 100), ("/ping", 100)]);
    assert!(desk.folded(file)?.share(function) > 0.9, "{:?}", desk.folded(file)?);
    assert_faults(&report, "/faults", 37.0)
}

fn watch(desk: &Desk, server: &Server, function: &str) -> Result<()> {
    Load::warm_up(server, 1)?;
    desk.watch(&server.pid(), "-F 1999", || ask(server))?;
    assert_exact(desk, "a.clens", function)
}

fn a_proxy_in_other_namespaces_is_exact(desk: &Desk) -> Result<()> {
    desk.write("private/.keep", "")?;
    let private = desk.path("private").display().to_string();
    let script = format!("mount -t tmpfs none {private}; cp $0 {private}/nginx; exec {private}/nginx \"$@\"");
    let wrapper =
        ["unshare", "-pf", "--mount-proc", "--kill-child", "sh", "-ec", &script].map(String::from).into();
    let mut server = Setup { wrapper, ..Setup::new(Kind::Fl1, 1, Cpus::Any) }.start()?;
    let result = watch(desk, &server, "ngx_process_events_and_timers");
    server.process.signal(libc::SIGKILL);
    result
}

fn a_profiler_inside_a_namespace_sees_beside_and_below_it(desk: &Desk) -> Result<()> {
    let workload = Workload::build("hazards")?;
    let program = workload.path.display();
    let before =
        format!("{program} large >/dev/null & A=$!; unshare -pf {program} sort >/dev/null & sleep 0.2");
    lab::output(&mut desk.after(
        "unshare -pf --mount-proc",
        &before,
        "record -F 499 -d 1s -p $A,$! -o a.clens",
    ))?;
    let stacks = desk.folded("a.clens")?;
    assert!(stacks.share("large_frame") > 0.2 && stacks.share("compare_slowly") > 0.2, "{stacks:?}");
    Ok(())
}

fn one_path_names_two_programs_in_two_namespaces(desk: &Desk) -> Result<()> {
    desk.write("mount/.keep", "")?;
    let start = |name: &str| {
        let workload = Workload::build_with("hazards", &[&format!("-DSPIN={name}")])?;
        let script = format!(
            "mount -t tmpfs none mount; cp {} mount/app; exec mount/app spin >/dev/null",
            workload.path.display()
        );
        let running = Running::start(
            Command::new("unshare").current_dir(desk.path("")).args(["-m", "sh", "-ec", &script]),
            Cpus::Any,
            libc::SIGKILL,
        )?;
        until("it to start", || {
            std::fs::read_link(format!("/proc/{}/exe", running.pid())).is_ok_and(|path| path.ends_with("app"))
        })?;
        anyhow::Ok(running)
    };
    let (first, second) = (start("first_spin")?, start("second_spin")?);
    desk.run(&format!("record -F 499 -d 500ms -p {},{} -o a.clens", first.pid(), second.pid()))?;
    for (target, name) in [(first, "first_spin"), (second, "second_spin")] {
        assert!(desk.folded(&format!("a.clens -p {}", target.pid()))?.share(name) > 0.9, "{name}");
    }
    Ok(())
}

/// A command that runs in a mount namespace of its own, where each process seems to be in the container that a kubelet
/// would call `POD_NAMESPACE_CONTAINER`. Its container's id is its process id, padded with zeros.
pub fn among_pods(desk: &Desk, processes: &[(u32, &str)], line: &str) -> Command {
    let mut script = "mount -t tmpfs none /var/log; mkdir /var/log/containers".to_owned();
    for (pid, names) in processes {
        script += &format!(
            "; echo 0::/kubepods.slice/cri-containerd-{pid:064}.scope >/var/log/{pid}; mount --bind /var/log/{pid} /proc/{pid}/cgroup
            touch /var/log/containers/{names}-{pid:064}.log"
        );
    }
    desk.after("unshare -m", &script, line)
}

fn targets_are_chosen_and_labelled_by_pod_and_container(desk: &Desk) -> Result<()> {
    let start = |name: &str| Workload::build_with("hazards", &[&format!("-DSPIN={name}")])?.start(&["spin"]);
    let (proxy, sidecar) = (start("proxy_spin")?, start("sidecar_spin")?);
    let pods = [(proxy.pid(), "edge-1_lab_proxy"), (sidecar.pid(), "edge-1_lab_sidecar")];
    let record = |choice: &str| {
        among_pods(desk, &pods, &format!("record -F 499 -d 500ms --force -o a.clens {choice}"))
    };
    let label = |name: &str| {
        anyhow::Ok(desk.json(&format!("report --json a.clens --by {name}"))?["groups"][0]["label"].take())
    };

    lab::output(&mut record("--pod 'lab/edge-*' --container proxy --host-name node7"))?;
    assert!(desk.folded("a.clens")?.share("proxy_spin") > 0.9);
    assert_eq!([label("pod")?, label("container")?, label("host")?], ["edge-1", "proxy", "node7"]);

    lab::output(&mut record("--pod lab/edge-1"))?;
    let stacks = desk.folded("a.clens")?;
    assert!(stacks.share("proxy_spin") > 0.2 && stacks.share("sidecar_spin") > 0.2, "{stacks:?}");
    assert!(label("namespace")? == "lab" && label("container").is_err());
    assert_eq!(desk.report("a.clens")?["containers"].as_array().map(Vec::len), Some(2));

    fails(&mut record("--pod lab/edge-2"), 2, &["did you mean `lab/edge-1`"])?;
    fails(&mut record("--pod lab/edge-1 --container proxi"), 2, &["did you mean `proxy`"])?;
    fails(&mut record("--pod lab/edge-1 --name none"), 2, &["cannot be used with"])
}

fn a_deleted_or_replaced_binary_is_exact(desk: &Desk) -> Result<()> {
    for (kind, function) in [(Kind::Fl1, "ngx_process_events_and_timers"), (Kind::Fl2, "tokio")] {
        let copy = desk.path(kind.name());
        std::fs::copy(kind.program().context("no program")?, &copy)?;
        let server = Setup { program: Some(copy.clone()), ..Setup::new(kind, 1, Cpus::Any) }.start()?;
        std::fs::remove_file(&copy)?;
        if kind == Kind::Fl1 {
            std::fs::copy("/bin/true", &copy)?;
        }
        watch(desk, &server, function)?;
    }
    Ok(())
}

fn two_recorders_at_once_are_both_exact(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    Load::warm_up(&server, 1)?;
    let other = desk
        .start(&format!("record --budget off --count page-faults -F 1999 -p {} -o b.clens", server.pid()))?;
    desk.watch(&server.pid(), "-F 1999", || ask(&server))?;
    other.stop()?;
    assert_exact(desk, "a.clens", "ngx_").and(assert_exact(desk, "b.clens", "ngx_"))
}

/// The capabilities are those that `docs/privileges.md` lists.
fn the_documented_capabilities_are_enough(desk: &Desk) -> Result<()> {
    const USER: u32 = 54_321;
    let paranoid: i32 = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")?.trim().parse()?;
    let admin = if paranoid > 2 { ",+sys_admin" } else { "" };
    let capabilities =
        format!("+bpf,+perfmon,+sys_ptrace,+dac_read_search,+checkpoint_restore,+syslog{admin}");
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    Load::warm_up(&server, 1)?;
    std::os::unix::fs::chown(desk.path(""), Some(USER), None)?;
    std::fs::copy(CACHELENS, desk.path("cachelens"))?;
    let flags = format!(
        "--reuid {USER} --regid {USER} --clear-groups --inh-caps {capabilities} --ambient-caps {capabilities}"
    );
    let line = format!(
        "{flags} ./cachelens record --budget off --count page-faults -F 1999 -p {} -o a.clens",
        server.pid()
    );
    let recorder = Recorder::start(Command::new("setpriv").current_dir(desk.path("")).args(line.split(' ')))?;
    ask(&server)?;
    std::thread::sleep(std::time::Duration::from_millis(200));
    recorder.stop()?;
    let file = desk.path("a.clens").metadata()?;
    assert_eq!((file.uid(), file.permissions().mode() & 0o777), (USER, 0o600));
    assert!(desk.folded("a.clens")?.weight("(planted.lua:") > 0.0);
    assert_exact(desk, "a.clens", "ngx_process_events_and_timers")
}

fn root_gives_up_what_it_does_not_need(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Any)?;
    let recorder = desk.start(&format!("record -p {} -o a.clens", server.pid()))?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", recorder.process.pid()))?;
    let permitted =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapPrm:")?.trim(), 16).ok());
    let documented: u64 = [2, 19, 38, 39, 40].map(|number| 1 << number).iter().sum();
    assert!(
        permitted.is_some_and(|held| held & !documented == 0) && status.contains("NoNewPrivs:\t1"),
        "{status}"
    );
    Ok(())
}
