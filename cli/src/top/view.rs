//! Drawing: a table of pools, and the selected one's graphs and totals.

use std::path::Path;
use std::time::Duration;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{
    Block, Cell, Paragraph, RenderDirection, Row, Sparkline, Table, TableState, Wrap,
};
use rpool_core::Stats;
use rpool_core::log::escape_control_characters;

use super::history::{History, PoolHistory, Sample};
use crate::format::{format_duration, format_rate};

const MARKER: &str = "> ";
const COLUMNS: [&str; 7] = [
    "used/max",
    "idle",
    "parked",
    "waiting",
    "borrows/s",
    "wait p99",
    "use p99",
];

pub fn draw(frame: &mut Frame, socket: &Path, history: &History, selection: &mut TableState) {
    let rows = (history.pools.len() as u16).clamp(1, (frame.area().height / 3).max(1));
    let [title, table, graphs, counters] =
        Layout::vertical([Length(2), Length(rows + 2), Fill(1), Length(5)]).areas(frame.area());
    let [name, keys] = Layout::horizontal([Fill(1), Length(19)]).areas(title);
    let socket = escape_control_characters(&socket.to_string_lossy());
    frame.render_widget(format!("rpool keeper at {socket}").bold(), name);
    frame.render_widget(Line::from("↑↓ pool   q quit").right_aligned(), keys);

    let selected = selection.selected().unwrap_or(0);
    let selected = selected.min(history.pools.len().saturating_sub(1));
    let Some(pool) = history.pools.values().nth(selected) else {
        let message = match &history.last_error {
            Some(last_error) => escape_control_characters(last_error).red(),
            None => "No pools yet: the first worker that borrows makes one.".into(),
        };
        return frame.render_widget(Paragraph::new(message).wrap(Wrap::default()), table);
    };
    selection.select(Some(selected));
    frame.render_stateful_widget(build_pool_table(history, table.width), table, selection);
    draw_graphs(frame, pool, graphs);
    frame.render_widget(build_totals(&pool.stats), counters);
}

fn build_row(name: String, cells: [String; COLUMNS.len()]) -> Row<'static> {
    let cells = cells.map(|text| Cell::from(Line::from(text).right_aligned()));
    Row::new([Cell::from(name)].into_iter().chain(cells))
}

/// Truncates `name` to `width`. Its middle is the host, which matters less than user and database.
fn truncate_middle(name: &str, width: usize) -> String {
    let name: Vec<char> = escape_control_characters(name).chars().collect();
    if name.len() <= width {
        return name.into_iter().collect();
    }
    let head = width.saturating_sub(1) / 2;
    let tail = name.len() - width / 2;
    name[..head]
        .iter()
        .chain(&['…'])
        .chain(&name[tail..])
        .collect()
}

fn build_pool_table(history: &History, width: u16) -> Table<'static> {
    let cells_width: usize = COLUMNS.iter().map(|title| title.len() + 1).sum();
    let name_width = usize::from(width).saturating_sub(MARKER.len() + cells_width);
    let rows = history.pools.values().map(|pool| {
        let (stats, gauges) = (&pool.stats, &pool.stats.gauges);
        let max_size = match stats.max_size {
            usize::MAX => "∞".to_owned(),
            size => size.to_string(),
        };
        let latest = |format_value: fn(&Sample) -> String| {
            pool.samples.front().map_or("-".into(), format_value)
        };
        let cells = [
            format!("{}/{max_size}", gauges.borrowed + gauges.parked),
            gauges.idle.to_string(),
            gauges.parked.to_string(),
            gauges.waiting.to_string(),
            latest(|sample| format_rate(sample.borrows_per_second)),
            latest(|sample| format_duration(sample.wait_p99)),
            latest(|sample| format_duration(sample.use_p99)),
        ];
        let color = match gauges.waiting {
            0 => Color::Reset,
            _ => Color::Yellow,
        };
        build_row(truncate_middle(&stats.name, name_width), cells).fg(color)
    });
    let widths = COLUMNS.map(|title| Length(title.len() as u16));
    Table::new(rows, [Fill(1)].into_iter().chain(widths))
        .header(build_row("pool".into(), COLUMNS.map(Into::into)).bold())
        .row_highlight_style(Style::new().reversed())
        .highlight_symbol(MARKER)
}

fn draw_graphs(frame: &mut Frame, pool: &PoolHistory, area: Rect) {
    type Graph = (&'static str, Color, fn(&Sample) -> u64, fn(u64) -> String);
    let graphs: [Graph; 4] = [
        (
            "borrows/s",
            Color::Green,
            |sample| sample.borrows_per_second.round() as u64,
            |count| count.to_string(),
        ),
        (
            "used",
            Color::Cyan,
            |sample| sample.used as u64,
            |count| count.to_string(),
        ),
        (
            "wait p99",
            Color::Magenta,
            |sample| sample.wait_p99.as_micros() as u64,
            |micros| format_duration(Duration::from_micros(micros)),
        ),
        (
            "waiting",
            Color::Yellow,
            |sample| sample.waiting as u64,
            |count| count.to_string(),
        ),
    ];
    let halves = Layout::vertical([Fill(1); 2]).areas::<2>(area);
    let quarters = halves.map(|half| Layout::horizontal([Fill(1); 2]).areas::<2>(half));
    for ((title, color, value, format_value), &area) in
        graphs.into_iter().zip(quarters.as_flattened())
    {
        let seconds = usize::from(area.width.saturating_sub(2));
        let values: Vec<u64> = pool.samples.iter().take(seconds).map(value).collect();
        let peak = format_value(values.iter().copied().max().unwrap_or(0));
        let block = Block::bordered()
            .title(format!(" {title}, peak {peak} "))
            .title_bottom(format!(" {seconds} s ago "))
            .title_bottom(Line::from(" now ").right_aligned());
        let graph = Sparkline::default()
            .block(block)
            .direction(RenderDirection::RightToLeft)
            .data(values);
        frame.render_widget(graph.fg(color), area);
    }
}

fn format_reasons<'a>(counts: impl Iterator<Item = (&'a str, u64)>) -> String {
    let reasons: Vec<_> = counts
        .filter(|&(_, count)| count > 0)
        .map(|(reason, count)| format!("{reason} {count}"))
        .collect();
    match reasons.is_empty() {
        true => "0".to_owned(),
        false => format!("for {}", reasons.join(", ")),
    }
}

fn build_totals(stats: &Stats) -> Paragraph<'static> {
    let counters = &stats.counters;
    let statements = stats.custom_counter("cache_hits") + stats.custom_counter("cache_misses");
    let hit_rate = 100.0 * stats.custom_counter("cache_hits") as f64 / statements.max(1) as f64;
    let pinned = stats
        .pinned
        .iter()
        .map(|(reason, count)| (&**reason, *count as u64));
    let lines = [
        format!(
            "Borrows {}, timeouts {}, abandoned transactions {}, reclaimed leaks {}",
            counters.borrows,
            counters.timeouts,
            stats.custom_counter("abandoned_transactions"),
            counters.reclaimed_leaks
        ),
        format!(
            "Statements {statements}, from the cache {hit_rate:.1}%, retried {}, round trips {}",
            stats.custom_counter("cache_retries"),
            stats.custom_counter("round_trips")
        ),
        format!(
            "Revocations {}, pinned {}",
            counters.revocations,
            format_reasons(pinned)
        ),
        format!(
            "Connections opened {}, failed {}, retired {}",
            counters.opened,
            counters.connect_failures,
            format_reasons(stats.retired())
        ),
    ];
    Paragraph::new(lines.join("\n")).wrap(Wrap::default())
}
