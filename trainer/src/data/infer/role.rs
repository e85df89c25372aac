//! The role of a column that no setting names, from its file's types, its values and its name.

use super::stats::ColumnStats;
use crate::data::classes::are_strays;
use crate::data::names;
use crate::data::table::Structure;

use crate::data::schema::Role;

/// Pixels, ages and days of the year have fewer values than this.
const MANY_VALUES: u64 = 400;

/// Why the values alone cannot say what a column is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    Nested,
    /// Its whole numbers may be ids or quantities.
    MayBeIds,
    /// It has numbers or times, and too many words for those to be mistakes.
    Mixed,
    /// Text holds lists, as Python prints them.
    PrintedLists,
    /// It has lists of numbers of several lengths.
    Ragged,
}

/// A user who `expects_bad_lines` may have more words among numbers.
pub(super) fn infer(
    name: &str,
    structure: Structure,
    stats: &ColumnStats,
    expects_bad_lines: bool,
) -> Result<Role, Doubt> {
    let are_few = |others: u64, most: u64| {
        others == 0 || are_strays(others, most) || (expects_bad_lines && others * 10 <= most)
    };
    let (values, numbers) = (stats.values(), stats.numbers());
    match structure {
        Structure::Nested => return Err(Doubt::Nested),
        _ if values == 0 => return Ok(Role::Ignored),
        Structure::List if stats.has_floats || stats.fractions > 0 => return vector(stats),
        Structure::Slot if is_dense_slot(name, stats) => return vector(stats),
        Structure::List | Structure::Slot => return Ok(Role::Sequence),
        Structure::Scalar => {}
    }
    let has_long_ids = stats.is_whole()
        && stats.long * 100 >= numbers
        && (stats.rounded == 0 || stats.has_id_beyond_double);
    let is_id_name = names::is_id(name) || names::is_entity(name);
    if stats.printed_lists * 2 > values || names::split_type(name).1 == Some("float_seq") {
        Err(Doubt::PrintedLists)
    } else if stats.has_strings {
        Ok(Role::Category)
    } else if stats.times > 0 && are_few(values - stats.times, stats.times) {
        Ok(Role::Number)
    } else if has_long_ids || (stats.words > 0 && names::is_id(name)) {
        Ok(Role::Category)
    } else if numbers > 0 && are_few(values - numbers, numbers) {
        if may_be_ids(name, stats) { Err(Doubt::MayBeIds) } else { Ok(Role::Number) }
    } else if !is_id_name
        && (stats.words * 2 < values || (!stats.has_several_words && stats.distinct() > 10))
    {
        Err(Doubt::Mixed)
    } else {
        Ok(Role::Category)
    }
}

/// PaddleRec's slots hold ids, but for those that its configuration calls dense.
fn is_dense_slot(name: &str, stats: &ColumnStats) -> bool {
    let is_numbered_d = name.strip_prefix('d').is_some_and(|number| number.parse::<u16>().is_ok());
    let has_fractions = stats.fractions > 0 && !(stats.is_whole() && name.parse::<u64>().is_ok());
    name.contains("dense") || is_numbered_d || (has_fractions && stats.numbers() > stats.words)
}

fn vector(stats: &ColumnStats) -> Result<Role, Doubt> {
    vector_length(stats).map(|_| Role::Number)
}

/// The length of a column's vectors, or `None` if it holds single numbers. A few of another length
/// are bad lines.
pub(super) fn vector_length(stats: &ColumnStats) -> Result<Option<usize>, Doubt> {
    let lists: u64 = stats.lengths.values().sum();
    let items: u64 = stats.lengths.iter().map(|(&length, &count)| length as u64 * count).sum();
    let singles = stats.values().saturating_sub(items);
    let lengths = stats.lengths.iter().map(|(&length, &count)| (count, Some(length)));
    let (count, length) = lengths.fold((singles, None), std::cmp::max);
    if count * 10 >= (lists + singles) * 9 { Ok(length) } else { Err(Doubt::Ragged) }
}

fn may_be_ids(name: &str, stats: &ColumnStats) -> bool {
    if !stats.is_whole() {
        return false;
    }
    let (short, distinct) = (&stats.short, stats.distinct());
    if names::is_id(name) || (names::is_entity(name) && distinct > 2) || stats.long > 0 {
        return true;
    } else if names::is_quantity(name) {
        return false;
    }
    let are_large = (short.large + stats.rounded) * 2 > stats.whole();
    let repeat = distinct * 2 <= short.count;
    // Prices repeat and leave gaps too, but most of them are round.
    let are_scattered = repeat
        && distinct >= 5
        && short.range() > 1_000.max(10 * distinct)
        && short.multiples_of_five * 2 < short.count;
    let are_numbered = distinct > MANY_VALUES
        && short.range() < 10 * distinct
        && (repeat || short.range() * 4 < distinct * 5);
    stats.has_padding
        || (are_large && distinct > 1)
        || ((are_scattered || are_numbered) && short.are_spread_evenly())
}
