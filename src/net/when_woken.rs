//! A timer or a flag that stands beside a stream should cost that stream's events next to nothing.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

struct Alarm {
    has_rung: AtomicBool,
    task: Waker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

/// Polls `future` only when it was itself woken, and not whenever its task is.
pub async fn poll_when_woken<T>(future: impl Future<Output = T>) -> T {
    // A stream that never pauses uses up its task's budget, and must not keep a timeout from
    // firing.
    let mut future = pin!(tokio::task::coop::unconstrained(future));
    let mut alarm = None::<Arc<Alarm>>;
    poll_fn(|context| {
        let is_set = |alarm: &Arc<Alarm>| {
            !alarm.has_rung.load(Ordering::Acquire) && alarm.task.will_wake(context.waker())
        };
        if alarm.as_ref().is_some_and(is_set) {
            return Poll::Pending;
        }
        let fresh = alarm.insert(Arc::new(Alarm {
            has_rung: false.into(),
            task: context.waker().clone(),
        }));
        future
            .as_mut()
            .poll(&mut Context::from_waker(&fresh.clone().into()))
    })
    .await
}
