//! The report as Markdown.

use super::report::{IPTABLES, NFTABLES, PODLANE, Report, Row, VETH};
use super::statistics::{Figure, rounded};

fn with_interval(figure: Figure, show: impl Fn(f64) -> String, unit: &str) -> String {
    let interval =
        figure.interval().map(|(low, high)| format!(" ({} to {})", show(low), show(high)));
    format!("{}{unit}{}", show(figure.median), interval.unwrap_or_default())
}

fn median(row: &Row, contender: &str) -> String {
    row.figures.get(contender).map(|it| rounded(it.median)).unwrap_or_default()
}

fn gain(row: &Row) -> String {
    row.gain.map(|gain| with_interval(gain, |it| format!("{it:.2}"), "×")).unwrap_or_default()
}

fn table<'a, const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl Iterator<Item = &'a Row>,
    cells: impl Fn(&Row) -> [String; COLUMNS],
) -> String {
    let lines: Vec<_> = rows
        .map(|row| format!("| {}, {} | {} |\n", row.measure, row.unit, cells(row).join(" | ")))
        .collect();
    if lines.is_empty() {
        return String::new();
    }
    format!(
        "\n| Measure | {} |\n{}|\n{}",
        header.join(" | "),
        "|---".repeat(COLUMNS + 1),
        lines.concat()
    )
}

pub fn render(report: &Report) -> String {
    let (with_rules, others): (Vec<_>, Vec<_>) =
        report.rows.iter().partition(|row| row.figures.contains_key(IPTABLES));
    let (compared, alone): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|row| row.gain.is_some());
    let percent = |times: f64| format!("{:.1}", 100.0 * (times - 1.0));
    [
        format!(
            "{}. Each figure is a median, and the brackets hold its 95% confidence interval.\n",
            report.machine
        ),
        table([PODLANE, IPTABLES, NFTABLES, "Gain", "Over veth"], with_rules.into_iter(), |row| {
            let over_veth =
                row.over_veth.map(|it| with_interval(it, percent, "%")).unwrap_or_default();
            [
                median(row, PODLANE),
                median(row, IPTABLES),
                median(row, NFTABLES),
                gain(row),
                over_veth,
            ]
        }),
        table([PODLANE, "Baseline", "Gain"], compared.into_iter(), |row| {
            let name = row
                .figures
                .keys()
                .find(|name| ![PODLANE, VETH].contains(name))
                .copied()
                .unwrap_or_default();
            [median(row, PODLANE), format!("{} ({name})", median(row, name)), gain(row)]
        }),
        table([PODLANE], alone.into_iter(), |row| {
            [with_interval(row.figures[PODLANE], rounded, "")]
        }),
    ]
    .concat()
}
