//! Implements `cachelens import`, which converts perf's output or folded stacks into a recording.

use super::capture::DescriptionArgs;
use super::output::{progress, say, warn};
use crate::model::Host;
use crate::profiles::Profiles;
use crate::store::{self, Writer};
use anyhow::{Result, ensure};
use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "Examples:
  cachelens import perf.data -o old.clens
  perf script | cachelens import - -o old.clens";

/// Turn perf.data, `perf script` text or folded stacks into a recording
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file, or - for standard input
    input: PathBuf,
    /// The recording to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// What folded stacks count, since they do not say
    #[arg(short, long, default_value = "samples")]
    event: String,
    #[command(flatten)]
    description: DescriptionArgs,
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let output_is_input =
        args.input.canonicalize().is_ok_and(|input| args.output.canonicalize().ok() == Some(input));
    ensure!(
        !output_is_input,
        "{} is the input, and would be lost; choose another name",
        args.output.display()
    );
    let meta = args.description.meta(Host { cpu: "unknown CPU".into(), ..Host::default() }, profiles)?;
    let mut writer = Writer::create(&args.output, args.force)?;
    fail_cleanly_on_abort(writer.path())?;
    progress("importing");
    let imported = store::import(&args.input, meta, &args.event, profiles, &mut writer)?;
    writer.keep()?;
    imported.notes.iter().for_each(|note| warn(note));
    say(&format!("wrote {}: {} samples", args.output.display(), imported.samples));
    Ok(())
}

/// Handles SIGABRT by removing the unfinished output and exiting with an error message. The `perf.data`
/// reader allocates whatever size a damaged file claims, and a failed allocation aborts the process.
fn fail_cleanly_on_abort(partial: &Path) -> Result<()> {
    const MESSAGE: &str =
        "error: the input claims more data than fits in memory, so it is damaged; copy it again\n";
    let partial = CString::new(partial.as_os_str().as_bytes())?;
    // SAFETY: the handler calls only `unlink`, `write` and `_exit`, which are async-signal-safe, and passes
    // them only a constant and a string that it owns.
    unsafe {
        signal_hook::low_level::register(libc::SIGABRT, move || {
            libc::unlink(partial.as_ptr());
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(super::BAD_INPUT.into());
        })?;
    }
    Ok(())
}
