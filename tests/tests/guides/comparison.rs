//! Which differences between a page and a command's output count as drift.

use podlane_tests::without_figures;

#[test]
fn a_figure_may_become_a_range_or_change_its_unit() {
    for (shown, said) in [
        ("counted for 10s to 11s. At that rate", "counted for 8s. At that rate"),
        ("other-zone  985.8 KiB  4.49", "other-zone  1.0 MiB  6.23"),
        ("web  900 B", "web  1.2 KiB"),
    ] {
        assert_eq!(without_figures(shown), without_figures(said));
    }
}

#[test]
fn the_words_around_a_figure_must_stay() {
    for (shown, said) in [
        ("4.0 MiB went to S3", "4.0 MiB went S3"),
        ("from 2 to the gateway", "from 2 the gateway"),
        ("web  2.0 MiB", "cache  2.0 MiB"),
        ("from node1 to node2", "from node1 node2"),
        ("10.0.0.5 to 10.0.0.6", "10.0.0.5 10.0.0.6"),
        ("node1 B", "node1"),
    ] {
        assert_ne!(without_figures(shown), without_figures(said));
    }
}
