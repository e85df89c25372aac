//! The role of a column that no setting names, from its file's types, its values and its name.

use crate::data::classes::are_outliers;
use crate::data::names;
use crate::data::profile::ColumnStats;
use crate::data::schema::Role;
use crate::data::value::Structure;

/// Pixels, ages and days of the year have fewer distinct values than this. A column with more,
/// which fill their range, may hold serial numbers.
const MAX_SMALL_QUANTITY_VALUES: u64 = 400;

/// Why a column's role cannot be inferred from its values, so that the user must set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ambiguity {
    /// The column holds structs, maps or lists of lists.
    Nested,
    /// The column's whole numbers may be ids or quantities.
    MayBeIds,
    /// The column has numbers or times, and too many words for the words to be mistakes.
    Mixed,
    /// The column's text holds lists, as Python prints them.
    PrintedLists,
    /// The column has lists of numbers of several lengths.
    Ragged,
}

/// Infers a column's role. With `expects_bad_lines`, a numeric column may have more words in it.
pub(super) fn infer(
    name: &str,
    structure: Structure,
    stats: &ColumnStats,
    expects_bad_lines: bool,
) -> Result<Role, Ambiguity> {
    let are_few = |minority: u64, majority: u64| {
        minority == 0
            || are_outliers(minority, majority)
            || (expects_bad_lines && minority * 10 <= majority)
    };
    let (values, numbers) = (stats.values(), stats.numbers());
    if structure == Structure::Nested {
        return Err(Ambiguity::Nested);
    }
    if values == 0 {
        return Ok(Role::Ignored);
    }
    match structure {
        Structure::List if stats.has_floats || stats.fractions > 0 => return vector_role(stats),
        Structure::Slot if is_dense_slot(name, stats) => return vector_role(stats),
        Structure::List | Structure::Slot => return Ok(Role::Sequence),
        Structure::Scalar | Structure::Nested => {}
    }
    let has_long_ids = stats.is_whole()
        && stats.long * 100 >= numbers
        && (stats.rounded == 0 || stats.has_id_beyond_double);
    let is_id_name = names::is_id(name) || names::is_entity(name);
    if stats.printed_lists * 2 > values || names::split_type(name).1 == Some("float_seq") {
        Err(Ambiguity::PrintedLists)
    } else if stats.has_strings {
        Ok(Role::Category)
    } else if stats.times > 0 && are_few(values - stats.times, stats.times) {
        Ok(Role::Number)
    } else if has_long_ids || (stats.words > 0 && names::is_id(name)) {
        Ok(Role::Category)
    } else if numbers > 0 && are_few(values - numbers, numbers) {
        if may_be_ids(name, stats) { Err(Ambiguity::MayBeIds) } else { Ok(Role::Number) }
    } else if !is_id_name
        && (stats.words * 2 < values || (!stats.has_several_words && stats.distinct() > 10))
    {
        Err(Ambiguity::Mixed)
    } else {
        Ok(Role::Category)
    }
}

/// Whether a PaddleRec slot holds numbers, which PaddleRec calls dense. All other slots hold ids.
fn is_dense_slot(name: &str, stats: &ColumnStats) -> bool {
    let is_numbered_d = name.strip_prefix('d').is_some_and(|number| number.parse::<u16>().is_ok());
    let has_fractions = stats.fractions > 0 && !(stats.is_whole() && name.parse::<u64>().is_ok());
    name.contains("dense") || is_numbered_d || (has_fractions && stats.numbers() > stats.words)
}

fn vector_role(stats: &ColumnStats) -> Result<Role, Ambiguity> {
    vector_length(stats).map(|_| Role::Number)
}

/// The usual length of a column's vectors, or `None` if the column holds single numbers. Up to a
/// tenth of the rows may have another length, and are then bad lines.
pub(super) fn vector_length(stats: &ColumnStats) -> Result<Option<usize>, Ambiguity> {
    let lists: u64 = stats.lengths.values().sum();
    let items: u64 = stats.lengths.iter().map(|(&length, &count)| length as u64 * count).sum();
    let singles = stats.values().saturating_sub(items);
    // Take the most common length, and the greater one if two are equally common.
    let (mut count, mut length) = (singles, None);
    for (&other_length, &other_count) in &stats.lengths {
        if other_count >= count {
            (count, length) = (other_count, Some(other_length));
        }
    }
    if count * 10 >= (lists + singles) * 9 { Ok(length) } else { Err(Ambiguity::Ragged) }
}

/// Whether a column of numbers looks like ids, by its name or by how its values are spread.
fn may_be_ids(name: &str, stats: &ColumnStats) -> bool {
    if !stats.is_whole() {
        return false;
    }
    let (short, distinct) = (&stats.short, stats.distinct());
    if names::is_id(name) || (names::is_entity(name) && distinct > 2) || stats.long > 0 {
        return true;
    }
    if names::is_quantity(name) {
        return false;
    }
    let are_large = (short.large + stats.rounded) * 2 > stats.whole();
    let values_repeat = distinct * 2 <= short.count;
    // Prices repeat and leave gaps too, but most of them are round.
    let are_scattered = values_repeat
        && distinct >= 5
        && short.range() > 1_000.max(10 * distinct)
        && short.multiples_of_five * 2 < short.count;
    let are_consecutive = distinct > MAX_SMALL_QUANTITY_VALUES
        && short.range() < 10 * distinct
        && (values_repeat || short.range() * 4 < distinct * 5);
    stats.has_padding
        || (are_large && distinct > 1)
        || ((are_scattered || are_consecutive) && short.are_spread_evenly())
}
