//! Decides whether two peers belong together. No I/O, no clock.
//!
//! Each side proves the token over both sides' nonces, so a recorded handshake is useless. On an
//! encrypted channel the proofs also cover the channel binding, so a relay cannot pass them on.
//! Neither side names the job before it has checked the other's token.

use prost::Message as _;

use crate::secret::random_bytes;
use crate::setting::{ENCRYPT, JOB_NAME, RDMA_TCP, TOKEN_FILE};
use crate::{Disconnect, Options, Secret, TransportKind};
use wire::step::Kind;
use wire::{Admission, Challenge, Greeting, Introduction, Proof, Step, Term, Welcome};

mod wire {
    include!("../../proto/generated.rs");
}

const VERSION: u32 = 7;
/// The roles that go into a proof, so that one side's proof cannot serve as the other side's.
const DIALLER: u8 = 1;
const LISTENER: u8 = 2;
/// The longest name in a handshake message.
const MAX_NAME_CHARS: usize = 200;

/// One side of the exchange that opens a connection: greeting and challenge, proof and welcome,
/// introduction and admission.
pub(crate) struct Handshake {
    expecting: Expecting,
    /// The bytes of the greeting and the challenge, and the channel binding if there is one. Both
    /// sides prove the token over them.
    transcript: Vec<u8>,
    peer_incarnation: u64,
    is_encrypted: bool,
    /// Whether the dialler refuses a listener that is open to all, even with only a default token.
    needs_proof: bool,
    /// Whether both sides have proved the same token.
    is_authenticated: bool,
}

/// The message that a [`Handshake`] must receive next.
enum Expecting {
    Greeting { requires_encryption: Option<bool> },
    Challenge,
    Proof,
    Welcome,
    Introduction,
    Admission,
}

/// What the connection must do after a handshake message.
pub(crate) enum HandshakeOutcome {
    /// Send the reply, and wait for the peer's next message.
    Continue { reply: Vec<u8> },
    /// Send the reply, which the peer needs before it can trust this side. Then trust the peer.
    SendAndTrust { reply: Vec<u8> },
    /// Trust the peer, and then send the reply. The rest of the handshake then takes the same path as
    /// later messages, so a connection that cannot carry them never opens.
    TrustAndSend { reply: Vec<u8> },
    /// Send the reply, if any. The connection is open.
    Done {
        reply: Option<Vec<u8>>,
        peer_incarnation: u64,
        /// Whether both sides proved the same token.
        is_authenticated: bool,
    },
    /// Send the reply, then close.
    Refuse { reply: Vec<u8>, reason: String },
}

impl Handshake {
    /// Starts the dialler's side, and returns it with the first head to send. `was_authenticated`
    /// says that an earlier listener at this address has proved the token.
    pub fn dial(options: &Options, was_authenticated: bool) -> (Self, Vec<u8>) {
        let greeting = encode(Kind::Greeting(Greeting {
            version: VERSION,
            service: shorten(&options.service),
            nonce: random_bytes::<32>().into(),
            incarnation: options.incarnation,
            transport: options.transport.name().into(),
        }));
        let handshake = Self::new(Expecting::Challenge, greeting.clone());
        (Self { needs_proof: was_authenticated, ..handshake }, greeting)
    }

    /// Starts the listener's side. See [`Transport::requires_encryption`](crate::Transport).
    pub fn listen(requires_encryption: Option<bool>) -> Self {
        Self::new(Expecting::Greeting { requires_encryption }, Vec::new())
    }

    fn new(expecting: Expecting, transcript: Vec<u8>) -> Self {
        Self {
            expecting,
            transcript,
            peer_incarnation: 0,
            is_encrypted: false,
            needs_proof: false,
            is_authenticated: false,
        }
    }

    pub fn awaits_introduction(&self) -> bool {
        matches!(self.expecting, Expecting::Introduction)
    }

