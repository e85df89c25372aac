//! Logs what a device reports outside of any completion, such as a port that goes down.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::thread;

use rdma_sys::ibv_async_event;
use rdma_sys::ibv_event_type::*;

use super::device::Device;
use super::library::{call, functions};

/// The events that concern a port, with what each means.
const PORT_EVENTS: [(u32, &str); 5] = [
    (IBV_EVENT_PORT_ERR as u32, "is down; check its cable and its switch port"),
    (IBV_EVENT_PORT_ACTIVE as u32, "is active again"),
    (IBV_EVENT_LID_CHANGE as u32, "has been given another LID"),
    (IBV_EVENT_PKEY_CHANGE as u32, "has been given other partitions"),
    (IBV_EVENT_SM_CHANGE as u32, "has another subnet manager"),
];
/// The other events that deserve a warning.
const DEVICE_EVENTS: [(u32, &str); 5] = [
    (IBV_EVENT_DEVICE_FATAL as u32, "has failed or was removed; see dmesg"),
    (IBV_EVENT_CQ_ERR as u32, "has overrun a completion queue"),
    (IBV_EVENT_QP_FATAL as u32, "has ended a connection after an error of its own"),
    (
        IBV_EVENT_QP_REQ_ERR as u32,
        "has ended a connection on which the peer made an invalid request",
    ),
    (
        IBV_EVENT_QP_ACCESS_ERR as u32,
        "has ended a connection on which the peer asked for memory that it may not reach",
    ),
];

/// Starts a thread that sleeps until the device has an event. It ends if the device is removed.
pub fn log_in_background(device: &'static Device) {
    let log_all = move || while log_next(device) {};
    if let Err(error) = thread::Builder::new().name("rdma-events".into()).spawn(log_all) {
        tracing::warn!("cannot watch the events of {device}: {error}");
    }
}

/// Waits for an event and logs it. Returns whether more can come.
fn log_next(device: &Device) -> bool {
    let mut event = MaybeUninit::<ibv_async_event>::zeroed();
    // SAFETY: the context stays open, and the event is ours to write.
    match unsafe { call!(ibv_get_async_event(device.context.as_ptr(), event.as_mut_ptr())) } {
        Ok(()) => {}
        Err(failure) if failure.kind() == std::io::ErrorKind::Interrupted => return true,
        Err(_) => {
            device.mark_gone();
            return false;
        }
    }
    // SAFETY: both fields are read as plain numbers, since a newer library may report a kind that
    // the enum lacks. The event is acknowledged once, as destroying its object requires.
    let (kind, port) = unsafe {
        let event = event.as_mut_ptr();
        let kind = (&raw const (*event).event_type).cast::<u32>().read();
        let port = (&raw const (*event).element).cast::<c_int>().read();
        (functions().ibv_ack_async_event)(event);
        (kind, port)
    };
    let meaning = |events: &[(u32, &'static str)]| {
        events.iter().find(|event| event.0 == kind).map(|event| event.1)
    };
    match (meaning(&PORT_EVENTS), meaning(&DEVICE_EVENTS)) {
        (Some(meaning), _) => tracing::warn!("{device} port {port} {meaning}"),
        (_, Some(meaning)) => tracing::warn!("{device} {meaning}"),
        _ => tracing::debug!("{device} reports the asynchronous event {kind}"),
    }
    if kind == IBV_EVENT_DEVICE_FATAL as u32 {
        device.mark_gone();
    }
    true
}
