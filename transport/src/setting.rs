//! Names an option in a message, without knowing how the program's users spell it.

use std::fmt;
use std::sync::OnceLock;

/// Writes an option's name as the users of one program type it.
type Spelling = fn(&str, &mut fmt::Formatter<'_>) -> fmt::Result;

static SPELLING: OnceLock<Spelling> = OnceLock::new();

/// The name of an option, such as `reconnect_timeout`, for the remedy in an error or a log line.
///
/// It displays as the bare name, unless the program has called [`Setting::spell_with`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting(pub &'static str);

impl Setting {
    /// Chooses how this process displays every option's name, for example as a command-line flag.
    /// Call it once, at the start of the program. Later calls have no effect.
    pub fn spell_with(spelling: Spelling) {
        SPELLING.get_or_init(|| spelling);
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spell) => spell(self.0, formatter),
            None => formatter.write_str(self.0),
        }
    }
}
