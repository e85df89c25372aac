//! What every back end must do, tested through the public API alone.
//!
//! `cargo test` runs it on TCP with and without TLS, in shared memory and in process, and lists the RDMA run as ignored. `ci/rdma-test`
//! runs that one on rxe and siw, where a missing device is a failure.

mod case;
mod endings;
mod flow;
mod messages;
mod pair;
mod rdma_only;
mod resources;

use case::Case;
use outrigger_transport::{Encrypt, Error, InProcess, Transport, TransportKind, TransportSettings};

fn encrypted_tcp() -> Result<std::sync::Arc<dyn Transport>, Error> {
    let mut settings = TransportSettings::default();
    settings.encrypt = Encrypt::On;
    TransportKind::Tcp.open_with(&settings)
}

/// Makes a module of tests for one back end, from functions that take a [`Case`].
macro_rules! tests {
    ($module:ident, $transport:expr, $attribute:meta, $($file:ident::$test:ident,)*) => {
        mod $module {
            $(
                #[test]
                #[$attribute]
                fn $test() {
                    let name = concat!(stringify!($module), "::", stringify!($test));
                    crate::$file::$test(&crate::Case::new($transport, name));
                }
            )*
        }
    };
}

macro_rules! suite {
    (everywhere: [$($all:tt)*], between_processes: [$($apart:tt)*], rdma: [$($rdma:tt)*]) => {
        tests!(in_process, Ok(std::sync::Arc::new(crate::InProcess::default())), cfg(test), $($all)*);
        tests!(tcp, crate::TransportKind::Tcp.open(), cfg(test), $($all)* $($apart)*);
        tests!(tls, crate::encrypted_tcp(), cfg(test), $($all)* $($apart)*);
        tests!(shm, crate::TransportKind::Shm.open(), cfg(test), $($all)* $($apart)*);
        tests!(
            rdma,
            crate::TransportKind::Rdma.open(),
            ignore = "needs an RDMA device: run ci/rdma-test",
            $($all)* $($apart)* $($rdma)*
        );
    };
}

suite! {
    everywhere: [
        messages::empty_one_byte_and_many_frame_messages_arrive_in_order,
        messages::heads_and_bodies_of_every_size_near_a_limit_arrive,
        messages::one_message_carries_12730_small_buffers,
        messages::the_receiver_cuts_a_body_as_it_likes,
        messages::messages_may_be_queued_while_connecting,
        flow::both_sides_send_at_once_with_full_queues,
        flow::a_slow_reader_fills_the_queue_and_loses_nothing,
        flow::an_unanswered_head_stops_one_direction_only,
        flow::heartbeats_to_an_absent_reader_leave_room_for_a_message,
        flow::flush_alone_makes_room,
        flow::what_arrives_before_a_flush_still_raises_an_event,
        flow::neither_side_is_needed_once_it_has_done_its_part,
        flow::a_long_transfer_shows_life_on_the_way,
        flow::an_idle_connection_lets_its_thread_sleep,
        endings::what_was_sent_before_a_close_is_delivered,
        endings::a_closed_channel_hands_back_buffers_that_no_longer_change,
        resources::nothing_leaks_in_200_reconnections,
        resources::a_hundred_connections_fit_in_1024_files,
    ],
    between_processes: [
        endings::a_killed_peer_ends_the_connection,
        endings::a_peer_killed_in_mid_transfer_leaves_the_landing_buffers,
        endings::a_receiver_killed_in_mid_transfer_frees_the_sent_buffers,
        endings::a_link_finds_a_killed_server_again_on_its_old_port,
        endings::a_dead_port_refuses_and_a_taken_one_says_so,
        endings::a_busy_server_answers_each_of_100_new_connections,
    ],
    rdma: [
        rdma_only::large_messages_make_no_new_registrations,
        rdma_only::small_buffers_are_never_registered,
        rdma_only::a_freed_block_loses_its_registration,
        rdma_only::an_address_that_no_device_has_serves_for_the_setup,
        rdma_only::a_peer_on_tcp_is_refused_by_name,
        rdma_only::an_unknown_device_is_refused_with_those_that_exist,
        rdma_only::a_low_locked_memory_limit_is_named_at_once,
        rdma_only::a_low_soft_limit_on_locked_memory_is_raised,
        rdma_only::a_body_over_the_locked_memory_limit_ends_only_its_connection,
    ]
}
