//! How a reply differs from the recorded one. Ids, chunking, the wording of errors and put results
//! do not count.

use blockwire::wire::Absence;
use blockwire::{BlockId, printable};
use foldhash::{HashMap, HashSet};

use super::target::Reply;
use crate::capture::Content;

pub struct Difference {
    /// `None` if it concerns the reply as a whole.
    pub block: Option<BlockId>,
    pub recorded: String,
    pub now: String,
}

/// One side's answer, by block.
struct Answer<'a> {
    /// Why the request as a whole did not succeed.
    failure: Option<String>,
    /// The blocks that the failure says are missing.
    absent: HashSet<&'a str>,
    /// The length and checksum of each Got.
    blocks: HashMap<&'a BlockId, Vec<(usize, u32)>>,
}

pub fn differences(request: &Content, recorded: &Content, now: &Reply) -> Vec<Difference> {
    let (before, after) = match now {
        Reply::Ack(now) if agree(request, recorded, now) => return Vec::new(),
        Reply::Ack(now) => (Answer::of(recorded), Answer::of(now)),
        Reply::None(error) => (Answer::of(recorded), Answer::failed(format!("no reply ({error})"))),
    };
    let records = request.entries().iter().chain(recorded.gots());
    let now_gots = if let Reply::Ack(now) = now { Some(now.gots()) } else { None };
    let asked: HashSet<_> = request.gets().map(|get| &get.head.id).collect();
    let blamed: HashSet<_> = before.absent.union(&after.absent).copied().collect();

    let mut seen = HashSet::default();
    let mut found: Vec<_> =
        (records.chain(now_gots.into_iter().flatten()).map(|entry| &entry.head.id))
            .filter(|&id| seen.insert(id) && (blamed.is_empty() || blamed.contains(id.name())))
            .map(|id| {
                let is_asked = asked.contains(id);
                Difference {
                    block: Some(id.clone()),
                    recorded: before.about(id, is_asked),
                    now: after.about(id, is_asked),
                }
            })
            .filter(|difference| difference.recorded != difference.now)
            .collect();
    if found.is_empty() {
        let recorded = before.failure.unwrap_or_else(|| "success".into());
        let now = after.failure.unwrap_or_else(|| match recorded.as_str() {
            "success" => "a reply of another order or form".into(),
            _ => "success".into(),
        });
        found.push(Difference { block: None, recorded, now });
    }
    found
}

fn agree(request: &Content, recorded: &Content, now: &Content) -> bool {
    match (recorded, now) {
        (Content::Error(_), Content::Error(_)) => true,
        (Content::Error(text), partial) | (partial, Content::Error(text)) => {
            leaves_out_what_fails(request, partial, text)
        }
        (Content::Records(_), Content::Records(_)) => {
            let (recorded, now) = (recorded.gots(), now.gots());
            recorded.map(|got| (&got.head, got.crc32)).eq(now.map(|got| (&got.head, got.crc32)))
        }
        (recorded, now) => matches!((recorded, now), (Content::Opaque(_), Content::Opaque(_))),
    }
}

/// A node that lacks a block may leave it out or fail the request, and the dialects differ in that.
fn leaves_out_what_fails(request: &Content, partial: &Content, text: &str) -> bool {
    let returned: HashSet<_> = partial.gots().map(|got| &got.head.id).collect();
    let left_out = request.gets().map(|get| &get.head.id).filter(|id| !returned.contains(id));
    let left_out: HashSet<_> = left_out.map(BlockId::name).collect();
    let absent = absent_in(text);
    !left_out.is_empty() && (text.is_empty() || !absent.is_empty() && absent.is_subset(&left_out))
}

/// The blocks that the text of an error ack says are missing.
fn absent_in(text: &str) -> HashSet<&str> {
    text.lines().filter_map(Absence::parse).map(|absence| absence.name).collect()
}

impl<'a> Answer<'a> {
    fn of(content: &'a Content) -> Self {
        let mut answer =
            Self { failure: None, absent: HashSet::default(), blocks: HashMap::default() };
        match content {
            Content::Error(text) => {
                let cause = printable(text.lines().next().unwrap_or("no cause given"));
                answer.failure = Some(format!("a failure ({cause})"));
                answer.absent = absent_in(text);
            }
            _ => content.gots().for_each(|got| {
                answer.blocks.entry(&got.head.id).or_default().push((got.head.data_len, got.crc32));
            }),
        }
        answer
    }

    fn failed(failure: String) -> Self {
        Self { failure: Some(failure), absent: HashSet::default(), blocks: HashMap::default() }
    }

    fn about(&self, id: &BlockId, is_asked: bool) -> String {
        match (&self.failure, self.blocks.get(id)) {
            _ if self.absent.contains(id.name()) => "missing".into(),
            (Some(failure), _) => failure.clone(),
            (None, Some(gots)) => Vec::from_iter(
                gots.iter().map(|(len, crc)| format!("{len} B with crc32 {crc:08x}")),
            )
            .join(" and "),
            (None, None) => if is_asked { "missing" } else { "success" }.into(),
        }
    }
}
