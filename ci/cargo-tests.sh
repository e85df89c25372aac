# shellcheck shell=bash

# trainer_tests CARGO_FLAG...: builds tests, and prints the path of the trainer's unit tests.
trainer_tests() {
    cargo test --locked --no-run --message-format=json-render-diagnostics "$@" |
        sed -n 's|.*"executable":"\([^"]*/outrigger_trainer-[0-9a-f]*\)".*|\1|p' | grep .
}
