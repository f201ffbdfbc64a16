# Mounts the archive at /mnt/ckptfs/ckpt on every node. Set the archive, the image and the cache's
# host path. pod.yaml shows how a job uses the mount.
apiVersion: v1
kind: Namespace
metadata:
  name: ckptfs
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# For a role, annotate this account or give it a Pod Identity association.
apiVersion: v1
kind: ServiceAccount
metadata: {name: ckptfs, namespace: ckptfs}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata: {name: ckptfs, namespace: ckptfs}
data:
  ckpt.conf: |
    archive = s3://my-bucket/team
    mountpoint = /mnt/ckptfs/ckpt
    cache = /var/cache/ckptfs
    allow-other = true
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: ckptfs, namespace: ckptfs}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ckptfs}
  # A restart fails the open files of running jobs, so replace each pod when its node is idle.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ckptfs}
    spec:
      serviceAccountName: ckptfs
      # The last to be evicted, and to be stopped when the node shuts down.
      priorityClassName: system-node-critical
      # The drain must fit: allow for the largest backlog at your upload rate.
      terminationGracePeriodSeconds: 900
      # Commands in other pods reach the daemon through the network namespace.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # The daemon must see the processes of other pods, to tell which one wrote a save.
      hostPID: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: ckptfs
          image: registry.example.com/ckptfs:0.2.0
          command:
            - sh
            - -c
            # mkdir fails on the dead mount that a crash leaves, which ckptfs then clears.
            - >-
              mkdir -p /mnt/ckptfs/ckpt 2>/dev/null;
              exec ckptfs mount --config /etc/ckptfs/ckpt.conf --foreground
              --node "$NODE_NAME" --metrics "$NODE_IP:9633"
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          envFrom:
            # AWS_* variables, if the account has no role.
            - secretRef: {name: ckptfs, optional: true}
          ports:
            - {name: metrics, containerPort: 9633}
          # Bidirectional propagation is only for privileged containers.
          securityContext: {privileged: true}
          # No memory limit, which would count the page cache of uploads and fetches.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          # No liveness probe: killing a daemon that is merely slow would fail a save.
          readinessProbe:
            exec: {command: [ckptfs, status, /mnt/ckptfs/ckpt]}
            timeoutSeconds: 10
          volumeMounts:
            # The mountpoint's parent, since a container cannot start with a dead mount as a volume.
            - {name: mounts, mountPath: /mnt/ckptfs, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /var/cache/ckptfs}
            - {name: config, mountPath: /etc/ckptfs, readOnly: true}
      volumes:
        - name: mounts
          hostPath: {path: /mnt/ckptfs, type: DirectoryOrCreate}
        # It must outlive the pod, since it may hold the only copy of a checkpoint.
        - name: cache
          hostPath: {path: /nvme/ckptfs, type: DirectoryOrCreate}
        - name: config
          configMap: {name: ckptfs}
