//! The results: a tree for people, and JUnit XML for CI.

use std::io::{self, Write};
use std::time::Duration;

use blockwire::Dialect;
use clap::builder::styling::{AnsiColor, Style};
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::case::{Case, Needs, Outcome, Stop};
use super::rules::RULES;

pub struct Verdict {
    pub case: &'static Case,
    pub dialect: Dialect,
    pub outcome: Outcome,
    pub elapsed: Duration,
}

pub struct Tally {
    pub failed: usize,
    skipped: usize,
    total: usize,
}

impl Tally {
    pub fn of(verdicts: &[Verdict]) -> Self {
        let stops = || verdicts.iter().filter_map(|verdict| verdict.outcome.as_ref().err());
        let failed = stops().filter(|stop| matches!(stop, Stop::Failed { .. })).count();
        Self { failed, skipped: stops().count() - failed, total: verdicts.len() }
    }

    pub fn passed(&self) -> usize {
        self.total - self.failed - self.skipped
    }
}

/// Prints one verdict, under new headings where it differs from the one before.
pub fn print_verdict(
    out: &mut impl Write,
    previous: Option<&Verdict>,
    verdict: &Verdict,
) -> io::Result<()> {
    let Verdict { case, dialect, outcome, .. } = verdict;
    let bold = Style::new().bold();
    let previous = previous.filter(|previous| previous.dialect == *dialect);
    if previous.is_none() {
        writeln!(out, "{bold}dialect {dialect}{bold:#}")?;
    }
    if previous.is_none_or(|previous| previous.case.group() != case.group()) {
        writeln!(out, "  {bold}{}{bold:#}", case.group())?;
    }
    let (word, colour, detail) = match outcome {
        Ok(()) => ("ok  ", AnsiColor::Green, String::new()),
        Err(Stop::Skipped(reason)) => ("skip", AnsiColor::Yellow, format!("  ({reason})")),
        Err(Stop::Failed { expected, actual }) => {
            let lines = format!("\n{}", explain(case, expected, actual));
            ("FAIL", AnsiColor::Red, lines.replace('\n', "\n          "))
        }
    };
    let style = colour.on_default();
    writeln!(out, "    {style}{word}{style:#}  {}{detail}", label(case))
}

pub fn print_tally(out: &mut impl Write, tally: &Tally) -> io::Result<()> {
    writeln!(out, "\n{} passed, {} failed, {} skipped", tally.passed(), tally.failed, tally.skipped)
}

pub fn print_list(out: &mut impl Write, cases: &[&Case]) -> io::Result<()> {
    cases.iter().try_for_each(|case| {
        let needs = match case.needs {
            Needs::Nothing => String::new(),
            Needs::Dialect(dialect) => format!("  (dialect {dialect})"),
            Needs::Secret => "  (with a secret)".into(),
            Needs::NoSecret => "  (without a secret)".into(),
            Needs::Heavy => "  (with --heavy)".into(),
        };
        writeln!(out, "{}{needs}", label(case))
    })
}

pub fn print_untested_rules(out: &mut impl Write) -> io::Result<()> {
    RULES
        .iter()
        .filter_map(|rule| Some((rule.number, rule.why_untested()?)))
        .try_for_each(|(number, reason)| writeln!(out, "Rule {number} has no case: {reason}"))
}

pub fn write_junit(out: impl Write, verdicts: &[Verdict]) -> io::Result<()> {
    let mut xml = quick_xml::Writer::new_with_indent(out, ' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    xml.create_element("testsuites").write_inner_content(|xml| {
        verdicts.chunk_by(|a, b| a.dialect == b.dialect).try_for_each(|suite| {
            let tally = Tally::of(suite);
            xml.create_element("testsuite")
                .with_attribute(("name", &*format!("dialect {}", suite[0].dialect)))
                .with_attribute(("tests", &*tally.total.to_string()))
                .with_attribute(("failures", &*tally.failed.to_string()))
                .with_attribute(("errors", "0"))
                .with_attribute(("skipped", &*tally.skipped.to_string()))
                .write_inner_content(|xml| suite.iter().try_for_each(|v| write_case(xml, v)))
                .map(drop)
        })
    })?;
    xml.get_mut().flush()
}

fn write_case(xml: &mut quick_xml::Writer<impl Write>, verdict: &Verdict) -> io::Result<()> {
    let Verdict { case, dialect, outcome, elapsed } = verdict;
    let element = xml
        .create_element("testcase")
        .with_attribute(("name", case.id))
        .with_attribute(("classname", &*format!("dialect {dialect}")))
        .with_attribute(("time", &*format!("{:.3}", elapsed.as_secs_f64())));
    let Err(stop) = outcome else { return element.write_empty().map(drop) };
    let (tag, text) = match stop {
        Stop::Skipped(reason) => ("skipped", reason.to_string()),
        Stop::Failed { expected, actual } => ("failure", explain(case, expected, actual)),
    };
    element.write_inner_content(|xml| {
        let detail = xml.create_element(tag).with_attribute(("message", &*stop.to_string()));
        detail.write_text_content(BytesText::new(&text)).map(drop)
    })?;
    Ok(())
}

fn label(case: &Case) -> String {
    format!("{:<4} {:<6}  {}", case.rule().number, case.rule().strength, case.id)
}

fn explain(case: &Case, expected: &str, actual: &str) -> String {
    format!("rule:     {}\nexpected: {expected}\nactual:   {actual}", case.rule().text)
}
