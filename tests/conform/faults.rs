//! The suite can fail: each fault is caught by the case meant for it, for the reason meant.

use blockwire::Dialect;

use crate::model::Model;
use crate::{Run, SECRET};

macro_rules! faults {
    ($($fault:ident: $case:literal says $complaint:literal,)*) => {
        #[derive(Clone, Copy, PartialEq)]
        pub enum Fault { $($fault),* }

        #[allow(non_snake_case, reason = "each test has the name of its fault")]
        mod caught {
            $(#[test] fn $fault() { super::assert_caught(super::Fault::$fault, $case, $complaint) })*
        }
    };
}

faults! {
    NeverAnswers: "connections/dials-back" says "no connection from the node",
    AnswersOnTheSameSocket: "connections/accepted-stays-silent" says "expected: no bytes on",
    DialsForEveryAck: "connections/reuses-its-connection" says "actual:   10",
    IgnoresEndOfStream: "connections/redials-after-its-own-closed" says "that has ended",
    SenderPortDrifts: "connections/one-dialect-and-address" says "127.0.0.1:3)",
    DirtyPadding: "chunks/header-layout" says "00, 00, 00, 01]",
    RefusesLargeChunks: "chunks/just-over-64-kib" says "the node closed",
    OneMessageAtATime: "chunks/two-take-turns" says "the node closed",
    RefusesEmptyMessages: "chunks/empty-message" says "the node closed",
    RefusesNegativeIds: "chunks/ids-wrap-around" says "an ack of message -2147483648",
    RefusesUsedIds: "chunks/id-used-again" says "the node closed",
    AcksHaveIdZero: "chunks/own-ids-are-not-zero" says "a message with the id 0",
    CrashesOnGarbage: "chunks/survives-wrong-type" says "the node closed",
    NeverHangsUp: "chunks/refuses-wrong-type" says "expected: the node to close",
    AcksTwice: "acks/exactly-one" says "expected: one ack to a request",
    AcksAcks: "acks/never-answered" says "expected: no answer to an ack",
    RunsAcks: "acks/stray-one-is-not-run" says "actual:   Got",
    NoErrorFlag: "acks/error-for-a-failed-put" says "expected: an ack with the error flag",
    EchoesPuts: "blocks/put-adds-no-got" says "actual:   Got",
    SevenBitData: "blocks/every-byte-value" says "256 bytes of CRC-32 29058c73",
    GetRemoves: "blocks/get-leaves-the-block" says "actual:   an error ack",
    ReversesGots: "blocks/gots-in-order-of-gets" says "at place 1 of the ack",
    EmptyIsAbsent: "blocks/empty" says "actual:   an error ack",
    LastWriteWins: "blocks/first-write-wins" says "with 11 bytes",
    FailsUnknownRecords: "blocks/unknown-type-is-ignored" says "actual:   an error ack",
    RunsWhileParsing: "blocks/record-cut-short" says "actual:   Got",
    AbsentIsEmpty: "blocks/missing-gets-no-got" says "with 0 bytes",
    HostileText: "blocks/missing-is-named" says r"\u{1b}[2J",
    AsciiNamesOnly: "names/non-ascii" says "actual:   an error ack",
    FoldsCase: "names/case-matters" says "at place 2 of the ack",
    TakesAnyLevel: "levels/replication-40" says "actual:   Got",
    NeverLogsIn: "login/client-logs-in-before-its-ack" says "actual:   an ack of message",
    AcksLoginSteps: "login/steps-are-not-acked" says "expected: no ack of a login message",
    ServesStrangers: "login/request-without-one" says "expected: no answer before the login",
    TakesAnyResponse: "login/wrong-secret" says "actual:   a login message",
    FixedNonce: "login/recorded-response" says "actual:   a login message",
    TakesAnyProof: "login/client-checks-the-proof" says "actual:   an ack of message",
    SealsNothing: "link/answers-on-the-same-connection" says "a mark in every header",
    TakesAnyFlagForAnOffer: "link/other-flags-are-no-offer" says "expected: no bytes on",
    TrustsBodies: "link/damaged-body" says "expected: the node to close",
    TrustsHeaders: "link/damaged-header" says "expected: the node to close",
    RefusesUnknownFrames: "link/unknown-frame-is-ignored" says "the node closed",
    IgnoresPings: "link/answers-a-ping" says "expected: a sign of life",
    IgnoresWindows: "link/keeps-to-the-window" says "2 MiB of the ack at most",
    GrantsNoWindow: "link/grants-windows" says "expected: a window",
    IgnoresStop: "link/stops-an-ack" says "expected: a Reset",
    RefusesLongMessages: "link/long-message" says "the node closed",
    NeverSaysWorking: "link/tells-of-a-slow-request" says "expected: Working",
    RangeIncludesItsEnd: "link/range" says "with 11 bytes",
    NoFillers: "link/aligns-a-batch" says "offsets from a multiple of 64",
    ClaimsAnyId: "link/knows-its-id" says "actual:   true",
    ServesStrangersOnALink: "secure/one-login-for-a-link" says "no answer before the login",
    StaysPlainAfterEncrypt: "secure/offer-of-tls" says "TLS after the Encrypt frame",
    TlsWithoutTheSecret: "secure/tls-proves-the-secret" says "closed on a wrong proof",
}

fn assert_caught(fault: Fault, case: &str, complaint: &str) {
    let secret = (case.starts_with("login/") || case.starts_with("secure/")).then_some(SECRET);
    let run = |fault, timeout| {
        let node = Model::start(fault, Dialect::V1_1, secret);
        Run::against(node, secret, &["--strict", "--dialect", "1.1", "--timeout", timeout, case])
    };
    assert_eq!(run(None, "10s").exits(0).cases("ok"), [case]);

    let faulty = run(Some(fault), "2s").exits(1).prints(complaint);
    assert_eq!(faulty.cases("FAIL"), [case]);
}

#[test]
fn without_a_fault_the_model_keeps_every_must_rule() {
    for (dialect, secret) in [(Dialect::V1_0, None), (Dialect::V1_1, Some(SECRET))] {
        let run = Run::against(Model::start(None, dialect, secret), secret, &[]).exits(0);
        assert!(run.cases("ok").len() >= 60);
        let headings: Vec<_> = run.out.lines().filter(|l| l.starts_with("dialect")).collect();
        assert_eq!(headings, [format!("dialect {dialect}")]);
    }
}
