#!/usr/bin/env bash
# Builds a wheel in the directory $1, or else in the build's, and prints its path. pip runs this too,
# so it installs no system package.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

directory=$BUILD_DIR-wheel
options=(-DBUILD_TESTING=OFF -DCMAKE_INSTALL_BINDIR=bin ${CI:+-DCKPTFS_WERROR=ON})
bundled=()

# describe LIBRARY CFLAGS LIBS, for pkg-config.
describe() {
    printf 'Name: %s\nDescription:\nVersion: 0\nCflags: %s\nLibs: %s\n' "$@" >"$directory/$1.pc"
}

if have micromamba && have apt-get && [[ $(uname -m) == x86_64 ]]; then
    # conda-forge lacks inih, and Debian's static library needs nothing of a newer glibc.
    use_environment apt inih
    inih=${TOOLS%/bin}/usr
    use_environment micromamba wheel
    bundled=("${TOOLS%/bin}" "$inih/share/doc/libinih-dev/copyright")
    mkdir -p "$directory"
    cp "$inih/lib/x86_64-linux-gnu/libinih.a" "$directory"
    describe inih "-I$inih/include" "-L$(realpath "$directory") -linih"
    describe lmdb "-I${bundled[0]}/include" "-L${bundled[0]}/lib -llmdb"
    python=$(command -v python3)
    PATH=$TOOLS:$PATH
    PKG_CONFIG_PATH=$(realpath "$directory")
    export PKG_CONFIG_PATH CC=x86_64-conda-linux-gnu-gcc
    options+=(-DCMAKE_C_FLAGS="-ffile-prefix-map=$PWD=. -ffile-prefix-map=${bundled[0]}=/usr")
    # glibc loads this only when it cancels a thread, so it would not be bundled.
    options+=("-DCMAKE_EXE_LINKER_FLAGS=-Wl,--push-state,--no-as-needed,-lgcc_s,--pop-state")
else
    say "This wheel will need this system's libraries. One for other systems needs micromamba and apt."
    python=python3
fi

cmake -S . -B "$directory" "${options[@]}" >/dev/null
compile "$directory" ckptfs
"$python" packaging/wheel/pack.py "$directory" "${1:-$directory}" "${bundled[@]}"
