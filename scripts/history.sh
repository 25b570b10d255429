#!/usr/bin/env bash
# Usage: scripts/history.sh fetch|push DIR. It is `bench history`.
exec "$(dirname "${BASH_SOURCE[0]}")/bench.sh" history "$@"
