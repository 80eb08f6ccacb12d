//! Maps key presses in `cachelens top` to changes of the view, or to actions for the main loop.

use crate::analysis::Live;
use crate::render::top::{Choices, Page};
use clap::ValueEnum;
use ratatui::crossterm::event::{Event, KeyCode, KeyModifiers};

/// An action that the main loop must carry out, because it is more than a change of the view.
pub enum Action {
    Quit,
    Suspend,
    TogglePause,
    Save,
    /// Multiplies the overhead budget by this factor.
    ScaleBudget(f64),
}

fn next_variant<T: ValueEnum + PartialEq + Copy>(value: T) -> T {
    let all = T::value_variants();
    all[all.iter().position(|other| *other == value).map_or(0, |index| (index + 1) % all.len())]
}

fn move_cursor(choices: &mut Choices, live: &Live, rows_down: isize) {
    let rows = choices.routes(live);
    let moved =
        |from: usize, length: usize| from.saturating_add_signed(rows_down).min(length.saturating_sub(1));
    match choices.page {
        Page::Routes => {
            choices.route = rows.get(moved(choices.selected(&rows), rows.len())).map(|row| row.name.into())
        }
        Page::Workers => choices.scroll = moved(choices.scroll, live.workers.len()),
        Page::Domains => choices.scroll = moved(choices.scroll, live.domains.len()),
    }
}

/// Updates `choices` for a key press, and returns the action that it asks for, if any.
pub fn apply(event: Event, choices: &mut Choices, live: &Live) -> Option<Action> {
    let Event::Key(key) = event else { return None };
    choices.message = None;
    match key.code {
        KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Some(Action::Quit),
        KeyCode::Char('z') if key.modifiers == KeyModifiers::CONTROL => return Some(Action::Suspend),
        KeyCode::Esc => (choices.is_typing, choices.filter) = (false, String::new()),
        KeyCode::Enter => choices.is_typing = false,
        KeyCode::Backspace if choices.is_typing => drop(choices.filter.pop()),
        KeyCode::Char(letter) if choices.is_typing => choices.filter.push(letter),
        KeyCode::Char('/') => (choices.is_typing, choices.filter, choices.scroll) = (true, String::new(), 0),
        KeyCode::Char('q') => return Some(Action::Quit),
        KeyCode::Char('w') => return Some(Action::Save),
        KeyCode::Char('+' | '=') => return Some(Action::ScaleBudget(2.0)),
        KeyCode::Char('-') => return Some(Action::ScaleBudget(0.5)),
        KeyCode::Char(' ' | 'p') => {
            choices.paused ^= true;
            return Some(Action::TogglePause);
        }
        KeyCode::Char('s') => choices.sort = next_variant(choices.sort),
        KeyCode::Tab => (choices.page, choices.scroll) = (next_variant(choices.page), 0),
        KeyCode::Up | KeyCode::Char('k') => move_cursor(choices, live, -1),
        KeyCode::Down | KeyCode::Char('j') => move_cursor(choices, live, 1),
        KeyCode::PageUp => move_cursor(choices, live, -10),
        KeyCode::PageDown => move_cursor(choices, live, 10),
        _ => {}
    }
    None
}
