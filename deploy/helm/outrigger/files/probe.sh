# shellcheck shell=bash
# Succeeds if this pod's process serves its metrics on port $1. A TCP probe would not do, because
# the kernel accepts connections for a frozen process too.
set -eu
token=$(outrigger token --metrics)
exec 3<>"/dev/tcp/127.0.0.1/$1"
printf 'GET /metrics HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %s\r\nConnection: close\r\n\r\n' "$token" >&3
[[ $(cat <&3) == 'HTTP/1.1 200 '* ]]
