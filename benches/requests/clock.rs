//! Tasks on one thread, with a clock that jumps ahead whenever they all wait.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, mpsc},
    task::{Context, Poll, Wake, Waker},
};

pub type Task<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

#[derive(Default)]
pub struct Clock {
    now_ms: Cell<u64>,
    /// By the time at which they wake.
    sleepers: RefCell<BTreeMap<u64, Vec<Waker>>>,
}

struct TaskWaker {
    index: usize,
    ready: mpsc::Sender<usize>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        // A task that is dropped after the run may still wake others.
        _ = self.ready.send(self.index);
    }
}

impl Clock {
    pub fn now_ms(&self) -> u64 {
        self.now_ms.get()
    }

    pub async fn sleep_until(&self, time_ms: u64) {
        poll_fn(|context| {
            if self.now_ms() >= time_ms {
                return Poll::Ready(());
            }
            self.sleepers.borrow_mut().entry(time_ms).or_default().push(context.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Runs the tasks until none can go on, and returns how many are stuck.
    pub fn run(&self, tasks: Vec<Task<'_>>) -> usize {
        let (ready, woken) = mpsc::channel();
        let waker = |index| Waker::from(Arc::new(TaskWaker { index, ready: ready.clone() }));
        let wakers: Vec<Waker> = (0..tasks.len()).map(waker).collect();
        let mut tasks: Vec<Option<Task<'_>>> = tasks.into_iter().map(Some).collect();
        wakers.iter().for_each(Waker::wake_by_ref);
        loop {
            for index in woken.try_iter() {
                let context = &mut Context::from_waker(&wakers[index]);
                tasks[index].take_if(|task| task.as_mut().poll(context).is_ready());
            }
            let Some((time_ms, sleepers)) = self.sleepers.borrow_mut().pop_first() else {
                return tasks.iter().flatten().count();
            };
            self.now_ms.set(time_ms);
            sleepers.into_iter().for_each(Waker::wake);
        }
    }
}
