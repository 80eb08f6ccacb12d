//! What each key does.

use crate::analysis::Live;
use crate::render::top::{Choices, Page};
use clap::ValueEnum;
use ratatui::crossterm::event::{Event, KeyCode, KeyModifiers};

/// What a key needs beyond a change of the view.
pub enum Request {
    Quit,
    Suspend,
    TogglePause,
    Save,
    ScaleBudget(f64),
}

fn next<T: ValueEnum + PartialEq + Copy>(value: T) -> T {
    let all = T::value_variants();
    all[all.iter().position(|other| *other == value).map_or(0, |index| (index + 1) % all.len())]
}

fn step(choices: &mut Choices, live: &Live, by: isize) {
    let rows = choices.routes(live);
    let moved = |from: usize, length: usize| from.saturating_add_signed(by).min(length.saturating_sub(1));
    match choices.page {
        Page::Routes => {
            choices.route = rows.get(moved(choices.selected(&rows), rows.len())).map(|row| row.name.into())
        }
        Page::Workers => choices.scroll = moved(choices.scroll, live.workers.len()),
        Page::Domains => choices.scroll = moved(choices.scroll, live.domains.len()),
    }
}

pub fn apply(event: Event, choices: &mut Choices, live: &Live) -> Option<Request> {
    let Event::Key(key) = event else { return None };
    choices.message = None;
    match key.code {
        KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Some(Request::Quit),
        KeyCode::Char('z') if key.modifiers == KeyModifiers::CONTROL => return Some(Request::Suspend),
        KeyCode::Esc => (choices.is_typing, choices.filter) = (false, String::new()),
        KeyCode::Enter => choices.is_typing = false,
        KeyCode::Backspace if choices.is_typing => drop(choices.filter.pop()),
        KeyCode::Char(letter) if choices.is_typing => choices.filter.push(letter),
        KeyCode::Char('/') => (choices.is_typing, choices.filter, choices.scroll) = (true, String::new(), 0),
        KeyCode::Char('q') => return Some(Request::Quit),
        KeyCode::Char('w') => return Some(Request::Save),
        KeyCode::Char('+' | '=') => return Some(Request::ScaleBudget(2.0)),
        KeyCode::Char('-') => return Some(Request::ScaleBudget(0.5)),
        KeyCode::Char(' ' | 'p') => {
            choices.paused ^= true;
            return Some(Request::TogglePause);
        }
        KeyCode::Char('s') => choices.sort = next(choices.sort),
        KeyCode::Tab => (choices.page, choices.scroll) = (next(choices.page), 0),
        KeyCode::Up | KeyCode::Char('k') => step(choices, live, -1),
        KeyCode::Down | KeyCode::Char('j') => step(choices, live, 1),
        KeyCode::PageUp => step(choices, live, -10),
        KeyCode::PageDown => step(choices, live, 10),
        _ => {}
    }
    None
}
