//! Draws the live view on a terminal of any size.

use super::{Choices, Page, Row, details, heading};
use crate::analysis::Live;
use crate::render::{Table, printable};
use clap::ValueEnum;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Paragraph, TableState, Wrap};

/// The first column gives way when the terminal is narrow, down to this.
const NARROWEST_NAME: u16 = 10;

fn table(frame: &mut Frame, area: Rect, table: &Table, accent: Style, state: &mut TableState) {
    let width = |column: usize| {
        let cells =
            std::iter::once(&table.head).chain(&table.rows).map(|line| Span::raw(&line[column]).width());
        cells.max().unwrap_or(0).min(area.width.into()) as u16
    };
    let mut widths: Vec<u16> = (0..table.head.len()).map(width).collect();
    let others = widths[1..].iter().fold(0, |all: u16, width| all.saturating_add(width + 1));
    widths[0] = widths[0].min(area.width.saturating_sub(others).max(NARROWEST_NAME));
    // A figure that was cut would read as another, so a column shows whole or not at all.
    while widths.len() > 1
        && widths.iter().map(|&width| u32::from(width) + 1).sum::<u32>() > u32::from(area.width) + 1
    {
        widths.pop();
    }
    let roomy = widths.iter().map(|&width| u32::from(width) + 2).sum::<u32>() <= u32::from(area.width) + 2;
    let row = |cells: &Vec<String>| {
        let aligned = |(cell, &numeric): (&String, &bool)| {
            if numeric { Line::from(cell.clone()).right_aligned() } else { Line::from(cell.clone()) }
        };
        widgets::Row::new(cells.iter().zip(&table.numeric).take(widths.len()).map(aligned))
    };
    let widget = widgets::Table::new(table.rows.iter().map(row), widths.clone())
        .header(row(&table.head).style(accent));
    frame.render_stateful_widget(
        widget.column_spacing(1 + u16::from(roomy)).row_highlight_style(Style::new().reversed()),
        area,
        state,
    );
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn footer(choices: &Choices) -> String {
    match &choices.message {
        _ if choices.is_typing => format!("filter: {}_", choices.filter),
        Some(message) => message.clone(),
        None => format!(
            "q quit  tab view  s sort:{}  / filter  space pause  w save  +/- budget",
            name(choices.sort)
        ),
    }
}

pub fn draw(frame: &mut Frame, live: &Live, choices: &Choices) {
    let accent = if choices.colour { Style::new().fg(Color::Cyan).bold() } else { Style::new().bold() };
    let (rows, main) = (choices.routes(live), choices.table(live));
    let selected = choices.selected(&rows);
    let is_routes = choices.page == Page::Routes;
    let warning = live.meta.notes.last().map(|note| printable(note));
    let [top, pages, note, body, bottom] = Layout::vertical(
        [1, 1, 2 * u16::from(warning.is_some())]
            .map(Constraint::Length)
            .into_iter()
            .chain([Constraint::Fill(1), Constraint::Length(1)]),
    )
    .areas(frame.area());

    frame.render_widget(Line::from(heading(live)).bold(), top);
    let tab = |&page: &Page| {
        Span::styled(
            format!(" {} ", name(page)),
            if page == choices.page { accent.reversed() } else { Style::new() },
        )
    };
    let mut tabs: Vec<Span> = Page::value_variants().iter().map(tab).collect();
    tabs.extend(choices.paused.then(|| "  PAUSED".bold()));
    tabs.extend(
        (!choices.filter.is_empty()).then(|| Span::raw(printable(&format!("  filter: {}", choices.filter)))),
    );
    frame.render_widget(Line::from(tabs), pages);
    frame.render_widget(Paragraph::new(warning.unwrap_or_default()).wrap(Wrap { trim: true }), note);
    frame.render_widget(Line::from(printable(&footer(choices))), bottom);
    if !is_routes {
        return table(frame, body, &main, accent, &mut TableState::new().with_offset(choices.scroll));
    }

    let [functions, slow] = details(live, rows.get(selected));
    let height = |table: &Table| if table.is_empty() { 0 } else { table.rows.len().min(1000) as u16 + 2 };
    let slow_height = if body.height >= 16 { height(&slow).saturating_sub(1) } else { 0 };
    let routes_height =
        height(&main).min((body.height / 2).max(body.height.saturating_sub(slow_height + 12)));
    let [upper, why, middle, lower] = Layout::vertical([
        Constraint::Length(routes_height),
        Constraint::Length(2),
        Constraint::Fill(1),
        Constraint::Length(slow_height),
    ])
    .areas(body);
    table(frame, upper, &main, accent, &mut TableState::new().with_selected(selected));
    let nothing = match &live.meta.proxy {
        None => {
            "This is no known proxy, so it has stacks only. --request-start and --request-end name its requests."
        }
        Some(_) if live.routes.is_empty() && live.outlasted.is_empty() => "Waiting for requests.",
        Some(_) if rows.is_empty() => "No route matches the filter. Esc clears it.",
        Some(_) => "",
    };
    let text = rows.get(selected).and_then(Row::diagnosis).unwrap_or(nothing.into());
    frame.render_widget(Paragraph::new(text).wrap(Wrap { trim: true }).bold(), why);
    for (area, content) in
        [(middle, functions), (lower, slow)].iter().filter(|(_, content)| !content.is_empty())
    {
        table(frame, *area, content, accent, &mut TableState::new());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, ..crate::testing::seeded() })]

        #[test]
        fn any_size_draws_and_a_hostile_route_stays_text(width in 0u16..140, height in 0u16..40, page in 0..3usize) {
            let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1-nginx.clens");
            let mut recording = crate::store::read_all(&[fixture.into()]).unwrap().remove(0);
            recording.routes[0] = "/\x1b[2J日本".repeat(9);
            let choices = Choices { page: Page::value_variants()[page], ..Choices::default() };
            let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
            terminal.draw(|frame| draw(frame, &Live::of(&recording), &choices)).unwrap();
            let text = terminal.backend().to_string();
            prop_assert!(!text.contains('\x1b') && (width < 80 || height < 24 || page > 0 || text.contains("mostly")), "{text}");
        }
    }
}
