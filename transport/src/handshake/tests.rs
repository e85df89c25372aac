//! Both sides of the handshake, wired to each other.

use super::*;

fn options(service: &str, job: &str, token: Option<&str>) -> Options {
    let mut options = Options::new(TransportKind::Tcp.open().unwrap(), service);
    options.job = job.into();
    options.secret = token.map(Secret::new);
    options
}

/// Every head that was sent, or the refusal as the dialler sees it.
fn run_handshake(dialling: &Options, listening: &Options) -> Result<Vec<Vec<u8>>, String> {
    let (dialler, greeting) = Handshake::dial(dialling, false);
    let mut sides = [(Handshake::listen(None), listening), (dialler, dialling)];
    let mut heads = vec![greeting];
    loop {
        let (side, options) = &mut sides[(heads.len() - 1) % 2];
        match side
            .handle(heads.last().unwrap(), None, options)
            .map_err(|cause| cause.to_string())?
        {
            HandshakeOutcome::Continue { reply }
            | HandshakeOutcome::SendAndTrust { reply }
            | HandshakeOutcome::TrustAndSend { reply }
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
        6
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
    for (dialler, listener) in [(&mine, &mine), (&mine, &open), (&none, &open), (&mine, &none)] {
        run_handshake(dialler, listener).unwrap();
    }
    for (dialler, listener) in
        [(&mine, &yours), (&none, &yours), (&open, &mine), (&chosen, &open), (&mine, &chosen)]
    {
        assert!(run_handshake(dialler, listener).unwrap_err().starts_with("the token is wrong: "));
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
    assert!(run_handshake(&with("right", &[("ports", "8"), ("seed", "1")]), &listening).is_ok());
    let refusal = run_handshake(&with("right", &[("ranks", "3\n")]), &listening).unwrap_err();
    assert!(refusal.contains(r"has ranks 2 and the dialler ranks 3\n;"), "{refusal}");
    let refusal = run_handshake(&with("wrong", &[("ranks", "3")]), &listening).unwrap_err();
    assert!(!refusal.contains("ranks"), "{refusal}");
}

#[test]
fn a_recorded_handshake_convinces_neither_side() {
    let options = options("pserver", "", Some("token"));
    let heads = run_handshake(&options, &options).unwrap();

    let mut listener = Handshake::listen(None);
    listener.handle(&heads[0], None, &options).unwrap();
    assert!(matches!(
        listener.handle(&heads[2], None, &options),
        Ok(HandshakeOutcome::Refuse { .. })
    ));

    let (mut dialler, _) = Handshake::dial(&options, false);
    dialler.handle(&heads[1], None, &options).unwrap();
    assert!(matches!(dialler.handle(&heads[3], None, &options), Err(Disconnect::Refused(_))));
}

#[test]
fn an_open_listener_in_the_place_of_a_proven_one_is_never_trusted() {
    let (mut dialling, open) = (options("pserver", "ads", None), options("pserver", "ads", None));
    dialling.secret = Some(Secret::by_default("mine"));
    let (dialler, mut head) = Handshake::dial(&dialling, true);
    let mut sides = [(Handshake::listen(None), &open), (dialler, &dialling)];
    for turn in 0..3 {
        let (side, options) = &mut sides[turn % 2];
        head = match side.handle(&head, None, options).unwrap() {
            HandshakeOutcome::Continue { reply } | HandshakeOutcome::SendAndTrust { reply } => {
                reply
            }
            _ => panic!("turn {turn}"),
        };
    }
    let refusal = sides[1].0.handle(&head, None, &dialling).err().unwrap();
    assert!(refusal.to_string().contains("no longer proves it"), "{refusal}");
}
