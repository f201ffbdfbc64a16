#!/usr/bin/env bash
# Runs the benchmark, to which arguments go.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

need_fuse
need have openssl=openssl
configure "$BUILD_DIR" -DCKPTFS_CHECKS=OFF
compile "$BUILD_DIR" ckptfs
export PYTHONPATH=$PWD/tests/e2e
if have micromamba; then
    PIP_NO_DEPS=1 use_environment micromamba tools
    export CKPTFS_TOOLS_DIR=$TOOLS
    PYTHONPATH+=:$TOOLS/../lib/python3.12/site-packages
else
    say "micromamba is missing: the other tools are left out."
fi
use_test_environment
PYTHON=$TOOLS/python
use_environment extras deepspeed
export CKPTFS_EXTRAS_PATH=${TOOLS%/bin}
exec "$PYTHON" tests/bench/main.py "$@"
