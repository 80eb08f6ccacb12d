//! Boots Debian 12 with systemd under QEMU, where `tests/lab/guest.sh` tries the package and the container image.

use crate::shell::{self, command, heading};
use crate::{dist, packages, vm};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use std::fs;
use std::path::Path;

const MACHINE: &str = "qemu-system-x86_64 -accel tcg -cpu max -smp 1";
const KERNELS: [&str; 2] = ["6.1", "6.12"];
const GUEST_PACKAGES: &str = "systemd-sysv,udev,dbus,linux-image-cloud-amd64,linux-image-6.12-cloud-amd64,apparmor,podman,crun,\
    nginx,wrk,curl,jq,procps";

/// Makes a disk of this size from a folder.
fn make_disk(folder: &Path, disk: &Path, size: &str) -> Result<()> {
    let _ = fs::remove_file(disk);
    lab::output(command("mkfs.ext4").args(["-q", "-d"]).args([folder, disk]).arg(size)).map(drop)
}

/// Installs Debian in `dir/root`, and makes `dir/root.img` of it, unless that exists.
fn install_debian(dir: &Path) -> Result<()> {
    let root = dir.join("root");
    if dir.join("root.img").exists() {
        return Ok(());
    }
    heading("Installing Debian for the guest");
    let _ = fs::remove_dir_all(&root);
    let mut install = command("mmdebstrap");
    install.args(["--quiet", "--variant=apt", "--include", GUEST_PACKAGES, "bookworm"]);
    shell::run(install.arg(&root).arg("/etc/apt/sources.list.d/debian.sources"))?;
    fs::write(root.join("etc/fstab"), "/dev/vdb /mnt ext4 ro,x-systemd.device-timeout=0\n")?;
    fs::write(root.join("etc/hostname"), "guest\n")?;
    make_disk(&root, &dir.join("root.img"), "3G")
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// The words after `podman run` that give a container what the DaemonSet gives its own, and no more.
fn podman_words() -> Result<Vec<String>> {
    let mut kubectl = command(lab::target_dir().join("integrations/conda/bin/kubectl"));
    kubectl
        .env("KUBECONFIG", "/dev/null")
        .args("patch --local -f dist/daemonset.yml -p {} -o json".split(' '));
    let json = lab::output(&mut kubectl)?;
    let objects = serde_json::Deserializer::from_str(&json).into_iter::<Value>();
    let daemon_set =
        objects.flatten().find(|object| object["kind"] == "DaemonSet").context("no DaemonSet")?;
    let pod = &daemon_set["spec"]["template"]["spec"];
    let (container, security) = (&pod["containers"][0], &pod["containers"][0]["securityContext"]);
    let mut words = vec!["--network=none".into(), format!("--user={}", security["runAsUser"])];
    words.extend((pod["hostPID"] == true).then(|| "--pid=host".into()));
    words.extend(
        (security["readOnlyRootFilesystem"] == true).then(|| "--read-only --read-only-tmpfs=false".into()),
    );
    words.extend(texts(&security["capabilities"]["drop"]).map(|name| format!("--cap-drop={name}")));
    words.extend(texts(&security["capabilities"]["add"]).map(|name| format!("--cap-add={name}")));
    for mount in container["volumeMounts"].as_array().into_iter().flatten() {
        let mut volumes = pod["volumes"].as_array().into_iter().flatten();
        let volume =
            volumes.find(|volume| volume["name"] == mount["name"]).context("a mount has no volume")?;
        let (Some(source), Some(path)) =
            (volume["hostPath"]["path"].as_str().or(volume["name"].as_str()), mount["mountPath"].as_str())
        else {
            bail!("can't read the mount {mount}");
        };
        words.push(format!(
            "--volume={source}:{path}:{}",
            if mount["readOnly"] == true { "ro" } else { "rw" }
        ));
    }
    words.extend(container["image"].as_str().map(Into::into));
    words.extend(texts(&container["args"]).map(|word| word.replace("$(NODE_NAME)", "node7")));
    Ok(words)
}

pub fn check() -> Result<()> {
    packages::ensure(&[&["e2fsprogs", "mmdebstrap", "qemu-system-x86"]])?;
    super::fetch_kubernetes()?;
    let dir = lab::target_dir().join("integrations/guest");
    fs::create_dir_all(dir.join("files"))?;
    install_debian(&dir)?;
    let built = dist::run()?;
    shell::run(command("cp").arg("-rT").arg(built.binary.with_file_name("")).arg(dir.join("files/image")))?;
    fs::copy(built.package, dir.join("files/cachelens.deb"))?;
    fs::copy(lab::repository().join("tests/lab/guest.sh"), dir.join("files/guest.sh"))?;
    fs::write(dir.join("files/podman-words"), podman_words()?.join(" "))?;
    make_disk(&dir.join("files"), &dir.join("files.img"), "200M")?;

    heading("Booting Linux 6.1 and 6.12");
    let boot = |version: &str| {
        let files = dir.join("root/boot").read_dir()?.flatten().map(|entry| entry.file_name());
        let mut releases = files.filter_map(|name| Some(name.to_str()?.strip_prefix("vmlinuz-")?.to_owned()));
        let release =
            releases.find(|release| release.starts_with(&format!("{version}."))).context("no kernel")?;
        let [kernel, initramfs] =
            ["vmlinuz", "initrd.img"].map(|name| dir.join(format!("root/boot/{name}-{release}")));
        let flags = "root=/dev/vda rw systemd.show_status=0 systemd.run=/mnt/guest.sh systemd.run_success_action=poweroff-force \
            systemd.run_failure_action=poweroff-force";
        let disks = ["root.img", "files.img"].map(|name| dir.join(name));
        ensure!(vm::boot(MACHINE, &kernel, &initramfs, flags, &disks)?, "a check failed on Linux {version}");
        Ok(())
    };
    std::thread::scope(|scope| {
        let guests = KERNELS.map(|version| scope.spawn(move || boot(version)));
        guests.into_iter().try_for_each(|guest| guest.join().expect("it does not panic"))
    })
}
