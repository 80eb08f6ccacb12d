//! A guest's whole file system, as an initramfs. Files keep the paths that were compiled into the tests.

use crate::shell::command;
use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

pub struct Image(pub PathBuf);

impl Image {
    pub fn new(name: &str) -> Result<Image> {
        let root = lab::target_dir().join(format!("vm/root-{name}"));
        let _ = fs::remove_dir_all(&root);
        for dir in ["bin", "dev", "etc", "proc", "sys", "tmp", "workloads"] {
            fs::create_dir_all(root.join(dir))?;
        }
        fs::write(root.join("etc/passwd"), "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")?;
        fs::write(root.join("etc/group"), "root:x:0:\nnogroup:x:65534:\n")?;
        Ok(Image(root))
    }

    pub fn copy_to(&self, from: &Path, to: &Path) -> Result<()> {
        let to = self.0.join(to.strip_prefix("/")?);
        fs::create_dir_all(to.parent().context("no folder")?)?;
        lab::output(command("cp").arg("-rLT").args([from, &to])).map(drop)
    }

    pub fn copy(&self, path: impl AsRef<Path>) -> Result<()> {
        self.copy_to(path.as_ref(), path.as_ref())
    }

    /// Copies one of this machine's programs, with the libraries that it loads.
    pub fn copy_program(&self, path: impl AsRef<Path>) -> Result<()> {
        let libraries = lab::output(command("ldd").arg(path.as_ref()))?;
        libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .try_for_each(|library| self.copy(library))?;
        self.copy(path)
    }

    /// The guest runs `script` as root, prints its exit status and powers off.
    pub fn pack(&self, script: &str) -> Result<PathBuf> {
        let init = format!(
            "#!/bin/busybox sh\n/bin/busybox --install -s /bin\nexport PATH=/usr/bin:/usr/sbin:/bin\n\
             mount -t proc proc /proc\nmount -t sysfs sys /sys\nmount -t devtmpfs dev /dev\nchmod 1777 /tmp\n\
             mount -t cgroup2 cgroup /sys/fs/cgroup\nip link set lo up\nuname -rm\n{script}\necho guest status $?\nls /tmp/*verifier* 2>/dev/null | head -1 | xargs -r tail -n 30\npoweroff -f\n"
        );
        fs::write(self.0.join("init"), init)?;
        let pack = "chmod 755 . init && find . | cpio --quiet -o -H newc -R 0:0 >\"$PWD.cpio\"";
        lab::output(command("sh").args(["-ec", pack]).current_dir(&self.0))?;
        Ok(format!("{}.cpio", self.0.display()).into())
    }
}
