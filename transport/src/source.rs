//! Lets a type be registered with mio through a socket or descriptor that it holds.

/// Implements [`mio::event::Source`]. From the value and the caller's interest, the closure gives
/// the source to register and the interest to register it with.
macro_rules! forward_source {
    ($type:ident $(<$parameter:ident: $bound:ident>)?, |$this:ident, $asked:pat_param| ($source:expr, $interest:expr)) => {
        impl $(<$parameter: $bound>)? mio::event::Source for $type $(<$parameter>)? {
            fn register(&mut self, registry: &mio::Registry, token: mio::Token, $asked: mio::Interest) -> std::io::Result<()> {
                let $this = self;
                registry.register(&mut $source, token, $interest)
            }

            fn reregister(&mut self, registry: &mio::Registry, token: mio::Token, $asked: mio::Interest) -> std::io::Result<()> {
                let $this = self;
                registry.reregister(&mut $source, token, $interest)
            }

            fn deregister(&mut self, registry: &mio::Registry) -> std::io::Result<()> {
                let $this = self;
                registry.deregister(&mut $source)
            }
        }
    };
}

pub(crate) use forward_source;
