//! Fetches debug files from the debuginfod servers that the user's environment names. They are cached where gdb and
//! elfutils keep theirs, so that each is downloaded once for all of those tools.

use super::http;
use crate::target::{Binaries, Binary};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

/// How long a server may take to begin its answer, for which it may have to unpack a package. This is elfutils' default.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
/// The limits on one download. They are judgements, well above what a browser's debug file needs.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(1800);
const MAX_FILE_BYTES: u64 = 8 << 30;

pub struct Debuginfod {
    agent: ureq::Agent,
    /// The servers that have not failed yet.
    servers: Vec<String>,
    cache: PathBuf,
}

fn cache_folder() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let all_caches = folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")));
    folder("DEBUGINFOD_CACHE_PATH").or_else(|| Some(all_caches?.join("debuginfod_client")))
}

fn open_if_of_build(path: &Path, build_id: &[u8]) -> Option<Rc<Binary>> {
    Binaries::default().open(path, "").filter(|file| file.build_id() == Some(build_id))
}

impl Debuginfod {
    /// Returns `None` unless `DEBUGINFOD_URLS` names a server.
    pub fn from_environment() -> Result<Option<Debuginfod>> {
        let urls = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
        // elfutils also takes words such as `ima:enforcing` here, which are not servers.
        let servers = urls.split_whitespace().filter(|word| !word.starts_with("ima:"));
        let servers: Vec<String> = servers.map(|url| url.trim_end_matches('/').into()).collect();
        if servers.is_empty() {
            return Ok(None);
        }
        let cache = cache_folder()
            .context("there is no folder for downloaded debug files; set DEBUGINFOD_CACHE_PATH")?;
        let config = http::download_config()?
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_recv_body(Some(DOWNLOAD_TIMEOUT));
        Ok(Some(Debuginfod { agent: config.build().into(), servers, cache }))
    }

    /// The debug file with this build id. A server that fails adds to `warnings`, and is not asked again.
    pub fn fetch(&mut self, build_id: &[u8], warnings: &mut Vec<String>) -> Option<Rc<Binary>> {
        let folder = self.cache.join(hex::encode(build_id));
        let mut found = open_if_of_build(&folder.join("debuginfo"), build_id);
        self.servers.retain(|server| {
            if found.is_some() {
                return true;
            }
            // The address may have a password in it.
            let shown = server.rsplit('@').next().unwrap_or_default();
            download(&self.agent, server, build_id, &folder)
                .map(|file| found = file)
                .map_err(|why| {
                    warnings
                        .push(format!("can't fetch debug files from {shown}: {why:#}; check DEBUGINFOD_URLS"))
                })
                .is_ok()
        });
        found
    }
}

/// Downloads a debug file into `folder`, or returns `None` if the server has none.
fn download(agent: &ureq::Agent, server: &str, build_id: &[u8], folder: &Path) -> Result<Option<Rc<Binary>>> {
    let response = agent.get(format!("{server}/buildid/{}/debuginfo", hex::encode(build_id))).call()?;
    if response.status() == 404 {
        return Ok(None);
    }
    ensure!(response.status() == 200, "it answered {}", response.status());
    let partial = std::fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
    let mut partial = partial.with_context(|| format!("can't write in {}", folder.display()))?;
    std::io::copy(&mut response.into_body().into_with_config().limit(MAX_FILE_BYTES).reader(), &mut partial)?;
    ensure!(
        open_if_of_build(partial.path(), build_id).is_some(),
        "it sent a file that is not of the build asked for"
    );
    partial.persist(folder.join("debuginfo"))?;
    Ok(open_if_of_build(&folder.join("debuginfo"), build_id))
}
