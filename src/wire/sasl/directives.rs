//! The syntax of a token: `name=value` or `name="value"`, separated by commas.

use super::SaslError;

pub(super) struct Directives<'a>(Vec<(&'a str, String)>);

impl<'a> Directives<'a> {
    pub fn parse(token: &'a [u8]) -> Result<Self, SaslError> {
        let mut rest = str::from_utf8(token).map_err(|_| SaslError::Malformed)?;
        let mut directives = Vec::new();
        loop {
            rest = rest.trim_start_matches(|c: char| c == ',' || c.is_ascii_whitespace());
            if rest.is_empty() {
                return Ok(Self(directives));
            }
            let (name, after_name) = rest.split_once('=').ok_or(SaslError::Malformed)?;
            let (value, after_value) = take_value(after_name.trim_start())?;
            directives.push((name.trim_end(), value));
            rest = after_value;
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.values(name).next().is_some()
    }

    pub fn one(&self, name: &'static str) -> Result<&str, SaslError> {
        let mut values = self.values(name);
        values.next().filter(|_| values.next().is_none()).ok_or(SaslError::Directive(name))
    }

    pub fn one_or<'s>(
        &'s self,
        name: &'static str,
        default: &'s str,
    ) -> Result<&'s str, SaslError> {
        if self.has(name) { self.one(name) } else { Ok(default) }
    }

    fn values(&self, wanted: &str) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(move |(name, _)| name.eq_ignore_ascii_case(wanted))
            .map(|(_, value)| &value[..])
    }
}

fn take_value(text: &str) -> Result<(String, &str), SaslError> {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return Ok((value.trim_end().to_owned(), rest));
    };
    let (mut value, mut chars) = (String::new(), quoted.chars());
    loop {
        match chars.next().ok_or(SaslError::Malformed)? {
            '"' => return Ok((value, chars.as_str())),
            '\\' => value.extend(chars.next()),
            other => value.push(other),
        }
    }
}

pub(super) fn quote(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
}
