//! Tables and a chart of the medians.

use blockwire_bench::median;

use crate::contender::{Contender, Sample};
use crate::{Row, Workload};

const BULK_FROM: usize = 64 << 10;

fn median_of(
    (_, samples): &Row,
    contender: Contender,
    figure: impl Fn(&Sample) -> Option<f64>,
) -> Option<f64> {
    Some(median(samples.get(&contender)?.iter().map(figure).collect::<Option<Vec<_>>>()?))
}

/// How many times as good as the better of Netty and gRPC blockwire is.
fn ratio(row: &Row) -> Option<f64> {
    let merit = |contender| {
        median_of(row, contender, |s| {
            Some(if row.0.is_mixed() { 1.0 / s.p99_us } else { s.ops_per_s })
        })
    };
    Some(
        merit(Contender::Blockwire)?
            / [Contender::Netty, Contender::Grpc].into_iter().filter_map(merit).reduce(f64::max)?,
    )
}

fn rate(workload: &Workload, sample: &Sample) -> (f64, &'static str) {
    match workload.size {
        _ if workload.is_mixed() => (sample.p99_us / 1e3, "p99, ms"),
        ..BULK_FROM => (sample.ops_per_s / 1e3, "k op/s"),
        size => (sample.ops_per_s * size as f64 / 1e9, "GB/s"),
    }
}

fn cpu(workload: &Workload, sample: &Sample) -> Option<f64> {
    let seconds_per_op = sample.cores.filter(|_| !workload.is_mixed())? / sample.ops_per_s;
    Some(seconds_per_op * if workload.size < BULK_FROM { 1e6 } else { 1e12 / workload.size as f64 })
}

fn rounded(value: Option<f64>) -> String {
    value.map_or(String::new(), |value| {
        format!("{value:.0$}", (2.0 - value.log10().floor()).clamp(0.0, 2.0) as usize)
    })
}

fn print_table(headings: Vec<&str>, rows: impl Iterator<Item = Vec<String>>) {
    println!("| {} |\n{}|", headings.join(" | "), "|---".repeat(headings.len()));
    rows.for_each(|cells| println!("| {} |", cells.join(" | ")));
    println!();
}

pub fn print_tables(rows: &[Row], contenders: &[Contender]) {
    let names = || contenders.iter().map(|contender| contender.name());
    let cells = |row: &Row, unit: &str, figure: &dyn Fn(&Sample) -> Option<f64>| {
        let figures =
            contenders.iter().map(|&contender| rounded(median_of(row, contender, figure)));
        [format!("{} ({unit})", row.0.name())].into_iter().chain(figures).collect::<Vec<_>>()
    };
    let rates = rows.iter().map(|row| {
        let (_, unit) = rate(&row.0, &Sample { ops_per_s: 0.0, p99_us: 0.0, cores: None });
        let verdict = [
            ratio(row).map_or(String::new(), |ratio| format!("**{ratio:.2}×**")),
            format!("{}×", row.0.target),
        ];
        [cells(row, unit, &|sample| Some(rate(&row.0, sample).0)), verdict.into()].concat()
    });
    print_table(
        ["Workload"].into_iter().chain(names()).chain(["Ratio", "Target"]).collect(),
        rates,
    );

    let unit = |row: &Row| if row.0.size < BULK_FROM { "µs per request" } else { "ms per GB" };
    let costs = rows
        .iter()
        .filter(|row| !row.0.is_mixed())
        .map(|row| cells(row, unit(row), &|sample| cpu(&row.0, sample)));
    print_table(["CPU time of both ends"].into_iter().chain(names()).collect(), costs);
}

/// A bar for each ratio, with a mark at its target. The latency ratio would dwarf the others.
pub fn chart(rows: &[Row]) -> String {
    let bars: Vec<_> = rows
        .iter()
        .filter(|row| !row.0.is_mixed())
        .filter_map(|row| Some((row.0, ratio(row)?)))
        .collect();
    let scale =
        420.0 / bars.iter().map(|(workload, ratio)| ratio.max(workload.target)).fold(1.0, f64::max);
    let bar = |(index, (workload, ratio)): (usize, &(Workload, f64))| {
        let y = 40 + 26 * index;
        let name = workload.name();
        let width = ratio * scale;
        let mark = 230.0 + workload.target * scale;
        format!(
            r##"<g transform="translate(0 {y})"><text x="222" y="14" text-anchor="end">{name}</text><rect x="230" width="{width:.0}" height="18" fill="#3b7dd8"/><path d="M{mark:.0} -2v22" stroke="black"/><text x="{:.0}" y="14">{ratio:.2}×</text></g>"##,
            (230.0 + width).max(mark) + 6.0
        )
    };
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22" font-weight="bold">blockwire over the better of Netty and gRPC. The black mark is the target.</text>
{}
</svg>
"#,
        48 + 26 * bars.len(),
        bars.iter().enumerate().map(bar).collect::<Vec<_>>().join("\n")
    )
}
