//! A section's bytes, of which a large one reads only the pages that are asked for.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

const PAGE_SHIFT: u32 = 14;

#[derive(Debug)]
pub struct SectionPages {
    pub len: usize,
    shift: u32,
    pages: Box<[OnceLock<Option<Vec<u8>>>]>,
    /// The file, and where the section starts in it.
    source: Option<(Arc<File>, u64)>,
}

impl SectionPages {
    /// Holds bytes that have been read already, as one page.
    pub fn whole(bytes: Vec<u8>) -> Self {
        Self {
            len: bytes.len(),
            shift: usize::BITS - 1,
            pages: [Some(bytes).into()].into(),
            source: None,
        }
    }

    pub fn on_demand(file: Arc<File>, offset: u64, len: usize) -> Self {
        let pages = vec![OnceLock::new(); (len >> PAGE_SHIFT) + 1].into();
        Self { len, shift: PAGE_SHIFT, pages, source: Some((file, offset)) }
    }

    /// The bytes from `at` to the end of their page. `None` if the file no longer has them.
    #[inline]
    pub fn run(&self, at: usize) -> Option<&[u8]> {
        let start = at >> self.shift << self.shift;
        let page = self.pages.get(at >> self.shift)?.get_or_init(|| {
            let mut page = vec![0; (self.len - start).min(1 << self.shift)];
            self.read_through(start, &mut page).map(|()| page)
        });
        page.as_ref()?.get(at - start..)
    }

    /// Copies bytes without keeping their pages.
    pub fn read_through(&self, at: usize, to: &mut [u8]) -> Option<()> {
        match &self.source {
            Some((file, offset)) => file.read_exact_at(to, offset.checked_add(at as u64)?).ok(),
            None => self.run(at)?.get(..to.len()).map(|from| to.copy_from_slice(from)),
        }
    }

    /// Each place that holds this word, looked for only as far as the caller goes.
    pub fn places_of(&self, word: [u8; 8]) -> impl Iterator<Item = usize> {
        const STEP: usize = 128 << 10;
        let mut window = Vec::new();
        let search = move |start: usize| {
            window.resize((self.len - start).min(STEP + word.len() - 1), 0);
            self.read_through(start, &mut window)?;
            Some(Vec::from_iter(memchr::memmem::find_iter(&window, &word).map(|at| start + at)))
        };
        (0..self.len).step_by(STEP).map_while(search).flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_word_is_found_across_windows_and_a_cut_file_is_no_crash() {
        let (mut bytes, word, places) = (vec![0; 300_000], *b"8 bytes!", [0, 131_070, 299_992]);
        places.iter().for_each(|&at| bytes[at..][..8].copy_from_slice(&word));
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[b"pad", &bytes[..]].concat()).unwrap();
        let lazy = SectionPages::on_demand(file.try_clone().unwrap().into(), 3, bytes.len());
        for pages in [&SectionPages::whole(bytes), &lazy] {
            assert_eq!(Vec::from_iter(pages.places_of(word)), places);
            assert_eq!((pages.run(299_994), pages.run(300_000)), (Some(&word[2..]), Some(&[][..])));
        }
        file.set_len(0).unwrap();
        assert_eq!(lazy.run(0), None);
    }
}