    /// Takes the peer's next message, and the channel binding if the channel is encrypted.
    pub fn handle(
        &mut self,
        head: &[u8],
        binding: Option<[u8; 32]>,
        options: &Options,
    ) -> Result<HandshakeOutcome, Disconnect> {
        let step = Step::decode(head).ok().and_then(|step| step.kind);
        match (&self.expecting, step) {
            (&Expecting::Greeting { requires_encryption }, Some(Kind::Greeting(greeting))) => {
                let problem = greeting_problem(&greeting, options)
                    .or_else(|| encryption_problem(requires_encryption, binding.is_some()));
                if let Some(problem) = problem {
                    return Ok(refuse(problem));
                }
                let nonce = random_bytes::<32>().into();
                let reply =
                    encode(Kind::Challenge(Challenge { nonce, incarnation: options.incarnation }));
                self.transcript.extend(head);
                self.finish_transcript(&reply, binding);
                self.peer_incarnation = greeting.incarnation;
                self.expecting = Expecting::Proof;
                Ok(HandshakeOutcome::Continue { reply })
            }
            (Expecting::Challenge, Some(Kind::Challenge(challenge))) => {
                self.finish_transcript(head, binding);
                self.peer_incarnation = challenge.incarnation;
                self.expecting = Expecting::Welcome;
                let mac = self.proof(DIALLER, options);
                let proof = Proof { mac, is_default: has_default_token(options) };
                Ok(HandshakeOutcome::Continue { reply: encode(Kind::Proof(proof)) })
            }
            (Expecting::Proof, Some(Kind::Proof(proof))) => Ok(self.check_dialler(&proof, options)),
            (Expecting::Welcome, Some(Kind::Welcome(welcome))) => {
                self.check_listener(&welcome, options)
            }
            (Expecting::Introduction, Some(Kind::Introduction(introduction))) => {
                Ok(match introduction_problem(&introduction, options) {
                    Some(problem) => refuse(problem),
                    None => self.done(Some(encode(Kind::Admission(Admission {})))),
                })
            }
            (Expecting::Admission, Some(Kind::Admission(_))) => Ok(self.done(None)),
            (
                Expecting::Challenge | Expecting::Welcome | Expecting::Admission,
                Some(Kind::Refusal(reason)),
            ) => Err(Disconnect::Refused(reason.replace(char::is_control, " "))),
            _ => Err(Disconnect::Protocol("an unexpected message in the handshake".into())),
        }
    }

    fn finish_transcript(&mut self, challenge: &[u8], binding: Option<[u8; 32]>) {
        self.is_encrypted = binding.is_some();
        self.transcript.extend(challenge);
        // The last byte keeps a relay from passing a binding off as the end of a challenge.
        self.transcript.extend(binding.iter().flatten().chain(&[u8::from(self.is_encrypted)]));
    }

    /// Checks the dialler's proof, and answers it with the listener's.
    fn check_dialler(&mut self, proof: &Proof, options: &Options) -> HandshakeOutcome {
        self.is_authenticated = self.is_valid_proof(DIALLER, &proof.mac, options);
        if !self.is_authenticated
            && let Some(problem) = token_problem(proof, self.is_encrypted, options)
        {
            return refuse(wrong_token(problem));
        }
        let mac = if self.is_authenticated { self.proof(LISTENER, options) } else { Vec::new() };
        self.expecting = Expecting::Introduction;
        HandshakeOutcome::SendAndTrust { reply: encode(Kind::Welcome(Welcome { mac })) }
    }

    /// Checks the listener's proof, and answers it with the job and the terms.
    fn check_listener(
        &mut self,
        welcome: &Welcome,
        options: &Options,
    ) -> Result<HandshakeOutcome, Disconnect> {
        self.is_authenticated = self.is_valid_proof(LISTENER, &welcome.mac, options);
        let needs_no_token = options.secret.as_ref().is_none_or(Secret::is_default);
        let is_open_listener = welcome.mac.is_empty() && needs_no_token;
        if !self.is_authenticated && !is_open_listener {
            let problem = "the listener did not prove that it has the same token";
            return Err(Disconnect::Refused(wrong_token(problem)));
        }
        if !self.is_authenticated && self.needs_proof {
            let reason = "the token is wrong: the listener no longer proves it; \
                          check whose process has the port now";
            return Err(Disconnect::Refused(reason.into()));
        }
        self.expecting = Expecting::Admission;
        let (job, terms) = (shorten(&options.job), options.terms.iter().map(term).collect());
        let reply = encode(Kind::Introduction(Introduction { job, terms }));
        Ok(HandshakeOutcome::TrustAndSend { reply })
    }

    fn done(&self, reply: Option<Vec<u8>>) -> HandshakeOutcome {
        let Self { peer_incarnation, is_authenticated, .. } = *self;
        HandshakeOutcome::Done { reply, peer_incarnation, is_authenticated }
    }

    /// The proof of the token for the side with this role. It is empty if there is no token.
    fn proof(&self, role: u8, options: &Options) -> Vec<u8> {
        match &options.secret {
            Some(secret) => secret.prove(role, &self.transcript).as_bytes().to_vec(),
            None => Vec::new(),
        }
    }

