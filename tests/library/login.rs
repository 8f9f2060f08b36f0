//! Logging in, over sockets.

use std::io::Write;
use std::time::Duration;

use blockwire::master::{BlockManagerMaster, MasterServer, RemoteMaster};
use blockwire::net::LoginFailure;
use blockwire::wire::sasl::{self, SaslError, SecurityMessage};
use blockwire::wire::{Envelope, Message};
use blockwire::{
    ConnectionManager, ConnectionManagerId, Dialect, LocalMaster, NetConfig, NetError, Secret,
    SecretError,
};
use crossbeam_channel::bounded;

use crate::nodes::{connections, echo};
use crate::support::mock::{Mock, expect_closed};
use crate::support::{assert_mentions, eventually};

fn with_secret(secret: &str) -> impl Fn(&mut NetConfig) {
    move |config| config.secret = Secret::new(secret).ok()
}

fn send_token(peer: &mut Mock, node: ConnectionManagerId, connection_id: &str, token: Vec<u8>) {
    let body = SecurityMessage { connection_id: connection_id.to_owned(), token }.encode();
    let envelope = Envelope::security(peer.next_id());
    peer.send(node, envelope, &body);
}

fn receive_token(peer: &mut Mock) -> SecurityMessage {
    let Message { header, body } = peer.receive();
    assert!(header.envelope.security);
    SecurityMessage::decode(&body).unwrap()
}

fn login_failure(client: &ConnectionManager, server: ConnectionManagerId) -> LoginFailure {
    match client.send_message_reliably_sync(server, "x") {
        Err(NetError::Login { cause, .. }) => cause,
        other => panic!("{other:?}"),
    }
}

#[test]
fn fifty_peers_with_one_worker_log_in_both_ways_at_once() {
    let one_worker = |number| {
        let dialect = if number % 2 == 0 { Dialect::V1_1 } else { Dialect::V1_0 };
        echo(|config| {
            (config.secret, config.workers, config.dialect) =
                (Secret::new("s3cret").ok(), 1, dialect);
        })
    };
    let (hub, peers) = (one_worker(0), (0..50).map(one_worker).collect::<Vec<_>>());
    let both_ways = |peer: &ConnectionManager| {
        [hub.send_message_reliably(peer.id(), "x"), peer.send_message_reliably(hub.id(), "x")]
    };
    let statuses: Vec<_> = peers.iter().flat_map(both_ways).collect();
    for status in statuses {
        assert_eq!(status.wait().unwrap(), "x");
    }
}

#[test]
fn a_wrong_secret_and_a_secret_on_one_side_each_name_their_cause() {
    for dialect in [Dialect::V1_0, Dialect::V1_1] {
        let client = connections(|config| {
            (config.secret, config.dialect) = (Secret::new("wrong").ok(), dialect);
        });
        assert_eq!(
            login_failure(&client, echo(with_secret("s3cret")).id()),
            SaslError::WrongSecret.into()
        );
        assert_eq!(login_failure(&client, echo(|_| {}).id()), LoginFailure::PeerHasNoSecret);
    }
    let error = connections(|_| {})
        .send_message_reliably_sync(echo(with_secret("s3cret")).id(), "x")
        .unwrap_err();
    assert_mentions(error, "requires a secret");
}

#[test]
fn nothing_reaches_a_callback_or_a_promise_before_login() {
    let node = connections(with_secret("s3cret"));
    let mut peer = Mock::new();
    let (tell, hear) = bounded(1);
    node.on_receive_message(move |request| Ok(tell.send(request.body)?));
    let status = node.send_message_reliably(peer.id(), "x");
    let hello_id = peer.receive().header.envelope.id;
    peer.request(node.id(), b"early");
    peer.send(node.id(), Envelope::ack(9, hello_id - 1), b"forged");
    eventually(|| node.stats().messages_received == 2);
    assert!(hear.is_empty() && !status.is_settled());
}

#[test]
fn a_connection_gets_a_few_kilobytes_and_a_short_time_to_log_in() {
    let patient = echo(|config| {
        (config.secret, config.login_timeout) = (Secret::new("s").ok(), Duration::MAX);
    });
    let mut talker = Mock::new();
    let start = talker.chunk(Envelope::security(2), 1 << 20, &[0; 9000]);
    talker.connection(patient.id()).write_all(&start).unwrap();
    expect_closed(talker.connection(patient.id()));

    let hasty = echo(|config| {
        (config.secret, config.login_timeout) = (Secret::new("s").ok(), Duration::from_millis(50));
    });
    expect_closed(Mock::new().connection(hasty.id()));
}

