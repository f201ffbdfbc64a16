#!/usr/bin/env bash
# Boots Debian's own kernel under qemu, and there runs the demo, and the tests with and without the
# preloaded library. Arguments go to pytest. The guest sees this machine's files read-only, and has
# no network.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

readonly MODULES=(virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 fuse loop)

create_with_kernel() {
    apt-cache depends linux-image-amd64 | grep -o 'linux-image-[0-9].*' | cat "$2" - >"$1.txt"
    create_with_apt "$1" "$1.txt"
    depmod --basedir "$1" "$(ls "$1/lib/modules")"
}

# make_initramfs KERNEL_DIRECTORY: runs $work/root/job on this machine's root, with a disk of its own.
make_initramfs() {
    local number=100 module
    cp "$1/bin/busybox" "$work/root"
    for module in $(modprobe --dirname "$1" --set-version "$(ls "$1/lib/modules")" --show-depends \
        --all "${MODULES[@]}" | awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
        cp "$module" "$work/root/$((number++)).ko"
    done
    cat >"$work/root/init" <<'END'
#!/busybox sh
/busybox mkdir -p /bin && /busybox --install -s /bin
for module in /*.ko; do insmod "$module"; done
mkdir /host
mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t proc none /host/proc
mount -t sysfs none /host/sys
mount -t devtmpfs none /host/dev
mkdir /host/dev/pts /host/dev/shm
mount -t devpts none /host/dev/pts
mount -t tmpfs none /host/run
mount -t ext4 /host/dev/vda /host/srv
ln -s /proc/self/fd /host/dev/fd
ip link set lo up
cp /job /busybox /host/run
exec switch_root /host /bin/bash /run/job
END
    chmod +x "$work/root/init"
    (cd "$work/root" && find . | cpio --create --format newc --quiet) >"$work/initramfs"
}

PATH=$PATH:/usr/sbin:/sbin
need have qemu-system-x86_64=qemu-system-x86 cpio=cpio depmod=kmod mkfs.ext4=e2fsprogs fio=fio \
    getfattr=attr
use_environment kernel kernel
kernel=${TOOLS%/bin}
use_test_environment
configure "$BUILD_DIR" -DBUILD_TESTING=ON
compile "$BUILD_DIR" all

work=$(mktemp -d "${CKPTFS_SCRATCH_DIR:-/var/tmp}/ckptfs-kernel.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir "$work/root"
mkfs.ext4 -q "$work/disk" 16G >/dev/null
(($# > 0)) || set -- tests/e2e/posix tests/e2e/run/test_preload.py
pytest="$TOOLS/python -m pytest -q -n 2 -p no:cacheprovider --timeout 1200 --data-path=ordinary"
cat >"$work/root/job" <<END
cd ${PWD@Q} && chmod 1777 /srv && uname -sr
export PATH=${PATH@Q} HOME=/srv TMPDIR=/srv CKPTFS_SCRATCH_DIR=/srv CKPTFS_BUILD_DIR=${BUILD_DIR@Q}
export CKPTFS_BUILT=1
failed=0
bash run demo || failed=1
$pytest ${*@Q} || failed=1
LD_PRELOAD=$(realpath "$BUILD_DIR/libckptfs-preload.so") $pytest --preloaded ${*@Q} || failed=1
echo "guest failed: \$failed"
/run/busybox poweroff -f
END
make_initramfs "$kernel"

qemu-system-x86_64 -accel tcg -cpu max -smp "$(nproc)" -m 4G -nographic -nic none -no-reboot \
    -kernel "$kernel"/boot/vmlinuz-* -initrd "$work/initramfs" \
    -append "console=ttyS0 quiet panic=-1 mitigations=off" \
    -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    </dev/null | tee "$work/console"
grep -q '^guest failed: 0' "$work/console" || die "something failed under $(ls "$kernel/lib/modules")"