    fn is_valid_proof(&self, role: u8, mac: &[u8], options: &Options) -> bool {
        match &options.secret {
            // `Hash` compares in constant time.
            Some(secret) => secret.prove(role, &self.transcript) == *mac,
            None => false,
        }
    }
}

/// Why the listener refuses a greeting's version, service or transport, if it does.
fn greeting_problem(greeting: &Greeting, options: &Options) -> Option<String> {
    let (service, transport) = (shorten(&options.service), options.transport.name());
    // RDMA connections begin over TCP, so only those two back ends can reach each other's ports.
    let is_rdma = |name: &str| name == TransportKind::Rdma.to_string();
    if greeting.version != VERSION {
        Some(format!(
            "the listener speaks protocol version {VERSION} and the dialler {}; run one release on both",
            greeting.version
        ))
    } else if greeting.service != service {
        let theirs = shorten(&greeting.service);
        Some(format!("the port serves {service:?}, not {theirs:?}; check the address"))
    } else if is_rdma(&greeting.transport) != is_rdma(transport) {
        Some(format!(
            "the listener uses {transport} and the dialler {}; give both the same {RDMA_TCP}",
            shorten(&greeting.transport).escape_debug()
        ))
    } else {
        None
    }
}

fn encryption_problem(requires_encryption: Option<bool>, is_encrypted: bool) -> Option<String> {
    let (encrypting, other) = match (requires_encryption?, is_encrypted) {
        (true, false) => ("listener", "dialler"),
        (false, true) => ("dialler", "listener"),
        _ => return None,
    };
    Some(format!(
        "the {encrypting} encrypts and the {other} does not; set {ENCRYPT} to on for both, or to off for both"
    ))
}

/// Why the listener refuses a dialler's job or terms, if it does.
fn introduction_problem(introduction: &Introduction, options: &Options) -> Option<String> {
    let own_job = shorten(&options.job);
    if introduction.job != own_job {
        return Some(format!(
            "the listener belongs to job {own_job:?}, not {:?}; check the address and {JOB_NAME}",
            shorten(&introduction.job)
        ));
    }
    options.terms.iter().map(term).find_map(|Term { name, value }| {
        let theirs =
            introduction.terms.iter().find(|term| term.name == name && term.value != value)?;
        Some(format!(
            "the listener has {name} {value} and the dialler {name} {}; give both the same",
            shorten(&theirs.value).escape_debug()
        ))
    })
}

fn has_default_token(options: &Options) -> bool {
    options.secret.as_ref().is_some_and(Secret::is_default)
}

/// Why the listener refuses a dialler that has not proved its token. `None` if the listener is
/// open to all and the dialler accepts that.
fn token_problem(proof: &Proof, is_encrypted: bool, options: &Options) -> Option<&'static str> {
    let is_open = options.secret.is_none() || (has_default_token(options) && options.insecure);
    if is_open {
        let dialler_requires_token = !proof.mac.is_empty() && !proof.is_default;
        dialler_requires_token.then_some("the dialler has a token and the listener none")
    } else if proof.mac.is_empty() {
        Some("the listener asks for a token and the dialler has none")
    } else if proof.is_default && !has_default_token(options) {
        Some("the listener asks for a token and the dialler has only its default one")
    } else if is_encrypted {
        Some("the tokens differ, or a relay between the two sides decrypts their traffic")
    } else {
        Some("the tokens differ")
    }
}

fn encode(kind: Kind) -> Vec<u8> {
    Step { kind: Some(kind) }.encode_to_vec()
}

fn refuse(reason: String) -> HandshakeOutcome {
    HandshakeOutcome::Refuse { reply: encode(Kind::Refusal(reason.clone())), reason }
}

/// The reason for a refusal over the token, with its remedy.
fn wrong_token(problem: &str) -> String {
    format!(
        "the token is wrong: {problem}; give both sides the same OUTRIGGER_TOKEN or {TOKEN_FILE} \
         (each Unix user has a different default token)"
    )
}

fn term((name, value): (&String, &String)) -> Term {
    Term { name: shorten(name), value: shorten(value) }
}

/// Shortens a name to `MAX_NAME_CHARS`, so that it fits a head. A long name ends in its hash, so
/// different names stay different.
fn shorten(name: &str) -> String {
    if name.chars().count() <= MAX_NAME_CHARS {
        return name.to_owned();
    }
    let digest = blake3::hash(name.as_bytes()).to_hex();
    name.chars().take(MAX_NAME_CHARS - digest.len()).chain(digest.chars()).collect()
}

#[cfg(test)]
mod tests;