#[test]
fn a_return_connection_may_stay_logged_out_while_our_request_is_pending() {
    let client = connections(|config| {
        (config.secret, config.login_timeout) = (Secret::new("s").ok(), Duration::from_millis(300));
        config.dialect = blockwire::Dialect::V1_0;
    });
    let server = connections(with_secret("s"));
    let (started, has_started) = bounded(1);
    let (release, released) = bounded::<()>(0);
    server.on_receive_message(move |_| {
        Ok(started.send(()).map(|()| released.iter().count().to_string())?)
    });
    let status = client.send_message_reliably(server.id(), "slow");
    has_started.recv().unwrap();
    // A younger connection is timed out, so the return connection is past its time too.
    expect_closed(Mock::new().connection(client.id()));
    drop(release);
    assert_eq!(status.wait().unwrap(), "0");
    assert_eq!(server.stats().connections_dialled, 1);
}

#[test]
fn a_node_does_not_answer_its_own_challenge() {
    let (node, mut attacker) = (echo(with_secret("s3cret")), Mock::new());
    send_token(&mut attacker, node.id(), "localhost_1_1", Vec::new());
    let challenge = receive_token(&mut attacker).token;
    let status = node.send_message_reliably(attacker.id(), "x");
    let hello = receive_token(&mut attacker);
    send_token(&mut attacker, node.id(), &hello.connection_id, challenge);
    assert!(matches!(status.wait(), Err(NetError::Login { cause: LoginFailure::Reflected, .. })));
    assert_eq!(attacker.try_receive(), None);
}

#[test]
fn no_data_follows_a_wrong_proof() {
    let (node, mut impostor) = (connections(with_secret("s3cret")), Mock::new());
    let status = node.send_message_reliably(impostor.id(), "confidential");
    let login = receive_token(&mut impostor).connection_id;
    send_token(&mut impostor, node.id(), &login, sasl::challenge("nonce"));
    receive_token(&mut impostor);
    send_token(&mut impostor, node.id(), &login, format!("rspauth={:032x}", 0).into());
    assert!(matches!(
        status.wait(),
        Err(NetError::Login { cause: LoginFailure::Sasl(SaslError::WrongSecret), .. })
    ));
    assert_eq!(impostor.try_receive(), None);
}

#[test]
fn the_master_is_behind_the_same_check() {
    let mut config = NetConfig::default();
    with_secret("s3cret")(&mut config);
    let server = MasterServer::start(std::sync::Arc::new(LocalMaster::default()), config).unwrap();
    let member = connections(with_secret("s3cret"));
    let stranger = connections(with_secret("wrong"));
    let ask = |client: &ConnectionManager| RemoteMaster::new(client.sender(), server.id()).nodes();
    assert_eq!(ask(&member).unwrap(), []);
    assert_mentions(ask(&stranger).unwrap_err(), "wrong secret");
}

#[test]
fn a_secret_file_reads_the_same_however_it_was_saved_and_never_shows() {
    let (file, challenge) = (tempfile::NamedTempFile::new().unwrap(), sasl::challenge("nonce"));
    let read = |text: &str| std::fs::write(&file, text).map(|()| Secret::from_file(&file)).unwrap();
    let response = |secret: Secret| sasl::respond(&secret, &challenge, "cnonce").unwrap().0;
    for text in ["s3cret", "s3cret\n", "s3cret\r\n", "\u{feff}s3cret\r\n"] {
        assert_eq!(
            response(read(text).unwrap()),
            response(Secret::new("s3cret").unwrap()),
            "{text:?}"
        );
    }
    assert!(matches!(read("\n"), Err(SecretError::Empty)));

    let mut config = NetConfig::default();
    with_secret("s3cret")(&mut config);
    assert!(!format!("{config:?}").contains("s3cret"));
}

#[test]
fn a_peer_gets_few_requests_until_it_has_logged_in_or_is_plainly_just_slow() {
    let (node, mut peer) = (connections(with_secret("s3cret")), Mock::new());
    let _statuses: Vec<_> = (0..50).map(|_| node.send_message_reliably(peer.id(), "x")).collect();
    let login = receive_token(&mut peer).connection_id;
    assert_eq!(node.stats().messages_sent, 1 + 8);
    send_token(&mut peer, node.id(), &login, sasl::challenge("nonce"));
    let proof =
        sasl::verify(&Secret::new("s3cret").unwrap(), "nonce", &receive_token(&mut peer).token);
    send_token(&mut peer, node.id(), &login, proof.unwrap());
    (0..50).for_each(|_| assert_eq!(peer.receive().body, "x"));
}

#[test]
fn a_stranger_cannot_keep_the_connection_that_carried_its_challenge() {
    let (node, mut stranger) = (echo(with_secret("s3cret")), Mock::new());
    send_token(&mut stranger, node.id(), "localhost_1_1", Vec::new());
    receive_token(&mut stranger);
    stranger.outbound = None;
    assert_eq!((stranger.try_receive(), node.stats().peers), (None, 0));
}
