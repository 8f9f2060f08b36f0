//! The tokens of a login, and the digests in them.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use subtle::ConstantTimeEq;

use super::directives::{Directives, quote};
use super::secret::PasswordForm;
use super::{SaslError, Secret};

/// `sparkSaslUser` in Base64.
const USER: &str = "c3BhcmtTYXNsVXNlcg==";
const REALM: &str = "default";
const URI: &str = "null/default";
const COUNT: &str = "00000001";

/// 240 bits from the operating system, as text.
pub fn fresh_nonce() -> String {
    let mut random = [0; 30];
    getrandom::fill(&mut random).expect("the operating system supplies random bytes");
    BASE64_STANDARD.encode(random)
}

/// The server's first token.
pub fn challenge(nonce: &str) -> Vec<u8> {
    format!(r#"realm="{REALM}",nonce={},qop="auth",charset=utf-8,algorithm=md5-sess"#, quote(nonce))
        .into()
}

/// The same with an offer that [`verify`] will refuse. A client that wants encryption would otherwise
/// give up by itself, and could not be told what to use instead.
#[cfg(feature = "shuffle-service")]
pub(crate) fn challenge_offering_encryption(nonce: &str) -> Vec<u8> {
    format!(r#"realm="{REALM}",nonce={},qop="auth-conf,auth",charset=utf-8,cipher="3des",algorithm=md5-sess"#, quote(nonce)).into()
}

/// The nonce that a challenge carries.
pub fn challenge_nonce(challenge: &[u8]) -> Result<String, SaslError> {
    Directives::parse(challenge)?.one("nonce").map(str::to_owned)
}

/// The client's answer to `challenge`, and what the server must say in return.
pub fn respond(
    secret: &Secret,
    challenge: &[u8],
    cnonce: &str,
) -> Result<(Vec<u8>, ExpectedProof), SaslError> {
    let challenge = Directives::parse(challenge)?;
    let nonce = challenge.one("nonce")?;
    let protections = challenge.one_or("qop", "auth")?;
    let offers = |wanted| protections.split(',').any(|offered| offered.trim() == wanted);
    if !offers("auth") {
        return Err(SaslError::NoCommonProtection);
    }
    // The releases that offer encryption are the ones that wrap the password.
    let form = if offers("auth-conf") { PasswordForm::Wrapped } else { PasswordForm::OneLine };
    let digests = Digests::new(&secret.password(form), nonce, cnonce);
    let token = format!(
        r#"charset=utf-8,username="{USER}",realm="{REALM}",nonce={},nc={COUNT},cnonce={},digest-uri="{URI}",maxbuf=65536,response={},qop=auth"#,
        quote(nonce),
        quote(cnonce),
        digests.response,
    );
    Ok((token.into(), ExpectedProof(digests.proof)))
}

/// Checks a client's answer to the challenge that carried `nonce`. Returns the server's last token.
pub fn verify(secret: &Secret, nonce: &str, response: &[u8]) -> Result<Vec<u8>, SaslError> {
    let response = Directives::parse(response)?;
    for (name, expected) in
        [("username", USER), ("realm", REALM), ("nonce", nonce), ("nc", COUNT), ("digest-uri", URI)]
    {
        if response.one(name)? != expected {
            return Err(SaslError::Mismatch(name));
        }
    }
    if response.one_or("qop", "auth")? != "auth" {
        return Err(SaslError::NoCommonProtection);
    }
    let cnonce = response.one("cnonce")?;
    let claimed = response.one("response")?;
    [PasswordForm::OneLine, PasswordForm::Wrapped]
        .map(|form| Digests::new(&secret.password(form), nonce, cnonce))
        .into_iter()
        .find(|digests| same(&digests.response, claimed))
        .map(|digests| format!("rspauth={}", digests.proof).into())
        .ok_or(SaslError::WrongSecret)
}

/// What only a server with the same secret can say.
pub struct ExpectedProof(String);

impl fmt::Debug for ExpectedProof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ExpectedProof(..)")
    }
}

impl ExpectedProof {
    /// Checks the server's last token.
    pub fn check(&self, token: &[u8]) -> Result<(), SaslError> {
        same(&self.0, Directives::parse(token)?.one("rspauth")?)
            .then_some(())
            .ok_or(SaslError::WrongSecret)
    }
}

struct Digests {
    response: String,
    proof: String,
}

impl Digests {
    /// RFC 2831, sections 2.1.2.1 and 2.1.3.
    fn new(password: &[u8], nonce: &str, cnonce: &str) -> Self {
        let credentials =
            Md5::new().chain_update(format!("{USER}:{REALM}:")).chain_update(password).finalize();
        let session = hex_md5([&credentials[..], format!(":{nonce}:{cnonce}").as_bytes()].concat());
        let digest = |method| {
            let request = hex_md5(format!("{method}:{URI}"));
            hex_md5(format!("{session}:{nonce}:{COUNT}:{cnonce}:auth:{request}"))
        };
        Self { response: digest("AUTHENTICATE"), proof: digest("") }
    }
}

fn hex_md5(data: impl AsRef<[u8]>) -> String {
    format!("{:032x}", u128::from_be_bytes(Md5::digest(data).into()))
}

fn same(ours: &str, theirs: &str) -> bool {
    ours.as_bytes().ct_eq(theirs.as_bytes()).into()
}
