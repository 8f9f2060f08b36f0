//! The cases, one file to a section of protocol.md.

mod acks;
mod blocks;
mod chunks;
mod connections;
mod extensions;
mod link;
mod login;
mod names;

use super::case::Case;

pub fn all() -> impl Iterator<Item = &'static Case> {
    [
        connections::CASES,
        chunks::CASES,
        acks::CASES,
        blocks::CASES,
        names::CASES,
        login::CASES,
        extensions::CASES,
        link::CASES,
    ]
    .into_iter()
    .flatten()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::rules::RULES;
    use super::all;

    #[test]
    fn every_rule_has_a_case_or_says_why_not() {
        let tested: BTreeSet<_> = all().map(|case| case.rule().number).collect();
        for rule in RULES.iter() {
            assert!(["MUST", "SHOULD"].contains(&rule.strength), "{rule:?}");
            assert_eq!(tested.contains(rule.number), rule.why_untested().is_none(), "{rule:?}");
        }
    }

    #[test]
    fn ids_and_rule_numbers_are_unique() {
        let names: Vec<_> = all().map(|c| c.id).chain(RULES.iter().map(|r| r.number)).collect();
        assert_eq!(names.iter().collect::<BTreeSet<_>>().len(), names.len());
    }
}
