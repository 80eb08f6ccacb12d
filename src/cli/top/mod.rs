mod keys;
mod terminal;

use super::capture::{BudgetArgs, CaptureArgs, Purpose, flag_for, parse_duration};
use super::output::{Warnings, progress, say, try_print};
use crate::analysis::Live;
use crate::capture::{Recorder, Step};
use crate::host::Machine;
use crate::host::privilege::{Capability, needs_to_write_in};
use crate::model::Recording;
use crate::profiles::Profiles;
use crate::render::top::{self, Choices, Page, Sort};
use crate::store::Writer;
use anyhow::{Result, ensure};
use keys::Request;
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

#[derive(PartialEq)]
enum News {
    Nothing,
    Window,
    End,
}

impl Feed {
    /// Waits for a moment, or until a window closes.
    fn advance(&mut self) -> Result<News> {
        match self.recorder.advance()? {
            Step::Waited => Ok(News::Nothing),
            // The last window is a sliver of a second, which is worth showing only if it is the only one.
            Step::Closed(batch) if !batch.last || self.recent.windows.is_empty() => {
                self.recent.append(*batch)?;
                Live::trim(&mut self.recent);
                Ok(News::Window)
            }
            Step::Closed(_) | Step::Ended => Ok(News::End),
        }
    }
}

fn print_lines(feed: &mut Feed, choices: &Choices) -> Result<()> {
    let mut warnings = Warnings::default();
    loop {
        match feed.advance()? {
            News::Nothing => continue,
            News::Window => feed.recent.meta.notes.iter().for_each(|note| warnings.warn_once(note)),
            News::End => return Ok(()),
        }
        if !try_print(&top::plain(&Live::of(&feed.recent), choices))? {
            return Ok(());
        }
    }
}

/// Saves the view in the current folder, under a name that no file has.
fn save(mut recording: Recording) -> Result<String> {
    ensure!(!recording.windows.is_empty(), "there is nothing to save yet");
    recording.restart_at_first_window();
    let free = (1..)
        .map(|number| format!("top-{number}.clens"))
        .find(|name| std::fs::symlink_metadata(name).is_err());
    let name = free.expect("the numbers do not end");
    let mut writer = Writer::create(name.as_ref(), false)?;
    writer.write(&recording.into_batch())?;
    writer.keep().map(|()| name)
}

fn show(feed: &mut Feed, choices: &mut Choices) -> Result<()> {
    let mut terminal = Terminal::enter()?;
    feed.recorder.session.wake_on_input();
    let mut live = Live::of(&feed.recent);
    let mut frozen = None;
    let mut is_stale = true;
    loop {
        if std::mem::take(&mut is_stale) {
            terminal.draw(&live, choices)?;
        }
        let news = feed.advance()?;
        if news == News::End {
            return Ok(());
        } else if news == News::Window && frozen.is_none() {
            (live, is_stale) = (Live::of(&feed.recent), true);
        }
        while let Some(event) = terminal.next_event()? {
            is_stale = true;
            match keys::apply(event, choices, &live) {
                Some(Request::Quit) => return Ok(()),
                Some(Request::Suspend) => {
                    // Nothing could end a burst while we are stopped.
                    feed.recorder.session.set_probing(false);
                    terminal.suspend()?;
                    feed.recorder.session.set_probing(true);
                }
                Some(Request::TogglePause) => frozen = choices.paused.then(|| feed.recent.clone()),
                Some(Request::ScaleBudget(factor)) => {
                    feed.recorder.session.scale_budget(factor);
                    feed.recorder.session.describe(&mut live.meta);
                }
                Some(Request::Save) => {
                    let saved = save(frozen.as_ref().unwrap_or(&feed.recent).clone());
                    choices.message =
                        Some(saved.map_or_else(|error| format!("{error:#}"), |name| format!("saved {name}")));
                }
                None => {}
            }
        }
    }
}

pub fn run(args: Args, profiles: &Profiles) -> Result<()> {
    let interrupted = flag_for(&[SIGINT, SIGTERM, SIGHUP, SIGQUIT])?;
    progress("attaching");
    let purpose = Purpose { budget: Some(&args.budget), duration: args.duration, experimenter: None };
    let mut recorder =
        args.capture.prepare(Machine::this().describe(profiles), purpose, interrupted, profiles)?;
    recorder.start()?;
    // `w` saves in the current folder, for whoever typed `sudo`.
    recorder.session.drop_privileges(&[needs_to_write_in(None), &[Capability::CAP_CHOWN]].concat())?;
    try_print("")?;
    let mut feed =
        Feed { recent: Recording { meta: recorder.meta().clone(), ..Recording::default() }, recorder };
    let colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut choices = Choices {
        page: args.view,
        sort: args.sort,
        filter: args.filter.unwrap_or_default(),
        colour,
        ..Choices::default()
    };
    // A command would fight for the terminal, so it gets plain lines.
    let has_terminal =
        io::stdout().is_terminal() && io::stdin().is_terminal() && !args.capture.target.is_command();
    if has_terminal && std::env::var_os("TERM").is_none_or(|name| name != "dumb") {
        show(&mut feed, &mut choices)?;
    } else {
        print_lines(&mut feed, &choices)?;
    }
    if feed.recorder.session.is_over() {
        say("the target has exited");
    }
    Ok(())
}
