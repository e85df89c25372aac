//! An echo server and its client, over the transport named by the first argument.
//!
//! Run it with `cargo run -p outrigger-transport --example echo -- tcp`.

use outrigger_transport::{Address, Message, Options, Secret, TransportKind, blocking};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let kind: TransportKind = std::env::args().nth(1).as_deref().unwrap_or("tcp").parse()?;
    let mut options = Options::new(kind.open()?, "echo");
    options.secret = Some(Secret::random());

    let any_port = Address::new(options.transport.local_host()?.to_string(), 0);
    let mut server = blocking::Server::bind(&any_port, &options)?;
    let address = server.address().into();
    std::thread::spawn(move || {
        while let Ok((client, message)) = server.receive() {
            server.send(client, message).expect("one answer always fits");
        }
    });

    let mut client = blocking::Client::connect(&address, &options)?;
    let tensor = client.pool().copy(&[1.0f32, 2.0, 3.0])?;
    client.send(Message::new(b"weights".to_vec(), vec![tensor]))?;
    let reply = client.receive()?;
    println!("{address} echoed {:?} over {kind}", reply.body()[0].as_slice::<f32>());
    Ok(())
}
