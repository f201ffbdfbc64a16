#!/usr/bin/env bash
# Saves checkpoints to a mount, loses the node, and recovers them on a new one. Then does
# the same with a job of two nodes, and a save that was never archived.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

readonly WEIGHT_BYTES=$((32 << 20))

heading() {
    printf '\n%s%s%s\n' "$bold" "$*" "$plain"
}

show() {
    printf '$ %s\n' "$*"
    "$@"
}

# A real safetensors file: the header's length in eight bytes, the header, then one tensor.
write_weights() {
    printf '\x80\0\0\0\0\0\0\0%-128s' \
        "{\"w\":{\"dtype\":\"U8\",\"shape\":[$WEIGHT_BYTES],\"data_offsets\":[0,$WEIGHT_BYTES]}}"
    head -c "$WEIGHT_BYTES" /dev/urandom
}

# What Hugging Face Trainer writes, in its order. The checksum is taken before the mount sees a byte.
save_checkpoint() {
    local directory=ckpt/run/checkpoint-$1
    mkdir -p "$directory"
    echo '{"model_type": "demo"}' >"$directory/config.json"
    write_weights | tee "$directory/model.safetensors" | sha256sum |
        sed "s|-\$|$directory/model.safetensors|" >"checkpoint-$1.sha256"
    echo "{\"global_step\": $1}" >"$directory/trainer_state.json"
    echo "saved step $1" | tee -a ckpt/run/train.log
    ckptfs wait ckpt/run --timeout 60 >/dev/null 2>&1
}

# mount_node ARCHIVE MOUNTPOINT CACHE [FLAGS]
mount_node() {
    mkdir -p "$1" "$2"
    show ckptfs mount "$PWD/$1" "$2" --cache "$3" --settle 0.2 "${@:4}"
    daemons[$2]=$(ckptfs status "$2" --json | grep -oP '"pid":\s*\K\d+')
}

# lose_node MOUNTPOINT CACHE
lose_node() {
    show kill -9 "${daemons[$1]}"
    unset "daemons[$1]"
    fusermount3 -uz "$1"
    show rm -r "$2"
}

unmount_node() {
    show ckptfs unmount "$1"
    unset "daemons[$1]"
}

# join_both JOB: each node's command waits for the other's.
join_both() {
    local flags=(--peers --peer-address 127.0.0.1 --job "$1" --nodes 2)
    ckptfs join node-1/run "${flags[@]}" --rank 1 >/dev/null &
    show ckptfs join node-0/run "${flags[@]}" --rank 0
    wait $!
}

# Each node writes a shard, and rank 0 ends the save.
save_shards() {
    local rank shard
    mkdir "node-0/run/checkpoint-$1"
    for rank in 0 1; do
        shard=checkpoint-$1/model-0000$((rank + 1))-of-00002.safetensors
        write_weights | tee "node-$rank/run/$shard" | sha256sum | sed "s|-\$|node-1/run/$shard|"
    done >shards.sha256
    echo "{\"global_step\": $1}" >"node-0/run/checkpoint-$1/trainer_state.json"
}

clean_up() {
    local mountpoint
    for mountpoint in "${!daemons[@]}"; do
        kill -9 "${daemons[$mountpoint]}" || true
        fusermount3 -uzq "$work/$mountpoint" 2>/dev/null || true
    done
    rm -rf --one-file-system "$work"
}

need_fuse
build_ckptfs
PATH=$(realpath "$BUILD_DIR"):$PATH
declare -A daemons
bold='' plain=''
[[ ! -t 1 ]] || bold=$'\e[1m' plain=$'\e[0m'
work=$(mktemp -d "${CKPTFS_SCRATCH_DIR:-/var/tmp}/ckptfs-demo-XXXXXX")
trap clean_up EXIT
cd "$work"

heading "1. Mount. A directory is the archive here; s3://bucket/prefix works the same way."
mount_node archive ckpt disk-1 --keep 3 --mirror-every 2

heading "2. Save six checkpoints of $((WEIGHT_BYTES >> 20)) MiB, as a training job would."
for step in 100 200 300 400 500 600; do
    save_checkpoint "$step"
done

heading "3. The last three are on local disk, and every second one is in the archive."
show ckptfs ls ckpt/run
show du -sh ckpt/run
show du -sh --apparent-size ckpt/run

heading "4. The archive holds plain files at their own paths."
show find archive/run -name model.safetensors

heading "5. Lose the node: kill the daemon and delete its disk."
lose_node ckpt disk-1

heading "6. A new node mounts the archive and sees the checkpoints, with no weights downloaded."
mount_node archive ckpt disk-2
show ckptfs ls ckpt/run
show ckptfs latest ckpt/run

heading "7. Reading fetches them. Compare with the checksums taken while saving."
show sha256sum --check checkpoint-{200,400,600}.sha256
show ckptfs verify ckpt/run
show ckptfs ls ckpt/run
unmount_node ckpt

heading "8. Now a job of two nodes, which archives only every 100th save."
mount_node archive-2 node-0 disk-3 --mirror-every 100
mount_node archive-2 node-1 disk-4 --mirror-every 100
join_both first

heading "9. Each node saves a shard, and its partner makes a replica. Nothing is uploaded."
save_shards 700
show ckptfs wait node-0/run --replicated
show ckptfs ls node-0/run
[[ ! -e archive-2/run/checkpoint-700 ]] || die "the save should not have been archived"

heading "10. Lose a node, replace it, and join again. The job resumes from that save."
lose_node node-1 disk-4
mount_node archive-2 node-1 disk-5 --mirror-every 100
join_both second
show sha256sum --check shards.sha256
unmount_node node-0
unmount_node node-1
heading "Every mirrored or replicated checkpoint came back byte for byte."
