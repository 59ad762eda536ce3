//! The map as one page. It has no script, and its policy forbids it to load anything.

use layout::{
    backends::svg::SVGWriter,
    core::{base::Orientation, color::Color, geometry::Point, style::StyleAttr},
    std_shapes::shapes::{Arrow, Element, ShapeKind},
    topo::layout::VisualGraph,
};
use quick_xml::escape::escape;

use super::graph::Graph;

const FONT_SIZE: usize = 13;
const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { margin: 1.5rem; font: 14px sans-serif; color: #0f172a; background: white; }
h1 { font-size: 1.3rem; }
figure { margin: 0; overflow: auto; }
svg text[class] { font-family: sans-serif; paint-order: stroke; }
table { border-collapse: collapse; }
th, td { padding: 0.3rem 1rem 0.3rem 0; border-bottom: 1px solid #e2e8f0; text-align: left; }
</style>"#;

pub fn html(graph: &Graph) -> String {
    let element = |name: &str, text: &str| format!("<{name}>{}</{name}>", escape(text));
    let row = |name: &str, cells: [String; 7]| {
        format!("<tr>{}</tr>", cells.map(|it| element(name, &it)).concat())
    };
    let mut parts =
        vec![HEAD.to_owned(), element("title", &graph.title), element("h1", &graph.title)];
    parts.extend(graph.notes.iter().map(|note| element("p", note)));
    if graph.edges.is_empty() {
        parts.push(element("p", "No connection was seen."));
    } else {
        parts.push(format!(
            "<figure>{}</figure>\n<table>{}",
            drawing(graph),
            row("th", Graph::HEADER.map(Into::into))
        ));
        parts.extend(graph.rows().map(|cells| row("td", cells)));
        parts.push("</table>".to_owned());
    }
    parts.join("\n") + "\n</html>"
}

/// The SVG. Its writer escapes the labels.
#[expect(clippy::cast_precision_loss, reason = "a name is short")]
fn drawing(graph: &Graph) -> String {
    let (mut picture, mut svg) = (VisualGraph::new(Orientation::LeftToRight), SVGWriter::new());
    let look = |line: &str, fill: Option<&str>| {
        StyleAttr::new(Color::fast(line), 1, fill.map(Color::fast), 6, FONT_SIZE)
    };
    let mut boxes = Vec::new();
    for vertex in &graph.vertices {
        let lines = vertex.lines();
        let width =
            lines.iter().map(|line| line.chars().count()).max().unwrap_or(0) as f64 * 7.5 + 24.0;
        let (shape, look) =
            (ShapeKind::new_box(&lines.join("\n")), look("#475569", Some(vertex.colour())));
        boxes.push(picture.add_node(Element::create(
            shape,
            look,
            Orientation::TopToBottom,
            Point::new(width, 46.0),
        )));
    }
    for link in &graph.edges {
        let arrow =
            Arrow { look: look(link.colour(), None), ..Arrow::simple(&link.lines().join("\n")) };
        picture.add_edge(arrow, boxes[link.from], boxes[link.to]);
    }
    picture.do_it(false, false, false, &mut svg);
    let document = svg.finalize();
    document[document.find("<svg").unwrap_or(0)..].to_owned()
}
