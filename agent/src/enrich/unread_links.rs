//! Finishes the lookups that stopped at a link whose content only its filesystem can give.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use crate::host::files::links;
use crate::host::files::links::ResolvedPath;

/// A filesystem that hangs holds the stream up only once, and for this long.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

pub struct Question {
    pub directory: PathBuf,
    pub rest: PathBuf,
    pub follows_last: bool,
}

#[derive(Default)]
pub struct UnreadLinks {
    /// The channels to the worker thread, which starts at the first question.
    worker: Option<(Sender<Question>, Receiver<ResolvedPath>)>,
    is_overdue: bool,
}

impl UnreadLinks {
    pub fn follow(&mut self, question: Question) -> Option<ResolvedPath> {
        let (questions, answers) = self.worker.get_or_insert_with(start);
        if self.is_overdue {
            answers.try_recv().ok()?;
        }
        questions.send(question).ok()?;
        let answer = answers.recv_timeout(LONGEST_WAIT).ok();
        self.is_overdue = answer.is_none();
        answer
    }
}

/// If the thread cannot start, the channels are closed and every question fails.
fn start() -> (Sender<Question>, Receiver<ResolvedPath>) {
    let ((ask, questions), (answer, answers)) = (channel::<Question>(), channel());
    let _ = thread::Builder::new().name("tripline-links".into()).spawn(move || {
        (questions.iter()).try_for_each(|question| {
            answer.send(links::follow(&question.directory, &question.rest, question.follows_last))
        })
    });
    (ask, answers)
}
