//! What a column's name says of its values. Every name here is in lower case.

use std::collections::BTreeMap;

use glob::Pattern;

use super::normalise::normalised;

const LABELS: [&str; 6] = ["label", "target", "class", "click", "clicked", "y"];
/// Names that belong to an input as often as a label: a coordinate, or a passenger's class.
const AMBIGUOUS_LABELS: [&str; 3] = ["target", "class", "y"];
/// A column with such a name competes with the label, but is not chosen by its name alone.
const OUTCOMES: [&str; 14] = [
    "labels",
    "is_click",
    "isclick",
    "is_clicked",
    "clk",
    "conversion",
    "is_conversion",
    "converted",
    "is_converted",
    "purchased",
    "bought",
    "is_attributed",
    "outcome",
    "response",
];
const ID_WORDS: [&str; 18] = [
    "id", "ids", "idx", "key", "code", "hash", "sku", "zip", "zipcode", "postcode", "isbn", "ean",
    "upc", "no", "nr", "number", "feasign", "cate",
];
/// Words that end in "id", as `userid` does, but name no id.
const NOT_IDS: [&str; 26] = [
    "paid", "unpaid", "prepaid", "valid", "invalid", "isvalid", "ispaid", "bid", "maxbid",
    "minbid", "grid", "void", "avoid", "acid", "solid", "liquid", "rapid", "humid", "lipid",
    "fluid", "covid", "android", "hybrid", "said", "kid", "centroid",
];
/// Things that tables refer to by an id.
const ENTITIES: [&str; 30] = [
    "user",
    "item",
    "ad",
    "movie",
    "product",
    "shop",
    "store",
    "customer",
    "client",
    "account",
    "campaign",
    "creative",
    "advertiser",
    "publisher",
    "session",
    "device",
    "category",
    "site",
    "app",
    "brand",
    "seller",
    "merchant",
    "author",
    "video",
    "song",
    "query",
    "city",
    "country",
    "region",
    "index",
];
const QUANTITIES: [&str; 46] = [
    "count",
    "cnt",
    "num",
    "total",
    "sum",
    "amount",
    "price",
    "cost",
    "revenue",
    "spend",
    "budget",
    "income",
    "salary",
    "balance",
    "quantity",
    "qty",
    "age",
    "year",
    "years",
    "time",
    "timestamp",
    "ts",
    "t",
    "date",
    "epoch",
    "at",
    "duration",
    "seconds",
    "sec",
    "ms",
    "minutes",
    "hours",
    "days",
    "size",
    "bytes",
    "length",
    "width",
    "height",
    "weight",
    "distance",
    "area",
    "population",
    "views",
    "clicks",
    "impressions",
    "score",
];
/// RecBole's atomic files give each column's type after its name.
const RECBOLE_TYPES: [&str; 4] = ["token", "token_seq", "float", "float_seq"];

/// Splits a name from the type that RecBole puts after it, as in `age:token`.
pub(super) fn split_type(name: &str) -> (&str, Option<&str>) {
    match name.rsplit_once(':') {
        Some((stem, suffix)) if RECBOLE_TYPES.contains(&suffix) => (stem, Some(suffix)),
        _ => (name, None),
    }
}

fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> + Clone {
    split_type(name)
        .0
        .split(|character: char| !character.is_alphabetic())
        .filter(|word| !word.is_empty())
}

pub(super) fn is_label(name: &str) -> bool {
    LABELS.contains(&split_type(name).0)
}

pub(super) fn is_ambiguous_label_name(name: &str) -> bool {
    AMBIGUOUS_LABELS.contains(&split_type(name).0)
}

/// Whether the name suggests something to predict, as `conversion` and `churn_label` do.
pub(super) fn is_outcome(name: &str) -> bool {
    let has_word_label = words(name).count() > 1 && words(name).any(|word| word == "label");
    OUTCOMES.contains(&split_type(name).0) || has_word_label
}

pub(super) fn is_id(name: &str) -> bool {
    let is_id_word =
        |word: &str| ID_WORDS.contains(&word) || (word.ends_with("id") && !NOT_IDS.contains(&word));
    words(name).next_back().is_some_and(is_id_word) || words(name).next() == Some("id")
}

/// Whether the name is one word for a thing that usually has an id, such as `user`.
pub(super) fn is_entity(name: &str) -> bool {
    words(name).count() == 1 && words(name).all(|word| ENTITIES.contains(&word))
}

pub(super) fn is_quantity(name: &str) -> bool {
    let is_compound =
        |word: &str| ["count", "time", "price", "amount"].iter().any(|end| word.ends_with(end));
    !is_id(name) && words(name).any(|word| QUANTITIES.contains(&word) || is_compound(word))
}

/// Whether a field reads like the name of a column, and not like a value.
pub(super) fn is_typical_column_name(name: &str) -> bool {
    let is_noun = is_entity(name) && name.chars().all(char::is_alphabetic);
    (is_label(name) && name != "y")
        || is_noun
        || name == "id"
        || name.ends_with("_id")
        || split_type(name).1.is_some()
}

/// Puts names in lower case, so that the case of a header makes no difference. Names that differ
/// only in case keep their case.
pub(super) fn case_folded(names: &[String]) -> Vec<String> {
    let names: Vec<String> = names.iter().map(|name| normalised(name).trim().to_owned()).collect();
    let mut occurrences = BTreeMap::<String, usize>::new();
    for name in &names {
        *occurrences.entry(name.to_lowercase()).or_default() += 1;
    }
    let fold = |name: String| {
        let lower = name.to_lowercase();
        if occurrences[&lower] == 1 { lower } else { name }
    };
    names.into_iter().map(fold).collect()
}

/// Compiles a pattern of column names, or returns `None` if `text` has no `*`. Only `*` is special,
/// since brackets and question marks are common in names.
pub(super) fn pattern(text: &str) -> Option<Pattern> {
    let mut escaped = text.split('*').map(Pattern::escape).collect::<Vec<_>>().join("*");
    while escaped.contains("**") {
        escaped = escaped.replace("**", "*");
    }
    Pattern::new(&escaped).ok().filter(|_| text.contains('*'))
}

/// Whether what the user typed is a column's name in any case, or a pattern that fits the name.
pub(crate) fn matches_name(typed: &str, name: &str) -> bool {
    let (typed, name) = (normalised(typed.trim()).to_lowercase(), name.to_lowercase());
    typed == name || pattern(&typed).is_some_and(|pattern| pattern.matches(&name))
}

/// Quotes text that a message advises the user to type, if a shell would otherwise act on it.
pub(crate) fn shell_word(text: &str) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || "_-.,:".contains(character);
    if text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_told_from_words_that_end_alike() {
        for name in ["id", "ad_id", "userid", "item id 2", "id_shop", "uid", "zip-code", "shop_key"]
        {
            assert!(is_id(name) && !is_quantity(name), "{name}");
        }
        for name in ["amount_paid", "bid", "is_valid", "education-num", "width", "user_id_count"] {
            assert!(!is_id(name), "{name}");
        }
    }

    #[test]
    fn advice_is_safe_to_paste() {
        assert_eq!(shell_word("a_id,7"), "a_id,7");
        assert_eq!(shell_word("it's $(x)"), r"'it'\''s $(x)'");
    }
}
