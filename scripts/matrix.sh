#!/usr/bin/env bash
# Builds with each compiler and libfuse, from a clone and as a wheel, and mounts each. Arguments go to
# pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

need_fuse
need have clang=clang gcc=gcc git=git
if have micromamba; then
    use_environment micromamba fuse-3.10
    export CKPTFS_FUSE_3_10_DIR=${TOOLS%/bin}
    use_environment micromamba fuse-3.18
    export CKPTFS_FUSE_3_18_DIR=${TOOLS%/bin}
    use_environment micromamba wheel
    export CKPTFS_WHEEL_DIR=${TOOLS%/bin}
fi
use_test_environment
build_ckptfs
CKPTFS_BUILD_DIR=$BUILD_DIR exec "$TOOLS/python" -m pytest --long -v \
    tests/e2e/packaging/test_{builds,wheel}.py "$@"
