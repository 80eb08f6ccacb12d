# The cachelens agent on each node. Set the image, and the pods and the container to record. It needs no access to the API.
apiVersion: v1
kind: Namespace
metadata:
  name: cachelens
  labels:
    # The other levels forbid hostPID and the capabilities.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cachelens
  namespace: cachelens
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cachelens
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cachelens
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: agent
          image: localhost/cachelens
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --pod=edge/proxy-*
            - --container=nginx
            - --host-name=$(NODE_NAME)
            - --dir=/var/lib/cachelens
            - --listen=0.0.0.0:9464
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet:
              path: /metrics
              port: metrics
          # There is no limit on CPU, because a throttled agent would be late to take its probes out.
          resources:
            requests:
              cpu: 50m
              memory: 200Mi
            limits:
              memory: 2Gi
          securityContext:
            # Kubernetes gives added capabilities to no other user.
            runAsUser: 0
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              add:
                - BPF
                - PERFMON
                - SYS_PTRACE
                - DAC_READ_SEARCH
                - CHECKPOINT_RESTORE
                - SYSLOG
                # From Linux 6.10, and where kernel.perf_event_paranoid is 2 or less, take this out and set
                # `allowPrivilegeEscalation: false`. The seccomp profile must then allow bpf and perf_event_open without it.
                - SYS_ADMIN
          volumeMounts:
            - name: recordings
              mountPath: /var/lib/cachelens
            # Only the names of the kubelet's links are read. The logs that they lead to are not mounted.
            - name: container-names
              mountPath: /var/log/containers
              readOnly: true
      volumes:
        - name: recordings
          emptyDir:
            sizeLimit: 2Gi
        - name: container-names
          hostPath:
            path: /var/log/containers
            type: Directory
