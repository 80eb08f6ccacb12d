//! Draws the live view of `cachelens top` with ratatui, on a terminal of any size.

use super::{Choices, Page, cpu_parts, details, heading, warning};
use crate::analysis::Live;
use crate::render::{Table, printable};
use clap::ValueEnum;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Paragraph, TableState, Wrap};

/// The least width to which a narrow terminal shrinks the column of names. Below this, names would be hard to
/// tell apart, so columns are dropped from the right instead.
const MIN_NAME_WIDTH: u16 = 10;

fn draw_table(frame: &mut Frame, area: Rect, table: &Table, accent: Style, state: &mut TableState) {
    let width = |column: usize| {
        let cells =
            std::iter::once(&table.head).chain(&table.rows).map(|line| Span::raw(&line[column]).width());
        cells.max().unwrap_or(0).min(area.width.into()) as u16
    };
    let mut widths: Vec<u16> = (0..table.head.len()).map(width).collect();
    let other_columns_width = widths[1..].iter().fold(0, |total: u16, width| total.saturating_add(width + 1));
    widths[0] = widths[0].min(area.width.saturating_sub(other_columns_width).max(MIN_NAME_WIDTH));
    // A truncated number would read as a different number, so a column is shown whole or not at all.
    while widths.len() > 1
        && widths.iter().map(|&width| u32::from(width) + 1).sum::<u32>() > u32::from(area.width) + 1
    {
        widths.pop();
    }
    let fits_double_spacing =
        widths.iter().map(|&width| u32::from(width) + 2).sum::<u32>() <= u32::from(area.width) + 2;
    let row = |cells: &Vec<String>| {
        let aligned = |(cell, &numeric): (&String, &bool)| {
            if numeric { Line::from(cell.clone()).right_aligned() } else { Line::from(cell.clone()) }
        };
        widgets::Row::new(cells.iter().zip(&table.numeric).take(widths.len()).map(aligned))
    };
    let widget = widgets::Table::new(table.rows.iter().map(row), widths.clone())
        .header(row(&table.head).style(accent));
    frame.render_stateful_widget(
        widget
            .column_spacing(1 + u16::from(fits_double_spacing))
            .row_highlight_style(Style::new().reversed()),
        area,
        state,
    );
}

fn value_name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

fn footer(choices: &Choices) -> String {
    match &choices.message {
        _ if choices.is_typing => format!("filter: {}_", choices.filter),
        Some(message) => message.clone(),
        None => format!(
            "q quit  tab view  s sort:{}  / filter  space pause  w save  +/- budget",
            value_name(choices.sort)
        ),
    }
}

/// Draws the latest figures, which are `live`. `choices` holds what the user has picked with the keyboard:
/// the page, the order, the filter and the selected route.
pub fn draw(frame: &mut Frame, live: &Live, choices: &Choices) {
    let accent = if choices.colour { Style::new().fg(Color::Cyan).bold() } else { Style::new().bold() };
    let (rows, main_table) = (choices.routes(live), choices.table(live));
    let selected = choices.selected(&rows);
    let is_routes = choices.page == Page::Routes;
    let warning = warning(live).or(live.meta.notes.last().map(|note| printable(note)));
    let parts = cpu_parts(live).unwrap_or_default();
    let parts_height = Span::raw(&parts).width().div_ceil(frame.area().width.max(1).into()).min(2) as u16;
    let [heading_area, parts_area, tabs_area, warning_area, body, footer_area] = Layout::vertical(
        [1, parts_height, 1, 2 * u16::from(warning.is_some())]
            .map(Constraint::Length)
            .into_iter()
            .chain([Constraint::Fill(1), Constraint::Length(1)]),
    )
    .areas(frame.area());

    frame.render_widget(Line::from(heading(live)).bold(), heading_area);
    frame.render_widget(Paragraph::new(parts).wrap(Wrap { trim: true }), parts_area);
    let tab = |&page: &Page| {
        Span::styled(
            format!(" {} ", value_name(page)),
            if page == choices.page { accent.reversed() } else { Style::new() },
        )
    };
    let mut tabs: Vec<Span> = Page::value_variants().iter().map(tab).collect();
    tabs.extend(choices.paused.then(|| "  PAUSED".bold()));
    tabs.extend(
        (!choices.filter.is_empty()).then(|| Span::raw(printable(&format!("  filter: {}", choices.filter)))),
    );
    frame.render_widget(Line::from(tabs), tabs_area);
    frame.render_widget(Paragraph::new(warning.unwrap_or_default()).wrap(Wrap { trim: true }), warning_area);
    frame.render_widget(Line::from(printable(&footer(choices))), footer_area);
    if !is_routes {
        return draw_table(
            frame,
            body,
            &main_table,
            accent,
            &mut TableState::new().with_offset(choices.scroll),
        );
    }

    let [functions, slow] = details(live, rows.get(selected));
    let height = |table: &Table| if table.is_empty() { 0 } else { table.rows.len().min(1000) as u16 + 2 };
    let slow_height = if body.height >= 16 { height(&slow).saturating_sub(1) } else { 0 };
    let routes_height =
        height(&main_table).min((body.height / 2).max(body.height.saturating_sub(slow_height + 12)));
    let [routes_area, diagnosis_area, functions_area, slow_area] = Layout::vertical([
        Constraint::Length(routes_height),
        Constraint::Length(2),
        Constraint::Fill(1),
        Constraint::Length(slow_height),
    ])
    .areas(body);
    draw_table(frame, routes_area, &main_table, accent, &mut TableState::new().with_selected(selected));
    let placeholder = match &live.meta.proxy {
        None => {
            "This is no known proxy, so it has stacks only. --request-start and --request-end name its requests."
        }
        Some(_) if live.routes.is_empty() && live.outlasted.is_empty() => "Waiting for requests.",
        Some(_) if rows.is_empty() => "No route matches the filter. Esc clears it.",
        Some(_) => "",
    };
    let text = rows.get(selected).and_then(|row| row.diagnosis(live)).unwrap_or(placeholder.into());
    frame.render_widget(Paragraph::new(text).wrap(Wrap { trim: true }).bold(), diagnosis_area);
    for (area, content) in
        [(functions_area, functions), (slow_area, slow)].iter().filter(|(_, content)| !content.is_empty())
    {
        draw_table(frame, *area, content, accent, &mut TableState::new());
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
            let live = Live::of(&recording, &crate::profiles::Profiles::load(None).unwrap());
            terminal.draw(|frame| draw(frame, &live, &choices)).unwrap();
            let text = terminal.backend().to_string();
            prop_assert!(!text.contains('\x1b') && (width < 80 || height < 24 || page > 0 || text.contains("mostly")), "{text}");
        }
    }
}
