//! Debian's packages for a guest, unpacked under `target/vm` and never installed.

use crate::shell::command;
use anyhow::{Context, Result};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

pub struct Archive {
    architecture: &'static str,
    dir: PathBuf,
}

impl Archive {
    pub fn new(architecture: &'static str) -> Archive {
        Archive { architecture, dir: lab::target_dir().join("vm").join(architecture) }
    }

    /// An apt command with package lists of its own, so that the system's are left alone.
    fn apt(&self, program: &str) -> Command {
        let (mut apt, dir) = (command(program), self.dir.display());
        let options = [
            format!("APT::Architecture={}", self.architecture),
            format!("APT::Architectures={}", self.architecture),
            format!("Dir::State::Lists={dir}/lists"),
            format!("Dir::Cache={dir}/cache"),
            "Dir::State::status=/dev/null".into(),
        ];
        apt.current_dir(&self.dir).args(options.iter().flat_map(|option| ["-o", option]));
        apt
    }

    fn update(&self) -> Result<()> {
        if !self.dir.join("lists/lock").exists() {
            fs::create_dir_all(self.dir.join("lists/partial"))?;
            fs::create_dir_all(self.dir.join("cache"))?;
            // The update fails for a source that lacks the architecture. If that matters, the download fails
            // too.
            self.apt("apt-get").args(["-qq", "update"]).output()?;
        }
        Ok(())
    }

    /// Downloads the packages and unpacks them into the folder `name`, unless that exists.
    pub fn unpack(&self, name: &str, packages: &[&str]) -> Result<PathBuf> {
        let (root, partial) = (self.dir.join(name), self.dir.join("partial"));
        if !root.exists() {
            self.update()?;
            let _ = fs::remove_dir_all(&partial);
            lab::output(self.apt("apt-get").arg("download").args(packages))?;
            let script = "for file in *.deb; do dpkg-deb -x \"$file\" partial && rm \"$file\"; done";
            lab::output(command("sh").args(["-ec", script]).current_dir(&self.dir))?;
            fs::rename(partial, &root)?;
        }
        Ok(root)
    }

    /// The image that a metapackage stands for today.
    pub fn kernel(&self, metapackage: &str) -> Result<PathBuf> {
        self.update()?;
        let depends = lab::output(self.apt("apt-cache").args(["depends", metapackage]))?;
        let package = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        let package = package
            .with_context(|| format!("apt has no {metapackage}; this task needs Debian 12's sources"))?;
        Ok(self.unpack(package, &[package])?.join(package.replace("linux-image", "boot/vmlinuz")))
    }
}
