# vLLM under ledgerprobe, sending to a collector in the cluster. Build the image with docker/vllm.Dockerfile, push it,
# and set `image`, the model and the collector's address below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads as its own setting.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # the engine's shutdown, and up to 5 s for the last telemetry
      containers:
        - name: vllm
          image: vllm-ledgerprobe
          command: [ledgerprobe, run, --, vllm, serve]
          args: [Qwen/Qwen3-8B, --port, "8000"]
          # Each start of the container makes a new run, in /var/lib/ledgerprobe/runs.
          workingDir: /var/lib/ledgerprobe
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://collector.observability:4318
            # Every metric gets these as ledgerprobe_pod and ledgerprobe_node, so Prometheus need not promote them.
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: k8s.pod.name=$(POD),k8s.node.name=$(NODE)
            - name: VLLM_CACHE_ROOT
              value: /var/cache/vllm
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: runs, mountPath: /var/lib/ledgerprobe}
            - {name: compile-cache, mountPath: /var/cache/vllm}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: runs, emptyDir: {}}
        # It outlives the pod, so only the first start on each node is cold. Where a hostPath is not allowed, use a
        # persistentVolumeClaim that the replicas share (ReadWriteMany).
        - {name: compile-cache, hostPath: {path: /var/cache/vllm, type: DirectoryOrCreate}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
