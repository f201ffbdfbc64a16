#!/usr/bin/env bash
# Runs the GPU loader's benchmark or its Python tests, to which the other arguments go.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

case "${1:-}" in
bench) command=(gpu/bench.py) ;;
test) command=(-m pytest tests/e2e/gpu/test_gpu_python.py) ;;
*) die "usage: ./run gpu bench|test [ARGUMENTS]" ;;
esac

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
CKPTFS_GPU_LIBRARY_DIR=$BUILD_DIR PYTHONPATH=gpu/python:tests/e2e \
    exec "$python" "${command[@]}" "${@:2}"
