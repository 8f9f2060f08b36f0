//! Selecting cases, the reports, and calls that cannot work.

use std::fs;
use std::io;

use blockwire::Dialect;
use socket2::{Domain, Socket, Type};

use crate::faults::Fault;
use crate::model::Model;
use crate::{Run, SECRET, blockwire};

#[test]
fn cases_are_selected_by_id_group_or_rule() {
    let run = Run::offline(&["--list", "blocks/empty", "extensions", "4.5"]);
    let ids: Vec<_> = run.out.lines().filter_map(|l| l.split_whitespace().nth(2)).collect();
    assert_eq!(
        ids[..3],
        ["blocks/empty", "blocks/first-write-wins", "blocks/first-write-wins-in-a-batch"]
    );
    assert!(ids.len() > 3 && ids[3..].iter().all(|id| id.starts_with("extensions/")), "{ids:?}");
    assert!(Run::offline(&["chunk"]).exits(2).err.contains("no case matches \"chunk\""));
}

#[test]
fn should_cases_and_heavy_ones_run_only_on_request() {
    let node = Model::start(Some(Fault::HostileText), Dialect::V1_1, None);
    let run = Run::against(node, None, &["4.9", "blocks/100-mib", "blocks/empty"]);
    assert_eq!(run.exits(0).cases("skip"), ["blocks/100-mib", "blocks/missing-is-named"]);
    Run::against(node, None, &["4.9", "--strict"]).exits(1);
    // A run that tests nothing must not look like a pass.
    Run::against(node, None, &["4.9"]).exits(2);
}

#[test]
fn reports_keep_a_hostile_text_as_text() {
    let node = Model::start(Some(Fault::HostileText), Dialect::V1_1, None);
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let run = Run::against(node, None, &["--strict", "--junit", path, "4.9", "4.12", "2.5"]);
    assert!(!run.exits(1).out.contains(['\x1b', '\0']));

    let xml = fs::read_to_string(path).unwrap();
    let document = roxmltree::Document::parse(&xml).unwrap();
    let find = |tag| document.descendants().find(|node| node.has_tag_name(tag)).unwrap();
    let counts = ["tests", "failures", "skipped"].map(|name| find("testsuite").attribute(name));
    assert_eq!(counts, ["4", "1", "1"].map(Some));
    assert_eq!(
        find("failure").parent().unwrap().attribute("name"),
        Some("blocks/missing-is-named")
    );
    assert!(find("failure").text().unwrap().contains("</failure><b a="), "{xml}");
}

#[track_caller]
fn assert_one_error(run: Run, text: &str) {
    let run = run.exits(1).says(text);
    assert_eq!(run.out, "");
}

#[test]
fn an_unreachable_node_is_one_error() {
    // Bound and not listening, so the port is ours and refuses.
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let node = socket.local_addr().unwrap().as_socket().unwrap();
    assert_one_error(Run::against(node, None, &[]), &format!("cannot reach {node}"));
}

#[test]
fn a_node_that_never_answers_is_one_error() {
    let node = Model::start(Some(Fault::NeverAnswers), Dialect::V1_1, None);
    assert_one_error(Run::against(node, None, &["--timeout", "100ms"]), "in neither dialect");
}

#[test]
fn a_mismatch_of_secrets_is_one_error() {
    let [open, guarded] = [None, Some(SECRET)].map(|s| Model::start(None, Dialect::V1_1, s));
    assert_one_error(Run::against(guarded, None, &[]), "asks for a login");
    assert_one_error(Run::against(guarded, Some("another"), &[]), "is the secret right?");
    assert_one_error(Run::against(open, Some(SECRET), &[]), "the node has none");
}

#[test]
fn a_node_that_dies_ends_the_run() {
    let node = Model::start(Some(Fault::CrashesOnGarbage), Dialect::V1_1, None);
    let run = Run::against(node, None, &["--dialect", "1.1", "2.8", "blocks"]);
    let run = run.exits(1).says("stopped listening");
    assert!(!run.out.contains("blocks/"), "{}", run.out);
}

#[test]
fn a_closed_pipe_ends_cleanly() {
    for mode in ["--list", "--vectors"] {
        let (_, writer) = io::pipe().unwrap();
        let run = Run::of(blockwire(None).args(["conform", mode]).stdout(writer));
        assert_eq!(run.exits(0).err, "");
    }
}
