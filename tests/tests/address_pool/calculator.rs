//! `podlane max-pods`, against EC2's limits and against the allocator.

use podlane_tests::*;

use crate::support::*;

fn max_pods(lab: &TestLab, node: &str, options: &str) -> Result<usize> {
    Ok(lab.sh(node, &format!("podlane max-pods {options}"))?.trim().parse()?)
}

#[test]
fn the_figure_for_each_instance_type_is_the_one_that_aws_publishes() -> Result<()> {
    let lab = TestLab::up(Spec::workers(1).no_agent())?;
    assert_eq!(max_pods(&lab, "node1", "")?, 29);
    for row in rows(include_str!("../../../agent/ipam/tests/data/instance-limits.csv")) {
        let figure = max_pods(&lab, "node1", &format!("--instance-type {}", row["type"]))?;
        assert_eq!(figure.to_string(), row["standard_max_pods"], "{row:?}");
    }
    assert_eq!(max_pods(&lab, "node1", "--instance-type m5.24xlarge --prefix-delegation")?, 250);
    assert_eq!(max_pods(&lab, "node1", "--instance-type t2.medium --prefix-delegation")?, 17);
    let unknown = max_pods(&lab, "node1", "--instance-type m5.huge").unwrap_err();
    assert_says(&unknown.to_string(), &["InvalidInstanceType", "--enis"]);
    Ok(())
}

#[test]
fn the_agent_serves_as_many_pods_as_the_calculator_says_in_each_mode() -> Result<()> {
    let modes = [
        ("plain", "t3.small", "{}".to_owned(), 9),
        ("capped", "t3.small", "{maxEnis: 2}".to_owned(), 6),
        ("prefixes", "t3.micro", "{prefixDelegation: true}".to_owned(), 32),
        ("custom", "t3.small", format!("{{subnets: [{}]}}", subnet_id("pods")), 6),
    ];
    let nodes = modes.iter().map(|(name, kind, ..)| NodeSpec::new(name).instance_type(kind));
    let spec = Spec::of(nodes).subnet(SubnetSpec::new("pods", "100.64.0.0/24"));
    let lab = TestLab::up(spec.settings(ON_DEMAND))?;
    for (node, _, pool, expected) in modes {
        let agent = lab.agent(node)?;
        agent.stop()?;
        agent.set_settings(&format!("pool: {pool}"))?;
        agent.start()?;
        let options = format!("--host-network-pods 0 --config {}", agent.settings_file().display());
        assert_eq!(max_pods(&lab, node, &options)?, expected, "{node}");
        add_pods(&lab, node, node, expected)?;
        assert_says(&refusal(&lab, node)?, &["ENI limit", &expected.to_string()]);
    }
    Ok(())
}
