//! Decides whether two peers belong together. No I/O, no clock.
//!
//! Each side proves the token over both sides' nonces, so a recorded handshake is useless. The
//! dialler proves first, and learns nothing about the job before it has.

use prost::Message as _;

use crate::secret::random_bytes;
use crate::setting::{JOB_NAME, TOKEN_FILE};
use crate::{Disconnect, Options, Secret};
use wire::step::Kind;
use wire::{Challenge, Greeting, Proof, Step, Term, Welcome};

mod wire {
    include!("../proto/generated.rs");
}

const VERSION: u32 = 5;
/// The roles that go into a proof, so that one side's proof cannot serve as the other side's.
const DIALLER: u8 = 1;
const LISTENER: u8 = 2;
/// The longest name in a greeting.
const MAX_NAME_CHARS: usize = 200;

/// One side of the exchange that opens a connection: greeting, challenge, proof and welcome.
pub(crate) struct Handshake {
    expecting: Expecting,
    /// The bytes of the greeting and the challenge, over which both sides prove the token.
    transcript: Vec<u8>,
    peer_incarnation: u64,
}

/// The message that a [`Handshake`] must receive next.
enum Expecting {
    Greeting,
    Challenge,
    Proof { greeting: Greeting },
    Welcome,
}

/// What the connection must do after a handshake message.
pub(crate) enum HandshakeOutcome {
    /// Send the reply, and wait for the peer's next message.
    Continue { reply: Vec<u8> },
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
    /// Starts the dialler's side, and returns it with the first head to send.
    pub fn dial(options: &Options) -> (Self, Vec<u8>) {
        let greeting = encode(Kind::Greeting(Greeting {
            version: VERSION,
            service: shorten(&options.service),
            job: shorten(&options.job),
            nonce: random_bytes::<32>().into(),
            incarnation: options.incarnation,
            terms: options.terms.iter().map(term).collect(),
        }));
        let transcript = greeting.clone();
        (Self { expecting: Expecting::Challenge, transcript, peer_incarnation: 0 }, greeting)
    }

    /// Starts the listener's side.
    pub fn listen() -> Self {
        Self { expecting: Expecting::Greeting, transcript: Vec::new(), peer_incarnation: 0 }
    }

    pub fn handle(
        &mut self,
        head: &[u8],
        options: &Options,
    ) -> Result<HandshakeOutcome, Disconnect> {
        let step = Step::decode(head).ok().and_then(|step| step.kind);
        match (&self.expecting, step) {
            (Expecting::Greeting, Some(Kind::Greeting(greeting))) => {
                self.transcript.extend(head);
                Ok(self.challenge(greeting, options))
            }
            (Expecting::Challenge, Some(Kind::Challenge(challenge))) => {
                self.transcript.extend(head);
                self.peer_incarnation = challenge.incarnation;
                self.expecting = Expecting::Welcome;
                let mac = self.proof(DIALLER, options);
                let proof = Proof { mac, is_default: has_default_token(options) };
                Ok(HandshakeOutcome::Continue { reply: encode(Kind::Proof(proof)) })
            }
            (Expecting::Proof { greeting }, Some(Kind::Proof(proof))) => {
                Ok(self.check_dialler(greeting, &proof, options))
            }
            (Expecting::Welcome, Some(Kind::Welcome(welcome))) => {
                let is_authenticated = self.is_valid_proof(LISTENER, &welcome.mac, options);
                let needs_no_token = options.secret.as_ref().is_none_or(Secret::is_default);
                let is_open_listener = welcome.mac.is_empty() && needs_no_token;
                if !is_authenticated && !is_open_listener {
                    let problem = "the listener did not prove that it has the same token";
                    return Err(Disconnect::Refused(wrong_token(problem)));
                }
                let peer_incarnation = self.peer_incarnation;
                Ok(HandshakeOutcome::Done { reply: None, peer_incarnation, is_authenticated })
            }
            (Expecting::Challenge | Expecting::Welcome, Some(Kind::Refusal(reason))) => {
                Err(Disconnect::Refused(reason.replace(char::is_control, " ")))
            }
            _ => Err(Disconnect::Protocol("an unexpected message in the handshake".into())),
        }
    }

