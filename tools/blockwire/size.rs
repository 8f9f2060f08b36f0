//! Sizes as Spark reads them.

/// A bare number is bytes, and the units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit()).unwrap_or(lower.len()));
    let prefix = unit
        .strip_suffix("ib")
        .filter(|prefix| !prefix.is_empty())
        .or(unit.strip_suffix('b'))
        .unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix);
    let bytes = power.and_then(|power| number.parse::<u64>().ok()?.checked_mul(1 << (10 * power)));
    bytes.ok_or_else(|| {
        "use a whole number of bytes, or one with k, m, g or t, such as 512, 64k, 48m or 2g"
            .to_owned()
    })
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn units_are_binary() {
        let sizes = ["0", "512", "512b", "64k", "48m", "48MB", "48MiB", "2G", "1t"]
            .map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [0, 512, 512, 64 << 10, 48 << 20, 48 << 20, 48 << 20, 2 << 30, 1 << 40]);
    }

    #[test]
    fn anything_else_shows_the_accepted_forms() {
        for text in ["", "m", "-1", "1.5g", "4x", "4ib", "99999999999t"] {
            assert!(parse_size(text).unwrap_err().contains("48m"), "{text}");
        }
    }
}
