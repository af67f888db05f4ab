//! "Did you mean": finds the known name that a mistyped one most likely stands for.

/// How many characters must be added, removed, replaced or swapped to turn `typed` into `name`.
pub fn edits(typed: &str, name: &str) -> usize {
    strsim::osa_distance(typed, name)
}

/// The share of the longer text that needs no edit, from 0 to 1.
pub fn likeness(typed: &str, name: &str) -> f64 {
    strsim::normalized_damerau_levenshtein(typed, name)
}

/// The name that is the fewest [`edits`] from `typed`.
pub fn nearest<T: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = T>) -> Option<T> {
    known.into_iter().min_by_key(|name| edits(typed, name.as_ref()))
}

/// The name with the greatest [`likeness`], unless more than half of it differs from `typed`.
pub fn plausible<T: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = T>) -> Option<T> {
    let scored = known.into_iter().map(|name| (likeness(typed, name.as_ref()), name));
    best(scored.filter(|(score, _)| *score >= 0.5)).map(|(_, name)| name)
}

/// The nearest name by a measure that favours a common start, which suits words that users shorten.
pub fn nearest_by_start<T: AsRef<str>>(
    typed: &str,
    known: impl IntoIterator<Item = T>,
) -> Option<T> {
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(typed, name.as_ref()), name));
    best(scored).map(|(_, name)| name)
}

/// The candidate with the highest score.
pub fn best<T>(scored: impl Iterator<Item = (f64, T)>) -> Option<(f64, T)> {
    scored.max_by(|a, b| a.0.total_cmp(&b.0))
}
