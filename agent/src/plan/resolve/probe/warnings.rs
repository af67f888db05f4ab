//! Warns of the calls that a probe cannot see, when it attaches.

use super::ResolvedProbe;
use super::user::is_clone;
use crate::host::elf::symbols::SymbolKind;
use crate::plan::resolve::symbol::Listed;

impl ResolvedProbe {
    /// Warns of calls that have no hit, and of fields that may not be what they seem.
    pub fn announce(&self, label: &str) {
        for warning in self.unseen() {
            log::warn!("{label}: {warning}");
        }
        if self.is_untyped {
            log::info!(
                "{label}: no debug information describes the function, so its fields are \
                 registers, whether or not it uses them"
            );
        }
    }

    fn unseen(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.probed.as_ref().and_then(|it| it.warning.clone()));
        let inlined = self.signature.as_ref().and_then(|it| it.inlined_copies().ok());
        if let Some(count @ 1..) = inlined {
            let places = if count == 1 { "1 place".into() } else { format!("{count} places") };
            warnings.push(format!("the function is inlined in {places}, where calls have no hit"));
        }
        let clones = self.clones();
        if !clones.is_empty() {
            warnings.push(format!("calls of the function's clones have no hit:{}", Listed(clones)));
        }
        if self.loops_to_entry {
            warnings.push(
                "the function loops back to its first instruction, and each pass is a hit".into(),
            );
        }
        warnings
    }

    fn clones(&self) -> Vec<String> {
        let (Some(probed), Some(symbol)) = (&self.probed, &self.symbol) else {
            return self.kernel_clones.clone();
        };
        let (symbols, name) = (&probed.symbols, probed.symbols.name(symbol));
        let others = symbols.all.iter().filter(|other| {
            other.kind == SymbolKind::Function
                && other.address != symbol.address
                && (symbol.global || symbols.source(other) == symbols.source(symbol))
                && !self.is_go
        });
        clones_among(name, others.map(|it| symbols.name(it)))
    }
}

/// A function's cold part is no clone of it, since only the function leads there.
pub fn clones_among<'a>(function: &[u8], names: impl Iterator<Item = &'a [u8]>) -> Vec<String> {
    let wanted = function.split(|&it| it == b'.').next().unwrap_or_default();
    let clones = names.filter(|name| {
        name.strip_prefix(wanted).is_some_and(|rest| rest.starts_with(b".") && is_clone(rest))
            && !name.ends_with(b".cold")
            && *name != function
    });
    clones.map(|it| String::from_utf8_lossy(it).into_owned()).collect()
}
