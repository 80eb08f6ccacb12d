//! Puts the terminal in raw, full-screen mode for `cachelens top`, and restores it however the view ends.

use crate::analysis::Live;
use crate::render::top::{self, Choices};
use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, kill_current_process_group};
use std::mem::ManuallyDrop;
use std::time::Duration;

/// A guard that restores the terminal when dropped. It never drops ratatui's terminal, whose destructor
/// prints, and so panics, if the terminal has closed.
pub struct Terminal(ManuallyDrop<DefaultTerminal>);

impl Terminal {
    /// Enters raw, full-screen mode. ratatui also installs a panic hook that restores the terminal.
    pub fn enter() -> Result<Terminal> {
        let terminal =
            ratatui::try_init().context("can't use this terminal; pipe the output for plain lines")?;
        Ok(Terminal(ManuallyDrop::new(terminal)))
    }

    pub fn draw(&mut self, live: &Live, choices: &Choices) -> Result<()> {
        self.0.draw(|frame| top::draw(frame, live, choices)).context("can't write to the terminal").map(drop)
    }

    /// The next key or other event, if one is waiting.
    pub fn next_event(&self) -> Result<Option<Event>> {
        let stdin = std::io::stdin();
        let mut input = [PollFd::new(&stdin, PollFlags::IN)];
        let _ = poll(&mut input, Some(&Timespec::default()));
        // crossterm would read a closed terminal for ever.
        anyhow::ensure!(
            !input[0].revents().intersects(PollFlags::HUP | PollFlags::ERR),
            "the terminal has closed"
        );
        Ok(event::poll(Duration::ZERO)?.then(event::read).transpose()?)
    }

    /// Suspends the job as Ctrl-Z does outside raw mode, and returns once the job is resumed. The recorder
    /// holds the signal back in this process, so `stop_self` must stop it.
    pub fn suspend(&mut self, stop_self: impl FnOnce()) -> Result<()> {
        self.leave();
        // The signal goes to the whole process group, as the terminal's would, so that `sudo` or a calling
        // script stops too.
        kill_current_process_group(Signal::TSTP)?;
        stop_self();
        self.0 = ManuallyDrop::new(ratatui::try_init()?);
        Ok(())
    }

    fn leave(&mut self) {
        let _ = self.0.show_cursor();
        let _ = ratatui::try_restore();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.leave();
    }
}
