//! Spark's settings, from its properties file and from options.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use java_properties::PropertiesIter;

#[derive(Default)]
pub struct SparkConf(HashMap<String, String>);

impl SparkConf {
    /// As Spark reads it: Java's format, in UTF-8, with each value trimmed.
    pub fn read(path: &Path) -> Result<Self> {
        let mut conf = Self::default();
        let mut lines = PropertiesIter::new_with_encoding(File::open(path)?, encoding_rs::UTF_8);
        lines.read_into(|key, value| conf.set(&key, &value))?;
        Ok(conf)
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.0.insert(key.into(), value.trim_matches(|c| c <= ' ').into());
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// `expected` completes "it must be".
    pub fn parsed<T>(
        &self,
        key: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse = |text: &str| {
            parse(&text.to_ascii_lowercase())
                .with_context(|| format!("{key} is {text:?}, and must be {expected}"))
        };
        self.text(key).map(parse).transpose()
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.parsed(key, "true or false", |text| text.parse().ok())
    }

    /// A bare number is seconds.
    pub fn time(&self, key: &str) -> Result<Option<Duration>> {
        self.parsed(key, "a time such as 120s", |text| {
            text.parse().ok().map(Duration::from_secs).or(humantime::parse_duration(text).ok())
        })
    }
}
