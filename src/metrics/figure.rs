//! Writes figures that are read at the time of a scrape.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;

pub type Labels = Vec<(&'static str, String)>;

/// A figure of a `T`: its kind, its name without `_total`, its help, and its value if it has one.
pub struct Figure<T>(pub MetricType, pub &'static str, pub &'static str, pub fn(&T) -> Option<f64>);

/// Each figure, with a series for each source.
pub fn encode_all<T>(
    encoder: &mut DescriptorEncoder<'_>,
    figures: &[Figure<T>],
    sources: &[(Labels, &T)],
) -> fmt::Result {
    figures.iter().try_for_each(|Figure(kind, name, help, value)| {
        let series = sources.iter().filter_map(|(labels, it)| Some((labels.clone(), value(it)?)));
        encode(encoder, *kind, name, help, series)
    })
}

/// A counter or a gauge. One with no series is left out.
pub fn encode(
    encoder: &mut DescriptorEncoder<'_>,
    kind: MetricType,
    name: &str,
    help: &str,
    series: impl Iterator<Item = (Labels, f64)>,
) -> fmt::Result {
    let mut series = series.peekable();
    if series.peek().is_none() {
        return Ok(());
    }
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    for (labels, value) in series {
        let mut member = family.encode_family(&labels)?;
        match kind {
            MetricType::Counter => ConstCounter::new(value).encode(member)?,
            _ => member.encode_gauge(&value)?,
        }
    }
    Ok(())
}
