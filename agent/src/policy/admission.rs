//! Decides whether a pod may start, given what the API server has just confirmed. It does no I/O.

use podlane_policy::Reach;

use crate::settings::PolicyMode;

/// What is known at an ADD, from after its start.
pub struct Confirmed {
    /// Which pods the policies could select.
    pub reach: Reach,
    /// The API server has the pod, so its labels are known.
    pub has_pod: bool,
}

/// Who asks for a network.
#[derive(Clone, Copy, Debug)]
pub struct AdmissionRequest<'a> {
    /// Absent if the runtime is not Kubernetes.
    pub namespace: Option<&'a str>,
    pub uid: Option<&'a str>,
}

impl AdmissionRequest<'_> {
    /// kubelet gives a static pod a digest of 32 hexadecimal digits. The API server gives a pod a
    /// UUID, and a pod with neither is not known to be static.
    pub fn is_static(self) -> bool {
        self.uid.is_some_and(|uid| uid.len() == 32 && uid.bytes().all(|it| it.is_ascii_hexdigit()))
    }
}

/// What an ADD does about its pod's rules, once the pod is connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleWait {
    /// It returns at once.
    None,
    /// It waits for the rules if they can be worked out, and otherwise does without.
    IfPossible,
    /// It fails unless the pod is published and its rules are in force.
    Required,
}

/// Returns why the pod cannot start, if it cannot. `confirmed` has the cause if nothing is confirmed.
pub fn decide(
    mode: PolicyMode,
    request: AdmissionRequest<'_>,
    confirmed: Result<Confirmed, String>,
) -> Result<RuleWait, String> {
    let Confirmed { reach, has_pod } = match confirmed {
        _ if mode == PolicyMode::Off => return Ok(RuleWait::None),
        _ if !mode.denies() => return Ok(RuleWait::IfPossible),
        // The API server may be waiting for this very pod.
        Err(_) if request.is_static() => return Ok(RuleWait::IfPossible),
        other => other?,
    };
    match request.namespace {
        _ if reach.is_empty() => Ok(RuleWait::None),
        None => Err("the runtime has not said which pod it is".to_owned()),
        Some(namespace) if !has_pod && reach.includes(namespace) => {
            Err("the API server has not described the pod".to_owned())
        }
        Some(_) => Ok(RuleWait::Required),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STATIC: &str = "0123456789abcdef0123456789abcdef";
    const UUID: &str = "01234567-89ab-cdef-0123-456789abcdef";

    fn in_shop(uid: Option<&str>) -> AdmissionRequest<'_> {
        AdmissionRequest { namespace: Some("shop"), uid }
    }

    fn confirmed(namespaces: &[&str], has_pod: bool) -> Confirmed {
        let namespaces = namespaces.iter().map(|&name| name.into()).collect();
        Confirmed { reach: Reach { namespaces, is_cluster_wide: false }, has_pod }
    }

    #[test]
    fn without_the_api_server_only_static_pods_start() {
        for mode in [PolicyMode::Enforce, PolicyMode::Strict] {
            let without = |uid| decide(mode, in_shop(uid), Err("down".to_owned()));
            assert_eq!(without(Some(STATIC)), Ok(RuleWait::IfPossible));
            for uid in [Some(UUID), Some("other"), Some(""), None] {
                assert_eq!(without(uid), Err("down".to_owned()), "{uid:?}");
            }
        }
    }

    #[test]
    fn the_modes_that_deny_nothing_refuse_no_pod() {
        let without = |mode| decide(mode, in_shop(Some(UUID)), Err("down".to_owned()));
        assert_eq!(without(PolicyMode::Audit), Ok(RuleWait::IfPossible));
        assert_eq!(without(PolicyMode::Off), Ok(RuleWait::None));
    }

    #[test]
    fn any_policy_makes_a_pod_wait_because_it_may_be_a_peer() {
        let with = |namespaces| {
            decide(PolicyMode::Enforce, in_shop(Some(UUID)), Ok(confirmed(namespaces, true)))
        };
        assert_eq!(with(&[]), Ok(RuleWait::None));
        assert_eq!(with(&["shop"]), Ok(RuleWait::Required));
        assert_eq!(with(&["other"]), Ok(RuleWait::Required));
    }

    #[test]
    fn a_pod_with_unknown_labels_starts_only_if_no_policy_could_select_it() {
        let with = |request, namespace| {
            decide(PolicyMode::Enforce, request, Ok(confirmed(&[namespace], false)))
        };
        assert_eq!(with(in_shop(None), "other"), Ok(RuleWait::Required));
        for uid in [Some(UUID), Some(STATIC), None] {
            assert!(with(in_shop(uid), "shop").is_err(), "{uid:?}");
        }
        assert!(with(AdmissionRequest { namespace: None, uid: None }, "other").is_err());
    }
}
