//! Logging in, by SASL or by Spark's key exchange.

use aws_lc_rs::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::{aead, rand};

use super::ciphers::{Ctr, Gcm, gcm_key, hkdf};
use super::layer::Layer;
use super::{Cipher, ServiceConfig};
use crate::wire::sasl::{self, SaslError, Secret};
use crate::wire::service::{Login, put_bytes};

const KEY_LEN: usize = 16;

pub(super) enum Standing {
    /// There is no secret.
    Open,
    Stranger,
    Challenged {
        app: String,
        nonce: String,
    },
    LoggedIn {
        app: String,
    },
}

/// The answer to a step, and the encryption that begins after it.
pub(super) type Progress = (Vec<u8>, Option<Box<dyn Layer>>);

impl Standing {
    pub fn new(config: &ServiceConfig) -> Self {
        if config.secret.is_some() { Self::Stranger } else { Self::Open }
    }

    pub fn is_admitted(&self) -> bool {
        matches!(self, Self::Open | Self::LoggedIn { .. })
    }

    pub fn authorise(&self, wanted: Option<&str>) -> Result<(), String> {
        match (self, wanted) {
            (Self::LoggedIn { app }, Some(wanted)) if app != wanted => {
                Err(format!("Client for {app} not authorized for application {wanted}."))
            }
            _ if self.is_admitted() => Ok(()),
            _ => Err("this shuffle service needs a login: set spark.authenticate".into()),
        }
    }

    /// After an error the connection must close, or a client that wanted encryption would try again without.
    pub fn step(
        &mut self,
        login: Login<'_>,
        body: &[u8],
        config: &ServiceConfig,
    ) -> Result<Progress, String> {
        let secret = config.secret.as_ref().ok_or(
            "this shuffle service has no secret: give it Spark's, or turn spark.authenticate off",
        )?;
        let (next, progress) = match (&*self, login) {
            (Self::Stranger, Login::KeyExchange { app, salt, ciphertext }) => {
                let (answer, layer) = exchange_keys(secret, config, body, app, salt, ciphertext).map_err(|_| "Authentication failed.")?;
                (Self::LoggedIn { app: app.into() }, (answer, Some(layer)))
            }
            (_, Login::Sasl { .. }) if !config.allows_sasl => return Err("this shuffle service takes only encrypted connections: set spark.network.crypto.enabled".into()),
            (Self::Stranger, Login::Sasl { app, .. }) => {
                let nonce = sasl::fresh_nonce();
                let challenge = sasl::challenge_offering_encryption(&nonce);
                (Self::Challenged { app: app.into(), nonce }, (challenge, None))
            }
            (Self::Challenged { app, nonce }, Login::Sasl { token, .. }) => match sasl::verify(secret, nonce, token) {
                Ok(proof) => (Self::LoggedIn { app: app.clone() }, (proof, None)),
                Err(SaslError::NoCommonProtection) => return Err("SASL's 3DES encryption is not supported: use spark.network.crypto.enabled or spark.ssl.rpc.enabled".into()),
                Err(cause) => return Err(format!("Authentication failed: {cause}")),
            },
            _ => return Err("a step of the login is out of turn".into()),
        };
        *self = next;
        Ok(progress)
    }
}

/// Each side sends an X25519 key, encrypted under a key from the secret and all that has been said.
fn exchange_keys(
    secret: &Secret,
    config: &ServiceConfig,
    request: &[u8],
    app: &str,
    salt: &[u8],
    ciphertext: &[u8],
) -> Result<(Vec<u8>, Box<dyn Layer>), Unspecified> {
    let wrapping = |salt: &[u8], prior: &[u8]| {
        let context = [app.as_bytes(), salt, prior].concat();
        Ok::<_, Unspecified>((
            gcm_key(&hkdf(secret.as_bytes(), salt, &context, KEY_LEN)?)?,
            aead::Aad::from(context),
        ))
    };
    let ((key, context), (nonce, sealed)) =
        (wrapping(salt, &[])?, ciphertext.split_first_chunk().ok_or(Unspecified)?);
    let theirs = key
        .open_in_place(aead::Nonce::from(nonce as &[u8; 12]), context, &mut sealed.to_vec())?
        .to_vec();

    let (own, mut salt, mut nonce) = (
        EphemeralPrivateKey::generate(&X25519, &rand::SystemRandom::new())?,
        [0; KEY_LEN],
        [0; 12],
    );
    rand::fill(&mut salt).and_then(|()| rand::fill(&mut nonce))?;
    let ((key, context), mut sealed) =
        (wrapping(&salt, request)?, own.compute_public_key()?.as_ref().to_vec());
    key.seal_in_place_append_tag(aead::Nonce::from(&nonce), context, &mut sealed)?;
    let mut answer = vec![Login::KEY_EXCHANGE];
    for field in [app.as_bytes(), &salt, &[&nonce[..], &sealed].concat()] {
        put_bytes(&mut answer, field);
    }

    let shared =
        agree_ephemeral(own, UnparsedPublicKey::new(&X25519, theirs), Unspecified, |shared| {
            Ok(shared.to_vec())
        })?;
    let derive = |info: &str| hkdf(&shared, &[request, &answer].concat(), info.as_bytes(), KEY_LEN);
    let key = if config.derives_session_key { derive("derivedKey")? } else { shared.clone() };
    let layer: Box<dyn Layer> = match config.cipher {
        // Spark names the two from the client's side.
        Cipher::Ctr => Box::new(Ctr::new(&key, &derive("outputIv")?, &derive("inputIv")?)?),
        Cipher::Gcm => Box::new(Gcm::new(key)),
    };
    Ok((answer, layer))
}
