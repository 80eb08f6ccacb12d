//! Holds the terminal for the live view, and gives it back however the view ends.

use crate::analysis::Live;
use crate::render::top::{self, Choices};
use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use std::mem::ManuallyDrop;
use std::time::Duration;

/// Never dropped, because that prints, and so panics, when the terminal has gone.
pub struct Terminal(ManuallyDrop<DefaultTerminal>);

impl Terminal {
    /// ratatui also gives it back on a panic.
    pub fn enter() -> Result<Terminal> {
        let terminal =
            ratatui::try_init().context("can't use this terminal; pipe the output for plain lines")?;
        Ok(Terminal(ManuallyDrop::new(terminal)))
    }

    pub fn draw(&mut self, live: &Live, choices: &Choices) -> Result<()> {
        self.0.draw(|frame| top::draw(frame, live, choices)).context("can't write to the terminal").map(drop)
    }

    /// Does not wait.
    pub fn next_event(&self) -> Result<Option<Event>> {
        let mut input = libc::pollfd { fd: 0, events: libc::POLLIN, revents: 0 };
        // SAFETY: `input` is one valid entry.
        unsafe { libc::poll(&mut input, 1, 0) };
        // crossterm would read a closed terminal for ever.
        anyhow::ensure!(input.revents & (libc::POLLHUP | libc::POLLERR) == 0, "the terminal has closed");
        Ok(event::poll(Duration::ZERO)?.then(event::read).transpose()?)
    }

    /// Does what Ctrl-Z does outside raw mode, and returns once the job goes on.
    pub fn suspend(&mut self) -> Result<()> {
        self.leave();
        // SAFETY: it takes no pointer. The terminal would stop the whole job, `sudo` or a script included.
        unsafe { libc::kill(0, libc::SIGTSTP) };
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
