//! Renders `/metrics` off the service's thread, and bounds what slow readers keep of it.

use std::sync::{Arc, Weak};
use std::time::Instant;

use anyhow::Result;
use tokio::sync::{Mutex, watch};

/// So many of the newest pages stay for their readers, however large they are.
const ALWAYS_KEPT: usize = 2;
/// Older ones stay while all of them together are within this.
const MAX_BYTES: usize = 8 << 20;

pub struct ResponseBody {
    pub text: String,
    began: Instant,
    is_withdrawn: watch::Sender<bool>,
}

impl ResponseBody {
    pub fn new(text: String) -> Arc<Self> {
        Self::begun(Instant::now(), text)
    }

    fn begun(began: Instant, mut text: String) -> Arc<Self> {
        text.shrink_to_fit();
        Arc::new(Self { text, began, is_withdrawn: watch::Sender::new(false) })
    }

    /// Ends when its readers must let go of it.
    pub async fn withdrawn(&self) {
        let _ = self.is_withdrawn.subscribe().wait_for(|&is_withdrawn| is_withdrawn).await;
    }
}

/// The pages of metrics that are being read, newest first.
#[derive(Clone, Default)]
pub struct MetricsPages(Arc<Mutex<Vec<Weak<ResponseBody>>>>);

impl MetricsPages {
    /// A page that was begun after this call. One is rendered at a time, for all who wait.
    pub async fn fresh(
        &self,
        render: impl FnOnce() -> Result<String> + Send + 'static,
    ) -> Result<Arc<ResponseBody>> {
        let asked = Instant::now();
        let mut pages = self.0.clone().lock_owned().await;
        if let Some(page) = pages.first().and_then(Weak::upgrade).filter(|page| page.began > asked)
        {
            return Ok(page);
        }
        // The lock goes along, since the work goes on even if its reader leaves.
        let work = move || {
            let page = ResponseBody::begun(Instant::now(), render()?);
            pages.insert(0, Arc::downgrade(&page));
            withdraw_old(&mut pages);
            Ok(page)
        };
        tokio::task::spawn_blocking(work).await?
    }
}

fn withdraw_old(pages: &mut Vec<Weak<ResponseBody>>) {
    let (mut count, mut bytes) = (0, 0);
    pages.retain(|page| {
        let Some(page) = page.upgrade() else { return false };
        (count, bytes) = (count + 1, bytes + page.text.len());
        let stays = count <= ALWAYS_KEPT || bytes <= MAX_BYTES;
        page.is_withdrawn.send_replace(!stays);
        stays
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_large_pages_are_withdrawn_and_never_the_newest() {
        for (len, expected) in [(100, [false; 4]), (MAX_BYTES, [true, true, false, false])] {
            let (pages, mut held) = (MetricsPages::default(), Vec::new());
            for _ in 0..4 {
                held.push(pages.fresh(move || Ok("x".repeat(len))).await.unwrap());
            }
            assert_eq!(
                Vec::from_iter(held.iter().map(|page| *page.is_withdrawn.borrow())),
                expected
            );
        }
    }

    #[tokio::test]
    async fn a_render_leaves_the_thread_free_and_serves_all_who_waited() {
        let (pages, (finish, finished)) = (MetricsPages::default(), std::sync::mpsc::channel());
        let (first, second, third, ()) = tokio::join!(
            biased;
            pages.fresh(move || Ok(finished.recv()?)),
            async {
                tokio::task::yield_now().await;
                pages.fresh(|| Ok("second".into())).await
            },
            async {
                tokio::task::yield_now().await;
                pages.fresh(|| Ok("third".into())).await
            },
            async {
                tokio::task::yield_now().await;
                finish.send("first".into()).unwrap();
            },
        );
        assert_eq!(first.unwrap().text, "first");
        assert!(Arc::ptr_eq(&second.unwrap(), &third.unwrap()));
    }
}
