#!/usr/bin/env bash
# Builds ckptfs, and runs gpu/check or the GPU loader's Python tests, to which the other arguments go.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

[[ ${1:-} == bench || ${1:-} == test ]] || die "usage: ./run gpu bench|test [ARGUMENTS]"

need_fuse
configure "$BUILD_DIR" -DBUILD_TESTING=ON
compile "$BUILD_DIR" ckptfs
compile "$BUILD_DIR" fake_cuda
python=${CKPTFS_GPU_PYTHON:-}
if [[ -z $python ]]; then
    [[ -e /dev/nvidiactl ]] ||
        die "no NVIDIA GPU; to try this on the CPU, set CKPTFS_GPU_PYTHON to a Python with PyTorch"
    use_environment pip gpu
    python=$TOOLS/python
fi
[[ $1 == test ]] || PYTHON=$python exec sh gpu/check --ckptfs "$BUILD_DIR/ckptfs" "${@:2}"
CKPTFS_GPU_LIBRARY_DIR=$BUILD_DIR exec "$python" -m pytest tests/e2e/gpu/test_gpu_python.py "${@:2}"
