//! Showing text that came from a peer or a file.

use std::fmt::{self, Write};

/// Displays `text` with control and text-direction characters escaped, so that it can neither
/// forge a log line nor drive a terminal.
///
/// ```
/// assert_eq!(blockwire::printable("größe\n\x1b[2J").to_string(), r"größe\n\u{1b}[2J");
/// ```
pub fn printable(text: &str) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        text.chars().try_for_each(|c| {
            let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            if c.is_control() || reorders {
                write!(f, "{}", c.escape_default())
            } else {
                f.write_char(c)
            }
        })
    })
}
