//! Encryption between nodes.

use std::fs;
use std::time::Duration;

use blockwire::net::{Certificates, Encryption, LoginFailure};
use blockwire::wire::sasl::SaslError;
use blockwire::{ConnectionManager, NetConfig, NetError, Secret};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};
use tempfile::TempDir;

use crate::nodes::{MIB, connections, echo};
use crate::support::mock::{Mock, expect_closed};
use crate::support::relay::{BACK, FORTH, Relay};
use crate::support::{assert_mentions, noise};

const CANARY: &str = "a canary that nobody on the path may read";

fn with(secret: &'static str, encryption: Encryption) -> impl Fn(&mut NetConfig) {
    move |config| (config.secret, config.encryption) = (Secret::new(secret).ok(), encryption)
}

/// Whether an echo between such nodes can be read on the wire.
fn is_readable(
    client: impl Fn(&mut NetConfig),
    server: impl Fn(&mut NetConfig),
) -> Result<bool, NetError> {
    let (client, server) = (connections(client), echo(server));
    let relay = Relay::to(server.id());
    assert_eq!(client.send_message_reliably_sync(relay.id(), CANARY)?, CANARY);
    Ok([FORTH, BACK]
        .iter()
        .any(|&way| String::from_utf8_lossy(&relay.seen(way)).contains("canary")))
}

struct Authority(CertifiedIssuer<'static, KeyPair>, TempDir);

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "the cluster's CA");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("ca"), issuer.pem()).unwrap();
        Self(issuer, folder)
    }

    fn issue(&self, name: &str, last_year: i32) -> Certificates {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.not_after = date_time_ymd(last_year, 1, 1);
        let [chain, key_file, ca] =
            [name, &format!("{name}.key"), "ca"].map(|name| self.1.path().join(name));
        fs::write(&chain, params.signed_by(&key, &self.0).unwrap().pem()).unwrap();
        fs::write(&key_file, key.serialize_pem()).unwrap();
        Certificates::new(chain, key_file, ca)
    }
}

fn holding(certificates: &Certificates) -> impl Fn(&mut NetConfig) {
    move |config| config.certificates = Some(certificates.clone())
}

#[test]
fn nodes_with_a_secret_encrypt_unless_one_says_never_and_always_takes_nothing_less() {
    use Encryption::{Always, Auto, Never};
    let outcome = |client, server| {
        is_readable(with("s", client), with("s", server)).map_err(|error| error.to_string())
    };
    for (client, server) in [(Auto, Auto), (Auto, Always), (Always, Auto), (Always, Always)] {
        assert_eq!(outcome(client, server), Ok(false), "{client:?} {server:?}");
    }
    for (client, server) in [(Auto, Never), (Never, Auto), (Never, Never)] {
        assert_eq!(outcome(client, server), Ok(true), "{client:?} {server:?}");
    }
    assert_mentions(outcome(Always, Never).unwrap_err(), "--encryption never");
    assert_mentions(outcome(Never, Always).unwrap_err(), "it takes only TLS");
    assert_mentions(is_readable(|_| {}, with("s", Always)).unwrap_err(), "it takes only TLS");
}

#[test]
fn a_wrong_secret_is_named_whether_tls_begins_at_once_or_after_an_offer() {
    for client in [
        with("wrong", Encryption::Auto),
        with("wrong", Encryption::Always),
        with("", Encryption::Always),
    ] {
        let error = is_readable(client, with("right", Encryption::Auto)).unwrap_err();
        assert!(
            matches!(
                error,
                NetError::Login { cause: LoginFailure::Sasl(SaslError::WrongSecret), .. }
            ),
            "{error}"
        );
    }
}

#[test]
fn a_node_that_must_encrypt_neither_answers_nor_dials_a_peer_that_does_not() {
    let (server, mut peer) = (echo(with("s", Encryption::Always)), Mock::new());
    peer.request(server.id(), b"x");
    expect_closed(peer.connection(server.id()));
    assert_eq!(server.stats().connections_dialled, 0);
}

