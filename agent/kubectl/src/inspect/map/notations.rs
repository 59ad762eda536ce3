//! The map as a table, and in the languages of Graphviz and Mermaid. Names stay text in each.

use podlane_messages::output::table;

use super::graph::Graph;

pub fn text(graph: &Graph) -> String {
    table(Graph::HEADER, graph.rows())
}

pub fn dot(graph: &Graph) -> String {
    // Graphviz reads both backslashes and HTML's entities in a label.
    let escape =
        |line: &String| line.replace('\\', r"\\").replace('"', r#"\""#).replace('&', "&amp;");
    let label = |lines: &[String]| lines.iter().map(escape).collect::<Vec<_>>().join(r"\n");
    let title = label(&[std::slice::from_ref(&graph.title), &graph.notes].concat());
    let mut lines = vec![
        "digraph podlane {".to_owned(),
        format!(r#"  graph [rankdir=LR, fontname="sans-serif", label="{title}"];"#),
        r#"  node [shape=box, style="rounded,filled", fontname="sans-serif"];"#.to_owned(),
        r#"  edge [fontname="sans-serif", fontsize=11];"#.to_owned(),
    ];
    for (place, vertex) in graph.vertices.iter().enumerate() {
        lines.push(format!(
            r#"  v{place} [label="{}", fillcolor="{}"];"#,
            label(&vertex.lines()),
            vertex.colour()
        ));
    }
    for link in &graph.edges {
        let (label, colour) = (label(&link.lines()), link.colour());
        lines.push(format!(
            r#"  v{} -> v{} [label="{label}", color="{colour}", fontcolor="{colour}"];"#,
            link.from, link.to
        ));
    }
    lines.join("\n") + "\n}"
}

pub fn mermaid(graph: &Graph) -> String {
    // Mermaid reads HTML and Markdown in a label, and `#35;` stands for the character with that number.
    let escape = |character: char| {
        if character.is_ascii_alphanumeric() || " ./-".contains(character) {
            character.into()
        } else {
            format!("#{};", u32::from(character))
        }
    };
    let label = |lines: &[String]| {
        lines
            .iter()
            .map(|it| it.chars().map(escape).collect::<String>())
            .collect::<Vec<_>>()
            .join("<br>")
    };
    let mut lines = vec!["flowchart LR".to_owned()];
    for (place, vertex) in graph.vertices.iter().enumerate() {
        lines.push(format!(r#"  v{place}["{}"]"#, label(&vertex.lines())));
        lines.push(format!("  style v{place} fill:{}", vertex.colour()));
    }
    for (place, link) in graph.edges.iter().enumerate() {
        lines.push(format!(r#"  v{} -->|"{}"| v{}"#, link.from, label(&link.lines()), link.to));
        lines.push(format!("  linkStyle {place} stroke:{}", link.colour()));
    }
    lines.join("\n")
}
