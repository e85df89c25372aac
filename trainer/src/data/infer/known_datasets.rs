//! Recognises well-known data sets (Criteo, Avazu and RecBole's), whose categories look like
//! numbers.

use crate::data::names::split_type;
use crate::data::profile::Profile;
use crate::data::schema::Role;

const CRITEO_NUMBERS: usize = 13;
const CRITEO_CATEGORIES: usize = 26;
/// The first columns of Avazu's click log. All the later ones are categories too.
const AVAZU: [&str; 6] = ["id", "click", "hour", "c1", "banner_pos", "site_id"];

/// Whether the columns are a label, 13 numbers, and 26 categories of eight hexadecimal digits.
pub(super) fn has_criteo_values(profile: &Profile) -> bool {
    let Some((label, rest)) = profile.stats.split_first() else { return false };
    let Some((numbers, rest)) = rest.split_at_checked(CRITEO_NUMBERS) else { return false };
    let Some((categories, rest)) = rest.split_at_checked(CRITEO_CATEGORIES) else { return false };
    label.short.count > label.values() / 2
        && label.distinct() < 10
        && numbers.iter().all(|stats| stats.numbers() * 2 >= stats.values())
        && categories.iter().all(|stats| stats.hex * 2 >= stats.values())
        && categories.iter().any(|stats| stats.hex > 0)
        && rest.iter().all(|stats| stats.values() == 0)
}

/// The names that Criteo's documents use.
pub(super) fn criteo_names() -> impl Iterator<Item = String> {
    let numbered = |letter: char, count| (1..=count).map(move |number| format!("{letter}{number}"));
    let inputs = numbered('i', CRITEO_NUMBERS).chain(numbered('c', CRITEO_CATEGORIES));
    ["label".to_owned()].into_iter().chain(inputs)
}

/// For each column, the role that it has in a well-known data set, if the table is one.
pub(super) fn roles(profile: &Profile) -> Vec<Option<Role>> {
    let names: Vec<&str> =
        profile.table.columns.iter().map(|column| column.name.as_deref().unwrap_or("?")).collect();
    let has_criteo_names = criteo_names().skip(1).all(|name| names.contains(&&*name));
    let has_criteo_values = has_criteo_values(profile);
    let is_avazu = names.starts_with(&AVAZU);
    let role = |(index, name): (usize, &&str)| {
        let is_numbered =
            |letter| name.strip_prefix(letter).is_some_and(|rest: &str| rest.parse::<u8>().is_ok());
        match (index, *name, split_type(name).1) {
            // pandas and R write row numbers in a nameless first column, which pandas reads back as
            // `Unnamed: 0`.
            (0, "" | "unnamed: 0", _) => Some(Role::Ignored),
            (_, _, Some("token")) => Some(Role::Category),
            (_, _, Some("token_seq")) => Some(Role::Sequence),
            (_, _, Some("float")) => Some(Role::Number),
            (1.., ..) if has_criteo_values && index <= CRITEO_NUMBERS => Some(Role::Number),
            (1.., ..) if has_criteo_values && index <= CRITEO_NUMBERS + CRITEO_CATEGORIES => {
                Some(Role::Category)
            }
            (0, "id", _) if is_avazu || has_criteo_names => Some(Role::Ignored),
            _ if has_criteo_names && is_numbered('i') => Some(Role::Number),
            _ if has_criteo_names && is_numbered('c') => Some(Role::Category),
            (2.., ..) if is_avazu => Some(Role::Category),
            _ => None,
        }
    };
    names.iter().enumerate().map(role).collect()
}
