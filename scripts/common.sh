# shellcheck shell=bash
# Sourced by every task: installs what is missing, and builds.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

BUILD_DIR=${CKPTFS_BUILD_DIR:-build}
ENVIRONMENTS=${XDG_CACHE_HOME:-$HOME/.cache}/ckptfs/environments
# No task may pick up the role of the machine that it runs on.
export AWS_EC2_METADATA_DISABLED=true

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf 'run: %s\n' "$*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# Sets AS_ROOT to the words that run a command as root.
find_root() {
    AS_ROOT=()
    if ((EUID != 0)); then
        have sudo || die "$1 needs root, and there is no sudo"
        AS_ROOT=(sudo)
    fi
}

apt_install() {
    have apt-get || die "install this system's equivalents of these Debian packages: $*"
    find_root "installing $*"
    say "Installing $*"
    "${AS_ROOT[@]}" apt-get update -qq
    "${AS_ROOT[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# need PROBE NAME=PACKAGE...: installs each PACKAGE for whose NAME the command PROBE fails.
need() {
    local probe=$1 pair missing=()
    for pair in "${@:2}"; do
        "$probe" "${pair%=*}" || missing+=("${pair#*=}")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

have_library() {
    pkg-config --exists "$1"
}

have_python_module() {
    python3 -c "import $1" 2>/dev/null
}

need_build_tools() {
    need have cc=build-essential make=make cmake=cmake pkg-config=pkg-config fusermount3=fuse3
    need have_library cmocka=libcmocka-dev expat=libexpat1-dev fuse3=libfuse3-dev \
        glib-2.0=libglib2.0-dev inih=libinih-dev jansson=libjansson-dev libcrypto=libssl-dev \
        libcurl=libcurl4-openssl-dev libisal=libisal-dev libzip=libzip-dev lmdb=liblmdb-dev \
        libmicrohttpd=libmicrohttpd-dev gnutls=libgnutls28-dev
}

need_fuse() {
    [[ -c /dev/fuse && -w /dev/fuse ]] ||
        die "cannot open /dev/fuse; in a container, add --device /dev/fuse --cap-add SYS_ADMIN"
}

# configure DIRECTORY [CMAKE ARGUMENTS]
configure() {
    need_build_tools
    cmake -S . -B "$@" ${CI:+-DCKPTFS_WERROR=ON} >/dev/null
}

# compile DIRECTORY TARGET
compile() {
    say "Building in $1"
    cmake --build "$1" --target "$2" --parallel "$(nproc)" >/dev/null
}

build_ckptfs() {
    [[ ! ${CKPTFS_BUILT:-} ]] || return 0
    configure "$BUILD_DIR"
    compile "$BUILD_DIR" ckptfs
}

pip_install() {
    PIP_ROOT_USER_ACTION=ignore "$1/bin/python" -m pip install --quiet --no-cache-dir \
        --requirement "$2"
}

create_with_micromamba() {
    micromamba create --quiet --yes --override-channels -c conda-forge --prefix "$1" --file "$2"
    local extras=${2%.txt}.pip.txt
    [[ ! -e $extras ]] || pip_install "$1" "$extras"
}

create_with_pip() {
    need have_python_module ensurepip=python3-venv
    python3 -m venv "$1"
    pip_install "$1" "$2"
}

# Unpacks those of the listed packages that this release has. Installing would start their services.
create_with_apt() {
    local packages
    if ! apt-cache show "$(head -n 1 "$2")" >/dev/null 2>&1; then
        find_root "updating the package lists"
        "${AS_ROOT[@]}" apt-get update -qq
    fi
    mapfile -t packages < <(apt-cache pkgnames | grep -Fxf "$2")
    mkdir -p "$1"
    (cd "$1" && apt-get download -qq "${packages[@]}")
    find "$1" -maxdepth 1 -name '*.deb' -exec dpkg-deb --extract {} "$1" \; -delete
    [[ -e $1/bin ]] || ln -s usr/bin "$1/bin"
}

# The same, with the libraries that they need and this system lacks.
create_with_apt_and_libraries() {
    create_with_apt "$1" "$2"
    xargs apt-get install --simulate --no-install-recommends <"$2" |
        awk '/^Inst (lib|python3-)/ { print $2 }' >"$1/libraries.txt"
    [[ ! -s $1/libraries.txt ]] || create_with_apt "$1" "$1/libraries.txt"
}

# use_environment CREATOR NAME: sets TOOLS to the bin directory of the environment that
# scripts/environments/NAME.txt describes, creating it unless that same file already has.
use_environment() {
    local spec=scripts/environments/$2.txt prefix
    prefix=$ENVIRONMENTS/$2-$(cat "scripts/environments/$2".*txt | sha256sum | cut -c 1-12)
    mkdir -p "$ENVIRONMENTS"
    (
        flock 9
        if [[ ! -e $prefix/.complete || ($1 == pip && ! -x $prefix/bin/python) ]]; then
            say "Installing $spec into $prefix"
            rm -rf "$prefix"
            "create_with_$1" "$prefix" "$spec" >&2
            touch "$prefix/.complete"
        fi
    ) 9>"$prefix.lock"
    # shellcheck disable=SC2034 # for the task
    TOOLS=$prefix/bin
}

use_test_environment() {
    if have micromamba; then
        use_environment micromamba test-conda
    else
        say "micromamba is missing: using pip, with moto as the S3 server in place of MinIO."
        say "Tests that need MinIO will skip. pip's PyTorch brings CUDA libraries: about 8 GB."
        use_environment pip test-pip
    fi
}
