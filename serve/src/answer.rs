//! Turns the body of a request for scores into the body of its answer. No sockets, no clock.
//!
//! Records are scored a batch at a time while the body is parsed, so no tree of the JSON is built.

use std::borrow::Cow;
use std::fmt;

use hyper::StatusCode;
use outrigger_trainer::{BadRecord, Prediction, RecordScorer};
use outrigger_transport::Setting;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::options::Options;
use crate::refusal::Refusal;
use crate::snapshot::Snapshot;

const MAX_RECORDS: Setting = Setting("max_records");
/// The most bytes in an answer, which with many classes can be far longer than its request.
const MAX_ANSWER: usize = 16 << 20;
const FORM: &str = r#"{"instances": [{COLUMN: VALUE, ...}, ...]}"#;

/// The body of an answer, and how many records it scores.
pub struct Answer {
    pub body: Vec<u8>,
    pub records: usize,
}

/// The work on one request.
pub struct Scoring<'a, 'model> {
    snapshot: &'a Snapshot,
    scorer: &'a mut RecordScorer<'model>,
    options: &'a Options,
    /// Whether the caller has stopped waiting.
    is_abandoned: &'a dyn Fn() -> bool,
    /// How many records have been read, of which `answer` may not hold the last batch yet.
    records_read: usize,
    answer: Answer,
    /// Why the parser was stopped, if not for the syntax. The parser's own errors hold only text.
    refusal: Option<Refusal>,
}

impl<'a, 'model> Scoring<'a, 'model> {
    /// `scorer` must have been made from the model of `snapshot`.
    pub fn new(
        snapshot: &'a Snapshot,
        scorer: &'a mut RecordScorer<'model>,
        options: &'a Options,
        is_abandoned: &'a dyn Fn() -> bool,
    ) -> Self {
        scorer.clear();
        let answer = Answer { body: br#"{"predictions":["#.to_vec(), records: 0 };
        Self { snapshot, scorer, options, is_abandoned, records_read: 0, answer, refusal: None }
    }

    /// Scores all the records of `request`, or refuses it as a whole.
    pub fn run(mut self, request: &[u8]) -> Result<Answer, Refusal> {
        let malformed = |error: &dyn fmt::Display| {
            Refusal::new(StatusCode::BAD_REQUEST, format_args!("the body is not {FORM}: {error}"))
        };
        // Checking the whole body at once is faster than checking each of its strings.
        let request = str::from_utf8(request).map_err(|error| malformed(&error))?;
        let mut parser = serde_json::Deserializer::from_str(request);
        if let Err(error) = parser.deserialize_map(Envelope(&mut self)).and_then(|()| parser.end())
        {
            return Err(self.refusal.unwrap_or_else(|| malformed(&error)));
        }
        self.score_batch()?;
        let body = &mut self.answer.body;
        body.extend(br#"],"step":"#);
        serde_json::to_writer(&mut *body, &self.snapshot.step).map_err(Refusal::internal)?;
        body.push(b'}');
        Ok(self.answer)
    }

    fn add<'de>(&mut self, record: impl Deserializer<'de>) -> Result<(), Refusal> {
        let limit = self.options.limits.max_records.get();
        if self.records_read == limit {
            let problem = format!("the request has more than {limit} records");
            return Err(Refusal::too_large(problem, MAX_RECORDS));
        }
        self.scorer.add(record).map_err(|bad| Refusal::bad_record(self.records_read, bad))?;
        self.records_read += 1;
        if self.scorer.is_full() { self.score_batch() } else { Ok(()) }
    }

    /// Scores the records that have been read since the last call, and writes their predictions.
    fn score_batch(&mut self) -> Result<(), Refusal> {
        if (self.is_abandoned)() {
            return Err(Refusal::busy("the request has taken too long"));
        }
        let Answer { body, records } = &mut self.answer;
        for row in 0..self.scorer.score().map_err(Refusal::internal)? {
            let Some(prediction) = self.scorer.prediction(row) else {
                let problem = "its score is not finite; look for an extreme value in it".to_owned();
                return Err(Refusal::bad_record(*records, BadRecord { column: None, problem }));
            };
            if *records > 0 {
                body.push(b',');
            }
            *records += 1;
            let written = match prediction {
                Prediction::Score(score) => serde_json::to_writer(&mut *body, &score),
                Prediction::Class { probabilities, .. } if self.options.has_probabilities => {
                    serde_json::to_writer(&mut *body, probabilities)
                }
                Prediction::Class { best, .. } => {
                    serde_json::to_writer(&mut *body, &self.snapshot.classes()[best])
                }
            };
            written.map_err(Refusal::internal)?;
            if body.len() > MAX_ANSWER {
                let mebibytes = MAX_ANSWER >> 20;
                let error = format!("the answer has more than {mebibytes} MiB; split the request");
                return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, error));
            }
        }
        Ok(())
    }
}

/// Parses the outer object. Its other keys, such as `parameters`, are skipped.
struct Envelope<'s, 'a, 'model>(&'s mut Scoring<'a, 'model>);

/// Parses the list of records.
struct Instances<'s, 'a, 'model>(&'s mut Scoring<'a, 'model>);

/// Parses one record.
struct Instance<'s, 'a, 'model>(&'s mut Scoring<'a, 'model>);

impl<'de> Visitor<'de> for Envelope<'_, '_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let mut has_instances = false;
        while let Some(key) = object.next_key::<Cow<'_, str>>()? {
            if key != "instances" {
                object.next_value::<IgnoredAny>()?;
            } else if has_instances {
                return Err(de::Error::duplicate_field("instances"));
            } else {
                has_instances = true;
                object.next_value_seed(Instances(self.0))?;
            }
        }
        if has_instances { Ok(()) } else { Err(de::Error::missing_field("instances")) }
    }
}

impl<'de> DeserializeSeed<'de> for Instances<'_, '_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, list: D) -> Result<(), D::Error> {
        list.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Instances<'_, '_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of records")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(Instance(self.0))?.is_some() {}
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Instance<'_, '_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, record: D) -> Result<(), D::Error> {
        self.0.add(record).map_err(|refusal| {
            self.0.refusal = Some(refusal);
            de::Error::custom("refused")
        })
    }
}
