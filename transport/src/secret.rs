//! The shared token, and proofs of holding it.

use std::fmt;

/// The `role` with which tokens are derived. The two sides of a handshake use the roles 1 and 2.
const DERIVED: u8 = 3;

/// A token that every process of a job holds. It is proved by challenge, and never sent.
///
/// Whoever records a handshake can try guesses against it, so use a long random token.
///
/// ```
/// use outrigger_transport::Secret;
///
/// let token = Secret::random_token();
/// let for_metrics = Secret::new(&token).derive_token("metrics");
/// assert!(Secret::new(&token).has_derived("metrics", for_metrics.as_bytes()));
/// assert!(!Secret::random().has_derived("metrics", for_metrics.as_bytes()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Secret {
    key: [u8; 32],
    is_default: bool,
}

impl Secret {
    /// The secret for a token.
    pub fn new(token: impl AsRef<[u8]>) -> Self {
        let key = blake3::derive_key("outrigger 2026-12 handshake token", token.as_ref());
        Self { key, is_default: false }
    }

    /// The secret for a token that the user did not choose, and that other hosts may not hold.
    ///
    /// A server with such a secret stays on loopback, unless it is
    /// [`insecure`](crate::Options::insecure), and then it admits peers without a token too. A link
    /// with such a secret also connects to a server that asks for no token, and logs a warning.
    pub fn by_default(token: impl AsRef<[u8]>) -> Self {
        Self { is_default: true, ..Self::new(token) }
    }

    /// Whether this secret was made with [`by_default`](Self::by_default).
    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// A secret that only its clones share.
    pub fn random() -> Self {
        Self { key: random_bytes(), is_default: false }
    }

    /// A fresh token of 64 hexadecimal digits, to hand to other processes.
    pub fn random_token() -> String {
        blake3::Hash::from_bytes(random_bytes()).to_string()
    }

    /// A token for one less privileged `purpose`, in 64 hexadecimal digits. It may travel in the
    /// clear: it opens nothing else, and this secret cannot be worked out from it.
    pub fn derive_token(&self, purpose: &str) -> String {
        self.prove(DERIVED, purpose.as_bytes()).to_string()
    }

    /// Whether `token` is the derived token for `purpose`. The comparison takes constant time.
    pub fn has_derived(&self, purpose: &str, token: &[u8]) -> bool {
        let expected = self.prove(DERIVED, purpose.as_bytes());
        blake3::Hash::from_hex(token).is_ok_and(|given| given == expected)
    }

    /// A keyed hash of `transcript`. `role` keeps one side's proof from serving as the other
    /// side's.
    pub(crate) fn prove(&self, role: u8, transcript: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.key).update(&[role]).update(transcript).finalize()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel supplies random bytes");
    bytes
}
