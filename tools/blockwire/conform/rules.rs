//! The numbered rules of protocol.md. Cases take their strength and wording from there.

use std::sync::LazyLock;

const SPECIFICATION: &str = include_str!("../../../protocol.md");

pub static RULES: LazyLock<Vec<Rule>> =
    LazyLock::new(|| SPECIFICATION.split("\n- **").skip(1).filter_map(Rule::parse).collect());

#[derive(Debug)]
pub struct Rule {
    pub number: &'static str,
    /// `MUST` or `SHOULD`.
    pub strength: &'static str,
    pub text: String,
}

impl Rule {
    fn parse(list_item: &'static str) -> Option<Self> {
        let (label, rest) = list_item.split_once("** ")?;
        let (number, strength) = label.split_once(' ')?;
        let lines: Vec<_> = rest.lines().map(str::trim).take_while(|l| !l.is_empty()).collect();
        Some(Self { number, strength, text: lines.join(" ") })
    }

    pub fn is_must(&self) -> bool {
        self.strength == "MUST"
    }

    /// Why no case can see this rule from outside, if that is so.
    pub fn why_untested(&self) -> Option<&str> {
        self.text.split_once("*No case:* ").map(|(_, reason)| reason)
    }
}