    /// Checks the version and the service of a greeting, and answers it with a challenge.
    fn challenge(&mut self, greeting: Greeting, options: &Options) -> HandshakeOutcome {
        if greeting.version != VERSION {
            return refuse(format!(
                "the listener speaks protocol version {VERSION} and the dialler {}; run one release on both",
                greeting.version
            ));
        }
        let service = shorten(&options.service);
        if greeting.service != service {
            return refuse(format!(
                "the port serves {service:?}, not {:?}; check the address",
                shorten(&greeting.service)
            ));
        }
        let challenge =
            Challenge { nonce: random_bytes::<32>().into(), incarnation: options.incarnation };
        let reply = encode(Kind::Challenge(challenge));
        self.transcript.extend(&reply);
        self.peer_incarnation = greeting.incarnation;
        self.expecting = Expecting::Proof { greeting };
        HandshakeOutcome::Continue { reply }
    }

    /// Checks the dialler's proof, and only then its job and terms.
    fn check_dialler(
        &self,
        greeting: &Greeting,
        proof: &Proof,
        options: &Options,
    ) -> HandshakeOutcome {
        let is_authenticated = self.is_valid_proof(DIALLER, &proof.mac, options);
        if !is_authenticated && let Some(problem) = token_problem(proof, options) {
            return refuse(wrong_token(problem));
        }
        let own_job = shorten(&options.job);
        if greeting.job != own_job {
            return refuse(format!(
                "the listener belongs to job {own_job:?}, not {:?}; check the address and {JOB_NAME}",
                shorten(&greeting.job)
            ));
        }
        for Term { name, value } in options.terms.iter().map(term) {
            let theirs =
                greeting.terms.iter().find(|term| term.name == name && term.value != value);
            if let Some(theirs) = theirs {
                return refuse(format!(
                    "the listener has {name} {value} and the dialler {name} {}; give both the same",
                    shorten(&theirs.value).escape_debug()
                ));
            }
        }
        let mac = if is_authenticated { self.proof(LISTENER, options) } else { Vec::new() };
        let reply = Some(encode(Kind::Welcome(Welcome { mac })));
        HandshakeOutcome::Done { reply, peer_incarnation: self.peer_incarnation, is_authenticated }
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

fn has_default_token(options: &Options) -> bool {
    options.secret.as_ref().is_some_and(Secret::is_default)
}

/// Why the listener refuses a dialler that has not proved its token. `None` if the listener is
/// open to all and the dialler accepts that.
fn token_problem(proof: &Proof, options: &Options) -> Option<&'static str> {
    let is_open = options.secret.is_none() || (has_default_token(options) && options.insecure);
    if is_open {
        let dialler_requires_token = !proof.mac.is_empty() && !proof.is_default;
        dialler_requires_token.then_some("the dialler has a token and the listener none")
    } else if proof.mac.is_empty() {
        Some("the listener asks for a token and the dialler has none")
    } else if proof.is_default && !has_default_token(options) {
        Some("the listener asks for a token and the dialler has only its default one")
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
mod tests {
    use super::*;
    use crate::TransportKind;

    fn options(service: &str, job: &str, token: Option<&str>) -> Options {
        let mut options = Options::new(TransportKind::Tcp.open().unwrap(), service);
        options.job = job.into();
        options.secret = token.map(Secret::new);
        options
    }

    /// Every head that was sent, or the refusal as the dialler sees it.
    fn run_handshake(dialling: &Options, listening: &Options) -> Result<Vec<Vec<u8>>, String> {
        let (dialler, greeting) = Handshake::dial(dialling);
        let mut sides = [(Handshake::listen(), listening), (dialler, dialling)];
        let mut heads = vec![greeting];
        loop {
            let (side, options) = &mut sides[(heads.len() - 1) % 2];
            match side.handle(heads.last().unwrap(), options).map_err(|cause| cause.to_string())? {
                HandshakeOutcome::Continue { reply }
                | HandshakeOutcome::Refuse { reply, .. }
                | HandshakeOutcome::Done { reply: Some(reply), .. } => heads.push(reply),
                HandshakeOutcome::Done { reply: None, peer_incarnation, .. } => {
                    assert_eq!(peer_incarnation, listening.incarnation);
                    return Ok(heads);
                }
            }
        }
    }

    #[test]
    fn each_difference_is_refused_by_name() {
        let listening = options("pserver", "ads", Some("right"));
        assert_eq!(
            run_handshake(&options("pserver", "ads", Some("right")), &listening).unwrap().len(),
            4
        );
        for (dialling, expected) in [
            (options("bench", "ads", Some("right")), r#"serves "pserver", not "bench""#),
            (options("pserver", "news", Some("right")), r#"job "ads", not "news""#),
            (options("pserver", &"\n".repeat(99_999), Some("right")), r#"job "ads", not "\n"#),
            (options("pserver", "news", Some("wrong")), "the tokens differ"),
            (options("pserver", "ads", None), "asks for a token"),
        ] {
            let refusal = run_handshake(&dialling, &listening).unwrap_err();
            assert!(refusal.contains(expected) && refusal.len() < 1000, "{refusal}");
        }
        let refusal = run_handshake(&listening, &options("pserver", "ads", None)).unwrap_err();
        assert!(refusal.contains("the listener none"), "{refusal}");
    }

    #[test]
    fn a_wrong_or_missing_token_is_called_wrong() {
        let with = |token| options("pserver", "", token);
        assert_eq!(
            run_handshake(&with(Some("mine")), &with(Some("yours"))).unwrap_err(),
            "the token is wrong: the tokens differ; give both sides the same OUTRIGGER_TOKEN or \
             token_file (each Unix user has a different default token)"
        );
        for (dialler, listener) in [(None, Some("yours")), (Some("mine"), None)] {
            let refusal = run_handshake(&with(dialler), &with(listener)).unwrap_err();
            assert!(refusal.starts_with("the token is wrong: "), "{refusal}");
        }
    }

    #[test]
    fn a_default_token_keeps_others_out_unless_the_listener_is_insecure() {
        let by_default = |token, insecure| {
            let mut options = options("pserver", "", None);
            (options.secret, options.insecure) = (Some(Secret::by_default(token)), insecure);
            options
        };
        let (mine, yours) = (by_default("mine", false), by_default("yours", false));
        let (none, chosen) = (options("pserver", "", None), options("pserver", "", Some("job")));
        let open = by_default("yours", true);
        for (dialler, listener) in [(&mine, &mine), (&mine, &open), (&none, &open), (&mine, &none)]
        {
            run_handshake(dialler, listener).unwrap();
        }
        for (dialler, listener) in
            [(&mine, &yours), (&none, &yours), (&open, &mine), (&chosen, &open), (&mine, &chosen)]
        {
            assert!(
                run_handshake(dialler, listener).unwrap_err().starts_with("the token is wrong: ")
            );
        }
        let everywhere = "0.0.0.0:7164".parse().unwrap();
        assert!(mine.permit(everywhere).is_err() && open.permit(everywhere).is_ok());
    }

    #[test]
    fn terms_are_compared_where_both_give_them_and_only_after_the_token() {
        let with = |token, terms: &[(&str, &str)]| {
            let mut options = options("pserver", "", Some(token));
            options.terms.extend(terms.iter().map(|&(name, value)| (name.into(), value.into())));
            options
        };
        let listening = with("right", &[("ports", "8"), ("ranks", "2")]);
        assert!(
            run_handshake(&with("right", &[("ports", "8"), ("seed", "1")]), &listening).is_ok()
        );
        let refusal = run_handshake(&with("right", &[("ranks", "3\n")]), &listening).unwrap_err();
        assert!(refusal.contains(r"has ranks 2 and the dialler ranks 3\n;"), "{refusal}");
        let refusal = run_handshake(&with("wrong", &[("ranks", "3")]), &listening).unwrap_err();
        assert!(!refusal.contains("ranks"), "{refusal}");
    }

    #[test]
    fn a_recorded_handshake_convinces_neither_side() {
        let options = options("pserver", "", Some("token"));
        let heads = run_handshake(&options, &options).unwrap();

        let mut listener = Handshake::listen();
        listener.handle(&heads[0], &options).unwrap();
        assert!(matches!(
            listener.handle(&heads[2], &options),
            Ok(HandshakeOutcome::Refuse { .. })
        ));

        let (mut dialler, _) = Handshake::dial(&options);
        dialler.handle(&heads[1], &options).unwrap();
        assert!(matches!(dialler.handle(&heads[3], &options), Err(Disconnect::Refused(_))));
    }
}
