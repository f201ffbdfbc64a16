#!/usr/bin/env bash
# Runs every test, plain, with the preloaded library, on Ceph, and under sanitizers.
# Arguments go to pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

readonly NO_TESTS_SELECTED=5
passes=(plain preloaded ceph sanitized)
case "${1:-}" in
--plain | --preloaded | --ceph | --sanitized)
    passes=("${1#--}")
    shift
    ;;
--quick) passes=(quick) ;;
esac

# The tests often wait on timers, so there are more workers than cores.
workers=$(($(nproc) < 3 ? $(nproc) + 5 : 8))
failures=()
ran_end_to_end=false

# run_pass NAME BUILD_DIRECTORY SANITIZERS [PYTEST ARGUMENTS]
run_pass() {
    local name=$1 directory=$2
    configure "$directory" -DBUILD_TESTING=ON -DCKPTFS_CHECKS=ON -DCKPTFS_SANITIZE="$3"
    compile "$directory" all

    say "Unit tests, $name"
    (cd "$directory" && ctest --output-on-failure --no-tests=error --timeout 300 -j "$(nproc)") ||
        failures+=("unit tests, $name")

    run_end_to_end "$name" "$directory" "${@:4}"
}

# run_end_to_end NAME BUILD_DIRECTORY [PYTEST ARGUMENTS]
run_end_to_end() {
    local name=$1 directory=$2 status=0
    say "End-to-end tests, $name"
    CKPTFS_BUILD_DIR=$directory "$TOOLS/python" -m pytest -n "$workers" --dist worksteal \
        "${@:3}" || status=$?
    if ((status != NO_TESTS_SELECTED)); then
        ran_end_to_end=true
        ((status == 0)) || failures+=("end-to-end tests, $name")
    fi
}

build_tests() {
    configure "$BUILD_DIR" -DBUILD_TESTING=ON -DCKPTFS_CHECKS=ON
    compile "$BUILD_DIR" all
}

# Packages for the test environment's Python that only some workloads have on their path.
create_with_extras() {
    DS_ACCELERATOR=cpu DS_BUILD_OPS=0 PIP_ROOT_USER_ACTION=ignore "$PYTHON" -m pip install --quiet \
        --no-cache-dir --no-deps --no-build-isolation --target "$1" --requirement "$2"
}

# Megatron needs a gigabyte, and so is installed only for --long.
install_extras() {
    PYTHON=$TOOLS/python
    use_environment extras deepspeed
    export CKPTFS_EXTRAS_PATH=${TOOLS%/bin}
    if [[ " $* " == *" --long "* ]]; then
        use_environment extras megatron
        CKPTFS_EXTRAS_PATH+=:${TOOLS%/bin}
    fi
    TOOLS=${PYTHON%/python}
}

# Everything that only the tests of stores, packaging and the GPU loader need.
install_servers() {
    export CKPTFS_DEPLOY_PATH=$PATH
    if have apt-get; then
        need have dpkg-shlibdeps=dpkg-dev file=file mandoc=mandoc
        use_environment apt prometheus
        CKPTFS_DEPLOY_PATH=$TOOLS:$CKPTFS_DEPLOY_PATH
        use_environment apt_and_libraries ceph
        export CKPTFS_CEPH_DIR=${TOOLS%/bin}
    fi
    if have micromamba; then
        use_environment micromamba deploy
        export CKPTFS_MC=$TOOLS/mc
        use_environment micromamba servers
        export CKPTFS_SERVERS_DIR=$TOOLS
        use_environment micromamba cuda
        export CKPTFS_CUDA_DIR=${CKPTFS_CUDA_DIR:-${TOOLS%/bin}}
        # The environment without micromamba has moto in it.
        use_environment pip moto
        export CKPTFS_MOTO_DIR=$TOOLS
    fi
}

need_fuse
PATH=$PATH:/usr/sbin:/sbin
need have fio=fio getfattr=attr mkfs.ext4=e2fsprogs openssl=openssl ip=iproute2
[[ ${passes[0]} == quick ]] || install_servers
use_test_environment
[[ ${passes[0]} == quick ]] || bash scripts/models.sh
[[ ${passes[0]} == quick ]] || install_extras "$@"
# Makes GLib allocate in a way that AddressSanitizer can follow.
export G_SLICE=always-malloc

# Each pass has its own default data path, so every test meets both.
for pass in "${passes[@]}"; do
    case $pass in
    quick) run_pass quick "$BUILD_DIR" "" "$@" ;;
    plain) run_pass plain "$BUILD_DIR" "" --data-path=passthrough "$@" ;;
    preloaded)
        build_tests
        LD_PRELOAD=$(realpath "$BUILD_DIR/libckptfs-preload.so") \
            run_end_to_end "with the preloaded library" "$BUILD_DIR" \
            --preloaded --data-path=ordinary --cases=one "$@"
        ;;
    ceph)
        if [[ -z ${CKPTFS_CEPH_DIR:-} ]]; then
            say "Skipping the tests on Ceph, which is installed only where there is apt-get"
            continue
        fi
        build_tests
        run_end_to_end "on Ceph" "$BUILD_DIR" --ceph --cases=one "$@"
        ;;
    sanitized)
        build_ckptfs
        cases=$( ((${#passes[@]} == 1)) && echo one || echo some)
        CKPTFS_QUERY_BINARY=$(realpath "$BUILD_DIR/ckptfs") \
            run_pass "under ASan and UBSan" "$BUILD_DIR-sanitized" address,undefined \
            --data-path=ordinary --cases="$cases" -m "not framework and not plain" "$@"
        ;;
    esac
done

$ran_end_to_end || failures+=("no end-to-end test was selected")
((${#failures[@]} == 0)) || die "failed:$(printf '\n  %s' "${failures[@]}")"
say "All tests passed"
