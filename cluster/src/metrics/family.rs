//! Encodes metric families whose values are read from a snapshot at the time of a scrape.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;

/// The names and values of one series' labels.
pub type Labels = Vec<(&'static str, String)>;

/// Defines one metric of a snapshot `T`: its type, its name without `_total`, its help text, and a
/// function that reads its value, if the snapshot has one.
pub struct MetricDef<T>(
    pub MetricType,
    pub &'static str,
    pub &'static str,
    pub fn(&T) -> Option<f64>,
);

/// Encodes each metric, with a series for each source.
pub fn encode_all<T>(
    encoder: &mut DescriptorEncoder<'_>,
    metrics: &[MetricDef<T>],
    sources: &[(Labels, &T)],
) -> fmt::Result {
    for MetricDef(kind, name, help, read) in metrics {
        let series =
            sources.iter().filter_map(|(labels, source)| Some((labels.clone(), read(source)?)));
        encode(encoder, *kind, name, help, series)?;
    }
    Ok(())
}

/// Encodes a counter or a gauge. A metric with no series is left out.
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
