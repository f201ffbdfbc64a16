# A job that saves to the mount of daemonset.yaml. Its namespace must allow hostPath volumes.
apiVersion: v1
kind: Pod
metadata: {name: train}
spec:
  restartPolicy: Never
  initContainers:
    # Without this, a job on a new node could save to the bare mountpoint.
    - name: await-mount
      image: registry.example.com/ckptfs:0.2.0
      command:
        - sh
        - -c
        - >-
          until findmnt -t fuse.ckptfs /mnt/ckptfs/ckpt && stat -f /mnt/ckptfs/ckpt;
          do sleep 2; done
      volumeMounts:
        - {name: mounts, mountPath: /mnt/ckptfs, mountPropagation: HostToContainer}
  containers:
    - name: train
      image: registry.example.com/train:1
      command: [python, train.py, --output_dir, /mnt/ckptfs/ckpt/run]
      volumeMounts:
        # With propagation, the job sees the new mount after a restart of the daemon.
        - {name: mounts, mountPath: /mnt/ckptfs, mountPropagation: HostToContainer}
  volumes:
    - name: mounts
      hostPath: {path: /mnt/ckptfs, type: DirectoryOrCreate}