#[test]
fn a_peer_that_never_answers_the_greeting_is_given_up_with_the_same_hint() {
    let client = connections(|config| {
        with("s", Encryption::Always)(config);
        config.connect_timeout = Duration::from_millis(200);
    });
    let silent = Mock::new();
    assert_mentions(
        client.send_message_reliably_sync(silent.id(), "x").unwrap_err(),
        "--encryption never",
    );
}

#[test]
fn messages_of_every_size_pass_at_once_and_a_flipped_bit_fails_them() {
    let (client, server) =
        (connections(with("s", Encryption::Auto)), echo(with("s", Encryption::Auto)));
    let relay = Relay::to(server.id());
    let sizes = [0, 1, 16_383, 16_384, 16_385, 100_000, 300_000, 9 * MIB].repeat(3);
    let send = |size: usize| client.send_message_reliably(relay.id(), noise(size as u64, size));
    for (status, &size) in Vec::from_iter(sizes.iter().copied().map(send)).into_iter().zip(&sizes) {
        assert!(status.wait().unwrap() == noise(size as u64, size));
    }
    relay.flip(BACK, 500);
    assert!(send(1000).wait().unwrap_err().is_retryable());
}

#[test]
fn both_sides_check_certificates_and_say_what_is_wrong_with_one() {
    let (ca, other) = (Authority::new(), Authority::new());
    let (good, expired, mut foreign) =
        (ca.issue("good", 4000), ca.issue("old", 2001), other.issue("far", 4000));
    foreign.authority.clone_from(&good.authority);
    assert!(!is_readable(holding(&good), holding(&good)).unwrap());
    let failure = |client, server| is_readable(holding(client), holding(server)).unwrap_err();
    assert_mentions(failure(&good, &expired), "the peer's certificate has expired");
    assert_mentions(failure(&expired, &good), "our certificate has expired");
    assert_mentions(failure(&good, &foreign), "the peer's certificate is not signed by the CA");
    assert_mentions(failure(&foreign, &good), "our certificate is not signed by the CA");
    assert_mentions(
        is_readable(with("s", Encryption::Auto), holding(&good)).unwrap_err(),
        "our certificate is missing",
    );
    assert_mentions(is_readable(|_| {}, holding(&good)).unwrap_err(), "it takes only TLS");
}

#[test]
fn a_file_that_cannot_be_used_is_named_and_one_saved_on_windows_can() {
    let ca = Authority::new();
    let (good, other) = (ca.issue("good", 4000), ca.issue("other", 4000));
    let start = |change: &dyn Fn(&mut Certificates)| {
        let mut config = NetConfig::default();
        change(config.certificates.insert(good.clone()));
        ConnectionManager::start(config).map(drop).map_err(|error| error.to_string())
    };
    assert_mentions(
        start(&|files| files.key = other.key.clone()).unwrap_err(),
        "not the certificate's key",
    );
    assert_mentions(
        start(&|files| files.chain = good.key.clone()).unwrap_err(),
        "good.key\" as this node's certificate",
    );
    assert_mentions(
        start(&|files| files.authority = "missing".into()).unwrap_err(),
        "as the CA's certificate: No such file",
    );
    for path in [&good.chain, &good.key, &good.authority] {
        fs::write(
            path,
            format!("\u{feff}{}", fs::read_to_string(path).unwrap().replace('\n', "\r\n")),
        )
        .unwrap();
    }
    assert_eq!(start(&|_| {}), Ok(()));
}

#[test]
fn a_handshake_that_is_cut_is_retryable_and_blames_no_setting() {
    for (way, count) in [(FORTH, 200), (BACK, 50), (FORTH, 1700)] {
        let (client, server) =
            (connections(with("s", Encryption::Auto)), echo(with("s", Encryption::Auto)));
        let relay = Relay::to(server.id());
        relay.cut(way, count);
        let error = client.send_message_reliably_sync(relay.id(), noise(1, 5000)).unwrap_err();
        assert!(error.is_retryable() && !error.to_string().contains("encryption"), "{error}");
    }
}
