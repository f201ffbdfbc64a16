#!/usr/bin/env bash
# Checks all C, shell and Python, and reports every tool's findings before it fails.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

failures=()

check() {
    say "$1"
    "${@:2}" || failures+=("$1")
}

tidy() {
    # clang-tidy counts the warnings that it hid in system headers, even with --quiet.
    find "${C_DIRECTORIES[@]}" -name '*.c' -print0 |
        xargs -0 -n 4 -P "$(nproc)" clang-tidy --quiet -p "$BUILD_DIR" 2>&1 |
        sed '/ warnings\? generated\.$/d'
}

# Prints each include in FOLDERS that matches the pattern FORBIDDEN.
forbid() {
    ! grep --recursive --line-number --extended-regexp "^#include [\"<]($1)" "${@:2}"
}

# A call needs a prototype, so the includes show every dependency.
order_of_includes() {
    local status=0 i rooms=(policy disk model fetch seal mirror listing adopt job vfs peers commands)
    local later
    for i in "${!rooms[@]}"; do
        later=$(printf 'cache/%s[/.]|' "${rooms[@]:i+1}" cache recovery)
        forbid "${later}fs/|cli/|admin/" "cache/${rooms[i]}" || status=1
    done
    forbid 'cache/[a-z]+/' fs cli || status=1
    forbid 'cache/|fs/|cli/' admin backends base formats job peer || status=1
    forbid 'admin/|job/|formats/|peer/' backends base || status=1
    forbid 'fuse|fs/libfuse' admin backends base cache cli formats job peer || status=1
    [[ $(find cache -mindepth 1 -type d | wc -l) == "${#rooms[@]}" ]] ||
        { echo "a folder of cache/ is not among the rooms in $0" && status=1; }
    return "$status"
}

readonly C_DIRECTORIES=(admin backends base cache cli formats fs gpu job peer preload tests)
need have clang-format=clang-format clang-tidy=clang-tidy shellcheck=shellcheck
use_environment pip lint
configure "$BUILD_DIR" -DBUILD_TESTING=ON -DCKPTFS_CHECKS=ON

check "order of includes" order_of_includes
check clang-format find "${C_DIRECTORIES[@]}" -name '*.[ch]' \
    -exec clang-format --dry-run --Werror {} +
check shellcheck shellcheck --external-sources run .ci/run gpu/check scripts/*.sh \
    packaging/*.{sh,bash} packaging/slurm/*.sh packaging/debian/*
check "ruff check" "$TOOLS/ruff" check --quiet
check "ruff format" "$TOOLS/ruff" format --quiet --diff
check mypy "$TOOLS/mypy"
check clang-tidy tidy

((${#failures[@]} == 0)) || die "failed:$(printf '\n  %s' "${failures[@]}")"
say "No findings"
