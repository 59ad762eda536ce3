//! The rows of CPU time as a bar chart.

use super::report::{IPTABLES, NFTABLES, PODLANE, Report, VETH};
use super::statistics::rounded;
use super::traffic::CPU;

const COLOURS: [(&str, &str); 4] =
    [(PODLANE, "#0b7285"), (IPTABLES, "#d9480f"), (NFTABLES, "#f2a65a"), (VETH, "#adb5bd")];
const LEFT: f64 = 330.0;
const LONGEST: f64 = 380.0;

/// Each row has its own scale, since a connection costs several times what a round trip does.
pub fn draw(report: &Report) -> String {
    let mut shapes = vec![r#"<text x="12" y="22" font-weight="bold">CPU time in µs, less is better; each group has its own scale</text>"#.to_owned()];
    let mut y = 40.0;
    for row in
        report.rows.iter().filter(|row| row.unit == CPU && row.figures.contains_key(IPTABLES))
    {
        shapes.push(format!(r#"<text x="12" y="{}">{}</text>"#, y + 11.0, row.measure));
        let most = row.figures.values().map(|figure| figure.median).fold(0.0, f64::max);
        for (name, colour) in COLOURS {
            let Some(figure) = row.figures.get(name) else { continue };
            let width = (LONGEST * figure.median / most).round();
            shapes.push(format!(
                r#"<rect x="{LEFT}" y="{y}" width="{width}" height="12" fill="{colour}"/>"#
            ));
            let label = format!("{} {name}", rounded(figure.median));
            shapes.push(format!(
                r#"<text x="{}" y="{}" font-size="11">{label}</text>"#,
                LEFT + width + 5.0,
                y + 10.0
            ));
            y += 14.0;
        }
        y += 12.0;
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"800\" height=\"{y}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
        shapes.join("\n")
    )
}
