//! The secret that the nodes of a cluster share.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{error, fmt, fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};

/// A shared secret. It never appears in `Debug` output.
#[derive(Clone)]
pub struct Secret(Arc<str>);

/// Why there is no usable [`Secret`].
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum SecretError {
    /// It has no text.
    Empty,
    /// Its file cannot be read as UTF-8 text.
    #[non_exhaustive]
    Unreadable { path: PathBuf, cause: Arc<io::Error> },
}

impl fmt::Display for SecretError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("the secret is empty"),
            Self::Unreadable { path, cause } => {
                write!(f, "cannot read the secret file {path:?} as UTF-8 text: {cause}")
            }
        }
    }
}

impl error::Error for SecretError {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        if let Self::Unreadable { cause, .. } = self { Some(&**cause) } else { None }
    }
}

/// Spark's password is the secret in Base64, which its releases lay out in two ways.
#[derive(Clone, Copy)]
pub(super) enum PasswordForm {
    OneLine,
    Wrapped,
}

impl Secret {
    /// Exactly this text.
    pub fn new(secret: impl AsRef<str>) -> Result<Self, SecretError> {
        match secret.as_ref() {
            "" => Err(SecretError::Empty),
            secret => Ok(Self(secret.into())),
        }
    }

    /// The text of a file, without what editors add: a byte order mark, and a final LF or CRLF.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, SecretError> {
        let path = path.as_ref();
        let text = fs::read_to_string(path)
            .map_err(|cause| SecretError::Unreadable { path: path.into(), cause: cause.into() })?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
        let secret = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text);
        if secret.ends_with(char::is_whitespace) {
            log::warn!(
                "the secret in {path:?} ends in a space or a blank line, which counts as part of it"
            );
        }
        Self::new(secret)
    }

    #[cfg(feature = "tls")]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    pub(super) fn password(&self, form: PasswordForm) -> Vec<u8> {
        let line = BASE64_STANDARD.encode(self.0.as_bytes()).into_bytes();
        match form {
            PasswordForm::OneLine => line,
            PasswordForm::Wrapped => line.chunks(76).collect::<Vec<_>>().join(&b'\n'),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
