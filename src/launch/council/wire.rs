//! The council's two threads: the chair's, and every node's envoy to it. They end with the process.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use outrigger_transport::blocking::{Client, Server};
use outrigger_transport::{Address, Error, Options, Severity};

use super::News;
use super::chair::{Chair, Moment};
use super::messages::{self, Answer, MAX_BYTES, Report, State};

const CALM: Duration = Duration::from_secs(1);
/// While the node waits for an answer to change.
const URGENT: Duration = Duration::from_millis(50);

pub fn chair(mut server: Server, mut chair: Chair, tell: impl Fn(News)) -> Result<(), Error> {
    server.set_max_body(MAX_BYTES);
    let mut was_done = false;
    loop {
        // Answers leave during this call, so the last ones are out before the chair says so.
        let received = server.receive_within(URGENT)?;
        let moment =
            Moment { now: Instant::now(), is_open: &|id| server.peer_address(id).is_some() };
        if was_done != chair.is_done(&moment) {
            was_done = !was_done;
            tell(News::ChairIsDone(was_done));
        }
        if let Some((id, message)) = received
            && let Some(report) = messages::decode(&message)
        {
            let answer = messages::encode(&chair.handle(id, report, &moment), server.pool())?;
            // A node that reads no answers gets no more.
            let _ = server.send(id, answer);
        }
    }
}

pub struct Envoy {
    pub address: Address,
    pub options: Options,
    pub report: Report,
    pub states: Receiver<State>,
}

impl Envoy {
    pub fn run(mut self, tell: impl Fn(News)) {
        let mut was_warned = false;
        while let Err(error) = self.attend(&tell, &mut was_warned) {
            let is_refused = error.severity() != Severity::Transient;
            if !std::mem::replace(&mut was_warned, true) {
                let cause = match &error {
                    Error::Unreachable { cause, .. } => cause.clone(),
                    Error::Lost { cause, .. } => cause.to_string(),
                    other => other.to_string(),
                };
                tell(News::Unheard(cause));
            }
            if is_refused {
                return tell(News::Refused(error.to_string()));
            }
            thread::sleep(URGENT);
        }
    }

    /// Returns once this node needs no more answers.
    fn attend(&mut self, tell: &impl Fn(News), was_warned: &mut bool) -> Result<(), Error> {
        let mut client = Client::connect(&self.address, &self.options)?;
        client.set_max_body(MAX_BYTES);
        loop {
            if let Some(latest) = self.states.try_iter().last() {
                self.report.state = latest;
            }
            client.send(messages::encode(&self.report, client.pool())?)?;
            let answer: Answer = messages::decode(&client.receive()?).ok_or_else(|| {
                let reason = "its answer makes no sense; run one release everywhere".into();
                Error::Refused { peer: self.address.to_string(), reason }
            })?;
            *was_warned = false;
            self.report.wants_pservers &= answer.pservers.is_none();
            let (may_leave, is_ending) = (answer.may_leave, answer.cause.is_some());
            tell(News::Answer(answer));
            let pause = match () {
                _ if may_leave => return Ok(()),
                _ if is_ending => URGENT,
                _ if self.report.wants_pservers => CALM / 4,
                _ => CALM,
            };
            match self.states.recv_timeout(pause) {
                Ok(state) => self.report.state = state,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }
}
