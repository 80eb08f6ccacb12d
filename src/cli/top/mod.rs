//! Implements `cachelens top`, the live view. It refreshes each time the recorder closes a window (a second
//! of measurements): on the whole screen at a terminal, and otherwise as plain lines.

mod keys;
mod terminal;

use super::capture::{BudgetArgs, CaptureArgs, Purpose, parse_duration, signal_flag};
use super::output::{Warnings, progress, say, try_print, wants_colour};
use crate::analysis::Live;
use crate::capture::{Recorder, Step};
use crate::host::Machine;
use crate::host::privilege::{Capability, capabilities_to_write_in};
use crate::model::Recording;
use crate::profiles::Profiles;
use crate::render::top::{self, Choices, Page, Sort};
use crate::store::Writer;
use anyhow::{Result, ensure};
use keys::Action;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::io::{self, IsTerminal};
use std::time::Duration;
use terminal::Terminal;

const EXAMPLES: &str = "Examples:
  cachelens top --name nginx
  cachelens top -p 1234 --budget 5% --sort cpu
  cachelens top --name nginx -d 10s > incident.txt

Keys: up and down pick a route, tab changes the view, s sorts, / filters, space pauses,
w saves the view as a recording, + and - change the budget, q quits.";

/// Show which routes are slow, and why, as it happens
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Stop after this long
    #[arg(short, long, value_parser = parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    budget: BudgetArgs,
    /// The view to start in
    #[arg(long, value_enum, default_value = "routes", ignore_case = true)]
    view: Page,
    /// The order of the routes
    #[arg(long, value_enum, default_value = "p99", ignore_case = true)]
    sort: Sort,
    /// Only the routes or workers with this text in their names
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    #[command(flatten)]
    capture: CaptureArgs,
}

/// A recorder, and the last seconds of what it has recorded.
struct Feed {
    recorder: Recorder,
    recent: Recording,
}

/// What happened during one call of `Feed::advance`.
#[derive(PartialEq)]
enum Update {
    Nothing,
    Window,
    End,
}

impl Feed {
    /// Waits for a moment, or until a window closes.
    fn advance(&mut self) -> Result<Update> {
        match self.recorder.advance()? {
            Step::Waited => Ok(Update::Nothing),
            // The last window is a sliver of a second, which is worth showing only if it is the only one.
            Step::Closed(batch) if !batch.last || self.recent.windows.is_empty() => {
                self.recent.append(*batch)?;
                Live::trim(&mut self.recent);
                Ok(Update::Window)
            }
            Step::Closed(_) | Step::Ended => Ok(Update::End),
        }
    }
}

fn print_lines(feed: &mut Feed, choices: &Choices, profiles: &Profiles) -> Result<()> {
    let mut warnings = Warnings::default();
    loop {
        match feed.advance()? {
            Update::Nothing => continue,
            Update::Window => feed.recent.meta.notes.iter().for_each(|note| warnings.warn_once(note)),
            Update::End => return Ok(()),
        }
        if !try_print(&top::plain(&Live::of(&feed.recent, profiles), choices))? {
            return Ok(());
        }
    }
}

/// Saves the view in the current folder, under a name that no file has.
fn save(mut recording: Recording) -> Result<String> {
    ensure!(!recording.windows.is_empty(), "there is nothing to save yet");
    recording.restart_at_first_window();
    let unused_name = (1..)
        .map(|number| format!("top-{number}.clens"))
        .find(|name| std::fs::symlink_metadata(name).is_err());
    let name = unused_name.expect("the numbers do not end");
    let mut writer = Writer::create(name.as_ref(), false)?;
    writer.write(&recording.into_batch())?;
    writer.keep().map(|()| name)
}

fn run_interactive(feed: &mut Feed, choices: &mut Choices, profiles: &Profiles) -> Result<()> {
    let mut terminal = Terminal::enter()?;
    feed.recorder.session.wake_on_input();
    let mut live = Live::of(&feed.recent, profiles);
    let mut paused_recording = None;
    let mut needs_redraw = true;
    loop {
        if std::mem::take(&mut needs_redraw) {
            terminal.draw(&live, choices)?;
        }
        let update = feed.advance()?;
        if update == Update::End {
            return Ok(());
        } else if update == Update::Window && paused_recording.is_none() {
            (live, needs_redraw) = (Live::of(&feed.recent, profiles), true);
        }
        while let Some(event) = terminal.next_event()? {
            needs_redraw = true;
            match keys::apply(event, choices, &live) {
                Some(Action::Quit) => return Ok(()),
                Some(Action::Suspend) => terminal.suspend(|| feed.recorder.suspend())?,
                Some(Action::TogglePause) => paused_recording = choices.paused.then(|| feed.recent.clone()),
                Some(Action::ScaleBudget(factor)) => {
                    feed.recorder.session.scale_budget(factor);
                    feed.recorder.session.describe(&mut live.meta);
                }
                Some(Action::Save) => {
                    let saved = save(paused_recording.as_ref().unwrap_or(&feed.recent).clone());
                    choices.message =
                        Some(saved.map_or_else(|error| format!("{error:#}"), |name| format!("saved {name}")));
                }
                None => {}
            }
        }
    }
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let interrupted = signal_flag(&[SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    progress("attaching");
    let purpose = Purpose {
        budget: Some(&args.budget),
        duration: args.duration,
        experimenter: None,
        is_experiment: false,
    };
    let mut recorder =
        args.capture.prepare(Machine::this().describe(profiles), purpose, interrupted, profiles)?;
    recorder.start()?;
    // The `w` key saves a file in the current folder, and hands its ownership to the user who ran `sudo`.
    recorder.session.drop_privileges(&[capabilities_to_write_in(None), &[Capability::CAP_CHOWN]].concat())?;
    // Printing nothing erases the progress line.
    try_print("")?;
    let mut feed =
        Feed { recent: Recording { meta: recorder.meta().clone(), ..Recording::default() }, recorder };
    let colour = wants_colour(&io::stdout());
    let mut choices = Choices {
        page: args.view,
        sort: args.sort,
        filter: args.filter.unwrap_or_default(),
        colour,
        ..Choices::default()
    };
    // A command that cachelens launched shares the terminal, so the view falls back to plain lines.
    let has_terminal =
        io::stdout().is_terminal() && io::stdin().is_terminal() && !args.capture.target.is_command();
    if has_terminal && std::env::var_os("TERM").is_none_or(|name| name != "dumb") {
        run_interactive(&mut feed, &mut choices, profiles)?;
    } else {
        print_lines(&mut feed, &choices, profiles)?;
    }
    if feed.recorder.session.is_over() {
        say("the target has exited");
    }
    Ok(())
}
