//! What a case is, and how it ends.

use std::fmt::{Debug, Display};
use std::io;

use blockwire::{Dialect, printable};

use super::node::Node;
use super::rules::{RULES, Rule};

pub struct Case {
    /// `GROUP/NAME`. Users' scripts hold these, so they never change.
    pub id: &'static str,
    rule: &'static str,
    pub needs: Needs,
    pub run: fn(&Node) -> Outcome,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Nothing,
    Dialect(Dialect),
    Secret,
    NoSecret,
    /// Leave to exhaust the node's memory.
    Heavy,
}

pub const fn case(id: &'static str, rule: &'static str, run: fn(&Node) -> Outcome) -> Case {
    Case { id, rule, needs: Needs::Nothing, run }
}

impl Case {
    pub const fn needs(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }

    pub fn rule(&self) -> &'static Rule {
        RULES.iter().find(|rule| rule.number == self.rule).expect("a test checks the numbers")
    }

    pub fn group(&self) -> &'static str {
        self.id.split_once('/').map_or(self.id, |(group, _)| group)
    }

    pub fn matches(&self, selector: &str) -> bool {
        [self.id, self.group(), self.rule].contains(&selector)
    }
}

pub type Outcome<T = ()> = Result<T, Stop>;

/// Why a case did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("expected {expected}; actual: {actual}")]
    Failed { expected: String, actual: String },
    #[error("{0}")]
    Skipped(&'static str),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        failed("a working connection", error)
    }
}

pub fn failed(expected: impl Display, actual: impl Display) -> Stop {
    Stop::Failed { expected: escaped(expected), actual: escaped(actual) }
}

/// Either side of a failure may quote the node. XML forbids two characters that a terminal allows.
fn escaped(text: impl Display) -> String {
    printable(&text.to_string()).to_string().replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

pub fn require(holds: bool, expected: impl Display, actual: impl Display) -> Outcome {
    if holds { Ok(()) } else { Err(failed(expected, actual)) }
}

pub fn require_same<T: PartialEq + Debug>(what: &str, expected: T, actual: T) -> Outcome {
    require(expected == actual, format_args!("{what} {expected:?}"), format_args!("{actual:?}"))
}
