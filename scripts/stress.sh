#!/usr/bin/env bash
# Runs the stress test, fio and the peers' model test under ThreadSanitizer. Arguments go to pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

need_fuse
need have fio=fio
use_test_environment
directory=$BUILD_DIR-threads
configure "$directory" -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG="-O1 -g1" \
    -DBUILD_TESTING=OFF -DCKPTFS_SANITIZE=thread
compile "$directory" ckptfs

say "Stress test, under ThreadSanitizer"
CKPTFS_BUILD_DIR=$directory \
    TSAN_OPTIONS="suppressions='$PWD/tests/e2e/tsan.supp' atexit_sleep_ms=0" \
    "$TOOLS/python" -m pytest -n 2 tests/e2e/posix/test_stress.py tests/e2e/posix/test_fio.py \
    tests/e2e/peers/test_peer_model.py "$@"
